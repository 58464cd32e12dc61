"""A sampler that gives each position of a flow its own noise level, as `noise_spread` trains."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax.continuous.noising import Latent, noise
from langflow_jax.discrete import draws
from langflow_jax.models.base import Batch, LanguageModel, Positions, Tokens
from langflow_jax.models.flow import FlowModel
from langflow_jax.parallel import randomness
from langflow_jax.sampling.base import Sampler, Watch, check_temperature
from langflow_jax.sampling.discrete import position_keys

DECIDED, OPEN = 0.01, 0.98
"""The schedule's u at a position whose token is chosen, and at any other."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurestFirst(Sampler[FlowModel]):
    """Decides the positions with the least entropy, equally many each call. Others stay noise."""

    name = "surest"
    model_type: ClassVar[type[LanguageModel]] = FlowModel

    temperature: float = 1.0
    """Divides the logits. 0 takes the likeliest token."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_temperature(self.temperature)

    def _candidates(
        self, logits: Float[Array, "tokens states"], keys: Array
    ) -> tuple[Array, Array]:
        log_p = jax.nn.log_softmax(logits)
        drawn = draws.categorical(draws.sharpen(logits, self.temperature), keys)
        return drawn, -jnp.sum(jnp.exp(log_p) * log_p, -1)

    def __call__(
        self, model: FlowModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        denoiser = model.denoiser(batch if model.reads_given else None)
        length = batch.tokens.shape[1]

        def step(call: Int[Array, ""], state: tuple[Tokens, Positions, Latent]) -> tuple:
            x, undecided, c = state
            noise_keys, draw_keys = randomness.split(randomness.fold(batch.keys, call), 2)
            gamma = model.gamma(jnp.where(undecided, OPEN, DECIDED))
            epsilon = randomness.normal(noise_keys, *c.shape[1:]) * undecided[..., None]
            z = noise(jnp.where(undecided[..., None], c, denoiser.table[x]), gamma, epsilon)
            if watch:
                watch(jnp.where(undecided, -1, x), z)
            c, logits, _ = denoiser.predict(z, gamma, c)
            drawn, entropy = logits.map(self._candidates, position_keys(draw_keys, length))

            # With more calls than positions, the first ones only refine the self-conditioning.
            share = undecided.sum(1, keepdims=True) // (steps - call)
            rank = jnp.argsort(jnp.argsort(jnp.where(undecided, entropy, jnp.inf), 1), 1)
            return jnp.where(undecided, drawn, x), undecided & (rank >= share), c

        start = batch.tokens, batch.scored, jnp.zeros_like(denoiser.table[batch.tokens])
        return jax.lax.fori_loop(0, steps, step, start)[0]
