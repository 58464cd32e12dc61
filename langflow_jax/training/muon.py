"""Muon's direction. It is optax's, with a cheaper form of the same iteration on a CPU."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from langflow_jax.nn.weights import Weights

STEPS = 5


def scale_by_muon() -> optax.GradientTransformation:
    """An array of more than two axes is a stack of matrices."""
    axes = functools.partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers(-2, -1))
    muon = functools.partial(optax.contrib.scale_by_muon, weight_dimension_numbers=axes)
    if jax.default_backend() != "cpu":  # XXᵀ squares the condition number, and so needs float32.
        return muon(ns_steps=STEPS)
    momentum = muon(ns_steps=0)

    def update(grads: Weights, state: optax.contrib.MuonState, params: None = None) -> tuple:
        normalised, state = momentum.update(grads, state)
        return jax.tree.map(lambda x: orthogonalise(x, state.ns_coeffs), normalised), state

    return optax.GradientTransformation(momentum.init, update)


def orthogonalise(
    x: Float[Array, "... m n"], coefficients: Float[Array, " 3"]
) -> Float[Array, "... m n"]:
    """The Newton–Schulz iteration X ← P·X, with P = a + b·G + c·G² and G = XXᵀ, from ‖X‖ ≤ 1.

    For a wide X it is cheaper to follow G ← P·G·P and the product of the Ps, which are small.
    """
    (rows, columns), (a, b, c) = x.shape[-2:], coefficients
    if rows > columns:
        return orthogonalise(x.mT, coefficients).mT
    gram, factors = x @ x.mT, list[Array]()
    for _ in range(STEPS):
        p = a * jnp.eye(rows, dtype=x.dtype) + b * gram + c * gram @ gram
        if columns >= 2 * rows:
            gram, factors = p @ gram @ p, [*factors, p]
        else:
            x = p @ x
            gram = x @ x.mT
    return functools.reduce(jnp.matmul, factors[::-1]) @ x if factors else x
