"""A short real run on random rows, and the share of a long one that goes to input, logs and saves.

    python benchmarks/overhead.py --config owt [--config.KEY=VALUE …]

Each is timed while it holds up the host, and weighed by how often the config asks for it. Waiting
for input counts in full, although the devices may be busy meanwhile.
"""

import argparse
import collections
import contextlib
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import langflow_jax
from langflow_jax.cli import options
from langflow_jax.config import load_config
from langflow_jax.planning import bench
from langflow_jax.planning.plan import planned_spec
from langflow_jax.training import run
from langflow_jax.training.trainer import Trainer

STEPS, EVERY = 12, 4
SECONDS: dict[str, list[float]] = collections.defaultdict(list)


def timed(name: str, function: Callable) -> Callable:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        SECONDS[name].append(time.perf_counter() - start)
        return result

    return call


def main(name: str, overrides: dict[str, Any]) -> None:
    config, batches = load_config(name, overrides), run.batches_from
    spec, train = planned_spec(config), config.train

    def timed_batches(*arguments: Any) -> Any:
        with contextlib.closing(batches(*arguments)) as stream:
            yield from iter(timed("input", stream.__next__), None)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(run, "batches_from", timed_batches),
        mock.patch.object(Trainer, "_report", timed("logging", Trainer._report)),
        mock.patch.object(Trainer, "_save", timed("saving", Trainer._save)),
    ):
        np.save(rows := f"{folder}/rows.npy", bench.random_rows(spec, 8 * train.batch_size))
        short = {"train.steps": STEPS, "train.log_every": EVERY, "train.checkpoint_every": EVERY}
        short |= {"data.path": rows, "data.vocab_size": spec.vocabulary.size}
        short |= {"eval.tokens": 0, "eval.samples": 0}
        last = langflow_jax.train(name, f"{folder}/run", overrides | short)

    step = last["tokens"] / STEPS / last["tokens_per_second"]
    saves = min(train.checkpoint_every * step or np.inf, 60 * train.checkpoint_minutes or np.inf)
    periods = {"input": step, "logging": train.log_every * step or np.inf, "saving": saves}
    print(f"{name}: {last['tokens_per_second']:,.0f} tokens/s, {step:.3f} s a step")
    for work, period in periods.items():
        took = statistics.median(SECONDS[work])
        print(f"{work:<8}{1e3 * took:9.2f} ms each, {took / period:.2%} of a long run")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("langflow_jax").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    options.add_config(parser)
    args, rest = parser.parse_known_args()
    main(args.config, options.overrides(argparse.Namespace(overrides=rest)))
