"""What every objective promises, on rows from a Markov chain whose likelihood is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chain import transition_divergence
from support import CHAIN, SMALL, chain_nll, every_objective, keys, tokens_of

import langflow_jax
from langflow_jax.config import load_config
from langflow_jax.models.base import Batch, Vocabulary
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.objectives.base import Scoring, StepInfo
from langflow_jax.sampling import generate
from langflow_jax.spec import ModelSpec

ROWS = np.load(CHAIN / "rows.npy")[:128]
UNIGRAM = -np.log(np.bincount(ROWS.ravel()) / ROWS.size)[ROWS].mean()
BRIEF = {
    "data.path": str(CHAIN / "train_rows.npy"),
    "model.width": 32,
    "model.blocks": 1,
    "model.heads": 2,
    "model.open_gates": True,
    "train.steps": 700,
    "train.batch_size": 32,
    "optimizer.rate": 0.005,
    "optimizer.muon_rate": 0.007,
    "eval.every": 0,
    "eval.tokens": 0,
    "eval.samples": 0,
}


@pytest.mark.parametrize("name", every_objective("langflow_plus"))
def test_learns_the_chain(name, tmp_path):
    mix = {"model.mix": not OBJECTIVES[name].left_to_right}
    langflow_jax.train(f"quickstart:{name}", tmp_path, BRIEF | mix)
    model = langflow_jax.load(tmp_path)
    objective = model.spec.objective

    # A mask of ones, so that the padded rows below reuse the compiled program.
    mask = np.ones(ROWS.shape, bool)
    steps = None if name == "ar" else 32
    figure = model.score(ROWS, mask=mask, steps=steps)
    truth = chain_nll(ROWS, skip_first=objective.left_to_right)
    assert figure.kind == ("exact" if name == "ar" else "bound")
    assert figure.tokens == ROWS.size - len(ROWS) * objective.left_to_right
    assert truth - 3 * figure.stderr < figure.nll < UNIGRAM - 0.3

    mask[:, 11:] = False
    padded = [
        model.score(np.where(mask, ROWS, pad), mask=mask, steps=steps and 2) for pad in (0, 9)
    ]
    np.testing.assert_allclose(padded[0].row_nats, padded[1].row_nats, rtol=1e-5)

    samples = tokens_of(model.sample(512, steps=32))
    independent = np.random.default_rng(0).permutation(samples.ravel()).reshape(samples.shape)
    assert samples.max() < 16
    assert transition_divergence(samples) < transition_divergence(independent) / 3


def largest_array(jaxpr):
    sizes = [np.prod(var.aval.shape) for equation in jaxpr.eqns for var in equation.outvars]
    return max([0, *sizes, *map(largest_array, jax.extend.core.subjaxprs(jaxpr))])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_no_array_holds_a_whole_batch_of_logits(name):
    """Traces training, scoring and sampling at BERT's vocabulary, with eight chunks or more."""
    batch, length, size = 32, 128, 30_522
    network = dataclasses.replace(SMALL, dropout=0.1)
    spec = ModelSpec(load_config(f"lm1b:{name}").method, network, Vocabulary(size, length, 103))
    objective, how = spec.objective, generate.choose(spec, steps=8)
    params = spec.names()

    def everything(weights, tokens):
        rows, turn = (
            Batch(tokens, None, keys(batch)),
            StepInfo(1, keys(1)[0], jnp.arange(batch), batch),
        )
        gradient = jax.grad(lambda own: objective.loss(spec.bind(weights | own), rows, turn).total)
        model, estimator = spec.bind(weights), next(iter(objective.estimators.values()))
        return (
            gradient({key: weights[key] for key in params}),
            estimator.nll(model, rows, Scoring(2)),
            how.sampler(model, rows, how.steps),
        )

    traced = jax.make_jaxpr(everything)(spec.shapes(), jnp.zeros((batch, length), jnp.int32))
    assert largest_array(traced.jaxpr) < batch * length * size / 4
