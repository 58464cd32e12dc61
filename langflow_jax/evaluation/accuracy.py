"""How often a model's response to a prompt is right: by exact match, or by the task's checker."""

import math
from typing import Any

import numpy as np

from langflow_jax.data import Rows, Tokenizer
from langflow_jax.evaluation import conditions
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling import generate, prompts
from langflow_jax.tasks import Task, find_task


def task_of(rows: Rows) -> Task | None:
    """The task that made the rows, if one did. That of held-out rows may differ from training's."""
    return find_task(str(rows.protocol.get("task", "")))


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
    solves = task.solves if task else lambda _, response, reference: response == reference
    assert rows.responses

    def templates(numbers: np.ndarray) -> np.ndarray:
        return rows.templates(chosen[numbers])

    def response_of(row: np.ndarray, start: int) -> np.ndarray:
        return prompts.until_end(row, start, tokenizer)[start:]

    right: list[bool] = []
    shown: list[str] = []
    separated = rows.protocol["packing"] == "pairs"
    for batch in generate.samples(runner, len(chosen), how, seed, templates):
        indices = chosen[len(right) : len(right) + len(batch)]
        truths, starts = rows.read(indices)[0], rows.responses(indices)[:, 0]
        for row, truth, start in zip(batch, truths, starts, strict=True):
            ids = truth[1 : start - separated], response_of(row, start), response_of(truth, start)
            prompt, response, reference = (generate.show(x, tokenizer).strip() for x in ids)
            known = not tokenizer.is_unknown(ids[1]).any()  # All unknown tokens look alike.
            right.append(known and bool(solves(prompt, response, reference)))
            if len(shown) < examples:
                shown.append(f"{prompt} → {response}" + f" (not {reference})" * (not right[-1]))
    share = float(np.mean(right))
    return {
        "accuracy": share,
        "accuracy_stderr": math.sqrt(share * (1 - share) / max(len(right) - 1, 1)),
        "rows": len(right),
        "judge": f"the checker of {task.name}" if task else "exact match",
        "examples": shown,
    }
