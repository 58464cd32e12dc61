"""Block diffusion (Arriola et al., 2025): autoregressive over blocks, masked diffusion within."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.discrete import masking
from langflow_jax.discrete.schedule import EPSILON
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, CorpusSample, Tokens, Vocabulary
from langflow_jax.models.tokens import TokenModel, absorbing
from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.layers import Stream
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Logits
from langflow_jax.nn.weights import Buffer
from langflow_jax.objectives.base import DiscreteDiffusion, Loss, Metrics, Scoring, StepInfo, Terms
from langflow_jax.objectives.mdlm import weighted_cross_entropy
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import sum_in_parts
from langflow_jax.sampling.base import Sampler, Watch
from langflow_jax.sampling.discrete import (
    TokenSampler,
    first_token_logits,
    undecided,
    with_first_token,
)

Blocks = Float[Array, "batch blocks"]
Masked = Bool[Array, "batch blocks size"]

WINDOWS = [(EPSILON, 1.0)] + [
    (max(start / 20, EPSILON), (start + width) / 20)
    for width in range(10, 20, 2)
    for start in range(21 - width)
]
"""The ranges of t that the search tries: the full one, and widths 0.5 … 0.9 on a 0.05 grid."""


def training_weight(t: Blocks, low: Float[Array, ""]) -> Blocks:
    """1/t, or 1 in a window that lies wholly above one half."""
    return jnp.where(low > 0.5, 1, 1 / t)


def in_blocks(x: Array, size: int) -> Array:
    """[batch, length] as [batch, blocks, size], with zeros after a short last block."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)


class BlockModel(TokenModel):
    def __init__(
        self, method: "BD3LM", network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, absorbing(vocabulary), rngs)
        self.block, self.context = method.block_size, vocabulary.length
        self.first = Buffer(jnp.zeros(self.kernel.states, jnp.float32))
        self.window = Buffer(jnp.array([method.low, method.high], jnp.float32))

    def two_streams(
        self, xt: Tokens, x0: Tokens, mask: Array | None = None, dropout_keys: Keys | None = None
    ) -> Logits:
        """Each noisy block's logits given the clean blocks before it, in one pass on [x_t; x₀]."""
        length = x0.shape[1]
        visible = AttentionMask(
            pattern=masking.two_stream_pattern(length, self.block),
            keys=None if mask is None else jnp.tile(mask, 2),
        )
        x, positions = self.embed(jnp.concatenate([xt, x0], 1)), jnp.tile(jnp.arange(length), 2)
        features = self.backbone(
            x, jnp.zeros(len(x)), visible, positions=positions, dropout_keys=dropout_keys
        )
        return Logits(features[:, :length], self.head())

    def guess(self, batch: Batch, position: Int[Array, " batch"]) -> Float[Array, "batch states"]:
        xt = self.all_masked(batch)
        return self.two_streams(xt, xt).at(position)

    def features(self, batch: Batch, level: Float[Array, " batch"]) -> Stream:
        xt = self.corrupt(batch, level, batch.keys)
        return self.two_streams(xt, batch.tokens, batch.mask).features


