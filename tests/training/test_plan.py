"""`plan` against arithmetic done by hand."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langflow_jax.cli.main import command_parser
from langflow_jax.cli.plan import describe
from langflow_jax.config import load_config
from langflow_jax.errors import UserError
from langflow_jax.planning.flops import matrix_flops, step_flops
from langflow_jax.planning.plan import Plan, planned_spec, traffic
from langflow_jax.planning.topology import Topology
from langflow_jax.training.footprint import peak_bytes

X, W = np.ones((3, 8), "float32"), np.ones((8, 8), "float32")
PRODUCT = 2 * 3 * 8 * 8


def rows_of_table(x, count):
    table = jnp.ones((7, 8, 8)) * count
    return jax.lax.fori_loop(0, count, lambda i, x: x @ table[i], x)


@pytest.mark.parametrize(
    ("function", "least", "most"),
    [
        (lambda x, n: jnp.tanh(x @ W), 1, 1),
        (lambda x, n: jax.grad(lambda x: jax.jit(jnp.dot)(x, W).sum())(x), 1, 1),
        (lambda x, n: jax.lax.fori_loop(0, 5, lambda i, x: x @ W, x), 5, 5),
        (lambda x, n: jax.lax.cond(n > 0, lambda: x @ W @ W @ W, lambda: x @ W), 1, 3),
        (lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: x @ W, x), 0, 1),
        (rows_of_table, 0, 7),
    ],
    ids=["product", "unused forward pass", "scan", "cond", "while", "while over a table"],
)
def test_flops_follow_control_flow(function, least, most):
    assert matrix_flops(jax.make_jaxpr(function)(X, 2).jaxpr) == (least * PRODUCT, most * PRODUCT)


def test_memory_counts_what_products_need_and_frees_it():
    def chain(x):
        return jnp.tanh(jnp.tanh(x @ W) * 2 @ W) @ W

    # At most a product's input and its result are alive. The first tanh is never stored.
    assert peak_bytes(jax.make_jaxpr(chain)(X).jaxpr) == 2 * X.nbytes


def one_block_flops():
    """A token's share of the backbone and of one vocabulary product, at `owt`'s sizes."""
    return 24 * 768**2 + 4 * 1024 * 768, 2 * 768 * 50257


def test_a_head_that_skips_tokens_gives_a_range():
    config = load_config("owt:mdlm", {"model.blocks": 1, "train.batch_size": 8})
    flops, (block, head) = step_flops(planned_spec(config), config), one_block_flops()
    assert np.divide(flops, 8 * 1024) == pytest.approx([3 * block, 3 * (block + head)], rel=0.01)


def test_plan_of_owt(capsys):
    keys = ["--config.model.blocks=1"]
    line = "--config owt --topology v4-64 --slices 2 --json"
    args = command_parser("plan").parse_args(line.split())
    args.overrides = keys
    args.run(args)
    plan = Plan(**json.loads(capsys.readouterr().out))
    assert (plan.chips, plan.mesh, plan.rows_per_chip) == (64, {"data": 8, "fsdp": 8}, 8)
    assert plan.state_bytes == pytest.approx(16 * plan.parameters / 8, rel=0.01)

    # Head and logit term are trained. A self-conditioned step adds a pass, and softmax·E.
    block, head = one_block_flops()
    forward = block + 4 * 768**2 + 2 * head
    expected = [3 * forward, 4 * forward + head]
    assert np.divide(plan.flops, plan.tokens) == pytest.approx(expected, rel=0.01)
    assert plan.seconds_at_peak[0] == plan.flops[0] / 64 / 275e12
    assert "data 8 × fsdp 8, on 64 chip(s) in 2 slice(s)" in describe(plan)


def test_traffic():
    assert traffic(800, 1, 1, 1, 1) == {"fsdp": 0, "data": 0, "slices": 0}
    assert traffic(800, 4, 2, 2, 1) == {"fsdp": 3 * 400, "data": 2 * 300, "slices": 2 * 100}


@pytest.mark.parametrize(("name", "count"), [("owt_400m", 4e8), ("owt_1b", 1e9), ("owt_3b", 3e9)])
def test_larger_sizes_are_as_named(name, count):
    shapes = planned_spec(load_config(name)).shapes()
    assert count < sum(x.size for x in shapes.values()) < 1.15 * count


def test_rows_bring_their_own_sizes(data):
    vocabulary = planned_spec(load_config("owt", {"data.path": data})).vocabulary
    assert (vocabulary.size, vocabulary.length) == (11, 16)


@pytest.mark.parametrize("name", ["v9-8", "v5e", "v5e-0", "v4-7", "h100-12"])
def test_a_wrong_topology_is_refused(name):
    with pytest.raises(UserError, match=name):
        Topology.parse(name)
