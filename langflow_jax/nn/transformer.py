"""The one transformer. By default it is the published DiT, and other settings make it GPT-2."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from langflow_jax import plugins, schema
from langflow_jax.errors import require
from langflow_jax.nn.attention import AttentionMask, Cache, ampere_or_later
from langflow_jax.nn.block import Block, Context
from langflow_jax.nn.layers import AdaptiveNorm, Stream, Time, TimeEmbedding
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import by_rows, device_count, replicate

RUNNING = ("dropout", "corpus_init", "dtype", "attention", "remat")
"""The settings that do not change what function given weights stand for."""


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The `model` section of a config. An objective is handed it, and calls `build`."""

    width: int = 768
    """Size of the residual stream."""
    blocks: int = 12
    """Number of transformer blocks."""
    heads: int = 12
    """Attention heads in a block."""
    kv_heads: int = 0
    """Key-value heads, for grouped-query attention. 0: as many as `heads`."""
    condition_width: int = 128
    """Size of the time embedding."""
    dropout: float = 0.1
    """Share of each branch's output that is dropped in training."""
    norm: Literal["layer", "rms"] = "layer"
    """`layer` for LayerNorm, or `rms` for RMSNorm."""
    norm_epsilon: float = 1e-5
    """Added to the variance in every norm."""
    mlp: Literal["gelu", "swiglu"] = "gelu"
    """`gelu`, or `swiglu` for the gated SwiGLU."""
    mlp_width: int = 0
    """The MLP's hidden size. 0: 4 × `width`, or 8/3 × for `swiglu`, which has as many weights."""
    qk_norm: bool = False
    """Query-key norm: RMSNorm on each head's queries and keys."""
    tie_head: bool = False
    """Use the input embeddings as the output head's weights."""
    biases: bool = False
    """Give the norms and all linear layers of a block a bias, as GPT-2 does."""
    learned_positions: int = 0
    """The size of a table of position embeddings, as in GPT-2. 0 uses rotary ones (RoPE)."""
    block: str = Block.name
    """The block's class: `standard`, or the name of a plugin's."""
    open_gates: bool = False
    """Start each branch's gate at 1 instead of 0, so that the blocks learn from the first step."""
    mix: bool = False
    """Start each block with a learned mix of adjacent positions. Not for left-to-right models."""
    corpus_init: bool = False
    """Start the embeddings from the tokens' contexts, and the head's bias at their frequencies."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of products: `float32`, `bfloat16`, or `auto` (bfloat16 on accelerators)."""
    attention: Literal["auto", "plain"] = "auto"
    """`auto` takes the device's flash attention where there is one, and `plain` never does."""
    remat: bool = False
    """Gradient checkpointing for each block: a third more arithmetic, and far less memory."""
    block_class: type = dataclasses.field(default=Block, init=False, repr=False)
    """Part of the identity, so that jit does not take a redefined block for the old one."""

    def __post_init__(self) -> None:
        positive = "width", "blocks", "heads", "condition_width", "norm_epsilon"
        schema.check(self, "model", *positive)
        require(
            self.width % (2 * self.heads) == 0,
            f"model.width={self.width} must be a multiple of twice model.heads={self.heads}, "
            "since rotary attention turns pairs of channels.",
        )
        require(
            self.heads % self.key_value_heads == 0,
            f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.",
        )
        require(self.dropout < 1, "model.dropout must be at least 0 and below 1.")
        object.__setattr__(self, "block_class", plugins.find("block", self.block))

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_width(self) -> int:
        usual = 4 * self.width if self.mlp == "gelu" else 8 * round(self.width / 3)
        return self.mlp_width or usual

    @property
    def compute_dtype(self) -> jnp.dtype:
        """The type of matrix products. Weights and the residual stream are always float32."""
        if self.dtype != "auto":
            return jnp.dtype(self.dtype)
        backend = jax.default_backend()
        fast = backend == "tpu" or (backend == "gpu" and ampere_or_later())
        return jnp.dtype("bfloat16" if fast else "float32")

    def build(self, rngs: nnx.Rngs, timed: bool = True) -> "Transformer":
        """A fresh transformer, with or without a time input."""
        return Transformer(self, rngs, timed)


