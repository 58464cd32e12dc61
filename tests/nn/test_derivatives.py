"""Derivatives that are written by hand, against autodiff of the textbook forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from langflow_jax.nn import vocabulary
from langflow_jax.nn.activation import gelu
from langflow_jax.nn.products import add_bias, matmul
from langflow_jax.nn.vocabulary import Head, Logits, cross_entropy, expectation


def normal(*shapes, scale=1):
    rng = np.random.default_rng(0)
    return [jnp.asarray(scale * rng.normal(size=shape), jnp.float32) for shape in shapes]


def assert_same_derivatives(ours, textbook, *arguments):
    """The value, the forward derivative, the gradient, and the forward derivative of that."""

    def derivatives(function):
        directions = tuple(jnp.cos(7 * x) for x in arguments)
        gradient = jax.grad(lambda *x: jnp.sin(function(*x)).sum(), range(len(arguments)))
        return [jax.jvp(each, arguments, directions) for each in (function, gradient)]

    got, expected = (
        jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(f)) for f in (ours, textbook)
    )
    for a, b in zip(got, expected, strict=True):
        assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


@pytest.fixture(params=["cpu", "gpu"])
def backend(request, monkeypatch):
    """A GPU's forms run here too, with several chunks and a vocabulary that is padded."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    monkeypatch.setattr(vocabulary, "chunk_limit", lambda size: 8)
    monkeypatch.setattr(vocabulary, "SKIP_FROM", 1)


def test_gelu():
    assert_same_derivatives(gelu, jax.nn.gelu, *normal(200, scale=3))
    assert_allclose(jax.vmap(jax.grad(gelu))(jnp.array([-1e4, 1e4])), [0, 1])


@pytest.mark.parametrize("outputs", [3, 9])
def test_matmul(outputs):
    assert_same_derivatives(matmul, jnp.matmul, *normal((2, 4, 5), (5, outputs)))


def test_add_bias():
    assert_same_derivatives(add_bias, jnp.add, *normal((2, 4, 5), (5,)))


def test_cross_entropy(backend):
    targets = np.arange(6)

    def textbook(logits):
        return -jax.nn.log_softmax(logits)[targets, targets]

    assert_same_derivatives(
        lambda x: cross_entropy(x, targets), textbook, *normal((6, 13), scale=4)
    )


def test_cross_entropy_of_huge_and_impossible_logits(backend):
    logits = jnp.array([-jnp.inf, -jnp.inf, 1e4, -1e30, 1e4 + 1, -1e4])
    value, slope = jax.value_and_grad(cross_entropy)(logits, jnp.array(2))
    assert_allclose(value, np.log1p(np.e), rtol=1e-6)
    assert_allclose(slope, np.array([0, 0, -1, 0, 1, 0]) * np.e / (1 + np.e), atol=1e-6)


@pytest.mark.parametrize("width", [4, 12])
def test_expect(backend, width):
    assert_same_derivatives(
        lambda x, weight, bias, table: Logits(x, Head(weight, bias)).expect(table),
        lambda x, weight, bias, table: jax.nn.softmax(x @ weight.T + bias) @ table,
        *normal((2, 11, width), (13, width), 13, (13, 5)),
    )


def test_a_certain_token_has_no_derivative_in_bfloat16():
    """The bounds multiply this by α/σ², which would make much of a rounding error."""
    table, direction, slope = normal((50, 64), 50, 64)

    def mean(logits):
        return expectation(logits, table.astype(jnp.bfloat16))

    certain = jnp.zeros(50).at[7].set(60)
    assert abs(jax.jvp(mean, (certain,), (direction,))[1]).max() < 1e-12
    assert abs(jax.vjp(mean, certain)[1](slope)[0]).max() < 1e-12
