"""Unit rates between consecutive ids, reflected at the ends.

Reflection folds a circle of 2V states in half, so with h the heat kernel of that circle,
exp(time · R)[i, j] = h(j − i) + h(j + i + 1). A displacement has the variance 2 · time.

A cosine transform of length V would diagonalise R, but it is slow if V has a large prime factor,
as GPT-2's 29 × 1,733 does. Every transform here is padded to a fast length.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from langflow_jax.discrete.blocks import Block, Instant, Row
from langflow_jax.discrete.draws import from_weights
from langflow_jax.discrete.graphs import Spectrum

NARROW = 32
"""The standard deviation above which a corrected Gaussian is the heat kernel, in float32."""


def _rates(circle: int) -> Float[np.ndarray, " modes"]:
    """The decay rate of each mode of a real transform, on a circle of so many states."""
    return 4 * np.sin(np.pi * np.fft.rfftfreq(circle)) ** 2


def _reach(time: Instant) -> Instant:
    """The distance that fewer than 10⁻⁷ of the walks exceed."""
    return 5.5 * jnp.sqrt(2 * time) + 3


def _fast_length(least: float) -> int:
    from scipy.fft import next_fast_len

    return 2 * next_fast_len(int(np.ceil(least / 2)), real=True)


def _wide(steps: Float[Array, " count"], time: Instant) -> Float[Array, " count"]:
    """The heat kernel of an endless line: a Gaussian, with the first term of Edgeworth's series."""
    z2 = steps**2 / (2 * time)
    correction = 1 + (z2 * (z2 - 6) + 3) / (48 * time)
    return jnp.exp(-z2 / 2) * correction * jax.lax.rsqrt(4 * np.pi * time)


def _narrow(time: Instant) -> Float[Array, " count"]:
    """The same for 0, 1, 2 … steps, from the modes of a circle that it does not reach around.

    Only the change is transformed, and the tail is cut, so that rounding adds nothing to the
    places that a short walk does not reach.
    """
    count = 8 * NARROW
    change = jnp.fft.irfft(jnp.expm1(-time * _rates(2 * count).astype(time.dtype)))
    kernel = jnp.maximum(change[:count].at[0].add(1), 0)
    return jnp.where(jnp.arange(count) <= _reach(time), kernel, 0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Line:
    """The `LargeGraph` of ids in their order."""

    states: int

    def _heat(self, time: Instant) -> Float[Array, " 2*states"]:
        """h: the endless line's kernel, wound around the circle to the right and to the left."""
        turn = 2 * self.states
        # At a deviation of one turn h is flat, and six turns hold all of it.
        time = jnp.minimum(time, turn**2 / 2)

        # Half of the chance to stay counts for each direction.
        def wide() -> Array:
            steps = jnp.arange(turn, dtype=time.dtype)
            first = _wide(steps, time) * jnp.where(steps == 0, 0.5, 1)
            return sum((_wide(steps + n * turn, time) for n in range(1, 6)), first)

        def narrow() -> Array:
            kernel = _narrow(time).at[0].multiply(0.5)
            return jnp.zeros(turn, time.dtype).at[np.arange(len(kernel)) % turn].add(kernel)

        right = jax.lax.cond(2 * time > NARROW**2, wide, narrow)
        return right + jnp.roll(right[::-1], 1)

    def diffuse(self, v: Block, time: Instant) -> Block:
        states = self.states
        short, long = _fast_length(1.2 * states), _fast_length(2 * states)
        margin = (short - states) // 2

        def mirrored() -> Block:
            """Within the margin, mirror images at both ends make the line a circle."""
            padded = jnp.pad(v, ((0, 0), (margin, short - states - margin)), "symmetric")
            modes = jnp.fft.rfft(padded) * jnp.exp(-time * _rates(short).astype(v.dtype))
            return jnp.fft.irfft(modes)[:, margin : margin + states]

        def folded() -> Block:
            """The convolution with h(j − i), plus the correlation with h(j + i + 1)."""
            heat, modes = self._heat(time), jnp.fft.rfft(v, long)
            gap = jnp.zeros(long - 2 * states, heat.dtype)
            direct = jnp.fft.rfft(jnp.concatenate([heat[:states], gap, heat[states:]]))
            reflected = jnp.fft.rfft(heat[1:], long)
            return jnp.fft.irfft(direct * modes + reflected * modes.conj())[:, :states]

        return jax.lax.cond(_reach(time) <= margin, mirrored, folded)

    def column(self, x: Row, time: Instant) -> Block:
        twice = jnp.tile(self._heat(time), 2)
        shifted = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(twice, start, self.states))
        return shifted(2 * self.states - x) + shifted(x + 1)

    def move(self, x: Row, time: Instant, key: Key[Array, ""]) -> Row:
        """Draws a displacement on the circle, and folds."""
        heat, keys = self._heat(time)[None], jax.random.split(key, (len(x), 1))
        end = (x + jax.vmap(from_weights, (None, 0))(heat, keys)[:, 0]) % (2 * self.states)
        return jnp.minimum(end, 2 * self.states - 1 - end)

    def spectrum(self) -> Spectrum:
        """The same graph, diagonalised by cosines."""
        n = np.arange(self.states)
        cosines = np.cos(np.pi * np.outer(n + 0.5, n) / self.states)
        cosines /= np.linalg.norm(cosines, axis=0)
        return Spectrum(jnp.asarray(-_rates(2 * self.states)[:-1]), jnp.asarray(cosines))
