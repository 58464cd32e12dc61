"""An update's loss as a pure function, for the trainer and for a loop of the user's own."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key

from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Positions, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.objectives.base import Loss, Metrics, StepInfo
from langflow_jax.objectives.hooks import AfterStep, Augments, BeforeStep
from langflow_jax.parallel import randomness
from langflow_jax.spec import ModelSpec

NULL_CLASS_SHARE = 0.1
"""Labelled rows that are trained without their label, for classifier-free guidance."""


class StepLoss(NamedTuple):
    """`part(params, *rows)` is the loss and metrics of any of the rows. Those of parts add up."""

    part: Callable[..., tuple[Float[Array, ""], Metrics]]
    rows: tuple
    buffers_after: Callable[[Metrics], Weights]


def step_keys(seed: ArrayLike, step: ArrayLike) -> Key[Array, " 2"]:
    """The key for a step's shared choices, and the one that its rows' keys derive from."""
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), step))


def step_loss(
    spec: ModelSpec,
    params: Weights,
    buffers: Weights,
    seed: ArrayLike,
    step: Int[Array, ""],
    numbers: Int[Array, " batch"],
    tokens: Tokens,
    mask: Positions | None = None,
    labels: Int[Array, " batch"] | None = None,
    given: Positions | None = None,
) -> StepLoss:
    """The mean loss a scored token at update `step`, for rows with these `numbers` in its batch."""
    objective, fixed = spec.objective, jax.lax.stop_gradient(params)
    if isinstance(objective, BeforeStep):
        buffers = buffers | spec.changed(fixed | buffers, objective.before_step, step)
    shared, own = step_keys(seed, step)
    batch = Batch(tokens, mask, randomness.row_keys(own, numbers), given)
    if isinstance(objective, Augments):
        batch = objective.augment(batch)
    spec.check_length(tokens.shape[1])
    require(
        batch.given is None or spec.abstract.reads_given,
        f"{objective.name}'s samplers would not read given tokens as it would learn to. Set "
        "method.context, where there is that key, or the model's `reads_given`.",
    )
    scored = jnp.maximum(objective.scored(batch).sum(), 1)
    if labels is not None:
        dropped = randomness.uniform(randomness.fold(batch.keys, 2**31 - 1)) < NULL_CLASS_SHARE
        labels = jnp.where(dropped, -1, labels)

    def part(
        params: Weights, batch: Batch, numbers: Array, labels: Array | None
    ) -> tuple[Array, Metrics]:
        info = StepInfo(step, shared, numbers, len(tokens))
        loss = objective.loss(spec.bind(params | buffers, labels, given=batch.given), batch, info)
        require(
            isinstance(loss, Loss) and not any(map(jnp.ndim, jax.tree.leaves(loss))),
            f"{objective.name}'s loss must return Loss(total, metrics), of sums over its tokens.",
        )
        return jax.tree.map(lambda x: x / scored, (loss.total, {"loss": loss.total} | loss.metrics))

    def buffers_after(metrics: Metrics) -> Weights:
        if not isinstance(objective, AfterStep):
            return buffers
        return buffers | spec.changed(fixed | buffers, objective.after_step, metrics)

    return StepLoss(part, (batch, numbers, labels), buffers_after)
