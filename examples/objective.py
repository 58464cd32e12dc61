"""An objective with a setting: MDLM, with another weight than the bound's 1/t.

langflow-jax train --plugin examples/objective.py --config quickstart:reweighted \
    --config.method.power=0.25 --workdir runs/reweighted
"""

import dataclasses

import langflow_jax
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.objectives.base import Loss
from langflow_jax.objectives.mdlm import MDLM
from langflow_jax.parallel import randomness


@langflow_jax.register
@dataclasses.dataclass(frozen=True)
class Reweighted(MDLM):
    """Masked diffusion in which a masked token weighs t^(−power)."""

    name = "reweighted"

    power: float = 0.5
    """1 trains on the bound, and 0 weighs all masked tokens alike."""

    def loss(self, model, batch, step):
        time_keys, noise_keys, dropout_keys = randomness.split(batch.keys, 3)
        t = step.uniform(time_keys)
        xt = model.corrupt(batch, t, noise_keys)
        logits = model.predict(xt, t, batch.attention_mask, dropout_keys)
        masked = batch.scored & (xt == model.kernel.mask_id)
        nats = logits.map(cross_entropy, batch.tokens, where=masked).sum(1)
        return Loss((nats * t**-self.power).sum(), {"bound": (nats / t).sum()})
