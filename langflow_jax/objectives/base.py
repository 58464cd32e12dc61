"""What an objective is: the contract between a method and the trainer, evaluator and commands."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from langflow_jax import schema
from langflow_jax.models.base import Batch, LanguageModel, Positions, Vocabulary
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.options import Idle
from langflow_jax.parallel.randomness import Keys, stratum
from langflow_jax.sampling.base import Sampler

Model = TypeVar("Model", bound=LanguageModel)
Metrics = dict[str, Float[Array, ""]]
Terms = dict[str, Float[Array, " batch"]]


class StepInfo(NamedTuple):
    """Where a batch stands in training."""

    number: Int[Array, ""]
    """Of this update, from 1."""
    key: Key[Array, ""]
    """For choices that hold for the whole step."""
    rows: Int[Array, " batch"]
    """Each row's index in the global batch."""
    batch_size: int

    def uniform(self, keys: Keys) -> Float[Array, " batch"]:
        """A draw from (0, 1) for each row, stratified over the global batch."""
        return self.uniform_parts(keys, 1)[:, 0]

    def uniform_parts(self, keys: Keys, parts: int) -> Float[Array, "batch parts"]:
        """The same for each of a row's parts, such as its blocks."""
        strata = parts * self.rows[:, None] + jnp.arange(parts)
        return stratum(keys, strata, parts * self.batch_size)


class Loss(NamedTuple):
    """Sums over the scored tokens of a batch. The trainer divides by their number."""

    total: Float[Array, ""]
    """What is differentiated."""
    metrics: Metrics = {}  # noqa: RUF012
    """What is logged beside it. An entry `loss` is logged in its place."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """How an estimator works. The first two are arrays, so changing them compiles nothing."""

    steps: Int[ArrayLike, ""]
    """Solver intervals, or draws for each row."""
    steady: Bool[ArrayLike, ""] = False
    """Keeps one probe along a solver's path, so that two step counts differ only by their error."""
    self_conditioning: bool = dataclasses.field(default=True, metadata={"static": True})
    """False scores the one-pass model, where the objective has a two-pass one."""


class Estimator(NamedTuple):
    """One way to score a model. Unless exact, `nll` averages over `scoring.steps` draws."""

    nll: Callable[..., Terms]
    """(model, batch, scoring) → named terms that sum to −log p of each row's scored tokens."""
    kind: Literal["exact", "bound", "not_a_bound"]
    steps: int = 1
    """The default number of solver intervals, or of draws for each row."""
    discretised: bool = False
    """Whether `steps` are a solver's, so that too few of them bias the result."""


class Objective(abc.ABC, Generic[Model]):
    """A method: a frozen dataclass that builds a model, and gives its loss, bounds and samplers.

    Its fields are the `method` section of a config. The array methods are pure and run under jit.
    `hooks` has the protocols that it may meet besides.
    """

    plugin_kind: ClassVar[str] = "objective"
    name: ClassVar[str]
    left_to_right: ClassVar[bool] = False
    """Such a model does not score position 0, takes only a prefix as given, and has no end."""
    student: ClassVar[type | None] = None
    """The `distillation.Student` that `distill` trains from it."""

    @abc.abstractmethod
    def build(self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs) -> Model:
        """A freshly initialised model, around `network.build(rngs)`."""

    @abc.abstractmethod
    def loss(self, model: Model, batch: Batch, step: StepInfo) -> Loss:
        """The training loss."""

    @property
    def estimators(self) -> Mapping[str, Estimator]:
        """The first is the default. Training logs the first that needs no solver."""
        return {}

    @property
    def samplers(self) -> Sequence[Sampler]:
        """Each with its default options."""
        return ()

    def scored(self, batch: Batch) -> Positions:
        """The positions that the loss and the likelihood count."""
        return batch.scored.at[:, 0].set(False) if self.left_to_right else batch.scored

    def idle(self) -> Idle:
        """The config's keys that do nothing with these settings, which an override may not set."""
        return {}

    def settings(self) -> dict[str, Any]:
        """The `method` section."""
        return schema.to_dict(self)


class DiscreteDiffusion(Objective[Model]):
    """An objective with one bound, the ELBO, which is a mean over draws of noise."""

    draws: ClassVar[int] = 32

    @abc.abstractmethod
    def nll(self, model: Model, batch: Batch, scoring: Scoring) -> Terms:
        """The bound's terms for each row, from `scoring.steps` draws."""

    @property
    def estimators(self) -> Mapping[str, Estimator]:
        return {"elbo": Estimator(self.nll, "bound", self.draws)}


def constant_term(value: Float[Array, ""] | float, batch: Batch) -> Float[Array, " batch"]:
    """A term of a bound that is the same for every token."""
    return value * batch.scored.sum(1)
