"""Plaid (Gulrajani and Hashimoto, 2023) in RePlaid's form: trained on the SDE bound itself."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax.continuous.likelihood import prior_divergence
from langflow_jax.continuous.noising import (
    Gamma,
    Latent,
    alpha,
    noise,
    normalise,
    per_position,
    sigma,
)
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Vocabulary
from langflow_jax.nn.layers import Stream, linear
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Output, cross_entropy, embedding_table
from langflow_jax.nn.weights import Buffer, Inherited
from langflow_jax.objectives.base import Loss, Metrics, StepInfo
from langflow_jax.objectives.flow import Flow
from langflow_jax.objectives.langflow import LogitTermModel, first_pass_or_zero
from langflow_jax.parallel import randomness

Rows = Float[Array, " batch"]

HIDDEN = 1024
SPREAD_DECAY = 0.99


class MonotoneSchedule(nnx.Module):
    """γ(t) = γ₀ + (γ₁ − γ₀)·g(t), where g is a one-layer network with positive weights."""

    role = "schedule"

    def __init__(self, low: float, high: float, rngs: nnx.Rngs) -> None:
        self.ends = nnx.Param(jnp.array([low, high], jnp.float32))
        self.slopes, self.offsets, self.heights = (
            nnx.Param(jax.random.normal(rngs.params(), (HIDDEN,), jnp.float32)) for _ in range(3)
        )

    def shape(self, t: Float[Array, "..."]) -> Float[Array, "..."]:
        """g, which rises from 0 to 1."""

        def network(t: Array) -> Array:
            hidden = jnp.tanh(
                nnx.softplus(self.slopes[...]) * (t[..., None] - 0.5) + self.offsets[...]
            )
            return jnp.sum(nnx.softplus(self.heights[...]) * hidden, -1)

        first, last = network(jnp.array([0.0, 1.0]))
        return (network(t) - first) / (last - first)


class PlaidModel(LogitTermModel):
    """A transformer on projections of z and c, each of unit variance. Embeddings have norm 1."""

    def __init__(
        self, method: "Plaid", network: TransformerConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        self.latent_width, self.self_conditioned = method.dimension, method.self_conditioning > 0
        self.embedding = embedding_table(size, method.dimension, rngs)
        self.project = linear(method.dimension, network.width, rngs, bias=False)
        if self.self_conditioned:
            self.self_cond = linear(method.dimension, network.width, rngs, bias=False, zero=True)
        self.backbone = network.build(rngs)
        self.output = Output(size, network.width)
        self.schedule = MonotoneSchedule(method.gamma_low, method.gamma_high, rngs)
        self.ramp = Inherited(jnp.float32(0))
        self.moments = Buffer(jnp.array([[0, 0.01], [0, 1]], jnp.float32))

    def table(self) -> Float[Array, "vocabulary dimension"]:
        return normalise(self.embedding[...]) / math.sqrt(self.latent_width)

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        low, high = self.schedule.ends[...]
        return low + (high - low) * self.schedule.shape(u)

    def inputs(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        gamma, width = per_position(gamma), self.latent_width
        x = self.project(z * jax.lax.rsqrt(alpha(gamma) ** 2 / width + sigma(gamma) ** 2))
        return x + self.self_cond(self_cond * math.sqrt(width)) if self.self_conditioned else x


@jax.custom_vjp
def scale_gradient_later(x: Float[Array, "2 batch"]) -> tuple[Float[Array, "2 batch"], Rows, Array]:
    """x, and two zeros, a and b. Adding Σ k·a + b to a loss multiplies each row's gradient by k.

    b's cotangent tells by what the whole loss is multiplied afterwards, which must count only once.
    """
    return x, jnp.zeros_like(x[0]), jnp.zeros((), x.dtype)


scale_gradient_later.defvjp(
    lambda x: (scale_gradient_later(x), None),
    lambda _, g: (g[0] * jnp.where(g[2] == 0, 0, g[1] / g[2]),),
)


@dataclasses.dataclass(frozen=True)
class Plaid(Flow[PlaidModel]):
    """Plaid: Gaussian diffusion on embeddings, trained on its variational bound.

    Each row estimates either the bound's reconstruction term or its diffusion term.
    """

    name = "plaid"

    dimension: int = 16
    """The width of the embeddings."""
    self_conditioning: float = 0.25
    """Share of steps that condition on a first pass. They train no embedding and no schedule."""
    ramp_steps: int = 5000
    """Steps over which the Gaussian logit term rises from 0 to its full weight."""
    gamma_low: float = -3.0
    """γ₀ at the start."""
    gamma_high: float = 6.0
    """γ₁ at the start."""

    def __post_init__(self) -> None:
        require(self.dimension > 1, "method.dimension must be at least 2.")
        require(
            0 <= self.self_conditioning < 1, "method.self_conditioning must be from 0 to below 1."
        )
        require(self.ramp_steps >= 0, "method.ramp_steps must not be negative.")
        require(self.gamma_low < self.gamma_high, "method.gamma_low must be below gamma_high.")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> PlaidModel:
        return PlaidModel(self, network, vocabulary.size, rngs)

    def before_step(self, model: PlaidModel, step: Int[Array, ""]) -> None:
        model.ramp.set_value(model.ramp_at(step, self.ramp_steps))

    def after_step(self, model: PlaidModel, metrics: Metrics) -> None:
        """The running mean and mean square of the two terms, if the loss has them."""
        if "diffusion_square" not in metrics:
            return
        latest = [[metrics[x], metrics[f"{x}_square"]] for x in ("reconstruction", "diffusion")]
        kept = SPREAD_DECAY * model.moments[...]
        model.moments.set_value(kept + (1 - SPREAD_DECAY) * jnp.array(latest))

    def loss(self, model: PlaidModel, batch: Batch, step: StepInfo) -> Loss:
        """The bound. The shape g, which cannot change it, is trained to reduce its variance."""
        time_keys, noise_keys, first_dropout, dropout = randomness.split(batch.keys, 4)
        now, tokens = jax.random.bernoulli(step.key, self.self_conditioning), batch.scored.sum(1)

        # Rows go to the two terms in proportion to their standard deviations.
        mean, square = model.moments[...].T
        spread = jnp.sqrt(jnp.maximum(square - mean**2, 1e-12))
        share = jnp.clip(spread[0] / spread.sum(), min(1 / step.batch_size, 0.5), 0.5)
        quantile = step.uniform(time_keys)
        rebuilds, t = quantile < share, jnp.maximum(quantile - share, 0) / (1 - share)

        trained = (
            model.table(),
            model.schedule.ends[...],
            jax.jvp(model.schedule.shape, (t,), (t * 0 + 1,)),
        )
        table, (low, high), shape = jax.tree.map(
            lambda x: jnp.where(now, jax.lax.stop_gradient(x), x), trained
        )
        (g, slope), handle, unit = scale_gradient_later(jnp.stack(shape))
        gamma = low + (high - low) * g

        denoiser = model.denoiser(batch, dropout, table=table)
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        self_cond = first_pass_or_zero(model, batch, z, gamma, first_dropout, now)

        def errors(logits: Array, x0: Array, e: Array, rounded: Array) -> Array:
            squared = jnp.sum((denoiser.head.mean(logits, rounded) - e) ** 2, -1)
            return jnp.stack([cross_entropy(logits, x0), squared], -1)

        logits = denoiser.logits(z, gamma, self_cond)
        both = logits.map(errors, batch.tokens, e, shared=(denoiser.head.rounded,))
        reconstruction, squared = both.sum(1, where=batch.scored[..., None]).T / jnp.maximum(
            tokens, 1
        )
        diffusion = jnp.exp(-gamma) * (high - low) * slope / 2 * squared

        metrics = {"prior": prior_divergence(e, high).sum(where=batch.scored)}
        for name, term, weight in [
            ("reconstruction", reconstruction, tokens * rebuilds / share),
            ("diffusion", diffusion, tokens * ~rebuilds / (1 - share)),
        ]:
            metrics |= {name: jnp.sum(weight * term), f"{name}_square": jnp.sum(weight * term**2)}
        bound = metrics["prior"] + metrics["reconstruction"] + metrics["diffusion"]
        # d(term²) = 2·term·d(term), so g's share of the backward pass is scaled by 2·term.
        variance = jnp.sum(handle * jax.lax.stop_gradient(2 * diffusion * ~rebuilds)) + unit
        return Loss(bound + variance, metrics)

    def describe(self, model: PlaidModel) -> Metrics:
        low, middle, high = model.gamma(jnp.array([0.0, 0.5, 1.0]))
        return {
            "ramp": model.ramp[...],
            "schedule/low": low,
            "schedule/middle": middle,
            "schedule/high": high,
        }
