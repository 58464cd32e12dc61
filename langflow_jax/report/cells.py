"""How each figure is written, wherever it is shown."""

from collections.abc import Callable
from typing import Any

from langflow_jax.evaluation import conditions
from langflow_jax.evaluation.results import Result

Entry = dict[str, Any]
"""A result as one flat row: its figures, its protocol and the `model` that it is about."""
Columns = dict[str, Callable[[Entry], Any]]

KINDS = {"exact": "exact", "bound": "upper bound", "not_a_bound": "NOT A BOUND"}
REAL = "real text"


def flat(result: Result, **more: Any) -> Entry:
    figures = {name: x for name, x in result.items() if name != "protocol"}
    return result["protocol"] | figures | more


def real_entry(entry: Entry) -> Entry:
    """The real text that stands beside some samples."""
    shared = ("metric", "data", "split", "data_id", "packing", "tokenizer", "scorer", "length")
    return {name: entry.get(name) for name in shared} | entry["real"] | {"model": REAL}


def printable(text: str, keep: str = "") -> str:
    """Text without the control characters that a model may write."""
    return "".join(c if c.isprintable() or c in keep else "⏎" if c == "\n" else "�" for c in text)


def number(value: float, digits: int) -> str:
    return f"{value:,.{digits}f}" if abs(value) < 1e7 else f"{value:.2e}"


def with_error(name: str, digits: int, error: str = "") -> Callable[[Entry], str | None]:
    def cell(entry: Entry) -> str | None:
        values = (entry.get(name), entry.get(error or f"{name}_stderr"))
        return " ± ".join(number(x, digits) for x in values if x is not None) or None

    return cell


def counted(name: str) -> Callable[[Entry], str | None]:
    return lambda entry: None if entry.get(name) is None else f"{entry[name]:,}"


def perplexity(entry: Entry) -> str:
    """Marked, so that even by itself it does not pass for another kind."""
    value = number(entry["ppl"], 2)
    marked = {"exact": value, "bound": f"≤ {value}", "not_a_bound": f"{value} (no bound)"}
    return (
        value if conditions.unconverged(entry) else marked[entry["kind"]]
    ) + " (see warning)" * bool(warnings(entry))


def kind(entry: Entry) -> str:
    name = "UNCONVERGED, may be no bound" if conditions.unconverged(entry) else KINDS[entry["kind"]]
    return name + ", given length" * ("given_length" in entry)


def warnings(entry: Entry) -> str | None:
    return " ".join(entry.get("warnings") or conditions.warnings(entry)) or None


def estimator(entry: Entry) -> str:
    steps = "" if entry["kind"] == "exact" else f", {entry['steps']} steps"
    return entry["estimator"] + steps + ("" if entry["self_conditioning"] else ", one pass")


def half_steps(entry: Entry) -> str | None:
    check = entry.get("half_steps")
    return check and f"{check['change']:+.4f} ± {check['stderr']:.4f}"


def sampler(entry: Entry) -> str | None:
    """The sampler, and those of its options that are not at their defaults."""
    if "sampler" in entry:
        options = (f"{name} {value}" for name, value in entry.get("options", {}).items())
        return ", ".join([entry["sampler"], *options])
    return "from a file, retokenised" if "file" in entry else None


def weights(entry: Entry) -> str | None:
    step = None if entry.get("step") is None else f"step {entry['step']:,}"
    dtype = None if entry.get("dtype") == "float32" else entry.get("dtype")
    return ", ".join(filter(None, [step, entry.get("weights"), dtype])) or None


def data(entry: Entry) -> str:
    """What the figure was measured on."""
    words = [f"{entry['data']} ({entry['split']})" if entry.get("data") else "no real text"]
    words += [f"tokenizer {entry['tokenizer']}", f"length {entry['length']:,}"]
    words += [f"packing {entry['packing']}"] if entry.get("packing") else []
    words += ["no EOS between documents"] if entry.get("separator") is False else []
    if entry.get("detokeniser", "none") != "none":
        words.append(f"detokeniser {entry['detokeniser']}")
    return ", ".join(words + ([f"scorer {entry['scorer']}"] if "scorer" in entry else []))


FIGURES: dict[str, Columns] = {
    "likelihood": {
        "Kind": kind,
        "Nats a token": with_error("nll", 4, "stderr"),
        "Perplexity": perplexity,
        "Nats a response": with_error("response_nll", 3),
        "Bits a byte": with_error("bits_per_byte", 3),
        "MC error": with_error("mc_stderr", 4),
        "At half the steps": half_steps,
        "Tokens": counted("tokens"),
    },
    "generation": {
        "Gen. PPL": with_error("gen_ppl", 1),
        "Entropy": with_error("entropy", 3),
        "Repetition": with_error("repetition", 3),
        "MAUVE": with_error("mauve", 3),
        "Samples": counted("samples"),
    },
    "accuracy": {
        "Accuracy": with_error("accuracy", 3),
        "Prompts": counted("rows"),
        "Judged by": lambda entry: entry["judge"],
    },
}
_SAMPLING: Columns = {"Calls": counted("calls"), "Sampler": sampler, "Weights": weights}
SETTINGS: dict[str, Columns] = {
    "likelihood": {"Estimator": estimator, "Weights": weights},
    "generation": _SAMPLING,
    "accuracy": _SAMPLING,
}
CONDITIONS: Columns = {
    "Training seed": lambda entry: entry.get("training_seed"),
    "Evaluation seed": lambda entry: entry.get("seed"),
}


def grid(entries: list[Entry], columns: Columns) -> list[list[str]]:
    """A header and a row for each entry, without the columns that would be empty."""
    cells = {name: [cell(entry) for entry in entries] for name, cell in columns.items()}
    kept = [[name, *column] for name, column in cells.items() if set(column) != {None}]
    return [
        ["" if x is None else printable(str(x)) for x in row] for row in zip(*kept, strict=True)
    ]