class Transformer(nnx.Module):
    """Maps embedded positions and a time to features, from which a head forms logits."""

    offsets: Stream | None = None
    """Is added to the inputs at each position of some rows, to mark their prompts."""
    real: Bool[Array, "batch length"] | None = None
    """False on the padding of those rows, where a call's own mask does not say."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs, timed: bool) -> None:
        self.config, block = config, config.block_class
        self.time = TimeEmbedding(config.condition_width, rngs) if timed else None
        self.blocks = nnx.List(block(config, timed, i, rngs) for i in range(config.blocks))
        self.final_norm: AdaptiveNorm | None = AdaptiveNorm(config, timed, rngs, gated=False)
        if config.tie_head:  # At a gain of 1, the input token's own logit would start far ahead.
            self.final_norm.norm.scale[...] *= config.width**-0.5
        if config.learned_positions:
            shape = config.learned_positions, config.width
            self.positions = nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, jnp.float32))

    def __call__(
        self,
        x: Stream,
        time: Time | None,
        mask: AttentionMask,
        *,
        positions: Int[Array, " length"] | None = None,
        dropout_keys: Keys | None = None,
    ) -> Stream:
        """Features of whole rows. Dropout is on where `dropout_keys` are given."""
        positions = jnp.arange(x.shape[1]) if positions is None else positions
        return self._run(x, time, mask, positions, dropout_keys, None)[0]

    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        shape = (batch, slots, self.config.key_value_heads, self.config.head_width)
        empty = by_rows(jnp.zeros(shape, self.config.compute_dtype))
        return [Cache(empty, empty)] * len(self.blocks)

    def extend(
        self, x: Stream, time: Time | None, caches: list[Cache], start: Int[Array, ""], end: int
    ) -> tuple[Stream, list[Cache]]:
        """Features of the positions from `start` on, which see each other and the cached ones.

        Positions from `end` on are padding. Once the slots are full, the oldest are overwritten.
        """
        slots = caches[0].keys.shape[1]
        last = start + x.shape[1] - 1
        held = last - (last - jnp.arange(slots)) % slots
        mask = AttentionMask(keys=((held >= 0) & (held < end))[None], fused=False)
        return self._run(x, time, mask, start + jnp.arange(x.shape[1]), None, caches)

    def truncate(self, blocks: int) -> None:
        """Makes the features the residual stream after this many blocks."""
        self.blocks, self.final_norm = nnx.List(list(self.blocks)[:blocks]), None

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
        time: Time | None,
        mask: AttentionMask,
        positions: Int[Array, " length"],
        dropout_keys: Keys | None,
        caches: list | None,
    ) -> tuple[Stream, list]:
        if self.real is not None and mask.keys is None:  # Guidance runs each row twice.
            mask = dataclasses.replace(mask, keys=self.real.repeat(len(x) // len(self.real), 0))
        if self.config.attention == "plain":
            mask = dataclasses.replace(mask, fused=False)
        if self.config.learned_positions:
            x += replicate(self.positions[...])[positions]
        if self.offsets is not None:
            x += self.offsets[:, positions]
        condition = None if self.time is None or time is None else self.time(time)
        x, updated = by_rows(x.astype(jnp.promote_types(x.dtype, jnp.float32))), []
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            if self.config.remat and jax.default_backend() == "gpu" and device_count() > 1:
                # Left to itself, XLA puts off many blocks' weight gradients to hide transfers
                # behind them, and so holds the activations that remat was meant to free.
                x, block = jax.lax.optimization_barrier((x, block))
            context = Context(condition, positions, mask, dropout_keys, cache)
            x, cache = self._recomputing(functools.partial(block, context=context), x.shape[1])(x)
            updated.append(cache)
        return x if self.final_norm is None else self.final_norm(x, condition)[0], updated
