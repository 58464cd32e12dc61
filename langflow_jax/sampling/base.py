"""What a sampler is: a frozen dataclass whose fields are its options, and so flags and keywords."""

import abc
import dataclasses
from typing import ClassVar, Generic, Protocol, TypeVar

from jaxtyping import Array, Float

from langflow_jax.errors import require
from langflow_jax.models.base import Batch, LanguageModel, Tokens
from langflow_jax.options import Idle, idle_if

Model = TypeVar("Model", bound=LanguageModel)

COLDEST = 1e-6


class Watch(Protocol):
    """Is shown the state at each network call, for a trajectory."""

    def __call__(
        self, tokens: Tokens, latents: Float[Array, "batch length dimension"] | None = None
    ) -> None:
        """`tokens` has −1 where nothing is decided yet."""


def check_size(**options: float) -> None:
    for name, value in options.items():
        require(abs(value) <= 1e6, f"The option {name} must be finite, and at most 1e6.")


def check_temperature(temperature: float) -> None:
    require(
        temperature == 0 or COLDEST <= temperature <= 1e6,
        "The temperature must be positive, from 1e-6 to 1e6, or 0 for greedy decoding.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler(abc.ABC, Generic[Model]):
    """A way to draw rows from a model. Its array methods are pure, and run under jit."""

    plugin_kind: ClassVar[str] = "sampler"
    name: ClassVar[str]
    model_type: ClassVar[type[LanguageModel]] = LanguageModel
    """A registered sampler is offered for every model of this class."""

    label: str | None = None
    """The class to write, for a model that was trained with labels."""
    guidance: float = 1.0
    """The classifier-free guidance weight: 0 ignores the label, and above 1 exaggerates it."""
    default_steps: int = dataclasses.field(default=128, repr=False)

    def __post_init__(self) -> None:
        check_size(guidance=self.guidance)
        require(
            self.guidance == 1 or self.label is not None, "Guidance needs a label to guide towards."
        )

    @abc.abstractmethod
    def __call__(
        self, model: Model, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        """A row for each of the batch's keys, with its given tokens, in `steps` network calls."""

    def nfe(self, model: Model, steps: int | None, length: int) -> int:
        """The network calls that it makes when asked for `steps`, or for its default."""
        return steps or self.default_steps

    def suits(self, steps: int | None) -> bool:
        """An objective's default sampler is the first that suits the number of calls."""
        return True

    def idle(self, model: Model) -> Idle:
        """The options that do nothing for this model."""
        return idle_if(not hasattr(model, "classes"), "label", "on a model trained without labels")
