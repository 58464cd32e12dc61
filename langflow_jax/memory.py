"""How much memory a device gives JAX, and how much of it a program takes."""

import contextlib
import math
import os
import resource
from pathlib import Path
from typing import Any, NamedTuple

import jax

from langflow_jax import distributed


class Room(NamedTuple):
    """The bytes that JAX may use on one device."""

    capacity: int
    share: float = 0.9
    """What a size that is chosen automatically may take. The rest is lost between arrays."""

    @property
    def budget(self) -> int:
        return int(self.share * self.capacity)


def room() -> Room:
    """That of the smallest device of any host. On a GPU it is JAX's pool, and not the card."""
    if limit := _statistic("bytes_limit"):
        own = Room(limit)
    else:  # A CPU gains nothing from large batches, and has other programs to run.
        own = Room(_host_bytes() // jax.local_device_count(), 0.5)
    return Room(*min(distributed.gather(own)))


def in_use() -> int:
    """What arrays take now, on the fullest host. A CPU keeps no count, and gives 0."""
    return max(distributed.gather(_statistic("bytes_in_use")))


def _statistic(name: str) -> int:
    return min((device.memory_stats() or {}).get(name, 0) for device in jax.local_devices())


def _host_bytes() -> int:
    """The machine's memory, or less under the limits of a container, Slurm or `ulimit -v`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                limits.append(int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def bytes_per_device(arrays: Any) -> int:
    """What one device holds of a tree of sharded arrays."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def peak(program: jax.stages.Compiled) -> int:
    """The bytes of a program's arguments, results and working memory on one device."""
    use: Any = program.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes


def compile_and_measure(lowered: jax.stages.Lowered) -> tuple[Any, int]:
    """The program and its `peak`, which is the same on every host.

    A TPU's compiler refuses what cannot fit. That gives None, and a byte more than there is.
    """
    try:
        program = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None, room().capacity + 1
    return program, max(distributed.gather(peak(program)))  # hosts may tune their own kernels


def show(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.1f} MiB"
