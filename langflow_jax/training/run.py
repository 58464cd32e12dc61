"""Starts or resumes a run: checks it, claims its folder, and hands it to a `Trainer`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from langflow_jax import distributed
from langflow_jax.config import Config
from langflow_jax.data import Corpus, train_batches
from langflow_jax.errors import UserError, require
from langflow_jax.io import checkpointing, storage
from langflow_jax.io.checkpointing import Progress, Saver
from langflow_jax.io.workdir import Workdir
from langflow_jax.models.base import Vocabulary
from langflow_jax.parallel import sharding
from langflow_jax.spec import ModelSpec
from langflow_jax.training import optimizer
from langflow_jax.training.boards import WeightsAndBiases
from langflow_jax.training.fitting import Step
from langflow_jax.training.leaks import TrainingText
from langflow_jax.training.lock import Lock, in_use
from langflow_jax.training.logs import Logs, Record, read_records, set_aside
from langflow_jax.training.monitor import Monitor
from langflow_jax.training.rehearsal import rehearse
from langflow_jax.training.state import TrainState, abstract_state, initial_state
from langflow_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

StartingWeights = Callable[[ModelSpec], dict[str, np.ndarray]]


def spec_for(config: Config, corpus: Corpus) -> ModelSpec:
    mask_id = corpus.tokenizer.mask_id if corpus.tokenizer else None
    rows = bool(corpus.train.responses), corpus.train.lengths()
    end_id = corpus.tokenizer.end_id if corpus.tokenizer else 0
    vocabulary = Vocabulary(
        corpus.vocab_size, corpus.length, mask_id, corpus.classes, *rows, end_id
    )
    return ModelSpec(config.method, config.model, vocabulary)


def resolve(config: Config, corpus: Corpus) -> Config:
    """The config with the length, tokenizer and separator that the data really has."""
    data = dataclasses.replace(
        config.data,
        length=corpus.length,
        tokenizer=corpus.tokenizer.name if corpus.tokenizer else "none",
        separator=corpus.reading.get("separator", config.data.separator),
    )
    return dataclasses.replace(config, data=data)


def train(
    config: Config,
    source: dict[str, Any],
    corpus: Corpus,
    path: str | os.PathLike,
    starting_weights: StartingWeights,
    fit: Callable[[ModelSpec, bool], Step],
) -> Record:
    """Trains to `train.steps`, from wherever the workdir stands, and returns the last record.

    `starting_weights` is called only for a run that has no checkpoint yet. `fit` gives the step
    for a model, and for rows that are padded or not. On SIGTERM or Ctrl-C the run is saved, and
    then `SystemExit(143)` or `KeyboardInterrupt` is raised.
    """
    workdir, mesh = Workdir(path), sharding.make_mesh(config.mesh)
    require(
        corpus.vocab_size > 1 and corpus.length > 1,
        f"{config.data.path} needs at least two distinct ids, and two tokens in a row.",
    )
    start, record = distributed.on_first(lambda: _standing(workdir, config, corpus))
    if start > config.train.steps or start == config.train.steps == record.get("step"):
        return record or {"step": start}

    spec = spec_for(config, corpus)
    with contextlib.ExitStack() as stack, _explaining_memory():
        # Whatever can be refused comes before anything is changed.
        WeightsAndBiases.check(config)
        batches = stack.enter_context(closing(batches_from(config, corpus, mesh, start)))
        with distributed.together():
            given = {} if start else starting_weights(spec)
        if distributed.is_first():
            log.info("%s\n%s", _about(config, corpus), optimizer.describe(config.optimizer, spec))
        text = TrainingText(corpus, workdir, config.train.init_from, resumed=start > 0)
        overlap = distributed.on_first(text.overlap)
        step = fit(spec, corpus.train.padded)
        monitor = Monitor(config, spec, corpus, mesh, step.parts, overlap)
        if not start:
            state, progress = _fresh_state(monitor, given), Progress()
            del given
        lock = stack.enter_context(closing(Lock(workdir.path)))
        distributed.on_first(lambda: _claim(workdir, lock, start))
        if start:
            like = abstract_state(spec, config.optimizer, mesh)
            tokens = config.train.batch_size * corpus.length
            parts, progress = checkpointing.restore(
                workdir.checkpoints, start, like.stored(), tokens
            )
            state = like.restored(parts)
            log.info("Resuming %s from step %d.", workdir.path, start)

        distributed.on_first(lambda: set_aside(workdir, start))
        workdir.write(config, source, spec, corpus)
        with distributed.together(), storage.writing(workdir.sketch):
            if distributed.is_first():
                text.sketch.save(workdir.sketch)
        saver = stack.enter_context(closing(Saver(workdir.checkpoints, config.train.keep)))
        rehearse(workdir.checkpoints, mesh)
        logs = stack.enter_context(closing(Logs(workdir, config, start)))
        trainer = Trainer(config, state, progress, step.update, batches, monitor, saver, logs, lock)
        return trainer.run(record)


def _about(config: Config, corpus: Corpus) -> str:
    end = config.optimizer.decay_steps
    late = config.optimizer.decay != "none" and config.train.steps > end
    return (
        f"Training on {len(corpus.train):,} rows of {corpus.length:,} tokens from "
        f"{corpus.train.protocol['data']}. Held out: {len(corpus.heldout):,} rows."
    ) + late * f" After step {end:,} the learning rate stays at its optimizer.decay_floor."


def _standing(workdir: Workdir, config: Config, corpus: Corpus) -> tuple[int, Record]:
    """The step of the latest checkpoint, or 0, and the last record up to it."""
    workdir.check(config, corpus)
    start = max(workdir.steps(), default=0)
    records = [record for record in read_records(workdir.metrics) if record["step"] <= start]
    return start, records[-1] if records else {}


def _claim(workdir: Workdir, lock: Lock, start: int) -> None:
    lock.acquire()
    if max(workdir.steps(), default=0) != start:
        raise in_use(workdir.path)


def batches_from(
    config: Config, corpus: Corpus, mesh: Mesh, start: int, dealt: bool = True
) -> Generator:
    return train_batches(
        corpus.train,
        seed=config.seed,
        batch_size=config.train.batch_size,
        start=start,
        sharding=NamedSharding(mesh, sharding.ROWS),
        order=sharding.dealt(config.train.batch_size, mesh.size) if dealt else None,
    )


def _fresh_state(monitor: Monitor, given: dict[str, np.ndarray]) -> TrainState:
    config, spec = monitor.config, monitor.spec
    known = spec.statistics(monitor.training_sample) | given
    with jax.set_mesh(monitor.mesh):
        return initial_state(spec, config.optimizer, monitor.mesh, config.seed, known)


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"The devices ran out of memory ({str(error).splitlines()[0]}). Raise "
            "train.accumulation or mesh.fsdp, or set model.remat; none of them changes the result."
        ) from error
