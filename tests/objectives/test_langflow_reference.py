"""LangFlow against the authors' code, on their model of a Markov chain."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import CHAIN, batch_of, chain_nll, full, module, reference

import langflow_jax
from langflow_jax.objectives import flow
from langflow_jax.objectives.base import Scoring
from langflow_jax.sampling.continuous import Euler

IO = reference("langflow_tiny/io")
EXPECTED = json.loads((CHAIN / "expected.json").read_text())


@pytest.fixture(scope="module")
def model():
    return langflow_jax.load(CHAIN)


@pytest.fixture(scope="module")
def denoiser(model):
    return module(model).denoiser()


@pytest.mark.parametrize("heat", ["cold", "warm"])
def test_logits_and_denoiser(denoiser, heat):
    c = IO["denoised_cold"] if heat == "warm" else np.zeros_like(IO["z"])
    run = jax.jit(lambda *args: (full(denoiser.logits(*args)), denoiser(*args)))
    logits, denoised = run(IO["z"], IO["gamma"], c)
    assert_allclose(logits, IO[f"logits_{heat}"], rtol=1e-4, atol=1e-4)
    assert_allclose(denoised, IO[f"denoised_{heat}"], rtol=1e-4, atol=1e-4)


def test_schedule_ends(denoiser):
    assert_allclose(denoiser.model.gamma(jnp.array([0.0, 1.0])), IO["gamma_range"], atol=1e-5)


@pytest.mark.parametrize(("name", "two_pass"), [("cold", False), ("full", True)])
def test_exact_divergence(denoiser, name, two_pass):
    how = batch_of(IO["tokens"]), "ode_exact", two_pass
    run = jax.jit(lambda z: flow.field_and_divergence(denoiser, z, IO["gamma"], *how))
    assert_allclose(run(IO["z"])[1], IO[f"divergence_{name}"], rtol=1e-4)


@pytest.mark.parametrize(("estimator", "name"), [("ode", "full"), ("ode_detached", "detached")])
def test_probes_average_to_the_exact_divergence(denoiser, estimator, name):
    z, gamma, tokens = (np.repeat(IO[key], 512, 0) for key in ("z", "gamma", "tokens"))
    run = jax.jit(
        lambda z: flow.field_and_divergence(denoiser, z, gamma, batch_of(tokens), estimator)
    )
    draws = np.reshape(run(z)[1], (3, 512))
    error = draws.std(1) / np.sqrt(512)
    assert (abs(draws.mean(1) - IO[f"divergence_{name}"]) < 4 * error).all()
    # The test can tell the two forms apart.
    assert abs(IO["divergence_full"] - IO["divergence_detached"])[1] > 8 * error[1]


def test_reverse_mode_gives_the_same_estimate(denoiser, monkeypatch):
    def estimate():
        batch = batch_of(IO["tokens"])
        run = jax.jit(lambda z: flow.field_and_divergence(denoiser, z, IO["gamma"], batch, "ode"))
        return run(IO["z"])[1]

    forward = estimate()
    monkeypatch.setattr(flow, "reverse_mode_is_faster", lambda network, length: True)
    assert_allclose(estimate(), forward, rtol=1e-4)


def test_bound_terms(denoiser):
    # The reference noises at a, but PyTorch's float32 quantile function, which passes q through
    # q − ½, starts its grid 10⁻⁴ later. That surplus of signal, worth up to 0.02 nats a row, is
    # added to the noise here.
    rounded = np.float32(1e-5) - np.float32(0.5) + np.float32(0.5)
    start = denoiser.model.gamma(jnp.array((float(rounded) - 1e-5) / (1 - 2e-5)))
    surplus = np.exp(-IO["gamma_range"][0] / 2) - np.exp(-start / 2)
    batch = batch_of(IO["tokens"])
    noise = IO["bound_noise"] + surplus * np.asarray(denoiser.table)[IO["tokens"]]
    published = ("ode_exact", Scoring(16), lambda u: u)
    run = jax.jit(lambda x: flow.bound_terms(denoiser, batch, x, *published))
    terms = run(noise)
    assert_allclose(terms["reconstruction"], IO["bound_reconstruction"], atol=1e-4)
    assert_allclose(terms["integral"], IO["bound_integral_full"], atol=0.01)
    # The reference subtracts the mean of ½‖ε‖², where we subtract the drawn one.
    drawn = (noise**2 - 1).sum((1, 2)) / 2
    assert_allclose(terms["prior"] + drawn, IO["bound_prior"], atol=0.01)


def test_published_sampler(denoiser):
    batch, sampler = batch_of(np.zeros((8, 16))), Euler()
    run = jax.jit(lambda z: sampler.denoise(denoiser.model, z, batch, sampler.levels(16)))
    assert_array_equal(run(IO["sample_noise"]), IO["sample_tokens_16"])


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("ode_full", {}, "bound"),
        pytest.param("ode_cold", {"self_conditioning": False}, "bound", marks=pytest.mark.slow),
        pytest.param(
            "ode_detached", {"estimator": "ode_detached"}, "not_a_bound", marks=pytest.mark.slow
        ),
        ("sde", {"estimator": "sde"}, "bound"),
    ],
)
def test_estimators_on_the_chain(model, name, options, kind):
    rows = np.load(CHAIN / "rows.npy")
    figure = model.score(rows, **options)
    assert chain_nll(rows) == pytest.approx(EXPECTED["true_nll"], abs=1e-3)
    assert abs(figure.nll - EXPECTED[name]["nll"]) < 3 * EXPECTED[name]["stderr"]
    assert (figure.kind, figure.tokens, figure.rows) == (kind, rows.size, len(rows))
    assert sum(figure.terms.values()) == pytest.approx(figure.nll)
