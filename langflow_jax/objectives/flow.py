"""What the continuous objectives share: their likelihood bounds and their samplers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax.continuous import divergence, likelihood
from langflow_jax.continuous.noising import Gamma, Latent, noise
from langflow_jax.continuous.schedules import dense_at_low_noise
from langflow_jax.models.base import Batch
from langflow_jax.models.flow import Denoiser, FlowModel
from langflow_jax.nn.attention import fused_kernel
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.objectives.base import Estimator, Objective, Scoring, Terms
from langflow_jax.objectives.distillation import FlowStudent
from langflow_jax.parallel import randomness
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.continuous import Ancestral, DPMSolver, Euler, Heun

Model = TypeVar("Model", bound=FlowModel)

PROFILE_POINTS = 17


def reverse_mode_is_faster(network: TransformerConfig, length: int) -> bool:
    """Forward mode cannot use fused attention, and in long rows the scores then dominate."""
    kernel = fused_kernel(network.compute_dtype, length, network.head_width)
    return kernel is not None and network.attention == "auto" and length >= 512


def field_and_divergence(
    denoiser: Denoiser, z: Latent, gamma: Gamma, batch: Batch, estimator: str, two_pass: bool = True
) -> tuple[Latent, Float[Array, " batch"]]:
    """The field that is integrated, f(z) = ẑ(z, γ, ẑ(z, γ, 0)), and its divergence."""
    exact = estimator == "ode_exact"
    reverse = not exact and reverse_mode_is_faster(denoiser.model.backbone.config, z.shape[1])
    denoiser = dataclasses.replace(denoiser, mask=dataclasses.replace(denoiser.mask, fused=reverse))

    def field(z: Latent) -> tuple[Latent, Array]:
        self_cond = denoiser.first_pass(z, gamma, two_pass)
        if estimator == "ode_detached":
            # The paper's protocol. What is left is not the divergence of f, and gives no bound.
            self_cond = jax.lax.stop_gradient(self_cond)
        return denoiser.with_known_divergence(z, gamma, self_cond)

    if exact:
        return divergence.exact(field, z, batch.scored)
    return divergence.hutchinson(field, z, batch.scored, batch.keys, reverse)


def bound_terms(
    denoiser: Denoiser,
    batch: Batch,
    epsilon: Latent,
    estimator: str,
    scoring: Scoring,
    grid: Callable[[Array], Array] = dense_at_low_noise,
) -> Terms:
    """The terms of the ODE or the SDE bound, given the noise ε at the schedule's low end.

    `grid` maps equal steps to the schedule's u. The published evaluator's is the identity.
    """
    e, two_pass, scored = denoiser.table[batch.tokens], scoring.self_conditioning, batch.scored

    def schedule(u: Float[Array, "..."]) -> Float[Array, "..."]:
        return denoiser.model.gamma(grid(u))

    def field(z: Latent, gamma: Gamma) -> Latent:
        return denoiser(z, gamma, denoiser.first_pass(z, gamma, two_pass))

    def flow(z: Latent, gamma: Gamma, call: Int[Array, ""]) -> tuple[Latent, Array]:
        fresh = batch._replace(keys=randomness.fold(batch.keys, jnp.where(scoring.steady, 0, call)))
        return field_and_divergence(denoiser, z, gamma, fresh, estimator, two_pass)

    low = schedule(jnp.zeros(len(e)))
    z = noise(e, low, epsilon)
    logits = denoiser.logits(z, low, denoiser.first_pass(z, low, two_pass))
    terms = {"reconstruction": logits.map(cross_entropy, batch.tokens).sum(1, where=scored)}
    if estimator == "sde":
        return terms | likelihood.sde_terms(field, schedule, e, scored, batch.keys, scoring.steps)
    return terms | likelihood.ode_terms(flow, schedule, e, epsilon, scored, scoring.steps)


def bound(estimator: str, model: FlowModel, batch: Batch, scoring: Scoring) -> Terms:
    denoiser = model.denoiser(batch)
    start, rest = randomness.split(batch.keys, 2)
    epsilon = randomness.normal(start, batch.tokens.shape[1], denoiser.table.shape[1])
    grid = (lambda u: u) if estimator == "ode_detached" else dense_at_low_noise
    return bound_terms(denoiser, batch._replace(keys=rest), epsilon, estimator, scoring, grid)


class Flow(Objective[Model]):
    """An objective whose model denoises embeddings. A subclass writes only its model and loss."""

    student = FlowStudent

    @property
    def estimators(self) -> Mapping[str, Estimator]:
        return {
            "ode": Estimator(functools.partial(bound, "ode"), "bound", 64, True),
            "ode_exact": Estimator(functools.partial(bound, "ode_exact"), "bound", 64, True),
            "sde": Estimator(functools.partial(bound, "sde"), "bound", 128),
            "ode_detached": Estimator(
                functools.partial(bound, "ode_detached"), "not_a_bound", 128, True
            ),
        }

    @property
    def samplers(self) -> Sequence[Sampler]:
        return DPMSolver(), Ancestral(), Euler(), Heun()

    def flow(self, model: Model) -> Denoiser:
        return model.denoiser()

    def profile(self, model: Model, batch: Batch) -> dict[str, Float[Array, " points"]]:
        """The one-pass cross-entropy at equal steps of γ."""
        denoiser = model.denoiser(batch)
        e = denoiser.table[batch.tokens]
        epsilon = randomness.normal(batch.keys, *e.shape[1:])

        def mean_cross_entropy(gamma: Float[Array, ""]) -> Float[Array, ""]:
            gammas = jnp.full(len(e), gamma)
            logits = denoiser.logits(noise(e, gammas, epsilon), gammas, jnp.zeros_like(e))
            return logits.map(cross_entropy, batch.tokens).mean(where=batch.scored)

        low, high = model.gamma(jnp.array([0.0, 0.998]))
        gammas = jnp.linspace(low, high, PROFILE_POINTS)
        return {"gamma": gammas, "cross_entropy": jax.lax.map(mean_cross_entropy, gammas)}
