"""Logits that are never all in memory.

Float32 logits for 32 × 1,024 GPT-2 tokens would take 6.6 GB. Networks therefore return `Logits`:
features, and the head that would turn them into logits. Its methods walk over chunks of the tokens
on each device, form one chunk's logits, apply a function to them and keep only the small result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from langflow_jax.nn.products import matmul, transposed
from langflow_jax.parallel import sharding

Where = Bool[Array, "batch length"] | None
Scores = Float[Array, "... vocabulary"]

ALIGNED = 8
"""Tensor cores need sizes that are multiples of this. XLA would pad others by copying."""
SPELLED_OUT = 8
"""A GPU computes a logit of this many terms in less time than it takes to store and fetch it."""
KEPT = "kept for each token"
"""Names the small results that the backward pass keeps, where it forms a chunk's logits again."""
SKIP_FROM = 1024
"""Below this vocabulary, sorting out the wanted tokens costs more than it saves."""


def chunk_limit(vocabulary: int) -> int:
    """The most tokens whose logits exist at once: a CPU's cache, or 1 GB of an accelerator."""
    if jax.default_backend() == "cpu":
        return max(256, 2**21 // vocabulary)
    return max(256, 2**28 // vocabulary)


def tile(vocabulary: int) -> int:
    """The multiple to pad a vocabulary to. Tensor cores are slow on sizes such as 50,257."""
    return 128 if vocabulary >= SKIP_FROM and jax.default_backend() != "cpu" else 1


def tiled(x: Array, axis: int = 0) -> Array:
    """x with zeros after its vocabulary, which lies along `axis`, up to a whole tile."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % tile(x.shape[axis]))
    return jnp.pad(x, widths) if widths[axis][1] else x


class Head(NamedTuple):
    """An affine map from features to logits. The weight's type is the precision of the product.

    The bias gives the vocabulary's size. The weight may be `tiled`.
    """

    weight: Float[Array, "vocabulary width"]
    bias: Float[Array, " vocabulary"]

    def __call__(self, features: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return matmul(features, self.weight.T)[..., : len(self.bias)] + self.bias

    def tiled(self) -> "Head":
        return Head(tiled(self.weight), self.bias)


class TokenTable(nnx.Param):
    """A learned vector for each token, which `model.corpus_init` starts from the corpus."""


def embedding_table(vocabulary: int, width: int, rngs: nnx.Rngs) -> TokenTable:
    """A table with entries uniform on ±1/√width."""
    limit = width**-0.5
    shape = (vocabulary, width)
    return TokenTable(jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit))


class Output(nnx.Module):
    """The parameters of a head. They start at zero, which predicts the uniform distribution."""

    def __init__(self, vocabulary: int, width: int, tied: bool = False) -> None:
        self.weight = None if tied else nnx.Param(jnp.zeros((vocabulary, width), jnp.float32))
        self.bias: nnx.Param = nnx.Param(jnp.zeros(vocabulary, jnp.float32))

    def head(self, dtype: jnp.dtype, table: nnx.Variable) -> Head:
        """A tied head's weight is the `table`."""
        weight = table if self.weight is None else self.weight
        # Gathered first, or XLA would exchange its parts between devices to pad and join it.
        return Head(sharding.replicate(weight[...].astype(dtype)), self.bias[...])


class Logits(NamedTuple):
    """The logits `head(features)`, not yet formed.

    A row function takes logits [tokens, vocabulary], any further per-token arrays [tokens, ...]
    and any `shared` tables, and treats each token by itself. Where `where` is false the result is
    zero, and at large vocabularies the head is not run; the function must still be finite there.
    """

    features: Float[Array, "batch length width"]
    head: Head

    def map(
        self, row: Callable, *per_token: PyTree, shared: tuple = (), where: Where = None
    ) -> Any:
        """`row(logits, *per_token, *shared)` at every position."""

        def chunk(tables: tuple[Head, tuple], features: Array, *rest: Array) -> Any:
            head, shared = tables
            return row(head(features), *rest, *shared)

        tokens = (self.features, *per_token)
        return walk(chunk, (self.head.tiled(), shared), tokens, len(self.head.bias), where)

    def loss(
        self, row: Callable, *per_token: PyTree, shared: tuple = (), where: Where = None
    ) -> tuple[Float[Array, ""], Float[Array, "batch length"]]:
        """The sum of `map(row, ...)`, to differentiate, and its terms, which carry no gradient.

        Each chunk's gradient is formed along with its loss, so the backward pass does not compute
        the logits again. Gradients reach the features and the head, not the other arguments.
        """

        def chunk(tables: tuple[Head, tuple], keep: Array, features: Array, *rest: Array) -> Any:
            head, shared = tables
            terms, pull = jax.vjp(lambda logits: row(logits, *rest, *shared), head(features))
            (slope,) = pull(keep.astype(terms.dtype))
            slope = tiled(slope.astype(head.weight.dtype), -1)
            # Columns of ones give the bias's gradient, which saves a pass over the slope.
            joined = jnp.pad(
                features.astype(slope.dtype), ((0, 0), (0, ALIGNED)), constant_values=1
            )
            return (terms, matmul(slope, head.weight)), matmul(transposed(joined), slope)

        inputs = ((self.head.tiled(), shared), (self.features, *per_token))
        tables, tokens = jax.lax.stop_gradient(inputs)
        (terms, features), head = _walk(chunk, tables, tokens, len(self.head.bias), where, False)
        head = Head(head[:-ALIGNED, : len(self.head.weight)].T, head[-1, : len(self.head.bias)])
        gradient = jax.tree.map(lambda g, x: g.astype(x.dtype), Logits(features, head), self)
        return _with_gradient(terms.sum(), self, gradient), terms

    def expect(
        self, table: Float[Array, "vocabulary k"], where: Where = None
    ) -> Float[Array, "batch length k"]:
        """The mean of a table's rows under each position's softmax, in the table's precision."""
        (weight, bias), table = self.head, tiled(table)
        if jax.default_backend() == "gpu" and weight.shape[1] <= SPELLED_OUT:
            head = Head(weight[: len(bias)].astype(bias.dtype), bias)
            return walk(_narrow_expectation, (head, table), (self.features,), len(bias), where)
        return self.map(expectation, shared=(table,), where=where)

    def at(self, position: Int[Array, " batch"]) -> Float[Array, "batch vocabulary"]:
        """Those of one position in each row."""
        features = jnp.take_along_axis(self.features, position[:, None, None], 1, mode="clip")
        return self.head(features[:, 0])

    def argmax(self) -> Int[Array, "batch length"]:
        """The likeliest token."""
        return self.map(lambda logits: jnp.argmax(logits, -1).astype(jnp.int32))


@jax.custom_vjp
def _with_gradient(value: Float[Array, ""], of: Logits, gradient: Logits) -> Float[Array, ""]:
    """`value`, whose gradient with respect to `of` is already known."""
    return value


_with_gradient.defvjp(
    lambda value, of, gradient: (value, gradient),
    lambda gradient, g: (None, jax.tree.map(lambda x: (g * x).astype(x.dtype), gradient), None),
)


@jax.custom_jvp
def _peak_and_sum(logits: Scores) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The largest logit, and Σ exp(logit − largest). A GPU finds both in one pass over memory."""
    if jax.default_backend() != "gpu":
        peak = logits.max(-1)
        return peak, jnp.exp(logits - peak[..., None]).sum(-1)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        ratio = jnp.exp(-abs(a[0] - b[0]))
        total = jnp.where(a[0] > b[0], a[1] + ratio * b[1], ratio * a[1] + b[1])
        return jnp.maximum(a[0], b[0]), total

    least = jnp.finfo(logits.dtype).min  # and not −∞, whose difference from itself is undefined
    singles = (jnp.maximum(logits, least), jnp.ones_like(logits))
    return jax.lax.reduce(singles, (least, logits.dtype.type(0)), merge, [logits.ndim - 1])


@_peak_and_sum.defjvp
def _peak_and_sum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The peak is only a point of reference, and stands still."""
    peak, total = _peak_and_sum(*primals)
    change = jnp.sum(jnp.exp(primals[0] - peak[..., None]) * tangents[0], -1)
    return (peak, total), (jnp.zeros_like(peak), change)


@jax.custom_jvp
def _pick(logits: Scores, tokens: Int[Array, "..."]) -> Float[Array, "..."]:
    return jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip")[..., 0]


@_pick.defjvp
def _pick_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """A select, unlike a gather, has a gradient that fuses with the softmax's."""
    hit = jnp.arange(primals[0].shape[-1]) == primals[1][..., None]
    return _pick(*primals), jnp.where(hit, tangents[0], 0).sum(-1)


def cross_entropy(logits: Scores, targets: Int[Array, "..."]) -> Float[Array, "..."]:
    """−log softmax(logits)[target]."""
    peak, total = _peak_and_sum(logits)
    return peak - _pick(logits, targets) + jnp.log(total)


def _weights(logits: Scores, dtype: jnp.dtype, axis: int) -> tuple[Scores, Float[Array, "... 1"]]:
    """A softmax's terms, rounded and `tiled`, and their sum. The vocabulary's axis comes last."""
    peak = checkpoint_name(jax.lax.stop_gradient(logits).max(axis, keepdims=True), KEPT)
    weights = tiled(jnp.exp(logits - peak), axis).astype(dtype)
    total = checkpoint_name(weights.sum(axis, dtype=logits.dtype), KEPT)
    return jnp.moveaxis(weights, axis, -1), total[..., None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def expectation(
    logits: Scores, table: Float[Array, "vocabulary width"], axis: int = -1
) -> Float[Array, "... width"]:
    """softmax(logits) · table, for logits whose vocabulary lies along `axis`.

    The weights are normalised after they are rounded to the table's precision, so that they sum
    to one in bfloat16 too.
    """
    weights, total = _weights(logits, table.dtype, axis)
    return matmul(weights, tiled(table)) / total


@functools.partial(expectation.defjvp, symbolic_zeros=True)
def _expectation_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The logits' change is centred before it is rounded, so a certain token stays exactly put."""
    (logits, table), (dlogits, dtable) = primals, tangents
    (weights, total), terms = _weights(logits, table.dtype, axis), []
    if not isinstance(dlogits, SymbolicZero):
        dlogits = jnp.moveaxis(tiled(dlogits, axis), axis, -1)
        mean = jnp.sum(weights * dlogits, -1, keepdims=True) / total
        terms.append(matmul(weights * (dlogits - mean), tiled(table)))
    if not isinstance(dtable, SymbolicZero):
        terms.append(matmul(weights, tiled(dtable)))
    return matmul(weights, tiled(table)) / total, functools.reduce(jnp.add, terms) / total


def _narrow_expectation(tables: tuple[Head, Array], features: Float[Array, "tokens k"]) -> Array:
    """`expectation`, of logits that are spelled out as a sum and so are never written to memory.

    Tokens come last, so that neighbouring threads share a row of the head.
    """
    (weight, bias), table = tables
    terms = (
        column[:, None] * feature for column, feature in zip(weight.T, features.T, strict=True)
    )
    return expectation(sum(terms, bias[:, None]), table, 0)


def walk(
    function: Callable,
    shared: PyTree,
    tokens: tuple,
    vocabulary: int,
    where: Where = None,
) -> Any:
    """`function(shared, *chunk)` over chunks of `tokens`, arrays of shape [batch, length, ...].

    For any function whose intermediate values are `vocabulary` wide.
    """

    def chunk(shared: PyTree, keep: Array, *rest: Array) -> Any:
        return function(shared, *rest), ()

    return _walk(chunk, shared, tokens, vocabulary, where, True)[0]


def _walk(
    function: Callable,
    shared: PyTree,
    tokens: tuple,
    vocabulary: int,
    where: Where,
    differentiable: bool,
) -> tuple[Any, Any]:
    """`function(shared, keep, *chunk)` returns per-token results, and results to sum."""
    skip = where is not None and vocabulary >= SKIP_FROM
    keep = jnp.ones(tokens[0].shape[:2], bool) if where is None else where
    devices = sharding.device_count()

    def on_device(shared: PyTree, *arrays: PyTree) -> tuple[Any, Any]:
        flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays)
        limit = chunk_limit(vocabulary)
        results, sums = _chunks(function, shared, flat, limit, skip, differentiable)

        def unflatten(result: Array) -> Array:
            result = jnp.where(jnp.expand_dims(flat[0], range(1, result.ndim)), result, 0)
            return result.reshape(*arrays[0].shape, *result.shape[1:])

        sums = jax.lax.psum(sums, sharding.AXES) if devices > 1 else sums
        return jax.tree.map(unflatten, results), sums

    in_specs = (P(), *[sharding.ROWS] * (1 + len(tokens)))
    return sharding.on_each_device(on_device, in_specs, (sharding.ROWS, P()))(shared, keep, *tokens)


def _chunks(
    function: Callable, shared: PyTree, arrays: tuple, limit: int, skip: bool, differentiable: bool
) -> tuple[Any, Any]:
    """The loop over one device's tokens. `arrays[0]` marks the tokens to keep."""
    count = len(arrays[0])
    if skip:
        # The last chunk is partly wasted, so chunks stay small beside the batch.
        limit = min(limit, max(64, count // 8))
    if count <= limit:
        return function(shared, *arrays)

    chunks = math.ceil(count / limit)
    size = ALIGNED * math.ceil(count / chunks / ALIGNED)
    order = jnp.argsort(~arrays[0]) if skip else jnp.arange(count)
    order = jnp.pad(order, (0, chunks * size - count), constant_values=count).reshape(chunks, size)

    def visit(index: Int[Array, " size"]) -> tuple[Any, Any]:
        keep, *rest = jax.tree.map(lambda array: array[jnp.minimum(index, count - 1)], arrays)
        return function(shared, keep & (index < count), *rest)

    results, sums = shapes = jax.eval_shape(visit, order[0])
    needed = -(-arrays[0].sum() // size) if skip else chunks
    # Reverse mode needs a fixed number of trips, so there the spare trips run and do nothing.
    idling = skip and differentiable

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(KEPT))
    def trip(i: Int[Array, ""], index: Int[Array, " size"]) -> tuple[Any, Any]:
        if not idling:
            return visit(index)
        return jax.lax.cond(
            i < needed, visit, lambda _: jax.tree.map(jnp.zeros_like, shapes), index
        )

    def step(i: Int[Array, ""], carry: tuple[Any, Any]) -> tuple[Any, Any]:
        results, sums = trip(i, order[i])
        results = jax.tree.map(lambda all, new: all.at[i].set(new), carry[0], results)
        return results, jax.tree.map(jnp.add, carry[1], sums)

    start = (
        jax.tree.map(lambda x: jnp.zeros((chunks, *x.shape), x.dtype), results),
        jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, "float32")), sums),
    )
    results, sums = jax.lax.fori_loop(0, chunks if idling else needed, step, start)
    back = jnp.argsort(order.ravel())[:count] if skip else slice(count)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[back], results), sums
