"""The errors that come with a likelihood figure, and resuming one."""

import dataclasses

import numpy as np
import pytest
from support import CHAIN

import langflow_jax
from benchmarks import likelihood as studies
from langflow_jax.data import rows_from_array
from langflow_jax.evaluation import journal
from langflow_jax.evaluation.likelihood import ratio_stderr
from langflow_jax.io.cache import cache_dir


@pytest.fixture(scope="module")
def model():
    return langflow_jax.load(CHAIN)


def test_stderr_of_unequal_rows_agrees_with_the_bootstrap():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 100, 200)
    totals = counts * rng.normal(3, 1, 200)
    picks = rng.integers(200, size=(4000, 200))
    spread = np.std(totals[picks].sum(1) / counts[picks].sum(1))
    assert ratio_stderr(totals, counts) == pytest.approx(spread, rel=0.05)


@pytest.mark.slow
def test_stated_errors_match_the_observed_spread(model):
    # A spread over 40 trials is itself uncertain by 11%, and the limits are three times that.
    ratios = studies.calibration(model, 40, 16, steps=4)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.33)


def test_a_given_error_costs_under_a_tenth_of_the_published_calls(model):
    assert studies.cost(model, 16, 64)["their passes / ours"] > 10


def test_the_half_step_check_shows_a_coarse_grid(model):
    rows = studies.chain_rows(16, 0)
    coarse, fine = (model.score(rows, steps=steps).half_steps for steps in (2, 64))
    assert coarse["steps"] == 1
    assert abs(coarse["change"]) > max(3 * coarse["stderr"], 10 * abs(fine["change"]))


class Interrupting:
    """Rows that count their reads, and fail after some."""

    def __init__(self, after=None):
        self.reads, self.after = 0, after
        self.plain = rows_from_array(studies.chain_rows(48, 0))
        self.rows = dataclasses.replace(self.plain, take=self.take)

    def take(self, indices):
        if self.reads == self.after:
            raise KeyboardInterrupt
        self.reads += 1
        return self.plain.take(indices)


def journals():
    return list((cache_dir() / "journals").glob("*"))


@pytest.mark.parametrize("after", [2, 6])
def test_an_interrupted_figure_resumes_to_the_same_result(model, after, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGFLOW_JAX_CACHE", str(tmp_path))
    whole, rest = Interrupting(), Interrupting()
    expected = model.score(whole.rows, steps=4)
    with pytest.raises(KeyboardInterrupt):
        model.score(Interrupting(after).rows, steps=4)
    with journals()[0].open("a") as file:
        file.write('\n[7, {"tokens": [16, 1')
    assert model.score(whole.plain, steps=4, seed=1).nll != expected.nll
    assert model.score(rest.rows, steps=4).to_dict() == expected.to_dict()
    assert rest.reads == whole.reads - after
    assert not journals()


def test_an_interrupted_sweep_keeps_its_finished_figures(model):
    with pytest.raises(KeyboardInterrupt), journal.until_finished():
        expected = model.score(Interrupting().rows, steps=4)
        raise KeyboardInterrupt
    assert model.score(Interrupting(after=0).rows, steps=4).to_dict() == expected.to_dict()


def test_an_unwritable_cache_does_not_cost_the_figure(model, tmp_path, monkeypatch):
    expected = model.score(Interrupting().rows, steps=4).nll
    (tmp_path / "file").touch()
    monkeypatch.setenv("LANGFLOW_JAX_CACHE", str(tmp_path / "file"))
    assert model.score(Interrupting().rows, steps=4).nll == expected
