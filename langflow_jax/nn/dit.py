"""The diffusion transformer: rotary attention, with time entering through adaLN-Zero."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax.errors import require
from langflow_jax.nn.activation import gelu
from langflow_jax.nn.attention import Cache, Sight, ampere_or_later, attend, rotate
from langflow_jax.nn.dropout import dropout
from langflow_jax.nn.products import matmul
from langflow_jax.randomness import Keys
from langflow_jax.sharding import by_rows, device_count

Stream = Float[Array, "batch length width"]
Condition = Float[Array, "batch condition"] | None

TIME_FEATURES = 256


@dataclasses.dataclass(frozen=True)
class DiTConfig:
    """The `model` section of a config."""

    width: int = 768
    """Size of the residual stream."""
    blocks: int = 12
    """Number of transformer blocks."""
    heads: int = 12
    """Attention heads in a block."""
    condition_width: int = 128
    """Size of the time embedding."""
    dropout: float = 0.1
    """Share of each branch's output that is dropped in training."""
    open_gates: bool = False
    """Start each branch's gate at 1 instead of 0, so that the blocks learn from the first step."""
    mix: bool = False
    """Start each block with a learned mix of adjacent positions. Not for left-to-right models."""
    corpus_init: bool = False
    """Start the embeddings from the tokens' contexts, and the head's bias at their frequencies."""
    dtype: str = "auto"
    """Precision of products: `float32`, `bfloat16`, or `auto` (bfloat16 on accelerators)."""
    attention: str = "auto"
    """`auto` takes the device's fused kernel where there is one, and `plain` never does."""
    remat: bool = False
    """Recompute each block in the backward pass: a third more arithmetic, far less memory."""

    def __post_init__(self) -> None:
        for name in ("width", "blocks", "heads", "condition_width"):
            require(getattr(self, name) > 0, f"model.{name} must be positive.")
        require(
            self.width % (2 * self.heads) == 0,
            f"model.width={self.width} must be a multiple of twice model.heads={self.heads}, "
            "since rotary attention turns pairs of channels.",
        )
        require(0 <= self.dropout < 1, "model.dropout must be at least 0 and below 1.")
        require(
            self.dtype in ("auto", "float32", "bfloat16"),
            f"model.dtype is {self.dtype!r}; choose auto, float32 or bfloat16.",
        )
        require(
            self.attention in ("auto", "plain"),
            f"model.attention is {self.attention!r}; choose auto or plain.",
        )

    @property
    def compute_dtype(self) -> jnp.dtype:
        """The type of matrix products. Weights and the residual stream are always float32."""
        if self.dtype != "auto":
            return jnp.dtype(self.dtype)
        backend = jax.default_backend()
        fast = backend == "tpu" or (backend == "gpu" and ampere_or_later())
        return jnp.dtype("bfloat16" if fast else "float32")


def _full_precision(x: Array, kernel: Array, *axes: tuple, **options: None) -> Array:
    return matmul(x, kernel)


def linear(
    inputs: int,
    outputs: int,
    rngs: nnx.Rngs,
    dtype: jnp.dtype | None = None,
    *,
    bias: bool = True,
    zero: bool = False,
) -> nnx.Linear:
    """A layer that starts uniform on ±1/√inputs, or at zero, and computes in `dtype`."""
    init = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    reduced = dtype == jnp.bfloat16
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.zeros if zero else init,
        dtype=dtype if reduced else None,
        dot_general=jax.lax.dot_general if reduced else _full_precision,
        rngs=rngs,
    )


