"""The forward process z = αe + σε."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Latent = Float[Array, "batch length dimension"]
Gamma = Float[Array, " batch"] | Float[Array, "batch length"]
"""γ = −log SNR, for each row or for each position."""


def per_position(gamma: Gamma) -> Float[Array, "batch #length 1"]:
    """γ in the shape that broadcasts against a latent."""
    return gamma.reshape(len(gamma), -1, 1)


def alpha(gamma: Float[Array, "..."]) -> Float[Array, "..."]:
    """α = √sigmoid(−γ), the scale of the signal."""
    return jnp.exp(-jax.nn.softplus(gamma) / 2)


def sigma(gamma: Float[Array, "..."]) -> Float[Array, "..."]:
    """σ = √sigmoid(γ), the scale of the noise."""
    return alpha(-gamma)


def sqrt_snr(gamma: Float[Array, "..."]) -> Float[Array, "..."]:
    """s = √SNR = α/σ = exp(−γ/2), the time in which the flow is dy/ds = ẑ for y = z/σ."""
    return jnp.exp(-gamma / 2)


def alpha_over_variance(gamma: Float[Array, "..."]) -> Float[Array, "..."]:
    """α/σ². For embeddings of equal norm, log q(z | token v) = (α/σ²)·z·E_v + constant."""
    return sqrt_snr(gamma) / sigma(gamma)


def noise(e: Latent, gamma: Gamma, epsilon: Latent) -> Latent:
    """z = αe + σε."""
    gamma = per_position(gamma)
    return alpha(gamma) * e + sigma(gamma) * epsilon


def normalise(table: Float[Array, "vocabulary dimension"]) -> Float[Array, "vocabulary dimension"]:
    """Scales each row to norm √dimension, so that embeddings cannot outgrow the noise."""
    return table * jax.lax.rsqrt(jnp.mean(table**2, -1, keepdims=True) + 1e-24)
