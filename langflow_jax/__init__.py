"""Train, sample and fairly compare diffusion language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from langflow_jax.plugins import register

if TYPE_CHECKING:
    from langflow_jax.api import batches, create, distill, evaluate, load, train
    from langflow_jax.model import Model
    from langflow_jax.report.page import write_report

__all__ = [
    "Model",
    "batches",
    "create",
    "distill",
    "evaluate",
    "load",
    "register",
    "train",
    "write_report",
]
_OUTSIDE_API = {"Model": "model", "write_report": "report.page"}


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, which `langflow-jax --help` should not pay.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.{_OUTSIDE_API.get(name, 'api')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
