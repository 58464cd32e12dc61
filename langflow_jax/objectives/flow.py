"""What the continuous objectives share: their likelihood bounds and their samplers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax import randomness
from langflow_jax.continuous import divergence, likelihood
from langflow_jax.continuous.noising import Gamma, Latent, noise
from langflow_jax.continuous.schedules import dense_at_low_noise
from langflow_jax.nn.attention import fused_kernel
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.objectives.base import (
    Batch,
    Effort,
    Estimator,
    Given,
    Objective,
    Sampling,
    Scoring,
    Terms,
    Tokens,
    Watch,
)
from langflow_jax.objectives.denoiser import Denoiser, SoftmaxDenoiser
from langflow_jax.objectives.steering import generate, levels
from langflow_jax.randomness import Keys

PROFILE_POINTS = 17
NOISE_HELPS_FROM = 16
"""Network calls from which ancestral sampling beats the deterministic solvers."""


def ramp_at(step: Int[Array, ""], ramp_steps: int, current: Float[Array, ""]) -> Float[Array, ""]:
    """r, the logit term's weight. A run that starts from trained weights keeps the r they had."""
    return jnp.clip(step / max(ramp_steps, 1), current, 1)


def reverse_mode_is_faster(network: DiTConfig, length: int) -> bool:
    """Forward mode cannot use fused attention, and in long rows the scores then dominate."""
    kernel = fused_kernel(network.compute_dtype, length, network.width // network.heads)
    return kernel is not None and network.attention == "auto" and length >= 512


def field_and_divergence(
    denoiser: Denoiser, z: Latent, gamma: Gamma, batch: Batch, scoring: Scoring
) -> tuple[Latent, Float[Array, " batch"]]:
    """The field that is integrated, f(z) = ẑ(z, γ, ẑ(z, γ, 0)), and its divergence."""
    exact = scoring.estimator == "ode_exact"
    reverse = not exact and reverse_mode_is_faster(denoiser.model.backbone.config, z.shape[1])
    denoiser = denoiser.but(sight=dataclasses.replace(denoiser.sight, fused=reverse))

    def field(z: Latent) -> tuple[Latent, Array]:
        c = denoiser.first_pass(z, gamma, scoring.self_conditioning)
        if scoring.estimator == "ode_detached":
            # The paper's protocol. What is left is not the divergence of f, and gives no bound.
            c = jax.lax.stop_gradient(c)
        return denoiser.with_known_divergence(z, gamma, c)

    if exact:
        return divergence.exact(field, z, batch.real)
    return divergence.hutchinson(field, z, batch.real, batch.keys, reverse)


def bound_terms(
    denoiser: Denoiser,
    batch: Batch,
    epsilon: Latent,
    scoring: Scoring,
    effort: Effort,
    grid: Callable[[Array], Array] = dense_at_low_noise,
) -> Terms:
    """The terms of the ODE or the SDE bound, given the noise ε at the schedule's low end.

    `grid` maps equal steps to the schedule's u. The published evaluator's is the identity.
    """
    e = denoiser.table[batch.tokens]

    def schedule(u: Float[Array, "..."]) -> Float[Array, "..."]:
        return denoiser.model.gamma(grid(u))

    def field(z: Latent, gamma: Gamma) -> Latent:
        return denoiser(z, gamma, denoiser.first_pass(z, gamma, scoring.self_conditioning))

    def flow(z: Latent, gamma: Gamma, call: Int[Array, ""]) -> tuple[Latent, Array]:
        fresh = batch._replace(keys=randomness.fold(batch.keys, jnp.where(effort.steady, 0, call)))
        return field_and_divergence(denoiser, z, gamma, fresh, scoring)

    low = schedule(jnp.zeros(len(e)))
    z = noise(e, low, epsilon)
    logits = denoiser.logits(z, low, denoiser.first_pass(z, low, scoring.self_conditioning))
    terms = {"reconstruction": logits.map(cross_entropy, batch.tokens).sum(1, where=batch.real)}
    if scoring.estimator == "sde":
        return terms | likelihood.sde_terms(
            field, schedule, e, batch.real, batch.keys, effort.steps
        )
    return terms | likelihood.ode_terms(flow, schedule, e, epsilon, batch.real, effort.steps)


class Flow(Objective):
    """An objective whose model denoises embeddings, on the schedule `model.gamma(u)`."""

    estimators: ClassVar[Mapping[str, Estimator]] = {
        "ode": Estimator("bound", 64, discretised=True),
        "ode_exact": Estimator("bound", 64, discretised=True),
        "sde": Estimator("bound", 128),
        "ode_detached": Estimator("not_a_bound", 128, discretised=True),
    }
    samplers: ClassVar[tuple[str, ...]] = ("dpm", "euler", "heun", "ancestral")
    sampling_options: ClassVar[tuple[str, ...]] = (
        "temperature",
        "grid",
        "noise",
        "warmth",
        "guide",
    )
    denoiser: ClassVar[type[Denoiser]] = SoftmaxDenoiser

    def draft(
        self, denoiser: Denoiser, z: Latent, gamma: Gamma, dropout: Keys, now: Array
    ) -> Latent:
        """The self-conditioning input of training: a first pass without gradient, or zero.

        One choice, `now`, serves the whole step, so that the other steps pay nothing.
        """
        model, z, gamma = jax.lax.stop_gradient((denoiser.model, z, gamma))
        frozen = self.denoiser(model, denoiser.sight.keys, dropout).but(context=denoiser.context)
        return jax.lax.cond(now, lambda: frozen.first_pass(z, gamma), lambda: jnp.zeros_like(z))

    def levels(self, sampling: Sampling) -> Float[Array, " points"]:
        """The falling values of u at which the sampler stops."""
        return levels(sampling)

    def reads_context(self) -> bool:
        """Whether the model was trained to read given tokens as they are."""
        return False

    def default_sampler(self, steps: int | None) -> str:
        return "dpm" if steps and steps < NOISE_HELPS_FROM else "ancestral"

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        calls = super().calls(sampler, steps, length)
        return calls - (calls + 1) % 2 if sampler == "heun" else calls

    def monitor(self) -> str:
        return "sde"

    def nll(self, model: Any, batch: Batch, scoring: Scoring, effort: Effort) -> Terms:
        denoiser = self.denoiser(model, batch.mask)
        start, rest = randomness.split(batch.keys, 2)
        epsilon = randomness.normal(start, batch.tokens.shape[1], denoiser.table.shape[1])
        grid = (lambda u: u) if scoring.estimator == "ode_detached" else dense_at_low_noise
        return bound_terms(denoiser, batch._replace(keys=rest), epsilon, scoring, effort, grid)

    def sample(
        self, model: Any, keys: Keys, sampling: Sampling, given: Given, watch: Watch | None = None
    ) -> Tokens:
        denoiser = self.denoiser(model).but(context=given if self.reads_context() else None)
        start_keys, keys = randomness.split(keys, 2)
        z = randomness.normal(start_keys, sampling.length, denoiser.table.shape[1])
        return generate(denoiser, z, keys, sampling, given, self.levels(sampling), watch)

    def profile(self, model: Any, batch: Batch) -> dict[str, Float[Array, " points"]]:
        """The one-pass cross-entropy at equal steps of γ."""
        denoiser = self.denoiser(model, batch.mask)
        e = denoiser.table[batch.tokens]
        epsilon = randomness.normal(batch.keys, *e.shape[1:])

        def mean_cross_entropy(gamma: Float[Array, ""]) -> Float[Array, ""]:
            gammas = jnp.full(len(e), gamma)
            logits = denoiser.logits(noise(e, gammas, epsilon), gammas, jnp.zeros_like(e))
            return logits.map(cross_entropy, batch.tokens).mean(where=batch.real)

        low, high = model.gamma(jnp.array([0.0, 0.998]))
        gammas = jnp.linspace(low, high, PROFILE_POINTS)
        return {"gamma": gammas, "cross_entropy": jax.lax.map(mean_cross_entropy, gammas)}
