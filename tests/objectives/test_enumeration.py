"""Each discrete bound and sampler against the model's exact distribution, over rows of two tokens.

The exact distributions are dense products of reverse steps, written from the papers' formulas.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import expm
from scipy.special import softmax
from support import batch_of, full, module, random_model, tokens_of

from langflow_jax.discrete.kernels import one_hot
from langflow_jax.objectives.base import Scoring

SIZE, MASK = 3, 3


def pairs(states):
    return np.array(list(itertools.product(range(states), repeat=2)))


def raw_outputs(model, sigmas):
    """[time, row of two states, position, state]."""
    network = module(model)
    rows = pairs(network.kernel.states)
    run = jax.jit(lambda sigma: full(network(np.tile(rows, (len(sigmas), 1)), sigma)))
    raw = np.float64(run(jnp.repeat(jnp.asarray(sigmas), len(rows))))
    return raw.reshape(len(sigmas), len(rows), 2, -1)


def run_chain(prior, raws, step, first=None):
    """The distribution of clean rows after `step(call, raw, x)` gives each position's weights.

    `first` is a token that position 0 is held at.
    """
    states = len(prior)
    held = None if first is None else np.eye(states)[first]
    rows, distribution = pairs(states), np.kron(prior if held is None else held, prior)
    for call, raw in enumerate(raws):
        weights = step(call, raw, rows).clip(0)
        weights /= weights.sum(-1, keepdims=True).clip(1e-300)
        if held is not None:
            weights[:, 0] = held
        distribution = np.einsum("r,ri,rj->ij", distribution, *weights.swapaxes(0, 1)).ravel()
    return distribution.reshape(states, states)[:SIZE, :SIZE].ravel()


def resampling(survival, prior):
    return survival * np.eye(len(prior)) + (1 - survival) * prior


def log_linear(t):
    return -np.log(1 - 0.999 * t)


def mdlm(model, calls, first=None):
    t = np.linspace(1, 0, calls + 1)

    def step(call, raw, x):
        stay = t[call + 1] / t[call]
        masked = (1 - stay) * softmax(raw, -1) + stay * np.eye(4)[MASK]
        return np.where((x == MASK)[..., None], masked, np.eye(4)[x])

    timed = model.spec.objective.time_conditioning
    return run_chain(np.eye(4)[MASK], raw_outputs(model, timed * log_linear(t[:-1])), step, first)


def sedd(model, calls, first=None):
    t, absorbs = np.linspace(1, 1e-5, calls), model.spec.objective.name == "sedd_absorb"
    sigma = np.r_[log_linear(t) if absorbs else 1e-4 ** (1 - t) * 20**t, 0]
    prior = np.eye(4)[MASK] if absorbs else np.full(3, 1 / 3)

    def step(call, raw, x):
        score = np.exp(raw) / (np.expm1(sigma[call]) * 3 if absorbs else 1)
        score = np.where(np.eye(len(prior))[x], 1, score)
        kernel = resampling(np.exp(sigma[call + 1] - sigma[call]), prior)
        weights = (score @ np.linalg.inv(kernel)) * kernel.T[x]
        return weights * (np.arange(len(prior)) < SIZE) if call == calls - 1 else weights

    return run_chain(prior, raw_outputs(model, sigma[:-1]), step, first)


def duo(model, calls, first=None):
    alpha = np.r_[1 - 0.999 * np.linspace(1, 1e-5, calls), 1]

    def step(call, raw, x):
        kappa, early = alpha[call] / alpha[call + 1], alpha[call + 1]
        return (kappa * np.eye(3)[x] + (1 - kappa) / 3) * (
            early * softmax(raw, -1) + (1 - early) / 3
        )

    return run_chain(np.full(3, 1 / 3), raw_outputs(model, -np.log(alpha[:-1])), step, first)


def d3pm(model, calls, first=None):
    objective, network = model.spec.objective, module(model)
    total, prior = objective.steps, np.float64(network.kernel.prior)
    if objective.name == "d3pm_absorb":
        steps = [resampling(1 - 1 / (total - k), prior) for k in range(total)]
    elif objective.name == "d3pm_uniform":
        cosine = np.cos(np.pi / 2 * (np.arange(total + 1) / total + 0.008) / 1.008)
        steps = [resampling(survival, prior) for survival in cosine[1:] / cosine[:-1]]
    else:
        kernel, clock = network.process()
        if objective.name == "d3pm_ordinal":
            rates = np.array([[-1, 1, 0], [1, -2, 1], [0, 1, -1]])
        else:
            rates = kernel.graph.vectors * kernel.graph.values @ kernel.graph.vectors.T
        steps = [
            expm(a * rates + b * (prior - np.eye(3))) for a, b in np.diff(np.float64(clock), axis=0)
        ]
    visited = np.linspace(total, 0, min(calls, total) + 1).round().astype(int)

    def product(start, end):
        return np.linalg.multi_dot([np.eye(len(prior))] * 2 + steps[start:end])

    def step(call, raw, x):
        late, early = visited[call : call + 2]
        return product(early, late).T[x] * (softmax(raw, -1) @ product(0, early))

    return run_chain(prior, raw_outputs(model, log_linear(visited[:-1] / total)), step, first)


CASES = {
    "mdlm": (mdlm, {}),
    "mdlm timed": (mdlm, {"time_conditioning": True}),
    "sedd_absorb": (sedd, {}),
    "sedd_uniform": (sedd, {}),
    "duo": (duo, {}),
    "d3pm_absorb": (d3pm, {"steps": 12}),
    "d3pm_uniform": (d3pm, {"steps": 12}),
    "d3pm_ordinal": (d3pm, {"steps": 12}),
    "d3pm_neighbor": (d3pm, {"steps": 12, "neighbors": 1}),
}


def assert_bounds(model, rows, exact, slack):
    """Each row's bound is above its exact −log p, and on average by no more than `slack`."""
    figure = model.score(np.repeat(rows, 256, 0), steps=32)
    excess = figure.row_nats.reshape(len(rows), -1) + np.log(exact)[:, None]
    assert (excess.mean(1) > -4 * excess.std(1) / 16 - 1e-4).all()
    assert excess.mean() < slack


