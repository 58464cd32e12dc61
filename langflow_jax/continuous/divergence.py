"""The divergence ∇·f of a field, by forward differentiation.

A field may know part of its own divergence in closed form. It then returns that part beside f and
stops the tangent that produces it, and only the remainder is left to the probes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from langflow_jax.continuous.noising import Latent
from langflow_jax.parallel.randomness import Keys

Field = Callable[[Latent], tuple[Latent, Float[Array, "batch length"]]]
"""z → (f(z), the known part of each position's divergence). Rows must not interact."""

Mask = Bool[Array, "batch length"]


def hutchinson(
    field: Field, z: Latent, mask: Mask, keys: Keys, reverse: bool = False
) -> tuple[Latent, Float[Array, " batch"]]:
    """f(z), and the unbiased estimate uᵀJu of its divergence over the unmasked positions.

    The probe u is ±1, which unlike a Gaussian adds no variance from J's diagonal. `reverse` gets
    the same number as (uᵀJ)u, which stores activations but can run fused attention.
    """
    probe = jax.vmap(lambda key: jax.random.rademacher(key, z.shape[1:], z.dtype))(keys)
    probe = probe * mask[..., None]
    if reverse:
        f, pull, known = jax.vjp(field, z, has_aux=True)
        (product,) = pull(probe)
    else:
        f, product, known = jax.jvp(field, (z,), (probe,), has_aux=True)
    return f, jnp.sum(probe * product, (1, 2)) + jnp.sum(known, 1, where=mask)


def exact(
    field: Field, z: Latent, mask: Mask, at_once: int = 16
) -> tuple[Latent, Float[Array, " batch"]]:
    """f(z) and its divergence, from one derivative for each of a row's coordinates."""
    _, length, dimension = z.shape

    def diagonal(coordinate: Array) -> Float[Array, " batch"]:
        unit = jax.nn.one_hot(coordinate, length * dimension, dtype=z.dtype)
        probe = unit.reshape(length, dimension) * mask[..., None]
        _, tangent, _ = jax.jvp(field, (z,), (probe,), has_aux=True)
        return jnp.sum(probe * tangent, (1, 2))

    # Coordinates past the end have an all-zero probe, so every batch of them has one shape.
    count = -(-length * dimension // at_once) * at_once
    trace = jax.lax.map(diagonal, jnp.arange(count), batch_size=at_once).sum(0)
    f, known = field(z)
    return f, trace + jnp.sum(known, 1, where=mask)
