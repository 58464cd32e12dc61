"""Dropout whose mask is a cheap hash of each row's key and the element's position.

Threefry spends some 100 integer operations on 32 bits, more than the rest of a block's elementwise
work. Two rounds of an integer finaliser are ample for dropout, fuse into the residual update, and
like Threefry do not depend on how rows are sharded.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from langflow_jax.parallel.randomness import Keys


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half the output bits."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def dropout(
    x: Float[Array, "batch ..."], rate: float, keys: Keys | None, site: int
) -> Float[Array, "batch ..."]:
    """Zeroes a share `rate` of x, unless `keys` is None. Each `site` has a mask of its own."""
    if keys is None or rate == 0:
        return x
    seeds = jax.random.key_data(keys)
    counter = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    first, second = (
        jnp.expand_dims(_mix(seeds[:, word] + jnp.uint32(site)), range(1, x.ndim))
        for word in (0, 1)
    )
    bits = _mix(_mix(counter + first) ^ second)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)
