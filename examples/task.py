"""A task with a checker, which accepts answers other than the one that was drawn.

langflow-jax train --plugin examples/task.py --config tasks:mdlm --workdir runs/factors \
    --config.data.path=task:factors
"""

import dataclasses
import random

import langflow_jax
from langflow_jax.tasks import Task


@langflow_jax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Factors(Task):
    """`84` → `7*12`, or any other two factors above 1."""

    name = "factors"

    test: int = 100
    largest: int = 99
    """Of the two factors that are drawn."""

    def draw(self, rng: random.Random) -> tuple[str, str]:
        a, b = rng.randint(2, self.largest), rng.randint(2, self.largest)
        return str(a * b), f"{a}*{b}"

    def solves(self, prompt: str, response: str, reference: str) -> bool:
        factors = [int(x) if x.isdecimal() else 0 for x in response.split("*")]
        return len(factors) == 2 and min(factors) > 1 and factors[0] * factors[1] == int(prompt)
