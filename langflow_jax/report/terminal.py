"""What `eval` prints."""

import operator
from collections.abc import Sequence

from langflow_jax.evaluation.results import Result
from langflow_jax.report import cells
from langflow_jax.report.cells import Columns, Entry

MEANINGS = {
    "Nats a token": "standard error across rows",
    "MC error": "the estimator's own noise on these rows",
    "At half the steps": "the change in nats a token",
}


def describe(results: list[Result], texts: Sequence[str] = ()) -> str:
    """A table for each metric. What all its rows have in common stands above it."""
    blocks = []
    for metric in dict.fromkeys(result["metric"] for result in results):
        entries = [cells.flat(result) for result in results if result["metric"] == metric]
        blocks += _metric(metric, entries)
        warned = ((entry.get("data", "the samples"), cells.warnings(entry)) for entry in entries)
        lines = dict.fromkeys(f"Warning on {data}: {text}" for data, text in warned if text)
        blocks += ["\n".join(map(cells.printable, lines))] if lines else []
    if texts:
        each = [x | {"text": texts[x["index"]]} for x in results[0]["texts"]]
        columns = {"Nats a token": cells.with_error("nll", 4), "Tokens": cells.counted("tokens")}
        columns["Text"] = lambda x: x["text"] if len(x["text"]) <= 60 else x["text"][:59] + "…"
        blocks.append(_aligned(cells.grid(each, columns)))
    return "\n\n".join(blocks)


def _metric(metric: str, entries: list[Entry]) -> list[str]:
    protocol: Columns = {
        "Model": lambda entry: entry.get("checkpoint") or entry.get("file"),
        "Objective": operator.methodcaller("get", "objective"),
        "Data": cells.data,
        **cells.SETTINGS[metric],
        **cells.CONDITIONS,
    }
    swept = {name: cell for name, cell in protocol.items() if len(set(map(cell, entries))) > 1}
    common = {name: cell for name, cell in protocol.items() if name not in swept}
    head = list(zip(*cells.grid(entries[:1], common), strict=True))
    figures = cells.FIGURES[metric]
    if metric == "likelihood" and len(entries) == 1:
        pairs = zip(*cells.grid(entries, figures), strict=True)
        rows = [(name, x, f"({MEANINGS[name]})" if name in MEANINGS else "") for name, x in pairs]
        return [_aligned(head), _aligned(rows)]
    if metric == "generation":
        swept = {"": lambda entry: entry.get("model", "samples")} | swept
        entries = entries + [cells.real_entry(entry) for entry in entries[:1] if entry["real"]]
    if "Data" in swept:
        # A data set's whole protocol is too long for a column.
        head += [("Data", cells.printable(x)) for x in dict.fromkeys(map(cells.data, entries))]
        swept["Data"] = operator.itemgetter("data")
    return [_aligned(head), _aligned(cells.grid(entries, swept | figures))]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
