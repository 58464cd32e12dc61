"""Uniform-state diffusion with a Gaussian curriculum (Sahoo et al., 2025)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax import randomness
from langflow_jax.discrete import duality, schedule, scores
from langflow_jax.discrete.kernels import Resampling, Span, uniform_row_entropy
from langflow_jax.discrete.schedule import Times
from langflow_jax.errors import require
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.objectives import base, tokens
from langflow_jax.objectives.base import Alphabet, Batch, Tokens
from langflow_jax.options import Idle, idle_if
from langflow_jax.randomness import Keys

TEMPERATURE = 1e-3
"""Of the softmax through which the curriculum shows the network the Gaussian latent."""


def token_loss(logits: Array, x0: Array, xt: Array, sigma: Times, rate: Times) -> Array:
    """ℓ = α′/(Vα)·[V/a_i − V/b_i − Σ_j (a_j/a_i)·log(b_i·a_j/(b_j·a_i))], with i = x_t.

    Here a = Vα·onehot(x₀) + 1 − α and b = Vα·p + 1 − α. Both sum to V, so this is the score
    entropy of S = b/b_i, times `rate` = −α′/α, a form that holds up in float32.
    """
    log_s = scores.log_ratios(jax.nn.softmax(logits), xt, sigma)
    return rate * scores.uniform_entropy(log_s, x0, xt, sigma)


@dataclasses.dataclass(frozen=True)
class DUO(base.Objective):
    """Redraws each token uniformly with probability 1 − α. Without the curriculum it is UDLM."""

    name: ClassVar[str] = "duo"
    estimators: ClassVar[Mapping[str, base.Estimator]] = {"elbo": base.Estimator("bound", 32)}
    samplers: ClassVar[tuple[str, ...]] = ("ancestral", "greedy_tail")
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature", "nucleus")

    curriculum_steps: int = 0
    """Steps at the start that train on the Gaussian latent. Their loss is not a likelihood."""
    gamma_low: float = -3.55
    """The curriculum's γ at t = 0. The range suits a vocabulary near 50,000."""
    gamma_high: float = -1.85
    """The curriculum's γ at t = 1."""

    def __post_init__(self) -> None:
        require(self.curriculum_steps >= 0, "method.curriculum_steps must not be negative.")
        require(self.gamma_low < self.gamma_high, "method.gamma_low must be below gamma_high.")

    def idle(self) -> Idle:
        keys = "method.gamma_low method.gamma_high"
        return {
            **super().idle(),
            **idle_if(not self.curriculum_steps, keys, "without a curriculum"),
        }

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return tokens.TokenModel(network, Resampling(alphabet.size), rngs)

    def gaussian_noise(self, t: Times, states: int) -> tuple[Times, Times, Times]:
        """γ(t), and the σ = −log α and dσ/dt of the uniform-state noise that it amounts to."""
        width = self.gamma_high - self.gamma_low
        gamma = self.gamma_low + t * width
        alpha, slope = jax.jvp(lambda g: duality.survival(g, states), (gamma,), (t * 0 + width,))
        alpha = jnp.clip(alpha, 1e-6, 1 - 1e-6)
        return gamma, -jnp.log(alpha), -slope / alpha

    def loss(self, model: Any, batch: Batch, turn: base.Turn) -> base.Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        t, states = schedule.training_time(turn.quantiles(time_keys)[:, 0]), model.kernel.states

        def hard() -> tuple[Array, ...]:
            xt = model.kernel.corrupt(batch.tokens, schedule.sigma(t), noise_keys)
            return xt, model.embed(xt), schedule.sigma(t), schedule.rate(t)

        def soft() -> tuple[Array, ...]:
            gamma, sigma, rate = self.gaussian_noise(t, states)
            ids, noise = duality.largest_coordinates(noise_keys, batch.tokens, states)
            y = duality.gaussian_latent(noise, gamma)
            xt = duality.winner(ids, y)
            mixed = jnp.sum(jax.nn.softmax(y / TEMPERATURE)[..., None] * model.embed(ids), -2)
            return xt, mixed, sigma, rate

        if self.curriculum_steps:
            xt, x, sigma, rate = jax.lax.cond(turn.step <= self.curriculum_steps, soft, hard)
        else:
            xt, x, sigma, rate = hard()
        logits = model(x, sigma, Sight(keys=batch.mask), dropout)
        arguments = (batch.tokens, xt, *tokens.per_token((sigma, rate), xt))
        return tokens.plain_loss(logits, token_loss, *arguments, where=batch.mask)

    def nll(
        self, model: Any, batch: Batch, scoring: base.Scoring, effort: base.Effort
    ) -> base.Terms:
        """The integral from t = 0, where ℓ grows like 1/t. With t = u² its variance is finite."""

        def integrand(u: Times, keys: Keys) -> Float[Array, " batch"]:
            t = jnp.maximum(u**2, 1e-8)
            xt, logits = tokens.corrupted(model, batch, schedule.sigma(t), keys)
            noise = tokens.per_token((schedule.sigma(t), schedule.rate(t)), xt)
            return 2 * u * logits.map(token_loss, batch.tokens, xt, *noise).sum(1, where=batch.real)

        states = model.kernel.states
        prior = math.log(states) - uniform_row_entropy(states, schedule.sigma(jnp.ones(())))
        return {
            "diffusion": randomness.stratified_mean(integrand, batch.keys, effort.steps),
            "prior": tokens.constant_term(prior, batch),
        }

    def sample(
        self,
        model: Any,
        keys: Keys,
        sampling: base.Sampling,
        given: base.Given,
        watch: base.Watch | None = None,
    ) -> Tokens:
        """Equal steps of t, then a clean-up to α = 1. The greedy tail takes the argmax there."""
        sigmas = schedule.sigma(jnp.r_[jnp.linspace(1, schedule.LAST_TIME, sampling.steps), 0])

        def step(x: Tokens, call: Int[Array, ""], keys: Array) -> Tokens:
            span = Span(jnp.full(x.shape, sigmas[call + 1]), jnp.full(x.shape, sigmas[call]))
            greedy = call == sampling.steps - 1 if sampling.sampler == "greedy_tail" else None
            return tokens.posterior_step(
                model, model.kernel, x, span.late[:, 0], span, keys, sampling, greedy
            )

        return tokens.reverse_chain(step, model.kernel, keys, sampling, given, watch)
