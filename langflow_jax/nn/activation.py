"""GELU, with a derivative that needs nothing but its input.

Autodiff would store two more arrays of the MLP's width, and so keep cuBLAS from applying the
activation as it writes the product.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715


@jax.custom_jvp
def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2."""
    return jax.nn.gelu(x, approximate=True)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = primals[0].astype(jnp.promote_types(primals[0].dtype, jnp.float32))
    gate = jax.nn.sigmoid(2 * SLOPE * x * (1 + CUBIC * x**2))
    derivative = gate + 2 * SLOPE * x * (1 + 3 * CUBIC * x**2) * gate * (1 - gate)
    return gelu(*primals), (derivative * tangents[0]).astype(tangents[0].dtype)
