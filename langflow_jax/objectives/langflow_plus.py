"""LangFlow's objective with two changes that let a network learn sooner.

1. A network fed z must first learn to tell which tokens z is near, which Bayes' rule already
   knows: p = softmax((α/σ²)·z·Eᵀ + log unigram). Here its input is p·F, for a second table F of
   its own width. E is then free to be narrow, which makes two of the vocabulary products cheap.
2. E is fixed, and places tokens with like contexts near each other. Noise then hides which of
   several interchangeable tokens stands at a position before it hides what kind does, so a noisy
   neighbour still says much. Cross-entropy would train E towards the opposite.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from langflow_jax.continuous.noising import Gamma, Latent, alpha_over_variance, per_position
from langflow_jax.data.contexts import context_embeddings, gumbel_of, log_unigram
from langflow_jax.errors import require
from langflow_jax.models.base import CorpusSample, Tokens, Vocabulary
from langflow_jax.nn.layers import Stream, linear
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, Logits, embedding_table
from langflow_jax.nn.weights import Inherited
from langflow_jax.objectives.langflow import GumbelModel, LangFlow
from langflow_jax.parallel.sharding import replicate


class PosteriorModel(GumbelModel):
    """A transformer on p·F + W·c."""

    def __init__(
        self, method: "LangFlowPlus", network: TransformerConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        embedding = Inherited(embedding_table(size, method.dimension, rngs)[...])
        super().__init__(method, network, embedding, rngs)
        self.reading = embedding_table(size, network.width, rngs)
        self.prior = Inherited(jnp.zeros(size, jnp.float32))
        if self.self_conditioned:
            self.self_cond = linear(method.dimension, network.width, rngs, bias=False, zero=True)

    def head(self) -> Head:
        return self.output.head(self.backbone.config.compute_dtype, self.reading)

    def inputs(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        # This product stays in float32: it is narrow, and near tokens differ in its low bits.
        scaled = alpha_over_variance(per_position(gamma)) * z
        posterior = Logits(scaled, Head(self.table(), self.prior[...]))
        x = posterior.expect(self.reading[...].astype(self.backbone.config.compute_dtype))
        return x + self.self_cond(self_cond) if self.self_conditioned else x

    def clean(self, tokens: Tokens) -> Stream:
        x = replicate(self.reading[...])[tokens]
        return x + self.clean_flag[...] if self.marks_given else x


@dataclasses.dataclass(frozen=True)
class LangFlowPlus(LangFlow):
    """LangFlow with narrow, fixed embeddings, whose network reads each token's posterior."""

    name = "langflow_plus"

    self_conditioning: float = 0.0
    """Share of steps that condition on a first pass. 0 builds a model without that input."""
    ramp_steps: int = 0
    """Steps over which the Gaussian logit term rises from 0 to its full weight."""
    dimension: int = 8
    """The width of the embeddings that are noised."""
    jitter: float = 0.1
    """The scale of the noise that is added to the co-occurrence embeddings, of norm 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dimension > 1, "method.dimension must be at least 2.")
        require(self.jitter > 0, "method.jitter must be positive, or tokens may coincide.")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> PosteriorModel:
        return PosteriorModel(self, network, vocabulary.size, rngs)

    def start_from_corpus(self, model: PosteriorModel, rows: CorpusSample) -> None:
        size = model.prior.shape[0]
        model.prior.set_value(log_unigram(rows, size))
        model.embedding.set_value(
            table := context_embeddings(rows, size, self.dimension, self.jitter)
        )
        if model.paired and self.loc is None:  # It will not be learned, so it must suit the table.
            norm = self.dimension**0.5 if self.normalise else 1.0
            loc, scale = gumbel_of(norm * table, rows[rows >= 0])
            model.schedule.loc.set_value(jnp.float32(loc))
            model.schedule.log_scale.set_value(jnp.log(scale * self.scale))
