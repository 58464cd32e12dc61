"""One update, as a single compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import Array, Int

from langflow_jax.config import Config
from langflow_jax.models.base import Positions, Tokens
from langflow_jax.nn.products import on_old_cpu_compiler
from langflow_jax.objectives.base import Metrics
from langflow_jax.parallel import sharding
from langflow_jax.spec import ModelSpec
from langflow_jax.training.loss import step_loss
from langflow_jax.training.optimizer import clipped, make_optimizer, update_ema
from langflow_jax.training.state import TrainState, abstract_state, shardings_of


def train_step(
    spec: ModelSpec,
    config: Config,
    state: TrainState,
    seed: Int[Array, ""],
    tokens: Tokens,
    mask: Positions | None,
    labels: Int[Array, " batch"] | None = None,
    given: Positions | None = None,
) -> tuple[TrainState, Metrics]:
    """The state after one update on a global batch of `sharding.dealt` rows, and its metrics."""
    step, params = state.step + 1, state.params
    numbers = jnp.asarray(sharding.dealt(len(tokens), sharding.device_count()))
    loss = step_loss(spec, params, state.buffers, seed, step, numbers, tokens, mask, labels, given)
    gradient = functools.partial(jax.grad(loss.part, has_aux=True), params)
    grads, metrics = sharding.sum_in_parts(gradient, loss.rows, config.train.accumulation or 1)

    updates, opt_state = make_optimizer(config.optimizer, spec).update(
        grads, state.opt_state, params
    )
    params = optax.apply_updates(params, updates)
    ema = update_ema(config.optimizer, state.ema, params, step)
    norm = optax.tree.norm({name: grads[name] for name, counts in clipped(spec).items() if counts})
    state = TrainState(step, params, loss.buffers_after(metrics), ema, opt_state)
    return state, sharding.replicate(metrics | {"gradient_norm": norm})


def compile_step(spec: ModelSpec, config: Config, state: TrainState) -> jax.stages.Wrapped:
    """`train_step` under jit, as `step(state, seed, tokens, mask)`. It overwrites the state."""
    # On a CPU, JAX 0.10 starts every recomputation early, which nearly doubles the memory.
    frugal = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    return jax.jit(
        functools.partial(train_step, spec, config),
        out_shardings=(shardings_of(state), None),
        donate_argnums=0,
        compiler_options=frugal if on_old_cpu_compiler() else {},
    )


def trace_step(
    spec: ModelSpec, config: Config, mesh: Mesh | AbstractMesh, padded: bool = False
) -> jax.stages.Traced:
    """The step on abstract arguments, to compile, or to inspect for devices that are not here."""
    shape = config.train.batch_size, spec.vocabulary.length
    rows = NamedSharding(mesh, sharding.ROWS)
    tokens, mask = (jax.ShapeDtypeStruct(shape, kind, sharding=rows) for kind in (jnp.int32, bool))
    labels = jax.ShapeDtypeStruct(shape[:1], jnp.int32, sharding=rows)
    more = (None, mask) if spec.vocabulary.paired else (labels,) * bool(spec.vocabulary.classes)
    state = abstract_state(spec, config.optimizer, mesh)
    with sharding.on(mesh):
        step = compile_step(spec, config, state)
        return step.trace(state, seed_of(config), tokens, mask if padded else None, *more)


def seed_of(config: Config) -> np.uint32:
    """The seed is an argument, so that runs which differ only in it share one compiled step."""
    return np.uint32(config.seed)
