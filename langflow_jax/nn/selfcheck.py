"""Compares a fused attention kernel with plain attention, on the device that will train with it."""

import logging
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from langflow_jax.errors import UserError
from langflow_jax.nn.attention import AttentionMask, Use, plain_attention

log = logging.getLogger(__name__)

TOLERANCE = 0.1
"""Rounding to bfloat16 gives errors up to 0.02, and a mask that is off by one position over 0.3."""
RESULTS = ("output", "gradient for the queries", "gradient for the keys", "gradient for the values")
REMEDY = (
    "Nothing was trained. Set model.attention=plain to avoid this kernel, or try another release "
    "of JAX."
)


def errors(use: Use) -> dict[str, float]:
    """For each of `RESULTS`, the largest error at any position, relative to its size."""
    length, channels = use.length, use.channels
    draws = np.random.default_rng(0).standard_normal((4, 2, length, 2, channels), np.float32)
    real = np.arange(length) < np.array([[length], [length // 3 if use.padded else length]])

    def results(attend: Callable, arrays: Array, real: Array) -> Float[Array, "4 2 length 2 d"]:
        mask = AttentionMask(use.causal, use.pattern, real if use.padded else None)
        # What padding attends to is of no concern, and differs between kernels.
        out, pull = jax.vjp(
            lambda *qkv: jnp.where(real[..., None, None], attend(*qkv, mask), 0), *arrays[:3]
        )
        return jnp.stack([out, *pull(arrays[3])]).astype(jnp.float32)

    @jax.jit
    def compare(draws: Array, real: Bool[Array, "2 length"]) -> Float[Array, " 4"]:
        got = results(use.kernel, draws, real)
        expected = results(plain_attention, draws.astype(jnp.float32), real)
        error, size = (jnp.linalg.norm(x, axis=-1) for x in (got - expected, expected))
        relative = error / (size + size.mean((1, 2, 3), keepdims=True))
        return jnp.where(jnp.isnan(relative), jnp.inf, relative).max((1, 2, 3))  # max may skip NaN

    return dict(zip(RESULTS, compare(draws.astype(jnp.bfloat16), real).tolist(), strict=True))


def check(uses: Iterable[Use]) -> None:
    """Raises a `UserError` unless the kernels give plain attention's values and gradients."""
    for use in uses:
        try:
            found = errors(use)
        except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"The fused kernel for {use} failed: {cause}. {REMEDY}") from error
        for name, size in found.items():
            if size > TOLERANCE:
                raise UserError(
                    f"The fused kernel for {use} is wrong on this device: its {name} is off by "
                    f"{size:.0%} from that of plain attention. {REMEDY}"
                )
        log.info("The fused kernel for %s agrees with plain attention.", use)
