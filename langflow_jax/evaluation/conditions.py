"""What must travel with a figure: which rows it is of, their bytes, and what is wrong with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from langflow_jax.data import Rows, Tokenizer
from langflow_jax.data.rows import chunks
from langflow_jax.parallel import heartbeat

NOTABLE_OVERLAP = 0.01


def choose_rows(total: int, count: int | None, seed: int) -> Int[np.ndarray, " rows"]:
    """A uniform sample, in order. With one seed, a larger sample holds a smaller one."""
    if count is None or count >= total:
        return np.arange(total)
    # Unlike Generator's, RandomState's results are frozen across NumPy releases.
    return np.sort(np.random.RandomState(seed).permutation(total)[:count])


def _histogram(
    rows: Rows, chosen: np.ndarray | None, size: int, first: int = 0
) -> Int[np.ndarray, " vocabulary"]:
    counts, chosen = np.zeros(size, np.int64), np.arange(len(rows)) if chosen is None else chosen
    for chunk in chunks(len(chosen), rows.length):
        heartbeat.beat()
        tokens, mask = rows.read(chosen[chunk])
        if (given := rows.given(chosen[chunk])) is not None:
            mask = ~given & rows.real(chosen[chunk])
        real = tokens[:, first:] if mask is None else tokens[:, first:][mask[:, first:]]
        counts += np.bincount(real.ravel(), minlength=size)[:size]
    return counts


def count_text(
    rows: Rows, chosen: np.ndarray, tokenizer: Tokenizer | None, skip_first: bool
) -> tuple[float | None, int]:
    """The UTF-8 bytes and the unknown tokens at the scored positions of the chosen rows.

    The bytes of all the rows are known. They are shared out by the lengths of the tokens.
    """
    if tokenizer is None:
        return None, 0
    scored = _histogram(rows, chosen, tokenizer.vocab_size, int(skip_first))
    ids = np.arange(tokenizer.vocab_size)
    unknown = int(scored[ids[tokenizer.is_unknown(ids)]].sum())
    if not rows.bytes_per_token:
        return None, unknown
    every = _histogram(rows, None, tokenizer.vocab_size)
    ids = np.flatnonzero(every)
    lengths = tokenizer.byte_lengths(ids)
    share = scored[ids] @ lengths / max(every[ids] @ lengths, 1)
    return float(rows.bytes_per_token * every.sum() * share), unknown


def unconverged(figure: Mapping[str, Any]) -> bool:
    """Whether halving a solver's steps moved the figure by far more than its noise."""
    check = figure.get("half_steps")
    return bool(check and abs(check["change"]) > max(0.05, 3 * check["stderr"]))


def warnings(figure: Mapping[str, Any]) -> list[str]:
    """They follow from a likelihood's own fields, so that those recorded earlier get them too."""
    found = []
    if (overlap := figure.get("overlap") or 0) >= NOTABLE_OVERLAP:
        found.append(f"{overlap:.0%} of this text overlaps the model's training text.")
    if unknown := figure.get("unknown_tokens"):
        found.append(
            f"{unknown:,} of the {figure['tokens']:,} tokens are unknown to the tokenizer, and the "
            "text that they stand for is not paid for."
        )
    if (protocol := figure.get("protocol", figure)).get("unprompted"):
        found.append(
            "This model was trained to answer prompts, and this text has none. Score pairs with "
            "eval --data FILE, or with model.score(responses, prompts=…)."
        )
    if empty := protocol.get("empty_responses"):
        found.append(f"{empty:,} of the data's responses are empty.")
    if dropped := protocol.get("dropped_pairs"):
        found.append(f"{dropped:,} pairs do not fit in a row, and are left out.")
    if unconverged(figure):
        found.append(
            f"Half the steps move this figure by {figure['half_steps']['change']:+.2f} nats, so "
            "the solver has not converged and the figure may be no bound. Use more steps."
        )
    return found
