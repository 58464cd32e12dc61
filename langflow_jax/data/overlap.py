"""A compact sketch of training rows, which tells how much of any other rows they contain.

Text is compared in two ways, without its spaces, BOS or EOS. Windows of about ten words find it
however it is wrapped or cut. Whole lines, documents and rows find short ones in any order. The
sketch keeps those of both kinds whose hash is low, which are the same in any text.
For pairs the two kinds are whole pairs, and prompts.
"""

import dataclasses
import functools
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, Int, UInt64

from langflow_jax.data.rows import Rows, chunks
from langflow_jax.data.tokenizer import Ids, Tokenizer
from langflow_jax.errors import UserError
from langflow_jax.io import storage

Hashes = UInt64[np.ndarray, " spans"]
Shares = Float[np.ndarray, " 2"]
"""Of the text, as judged by windows and by lines."""

SIZE = 1 << 19
"""About how many windows a sketch keeps."""
LONGEST_LINE = 1 << 12
"""Tokens. Windows are enough to find a longer one."""
_BASE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class Sketch:
    hashes: Hashes
    """In order."""
    highest: int
    """Every window and line whose hash is at most this is among them."""
    window: int
    chance: Shares
    """What it would hold of independent text from the same source."""
    complete: bool = True
    """False if the model was also trained on text that it does not hold."""

    @classmethod
    def of(cls, rows: Rows, tokenizer: Tokenizer | None, vocab_size: int) -> "Sketch":
        window = 48 if vocab_size <= 512 else 24 if vocab_size <= 8192 else 12
        highest = (
            (2**64 - 1) * SIZE // max(len(rows) * (1 if rows.responses else rows.length), SIZE)
        )
        kinds = _sample(rows, tokenizer, window, highest)
        hashes = np.union1d(*(kind.hashes for kind in kinds))
        chance = np.array([kind.chance() for kind in kinds])
        return cls(hashes, highest, window, chance, complete=not rows.responses)

    def shares(self, rows: Rows, tokenizer: Tokenizer | None) -> Shares:
        """How much of them it holds. NaN where they have too little of what it would keep."""

        def share(kind: _Spans) -> float:
            enough = kind.counts.sum() >= (1 if self.highest >= 2**63 else 16)
            return kind.share(np.isin(kind.hashes, self.hashes)) if enough else np.nan

        return np.array(list(map(share, _sample(rows, tokenizer, self.window, self.highest))))

    def overlap(self, rows: Rows, tokenizer: Tokenizer | None) -> float | None:
        """The share of their text that it holds. None if it finds none, but may miss some."""
        shares = self.shares(rows, tokenizer)
        found = float(np.nan_to_num(shares).max())
        return found if found or (self.complete and not np.isnan(shares[0])) else None

    def joined(self, other: "Sketch | None") -> "Sketch":
        """That of both texts, of which the other may be unknown."""
        if other is None or other.window != self.window:
            return dataclasses.replace(self, complete=False)
        highest, hashes = min(self.highest, other.highest), np.union1d(self.hashes, other.hashes)
        complete = self.complete and other.complete
        return Sketch(hashes[hashes <= highest], highest, self.window, self.chance, complete)

    def save(self, path: epath.Path) -> None:
        fields: dict = vars(self) | {"highest": np.uint64(self.highest)}
        np.savez(content := io.BytesIO(), **fields)
        storage.write_bytes(path, content.getvalue())

    @classmethod
    def load(cls, path: epath.Path) -> "Sketch":
        try:
            saved = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
            return cls(**{name: x if x.ndim else x.item() for name, x in saved.items()})
        except Exception as error:  # NumPy and zipfile raise many types for a damaged file
            raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


