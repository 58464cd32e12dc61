"""Prompts and gaps to fill, as a row of token ids with −1 where the model is to write."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from langflow_jax import limits
from langflow_jax.data import Tokenizer
from langflow_jax.data.readers import is_utf8
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Batch, Positions
from langflow_jax.parallel import randomness

if TYPE_CHECKING:
    from langflow_jax.spec import ModelSpec

Row = Int[np.ndarray, " length"]
Text = str | Sequence[int]
"""Text, or token ids for a model without a tokenizer."""

GAP = re.compile(r"\{(\d{1,18})\}|\{(\{)|\}(\})")


def needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise UserError("This model has no tokenizer, so it takes token ids and not text.")
    return tokenizer


def _encode(text: str, tokenizer: Tokenizer) -> Row:
    """Refuses text that the model would not see."""
    require(is_utf8(text), "The text is not UTF-8. Check the terminal's or file's encoding.")
    (ids,) = tokenizer.encode([text])
    if count := tokenizer.is_unknown(ids).sum():
        letters = list(dict.fromkeys(text))
        each = zip(letters, tokenizer.encode(letters), strict=True)
        strangers = "".join(x for x, own in each if tokenizer.is_unknown(own).any()) or text
        raise UserError(
            f"The tokenizer {tokenizer.name} cannot spell {strangers[:20]!r}, so {count} of the "
            "text's tokens would be unknown. Leave that out."
        )
    return ids


def ids_of(text: Text, tokenizer: Tokenizer | None) -> Row:
    """Text follows BOS, as it does in training. Ids are taken as they are."""
    if isinstance(text, str):
        return np.r_[needed(tokenizer).bos_id, _encode(text, needed(tokenizer))].astype(np.int32)
    ids = np.asarray(text)
    require(
        ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size), "Give text or a list of ids."
    )
    return ids.astype(np.int64)


def _with_gaps(pattern: str, tokenizer: Tokenizer) -> Row:
    """`{N}` is a gap of N tokens, and `{{` and `}}` are braces."""
    pieces, text, end = [np.array([tokenizer.bos_id])], "", 0
    for match in GAP.finditer(pattern):
        text, end = text + pattern[end : match.start()] + (match[2] or match[3] or ""), match.end()
        if match[1]:
            size = sum(map(len, pieces)) + int(match[1])
            limits.check_count("The length of the text with its gaps", size, limits.LENGTH)
            pieces += [_encode(text, tokenizer), np.full(int(match[1]), -1)]
            text = ""
    return np.concatenate([*pieces, _encode(text + pattern[end:], tokenizer)]).astype(np.int32)


def template(
    prompt: Text | None,
    infill: Text | None,
    tokenizer: Tokenizer | None,
    spec: ModelSpec,
    length: int,
) -> Row:
    """The row for a prompt, or for text with gaps. Whatever follows either is left to the model."""
    require(prompt is None or infill is None, "Give a prompt or text to infill, not both.")
    if isinstance(infill, str):
        ids = _with_gaps(infill, needed(tokenizer))
    else:
        ids = ids_of(next((x for x in (prompt, infill) if x is not None), []), tokenizer)
    if infill is None:
        spec.vocabulary.check(ids)
        require(
            len(ids) < length,
            f"The prompt takes {len(ids)} of the row's {length} tokens and leaves none to write.",
        )
    else:
        gaps = ids == -1
        spec.vocabulary.check(ids[~gaps])
        require(
            gaps.any(), "There is no gap to fill. Mark N tokens with {N} in text, or each with -1."
        )
        require(
            len(ids) <= length, f"The text and its gaps take {len(ids)} tokens; a row has {length}."
        )
        require(
            not spec.objective.left_to_right or gaps[gaps.argmax() :].all(),
            f"{spec.objective.name} writes left to right and cannot infill. Use a prompt.",
        )
    return np.pad(ids, (0, length - len(ids)), constant_values=-1)


def random_prompts(batch: Batch, share: float) -> Positions:
    """In a `share` of the rows: a prefix, all but a span, or a random subset, equally often."""
    # A loss draws from the first four of a row's keys.
    row_keys, position_keys = randomness.split(randomness.split(batch.keys, 5)[4], 2)
    kind, a, b = randomness.uniform(row_keys, 3).T[..., None]
    length = batch.tokens.shape[1]
    real = length if batch.mask is None else batch.mask.sum(1, keepdims=True)
    place = (jnp.arange(length) + 0.5) / real
    outside = (place < jnp.minimum(a, b)) | (place > jnp.maximum(a, b))
    scattered = randomness.uniform(position_keys, length) < a
    return jnp.select(
        [kind < share * n / 3 for n in (1, 2, 3)], [place < a, outside, scattered], False
    )


def until_end(row: Row, template: Row, eos: int) -> Row:
    """The row up to the first EOS that the model wrote after the given tokens, and after BOS."""
    start = np.flatnonzero(template >= 0).max(initial=0) + 1
    ends = np.flatnonzero(row[start:] == eos)
    return row[: start + ends[0]] if len(ends) else row
