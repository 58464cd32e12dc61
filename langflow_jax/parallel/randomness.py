"""Random draws with one key for each row.

A row's key comes from the seed and the row's place in the global stream. Nothing drawn from it
depends on the rows beside it, and so not on the mesh, the batch size, accumulation or a restart.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key

Tree = TypeVar("Tree")
Keys = Key[Array, " batch"]


def row_keys(key: Key[Array, ""], rows: Int[Array, " batch"]) -> Keys:
    """The keys of the rows with these numbers."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows)


def sample_keys(seed: Int[ArrayLike, ""], numbers: Int[Array, " batch"]) -> Keys:
    """The keys of samples. Training folds its step into the same seed, and never reaches this one.

    Were they shared, sample 0's noise would be the draw that made the embeddings.
    """
    return row_keys(jax.random.fold_in(jax.random.key(seed), jnp.uint32(2**32 - 1)), numbers)


def fold(keys: Keys, number: Int[ArrayLike, ""]) -> Keys:
    """Fresh keys for step or draw `number`."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def split(keys: Keys, count: int) -> tuple[Keys, ...]:
    """`count` independent sets of keys."""
    return tuple(jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys))


def token_keys(keys: Keys, positions: Int[Array, " length"]) -> Key[Array, "batch length"]:
    """A key for each position of each row."""
    return jax.vmap(row_keys, (0, None))(keys, positions)


def normal(keys: Keys, *shape: int) -> Float[Array, "batch ..."]:
    """Standard normal draws of this shape for each row."""
    return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(keys)


def uniform(keys: Keys, *shape: int) -> Float[Array, "batch ..."]:
    """Uniform draws on [0, 1) of this shape for each row."""
    return jax.vmap(lambda key: jax.random.uniform(key, shape, jnp.float32))(keys)


def integers(keys: Keys, limit: int, *shape: int) -> Int[Array, "batch ..."]:
    """Uniform draws from 0 … limit−1 of this shape for each row."""
    return jax.vmap(lambda key: jax.random.randint(key, shape, 0, limit, jnp.int32))(keys)


def stratum(
    keys: Keys, index: Int[Array, "batch ..."], count: ArrayLike
) -> Float[Array, "batch ..."]:
    """Uniform draws, each from the `index`-th of `count` equal parts of (0, 1)."""
    # The draw can be 0, and the sum can round up to `count`.
    return jnp.clip((index + uniform(keys, *index.shape[1:])) / count, 2**-24, 1 - 2**-24)


def stratified_mean(
    integrand: Callable[[Float[Array, " batch"], Keys], Float[Array, " batch"]],
    keys: Keys,
    draws: Int[ArrayLike, ""],
) -> Float[Array, " batch"]:
    """Estimates ∫₀¹ E[integrand(u, keys)] du for each row, with one draw in each stratum of u."""

    def add(draw: Int[Array, ""], total: Float[Array, " batch"]) -> Float[Array, " batch"]:
        where, noise = split(fold(keys, draw), 2)
        return total + integrand(stratum(where, jnp.full(keys.shape, draw), draws), noise)

    return jax.lax.fori_loop(0, draws, add, jnp.zeros(keys.shape)) / draws
