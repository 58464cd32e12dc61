"""Masking for likelihood bounds and for training, and the order in which samplers unmask."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.discrete.draws import NEVER, categorical
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys

State = TypeVar("State")
Positions = Bool[Array, "batch ... size"]
Groups = Float[Array, "batch ..."]


def _lowest(keys: Keys, eligible: Positions, count: Int[Array, "batch ..."]) -> tuple[Array, Array]:
    """The `count` eligible positions with the lowest uniform draws, and their highest draw."""
    draws = randomness.uniform(keys, *eligible.shape[1:])
    ranks = jnp.argsort(jnp.argsort(jnp.where(eligible, draws, 2), -1), -1)
    chosen = eligible & (ranks < count[..., None])
    return chosen, jnp.max(draws, -1, where=chosen, initial=2**-24)


def mask_by_count(keys: Keys, eligible: Positions, u: Groups) -> tuple[Positions, Groups, Groups]:
    """A draw for the integral ∫₀¹ E[Σ over masked positions of ℓ] dm/m, at masking probability m.

    Of n positions it masks k = ⌈u·n⌉, and returns them, the weight n/k and an m ~ Beta(k, n−k+1).
    The weighted sum of ℓ is unbiased for the whole integral, down to m = 0, and has none of the
    variance that the weight 1/m brings.
    """
    available = eligible.sum(-1)
    count = jnp.clip(jnp.ceil(u * available), 1, jnp.maximum(available, 1))
    masked, level = _lowest(keys, eligible, count)
    return masked, available / count, level


def mask_within(keys: Keys, eligible: Positions, t: Groups, low: Array, high: Array) -> Positions:
    """Masks with probability t, given that each group's masked share is from `low` to `high`.

    That is a binomial count cut to the window, so nothing needs redrawing. A group too small to
    have a share inside the window is not constrained.
    """
    count_keys, position_keys = randomness.split(keys, 2)
    available, counts = eligible.sum(-1, keepdims=True), jnp.arange(eligible.shape[-1] + 1)
    share = counts / jnp.maximum(available, 1)
    inside = (share >= low - 1e-6) & (share <= high + 1e-6)
    inside = (inside | ~inside.any(-1, keepdims=True)) & (counts <= available)
    binomial = stats.binom.logpmf(counts, available, jnp.minimum(t, 1 - 1e-6)[..., None])
    group_keys = randomness.token_keys(count_keys, jnp.arange(t.shape[1]))
    count = jax.vmap(categorical)(jnp.where(inside, binomial, NEVER), group_keys)
    return _lowest(position_keys, eligible, count)[0]


def two_stream_pattern(length: int, block: int) -> Bool[np.ndarray, "2*length 2*length"]:
    """Attention over [noisy; clean] for block diffusion.

    A noisy query sees its own noisy block and the clean blocks before it. A clean query sees the
    clean blocks up to its own.
    """
    query, key = np.arange(length)[:, None] // block, np.arange(length) // block
    return np.block([[query == key, query > key], [np.zeros((length, length), bool), query >= key]])


def reveal_times(keys: Keys, length: int, steps: int | None) -> Float[Array, "batch length"]:
    """The time t of the network call that fills each position.

    A mask stays from t to s with probability s/t, so each position is filled at a uniform time,
    whatever the network says. With `steps`, those are rounded up to a grid, which is ancestral
    sampling. Without, each position has a call of its own, which is first-hitting.
    """
    if steps is None:
        return 1 - randomness.uniform(keys, length)
    return (1 + randomness.integers(keys, steps, length)) / steps


def unmask(
    fill: Callable[[State, Bool[Array, "batch length"], Float[Array, " batch"], Array], State],
    state: State,
    times: Float[Array, "batch length"],
    every: int | None = None,
) -> State:
    """Runs `fill(state, positions, t, call)` in order of falling time, for the positive `times`.

    Each row goes straight to its next time, since a prediction at any other would not be used:
    that is the sampler's caching. With `every`, all times of a grid of that many are visited.
    """

    def step(loop: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, times, call = loop
        if every is None:
            t = times.max(1)
            now = (times == t[:, None]) & (times > 0)
        else:
            t = jnp.full(len(times), 1 - call / every)
            now = times > t[:, None] - 0.5 / every
        return fill(state, now, t, call), jnp.where(now, 0, times), call + 1

    return jax.lax.while_loop(lambda loop: loop[1].max() > 0, step, (state, times, jnp.int32(0)))[0]
