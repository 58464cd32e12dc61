"""The update rule, as an optax chain: clipping, then AdamW or Muon on a learning-rate schedule."""

import re
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from clu import parameter_overview
from jaxtyping import Array, Float, Int

from langflow_jax.config import OptimizerConfig
from langflow_jax.nn.weights import Role, Weights, roles
from langflow_jax.spec import ModelSpec
from langflow_jax.training.muon import scale_by_muon

DECAYED = ("hidden", "matrix")
TIME = "backbone.time."


def schedule(config: OptimizerConfig, step: Int[Array, ""]) -> Float[Array, ""]:
    """The share of the peak learning rate that update `step` takes. Steps count from 1."""
    warm_up = jnp.minimum(step / max(config.warmup_steps, 1), 1.0)
    if config.decay == "none" or not config.decay_steps:
        return warm_up
    span = config.decay_steps - config.decay_from
    if config.decay == "cosine":
        decay = optax.cosine_decay_schedule(1.0, span, config.decay_floor)
    else:
        decay = optax.linear_schedule(1.0, config.decay_floor, span)
    return warm_up * decay(jnp.maximum(step - config.decay_from, 0))


def _group(config: OptimizerConfig, role: Role) -> str:
    """Checkpoints store the optimiser's state under these names."""
    if role == "schedule":
        return "schedule"
    return "matrices" if role == "hidden" and config.muon_rate else "network"


def _rates(config: OptimizerConfig) -> dict[str, float]:
    return {"matrices": config.muon_rate, "network": config.rate, "schedule": config.schedule_rate}


def clipped(spec: ModelSpec) -> dict[str, bool]:
    """A noise schedule has a loss of its own, so it shares neither the rate nor the clipping."""
    return {name: role != "schedule" for name, role in roles(spec.abstract).items()}


def make_optimizer(config: OptimizerConfig, spec: ModelSpec) -> optax.GradientTransformation:
    role_of = roles(spec.abstract)
    groups = {name: _group(config, role) for name, role in role_of.items()}
    decayed = {name: role in DECAYED for name, role in role_of.items()}

    def rule(group: str, rate: float) -> optax.GradientTransformation:
        return optax.chain(
            scale_by_muon()
            if group == "matrices"
            else optax.scale_by_adam(config.beta1, config.beta2),
            optax.add_decayed_weights(config.weight_decay, decayed),
            optax.scale_by_learning_rate(lambda count: rate * schedule(config, count + 1)),
        )

    clip = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
    rules = {x: rule(x, rate) for x, rate in _rates(config).items() if x in groups.values()}
    # The time's features are nearly constant, so all of a unit's weights move the same way.
    slower = optax.scale(min(config.time_rate / config.rate or 1.0, 1.0))
    timed = {name: name.startswith(TIME) for name in role_of}
    return optax.chain(
        optax.masked(clip, clipped(spec)),
        optax.partition(rules, groups),
        optax.masked(slower, timed),
    )


def update_ema(
    config: OptimizerConfig, ema: Weights, new: Weights, step: Int[Array, ""]
) -> Weights:
    """The decay warms up, so that a short run forgets its start."""
    rate = jnp.maximum(1 - config.average_decay, 9 / (10 + step))
    return {name: ema[name] + rate * (new[name] - ema[name]) for name in ema}


def describe(config: OptimizerConfig, spec: ModelSpec) -> str:
    """For the log: the parameters of each role, and how they are trained."""
    role_of, shapes, lines = roles(spec.abstract), spec.shapes(), ["Parameter groups:"]
    for role in sorted(set(role_of.values())):
        own: Mapping = {name: shapes[name] for name in role_of if role_of[name] == role}
        group, names = _group(config, role), (re.sub(r"\.\d+\.", ".*.", name) for name in own)
        decay = config.weight_decay * (role in DECAYED)
        lines.append(
            f"  {role}: {parameter_overview.count_parameters(own):,.0f} parameters, "
            f"{'Muon' if group == 'matrices' else 'Adam'} at learning rate "
            f"{_rates(config)[group]:g}, weight decay {decay:g}: "
            + ", ".join(dict.fromkeys(name.removeprefix("backbone.") for name in names))
        )
    if 0 < config.time_rate < config.rate and any(name.startswith(TIME) for name in role_of):
        lines.append(f"  Of those, time.* has the learning rate {config.time_rate:g}.")
    return "\n".join(lines)
