"""What a report is about: runs, and whatever else `eval` has measured."""

import dataclasses
from collections.abc import Sequence
from pathlib import PurePath

from langflow_jax import plugins
from langflow_jax.data import load_rows
from langflow_jax.errors import require
from langflow_jax.evaluation import results
from langflow_jax.evaluation.likelihood import perplexity
from langflow_jax.io.workdir import Workdir
from langflow_jax.objectives import objective_class
from langflow_jax.report import cells
from langflow_jax.report.cells import Entry
from langflow_jax.training.logs import Record, read_records


@dataclasses.dataclass(frozen=True)
class Subject:
    """One argument of `report`."""

    name: str
    path: str
    entries: list[Entry]
    """The figures that `eval` recorded."""
    records: list[Record] = dataclasses.field(default_factory=list)
    """The lines of a run's `metrics.jsonl`."""
    monitored: list[Entry] = dataclasses.field(default_factory=list)
    """The held-out figures among them."""
    answered: list[Entry] = dataclasses.field(default_factory=list)
    """The held-out accuracies among them."""

    def latest(self, key: str) -> Record | None:
        return next((record for record in reversed(self.records) if key in record), None)


def gather(paths: Sequence[str]) -> list[Subject]:
    """Each subject once, under its folder's name if that tells them apart."""
    full = {str(Workdir(path).path): path for path in paths}
    names = [PurePath(path).name for path in full]
    return [
        _subject(name if names.count(name) == 1 else path, path)
        for name, path in zip(names, full.values(), strict=True)
    ]


def _subject(name: str, path: str) -> Subject:
    workdir, found = Workdir(path), results.recorded(path)
    if not workdir.is_run():
        require(
            found,
            f"{path} is not a run's folder, and eval has recorded no figure about it. Give a run, "
            "or evaluate it first.",
        )
        # A folder named by `eval --out` may hold the figures of several models.
        sources = [x["protocol"].get("checkpoint") or x["protocol"]["file"] for x in found]
        names = sources if len(set(sources)) > 1 else [name] * len(found)
        return Subject(
            name, path, [cells.flat(x, model=n) for x, n in zip(found, names, strict=True)]
        )
    records = read_records(workdir.metrics)
    with plugins.needed_by(path, record := workdir.read()):
        objective_class(record["config"]["objective"])  # The tables ask which tokens it scores.
    seed = record["config"]["seed"]
    entries = [cells.flat(result, model=name, training_seed=seed) for result in found]
    return Subject(
        name, path, entries, records, *(f(name, workdir, records) for f in (_monitored, _answered))
    )


def _heldout(record: Record) -> Entry:
    return {key.removeprefix("heldout/"): x for key, x in record.items() if "heldout/" in key}


def _answered(name: str, workdir: Workdir, records: list[Record]) -> list[Entry]:
    if not (records := [record for record in records if "heldout/accuracy" in record]):
        return []
    rows = load_rows(workdir.heldout)
    shared = rows.protocol | {"model": name, "data_id": rows.fingerprint}
    return [shared | _heldout(record) | {"step": record["step"]} for record in records]


def _monitored(name: str, workdir: Workdir, records: list[Record]) -> list[Entry]:
    if not (records := [record for record in records if "heldout/nll" in record]):
        return []
    config, rows = workdir.read()["config"], load_rows(workdir.heldout)
    shared = rows.protocol | {
        "metric": "likelihood",
        "model": name,
        "objective": config["objective"],
        "steps": config["eval"]["draws"],
        "self_conditioning": True,
        "weights": "averaged",
        "seed": 0,
        "training_seed": config["seed"],
        "during_training": True,
        "data_id": rows.fingerprint,
        "rows": min(len(rows), -(-config["eval"]["tokens"] // rows.length)),
    }
    return [
        shared
        | {key: x for key, x in _heldout(record).items() if "accuracy" not in key}
        | {"step": record["step"], "ppl": perplexity(record["heldout/nll"])}
        | {"examples": record.get("samples", [])}
        for record in records
        # `eval.tokens` may have been changed on resuming, and with it the rows.
        if record["heldout/tokens"] == records[-1]["heldout/tokens"]
    ]
