"""A config's programs, traced on arguments that have a shape and a place but no values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from langflow_jax import sharding
from langflow_jax.config import Config
from langflow_jax.evaluation import likelihood, sampling
from langflow_jax.objectives import OBJECTIVES, STUDENTS
from langflow_jax.objectives.base import Effort, Scoring
from langflow_jax.planning.plan import planned_blueprint
from langflow_jax.training.state import abstract_state
from langflow_jax.training.step import trace_step

WORK = ("train", "sample", "score")


def every() -> list[tuple[str, str]]:
    """Each objective and student, with each work that it does."""
    return [
        (name, work)
        for name, objective in (OBJECTIVES | STUDENTS).items()
        for work in WORK
        if work != "score" or objective.estimators
    ]


def trace(config: Config, work: str, mesh: Mesh | AbstractMesh) -> jax.stages.Traced:
    """`train`, `sample[:SAMPLER]` or `score[:ESTIMATOR]`, on `train.batch_size` rows."""
    blueprint, padded = planned_blueprint(config), config.data.packing == "padded"
    kind, _, variant = work.partition(":")
    if kind == "train":
        return trace_step(blueprint, config, mesh, padded)

    def rows(dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
        place = NamedSharding(mesh, sharding.ROWS)
        return jax.ShapeDtypeStruct((config.train.batch_size, *shape), dtype, sharding=place)

    tokens, mask = (rows(dtype, blueprint.alphabet.length) for dtype in (jnp.int32, bool))
    weights = abstract_state(blueprint, config.optimizer, mesh).averaged
    numbers, seed = rows(jnp.uint32), np.uint32(0)
    with sharding.on(mesh):
        if kind == "sample":
            how = sampling.choose(blueprint, variant or None)
            return sampling.sample_batch.trace(
                blueprint, how, None, seed, weights, numbers, tokens, mask
            )
        scoring = Scoring(variant or next(iter(blueprint.objective.estimators)))
        arguments = (weights, tokens, mask if padded else None, numbers, numbers)
        return likelihood.score_batch.trace(blueprint, scoring, Effort(2), seed, *arguments)
