"""Noise schedules: increasing functions from u in [0, 1] to γ.

A uniform u gives the γ to train on, equal steps of u give the solvers' grid, and dγ/du is the
inverse of the density that the SDE bound divides by.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from langflow_jax.parallel import randomness

Schedule = Callable[[Float[Array, "..."]], Float[Array, "..."]]

CUTOFF = 1e-5
"""The probability cut from each tail, which keeps γ finite."""


def _inside(u: Float[Array, "..."], cutoff: float) -> Float[Array, "..."]:
    return cutoff + (1 - 2 * cutoff) * u


def gumbel(
    u: Float[Array, "..."], loc: ArrayLike, scale: ArrayLike, cutoff: float = CUTOFF
) -> Float[Array, "..."]:
    """The Gumbel quantile γ = μ − β·log(−log q), for q from `cutoff` to 1 − `cutoff`."""
    # Near 1, float32 holds 1 − q far better than q.
    log_q = jnp.where(u < 0.5, jnp.log(_inside(u, cutoff)), jnp.log1p(-_inside(1 - u, cutoff)))
    return -jnp.log(-log_q) * scale + loc


def gumbel_cdf(gamma: Float[Array, "..."], loc: ArrayLike, scale: ArrayLike) -> Float[Array, "..."]:
    """exp(−exp(−(γ − μ)/β)). Times H, it is LangFlow's model of the cross-entropy at γ."""
    return jnp.exp(-jnp.exp(-(gamma - loc) / scale))


def linear_path(u: Float[Array, "..."], cutoff: float = CUTOFF) -> Float[Array, "..."]:
    """γ = 2·log((1 − t)/t) for t = 1 − u: uniform time on the path t·e + (1 − t)·ε."""
    return 2 * (jnp.log(_inside(u, cutoff)) - jnp.log(_inside(1 - u, cutoff)))


def square_root(t: Float[Array, "..."]) -> Float[Array, "..."]:
    """Diffusion-LM's α² = 1 − √(t + 10⁻⁴), with t stretched so that it ends at α² = 10⁻⁵."""
    span = (1 - 1e-5) ** 2 - 1e-4
    variance = jnp.sqrt(1e-4 + span * t)
    # α² = (1 − σ⁴)/(1 + σ²), in which nothing cancels.
    signal = (1 - 1e-4 - span + span * (1 - t)) / (1 + variance)
    return jnp.log(variance / signal)


def scatter(
    u: Float[Array, " batch"], spread: float, keys: randomness.Keys, length: int
) -> Float[Array, " batch"] | Float[Array, "batch length"]:
    """A level for each position, around its row's u. Without a `spread`, u itself.

    The logits are normal, with a deviation for each row that is uniform up to `spread`. So some
    rows have nearly one level, and others hold clean tokens beside pure noise, as masking makes.
    """
    if not spread:
        return u
    row_keys, position_keys = randomness.split(randomness.fold(keys, 1), 2)
    offsets = randomness.uniform(row_keys)[:, None] * randomness.normal(position_keys, length)
    return jax.nn.sigmoid(jax.scipy.special.logit(u)[:, None] + spread * offsets)


def dense_at_low_noise(u: Float[Array, "..."]) -> Float[Array, "..."]:
    """u², the steps for a bound. Equal steps of u would cross most of s in the very first one."""
    return u**2
