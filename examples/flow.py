"""A continuous objective: LangFlow's model, trained by squared error beside the cross-entropy.

langflow-jax train --plugin examples/flow.py --config quickstart:regressed --workdir runs/regressed
"""

import dataclasses

import jax

import langflow_jax
from langflow_jax.continuous.noising import noise
from langflow_jax.objectives.base import Loss
from langflow_jax.objectives.langflow_plus import LangFlowPlus
from langflow_jax.parallel import randomness


@langflow_jax.register
@dataclasses.dataclass(frozen=True)
class Regressed(LangFlowPlus):
    """LangFlow's loss, plus the squared error of the predicted embedding."""

    name = "regressed"

    weight: float = 0.1
    """Of the squared error."""

    def loss(self, model, batch, step):
        usual = super().loss(model, batch, step)
        time_keys, noise_keys, dropout_keys = randomness.split(randomness.fold(batch.keys, 99), 3)
        denoiser = model.denoiser(batch, dropout_keys)
        gamma = jax.lax.stop_gradient(model.gamma(step.uniform(time_keys)))
        e = denoiser.table[batch.tokens]
        z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
        error = ((denoiser(z, gamma, 0 * z) - e) ** 2).mean(-1).sum(where=batch.scored)
        return Loss(usual.total + self.weight * error, usual.metrics | {"squared_error": error})
