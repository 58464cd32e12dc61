"""A config's programs, traced on arguments that have a shape and a place but no values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from langflow_jax.config import Config
from langflow_jax.evaluation import likelihood
from langflow_jax.objectives import OBJECTIVES, make_objective
from langflow_jax.objectives.base import Scoring
from langflow_jax.parallel import sharding
from langflow_jax.planning.plan import planned_spec
from langflow_jax.sampling import generate
from langflow_jax.training.state import abstract_state
from langflow_jax.training.step import trace_step

WORK = ("train", "sample", "score")


def every() -> list[tuple[str, str]]:
    """Each objective and student, with each work that it does."""
    names = [*OBJECTIVES, *(f"{name}_distilled" for name, cls in OBJECTIVES.items() if cls.student)]
    return [
        (name, work)
        for name in names
        for work in WORK
        if work != "score" or make_objective(name, {}).estimators
    ]


def trace(config: Config, work: str, mesh: Mesh | AbstractMesh) -> jax.stages.Traced:
    """`train`, `sample[:SAMPLER]` or `score[:ESTIMATOR]`, on `train.batch_size` rows."""
    spec, padded = planned_spec(config), config.data.packing == "padded"
    kind, _, variant = work.partition(":")
    if kind == "train":
        return trace_step(spec, config, mesh, padded)

    def rows(dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
        place = NamedSharding(mesh, sharding.ROWS)
        return jax.ShapeDtypeStruct((config.train.batch_size, *shape), dtype, sharding=place)

    tokens, mask = (rows(dtype, spec.vocabulary.length) for dtype in (jnp.int32, bool))
    weights = abstract_state(spec, config.optimizer, mesh).ema_weights
    numbers, seed = rows(jnp.uint32), np.uint32(0)
    with sharding.on(mesh):
        if kind == "sample":
            how = generate.choose(spec, variant or None)
            return generate.sample_batch.trace(
                spec, how, False, seed, weights, numbers, tokens, None
            )
        estimator = variant or next(iter(spec.objective.estimators))
        arguments = (weights, tokens, mask if padded else None, numbers, numbers)
        return likelihood.score_batch.trace(spec, estimator, Scoring(2), seed, *arguments)
