"""Class conditioning and classifier-free guidance, as a wrapper around the transformer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax.nn.attention import AttentionMask, Cache
from langflow_jax.nn.layers import Stream, Time
from langflow_jax.nn.transformer import Transformer


class Labelled(nnx.Module):
    """Adds each row's class vector to its inputs. Zero is the null class.

    With a `guidance` w other than 1, rows of equal length also run with the null class, and the
    features are null + w·(class − null). The head is linear, so that is p_class^w · p_null^(1−w).
    """

    def __init__(
        self, unlabelled: Transformer, vectors: Float[Array, "batch width"], guidance: float
    ) -> None:
        self.unlabelled, self.config = unlabelled, unlabelled.config
        self.vectors, self.guidance = nnx.data(vectors), guidance

    def inputs(self, x: Stream, time: Time | None) -> tuple[Stream, Time | None]:
        labelled = x + self.vectors[:, None]
        if self.guidance == 1:
            return labelled, time
        # Each row's two copies are adjacent, so that both stay on its device.
        both = jnp.stack([labelled, x], 1).reshape(-1, *x.shape[1:])
        return both, None if time is None else jnp.repeat(time, 2, 0)

    def _guide(self, features: Stream) -> Stream:
        if self.guidance == 1:
            return features
        return features[1::2] + self.guidance * (features[::2] - features[1::2])

    def __call__(self, x: Stream, time: Time | None, mask: AttentionMask, **options: Any) -> Stream:
        return self._guide(self.unlabelled(*self.inputs(x, time), mask, **options))

    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        return self.unlabelled.empty_caches(batch if self.guidance == 1 else 2 * batch, slots)

    def extend(
        self, x: Stream, time: Time | None, caches: list[Cache], start: Int[Array, ""], end: int
    ) -> tuple[Stream, list[Cache]]:
        features, caches = self.unlabelled.extend(*self.inputs(x, time), caches, start, end)
        return self._guide(features), caches


def branches(backbone: Transformer | Labelled, x: Stream, time: Time) -> tuple[Stream, ...]:
    """The features, or under guidance the class's and the null's, for a sampler to combine."""
    if not isinstance(backbone, Labelled) or backbone.guidance == 1:
        return (backbone(x, time, AttentionMask()),)
    features = backbone.unlabelled(*backbone.inputs(x, time), AttentionMask())
    return features[::2], features[1::2]
