"""The model of the discrete objectives: a transformer that reads tokens."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from langflow_jax.discrete import draws, schedule
from langflow_jax.discrete.kernels import Resampling
from langflow_jax.models.base import Batch, LanguageModel, Tokens, Vocabulary
from langflow_jax.nn.attention import EVERYTHING, AttentionMask
from langflow_jax.nn.layers import Stream, Time
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, Logits, Output, embedding_table
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import replicate


def absorbing(vocabulary: Vocabulary) -> Resampling:
    """The masking kernel. The mask is the tokenizer's own, or else one more state."""
    if vocabulary.mask_id is None:
        return Resampling(vocabulary.size + 1, vocabulary.size)
    return Resampling(vocabulary.size, vocabulary.mask_id)


def per_token(row_values: PyTree, tokens: Tokens) -> PyTree:
    """Repeats each row's values at each of its positions."""
    return jax.tree.map(lambda x: jnp.repeat(x[:, None], tokens.shape[1], 1), row_values)


class TokenModel(LanguageModel):
    """An embedding, a transformer and a head over a kernel's states. It never predicts a mask."""

    def __init__(
        self, network: TransformerConfig, kernel: Resampling, rngs: nnx.Rngs, timed: bool = True
    ) -> None:
        self.kernel = nnx.static(kernel)
        self.embedding = embedding_table(kernel.states, network.width, rngs)
        self.backbone = network.build(rngs, timed)
        self.output = Output(kernel.states, network.width, network.tie_head)

    @property
    def mask_id(self) -> int | None:
        return self.kernel.mask_id

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... width"]:
        return replicate(self.embedding[...])[tokens]

    def head(self) -> Head:
        weight, bias = self.output.head(self.backbone.config.compute_dtype, self.embedding)
        return Head(weight, draws.exclude(bias, self.kernel.mask_id))

    def __call__(
        self,
        x: Tokens | Stream,
        time: Time | None,
        mask: AttentionMask = EVERYTHING,
        dropout_keys: Keys | None = None,
    ) -> Logits:
        """The logits for rows of tokens, or of embeddings, and the transformer's time input."""
        x = self.embed(x) if x.ndim == 2 else x
        return Logits(self.backbone(x, time, mask, dropout_keys=dropout_keys), self.head())

    def sigma(self, t: Time) -> Time:
        """The total noise at t, which runs from 0 (clean) to 1."""
        return schedule.sigma(t)

    def time_of(self, sigma: Time) -> Time:
        """The t by which a token has been left alone with probability exp(−sigma)."""
        t = jnp.linspace(0, 1, 1001)
        return jnp.interp(sigma, self.sigma(t), t)

    def corrupt(self, batch: Batch, t: Time, keys: Keys) -> Tokens:
        """A draw of x_t. Given positions stay clean."""
        return batch.keep_given(self.kernel.corrupt(batch.tokens, self.sigma(t), keys))

    def all_masked(self, batch: Batch) -> Tokens:
        """The rows with a mask wherever no token is given."""
        return batch.keep_given(jnp.full_like(batch.tokens, jnp.array(self.mask_id)))

    def predict(
        self,
        xt: Tokens,
        t: Time,
        mask: AttentionMask = EVERYTHING,
        dropout_keys: Keys | None = None,
    ) -> Logits:
        """The network's output for x_t at time t."""
        return self(xt, self.sigma(t), mask, dropout_keys)

    def remembering(self, tokens: Tokens) -> Self:
        """For sampling such rows: any self-conditioning then comes from the last `predict`."""
        return self

    def guess(self, batch: Batch, position: Int[Array, " batch"]) -> Float[Array, "batch states"]:
        if self.mask_id is not None:
            return self.predict(self.all_masked(batch), batch.scored.mean(1)).at(position)
        # At t = 1 it would take the given tokens for noise. The position itself shows BOS, which
        # tells nothing about any other token.
        t, bos = jnp.full(len(position), 0.5), batch.tokens[:, :1]
        here = jnp.arange(batch.tokens.shape[1]) == position[:, None]
        xt = jnp.where(here, bos, self.corrupt(batch, 2 * t, batch.keys))
        logits = self.predict(xt, t).at(position)
        return jnp.where(jnp.arange(logits.shape[1]) == bos, draws.NEVER, logits)

    def features(self, batch: Batch, level: Float[Array, " batch"]) -> Stream:
        xt = self.corrupt(batch, level, batch.keys)
        return self.predict(xt, level, batch.attention_mask).features


class AbsorbingModel(TokenModel):
    """Its `predict` gives the logits of x₀ at each masked position, from the whole row."""
