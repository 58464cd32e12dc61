"""A batch's given positions are never noised and never scored, by any objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import batch_of, every_objective, full, module, random_model

from langflow_jax.errors import UserError
from langflow_jax.nn.transformer import Transformer
from langflow_jax.objectives.base import Scoring, StepInfo

ROWS = np.random.default_rng(0).integers(5, size=(8, 6))
GIVEN = np.arange(6) < np.array([0, 1, 2, 3, 4, 5, 6, 3])[:, None]


@pytest.mark.parametrize("name", every_objective("langflow", "duo"))
def test_given_positions_reach_the_network_clean_and_cost_nothing(name, monkeypatch):
    model, inputs = random_model(name), []
    objective, run = model.spec.objective, Transformer.__call__

    def watched(self, x, *arguments, **options):
        jax.debug.callback(lambda x: inputs.append(np.array(x)[:, :6][GIVEN]), x)
        return run(self, x, *arguments, **options)

    @jax.jit
    def both(batch):
        step = StepInfo(1, jax.random.key(0), jnp.arange(8), 8)
        nll = objective.estimators[model.spec.monitor()].nll
        terms = nll(module(model), batch, Scoring(2))
        return objective.loss(module(model), batch, step).total, sum(terms.values())

    monkeypatch.setattr(Transformer, "__call__", watched)
    results = [both(batch_of(ROWS, seed=seed)._replace(given=GIVEN)) for seed in (0, 1)]
    jax.effects_barrier()
    assert_allclose(inputs, [inputs[0]] * len(inputs), atol=1e-5)
    assert_array_equal(results[0][1] == 0, GIVEN.all(1))
    assert np.isfinite(results[0][0]) and results[0][0] > 0
    assert both(batch_of(ROWS)._replace(given=GIVEN | True))[0] == 0


def test_a_flow_that_would_sample_by_guidance_is_not_trained_on_given_tokens():
    model = random_model("plaid")
    with pytest.raises(UserError, match="reads_given"):
        model.loss(*model.variables(), 1, ROWS, given=GIVEN)


def test_with_one_position_left_a_masked_bound_is_its_exact_conditional():
    model = random_model("mdlm")
    network, left = module(model), np.arange(6) == np.arange(8)[:, None] % 6
    batch = batch_of(ROWS)._replace(given=~left)
    nats = model.spec.objective.nll(network, batch, Scoring(1))["diffusion"]
    log_p = jax.nn.log_softmax(full(network.predict(np.where(left, 5, ROWS), jnp.zeros(8))))
    assert_allclose(nats, -log_p[left, ROWS[left]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["ode_exact", "sde"])
def test_a_flows_conditional_bounds_leave_at_most_all_the_probability(estimator):
    """Over every value of the one open position, the bounds' exp(−nats) sum to at most 1."""
    model = random_model("langflow_plus", 3, 2, spread=0.1, dimension=2, loc=-1.0)
    rows = np.repeat([[1, 0], [1, 1], [1, 2]], 1024, 0)
    batch = batch_of(rows)._replace(given=np.tile([True, False], (len(rows), 1)))
    nll = model.spec.objective.estimators[estimator].nll
    nats = sum(jax.jit(lambda: nll(module(model), batch, Scoring(128)))().values()).reshape(3, -1)
    assert 0.8 < np.exp(-nats.mean(1)).sum() < 1 + 3 * nats.std(1).max() / 32
