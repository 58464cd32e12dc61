"""What every model is, and the rows that it is given."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langflow_jax.errors import UserError
from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.guidance import Labelled
from langflow_jax.nn.layers import Stream
from langflow_jax.nn.transformer import Transformer
from langflow_jax.parallel.randomness import Keys

Tokens = Int[Array, "batch length"]
Positions = Bool[Array, "batch length"]
CorpusSample = Int[np.ndarray, "rows length"]
"""Some training rows on the host, with −1 on padding."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """What a model must know of its data."""

    size: int
    """Token ids run from 0 to size − 1."""
    length: int
    """Tokens in a training row."""
    mask_id: int | None = None
    """The tokenizer's own mask token, if it has one. It never occurs in data."""
    classes: tuple[str, ...] = ()
    """The labels that the model can be asked for."""
    paired: bool = False
    """Whether it is trained on prompts, which are given, and on their responses."""
    lengths: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """If training rows are padded: quantiles of their lengths. Only sampling depends on them."""
    end_id: int = dataclasses.field(default=0, compare=False)
    """The token that ends such a row."""

    def check(self, ids: Int[np.ndarray, "..."]) -> None:
        """Refuses ids that the model cannot take. On a device they would be clamped silently."""
        wrong = ids[(ids < 0) | (ids >= self.size) | (ids == self.mask_id)]
        if wrong.size:
            why = "the mask token" if wrong[0] == self.mask_id else "outside the vocabulary"
            raise UserError(
                f"The id {wrong[0]} is {why}. This model takes ids 0 to {self.size - 1}."
            )


class Batch(NamedTuple):
    """Rows of tokens, each with its own random key."""

    tokens: Tokens
    mask: Positions | None
    """The positions that are attended to: False on padding, which ends a row. None for all."""
    keys: Keys
    given: Positions | None = None
    """The positions that are never noised and never scored, such as a prompt. None for none."""

    @property
    def attention_mask(self) -> AttentionMask:
        return AttentionMask(keys=self.mask)

    @property
    def loss_mask(self) -> Positions | None:
        """`scored`, or None where that is every position, which `Logits` handles faster."""
        return None if self.mask is None and self.given is None else self.scored

    @property
    def scored(self) -> Positions:
        """The positions that are neither padding nor given."""
        real = jnp.ones(self.tokens.shape, bool) if self.mask is None else jnp.asarray(self.mask)
        return real if self.given is None else real & ~self.given

    def keep_given(self, tokens: Tokens) -> Tokens:
        """These tokens, with the batch's own at the given positions."""
        return tokens if self.given is None else jnp.where(self.given, self.tokens, tokens)

    def with_given(self, positions: Positions) -> "Batch":
        """The batch with these positions given too."""
        return self._replace(given=positions if self.given is None else self.given | positions)


class LanguageModel(nnx.Module):
    """The parameters and buffers that an objective builds, around one transformer."""

    backbone: Transformer | Labelled
    classes: nnx.Param
    """A vector for each class, which `ModelSpec` adds where the data has labels."""
    teacher: nnx.Dict
    """In a student, the frozen parameters of its teacher."""
    self_conditioned = False
    """Whether the network also reads its own earlier prediction."""
    reads_given = True
    """Whether it is trained, and sampled, with given tokens as clean inputs."""
    marks_given = False
    """Whether it has a `clean_flag`, which is added to its inputs at given positions."""
    paired = False
    """Whether it is trained on pairs. `ModelSpec` sets it."""
    latent_width = 0
    """The size of the continuous state at each position, if there is one. `ModelSpec` sets it."""

    @property
    def mask_id(self) -> int | None:
        """The state that stands for an undecided token, if there is one."""
        return None

    def expect_given(self, rngs: nnx.Rngs) -> None:
        """Gives a new model a vector that tells given tokens from those that it has written."""
        self.reads_given = self.marks_given = True
        self.clean_flag = nnx.Param(jax.random.normal(rngs.params(), (self.backbone.config.width,)))

    def mark(self, given: Positions) -> None:
        """Makes every later pass add that vector at these positions."""
        self.backbone.offsets = nnx.data(given[..., None] * self.clean_flag[...])  # type: ignore[union-attr]

    def guess(self, batch: Batch, position: Int[Array, " batch"]) -> Float[Array, "batch states"]:
        """The logits at one position of each row, from the given tokens alone and in one call.

        They choose how a prompt's last word is spelt. Without this method all spellings are alike.
        """
        return jnp.zeros((len(position), 1))

    def features(self, batch: Batch, level: Float[Array, " batch"]) -> Stream:
        """The transformer's output for the batch, noised to a level from 0 (least) to 1."""
        raise UserError(f"{type(self).__name__} must define `features` to give any.")
