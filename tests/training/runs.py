"""A tiny run, and ways to look at what it leaves behind."""

import hashlib
import json
import os
import socket
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from langflow_jax import api
from langflow_jax.io import checkpointing
from langflow_jax.io.workdir import Workdir
from langflow_jax.parallel import sharding
from langflow_jax.spec import ModelSpec
from langflow_jax.training import fitting
from langflow_jax.training.state import abstract_state

ROOT = Path(__file__).parents[2]
TINY = {
    "data.length": 16,
    "model.width": 16,
    "model.blocks": 1,
    "model.heads": 2,
    "model.condition_width": 8,
    "train.steps": 6,
    "train.batch_size": 16,
    "train.log_every": 2,
    "train.checkpoint_every": 2,
    "optimizer.rate": 3e-3,
    "optimizer.warmup_steps": 2,
    "eval.tokens": 0,
    "eval.samples": 0,
}
TIMINGS = ("seconds", "tokens_per_second")


def write_rows(path, seed=0, count=72):
    """Rows that each favour other tokens, so that a loss betrays which rows a batch held."""
    generator = np.random.default_rng(seed)
    rows = [generator.choice(11, 16, p=generator.dirichlet([0.5] * 11)) for _ in range(count)]
    np.save(path, rows)
    return str(path)


def settings(data, **changes):
    """`TINY` on these data, with changes named as in `train__steps`."""
    chosen = TINY | {"data.path": data}
    return chosen | {key.replace("__", "."): x for key, x in changes.items()}


def arguments(workdir, data, **changes):
    """The same run as a command line."""
    keys = [f"--config.{key}={x}" for key, x in settings(data, **changes).items()]
    return ["train", "--config", "text8", "--workdir", str(workdir), *keys]


_compiled = {}


def sharing_steps(after=None):
    """Within it, steps are compiled once for all tests. `after(step)` follows each update."""
    fit = fitting.fit

    def reuse(config, mesh, spec, padded):
        shape = config.train.batch_size, config.train.accumulation
        key = spec, config.optimizer, config.seed, shape, mesh, padded
        if key not in _compiled:
            _compiled[key] = fit(config, mesh, spec, padded)

        def update(*arguments):
            state, metrics = _compiled[key].update(*arguments)
            if after:
                after(int(state.step))
            return state, metrics

        return _compiled[key]._replace(update=update)

    return mock.patch.object(fitting, "fit", reuse)


def train(workdir, data, objective="langflow", after=None, **changes):
    with sharing_steps(after):
        return api.train(f"text8:{objective}", workdir, settings(data, **changes))


def records(workdir):
    """`metrics.jsonl`, without what depends on the clock."""
    lines = (Path(workdir) / "metrics.jsonl").read_text().splitlines()
    return [{k: x for k, x in json.loads(line).items() if k not in TIMINGS} for line in lines]


def losses(workdir):
    return [record["loss"] for record in records(workdir)]


def final_state(path):
    """The bytes of every array in the latest checkpoint, by name."""
    workdir = Workdir(path)
    config, manifest = workdir.config(), workdir.read()
    spec = ModelSpec.from_dict(manifest["config"] | {"alphabet": manifest["alphabet"]})
    like = abstract_state(spec, config.optimizer, sharding.make_mesh(config.mesh))
    state, _ = checkpointing.restore(workdir.checkpoints, workdir.steps()[-1], like.stored(), 1)
    named = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(name): np.asarray(x).tobytes() for name, x in named}


def contents(folder):
    """A digest of every file under the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest() for path in files}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment(devices=1):
    """For a child process with simulated devices, which compiles quickly rather than well."""
    flags = f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
    return os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
