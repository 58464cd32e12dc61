"""Parts of the training losses that no reference value covers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logit
from support import batch_of, keys, module, random_model

from langflow_jax.continuous import schedules
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.objectives import bd3lm, plaid
from langflow_jax.objectives.base import Scoring, StepInfo
from langflow_jax.sampling.prompts import random_prompts
from langflow_jax.training.monitor import calibration

ROWS = np.random.default_rng(0).integers(5, size=(8, 6))


def loss_of(model, rows=ROWS):
    """weights, step, seed → the Loss."""

    def loss(weights, step=1, seed=0):
        turn = StepInfo(step, jax.random.key(seed), jnp.arange(len(rows)), len(rows))
        return model.spec.objective.loss(model.spec.bind(weights), batch_of(rows), turn)

    return loss


def test_only_the_fit_trains_the_schedule_and_it_trains_nothing_else():
    model = random_model("langflow")

    def metrics(weights):
        return loss_of(model)(weights).metrics

    gradients = jax.jit(jax.jacrev(metrics))(model.checkpoint.weights)
    moved = {name: {k for k, g in own.items() if g.any()} for name, own in gradients.items()}
    assert moved["schedule_loss"] == {"schedule.loc", "schedule.log_scale", "schedule.entropy"}
    assert "embedding" in moved["loss"]
    assert not moved["loss"] & moved["schedule_loss"]


def test_a_quarter_of_the_steps_are_self_conditioned():
    model = random_model("langflow")
    step = jax.jit(lambda seed: loss_of(model)(model.checkpoint.weights, seed=seed).total)
    _, counts = np.unique([step(seed) for seed in range(400)], return_counts=True)
    assert len(counts) == 2
    assert min(counts) / 400 == pytest.approx(0.25, abs=0.06)


def test_the_ramp_rises_linearly_and_never_falls():
    model = random_model("langflow", ramp_steps=100)

    def ramp(before, step):
        weights = model.checkpoint.weights | {"ramp": np.float32(before)}
        return model.spec.changed(weights, model.spec.objective.before_step, step)["ramp"]

    assert_allclose([ramp(0, n) for n in (25, 100, 900)], [0.25, 1, 1])
    assert ramp(1, 1) == 1


def test_context_is_shown_in_its_share_of_rows():
    batch = batch_of(np.zeros((4000, 32)))
    assert random_prompts(batch, 0.3).any(1).mean() == pytest.approx(0.29, abs=0.03)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("plaid", {"self_conditioning": 0.0}), ("mdlm", {}), ("duo", {}), ("bd3lm", {})],
)
@pytest.mark.slow
def test_the_training_loss_estimates_the_bound(name, settings):
    """The two are drawn in different ways, so each checks the other."""
    model, rows = random_model(name, spread=0.1, **settings), np.tile(ROWS, (2048, 1))
    objective, weights = model.spec.objective, model.checkpoint.weights
    loss = jax.jit(loss_of(model, rows))(weights).total
    nll = objective.estimators[model.spec.monitor()].nll
    terms = jax.jit(lambda: nll(module(model), batch_of(rows[:1024]), Scoring(16)))()
    assert float(loss) / len(rows) == pytest.approx(float(sum(terms.values()).mean()), rel=0.04)


@pytest.mark.slow
def test_bfloat16_keeps_a_bound_that_starts_at_very_low_noise():
    """Uniform time starts at γ = −23, where an error in ẑ is weighed by 10¹⁰."""
    networks = [
        TransformerConfig(72, 1, 2, condition_width=8, dropout=0.0, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    ]
    models = [
        random_model("langflow", network=x, spread=0.02, schedule="uniform") for x in networks
    ]
    wide, narrow = (model.score(ROWS, estimator="sde", steps=64).nll for model in models)
    assert narrow == pytest.approx(wide, abs=0.02)


@pytest.mark.parametrize("divisor", [1, 524_288])
def test_a_later_scale_gives_the_gradient_of_a_square(divisor):
    def surrogate(x):
        (a, b), handle, unit = plaid.scale_gradient_later(x)
        return (jnp.sum(a * b + handle * jax.lax.stop_gradient(2 * a * b)) + unit) / divisor

    x = jnp.array([[1.0, -2.0, 0.5], [3.0, 0.2, 4.0]])
    expected = jax.grad(lambda x: jnp.sum(x.prod(0) ** 2) / divisor)(x)
    assert_allclose(jax.grad(surrogate)(x), expected, rtol=1e-6)


def test_plaids_schedule_shape_descends_the_mean_square_of_its_diffusion_term():
    """Through the trainer's own division, against finite differences of the logged figure."""
    model = random_model("plaid", spread=0.1, self_conditioning=0.0)
    (params, buffers), name = model.variables(), "schedule.offsets"
    loss = jax.jit(jax.grad(lambda params: model.loss(params, buffers, 1, ROWS), has_aux=True))
    gradient = loss(params)[0][name]
    direction = gradient / jnp.linalg.norm(gradient)
    above, below = (
        loss(params | {name: params[name] + h * direction})[1][1]["diffusion_square"]
        for h in (0.1, -0.1)
    )
    assert float(above - below) / 0.2 == pytest.approx(float(jnp.linalg.norm(gradient)), rel=0.03)


@pytest.mark.slow
def test_the_curriculum_ends_at_its_step():
    model = random_model("duo", curriculum_steps=10, gamma_low=-3.0, gamma_high=2.0)
    weights = model.checkpoint.weights
    soft, hard = (jax.jit(loss_of(model))(weights, step).total for step in (10, 11))
    assert_allclose(hard, jax.jit(loss_of(random_model("duo")))(weights).total, rtol=1e-5)
    assert np.isfinite(soft)
    assert soft != hard


@pytest.mark.slow
def test_the_window_search_finds_the_least_variance():
    """With uniform predictions a block's loss is count/t, which varies least where t is large."""
    model = random_model("bd3lm", length=33, spread=0)
    rows = np.random.default_rng(0).integers(5, size=(64, 33))
    tuned = calibration(model.spec, 1, model.checkpoint.weights, rows, None)
    assert len(bd3lm.WINDOWS) == 36
    assert tuned["window"][0] >= 0.3


def test_scattered_levels_centre_on_their_rows_and_vary_by_up_to_the_spread():
    u = jnp.linspace(0.1, 0.9, 256)
    assert schedules.scatter(u, 0, keys(256), 512) is u
    offsets = logit(np.float64(schedules.scatter(u, 2.0, keys(256), 512))) - logit(u)[:, None]
    assert abs(offsets.mean(1)).max() < 4 * 2 / 512**0.5
    assert stats.kstest(offsets.std(1), stats.uniform(0, 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize("fit", [False, True])
def test_on_pairs_the_schedule_is_fitted_only_on_request(fit):
    model = random_model("langflow_plus", noise_spread=3.0, fit_pairs=fit)
    network, step = module(model), StepInfo(1, jax.random.key(0), jnp.arange(8), 8)
    network.paired = True
    loss = jax.jit(lambda: model.spec.objective.loss(network, batch_of(ROWS), step))()
    assert np.isfinite(loss.total) and ("schedule_loss" in loss.metrics) == fit
