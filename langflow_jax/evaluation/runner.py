"""Runs a compiled function over any number of rows, in batches of one shape, on all devices."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from langflow_jax import heartbeat, memory, sharding
from langflow_jax.errors import require
from langflow_jax.objectives.base import Sampling
from langflow_jax.objectives.blueprint import Blueprint, Weights

Program = functools.partial
"""A jitted function, with the arguments that come before the weights."""
Inputs = Callable[[np.ndarray], tuple]


def check_seed(seed: int) -> np.uint32:
    require(0 <= seed < 2**32, f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    return np.uint32(seed)


def inference_mesh(weights: dict[str, np.ndarray]) -> Mesh:
    """Every call needs all the weights, so they are split only as far as memory demands."""
    in_slice = jax.device_count() // sharding.count_slices(jax.devices())
    # Their copies in bfloat16, and the rows, need the rest.
    least = 3 * sum(x.nbytes for x in weights.values()) / memory.room().capacity
    enough = (size for size in range(1, in_slice) if size >= least and in_slice % size == 0)
    return sharding.make_mesh(sharding.MeshConfig(next(enough, in_slice)))


@dataclasses.dataclass(frozen=True)
class Runner:
    """A model whose weights are on a mesh."""

    blueprint: Blueprint
    weights: Weights
    mesh: Mesh
    progress: bool = True
    batch_size: int | None = None
    """The most rows at once, over all devices. It affects memory and speed, never a result."""

    def tokens_at_once(self, sampling: Sampling | None) -> int:
        """What one device takes: what a CPU caches well, or an accelerator's memory holds."""
        stats, network = self.mesh.local_devices[0].memory_stats(), self.blueprint.network
        if not stats:
            # A left-to-right sampler works on a few tokens of each row at a time.
            return 32768 if sampling and self.blueprint.objective.left_to_right else 2048
        # Scoring and steering store activations, and plain sampling at most a key-value cache.
        plain = sampling and not (sampling.conditional or sampling.guide or sampling.guidance != 1)
        return min(
            stats["bytes_limit"] // ((48 if plain else 320) * network.width * network.blocks), 2**17
        )

    def rows_at_once(self, count: int, length: int, sampling: Sampling | None = None) -> int:
        """A batch size that splits `count` rows evenly, within the memory budget."""
        require(self.batch_size is None or self.batch_size > 0, "The batch size must be positive.")
        devices, fitting = self.mesh.size, self.tokens_at_once(sampling) // length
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

    def batches(self, program: Program, inputs: Inputs, jobs: range, size: int) -> Iterator[Any]:
        """Yields `program(weights, *inputs(numbers))` for each batch of the jobs' numbers.

        A batch has `size` jobs, or fewer if the compiled program would not fit in memory.
        """
        return self._run(program, inputs, jobs, self._fitting(program, inputs, jobs, size))

    def _fitting(self, program: Program, inputs: Inputs, jobs: range, size: int) -> int:
        """Halves each device's rows until the compiler's figure is within what is free."""
        devices = self.mesh.size
        if size == devices:
            return size
        others = max(memory.in_use() - memory.bytes_per_device(self.weights), 0)
        free = memory.room().budget - others
        while size > devices:
            with jax.set_mesh(self.mesh):
                rows = self._rows(inputs, jobs, jobs.start, size)
                traced = program.func.trace(*program.args, self.weights, *rows)  # type: ignore[attr-defined]
                if memory.needed(traced) <= free:
                    break
            size = devices * -(-size // (2 * devices))
        return size

    def _rows(self, inputs: Inputs, jobs: range, start: int, size: int) -> tuple:
        """A short last batch is filled by repeating a job."""
        numbers = np.minimum(np.arange(start, start + size), jobs.stop - 1)
        return sharding.put_rows(inputs(numbers), self.mesh)

    def _run(self, program: Program, inputs: Inputs, jobs: range, size: int) -> Iterator[Any]:
        for start in jobs[::size]:
            with jax.set_mesh(self.mesh):
                result = program(self.weights, *self._rows(inputs, jobs, start, size))
            heartbeat.beat()
            real = operator.itemgetter(slice(jobs.stop - start))
            yield jax.tree.map(real, jax.device_get(result))
