"""LangFlow (Chen, Liang, Sui et al., arXiv 2604.11748): flow matching, trained by cross-entropy.

1. Noising            z = α·e + σ·ε, for token embeddings e and γ = −log SNR from a Gumbel(μ, β)
2. Self-conditioning  c = ẑ(z, γ, 0) on some steps, and 0 on the others
3. The logit term     logits = W·network(z, γ, c) + b + r·(α/σ²)·z·Eᵀ,  ẑ = softmax(logits)·E
4. The loss           ℓ = −log softmax(logits)[x]
5. The schedule's fit (ℓ − H·exp(−exp(−(γ − μ)/β)))², which trains μ, β and H alone
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax import schema
from langflow_jax.continuous import schedules
from langflow_jax.continuous.noising import (
    Gamma,
    Latent,
    alpha,
    noise,
    normalise,
    per_position,
    sigma,
)
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, Tokens, Vocabulary
from langflow_jax.models.flow import FlowModel
from langflow_jax.nn.embedding_head import EmbeddingHead, Prediction, Table
from langflow_jax.nn.layers import Stream, linear
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, Output, cross_entropy, embedding_table
from langflow_jax.nn.weights import Inherited
from langflow_jax.objectives.base import Loss, Metrics, StepInfo
from langflow_jax.objectives.flow import Flow
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.parallel.sharding import replicate
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.clocks import SurestFirst
from langflow_jax.sampling.prompts import random_prompts


@dataclasses.dataclass(frozen=True)
class LangFlow(Flow["GumbelModel"]):
    """LangFlow as published: flow matching on token embeddings, trained by cross-entropy."""

    name = "langflow"

    self_conditioning: float = 0.25
    """Share of steps that condition on a first pass. 0 builds a model without that input."""
    ramp_steps: int = 5000
    """Steps over which the Gaussian logit term rises from 0 to its full weight."""
    context: float = 0.0
    """Share of rows with some positions shown clean, which teaches prompting and infilling."""
    noise_spread: float = 0.0
    """If positive, the positions of a training row have unequal noise, by up to this in logit u."""
    logit_term: bool = True
    """Whether the logits have that term at all."""
    normalise: bool = True
    """Whether embeddings are scaled to norm √width."""
    schedule: Literal["learned", "fixed", "uniform"] = "learned"
    """A `learned` Gumbel, a `fixed` one, or `uniform` time."""
    fit_pairs: bool = False
    """Learn it on pairs too. That fails on a task so easy that the loss falls to 0."""
    loc: float | None = None
    """The Gumbel's μ at the start. By default log(D / (2·log V)), which is near the fitted one."""
    scale: float = 1.0
    """The Gumbel's β at the start."""
    cutoff: float = schedules.CUTOFF
    """The probability cut from each tail of the schedule."""

    def __post_init__(self) -> None:
        schema.check_choices(self, "method")
        require(0 <= self.self_conditioning <= 1, "method.self_conditioning must be from 0 to 1.")
        require(0 <= self.context < 1, "method.context must be from 0 to below 1.")
        require(self.noise_spread >= 0, "method.noise_spread must not be negative.")
        require(self.ramp_steps >= 0, "method.ramp_steps must not be negative.")
        require(self.scale > 0, "method.scale must be positive.")
        require(0 < self.cutoff < 0.5, "method.cutoff must lie between 0 and 0.5.")

    @property
    def samplers(self) -> Sequence[Sampler]:
        return *super().samplers, SurestFirst()

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> "GumbelModel":
        return LangFlowModel(self, network, vocabulary.size, rngs)

    def loss(self, model: "GumbelModel", batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, first_dropout, dropout = randomness.split(batch.keys, 4)
        denoiser = model.denoiser(batch, dropout)

        # 1. Noising
        u = schedules.scatter(
            step.uniform(time_keys), self.noise_spread, time_keys, batch.tokens.shape[1]
        )
        gamma = jax.lax.stop_gradient(model.gamma(u))
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))

        # 2. Self-conditioning
        now = jax.random.bernoulli(step.key, self.self_conditioning)
        self_cond = first_pass_or_zero(model, batch, z, gamma, first_dropout, now)

        # 3. The logits, with the logit term of `LogitTermModel.predict`
        logits = denoiser.logits(z, gamma, self_cond)

        # 4. The loss. `terms` are its value at each position, and carry no gradient.
        total, terms = logits.loss(cross_entropy, batch.tokens, where=batch.loss_mask)
        if self.schedule != "learned" or (model.paired and not self.fit_pairs):
            return Loss(total)

        # 5. The schedule's fit
        tokens, curve = batch.scored.sum(1), model.schedule(gamma).reshape(len(e), -1)
        error = jnp.sum(terms - curve, 1, where=batch.scored) / jnp.maximum(tokens, 1)
        misfit = jnp.sum(tokens * error**2, where=self._fitted_rows(batch))
        return Loss(total + misfit, {"loss": total, "schedule_loss": misfit})

    def _fitted_rows(self, batch: Batch) -> Array | None:
        """Rows with `context` are easier than those that the schedule is for."""
        return ~random_prompts(batch, self.context).any(1) if self.context else None

    def augment(self, batch: Batch) -> Batch:
        return batch.with_given(random_prompts(batch, self.context)) if self.context else batch

    def before_step(self, model: "GumbelModel", step: Int[Array, ""]) -> None:
        model.ramp.set_value(self.logit_term * model.ramp_at(step, self.ramp_steps))

    def describe(self, model: "GumbelModel") -> Metrics:
        gumbel = model.schedule
        fitted = {"loc": gumbel.loc[...], "scale": gumbel.scale, "entropy": gumbel.entropy[...]}
        shown = {} if self.schedule == "uniform" else fitted
        return {"ramp": model.ramp[...]} | {f"schedule/{name}": x for name, x in shown.items()}

    def idle(self) -> Idle:
        return {
            **idle_if(
                self.schedule != "learned",
                "optimizer.schedule_rate method.fit_pairs",
                "unless it is learned",
            ),
            **idle_if(self.schedule == "uniform", "method.loc method.scale", "with uniform time"),
            **idle_if(not self.logit_term, "method.ramp_steps", "without the logit term"),
        }


