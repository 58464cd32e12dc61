"""Samplers that rank or remask, against plain loops and enumeration; greedy decoding and top-k."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from scipy.special import softmax
from support import SMALL, full, module, random_model, tokens_of

from langflow_jax.discrete import draws

SIZE = MASK = 5
PROMPTS = [[], [1], [3, 0, 2]]


@functools.cache
def masked(size=SIZE, length=8):
    # With rotary positions alone, distant masks are too alike for float32 to rank.
    model = random_model("mdlm", size, length, dataclasses.replace(SMALL, learned_positions=8), 0.3)
    network = module(model)
    logits = jax.jit(lambda x: full(network.predict(x[None], jnp.zeros(1)))[0])
    return model, lambda x: softmax(np.float64(logits(np.array(x))), -1)


def by_hand(prompt, score, block, per_call, more=lambda ranked: 0):
    """Greedy decoding of one row, with a list of what is open."""
    x, calls = [*prompt, *[MASK] * (8 - len(prompt))], []
    for start in range(len(prompt), 8, block):
        while left := [i for i in range(start, min(start + block, 8)) if x[i] == MASK]:
            p = masked()[1](x)
            left.sort(key=lambda i: -score(p[i]))
            for i in left[: max(per_call, more([score(p[i]) for i in left]))]:
                x[i] = int(p[i].argmax())
            calls.append(list(x))
    return calls


def within(bound):
    return lambda scores: sum(-sum(scores[:i]) <= bound for i in range(len(scores)))


RULES = {
    "confidence": ({}, max, {}),
    "margin": ({}, lambda p: np.ptp(np.sort(p)[-2:]), {}),
    "entropy": ({}, lambda p: -stats.entropy(p), {}),
    "threshold": ({"threshold": 0.7}, max, {"more": lambda scores: sum(np.array(scores) > 0.7)}),
    "entropy_bound": ({"bound": 1.0}, lambda p: -stats.entropy(p), {"more": within(1.0)}),
}


@pytest.mark.parametrize(
    ("name", "block"),
    [
        pytest.param(x, y, marks=[pytest.mark.slow] * ((x, y) != ("entropy_bound", 3)))
        for x in RULES
        for y in (0, 3)
    ],
)
def test_each_call_reveals_what_the_rule_says(name, block):
    options, score, more = RULES[name]
    how = {"sampler": name, "temperature": 0, "block": block, "prompts": PROMPTS}
    frames = masked()[0].trajectories(1, **how, **options, steps=8).tokens
    for prompt, own in zip(PROMPTS[1:], frames[1:], strict=True):
        expected = np.array(by_hand(prompt, score, block or 8, 1, **more))
        assert_array_equal(np.where(own < 0, MASK, own)[1 : len(expected) + 1], expected)


def test_the_tokens_are_spread_evenly_over_the_calls_and_the_blocks():
    how = {"sampler": "confidence", "prompts": [[], [1, 2]]}
    frames = masked()[0].trajectories(1, steps=4, block=4, **how).tokens
    assert (frames < 0).sum(2).tolist() == [[8, 6, 4, 2, 0], [6, 4, 2, 1, 0]]
    assert (frames[0, 2, :4] >= 0).all() and (frames[1, 2, :6] >= 0).all()


@pytest.mark.parametrize(
    "options", [{"remask_cap": 0.3}, pytest.param({"remask_scale": 0.5}, marks=pytest.mark.slow)]
)
def test_remdm_draws_from_the_papers_chain(options):
    (model, probabilities), steps = masked(2, 2), 4
    rows, distribution = list(itertools.product(range(3), repeat=2)), np.eye(9)[8]
    for t, s in itertools.pairwise(np.linspace(0, 1, steps + 1)):
        largest = min(1, (1 - s) / t) if t else 1
        sigma = min(options.get("remask_cap", 1), options.get("remask_scale", 1) * largest)
        reveal, chain = (s - (1 - sigma) * t) / (1 - t), []
        for row in rows:
            drawn, mask = reveal * probabilities(row), np.eye(3)[2]
            kept = (1 - sigma) * np.eye(3)[list(row)] + sigma * mask
            chain.append(
                np.kron(*np.where(np.equal(row, 2)[:, None], drawn + (1 - reveal) * mask, kept))
            )
        distribution = distribution @ np.array(chain)
    tokens = tokens_of(model.sample(8192, steps=steps, sampler="remdm", **options))
    counts = np.bincount(tokens @ [2, 1], minlength=4)
    assert stats.chisquare(counts, 8192 * distribution[[0, 1, 3, 4]]).pvalue > 1e-4


@pytest.mark.slow
def test_remdm_in_blocks_masks_again_only_the_block_that_it_is_writing():
    how = {"sampler": "remdm", "block": 3, "prompt": [1, 2], "remask_cap": 1.0}
    frames = masked()[0].trajectories(32, steps=8, **how).tokens
    assert (frames[:, :, :2] == [1, 2]).all() and (frames[:, :5, 5:] == -1).all()
    assert (frames[:, 4:, 2:5] == frames[:, -1:, 2:5]).all()
    assert ((frames[:, :-1] >= 0) & (frames[:, 1:] < 0)).any((0, 1))[2:].all()


def test_top_k_keeps_the_likeliest_before_the_nucleus():
    logits = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3]))
    kept = [softmax(draws.sharpen(logits, *x)) for x in [(1, 1, 2), (1, 0.8, 3), (0,), (1, 1, 9)]]
    expected = [[0, 4 / 7, 0, 3 / 7]] * 2 + [[0, 1, 0, 0], [0.1, 0.4, 0.2, 0.3]]
    np.testing.assert_allclose(kept, expected, atol=1e-6)


def test_greedy_decoding_takes_the_likeliest_token_whatever_the_seed():
    model = random_model("ar", spread=0.5)
    rows = tokens_of(model.sample(2, prompts=[[1], [3, 0, 2]], temperature=0))
    best = full(module(model).next_tokens(rows)).argmax(-1)
    assert_array_equal(rows[:2, 1:], best[:2])
    assert_array_equal(rows[2:, 3:], best[2:, 2:])
    assert_array_equal(rows[2:, :3], [[3, 0, 2]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mdlm", "duo", "bd3lm", "d3pm_absorb", "langflow"])
def test_a_temperature_of_zero_is_the_limit_of_small_ones(name):
    model = random_model(name)
    cold, greedy = (tokens_of(model.sample(16, steps=6, temperature=x)) for x in (1e-5, 0))
    assert_array_equal(cold, greedy)
