"""LangFlow (Chen, Liang, Sui et al., arXiv 2604.11748): flow matching, trained by cross-entropy."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax import randomness
from langflow_jax.continuous import schedules
from langflow_jax.continuous.noising import Gamma, Latent, noise, normalise
from langflow_jax.errors import require
from langflow_jax.nn.dit import DiT, DiTConfig, Stream, linear
from langflow_jax.nn.vocabulary import Output, cross_entropy, embedding_table
from langflow_jax.objectives.base import Alphabet, Batch, Buffer, Given, Loss, Tokens, Turn
from langflow_jax.objectives.flow import Flow, ramp_at
from langflow_jax.options import Idle, idle_if
from langflow_jax.randomness import Keys
from langflow_jax.sharding import whole


class Gumbel(nnx.Module):
    """The curve H·exp(−exp(−(γ − μ)/β)), fitted to the cross-entropy at γ.

    Drawing γ from the Gumbel(μ, β) then spends equal effort on each nat that the noise destroys.
    """

    def __init__(self, loc: float, scale: float, entropy: float) -> None:
        self.loc = nnx.Param(jnp.float32(loc))
        self.log_scale = nnx.Param(jnp.float32(math.log(scale)))
        self.entropy = nnx.Param(jnp.float32(entropy))

    @property
    def scale(self) -> Float[Array, ""]:
        return jnp.exp(self.log_scale[...])

    def __call__(self, gamma: Gamma) -> Float[Array, " batch"]:
        return self.entropy[...] * schedules.gumbel_cdf(gamma, self.loc[...], self.scale)


class GumbelModel(nnx.Module):
    """Embeddings, a DiT, a head and the schedule. Subclasses feed the DiT."""

    def __init__(
        self, method: "LangFlow", network: DiTConfig, embedding: nnx.Variable, rngs: nnx.Rngs
    ) -> None:
        self.method, self.self_conditioned = method, method.self_conditioning > 0
        self.embedding, (size, dimension) = embedding, embedding.shape
        self.backbone = DiT(network, rngs)
        self.output = Output(size, network.width)
        loc = math.log(dimension / (2 * math.log(size))) if method.loc is None else method.loc
        self.schedule = Gumbel(loc, method.scale, math.log(size))
        self.ramp = Buffer(jnp.float32(0))
        if method.context:
            self.clean_flag = nnx.Param(jax.random.normal(rngs.params(), (network.width,)))

    def table(self) -> Float[Array, "vocabulary dimension"]:
        return normalise(self.embedding[...]) if self.method.normalise else self.embedding[...]

    def gamma(self, u: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.method.schedule == "uniform":
            return schedules.linear_path(u, self.method.cutoff)
        return schedules.gumbel(u, self.schedule.loc[...], self.schedule.scale, self.method.cutoff)


class LangFlowModel(GumbelModel):
    """The paper's network: a DiT on z + W·[z; c], with embeddings as wide as its stream."""

    def __init__(self, method: "LangFlow", network: DiTConfig, size: int, rngs: nnx.Rngs) -> None:
        width, dtype = network.width, network.compute_dtype
        super().__init__(method, network, embedding_table(size, width, rngs), rngs)
        if self.self_conditioned:
            self.recall = linear(2 * width, width, rngs, dtype, bias=False, zero=True)

    def clean(self, tokens: Tokens) -> Stream:
        return whole(self.table())[tokens] + self.clean_flag[...]

    def inputs(self, z: Latent, gamma: Gamma, c: Latent) -> Stream:
        return z + self.recall(jnp.concatenate([z, c], -1)) if self.self_conditioned else z


def clean_positions(keys: Keys, batch: Batch, share: float) -> Bool[Array, "batch length"]:
    """In a `share` of the rows: a prefix, all but a span, or a random subset, equally often."""
    row_keys, position_keys = randomness.split(keys, 2)
    kind, a, b = randomness.uniform(row_keys, 3).T[..., None]
    place = (jnp.arange(batch.tokens.shape[1]) + 0.5) / batch.real.sum(1, keepdims=True)
    outside = (place < jnp.minimum(a, b)) | (place > jnp.maximum(a, b))
    scattered = randomness.uniform(position_keys, batch.tokens.shape[1]) < a
    return jnp.select(
        [kind < share * n / 3 for n in (1, 2, 3)], [place < a, outside, scattered], False
    )


