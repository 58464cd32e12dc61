"""The transformer's hidden states for some rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Positions, Tokens
from langflow_jax.nn.layers import Stream
from langflow_jax.nn.transformer import Transformer
from langflow_jax.nn.weights import Weights
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner, check_seed
from langflow_jax.spec import ModelSpec


@functools.partial(jax.jit, static_argnums=(0, 1))
def _features_batch(
    spec: ModelSpec,
    layer: int | None,
    level: Float[Array, ""],
    seed: Int[Array, ""],
    weights: Weights,
    numbers: Int[Array, " batch"],
    tokens: Tokens,
    mask: Positions | None,
) -> Stream:
    model = spec.bind(weights)
    if layer is not None and isinstance(model.backbone, Transformer):
        model.backbone.truncate(layer)
    batch = Batch(tokens, mask, randomness.sample_keys(seed, numbers))
    return sharding.replicate(model.features(batch, jnp.full(len(tokens), level)))


def features(
    runner: Runner[ModelSpec],
    rows: list[Int[np.ndarray, " length"]],
    level: float,
    layer: int | None,
    seed: int,
) -> list[Float[np.ndarray, "length width"]]:
    """One array for each row. Rows may differ in length."""
    spec, sizes = runner.spec, np.array([len(row) for row in rows])
    require(0 <= level <= 1, f"The noise level must be from 0 to 1, not {level}.")
    require(
        layer in (None, *range(spec.network.blocks + 1)),
        f"The layer must be from 0, the input, to {spec.network.blocks}, not {layer}.",
    )
    require(
        len(rows) and 0 < sizes.min() <= sizes.max() <= spec.vocabulary.length,
        f"Give one text or more, each of 1 to {spec.vocabulary.length} tokens with its BOS.",
    )
    spec.vocabulary.check(ids := np.concatenate(rows))
    # Rows are padded to a power of two, so that similar calls share a compiled program.
    width = min(spec.vocabulary.length, 1 << int(sizes.max() - 1).bit_length())
    mask: Bool[np.ndarray, "rows width"] = np.arange(width) < sizes[:, None]
    tokens, padded = np.zeros(mask.shape, np.int32), not mask.all()
    tokens[mask] = ids
    batches = runner.batches(
        functools.partial(_features_batch, spec, layer, np.float32(level), check_seed(seed)),
        lambda i: (np.uint32(i), tokens[i], mask[i] if padded else None),
        range(len(rows)),
        runner.rows_at_once(len(rows), width),
    )
    states = (row for batch in batches for row in batch)
    return [row[:size] for row, size in zip(states, sizes, strict=True)]
