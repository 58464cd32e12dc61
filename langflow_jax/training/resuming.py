"""The config that a command trains with: a new run's as given, or else the run's own, as changed.

A key of a run keeps its value unless the user changes it, with an override or in a file of their
own. So the run records what that file said, to tell a change from a line that was overridden.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langflow_jax import distributed, schema
from langflow_jax.config import Config, ConfigFile, override
from langflow_jax.data.arrays import is_stream
from langflow_jax.data.gathering import is_local, require_apart
from langflow_jax.data.tokenizer import DESCRIPTION
from langflow_jax.data.tokenizer_names import comes_from_corpus
from langflow_jax.errors import require
from langflow_jax.io import storage
from langflow_jax.io.workdir import Workdir, config_of
from langflow_jax.options import refuse_idle

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Settled:
    config: Config
    data_keys: list[str]
    """The settings of `data` that the user has chosen, which the source must therefore follow."""
    source: dict[str, Any]
    """For `run.json`: the shipped config's `name`, what a user's own file has `stated`, what was
    last `overridden`, and the `folder` that relative paths start from."""


def settle(file: ConfigFile, overrides: Mapping[str, Any], workdir: Workdir) -> Settled:
    """Refuses what can be refused before the data is opened."""
    record, bound = distributed.on_first(workdir.standing)
    source = {"name": file.name, "stated": file.stated, "folder": str(Path.cwd())}
    source["overridden"] = {key: str(x) for key, x in overrides.items()}
    if record and (difference := _other_config(record, file)):
        require(not bound, workdir.another_run([difference]))
        log.warning("%s has no checkpoint, and starts again with this config.", workdir.path)
        record = None
    if record:
        config, given = _continued(record, file, overrides, bound)
        config = _with_decay_steps(config)
        if bound:
            with distributed.together():
                workdir.check_settings(config_of(record), config)
        earlier = record.get("source", source)
        source |= {"name": earlier["name"] or file.name, "stated": earlier["stated"] | file.stated}
    else:
        config, given = _with_decay_steps(override(file.values, overrides)), file.given(overrides)
    if not bound:
        with distributed.together():
            require_apart(config.data, workdir.path, workdir.names())
    refuse_idle(given, config.idle(given))
    asked = data_keys(given)
    named = workdir.has_tokenizer() if record else "data.tokenizer" in file.stated
    if stream := named and is_stream(config.data):
        asked.append("tokenizer")  # Ids have one only by the user's word.
    if stream or config.train.init_from:
        config = _with_tokenizer_of(workdir if bound else Workdir(config.train.init_from), config)
    return Settled(config, asked, source)


def data_keys(given: list[str]) -> list[str]:
    return [key.removeprefix("data.") for key in given if key.startswith("data.")]


def _with_decay_steps(config: Config) -> Config:
    """Fixes the decay's end, unless the user has."""
    if config.optimizer.decay == "none" or config.optimizer.decay_steps:
        return config
    return override(config.to_dict(), {"optimizer.decay_steps": config.train.steps})


def _other_config(record: dict[str, Any], file: ConfigFile) -> str:
    old, new = record["config"]["objective"], file.values["objective"]
    if old != new:
        return f"objective is {old!r} there, not {new!r}"
    name = record.get("source", {}).get("name")
    return f"its config is {name}, not {file.name}" if name and file.name not in ("", name) else ""


def _continued(
    record: dict[str, Any], file: ConfigFile, overrides: Mapping[str, Any], bound: bool
) -> tuple[Config, list[str]]:
    """The run's config with the user's changes, and the overrides that are among those."""
    run, earlier = config_of(record), record.get("source", {})
    old = schema.flatten(run.to_dict())
    edited = {key: x for key, x in file.stated.items() if earlier.get("stated", {}).get(key) != x}
    if not earlier and edited.get("train.keep", math.inf) < run.train.keep:
        del edited["train.keep"]  # Format 1 does not say if it was overridden, and it would delete.
    moved = {}
    if (folder := earlier.get("folder")) and Path(folder) != Path.cwd():
        paths = (key for key in ("data.path", "data.heldout_path") if is_local(old[key]))
        moved = {
            key: str(folder / storage.as_path(old[key]))
            for key in paths
            if not storage.as_path(old[key]).exists()
        }
    # The decay's end is open again after a run without decay, or a start that left no checkpoint.
    abandoned = not bound and run.optimizer.decay_steps == run.train.steps
    if run.optimizer.decay == "none" or abandoned:
        edited["optimizer.decay_steps"] = file.stated.get("optimizer.decay_steps", 0)
    config = override(run.to_dict(), moved | edited | dict(overrides))
    new, named = schema.flatten(config.to_dict()), schema.flatten(file.values)
    if kept := [key for key in new if key not in overrides and new[key] != named[key]]:
        log.info("Keeping the run's %s.", ", ".join(f"{key}={new[key]}" for key in kept))
    # A command that has served the run before is never refused for an option that does nothing.
    fresh = (
        key for key, x in overrides.items() if earlier.get("overridden", {}).get(key) != str(x)
    )
    return config, [key for key in fresh if new[key] not in (old[key], "")]


def _with_tokenizer_of(model: Workdir, config: Config) -> Config:
    """A tokenizer that comes from the corpus would come out differently for another one."""
    saved = storage.our_record(model.tokenizer / DESCRIPTION, "name")
    if saved and saved["name"] == config.data.tokenizer and comes_from_corpus(saved["name"]):
        return override(config.to_dict(), {"data.tokenizer": str(model.tokenizer)})
    return config
