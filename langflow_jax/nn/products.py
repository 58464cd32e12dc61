"""Matrix products, written so that their derivatives are as fast as they are."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float


def matmul(a: Float[Array, "... k"], b: Float[Array, "k n"]) -> Float[Array, "... n"]:
    """The product in b's precision, accumulated and returned in at least float32."""
    if b.dtype == jnp.bfloat16:
        # The preset holds for the derivatives too, whose float32 operand would mean TF32.
        # On a CPU, JAX 0.10 lacks it for a product with one row.
        lacking = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)
        preset = None if lacking else jax.lax.DotAlgorithmPreset.BF16_BF16_F32
        return jnp.matmul(a.astype(b.dtype), b, precision=preset, preferred_element_type="float32")
    return (_on_cpu if jax.default_backend() == "cpu" else _exact)(a.astype(b.dtype), b)


def transposed(x: Float[Array, "m n"]) -> Float[Array, "n m"]:
    """xᵀ, for the left of a product.

    XLA would fold the transposition into the product. On a CPU, JAX 0.10 then leaves its fast
    matrix library for one that takes three times as long.
    """
    if jax.default_backend() != "cpu":
        return x.T
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).T)


def _exact(a: Float[Array, "... k"], b: Float[Array, "k n"]) -> Float[Array, "... n"]:
    return jnp.matmul(a, b, precision="highest")


def _right_gradient(a: Float[Array, "m k"], slope: Float[Array, "m n"]) -> Float[Array, "k n"]:
    """aᵀ·slope, by transposing the smaller of the two."""
    if a.size <= slope.size:
        return _exact(transposed(a), slope)
    return transposed(_exact(transposed(slope), a))


_on_cpu = jax.custom_jvp(_exact)


@functools.partial(_on_cpu.defjvp, symbolic_zeros=True)
def _on_cpu_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    """da·b + a·db, with the last term in a form whose transpose is `_right_gradient`."""
    (a, b), (da, db), product = primals, tangents, _exact(*primals)
    terms = [] if isinstance(da, SymbolicZero) else [_exact(da, b)]
    if not isinstance(db, SymbolicZero):
        gradient = functools.partial(_right_gradient, a.reshape(-1, len(b)))
        (term,) = jax.linear_transpose(gradient, product.reshape(-1, b.shape[1]))(db)
        terms.append(term.reshape(product.shape))
    return product, functools.reduce(jnp.add, terms)
