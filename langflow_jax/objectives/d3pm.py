"""D3PM (Austin et al., 2021): diffusion in T discrete steps, with four forward kernels."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from langflow_jax import randomness
from langflow_jax.contexts import context_embeddings
from langflow_jax.discrete import graphs, kernels, neighbours, schedule, sparse
from langflow_jax.discrete.blocks import Blockwise
from langflow_jax.discrete.kernels import Kernel, Resampling, Span
from langflow_jax.discrete.line import Line
from langflow_jax.errors import require
from langflow_jax.nn.attention import Sight
from langflow_jax.nn.dit import DiTConfig
from langflow_jax.nn.vocabulary import Logits, cross_entropy, walk
from langflow_jax.objectives import base, tokens
from langflow_jax.objectives.base import Alphabet, Batch, Buffer, Tokens
from langflow_jax.randomness import Keys

DIAGONALISE_UP_TO = 1024
"""The largest vocabulary whose graph is applied, and stored, as an eigendecomposition."""


@dataclasses.dataclass(frozen=True)
class D3PM(base.Objective):
    """ℓ = T·KL(q(x_{k−1} | x_k, x₀) ‖ post(p)) for a uniform step k, plus λ·(−log p(x₀))."""

    estimators: ClassVar[Mapping[str, base.Estimator]] = {"elbo": base.Estimator("bound", 32)}
    samplers: ClassVar[tuple[str, ...]] = ("ancestral",)
    sampling_options: ClassVar[tuple[str, ...]] = ("temperature", "nucleus")

    inherited: ClassVar[tuple[str, ...]] = ("clock", "values", "vectors", "nearest")

    steps: int = 1000
    """T, the length of the forward chain."""
    hybrid: float = 0.0
    """λ, the weight of the cross-entropy in the training loss."""

    def __post_init__(self) -> None:
        require(self.steps > 0, "method.steps must be positive.")
        require(self.hybrid >= 0, "method.hybrid must not be negative.")

    @abc.abstractmethod
    def process(self, model: Any) -> tuple[Kernel, Float[Array, "steps+1 ..."]]:
        """The kernel, and its time after each of 0 … T steps: Q̄_k = Q(clock[k])."""

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return tokens.TokenModel(network, Resampling(alphabet.size), rngs)

    def _noisy(
        self, model: Any, batch: Batch, u: Array, keys: Keys, dropout: Keys | None = None
    ) -> tuple[Logits, tuple, dict[str, Any]]:
        """The logits at step k = ⌈u·T⌉, and the other arguments of `kernels.step_divergence`."""
        (kernel, clock), k = self.process(model), jnp.ceil(u * self.steps).astype(jnp.int32)
        xt = kernel.corrupt(batch.tokens, clock[k], keys)
        logits = model(xt, schedule.sigma(k / self.steps), Sight(keys=batch.mask), dropout)
        span = tokens.per_token(Span(clock[k - 1], clock[k]), xt)
        return logits, (batch.tokens, xt, span), {"shared": (kernel,), "where": batch.mask}

    def loss(self, model: Any, batch: Batch, turn: base.Turn) -> base.Loss:
        time_keys, noise_keys, dropout = randomness.split(batch.keys, 3)
        u = turn.quantiles(time_keys)[:, 0]
        logits, arguments, options = self._noisy(model, batch, u, noise_keys, dropout)

        def row(logits: Array, x0: Array, *rest: Any) -> Array:
            bound = self.steps * kernels.step_divergence(logits, x0, *rest)
            return bound + self.hybrid * cross_entropy(logits, x0) if self.hybrid else bound

        return tokens.plain_loss(logits, row, *arguments, **options)

    def nll(
        self, model: Any, batch: Batch, scoring: base.Scoring, effort: base.Effort
    ) -> base.Terms:
        """All T steps, of which the first is the reconstruction, and KL(q(x_T | x₀) ‖ prior)."""
        kernel, clock = self.process(model)

        def integrand(u: Float[Array, " batch"], keys: Keys) -> Float[Array, " batch"]:
            logits, arguments, options = self._noisy(model, batch, u, keys)
            return self.steps * logits.map(kernels.step_divergence, *arguments, **options).sum(1)

        def from_prior(kernel: Kernel, x0: Array, time: Array) -> Array:
            return kernels.relative_entropy(kernel.row(x0, time), kernel.prior)

        end = clock[jnp.full(batch.tokens.shape, self.steps)]
        prior = walk(from_prior, kernel, (batch.tokens, end), model.kernel.states, batch.mask)
        diffusion = randomness.stratified_mean(integrand, batch.keys, effort.steps)
        return {"diffusion": diffusion, "prior": prior.sum(1)}

    def calls(self, sampler: str, steps: int | None, length: int) -> int:
        return min(super().calls(sampler, steps, length), self.steps)

    def sample(
        self,
        model: Any,
        keys: Keys,
        sampling: base.Sampling,
        given: base.Given,
        watch: base.Watch | None = None,
    ) -> Tokens:
        """Draws from post(p), over equal strides of the chain."""
        kernel, clock = self.process(model)
        visited = jnp.asarray(np.linspace(self.steps, 0, sampling.steps + 1).round(), jnp.int32)

        def step(x: Tokens, call: Int[Array, ""], keys: Array) -> Tokens:
            late, early = jnp.full(x.shape, visited[call]), jnp.full(x.shape, visited[call + 1])
            time, span = schedule.sigma(late[:, 0] / self.steps), Span(clock[early], clock[late])
            return tokens.posterior_step(model, kernel, x, time, span, keys, sampling)

        return tokens.reverse_chain(step, model.kernel, keys, sampling, given, watch)


def _clock(survival: np.ndarray) -> Float[Array, " steps+1"]:
    """−log survival. The last step, which nothing survives, is finite so that times subtract."""
    return jnp.asarray(np.r_[-np.log(survival[:-1]), 1000])


@dataclasses.dataclass(frozen=True)
class D3PMAbsorb(D3PM):
    """Step k masks with probability 1/(T − k + 1), so a token survives k steps with 1 − k/T."""

    name: ClassVar[str] = "d3pm_absorb"

    hybrid: float = 0.01
    """λ, the weight of the cross-entropy in the training loss."""

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return tokens.TokenModel(network, tokens.absorbing(alphabet), rngs)

    def process(self, model: Any) -> tuple[Kernel, Array]:
        return model.kernel, _clock(np.linspace(1, 0, self.steps + 1))


@dataclasses.dataclass(frozen=True)
class D3PMUniform(D3PM):
    """Tokens are redrawn uniformly, with survival ∝ cos(π/2·(k/T + 0.008)/1.008)."""

    name: ClassVar[str] = "d3pm_uniform"

    def process(self, model: Any) -> tuple[Kernel, Array]:
        cosine = np.cos(np.pi / 2 * (np.linspace(0, 1, self.steps + 1) + 0.008) / 1.008)
        return model.kernel, _clock(cosine / cosine[0])


class GraphModel(tokens.TokenModel):
    """A token model that stores its graph, and the walking time after each step."""

    def __init__(
        self, network: DiTConfig, states: int, steps: int, count: int, rngs: nnx.Rngs
    ) -> None:
        super().__init__(network, Resampling(states), rngs)
        self.clock = Buffer(jnp.arange(steps + 1, dtype=jnp.float32))
        if count and states <= DIAGONALISE_UP_TO:
            self.values = Buffer(jnp.zeros(states, jnp.float32))
            self.vectors = Buffer(jnp.eye(states, dtype=jnp.float32))
        elif count:
            self.nearest = Buffer(jnp.zeros((states, count), jnp.int32))


@dataclasses.dataclass(frozen=True)
class D3PMOrdinal(D3PM):
    """Tokens diffuse to nearby ids, by the heat kernel with reflecting ends."""

    name: ClassVar[str] = "d3pm_ordinal"

    uniform_time: float = 0.05
    """Uniform resampling over the whole chain, spread evenly over its steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.uniform_time > 0, "method.uniform_time must be positive.")

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return GraphModel(network, alphabet.size, self.steps, 0, rngs)

    def statistics(self, alphabet: Alphabet, rows: np.ndarray) -> dict[str, np.ndarray]:
        kernel = self._kernel(alphabet.size)
        return {"clock": graphs.even_clock(kernel, rows[rows >= 0], self.steps, 0.0)}

    def process(self, model: Any) -> tuple[Kernel, Array]:
        times = [model.clock[...], jnp.linspace(0, self.uniform_time, self.steps + 1)]
        return self._kernel(model.kernel.states), jnp.stack(times, -1)

    def _kernel(self, states: int) -> graphs.Spreading:
        line = Line(states)
        graph = line.spectrum() if states <= DIAGONALISE_UP_TO else Blockwise(line)
        return graphs.Spreading(graph, Resampling(states))


