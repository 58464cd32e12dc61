"""Diffusion-LM (Li et al., 2022): the network regresses the clean embedding."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax import randomness
from langflow_jax.continuous import schedules
from langflow_jax.continuous.noising import Gamma, Latent, alpha, noise, sigma
from langflow_jax.errors import require
from langflow_jax.nn.dit import DiT, DiTConfig, Stream, linear
from langflow_jax.nn.vocabulary import Head, Logits, cross_entropy
from langflow_jax.objectives.base import Alphabet, Batch, Loss, Turn
from langflow_jax.objectives.denoiser import Denoiser, in_parts
from langflow_jax.objectives.flow import Flow


class RegressionModel(nnx.Module):
    """A DiT between two projections. The embeddings are free: nothing normalises them."""

    self_conditioned = False

    def __init__(
        self, method: "DiffusionLM", network: DiTConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        self.last_time, dimension = method.last_time, method.dimension
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (size, dimension), jnp.float32))
        self.project = linear(dimension, network.width, rngs, network.compute_dtype)
        self.backbone = DiT(network, rngs)
        self.regress = linear(network.width, dimension, rngs, zero=True)

    def table(self) -> Float[Array, "vocabulary dimension"]:
        return self.embedding[...]

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        return schedules.square_root(self.last_time + (1 - self.last_time) * u)

    def inputs(self, z: Latent, gamma: Gamma, c: Latent) -> Stream:
        return self.project(z)


class RegressionDenoiser(Denoiser):
    """ẑ is the network's output. The logits are −‖ẑ − E_v‖²/2σ², which rounds it to the nearest."""

    def both(self, z: Latent, gamma: Gamma, c: Latent) -> tuple[Latent, Logits]:
        prediction = self.model.regress(self.features(z, gamma, c))
        # σ differs between rows, so the norms are a column of the weight and not a bias.
        weight = jnp.c_[self.table, -jnp.sum(self.table**2, -1) / 2]
        features = jnp.pad(prediction, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        features /= sigma(gamma)[:, None, None] ** 2
        if self.model.backbone.config.compute_dtype == jnp.bfloat16:
            features, weight = in_parts(features, 0, 1, 0), in_parts(weight, 0, 0, 1)
        return prediction, Logits(features, Head(weight, jnp.zeros(len(weight))))


@dataclasses.dataclass(frozen=True)
class DiffusionLM(Flow):
    """Unweighted squared error on the schedule α² = 1 − √(t + 10⁻⁴)."""

    name: ClassVar[str] = "diffusion_lm"
    denoiser: ClassVar[type[Denoiser]] = RegressionDenoiser
    sampling_options: ClassVar[tuple[str, ...]] = ("grid", "noise", "guide")

    dimension: int = 128
    """The width of the embeddings."""
    rounding: float = 1.0
    """The weight of the rounding loss. Without it the embeddings collapse to a point."""
    last_time: float = 0.0
    """The t at which sampling and the bounds round to tokens. Below it they would weigh the
    regression's error up to a hundredfold, where training hardly weighs it at all."""

    def __post_init__(self) -> None:
        require(self.dimension > 0, "method.dimension must be positive.")
        require(0 <= self.last_time < 1, "method.last_time must be from 0 to below 1.")
        require(self.rounding >= 0, "method.rounding must not be negative.")

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return RegressionModel(self, network, alphabet.size, rngs)

    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        """‖ẑ − e‖² + ‖α_T·e‖², each averaged over dimensions, − log softmax((e + σ₀ε)·Eᵀ)[x]."""
        time_keys, noise_keys, rounding_keys, dropout = randomness.split(batch.keys, 4)
        denoiser = self.denoiser(model, batch.mask, dropout)
        low, high = schedules.square_root(jnp.array([0.0, 1.0]))

        gamma = schedules.square_root(turn.quantiles(time_keys)[:, 0])
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        error = (denoiser(z, gamma, jnp.zeros_like(z)) - e) ** 2 + (alpha(high) * e) ** 2
        regression = error.mean(-1).sum(where=batch.real)

        nearly = e + sigma(low) * randomness.normal(rounding_keys, *e.shape[1:])
        head = Head(
            denoiser.table.astype(model.backbone.config.compute_dtype),
            jnp.zeros(len(denoiser.table)),
        )
        rounding, _ = Logits(nearly, head).loss(cross_entropy, batch.tokens, where=batch.mask)
        total = regression + self.rounding * rounding
        return Loss(total, {"loss": total, "regression": regression, "rounding": rounding})

    def describe(self, model: Any) -> dict[str, Float[Array, ""]]:
        return {"embedding_spread": jnp.sqrt(model.table().var(0).mean())}
