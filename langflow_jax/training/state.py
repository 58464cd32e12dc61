"""The arrays that a run carries from step to step, and their place on the mesh."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, ArrayLike, Int

from langflow_jax.config import OptimizerConfig
from langflow_jax.errors import require
from langflow_jax.nn.weights import Weights
from langflow_jax.parallel import sharding
from langflow_jax.spec import ModelSpec
from langflow_jax.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    """With the seed, all that decides the rest of a run: data and noise follow from `step`."""

    step: Int[Array, ""]
    """Updates made."""
    params: Weights
    buffers: Weights
    ema: Weights
    """Of `params`. It is what is evaluated and sampled."""
    opt_state: optax.OptState

    @property
    def ema_weights(self) -> Weights:
        return self.ema | self.buffers

    def stored(self) -> dict[str, Any]:
        """The arrays as a checkpoint holds them, whatever way the optax chain is nested."""
        moments: dict[str, Any] = {}
        for path, array in jax.tree.leaves_with_path(self.opt_state):
            *outer, last = _names(path)
            branch = functools.reduce(lambda tree, name: tree.setdefault(name, {}), outer, moments)
            require(
                last not in branch or last == "count",  # which is the step, wherever it stands
                f"Two parts of the optimiser keep {'/'.join(_names(path))}. Use optax.named_chain.",
            )
            branch[last] = array
        weights = {"params": self.params, "average": self.ema, "buffers": self.buffers}
        return weights | {"step": self.step, "moments": moments}

    def restored(self, parts: dict[str, Any]) -> "TrainState":
        """The inverse of `stored`, for a state of this one's structure."""

        def take(path: tuple, _: Any) -> Array:
            array = functools.reduce(operator.getitem, _names(path), parts["moments"])
            return array if array.ndim else array.copy()  # A step overwrites each of its inputs.

        opt_state = jax.tree.map_with_path(take, self.opt_state)
        return TrainState(
            parts["step"], parts["params"], parts["buffers"], parts["average"], opt_state
        )


def _names(path: tuple) -> list[str]:
    names = (getattr(part, "key", getattr(part, "name", "")) for part in path)
    return [name for name in names if name not in ("", "inner_state", "inner_states")]


def initial_weights(spec: ModelSpec, seed: ArrayLike, known: Weights) -> tuple[Weights, Weights]:
    """Fresh parameters and buffers, but for those in `known`."""
    # Updates fold in their step, from 1, which leaves 0 for the weights.
    fresh = spec.initialise(jax.random.fold_in(jax.random.key(seed), 0))
    params, buffers = (
        {x: known.get(x, y).astype(y.dtype) for x, y in part.items()} for part in fresh
    )
    return params, buffers


def _fresh(
    spec: ModelSpec, optimizer: OptimizerConfig, seed: ArrayLike, known: Weights
) -> TrainState:
    params, buffers = initial_weights(spec, seed, known)
    opt_state = make_optimizer(optimizer, spec).init(params)
    return TrainState(jnp.int32(0), params, buffers, params, opt_state)


def abstract_state(
    spec: ModelSpec, optimizer: OptimizerConfig, mesh: Mesh | AbstractMesh
) -> TrainState:
    """The shape, type and sharding of each array, without making any."""
    shapes = jax.eval_shape(lambda: _fresh(spec, optimizer, 0, {}))
    return jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        shapes,
        sharding.weight_shardings(mesh, shapes),
    )


def shardings_of(state: TrainState) -> TrainState:
    return jax.tree.map(lambda array: array.sharding, state)


def initial_state(
    spec: ModelSpec,
    optimizer: OptimizerConfig,
    mesh: Mesh,
    seed: int,
    known: dict[str, np.ndarray],
) -> TrainState:
    """The state before the first update, made in place. Arrays in `known` replace fresh ones."""
    fresh = jax.jit(
        functools.partial(_fresh, spec, optimizer),
        out_shardings=shardings_of(abstract_state(spec, optimizer, mesh)),
    )
    return fresh(np.uint32(seed), sharding.put_weights(known, mesh))
