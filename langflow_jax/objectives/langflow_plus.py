"""LangFlow's objective with two changes that let a network learn sooner.

1. A network fed z must first learn to tell which tokens z is near, which Bayes' rule already
   knows: p = softmax((α/σ²)·z·Eᵀ + log unigram). Here its input is p·F, for a second table F of
   its own width. E is then free to be narrow, which makes two of the vocabulary products cheap.
2. E is fixed, and places tokens with like contexts near each other. Noise then hides which of
   several interchangeable tokens stands at a position before it hides what kind does, so a noisy
   neighbour still says much. Cross-entropy would train E towards the opposite.
"""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from langflow_jax.contexts import context_embeddings
from langflow_jax.continuous.noising import Gamma, Latent, evidence
from langflow_jax.errors import require
from langflow_jax.nn.dit import DiTConfig, Stream, linear
from langflow_jax.nn.vocabulary import Head, Logits, embedding_table
from langflow_jax.objectives.base import Alphabet, Buffer, Tokens, log_unigram
from langflow_jax.objectives.langflow import GumbelModel, LangFlow
from langflow_jax.sharding import whole


class PosteriorModel(GumbelModel):
    """A DiT on p·F + W·c."""

    def __init__(
        self, method: "LangFlowPlus", network: DiTConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        embedding = Buffer(embedding_table(size, method.dimension, rngs)[...])
        super().__init__(method, network, embedding, rngs)
        self.reading = embedding_table(size, network.width, rngs)
        self.prior = Buffer(jnp.zeros(size, jnp.float32))
        if self.self_conditioned:
            self.recall = linear(method.dimension, network.width, rngs, bias=False, zero=True)

    def clean(self, tokens: Tokens) -> Stream:
        return whole(self.reading[...])[tokens] + self.clean_flag[...]

    def inputs(self, z: Latent, gamma: Gamma, c: Latent) -> Stream:
        # This product stays in float32: it is narrow, and near tokens differ in its low bits.
        posterior = Logits(evidence(gamma)[:, None, None] * z, Head(self.table(), self.prior[...]))
        reading = self.reading[...].astype(self.backbone.config.compute_dtype)
        x = posterior.expect(reading)
        return x + self.recall(c) if self.self_conditioned else x


@dataclasses.dataclass(frozen=True)
class LangFlowPlus(LangFlow):
    """The same loss, schedule, samplers and bounds as `LangFlow`."""

    name: ClassVar[str] = "langflow_plus"
    inherited: ClassVar[tuple[str, ...]] = ("ramp", "prior", "embedding")

    self_conditioning: float = 0.0
    """Share of steps that condition on a first pass. 0 builds a model without that input."""
    ramp_steps: int = 0
    """Steps over which the Gaussian logit term rises from 0 to its full weight."""
    dimension: int = 8
    """The width of the embeddings that are noised."""
    jitter: float = 0.1
    """The length of each embedding's random part, beside the unit part that its contexts give."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dimension > 1, "method.dimension must be at least 2.")
        require(self.jitter > 0, "method.jitter must be positive, or tokens may coincide.")

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return PosteriorModel(self, network, alphabet.size, rngs)

    def statistics(self, alphabet: Alphabet, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "prior": log_unigram(rows, alphabet.size),
            "embedding": context_embeddings(rows, alphabet.size, self.dimension, self.jitter),
        }
