"""Students of a few network calls. Each is an objective that holds its teacher's.

A student starts from its teacher's weights, by `train.init_from`, and keeps a frozen copy of them
among its buffers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.continuous.noising import Latent, sigma, sqrt_snr
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, CorpusSample, LanguageModel, Positions, Vocabulary
from langflow_jax.models.flow import Denoiser, FlowModel
from langflow_jax.nn.embedding_head import Prediction
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head
from langflow_jax.nn.weights import Buffer
from langflow_jax.objectives.base import Loss, Metrics, Objective, StepInfo
from langflow_jax.objectives.hooks import Describes, StartsFromCorpus
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.continuous import Euler, midpoints

Model = TypeVar("Model", bound=LanguageModel)

DISTILLED = "_distilled"


def _slot(path: tuple) -> str:
    """The buffer that holds the teacher's copy of a parameter."""
    return "_".join(str(part) for part in path if part != "unlabelled")


@dataclasses.dataclass(frozen=True)
class Student(Objective[Model], Generic[Model]):
    """Trains its teacher's model further, beside a frozen copy."""

    teacher: Objective[Model] = dataclasses.field(repr=False, kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.teacher.name + DISTILLED

    def settings(self) -> dict[str, Any]:
        return self.teacher.settings() | super().settings()

    def suggested(self, steps: int, vocabulary: Vocabulary) -> dict[str, Any]:
        """Settings that suit a run of this many steps."""
        return {}

    def idle(self) -> Idle:
        return {"optimizer.schedule_rate": "on a student, which keeps its teacher's noise schedule"}

    def build(self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs) -> Model:
        model = self.teacher.build(network, vocabulary, rngs)
        if vocabulary.paired and not model.marks_given:  # now, so that the teacher has a flag too
            model.expect_given(rngs)
        params = nnx.to_flat_state(nnx.state(model, nnx.Param))
        model.teacher = nnx.Dict({_slot(path): Buffer(param[...]) for path, param in params})
        return model

    def pair(self, model: Model) -> tuple[Model, Model]:
        """The student, and the model with the frozen weights. Class vectors freeze in both."""
        graph, params, *rest = nnx.split(model, nnx.Param, ...)
        rest = jax.lax.stop_gradient(rest)
        frozen = nnx.map_state(
            lambda path, x: x.replace(getattr(model.teacher, _slot(path), x)[...]), params
        )
        return nnx.merge(graph, params, *rest), nnx.merge(graph, frozen, *rest)

    def copies_student(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether the teacher becomes the student before this update."""
        return step == 1

    def before_step(self, model: Model, step: Int[Array, ""]) -> None:
        for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            if (slot := getattr(model.teacher, _slot(path), None)) is not None:
                slot.set_value(jnp.where(self.copies_student(step), param[...], slot[...]))

    def start_from_corpus(self, model: Model, rows: CorpusSample) -> None:
        if isinstance(self.teacher, StartsFromCorpus):
            self.teacher.start_from_corpus(model, rows)

    def describe(self, model: Model) -> Metrics:
        return self.teacher.describe(model) if isinstance(self.teacher, Describes) else {}


def mixture_cross_entropy(
    logits: Float[Array, "tokens vocabulary"],
    features: Float[Array, "tokens calls width"],
    weights: Float[Array, "tokens calls"],
    head: Head,
) -> Float[Array, " tokens"]:
    """The cross-entropy against Σ weightᵢ·softmax(head(featuresᵢ)), one call's logits at a time."""

    def add(target: Array, call: tuple[Array, Array]) -> tuple[Array, None]:
        return target + call[1][:, None] * jax.nn.softmax(head(call[0])), None

    target, _ = jax.lax.scan(add, jnp.zeros_like(logits), (features.swapaxes(0, 1), weights.T))
    return -jnp.sum(target * jax.nn.log_softmax(logits), -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongSteps(Euler):
    """The steps that a student was trained to take."""

    name = "distilled"

    teacher_steps: int = dataclasses.field(repr=False)
    """In each of the student's."""

    def teacher_levels(self) -> Float[Array, "steps teacher_steps"]:
        return midpoints(self.default_steps * self.teacher_steps).reshape(-1, self.teacher_steps)

    def levels(self, steps: int) -> Float[Array, " points"]:
        return self.teacher_levels()[:, 0]

    def nfe(self, model: FlowModel, steps: int | None, length: int) -> int:
        return self.default_steps

    def idle(self, model: FlowModel) -> Idle:
        return {**super().idle(model), **idle_if(True, "grid warmth guide", "on a student")}


@dataclasses.dataclass(frozen=True)
class FlowStudent(Student[FlowModel]):
    """Learns the flow's map over each of a few long steps.

    Euler's steps add Σ Δsᵢ·pᵢ·E to y, so one long step lands in the same place if its softmax is
    the mean of the pᵢ, weighted by Δsᵢ. The student is trained on that mean by cross-entropy, from
    the places that its own steps reach. It needs noise, and of the data only any prompts.
    """

    student_calls: int = 4
    """Network calls that the student samples with."""
    teacher_calls: int = 32
    """Euler calls that it imitates, rounded up to a multiple of its own."""

    def __post_init__(self) -> None:
        require(
            0 < self.student_calls <= self.teacher_calls,
            "method.student_calls must be from 1 to method.teacher_calls.",
        )

    @property
    def _sampler(self) -> LongSteps:
        each = -(-self.teacher_calls // self.student_calls)
        return LongSteps(default_steps=self.student_calls, teacher_steps=each)

    @property
    def samplers(self) -> Sequence[Sampler]:
        return (self._sampler,)

    def scored(self, batch: Batch) -> Positions:
        return batch._replace(mask=None).scored

    def loss(self, model: FlowModel, batch: Batch, step: StepInfo) -> Loss:
        model, frozen = self.pair(model)
        batch = batch._replace(mask=None)
        teacher = frozen.denoiser(batch)
        student = model.denoiser(batch, batch.keys, table=teacher.table)
        gammas = frozen.gamma(self._sampler.teacher_levels())
        s = sqrt_snr(gammas.ravel())
        moves = jnp.diff(s, append=s[-1]).reshape(gammas.shape)
        # The last call is scored on the teacher's last, from which the tokens are read.
        last = jnp.arange(moves.shape[1]) == moves.shape[1] - 1
        shares = (moves / moves.sum(1, keepdims=True)).at[-1].set(last.astype(moves.dtype))

        def call(denoiser: Denoiser, y: Latent, gamma: Array, c: Latent) -> Prediction:
            return denoiser.predict(sigma(gamma) * y, jnp.full(len(y), gamma), c)

        def short_step(state: tuple, step: tuple) -> tuple[tuple, tuple]:
            mean, logits, _ = call(teacher, state[0], step[0], state[1])
            return (state[0] + step[1] * mean, mean), (mean, logits.features)

        def long_step(state: tuple, step: tuple) -> tuple[tuple, Array]:
            (y, c, teacher_c), (gammas, moves, shares) = state, step
            (_, teacher_c), targets = jax.lax.scan(short_step, (y, teacher_c), (gammas, moves))
            own = call(student, y, gammas[0], c)
            total = _mismatch(teacher, own, targets[0], targets[1], shares, batch.loss_mask)
            mean = jax.lax.stop_gradient(own.embeddings)
            return (y + moves.sum() * mean, mean, teacher_c), total

        z = randomness.normal(batch.keys, batch.tokens.shape[1], teacher.table.shape[1])
        start = (z / sigma(gammas[0, 0]), jnp.zeros_like(z), jnp.zeros_like(z))
        return Loss(jax.lax.scan(long_step, start, (gammas, moves, shares))[1].mean())


def _mismatch(
    teacher: Denoiser,
    own: Prediction,
    means: Array,
    features: Array,
    shares: Array,
    where: Positions | None,
) -> Float[Array, ""]:
    """The student's loss against the teacher's calls. Without a softmax it learns their mean ẑ."""
    if not teacher.model.has_softmax:
        mean = jnp.tensordot(shares, means, 1, precision="highest")
        return ((own.embeddings - mean) ** 2).mean(-1).sum(where=where)
    features = jnp.moveaxis(features, 0, 2)
    weights = jnp.broadcast_to(shares, features.shape[:3])
    shared = (teacher.head.joint,)
    return own.logits.loss(mixture_cross_entropy, features, weights, shared=shared, where=where)[0]
