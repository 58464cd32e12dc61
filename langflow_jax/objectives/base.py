"""What an objective is: the contract between a method and the trainer, evaluator and commands."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from langflow_jax.errors import UserError
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.options import Idle
from langflow_jax.randomness import Keys, stratum

Tokens = Int[Array, "batch length"]
Terms = dict[str, Float[Array, " batch"]]


class Buffer(nnx.Variable):
    """An array that is stored with a model but is not trained, and so not averaged."""


@dataclasses.dataclass(frozen=True)
class Alphabet:
    """What a model must know of its data."""

    size: int
    """Token ids run from 0 to size − 1."""
    length: int
    """Tokens in a training row."""
    mask_id: int | None = None
    """The tokenizer's own mask token, if it has one. It never occurs in data."""
    classes: tuple[str, ...] = ()
    """The labels that the model can be asked for."""

    def check(self, ids: Int[np.ndarray, "..."]) -> None:
        """Refuses ids that the model cannot take. On a device they would be clamped silently."""
        wrong = ids[(ids < 0) | (ids >= self.size) | (ids == self.mask_id)]
        if wrong.size:
            why = "the mask token" if wrong[0] == self.mask_id else "outside the vocabulary"
            raise UserError(
                f"The id {wrong[0]} is {why}. This model takes ids 0 to {self.size - 1}."
            )


class Batch(NamedTuple):
    """Rows of tokens, each with its own random key."""

    tokens: Tokens
    mask: Bool[Array, "batch length"] | None
    """False on padding, which ends a row. None if there is no padding."""
    keys: Keys

    @property
    def real(self) -> Bool[Array, "batch length"]:
        return jnp.ones(self.tokens.shape, bool) if self.mask is None else self.mask


class Turn(NamedTuple):
    """Where a batch stands in training."""

    step: Int[Array, ""]
    """The number of this update, from 1."""
    key: Key[Array, ""]
    """For choices that hold for the whole step."""
    rows: Int[Array, " batch"]
    """Each row's index in the global batch."""
    batch_size: int

    def quantiles(self, keys: Keys, parts: int = 1) -> Float[Array, "batch parts"]:
        """Uniform draws for the parts of each row, stratified over the global batch's parts."""
        strata = parts * self.rows[:, None] + jnp.arange(parts)
        return stratum(keys, strata, parts * self.batch_size)


class Loss(NamedTuple):
    """Sums over the scored tokens of a batch. The trainer divides by their number."""

    total: Float[Array, ""]
    """What is differentiated."""
    figures: dict[str, Float[Array, ""]]
    """What is logged. `loss` is always among them."""


@dataclasses.dataclass(frozen=True)
class Estimator:
    """One way to score a model."""

    kind: Literal["exact", "bound", "not_a_bound"]
    steps: int = 1
    """The default number of solver intervals, or of draws for each row."""
    discretised: bool = False
    """Whether `steps` are a solver's, so that too few of them bias the figure."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The choices that define a likelihood figure, apart from the number of steps."""

    estimator: str
    self_conditioning: bool = True
    """False scores the one-pass model, where the objective has a two-pass one."""


class Effort(NamedTuple):
    """How hard an estimator works. These are arrays, so changing them compiles nothing."""

    steps: Int[ArrayLike, ""]
    """Solver intervals, or draws for each row."""
    steady: Bool[ArrayLike, ""] = False
    """Keeps one probe along a solver's path, so that two step counts differ only by their error."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The choices that define a sampler."""

    sampler: str
    steps: int
    """Network calls."""
    length: int
    temperature: float = 1.0
    """Divides the logits."""
    nucleus: float = 1.0
    """Draws only from the likeliest tokens whose total probability is at most this."""
    grid: str = ""
    """Continuous: levels from end to end of the schedule (`ends`), or at its `midpoints`."""
    noise: float = 1.0
    """Continuous, for the ancestral sampler: 0 follows the flow, and 1 is the reverse process."""
    warmth: float = 1.0
    """Continuous: w in ẑ_cold + w·(ẑ_warm − ẑ_cold), which guides by self-conditioning."""
    guide: Callable | None = None
    """Continuous: a function from a `steering.Prediction` to a log weight for each row."""
    label: str | None = None
    """The class to write, for a model that was trained with labels."""
    guidance: float = 1.0
    """w in classifier-free guidance: 0 ignores the label, 1 is the conditional model."""
    conditional: bool = False
    """Whether any tokens are given."""


