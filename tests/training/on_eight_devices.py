"""Run by `test_sharding.py` with 8 simulated devices. Prints what it found, as JSON."""

import contextlib
import json
import sys
from unittest import mock

import jax
from training import runs

from langflow_jax import api
from langflow_jax.config import load_config
from langflow_jax.nn import block, layers, transformer
from langflow_jax.parallel import sharding
from langflow_jax.planning.collectives import collectives, gathered_activations
from langflow_jax.planning.plan import planned_spec
from langflow_jax.training.step import trace_step


def compile_owt():
    """The real step, but with one block of the twelve alike. 48 is no weight's dimension."""
    config = load_config("owt", {"model.blocks": 1, "mesh.fsdp": 4, "train.batch_size": 48})
    spec = planned_spec(config)
    compiled = trace_step(spec, config, sharding.make_mesh(config.mesh)).lower().compile()
    program, weights = compiled.as_text(), [x.shape for x in spec.shapes().values()]
    return {
        "kinds": sorted({each.kind for each in collectives(program)}),
        "activations": gathered_activations(program, weights),
        "argument_bytes": compiled.memory_analysis().argument_size_in_bytes,
    }


if __name__ == "__main__":
    assert jax.device_count() == 8
    workdir, data = sys.argv[1:]
    api.train("text8", workdir, runs.settings(data, mesh__fsdp=4, train__accumulation=2))
    found = {"step": compile_owt()}
    with contextlib.ExitStack() as stack:
        for module in (transformer, block, layers):
            stack.enter_context(mock.patch.object(module, "by_rows", sharding.replicate))
        found["control"] = compile_owt()
    print(json.dumps(found))
