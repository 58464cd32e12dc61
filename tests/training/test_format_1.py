"""Runs, a student and an export that the first release wrote. The archive is never made again.

Each run holds step 2 of 4. `expected.json` has what that release made of it, and its steps 3 and 4.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from training import runs

import langflow_jax
from langflow_jax.io import format_1


@pytest.fixture
def expected(tmp_path, monkeypatch):
    archive = Path(__file__).with_name("format_1_states.tar.gz")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["export", *(pytest.param(x, marks=SLOW) for x in ("plaid", "plus", "student"))]
)
def test_it_samples_and_scores_as_it_did(expected, name):
    model, then = langflow_jax.load(name), expected["plus" if name == "export" else name]
    assert [sample.tokens for sample in model.sample(2, steps=2)] == then["samples"]
    if "nll" in then:
        figure = model.score(np.load("rows.npy")[:8], estimator="sde", steps=2)
        assert figure.nll == pytest.approx(then["nll"], rel=1e-5)


@SLOW
@pytest.mark.parametrize(("name", "objective"), [("plus", "langflow_plus"), ("student", None)])
def test_it_resumes_with_its_optimiser_state(expected, name, objective):
    if objective:
        langflow_jax.train(f"quickstart:{objective}", name)
    else:
        langflow_jax.distill("plus", name, 2, {"train.init_from": ""})
    assert runs.losses(name) == pytest.approx(expected[name]["losses"], rel=1e-5)
    weights = langflow_jax.load(name, averaged=False).checkpoint.weights
    assert_allclose(
        weights["backbone.blocks.0.qkv.kernel"].ravel()[::8], expected[name]["qkv"], atol=1e-5
    )


@SLOW
def test_plaids_moments_come_out_as_if_its_gradient_had_always_been_right(expected):
    config = json.loads(Path("plaid/run.json").read_text())["config"]
    same = {
        f"{part}.{key}": config[part][key]
        for part in ("model", "optimizer")
        for key in config[part]
    }
    same |= {"data.path": "rows.npy", "data.revision": 1, "train.batch_size": 8, "train.steps": 3}
    langflow_jax.train("quickstart:plaid", "fresh", same | {"eval.tokens": 0, "eval.samples": 0})
    langflow_jax.train("quickstart:plaid", "plaid", {"train.steps": 3})
    fresh, resumed = runs.final_state("fresh"), runs.final_state("plaid")
    keys = [
        key for key in fresh if "moments" in key and any(x in key for x in format_1.SHAPE_OF_PLAID)
    ]
    assert len(keys) == 6
    for key in keys:
        a, b = (np.frombuffer(state[key], np.float32) for state in (fresh, resumed))
        assert np.linalg.norm(a - b) < 0.02 * np.linalg.norm(a), key
