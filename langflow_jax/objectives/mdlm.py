"""Masked diffusion (Sahoo et al., 2024), optionally with self-conditioning."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax import schema
from langflow_jax.discrete import masking, schedule
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Positions, Tokens, Vocabulary
from langflow_jax.models.tokens import AbsorbingModel, absorbing, per_token
from langflow_jax.nn.attention import EVERYTHING, AttentionMask
from langflow_jax.nn.layers import Stream, Time, linear
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Logits, cross_entropy
from langflow_jax.objectives.base import DiscreteDiffusion, Loss, Scoring, StepInfo, Terms
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling import ranked
from langflow_jax.sampling.base import Sampler, Watch
from langflow_jax.sampling.discrete import TokenSampler, undecided


def weighted_cross_entropy(logits: Array, x0: Array, weight: Array) -> Array:
    """A masked token's loss. With the weight −α′/(1 − α) = 1/t it is the continuous-time bound."""
    return weight * cross_entropy(logits, x0)


class MaskedModel(AbsorbingModel):
    """SUBS: the mask is never predicted, and visible tokens are copied, so the head skips them."""

    memory: jax.Ref | None = None

    def __init__(
        self, method: "MDLM", network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, absorbing(vocabulary), rngs)
        self.timed, self.self_conditioned = method.time_conditioning, method.self_conditioning > 0
        if self.self_conditioned:
            width, dtype = network.width, network.compute_dtype
            self.self_cond = linear(2 * width, width, rngs, dtype, bias=False, zero=True)

    def predict(
        self,
        xt: Tokens,
        t: Time,
        mask: AttentionMask = EVERYTHING,
        dropout_keys: Keys | None = None,
        self_cond: Stream | None = None,
    ) -> Logits:
        """The logits of x₀, given the input e + W·[e; c]. A `self_cond` c of None is zero."""
        x, self_cond = self.embed(xt), self_cond if self.memory is None else self.memory[...]
        if self.self_conditioned:
            c = jnp.zeros_like(x) if self_cond is None else self_cond
            x += self.self_cond(jnp.concatenate([x, c], -1))
        logits = self(x, self.timed * self.sigma(t), mask, dropout_keys)
        if self.memory is not None:
            self.memory[...] = self.summary(logits, xt)
        return logits

    def remembering(self, tokens: Tokens) -> Self:
        if not self.self_conditioned:
            return self
        model = nnx.clone(self)
        model.memory = nnx.data(jax.new_ref(jnp.zeros_like(self.embed(tokens))))
        return model

    def summary(self, logits: Logits, xt: Tokens) -> Stream:
        """p·E, the self-conditioning input."""
        masked = xt == jnp.array(self.kernel.mask_id)
        table = self.embedding[...].astype(logits.head.weight.dtype)
        expected = logits.expect(table, where=masked)
        return jnp.where(masked[..., None], expected, self.embed(xt))

    def first_pass(
        self, xt: Tokens, t: Time, mask: AttentionMask, keys: Keys | None = None
    ) -> Stream:
        return self.summary(self.predict(xt, t, mask, keys), xt)


@dataclasses.dataclass(frozen=True)
class MDLM(DiscreteDiffusion[MaskedModel]):
    """Masked diffusion: masks each token with probability 1 − α, and pays −log p(x₀)/t for it."""

    name = "mdlm"

    self_conditioning: float = 0.0
    """Share of steps that condition on a first pass, as in LangFlow."""
    time_conditioning: bool = False
    """Whether the network's time input is σ instead of zero."""
    pair_loss: schedule.PairLoss = "bound"
    """On pairs: the `bound`, as published, or a plain `cross_entropy` that favours high noise."""

    def __post_init__(self) -> None:
        schema.check_choices(self, "method")
        require(0 <= self.self_conditioning <= 1, "method.self_conditioning must be from 0 to 1.")

    @property
    def samplers(self) -> Sequence[Sampler]:
        return Unmasking(), FirstHitting(), Uncached(), *(cls() for cls in ranked.SAMPLERS)

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> MaskedModel:
        return MaskedModel(self, network, vocabulary, rngs)

    def loss(self, model: MaskedModel, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, first_dropout, dropout = randomness.split(batch.keys, 4)
        plain = model.paired and self.pair_loss == "cross_entropy"
        t, self_cond = schedule.training_time(step.uniform(time_keys), plain), None
        xt = model.corrupt(batch, t, noise_keys)
        if model.self_conditioned:
            frozen = jax.lax.stop_gradient(model)
            self_cond = jax.lax.cond(
                jax.random.bernoulli(step.key, self.self_conditioning),
                lambda: frozen.first_pass(xt, t, batch.attention_mask, first_dropout),
                lambda: jnp.zeros_like(frozen.embed(xt)),
            )
        logits = model.predict(xt, t, batch.attention_mask, dropout, self_cond)
        masked = batch.scored & (xt == model.kernel.mask_id)
        weight = per_token(jnp.ones_like(t) if plain else 1 / t, xt)
        return Loss(logits.loss(weighted_cross_entropy, batch.tokens, weight, where=masked)[0])

    def nll(self, model: MaskedModel, batch: Batch, scoring: Scoring) -> Terms:
        """The bound over all masking probabilities from 0 to 1, which leaves no prior term."""
        mask, two_pass = batch.attention_mask, model.self_conditioned and scoring.self_conditioning

        def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
            masked, weight, t = masking.mask_by_count(keys, batch.scored, u)
            xt = jnp.where(masked, jnp.array(model.kernel.mask_id), batch.tokens)
            self_cond = model.first_pass(xt, t, mask) if two_pass else None
            logits = model.predict(xt, t, mask, self_cond=self_cond)
            return weight * logits.map(cross_entropy, batch.tokens, where=masked).sum(1)

        return {"diffusion": randomness.stratified_mean(integrand, batch.keys, scoring.steps)}


class Unmasking(TokenSampler[MaskedModel]):
    """Ancestral sampling, which skips the calls that would unmask nothing."""

    name = "ancestral"
    model_type = MaskedModel
    on_grid: ClassVar[bool] = True
    cached: ClassVar[bool] = True

    def __call__(
        self, model: MaskedModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        time_keys, draw_keys = randomness.split(batch.keys, 2)
        model = model.remembering(batch.tokens)

        def fill(x: Tokens, now: Positions, t: Time, call: Array) -> Tokens:
            if watch:
                watch(undecided(x, model.kernel))
            return jnp.where(now, self.draw(model.predict(x, t), draw_keys, now), x)

        grid = steps if self.on_grid else None
        times = batch.scored * masking.reveal_times(time_keys, batch.tokens.shape[1], grid)
        x = model.all_masked(batch)
        # With self-conditioning every call changes the next one's input, so none can be skipped.
        cached = self.cached and not model.self_conditioned
        return masking.unmask(fill, x, times, None if cached else grid)


class Uncached(Unmasking):
    """Ancestral sampling that makes every call."""

    name, cached = "ancestral_uncached", False


class FirstHitting(Unmasking):
    """One call for each token, in a random order: the limit of many steps."""

    name, on_grid = "first_hitting", False

    def nfe(self, model: MaskedModel, steps: int | None, length: int) -> int:
        return length
