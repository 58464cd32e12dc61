"""The samplers on Gaussian data, whose denoiser and flow are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import keys

from langflow_jax.continuous import solvers
from langflow_jax.continuous.noising import alpha, sigma
from langflow_jax.parallel import randomness

VARIANCE = 0.25


def spread(gamma):
    return jnp.sqrt(alpha(gamma) ** 2 * VARIANCE + sigma(gamma) ** 2)


def ideal(z, gamma, c, call):
    return (alpha(gamma) * VARIANCE / spread(gamma) ** 2)[:, None, None] * z


@pytest.mark.parametrize(
    ("solver", "order"), [(solvers.euler, 1), (solvers.heun, 2), (solvers.dpm_solver, 2)]
)
def test_order_of_convergence(solver, order):
    with jax.enable_x64():
        start, truth = jnp.ones((1, 1, 1)), spread(-4.0) / spread(6.0)
        ends = [solver(ideal, start, jnp.linspace(6, -4, n + 1))[0].item() for n in (64, 128)]
        assert np.log2(abs((ends[0] - truth) / (ends[1] - truth))) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("noise", [0.0, 0.4, 1.0])
def test_ancestral_sampling_keeps_the_marginal(noise):
    start = spread(6.0) * randomness.normal(keys(100), 20, 10)
    end, _ = solvers.ancestral(ideal, start, jnp.linspace(6, -4, 400), keys(100, seed=1), noise)
    np.testing.assert_allclose(end.std(), spread(-4.0), rtol=0.025)
    assert (np.corrcoef(start.ravel(), end.ravel())[0, 1] > 0.99) == (noise == 0)
