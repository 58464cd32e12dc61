"""The Python interface, which the commands call."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from langflow_jax import distributed
from langflow_jax.config import Config, ConfigFile, load_config, read_spec
from langflow_jax.data import Corpus, open_corpus
from langflow_jax.errors import require
from langflow_jax.evaluation import evaluate as evaluation
from langflow_jax.evaluation.results import Result
from langflow_jax.io import export
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.io.workdir import Workdir
from langflow_jax.measure import Request
from langflow_jax.model import Model
from langflow_jax.parallel import sharding
from langflow_jax.planning.plan import planned_spec
from langflow_jax.spec import ModelSpec
from langflow_jax.training import block_check, fitting, resuming, run, transfer
from langflow_jax.training.boards import WeightsAndBiases
from langflow_jax.training.distill import student_config
from langflow_jax.training.monitor import training_sample
from langflow_jax.training.state import initial_weights


def _read(name: str, step: int | None = None, averaged: bool = True) -> Checkpoint:
    if (workdir := Workdir(name)).is_run():
        return workdir.load(step, averaged)
    above = Workdir(workdir.path.parent.parent)
    require(
        not (workdir.path.parent == above.checkpoints and above.is_run()),
        f"{name} is part of a run. Use --checkpoint {above.path} --step {workdir.path.name}.",
    )
    require(
        step is None and averaged,
        f"{name} is not a run's folder, so it has no other steps or weights to choose from.",
    )
    return export.read(workdir.path if workdir.path.exists() else export.download(name), name)


def load(
    checkpoint: str | os.PathLike,
    *,
    step: int | None = None,
    averaged: bool = True,
    dtype: str = "auto",
) -> Model:
    """Opens a run's folder, an exported folder, or a folder or Hub id in a published layout.

    For a run, `step` picks a checkpoint other than the latest, and `averaged=False` the raw weights
    instead of their EMA. `dtype` is the precision of products, as in a config's `model.dtype`.
    """
    read = _read(os.fspath(checkpoint), step, averaged)
    network = dataclasses.replace(read.spec.network, dtype=cast(Any, dtype))
    spec = dataclasses.replace(read.spec, network=network)
    return Model(dataclasses.replace(read, spec=spec))


def evaluate(checkpoint: str | os.PathLike | None = None, **options: Any) -> list[Result]:
    """Measures, records and returns a result for each figure. `Request` lists the options."""
    return evaluation.evaluate(
        Request(os.fspath(checkpoint) if checkpoint else None, **options), load
    )


def _starting_weights(config: Config, corpus: Corpus, spec: ModelSpec) -> dict[str, np.ndarray]:
    source = config.train.init_from
    return transfer.weights_for(spec, corpus.tokenizer, _read(source)) if source else {}


def _opened(name: str, overrides: dict[str, Any] | None) -> tuple[Config, Corpus]:
    file, given = (config := load_config(name, overrides)).as_given()
    return config, open_corpus(config.data, asked=resuming.data_keys(file.given(given)))


def create(config: str, overrides: dict[str, Any] | None = None) -> Model:
    """The model as `train` would start it, with the config's tokenizer and held-out rows."""
    chosen, corpus = _opened(config, overrides)
    block_check.check(spec := run.spec_for(chosen, corpus), corpus.train.padded)
    known = spec.statistics(training_sample(corpus)) | _starting_weights(chosen, corpus, spec)
    params, buffers = jax.jit(initial_weights, static_argnums=0)(
        spec, np.uint32(chosen.seed), known
    )
    weights, origin = jax.device_get(params | buffers), {"checkpoint": config, "weights": "raw"}
    reading = dict(corpus.reading)
    return Model(
        Checkpoint(spec, weights, corpus.tokenizer, origin, lambda: corpus.heldout, reading)
    )


def batches(config: str, overrides: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """The config's training batches without end, as keywords for `Model.loss`."""
    chosen, corpus = _opened(config, overrides)
    stream = run.batches_from(chosen, corpus, sharding.make_mesh(chosen.mesh), 0, dealt=False)
    return (
        dict(zip(("tokens", "mask", "labels", "given"), batch, strict=False)) for batch in stream
    )


def train(
    config: str | Config, workdir: str | os.PathLike, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Trains, or resumes what the workdir holds, and returns the last record of `metrics.jsonl`.

    `config` is `NAME[:OBJECTIVE]` or a file, and `overrides` has dotted keys such as `train.steps`.
    """
    if isinstance(config, str):
        return _train(*read_spec(config, overrides), workdir)
    require(not overrides, "Overrides apply to a named config. Pass them to load_config.")
    return _train(*config.as_given(), workdir)


def _train(file: ConfigFile, overrides: dict[str, Any], path: str | os.PathLike) -> dict[str, Any]:
    settled = resuming.settle(file, overrides, workdir := Workdir(path))
    asked = settled.config
    mesh = sharding.make_mesh(asked.mesh)
    fitting.check_batch(asked, mesh.size)
    fit = functools.cache(functools.partial(fitting.fit, asked, mesh))

    def fit_early(classes: tuple[str, ...]) -> None:
        """A run that cannot start says so before its corpus is prepared."""
        if not distributed.on_first(workdir.steps):
            WeightsAndBiases.check(asked)
            if asked.data.tokenizer != "chars":  # whose vocabulary is not known yet
                fit(planned_spec(asked, classes), asked.data.layout == "padded")

    corpus = open_corpus(asked.data, fit_early, settled.data_keys)
    config, starting = (
        run.resolve(asked, corpus),
        functools.partial(_starting_weights, asked, corpus),
    )
    return run.train(config, settled.source, corpus, path, starting, fit)


def distill(
    checkpoint: str | os.PathLike,
    workdir: str | os.PathLike,
    calls: int | None = None,
    overrides: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes, a student that samples in `calls` network calls, by default 4."""
    source, overrides = Workdir(checkpoint), dict(overrides or {})
    earlier = source.config() if source.is_run() else None
    file = student_config(_read(os.fspath(checkpoint)), earlier)
    require(
        earlier or "data.path" in overrides or Workdir(workdir).steps(),
        f"{checkpoint} is not a run's folder, so name the data to use, with --config.data.path.",
    )
    if calls is not None:
        require(
            "method.student_calls" not in overrides,
            "--calls has no effect beside method.student_calls. Leave one out.",
        )
        overrides["method.student_calls"] = calls
    if earlier and source.has_tokenizer() and "data.path" not in overrides:
        overrides.setdefault("data.tokenizer", earlier.data.tokenizer)  # which ids alone would lose
    return _train(file, overrides, workdir)
