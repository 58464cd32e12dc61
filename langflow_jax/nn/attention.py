"""Rotary attention: what each position may see, the key-value cache, and the choice of kernel."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.parallel import sharding

Heads = Float[Array, "batch length heads channels"]


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionMask:
    """Which keys each query attends to. By default, all."""

    causal: bool = False
    pattern: Bool[np.ndarray, "queries keys"] | None = None
    """A fixed pattern, true where attention is allowed."""
    keys: Bool[Array, "#batch keys"] | None = None
    """False at keys that no query may see: padding, or the empty slots of a cache."""
    fused: bool = True
    """Whether a fused kernel may run. Those define no forward derivative, which `jax.jvp` needs."""

    def fixed(self, queries: int, keys: int) -> Bool[np.ndarray, "queries keys"] | None:
        """The part that is known at compile time."""
        return np.tri(queries, keys, dtype=bool) if self.causal else self.pattern

    def allowed(self, queries: int, keys: int) -> Bool[Array, "#batch 1 #queries keys"] | None:
        fixed = self.fixed(queries, keys)
        if self.keys is None:
            return None if fixed is None else jnp.asarray(fixed)[None, None]
        return self.keys[:, None, None] & (True if fixed is None else fixed)


EVERYTHING = AttentionMask()


class Cache(NamedTuple):
    """One block's keys and values for the latest positions. Position p is in slot p mod slots."""

    keys: Float[Array, "batch slots heads channels"]
    values: Float[Array, "batch slots heads channels"]

    def write(self, keys: Heads, values: Heads, position: Int[Array, ""]) -> "Cache":
        """Stores consecutive positions, which must not straddle the end of the slots."""
        slot = position % self.keys.shape[1]
        update = jax.lax.dynamic_update_slice_in_dim
        return Cache(update(self.keys, keys, slot, 1), update(self.values, values, slot, 1))


def rotary_frequencies(channels: int) -> Float[np.ndarray, " half"]:
    """10000^(−2j/d) for j = 0 … d/2 − 1."""
    return 10000.0 ** -(np.arange(0, channels, 2) / channels)


def rotate(x: Heads, positions: Int[Array, " length"]) -> Heads:
    """Turns each channel pair (j, j + d/2) by position · frequency j."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    angles = positions[:, None, None] * rotary_frequencies(x.shape[-1]).astype(wide)
    # Without the barrier, XLA on a CPU takes a sine and a cosine for every element of x.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def ampere_or_later() -> bool:
    """Whether the GPU is an NVIDIA one with bfloat16 units and cuDNN's flash attention."""
    major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def fused_kernel(dtype: jnp.dtype, length: int, channels: int) -> Callable | None:
    """The device's flash attention, if it has one for this type and shape."""
    if dtype != jnp.bfloat16 or length % 128:
        return None
    if (
        jax.default_backend() == "gpu"
        and ampere_or_later()
        and channels % 8 == 0
        and channels <= 128
    ):
        return cudnn_attention
    return splash_attention if jax.default_backend() == "tpu" else None


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """The shape and the kind of mask with which a program calls a fused kernel."""

    kernel: Callable
    length: int
    channels: int
    causal: bool = False
    padded: bool = False
    pattern: Bool[np.ndarray, "queries keys"] | None = None

    def __str__(self) -> str:
        kinds = {"causal": self.causal, "padded": self.padded, "block": self.pattern is not None}
        kind = ", ".join(name for name, holds in kinds.items() if holds) or "full"
        return f"{kind} attention over {self.length} positions"


_uses: contextvars.ContextVar[dict[str, Use]] = contextvars.ContextVar("uses")


@contextlib.contextmanager
def recording() -> Iterator[Collection[Use]]:
    """Collects the distinct uses of a fused kernel that are traced in the block."""
    uses: dict[str, Use] = {}
    token = _uses.set(uses)
    try:
        yield uses.values()
    finally:
        _uses.reset(token)


def attend(q: Heads, k: Heads, v: Heads, mask: AttentionMask) -> Heads:
    """softmax(q·k/√d)·v, by a fused kernel where there is one. Heads may share their k and v."""
    _, length, heads, channels = q.shape
    if (group := heads // k.shape[2]) > 1:
        k, v = jnp.repeat(k, group, 2), jnp.repeat(v, group, 2)
    kernel = fused_kernel(q.dtype, length, channels) if mask.fused else None
    if kernel is None or q.shape != k.shape:
        return plain_attention(q, k, v, mask)
    use = Use(kernel, length, channels, mask.causal, mask.keys is not None, mask.pattern)
    _uses.get({})[str(use)] = use
    return kernel(q, k, v, mask)


def plain_attention(q: Heads, k: Heads, v: Heads, mask: AttentionMask) -> Heads:
    """The reference form, with the softmax in at least float32."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    precision = "highest" if q.dtype == wide else None
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=precision, preferred_element_type=wide)
    scores = scores * q.shape[-1] ** -0.5
    if (allowed := mask.allowed(q.shape[1], k.shape[1])) is not None:
        scores = jnp.where(allowed, scores, -1e30)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision=precision)


def cudnn_attention(q: Heads, k: Heads, v: Heads, mask: AttentionMask) -> Heads:
    """cuDNN's flash attention, for Ampere and later GPUs."""
    batch, length = q.shape[:2]

    def rows(q: Heads, k: Heads, v: Heads, real: Bool[Array, "batch length"] | None) -> Heads:
        allowed = AttentionMask(pattern=mask.pattern, keys=real).allowed(length, length)
        if allowed is not None:
            allowed = jnp.broadcast_to(allowed, (len(allowed), 1, length, length))
        return jax.nn.dot_product_attention(
            q, k, v, mask=allowed, is_causal=mask.causal, implementation="cudnn"
        )

    # JAX's own partitioning of this call puts an address in the program, and so defeats the cache.
    real = None if mask.keys is None else jnp.broadcast_to(mask.keys, (batch, length))
    return sharding.on_each_device(rows, sharding.ROWS, sharding.ROWS)(q, k, v, real)


def splash_attention(
    q: Heads, k: Heads, v: Heads, mask: AttentionMask, interpret: bool = False
) -> Heads:
    """The TPU's block-sparse flash attention. `interpret` runs the kernel on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    batch, length, heads, channels = q.shape
    fixed = mask.fixed(length, length)
    pattern = splash.FullMask((length, length)) if fixed is None else splash.NumpyMask(fixed)
    block = int(np.gcd(length, 512))
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        use_fused_bwd_kernel=True,
    )

    def rows(q: Heads, k: Heads, v: Heads, real: Int[Array, "batch length"] | None) -> Heads:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([pattern] * heads), block_sizes=sizes, interpret=interpret
        )
        # Padding is a segment of its own, so that real positions never see it.
        segments = None if real is None else splash.SegmentIds(real, real)
        q, k, v = (x.swapaxes(1, 2) for x in (q * channels**-0.5, k, v))
        return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)

    real = None
    if mask.keys is not None:
        real = jnp.broadcast_to(mask.keys, (batch, length)).astype(jnp.int32)
    return sharding.on_each_device(rows, sharding.ROWS, sharding.ROWS)(q, k, v, real)
