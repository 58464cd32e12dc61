"""How often a model's response to a prompt is right: by exact match, or by the task's checker."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from langflow_jax.data import Rows, Tokenizer, pairs
from langflow_jax.errors import require
from langflow_jax.evaluation import conditions
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling import generate
from langflow_jax.sampling.prompts import Row, until_end
from langflow_jax.tasks import Task, find_task


def task_of(rows: Rows) -> Task | None:
    """The task that made the rows, if one did. That of held-out rows may differ from training's."""
    return find_task(str(rows.protocol.get("task", "")))


def _checker(
    task: Task | None, rows: Rows, tokenizer: Tokenizer
) -> Callable[[Row, str], bool] | None:
    """From a row's given ids and a response. The task gets its own texts, not decoded ones."""
    if task is None or type(task).solves is Task.solves:
        return None
    drawn, layout = list(task.pairs("test")), str(rows.protocol["packing"])
    encoded = tokenizer.encode(
        [pairs.prompt_text(x, tokenizer, layout, task.name) for x, _ in drawn]
    )
    known = {
        tuple(pairs.given_ids(x, tokenizer, layout)): y for x, y in zip(encoded, drawn, strict=True)
    }

    def solves(given: Row, response: str) -> bool:
        require(
            tuple(given) in known, f"The task {task.name} has changed since these rows were made."
        )
        prompt, reference = known[tuple(given)]
        return task.solves(prompt, response, reference)

    return solves


def measure(
    runner: Runner,
    rows: Rows,
    tokenizer: Tokenizer,
    how: generate.Sampling,
    count: int | None = None,
    seed: int = 0,
    examples: int = 3,
) -> dict[str, Any]:
    """One response to each prompt, or to a sample of `count`. Spaces around it do not count."""
    chosen, task = conditions.choose_rows(len(rows), count, seed), task_of(rows)
    solves, separated = _checker(task, rows, tokenizer), rows.protocol["packing"] == "pairs"
    assert rows.responses

    def templates(numbers: np.ndarray) -> np.ndarray:
        return rows.templates(chosen[numbers])

    right: list[bool] = []
    shown: list[str] = []
    for batch in generate.samples(runner, len(chosen), how, seed, templates):
        indices = chosen[len(right) : len(right) + len(batch)]
        truths, starts = rows.read(indices)[0], rows.responses(indices)[:, 0]
        for row, truth, start in zip(batch, truths, starts, strict=True):
            ids = [until_end(x, start, tokenizer)[start:] for x in (row, truth)]
            response, reference = (generate.show(x, tokenizer).strip() for x in ids)
            same = response == reference and not tokenizer.is_unknown(ids[0]).any()
            right.append(same or bool(solves and solves(truth[:start], response)))
            if len(shown) < examples:
                prompt = generate.show(truth[1 : start - separated], tokenizer)
                shown.append(f"{prompt} → {response}" + f" (not {reference})" * (not right[-1]))
    share = float(np.mean(right))
    return {
        "accuracy": share,
        "accuracy_stderr": math.sqrt(share * (1 - share) / max(len(right) - 1, 1)),
        "rows": len(right),
        "judge": f"the checker of {task.name}" if task and solves else "exact match",
        "examples": shown,
    }
