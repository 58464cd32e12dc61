"""Token healing: given text ends where the user stopped typing, which need not be a token's end.

`the ca` would end in a token that `the cat` does not have, and `the ` in a space that is a part of
the next token. So the last word is left open, and the model draws a spelling that begins with it.
"""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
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
"""The most tokens of a word that are left open."""
OTHERS = 3
"""The most further ways to part that word. Each of their tokens costs a network call too."""
TRIED = 64
"""Endings, the commonest, with which the tokenizer is asked if it would ever part a word so."""

Ids = tuple[int, ...]
Ranks = tuple[int, int]


class Opening(NamedTuple):
    """From `start`, a row holds the ids of one spelling, and then a token with a rank in its range.

    Every beginning of a spelling is among them, and before it, if only with an empty range.
    """

    start: int
    spellings: dict[Ids, Ranks]


class Alphabetical:
    """The tokens in the order of their spellings, in which those with one beginning are a range."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[str]) -> None:
        self.tokenizer, self.pieces = tokenizer, pieces
        self.order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self.sorted, self.ranks = [pieces[x] for x in self.order], np.int32(np.argsort(self.order))
        self.spellings = functools.lru_cache(maxsize=2**16)(self._spellings)

    def beginning(self, text: str) -> Ranks:
        low, high = (bisect.bisect_left(self.sorted, x) for x in (text, text + "\U0010ffff"))
        return low, high

    def space(self, start: int) -> Opening:
        return Opening(start, {(): self.beginning(" ")})

    def last_word(self, ids: Sequence[int]) -> Opening | None:
        """That of a row's end, from the first token that the finished text might not have."""
        first = max(len(ids) - LONGEST, 1)
        starts = (i for i in range(first, len(ids)) if self.pieces[ids[i]].startswith(" "))
        found = self.spellings(tuple(ids[(start := max(starts, default=first)) :]))
        if sum(high - low for low, high in found.values()) < 2:
            return None
        columns = (len(set(column)) for column in zip(*found, strict=False))
        shared = len(list(itertools.takewhile(lambda kinds: kinds == 1, columns)))
        heads = (x[:size] for x in found for size in range(shared, len(x) + 1))
        return Opening(start + shared, {x[shared:]: found.get(x, (0, 0)) for x in heads})

    def _spellings(self, typed: Ids) -> dict[Ids, Ranks]:
        """Tokens for a part of the word, each with the tokens that begin with the rest.

        Most are the typed ones. But what follows can part a word elsewhere, as XLM-R's `e·lep`
        becomes `ele·phant`.
        """
        text, own = self._text(typed), [typed[:size] for size in range(len(typed))]
        cuts = set(range(1, len(text))) - {len(self._text(ids)) for ids in own}
        parted = (self._parted(text[:cut], text[cut:]) for cut in sorted(cuts, reverse=True))
        others = (ids for ids in parted if ids and len(ids) <= len(typed))
        heads = [*own, *itertools.islice(others, OTHERS)]
        ranges = {ids: self.beginning(text[len(self._text(ids)) :]) for ids in heads}
        return {ids: (low, high) for ids, (low, high) in ranges.items() if low < high}

    def _parted(self, head: str, rest: str) -> Ids | None:
        """The head's tokens, if the tokenizer can follow them with one that begins with `rest`."""
        if not (endings := heapq.nsmallest(TRIED, self.order[slice(*self.beginning(rest))])):
            return None
        before = "a" * head.startswith(" ")  # A text's first word may be given a space.
        words = [before, *(before + head + self.pieces[x] for x in endings)]
        lead, *encoded = self.tokenizer.encode(words)
        for ids, ending in zip(encoded, endings, strict=True):
            own = tuple(ids[len(lead) :].tolist())
            if own[-1:] == (ending,) and self._text(own[:-1]) == head:
                return own[:-1]
        return None

    def _text(self, ids: Ids) -> str:
        return "".join(self.pieces[x] for x in ids)


@functools.lru_cache(maxsize=4)
def alphabetical(tokenizer: Tokenizer) -> Alphabetical | None:
    """None for a tokenizer in which no token begins another."""
    return Alphabetical(tokenizer, pieces) if (pieces := tokenizer.pieces()) else None


