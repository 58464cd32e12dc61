"""A sampler with an option, for any MDLM checkpoint: remasking (Wang et al., 2025).

langflow-jax sample --plugin examples/sampler.py --checkpoint RUN --sampler remasking --remask 0.1
"""

import dataclasses

import jax.numpy as jnp

import langflow_jax
from langflow_jax.objectives.mdlm import MaskedModel
from langflow_jax.parallel import randomness
from langflow_jax.sampling.discrete import ChainSampler


@langflow_jax.register
@dataclasses.dataclass(frozen=True)
class Remasking(ChainSampler):
    """Ancestral sampling in which a visible token may be masked again."""

    name = "remasking"
    model_type = MaskedModel

    remask: float = 0.02
    """The probability of that in one step. 0 is plain ancestral sampling."""

    def step(self, model, x, t, s, keys):
        draw_keys, coin_keys = randomness.split(keys, 2)
        masked = x == model.kernel.mask_id
        drawn = self.draw(model.predict(x, t), draw_keys, where=masked)
        # The share t of the tokens is masked now, and s must be after the step.
        hide = jnp.minimum(self.remask, s / jnp.maximum(1 - t, 1e-6))
        stay = (s - hide * (1 - t)) / t
        coins = randomness.uniform(coin_keys, x.shape[1])
        hidden = coins < jnp.where(masked, stay[:, None], hide[:, None])
        return jnp.where(hidden, model.kernel.mask_id, jnp.where(masked, drawn, x))
