"""Infilling against the true conditionals, with the exact denoiser in place of a network."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SMALL, module, random_model, tokens_of

from langflow_jax.continuous.noising import alpha_over_variance, per_position
from langflow_jax.discrete.schedule import EPSILON
from langflow_jax.nn.transformer import Transformer
from langflow_jax.sampling.discrete import DESCENT

pytestmark = pytest.mark.slow

SIZE, INFILL = 3, [1, -1, 2, -1]
ROWS = np.array(list(itertools.product(range(SIZE), repeat=4)))
TRANSITIONS = np.array([[0.8, 0.17, 0.03], [0.03, 0.67, 0.3], [0.1, 0.03, 0.87]])
JOINT = np.array([0.6, 0.3, 0.1])[ROWS[:, 0]] * TRANSITIONS[ROWS[:, :-1], ROWS[:, 1:]].prod(1)


def given_the_others(log_likelihood):
    """log p(x₀ at a position | the noisy row at the other ones), from log q(noisy | x₀)."""
    each = log_likelihood[:, np.arange(4), ROWS]
    others = np.log(JOINT)[:, None] + each @ (1 - np.eye(4))
    weights = jax.nn.softmax(others, 1)
    return jnp.log(jnp.einsum("brp,rpv->bpv", weights, np.eye(SIZE)[ROWS]))


def exact_model(name, monkeypatch, **method):
    """Its embeddings and head pass tokens through, and its transformer is Bayes' rule."""
    flow = name == "langflow"
    model = random_model(name, SIZE, 4, **method, **({"self_conditioning": 0} if flow else {}))
    weights = model.checkpoint.weights
    identity = np.eye(len(weights["embedding"]), SMALL.width, dtype=np.float32)
    weights |= {"embedding": identity, "output.weight": identity}
    weights |= {"output.bias": 0 * weights["output.bias"]}
    network = module(model)

    def from_tokens(x, sigma):
        kernel, time = network.kernel, sigma if name != "mdlm" else sigma + 1
        if name.startswith("d3pm"):
            kernel, clock = network.process()
            time = clock[network.step_at(-jnp.expm1(-sigma) / (1 - EPSILON))]
        time = jnp.repeat(time[:, None], 4, 1)
        log_p = given_the_others(jnp.log(kernel.column(x, time)[..., :SIZE] + 1e-30))
        if name == "sedd_uniform":
            noisy = jnp.log(kernel.carry(jnp.exp(log_p), time))
            return noisy - jnp.take_along_axis(noisy, x[..., None], -1)
        return log_p + np.log(SIZE)  # which only `sedd_absorb` does not normalise away

    def transformer(self, x, time, mask, **options):
        if flow:
            weight = alpha_over_variance(per_position(time))
            logits = given_the_others(weight * x @ network.table().T)
        else:
            logits = from_tokens(x.argmax(-1), time)
        return jnp.pad(logits, ((0, 0), (0, 0), (0, SMALL.width - SIZE)))

    monkeypatch.setattr(Transformer, "__call__", transformer)
    return model


@pytest.fixture(autouse=True)
def fresh_programs():
    """Programs that were traced with one transformer must not serve for the other."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def distance(model, **options):
    """The total variation between the two gaps' samples and their true distribution."""
    fits = ((np.array(INFILL) < 0) | (np.array(INFILL) == ROWS)).all(1)
    rows = tokens_of(model.sample(4096, infill=INFILL, **options))
    shares = np.bincount(SIZE * rows[:, 1] + rows[:, 3], minlength=SIZE**2) / len(rows)
    return abs(shares - JOINT[fits] / JOINT[fits].sum()).sum() / 2


MASKED = ["mdlm", "sedd_absorb", "d3pm_absorb"]
UNIFORM = ["duo", "sedd_uniform", "d3pm_uniform", "d3pm_ordinal", "d3pm_neighbor"]


@pytest.mark.parametrize("name", [*MASKED, *UNIFORM, "langflow"])
def test_gaps_follow_their_true_conditional(name, monkeypatch):
    """Chance alone gives 0.01. A flow's guidance takes the given tokens to be independent."""
    assert distance(exact_model(name, monkeypatch)) < (0.05 if name == "langflow" else 0.03)


def test_deciding_one_position_at_a_time_follows_the_chain_rule(monkeypatch):
    model = exact_model("langflow", monkeypatch, noise_spread=1.0)
    assert distance(model, sampler="surest", steps=2) < 0.03
    # The first gap is nearly a tie, which its own noise can tip. The second is 2 in 87% of draws.
    greedy = model.sample(128, infill=INFILL, sampler="surest", steps=5, temperature=0)
    assert (tokens_of(greedy)[:, [0, 2, 3]] == [1, 2, 2]).all()


@pytest.mark.parametrize("name", ["duo", "d3pm_uniform"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"nucleus": 0.9}])
def test_adjacent_gaps_do_not_oscillate(name, options, monkeypatch):
    """The rows 1121 and 1212 have a true share of 0.9%."""
    rows = tokens_of(exact_model(name, monkeypatch).sample(512, prompt=[1], **options))
    assert np.isin(rows @ [1000, 100, 10, 1], [1121, 1212]).mean() < 0.03


@pytest.mark.parametrize(("steps", "decided"), [(41, [1] * 41), (43, [0, 0] + [1] * 41)])
def test_surest_decides_equally_many_in_each_call(steps, decided):
    model = random_model("langflow_plus", length=42, noise_spread=1.0)
    (frames,) = model.trajectories(prompt=[1], sampler="surest", steps=steps).tokens
    assert np.diff((frames >= 0).sum(1)).tolist() == decided


def test_holding_the_given_tokens_fixed_is_not_enough(monkeypatch):
    assert distance(exact_model("duo", monkeypatch), steps=DESCENT) > 0.1