@dataclasses.dataclass(frozen=True)
class BD3LM(DiscreteDiffusion[BlockModel]):
    """Block diffusion: left to right over blocks, each masked at a time t of its own."""

    name = "bd3lm"
    left_to_right = True
    draws = 16

    block_size: int = 4
    """Tokens in a block. The last block of a row may be short."""
    low: float = EPSILON
    """The least t of training. Only the full range gives a training loss that is a bound."""
    high: float = 1.0
    """The greatest t of training."""
    search: bool = True
    """Whether to move that range, now and then, to where the held-out loss varies least."""
    search_every: int = 10_000
    """Steps between those searches."""

    def __post_init__(self) -> None:
        require(self.block_size > 0, "method.block_size must be positive.")
        require(self.search_every >= 0, "method.search_every must not be negative.")
        require(0 < self.low <= self.high <= 1, "method.low and high need 0 < low ≤ high ≤ 1.")

    @property
    def samplers(self) -> Sequence[Sampler]:
        return BlockByBlock(), BlocksOnGrid()

    @property
    def calibrate_every(self) -> int:
        return self.search * self.search_every

    def idle(self) -> Idle:
        return idle_if(not self.search, "method.search_every", "without search")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> BlockModel:
        return BlockModel(self, network, vocabulary, rngs)

    def start_from_corpus(self, model: BlockModel, rows: CorpusSample) -> None:
        model.first.set_value(first_token_logits(rows, model.kernel.states))

    def _in_blocks(self, x: Array) -> Array:
        return in_blocks(x, self.block_size)

    def _denoise(
        self,
        model: BlockModel,
        batch: Batch,
        masked: Masked,
        weight: Blocks,
        dropout: Keys | None = None,
    ) -> tuple[Logits, tuple, Array]:
        """The logits, the other arguments of the loss, and the positions that pay it."""
        length = batch.tokens.shape[1]
        where = masked.reshape(len(masked), -1)[:, :length]
        xt = jnp.where(where, jnp.array(model.kernel.mask_id), batch.tokens)
        arguments = (batch.tokens, jnp.repeat(weight, self.block_size, 1)[:, :length])
        return model.two_streams(xt, batch.tokens, batch.mask, dropout), arguments, where

    def _clipped(self, batch: Batch, u: Blocks, window: Array, keys: Keys) -> tuple[Masked, Blocks]:
        """Masks for t in the window, with each block's masked share inside it, and their weight."""
        low, high = window
        t, eligible = low + (high - low) * u, self._in_blocks(self.scored(batch))
        masked = masking.mask_within(
            keys, eligible, t, jnp.where(low > 1.5 * EPSILON, low, 0), high
        )
        return masked, training_weight(t, low)

    def _blocks(self, batch: Batch) -> int:
        return -(-batch.tokens.shape[1] // self.block_size)

    def loss(self, model: BlockModel, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        u = step.uniform_parts(time_keys, self._blocks(batch))
        noise = self._clipped(batch, u, model.window[...], noise_keys)
        logits, arguments, where = self._denoise(model, batch, *noise, dropout)
        return Loss(logits.loss(weighted_cross_entropy, *arguments, where=where)[0])

    def calibrate(self, model: BlockModel, batch: Batch, parts: int) -> None:
        """Moves to the window in which the blocks' mean losses have the least variance."""

        def sums(window: Array, batch: Batch) -> Float[Array, " 3"]:
            """The number of blocks, and the sums of their mean losses and of those squared."""
            time_keys, noise_keys = randomness.split(batch.keys, 2)
            u = randomness.uniform(time_keys, self._blocks(batch))
            sizes = self._in_blocks(self.scored(batch)).sum(-1)
            noise = self._clipped(batch, u, window, noise_keys)
            logits, arguments, where = self._denoise(model, batch, *noise)
            losses = self._in_blocks(logits.map(weighted_cross_entropy, *arguments, where=where))
            means = losses.sum(-1) / jnp.maximum(sizes, 1)
            return jnp.array([jnp.sum(means**power, where=sizes > 0) for power in range(3)])

        def variance(window: Array) -> Float[Array, ""]:
            count, total, squares = sum_in_parts(functools.partial(sums, window), (batch,), parts)
            return squares / count - (total / count) ** 2

        windows = jnp.array(WINDOWS, jnp.float32)
        model.window.set_value(windows[jnp.argmin(jax.lax.map(variance, windows))])

    def describe(self, model: BlockModel) -> Metrics:
        return {"window/low": model.window[0], "window/high": model.window[1]}

    def nll(self, model: BlockModel, batch: Batch, scoring: Scoring) -> Terms:
        """MDLM's bound for each block, over the full range whatever training's window is."""
        eligible = self._in_blocks(self.scored(batch))
        # Blocks take different strata in each draw, so that every draw masks about half the row.
        shifts = np.arange(self._blocks(batch)) * 0.6180339887 % 1

        def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
            masked, weight, _ = masking.mask_by_count(keys, eligible, (u[:, None] + shifts) % 1)
            logits, arguments, where = self._denoise(model, batch, masked, weight)
            return logits.map(weighted_cross_entropy, *arguments, where=where).sum(1)

        return {"diffusion": randomness.stratified_mean(integrand, batch.keys, scoring.steps)}


class BlockByBlock(TokenSampler[BlockModel]):
    """Fills one block after another, a token a call, on a cache of the last L positions."""

    name = "first_hitting"
    model_type = BlockModel

    def nfe(self, model: BlockModel, steps: int | None, length: int) -> int:
        """A block takes one call to be cached, beside those that fill it."""
        return -(-length // model.block) * (model.block + 1)

    def grid(self, steps: int, blocks: int) -> int | None:
        return None

    def __call__(
        self, model: BlockModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        size, (count, length) = model.block, batch.tokens.shape
        blocks, head, time = -(-length // size), model.head(), jnp.zeros(count)
        first_keys, time_keys, draw_keys = randomness.split(batch.keys, 3)
        batch = with_first_token(batch, model.first[...], first_keys)
        times = masking.reveal_times(time_keys, length, self.grid(steps, blocks))
        times = in_blocks(batch.scored * times, size)

        def write_block(number: Int[Array, ""], state: tuple[Array, list]) -> tuple[Array, list]:
            rows, caches = state
            start = number * size
            block_keys = randomness.token_keys(draw_keys, start + jnp.arange(size))

            def fill(state: tuple, now: Array, t: Array, call: Array) -> tuple[Tokens, list]:
                x, caches = state
                if watch:
                    shown = rows.at[:, number].set(x).reshape(len(x), -1)[:, :length]
                    watch(undecided(shown, model.kernel))
                features, caches = model.backbone.extend(
                    model.embed(x), time, caches, start, length
                )
                drawn = self.draw(Logits(features, head), block_keys)
                return jnp.where(now, drawn, x), caches

            x, caches = masking.unmask(fill, (rows[:, number], caches), times[:, number])
            _, caches = model.backbone.extend(model.embed(x), time, caches, start, length)
            return rows.at[:, number].set(x), caches

        rows = in_blocks(model.all_masked(batch), size)
        caches = model.backbone.empty_caches(count, size * min(blocks, -(-model.context // size)))
        rows, _ = jax.lax.fori_loop(0, blocks, write_block, (rows, caches))
        return rows.reshape(count, -1)[:, :length]


class BlocksOnGrid(BlockByBlock):
    """Ancestral sampling in one block after another, with equal calls for each."""

    name = "ancestral"

    def nfe(self, model: BlockModel, steps: int | None, length: int) -> int:
        blocks = -(-length // model.block)
        return blocks * max(steps // blocks, 2) if steps else super().nfe(model, steps, length)

    def grid(self, steps: int, blocks: int) -> int | None:
        return steps // blocks - 1
