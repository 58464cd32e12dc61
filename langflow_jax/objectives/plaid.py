"""Plaid (Gulrajani and Hashimoto, 2023) in RePlaid's form: trained on the SDE bound itself."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax import randomness
from langflow_jax.continuous.likelihood import prior_divergence
from langflow_jax.continuous.noising import Gamma, Latent, alpha, noise, normalise, sigma
from langflow_jax.errors import require
from langflow_jax.nn.dit import DiT, DiTConfig, Stream, linear
from langflow_jax.nn.vocabulary import Output, cross_entropy, embedding_table, expectation
from langflow_jax.objectives.base import Alphabet, Batch, Buffer, Loss, Turn
from langflow_jax.objectives.denoiser import SoftmaxDenoiser
from langflow_jax.objectives.flow import Flow, ramp_at
from langflow_jax.options import Idle

Rows = Float[Array, " batch"]

HIDDEN = 1024
SPREAD_DECAY = 0.99


class MonotoneSchedule(nnx.Module):
    """γ(t) = γ₀ + (γ₁ − γ₀)·g(t), where g is a one-layer network with positive weights."""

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


class PlaidModel(nnx.Module):
    """A DiT on projections of z and c, each scaled to unit variance. Embeddings have norm 1."""

    def __init__(self, method: "Plaid", network: DiTConfig, size: int, rngs: nnx.Rngs) -> None:
        self.dimension, self.self_conditioned = method.dimension, method.self_conditioning > 0
        self.embedding = embedding_table(size, self.dimension, rngs)
        self.project = linear(self.dimension, network.width, rngs, bias=False)
        if self.self_conditioned:
            self.recall = linear(self.dimension, network.width, rngs, bias=False, zero=True)
        self.backbone = DiT(network, rngs)
        self.output = Output(size, network.width)
        self.schedule = MonotoneSchedule(method.gamma_low, method.gamma_high, rngs)
        self.ramp = Buffer(jnp.float32(0))
        self.moments = Buffer(jnp.array([[0, 0.01], [0, 1]], jnp.float32))

    def table(self) -> Float[Array, "vocabulary dimension"]:
        return normalise(self.embedding[...]) / math.sqrt(self.dimension)

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        low, high = self.schedule.ends[...]
        return low + (high - low) * self.schedule.shape(u)

    def inputs(self, z: Latent, gamma: Gamma, c: Latent) -> Stream:
        variance = alpha(gamma) ** 2 / self.dimension + sigma(gamma) ** 2
        x = self.project(z * jax.lax.rsqrt(variance)[:, None, None])
        return x + self.recall(c * math.sqrt(self.dimension)) if self.self_conditioned else x


@jax.custom_vjp
def scale_gradient_later(x: Float[Array, "2 batch"]) -> tuple[Float[Array, "2 batch"], Rows]:
    """x, and zeros. Adding k·zeros to a loss multiplies the gradient of each row of x by its k."""
    return x, jnp.zeros_like(x[0])


scale_gradient_later.defvjp(lambda x: (scale_gradient_later(x), None), lambda _, g: (g[0] * g[1],))


@dataclasses.dataclass(frozen=True)
class Plaid(Flow):
    """Each row estimates either the reconstruction term or the diffusion term of the bound."""

    name: ClassVar[str] = "plaid"
    inherited: ClassVar[tuple[str, ...]] = ("ramp",)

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

    def idle(self) -> Idle:
        return {}

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return PlaidModel(self, network, alphabet.size, rngs)

    def advance(self, weights: dict[str, Array], step: Int[Array, ""]) -> dict[str, Array]:
        return {"ramp": ramp_at(step, self.ramp_steps, weights["ramp"])}

    def observe(self, buffers: dict[str, Array], figures: dict[str, Array]) -> dict[str, Array]:
        """The running mean and mean square of the two terms."""
        latest = [
            [figures[name], figures[f"{name}_square"]] for name in ("reconstruction", "diffusion")
        ]
        return {
            "moments": SPREAD_DECAY * buffers["moments"] + (1 - SPREAD_DECAY) * jnp.array(latest)
        }

    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        """The bound. The shape g, which cannot change it, is trained to reduce its variance."""
        time_keys, noise_keys, draft_dropout, dropout = randomness.split(batch.keys, 4)
        now, tokens = jax.random.bernoulli(turn.key, self.self_conditioning), batch.real.sum(1)

        # Rows go to the two terms in proportion to their standard deviations.
        mean, square = model.moments[...].T
        spread = jnp.sqrt(jnp.maximum(square - mean**2, 1e-12))
        share = jnp.clip(spread[0] / spread.sum(), min(1 / turn.batch_size, 0.5), 0.5)
        quantile = turn.quantiles(time_keys)[:, 0]
        rebuilds, t = quantile < share, jnp.maximum(quantile - share, 0) / (1 - share)

        trained = (
            model.table(),
            model.schedule.ends[...],
            jax.jvp(model.schedule.shape, (t,), (t * 0 + 1,)),
        )
        table, (low, high), shape = jax.tree.map(
            lambda x: jnp.where(now, jax.lax.stop_gradient(x), x), trained
        )
        (g, slope), handle = scale_gradient_later(jnp.stack(shape))
        gamma = low + (high - low) * g

        denoiser = SoftmaxDenoiser(model, batch.mask, dropout, table)
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        c = self.draft(denoiser, z, gamma, draft_dropout, now)

        def errors(logits: Array, x0: Array, e: Array, table: Array) -> Array:
            squared = jnp.sum((denoiser.joined(expectation(logits, table)) - e) ** 2, -1)
            return jnp.stack([cross_entropy(logits, x0), squared], -1)

        logits = denoiser.logits(z, gamma, c)
        both = logits.map(errors, batch.tokens, e, shared=(denoiser.rounded,))
        reconstruction, squared = both.sum(1, where=batch.real[..., None]).T / tokens
        diffusion = jnp.exp(-gamma) * (high - low) * slope / 2 * squared

        figures = {"prior": prior_divergence(e, high).sum(where=batch.real)}
        for name, term, weight in [
            ("reconstruction", reconstruction, tokens * rebuilds / share),
            ("diffusion", diffusion, tokens * ~rebuilds / (1 - share)),
        ]:
            figures |= {name: jnp.sum(weight * term), f"{name}_square": jnp.sum(weight * term**2)}
        bound = figures["prior"] + figures["reconstruction"] + figures["diffusion"]
        # d(term²) = 2·term·d(term), so g's share of the backward pass is scaled by 2·term.
        variance = jnp.sum(handle * jax.lax.stop_gradient(2 * diffusion * ~rebuilds))
        return Loss(bound + variance, {"loss": bound, **figures})

    def describe(self, model: Any) -> dict[str, Float[Array, ""]]:
        low, middle, high = model.gamma(jnp.array([0.0, 0.5, 1.0]))
        return {
            "ramp": model.ramp[...],
            "schedule/low": low,
            "schedule/middle": middle,
            "schedule/high": high,
        }
