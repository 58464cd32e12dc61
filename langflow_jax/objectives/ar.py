"""The autoregressive baseline: causal attention, no time input, and an exact likelihood."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax.discrete.kernels import Resampling
from langflow_jax.models.base import Batch, CorpusSample, Tokens, Vocabulary
from langflow_jax.models.tokens import TokenModel
from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.layers import Stream
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Logits, cross_entropy
from langflow_jax.nn.weights import Buffer
from langflow_jax.objectives.base import Estimator, Loss, Objective, Scoring, StepInfo, Terms
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import Sampler, Watch
from langflow_jax.sampling.discrete import TokenSampler, first_token_logits, with_first_token


class AutoregressiveModel(TokenModel):
    def __init__(self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs) -> None:
        kernel = Resampling(vocabulary.size, vocabulary.mask_id)
        super().__init__(network, kernel, rngs, timed=False)
        self.context = vocabulary.length - 1
        self.first = Buffer(jnp.zeros(vocabulary.size, jnp.float32))

    def next_tokens(self, rows: Tokens, dropout_keys: Keys | None = None) -> Logits:
        """The logits of positions 1 … L − 1. Padding comes last, so no real position sees it."""
        # The last position stays in the pass, since fused attention wants round lengths.
        features, head = self(rows, None, AttentionMask(causal=True), dropout_keys)
        return Logits(features[:, :-1], head)

    def guess(self, batch: Batch, position: Int[Array, " batch"]) -> Float[Array, "batch states"]:
        return self.next_tokens(batch.tokens).at(position - 1)

    def features(self, batch: Batch, level: Float[Array, " batch"]) -> Stream:
        return self(batch.tokens, None, AttentionMask(causal=True)).features


@dataclasses.dataclass(frozen=True)
class Autoregressive(Objective[AutoregressiveModel]):
    """Autoregressive: ℓ = −log p(x_i | x_<i) for each position after the first."""

    name = "ar"
    left_to_right = True

    @property
    def estimators(self) -> Mapping[str, Estimator]:
        return {"exact": Estimator(self.nll, "exact")}

    @property
    def samplers(self) -> Sequence[Sampler]:
        return (NextToken(),)

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> AutoregressiveModel:
        return AutoregressiveModel(network, vocabulary, rngs)

    def start_from_corpus(self, model: AutoregressiveModel, rows: CorpusSample) -> None:
        model.first.set_value(first_token_logits(rows, model.kernel.states))

    def loss(self, model: AutoregressiveModel, batch: Batch, step: StepInfo) -> Loss:
        logits = model.next_tokens(batch.tokens, batch.keys)
        where = None if batch.loss_mask is None else batch.scored[:, 1:]
        return Loss(logits.loss(cross_entropy, batch.tokens[:, 1:], where=where)[0])

    def nll(self, model: AutoregressiveModel, batch: Batch, scoring: Scoring) -> Terms:
        terms = model.next_tokens(batch.tokens).map(cross_entropy, batch.tokens[:, 1:])
        return {"cross_entropy": terms.sum(1, where=batch.scored[:, 1:])}


class NextToken(TokenSampler[AutoregressiveModel]):
    """One call for each token, on a key-value cache of the last L − 1 positions."""

    name = "ancestral"
    model_type = AutoregressiveModel

    def nfe(self, model: AutoregressiveModel, steps: int | None, length: int) -> int:
        return length - 1

    def __call__(
        self, model: AutoregressiveModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        first_keys, keys = randomness.split(batch.keys, 2)
        batch = with_first_token(batch, model.first[...], first_keys)
        head, length = model.head(), batch.tokens.shape[1]

        def step(i: Int[Array, ""], state: tuple[Tokens, list]) -> tuple[Tokens, list]:
            rows, caches = state
            if watch:
                watch(batch.keep_given(jnp.where(jnp.arange(length) <= i, rows, -1)))
            x = model.embed(rows[:, i, None])
            features, caches = model.backbone.extend(x, None, caches, i, length)
            new = self.draw(Logits(features, head), randomness.fold(keys, i)[:, None])
            return batch.keep_given(rows.at[:, i + 1].set(new[:, 0])), caches

        caches = model.backbone.empty_caches(len(keys), min(model.context, length))
        return jax.lax.fori_loop(0, steps, step, (batch.tokens, caches))[0]
