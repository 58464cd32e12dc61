"""The output layer of a continuous model, with the fused and low-precision forms that it needs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from langflow_jax.nn.layers import Stream
from langflow_jax.nn.vocabulary import Head, Logits, expectation, tiled

Latent = Float[Array, "batch length dimension"]
Table = Float[Array, "vocabulary dimension"]

NARROW = 64


class Prediction(NamedTuple):
    """What the network expects the finished rows to be. A guide is a function of this."""

    embeddings: Latent
    """ẑ."""
    logits: Logits
    known_divergence: Float[Array, "batch length"] | None = None
    """The part of ∇·ẑ that is given in closed form, and that differentiating ẑ leaves out."""

    def expect(self, table: Float[ArrayLike, "vocabulary k"]) -> Float[Array, "batch length k"]:
        """The mean of a table's rows under each position's distribution over tokens."""
        return self.logits.expect(jnp.asarray(table, jnp.float32))


def _beyond_bfloat16(x: Array) -> Array:
    """What rounding x to bfloat16 loses. XLA may remove a pair of casts, but not this."""
    return jax.lax.stop_gradient(x - jax.lax.reduce_precision(x, 8, 7))


def in_parts(x: Array, *order: int) -> Array:
    """x's first (0), next (1) and last (2) eight bits, side by side in bfloat16.

    A product of the parts 0, 1, 0 with another array's 0, 0, 1 is right to about 16 bits.
    """
    rest = _beyond_bfloat16(x)
    last = _beyond_bfloat16(rest)
    parts = (x - rest, rest - last, last)
    return jnp.concatenate([parts[part] for part in order], -1).astype(jnp.bfloat16)


def nearest_logits(x: Latent, table: Table, variance: Array, dtype: jnp.dtype) -> Logits:
    """−‖x − E_v‖²/(2·variance), up to a constant."""
    # The variance differs between rows, so the norms are a column of the weight and not a bias.
    weight = jnp.c_[table, -jnp.sum(table**2, -1) / 2]
    features = jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1) / variance
    if dtype == jnp.bfloat16:
        features, weight = in_parts(features, 0, 1, 0), in_parts(weight, 0, 0, 1)
    return Logits(features, Head(weight, jnp.zeros(len(weight))))


@dataclasses.dataclass(frozen=True)
class EmbeddingHead:
    """The embeddings E and a head (W, b), prepared once, outside any loop."""

    table: Table
    """E, as every other part of the model must see it."""
    joint: Head
    """[W; E] and b, so that one product gives both terms of the logits."""
    rounded: Array
    """E in the precision of products."""
    precise: bool = False
    temperature: float = 1.0
    closed_form: bool = False
    """Whether a prediction gives the logit term's share of its divergence in closed form."""

    @classmethod
    def of(cls, table: Table, head: Head, temperature: float = 1.0) -> "EmbeddingHead":
        dtype = head.weight.dtype
        # Narrow embeddings lie close together, and are told apart at noise levels where bfloat16
        # would move their logits by whole nats. Being narrow, they can afford more bits.
        precise = dtype == jnp.bfloat16 and table.shape[1] <= NARROW
        if dtype == jnp.bfloat16 and not precise:
            # e must be what a certain prediction gives, or the bounds weigh the rounding by s².
            table -= _beyond_bfloat16(table)
        rounded, right = (in_parts(table, 0, *x) if precise else table for x in [(1, 2), (0, 1)])
        weight = jnp.concatenate([tiled(head.weight), tiled(right)], -1).astype(dtype)
        joint = Head(weight, head.bias / temperature)
        return cls(table, joint, tiled(rounded.astype(dtype)), precise, temperature)

    def mean(self, logits: Float[Array, "... vocabulary"], rounded: Array) -> Array:
        """softmax(logits)·E, for a row function of `Logits.map` that shares `rounded`."""
        return self._joined(expectation(logits, rounded))

    def _joined(self, mean: Float[Array, "... columns"]) -> Float[Array, "... dimension"]:
        return mean.reshape(*mean.shape[:-1], -1, self.table.shape[1]).sum(-2)

    def __call__(
        self, features: Stream, z: Latent, weight: Float[Array, "batch #length 1"]
    ) -> Prediction:
        """logits = W·features + b + weight·z·Eᵀ, and ẑ = softmax(logits)·E.

        `z` must be the latent itself, since the closed form takes the term to be linear in it.
        """
        scaled = weight * (jax.lax.stop_gradient(z) if self.closed_form else z) / self.temperature
        scaled = in_parts(scaled, 0, 1, 0) if self.precise else scaled
        both = jnp.concatenate([features / self.temperature, scaled], -1)
        logits = Logits(both.astype(self.joint.weight.dtype), self.joint)
        if not self.closed_form:
            return Prediction(self._joined(logits.expect(self.rounded)), logits)

        def moments(logits: Array, rounded: Array, norms: Array) -> tuple[Array, Array]:
            weights = jax.nn.softmax(jax.lax.stop_gradient(logits))
            return self.mean(logits, rounded), jnp.sum(weights * norms, -1)

        # The term's share of the divergence is weight·(E_p‖E_v‖² − ‖ẑ‖²).
        mean, square = logits.map(moments, shared=(self.rounded, jnp.sum(self.table**2, -1)))
        return Prediction(mean, logits, weight[..., 0] * (square - jnp.sum(mean**2, -1)))
