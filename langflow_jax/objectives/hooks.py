"""Optional protocols. An objective that has one of these methods gets it called.

Those that return nothing set variables of the model that they are given, with `set_value`.
"""

from typing import Protocol, TypeVar, runtime_checkable

from jaxtyping import Array, Float, Int

from langflow_jax.models.base import Batch, CorpusSample, LanguageModel
from langflow_jax.objectives.base import Metrics

Model = TypeVar("Model", bound=LanguageModel, contravariant=True)


@runtime_checkable
class StartsFromCorpus(Protocol[Model]):
    def start_from_corpus(self, model: Model, rows: CorpusSample) -> None:
        """Sets starting values, on the host. The model's variables hold only shapes."""


@runtime_checkable
class BeforeStep(Protocol[Model]):
    def before_step(self, model: Model, step: Int[Array, ""]) -> None:
        """Sets the buffers that follow the number of the coming update."""


@runtime_checkable
class AfterStep(Protocol[Model]):
    def after_step(self, model: Model, metrics: Metrics) -> None:
        """Sets the buffers that follow an update's metrics, which are means over its tokens."""


@runtime_checkable
class Augments(Protocol):
    def augment(self, batch: Batch) -> Batch:
        """Changes a training batch before its scored tokens are counted."""


@runtime_checkable
class Calibrates(Protocol[Model]):
    @property
    def calibrate_every(self) -> int:
        """The steps between calls, or 0 for none."""

    def calibrate(self, model: Model, batch: Batch, parts: int) -> None:
        """Tunes buffers on held-out rows, of which one of `parts` fits in memory at a time."""


@runtime_checkable
class Describes(Protocol[Model]):
    def describe(self, model: Model) -> Metrics:
        """Scalars of the model that are worth logging, such as its schedule."""


@runtime_checkable
class Profiles(Protocol[Model]):
    def profile(self, model: Model, batch: Batch) -> dict[str, Float[Array, " points"]]:
        """Curves against the noise level, as means over held-out tokens, for the report."""
