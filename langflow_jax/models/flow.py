"""The model of the continuous objectives, and the function ẑ(z, γ, c) that solvers take."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax.continuous.noising import Gamma, Latent, noise
from langflow_jax.models.base import Batch, LanguageModel, Positions, Tokens
from langflow_jax.nn.attention import EVERYTHING, AttentionMask
from langflow_jax.nn.embedding_head import EmbeddingHead, Prediction, Table
from langflow_jax.nn.layers import Stream
from langflow_jax.nn.vocabulary import Head, Logits
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import replicate


class FlowModel(LanguageModel):
    """A transformer that denoises token embeddings. c is its self-conditioning input."""

    reads_given = False
    """If not, a prompt steers its sampler by guidance."""
    has_softmax = True
    """Whether ẑ is a mean of the embeddings under the logits, which a temperature can sharpen."""

    @abc.abstractmethod
    def table(self) -> Table:
        """The embeddings E."""

    @abc.abstractmethod
    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        """The noise schedule: γ = −log SNR, rising with u from 0 to 1."""

    @abc.abstractmethod
    def inputs(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        """The transformer's input."""

    @abc.abstractmethod
    def predict(self, head: EmbeddingHead, features: Stream, z: Latent, gamma: Gamma) -> Prediction:
        """ẑ and the logits of p(x | z), from the transformer's output."""

    def head(self) -> Head:
        """W and b, of which `predict` gets the prepared form. By default there are none."""
        size = len(self.table())
        return Head(jnp.zeros((size, 0)), jnp.zeros(size))

    def clean(self, tokens: Tokens) -> Stream:
        """The transformer's input at given positions: their embeddings, at the lowest γ."""
        e = replicate(self.table())[tokens]
        low = jax.lax.stop_gradient(self.gamma(jnp.zeros(len(e))))
        x = self.inputs(noise(e, low, jnp.zeros_like(e)), low, e)
        return x + self.clean_flag[...] if self.marks_given else x

    def mark(self, given: Positions) -> None:
        """`clean` adds the flag. With it, given positions need no γ of their own."""

    def denoiser(
        self,
        batch: Batch | None = None,
        dropout_keys: Keys | None = None,
        *,
        table: Table | None = None,
        temperature: float = 1.0,
    ) -> "Denoiser":
        """The model as a function of z, for rows with the batch's padding and given tokens."""
        table = replicate(self.table() if table is None else table)
        head = EmbeddingHead.of(table, self.head(), temperature)
        if batch is None:
            return Denoiser(self, head, EVERYTHING, dropout_keys)
        given = None if batch.given is None else (batch.given, self.clean(batch.tokens))
        return Denoiser(self, head, batch.attention_mask, dropout_keys, given)

    def guess(self, batch: Batch, position: Int[Array, " batch"]) -> Float[Array, "batch states"]:
        # A model that reads only z finds the given tokens there, under little noise.
        denoiser = self.denoiser(batch if self.reads_given else None)
        gamma = self.gamma(jnp.full(len(position), 0.9 if self.reads_given else 0.2))
        e = denoiser.table[batch.tokens] * ~batch.scored[..., None]
        elsewhere = jnp.arange(e.shape[1]) != position[:, None]
        epsilon = (
            randomness.normal(batch.keys, *e.shape[1:]) * (batch.scored & elsewhere)[..., None]
        )
        return denoiser.logits(noise(e, gamma, epsilon), gamma, jnp.zeros_like(e)).at(position)

    def features(self, batch: Batch, level: Float[Array, " batch"]) -> Stream:
        denoiser, gamma = self.denoiser(batch), self.gamma(level)
        e = denoiser.table[batch.tokens]
        epsilon = randomness.normal(batch.keys, *e.shape[1:]) * (level > 0)[:, None, None]
        return denoiser.features(noise(e, gamma, epsilon), gamma, jnp.zeros_like(e))


@dataclasses.dataclass(frozen=True)
class Denoiser:
    """A model, and the rows it is about to see. Work on the tables is done once, outside loops."""

    model: FlowModel
    head: EmbeddingHead
    mask: AttentionMask
    dropout_keys: Keys | None = None
    given: tuple[Positions, Stream] | None = None
    """The given positions, and the transformer's input there."""

    @property
    def table(self) -> Table:
        return self.head.table

    def features(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        x = self.model.inputs(z, gamma, self_cond)
        if self.given is not None:
            given, clean = self.given
            x = jnp.where(given[..., None], clean, x)
            if not self.model.marks_given:
                low = jax.lax.stop_gradient(self.model.gamma(jnp.zeros(())))
                gamma = jnp.where(given, low, gamma.reshape(len(z), -1))
        return self.model.backbone(x, gamma, self.mask, dropout_keys=self.dropout_keys)

    def predict(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Prediction:
        """ẑ and the logits, from one pass. Under jit, whichever is not used costs nothing."""
        return self.model.predict(self.head, self.features(z, gamma, self_cond), z, gamma)

    def __call__(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Latent:
        return self.predict(z, gamma, self_cond).embeddings

    def logits(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Logits:
        return self.predict(z, gamma, self_cond).logits

    def with_known_divergence(
        self, z: Latent, gamma: Gamma, self_cond: Latent
    ) -> tuple[Latent, Float[Array, "batch length"]]:
        """ẑ as a `divergence.Field`."""
        head = dataclasses.replace(self.head, closed_form=True)
        mean, _, known = dataclasses.replace(self, head=head).predict(z, gamma, self_cond)
        return mean, jnp.zeros(z.shape[:2], z.dtype) if known is None else known

    def first_pass(self, z: Latent, gamma: Gamma, wanted: bool = True) -> Latent:
        """The self-conditioning input of the two-pass field: ẑ(z, γ, 0), or zero if not wanted."""
        zero = jnp.zeros_like(z)
        return self(z, gamma, zero) if wanted and self.model.self_conditioned else zero
