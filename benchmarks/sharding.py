"""Compiles real training steps for simulated devices, and reports what travels and what is held.

    python benchmarks/sharding.py --devices 16 owt owt:mdlm --config.model.remat=true

It fails if a step gathers anything but weights. It also sets `plan`'s estimate of working memory
beside what XLA allots, both for the CPU's program: float32, with plain attention.
"""

import argparse
import collections
import sys

import jax

from langflow_jax.cli import options
from langflow_jax.config import load_config
from langflow_jax.parallel import sharding
from langflow_jax.planning.collectives import collectives, gathered_activations
from langflow_jax.planning.plan import planned_spec
from langflow_jax.training.footprint import working_bytes
from langflow_jax.training.step import trace_step


def inspect(name: str, overrides: dict[str, str]) -> bool:
    config = load_config(name, overrides)
    spec, mesh = planned_spec(config), sharding.make_mesh(config.mesh)
    traced = trace_step(spec, config, mesh)
    compiled = traced.lower().compile()
    program, memory = compiled.as_text(), compiled.memory_analysis()
    kinds = collections.Counter(each.kind for each in collectives(program))
    wrong = gathered_activations(program, (x.shape for x in spec.shapes().values()))
    print(
        f"{name} on {dict(mesh.shape)}: state {memory.argument_size_in_bytes / 2**30:.2f} GiB, "
        f"working {memory.temp_size_in_bytes / 2**30:.2f} GiB "
        f"(estimated {working_bytes(traced.jaxpr.jaxpr, mesh) / 2**30:.2f}); "
        f"{dict(kinds)}; gathers of other than weights: {sorted(set(wrong)) or 'none'}",
        flush=True,
    )
    return not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", metavar="C[:OBJECTIVE]")
    parser.add_argument("--devices", type=int, default=16)
    args, rest = parser.parse_known_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    overrides = options.overrides(argparse.Namespace(overrides=rest))
    clean = [inspect(name, overrides) for name in args.configs]
    sys.exit(not all(clean))
