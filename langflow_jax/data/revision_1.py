"""The held-out splits of release 0.1.0, which its runs need in order to resume on their own rows.

They depend on the corpus's size and order, so new runs use those of `splitting` and `arrays`.
"""

import bisect
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator

import numpy as np

from langflow_jax.data.readers import Part
from langflow_jax.data.rows import Indices, Rows, Tokens, chunks
from langflow_jax.data.splitting import HELDOUT, PASSAGE_SIZE, TRAIN, Passage, cut, text_hash

log = logging.getLogger(__name__)

LOOKAHEAD = 1 << 24
"""Characters read ahead, to learn whether a corpus is small."""


def hold_out(parts: Iterable[Part], share: float) -> Iterator[Passage]:
    """Holds out the documents, or the passages of long ones, whose hash is among the lowest."""
    parts = iter(parts)
    head, whole = _take(parts)
    characters = sum(len(text) for text, _ in head)
    size = min(max(int(share * characters / 2), 64), PASSAGE_SIZE) if whole else PASSAGE_SIZE
    pieces = cut(itertools.chain(head, parts), size)
    head, _ = _take(pieces)
    threshold = _threshold([text for text, _ in head], share, whole)
    passages = (
        Passage(HELDOUT if text_hash(text) < threshold else TRAIN, text, last)
        for text, last in itertools.chain(head, pieces)
    )
    for passage, following in itertools.pairwise(itertools.chain(passages, [None])):
        assert passage is not None
        leaves = not passage.last and following is not None and following.split != passage.split
        yield passage._replace(last=True) if leaves else passage


def _take(parts: Iterator[Part]) -> tuple[list[Part], bool]:
    """The first parts, and whether they are all there is."""
    head, room = [], LOOKAHEAD
    for part in parts:
        head.append(part)
        room -= max(len(part[0]), 32)
        if room < 0:
            break
    return head, room >= 0


def _threshold(texts: list[str], share: float, whole: bool) -> int:
    ranked = sorted((text_hash(text), len(text)) for text in texts) or [(0, 0)]
    totals = list(itertools.accumulate(length for _, length in ranked))
    highest = ranked[bisect.bisect_left(totals, share * totals[-1])][0] if whole else share * 2**64
    return min(max(int(highest), ranked[0][0]) + 1, ranked[-1][0])


def split_rows(rows: Rows, share: float) -> tuple[Rows, Rows]:
    """Holds out the last rows, apart from those that also stand among the earlier ones."""
    name = rows.protocol["data"]
    boundary = len(rows) - min(max(round(share * len(rows)), 1), len(rows) - 1)
    earlier, later = np.arange(boundary), np.arange(boundary, len(rows))
    hashes = np.concatenate(
        [_hashes(rows.read(np.r_[c])[0]) for c in chunks(len(rows), rows.length)]
    )
    repeated = np.isin(hashes[later], hashes[earlier])
    split = f"last {len(later)} rows"
    if repeated.all():
        # A toy distribution can have fewer outcomes than the file has rows.
        log.warning(f"Each of the {split} of {name}, which are held out, is a training row too.")
        split += ", all also in training"
    elif repeated.any():
        log.warning(
            f"{repeated.sum()} of the {split} of {name} repeat training rows and are unused. If "
            "common rows are meant to recur, name a held-out file with data.heldout_path."
        )
        split += f", less {repeated.sum()} also in training"
        later = later[~repeated]
    return _subset(rows, earlier, f"first {boundary} rows"), _subset(rows, later, split)


def _hashes(tokens: Tokens) -> np.ndarray:
    digests = (hashlib.sha256(row.tobytes()).digest()[:8] for row in tokens)
    return np.frombuffer(b"".join(digests), np.uint64)


def _subset(rows: Rows, chosen: Indices, split: str) -> Rows:
    return rows.subset(chosen, [int(chosen[0]), len(chosen)], split)
