"""The loss in a loop of one's own, hidden states and trajectories."""

import runpy

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import CHAIN, chain_nll, every_objective, full, module, random_model, tokens_of
from training import runs

import langflow_jax
from langflow_jax.errors import UserError
from langflow_jax.nn.vocabulary import Logits


def test_the_public_loss_is_the_trainers(tmp_path):
    data = runs.write_rows(tmp_path / "rows.npy")
    runs.train(tmp_path / "run", data, train__log_every=1, train__keep_every=1, train__steps=3)
    model = langflow_jax.create("text8", runs.settings(data))
    loss, variables = jax.jit(model.loss), model.variables()
    batches = langflow_jax.batches("text8", runs.settings(data))
    for step, logged in enumerate(runs.records(tmp_path / "run"), 1):
        _, (buffers, metrics) = loss(*variables, step, **next(batches))
        assert float(metrics["loss"]) == pytest.approx(logged["loss"], rel=1e-6)
        variables = langflow_jax.load(tmp_path / "run", step=step, averaged=False).variables()
        assert buffers["ramp"] == variables[1]["ramp"] > 0


@pytest.mark.slow
def test_the_example_loop_learns(tmp_path):
    train = runpy.run_path(runs.ROOT / "examples/own_loop.py")["train"]
    small = {"data.path": str(CHAIN / "train_rows.npy"), "model.width": 32, "model.blocks": 1}
    rows = np.load(CHAIN / "rows.npy")[:128]
    (model := train("quickstart:ar", small, 300)).export(tmp_path / "export")
    figure = langflow_jax.load(tmp_path / "export").score(rows)
    assert figure.nll == model.score(rows).nll == pytest.approx(chain_nll(rows, True), abs=0.1)


@pytest.mark.parametrize("name", every_objective("langflow_plus", "mdlm"))
def test_a_rows_features_do_not_depend_on_the_others_and_noise_moves_them(name):
    model, rows = random_model(name), [[1, 2, 3, 4, 0, 1], [4, 2, 2]]
    long, short = model.features(rows)
    assert (long.shape, short.shape) == ((6, 16), (3, 16))
    assert_allclose(model.features(rows[::-1], seed=1)[0], short, atol=1e-4)
    assert np.allclose(model.features(rows, noise=0.9)[0], long, atol=1e-3) == (name == "ar")


def test_features_are_what_the_head_reads_and_layer_0_is_the_input():
    model, row = random_model("ar"), [1, 2, 3, 4, 0, 1]
    (last,), (first,) = model.features([row]), model.features([row], layer=0)
    log_p = jax.nn.log_softmax(full(Logits(last[None], module(model).head())))[0]
    assert -log_p[np.arange(5), np.array(row[1:])].mean() == pytest.approx(
        model.score(np.array([row])).nll, 1e-5
    )
    assert_array_equal(first, model.checkpoint.weights["embedding"][row])
    for options, cause in [({"layer": 2}, "layer must"), ({"noise": 2}, "from 0 to 1")]:
        with pytest.raises(UserError, match=cause):
            model.features([row], **options)


@pytest.mark.parametrize("name", every_objective("langflow_plus", "mdlm"))
def test_a_trajectory_leads_to_the_sample(name):
    model, options = random_model(name), {"steps": 5, "prompt": [2], "seed": 3, "batch_size": 2}
    tokens, latents = model.trajectories(3, **options)
    assert_array_equal(tokens[:, -1], tokens_of(model.sample(3, **options)))
    assert (tokens[..., 0] == 2).all() and (tokens[:, 0] != tokens[:, -1]).any()
    assert latents.shape == (*tokens.shape, model.spec.abstract.latent_width)
    if name == "mdlm":
        assert (tokens[:, 0, 1:] == -1).all()
        assert ((tokens == -1) | (tokens == tokens[:, -1:])).all()
    if latents.size:
        assert latents[:, 0].std() == pytest.approx(1, abs=0.2)
        assert (latents[:, 1] != latents[:, 0]).all() and (latents[:, -1] == latents[:, -2]).all()
