"""Upper bounds on −log p(x), in nats for each row. Both also need the reconstruction term.

With a and b the schedule's ends and z_a = α_a·e + σ_a·ε, that term is −Σ log p(x_i | z_a).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from langflow_jax.continuous.divergence import Mask
from langflow_jax.continuous.noising import Gamma, Latent, alpha, noise, sigma, sqrt_snr
from langflow_jax.continuous.schedules import Schedule
from langflow_jax.continuous.solvers import integrate
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys

Terms = dict[str, Float[Array, " batch"]]


def ode_terms(
    flow: Callable[[Latent, Gamma, Int[Array, ""]], tuple[Latent, Float[Array, " batch"]]],
    schedule: Schedule,
    e: Latent,
    epsilon: Latent,
    mask: Mask,
    intervals: Int[ArrayLike, ""],
) -> Terms:
    """The change of variables along the flow dy/ds = f, from y_a = z_a/σ_a to y_b.

        integral = ∫ (α/2)·∇·f dγ = −∫ σ·∇·f ds        prior = ½‖y_b‖² − ½‖ε‖²

    `flow(z, γ, call)` returns f and ∇·f; `call` numbers the calls, so that each can draw a fresh
    probe. The solver is Heun's, on equal steps of the schedule. The prior term subtracts the ‖ε‖²
    that was drawn, not its mean: most of it is still in y_b, and so the two cancel.
    """

    def velocity(state: tuple[Latent, Array], gamma: Array, call: Array) -> tuple[Latent, Array]:
        f, divergence = flow(sigma(gamma) * state[0], jnp.full(len(e), gamma), call)
        return f, -sigma(gamma) * divergence

    y = sqrt_snr(schedule(jnp.zeros((), e.dtype))) * e + epsilon
    y, integral = integrate(velocity, (y, jnp.zeros(len(e), e.dtype)), schedule, intervals)
    prior = jnp.sum((y - epsilon) * (y + epsilon) / 2, (1, 2), where=mask[..., None])
    return {"integral": integral, "prior": prior}


def diffusion_weight(schedule: Schedule, u: Float[Array, " batch"]) -> tuple[Gamma, Array]:
    """γ(u), and ½·exp(−γ)·dγ/du: the weight of ‖f − e‖² in the SDE bound when u is uniform."""
    gamma, slope = jax.jvp(schedule, (u,), (jnp.ones_like(u),))
    return gamma, jnp.exp(-gamma) * slope / 2


def prior_divergence(e: Latent, gamma: Float[Array, ""]) -> Float[Array, "batch length"]:
    """KL(N(αe, σ²I) ‖ N(0, I)) at each position."""
    signal = alpha(gamma) ** 2
    # −log σ² is softplus(−γ), which stays exact where σ² rounds to 1.
    return jnp.sum(signal * e**2 + (jax.nn.softplus(-gamma) - signal), -1) / 2


def sde_terms(
    field: Callable[[Latent, Gamma], Latent],
    schedule: Schedule,
    e: Latent,
    mask: Mask,
    keys: Keys,
    draws: Int[ArrayLike, ""],
) -> Terms:
    """The variational bound of the reverse SDE, which needs no divergence.

    diffusion = ½ ∫ exp(−γ)·E‖f(z_γ) − e‖² dγ        prior = KL(N(α_b·e, σ_b²I) ‖ N(0, I))
    """

    def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
        gamma, weight = diffusion_weight(schedule, u)
        z = noise(e, gamma, randomness.normal(keys, *e.shape[1:]))
        return weight * jnp.sum((field(z, gamma) - e) ** 2, (1, 2), where=mask[..., None])

    return {
        "diffusion": randomness.stratified_mean(integrand, keys, draws),
        "prior": jnp.sum(prior_divergence(e, schedule(jnp.ones(()))), 1, where=mask),
    }