@dataclasses.dataclass(frozen=True)
class LangFlow(Flow):
    """The paper's recipe, with its ablations as settings."""

    name: ClassVar[str] = "langflow"
    inherited: ClassVar[tuple[str, ...]] = ("ramp",)

    self_conditioning: float = 0.25
    """Share of steps that condition on a first pass. 0 builds a model without that input."""
    ramp_steps: int = 5000
    """Steps over which the Gaussian logit term rises from 0 to its full weight."""
    context: float = 0.0
    """Share of rows with some positions shown clean, which teaches prompting and infilling."""
    logit_term: bool = True
    """Whether the logits have that term at all."""
    normalise: bool = True
    """Whether embeddings are scaled to norm √width."""
    schedule: str = "learned"
    """A `learned` Gumbel, a `fixed` one, or `uniform` time on the linear path."""
    loc: float | None = None
    """The Gumbel's μ at the start. By default log(D / (2·log V)), which is near the fitted one."""
    scale: float = 1.0
    """The Gumbel's β at the start."""
    cutoff: float = schedules.CUTOFF
    """The probability cut from each tail of the schedule."""

    def __post_init__(self) -> None:
        require(0 <= self.self_conditioning <= 1, "method.self_conditioning must be from 0 to 1.")
        require(0 <= self.context < 1, "method.context must be from 0 to below 1.")
        require(self.ramp_steps >= 0, "method.ramp_steps must not be negative.")
        require(self.scale > 0, "method.scale must be positive.")
        require(0 < self.cutoff < 0.5, "method.cutoff must lie between 0 and 0.5.")
        require(
            self.schedule in ("learned", "fixed", "uniform"),
            f"method.schedule is {self.schedule!r}; choose learned, fixed or uniform.",
        )

    def idle(self) -> Idle:
        return {
            **({} if self.schedule == "learned" else super().idle()),
            **idle_if(self.schedule == "uniform", "method.loc method.scale", "with uniform time"),
            **idle_if(not self.logit_term, "method.ramp_steps", "without the logit term"),
        }

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return LangFlowModel(self, network, alphabet.size, rngs)

    def advance(self, weights: dict[str, Array], step: Int[Array, ""]) -> dict[str, Array]:
        return {"ramp": self.logit_term * ramp_at(step, self.ramp_steps, weights["ramp"])}

    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        """The cross-entropy of x given z = αe + σε, plus the squared error of the Gumbel's fit."""
        time_keys, noise_keys, draft_dropout, dropout, context_keys = randomness.split(
            batch.keys, 5
        )
        denoiser, hidden = self.denoiser(model, batch.mask, dropout), batch.real
        if self.context:
            denoiser.context = Given(
                batch.tokens, clean_positions(context_keys, batch, self.context)
            )
            hidden &= ~denoiser.context.known

        gamma = jax.lax.stop_gradient(model.gamma(turn.quantiles(time_keys)[:, 0]))
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        c = self.draft(
            denoiser,
            z,
            gamma,
            draft_dropout,
            jax.random.bernoulli(turn.key, self.self_conditioning),
        )
        where = hidden if self.context else batch.mask
        total, terms = denoiser.logits(z, gamma, c).loss(cross_entropy, batch.tokens, where=where)
        # Clean positions pay nothing, and must not lower the mean that is logged.
        figures = {"loss": total * batch.real.sum() / jnp.maximum(hidden.sum(), 1)}
        if self.schedule != "learned":
            return Loss(total, figures)

        # `terms` carry no gradient, so this trains μ, β and H alone, and on rows without context.
        tokens = batch.real.sum(1)
        error = terms.sum(1) / tokens - model.schedule(gamma)
        misfit = jnp.sum(tokens * error**2, where=hidden.sum(1) == tokens)
        return Loss(total + misfit, figures | {"schedule_loss": misfit})

    def reads_context(self) -> bool:
        return self.context > 0

    def describe(self, model: Any) -> dict[str, Float[Array, ""]]:
        if self.schedule == "uniform":
            return {"ramp": model.ramp[...]}
        gumbel = model.schedule
        return {
            "ramp": model.ramp[...],
            "schedule/loc": gumbel.loc[...],
            "schedule/scale": gumbel.scale,
            "schedule/entropy": gumbel.entropy[...],
        }
