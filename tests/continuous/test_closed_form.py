"""Solvers and bounds on a denoiser that is known exactly: three tokens, in rows of two."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import keys

from langflow_jax.continuous import divergence, likelihood, noising, schedules
from langflow_jax.parallel import randomness

TABLE = noising.normalise(jnp.array([[1.0, 0.2], [-0.6, 0.9], [-0.3, -1.0]]))
ROWS = np.array(list(itertools.product(range(3), repeat=2)))
JOINT = np.array([0.25, 0.05, 0.04, 0.03, 0.2, 0.07, 0.1, 0.06, 0.2])


def schedule(u):
    return -6 + 18 * u


def log_posterior(z, gamma):
    gamma = gamma[:, None]
    distances = ((z[:, None] - noising.alpha(gamma)[..., None, None] * TABLE[ROWS]) ** 2).sum(
        (2, 3)
    )
    return jax.nn.log_softmax(np.log(JOINT) - distances / (2 * noising.sigma(gamma) ** 2))


def ideal(z, gamma):
    return jnp.einsum("br,rld->bld", jnp.exp(log_posterior(z, gamma)), TABLE[ROWS])


def ode_bound(rows, epsilon, intervals, probe_keys=None):
    e, mask = TABLE[ROWS[rows]].astype(epsilon.dtype), jnp.ones((len(rows), 2), bool)

    def flow(z, gamma, call):
        def field(z):
            return ideal(z, gamma), jnp.zeros(mask.shape)

        if probe_keys is None:
            return divergence.exact(field, z, mask, at_once=3)
        return divergence.hutchinson(field, z, mask, randomness.fold(probe_keys, call))

    terms = likelihood.ode_terms(flow, schedule, e, epsilon, mask, intervals)
    return reconstruction(rows, epsilon) + terms["integral"] + terms["prior"]


def reconstruction(rows, epsilon):
    low = jnp.full(len(rows), schedule(0.0))
    z = noising.noise(TABLE[ROWS[rows]], low, epsilon)
    return -log_posterior(z, low)[np.arange(len(rows)), rows]


@pytest.mark.parametrize("estimator", ["exact", "hutchinson", "sde"])
def test_bound_is_valid_and_tight(estimator):
    rows = np.repeat(np.arange(9), 1000)
    epsilon, row_keys = randomness.normal(keys(len(rows)), 2, 2), keys(len(rows), seed=1)
    if estimator == "sde":
        mask = jnp.ones((len(rows), 2), bool)
        terms = likelihood.sde_terms(ideal, schedule, TABLE[ROWS[rows]], mask, row_keys, 128)
        bound = reconstruction(rows, epsilon) + terms["diffusion"] + terms["prior"]
    else:
        bound = ode_bound(rows, epsilon, 256, row_keys if estimator == "hutchinson" else None)
    excess = np.reshape(bound, (9, -1)) + np.log(JOINT)[:, None]
    error = excess.std(1) / np.sqrt(1000)
    assert (excess.mean(1) > -4 * error - 1e-3).all()
    assert (excess.mean(1) < 4 * error + 0.01).all()
    assert error.max() < 0.06


def test_heun_converges_at_second_order():
    with jax.enable_x64():
        epsilon = jnp.asarray(np.random.default_rng(0).normal(size=(9, 2, 2)))
        bound = jax.jit(lambda intervals: ode_bound(np.arange(9), epsilon, intervals))
        errors = [np.abs(bound(n) - bound(8192)).mean() for n in (128, 256, 512)]
    assert_allclose(np.log2(errors[:-1]) - np.log2(errors[1:]), 2, atol=0.15)


def test_prior_divergence_is_the_gaussian_kl():
    gamma, e = 1.3, np.array([[[0.4, -1.1]]])
    signal = 1 / (1 + np.exp(gamma))
    expected = (signal * e**2 + (1 - signal) - 1 - np.log(1 - signal)).sum() / 2
    assert_allclose(likelihood.prior_divergence(jnp.asarray(e), gamma), expected, rtol=1e-5)


def test_gumbel_schedule_is_the_quantile_function():
    u = np.linspace(0, 1, 33)
    quantiles = 1e-5 + (1 - 2e-5) * u
    gamma = schedules.gumbel(jnp.asarray(u), 4.7, 0.85)
    assert_allclose(gamma, stats.gumbel_r.ppf(quantiles, 4.7, 0.85), atol=1e-5)
    assert_allclose(schedules.gumbel_cdf(gamma, 4.7, 0.85), quantiles, atol=1e-5)
    _, weight = likelihood.diffusion_weight(
        lambda u: schedules.gumbel(u, 4.7, 0.85), jnp.asarray(u)
    )
    assert_allclose(weight, np.exp(-gamma) / 2 / stats.gumbel_r.pdf(gamma, 4.7, 0.85), rtol=1e-3)


def test_linear_path_has_the_noise_ratio_of_its_interpolation():
    t = jnp.array([0.1, 0.5, 0.8])
    assert_allclose(noising.sqrt_snr(schedules.linear_path(1 - t)), t / (1 - t), rtol=1e-3)
