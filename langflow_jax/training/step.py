"""One update, as a single compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from langflow_jax import randomness, sharding
from langflow_jax.config import Config
from langflow_jax.objectives.base import Batch, Tokens, Turn
from langflow_jax.objectives.blueprint import Blueprint, Weights
from langflow_jax.training import optimizer
from langflow_jax.training.state import TrainState, abstract_state, shardings_of

Figures = dict[str, Float[Array, ""]]

NULL_CLASS_SHARE = 0.1
"""Labelled rows that are trained without their label, for classifier-free guidance."""


def step_keys(seed: ArrayLike, step: ArrayLike) -> Key[Array, " 2"]:
    """The key for a step's shared choices, and the one that its rows' keys derive from."""
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), step))


def train_step(
    blueprint: Blueprint,
    config: Config,
    state: TrainState,
    seed: Int[Array, ""],
    tokens: Tokens,
    mask: Bool[Array, "batch length"] | None,
    labels: Int[Array, " batch"] | None = None,
) -> tuple[TrainState, Figures]:
    """The state after one update on a global batch of `sharding.dealt` rows, and its figures."""
    objective, step = blueprint.objective, state.step + 1
    rows = jnp.asarray(sharding.dealt(len(tokens), sharding.device_count()))
    buffers = state.buffers | objective.advance(state.params | state.buffers, step)
    shared, own = step_keys(seed, step)
    batch = Batch(tokens, mask, randomness.row_keys(own, rows))
    scored = objective.scored(batch).sum()

    if labels is not None:
        dropped = randomness.uniform(randomness.fold(batch.keys, 2**31 - 1)) < NULL_CLASS_SHARE
        labels = jnp.where(dropped, -1, labels)

    def loss(
        params: Weights, batch: Batch, rows: Array, labels: Array | None
    ) -> tuple[Array, Figures]:
        turn = Turn(step, shared, rows, len(tokens))
        sums = objective.loss(blueprint.bind(params | buffers, labels), batch, turn)
        return jax.tree.map(lambda total: total / scored, tuple(sums))

    gradient = functools.partial(jax.grad(loss, has_aux=True), state.params)
    parts = config.train.accumulation or 1
    grads, figures = sharding.sum_in_parts(gradient, (batch, rows, labels), parts)
    params, moments, norm = optimizer.update(
        config.optimizer, state.params, grads, state.moments, step
    )
    average = optimizer.average(config.optimizer, state.average, params, step)
    buffers |= objective.observe(buffers, figures)
    state = TrainState(step, params, buffers, average, moments)
    return state, sharding.whole(figures | {"gradient_norm": norm})


def compile_step(blueprint: Blueprint, config: Config, state: TrainState) -> jax.stages.Wrapped:
    """`train_step` under jit, as `step(state, seed, tokens, mask)`. It overwrites the state."""
    # On a CPU, JAX 0.10 starts every recomputation early, which nearly doubles the memory.
    frugal = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)
    return jax.jit(
        functools.partial(train_step, blueprint, config),
        out_shardings=(shardings_of(state), None),
        donate_argnums=0,
        compiler_options={"xla_cpu_enable_concurrency_optimized_scheduler": False}
        if frugal
        else {},
    )


def trace_step(
    blueprint: Blueprint, config: Config, mesh: Mesh | AbstractMesh, padded: bool = False
) -> jax.stages.Traced:
    """The step on abstract arguments, to compile, or to inspect for devices that are not here."""
    shape = config.train.batch_size, blueprint.alphabet.length
    rows = NamedSharding(mesh, sharding.ROWS)
    tokens, mask = (jax.ShapeDtypeStruct(shape, kind, sharding=rows) for kind in (jnp.int32, bool))
    labels = [jax.ShapeDtypeStruct(shape[:1], jnp.int32, sharding=rows)] * bool(
        blueprint.alphabet.classes
    )
    state = abstract_state(blueprint, config.optimizer, mesh)
    with sharding.on(mesh):
        step = compile_step(blueprint, config, state)
        return step.trace(state, seed_of(config), tokens, mask if padded else None, *labels)


def seed_of(config: Config) -> np.uint32:
    """The seed is an argument, so that runs which differ only in it share one compiled step."""
    return np.uint32(config.seed)
