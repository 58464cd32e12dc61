"""A run's folder: what it holds, and whether a config may continue it.

run.json         format version, resolved config, plugins, vocabulary and the corpus's fingerprint
tokenizer/       the tokenizer, if the data had one
heldout/         a copy of the held-out rows, so that the run needs nothing outside itself
trained_on.npz   a sketch of the training text, which shows a figure's overlap with it
checkpoints/N/   the training state after N updates
metrics.jsonl    one object for each logged step
superseded/      records of steps that were lost with their weights, and trained again
tensorboard/     the same figures as event files, and profiles
evaluations/     the figures that `eval` has recorded
wandb.json       the id of the Weights & Biases run, if there is one
restarts.json    under a launcher: the starts since the latest checkpoint
.lock            held by the trainer
"""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from langflow_jax import distributed, plugins, schema
from langflow_jax.config import Config
from langflow_jax.data import Corpus, Sketch, load_rows, load_tokenizer, rows
from langflow_jax.data.tokenizer_names import FILES
from langflow_jax.errors import require
from langflow_jax.io import checkpointing, storage
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.io.storage import as_path, is_remote
from langflow_jax.spec import ModelSpec

FORMAT_VERSION = 2
"""Of `run.json`. A release that raises it must still open every earlier one."""
FREE_KEYS = ("train.", "eval.", "mesh.", "data.", "model.remat", "model.dtype", "model.attention")
"""Keys that may change on resuming. The data is compared by its content instead."""
BOUND_KEYS = ("train.batch_size", "train.init_from")
DECAY_KEYS = ("optimizer.decay", "optimizer.cooldown")
"""These are free until the learning rate has begun to fall, with the old values or the new."""


def config_of(record: dict[str, Any]) -> Config:
    with plugins.needed_by("The run", record):
        return Config.from_dict(record["config"])


def _from_format_1(record: dict[str, Any], heldout: dict[str, Any]) -> dict[str, Any]:
    """Says in so many words what that format left to the code."""
    config = record["config"]
    config["data"]["revision"] = 1
    if config["objective"] == "bd3lm":
        config["method"]["search_every"] = config["eval"]["every"]
    reading = {key: config["data"][key] for key in ("field", "document", "separator", "packing")}
    if "source" in (protocol := heldout.get("protocol", {})):  # a recipe
        reading["document"] = "auto"
    if protocol.get("packing") in ("wrapped", "unwrapped"):  # a prepared folder brings its own
        reading["separator"] = protocol["separator"]
    return record | {"reading": reading}