class Choices(NamedTuple):
    """Each row's spellings, as arrays. Spare ones have an empty range."""

    ids: Int[Array, "batch spellings longest"]
    """With −1 after their end."""
    parent: Int[Array, "batch spellings"]
    """The spelling that is one token shorter, or −1."""
    ranges: Int[Array, "batch spellings 2"]


def _choices(openings: Sequence[Opening]) -> Choices:
    shape = len(openings), max(len(opening.spellings) for opening in openings)
    ids, parent = np.full((*shape, LONGEST + 1), -1, np.int32), np.full(shape, -1, np.int32)
    ranges = np.zeros((*shape, 2), np.int32)
    for row, (_, spellings) in enumerate(openings):
        for j, own in enumerate(spellings):
            ids[row, j, : len(own)], ranges[row, j] = own, spellings[own]
            parent[row, j] = list(spellings).index(own[:-1]) if own else -1
    return Choices(ids, parent, ranges)  # type: ignore[arg-type]  # on the host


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
    choices: Choices,
) -> tuple[Array, Array]:
    """Each row's spelling and its next token, by the probability of all those tokens."""
    model = spec.bind(spec.for_inference(weights), given=given)
    keys = randomness.row_keys(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), numbers)
    sizes, place = (choices.ids >= 0).sum(-1), jnp.arange(tokens.shape[1]) - start[:, None]
    last = jnp.take_along_axis(choices.ids, sizes[..., None] - 1, -1)[..., 0]

    def weigh(so_far: Array, j: Int[Array, ""]) -> tuple[Array, Array]:
        here = (place >= 0) & (place < sizes[:, j, None])
        spelt = jnp.take_along_axis(choices.ids[:, j], place.clip(0, LONGEST), 1)
        batch = Batch(jnp.where(here, spelt, tokens), None, keys, given | here)
        logits = model.guess(batch, start + sizes[:, j])[:, : len(ranks)]
        log_p = jax.nn.log_softmax(jnp.broadcast_to(logits, (len(keys), len(ranks))))
        log_p = so_far[:, j, None] + jnp.maximum(log_p, -1e4)
        fitting = (choices.ranges[:, j, :1] <= ranks) & (ranks < choices.ranges[:, j, 1:])
        so_far = jnp.where(choices.parent == j, jnp.take_along_axis(log_p, last, 1), so_far)
        return so_far, jnp.where(fitting, log_p, draws.NEVER)

    _, options = jax.lax.scan(weigh, jnp.zeros(sizes.shape), jnp.arange(sizes.shape[1]))
    log_weights = draws.sharpen(options.swapaxes(0, 1).reshape(len(keys), -1), *sharpening)
    log_weights = log_weights.reshape(*sizes.shape, -1)
    # A draw follows the number of its options, which must not be set by the batch's other rows.
    spare = (0, 0), (0, LONGEST * (1 + OTHERS) - sizes.shape[1])
    totals = jnp.pad(jax.nn.logsumexp(log_weights, -1), spare, constant_values=-jnp.inf)
    chosen = draws.categorical(totals, randomness.fold(keys, 1))
    own = jnp.take_along_axis(log_weights, chosen[:, None, None], 1)[:, 0]
    return sharding.replicate((chosen, draws.categorical(own, randomness.fold(keys, 2))))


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
        now = [own[turn] if turn < len(own) else Opening(0, {}) for own in openings]
        starts = np.array([opening.start for opening in now], np.int32)
        inputs = np.uint32(numbers), np.maximum(rows, 0), rows >= 0, starts, _choices(now)
        seeds = np.array([seed, 2**31 + turn], np.uint32)
        choose = functools.partial(_choose, runner.spec, sharpening, seeds, order.ranks)
        size = runner.rows_at_once(len(rows), rows.shape[1], "sampling")
        batches = runner.batches(choose, functools.partial(_take, inputs), range(len(rows)), size)
        chosen, last = map(np.concatenate, zip(*batches, strict=True))
        for row, (start, spellings), j, token in zip(rows, now, chosen, last, strict=True):
            if spellings:
                ids = (*list(spellings)[j], token)
                row[start : start + len(ids)] = ids


def _take(arrays: tuple, indices: np.ndarray) -> tuple:
    return jax.tree.map(lambda array: array[indices], arrays)
