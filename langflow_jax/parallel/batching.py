"""Runs a compiled function over any number of rows, in batches of one shape, on all devices."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from langflow_jax import limits
from langflow_jax.errors import require
from langflow_jax.parallel import heartbeat, memory, sharding

Work = Literal["scoring", "sampling", "steering"]


class Sized(Protocol):
    def tokens_at_once(self, memory: int | None, work: Work) -> int:
        """What one device takes, of this much memory. A CPU states none."""


Spec = TypeVar("Spec", bound=Sized, covariant=True)


def check_seed(seed: int) -> np.uint32:
    return np.uint32(limits.check_seed(seed))


def inference_mesh(weights: dict[str, np.ndarray]) -> Mesh:
    """Every call needs all the weights, so they are split only as far as memory demands."""
    in_slice = jax.device_count() // sharding.count_slices(jax.devices())
    # Their copies in bfloat16, and the rows, need the rest.
    least = 3 * sum(x.nbytes for x in weights.values()) / memory.room().capacity
    enough = (size for size in range(1, in_slice) if size >= least and in_slice % size == 0)
    return sharding.make_mesh(sharding.MeshConfig(next(enough, in_slice)))


@dataclasses.dataclass(frozen=True)
class Runner(Generic[Spec]):
    """A model whose weights are on a mesh."""

    spec: Spec
    weights: dict[str, jax.Array]
    mesh: Mesh
    progress: bool = True
    batch_size: int | None = None
    """The most rows at once, over all devices. It affects memory and speed, never a result."""

    def rows_at_once(self, count: int, length: int, work: Work = "scoring") -> int:
        """A batch size that splits `count` rows evenly, within the memory budget."""
        require(self.batch_size is None or self.batch_size > 0, "The batch size must be positive.")
        devices, stats = self.mesh.size, self.mesh.local_devices[0].memory_stats() or {}
        fitting = self.spec.tokens_at_once(stats.get("bytes_limit"), work) // length
        limit = max(1, self.batch_size // devices if self.batch_size else fitting)
        each = -(-count // (devices * -(-count // (devices * limit))))
        # Rounding to three significant bits lets nearby counts share a compiled program.
        unit = 1 << max(each.bit_length() - 3, 0)
        return devices * min(limit, -(-each // unit) * unit)

    def bar(self, total: int, unit: str) -> tqdm:
        """A progress bar that appears only if the work takes a while."""
        return tqdm(
            total=total,
            unit=unit,
            delay=2,
            leave=False,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=not self.progress or jax.process_index() > 0,
        )

    def batches(
        self,
        function: Callable,
        inputs: Callable[[np.ndarray], tuple],
        jobs: range,
        size: int,
    ) -> Iterator[Any]:
        """Yields `function(weights, *inputs(numbers))` for each batch of the jobs' numbers.

        A batch runs in parts if memory demands it. A short part is filled by repeating a job.
        """
        each = 0
        for start in jobs[::size]:
            rows, parts = inputs(numbers := np.arange(start, min(start + size, jobs.stop))), []
            each = each or self._fitting(function, rows, size)
            for first in range(0, len(numbers), each):
                heartbeat.beat()
                with jax.set_mesh(self.mesh):
                    result = function(self.weights, *self._part(rows, first, each))
                real = operator.itemgetter(slice(len(numbers) - first))
                parts.append(jax.tree.map(real, jax.device_get(result)))
            yield jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def _part(self, rows: tuple, first: int, size: int) -> tuple:
        taken = jax.tree.map(lambda x: x.take(first + np.arange(size), 0, mode="clip"), rows)
        return sharding.put_rows(taken, self.mesh)

    def _fitting(self, function: Any, rows: tuple, size: int) -> int:
        """Halves each device's rows until the compiler's figure is within what is free.

        That figure is known for a `functools.partial` of a jitted function.
        """
        devices = self.mesh.size
        if size == devices or not isinstance(getattr(function, "func", None), jax.stages.Wrapped):
            return size
        others = max(memory.in_use() - memory.bytes_per_device(self.weights), 0)
        free = memory.room().budget - others
        while size > devices:
            with jax.set_mesh(self.mesh):
                arguments = (*function.args, self.weights, *self._part(rows, 0, size))
                if memory.needed(function.func.trace(*arguments)) <= free:
                    break
            size = devices * -(-size // (2 * devices))
        return size