class TimeEmbedding(nnx.Module):
    """Sinusoidal features of a row's time, through a two-layer network."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up = linear(TIME_FEATURES, width, rngs)
        self.down = linear(width, width, rngs)

    def __call__(self, time: Float[Array, " batch"]) -> Float[Array, "batch condition"]:
        half = TIME_FEATURES // 2
        angles = time[:, None] * (10000.0 ** -(np.arange(half) / half)).astype(time.dtype)
        features = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        return by_rows(nnx.silu(self.down(by_rows(nnx.silu(self.up(features))))))


class AdaptiveNorm(nnx.Module):
    """LN(x)·(1 + scale) + shift, and a gate for the branch that follows, all set by the time.

    The modulation starts at zero, so each block starts as the identity. A network without a time
    input has plain LN and gates of one.
    """

    def __init__(self, config: DiTConfig, timed: bool, rngs: nnx.Rngs, gated: bool = True) -> None:
        self.norm: Any = nnx.LayerNorm(config.width, epsilon=1e-5, use_bias=False, rngs=rngs)
        self.open_gate = config.open_gates
        outputs = (2 + gated) * config.width
        self.modulation = (
            linear(config.condition_width, outputs, rngs, zero=True) if timed else None
        )

    def __call__(self, x: Stream, condition: Condition) -> tuple[Stream, Array | float]:
        if self.modulation is None or condition is None:
            return self.norm(x), 1.0
        modulation = by_rows(self.modulation(condition))[:, None]
        shift, scale, *gate = jnp.split(modulation, modulation.shape[-1] // x.shape[-1], -1)
        # With the two scales merged, one pass over x gives the gradients of both.
        x = jax.nn.standardize(x, epsilon=self.norm.epsilon) * (self.norm.scale[...] * (1 + scale))
        return x + shift, self.open_gate + gate[0] if gate else 1.0


def adjacent(x: Stream, weights: Float[Array, "2 width"], real: Array | None) -> Stream:
    """A weighted sum, for each channel, of the positions before and after. Padding is zero."""
    padded = jnp.pad(x if real is None else x * real[..., None], ((0, 0), (1, 1), (0, 0)))
    return weights[0] * padded[:, :-2] + weights[1] * padded[:, 2:]


class Block(nnx.Module):
    """Attention, then an MLP, each added to the stream as gate · dropout(branch(norm(x)))."""

    def __init__(self, config: DiTConfig, timed: bool, index: int, rngs: nnx.Rngs) -> None:
        self.config, self.index = config, index
        width, dtype = config.width, config.compute_dtype
        if config.mix:
            self.mix = nnx.Param(jnp.zeros((2, width), jnp.float32))
        self.attention_norm = AdaptiveNorm(config, timed, rngs)
        self.qkv = linear(width, 3 * width, rngs, dtype, bias=False)
        self.attention_out = linear(width, width, rngs, dtype, bias=False)
        self.mlp_norm = AdaptiveNorm(config, timed, rngs)
        self.up = linear(width, 4 * width, rngs, dtype)
        self.down = linear(4 * width, width, rngs, dtype)

    def __call__(
        self,
        x: Stream,
        condition: Condition,
        positions: Int[Array, " length"],
        sight: Sight,
        keys: Keys | None,
        cache: Cache | None,
    ) -> tuple[Stream, Cache | None]:
        drop = functools.partial(dropout, rate=self.config.dropout, keys=keys)

        if self.config.mix:
            x += adjacent(x, self.mix[...], sight.keys)

        h, gate = self.attention_norm(x, condition)
        qkv = by_rows(self.qkv(h)).reshape(*x.shape[:2], 3, self.config.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        q, k = rotate(q, positions), rotate(k, positions)
        if cache is not None:
            k, v = cache = cache.write(k, v, positions[0])
        h = self.attention_out(attend(q, k, v, sight).reshape(x.shape))
        x = by_rows(x + gate * drop(h, site=2 * self.index))

        h, gate = self.mlp_norm(x, condition)
        h = self.down(gelu(by_rows(self.up(h))))
        return by_rows(x + gate * drop(h, site=2 * self.index + 1)), cache


class Labels(NamedTuple):
    """The class that each row is conditioned on."""

    vectors: Float[Array, "batch width"]
    """Added to every position's input. Zero is the null class."""
    guidance: Float[Array, ""] | None = None
    """If given, the rows also run with the null class, and features are null + w·(class − null)."""