def assert_frequencies(samples, exact):
    codes = np.ravel_multi_index(tokens_of(samples).T, (SIZE,) * len(samples[0].tokens))
    counts = np.bincount(codes, minlength=len(exact))
    assert exact.sum() == pytest.approx(1, abs=1e-4)
    assert stats.chisquare(counts, exact / exact.sum() * counts.sum()).pvalue > 1e-4


SLOW = ("mdlm timed", "d3pm_uniform", "d3pm_ordinal")


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_bound_and_sampler(case):
    distribution, settings = CASES[case]
    model = random_model(case.split()[0], SIZE, 2, spread=0.15, **settings)
    # A random score is far from any distribution's, so SEDD's uniform bound has its own test.
    slack = 40 if case == "sedd_uniform" else 1
    assert_bounds(model, pairs(SIZE), distribution(model, 1000), slack)
    assert_frequencies(model.sample(8192, steps=4), distribution(model, 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_conditional_bound_and_sampler(case):
    """With the first token given, the second's bound is above its exact −log p."""
    distribution, settings = CASES[case]
    model = random_model(case.split()[0], SIZE, 2, spread=0.15, **settings)
    objective, rows = model.spec.objective, np.repeat(pairs(SIZE)[SIZE : 2 * SIZE], 1024, 0)
    batch = batch_of(rows)._replace(given=np.tile([True, False], (len(rows), 1)))
    nats = sum(jax.jit(lambda: objective.nll(module(model), batch, Scoring(32)))().values())
    exact = distribution(model, 1000, first=1)[SIZE : 2 * SIZE]
    excess = np.reshape(nats, (SIZE, -1)) + np.log(exact)[:, None]
    assert (excess.mean(1) > -4 * excess.std(1) / 32 - 1e-4).all()
    assert excess.mean() < (20 if case == "sedd_uniform" else 0.5)

    counts = np.bincount(tokens_of(model.sample(8192, prompt=[1], steps=4))[:, 1])
    exact = distribution(model, 4, first=1)[SIZE : 2 * SIZE]
    assert stats.chisquare(counts, exact / exact.sum() * counts.sum()).pvalue > 1e-4


def test_sedd_uniforms_bound_is_the_papers_integral():
    """∫ σ′·E Σ_{y ≠ x_t} (s_y − r_y·log s_y + r_y·log r_y − r_y)/V dt, over every x_t."""
    model, t, rows = (
        random_model("sedd_uniform", SIZE, 2, spread=0.15),
        np.arange(0.5, 2000) / 2000,
        pairs(SIZE),
    )
    sigma = 1e-4 ** (1 - t) * 20**t
    log_s = raw_outputs(model, sigma)  # [time, x_t, position, y]
    forward = np.stack([resampling(survival, np.full(3, 1 / 3)) for survival in np.exp(-sigma)])
    figure = model.score(np.repeat(rows, 1024, 0), steps=64)
    for x0, draws in zip(rows, figure.row_nats.reshape(len(rows), -1), strict=True):
        reached = forward[:, x0, rows]
        r = forward[:, x0][:, None] / reached[..., None]
        terms = (np.exp(log_s) - r * log_s + r * np.log(r) - r) * (1 - np.eye(3)[rows]) / 3
        integral = np.mean(sigma * np.log(2e5) * (reached.prod(-1) * terms.sum((2, 3))).sum(1))
        expected, error = integral + 2 * stats.entropy(forward[0, 0]), draws.std() / 32
        assert abs(draws.mean() - expected) < 4 * error < 0.05 * expected


def test_first_hitting_is_the_limit_of_ancestral_sampling():
    model = random_model("mdlm", SIZE, 2)
    assert_frequencies(model.sample(8192, sampler="first_hitting"), mdlm(model, 2000))


def test_ar_is_normalised_and_samples_from_its_likelihood():
    model, rows = random_model("ar", SIZE, 3), np.array(list(np.ndindex(3, 3, 3)))
    figure = model.score(rows)
    assert (figure.kind, figure.mc_stderr, figure.tokens) == ("exact", 0, 2 * len(rows))
    first = softmax(model.checkpoint.weights["first"])[rows[:, 0]]
    assert_frequencies(model.sample(8192), first * np.exp(-figure.row_nats))


@pytest.mark.slow
def test_bd3lm_with_a_short_last_block():
    """Position 0 is given, so the first block of three has two orders and the last block one."""
    model = random_model("bd3lm", SIZE, 4, spread=0.15, block_size=3)
    network, rows = module(model), np.array(list(np.ndindex(3, 3, 3, 3)))
    predict = jax.jit(lambda xt: jax.nn.softmax(full(network.two_streams(xt, rows))))

    def chance(position, *also_masked):
        xt = np.where(np.isin(np.arange(4), (position, *also_masked)), MASK, rows)
        return np.float64((predict(xt) * one_hot(rows, network.kernel)).sum(-1)[:, position])

    exact = (chance(1, 2) * chance(2) + chance(2, 1) * chance(1)) / 2 * chance(3)
    assert_bounds(model, rows[::9], exact[::9], 0.1)
    first = softmax(model.checkpoint.weights["first"])[rows[:, 0]]
    assert_frequencies(model.sample(8192), first * exact)


@pytest.mark.parametrize("timed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cached_and_uncached_sampling_agree(timed):
    model = random_model("mdlm", length=12, time_conditioning=timed)
    cached = model.sample(16, steps=20, sampler="ancestral")
    assert cached == model.sample(16, steps=20, sampler="ancestral_uncached")