class _Spans(NamedTuple):
    """Distinct windows or lines."""

    hashes: Hashes
    counts: Int[np.ndarray, " spans"]
    weights: Float[np.ndarray, " spans"]
    """How much text all the copies of each stand for. Negative if a match would prove nothing."""

    def share(self, chosen: np.ndarray) -> float:
        return float(self.weights[chosen].clip(0).sum() / max(np.abs(self.weights).sum(), 1))

    def chance(self) -> float:
        """By Good and Turing, fresh text recurs as much as the text does within itself.

        But chance gives smoothly falling counts. A peak at 2, 3 or 4 comes from copied files.
        """
        mass = [self.share(self.counts == count) for count in range(6)]
        few = sum(min(mass[count], 2 * (mass[count - 1] + mass[count + 1])) for count in (2, 3, 4))
        return few + self.share(self.counts > 4)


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


def window_hashes(tokens: Ids, window: int) -> Hashes:
    return span_hashes(tokens, slice(max(len(tokens) + 1 - window, 0)), slice(window, None))


def _text(rows: Rows, tokenizer: Tokenizer | None) -> Iterator[tuple[Ids, Ids]]:
    """The tokens that count, a batch at a time, and how many of them precede each line's end."""

    def ids(*texts: str) -> list[int]:
        return [x[0] for x in tokenizer.encode(texts) if len(x) == 1] if tokenizer else []

    spaces, breaks = ids(" "), list(tokenizer.special_ids if tokenizer else ())
    breaks += ids("\n", "\n\n") if tokenizer and tokenizer.kind != "text8" else []
    packing = rows.protocol["packing"]
    order = np.argsort(rows.labels(np.arange(len(rows))), kind="stable") if rows.labels else None
    for tokens, mask in rows.batches(order):
        tokens = tokens[:, 1:-1] if packing == "wrapped" else tokens
        ends = np.zeros(tokens.shape, bool) if mask is None else ~mask
        for token in breaks:
            ends |= tokens == token
        kept = ~ends & (tokens != spaces[0]) if spaces else ~ends
        ends[:, -1] |= packing not in ("wrapped", "unwrapped")
        yield tokens[kept], kept.cumsum()[ends.ravel()]


def _sample(
    rows: Rows, tokenizer: Tokenizer | None, window: int, highest: int
) -> tuple[_Spans, _Spans]:
    """The windows and the lines whose hash is low."""
    if rows.responses:
        return _of_pairs(rows, np.uint64(highest))
    # In text, a line of a few words is as likely to be a phrase as a copy.
    shortest, top = window // 3 if tokenizer else 1, np.uint64(highest)
    windows, lines, sizes = [], [], []
    tail = line = np.empty(0, np.int32)
    for tokens, ends in _text(rows, tokenizer):
        hashes = window_hashes(tail := np.concatenate([tail[1 - window :], tokens]), window)
        windows.append(hashes[hashes <= top])
        cuts = np.unique(np.r_[0, len(line) + ends])
        hashes = span_hashes(line := np.concatenate([line, tokens]), cuts[:-1], cuts[1:])
        low = (hashes <= top) & (np.diff(cuts) <= LONGEST_LINE)
        lines.append(hashes[low])
        sizes.append(np.diff(cuts)[low])
        line = line[cuts[-1] :][-LONGEST_LINE - 1 :]

    size = np.concatenate(sizes)
    return _distinct(windows), _distinct(lines, np.where(size < shortest, -size, size))


def _of_pairs(rows: Rows, top: np.uint64) -> tuple[_Spans, _Spans]:
    """The whole pairs and the prompts whose hash is low."""
    assert rows.responses
    wholes: list[Hashes] = []
    prompts: list[Hashes] = []
    for chunk in chunks(len(rows), rows.length):
        tokens, _ = rows.read(indices := np.r_[chunk])
        starts = np.arange(len(tokens)) * rows.length
        for found, ends in zip((prompts, wholes), rows.responses(indices).T, strict=True):
            hashes = span_hashes(tokens.ravel(), starts, starts + ends)
            found.append(hashes[hashes <= top])
    return _distinct(wholes), _distinct(prompts)


def _distinct(hashes: list[Hashes], weights: np.ndarray | None = None) -> _Spans:
    found, _, places, counts = np.unique_all(np.concatenate(hashes))
    return _Spans(found, counts, np.bincount(places, weights, len(found)))
