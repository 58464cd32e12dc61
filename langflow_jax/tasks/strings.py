"""Tasks with one right answer, of varying length: reversing, sorting and adding."""

import dataclasses
import random
import string

from langflow_jax.errors import require
from langflow_jax.plugins import register
from langflow_jax.tasks.base import Task


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Reverse(Task):
    """`flow` → `wolf`."""

    name = "reverse"

    shortest: int = 3
    """The fewest letters."""
    longest: int = 10
    """The most letters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.shortest <= self.longest <= 10_000,
            f"{self.name} needs 0 < shortest ≤ longest ≤ 10,000.",
        )

    def letters(self, rng: random.Random) -> str:
        count = rng.randint(self.shortest, self.longest)
        return "".join(rng.choices(string.ascii_lowercase, k=count))

    def draw(self, rng: random.Random) -> tuple[str, str]:
        return (word := self.letters(rng)), word[::-1]


@register
class Sort(Reverse):
    """`wolf` → `flow`."""

    name = "sort"

    def draw(self, rng: random.Random) -> tuple[str, str]:
        return (word := self.letters(rng)), self.problem(word)

    def problem(self, prompt: str) -> str:
        return "".join(sorted(prompt))


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Addition(Task):
    """`358+67` → `425`."""

    name = "addition"

    digits: int = 4
    """The most digits in each number."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.digits <= 1000, "addition.digits must be from 1 to 1,000.")

    def draw(self, rng: random.Random) -> tuple[str, str]:
        a, b = (rng.randrange(10**self.digits) for _ in range(2))
        return f"{a}+{b}", str(a + b)

    def problem(self, prompt: str) -> frozenset[str]:
        return frozenset(prompt.split("+"))
