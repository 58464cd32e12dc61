"""Prompts and gaps to fill, as a row of token ids with −1 where the model is to write."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from langflow_jax import limits
from langflow_jax.data import Tokenizer, chat, pairs
from langflow_jax.data.readers import is_utf8
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Batch, Positions
from langflow_jax.parallel import randomness
from langflow_jax.sampling.healing import Opening, alphabetical

if TYPE_CHECKING:
    from langflow_jax.spec import ModelSpec

Row = Int[np.ndarray, " length"]
Text = str | Sequence[int]
"""Text, or token ids for a model without a tokenizer."""

Value = TypeVar("Value")
Prompt = Text | chat.Messages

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
        ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size),
        "Give text or a list of ids. Several texts go in `prompts`, and a chat is one list there.",
    )
    return ids.astype(np.int64)


class Template(NamedTuple):
    """The start of a row, with −1 in its gaps. Whatever follows is left to the model."""

    ids: Row
    openings: Sequence[Opening] = ()
    """Where `healing` must first spell some given text."""

    @property
    def end(self) -> int:
        """The position after the last given token, and after BOS."""
        return int(np.flatnonzero(self.ids >= 0).max(initial=0)) + 1


def continuation(text: str, tokenizer: Tokenizer) -> Row:
    """Its ids in the middle of a text, where a tokenizer would add no space before it."""
    for before in ("a", "q", "0", "."):  # one that does not merge with it
        head, both = tokenizer.encode([before, before + text])
        if np.array_equal(head, both[: len(head)]) and not tokenizer.is_unknown(both).any():
            return both[len(head) :]
    return _encode(text, tokenizer)


def _with_gaps(pattern: str, tokenizer: Tokenizer) -> Template:
    """`{N}` is a gap of N tokens, and `{{` and `}}` are braces."""
    order, ids, openings, text, end = alphabetical(tokenizer), [tokenizer.bos_id], [], "", 0

    def encoded(text: str) -> list[int]:
        plain = _encode(text, tokenizer)
        return (continuation(text, tokenizer) if order and ids[1:] else plain).tolist()

    for match in GAP.finditer(pattern):
        text, end = text + pattern[end : match.start()] + (match[2] or match[3] or ""), match.end()
        if size := int(match[1] or 0):
            limits.check_count(
                "The length of the text with its gaps", len(ids) + size, limits.LENGTH
            )
            ids += encoded(text.removesuffix(" ") if order else text)
            if order and text.endswith(" "):
                openings.append(order.space(len(ids)))
            ids, text = ids + [-1] * size, ""
    return Template(np.array(ids + encoded(text + pattern[end:])), openings)


def for_infill(infill: Text, tokenizer: Tokenizer | None, spec: ModelSpec, length: int) -> Template:
    if isinstance(infill, str):
        template = _with_gaps(infill, needed(tokenizer))
    else:
        template = Template(ids_of(infill, tokenizer))
    size, gaps = len(template.ids), template.ids == -1
    spec.vocabulary.check(template.ids[~gaps])
    require(gaps.any(), "There is no gap to fill. Mark N tokens with {N} in text, or each with -1.")
    require(size <= length, f"The text and its gaps take {size} tokens; a row has {length}.")
    require(
        not spec.objective.left_to_right or gaps[gaps.argmax() :].all(),
        f"{spec.objective.name} writes left to right and cannot infill. Use a prompt.",
    )
    return template


def for_each(items: Iterable[Any], name: str, function: Callable[[Any], Value]) -> list[Value]:
    """An error says which of the list it is about."""
    require(not isinstance(items, str), f"Give a list of {name.lower()}s, not one text.")
    results: list[Value] = []
    try:
        results.extend(map(function, items))
    except UserError as error:
        raise UserError(f"{name} {len(results) + 1:,}: {error}") from error
    require(results, f"The list of {name.lower()}s is empty.")
    return results


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt)


def given_ids(prompt: Prompt, tokenizer: Tokenizer | None, layout: str | None) -> Row:
    """What precedes a response, for a model whose training pairs had this layout, if any."""
    if is_chat(prompt):
        prompt = chat.messages_of({chat.KEY: list(prompt)}, "The prompt")
        require(layout or needed(tokenizer).chat_template, "This model has no chat template.")
        layout = layout or "chat"
    elif not (layout and isinstance(prompt, str)):
        return ids_of(cast(Text, prompt), tokenizer)
    text = pairs.prompt_text(cast(Any, prompt), tokenizer, str(layout), "The prompt")
    return pairs.given_ids(_encode(text, needed(tokenizer)), needed(tokenizer), str(layout))


def for_prompt(
    prompt: Prompt, tokenizer: Tokenizer | None, spec: ModelSpec, length: int, layout: str | None
) -> Template:
    order = alphabetical(needed(tokenizer)) if isinstance(prompt, str) and not layout else None
    spaced = bool(order) and str(prompt).endswith(" ")
    ids = given_ids(prompt[:-1] if spaced else prompt, tokenizer, layout)
    spec.vocabulary.check(ids)
    require(
        len(ids) < length,
        f"The prompt takes {len(ids)} of the row's {length} tokens and leaves none to write. "
        "Shorten it.",
    )
    opening = order and (order.space(len(ids)) if spaced else order.last_word(ids.tolist()))
    return Template(ids[: opening.start], [opening]) if opening else Template(ids)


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


def draw_lengths(batch: Batch, lengths: Sequence[int]) -> Positions:
    """The real positions of rows whose lengths are drawn from those that leave room to end."""
    places, choices = (
        jnp.arange(size := batch.tokens.shape[1]),
        jnp.minimum(np.array(lengths), size),
    )
    given = jnp.max(~batch.scored * (places + 1), 1, keepdims=True)
    short = (choices <= given).sum(1)
    u = randomness.uniform(randomness.fold(batch.keys, 2**31 - 2))
    chosen = jnp.append(choices, size)[short + jnp.int32(u * (len(choices) - short))]
    return places < chosen[:, None]


def until_end(row: Row, start: int, tokenizer: Tokenizer) -> Row:
    """The row up to the first end of a text from `start` on."""
    ends = np.flatnonzero((row[start:] == tokenizer.eos_id) | (row[start:] == tokenizer.end_id))
    return row[: start + ends[0]] if len(ends) else row
