"""Countdown: reach a target by arithmetic that uses each number once."""

import dataclasses
import random
import re

from langflow_jax.errors import require
from langflow_jax.plugins import register
from langflow_jax.tasks.base import Task

EQUATION = re.compile(r"([0-9]{1,20})([-+*/])([0-9]{1,20})=([0-9]{1,20})")


def result(a: int, sign: str, b: int) -> int | None:
    """None unless it is a whole number, and not negative."""
    if sign == "/":
        return a // b if b and a % b == 0 else None
    value = {"+": a + b, "-": a - b, "*": a * b}[sign]
    return value if value >= 0 else None


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Countdown(Task):
    """Numbers and then a target, as in `7,20,4,12` → `20/4=5,5+7=12`. Any valid chain counts."""

    name = "countdown"

    numbers: int = 3
    """How many numbers there are, each from 1 to 99. The target is from 10 to 100."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(2 <= self.numbers <= 8, "countdown.numbers must be from 2 to 8.")

    def draw(self, rng: random.Random) -> tuple[str, str]:
        while True:
            left, chain = list(numbers := [rng.randint(1, 99) for _ in range(self.numbers)]), []
            while len(left) > 1:
                a, b = (left.pop(rng.randrange(len(left))) for _ in range(2))
                results = {x: y for x in "+-*/" if (y := result(a, x, b)) is not None}
                left.append(results[sign := rng.choice(list(results))])
                chain.append(f"{a}{sign}{b}={left[-1]}")
            if 10 <= left[0] <= 100:
                return ",".join(map(str, numbers + left)), ",".join(chain)

    def solves(self, prompt: str, response: str, reference: str) -> bool:
        *left, target = map(int, prompt.split(","))
        for equation in response.replace(" ", "").split(","):
            if not (match := EQUATION.fullmatch(equation)):
                return False
            a, b, value = map(int, match.group(1, 3, 4))
            if a not in left or left.count(b) <= (a == b) or result(a, match[2], b) != value:
                return False
            left.remove(a)
            left[left.index(b)] = value
        return left == [target]

    def problem(self, prompt: str) -> tuple[str, ...]:
        *numbers, target = prompt.split(",")
        return *sorted(numbers), target
