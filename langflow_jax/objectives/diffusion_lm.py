"""Diffusion-LM (Li et al., 2022): the network regresses the clean embedding."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax.continuous import schedules
from langflow_jax.continuous.noising import Gamma, Latent, alpha, noise, per_position, sigma
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Vocabulary
from langflow_jax.models.flow import FlowModel
from langflow_jax.nn.embedding_head import EmbeddingHead, Prediction, nearest_logits
from langflow_jax.nn.layers import Stream, linear
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, Logits, TokenTable, cross_entropy
from langflow_jax.objectives.base import Loss, Metrics, StepInfo
from langflow_jax.objectives.flow import Flow
from langflow_jax.parallel import randomness


class RegressionModel(FlowModel):
    """A transformer between two projections. The embeddings are free: nothing normalises them."""

    has_softmax = False

    def __init__(
        self, method: "DiffusionLM", network: TransformerConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        self.last_time, dimension = method.last_time, method.dimension
        self.embedding = TokenTable(
            jax.random.normal(rngs.params(), (size, dimension), jnp.float32)
        )
        self.project = linear(dimension, network.width, rngs, network.compute_dtype)
        self.backbone = network.build(rngs)
        self.regress = linear(network.width, dimension, rngs, zero=True)

    def table(self) -> Float[Array, "vocabulary dimension"]:
        return self.embedding[...]

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        return schedules.square_root(self.last_time + (1 - self.last_time) * u)

    def inputs(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        return self.project(z)

    def predict(self, head: EmbeddingHead, features: Stream, z: Latent, gamma: Gamma) -> Prediction:
        """ẑ is the network's output. The logits −‖ẑ − E_v‖²/2σ² round it to the nearest token."""
        mean, variance = self.regress(features), sigma(per_position(gamma)) ** 2
        dtype = self.backbone.config.compute_dtype
        return Prediction(mean, nearest_logits(mean, head.table, variance, dtype))


@dataclasses.dataclass(frozen=True)
class DiffusionLM(Flow[RegressionModel]):
    """Diffusion-LM: regresses the embedding by squared error, on α² = 1 − √(t + 10⁻⁴)."""

    name = "diffusion_lm"

    dimension: int = 128
    """The width of the embeddings."""
    rounding: float = 1.0
    """The weight of the rounding loss. Without it the embeddings collapse to a point."""
    last_time: float = 0.0
    """The t at which sampling and the bounds stop. Near 0 they overweigh its squared error."""

    def __post_init__(self) -> None:
        require(self.dimension > 0, "method.dimension must be positive.")
        require(0 <= self.last_time < 1, "method.last_time must be from 0 to below 1.")
        require(self.rounding >= 0, "method.rounding must not be negative.")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> RegressionModel:
        return RegressionModel(self, network, vocabulary.size, rngs)

    def loss(self, model: RegressionModel, batch: Batch, step: StepInfo) -> Loss:
        """‖ẑ − e‖² + ‖α_T·e‖², each averaged over dimensions, − log softmax((e + σ₀ε)·Eᵀ)[x]."""
        time_keys, noise_keys, rounding_keys, dropout = randomness.split(batch.keys, 4)
        denoiser = model.denoiser(batch, dropout)
        low, high = schedules.square_root(jnp.array([0.0, 1.0]))

        gamma = schedules.square_root(step.uniform(time_keys))
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        error = (denoiser(z, gamma, jnp.zeros_like(z)) - e) ** 2 + (alpha(high) * e) ** 2
        regression = error.mean(-1).sum(where=batch.scored)

        nearly = e + sigma(low) * randomness.normal(rounding_keys, *e.shape[1:])
        head = Head(
            denoiser.table.astype(model.backbone.config.compute_dtype),
            jnp.zeros(len(denoiser.table)),
        )
        rounding, _ = Logits(nearly, head).loss(cross_entropy, batch.tokens, where=batch.loss_mask)
        total = regression + self.rounding * rounding
        return Loss(total, {"regression": regression, "rounding": rounding})

    def describe(self, model: RegressionModel) -> Metrics:
        return {"embedding_spread": jnp.sqrt(model.table().var(0).mean())}
