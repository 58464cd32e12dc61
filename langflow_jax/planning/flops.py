"""The arithmetic of matrix products, counted from a jaxpr. It knows no model.

A product of [m, k] by [k, n] is 2mkn operations. Elementwise work and kernels count for nothing.

| Construct   | Least                | Most                                                     |
|-------------|----------------------|----------------------------------------------------------|
| `scan`      | its body × length    | the same                                                 |
| `shard_map` | its body × devices   | the same                                                 |
| `cond`      | the cheapest branch  | the dearest branch                                       |
| `while`     | nothing              | its body × the rows of a table that it reads one by one, |
|             |                      | which bound its trips; or once, if it reads none         |

A `fori_loop` with fixed bounds is a scan. XLA's own `cost_analysis` counts every body once.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import AbstractMesh

from langflow_jax.config import Config
from langflow_jax.parallel import sharding
from langflow_jax.planning.topology import as_on_tpu
from langflow_jax.spec import ModelSpec
from langflow_jax.training.footprint import pruned
from langflow_jax.training.step import trace_step


class Flops(NamedTuple):
    """Floating-point operations. They are a range where the work depends on random draws."""

    least: int
    most: int


def matrix_flops(jaxpr: Jaxpr) -> Flops:
    """The operations of the matrix products that a program's results need, over all devices."""
    return _total(pruned(jaxpr))


def _total(jaxpr: Jaxpr) -> Flops:
    counts = [_count(equation) for equation in jaxpr.eqns]
    return Flops(sum(count.least for count in counts), sum(count.most for count in counts))


def _count(equation: JaxprEqn) -> Flops:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(_shape(equation.invars[0])[axis] for axis in contracted)
        return Flops(*[2 * depth * math.prod(_shape(equation.outvars[0]))] * 2)
    if name == "pallas_call":
        return Flops(0, 0)
    if name == "while":
        body = params["body_jaxpr"].jaxpr
        return Flops(0, matrix_flops(body).most * _trips(body, params["body_nconsts"]))

    inner = [_total(jaxpr) for jaxpr in jaxprs_in_params(params)]
    least, most = [flops.least for flops in inner], [flops.most for flops in inner]
    if name == "cond":
        return Flops(min(least), max(most))
    times = params["length"] if name == "scan" else 1
    if name == "shard_map":
        times = params["mesh"].size
    return Flops(times * sum(least), times * sum(most))


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _trips(body: Jaxpr, constants: int) -> int:
    """The length of the shortest constant table from which each trip takes one row."""
    return min(
        (
            _shape(table)[0]
            for equation in body.eqns
            if equation.primitive.name == "dynamic_slice"
            for table in body.invars[:constants]
            if table is equation.invars[0] and equation.params["slice_sizes"][0] == 1
        ),
        default=1,
    )


def step_flops(spec: ModelSpec, config: Config, mesh: AbstractMesh | None = None) -> Flops:
    """One update on the global batch, recomputation under `model.remat` included.

    The step is traced in float32, where attention is plain products that can be counted. So all
    pairs of positions count, also those that a fused kernel skips.
    """
    network = dataclasses.replace(spec.network, dtype="float32")
    mesh = mesh or AbstractMesh((1, 1), sharding.AXES, sharding.AUTO)
    with as_on_tpu():
        traced = trace_step(dataclasses.replace(spec, network=network), config, mesh)
    return matrix_flops(traced.jaxpr.jaxpr)
