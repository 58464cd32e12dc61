"""One transformer block. A plugin's block extends it, and replaces a branch or the whole."""

import functools
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.nn.activation import gelu
from langflow_jax.nn.attention import AttentionMask, Cache, attend, rotate
from langflow_jax.nn.dropout import dropout
from langflow_jax.nn.layers import AdaptiveNorm, Condition, Norm, Stream, linear
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import by_rows
from langflow_jax.plugins import register

if TYPE_CHECKING:
    from langflow_jax.nn.transformer import TransformerConfig


class Context(NamedTuple):
    """What a block reads beside the residual stream."""

    condition: Condition
    """The embedded time."""
    positions: Int[Array, " length"]
    mask: AttentionMask
    dropout_keys: Keys | None = None
    cache: Cache | None = None
    """The keys and values of earlier positions, while a left-to-right model samples."""


def adjacent(
    x: Stream, weights: Float[Array, "2 width"], real: Bool[Array, "batch length"] | None
) -> Stream:
    """A weighted sum, for each channel, of the positions before and after. Padding is zero."""
    padded = jnp.pad(x if real is None else x * real[..., None], ((0, 0), (1, 1), (0, 0)))
    return weights[0] * padded[:, :-2] + weights[1] * padded[:, 2:]


@register
class Block(nnx.Module):
    """Attention, then an MLP, each added to the stream as gate · dropout(branch(norm(x)))."""

    plugin_kind: ClassVar[str] = "block"
    name: ClassVar[str] = "standard"
    role = "hidden"

    def __init__(
        self, config: "TransformerConfig", timed: bool, index: int, rngs: nnx.Rngs
    ) -> None:
        self.config, self.index = config, index
        if config.mix:
            self.mix = nnx.Param(jnp.zeros((2, config.width), jnp.float32), role="matrix")
        self.attention_norm = AdaptiveNorm(config, timed, rngs)
        self.build_attention(config, rngs)
        self.mlp_norm = AdaptiveNorm(config, timed, rngs)
        self.build_mlp(config, rngs)

    def build_attention(self, config: "TransformerConfig", rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.compute_dtype
        outputs = (config.heads + 2 * config.key_value_heads) * config.head_width
        self.qkv = linear(width, outputs, rngs, dtype, bias=config.biases)
        self.attention_out = linear(width, width, rngs, dtype, bias=config.biases)
        if config.qk_norm:
            self.query_norm = Norm(config.head_width, config.norm_epsilon, centred=False)
            self.key_norm = Norm(config.head_width, config.norm_epsilon, centred=False)

    def build_mlp(self, config: "TransformerConfig", rngs: nnx.Rngs) -> None:
        gated, hidden, dtype = config.mlp == "swiglu", config.hidden_width, config.compute_dtype
        bias = config.biases or not gated
        self.up = linear(config.width, (1 + gated) * hidden, rngs, dtype, bias=bias)
        self.down = linear(hidden, config.width, rngs, dtype, bias=bias)

    def attention(self, x: Stream, context: Context) -> tuple[Stream, Cache | None]:
        config, cache = self.config, context.cache
        qkv = by_rows(self.qkv(x)).reshape(*x.shape[:2], -1, config.head_width)
        q, k, v = jnp.split(qkv, [config.heads, config.heads + config.key_value_heads], 2)
        if config.qk_norm:
            q, k = self.query_norm(q).astype(v.dtype), self.key_norm(k).astype(v.dtype)
        if not config.learned_positions:
            q, k = rotate(q, context.positions), rotate(k, context.positions)
        if cache is not None:
            k, v = cache = cache.write(k, v, context.positions[0])
        return self.attention_out(attend(q, k, v, context.mask).reshape(x.shape)), cache

    def mlp(self, x: Stream) -> Stream:
        hidden = by_rows(self.up(x))
        if self.config.mlp == "gelu":
            return self.down(gelu(hidden))
        gate, value = jnp.split(hidden, 2, -1)
        return self.down(nnx.silu(gate) * value)

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Cache | None]:
        drop = functools.partial(dropout, rate=self.config.dropout, keys=context.dropout_keys)
        if self.config.mix:
            x += adjacent(x, self.mix[...], context.mask.keys)

        h, gate = self.attention_norm(x, context.condition)
        h, cache = self.attention(h, context)
        x = by_rows(x + gate * drop(h, site=2 * self.index))

        h, gate = self.mlp_norm(x, context.condition)
        return by_rows(x + gate * drop(self.mlp(h), site=2 * self.index + 1)), cache
