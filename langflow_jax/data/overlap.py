"""A compact sketch of training rows, which tells how much of any other rows they contain.

Text is compared in windows of about ten words, without the tokens that packing adds and those of
white space. The sketch keeps the windows whose hash is low, which are the same in any text.
"""

import dataclasses
import functools
import io
from collections.abc import Iterator

import numpy as np
from etils import epath
from jaxtyping import Int, UInt64

from langflow_jax import storage
from langflow_jax.data.rows import Rows
from langflow_jax.data.tokenizer import Ids, Tokenizer
from langflow_jax.errors import UserError

Hashes = UInt64[np.ndarray, " windows"]

SIZE = 1 << 19
"""About how many windows a sketch keeps."""
_BASE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class Sketch:
    hashes: Hashes
    """In order."""
    highest: int
    """Every window whose hash is at most this is among them."""
    window: int
    chance: float
    """The share of the windows that recur. By Good and Turing, new text overlaps about as much."""

    @classmethod
    def of(cls, rows: Rows, tokenizer: Tokenizer | None, vocab_size: int) -> "Sketch":
        window = 48 if vocab_size <= 512 else 24 if vocab_size <= 8192 else 12
        highest = (2**64 - 1) * SIZE // max(len(rows) * rows.length, SIZE)
        hashes, counts = _count(rows, tokenizer, window, highest)
        return cls(hashes, highest, window, float(counts[counts > 1].sum() / max(counts.sum(), 1)))

    def overlap(self, rows: Rows, tokenizer: Tokenizer | None) -> float | None:
        """The share of their windows that it holds. None if they have none that it would keep."""
        hashes, counts = _count(rows, tokenizer, self.window, self.highest)
        found = np.isin(hashes, self.hashes, assume_unique=True)
        return float(counts[found].sum() / counts.sum()) if len(hashes) else None

    def joined(self, other: "Sketch | None") -> "Sketch":
        """That of both texts."""
        if other is None or other.window != self.window:
            return self
        highest, hashes = min(self.highest, other.highest), np.union1d(self.hashes, other.hashes)
        return dataclasses.replace(self, hashes=hashes[hashes <= highest], highest=highest)

    def save(self, path: epath.Path) -> None:
        fields: dict = vars(self) | {"highest": np.uint64(self.highest)}
        np.savez(content := io.BytesIO(), **fields)
        storage.write_bytes(path, content.getvalue())

    @classmethod
    def load(cls, path: epath.Path) -> "Sketch":
        try:
            saved = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
            return cls(saved["hashes"], *(saved[x].item() for x in ("highest", "window", "chance")))
        except Exception as error:  # NumPy and zipfile raise many types for a damaged file
            raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Of the base and of its inverse, modulo 2⁶⁴."""
    up, down = (np.full(1 << bits, x, np.uint64).cumprod() for x in (_BASE, pow(_BASE, -1, 2**64)))
    return up, down * np.uint64(_BASE**2 % 2**64)


def span_hashes(tokens: Ids, starts: Ids | slice, ends: Ids | slice) -> Hashes:
    """Σⱼ (tⱼ + 1)·bʲ⁺² over the tokens t of each span, from differences of one running sum."""
    up, down = _powers(len(tokens).bit_length())
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * up[: len(tokens)], out=sums[1:])
    return (sums[ends] - sums[starts]) * down[starts]


def _windows(rows: Rows, tokenizer: Tokenizer | None, window: int) -> Iterator[Hashes]:
    """They run on from one packed row into the next. Any other short row is one window."""
    blanks = (
        [ids for ids in tokenizer.encode(_blanks(tokenizer)) if len(ids) == 1] if tokenizer else []
    )
    skipped = [*(tokenizer.special_ids if tokenizer else ()), *(ids[0] for ids in blanks)]
    packed = rows.protocol["packing"] in ("wrapped", "unwrapped")
    order = np.argsort(rows.labels(np.arange(len(rows))), kind="stable") if rows.labels else None
    stream = np.empty(0, np.int32)
    for tokens, mask in rows.batches(order):
        kept = np.ones(tokens.shape, bool) if mask is None else mask.copy()
        for token in skipped:
            kept &= tokens != token
        if packed:
            stream = np.concatenate([stream[1 - window :], tokens[kept]])
            yield span_hashes(stream, slice(max(len(stream) + 1 - window, 0)), slice(window, None))
        else:
            sizes = kept.sum(1)
            ends = np.repeat(sizes.cumsum(), sizes)
            left = ends - np.arange(len(ends))
            starts = np.flatnonzero((left >= window) | (left == np.repeat(sizes, sizes)))
            yield span_hashes(tokens[kept], starts, np.minimum(starts + window, ends[starts]))


def _blanks(tokenizer: Tokenizer) -> list[str]:
    return [" "] if tokenizer.kind == "text8" else [" ", "\n", "\n\n"]


def _count(
    rows: Rows, tokenizer: Tokenizer | None, window: int, highest: int
) -> tuple[Hashes, Int[np.ndarray, " windows"]]:
    """The distinct low hashes, and how often each occurs."""
    low = (hashes[hashes <= np.uint64(highest)] for hashes in _windows(rows, tokenizer, window))
    hashes, counts = map(np.concatenate, zip(*(np.unique_counts(x) for x in low), strict=True))
    distinct, places = np.unique(hashes, return_inverse=True)
    return distinct, np.bincount(places, counts, len(distinct))