class Workdir:
    """The paths of a run, local or on `gs://`."""

    def __init__(self, path: str | os.PathLike) -> None:
        path = os.fspath(path)
        self.path = as_path(path if is_remote(path) else Path(path).expanduser().resolve())
        self.manifest = self.path / "run.json"
        self.tokenizer = self.path / "tokenizer"
        self.heldout = self.path / "heldout"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.evaluations = self.path / "evaluations"
        self.wandb = self.path / "wandb.json"
        self.sketch = self.path / "trained_on.npz"
        self.superseded = self.path / "superseded"
        self.restarts = self.path / "restarts.json"

    def names(self) -> list[str]:
        """Of all that a run may write there, but for its lock."""
        return [path.name for key, path in vars(self).items() if key != "path"]

    def is_run(self) -> bool:
        """Other tools write a `run.json` too."""
        return bool(storage.our_record(self.manifest, "format_version", "config", "alphabet"))

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, in order."""
        return checkpointing.saved_steps(self.checkpoints)

    def read(self) -> dict[str, Any]:
        record = storage.read_versioned(self.manifest, FORMAT_VERSION)
        if record["format_version"] == 1:
            return _from_format_1(record, storage.our_record(self.heldout / "rows.json") or {})
        return record

    def config(self) -> Config:
        return config_of(self.read())

    def read_sketch(self) -> Sketch | None:
        return Sketch.load(self.sketch) if self.sketch.exists() else None

    def require_ours(self) -> None:
        """Refuses a folder in which a run would overwrite something, or pass it off as its own."""
        if self.is_run():
            return
        require(
            self.path.is_dir() or not self.path.exists(),
            f"The workdir {self.path} is a file. Choose a folder.",
        )
        for name in (*self.names(), "model.safetensors", "manifest.json"):
            require(
                not (path := self.path / name).exists()
                or storage.our_record(path, "starts", "step"),
                f"{self.path} holds {name}, but is not a run, or its run.json is damaged. Choose "
                "another workdir.",
            )

    def standing(self) -> tuple[dict[str, Any] | None, bool]:
        """The record of the run there, if any, and whether it has work that binds its settings."""
        self.require_ours()
        if not self.is_run():
            return None, False
        record = self.read()
        recorded = self.metrics.exists() and self.metrics.stat().length
        require(
            is_remote(self.path) or self.checkpoints.exists() or not recorded,
            f"{self.path} has a run's records, but its checkpoints/ is gone. Put that back, or "
            "choose another workdir.",
        )
        # Recorded figures would pass for a new model's.
        return record, bool(self.steps()) or self.evaluations.exists()

    def another_run(self, differences: list[str]) -> str:
        return (
            f"{self.path} holds a different run: {'; '.join(differences)}. Restore the settings "
            "or choose another workdir, where train.init_from can start from these weights."
        )

    def check_settings(self, run: Config, config: Config) -> None:
        changes = _changes(run, config)
        if not config.train.init_from:  # The checkpoint has replaced the starting weights.
            changes.pop("train.init_from", None)
        stable = min(run.optimizer.decay_from, config.optimizer.decay_from)
        free = FREE_KEYS + DECAY_KEYS * (max(self.steps(), default=0) <= stable)
        refused = [x for key, x in changes.items() if key in BOUND_KEYS or not key.startswith(free)]
        if any(text.startswith(DECAY_KEYS) for text in refused):
            refused.append(f"a decay may change only before it begins, here after step {stable}")
        require(not refused, self.another_run(refused))

    def check(self, config: Config, corpus: Corpus) -> None:
        """Refuses to continue a run with another's settings or rows."""
        record, bound = self.standing()
        if record and bound:
            self.check_settings(run := config_of(record), config)
            changes = [x for key, x in _changes(run, config).items() if key.startswith("data.")]
            changed = f"the contents of data.path ({config.data.path}) have changed"
            require(record["corpus"] == corpus.fingerprint, self.another_run(changes or [changed]))

    def write(
        self, config: Config, source: dict[str, Any], spec: ModelSpec, corpus: Corpus
    ) -> None:
        """Records the run, and makes sure that every host sees it and means the same one."""
        record = {
            "format_version": FORMAT_VERSION,
            "config": config.to_dict(),
            "source": source,
            "reading": dict(corpus.reading),
            **{key: spec.to_dict()[key] for key in ("alphabet", "plugins")},
            "corpus": corpus.fingerprint,
        }
        with distributed.together(), storage.writing(self.path):
            if distributed.is_first():
                self._write(record, corpus)
        with distributed.together():
            require(
                self.is_run(),
                f"Not every host sees {self.path}. Put the workdir on gs:// or a shared disk.",
            )
            mine, first = map(schema.flatten, (json.loads(json.dumps(record)), self.read()))
            differing = [key for key in mine if mine[key] != first.get(key)]
            differing = [key for key in differing if not re.match(r"source\.|.*init_from", key)]
            require(
                not differing,
                f"The hosts disagree on {', '.join(differing)}. Give them one config and corpus.",
            )

    def _write(self, record: dict[str, Any], corpus: Corpus) -> None:
        if self.steps():
            record["config"]["train"]["init_from"] = self.config().train.init_from
        storage.write_json(self.manifest, record)
        if self.steps():
            if self.heldout.exists():  # which gives the rows of format 1 their checksum
                corpus.heldout.describe(self.heldout)
            return
        # A run with no checkpoint starts afresh.
        for folder, names in ((self.tokenizer, FILES), (self.heldout, rows.SAVED)):
            for name in names:
                (folder / name).unlink(missing_ok=True)
        if corpus.tokenizer:
            corpus.tokenizer.save(self.tokenizer)
        corpus.heldout.save(self.heldout)

    def load(self, step: int | None = None, averaged: bool = True) -> Checkpoint:
        """The weights at a step, by default the latest."""
        record, steps = self.read(), self.steps()
        require(steps, f"The run in {self.path} has no checkpoint yet. Train it first.")
        require(
            step is None or step in steps,
            f"{self.path} has no checkpoint at step {step}; it has {', '.join(map(str, steps))}.",
        )
        step = steps[-1] if step is None else step
        tokenizer = load_tokenizer(self.tokenizer) if self.has_tokenizer() else None
        padded = record["reading"].get("packing") == "padded" and self.heldout.exists()
        if padded and tokenizer and "lengths" not in record["alphabet"]:  # as in format 1
            lengths = load_rows(self.heldout).lengths()
            record["alphabet"] |= {"lengths": lengths, "end_id": tokenizer.end_id}
        with plugins.needed_by(self.path, record):
            spec = ModelSpec.from_dict(record["config"] | {"alphabet": record["alphabet"]})
        weights = checkpointing.read_weights(self.checkpoints, step, averaged)
        spec.check(weights, self.checkpoints / str(step))
        origin = {"checkpoint": str(self.path), "weights": "averaged" if averaged else "raw"}
        return Checkpoint(
            spec,
            weights,
            tokenizer,
            origin | {"step": step, "training_seed": record["config"]["seed"]},
            functools.partial(load_rows, self.heldout),
            record["reading"],
            functools.cache(self.read_sketch),
        )

    def has_tokenizer(self) -> bool:
        return self.tokenizer.exists() and bool(storage.children(self.tokenizer))


def _changes(run: Config, config: Config) -> dict[str, str]:
    old, new = (schema.flatten(each.to_dict()) for each in (run, config))
    differing = (key for key in new if old.get(key, new[key]) != new[key])
    return {key: f"{key} is {old[key]!r} there, not {new[key]!r}" for key in differing}
