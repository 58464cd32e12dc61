"""Graphs too large to diagonalise, applied to a block of tokens that share one time.

The tokens of a row share their time, so what depends only on it, such as a heat kernel or the
length of a series, is worked out once for a block. On a CPU a block also stays in the cache.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, Key

from langflow_jax.discrete.kernels import Ids, Time, Vectors
from langflow_jax.parallel import sharding
from langflow_jax.parallel.randomness import Keys

Block = Float[Array, "tokens states"]
Instant = Float[Array, ""]
Row = Int[Array, " tokens"]


class LargeGraph(Protocol):
    """A symmetric rate matrix R, at one time."""

    @property
    def states(self) -> int:
        """The size of R."""

    def diffuse(self, v: Block, time: Instant) -> Block:
        """v · exp(time · R)."""

    def column(self, x: Row, time: Instant) -> Block:
        """exp(time · R)[x]."""

    def move(self, x: Row, time: Instant, key: Key[Array, ""]) -> Row:
        """A draw from exp(time · R)[x] for each token."""


def block_size() -> int:
    """The most tokens in a block: a cache line of floats, or the lanes of an accelerator."""
    return 16 if jax.default_backend() == "cpu" else 128


class Blockwise(NamedTuple):
    """A large graph for tokens at any times. It is fast if consecutive tokens share theirs."""

    graph: LargeGraph

    def diffuse(self, v: Vectors, time: Time) -> Vectors:
        return _diffuse(self.graph, v.reshape(-1, v.shape[-1]), time.ravel()).reshape(v.shape)

    def column(self, x: Ids, time: Time) -> Vectors:
        columns = _in_blocks(self.graph.column, x.ravel(), time.ravel(), self.graph.states)
        return columns.reshape(*x.shape, -1)

    def move(self, x: Int[Array, "batch length"], time: Float[Array, " batch"], keys: Keys) -> Ids:
        """A draw for each position, with one time for each row."""

        def on_device(graph: LargeGraph, *rows: Array) -> Ids:
            return jax.vmap(graph.move)(*rows)

        in_specs = (P(), *[sharding.ROWS] * 3)
        return sharding.on_each_device(on_device, in_specs, sharding.ROWS)(
            self.graph, x, time, keys
        )


@jax.custom_vjp
def _diffuse(graph: LargeGraph, v: Block, time: Float[Array, " tokens"]) -> Block:
    return _in_blocks(graph.diffuse, v, time, graph.states)


# The map is linear in v and symmetric, so it is its own transpose, and the loops store nothing.
_diffuse.defvjp(
    lambda graph, v, time: (_diffuse(graph, v, time), (graph, time)),
    lambda saved, g: (None, _diffuse(saved[0], g, saved[1]), None),
)


def _in_blocks(
    function: Callable[[Array, Instant], Block],
    inputs: Array,
    time: Float[Array, " tokens"],
    states: int,
) -> Block:
    """`function(inputs, time)` for each run of tokens with equal times, a block at a time."""
    count, time = len(time), jnp.asarray(time)
    size = min(count, block_size())

    def visit(state: tuple[Int[Array, ""], Block]) -> tuple[Int[Array, ""], Block]:
        start, results = state
        first = jnp.minimum(start, count - size)
        given, times, old = (
            jax.lax.dynamic_slice_in_dim(x, first, size) for x in (inputs, time, results)
        )
        index = first + jnp.arange(size)
        end = jnp.min(index, where=(index > start) & (times != time[start]), initial=count)
        # What is written beyond the run's end is replaced in a later visit.
        new = jnp.where(index[:, None] >= start, function(given, time[start]), old)
        results = jax.lax.dynamic_update_slice_in_dim(results, new, first, 0)
        return jnp.minimum(end, first + size), results

    empty = jnp.zeros((count, states), time.dtype)
    return jax.lax.while_loop(lambda state: state[0] < count, visit, (jnp.int32(0), empty))[1]
