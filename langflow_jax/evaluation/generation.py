"""The quality of samples. Perplexity rewards repetition, so it never comes without diversity."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from langflow_jax.data import Rows, Tokenizer
from langflow_jax.errors import require
from langflow_jax.evaluation import journal
from langflow_jax.evaluation.likelihood import perplexity, ratio_stderr
from langflow_jax.evaluation.scorer import Scorer
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling import generate
from langflow_jax.sampling.generate import Row, Sampling

NGRAM = 4


def entropy(row: Row) -> float:
    """The entropy, in nats, of the frequencies of a sample's own tokens."""
    shares = np.unique(row, return_counts=True)[1] / len(row)
    return float(np.sum(shares * np.log(1 / shares)))


def repetition(row: Row, n: int = NGRAM) -> float:
    """The share of a sample's n-grams that have already occurred in it."""
    if len(row) < n:
        return 0.0
    grams = np.lib.stride_tricks.sliding_window_view(row, n)
    return 1 - len(np.unique(grams, axis=0)) / len(grams)


@dataclasses.dataclass(frozen=True)
class Quality:
    """Figures for some samples, with standard errors across them."""

    gen_ppl: float | None
    """The scorer's perplexity, pooled over all tokens. None without a scorer."""
    gen_ppl_stderr: float | None
    entropy: float
    entropy_stderr: float
    repetition: float
    repetition_stderr: float
    samples: int
    scored_tokens: int
    """The scorer's tokens that `gen_ppl` counts."""
    features: Float[np.ndarray, "samples width"] | None = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "features"}


def quality(rows: Sequence[Row], texts: Sequence[str], scorer: Scorer | None) -> Quality:
    """Diversity comes from the samples' ids, and perplexity from their texts."""
    figures: dict[str, Any] = {"samples": len(rows)}
    for measure in (entropy, repetition):
        values, name = np.array([measure(row) for row in rows]), measure.__name__
        figures[name] = float(values.mean())
        figures[f"{name}_stderr"] = ratio_stderr(values, np.ones(len(rows), int))
    if scorer is None:
        return Quality(None, None, scored_tokens=0, features=None, **figures)
    nats, counts, features = scorer.read(texts)
    require(counts.any(), "The samples are too short to score: none has two GPT-2 tokens.")
    gen_ppl = perplexity(nats.sum() / counts.sum())
    error = gen_ppl * ratio_stderr(nats.sum(1), counts)
    return Quality(gen_ppl, error, scored_tokens=int(counts.sum()), features=features, **figures)


def protocol(how: Sampling) -> dict[str, Any]:
    """The sampler, its calls and length, and the `options` that are not at their defaults."""
    options = {
        name: getattr(value, "__name__", "custom") if callable(value) else value
        for name, value in generate.changed_options(how.sampler).items()
    }
    return {
        "sampler": how.sampler.name,
        "calls": how.steps,
        "length": how.length,
        "options": options,
    }


def draw(runner: Runner, count: int, how: Sampling, seed: int, identity: str | None) -> list[Row]:
    """The samples that `sample` gives. With the weights' `identity`, the work can resume."""
    if identity and not any(
        map(callable, vars(how.sampler).values())
    ):  # A function has no identity.
        runner = journal.resuming(runner, [identity, protocol(how), seed])
    with journal.until_finished():
        rows = [row for batch in generate.samples(runner, count, how, seed) for row in batch]
    if runner.spec.vocabulary.lengths:  # Padded rows of real text are cut after their end too.
        return [row[: np.r_[row[1:] == how.end_id, True].argmax() + 2] for row in rows]
    return rows


def real_quality(
    rows: Rows, count: int, length: int, tokenizer: Tokenizer | None, scorer: Scorer | None
) -> Quality:
    """The figures of up to `count` evenly spaced rows, cut to `length` and treated as samples."""
    count = min(count, len(rows))
    tokens, mask = rows.read(np.arange(count) * len(rows) // count)
    real = [(row if mask is None else row[mask[i]])[:length] for i, row in enumerate(tokens)]
    return quality(real, [generate.show(row, tokenizer) for row in real], scorer)


def require_mauve() -> None:
    require(
        importlib.util.find_spec("mauve"),
        "MAUVE needs an extra package. Install it with: pip install mauve-text",
    )


def mauve(real: Quality, generated: Quality) -> float:
    """MAUVE (Pillutla et al., 2021) on the scorer's features: 1 for equal distributions."""
    require_mauve()
    from mauve import compute_mauve

    return float(compute_mauve(p_features=real.features, q_features=generated.features).mauve)
