"""Checks that a plugin's block follows the attention mask. One that does not flatters a model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax.errors import require
from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.block import Block
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.spec import ModelSpec


def _differences(
    network: TransformerConfig, half: int, caching: bool
) -> dict[str, Float[Array, ""]]:
    """With random weights, between features that must be equal."""
    rngs, time, first = nnx.Rngs(0), jnp.ones(1), np.arange(2 * half) < half
    backbone = jax.tree.map(
        lambda x: x + 0.1 * jax.random.normal(rngs(), x.shape).astype(x.dtype), network.build(rngs)
    )
    x, other = jax.random.normal(rngs(), (2, 1, 2 * half, network.width))

    def reach(mask: AttentionMask) -> Array:
        changed = backbone(jnp.where(first[:, None], x, other), time, mask)
        return abs(changed - backbone(x, time, mask))[:, :half].max()

    found = {"reads padding": reach(AttentionMask(keys=jnp.asarray(first[None])))}
    if not caching:
        return found
    _, caches = backbone.extend(
        x[:, :half], time, backbone.empty_caches(1, 2 * half), jnp.int32(0), 2 * half
    )
    cached, _ = backbone.extend(x[:, half:], time, caches, jnp.int32(half), 2 * half)
    whole = backbone(x, time, AttentionMask(pattern=~first[:, None] | first))
    return {
        "reads later positions": reach(AttentionMask(causal=True)),
        "reads positions other than through its cache": abs(cached - whole[:, half:]).max(),
    }


def check(spec: ModelSpec, padded: bool) -> None:
    caching = spec.objective.left_to_right
    if spec.network.block == Block.name or not (padded or caching):
        return
    network = dataclasses.replace(spec.network, dtype="float32", blocks=min(spec.network.blocks, 4))
    half = min(spec.vocabulary.length, 16) // 2
    found = jax.jit(_differences, static_argnums=(0, 1, 2))(network, half, caching)
    for fault, difference in found.items():
        require(
            not difference > 1e-3,
            f"The block {network.block} {fault}, so {spec.objective.name}'s results would be "
            "wrong. Mix positions only as context.mask allows. Left to right, that means by "
            "attention with context.cache, and not by a convolution or a recurrence.",
        )
