"""Solvers that carry noise to data along the flow dy/ds = ẑ, where y = z/σ and s = α/σ.

Each takes a denoiser, a starting z and a decreasing grid of γ, and returns the z at the grid's
last γ together with the last prediction, which is the next call's self-conditioning input.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from langflow_jax.continuous.noising import Gamma, Latent, sigma, sqrt_snr
from langflow_jax.parallel.randomness import Keys, fold, normal

State = TypeVar("State")
Grid = Float[Array, " points"]
Denoise = Callable[[Latent, Gamma, Latent, Int[Array, ""]], Latent]
"""(z, γ, c, the call's number) → ẑ, where c is the previous prediction, and zero at first."""


def heun_step(
    velocity: Callable[[State, Float[Array, ""], Int[Array, ""]], State],
    state: State,
    gammas: Float[Array, " 2"],
) -> State:
    """One step of Heun's method in s for d(state)/ds = velocity(state, γ, stage)."""
    (h,) = jnp.diff(sqrt_snr(gammas))

    def advance(slope: State) -> State:
        return jax.tree.map(lambda x, dx: x + h * dx, state, slope)

    # The two stages are a loop so that the network is compiled once.
    def stage(slope: State, number: Int[Array, ""]) -> tuple[State, State]:
        slope = velocity(advance(slope), gammas[number], number)
        return slope, slope

    _, slopes = jax.lax.scan(stage, jax.tree.map(jnp.zeros_like, state), jnp.arange(2))
    return advance(jax.tree.map(lambda slope: slope.mean(0), slopes))


def integrate(
    velocity: Callable[[State, Float[Array, ""], Int[Array, ""]], State],
    state: State,
    gamma_at: Callable[[Float[Array, " 2"]], Float[Array, " 2"]],
    intervals: Int[ArrayLike, ""],
) -> State:
    """Heun's method on equal steps of u from 0 to 1. `velocity` is also told the call's number."""

    def step(i: Int[Array, ""], state: State) -> State:
        gammas = gamma_at(jnp.array([i, i + 1], float) / intervals)
        return heun_step(lambda x, gamma, stage: velocity(x, gamma, 2 * i + stage), state, gammas)

    return jax.lax.fori_loop(0, intervals, step, state)


def _march(
    denoise: Denoise, z: Latent, grid: Grid, move: Callable[[Latent, Latent, Latent, Array], Latent]
) -> tuple[Latent, Latent]:
    """One call for each interval i, after which y ← move(y, ẑ, the previous ẑ, i)."""

    def step(i: Int[Array, ""], state: tuple[Latent, Latent]) -> tuple[Latent, Latent]:
        y, previous = state
        prediction = denoise(sigma(grid[i]) * y, jnp.full(len(z), grid[i]), previous, i)
        return move(y, prediction, previous, i), prediction

    y, c = jax.lax.fori_loop(0, len(grid) - 1, step, (z / sigma(grid[0]), jnp.zeros_like(z)))
    return sigma(grid[-1]) * y, c


def euler(denoise: Denoise, z: Latent, grid: Grid) -> tuple[Latent, Latent]:
    """The published sampler: y ← y + (s′ − s)·ẑ."""
    s = sqrt_snr(grid)
    return _march(denoise, z, grid, lambda y, prediction, _, i: y + (s[i + 1] - s[i]) * prediction)


def dpm_solver(denoise: Denoise, z: Latent, grid: Grid) -> tuple[Latent, Latent]:
    """DPM-Solver++(2M) (Lu et al., 2022): Euler, with ẑ extrapolated to the interval's middle γ."""
    s = sqrt_snr(grid)

    def move(y: Latent, prediction: Latent, previous: Latent, i: Array) -> Latent:
        reach = jnp.where(i > 0, (grid[i + 1] - grid[i]) / (grid[i] - grid[i - 1]) / 2, 0)
        return y + (s[i + 1] - s[i]) * (prediction + reach * (prediction - previous))

    return _march(denoise, z, grid, move)


def ancestral(
    denoise: Denoise, z: Latent, grid: Grid, keys: Keys, noise: float = 1.0
) -> tuple[Latent, Latent]:
    """y ← s′·ẑ + ρ·(y − s·ẑ) + √(1 − ρ²)·ε, which keeps the share ρ = (s/s′)^noise of y's noise.

    A `noise` of 0 is Euler's method, and 1 draws from the forward process's own posterior.
    """
    s = sqrt_snr(grid)

    def move(y: Latent, prediction: Latent, _: Latent, i: Array) -> Latent:
        log_kept = noise * (grid[i + 1] - grid[i]) / 2
        fresh = jnp.sqrt(-jnp.expm1(2 * log_kept)) * normal(fold(keys, i), *y.shape[1:])
        return s[i + 1] * prediction + jnp.exp(log_kept) * (y - s[i] * prediction) + fresh

    return _march(denoise, z, grid, move)


def heun(denoise: Denoise, z: Latent, grid: Grid) -> tuple[Latent, Latent]:
    """Heun's method, with two calls for each interval."""

    def step(i: Int[Array, ""], state: tuple[Latent, Latent]) -> tuple[Latent, Latent]:
        y, c = state

        def velocity(y: Latent, gamma: Array, stage: Array) -> Latent:
            return denoise(sigma(gamma) * y, jnp.full(len(z), gamma), c, 2 * i + stage)

        gammas = jnp.stack([grid[i], grid[i + 1]])
        moved = heun_step(velocity, y, gammas)
        return moved, (moved - y) / jnp.diff(sqrt_snr(gammas))

    y, c = jax.lax.fori_loop(0, len(grid) - 1, step, (z / sigma(grid[0]), jnp.zeros_like(z)))
    return sigma(grid[-1]) * y, c
