"""The step on many devices: simulated ones, and a TPU's that it is only lowered for."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from training import runs

from langflow_jax.config import load_config
from langflow_jax.errors import UserError
from langflow_jax.nn.attention import AttentionMask, plain_attention, splash_attention
from langflow_jax.parallel import sharding
from langflow_jax.parallel.memory import bytes_per_device
from langflow_jax.planning.plan import planned_spec
from langflow_jax.planning.topology import Topology, as_on_tpu
from langflow_jax.training.state import abstract_state
from langflow_jax.training.step import trace_step


@pytest.fixture(scope="module")
def eight(tmp_path_factory, data):
    workdir = tmp_path_factory.mktemp("eight")
    command = [sys.executable, Path(__file__).with_name("on_eight_devices.py"), workdir, data]
    found = subprocess.check_output(command, env=runs.environment(8), timeout=600)
    return json.loads(found) | {"records": runs.records(workdir)}


def state_bytes(config, topology):
    mesh = Topology.parse(topology).mesh(config.mesh)
    return bytes_per_device(abstract_state(planned_spec(config), config.optimizer, mesh))


@pytest.mark.slow
def test_eight_devices_with_accumulation_give_the_figures_of_one(eight, reference):
    for got, expected in zip(eight["records"], runs.records(reference), strict=True):
        assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_weights_travel_and_activations_do_not(eight):
    assert "all-gather" in eight["step"]["kinds"]
    assert eight["step"]["activations"] == []
    assert ["all-gather", [48, 1024, 768]] in eight["control"]["activations"]


@pytest.mark.slow
def test_the_state_falls_in_proportion_to_the_fsdp_axis(eight):
    def held(fsdp):
        return state_bytes(load_config("owt", {"model.blocks": 1, "mesh.fsdp": fsdp}), "v5e-8")

    whole = held(1)
    assert eight["step"]["argument_bytes"] == pytest.approx(held(4), rel=1e-3)
    for fsdp in (2, 4, 8):
        assert held(fsdp) == pytest.approx(whole / fsdp, rel=0.01)


@pytest.mark.parametrize(("topology", "chips"), [("v5e-256", 256), ("v4-64", 32)])
def test_the_real_owt_step_lowers_for_tpus(topology, chips):
    config = load_config("owt")
    mesh = Topology.parse(topology).mesh(config.mesh)
    with as_on_tpu():
        traced = trace_step(planned_spec(config), config, mesh)
        module = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert f"mhlo.num_partitions = {chips} " in module
    assert "splash_mha_fwd" in module
    assert "splash_mha_dkv" in module
    assert "x1024x50257x" not in module


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    device_kind = platform = "cpu"


def test_only_the_data_axis_spans_slices():
    devices = [Device(number, number % 2) for number in range(16)]
    grid = sharding.device_grid(sharding.MeshConfig(fsdp=4), devices)
    assert set(grid.ravel()) == set(devices)
    assert [{device.slice_index for device in row} for row in grid] == [{0}, {0}, {1}, {1}]
    with pytest.raises(UserError, match="8 device"):
        sharding.device_grid(sharding.MeshConfig(fsdp=16), devices)


LENGTH = 384  # three of the kernel's blocks
REAL = np.arange(LENGTH) < np.array([[LENGTH], [150]])
BLOCKS = np.arange(LENGTH)[:, None] // 32 >= np.arange(LENGTH) // 32


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(AttentionMask(), marks=pytest.mark.slow),
        AttentionMask(causal=True),
        pytest.param(AttentionMask(keys=REAL), marks=pytest.mark.slow),
        AttentionMask(pattern=BLOCKS, keys=REAL),
    ],
    ids=["full", "causal", "padded", "patterned and padded"],
)
def test_splash_attention_has_the_values_and_gradients_of_plain_attention(mask):
    q, k, v, slope = np.random.default_rng(0).normal(size=(4, 2, LENGTH, 2, 32)).astype("float32")
    real = True if mask.keys is None else mask.keys[..., None, None]

    def results(attention, **options):
        out, pull = jax.vjp(lambda *x: jnp.where(real, attention(*x, mask, **options), 0), q, k, v)
        return jnp.stack([out, *pull(slope)])

    got = jax.jit(lambda: results(splash_attention, interpret=True))()
    np.testing.assert_allclose(got, jax.jit(lambda: results(plain_attention))(), atol=2e-5)
