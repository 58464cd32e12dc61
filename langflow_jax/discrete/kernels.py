"""Forward processes on one token. None forms a V × V matrix for a step.

Each is exp(time · R) for a rate matrix R, so the kernel from one time to a later one is the kernel
at their difference.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Int

from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys

Vectors = Float[Array, "... states"]
Ids = Int[Array, "..."]
Time = Float[Array, "..."]


class Kernel(Protocol):
    """A row-stochastic matrix Q(time), known by its products."""

    @property
    def prior(self) -> Float[Array, " states"]:
        """The distribution that every row tends to."""

    def carry(self, v: Vectors, time: Time) -> Vectors:
        """v · Q(time)."""

    def column(self, x: Ids, time: Time) -> Vectors:
        """Q(time)[:, x]: the probability of reaching x from each state."""

    def row(self, x: Ids, time: Time) -> Vectors:
        """Q(time)[x]: the probability of reaching each state from x."""

    def corrupt(self, x: Int[Array, "batch length"], time: Time, keys: Keys) -> Ids:
        """A draw from Q(time)[x] for each position, with one time for each row."""


def one_hot(x: Ids, kernel: Kernel) -> Vectors:
    return jax.nn.one_hot(x, len(kernel.prior), dtype=kernel.prior.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Resampling:
    """A token survives with probability exp(−time). Otherwise it is masked, or drawn uniformly."""

    states: int
    mask_id: int | None = None

    @property
    def prior(self) -> Float[Array, " states"]:
        if self.mask_id is None:
            return jnp.full(self.states, 1 / self.states)
        return jax.nn.one_hot(self.mask_id, self.states)

    def carry(self, v: Vectors, time: Time, mass: float | None = None) -> Vectors:
        """`mass`, if the sum of v is known, saves a pass over it."""
        time, total = time[..., None], mass or v.sum(-1, keepdims=True)
        return jnp.exp(-time) * v - jnp.expm1(-time) * total * self.prior

    def column(self, x: Ids, time: Time) -> Vectors:
        time = time[..., None]
        return jnp.exp(-time) * one_hot(x, self) - jnp.expm1(-time) * self.prior[x][..., None]

    def row(self, x: Ids, time: Time) -> Vectors:
        return self.carry(one_hot(x, self), time, 1)

    def corrupt(self, x: Int[Array, "batch length"], time: Time, keys: Keys) -> Ids:
        """Each position may have a time of its own."""
        whether, which = randomness.split(keys, 2)
        lost = randomness.uniform(whether, x.shape[1]) < -jnp.expm1(-time).reshape(len(x), -1)
        if self.mask_id is not None:
            return jnp.where(lost, self.mask_id, x)
        return jnp.where(lost, randomness.integers(which, self.states, x.shape[1]), x)


def uniform_row_entropy(states: int, time: Time) -> Time:
    """The entropy of a row of the uniform kernel. log V minus this is its KL from the prior."""
    other = -jnp.expm1(-time) / states
    moved = (states - 1) * other
    return -(1 - moved) * jnp.log1p(-moved) - xlogy(moved, other)


class Span(NamedTuple):
    """One reverse step, from a `late` time of the kernel to an `early` one."""

    early: Time
    late: Time


def posterior(kernel: Kernel, p: Vectors, x: Ids, span: Span) -> Vectors:
    """post(p) ∝ Q(late − early)[:, x] ⊙ p·Q(early).

    For a one-hot p it is the true posterior of the earlier token given the later one, x.
    """
    return _normalised(kernel.column(x, span.late - span.early) * kernel.carry(p, span.early))


def _normalised(weights: Vectors) -> Vectors:
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)


def relative_entropy(q: Vectors, p: Vectors) -> Float[Array, "..."]:
    """KL(q ‖ p), with 0·log 0 = 0."""
    return jnp.sum(q * (jnp.log(jnp.maximum(q, 1e-30)) - jnp.log(jnp.maximum(p, 1e-30))), -1)


def step_divergence(
    logits: Vectors, x0: Ids, xt: Ids, span: Span, kernel: Kernel
) -> Float[Array, "..."]:
    """KL(post(x₀) ‖ post(softmax(logits))): one step's term of the D3PM bound."""
    step = kernel.column(xt, span.late - span.early)
    truth = _normalised(step * kernel.row(x0, span.early))
    predicted = _normalised(step * kernel.carry(jax.nn.softmax(logits), span.early))
    return relative_entropy(truth, predicted)