class Given(NamedTuple):
    """Tokens that a sample must contain."""

    tokens: Tokens
    known: Bool[Array, "batch length"]

    def apply(self, tokens: Tokens) -> Tokens:
        return jnp.where(self.known, self.tokens, tokens)


Watch = Callable[[Int[Array, ""], Tokens], None]
"""Shown the call's number and the tokens so far, with −1 where nothing is decided."""


def log_unigram(rows: Int[np.ndarray, "rows length"], states: int) -> Float[np.ndarray, " states"]:
    """The log frequency of each state, over the uniform one. Each count has ½ added."""
    counts = np.bincount(rows[rows >= 0], minlength=states) + 0.5
    return np.log(counts / counts.mean()).astype(np.float32)


class Objective(abc.ABC):
    """A method: frozen settings that build a model, and train, score and sample it.

    Its fields are the `method` section of a config. The array methods are pure and run under jit.
    """

    name: ClassVar[str]
    estimators: ClassVar[Mapping[str, Estimator]]
    """The first is the default."""
    samplers: ClassVar[tuple[str, ...]]
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature",)
    """The optional fields of `Sampling` that this method's samplers follow."""
    left_to_right: ClassVar[bool] = False
    """Such a model does not score position 0, takes only a prefix as given, and has no end."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """Buffers that the parameters depend on, which `train.init_from` takes along."""

    @abc.abstractmethod
    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        """A freshly initialised `nnx.Module`. Its `schedule.*` parameters get their own rate."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        """The training loss."""

    @abc.abstractmethod
    def nll(self, model: Any, batch: Batch, scoring: Scoring, effort: Effort) -> Terms:
        """Named terms that sum to −log p of each row, or to an estimate of a bound on it."""

    @abc.abstractmethod
    def sample(
        self, model: Any, keys: Keys, sampling: Sampling, given: Given, watch: Watch | None = None
    ) -> Tokens:
        """One row for each key."""

    def scored(self, batch: Batch) -> Bool[Array, "batch length"]:
        """The positions that the loss and the likelihood count."""
        real = jnp.asarray(batch.real)
        return real.at[:, 0].set(False) if self.left_to_right else real

    def idle(self) -> Idle:
        """The config's keys that do nothing with these settings, which an override may not set."""
        return {"optimizer.schedule_rate": f"on {self.name}, which learns no noise schedule here"}

    def calibration_interval(self) -> int:
        """The steps between calls of `calibrate`, or 0 for none."""
        return 0

    def monitor(self) -> str:
        """The estimator that is cheap enough to run during training."""
        return next(iter(self.estimators))

    def default_sampler(self, steps: int | None) -> str:
        """The sampler that does best with this many network calls."""
        return self.samplers[0]

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        """The network calls that a sampler makes when asked for `steps`, or for its default."""
        return steps or 128

    def statistics(
        self, alphabet: Alphabet, rows: Int[np.ndarray, "rows length"]
    ) -> dict[str, np.ndarray]:
        """Starting values, by name, that come from a sample of training rows. Padding is −1."""
        return {}

    def advance(self, weights: dict[str, Array], step: Int[Array, ""]) -> dict[str, Array]:
        """The values, by name, of the buffers that follow the step."""
        return {}

    def observe(self, buffers: dict[str, Array], figures: dict[str, Array]) -> dict[str, Array]:
        """New values, by name, of the buffers that follow a step's figures, which are per token."""
        return {}

    def calibrate(self, model: Any, batch: Batch, parts: int = 1) -> dict[str, Array]:
        """New values, by name, of the buffers that are tuned on held-out rows.

        The network fits only one of the batch's `parts` at a time: see `sharding.sum_in_parts`.
        """
        return {}

    def describe(self, model: Any) -> dict[str, Float[Array, ""]]:
        """Scalars of the model that are worth logging, such as its schedule."""
        return {}

    def profile(self, model: Any, batch: Batch) -> dict[str, Float[Array, " points"]]:
        """Curves against the noise level, as means over held-out tokens, for the report."""
        return {}
