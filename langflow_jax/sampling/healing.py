"""Token healing: given text ends where the user stopped typing, which need not be a token's end.

`the ca` would end in a token that `the cat` does not have, and `the ` in a space that is a part of
the next token. So the last word is left open, and the model draws a spelling that begins with it.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from langflow_jax.data import Tokenizer
from langflow_jax.discrete import draws
from langflow_jax.models.base import Batch, Positions, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling.base import Sampler

if TYPE_CHECKING:
    from langflow_jax.spec import ModelSpec

LONGEST = 4
"""The most tokens of a word that are left open. Each costs a network call."""


class Opening(NamedTuple):
    """From `start`, a row holds the first j of `ids`, and then a token whose rank is in range j."""

    start: int
    ids: Sequence[int]
    ranges: Sequence[tuple[int, int]]


class Alphabetical:
    """The tokens in the order of their spellings, in which those with one beginning are a range."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.pieces, order = pieces, sorted(range(len(pieces)), key=pieces.__getitem__)
        self.sorted, self.ranks = [pieces[token] for token in order], np.int32(np.argsort(order))

    def beginning(self, text: str) -> tuple[int, int]:
        low, high = (bisect.bisect_left(self.sorted, x) for x in (text, text + "\U0010ffff"))
        return low, high

    def space(self, start: int) -> Opening:
        return Opening(start, [0], [self.beginning(" ")])

    def last_word(self, ids: Sequence[int]) -> Opening | None:
        """That of a row's end, from the first token that a longer one could replace."""
        found, text = None, ""
        ranges: list[tuple[int, int]] = []
        for start in range(len(ids) - 1, max(len(ids) - LONGEST - 1, 0), -1):
            text = self.pieces[ids[start]] + text
            ranges = [(span := self.beginning(text)), *ranges]
            if span[1] - span[0] > (len(ranges) == 1):
                found = Opening(start, ids[start:], ranges)
            if text.startswith(" "):
                break
        return found


@functools.lru_cache(maxsize=4)
def alphabetical(tokenizer: Tokenizer) -> Alphabetical | None:
    """None for a tokenizer in which no token begins another."""
    return Alphabetical(pieces) if (pieces := tokenizer.pieces()) else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _choose(
    spec: ModelSpec,
    sharpening: tuple,
    seeds: Int[Array, " 2"],
    ranks: Int[Array, " vocabulary"],
    weights: Weights,
    numbers: Int[Array, " batch"],
    tokens: Tokens,
    given: Positions,
    start: Int[Array, " batch"],
    ids: Int[Array, "batch longest"],
    ranges: Int[Array, "batch longest 2"],
) -> tuple[Array, Array]:
    """How many of `ids` each row keeps, and its next token, by the probability of them all."""
    model = spec.bind(spec.for_inference(weights), given=given)
    keys = randomness.row_keys(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), numbers)
    batch, so_far, options = Batch(tokens, None, keys, given), jnp.zeros((len(keys), 1)), []
    for j in range(ids.shape[1]):
        logits = model.guess(batch, start + j)[:, : len(ranks)]
        log_p = jax.nn.log_softmax(jnp.broadcast_to(logits, (len(keys), len(ranks))))
        fitting = (ranges[:, j, :1] <= ranks) & (ranks < ranges[:, j, 1:])
        options.append(jnp.where(fitting, so_far + jnp.maximum(log_p, -1e4), draws.NEVER))
        so_far += jnp.take_along_axis(log_p, ids[:, j, None], 1)
        here = jnp.arange(tokens.shape[1]) == (start + j)[:, None]
        batch = batch._replace(tokens=jnp.where(here, ids[:, j, None], batch.tokens)).with_given(
            here
        )
    log_weights = draws.sharpen(jnp.concatenate(options, 1), *sharpening)
    chosen = draws.categorical(log_weights, randomness.fold(keys, 1))
    return sharding.replicate(jnp.divmod(chosen, len(ranks)))


def heal(
    runner: Runner[ModelSpec],
    sampler: Sampler,
    seed: int,
    order: Alphabetical,
    numbers: Int[np.ndarray, " rows"],
    rows: Int[np.ndarray, "rows length"],
    openings: Sequence[Sequence[Opening]],
) -> None:
    """Writes a spelling for each opening into the rows of the samples with these numbers."""
    usual = {"temperature": 1.0, "nucleus": 1.0, "top_k": 0}
    sharpening = tuple(getattr(sampler, name, value) for name, value in usual.items())
    for turn in range(max(map(len, openings))):
        now = [own[turn] if turn < len(own) else Opening(0, [], []) for own in openings]
        longest = max(len(opening.ids) for opening in now)
        ids, ranges = (np.zeros((len(now), longest, *x), np.int32) for x in [(), (2,)])
        for i, opening in enumerate(now):
            if size := len(opening.ids):
                ids[i, :size], ranges[i, :size] = opening.ids, opening.ranges
        starts = np.array([opening.start for opening in now], np.int32)
        inputs = np.uint32(numbers), np.maximum(rows, 0), rows >= 0, starts, ids, ranges
        seeds = np.array([seed, 2**31 + turn], np.uint32)
        choose = functools.partial(_choose, runner.spec, sharpening, seeds, order.ranks)
        size = runner.rows_at_once(len(rows), rows.shape[1], "sampling")
        batches = runner.batches(choose, functools.partial(_take, inputs), range(len(rows)), size)
        kept, last = map(np.concatenate, zip(*batches, strict=True))
        for row, opening, count, token in zip(rows, now, kept, last, strict=True):
            if opening.ranges:
                row[opening.start : opening.start + count + 1] = *opening.ids[:count], token


def _take(arrays: tuple, indices: np.ndarray) -> tuple:
    return tuple(array[indices] for array in arrays)
