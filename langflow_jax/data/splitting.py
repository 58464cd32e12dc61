"""Cuts documents into passages and deals them to the training and held-out splits."""

import dataclasses
import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from zlib import crc32

from langflow_jax.data.readers import Part

TRAIN, HELDOUT = "train", "heldout"

PASSAGE_SIZE = 1 << 20
"""Characters. Longer documents are tokenised in several passages, to bound memory."""
LOOKAHEAD = 1 << 24
"""Characters read ahead, to learn whether a corpus is too small to fill both splits."""
TOO_LITTLE = 64
"""Characters. A split with fewer would not fill even a short row."""

# A single space between words is where a cut changes no token.
_UP_TO_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class Passage(NamedTuple):
    split: str
    text: str
    last: bool
    """Whether a document ends here."""


@dataclasses.dataclass(frozen=True)
class Text:
    """Everything that goes into one prepared corpus."""

    identity: Any
    """JSON that changes whenever the passages do."""
    protocol: dict[str, str]
    """What a figure should say about this text."""
    splits: dict[str, str]
    """For each split that is present, how it was chosen."""
    read: Callable[[], Iterator[Passage]]
    about: dict[str, Any]
    """For the manifest: the `revision`, and any files that are read, and with which settings."""


def cut(parts: Iterable[Part], size: int) -> Iterator[Part]:
    """Parts of at most `size` characters, which depend on the text and not on how it arrived."""
    held: list[str] = []
    characters = 0
    for part, last in parts:
        if last and not held and len(part) <= size:
            yield part, True
            continue
        held.append(part)
        characters += len(part)
        if characters <= size and not last:
            continue
        text, start = "".join(held), 0
        while len(text) - start > size:
            gap = _UP_TO_LAST_GAP.match(text, start, start + size)
            end = gap.end() if gap else start + size
            yield text[start:end], False
            start = end
        if last:
            yield text[start:], True
        held, characters = ([], 0) if last else ([text[start:]], len(text) - start)


def all_to(split: str, parts: Iterable[Part]) -> Iterator[Passage]:
    return (Passage(split, text, last) for text, last in cut(parts, PASSAGE_SIZE))


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8])


class Rule(NamedTuple):
    """Decides a text's side from that text alone, so that its copies fall on the same one.

    A short document goes whole, by its hash. A long one is cut into stretches where the text says
    so, and one in every 1/share is held out, which is steadier than a draw for each. Now and then,
    again where the text says so, the count starts afresh. So an edit moves only the stretches that
    closely follow it, and adding to the end moves none.
    """

    share: float
    least: int = 1024
    """Characters in a stretch, which runs on to a line's or sentence's end: a third more."""
    whole: int = 8192
    """Characters in the longest document that goes whole."""

    steady: bool = True
    """False draws for each stretch, so that a larger share takes all that a smaller one does."""

    def side(self, phase: float) -> str:
        return HELDOUT if phase < self.share else TRAIN

    def stretches(self, text: str, phase: float, safe: int) -> list[tuple[int, float]]:
        """Where each after the first starts, and its phase, until one starts at or past `safe`."""
        share, least, spacing = self.share, self.least, self.least // 4
        afresh, length = share if self.steady else 1.0, len(text)
        start, found = 0, []
        while start < safe:
            first, most, mark = start + least, start + 4 * least, "\n"
            if (previous := text.rfind(mark, start, first)) < 0:
                previous = text.rfind(mark := ".", start, first)
            while previous >= 0 and (at := text.find(mark, previous + 1, most)) >= 0:
                # The odds follow the line's length, so that short lines make no shorter stretches.
                size = at - previous
                if (size >= spacing or crc32(text[at - 16 : at].encode()) % spacing < size) and (
                    mark == "\n" or text[at + 1 : at + 2] == " "
                ):
                    start = at + 1
                    break
                previous = at
            else:
                gap = text.find(" ", first if previous < 0 else most - spacing, most)
                start = gap if gap >= 0 else most
            if start >= length:
                break
            # Every eighth character tells texts apart, and is far quicker to hash.
            draw = crc32(text[start - least : start : 8].encode()) / 2.0**32
            phase = draw / afresh if draw < afresh else (phase + share) % 1.0
            found.append((start, phase))
        return found

    def deal(self, parts: Iterable[Part]) -> Iterator[Passage]:
        """Each document, with an end wherever it changes sides."""
        held, phase, share = "", None, self.share
        for part, last in parts:
            text, begun, start = held + part, 0, 0
            if phase is None and len(text) <= self.whole:
                held = "" if last else text
                if last:
                    yield Passage(self.side(text_hash(text) / 2**64), text, True)
                continue
            phase = text_hash(text[: self.least]) / 2**64 if phase is None else phase
            side = self.side(phase)
            # A stretch may end up to 4·least on, so the text after this waits for the next part.
            safe = len(text) if last else len(text) - 4 * self.least - 1
            stretches = self.stretches(text, phase, safe)
            for start, phase in stretches:
                if (phase < share) != (side == HELDOUT):
                    yield Passage(side, text[begun:start], True)
                    side, begun = self.side(phase), start
            yield Passage(side, text[begun : None if last else start], last)
            held, phase = ("", None) if last else (text[start:], phase)


def hold_out(parts: Iterable[Part], share: float) -> Iterator[Passage]:
    """Holds out about `share` of the text, by `Rule`."""
    passages, head = Rule(share).deal(parts), []
    sizes = {TRAIN: 0, HELDOUT: 0}
    for passage in passages:
        head.append(passage)
        sizes[passage.split] += len(passage.text)
        if min(sizes.values()) >= TOO_LITTLE or sum(sizes.values()) + 32 * len(head) > LOOKAHEAD:
            break
    else:
        head = _too_small(head, share, TRAIN if sizes[TRAIN] >= TOO_LITTLE else None)
    for split, own in itertools.groupby(itertools.chain(head, passages), operator.itemgetter(0)):
        yield from all_to(split, map(operator.itemgetter(1, 2), own))


def _too_small(passages: list[Passage], share: float, again: str | None) -> list[Passage]:
    """Deals one split again, or both, in shorter stretches and if need be at a larger share.

    That only adds to what the rule holds out. So as such a corpus grows, held-out text may come to
    be trained on, but training text is never held out.
    """
    kept = [passage for passage in passages if again and passage.split != again]
    parts = [(text, last) for split, text, last in passages if again in (None, split)]
    total = sum(len(text) for text, _ in parts)
    while 0 < share * total < 1:  # which would most likely give nothing
        share *= 1.25
    while True:
        dealt = list(Rule(share, least=48, whole=512, steady=False).deal(parts))
        size = sum(len(text) for split, text, _ in dealt if split == HELDOUT)
        if size >= min(2 * TOO_LITTLE, total / 4) or share > 0.5:
            return kept + dealt
        share *= 1.25
