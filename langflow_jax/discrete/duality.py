"""The diffusion duality (Sahoo et al., 2025): the argmax of Gaussian noise is uniform-state noise.

For y = √sigmoid(−γ)·onehot(x₀) + √sigmoid(γ)·n, argmax y keeps x₀ with probability α(γ) and is
otherwise uniform.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from jaxtyping import Array, Float, Int

from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys

CONTENDERS = 8
"""Coordinates of y, beside x₀'s, that a softmax at a temperature near 0.001 can notice."""


def survival(gamma: Float[Array, "..."], states: int) -> Float[Array, "..."]:
    """α = (V·h − 1)/(V − 1), where h = ∫ φ(u − exp(−γ/2))·Φ(u)^(V−1) du is x₀'s chance to win."""
    # The trapezoid rule converges geometrically for so smooth an integrand.
    offsets, spacing = np.linspace(-9, 9, 361, retstep=True)
    u = jnp.exp(-gamma / 2)[..., None] + offsets
    log_cdf = jnp.log1p(-special.ndtr(-jnp.maximum(u, -5)))
    wins = spacing * jnp.sum(stats.norm.pdf(offsets) * jnp.exp((states - 1) * log_cdf), -1)
    return (states * wins - 1) / (states - 1)


def largest_coordinates(
    keys: Keys, x0: Int[Array, "batch length"], states: int
) -> tuple[Int[Array, "batch length k"], Float[Array, "batch length k"]]:
    """The ids and the noise n of x₀'s coordinate, then of the largest others, in falling order.

    They are drawn directly as order statistics, so that the cost does not grow with V.
    """
    own_keys, value_keys, id_keys = randomness.split(keys, 3)
    length, count = x0.shape[1], min(CONTENDERS, states - 1)
    remaining = states - 1 - jnp.arange(count)

    # Φ of the largest of m normals is U^(1/m), and the rest are m − 1 normals below it.
    gaps = jax.vmap(lambda key: jax.random.exponential(key, (length, count)))(value_keys)
    tails = -jnp.expm1(-jnp.cumsum(gaps / remaining, -1))
    values = -special.ndtri(jnp.clip(tails, 1e-30, 1 - 1e-7))

    # Draw j picks among the ids not yet taken, and is then shifted past those that are.
    draws = jax.vmap(lambda key: jax.random.randint(key, (length, count), 0, remaining))(id_keys)
    ids = jnp.concatenate([x0[..., None], draws], -1)
    for j in reversed(range(count)):
        ids += (jnp.arange(count + 1) > j) & (ids >= ids[..., j : j + 1])
    return ids, jnp.concatenate([randomness.normal(own_keys, length, 1), values], -1)


def gaussian_latent(
    noise: Float[Array, "batch length k"], gamma: Float[Array, " batch"]
) -> Float[Array, "batch length k"]:
    """y at the coordinates of `largest_coordinates`."""
    gamma = gamma[:, None, None]
    signal = jnp.sqrt(jax.nn.sigmoid(-gamma)) * (jnp.arange(noise.shape[-1]) == 0)
    return signal + jnp.sqrt(jax.nn.sigmoid(gamma)) * noise


def winner(
    ids: Int[Array, "batch length k"], y: Float[Array, "batch length k"]
) -> Int[Array, "batch length"]:
    """argmax y, as a token."""
    return jnp.take_along_axis(ids, y.argmax(-1, keepdims=True), -1)[..., 0]
