"""Prompts with responses: read from records, dealt to the splits, and laid out in rows.

A prepared corpus holds a pair as two documents. Its row is BOS, the prompt, EOS, the response, and
then EOS to the end. A chat template marks the prompt's end itself, so no EOS follows it.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from langflow_jax.data import chat
from langflow_jax.data.config import DataConfig
from langflow_jax.data.packing import Stream, extent
from langflow_jax.data.readers import text_of
from langflow_jax.data.rows import Batch, Indices, Rows, Spans, chunks
from langflow_jax.data.splitting import HELDOUT, TRAIN, Passage, all_to, text_hash
from langflow_jax.data.tokenizer import Ids, Tokenizer
from langflow_jax.errors import require
from langflow_jax.io import storage

log = logging.getLogger(__name__)

Prompt = str | chat.Messages

FEW = 2000
"""Pairs. Of fewer, one prompt is held out even if the share would give none."""


class Pair(NamedTuple):
    prompt: Prompt
    response: str
    where: str


def keys(config: DataConfig) -> tuple[str, ...]:
    """Those of a record that are read."""
    return (chat.KEY,) if config.prompt == chat.KEY else (*config.prompt.split("+"), config.field)


def value_of(record: Any, key: str, where: str) -> str:
    """Text, or a whole number as a table would have it."""
    value = record.get(key) if isinstance(record, dict) else None
    require(type(value) is not float, f"{where}: {key!r} holds {value!r:.40}. Put it in quotes.")
    return str(value) if type(value) is int else text_of(record, key, where)


def prompt_of(record: Any, key: str, where: str) -> str:
    """`a+b` puts those of the two that are not empty on lines of their own."""
    parts = [value_of(record, name, where) for name in key.split("+")]
    require(
        key != "instruction" or not record.get("input"),
        f"{where}: the instruction has an input too. Name both, as instruction+input.",
    )
    return "\n".join(filter(None, parts))


def of_record(record: Any, where: str, config: DataConfig) -> list[Pair]:
    """A conversation gives a pair for each of the assistant's turns."""
    if config.prompt != chat.KEY:
        prompt = prompt_of(record, config.prompt, where)
        return [Pair(prompt, value_of(record, config.field, where), where)]
    messages = chat.messages_of(record, where)
    turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    require(turns, f"{where}: no message after the first has the role 'assistant'. Remove it.")
    return [Pair(messages[:i], messages[i]["content"], where) for i in turns]


def prompt_text(prompt: Prompt, tokenizer: Tokenizer | None, packing: str, where: str) -> str:
    if packing == "chat":
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return chat.prompt_text(messages, tokenizer, where)
    require(isinstance(prompt, str), f"{where}: this model was not trained on chats. Give text.")
    return str(prompt)


def passages(
    dealt: Iterable[tuple[str, Pair]], tokenizer: Tokenizer | None, packing: str
) -> Iterator[Passage]:
    for split, (prompt, response, where) in dealt:
        text = prompt_text(prompt, tokenizer, packing, where)
        yield from all_to(split, [(text, True), (response, True)])


def hold_out(pairs: Iterator[Pair], share: float) -> Iterator[tuple[str, Pair]]:
    """By the prompt alone, or by a conversation's opening, so that none is on both sides."""

    def draw(pair: Pair) -> float:
        if not isinstance(prompt := pair.prompt, str):
            opening = itertools.takewhile(lambda x: x["role"] != "assistant", prompt[1:])
            prompt = "\n".join(message["content"] for message in (prompt[0], *opening))
        return text_hash(prompt) / 2**64

    if len(head := list(itertools.islice(pairs, FEW))) < FEW and (draws := set(map(draw, head))):
        share = min(max(share, math.nextafter(min(draws), 1)), max(draws))
    return ((HELDOUT if draw(x) < share else TRAIN, x) for x in itertools.chain(head, pairs))


def given_ids(prompt: Ids, tokenizer: Tokenizer, packing: str) -> Ids:
    """What stands before a response."""
    end = [tokenizer.end_id] * (packing == "pairs")
    return np.array([tokenizer.bos_id, *prompt, *end], np.int32)


def response_spans(sizes: Spans, length: int) -> Spans:
    """From the sizes of the given part and of the response. Its first EOS is a part of it."""
    return np.minimum(sizes.cumsum(1) + np.arange(2), length)


def pack(stream: Stream, tokenizer: Tokenizer, length: int, packing: str) -> Rows:
    """A row for each pair that fits. No pair is cut."""
    count, added = len(stream.ends) // 2, len(given_ids(np.empty(0, int), tokenizer, packing))
    parts = (extent(stream, np.r_[chunk])[1][0] for chunk in chunks(2 * count, 4))
    sizes = np.concatenate([part.astype(np.int32) for part in parts]).reshape(count, 2)
    sizes[:, 0] += added
    needed = np.maximum(sizes.sum(1), sizes[:, 0] + 1)
    kept, name = np.flatnonzero(needed <= length), "{data} ({split})".format(**stream.protocol)
    remedy = f"A data.length of {needed.max():,} would hold them all."
    require(len(kept), f"No pair of {name} fits in a row of {length:,} tokens. {remedy}")
    if dropped := count - len(kept):
        log.warning(
            f"Leaving out {dropped:,} of the {count:,} pairs of {name}, which do not fit in a row "
            f"of {length:,} tokens. {remedy}"
        )

    if empty := int((sizes[kept, 1] == 0).sum()):
        log.warning(f"{empty:,} of the {len(kept):,} responses of {name} are empty.")

    def take(indices: Indices) -> Batch:
        (starts, _), _ = extent(stream, (2 * kept[indices, None] + np.arange(2)).ravel())
        (prompt, response), place = starts.reshape(-1, 2).T[..., None], np.arange(length)
        start, end = sizes[kept[indices]].cumsum(1).T[..., None]
        source = np.where(place < start, prompt + place - 1, response + place - start)
        text = (place <= start - added) | ((place >= start) & (place < end))
        rows = np.where(text, stream.tokens.take(source, mode="clip"), np.int64(tokenizer.end_id))
        rows[:, 0] = tokenizer.bos_id
        return rows, None

    def responses(indices: Indices) -> Spans:
        return response_spans(sizes[kept[indices]], length)

    protocol = {key: x for key, x in stream.protocol.items() if key != "separator"}
    protocol |= {"tokenizer": tokenizer.name, "packing": packing, "length": length}
    protocol |= {"dropped_pairs": dropped, "empty_responses": empty}
    fingerprint = storage.digest([stream.fingerprint, tokenizer.fingerprint, packing, length])
    return Rows(len(kept), length, False, fingerprint, protocol, take, responses=responses)
