"""Masked diffusion (Sahoo et al., 2024), optionally with self-conditioning."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from langflow_jax import randomness
from langflow_jax.discrete import masking, schedule
from langflow_jax.errors import require
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import DiTConfig, Stream, linear
from langflow_jax.nn.vocabulary import Logits, cross_entropy
from langflow_jax.objectives import base, tokens
from langflow_jax.objectives.base import Alphabet, Batch, Tokens
from langflow_jax.randomness import Keys

Times = Float[Array, " batch"]


def weighted_cross_entropy(logits: Array, x0: Array, weight: Array) -> Array:
    """A masked token's loss. With the weight −α′/(1 − α) = 1/t it is the continuous-time bound."""
    return weight * cross_entropy(logits, x0)


class MaskedModel(tokens.TokenModel):
    """SUBS: the mask is never predicted, and visible tokens are copied, so the head skips them."""

    def __init__(
        self, method: "MDLM", network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, tokens.absorbing(alphabet), rngs)
        self.timed, self.self_conditioned = method.time_conditioning, method.self_conditioning > 0
        if self.self_conditioned:
            width, dtype = network.width, network.compute_dtype
            self.recall = linear(2 * width, width, rngs, dtype, bias=False, zero=True)

    def predict(
        self, xt: Tokens, t: Times, c: Stream | None, sight: Sight, keys: Keys | None = None
    ) -> Logits:
        """The logits given the input e + W·[e; c]. A `c` of None is zero."""
        x = self.embed(xt)
        if self.self_conditioned:
            x += self.recall(jnp.concatenate([x, jnp.zeros_like(x) if c is None else c], -1))
        return self(x, self.timed * schedule.sigma(t), sight, keys)

    def summary(self, logits: Logits, xt: Tokens) -> Stream:
        """p·E, the self-conditioning input."""
        masked = xt == jnp.array(self.kernel.mask_id)
        table = self.embedding[...].astype(logits.head.weight.dtype)
        expected = logits.expect(table, where=masked)
        return jnp.where(masked[..., None], expected, self.embed(xt))

    def first_pass(self, xt: Tokens, t: Times, sight: Sight, keys: Keys | None = None) -> Stream:
        return self.summary(self.predict(xt, t, None, sight, keys), xt)


@dataclasses.dataclass(frozen=True)
class MDLM(base.Objective):
    """Masks each token with probability 1 − α, and pays −log p(x₀)/t for it."""

    name: ClassVar[str] = "mdlm"
    estimators: ClassVar[Mapping[str, base.Estimator]] = {"elbo": base.Estimator("bound", 32)}
    samplers: ClassVar[tuple[str, ...]] = ("ancestral", "first_hitting", "ancestral_uncached")
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature", "nucleus")

    self_conditioning: float = 0.0
    """Share of steps that condition on a first pass, as in LangFlow."""
    time_conditioning: bool = False
    """Whether the network's time input is σ instead of zero."""

    def __post_init__(self) -> None:
        require(0 <= self.self_conditioning <= 1, "method.self_conditioning must be from 0 to 1.")

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return MaskedModel(self, network, alphabet, rngs)

    def loss(self, model: Any, batch: Batch, turn: base.Turn) -> base.Loss:
        time_keys, noise_keys, draft_dropout, dropout = randomness.split(batch.keys, 4)
        t, sight = schedule.training_time(turn.quantiles(time_keys)[:, 0]), Sight(keys=batch.mask)
        xt = model.kernel.corrupt(batch.tokens, schedule.sigma(t), noise_keys)
        c = None
        if model.self_conditioned:
            frozen = jax.lax.stop_gradient(model)
            c = jax.lax.cond(
                jax.random.bernoulli(turn.key, self.self_conditioning),
                lambda: frozen.first_pass(xt, t, sight, draft_dropout),
                lambda: jnp.zeros_like(frozen.embed(xt)),
            )
        return tokens.plain_loss(
            model.predict(xt, t, c, sight, dropout),
            weighted_cross_entropy,
            batch.tokens,
            tokens.per_token(1 / t, xt),
            where=batch.real & (xt == model.kernel.mask_id),
        )

    def nll(
        self, model: Any, batch: Batch, scoring: base.Scoring, effort: base.Effort
    ) -> base.Terms:
        """The bound over all masking probabilities from 0 to 1, which leaves no prior term."""
        sight, two_pass = (
            Sight(keys=batch.mask),
            model.self_conditioned and scoring.self_conditioning,
        )

        def integrand(u: Times, keys: Keys) -> Float[Array, " batch"]:
            masked, weight, t = masking.mask_by_count(keys, batch.real, u)
            xt = jnp.where(masked, model.kernel.mask_id, batch.tokens)
            logits = model.predict(
                xt, t, model.first_pass(xt, t, sight) if two_pass else None, sight
            )
            return weight * logits.map(cross_entropy, batch.tokens, where=masked).sum(1)

        return {"diffusion": randomness.stratified_mean(integrand, batch.keys, effort.steps)}

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        return length if sampler == "first_hitting" else super().calls(sampler, steps, length)

    def sample(
        self,
        model: Any,
        keys: Keys,
        sampling: base.Sampling,
        given: base.Given,
        watch: base.Watch | None = None,
    ) -> Tokens:
        time_keys, draw_keys = randomness.split(keys, 2)
        draw_keys = randomness.token_keys(draw_keys, jnp.arange(sampling.length))
        mask_id = model.kernel.mask_id

        def fill(state: tuple, now: Bool[Array, "batch length"], t: Times, call: Array) -> tuple:
            x, c = state
            if watch:
                watch(call, jnp.where(x == mask_id, -1, x))
            logits = model.predict(x, t, c, Sight())
            filled = jnp.where(now, tokens.draw_tokens(logits, draw_keys, sampling, now), x)
            return filled, None if c is None else model.summary(logits, x)

        grid = None if sampling.sampler == "first_hitting" else sampling.steps
        times = jnp.where(given.known, 0, masking.reveal_times(time_keys, sampling.length, grid))
        x = given.apply(jnp.full_like(given.tokens, mask_id))
        c = jnp.zeros_like(model.embed(x)) if model.self_conditioned else None
        # With self-conditioning every call changes the next one's input, so none can be skipped.
        uncached = model.self_conditioned or sampling.sampler == "ancestral_uncached"
        return masking.unmask(fill, (x, c), times, grid if uncached else None)[0]
