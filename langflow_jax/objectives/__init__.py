"""The methods, one to a file, and how a name and its settings become one."""

import inspect
from collections.abc import Mapping
from typing import Any

from langflow_jax import plugins, schema
from langflow_jax.errors import require
from langflow_jax.objectives.ar import Autoregressive
from langflow_jax.objectives.base import Objective
from langflow_jax.objectives.bd3lm import BD3LM
from langflow_jax.objectives.d3pm import D3PMAbsorb, D3PMNeighbor, D3PMOrdinal, D3PMUniform
from langflow_jax.objectives.diffusion_lm import DiffusionLM
from langflow_jax.objectives.distillation import DISTILLED
from langflow_jax.objectives.duo import DUO
from langflow_jax.objectives.langflow import LangFlow
from langflow_jax.objectives.langflow_plus import LangFlowPlus
from langflow_jax.objectives.mdlm import MDLM
from langflow_jax.objectives.plaid import Plaid
from langflow_jax.objectives.sedd import SEDDAbsorb, SEDDUniform

BUILT_IN: tuple[type[Objective], ...] = (
    *(LangFlow, LangFlowPlus, Plaid, DiffusionLM),
    *(Autoregressive, MDLM, SEDDAbsorb, SEDDUniform, DUO, BD3LM),
    *(D3PMAbsorb, D3PMUniform, D3PMOrdinal, D3PMNeighbor),
)
OBJECTIVES: dict[str, type[Objective]] = plugins.TABLES["objective"]
"""Every objective by name, with those that have been registered."""
OBJECTIVES.update({objective.name: objective for objective in BUILT_IN})


def objective_class(name: str) -> type[Objective]:
    """The class with this name, or for `NAME_distilled` its teacher's."""
    cls = plugins.find("objective", name.removesuffix(DISTILLED))
    missing = ", ".join(sorted(cls.__abstractmethods__))
    require(not inspect.isabstract(cls), f"The objective {cls.name} must define {missing}.")
    require(
        not hasattr(cls, "sample"),
        f"Nothing calls {cls.__name__}.sample. Make it a Sampler, and list that in `samplers`.",
    )
    return cls


def family(name: str) -> str:
    """The built-in objective that this one is, or most nearly extends. A config tunes by it."""
    names = {cls: cls.name for cls in BUILT_IN if not name.endswith(DISTILLED)}
    return next((names[cls] for cls in objective_class(name).__mro__ if cls in names), name)


def make_objective(name: str, settings: Mapping[str, Any]) -> Objective:
    """From a `method` section. A student's holds its teacher's keys beside its own."""
    cls = objective_class(name)
    if not name.endswith(DISTILLED):
        return schema.from_dict(cls, settings, "method")
    teachers = ", ".join(name for name, cls in OBJECTIVES.items() if cls.student)
    require(cls.student, f"{cls.name} has no student; only {teachers} distil.")
    assert cls.student
    own = {key: x for key, x in settings.items() if key in schema.fields(cls.student)}
    teacher = schema.from_dict(cls, {k: x for k, x in settings.items() if k not in own}, "method")
    return schema.from_dict(cls.student, own, "method", teacher=teacher)
