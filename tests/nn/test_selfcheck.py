"""The check of a fused kernel, on right ones and on ones with the faults that kernels have."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langflow_jax.discrete.masking import two_stream_pattern
from langflow_jax.errors import UserError
from langflow_jax.nn import selfcheck
from langflow_jax.nn.attention import AttentionMask, Use, plain_attention, splash_attention

PATTERN = two_stream_pattern(128, 4)


@pytest.mark.parametrize(
    "use",
    [
        Use(plain_attention, 1024, 64),
        Use(plain_attention, 1024, 128, causal=True),
        Use(plain_attention, 256, 8, padded=True, pattern=PATTERN),
        Use(functools.partial(splash_attention, interpret=True), 128, 32, padded=True),
    ],
    ids=str,
)
def test_rounding_stays_well_inside_the_tolerance(use):
    assert 0 < max(selfcheck.errors(use).values()) < selfcheck.TOLERANCE / 2


def one_ahead(q, k, v, mask):
    return plain_attention(q, k, v, AttentionMask(pattern=np.tri(q.shape[1], k=1, dtype=bool)))


def sees_padding(q, k, v, mask):
    return plain_attention(q, k, v, dataclasses.replace(mask, keys=None))


def unscaled(q, k, v, mask):
    return plain_attention(q * q.shape[-1] ** 0.5, k, v, mask)


def loses_one_gradient(q, k, v, mask):
    return plain_attention(q, k.at[1, 7].set(jax.lax.stop_gradient(k[1, 7])), v, mask)


def not_a_number(q, k, v, mask):
    return plain_attention(q, k, v, mask).at[0, 0].set(jnp.nan)


def unsupported(q, k, v, mask):
    raise NotImplementedError("No such kernel")


@pytest.mark.parametrize(
    ("kernel", "symptom"),
    [
        (one_ahead, "output"),
        (sees_padding, "output"),
        (unscaled, "output"),
        (loses_one_gradient, "gradient for the keys"),
        (not_a_number, "output"),
        (unsupported, "No such kernel"),
    ],
)
def test_a_fault_is_named_with_the_way_around_it(kernel, symptom):
    use = Use(kernel, 256, 64, causal=kernel is one_ahead, padded=kernel is sees_padding)
    with pytest.raises(UserError, match=rf"{symptom}.*model\.attention=plain"):
        selfcheck.check([use])
