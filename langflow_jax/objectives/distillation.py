"""Students of a few network calls. Each is an objective, so the ordinary trainer runs it.

A student starts from its teacher's weights, by `train.init_from`, and keeps a frozen copy of them
among its buffers.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax import randomness
from langflow_jax.continuous.noising import Latent, sigma, signal_to_noise
from langflow_jax.discrete import duality
from langflow_jax.errors import require
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.nn.vocabulary import Head
from langflow_jax.objectives import base, steering, tokens
from langflow_jax.objectives.base import Alphabet, Batch, Buffer, Loss, Sampling, Turn
from langflow_jax.objectives.diffusion_lm import DiffusionLM
from langflow_jax.objectives.duo import DUO
from langflow_jax.objectives.flow import Flow
from langflow_jax.objectives.langflow import LangFlow
from langflow_jax.objectives.langflow_plus import LangFlowPlus
from langflow_jax.objectives.plaid import Plaid
from langflow_jax.options import Idle


class Student(base.Objective):
    """The teacher's storage. It comes before the teacher's own class among a student's bases."""

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        model = super().build(network, alphabet, rngs)  # type: ignore[safe-super]
        params = nnx.to_flat_state(nnx.state(model, nnx.Param))
        model.teacher = nnx.Dict({_slot(path): Buffer(param[...]) for path, param in params})
        return model

    def idle(self) -> Idle:
        return base.Objective.idle(self)  # The teacher's schedule stays, and its γ range is in use.

    def teacher(self, model: Any) -> Any:
        """The model with the frozen weights in place of its own. Class vectors freeze in both."""
        model.backbone.labels = jax.lax.stop_gradient(model.backbone.labels)
        graph, params, *rest = nnx.split(model, nnx.Param, ...)
        frozen = nnx.map_state(
            lambda path, x: x.replace(getattr(model.teacher, _slot(path), x)[...]), params
        )
        return nnx.merge(graph, frozen, *rest)

    def copies_student(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether the teacher becomes the student before this update."""
        return step == 1

    def advance(self, weights: dict[str, Array], step: Int[Array, ""]) -> dict[str, Array]:
        slots = {name: f"teacher.{_slot(name.split('.'))}" for name in weights}
        return {
            slot: jnp.where(self.copies_student(step), weights[name], weights[slot])
            for name, slot in slots.items()
            if slot in weights
        }

    def observe(self, buffers: dict[str, Array], figures: dict[str, Array]) -> dict[str, Array]:
        return {}


def _slot(path: Any) -> str:
    return "_".join(map(str, path))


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


@dataclasses.dataclass(frozen=True)
class FlowStudent(Student, Flow):
    """Learns the flow's map over each of a few long steps.

    Euler's steps add Σ Δsᵢ·pᵢ·E to y, so one long step lands in the same place if its softmax is
    the mean of the pᵢ, weighted by Δsᵢ. The student is trained on that mean by cross-entropy, from
    the places that its own steps reach. It needs noise and no data.
    """

    estimators: ClassVar[Mapping[str, base.Estimator]] = {}
    samplers: ClassVar[tuple[str, ...]] = ("distilled",)
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature",)

    student_calls: int = 4
    """Network calls that the student samples with."""
    teacher_calls: int = 32
    """Euler calls that it imitates, rounded up to a multiple of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        require(
            0 < self.student_calls <= self.teacher_calls,
            "method.student_calls must be from 1 to method.teacher_calls.",
        )

    def default_sampler(self, steps: int | None) -> str:
        return "distilled"

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        return self.student_calls

    def levels(self, sampling: Sampling | None) -> Float[Array, " points"]:
        return self._teacher_levels()[:, 0]

    def _teacher_levels(self) -> Float[Array, "student_calls each"]:
        each = -(-self.teacher_calls // self.student_calls)
        return steering.midpoints(each * self.student_calls).reshape(-1, each)

    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        teacher = self.denoiser(self.teacher(model))
        student = self.denoiser(model, None, batch.keys, teacher.table)
        gammas = teacher.model.gamma(self._teacher_levels())
        s = signal_to_noise(gammas.ravel())
        moves = jnp.diff(s, append=s[-1]).reshape(gammas.shape)
        # The last call is scored on the teacher's last, from which the tokens are read.
        last = jnp.arange(moves.shape[1]) == moves.shape[1] - 1
        shares = (moves / moves.sum(1, keepdims=True)).at[-1].set(last.astype(moves.dtype))

        def call(denoiser: Any, y: Latent, gamma: Array, c: Latent) -> tuple:
            return denoiser.both(sigma(gamma) * y, jnp.full(len(y), gamma), c)

        def short_step(state: tuple, step: tuple) -> tuple[tuple, tuple]:
            prediction, logits = call(teacher, state[0], step[0], state[1])
            return (state[0] + step[1] * prediction, prediction), (prediction, logits.features)

        def long_step(state: tuple, step: tuple) -> tuple[tuple, Array]:
            (y, c, teacher_c), (gammas, moves, shares) = state, step
            (_, teacher_c), targets = jax.lax.scan(short_step, (y, teacher_c), (gammas, moves))
            prediction, logits = call(student, y, gammas[0], c)
            total = self.mismatch(teacher, (prediction, logits), targets, shares)
            prediction = jax.lax.stop_gradient(prediction)
            return (y + moves.sum() * prediction, prediction, teacher_c), total

        z = randomness.normal(batch.keys, batch.tokens.shape[1], teacher.table.shape[1])
        start = (z / sigma(gammas[0, 0]), jnp.zeros_like(z), jnp.zeros_like(z))
        total = jax.lax.scan(long_step, start, (gammas, moves, shares))[1].mean()
        return Loss(total, {"loss": total})

    def mismatch(self, teacher: Any, own: tuple, targets: tuple, shares: Array) -> Float[Array, ""]:
        """The loss of the student's (ẑ, logits) against the teacher's calls' (ẑ, features)."""
        features = jnp.moveaxis(targets[1], 0, 2)
        weights = jnp.broadcast_to(shares, features.shape[:3])
        return own[1].loss(mixture_cross_entropy, features, weights, shared=(teacher.head,))[0]

    def profile(self, model: Any, batch: Batch) -> dict[str, Float[Array, " points"]]:
        return {}


@dataclasses.dataclass(frozen=True)
class LangFlowStudent(FlowStudent, LangFlow):
    name: ClassVar[str] = "langflow_distilled"


@dataclasses.dataclass(frozen=True)
class LangFlowPlusStudent(FlowStudent, LangFlowPlus):
    name: ClassVar[str] = "langflow_plus_distilled"


@dataclasses.dataclass(frozen=True)
class PlaidStudent(FlowStudent, Plaid):
    name: ClassVar[str] = "plaid_distilled"


@dataclasses.dataclass(frozen=True)
class DiffusionLMStudent(FlowStudent, DiffusionLM):
    name: ClassVar[str] = "diffusion_lm_distilled"
    sampling_options: ClassVar[tuple[str, ...]] = ()

    def mismatch(self, teacher: Any, own: tuple, targets: tuple, shares: Array) -> Float[Array, ""]:
        """A regression has no softmax, so it learns the mean of the teacher's ẑ."""
        mean = jnp.tensordot(shares, targets[0], 1, precision="highest")
        return ((own[0] - mean) ** 2).mean(-1).sum()


def consistency_loss(logits: Array, teacher_features: Array, teacher_head: Head) -> Array:
    """KL(student ‖ teacher)."""
    student = jax.nn.log_softmax(logits)
    return jnp.sum(
        jnp.exp(student) * (student - jax.nn.log_softmax(teacher_head(teacher_features))), -1
    )


@dataclasses.dataclass(frozen=True)
class DUOStudent(Student, DUO):
    """Discrete consistency distillation: x_t and x_s are argmaxes of one Gaussian path."""

    name: ClassVar[str] = "duo_distilled"

    gamma_low: float = -4.0
    """γ at t = 0."""
    gamma_high: float = -1.0
    """γ at t = 1."""
    student_calls: int = 8
    """Network calls that the student samples with by default. It accepts any number."""
    round_steps: int = 10_000
    """Steps after which the teacher copies the student, and the gap δ doubles."""
    first_gap: float = 1 / 512
    """δ = t − s in the first round."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.student_calls > 0, "method.student_calls must be positive.")
        require(self.round_steps > 0, "method.round_steps must be positive.")
        require(0 < self.first_gap <= 1, "method.first_gap must be above 0 and at most 1.")

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        return steps or self.student_calls

    def copies_student(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        return (step - 1) % self.round_steps == 0

    def pair(self, ids: Array, noise: Array, u: Array, gap: Array, states: int) -> list[tuple]:
        """The tokens and σ at t = min(u + δ, 1), and at s = t − δ."""
        t = jnp.minimum(u + gap, 1)
        levels = [self.gaussian_noise(time, states) for time in (t, t - gap)]
        return [(duality.winner(ids, duality.gaussian_latent(noise, g)), s) for g, s, _ in levels]

    def loss(self, model: Any, batch: Batch, turn: Turn) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        states, sight = model.kernel.states, Sight(keys=batch.mask)
        gap = jnp.minimum(self.first_gap * 2.0 ** ((turn.step - 1) // self.round_steps), 1)
        path = duality.largest_coordinates(noise_keys, batch.tokens, states)
        later, earlier = self.pair(*path, turn.quantiles(time_keys)[:, 0], gap, states)
        features, head = self.teacher(model)(*earlier, sight)
        logits = model(*later, sight, dropout)
        return tokens.plain_loss(
            logits, consistency_loss, features, shared=(head,), where=batch.mask
        )
