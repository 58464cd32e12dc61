"""A run's folder: what it holds, and whether a config may continue it.

run.json         format version, resolved config, alphabet and the corpus's fingerprint
tokenizer/       the tokenizer, if the data had one
heldout/         a copy of the held-out rows, so that the run needs nothing outside itself
checkpoints/N/   the training state after N updates
metrics.jsonl    one object for each logged step
tensorboard/     the same figures as event files, and profiles
evaluations/     the figures that `eval` has recorded
wandb.json       the id of the Weights & Biases run, if there is one
restarts.json    under a launcher: the starts since the latest checkpoint
.lock            held by the trainer
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

from langflow_jax import distributed, settings, storage
from langflow_jax.checkpoint import Checkpoint
from langflow_jax.config import Config
from langflow_jax.data import Corpus, load_rows, load_tokenizer
from langflow_jax.errors import UserError, require
from langflow_jax.objectives.blueprint import Blueprint
from langflow_jax.storage import as_path, is_remote
from langflow_jax.training import checkpoints
from langflow_jax.training.checkpoints import FORMAT_VERSION

FREE_KEYS = ("train.", "eval.", "mesh.", "data.", "model.remat", "model.dtype", "model.attention")
"""Keys that may change on resuming. The data is compared by its content instead."""
BOUND_KEYS = ("train.batch_size", "train.init_from")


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

    def is_run(self) -> bool:
        return self.manifest.exists()

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, in order."""
        return checkpoints.saved_steps(self.checkpoints)

    def read(self) -> dict[str, Any]:
        return storage.read_versioned(self.manifest, FORMAT_VERSION)

    def config(self) -> Config:
        return Config.from_dict(self.read()["config"])

    def check(self, config: Config, corpus: Corpus) -> None:
        """Refuses a folder in which this run would overwrite or continue something else."""
        if not self.is_run():
            require(
                self.path.is_dir() or not self.path.exists(),
                f"The workdir {self.path} is a file. Choose a folder.",
            )
            ours = (self.tokenizer, self.heldout, self.checkpoints, self.metrics, self.tensorboard)
            for path in (*ours, self.path / "model.safetensors"):
                require(
                    not path.exists(),
                    f"{self.path} holds {path.name} but is not a run. Choose another workdir.",
                )
        elif self.steps() or self.evaluations.exists():  # figures would pass for the new model's
            self._check_same_run(config, corpus)

    def _check_same_run(self, config: Config, corpus: Corpus) -> None:
        old, new = (settings.flatten(c.to_dict()) for c in (self.config(), config))
        # The checkpoint has replaced the starting weights, so they need not be named again.
        new["train.init_from"] = new["train.init_from"] or old["train.init_from"]
        changed = [key for key in new if key in old and old[key] != new[key]]
        refused = [key for key in changed if key in BOUND_KEYS or not key.startswith(FREE_KEYS)]
        if "objective" in refused:
            refused = ["objective"]
        problems = [f"{key} is {old[key]!r} there, not {new[key]!r}" for key in refused]
        if self.read()["corpus"] != corpus.fingerprint:
            problems += [
                f"{key} is {old[key]!r} there, not {new[key]!r}"
                for key in changed
                if key.startswith("data.")
            ] or [f"the contents of data.path ({config.data.path}) have changed"]
        if problems:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(problems)}. Restore the settings "
                "or choose another workdir, where train.init_from can start from these weights."
            )

    def write(self, config: Config, blueprint: Blueprint, corpus: Corpus) -> None:
        """Records the run, and makes sure that every host sees it and means the same one."""
        record = {
            "format_version": FORMAT_VERSION,
            "config": config.to_dict(),
            "alphabet": blueprint.to_dict()["alphabet"],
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
            mine, first = map(settings.flatten, (json.loads(json.dumps(record)), self.read()))
            differing = [k for k in mine if mine[k] != first.get(k) and "init_from" not in k]
            require(
                not differing,
                f"The hosts disagree on {', '.join(differing)}. Give them one config and corpus.",
            )

    def _write(self, record: dict[str, Any], corpus: Corpus) -> None:
        if self.steps():
            record["config"]["train"]["init_from"] = self.config().train.init_from
        storage.write_json(self.manifest, record)
        # A run with no checkpoint has nothing to lose, and starts afresh.
        if self.steps():
            return
        for folder in (self.tokenizer, self.heldout):
            if folder.exists():
                folder.rmtree()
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
        blueprint = Blueprint.from_dict(record["config"] | {"alphabet": record["alphabet"]})
        weights = checkpoints.read_weights(self.checkpoints, step, averaged)
        blueprint.check(weights, self.checkpoints / str(step))
        origin = {"checkpoint": str(self.path), "weights": "averaged" if averaged else "raw"}
        return Checkpoint(
            blueprint,
            weights,
            load_tokenizer(self.tokenizer) if self.tokenizer.exists() else None,
            origin | {"step": step},
            functools.partial(load_rows, self.heldout),
        )
