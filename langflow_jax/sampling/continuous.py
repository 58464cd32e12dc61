"""The samplers of continuous models: a solver and its grid, given tokens, and guidance."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langflow_jax.continuous import solvers
from langflow_jax.continuous.noising import Gamma, Latent, alpha_over_variance, per_position
from langflow_jax.continuous.solvers import Denoise, Grid
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, LanguageModel, Tokens
from langflow_jax.models.flow import Denoiser, FlowModel
from langflow_jax.nn.embedding_head import Prediction
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import COLDEST, Sampler, Watch, check_size, check_temperature

Guide = Callable[[Prediction], Float[Array, " batch"]]

NOISE_HELPS_FROM = 16
"""Network calls from which ancestral sampling beats the deterministic solvers."""


def midpoints(count: int) -> Float[Array, " count"]:
    """The middles of equal parts of the schedule, noisiest first. No call goes to its tails."""
    return 1 - (jnp.arange(count) + 0.5) / count


def guided(denoiser: Denoiser, guides: list[Guide], z: Latent, gamma: Gamma, c: Latent) -> Latent:
    """ẑ + (σ²/α)·∇_z Σ guides: by Tweedie's formula, the denoiser of the reweighted data."""
    if not guides:
        return denoiser(z, gamma, c)

    def log_weight(z: Latent) -> tuple[Float[Array, ""], Latent]:
        prediction = denoiser.predict(z, gamma, c)
        return jnp.array([guide(prediction) for guide in guides]).sum(), prediction.embeddings

    gradient, plain = jax.grad(log_weight, has_aux=True)(z)
    push = gradient / alpha_over_variance(per_position(gamma))
    # A mean of embeddings is no longer than the longest, but σ²/α grows without limit.
    longest = jnp.linalg.norm(denoiser.table, axis=-1).max()
    moved = plain + push
    return moved * jnp.minimum(1, longest / jnp.linalg.norm(moved, axis=-1, keepdims=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowSampler(Sampler[FlowModel]):
    """Carries noise down a grid of noise levels. The last network call takes the argmax."""

    model_type: ClassVar[type[LanguageModel]] = FlowModel

    temperature: float = 1.0
    """Divides the logits. At 0, each call moves towards the likeliest tokens."""
    grid: Literal["", "ends", "midpoints"] = ""
    """Noise levels from end to end of the schedule (`ends`), or at its parts' `midpoints`."""
    warmth: float = 1.0
    """Self-conditioning guidance: w in ẑ_cold + w·(ẑ_warm − ẑ_cold)."""
    guide: Guide | None = None
    """From Python: a function from a `Prediction` to a log weight for each row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_temperature(self.temperature)
        check_size(warmth=self.warmth)

    @abc.abstractmethod
    def solve(self, denoise: Denoise, z: Latent, grid: Grid, keys: Keys) -> tuple[Latent, Latent]:
        """z at the last γ of the falling grid, and the last ẑ, as `continuous.solvers` give."""

    def levels(self, steps: int) -> Float[Array, " points"]:
        """The falling values of the schedule's u at which it stops."""
        return jnp.linspace(1, 0, steps) if self.grid == "ends" else midpoints(steps)

    def idle(self, model: FlowModel) -> Idle:
        return {
            **super().idle(model),
            **idle_if(not model.self_conditioned, "warmth", "on a model without self-conditioning"),
            **idle_if(not model.has_softmax, "temperature", "on a model that regresses ẑ"),
        }

    def __call__(
        self, model: FlowModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        start_keys, keys = randomness.split(batch.keys, 2)
        z = randomness.normal(start_keys, batch.tokens.shape[1], model.table().shape[1])
        return self.denoise(model, z, batch._replace(keys=keys), self.levels(steps), watch)

    def denoise(
        self,
        model: FlowModel,
        z: Latent,
        batch: Batch,
        levels: Float[Array, " points"],
        watch: Watch | None = None,
    ) -> Tokens:
        """Carries z through these levels of u to tokens."""
        denoiser = model.denoiser(
            batch if model.reads_given else None, temperature=self.temperature or COLDEST
        )
        guides: list[Guide] = [self.guide] if self.guide else []
        if batch.given is not None and not model.reads_given:
            # The score given some tokens is the plain one plus ∇ log p(those tokens | z).
            guides.append(
                lambda p: -p.logits.map(cross_entropy, batch.tokens).sum(1, where=batch.given)
            )

        def read(z: Latent, gamma: Gamma, c: Latent) -> Tokens:
            tokens = batch.keep_given(denoiser.logits(z, gamma, c).argmax())
            if watch:
                watch(tokens, z)
            return tokens

        def denoise(z: Latent, gamma: Gamma, c: Latent, call: Int[Array, ""]) -> Latent:
            gamma = gamma if jnp.ndim(gamma) else jnp.full(len(z), gamma)
            if watch:
                read(z, gamma, c)
            mean = guided(denoiser, guides, z, gamma, c)
            if self.warmth != 1:
                mean += (self.warmth - 1) * (denoiser(z, gamma, c) - denoiser(z, gamma, 0 * c))
            if batch.given is None:
                return mean
            return jnp.where(batch.given[..., None], denoiser.table[batch.tokens], mean)

        grid, c = model.gamma(levels), jnp.zeros_like(z)
        if len(grid) > 1:
            z, c = self.solve(denoise, z, grid, batch.keys)
        return jnp.where(jnp.isfinite(z).all(-1), read(z, jnp.full(len(z), grid[-1]), c), -1)


class Euler(FlowSampler):
    """The published sampler, exactly."""

    name = "euler"

    def levels(self, steps: int) -> Float[Array, " points"]:
        return midpoints(steps) if self.grid == "midpoints" else jnp.linspace(1, 0, steps)

    def solve(self, denoise: Denoise, z: Latent, grid: Grid, keys: Keys) -> tuple[Latent, Latent]:
        return solvers.euler(denoise, z, grid)


class DPMSolver(FlowSampler):
    """DPM-Solver++(2M). The default below 16 calls."""

    name = "dpm"

    def suits(self, steps: int | None) -> bool:
        return steps is not None and steps < NOISE_HELPS_FROM

    def solve(self, denoise: Denoise, z: Latent, grid: Grid, keys: Keys) -> tuple[Latent, Latent]:
        return solvers.dpm_solver(denoise, z, grid)


class Heun(FlowSampler):
    """Heun's second-order method, at two calls a step."""

    name = "heun"

    def nfe(self, model: FlowModel, steps: int | None, length: int) -> int:
        return (super().nfe(model, steps, length) - 1) | 1

    def levels(self, steps: int) -> Float[Array, " points"]:
        return super().levels((steps + 1) // 2)

    def solve(self, denoise: Denoise, z: Latent, grid: Grid, keys: Keys) -> tuple[Latent, Latent]:
        return solvers.heun(denoise, z, grid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ancestral(FlowSampler):
    """Adds fresh noise at each step. The default from 16 calls."""

    name = "ancestral"

    noise: float = 1.0
    """How much fresh noise is added: 0 follows the ODE, and 1 is the reverse process."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size(noise=self.noise)
        require(self.noise >= 0, "The noise must not be negative.")

    def solve(self, denoise: Denoise, z: Latent, grid: Grid, keys: Keys) -> tuple[Latent, Latent]:
        return solvers.ancestral(denoise, z, grid, keys, self.noise)
