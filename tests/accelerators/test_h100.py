"""The `owt` programs, compiled for H100s. Nothing runs, so nothing here checks a number's value."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from deviceless import cuda, hlo, programs, roofline
from jax.sharding import NamedSharding

from langflow_jax.config import load_config
from langflow_jax.nn import selfcheck
from langflow_jax.parallel import memory, sharding
from langflow_jax.planning.collectives import gathered_activations
from langflow_jax.planning.plan import make_plan, planned_spec
from langflow_jax.planning.topology import Topology
from langflow_jax.training import fitting, monitor
from langflow_jax.training.state import abstract_state

GIGABYTES = json.loads(Path(__file__).with_name("peak_gigabytes.json").read_text())
"""Each program's memory for 32 rows, as `benchmarks/h100.py` prints it."""
TOKENS_A_SECOND = {"langflow": 330_000, "langflow_plus": 350_000, "mdlm": 480_000}


def compiled(config, work, gpus=1):
    with cuda.as_on_h100():
        return programs.trace(config, work, cuda.mesh(gpus, config.mesh)).lower().compile()


def planned(config, gpus=1):
    jax.clear_caches()
    plan = make_plan(config, Topology.parse(f"h100-{gpus}"))
    jax.clear_caches()
    return plan


def full_precision_share(kernels):
    """Of the estimated time, what float32 and TF32 products take."""
    slow = [x for x in kernels if x.flops > 10**9 and x.precision != "bf16"]
    return roofline.seconds(slow) / roofline.seconds(kernels)


@pytest.mark.parametrize(("name", "work"), programs.every())
def test_it_compiles_in_bfloat16_and_in_the_usual_memory(name, work):
    config = load_config(f"owt:{name}", keys := {"train.batch_size": 32})
    if work == "train":
        plan = planned(config)
        config = load_config(f"owt:{name}", keys | {"train.accumulation": plan.accumulation})
    program = compiled(config, work)
    # A bound's loop over draws or intervals has no fixed length, and by default at least 16.
    odds = roofline.Odds(trips=16) if work == "score" else roofline.Odds()
    kernels = list(roofline.kernels(hlo.parse(program.as_text()), odds))
    assert full_precision_share(kernels) < 0.02
    assert memory.peak(program) == pytest.approx(1e9 * GIGABYTES[name][work], 0.15)
    if work == "train":
        assert any(kernel.attention for kernel in kernels)
        assert 32 * 1024 / roofline.seconds(kernels) > TOKENS_A_SECOND.get(name, 0)
        assert plan.state_bytes + plan.working_bytes == pytest.approx(memory.peak(program), 0.15)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_a_float32_product_would_be_noticed(precision):
    place = NamedSharding(cuda.mesh(1, sharding.MeshConfig()), sharding.ROWS)
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32, sharding=place)
    text = jax.jit(lambda x: jnp.dot(x, x, precision=precision)).lower(x).compile().as_text()
    (kernel,) = roofline.kernels(hlo.parse(text), roofline.Odds())
    assert (kernel.flops, kernel.traffic) == (2 * 4096**3, 3 * 4 * 4096**2)
    assert kernel.precision == {"default": "tf32", "highest": "f32"}[precision]
    assert full_precision_share([kernel]) == 1


@pytest.mark.parametrize(
    ("name", "gpus"), [("owt", 1), ("owt", 8), ("owt:bd3lm", 1), ("owt:bd3lm", 8), ("owt_1b", 8)]
)
def test_the_published_batch_fits_by_default_as_planned_and_so_do_its_evaluations(name, gpus):
    config, room = load_config(name), Topology.parse("h100-1").chip.room()
    plan, mesh = planned(config, gpus), cuda.mesh(gpus, config.mesh)
    with (
        cuda.as_on_h100(),
        mock.patch.object(memory, "room", lambda: room),
        mock.patch.object(selfcheck, "check") as check,
    ):
        step = fitting.fit(config, mesh, spec := planned_spec(config), padded=False)
        state = abstract_state(spec, config.optimizer, mesh)
        rows = NamedSharding(mesh, sharding.ROWS)
        tokens = jax.ShapeDtypeStruct((512, 1024), jnp.int32, sharding=rows)
        with sharding.on(mesh):
            hook = monitor.calibration if "bd3lm" in name else monitor.profile
            held_out = hook.lower(spec, step.parts, state.ema_weights, tokens, None).compile()

    (use,) = check.call_args.args[0]
    assert use.kernel.__name__ == "cudnn_attention"
    assert (plan.fits, plan.accumulation) == (True, step.parts)
    assert step.peak_bytes <= room.budget
    assert plan.state_bytes + plan.working_bytes == pytest.approx(step.peak_bytes, 0.15)
    assert memory.peak(held_out) + plan.state_bytes < step.peak_bytes


@pytest.mark.parametrize("work", programs.WORK)
def test_on_eight_only_weights_travel_and_the_program_can_be_cached(work):
    config = load_config("owt", {"train.batch_size": 8 * 32})
    with cuda.as_on_h100():
        lowered = programs.trace(config, work, cuda.mesh(8, config.mesh)).lower()
        program = lowered.compile()
    # That call carries the address of a Python object, which differs from one start to the next.
    assert "CustomSPMDPartitioning" not in lowered.as_text()
    assert memory.peak(program) < 1.15e9 * GIGABYTES["langflow"][work]
    if work == "train":
        weights = [x.shape for x in planned_spec(config).shapes().values()]
        assert gathered_activations(program.as_text(), weights) == []


def test_the_command(tmp_path):
    script, file = Path(__file__).parents[2] / "benchmarks" / "h100.py", tmp_path / "step.hlo"
    command = [sys.executable, script, "--config", "owt:ar", "--config.model.blocks=1"]
    said = subprocess.check_output([*command, "--hlo", file], text=True)
    seconds = roofline.seconds(list(roofline.kernels(hlo.parse(file.read_text()), roofline.Odds())))
    assert f"{32 * 1024 / seconds:,.0f} tokens/s" in said
    assert "Peak memory" in said
