"""Categorical draws that are right in the tails, in float32.

Plain float32 Gumbel noise never exceeds about 16, so an outcome below 10⁻⁷ of the likeliest is
never drawn. A 1,024-step sampler over 50,000 tokens puts much of each step's mass there, and the
truncation acts as a lower temperature.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

NEVER = -1e30
"""The logit of an impossible token. Unlike −∞ it survives a product with zero."""


def exclude(logits: Float[Array, "... states"], token: int | None) -> Float[Array, "... states"]:
    """Makes one token impossible."""
    return logits if token is None else logits.at[..., token].set(NEVER)


def categorical(
    log_weights: Float[Array, "tokens states"], keys: Key[Array, " tokens"]
) -> Int[Array, " tokens"]:
    """One draw for each token, in proportion to exp(log_weights).

    It picks one of √V groups and then a member, each by Gumbel noise made from two uniform draws,
    which reaches 10⁻¹⁴. That takes 2√V random numbers instead of V.
    """
    states = log_weights.shape[-1]
    size = math.isqrt(states - 1) + 1

    def draw(log_weights: Float[Array, " states"], key: Key[Array, ""]) -> Int[Array, ""]:
        groups = jnp.pad(log_weights, (0, -states % size), constant_values=-jnp.inf).reshape(
            -1, size
        )
        outer, inner = jax.random.gumbel(key, (2, size), jnp.float32, mode="high")
        group = jnp.argmax(jax.nn.logsumexp(groups, -1) + outer[: len(groups)])
        return (group * size + jnp.argmax(groups[group] + inner)).astype(jnp.int32)

    return jax.vmap(draw)(log_weights, keys)


def from_weights(
    weights: Float[Array, "tokens states"], keys: Key[Array, " tokens"]
) -> Int[Array, " tokens"]:
    """`categorical` for plain weights, of which the negative ones count as zero."""
    return categorical(jnp.log(jnp.maximum(weights, 0)), keys)


def guide(
    conditional: Float[Array, "... states"], unconditional: Array | None = None, *, weight: float
) -> Float[Array, "... states"]:
    """The log weights of conditional^w · unconditional^(1−w). What is impossible stays so."""
    if unconditional is None:
        return jnp.log(conditional)
    mixed = weight * jnp.log(conditional) + (1 - weight) * jnp.log(
        jnp.maximum(unconditional, 1e-37)
    )
    return jnp.where(conditional > 0, mixed, -jnp.inf)


def sharpen(
    logits: Float[Array, "... states"],
    temperature: float = 1.0,
    nucleus: float = 1.0,
    top_k: int = 0,
) -> Float[Array, "... states"]:
    """Applies a temperature, keeps the `top_k` tokens, and of those a mass of at most `nucleus`.

    The likeliest token is always kept. At a temperature of 0 it is the only one.
    """
    if temperature == 0:
        best = jnp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
        return jnp.where(best, jnp.zeros_like(logits), NEVER)
    logits = logits / temperature
    if 0 < top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][..., -1:], logits, NEVER)
    if nucleus == 1:
        return logits
    ranked = -jnp.sort(-logits, -1)
    inside = jnp.cumsum(jax.nn.softmax(ranked), -1) <= nucleus
    least = jnp.min(jnp.where(inside, ranked, ranked[..., :1]), -1, keepdims=True)
    return jnp.where(logits >= least, logits, NEVER)
