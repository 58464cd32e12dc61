"""What the samplers of discrete models share: draws of tokens, and the reverse chain."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from langflow_jax.discrete import draws
from langflow_jax.discrete.kernels import Kernel, Resampling, Span, posterior
from langflow_jax.discrete.schedule import Times
from langflow_jax.errors import require
from langflow_jax.models.base import Batch, CorpusSample, LanguageModel, Tokens
from langflow_jax.models.tokens import TokenModel
from langflow_jax.nn.guidance import branches
from langflow_jax.nn.vocabulary import Head, Logits, Where, walk
from langflow_jax.parallel import randomness
from langflow_jax.parallel.randomness import Keys
from langflow_jax.sampling.base import Sampler, Watch, check_temperature

Model = TypeVar("Model", bound=TokenModel)

DESCENT = 16
"""Calls that all go down the chain. Beside given tokens, half of any others settle the row."""
SETTLING = (0.1, 0.005)
"""The noise, as −log of the share of tokens left alone, in the first and last of those calls."""


def position_keys(keys: Keys, length: int) -> Key[Array, "batch length"]:
    return randomness.token_keys(keys, jnp.arange(length))


def undecided(x: Tokens, kernel: Resampling) -> Tokens:
    """The tokens as a `Watch` takes them."""
    return x if kernel.mask_id is None else jnp.where(x == kernel.mask_id, -1, x)


def reverse_chain(
    step: Callable[[Tokens, Times, Times, Keys], Tokens],
    times: Callable[[int], Float[Array, " steps+1"]],
    model: TokenModel,
    batch: Batch,
    steps: int,
    watch: Watch | None,
    settle: bool,
) -> Tokens:
    """Starts from the kernel's prior, and applies `step(x, t, s, keys)` between the times.

    Without a mask, a network takes given tokens for noisy ones, and heeds them fully only under
    little noise. To `settle`, the last calls each add a little noise to the open positions and
    remove it again. That is Gibbs sampling, which tends to the distribution given those tokens.
    It needs the model's own step: a sharpened one moves all positions at once, and oscillates.
    """
    mistaken = settle and batch.given is not None and model.mask_id is None and not model.paired
    descent = steps - mistaken * max(steps - DESCENT, 0) // 2
    grid, (start_keys, keys) = times(descent), randomness.split(batch.keys, 2)
    late, early = grid[:-1], grid[1:]
    if descent < steps:
        late = jnp.r_[late, model.time_of(jnp.geomspace(*SETTLING, steps - descent))]
        early = jnp.pad(early, (0, steps - descent), mode="edge")

    def advance(call: Int[Array, ""], x: Tokens) -> Tokens:
        if watch:
            watch(undecided(x, model.kernel))
        t, s = jnp.full(len(x), late[call]), jnp.full(len(x), early[call])
        if descent < steps:
            finished, fresh = batch._replace(tokens=x), randomness.fold(keys, steps + call)
            x = jax.lax.cond(call < descent, lambda: x, lambda: model.corrupt(finished, t, fresh))
        return batch.keep_given(step(x, t, s, randomness.fold(keys, call)))

    x = model.kernel.corrupt(batch.tokens, jnp.full(len(keys), jnp.inf), start_keys)
    return jax.lax.fori_loop(0, steps, advance, batch.keep_given(x))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenSampler(Sampler[Model]):
    """A sampler that draws tokens from logits."""

    model_type: ClassVar[type[LanguageModel]] = TokenModel

    temperature: float = 1.0
    """Divides the logits. 0 takes the likeliest token."""
    nucleus: float = 1.0
    """Top-p: draws only from the likeliest tokens whose total probability is at most this."""
    top_k: int = 0
    """Draws only from this many of the likeliest tokens. 0 takes all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_temperature(self.temperature)
        require(0 < self.nucleus <= 1, "The nucleus must be above 0 and at most 1.")
        require(self.top_k >= 0, "The option top_k must not be negative.")

    @property
    def sharpens(self) -> bool:
        return (self.temperature, self.nucleus, self.top_k) != (1, 1, 0)

    def sharpen(self, logits: Float[Array, "... states"]) -> Float[Array, "... states"]:
        return draws.sharpen(logits, self.temperature, self.nucleus, self.top_k)

    def draw(self, logits: Logits, keys: Key[Array, "batch ..."], where: Where = None) -> Tokens:
        """A token for each position, or each in `where`, from a key for each row or position."""

        def draw(logits: Array, keys: Array) -> Array:
            return draws.categorical(self.sharpen(logits), keys)

        keys = position_keys(keys, logits.features.shape[1]) if keys.ndim == 1 else keys
        return logits.map(draw, keys, where=where)

    def draw_posterior(
        self,
        model: Model,
        kernel: Kernel,
        x: Tokens,
        t: Times,
        span: Span,
        keys: Keys,
        greedy: Bool[Array, ""] | None = None,
    ) -> Tokens:
        """A draw from post(p) at each position, or if `greedy` the likeliest token of p."""

        def draw(
            tables: tuple[Head, Kernel], x: Array, span: Span, keys: Array, *features: Array
        ) -> Array:
            head, kernel = tables
            # Only the class's branch is cut short: guidance would divide by the zeros.
            own, *others = (head(x) for x in features)
            plain = (draws.sharpen(logits, self.temperature or 1) for logits in others)
            ps = list(map(jax.nn.softmax, [self.sharpen(own), *plain]))
            steps = [posterior(kernel, p, x, span) for p in ps]
            # Where p rules out every way to x, as it can for an unmasked token, the token stays.
            new = draws.categorical(draws.guide(*steps, weight=self.guidance), keys)
            new = jnp.where(steps[0].max(-1) > 0, new, x)
            if greedy is None:
                return new
            likeliest = draws.guide(*ps, weight=self.guidance).argmax(-1)
            return jnp.where(greedy, likeliest.astype(x.dtype), new)

        features = branches(model.backbone, model.embed(x), model.sigma(t))
        tokens = (x, span, position_keys(keys, x.shape[1]), *features)
        return walk(draw, (model.head().tiled(), kernel), tokens, model.kernel.states)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChainSampler(TokenSampler[Model]):
    """A grid of times, and a step from each to the next. Given tokens are kept for it."""

    @property
    def settles(self) -> bool:
        """Whether `reverse_chain` may repeat the last step, beside given tokens."""
        return False

    def times(self, steps: int) -> Float[Array, " steps+1"]:
        """Falling from 1, which is all noise, to 0."""
        return jnp.linspace(1, 0, steps + 1)

    @abc.abstractmethod
    def step(self, model: Model, x: Tokens, t: Times, s: Times, keys: Keys) -> Tokens:
        """x at the time s, from x at t, with one network call and fresh keys."""

    def __call__(
        self, model: Model, batch: Batch, steps: int, watch: Watch | None = None
    ) -> Tokens:
        step = functools.partial(self.step, model.remembering(batch.tokens))
        return reverse_chain(step, self.times, model, batch, steps, watch, self.settles)


def first_token_logits(rows: CorpusSample, states: int) -> Float[np.ndarray, " states"]:
    """How rows begin, for models that do not predict position 0. Packed text always has BOS."""
    counts = np.bincount(rows[:, 0], minlength=states)
    return np.where(counts > 0, np.log(np.maximum(counts, 1)), draws.NEVER).astype(np.float32)


def with_first_token(batch: Batch, logits: Float[Array, " states"], keys: Keys) -> Batch:
    """The batch with position 0 given: drawn from these logits, unless it was given already."""
    drawn = draws.categorical(jnp.tile(logits, (len(keys), 1)), keys)
    tokens = batch.keep_given(batch.tokens.at[:, 0].set(drawn))
    return batch._replace(tokens=tokens).with_given(
        jnp.zeros(tokens.shape, bool).at[:, 0].set(True)
    )
