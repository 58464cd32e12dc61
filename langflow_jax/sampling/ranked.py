"""Samplers for masked models that choose which positions to reveal, or mask some again.

Those that rank do not sample the model's distribution. They trade its diversity for fewer errors.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax.discrete import draws
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Positions, Tokens
from langflow_jax.models.tokens import AbsorbingModel, TokenModel
from langflow_jax.parallel import randomness
from langflow_jax.sampling.base import Watch
from langflow_jax.sampling.discrete import TokenSampler, position_keys, undecided

Scores = Float[Array, "batch length"]


class Candidates(NamedTuple):
    """A drawn token for each position, and what the model thinks there before any temperature."""

    tokens: Tokens
    probability: Scores
    """Of that token."""
    margin: Scores
    """The largest probability less the second."""
    entropy: Scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class InBlocks(TokenSampler[TokenModel]):
    """Writes the positions that are not given, one block after another, with equal calls."""

    model_type = AbsorbingModel

    block: int = 0
    """Tokens in a block. Each is finished before the next is begun. 0 takes the whole row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.block < 2**31, "The block must be a number of tokens, or 0 for none.")

    def nfe(self, model: TokenModel, steps: int | None, length: int) -> int:
        return max(super().nfe(model, steps, length), -(-length // (self.block or length)))

    def turns(self, batch: Batch, steps: int) -> tuple[Int[Array, "batch length"], Array]:
        """For each position, the call with which its block begins, and the one after its last."""
        size = self.block or batch.tokens.shape[1]
        number = (batch.scored.cumsum(1) - 1) // size
        blocks = jnp.maximum(number[:, -1:] + 1, 1)
        each, more = jnp.divmod(steps, blocks)
        first = number * each + jnp.minimum(number, more)
        return first, first + each + (number < more)

    def time(self, model: TokenModel, batch: Batch, x: Tokens) -> Float[Array, " batch"]:
        """The t at which training masks this share of the tokens that are not given."""
        return jnp.sum(x == model.mask_id, 1) / jnp.maximum(batch.scored.sum(1), 1)


class Ranked(InBlocks):
    """Draws a candidate at every masked position, and keeps the best, equally many each call."""

    @abc.abstractmethod
    def score(self, candidates: Candidates) -> Scores:
        """The highest is revealed first."""

    def more(self, scores: Scores) -> Positions:
        """Of these scores in falling order, those that are kept beyond a call's equal share."""
        return jnp.zeros(scores.shape, bool)

    def nfe(self, model: TokenModel, steps: int | None, length: int) -> int:
        return min(super().nfe(model, steps, length), length)

    def _candidates(self, logits: Array, keys: Array) -> Candidates:
        tokens = draws.categorical(self.sharpen(logits), keys)
        log_p = jax.nn.log_softmax(logits)
        p, states = jnp.exp(log_p), jnp.arange(logits.shape[-1])
        second = p.max(-1, where=states != p.argmax(-1, keepdims=True), initial=0)
        drawn = jnp.take_along_axis(p, tokens[:, None], -1)[:, 0]
        return Candidates(tokens, drawn, p.max(-1) - second, -(p * log_p).sum(-1))

    def __call__(
        self, model: TokenModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        model, length = model.remembering(batch.tokens), batch.tokens.shape[1]
        _, ends = self.turns(batch, steps)

        def reveal(state: tuple[Tokens, Array]) -> tuple[Tokens, Array]:
            x, call = state
            if watch:
                watch(undecided(x, model.kernel))
            masked = x == model.mask_id
            end = ends.min(1, keepdims=True, where=masked, initial=steps)
            active = masked & (ends == end)
            keys = position_keys(randomness.fold(batch.keys, call), length)
            logits = model.predict(x, self.time(model, batch, x))
            candidates = logits.map(self._candidates, keys, where=active)

            scores = jnp.where(active, self.score(candidates), -jnp.inf)
            order = jnp.argsort(-scores, 1)
            share = -(-active.sum(1, keepdims=True) // jnp.maximum(end - call, 1))
            kept = (jnp.arange(length) < share) | self.more(jnp.take_along_axis(scores, order, 1))
            kept = jnp.take_along_axis(kept, jnp.argsort(order, 1), 1)
            return jnp.where(active & kept, candidates.tokens, x), call + 1

        def unfinished(state: tuple[Tokens, Array]) -> Array:
            return jnp.any(state[0] == model.mask_id) & (state[1] < steps)

        return jax.lax.while_loop(unfinished, reveal, (model.all_masked(batch), jnp.int32(0)))[0]


class Confidence(Ranked):
    """Reveals the positions whose drawn tokens are likeliest."""

    name = "confidence"

    def score(self, candidates: Candidates) -> Scores:
        return candidates.probability


class Margin(Ranked):
    """Reveals the positions whose likeliest token leads the second by most."""

    name = "margin"

    def score(self, candidates: Candidates) -> Scores:
        return candidates.margin


class Entropy(Ranked):
    """Reveals the positions with the least entropy."""

    name = "entropy"

    def score(self, candidates: Candidates) -> Scores:
        return -candidates.entropy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Threshold(Confidence):
    """As `confidence`, and also every token above a probability, so it may finish early."""

    name = "threshold"

    threshold: float = 0.9
    """A drawn token that is likelier than this is kept at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.threshold <= 1, "The threshold must be from 0 to 1.")

    def more(self, scores: Scores) -> Positions:
        return scores > self.threshold


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropyBound(Entropy):
    """As `entropy`, and also as many as a bound on their entropy allows, so it may finish early."""

    name = "entropy_bound"

    bound: float = 0.1
    """A position is revealed if the entropies of those before it sum to at most these nats."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.bound >= 0, "The bound must not be negative.")

    def more(self, scores: Scores) -> Positions:
        return jnp.pad(-scores[:, :-1], ((0, 0), (1, 0))).cumsum(1) <= self.bound


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReMDM(InBlocks):
    """Ancestral sampling that masks tokens again, to mend its mistakes (Wang et al., 2025)."""

    name = "remdm"

    remask_cap: float | None = None
    """The most that a token's chance of being masked again is. By default 8 over the calls."""
    remask_scale: float = 1.0
    """Multiplies the largest such chance that keeps the marginals, before the cap."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("remask_cap", "remask_scale"):
            require(0 <= (getattr(self, name) or 0) <= 1, f"The option {name} must be from 0 to 1.")

    def __call__(
        self, model: TokenModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        model, length = model.remembering(batch.tokens), batch.tokens.shape[1]
        first, end = self.turns(batch, steps)
        calls = jnp.maximum(end - first, 1)
        cap = 8 / calls if self.remask_cap is None else self.remask_cap

        def step(call: Int[Array, ""], x: Tokens) -> Tokens:
            if watch:
                watch(undecided(x, model.kernel))
            choice_keys, draw_keys = randomness.split(randomness.fold(batch.keys, call), 2)
            # α is the share of a block's tokens that are visible: α_t now, and α_s after this call.
            alpha_t, alpha_s = (call - first) / calls, (call + 1 - first) / calls
            largest = jnp.minimum(1, (1 - alpha_s) / jnp.maximum(alpha_t, 1e-9))
            remask = jnp.minimum(cap, self.remask_scale * largest)
            reveal = (alpha_s - (1 - remask) * alpha_t) / (1 - alpha_t)

            u, masked = randomness.uniform(choice_keys, length), x == model.mask_id
            active, last = batch.scored & (first <= call) & (call < end), call == end - 1
            now = active & masked & ((u < reveal) | last)
            drawn = self.draw(model.predict(x, self.time(model, batch, x)), draw_keys, now)
            again = active & ~masked & (u < remask) & ~last
            return jnp.where(now, drawn, jnp.where(again, jnp.array(model.mask_id), x))

        return jax.lax.fori_loop(0, steps, step, model.all_masked(batch))


SAMPLERS = (Confidence, Margin, Entropy, Threshold, EntropyBound, ReMDM)
