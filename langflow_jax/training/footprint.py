"""An estimate of a program's working memory on one device, from the lifetimes in its jaxpr.

It imitates a compiler: the results of cheap operations are not stored but recomputed where they
are used, unless a product, a kernel, a loop or a scatter needs them whole.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, Mesh

Size = Callable[[Any], float]
"""The bytes that one device holds of an abstract array."""

UNFUSED = {"dot_general", "pallas_call", "scatter-add", "scatter", "sort", "psum"}
UNFUSED |= {"scan", "while", "cond", "shard_map"}
OVERHEAD = 1.1
"""Dropout's masks, kernels' workspaces and gaps between arrays, as XLA allots them on an H100."""


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """The program without the work whose results nothing uses, which a compiler drops too."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def whole_size(array: Any) -> float:
    return math.prod(array.shape) * array.dtype.itemsize


def _unfused(equation: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive.name in UNFUSED or any(map(_unfused, inner))


def _inside(equation: JaxprEqn, size: Size) -> float:
    """What a call needs while it runs. A kernel works in the chip's own small memory."""
    if equation.primitive.name == "pallas_call":
        return 0
    size = whole_size if equation.primitive.name == "shard_map" else size
    return max((peak_bytes(jaxpr, size) for jaxpr in jaxprs_in_params(equation.params)), default=0)


def peak_bytes(jaxpr: Jaxpr, size: Size = whole_size) -> float:
    """The most bytes in use at once, apart from the program's arguments and results."""
    reads = [[var for var in equation.invars if isinstance(var, Var)] for equation in jaxpr.eqns]
    unfused = [_unfused(equation) for equation in jaxpr.eqns]
    needed_whole = {var for used in itertools.compress(reads, unfused) for var in used}
    results = {var for var in jaxpr.outvars if isinstance(var, Var)}

    sources: dict[Var, set[Var]] = {}  # the stored arrays that each value is made from
    lives: dict[Var, list[int]] = {}  # the first and last equation of each stored array
    for now, equation in enumerate(jaxpr.eqns):
        inputs = set().union(*(sources.get(var, ()) for var in reads[now]))
        for var in inputs:
            lives[var][1] = now
        loop = equation.primitive.name in ("scan", "while")
        carried = {var.aval for var in reads[now] if loop and var in lives}  # updated in place
        for var in equation.outvars:
            smaller = 2 * size(var.aval) <= sum(size(each.aval) for each in inputs)
            if var in results:
                continue
            if unfused[now] or var in needed_whole or smaller:
                sources[var], lives[var] = {var}, [now + (var.aval in carried), now]
            else:
                sources[var] = inputs

    change = [0.0] * (len(jaxpr.eqns) + 1)
    for var, (first, last) in lives.items():
        change[first] += size(var.aval)
        change[last + 1] -= size(var.aval)
    stored = zip(itertools.accumulate(change), jaxpr.eqns, unfused, strict=False)
    return max((held + (_inside(eq, size) if call else 0) for held, eq, call in stored), default=0)


def working_bytes(step: Jaxpr, mesh: Mesh | AbstractMesh) -> int:
    """The peak of a training step on one device of the mesh."""

    def size(array: Any) -> float:
        # Activations have three axes or more, and matrices are weights or their gradients.
        return whole_size(array) / (mesh.size if array.ndim > 2 else mesh.shape["fsdp"])

    return round(OVERHEAD * peak_bytes(pruned(step), size))
