"""Kernels that move a token along a graph, and the clock that paces them.

Their time is a pair: how long the token walks on the graph, and how long it is resampled
uniformly. The two commute. The uniform part lets a disconnected graph mix, and keeps every
probability above the rounding error of a transform.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langflow_jax.discrete.blocks import Blockwise
from langflow_jax.discrete.draws import from_weights
from langflow_jax.discrete.kernels import Ids, Resampling, Time, Vectors, one_hot, relative_entropy
from langflow_jax.nn.products import matmul
from langflow_jax.nn.vocabulary import walk
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys

Pair = Float[Array, "... 2"]


class Spectrum(NamedTuple):
    """A small graph, by the eigendecomposition of its symmetric rate matrix R."""

    values: Float[Array, " states"]
    vectors: Float[Array, "states states"]

    def diffuse(self, v: Vectors, time: Time) -> Vectors:
        """v · exp(time · R)."""
        return v + self._change(matmul(v, self.vectors), time)

    def column(self, x: Ids, time: Time) -> Vectors:
        """exp(time · R)[x]."""
        start = jax.nn.one_hot(x, len(self.values), dtype=self.vectors.dtype)
        return start + self._change(self.vectors[x], time)

    def _change(self, modes: Vectors, time: Time) -> Vectors:
        """Only the change is transformed, since the whole's rounding would rival a step's floor."""
        return matmul(modes * jnp.expm1(time[..., None] * self.values), self.vectors.T)


class Spreading(NamedTuple):
    """The `Kernel` of a graph."""

    graph: Spectrum | Blockwise
    uniform: Resampling

    @property
    def prior(self) -> Float[Array, " states"]:
        return self.uniform.prior

    def _resampled(
        self, v: Vectors, walked: Vectors, time: Pair, mass: float | None = None
    ) -> Vectors:
        """Rounding may not make a probability negative, nor move anything in no time."""
        walked = jnp.where(time[..., :1] > 0, jnp.maximum(walked, 0), v)
        return self.uniform.carry(walked, time[..., 1], mass)

    def carry(self, v: Vectors, time: Pair) -> Vectors:
        return self._resampled(v, self.graph.diffuse(v, time[..., 0]), time)

    def column(self, x: Ids, time: Pair) -> Vectors:
        return self._resampled(one_hot(x, self), self.graph.column(x, time[..., 0]), time, 1)

    def row(self, x: Ids, time: Pair) -> Vectors:
        return self.column(x, time)

    def corrupt(self, x: Int[Array, "batch length"], time: Pair, keys: Keys) -> Ids:
        if isinstance(self.graph, Blockwise):
            walking, resampling = randomness.split(keys, 2)
            walked = self.graph.move(x, time[:, 0], walking)
            return self.uniform.corrupt(walked, time[:, 1], resampling)

        def draw(kernel: Spreading, x: Ids, time: Pair, keys: Array) -> Ids:
            return from_weights(kernel.row(x, time), keys)

        times = jnp.broadcast_to(time[:, None], (*x.shape, 2))
        keys = randomness.token_keys(keys, jnp.arange(x.shape[1]))
        return walk(draw, self, (x, times, keys), len(self.prior))


def even_clock(
    kernel: Spreading, tokens: Int[np.ndarray, " count"], steps: int, uniform_rate: float
) -> Float[np.ndarray, " steps+1"]:
    """Walking times τ₀ = 0 … τ_T at which the mutual information of x₀ and x_k falls linearly.

    The information is measured on 32 of the corpus's `tokens`, with uniform resampling for
    `uniform_rate` · τ. τ_T is the first time tried at which they are 0.003 nats from the prior.
    """
    sample = np.sort(tokens)[(2 * np.arange(32) + 1) * len(tokens) // 64]
    unigram = np.bincount(tokens, minlength=len(kernel.prior)) / len(tokens)

    @jax.jit
    def advance(kernel: Spreading, rows: Vectors, time: Time) -> tuple[Vectors, Array, Array]:
        rows = kernel.carry(rows, jnp.tile(time * jnp.array([1, uniform_rate]), (len(rows), 1)))
        information = relative_entropy(rows[1:], rows[0]).mean()
        return rows, information, relative_entropy(rows[1:], kernel.prior).mean()

    rows = jnp.concatenate([unigram[None], one_hot(jnp.asarray(sample), kernel)])
    times, informations, from_prior = [0.0], [-np.log(unigram[sample]).mean()], np.inf
    while from_prior > 0.003:
        times.append(max(1e-4, 1.3 * times[-1]))
        rows, information, from_prior = advance(kernel, rows, times[-1] - times[-2])
        # Rounding must not make the curve rise, since it is inverted below.
        informations.append(min(float(information), informations[-1] - 1e-9))
    targets = np.linspace(informations[0], informations[-1], steps + 1)
    return np.interp(-targets, -np.array(informations), times)
