"""Score entropy discrete diffusion (Lou, Meng and Ermon, 2024), on both of its graphs."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax.discrete import draws, masking, schedule, scores
from langflow_jax.discrete.kernels import Resampling, uniform_row_entropy
from langflow_jax.discrete.schedule import EPSILON, Times
from langflow_jax.models.base import Batch, Tokens, Vocabulary
from langflow_jax.models.tokens import TokenModel, absorbing, per_token
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.objectives.base import (
    DiscreteDiffusion,
    Loss,
    Scoring,
    StepInfo,
    Terms,
    constant_term,
)
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import Sampler, Watch
from langflow_jax.sampling.discrete import position_keys, reverse_chain


class ScoreModel(TokenModel):
    """Its outputs are log ratios of probabilities, on MDLM's schedule."""

    def rate(self, t: Times) -> Times:
        """dσ/dt."""
        return schedule.rate(t)

    def token_loss(self, raw: Array, x0: Array, xt: Array, t: Times) -> Array:
        """A masked token's loss: σ′·r is 1/t on this schedule."""
        return scores.absorbing_entropy(raw, x0) / t


class GeometricModel(ScoreModel):
    """σ rises geometrically from 10⁻⁴ to 20."""

    def sigma(self, t: Times) -> Times:
        return 1e-4 ** (1 - t) * 20**t

    def rate(self, t: Times) -> Times:
        return self.sigma(t) * math.log(20 / 1e-4)

    def token_loss(self, raw: Array, x0: Array, xt: Array, t: Times) -> Array:
        log_s = scores.log_score(raw, xt, self.sigma(t), self.kernel)
        return self.rate(t) * scores.uniform_entropy(log_s, x0, xt, self.sigma(t))


class Analytic(Sampler[ScoreModel]):
    """Tweedie τ-leaping on equal steps of t, then a clean-up to σ = 0."""

    name = "analytic"
    model_type = ScoreModel

    def leap(self, model: ScoreModel, log_s: Array, xt: Array, t: Times, s: Times) -> Array:
        elapsed = model.sigma(t) - jnp.where(s < 0, 0, model.sigma(s))
        return scores.analytic_weights(log_s, xt, elapsed, model.kernel)

    def weights(
        self, model: ScoreModel, raw: Array, xt: Array, t: Times, s: Times
    ) -> Float[Array, "... states"]:
        """Those of a step from t to s. A negative s asks for the clean-up."""
        log_s = scores.log_score(raw, xt, model.sigma(t), model.kernel)
        weights = self.leap(model, log_s, xt, t, s)
        return jnp.where((s < 0)[..., None] & (model.kernel.prior == 1), 0, weights)

    def __call__(
        self, model: ScoreModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        kernel = model.kernel

        def times(steps: int) -> Times:
            return jnp.r_[jnp.linspace(1, schedule.LAST_TIME, steps), -1]

        def draw(raw: Array, xt: Array, t: Times, s: Times, keys: Array) -> Array:
            return draws.from_weights(self.weights(model, raw, xt, t, s), keys)

        def step(x: Tokens, t: Times, s: Times, keys: Keys) -> Tokens:
            movable = None if kernel.mask_id is None else x == kernel.mask_id
            arguments = (x, *per_token((t, s), x), position_keys(keys, x.shape[1]))
            new = model.predict(x, t).map(draw, *arguments, where=movable)
            return new if movable is None else jnp.where(movable, new, x)

        return reverse_chain(step, times, model, batch, steps, watch, settle=True)


class EulerLeaps(Analytic):
    """Euler τ-leaping, then a clean-up to σ = 0."""

    name = "euler"

    def leap(self, model: ScoreModel, log_s: Array, xt: Array, t: Times, s: Times) -> Array:
        euler = scores.euler_weights(log_s, xt, (t - s) * model.rate(t), model.kernel)
        return jnp.where((s < 0)[..., None], super().leap(model, log_s, xt, t, s), euler)


class SEDD(DiscreteDiffusion[ScoreModel]):
    """The score entropy, at each position that the graph can have changed."""

    @property
    def samplers(self) -> Sequence[Sampler]:
        return Analytic(), EulerLeaps()

    def loss(self, model: ScoreModel, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        t = schedule.training_time(step.uniform(time_keys))
        xt = model.corrupt(batch, t, noise_keys)
        raw = model.predict(xt, t, batch.attention_mask, dropout)
        where = batch.loss_mask if model.mask_id is None else batch.scored & (xt == model.mask_id)
        return Loss(raw.loss(model.token_loss, batch.tokens, xt, per_token(t, xt), where=where)[0])


@dataclasses.dataclass(frozen=True)
class SEDDAbsorb(SEDD):
    """Score entropy diffusion in which tokens are masked, on MDLM's schedule."""

    name = "sedd_absorb"

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> ScoreModel:
        return ScoreModel(network, absorbing(vocabulary), rngs)

    def nll(self, model: ScoreModel, batch: Batch, scoring: Scoring) -> Terms:
        """The score entropy from t = 0 to 1, and the KL from (1 − ε)·mask + ε·uniform at t = 1."""

        def integrand(u: Times, keys: Keys) -> Float[Array, " batch"]:
            masked, weight, level = masking.mask_by_count(keys, batch.scored, u)
            xt = jnp.where(masked, jnp.array(model.kernel.mask_id), batch.tokens)
            t = level / (1 - EPSILON)
            raw = model.predict(xt, jnp.minimum(t, 1), batch.attention_mask)
            terms = raw.map(scores.absorbing_entropy, batch.tokens, where=masked)
            return (t <= 1) * weight * terms.sum(1)

        return {
            "diffusion": randomness.stratified_mean(integrand, batch.keys, scoring.steps),
            "prior": constant_term(EPSILON * math.log(model.kernel.states - 1), batch),
        }


@dataclasses.dataclass(frozen=True)
class SEDDUniform(SEDD):
    """Score entropy diffusion in which tokens are redrawn uniformly."""

    name = "sedd_uniform"

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> GeometricModel:
        return GeometricModel(network, Resampling(vocabulary.size), rngs)

    def nll(self, model: ScoreModel, batch: Batch, scoring: Scoring) -> Terms:
        """σ is not 0 at t = 0, so x₀ is decoded from that token by the forward kernel itself."""

        def integrand(t: Times, keys: Keys) -> Float[Array, " batch"]:
            xt = model.corrupt(batch, t, keys)
            raw = model.predict(xt, t, batch.attention_mask)
            terms = raw.map(model.token_loss, batch.tokens, xt, per_token(t, xt))
            return terms.sum(1, where=batch.scored)

        states = model.kernel.states
        first, last = uniform_row_entropy(states, model.sigma(jnp.array([0.0, 1.0])))
        return {
            "reconstruction": constant_term(first, batch),
            "diffusion": randomness.stratified_mean(integrand, batch.keys, scoring.steps),
            "prior": constant_term(jnp.maximum(math.log(states) - last, 0), batch),
        }
