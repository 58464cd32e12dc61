"""The transformer's small layers: linear maps, norms, and the time's embedding and modulation."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax.nn.products import add_bias, matmul
from langflow_jax.parallel.sharding import by_rows

if TYPE_CHECKING:
    from langflow_jax.nn.transformer import TransformerConfig

Stream = Float[Array, "batch length width"]
Time = Float[Array, " batch"] | Float[Array, "batch length"]
"""The noise level of each row, or of each position."""
Condition = Float[Array, "batch ... condition"] | None

TIME_FEATURES = 256


class _FullPrecision(nnx.Linear):
    def __call__(self, inputs: Array, out_sharding: None = None) -> Array:
        x = matmul(inputs, self.kernel[...].astype(jnp.result_type(inputs, self.kernel[...])))
        return x if self.bias is None else add_bias(x, self.bias[...].astype(x.dtype))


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
    return (nnx.Linear if reduced else _FullPrecision)(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.zeros if zero else init,
        dtype=dtype if reduced else None,
        rngs=rngs,
    )


class TimeEmbedding(nnx.Module):
    """Sinusoidal features of the time, through a two-layer network."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up = linear(TIME_FEATURES, width, rngs)
        self.down = linear(width, width, rngs)

    def __call__(self, time: Time) -> Condition:
        half = TIME_FEATURES // 2
        angles = time[..., None] * (10000.0 ** -(np.arange(half) / half)).astype(time.dtype)
        features = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        return by_rows(nnx.silu(self.down(by_rows(nnx.silu(self.up(features))))))


class Norm(nnx.Module):
    """LayerNorm, or RMSNorm if it is not `centred`, in at least float32."""

    def __init__(self, width: int, epsilon: float, centred: bool, bias: bool = False) -> None:
        self.epsilon, self.centred = epsilon, centred
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "... width"], gain: Array | float = 1.0) -> Array:
        """With `gain` merged into the scale, one pass over x gives the gradients of both."""
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.centred:
            x = jax.nn.standardize(x, epsilon=self.epsilon)
        else:
            x *= jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + self.epsilon)
        x *= self.scale[...] * gain
        return x if self.bias is None else x + self.bias[...] * gain


class AdaptiveNorm(nnx.Module):
    """adaLN-Zero: norm(x)·(1 + scale) + shift, and a gate for the next branch, all set by the time.

    The modulation starts at zero, so each block starts as the identity. A network without a time
    input has the plain norm and gates of one.
    """

    role = "matrix"

    def __init__(
        self, config: "TransformerConfig", timed: bool, rngs: nnx.Rngs, gated: bool = True
    ) -> None:
        self.norm = Norm(config.width, config.norm_epsilon, config.norm == "layer", config.biases)
        rngs.params()  # A seed's weights are those of a network whose norms each take a key.
        self.open_gate = config.open_gates
        outputs = (2 + gated) * config.width
        self.modulation = (
            linear(config.condition_width, outputs, rngs, zero=True) if timed else None
        )

    def __call__(self, x: Stream, condition: Condition) -> tuple[Stream, Array | float]:
        if self.modulation is None or condition is None:
            return self.norm(x), 1.0
        modulation = by_rows(self.modulation(condition))
        modulation = modulation.reshape(len(x), -1, modulation.shape[-1])
        shift, scale, *gate = jnp.split(modulation, modulation.shape[-1] // x.shape[-1], -1)
        return self.norm(x, 1 + scale) + shift, self.open_gate + gate[0] if gate else 1.0
