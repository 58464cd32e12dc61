"""Uniform-state diffusion with a Gaussian curriculum (Sahoo et al., 2025), and its student."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax import schema
from langflow_jax.discrete import duality, schedule, scores
from langflow_jax.discrete.kernels import Resampling, Span, uniform_row_entropy
from langflow_jax.discrete.schedule import PairLoss, Times
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Tokens, Vocabulary
from langflow_jax.models.tokens import TokenModel, per_token
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, cross_entropy
from langflow_jax.objectives.base import (
    DiscreteDiffusion,
    Estimator,
    Loss,
    Scoring,
    StepInfo,
    Terms,
    constant_term,
)
from langflow_jax.objectives.distillation import Student
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.discrete import ChainSampler

TEMPERATURE = 1e-3
"""Of the softmax through which the curriculum shows the network the Gaussian latent."""


def token_loss(logits: Array, x0: Array, xt: Array, sigma: Times, rate: Times) -> Array:
    """ℓ = α′/(Vα)·[V/a_i − V/b_i − Σ_j (a_j/a_i)·log(b_i·a_j/(b_j·a_i))], with i = x_t.

    Here a = Vα·onehot(x₀) + 1 − α and b = Vα·p + 1 − α. Both sum to V, so this is the score
    entropy of S = b/b_i, times `rate` = −α′/α, a form that holds up in float32.
    """
    log_s = scores.log_ratios(jax.nn.softmax(logits), xt, sigma)
    return rate * scores.uniform_entropy(log_s, x0, xt, sigma)


def posterior_cross_entropy(
    logits: Array, x0: Array, xt: Array, sigma: Times, rate: Times
) -> Array:
    """−log p(x₀ | x_t), with p ∝ softmax(logits)·q(x_t | x₀).

    Its optimum is the bound's. But the bound has no gradient where the network is sure and wrong,
    as it soon is about the EOS that fills most of a pair's row.
    """
    states = logits.shape[-1]
    odds = jnp.log1p(states / jnp.expm1(sigma))
    return cross_entropy(logits + (jnp.arange(states) == xt[:, None]) * odds[:, None], x0)


def gaussian_noise(t: Times, low: float, high: float, states: int) -> tuple[Times, Times, Times]:
    """γ(t), and the σ = −log α and dσ/dt of the uniform-state noise that it amounts to."""
    gamma, width = low + t * (high - low), t * 0 + (high - low)
    alpha, slope = jax.jvp(lambda g: duality.survival(g, states), (gamma,), (width,))
    alpha = jnp.clip(alpha, 1e-6, 1 - 1e-6)
    return gamma, -jnp.log(alpha), -slope / alpha


def consistency_loss(logits: Array, teacher_features: Array, teacher_head: Head) -> Array:
    """KL(student ‖ teacher)."""
    student = jax.nn.log_softmax(logits)
    return jnp.sum(
        jnp.exp(student) * (student - jax.nn.log_softmax(teacher_head(teacher_features))), -1
    )


@dataclasses.dataclass(frozen=True)
class ConsistencyStudent(Student[TokenModel]):
    """Discrete consistency distillation: x_t and x_s are argmaxes of one Gaussian path."""

    gamma_low: float = -4.0
    """γ at t = 0."""
    gamma_high: float = -1.0
    """γ at t = 1."""
    student_calls: int = 8
    """Network calls that the student samples with by default. It accepts any number."""
    round_steps: int = 10_000
    """Steps after which the teacher copies the student, and the gap δ doubles."""
    first_gap: float = 1 / 512
    """δ = t − s in the first round."""

    def __post_init__(self) -> None:
        require(self.gamma_low < self.gamma_high, "method.gamma_low must be below gamma_high.")
        require(self.student_calls > 0, "method.student_calls must be positive.")
        require(self.round_steps > 0, "method.round_steps must be positive.")
        require(0 < self.first_gap <= 1, "method.first_gap must be above 0 and at most 1.")

    @property
    def estimators(self) -> Mapping[str, Estimator]:
        return self.teacher.estimators

    @property
    def samplers(self) -> Sequence[Sampler]:
        calls = self.student_calls
        return [dataclasses.replace(x, default_steps=calls) for x in self.teacher.samplers]

    def suggested(self, steps: int, vocabulary: Vocabulary) -> dict[str, Any]:
        """Five rounds, on DUO's range of γ or, in a small vocabulary, from α = 0.995 to 0.02."""
        low, high, gammas = -4.0, -1.0, np.linspace(8, -5, 131)
        if vocabulary.size <= 10_000:
            alphas = duality.survival(jnp.asarray(gammas), vocabulary.size)
            low, high = np.interp([0.995, 0.02], alphas, gammas).round(2)
        return {"round_steps": max(steps // 5, 1), "gamma_low": low, "gamma_high": high}

    def copies_student(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        return (step - 1) % self.round_steps == 0

    def states(self, ids: Array, noise: Array, u: Array, gap: Array, states: int) -> list[tuple]:
        """The tokens and σ at t = min(u + δ, 1), and at s = t − δ."""
        t = jnp.minimum(u + gap, 1)
        levels = [gaussian_noise(x, self.gamma_low, self.gamma_high, states) for x in (t, t - gap)]
        return [(duality.winner(ids, duality.gaussian_latent(noise, g)), s) for g, s, _ in levels]

    def loss(self, model: TokenModel, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        (student, teacher), size = self.pair(model), model.kernel.states
        gap = jnp.minimum(self.first_gap * 2.0 ** ((step.number - 1) // self.round_steps), 1)
        path = duality.largest_coordinates(noise_keys, batch.tokens, size)
        (xt, late), (xs, early) = self.states(*path, step.uniform(time_keys), gap, size)
        features, head = teacher(batch.keep_given(xs), early, batch.attention_mask)
        logits = student(batch.keep_given(xt), late, batch.attention_mask, dropout)
        return Loss(
            logits.loss(consistency_loss, features, shared=(head,), where=batch.loss_mask)[0]
        )


@dataclasses.dataclass(frozen=True)
class DUO(DiscreteDiffusion[TokenModel]):
    """Uniform-state diffusion, with a Gaussian curriculum. Without that it is UDLM."""

    name = "duo"
    student = ConsistencyStudent

    curriculum_steps: int = 0
    """Steps at the start that train on the Gaussian latent. Their loss is not a likelihood."""
    gamma_low: float = -3.55
    """The curriculum's γ at t = 0. The range suits a vocabulary near 50,000."""
    gamma_high: float = -1.85
    """The curriculum's γ at t = 1."""
    pair_loss: PairLoss = "bound"
    """On pairs: the `bound`, as published, or a plain `cross_entropy` that favours high noise."""

    def __post_init__(self) -> None:
        schema.check_choices(self, "method")
        require(self.curriculum_steps >= 0, "method.curriculum_steps must not be negative.")
        require(self.gamma_low < self.gamma_high, "method.gamma_low must be below gamma_high.")

    @property
    def samplers(self) -> Sequence[Sampler]:
        return Posterior(), GreedyTail()

    def idle(self) -> Idle:
        keys = "method.gamma_low method.gamma_high"
        return idle_if(not self.curriculum_steps, keys, "without a curriculum")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> TokenModel:
        return UniformModel(network, Resampling(vocabulary.size), rngs)

    def loss(self, model: TokenModel, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        plain, states = model.paired and self.pair_loss == "cross_entropy", model.kernel.states
        t = schedule.training_time(step.uniform(time_keys), plain)

        def hard() -> tuple[Array, ...]:
            xt = model.corrupt(batch, t, noise_keys)
            return xt, model.embed(xt), schedule.sigma(t), schedule.rate(t)

        def soft() -> tuple[Array, ...]:
            gamma, sigma, rate = gaussian_noise(t, self.gamma_low, self.gamma_high, states)
            ids, noise = duality.largest_coordinates(noise_keys, batch.tokens, states)
            y = duality.gaussian_latent(noise, gamma)
            xt = batch.keep_given(duality.winner(ids, y))
            x = jnp.sum(jax.nn.softmax(y / TEMPERATURE)[..., None] * model.embed(ids), -2)
            if batch.given is not None:
                x = jnp.where(batch.given[..., None], model.embed(xt), x)
            return xt, x, sigma, rate

        if self.curriculum_steps:
            xt, x, sigma, rate = jax.lax.cond(step.number <= self.curriculum_steps, soft, hard)
        else:
            xt, x, sigma, rate = hard()
        logits = model(x, sigma, batch.attention_mask, dropout)
        arguments = (batch.tokens, xt, *per_token((sigma, rate), xt))
        row = posterior_cross_entropy if plain else token_loss
        return Loss(logits.loss(row, *arguments, where=batch.loss_mask)[0])

    def nll(self, model: TokenModel, batch: Batch, scoring: Scoring) -> Terms:
        """The integral from t = 0, where ℓ grows like 1/t. With t = u² its variance is finite."""

        def integrand(u: Times, keys: Keys) -> Float[Array, " batch"]:
            t = jnp.maximum(u**2, 1e-8)
            xt = model.corrupt(batch, t, keys)
            noise = per_token((schedule.sigma(t), schedule.rate(t)), xt)
            logits = model.predict(xt, t, batch.attention_mask)
            terms = logits.map(token_loss, batch.tokens, xt, *noise)
            return 2 * u * terms.sum(1, where=batch.scored)

        states = model.kernel.states
        prior = math.log(states) - uniform_row_entropy(states, schedule.sigma(jnp.ones(())))
        return {
            "diffusion": randomness.stratified_mean(integrand, batch.keys, scoring.steps),
            "prior": constant_term(prior, batch),
        }


class UniformModel(TokenModel):
    """Predicts x₀ from tokens that were redrawn uniformly."""


class Posterior(ChainSampler[TokenModel]):
    """Ancestral sampling on equal steps of t, then a clean-up to α = 1."""

    name = "ancestral"
    model_type = UniformModel
    greedy_tail: ClassVar[bool] = False

    @property
    def settles(self) -> bool:
        return not (self.sharpens or self.greedy_tail)

    def times(self, steps: int) -> Times:
        return jnp.r_[jnp.linspace(1, schedule.LAST_TIME, steps), 0]

    def step(self, model: TokenModel, x: Tokens, t: Times, s: Times, keys: Keys) -> Tokens:
        span = per_token(Span(model.sigma(s), model.sigma(t)), x)
        greedy = s[0] == 0 if self.greedy_tail else None
        return self.draw_posterior(model, model.kernel, x, t, span, keys, greedy)


class GreedyTail(Posterior):
    """Ancestral sampling, with the argmax as its last step."""

    name, greedy_tail = "greedy_tail", True