class DiT(nnx.Module):
    """Maps embedded positions and a time to features, from which a head forms logits."""

    def __init__(self, config: DiTConfig, rngs: nnx.Rngs, timed: bool = True) -> None:
        self.config = config
        self.time = TimeEmbedding(config.condition_width, rngs) if timed else None
        self.blocks = nnx.List(Block(config, timed, i, rngs) for i in range(config.blocks))
        self.final_norm = AdaptiveNorm(config, timed, rngs, gated=False)
        self.labels: Labels | None = nnx.data(None)

    @property
    def guided(self) -> bool:
        return self.labels is not None and self.labels.guidance is not None

    def __call__(
        self,
        x: Stream,
        time: Float[Array, " batch"] | None,
        sight: Sight,
        *,
        positions: Int[Array, " length"] | None = None,
        dropout_keys: Keys | None = None,
    ) -> Stream:
        """Features of whole rows. Dropout is on where `dropout_keys` are given."""
        positions = jnp.arange(x.shape[1]) if positions is None else positions
        return self._guide(self._run(x, time, sight, positions, dropout_keys, None)[0])

    def with_and_without_label(
        self, x: Stream, time: Float[Array, " batch"]
    ) -> tuple[Stream, Stream]:
        """The two features of a guided pass, for samplers that combine them in their own way."""
        features, _ = self._run(x, time, Sight(), jnp.arange(x.shape[1]), None, None)
        return features[::2], features[1::2]

    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        batch *= 2 if self.guided else 1
        shape = (batch, slots, self.config.heads, self.config.width // self.config.heads)
        empty = by_rows(jnp.zeros(shape, self.config.compute_dtype))
        return [Cache(empty, empty)] * len(self.blocks)

    def extend(
        self,
        x: Stream,
        time: Float[Array, " batch"] | None,
        caches: list[Cache],
        start: Int[Array, ""],
        end: int,
    ) -> tuple[Stream, list[Cache]]:
        """Features of the positions from `start` on, which see each other and the cached ones.

        Positions from `end` on are padding. Once the slots are full, the oldest are overwritten.
        """
        slots = caches[0].keys.shape[1]
        last = start + x.shape[1] - 1
        held = last - (last - jnp.arange(slots)) % slots
        sight = Sight(keys=((held >= 0) & (held < end))[None], fused=False)
        features, caches = self._run(x, time, sight, start + jnp.arange(x.shape[1]), None, caches)
        return self._guide(features), caches

    def _guide(self, features: Stream) -> Stream:
        """The head is linear, so this is p_class^w · p_null^(1−w), normalised."""
        if self.labels is None or self.labels.guidance is None:
            return features
        return features[1::2] + self.labels.guidance * (features[::2] - features[1::2])

    def _recomputing(self, block: Callable, length: int) -> Callable:
        """The block, storing less for the backward pass where that is asked for or nearly free."""
        if self.config.remat:
            return jax.checkpoint(block)
        if length < 256 or not (jax.default_backend() == "cpu" or self.config.attention == "plain"):
            return block
        # Without a fused kernel, attention's weights are most of the memory, and cheap to redo.
        return jax.checkpoint(
            block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        )

    def _run(
        self,
        x: Stream,
        time: Float[Array, " batch"] | None,
        sight: Sight,
        positions: Int[Array, " length"],
        keys: Keys | None,
        caches: list | None,
    ) -> tuple[Stream, list]:
        if self.labels is not None:
            labelled = x + self.labels.vectors[:, None]
            # Each row's two copies are adjacent, so that both stay on its device.
            x = jnp.stack([labelled, x], 1).reshape(-1, *x.shape[1:]) if self.guided else labelled
            time = jnp.repeat(time, 2) if self.guided and time is not None else time
        if self.config.attention == "plain":
            sight = dataclasses.replace(sight, fused=False)
        condition = None if self.time is None or time is None else self.time(time)
        x, updated = by_rows(x.astype(jnp.promote_types(x.dtype, jnp.float32))), []
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            if self.config.remat and jax.default_backend() == "gpu" and device_count() > 1:
                # Left to itself, XLA puts off many blocks' weight gradients to hide transfers
                # behind them, and so holds the activations that remat was meant to free.
                x, block = jax.lax.optimization_barrier((x, block))
            run = functools.partial(block, positions=positions, sight=sight, keys=keys, cache=cache)
            x, cache = self._recomputing(run, x.shape[1])(x, condition)
            updated.append(cache)
        return self.final_norm(x, condition)[0], updated
