"""The graph with rates A = (G + Gᵀ)/2K, where G marks each token's K neighbours."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from langflow_jax.discrete.blocks import Block, Instant, Row
from langflow_jax.discrete.graphs import Spectrum

Columns = Float[Array, "states tokens"]
"""States come first, so that a gather moves whole rows."""


def spectrum(nearest: Int[np.ndarray, "states K"]) -> Spectrum:
    """The graph, diagonalised on the host."""
    states, count = nearest.shape
    rates = np.zeros((states, states))
    np.put_along_axis(rates, nearest, 1 / (2 * count), 1)
    rates += rates.T
    values, vectors = np.linalg.eigh(rates - np.diag(rates.sum(1)))
    return Spectrum(jnp.asarray(np.minimum(values, 0)), jnp.asarray(vectors))


class Adjacency(NamedTuple):
    """G + Gᵀ, arranged for gathers, which are several times as fast as scatters.

    A state gathers from its K neighbours and from a few of the states that chose it unrequited.
    Any more of those, as a hub has, are `extra` edges, which are scattered.
    """

    linked: Int[Array, "slots states"]
    weights: Float[Array, "slots states"]
    """2 for a mutual choice, 1 for another, and 0 in an empty slot."""
    extra: Int[Array, "2 batches size"]
    """Sources and targets. After the last edge the target is out of range."""
    batches: Int[Array, ""]
    """How many batches hold any."""

    def times(self, v: Columns, start: Columns, scale: Float[Array, ""]) -> Columns:
        """start + scale · (G + Gᵀ)·v."""

        def rows(index: Array) -> Array:
            return v.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        def scatter(batch: Int[Array, ""], total: Columns) -> Columns:
            sources, targets = self.extra[:, batch]
            return total.at[targets].add(scale * rows(sources), mode="drop")

        gathered = sum(w[:, None] * rows(x) for x, w in zip(self.linked, self.weights, strict=True))
        return jax.lax.fori_loop(0, self.batches, scatter, start + scale * gathered)


class Neighbours(NamedTuple):
    """The `LargeGraph`. `arrange` makes one."""

    nearest: Int[Array, "states K"]
    choosers: Int[Array, " states*K"]
    """The states that chose state 0, then those that chose state 1, and so on."""
    first: Int[Array, " states"]
    """Where each state's choosers begin."""
    degree: Int[Array, " states"]
    """The row sums of G + Gᵀ."""
    adjacency: Adjacency
    radius: Float[Array, ""]
    """At least the largest eigenvalue of −2K·R."""

    @property
    def states(self) -> int:
        return len(self.nearest)

    def diffuse(self, v: Block, time: Instant) -> Block:
        """The Chebyshev series of exp(a·(X − I)), where X has its eigenvalues in [−1, 1].

        Its coefficients are proportional to the Bessel functions Iₙ(a), and about 5√a of them
        count. Clenshaw's sum and the recurrence for their ratios both run from the last to the
        first, so one loop does both.
        """
        a, v = time * self.radius / (4 * self.nearest.shape[1]), v.T
        scale = 4 / self.radius
        diagonal = (2 - scale * self.degree)[:, None]  # 2X = diagonal + scale · (G + Gᵀ)
        terms = jnp.ceil(5.5 * jnp.sqrt(a) + 2).astype(jnp.int32)

        def add(done: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            """From the sums that start at terms n and n + 1, each over its first coefficient."""
            total, later, later_ratio, mass = state
            n = terms - done
            ratio = a / (2 * n + a * later_ratio)  # Iₙ / Iₙ₋₁
            twice = jnp.where(n == 1, 2, 1)  # Term 0 has half the weight of the others.
            start = v + ratio * (diagonal * total - twice * later_ratio * later)
            new = self.adjacency.times(total, start, ratio * scale)
            return new, total, ratio, 1 + twice * ratio * mass

        zero = jnp.zeros((), v.dtype)
        total, _, _, mass = jax.lax.fori_loop(0, terms, add, (v, jnp.zeros_like(v), zero, zero + 1))
        return (total / mass).T

    def column(self, x: Row, time: Instant) -> Block:
        return self.diffuse(jax.nn.one_hot(x, self.states, dtype=time.dtype), time)

    def move(self, x: Row, time: Instant, key: Key[Array, ""]) -> Row:
        """Simulates the walk: an exponential wait, then a jump along one of the state's edges."""
        count = self.nearest.shape[1]

        def jump(state: tuple[Row, Array, Array]) -> tuple[Row, Array, Array]:
            x, left, key = state
            key, when, where = jax.random.split(key, 3)
            left -= jax.random.exponential(when, x.shape, left.dtype) * 2 * count / self.degree[x]
            edge = jax.random.randint(where, x.shape, 0, self.degree[x], jnp.int32)
            chooser = self.choosers[self.first[x] + edge - count]
            other = jnp.where(edge < count, self.nearest[x, edge], chooser)
            return jnp.where(left > 0, other, x), left, key

        start = (x, jnp.full(x.shape, time), key)
        return jax.lax.while_loop(lambda state: (state[1] > 0).any(), jump, start)[0]


@jax.jit
def arrange(nearest: Int[Array, "states K"]) -> Neighbours:
    """The graph of these neighbours, which are distinct in each row."""
    states, count = nearest.shape
    own, slots = jnp.arange(states, dtype=jnp.int32), jnp.arange(count // 2 + 1)[:, None]
    mutual = (nearest[nearest] == own[:, None, None]).any(-1)
    # The edges by their targets, and for each target the unrequited ones first.
    order, choosers = jax.lax.sort_key_val((2 * nearest + mutual).ravel(), own.repeat(count))
    tally = jnp.bincount(order, length=2 * states).reshape(states, 2)
    targets, chosen, unrequited = order // 2, tally.sum(1), tally[:, 0]
    first = jnp.cumsum(chosen) - chosen

    filled = slots < unrequited
    linked = jnp.concatenate([nearest.T, jnp.where(filled, choosers[first + slots], own)])
    weights = jnp.concatenate([1.0 + mutual.T, filled])
    left_over = (order % 2 == 0) & (jnp.arange(len(order)) - first[targets] >= len(slots))
    size = -(-states // 8)
    (index,) = jnp.nonzero(left_over, size=8 * count * size, fill_value=len(order))
    extra = jnp.stack([jnp.append(choosers, 0)[index], jnp.append(targets, states)[index]])
    adjacency = Adjacency(linked, weights, extra.reshape(2, -1, size), -(-left_over.sum() // size))

    # −R is at most its absolute value, whose growth of any positive vector bounds its eigenvalues.
    degree = count + chosen
    grown = degree[:, None] * jnp.ones((), weights.dtype)
    for _ in range(3):
        vector = grown / grown.max()
        grown = adjacency.times(vector, degree[:, None] * vector, jnp.ones(()))
    return Neighbours(nearest, choosers, first, degree, adjacency, (grown / vector).max())