@dataclasses.dataclass(frozen=True)
class D3PMNeighbor(D3PM):
    """Tokens walk on the graph of their nearest neighbours in an embedding space."""

    name: ClassVar[str] = "d3pm_neighbor"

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

    def build(self, network: DiTConfig, alphabet: Alphabet, rngs: nnx.Rngs) -> Any:
        return GraphModel(network, alphabet.size, self.steps, self.neighbors, rngs)

    def statistics(self, alphabet: Alphabet, rows: np.ndarray) -> dict[str, np.ndarray]:
        if self.embeddings:
            table = neighbours.read_table(self.embeddings, alphabet.size)
        else:
            table = context_embeddings(rows, alphabet.size, 32)
        nearest = neighbours.nearest(table, min(self.neighbors, alphabet.size - 1))
        small = alphabet.size <= DIAGONALISE_UP_TO
        stored = sparse.spectrum(nearest)._asdict() if small else {"nearest": nearest}
        kernel = self._kernel(alphabet.size, lambda name: jnp.asarray(stored[name]))
        clock = graphs.even_clock(kernel, rows[rows >= 0], self.steps, self.uniform_rate)
        return {"clock": clock, **jax.device_get(stored)}

    def process(self, model: Any) -> tuple[Kernel, Array]:
        kernel = self._kernel(model.kernel.states, lambda name: getattr(model, name)[...])
        return kernel, model.clock[...][:, None] * jnp.array([1, self.uniform_rate])

    def _kernel(self, states: int, buffer: Callable[[str], Array]) -> graphs.Spreading:
        graph: graphs.Spectrum | Blockwise
        if states <= DIAGONALISE_UP_TO:
            graph = graphs.Spectrum(buffer("values"), buffer("vectors"))
        else:
            graph = Blockwise(sparse.arrange(buffer("nearest")))
        return graphs.Spreading(graph, Resampling(states))
