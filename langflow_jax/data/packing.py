"""Cuts a stream of tokens into rows, when they are read and at any length."""

import bisect
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from langflow_jax.data.rows import Batch, Indices, Rows, chunks
from langflow_jax.data.tokenizer import Ids, Tokenizer
from langflow_jax.errors import UserError
from langflow_jax.io import storage

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stream:
    """The documents of one split, end to end."""

    tokens: Ids
    ends: Int[np.ndarray, "documents 2"]
    """Where each document ends, in tokens and in UTF-8 bytes."""
    separator: bool
    """Whether each document's last token is an added EOS."""
    fingerprint: str
    protocol: dict[str, Any]


class _Cut(NamedTuple):
    rows: int
    take: Callable[[Indices], Batch]
    dropped_tokens: int
    bytes_per_token: float


def pack(stream: Stream, tokenizer: Tokenizer, length: int, packing: str) -> Rows:
    count, take, dropped, bytes_per_token = (
        _padded(stream, tokenizer, length)
        if packing == "padded"
        else _packed(stream, tokenizer, length, wrapped=packing == "wrapped")
    )
    protocol: dict[str, Any] = stream.protocol | {
        "tokenizer": tokenizer.name,
        "packing": packing,
        "separator": stream.separator and packing != "padded",
        "length": length,
        "dropped_tokens": dropped,
    }
    fingerprint = storage.digest([stream.fingerprint, tokenizer.fingerprint, packing, length])
    return Rows(count, length, packing == "padded", fingerprint, protocol, take, bytes_per_token)


def _packed(stream: Stream, tokenizer: Tokenizer, length: int, wrapped: bool) -> _Cut:
    """Consecutive pieces of the stream; what is left after the last is dropped."""
    width = length - 2 * wrapped
    count, dropped = divmod(len(stream.tokens), width)
    if not count:
        remedy = "Add text, lower data.length, or change data.heldout_share."
        if stream.protocol["split"] == "all":  # it is being scored, at the model's length
            remedy = "Add text, or score it with --texts or --packing padded."
        raise UserError(
            f"The split '{stream.protocol['split']}' of {stream.protocol['data']} has "
            f"{len(stream.tokens):,} tokens, too few for one row of {length}. {remedy}"
        )
    pieces = stream.tokens[: count * width].reshape(count, width)

    def take(indices: Indices) -> Batch:
        rows = np.empty((len(indices), length), np.int32)
        rows[:, 0], rows[:, -1] = tokenizer.bos_id, tokenizer.eos_id
        rows[:, int(wrapped) : wrapped + width] = pieces[indices]
        return rows, None

    # Only the document that the last row cuts short has its bytes counted pro rata.
    cut_short = bisect.bisect_left(stream.ends[:, 0], count * width)
    (start, before), (size, text) = extent(stream, np.array(cut_short))
    kept = before + text * min(1, (count * width - start) / max(size, 1))
    return _Cut(count, take, dropped, float(kept / (count * length)))


def _padded(stream: Stream, tokenizer: Tokenizer, length: int) -> _Cut:
    """One document a row, between BOS and SEP; its tokens past the row's end are dropped."""
    width, count = length - 2, len(stream.ends)
    pad_id = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id

    def take(indices: Indices) -> Batch:
        (starts, _), (sizes, _) = extent(stream, indices)
        place = np.arange(length) - 1
        kept = np.minimum(sizes, width)[:, None]
        text = stream.tokens.take(starts[:, None] + place, mode="clip").astype(np.int32)
        cases = [place < 0, place < kept, place == kept]
        return np.select(cases, [tokenizer.bos_id, text, tokenizer.end_id], pad_id), place <= kept

    dropped, positions, text_bytes = 0, 0, 0.0
    for chunk in chunks(count, 4):
        _, (sizes, texts) = extent(stream, np.r_[chunk])
        kept = np.minimum(sizes, width)
        dropped += int((sizes - kept).sum())
        positions += int((kept + 2).sum())
        text_bytes += float((texts * kept / np.maximum(sizes, 1)).sum())
    if dropped > len(stream.tokens) / 5:
        log.warning(
            f"Padded rows of {length} tokens drop {dropped / len(stream.tokens):.0%} of "
            f"{stream.protocol.get('data')}, where its documents are longer."
        )
    return _Cut(count, take, dropped, text_bytes / positions)


def extent(stream: Stream, documents: Indices) -> tuple[np.ndarray, np.ndarray]:
    """Where documents start and how long they are without EOS, each as (tokens, bytes)."""
    starts = np.where(documents[..., None] > 0, stream.ends[documents - 1], 0)
    return starts.T, (stream.ends[documents] - starts - [stream.separator, 0]).T
