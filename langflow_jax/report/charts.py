"""What each chart of the report shows. Like a table, a chart holds one protocol."""

import collections
import operator
from collections.abc import Callable, Iterator

import numpy as np
import scipy.stats

from langflow_jax.report import cells
from langflow_jax.report.cells import Entry
from langflow_jax.report.drawing import GREY, PALETTE, Chart, Series
from langflow_jax.report.subjects import Subject
from langflow_jax.report.tables import Table, grouped, per_same_tokens, protocol

MOST_POINTS = 400
STEP, CALLS, NATS, GEN_PPL = "training step", "network calls", "nats a token", "Gen. PPL"


class Charts:
    """Draws some subjects, each in its own colour throughout."""

    def __init__(self, subjects: list[Subject]) -> None:
        self.subjects = subjects
        self.colours = {subject.name: number for number, subject in enumerate(subjects)}

    def _colour(self, name: str) -> str:
        return PALETTE[self.colours.setdefault(name, len(self.colours)) % len(PALETTE)]

    def _lines(
        self, entries: list[Entry], x: str, y: str, by: Callable[[Entry], tuple], order: str = ""
    ) -> list[Series]:
        """A line for each model and setting. A model's further lines get further colours."""
        groups = grouped(entries, lambda entry: (entry["model"], by(entry), entry.get("seed")))
        lines, seen = [], collections.Counter[str]()
        for (model, setting, seed), group in groups.items():
            group.sort(key=lambda entry: entry.get(order or x, 0))
            label = ", ".join(filter(None, [*setting, seed and f"evaluation seed {seed}"]))
            label = f"{model} ({label})" if label else model
            error = "stderr" if y == "nll" else f"{y}_stderr"
            xs, ys, errors = ([entry[key] for entry in group] for key in (x, y, error))
            notes = [entry[order] for entry in group if order in entry]
            colour = self._colour(label if seen[model] else model)
            lines.append(Series(label, colour, xs, ys, errors, notes=notes))
            seen[model] += 1
        return lines

    def training(self) -> Iterator[Chart]:
        losses = []
        for subject in self.subjects:
            if points := [(x["step"], x["loss"]) for x in subject.records if "loss" in x]:
                parts: list = np.array_split(np.array(points), min(len(points), MOST_POINTS))
                x, y = zip(*(part.mean(0) for part in parts), strict=True)
                losses.append(Series(subject.name, self._colour(subject.name), x, y, style="line"))
        if losses:
            note = "Each objective has its own, so losses cannot be compared"
            yield Chart("Training loss", note, STEP, "loss", losses)
        answered = [entry for subject in self.subjects for entry in subject.answered]
        for group in grouped(answered, operator.itemgetter("data_id")).values():
            lines = self._lines(group, "step", "accuracy", lambda entry: ())
            yield Chart("Held-out accuracy", cells.data(group[0]), STEP, "accuracy", lines)
        monitored = [entry for subject in self.subjects for entry in subject.monitored]
        for group in grouped(per_same_tokens(monitored), protocol).values():
            lines = self._lines(group, "step", "nll", _estimate)
            lines += [
                Series(f"{name} baseline", GREY, None, [group[0][name]], style=style)  # type: ignore[arg-type]
                for name, style in (("unigram", "dotted"), ("bigram", "dashed"))
                if name in group[0]
            ]
            yield Chart("Held-out likelihood", cells.data(group[0]), STEP, NATS, lines)

    def schedules(self) -> Iterator[Chart]:
        """The latest cross-entropy against γ, and its slope, beside the fitted Gumbel's."""
        for subject in self.subjects:
            if not (record := subject.latest("profile")) or "gamma" not in record["profile"]:
                continue
            gamma, measured = (np.array(record["profile"][x]) for x in ("gamma", "cross_entropy"))
            colour, middles = self._colour(subject.name), (gamma[1:] + gamma[:-1]) / 2
            curves = [Series("measured", colour, gamma.tolist(), measured.tolist(), style="dots")]
            slope = (np.diff(measured) / np.diff(gamma)).tolist()
            slopes = [Series("measured", colour, middles.tolist(), slope, style="dots")]
            if "schedule/loc" in record:
                fit = [record[f"schedule/{name}"] for name in ("loc", "scale", "entropy")]
                gumbel, grid = scipy.stats.gumbel_r(*fit[:2]), np.linspace(gamma[0], gamma[-1])
                label = "Gumbel, μ = {:.2f}, β = {:.2f}, H = {:.2f}".format(*fit)
                for series, function in ((curves, gumbel.cdf), (slopes, gumbel.pdf)):
                    fitted = (fit[2] * function(grid)).tolist()
                    series.append(Series(label, GREY, grid.tolist(), fitted, style="line"))
            at = f"{subject.name}, step {record['step']:,}: one pass, on held-out rows"
            yield Chart("Cross-entropy against noise", at, "γ", NATS, curves)
            note = f"{subject.name}: where the noise destroys information"
            yield Chart("Its derivative", note, "γ", "nats a token for a unit of γ", slopes)

    def sweeps(self, table: Table) -> Iterator[Chart]:
        """A table's figures against the training step and, for samples, against the calls."""
        caption = f"Protocol of Table {table.number}"
        stepped = [entry for entry in table.entries if "step" in entry]
        several = len({(x["model"], x["step"]) for x in stepped}) > len(
            {x["model"] for x in stepped}
        )
        if table.metric == "likelihood":
            if several:
                lines = self._lines(stepped, "step", "nll", _estimate)
                yield Chart("Likelihood of each checkpoint", caption, STEP, NATS, lines)
            return
        if table.metric == "accuracy":
            lines = self._lines(_latest(table.entries), "calls", "accuracy", _sampler)
            yield Chart("Accuracy against calls", caption, CALLS, "accuracy", lines, "x")
            if several:
                lines = self._lines(stepped, "step", "accuracy", _with_calls)
                yield Chart("Accuracy of each checkpoint", caption, STEP, "accuracy", lines)
            return

        real = [entry for entry in table.entries if entry["model"] == cells.REAL][-1:]
        made = [entry for entry in table.entries if entry["model"] != cells.REAL]
        latest = _latest(made)
        y, name = ("entropy", "Entropy") if made[0]["gen_ppl"] is None else ("gen_ppl", GEN_PPL)
        level = [Series(cells.REAL, GREY, None, [x[y]], style="dashed") for x in real]
        if y == "gen_ppl":
            lines = self._lines(latest, "entropy", y, _sampler, order="calls")
            lines += [Series(cells.REAL, GREY, [x["entropy"]], [x[y]], style="dots") for x in real]
            note = f"{caption}. Numbers are network calls"
            yield Chart(f"{name} against entropy", note, "entropy, nats", name, lines, "y")
        if lines := self._lines([x for x in latest if "calls" in x], "calls", y, _sampler):
            yield Chart(f"{name} against calls", caption, CALLS, name, lines + level, "xy")
        if several:
            lines = self._lines(stepped, "step", y, _with_calls)
            yield Chart(f"{name} of each checkpoint", caption, STEP, name, lines + level, "y")


def _latest(entries: list[Entry]) -> list[Entry]:
    """Those of each model's last checkpoint."""
    last = {entry["model"]: entry.get("step") for entry in entries}
    return [entry for entry in entries if entry.get("step") == last[entry["model"]]]


def _with_calls(entry: Entry) -> tuple:
    return *_sampler(entry), f"{entry['calls']} calls"


def _raw(entry: Entry) -> str | None:
    return "raw weights" if entry.get("weights") == "raw" else None


def _estimate(entry: Entry) -> tuple:
    exact = entry["kind"] == "exact"
    return None if exact else cells.estimator(entry), cells.kind(entry), _raw(entry)


def _sampler(entry: Entry) -> tuple:
    return cells.sampler(entry), _raw(entry)
