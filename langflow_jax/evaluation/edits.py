"""Runs the editing functions of a continuous model on host arrays."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from langflow_jax import limits, randomness, sharding
from langflow_jax.errors import require
from langflow_jax.evaluation.runner import Runner, check_seed
from langflow_jax.objectives import editing
from langflow_jax.objectives.base import Sampling
from langflow_jax.objectives.blueprint import Blueprint, Weights
from langflow_jax.objectives.flow import Flow

Rows = Int[np.ndarray, "rows length"]
Latents = Float[np.ndarray, "rows length dimension"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _edit_batch(
    blueprint: Blueprint,
    edit: Callable,
    static: tuple,
    amount: Any,
    seed: Any,
    weights: Weights,
    numbers: Any,
    rows: Any,
) -> Any:
    denoiser = cast(Flow, blueprint.objective).denoiser(blueprint.bind(weights))
    keys = randomness.sample_keys(seed, numbers)
    return sharding.whole(edit(denoiser, rows, keys, amount, *static))


def _run(
    runner: Runner, edit: Callable, rows: np.ndarray, amount: float, seed: int, *static: Any
) -> Any:
    objective, longest = runner.blueprint.objective, runner.blueprint.alphabet.length
    require(
        isinstance(objective, Flow) and objective.estimators,
        f"Editing follows the flow of a continuous model, and {objective.name} has none.",
    )
    require(
        0 < rows.shape[1] <= longest,
        f"The text takes {rows.shape[1]} tokens, and this model edits from 1 to {longest}.",
    )
    function = functools.partial(
        _edit_batch, runner.blueprint, edit, static, amount, check_seed(seed)
    )
    size = runner.rows_at_once(len(rows), rows.shape[1])
    batches = runner.batches(function, lambda i: (np.uint32(i), rows[i]), range(len(rows)), size)
    return np.concatenate(list(batches))


def encode(runner: Runner, rows: Rows, intervals: int, seed: int) -> Latents:
    limits.check_count("The number of steps", intervals, limits.STEPS)
    runner.blueprint.alphabet.check(rows)
    return _run(runner, editing.encode, rows.astype(np.int32), intervals, seed)


def decode(runner: Runner, latents: Latents, intervals: int) -> Rows:
    limits.check_count("The number of steps", intervals, limits.STEPS)
    dimension = runner.weights["embedding"].shape[1]
    require(
        latents.shape[2:] == (dimension,),
        f"A latent has shape [tokens, {dimension}], not {list(latents.shape[1:])}.",
    )
    return _run(runner, editing.decode, latents.astype(np.float32), intervals, 0)


def rewrite(runner: Runner, rows: Rows, strength: float, sampling: Sampling, seed: int) -> Rows:
    require(0 <= strength <= 1, f"The strength must be from 0 to 1, not {strength}.")
    runner.blueprint.alphabet.check(rows)
    return (
        _run(runner, editing.rewrite, rows.astype(np.int32), strength, seed, sampling)
        if strength
        else rows
    )


def path_between(a: np.ndarray, b: np.ndarray, count: int, seed: int) -> Latents:
    """cos θ·a + sin θ·b for θ from 0 to π/2, which is standard normal if a and b are.

    The shorter latent is completed with fresh noise, which decodes to a continuation of its text.
    """
    require(count > 1, "An interpolation has at least its two ends.")
    ends = np.random.default_rng(seed).normal(size=(2, max(len(a), len(b)), a.shape[1]))
    ends[0, : len(a)], ends[1, : len(b)] = a, b
    angles = np.linspace(0, np.pi / 2, count)[:, None, None]
    return np.cos(angles) * ends[0] + np.sin(angles) * ends[1]
