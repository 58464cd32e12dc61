"""Our side of `compare.py`: runs one job, given as JSON, and prints its times and peak memory."""

import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from timing import peak_resident_bytes, time_calls, wait_for_turn

from langflow_jax.config import load_config
from langflow_jax.data import rows_from_array, train_batches
from langflow_jax.evaluation import likelihood
from langflow_jax.models.base import Vocabulary
from langflow_jax.parallel import sharding
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling import generate
from langflow_jax.spec import ModelSpec
from langflow_jax.training.loss import step_keys
from langflow_jax.training.state import initial_state
from langflow_jax.training.step import trace_step


def main(job: dict[str, Any]) -> dict[str, Any]:
    shape = {f"model.{name}": job[name] for name in ("width", "blocks", "heads")}
    settings = shape | {"train.batch_size": job["rows"]}
    config = load_config(f"owt:{job['objective']}", settings)
    spec = ModelSpec(config.method, config.model, Vocabulary(job["vocabulary"], job["length"]))
    mesh, data = sharding.make_mesh(config.mesh), rows_from_array(np.load(job["data"]))
    call: Callable[[int], Any]

    if job["work"] == "train":
        step = trace_step(spec, config, mesh).lower().compile()
    wait_for_turn()

    if job["work"] == "product":
        shapes = (job["rows"] * job["length"], job["width"]), (job["width"], 4 * job["width"])
        x, w = (jax.random.normal(jax.random.key(0), x, config.model.compute_dtype) for x in shapes)

        def call(number: int) -> Any:
            return x @ w
    elif job["work"] == "train":
        with jax.set_mesh(mesh):
            state = initial_state(spec, config.optimizer, mesh, 0, {})
        where = NamedSharding(mesh, sharding.ROWS)
        batches = train_batches(data, seed=0, batch_size=job["rows"], start=0, sharding=where)
        seeds = [_seed_for(number) for number in range(job["warm_up"] + job["calls"])]

        def call(number: int) -> Any:
            nonlocal state
            state, metrics = step(state, seeds[number], *next(batches))
            return metrics
    else:
        params, buffers = jax.jit(spec.initialise)(jax.random.key(0))
        runner = Runner(spec, params | buffers, mesh, progress=False, batch_size=job["rows"])
        how = generate.choose(spec, "euler", job["steps"])

        def call(number: int) -> Any:
            if job["work"] == "sample":
                return list(generate.samples(runner, job["rows"], how, number))
            options = {"steps": job["steps"], "count": job["rows"], "seed": number}
            return likelihood.estimate(runner, data, checks=False, **options)

    times = time_calls(lambda number: jax.block_until_ready(call(number)), job)
    stats = jax.local_devices()[0].memory_stats()
    peak = stats.get("peak_bytes_in_use", 0) if stats else peak_resident_bytes()
    return {"times": times, "peak_bytes": peak, "device": jax.devices()[0].device_kind}


def _seed_for(number: int) -> np.uint32:
    """A seed under which call `number` is self-conditioned as the peer's is: every fourth."""
    for seed in map(np.uint32, itertools.count()):
        if jax.random.bernoulli(step_keys(seed, number + 1)[0], 0.25) == (number % 4 == 0):
            return seed
    raise AssertionError


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
