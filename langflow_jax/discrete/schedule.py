"""The schedule that most discrete methods share: a token survives to t with α = 1 − (1 − ε)t."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

Times = Float[Array, "..."]
PairLoss = Literal["bound", "cross_entropy"]

EPSILON = 1e-3
LAST_TIME = 1e-5
"""Where the samplers make their clean-up step."""


def training_time(u: Times, late: bool = False) -> Times:
    """t on [ε, 1], for a uniform u. If `late`, its density rises in proportion to it.

    A sampler's first calls decide a response, and they are made at high noise.
    """
    return EPSILON + (1 - EPSILON) * (jnp.sqrt(u) if late else u)


def corruption(t: Times) -> Times:
    """1 − α."""
    return (1 - EPSILON) * t


def sigma(t: Times) -> Times:
    """σ = −log α, the network's time input."""
    return -jnp.log1p(-corruption(t))


def rate(t: Times) -> Times:
    """dσ/dt = −α′/α."""
    return (1 - EPSILON) / (1 - corruption(t))
