"""The ordinal and neighbour kernels against dense matrix exponentials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from scipy import stats
from scipy.linalg import expm
from scipy.special import ive, softmax
from support import SMALL, keys

from langflow_jax.data.contexts import context_embeddings
from langflow_jax.discrete import graphs, neighbours, sparse
from langflow_jax.discrete.blocks import Blockwise
from langflow_jax.discrete.kernels import Resampling, Span, step_divergence
from langflow_jax.discrete.line import Line
from langflow_jax.errors import UserError
from langflow_jax.models.base import Vocabulary
from langflow_jax.objectives import OBJECTIVES, d3pm

STATES = 12
TABLE = np.random.default_rng(0).normal(size=(STATES, 3))
NEAREST = neighbours.nearest(TABLE, 2)


def with_a_hub(states):
    """Three neighbours each, of which one is state 0 for half of the states."""
    nearest = neighbours.nearest(np.random.default_rng(0).normal(size=(states, 4)), 3)
    chooses = (np.arange(states) % 2 == 1) & (nearest > 0).all(1)
    nearest[chooses, 0] = 0
    return nearest


def graph_and_rates(name, nearest=NEAREST):
    """`name` is `line` or `neighbours`, after `small` if the graph is to be diagonalised."""
    (states, count), small = nearest.shape, name.startswith("small")
    if name.endswith("line"):
        graph = Line(states).spectrum() if small else Blockwise(Line(states))
        adjacency = np.eye(states, k=1)
    else:
        graph = sparse.spectrum(nearest) if small else Blockwise(sparse.arrange(nearest))
        adjacency = np.eye(states)[nearest].sum(1) / (2 * count)
    adjacency = adjacency + adjacency.T
    return graph, adjacency - np.diag(adjacency.sum(1))


def dense(rates, walk, resample):
    return expm(float(walk) * rates + float(resample) * (1 / len(rates) - np.eye(len(rates))))


# On 150 states, the line's times cover both of its transforms and both forms of its heat kernel.
TIMES = {
    "line": [0, 1e-3, 0.7, 2, 60, 500, 520, 6e3, 1e6],
    "neighbours": [0, 1e-3, 0.03, 0.7, 4, 20],
}


@pytest.mark.parametrize("name", ["line", "neighbours", "small line", "small neighbours"])
def test_products_and_gradients_match_the_exponential(name):
    """Runs of equal times are shorter than a block, longer, and out of step with the blocks."""
    graph, rates = graph_and_rates(name, with_a_hub(150))
    kernel, rng = graphs.Spreading(graph, Resampling(150)), np.random.default_rng(1)
    walks = np.float32(TIMES[name.split()[-1]])
    pairs = np.stack([walks, np.minimum(walks / 10, 0.5)], 1)
    runs = np.repeat(rng.permutation(len(pairs)), [1, 21, 3, 16, 2, 5, 1, 7, 4][: len(pairs)])
    times, matrices = pairs[runs], np.stack([dense(rates, *pair) for pair in pairs])[runs]
    v, g = np.float32(rng.dirichlet(np.full(150, 0.2), (2, len(runs))) + 1e-5)
    x = np.r_[0, 149, rng.integers(150, size=len(runs) - 2)]

    @jax.jit
    def products(kernel, v, g, x, times):
        carried, pull = jax.vjp(lambda v: kernel.carry(v, times), v)
        return carried, pull(g)[0], kernel.column(x, times)

    carried, pulled, columns = products(kernel, v, g, x, times)
    assert_allclose(carried, np.einsum("ni,nij->nj", v, matrices), atol=5e-7)
    assert_allclose(pulled, np.einsum("nij,nj->ni", matrices, g), atol=5e-7)
    assert_allclose(columns, matrices[np.arange(len(x)), :, x], atol=5e-7)


@pytest.mark.parametrize("name", ["line", "neighbours"])
def test_a_large_graphs_draws_follow_the_exponential(name):
    graph, rates = graph_and_rates(name, with_a_hub(40))
    starts, walks = (
        np.array([0, 39, 17, 0, 38, 5]),
        [0.3, 4, 1.5, 20, 520 if name == "line" else 0.05, 0],
    )
    times = np.float32([[walk, 0.1] for walk in walks])
    corrupt = jax.jit(graphs.Spreading(graph, Resampling(40)).corrupt)
    drawn = corrupt(np.repeat(starts[:, None], 4000, 1), times, keys(len(starts)))
    for start, time, ends in zip(starts, times, drawn, strict=True):
        expected = 4000 * dense(rates, *time)[start]
        assert stats.chisquare(np.bincount(ends, minlength=40), expected).pvalue > 1e-3


def test_a_short_walk_on_a_long_line_leaves_far_ids_at_the_uniform_floor():
    """At GPT-2's size one step's floor is 10⁻⁹, as low as the rounding of a transform."""
    states, time = 50_257, np.float32([[2e-3, 5e-5]])
    kernel = graphs.Spreading(Blockwise(Line(states)), Resampling(states))
    walked = ive(np.abs(np.arange(states) - 20_000), 4e-3)
    expected = np.exp(-5e-5) * walked - np.expm1(-5e-5) / states
    column = jax.jit(kernel.column)(np.array([20_000]), time)[0]
    assert_allclose(column[:19_990], expected[:19_990], rtol=1e-5)
    assert_allclose(column, expected, rtol=1e-4, atol=3e-10)


@pytest.mark.parametrize("name", ["d3pm_ordinal", "d3pm_neighbor"])
def test_a_large_vocabularys_divergence_and_its_gradient_match_dense_matrices(name, monkeypatch):
    monkeypatch.setattr(d3pm, "DIAGONALISE_UP_TO", 0)
    objective, rng = OBJECTIVES[name](steps=6), np.random.default_rng(0)
    nearest, walks = with_a_hub(STATES), np.float32([0, 0.01, 0.1, 0.5, 2, 6, 15])
    model = objective.build(SMALL, Vocabulary(STATES, 4), nnx.Rngs(0))
    model.clock, model.nearest = nnx.Variable(walks), nnx.Variable(nearest)
    kernel, clock = model.process()
    _, rates = graph_and_rates("line" if name == "d3pm_ordinal" else "neighbours", nearest)
    k, (x0, xt) = np.repeat(np.arange(1, 7), 5), rng.integers(STATES, size=(2, 30))
    logits, span = np.float32(rng.normal(size=(30, STATES))), Span(clock[k - 1], clock[k])
    early = np.stack([dense(rates, *time) for time in span.early])
    step = np.stack([dense(rates, *time) for time in span.late - span.early])[range(30), :, xt]

    def exact(logits):
        truth = step * early[range(30), x0]
        return stats.entropy(
            truth, step * np.einsum("ni,nij->nj", softmax(logits, 1), early), axis=1
        )

    @jax.jit
    def ours(logits):
        terms, pull = jax.vjp(lambda x: step_divergence(x, x0, xt, span, kernel), logits)
        return terms, pull(jnp.ones(30))[0]

    terms, slope = ours(logits)
    assert_allclose(terms, exact(np.float64(logits)), rtol=1e-3, atol=2e-6)
    differences = [(exact(logits + d) - exact(logits - d)) / 2e-5 for d in 1e-5 * np.eye(STATES)]
    assert_allclose(slope, np.stack(differences, 1), rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize(("name", "uniform_rate"), [("line", 0.0), ("small neighbours", 0.1)])
def test_clock_spends_information_evenly_and_reaches_the_prior(name, uniform_rate):
    graph, rates = graph_and_rates(name)
    unigram = np.arange(1, STATES + 1) / np.arange(1, STATES + 1).sum()
    tokens = np.random.default_rng(0).choice(STATES, 20_000, p=unigram)
    clock = graphs.even_clock(graphs.Spreading(graph, Resampling(STATES)), tokens, 10, uniform_rate)

    def mean_divergence(time, other=None):
        rows = dense(rates, time, uniform_rate * time).clip(1e-300)
        return unigram @ (rows * np.log(rows / (other or unigram @ rows))).sum(1)

    information = np.array([mean_divergence(time) for time in clock])
    assert_allclose(information / information[0], np.linspace(1, 0, 11), atol=0.03)
    assert mean_divergence(clock[-1], 1 / STATES) < 0.01


def test_nearest_are_the_other_rows_of_largest_cosine():
    unit = TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)
    assert_array_equal(NEAREST, np.argsort(-unit @ unit.T)[:, 1:3])


def test_tokens_with_the_same_contexts_are_neighbours():
    classes = (np.arange(40) + np.arange(200)[:, None]) % 4
    rows = 3 * classes + np.random.default_rng(0).integers(3, size=classes.shape)
    nearest = neighbours.nearest(context_embeddings(rows, STATES, 8), 2)
    assert (nearest // 3 == np.arange(STATES)[:, None] // 3).all()


def test_a_named_table_is_read_and_checked(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    save_file({"words": TABLE, "bias": np.zeros(STATES)}, tmp_path / "one.safetensors")
    save_file({"words": TABLE, "head": -TABLE}, tmp_path / "two.safetensors")
    for name in ("table.npy", "one.safetensors", "two.safetensors:words"):
        assert_allclose(neighbours.read_table(f"{tmp_path}/{name}", STATES), TABLE, rtol=1e-6)
    for name, states, cause in [
        ("two.safetensors", STATES, "FILE:TENSOR"),
        ("table.npy", 99, "99 tokens"),
        ("absent.npy", STATES, "absent.npy"),
    ]:
        with pytest.raises(UserError, match=cause):
            neighbours.read_table(f"{tmp_path}/{name}", states)
