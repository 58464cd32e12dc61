"""Matrix products, written so that their derivatives are as fast as they are."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float


def on_old_cpu_compiler() -> bool:
    """Whether JAX 0.10, the last for Python 3.11, compiles for a CPU."""
    return jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)


def matmul(a: Float[Array, "... k"], b: Float[Array, "k n"]) -> Float[Array, "... n"]:
    """The product in b's precision, accumulated and returned in at least float32."""
    if b.dtype == jnp.bfloat16:
        # The preset holds for the derivatives too, whose float32 operand would mean TF32.
        # On a CPU, JAX 0.10 lacks it for a product with one row.
        preset = None if on_old_cpu_compiler() else jax.lax.DotAlgorithmPreset.BF16_BF16_F32
        return jnp.matmul(a.astype(b.dtype), b, precision=preset, preferred_element_type="float32")
    return (_on_cpu if jax.default_backend() == "cpu" else _exact)(a.astype(b.dtype), b)


def add_bias(x: Float[Array, "... n"], bias: Float[Array, " n"]) -> Float[Array, "... n"]:
    return _add_by_product(x, bias) if on_old_cpu_compiler() else x + bias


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


_add_by_product = jax.custom_jvp(jnp.add)


@functools.partial(_add_by_product.defjvp, symbolic_zeros=True)
def _add_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    """The bias's gradient as a product, since JAX 0.10.1 is slow to sum over rows."""
    (dx, dbias), total = tangents, jnp.add(*primals)

    def column_sums(slope: Array) -> Array:
        # With one row of ones, XLA would not call its matrix library.
        slope = slope.reshape(-1, slope.shape[-1])
        ones = jnp.ones((8, len(slope)), slope.dtype)
        return _exact(*map(jax.lax.optimization_barrier, (ones, slope)))[0]

    terms = [] if isinstance(dx, SymbolicZero) else [dx]
    if not isinstance(dbias, SymbolicZero):
        terms += jax.linear_transpose(column_sums, total)(dbias)
    return total, functools.reduce(jnp.add, terms)
