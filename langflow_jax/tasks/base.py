"""What a task is: a way to draw a problem with an answer, and a way to check any answer."""

import abc
import dataclasses
import itertools
import random
from collections.abc import Hashable, Iterator
from typing import ClassVar

from langflow_jax import limits
from langflow_jax.errors import UserError

PATIENCE = 10_000
"""Draws in a row that may give only test problems, before the task is taken to have no other."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """A frozen dataclass whose fields are its settings."""

    plugin_kind: ClassVar[str] = "task"
    name: ClassVar[str]

    train: int = 100_000
    """Problems to train on. They may repeat."""
    test: int = 1000
    """Distinct problems to test on, none of which is trained on."""

    def __post_init__(self) -> None:
        limits.check_count(f"{self.name}.train", self.train, limits.PROBLEMS)
        limits.check_count(f"{self.name}.test", self.test, limits.SAMPLES)

    @abc.abstractmethod
    def draw(self, rng: random.Random) -> tuple[str, str]:
        """A prompt and a right response, with all chance taken from `rng`."""

    def solves(self, prompt: str, response: str, reference: str) -> bool:
        """Whether a response, which may be any text, is right. `reference` is the drawn one."""
        return response == reference

    def problem(self, prompt: str) -> Hashable:
        """Equal for prompts that state one problem in two ways, so that no split has the other."""
        return prompt

    def pairs(self, split: str) -> Iterator[tuple[str, str]]:
        """Those of `train` or `test`. The test set does not depend on the size of the other."""
        held: set[Hashable] = set()
        test = []
        for pair in itertools.islice(self._outside(held, random.Random(0)), self.test):
            held.add(self.problem(pair[0]))
            test.append(pair)
        if split == "test":
            return iter(test)
        return itertools.islice(self._outside(held, random.Random(1)), self.train)

    def _outside(self, held: set[Hashable], rng: random.Random) -> Iterator[tuple[str, str]]:
        while True:
            drawn = (self.draw(rng) for _ in range(PATIENCE))
            if not (pair := next((x for x in drawn if self.problem(x[0]) not in held), None)):
                raise UserError(
                    f"With these settings {self.name} has only about {len(held):,} problems, too "
                    f"few for test={self.test:,} and more to train on. Lower that, or enlarge it."
                )
            yield pair
