"""A continuous model seen as the function ẑ(z, γ, c) that solvers and bounds take."""

import abc
import copy
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from langflow_jax.continuous.noising import Gamma, Latent, evidence
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import Stream
from langflow_jax.nn.vocabulary import Head, Logits, expectation, tiled
from langflow_jax.objectives.base import Given
from langflow_jax.randomness import Keys
from langflow_jax.sharding import whole

NARROW = 64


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


class Denoiser(abc.ABC):
    """A model, and the rows it is about to see. Work on the tables is done once, outside loops.

    The model supplies `table()`, the embeddings E; its DiT, `backbone`, and that one's
    `inputs(z, γ, c)`; and `self_conditioned`, whether it reads c. One that was trained
    to read clean `context` also supplies `clean(tokens)`, the DiT's input at such positions.
    """

    def __init__(
        self,
        model: Any,
        mask: Bool[Array, "batch length"] | None = None,
        dropout_keys: Keys | None = None,
        table: Float[Array, "vocabulary dimension"] | None = None,
    ) -> None:
        self.model = model
        self.table = whole(model.table() if table is None else table)
        self.sight = Sight(keys=mask)
        self.dropout_keys = dropout_keys
        self.temperature = 1.0
        self.context: Given | None = None

    def but(self, **changes: Any) -> Self:
        """A copy with other attributes."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def features(self, z: Latent, gamma: Gamma, c: Latent) -> Stream:
        x = self.model.inputs(z, gamma, c)
        if self.context is not None:
            x = jnp.where(self.context.known[..., None], self.model.clean(self.context.tokens), x)
        return self.model.backbone(x, gamma, self.sight, dropout_keys=self.dropout_keys)

    @abc.abstractmethod
    def both(self, z: Latent, gamma: Gamma, c: Latent) -> tuple[Latent, Logits]:
        """ẑ, the prediction of the clean embeddings, and the logits of p(x | z), from one pass.

        Under jit, whichever is not used costs nothing.
        """

    def __call__(self, z: Latent, gamma: Gamma, c: Latent) -> Latent:
        return self.both(z, gamma, c)[0]

    def logits(self, z: Latent, gamma: Gamma, c: Latent) -> Logits:
        return self.both(z, gamma, c)[1]

    def with_known_divergence(
        self, z: Latent, gamma: Gamma, c: Latent
    ) -> tuple[Latent, Float[Array, "batch length"]]:
        """ẑ as a `divergence.Field`."""
        return self(z, gamma, c), jnp.zeros(z.shape[:2], z.dtype)

    def first_pass(self, z: Latent, gamma: Gamma, wanted: bool = True) -> Latent:
        """The self-conditioning input of the two-pass field: ẑ(z, γ, 0), or zero if not wanted."""
        zero = jnp.zeros_like(z)
        return self(z, gamma, zero) if wanted and self.model.self_conditioned else zero


class SoftmaxDenoiser(Denoiser):
    """ẑ = softmax(logits)·E, with logits = W·features + b + r·(α/σ²)·z·Eᵀ.

    The last term is the Gaussian log-likelihood of each token, which leaves the network only the
    context to learn. The model supplies `output`, which holds W and b, and `ramp`, which is r.
    """

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        dtype = model.backbone.config.compute_dtype
        weight, bias = model.output.head(dtype)
        # Narrow embeddings lie close together, and are told apart at noise levels where bfloat16
        # would move their logits by whole nats. Being narrow, they can afford more bits.
        self.precise = dtype == jnp.bfloat16 and self.table.shape[1] <= NARROW
        if dtype == jnp.bfloat16 and not self.precise:
            # e must be what a certain prediction gives, or the bounds weigh the rounding by s².
            self.table -= _beyond_bfloat16(self.table)
        self.rounded = tiled(self._parts(self.table, 0, 1, 2).astype(dtype))
        # One product on [features; r·(α/σ²)·z] and [W; E] gives both terms.
        columns = [tiled(x) for x in (weight, self._parts(self.table, 0, 0, 1))]
        self.head = Head(jnp.concatenate(columns, -1).astype(dtype), bias)

    def _parts(self, x: Array, *order: int) -> Array:
        return in_parts(x, *order) if self.precise else x

    def joined(self, mean: Float[Array, "... columns"]) -> Float[Array, "... dimension"]:
        """A mean of the embeddings, from that mean of the rows of `rounded`."""
        return mean.reshape(*mean.shape[:-1], -1, self.table.shape[1]).sum(-2)

    def _gain(self, gamma: Gamma) -> Float[Array, "batch 1 1"]:
        return self.model.ramp[...] * evidence(gamma)[:, None, None]

    def _logits(self, features: Array, z: Latent, gamma: Gamma) -> Logits:
        scaled = self._parts(self._gain(gamma) * z / self.temperature, 0, 1, 0)
        both = jnp.concatenate([features / self.temperature, scaled], -1)
        head = self.head._replace(bias=self.head.bias / self.temperature)
        return Logits(both.astype(head.weight.dtype), head)

    def both(self, z: Latent, gamma: Gamma, c: Latent) -> tuple[Latent, Logits]:
        logits = self._logits(self.features(z, gamma, c), z, gamma)
        return self.joined(logits.expect(self.rounded)), logits

    def with_known_divergence(
        self, z: Latent, gamma: Gamma, c: Latent
    ) -> tuple[Latent, Float[Array, "batch length"]]:
        """The last term's own share of the divergence is r·(α/σ²)·(E_p‖E_v‖² − ‖ẑ‖²)."""

        def moments(logits: Array, table: Array, norms: Array) -> tuple[Array, Array]:
            weights = jax.nn.softmax(jax.lax.stop_gradient(logits))
            return self.joined(expectation(logits, table)), jnp.sum(weights * norms, -1)

        norms = jnp.sum(self.table**2, -1)
        logits = self._logits(self.features(z, gamma, c), jax.lax.stop_gradient(z), gamma)
        mean, square = logits.map(moments, shared=(self.rounded, norms))
        return mean, self._gain(gamma)[..., 0] * (square - jnp.sum(mean**2, -1))
