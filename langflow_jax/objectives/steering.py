"""Sampling from a continuous model: the solver and its grid, given tokens, and guidance."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from langflow_jax.continuous import solvers
from langflow_jax.continuous.noising import Gamma, Latent, evidence
from langflow_jax.nn.vocabulary import Logits, cross_entropy
from langflow_jax.objectives.base import Given, Sampling, Tokens, Watch
from langflow_jax.objectives.denoiser import Denoiser
from langflow_jax.randomness import Keys


class Prediction(NamedTuple):
    """What the network expects the finished rows to be. A guide is a function of this."""

    embeddings: Latent
    """ẑ."""
    logits: Logits

    def expect(self, table: Float[ArrayLike, "vocabulary k"]) -> Float[Array, "batch length k"]:
        """The mean of a table's rows under each position's distribution over tokens."""
        return self.logits.expect(jnp.asarray(table, jnp.float32))


Guide = Callable[[Prediction], Float[Array, " batch"]]


def midpoints(count: int) -> Float[Array, " count"]:
    """The middles of equal parts of the schedule, noisiest first. No call goes to its tails."""
    return 1 - (jnp.arange(count) + 0.5) / count


def levels(sampling: Sampling) -> Float[Array, " points"]:
    """The falling values of u at which a sampler stops."""
    points = (sampling.steps + 1) // 2 if sampling.sampler == "heun" else sampling.steps
    if (sampling.grid or ("ends" if sampling.sampler == "euler" else "midpoints")) == "ends":
        return jnp.linspace(1, 0, points)
    return midpoints(points)


def guided(denoiser: Denoiser, guides: list[Guide], z: Latent, gamma: Gamma, c: Latent) -> Latent:
    """ẑ + (σ²/α)·∇_z Σ guides: by Tweedie's formula, the denoiser of the reweighted data."""
    if not guides:
        return denoiser(z, gamma, c)

    def log_weight(z: Latent) -> tuple[Float[Array, ""], Latent]:
        prediction = Prediction(*denoiser.both(z, gamma, c))
        return jnp.array([guide(prediction) for guide in guides]).sum(), prediction.embeddings

    gradient, plain = jax.grad(log_weight, has_aux=True)(z)
    push = gradient / evidence(gamma)[:, None, None]
    # A mean of embeddings is no longer than the longest, but σ²/α grows without limit.
    longest = jnp.linalg.norm(denoiser.table, axis=-1).max()
    moved = plain + push
    return moved * jnp.minimum(1, longest / jnp.linalg.norm(moved, axis=-1, keepdims=True))


def generate(
    denoiser: Denoiser,
    z: Latent,
    keys: Keys,
    sampling: Sampling,
    given: Given,
    levels: Float[Array, " points"],
    watch: Watch | None = None,
) -> Tokens:
    """Carries z through these levels of u to tokens. The last network call takes the argmax."""
    denoiser = denoiser.but(temperature=sampling.temperature)
    grid = denoiser.model.gamma(levels)
    guides: list[Guide] = [sampling.guide] if sampling.guide else []
    if sampling.conditional and denoiser.context is None:
        # The score given some tokens is the plain one plus ∇ log p(those tokens | z).
        guides.append(
            lambda p: -p.logits.map(cross_entropy, given.tokens).sum(1, where=given.known)
        )

    def denoise(z: Latent, gamma: Gamma, c: Latent, call: Int[Array, ""]) -> Latent:
        if watch:
            watch(call, given.apply(denoiser.logits(z, gamma, c).argmax()))
        prediction = guided(denoiser, guides, z, gamma, c)
        if sampling.warmth != 1:
            prediction += (sampling.warmth - 1) * (
                denoiser(z, gamma, c) - denoiser(z, gamma, 0 * c)
            )
        return jnp.where(given.known[..., None], denoiser.table[given.tokens], prediction)

    by_name: dict[str, Callable] = {
        "euler": solvers.euler,
        "distilled": solvers.euler,
        "heun": solvers.heun,
        "dpm": solvers.dpm_solver,
        "ancestral": functools.partial(solvers.ancestral, keys=keys, noise=sampling.noise),
    }
    z, c = by_name[sampling.sampler](denoise, z, grid) if len(grid) > 1 else (z, jnp.zeros_like(z))
    return given.apply(denoiser.logits(z, jnp.full(len(z), grid[-1]), c).argmax())
