"""D3PM (Austin et al., 2021): diffusion in T discrete steps, with four forward kernels."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from langflow_jax.data.contexts import context_embeddings
from langflow_jax.discrete import graphs, kernels, neighbours, sparse
from langflow_jax.discrete.blocks import Blockwise
from langflow_jax.discrete.kernels import Kernel, Resampling, Span
from langflow_jax.discrete.line import Line
from langflow_jax.discrete.schedule import Times
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, CorpusSample, Tokens, Vocabulary
from langflow_jax.models.tokens import TokenModel, absorbing, per_token
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Logits, cross_entropy, walk
from langflow_jax.nn.weights import Inherited
from langflow_jax.objectives.base import DiscreteDiffusion, Loss, Scoring, StepInfo, Terms
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import Sampler, Watch
from langflow_jax.sampling.discrete import TokenSampler, reverse_chain

Process = tuple[Kernel, Float[Array, "steps+1 ..."]]
"""A kernel, and its time after each of 0 … T steps: Q̄_k = Q(clock[k])."""

DIAGONALISE_UP_TO = 1024
"""The largest vocabulary whose graph is applied, and stored, as an eigendecomposition."""


class ChainModel(TokenModel):
    """Predicts x₀ after step k = t·T of a forward chain."""

    def __init__(
        self, network: TransformerConfig, kernel: Resampling, steps: int, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, kernel, rngs)
        self.steps = steps

    @abc.abstractmethod
    def process(self) -> Process: ...

    def step_at(self, t: Times) -> Array:
        return jnp.round(t * self.steps).astype(jnp.int32)

    def time_of(self, sigma: Times) -> Times:
        """That of the first step with so much noise. A graph's clock adds two kinds of it."""
        total = self.process()[1].reshape(self.steps + 1, -1).sum(1)
        return jnp.searchsorted(total, sigma).clip(1, self.steps) / self.steps

    def corrupt(self, batch: Batch, t: Times, keys: Keys, process: Process | None = None) -> Tokens:
        kernel, clock = process or self.process()
        return batch.keep_given(kernel.corrupt(batch.tokens, clock[self.step_at(t)], keys))


Model = TypeVar("Model", bound=ChainModel)


@dataclasses.dataclass(frozen=True)
class D3PM(DiscreteDiffusion[Model]):
    """ℓ = T·KL(q(x_{k−1} | x_k, x₀) ‖ post(p)) for a uniform step k, plus λ·(−log p(x₀))."""

    steps: int = 1000
    """T, the length of the forward chain."""
    hybrid: float = 0.0
    """λ, the weight of the cross-entropy in the training loss."""

    def __post_init__(self) -> None:
        require(self.steps > 0, "method.steps must be positive.")
        require(self.hybrid >= 0, "method.hybrid must not be negative.")

    @property
    def samplers(self) -> Sequence[Sampler]:
        return (Strides(),)

    def _noisy(
        self, model: Model, batch: Batch, u: Array, keys: Keys, dropout: Keys | None = None
    ) -> tuple[Logits, tuple, dict[str, Any]]:
        """The logits at step k = ⌈u·T⌉, and the other arguments of `kernels.step_divergence`."""
        kernel, clock = process = model.process()
        k = jnp.ceil(u * self.steps).astype(jnp.int32)
        # The loss gets noised tokens at given positions too: a clean one is impossible at k = T.
        xt = model.corrupt(batch._replace(given=None), k / self.steps, keys, process)
        logits = model.predict(batch.keep_given(xt), k / self.steps, batch.attention_mask, dropout)
        span = per_token(Span(clock[k - 1], clock[k]), xt)
        return logits, (batch.tokens, xt, span), {"shared": (kernel,), "where": batch.loss_mask}

    def loss(self, model: Model, batch: Batch, step: StepInfo) -> Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        u = step.uniform(time_keys)
        logits, arguments, options = self._noisy(model, batch, u, noise_keys, dropout)

        def row(logits: Array, x0: Array, *rest: Any) -> Array:
            bound = self.steps * kernels.step_divergence(logits, x0, *rest)
            return bound + self.hybrid * cross_entropy(logits, x0) if self.hybrid else bound

        return Loss(logits.loss(row, *arguments, **options)[0])

    def nll(self, model: Model, batch: Batch, scoring: Scoring) -> Terms:
        """All T steps, of which the first is the reconstruction, and KL(q(x_T | x₀) ‖ prior)."""
        kernel, clock = model.process()

        def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
            logits, arguments, options = self._noisy(model, batch, u, keys)
            return self.steps * logits.map(kernels.step_divergence, *arguments, **options).sum(1)

        def from_prior(kernel: Kernel, x0: Array, time: Array) -> Array:
            return kernels.relative_entropy(kernel.row(x0, time), kernel.prior)

        end = clock[jnp.full(batch.tokens.shape, self.steps)]
        prior = walk(from_prior, kernel, (batch.tokens, end), model.kernel.states, batch.loss_mask)
        diffusion = randomness.stratified_mean(integrand, batch.keys, scoring.steps)
        return {"diffusion": diffusion, "prior": prior.sum(1)}


