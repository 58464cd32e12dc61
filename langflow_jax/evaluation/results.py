"""Where `eval` leaves its figures for `report`: one JSON file for each.

A run keeps its own, in `evaluations/`. Anything else is not ours to write to, and a run may be
read-only, so those figures go to the cache, under the name and the age of what was evaluated.
"""

import logging
from typing import Any

from etils import epath

from langflow_jax.errors import UserError
from langflow_jax.io import model_files, storage
from langflow_jax.io.cache import cache_dir
from langflow_jax.io.storage import digest
from langflow_jax.io.workdir import Workdir

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Result = dict[str, Any]
"""A `metric`, its figures, its `protocol`, and `data_id`, the identity of the real text's rows."""


def _digest(value: Any) -> str:
    return digest(value)[:16]


def _cached(subject: str) -> epath.Path:
    """Other weights or samples at the same path get another folder."""
    workdir = Workdir(subject)
    files = (workdir.path / model_files.WEIGHTS, workdir.manifest, workdir.path)
    stat = next((file.stat() for file in files if file.exists()), None)
    identity = [str(workdir.path.resolve()), stat.mtime, stat.length] if stat else subject
    return epath.Path(cache_dir()) / "evaluations" / _digest(identity)


def record(result: Result, subject: str, out: str | None = None) -> None:
    """Stores a figure about a checkpoint or a file of samples. It replaces only its own repeat."""
    # Figures of format 1 may lack the training seed, and are still replaced by their repeats.
    protocol = {key: x for key, x in result["protocol"].items() if key != "training_seed"}
    identity = [protocol, *(result.get(key) for key in ("data_id", "rows", "samples"))]
    name = f"{result['metric']}-{_digest([identity, 'mauve' in result])}.json"
    home = out or (subject if Workdir(subject).is_run() else None)
    for folder in [Workdir(home).evaluations, _cached(subject)] if home else [_cached(subject)]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return storage.write_json(folder / name, {"format_version": FORMAT_VERSION} | result)
        except (OSError, UserError):
            log.warning("Cannot write to %s, so the figure is not recorded there.", folder)


def recorded(subject: str) -> list[Result]:
    """The figures about a checkpoint or a file of samples, or those in an `--out` folder."""
    folders = [
        folder for folder in (_cached(subject), Workdir(subject).evaluations) if folder.is_dir()
    ]
    listed = (file for folder in folders for file in storage.children(folder))
    files = {file.name: file for file in listed if file.match("[!.]*.json")}
    return [storage.read_versioned(files[name], FORMAT_VERSION) for name in sorted(files)]
