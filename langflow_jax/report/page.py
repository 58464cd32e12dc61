"""Puts the report together and writes its three files."""

import importlib.resources
import logging
import os
from collections.abc import Sequence

import jinja2
from etils import epath

from langflow_jax import api, limits
from langflow_jax.errors import UserError, require
from langflow_jax.io import model_files, storage
from langflow_jax.io.storage import as_path
from langflow_jax.io.workdir import Workdir
from langflow_jax.report import cells, tables
from langflow_jax.report.charts import Charts
from langflow_jax.report.denoising import Frame, denoising
from langflow_jax.report.subjects import Subject, gather

log = logging.getLogger(__name__)

PAGE_START = "<!doctype html>\n<!-- Written by langflow-jax report -->\n"
Pathlike = str | os.PathLike


def write_report(
    subjects: Pathlike | Sequence[Pathlike], out: Pathlike, *, calls: int = 32
) -> list[epath.Path]:
    """Writes `out` and, beside it, the tables as Markdown and CSV. Returns the three paths.

    A subject is a run, or anything that `evaluate` has recorded figures about. Each model makes
    one sample in `calls` network calls, to show its denoising; with 0 no model is loaded.
    """
    paths = [subjects] if isinstance(subjects, str | os.PathLike) else subjects
    page = as_path(out)
    require(paths, "There is nothing to report on. Give a run's folder.")
    require(calls >= 0, f"--calls must be positive, or 0 to show no denoising, not {calls}.")
    limits.check_count("--calls", calls or None, limits.STEPS)
    require(page.suffix.lower() in (".html", ".htm"), f"{page} is not a page. End it in .html.")
    files = [page, page.with_suffix(".md"), page.with_suffix(".csv")]
    for file, start in zip(
        files, (PAGE_START, tables.MARKDOWN_START, tables.CSV_START), strict=True
    ):
        require(
            not file.exists() or (not file.is_dir() and _replaceable(file.read_bytes(), start)),
            f"{file} exists, and is not an earlier report. Choose another --out.",
        )
    found = gather([os.fspath(path) for path in paths])
    comparison = tables.compare([x for s in found for x in s.entries + s.monitored[-1:]])
    texts = [
        _page(found, comparison, calls),
        tables.to_markdown(comparison),
        tables.to_csv(comparison),
    ]
    page.parent.mkdir(parents=True, exist_ok=True)
    for file, text in zip(files, texts, strict=True):
        storage.write_text(file, text)
    return files


def _replaceable(content: bytes, start: str) -> bool:
    return not content or content.replace(b"\r", b"").startswith(start.encode())


def _page(subjects: list[Subject], comparison: list[tables.Table], calls: int) -> str:
    charts = Charts(subjects)
    sweeps = (chart for table in comparison for chart in charts.sweeps(table))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = cells.printable
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return PAGE_START + environment.from_string(source).render(
        names=[subject.name for subject in subjects],
        tables=comparison,
        overview=tables.overview(comparison),
        charts=[*charts.training(), *sweeps, *charts.schedules()],
        denoisings={s.name: frames for s in subjects if calls and (frames := _frames(s, calls))},
        samples={subject.name: texts for subject in subjects if (texts := _samples(subject))},
    )


def _frames(subject: Subject, calls: int) -> list[Frame]:
    workdir = Workdir(subject.path)
    if not (workdir.steps() if workdir.is_run() else (workdir.path / model_files.WEIGHTS).exists()):
        return []
    log.info("Sampling from %s", subject.name)
    try:
        return denoising(api.load(subject.path), calls)
    except UserError as error:  # The curves of a run whose weights are lost are still worth seeing.
        log.warning("The denoising of %s is left out. %s", subject.name, error)
        return []


def _samples(subject: Subject) -> list[str]:
    """Those of the latest weights, and among them of the most calls."""
    entries = [entry for entry in subject.entries if entry["model"] == subject.name]
    made = [entry for entry in entries if entry.get("examples")]
    if record := subject.latest("samples"):
        made.append({"step": record["step"], "examples": record["samples"]})
    best = max(made, key=lambda x: (x.get("step", 0), x.get("calls", 0)), default={})
    return best.get("examples", [])