class Strides(TokenSampler[ChainModel]):
    """Ancestral sampling, over equal strides of the chain."""

    name = "ancestral"
    model_type = ChainModel

    def nfe(self, model: ChainModel, steps: int | None, length: int) -> int:
        return min(super().nfe(model, steps, length), model.steps)

    def __call__(
        self, model: ChainModel, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        kernel, clock = model.process()

        def step(x: Tokens, t: Times, s: Times, keys: Keys) -> Tokens:
            span = per_token(Span(clock[model.step_at(s)], clock[model.step_at(t)]), x)
            return self.draw_posterior(model, kernel, x, t, span, keys)

        def times(steps: int) -> Times:
            return jnp.asarray(np.linspace(model.steps, 0, steps + 1).round() / model.steps)

        return reverse_chain(step, times, model, batch, steps, watch, not self.sharpens)


class ResamplingModel(ChainModel):
    def process(self) -> Process:
        """The last step, which nothing survives, takes a finite time so that times subtract."""
        survival = np.linspace(1, 0, self.steps + 1)
        if self.kernel.mask_id is None:
            cosine = np.cos(np.pi / 2 * (np.linspace(0, 1, self.steps + 1) + 0.008) / 1.008)
            survival = cosine / cosine[0]
        return self.kernel, jnp.asarray(np.r_[-np.log(survival[:-1]), 1000])


@dataclasses.dataclass(frozen=True)
class D3PMAbsorb(D3PM[ChainModel]):
    """D3PM in which tokens are masked, and survive k steps with probability 1 − k/T."""

    name = "d3pm_absorb"

    hybrid: float = 0.01
    """λ, the weight of the cross-entropy in the training loss."""

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> ChainModel:
        return ResamplingModel(network, absorbing(vocabulary), self.steps, rngs)


@dataclasses.dataclass(frozen=True)
class D3PMUniform(D3PM[ChainModel]):
    """D3PM in which tokens are redrawn uniformly, on a cosine schedule."""

    name = "d3pm_uniform"

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> ChainModel:
        return ResamplingModel(network, Resampling(vocabulary.size), self.steps, rngs)


class LineModel(ChainModel):
    """Stores the walking time after each step."""

    def __init__(
        self, method: "D3PMOrdinal", network: TransformerConfig, states: int, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, Resampling(states), method.steps, rngs)
        self.uniform_time = method.uniform_time
        self.clock = Inherited(jnp.arange(self.steps + 1, dtype=jnp.float32))

    def spreading(self) -> graphs.Spreading:
        line, small = Line(self.kernel.states), self.kernel.states <= DIAGONALISE_UP_TO
        return graphs.Spreading(line.spectrum() if small else Blockwise(line), self.kernel)

    def process(self) -> Process:
        times = [self.clock[...], jnp.linspace(0, self.uniform_time, self.steps + 1)]
        return self.spreading(), jnp.stack(times, -1)


@dataclasses.dataclass(frozen=True)
class D3PMOrdinal(D3PM[LineModel]):
    """D3PM in which tokens diffuse to nearby ids, by the heat kernel with reflecting ends."""

    name = "d3pm_ordinal"

    uniform_time: float = 0.05
    """Uniform resampling over the whole chain, spread evenly over its steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.uniform_time > 0, "method.uniform_time must be positive.")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> LineModel:
        return LineModel(self, network, vocabulary.size, rngs)

    def start_from_corpus(self, model: LineModel, rows: CorpusSample) -> None:
        model.clock.set_value(
            graphs.even_clock(model.spreading(), rows[rows >= 0], self.steps, 0.0)
        )


class GraphModel(ChainModel):
    """Stores its graph, and the walking time after each step."""

    def __init__(
        self, method: "D3PMNeighbor", network: TransformerConfig, states: int, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, Resampling(states), method.steps, rngs)
        self.uniform_rate, self.small = method.uniform_rate, states <= DIAGONALISE_UP_TO
        self.clock = Inherited(jnp.arange(self.steps + 1, dtype=jnp.float32))
        if self.small:
            self.values = Inherited(jnp.zeros(states, jnp.float32))
            self.vectors = Inherited(jnp.eye(states, dtype=jnp.float32))
        else:
            self.nearest = Inherited(jnp.zeros((states, method.neighbors), jnp.int32))

    def spreading(self) -> graphs.Spreading:
        if not self.small:
            return graphs.Spreading(
                Blockwise(sparse.arrange(jnp.asarray(self.nearest[...]))), self.kernel
            )
        spectrum = graphs.Spectrum(jnp.asarray(self.values[...]), jnp.asarray(self.vectors[...]))
        return graphs.Spreading(spectrum, self.kernel)

    def process(self) -> Process:
        return self.spreading(), self.clock[...][:, None] * jnp.array([1, self.uniform_rate])


@dataclasses.dataclass(frozen=True)
class D3PMNeighbor(D3PM[GraphModel]):
    """D3PM in which tokens walk on the graph of their nearest embeddings."""

    name = "d3pm_neighbor"

    neighbors: int = 5
    """K, the edges that leave each token."""
    uniform_rate: float = 0.1
    """The rate of uniform resampling. A token leaves along the graph at a mean rate of 1."""
    embeddings: str = ""
    """A `.npy`, `.safetensors` or `FILE:TENSOR` table. By default the corpus gives one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.neighbors > 0, "method.neighbors must be positive.")
        require(self.uniform_rate > 0, "method.uniform_rate must be positive.")

    def build(
        self, network: TransformerConfig, vocabulary: Vocabulary, rngs: nnx.Rngs
    ) -> GraphModel:
        return GraphModel(self, network, vocabulary.size, rngs)

    def start_from_corpus(self, model: GraphModel, rows: CorpusSample) -> None:
        size = model.kernel.states
        if self.embeddings:
            table = neighbours.read_table(self.embeddings, size)
        else:
            table = context_embeddings(rows, size, 32)
        nearest = neighbours.nearest(table, min(self.neighbors, size - 1))
        if model.small:
            values, vectors = jax.device_get(sparse.spectrum(nearest))
            model.values.set_value(values)
            model.vectors.set_value(vectors)
        else:
            model.nearest.set_value(nearest)
        tokens, kernel = rows[rows >= 0], model.spreading()
        model.clock.set_value(graphs.even_clock(kernel, tokens, self.steps, self.uniform_rate))
