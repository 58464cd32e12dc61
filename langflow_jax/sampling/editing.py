"""Editing with a continuous model: the flow carries a row to its noise, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from langflow_jax import limits
from langflow_jax.continuous.noising import Latent, noise, sigma, sqrt_snr
from langflow_jax.continuous.schedules import dense_at_low_noise
from langflow_jax.continuous.solvers import integrate
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, LanguageModel, Tokens
from langflow_jax.models.flow import Denoiser
from langflow_jax.nn.weights import Weights
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner, check_seed
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.continuous import FlowSampler
from langflow_jax.sampling.generate import choose

if TYPE_CHECKING:
    from langflow_jax.spec import ModelSpec

Rows = Int[np.ndarray, "rows length"]
Latents = Float[np.ndarray, "rows length dimension"]


@runtime_checkable
class HasFlow(Protocol):
    """An objective whose model is a flow that can be followed in both directions."""

    def flow(self, model: LanguageModel) -> Denoiser: ...


def _carry(denoiser: Denoiser, y: Latent, intervals: Int[ArrayLike, ""], upwards: bool) -> Latent:
    """Follows the two-pass field, which unlike a sampler's has no memory and so can be reversed."""

    def field(y: Latent, gamma: Array, call: Array) -> Latent:
        z, gammas = sigma(gamma) * y, jnp.full(len(y), gamma)
        return denoiser(z, gammas, denoiser.first_pass(z, gammas))

    def gamma_at(u: Array) -> Array:
        return denoiser.model.gamma(dense_at_low_noise(u if upwards else 1 - u))

    return integrate(field, y, gamma_at, intervals)


def _read(denoiser: Denoiser, z: Latent) -> Tokens:
    """The likeliest tokens of a z at the schedule's low end."""
    low = denoiser.model.gamma(jnp.zeros(len(z)))
    return denoiser.logits(z, low, denoiser.first_pass(z, low)).argmax()


def _encode(denoiser: Denoiser, tokens: Tokens, keys: Keys, intervals: Array) -> Latent:
    e, low = denoiser.table[tokens], denoiser.model.gamma(jnp.zeros(len(tokens)))
    epsilon = randomness.normal(keys, *e.shape[1:])
    # Even the least noise turns a few tokens into near ones. Those go without.
    kept = _read(denoiser, noise(e, low, epsilon)) == tokens
    y = sqrt_snr(low[0]) * e + kept[..., None] * epsilon
    return _carry(denoiser, y, intervals, upwards=True)


def _decode(denoiser: Denoiser, latent: Latent, keys: Keys, intervals: Array) -> Tokens:
    y = _carry(denoiser, latent, intervals, upwards=False)
    return _read(denoiser, sigma(denoiser.model.gamma(jnp.zeros(()))) * y)


def _rewrite(
    denoiser: Denoiser,
    tokens: Tokens,
    keys: Keys,
    strength: Array,
    sampler: FlowSampler,
    steps: int,
) -> Tokens:
    noise_keys, keys = randomness.split(keys, 2)
    levels, e = sampler.levels(steps) * strength, denoiser.table[tokens]
    gamma = jnp.full(len(e), denoiser.model.gamma(levels[0]))
    z = noise(e, gamma, randomness.normal(noise_keys, *e.shape[1:]))
    return sampler.denoise(denoiser.model, z, Batch(tokens, None, keys), levels)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _edit_batch(
    spec: ModelSpec,
    edit: Callable,
    static: tuple,
    amount: Array,
    seed: Array,
    weights: Weights,
    numbers: Array,
    rows: Array,
) -> Array:
    denoiser = cast(HasFlow, spec.objective).flow(spec.bind(weights))
    keys = randomness.sample_keys(seed, numbers)
    return sharding.replicate(edit(denoiser, rows, keys, amount, *static))


def _check(spec: ModelSpec, length: int) -> None:
    require(
        isinstance(spec.objective, HasFlow),
        f"Editing follows the flow of a continuous model, and {spec.objective.name} has none.",
    )
    require(
        0 < length <= spec.vocabulary.length,
        f"The text takes {length} tokens, and this model edits from 1 to {spec.vocabulary.length}.",
    )


def _run(
    runner: Runner, edit: Callable, rows: np.ndarray, amount: float, seed: int, *static: Any
) -> np.ndarray:
    _check(runner.spec, rows.shape[1])
    function = functools.partial(_edit_batch, runner.spec, edit, static, amount, check_seed(seed))
    size = runner.rows_at_once(len(rows), rows.shape[1])
    batches = runner.batches(function, lambda i: (np.uint32(i), rows[i]), range(len(rows)), size)
    return np.concatenate(list(batches))


def encode(runner: Runner[ModelSpec], rows: Rows, intervals: int, seed: int) -> Latents:
    """Standard normal noise that decodes to these tokens. Many do, and the seed chooses one."""
    limits.check_count("The number of steps", intervals, limits.STEPS)
    runner.spec.vocabulary.check(rows)
    return _run(runner, _encode, rows.astype(np.int32), intervals, seed)


def decode(runner: Runner[ModelSpec], latents: Latents, intervals: int) -> Rows:
    """The inverse of `encode`."""
    limits.check_count("The number of steps", intervals, limits.STEPS)
    dimension = runner.spec.abstract.latent_width
    require(
        latents.shape[2:] == (dimension,) or not dimension,
        f"A latent has shape [tokens, {dimension}], not {list(latents.shape[1:])}.",
    )
    return _run(runner, _decode, latents.astype(np.float32), intervals, 0)


def rewrite(runner: Runner[ModelSpec], rows: Rows, strength: float, steps: int, seed: int) -> Rows:
    """Noises the tokens up to the level u = `strength`, and samples from there."""
    require(0 <= strength <= 1, f"The strength must be from 0 to 1, not {strength}.")
    runner.spec.vocabulary.check(rows)
    how = choose(runner.spec, steps=steps)
    if not strength:
        return rows
    return _run(runner, _rewrite, rows.astype(np.int32), strength, seed, how.sampler, how.steps)


def path_between(a: np.ndarray, b: np.ndarray, count: int, seed: int) -> Latents:
    """cos θ·a + sin θ·b for θ from 0 to π/2, which is standard normal if a and b are.

    The shorter latent is completed with fresh noise, which decodes to a continuation of its text.
    """
    require(count > 1, "An interpolation has at least its two ends.")
    ends = np.random.default_rng(seed).normal(size=(2, max(len(a), len(b)), a.shape[1]))
    ends[0, : len(a)], ends[1, : len(b)] = a, b
    angles = np.linspace(0, np.pi / 2, count)[:, None, None]
    return np.cos(angles) * ends[0] + np.sin(angles) * ends[1]
