"""The optax chain against its formulas, the parameters' roles, and the learning rate's decay."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from support import SMALL, random_model
from training import runs

from langflow_jax.config import OptimizerConfig, read_spec
from langflow_jax.errors import UserError
from langflow_jax.io.workdir import Workdir
from langflow_jax.nn.block import Block
from langflow_jax.nn.weights import roles
from langflow_jax.training import resuming
from langflow_jax.training.muon import scale_by_muon
from langflow_jax.training.optimizer import make_optimizer, schedule

STEPS = np.arange(1, 121)
FALL = np.clip((STEPS - 10) / 90, 0, 1)


@pytest.mark.parametrize(
    ("decay", "left"),
    [
        ("none", 1),
        ("cosine", (1 + np.cos(np.pi * FALL)) / 2),
        ("linear", 1 - FALL),
        ("wsd", np.clip((100 - STEPS) / 20, 0, 1)),
    ],
)
def test_a_schedule_is_its_formula(decay, left):
    config = OptimizerConfig(warmup_steps=10, decay=decay, decay_steps=100, decay_floor=0.1)
    expected = np.minimum(STEPS / 10, 1) * (0.1 + 0.9 * left)
    assert_allclose(schedule(config, jnp.asarray(STEPS)), expected, atol=1e-6)


def test_muon_is_optaxs_for_wide_tall_stacked_and_degenerate_gradients():
    rng = np.random.default_rng(0)
    shapes = {"wide": (32, 128), "tall": (96, 32), "square": (32, 32), "stack": (3, 8, 24)}
    grads = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    grads["steep"] = rng.normal(size=(32, 32)) * 0.5 ** np.arange(32) @ grads["wide"]
    grads |= {"rank_1": np.outer(grads["tall"][:, 0], np.ones(32)), "zero": np.zeros((8, 32))}
    grads = jax.tree.map(jnp.float32, grads)
    axes = dict.fromkeys(grads, optax.contrib.MuonDimensionNumbers(-2, -1))
    rules = scale_by_muon(), optax.contrib.scale_by_muon(weight_dimension_numbers=axes)
    ours, theirs = (jax.jit(rule.update)(grads, rule.init(grads)) for rule in rules)
    jax.tree.map(np.testing.assert_array_equal, ours[1], theirs[1])
    for name in grads:
        error, size = (
            np.linalg.norm(x) for x in (ours[0][name] - theirs[0][name], theirs[0][name])
        )
        assert error <= 0.003 * size, name


def test_the_time_embedding_may_have_a_rate_of_its_own():
    model = random_model("duo")
    params = model.variables()[0]

    def updates(time_rate):
        chain = make_optimizer(OptimizerConfig(0.01, time_rate=time_rate), model.spec)
        return jax.jit(chain.update)(params, chain.init(params), params)[0]

    usual, slowed = updates(0), updates(0.001)
    assert sum(".time." in name for name in params) == 4
    for name in params:
        assert_allclose(slowed[name], usual[name] * (0.1 if ".time." in name else 1), rtol=1e-5)


def test_the_chain_is_clipped_adamw_with_a_rate_of_its_own_for_the_noise_schedule():
    model, rng = random_model("langflow"), np.random.default_rng(0)
    config = OptimizerConfig(0.01, 0, 0.2, 4, weight_decay=0.5, clip=2.0)
    chain, params = make_optimizer(config, model.spec), model.variables()[0]
    state, update = chain.init(params), jax.jit(chain.update)
    expected = {name: np.float64(x) for name, x in params.items()}
    mean, square = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for step in (1, 2, 3):
        grads = {name: np.float32(rng.normal(size=x.shape) * step) for name, x in params.items()}
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        norm = np.sqrt(sum((g**2).sum() for name, g in grads.items() if "schedule" not in name))
        for name, g in grads.items():
            g, rate = (g, 0.2) if "schedule" in name else (g * 2 / norm, 0.01)
            mean[name] = 0.9 * mean[name] + 0.1 * g
            square[name] = 0.999 * square[name] + 0.001 * g**2
            move = mean[name] / (1 - 0.9**step) / (np.sqrt(square[name] / (1 - 0.999**step)) + 1e-8)
            expected[name] -= rate * step / 4 * (move + 0.5 * (g.ndim > 1) * expected[name])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), params, expected)


def test_a_blocks_matrices_are_hidden_whatever_their_names():
    class Mine(Block):
        def build_mlp(self, config, rngs):
            self.w1 = nnx.Linear(4, 4, rngs=rngs)
            self.experts = nnx.Param(jnp.zeros((2, 4, 4)))
            self.router = nnx.Param(jnp.zeros((4, 2)), role="matrix")
            self.table = nnx.Embed(4, 4, rngs=rngs)

    found = roles(
        nnx.eval_shape(lambda: Mine(dataclasses.replace(SMALL, mix=True), True, 0, nnx.Rngs(0)))
    )
    hidden = {name for name, role in found.items() if role == "hidden"}
    assert hidden == {"qkv.kernel", "attention_out.kernel", "w1.kernel", "experts"}
    assert (found["w1.bias"], found["router"], found["mix"]) == ("vector", "matrix", "matrix")


def rates(workdir):
    return [record["learning_rate"] / 3e-3 for record in runs.records(workdir)]


@pytest.mark.parametrize(("given", "end"), [({}, 100), ({"optimizer.decay_steps": 6}, 6)])
def test_a_start_without_a_checkpoint_does_not_fix_the_decays_end(tmp_path, given, end):
    data, run = runs.write_rows(tmp_path / "rows.npy"), tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        runs.train(run, data, after=lambda step: 1 / 0, optimizer__decay="linear")
    settled = resuming.settle(*read_spec("text8", {"train.steps": 100} | given), Workdir(run))
    assert settled.config.optimizer.decay_steps == end


def test_the_decay_spans_the_first_length_and_may_move_only_before_it_begins(tmp_path):
    data, run = runs.write_rows(tmp_path / "rows.npy"), tmp_path / "run"
    runs.train(run, data, train__steps=2)
    runs.train(run, data, optimizer__decay="linear")
    runs.train(run, data, train__steps=8)
    assert rates(run) == pytest.approx([1, 0.505, 0.01, 0.01], rel=1e-4)
    for change in [{"optimizer__decay_steps": 10}, {"optimizer__decay": "cosine"}]:
        with pytest.raises(UserError, match=r"different run: optimizer\.decay"):
            runs.train(run, data, train__steps=10, **change)
    with pytest.raises(UserError, match="within the warm-up"):
        runs.train(tmp_path / "other", data, train__steps=2, optimizer__decay="cosine")
