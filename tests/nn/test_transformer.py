"""The backbone's dropout, rematerialisation, masks and cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import SMALL, batch_of, full, keys, module, random_model

from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.dropout import dropout
from langflow_jax.nn.vocabulary import Logits
from langflow_jax.objectives.base import StepInfo

DEEP = dataclasses.replace(SMALL, blocks=2)
ROWS = np.random.default_rng(0).integers(5, size=(2, 10))


def test_dropout_masks_are_independent_and_unbiased():
    ones = jnp.ones((4, 200, 250))
    masks = np.stack([dropout(ones, 0.1, keys(4), site) for site in range(3)]).reshape(12, -1)
    assert_allclose(masks.mean(1), 1, atol=0.007)
    shifted = np.r_[masks, [np.roll(masks[0], shift) for shift in (1, 2, 250, 256)]]
    assert abs(np.corrcoef(shifted) - np.eye(16)).max() < 4.5 / np.sqrt(50_000)
    assert_array_equal(dropout(ones[2:], 0.1, keys(4)[2:], 1).reshape(2, -1), masks[6:8])


def gradient(network):
    model = random_model("langflow", length=10, network=network)
    turn = StepInfo(jnp.int32(1), jax.random.key(0), jnp.arange(2), 2)

    def loss(weights):
        return model.spec.objective.loss(model.spec.bind(weights), batch_of(ROWS), turn)

    return jax.jit(jax.grad(lambda weights: loss(weights).total))(model.checkpoint.weights)


@pytest.mark.slow
def test_rematerialisation_and_bfloat16_keep_the_gradient():
    network = dataclasses.replace(SMALL, dropout=0.2)
    plain = gradient(network)
    for change, tolerance in [({"remat": True}, 1e-5), ({"dtype": "bfloat16"}, 0.1)]:
        for name, other in gradient(dataclasses.replace(network, **change)).items():
            assert other.dtype == jnp.float32
            assert np.linalg.norm(other - plain[name]) <= tolerance * np.linalg.norm(plain[name]), (
                name
            )


def test_causal_attention_does_not_leak():
    model = module(random_model("ar", network=DEEP))
    predict = jax.jit(lambda x: full(model.next_tokens(x)))
    changed = ROWS.copy()
    changed[:, 4] = (changed[:, 4] + 1) % 5
    moved = np.abs(predict(changed) - predict(ROWS)).max((0, 2)) > 0
    assert_array_equal(moved, np.arange(9) >= 4)


@pytest.mark.parametrize("stream", ["noisy", "clean"])
def test_block_attention_does_not_leak(stream):
    model = module(random_model("bd3lm", length=10, network=DEEP, block_size=4))
    predict = jax.jit(lambda *streams: full(model.two_streams(*streams)))
    changed, blocks = ROWS.copy(), np.arange(10) // 4
    changed[:, 5] = (changed[:, 5] + 1) % 5
    after = predict(changed, ROWS) if stream == "noisy" else predict(ROWS, changed)
    moved = np.abs(after - predict(ROWS, ROWS)).max((0, 2)) > 0
    assert_array_equal(moved, blocks == 1 if stream == "noisy" else blocks > 1)


def cached_logits(model, rows, size, slots, time):
    """The logits of each block in turn, with the blocks before it in the cache."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % size)))
    caches, pieces = model.backbone.empty_caches(len(rows), slots), []
    extend = jax.jit(
        lambda x, c, i: model.backbone.extend(model.embed(x), time, c, i, rows.shape[1])
    )
    for start in range(0, rows.shape[1], size):
        features, caches = extend(padded[:, start : start + size], caches, start)
        pieces.append(full(Logits(features, model.head())))
    return np.concatenate(pieces, 1)[:, : rows.shape[1]]


def test_cached_blocks_match_two_streams_with_a_short_last_block():
    model = module(random_model("bd3lm", length=10, network=DEEP, block_size=4))
    whole = jax.jit(lambda x: full(model.two_streams(x, x)))(ROWS)
    assert_allclose(cached_logits(model, ROWS, 4, 12, jnp.zeros(2)), whole, atol=1e-5)


def test_cached_tokens_match_the_causal_pass():
    model = module(random_model("ar", network=DEEP))
    whole = jax.jit(lambda x: full(model(x, None, AttentionMask(causal=True))))(ROWS)
    assert_allclose(cached_logits(model, ROWS, 1, 10, None), whole, atol=1e-5)


def test_a_full_cache_keeps_the_latest_positions():
    model = module(random_model("ar"))
    window = jax.jit(lambda x: full(model(x, None, AttentionMask(causal=True))))(ROWS[:, -4:])
    assert_allclose(cached_logits(model, ROWS, 1, 4, None)[:, -1], window[:, -1], atol=1e-5)