def first_pass_or_zero(
    model: FlowModel, batch: Batch, z: Latent, gamma: Gamma, dropout_keys: Keys, now: Array
) -> Latent:
    """ẑ(z, γ, 0) without gradient, or zero. One choice serves the step, so others pay nothing."""
    model, z, gamma = jax.lax.stop_gradient((model, z, gamma))
    frozen = model.denoiser(batch, dropout_keys)
    return jax.lax.cond(now, lambda: frozen.first_pass(z, gamma), lambda: jnp.zeros_like(z))


class LogitTermModel(FlowModel):
    """The logit term is each token's Gaussian log-likelihood. The network learns the context."""

    output: Output
    embedding: nnx.Variable
    ramp: Inherited
    """r, which rises from 0 to 1 in training."""

    def head(self) -> Head:
        return self.output.head(self.backbone.config.compute_dtype, self.embedding)

    def predict(self, head: EmbeddingHead, features: Stream, z: Latent, gamma: Gamma) -> Prediction:
        """logits = W·features + b + r·(α/σ²)·z·Eᵀ, which `head` forms in one product."""
        gamma = per_position(gamma)
        return head(features, z, weight=self.ramp[...] * alpha(gamma) / sigma(gamma) ** 2)

    def ramp_at(self, step: Int[Array, ""], ramp_steps: int) -> Float[Array, ""]:
        """A run that starts from trained weights keeps the r that they had."""
        return jnp.clip(step / max(ramp_steps, 1), self.ramp[...], 1)


class Gumbel(nnx.Module):
    """The curve H·exp(−exp(−(γ − μ)/β)), fitted to the cross-entropy at γ.

    Drawing γ from the Gumbel(μ, β) then spends equal effort on each nat that the noise destroys.
    """

    role = "schedule"

    def __init__(self, loc: float, scale: float, entropy: float) -> None:
        self.loc = nnx.Param(jnp.float32(loc))
        self.log_scale = nnx.Param(jnp.float32(math.log(scale)))
        self.entropy = nnx.Param(jnp.float32(entropy))

    @property
    def scale(self) -> Float[Array, ""]:
        return jnp.exp(self.log_scale[...])

    def __call__(self, gamma: Gamma) -> Gamma:
        return self.entropy[...] * schedules.gumbel_cdf(gamma, self.loc[...], self.scale)


class GumbelModel(LogitTermModel):
    """Embeddings, a transformer, a head and the schedule. Subclasses feed the transformer."""

    def __init__(
        self, method: LangFlow, network: TransformerConfig, embedding: nnx.Variable, rngs: nnx.Rngs
    ) -> None:
        self.method, self.embedding, (size, dimension) = method, embedding, embedding.shape
        self.self_conditioned = method.self_conditioning > 0
        self.backbone = network.build(rngs)
        self.output = Output(size, network.width, network.tie_head)
        usual = math.log(dimension / (2 * math.log(size)))
        self.schedule = Gumbel(
            usual if method.loc is None else method.loc, method.scale, math.log(size)
        )
        self.ramp = Inherited(jnp.float32(0))
        if method.context:
            self.expect_given(rngs)

    def table(self) -> Table:
        return normalise(self.embedding[...]) if self.method.normalise else self.embedding[...]

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.method.schedule == "uniform":
            return schedules.linear_path(u, self.method.cutoff)
        return schedules.gumbel(u, self.schedule.loc[...], self.schedule.scale, self.method.cutoff)


class LangFlowModel(GumbelModel):
    """The paper's network: a DiT on z + W·[z; c], with embeddings as wide as its stream."""

    def __init__(
        self, method: LangFlow, network: TransformerConfig, size: int, rngs: nnx.Rngs
    ) -> None:
        width, dtype = network.width, network.compute_dtype
        super().__init__(method, network, embedding_table(size, width, rngs), rngs)
        if self.self_conditioned:
            self.self_cond = linear(2 * width, width, rngs, dtype, bias=False, zero=True)

    def inputs(self, z: Latent, gamma: Gamma, self_cond: Latent) -> Stream:
        if not self.self_conditioned:
            return z
        return z + self.self_cond(jnp.concatenate([z, self_cond], -1))

    def clean(self, tokens: Tokens) -> Stream:
        if not self.marks_given:
            return super().clean(tokens)
        return replicate(self.table())[tokens] + self.clean_flag[...]
