"""Star graphs (Bachmann and Nagarajan, 2024), whose first step needs the whole path."""

import dataclasses
import itertools
import random

from langflow_jax.errors import require
from langflow_jax.plugins import register
from langflow_jax.tasks.base import Task

NODES = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Star(Task):
    """Shuffled edges, then the centre and a goal, as in `cd ab ac be/ae` → `abe`."""

    name = "star"

    arms: int = 3
    """Paths that leave the centre."""
    length: int = 3
    """Edges in each."""
    nodes: int = 26
    """Letters that the nodes' names are drawn from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.arms > 1 and self.length > 0 and self.arms * self.length < self.nodes <= 62,
            "star needs two arms or more, a positive length, and arms × length < nodes ≤ 62.",
        )

    def draw(self, rng: random.Random) -> tuple[str, str]:
        centre, *others = rng.sample(NODES[: self.nodes], 1 + self.arms * self.length)
        paths = [centre + "".join(others[arm :: self.arms]) for arm in range(self.arms)]
        edges = [a + b for path in paths for a, b in itertools.pairwise(path)]
        rng.shuffle(edges)
        return f"{' '.join(edges)}/{centre}{paths[0][-1]}", paths[0]

    def problem(self, prompt: str) -> frozenset[str]:
        return frozenset(prompt.partition("/")[0].split())
