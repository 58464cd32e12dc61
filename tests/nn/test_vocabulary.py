"""The chunked primitive against logits that are formed whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from langflow_jax.nn import vocabulary
from langflow_jax.nn.vocabulary import Head, Logits, cross_entropy, expectation


@pytest.fixture(params=[(7, 10**6), (7, 1024), (7, 1), (1000, 1)], ids=str)
def case(request, monkeypatch):
    """Several chunks with a short last one, with and without skipping and tiles, and just one."""
    limit, skip_from = request.param
    monkeypatch.setattr(vocabulary, "chunk_limit", lambda size: limit)
    monkeypatch.setattr(vocabulary, "SKIP_FROM", skip_from)
    monkeypatch.setattr(vocabulary, "tile", lambda size: 8 if skip_from == 1 else 1)
    rng = np.random.default_rng(limit)
    features, weight, bias = (jnp.asarray(rng.normal(size=s)) for s in [(3, 11, 4), (13, 4), 13])
    where = None if skip_from == 1024 else jnp.asarray(rng.random((3, 11)) < 0.4)
    return Logits(features, Head(weight, bias)), jnp.asarray(rng.integers(13, size=(3, 11))), where


def dense_terms(logits, targets, where):
    log_p = jax.nn.log_softmax(logits.features @ logits.head.weight.T + logits.head.bias)
    terms = -jnp.take_along_axis(log_p, targets[..., None], -1)[..., 0]
    return terms if where is None else terms * where


def test_loss_and_its_gradient(case):
    logits, targets, where = case

    def ours(x):
        total, terms = x.loss(cross_entropy, targets, where=where)
        return 3 * total, terms

    gradient, terms = jax.jit(jax.grad(ours, has_aux=True))(logits)
    expected = jax.jit(jax.grad(lambda x: 3 * dense_terms(x, targets, where).sum()))(logits)
    assert_allclose(terms, dense_terms(logits, targets, where), atol=1e-5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), gradient, expected)


def test_map_and_its_forward_derivative(case):
    logits, targets, where = case

    def derivative(function):
        return jax.jit(lambda x: jax.jvp(function, (x,), (x,)))(logits)

    ours = derivative(lambda x: x.map(cross_entropy, targets, where=where))
    assert_allclose(ours, derivative(lambda x: dense_terms(x, targets, where)), atol=1e-4)


def test_map_has_a_gradient_whether_or_not_it_skips(case):
    logits, targets, where = case
    ours = jax.jit(jax.grad(lambda x: x.map(cross_entropy, targets, where=where).sum()))(logits)
    expected = jax.jit(jax.grad(lambda x: dense_terms(x, targets, where).sum()))(logits)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), ours, expected)


def test_many_derivatives_at_once_are_those_taken_one_by_one():
    """JAX 0.10.2 gets this wrong on a CPU, where it fuses a product with a sum."""
    rng = np.random.default_rng(0)
    logits, table, tangents = (
        np.float32(rng.normal(size=x)) for x in [(64, 32, 3), (3, 16), (16, 64, 32, 3)]
    )

    def derivative(logits, tangent):
        return jax.jvp(lambda x: expectation(x.reshape(-1, 3), table), (logits,), (tangent,))[1]

    together = jax.jit(jax.vmap(derivative, (None, 0)))(logits, tangents)
    assert_allclose(together, [derivative(logits, tangent) for tangent in tangents], atol=1e-4)


def test_expectation_of_a_certain_token_is_exact_in_bfloat16():
    table = jnp.asarray(np.random.default_rng(0).normal(size=(50, 8)), jnp.bfloat16)
    assert (
        expectation(jnp.zeros(50).at[7].set(40), table).round(6) == table[7].astype("f4").round(6)
    ).all()
