"""The comparison: one table for each protocol, and the same as Markdown and CSV."""

import csv
import dataclasses
import io
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from langflow_jax.evaluation.conditions import unconverged
from langflow_jax.evaluation.likelihood import perplexity
from langflow_jax.objectives import objective_class
from langflow_jax.report import cells
from langflow_jax.report.cells import Columns, Entry

MARKDOWN_START = "# Comparison by langflow-jax\n"
CSV_START = "table,metric,model,"

_CSV_COLUMNS = """objective step weights dtype kind nll stderr mc_stderr ppl bits_per_byte
half_steps_change half_steps_stderr estimator steps self_conditioning tokens rows gen_ppl
gen_ppl_stderr entropy entropy_stderr repetition repetition_stderr mauve samples calls sampler
scorer seed data split tokenizer packing length separator detokeniser data_id during_training sample
training_seed overlap unknown_tokens warnings response_nll accuracy accuracy_stderr judge
"""


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Any]) -> dict[Any, list[Entry]]:
    groups: dict[Any, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def protocol(entry: Entry) -> tuple:
    """Equal for figures that can be compared. `data_id` covers tokenizer, packing and length."""
    sample = entry["seed"] if "sampled_from" in entry else None
    if entry["metric"] == "accuracy":
        return False, 2, entry["data_id"], entry["rows"], sample
    if entry["metric"] == "likelihood":
        # Without BOS, a first token that one model does not score is text that it does not pay for.
        during = entry.get("during_training", False)
        return during, 0, entry["data_id"], entry["rows"], sample, entry["tokens"]
    return False, 1, entry["data_id"], entry["scorer"], entry["tokenizer"], entry["length"]


def per_same_tokens(entries: list[Entry]) -> list[Entry]:
    """The entries, with likelihoods of the same rows over one denominator.

    A left-to-right model is given each row's BOS, where the others score it. It is certain, so the
    totals compare, and beside such others the model's is spread over every position too.
    """

    def skips_bos(entry: Entry) -> bool:
        return "objective" in entry and objective_class(entry["objective"]).left_to_right

    def spread(entry: Entry) -> Entry:
        tokens = entry["tokens"] + entry["rows"]
        names = (x for x in ("nll", "stderr", "mc_stderr", "unigram", "bigram") if x in entry)
        scaled = {name: entry[name] * entry["tokens"] / tokens for name in names}
        return entry | scaled | {"ppl": perplexity(scaled["nll"]), "tokens": tokens, "spread": True}

    def has_bos(entry: Entry) -> bool:
        return entry["metric"] == "likelihood" and entry.get("packing") in ("wrapped", "padded")

    if all(map(skips_bos, filter(has_bos, entries))):
        return entries
    return [spread(entry) if has_bos(entry) and skips_bos(entry) else entry for entry in entries]


@dataclasses.dataclass(frozen=True)
class Table:
    """Figures under one protocol. The estimator and the kind may differ, and have columns."""

    number: int
    entries: list[Entry]

    @property
    def metric(self) -> str:
        return self.entries[0]["metric"]

    @property
    def title(self) -> str:
        during = " during training" if self.entries[0].get("during_training") else ""
        return f"Table {self.number}. {self.metric.capitalize()}{during}"

    @property
    def caption(self) -> str:
        first = self.entries[0]
        rows = f", {first['rows']:,} rows" if "rows" in first else ""
        rows += f" sampled from {first['sampled_from']:,}" if "sampled_from" in first else ""
        if any("spread" in entry for entry in self.entries):
            rows += ". Every total is divided by all positions, also where BOS was given"
        return cells.data(first) + rows

    @property
    def grid(self) -> list[list[str]]:
        columns: Columns = {"Model": operator.itemgetter("model")}
        columns["Objective"] = operator.methodcaller("get", "objective")
        columns |= cells.FIGURES[self.metric] | cells.SETTINGS[self.metric] | cells.CONDITIONS
        return cells.grid(self.entries, columns | {"Warnings": cells.warnings})


def compare(entries: list[Entry]) -> list[Table]:
    """Likelihoods are ranked, with those that are no bound after the rest. Samples are not."""
    groups = grouped(per_same_tokens(entries), protocol)
    tables: list[Table] = []
    for key in sorted(groups, key=lambda key: (*key[:2], groups[key][0].get("data", ""))):
        group = groups[key]
        if group[0]["metric"] == "likelihood":
            group.sort(key=lambda x: (x["kind"] == "not_a_bound" or unconverged(x), x["nll"]))
        else:
            group.sort(key=lambda x: (x["model"], x.get("step", 0), x.get("calls", 0)))
            real = {x["real"]["samples"]: cells.real_entry(x) for x in group if x.get("real")}
            group += [real[count] for count in sorted(real)]
        tables.append(Table(len(tables) + 1, group))
    return tables


def overview(tables: list[Table]) -> list[list[str]]:
    """Perplexities as papers print them, with a column for each data set, if there are several."""
    tables = [
        t for t in tables if t.metric == "likelihood" and "during_training" not in t.entries[0]
    ]
    if len(tables) < 2:
        return []
    columns: Columns = {"Model": operator.itemgetter("model"), **cells.SETTINGS["likelihood"]}
    columns |= cells.CONDITIONS
    rows: dict[tuple, Entry] = {}
    for table in tables:
        for entry in table.entries:
            key = tuple(cell(entry) for cell in columns.values())
            rows.setdefault(key, dict(entry))[f"ppl/{table.number}"] = cells.perplexity(entry)
    for table in tables:
        name = "{data}, {split} (Table {number})".format(**table.entries[0], number=table.number)
        columns[name] = operator.methodcaller("get", f"ppl/{table.number}")
    return cells.grid(list(rows.values()), columns)


def to_markdown(tables: list[Table]) -> str:
    def escaped(text: str) -> str:
        text = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", cells.printable(text))
        return text.replace("&", "&amp;").replace("<", "&lt;")

    def piped(grid: list[list[str]]) -> str:
        header, *rows = ([escaped(cell) for cell in row] for row in grid)
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])

    parts = [MARKDOWN_START]
    if summary := overview(tables):
        parts += ["## Perplexity by data set\n", piped(summary)]
    for table in tables:
        parts += [
            f"## {table.title}\n",
            f"Protocol: {escaped(table.caption)}.\n",
            piped(table.grid),
        ]
    return "\n".join(parts)


def to_csv(tables: list[Table]) -> str:
    """Every row of every table, with unrounded figures and its whole protocol."""

    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula, unless it follows a quote."""
        if not isinstance(value, str):
            return value
        value = cells.printable(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value

    columns, text = CSV_START.split(",")[:-1] + _CSV_COLUMNS.split(), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for table in tables:
        for entry in table.entries:
            row = entry | {f"half_steps_{k}": x for k, x in entry.get("half_steps", {}).items()}
            row |= {"table": table.number, "sampler": cells.sampler(entry)}
            row["warnings"] = cells.warnings(entry)
            row["sample"] = next(iter(entry.get("examples", ())), None)
            writer.writerow([inert(row.get(column)) for column in columns])
    return text.getvalue()
