"""Block diffusion (Arriola et al., 2025): autoregressive over blocks, masked diffusion within."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax import randomness
from langflow_jax.discrete import masking
from langflow_jax.discrete.schedule import EPSILON
from langflow_jax.errors import require
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.nn.vocabulary import Logits
from langflow_jax.objectives import base, tokens
from langflow_jax.objectives.base import Alphabet, Batch, Tokens
from langflow_jax.objectives.mdlm import weighted_cross_entropy
from langflow_jax.options import Idle, idle_if
from langflow_jax.randomness import Keys
from langflow_jax.sharding import sum_in_parts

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


class BlockModel(tokens.TokenModel):
    def __init__(
        self, method: "BD3LM", network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, tokens.absorbing(alphabet), rngs)
        self.block, self.context = method.block_size, alphabet.length
        self.first = base.Buffer(jnp.zeros(self.kernel.states, jnp.float32))
        self.window = base.Buffer(jnp.array([method.low, method.high], jnp.float32))

    def two_streams(
        self, xt: Tokens, x0: Tokens, mask: Array | None = None, dropout_keys: Keys | None = None
    ) -> Logits:
        """Each noisy block's logits given the clean blocks before it, in one pass on [x_t; x₀]."""
        length = x0.shape[1]
        sight = Sight(
            pattern=masking.two_stream_pattern(length, self.block),
            keys=None if mask is None else jnp.tile(mask, 2),
        )
        x, positions = self.embed(jnp.concatenate([xt, x0], 1)), jnp.tile(jnp.arange(length), 2)
        features = self.backbone(
            x, jnp.zeros(len(x)), sight, positions=positions, dropout_keys=dropout_keys
        )
        return Logits(features[:, :length], self.head())


@dataclasses.dataclass(frozen=True)
class BD3LM(base.Objective):
    """Each block draws its own t, is masked with that probability and pays −log p(x₀)/t."""

    name: ClassVar[str] = "bd3lm"
    estimators: ClassVar[Mapping[str, base.Estimator]] = {"elbo": base.Estimator("bound", 16)}
    samplers: ClassVar[tuple[str, ...]] = ("first_hitting", "ancestral")
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature", "nucleus")
    left_to_right: ClassVar[bool] = True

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

    def idle(self) -> Idle:
        return {
            **super().idle(),
            **idle_if(not self.search, "method.search_every", "without search"),
        }

    def calibration_interval(self) -> int:
        return self.search * self.search_every

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return BlockModel(self, network, alphabet, rngs)

    def statistics(self, alphabet: Alphabet, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {"first": tokens.first_token_logits(rows, tokens.absorbing(alphabet).states)}

    def _in_blocks(self, x: Array) -> Array:
        padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % self.block_size)))
        return padded.reshape(len(x), -1, self.block_size)

    def _denoise(
        self, model: Any, batch: Batch, masked: Masked, weight: Blocks, dropout: Keys | None = None
    ) -> tuple[Logits, tuple, Array]:
        """The logits, the other arguments of the loss, and the positions that pay it."""
        length = batch.tokens.shape[1]
        where = masked.reshape(len(masked), -1)[:, :length]
        xt = jnp.where(where, model.kernel.mask_id, batch.tokens)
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

    def loss(self, model: Any, batch: Batch, turn: base.Turn) -> base.Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        u = turn.quantiles(time_keys, self._blocks(batch))
        noise = self._clipped(batch, u, model.window[...], noise_keys)
        logits, arguments, where = self._denoise(model, batch, *noise, dropout)
        return tokens.plain_loss(logits, weighted_cross_entropy, *arguments, where=where)

    def calibrate(self, model: Any, batch: Batch, parts: int = 1) -> dict[str, Array]:
        """The window in which the blocks' mean losses have the least variance."""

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
        return {"window": windows[jnp.argmin(jax.lax.map(variance, windows))]}

    def describe(self, model: Any) -> dict[str, Float[Array, ""]]:
        return {"window/low": model.window[0], "window/high": model.window[1]}

    def nll(
        self, model: Any, batch: Batch, scoring: base.Scoring, effort: base.Effort
    ) -> base.Terms:
        """MDLM's bound for each block, over the full range whatever training's window is."""
        eligible = self._in_blocks(self.scored(batch))
        # Blocks take different strata in each draw, so that every draw masks about half the row.
        shifts = np.arange(self._blocks(batch)) * 0.6180339887 % 1

        def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
            masked, weight, _ = masking.mask_by_count(keys, eligible, (u[:, None] + shifts) % 1)
            logits, arguments, where = self._denoise(model, batch, masked, weight)
            return logits.map(weighted_cross_entropy, *arguments, where=where).sum(1)

        return {"diffusion": randomness.stratified_mean(integrand, batch.keys, effort.steps)}

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        """A block takes one call to be cached, and from one to `block_size` to be filled."""
        blocks = -(-length // self.block_size)
        if sampler == "first_hitting" or steps is None:
            return blocks * (self.block_size + 1)
        return blocks * max(steps // blocks, 2)

    def sample(
        self,
        model: Any,
        keys: Keys,
        sampling: base.Sampling,
        given: base.Given,
        watch: base.Watch | None = None,
    ) -> Tokens:
        """Fills one block after another, on a cache of the last L positions."""
        size, length, mask_id = self.block_size, sampling.length, model.kernel.mask_id
        blocks, head, time = -(-length // size), model.head(), jnp.zeros(len(keys))
        first_keys, time_keys, draw_keys = randomness.split(keys, 3)
        given = tokens.with_first_token(model, first_keys, given)
        grid = sampling.steps // blocks - 1 if sampling.sampler == "ancestral" else None
        times = self._in_blocks(
            jnp.where(given.known, 0, masking.reveal_times(time_keys, length, grid))
        )

        def write_block(number: Int[Array, ""], state: tuple[Array, list]) -> tuple[Array, list]:
            rows, caches = state
            start = number * size
            block_keys = randomness.token_keys(draw_keys, start + jnp.arange(size))

            def fill(state: tuple, now: Array, t: Array, call: Array) -> tuple[Tokens, list]:
                x, caches = state
                if watch:
                    shown = rows.at[:, number].set(x).reshape(len(x), -1)[:, :length]
                    watch(start + call, jnp.where(shown == mask_id, -1, shown))
                features, caches = model.backbone.extend(
                    model.embed(x), time, caches, start, length
                )
                drawn = tokens.draw_tokens(Logits(features, head), block_keys, sampling)
                return jnp.where(now, drawn, x), caches

            x, caches = masking.unmask(fill, (rows[:, number], caches), times[:, number])
            _, caches = model.backbone.extend(model.embed(x), time, caches, start, length)
            return rows.at[:, number].set(x), caches

        rows = self._in_blocks(given.apply(jnp.full_like(given.tokens, mask_id)))
        caches = model.backbone.empty_caches(
            len(keys), size * min(blocks, -(-model.context // size))
        )
        rows, _ = jax.lax.fori_loop(0, blocks, write_block, (rows, caches))
        return rows.reshape(len(keys), -1)[:, :length]
