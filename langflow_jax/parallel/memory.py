"""How much memory a device gives JAX, and how much of it a program takes."""

import contextlib
import math
import os
import resource
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax

from langflow_jax import distributed

CGROUPS = {
    "": "/sys/fs/cgroup{}/memory.max",
    "memory": "/sys/fs/cgroup/memory{}/memory.limit_in_bytes",
}
"""Where versions 2 and 1 of Linux's control groups keep a limit."""
UNREPORTED = 80 * 2**30
"""Assumed of a GPU whose pool has been turned off, and which so reports no size."""

_peaks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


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
    if jax.default_backend() == "cpu":  # It gains nothing from large batches, and is shared.
        own = Room(_host_bytes() // jax.local_device_count(), 0.5)
    else:
        own = Room(min(_statistics("bytes_limit")) or UNREPORTED)
    return Room(*min(distributed.gather(own)))


def in_use() -> int:
    """What arrays take now, on the fullest device. A CPU keeps no count, and gives 0."""
    return max(distributed.gather(max(_statistics("bytes_in_use"))))


def _statistics(name: str) -> list[int]:
    return [(device.memory_stats() or {}).get(name, 0) for device in jax.local_devices()]


def _host_bytes() -> int:
    """The machine's memory, or less under the limits of a container, Slurm or `ulimit -v`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in CGROUPS else ():
            with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
                limits.append(int(Path(CGROUPS[controller].format(folder)).read_text()))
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
    if use is None:  # not every runtime tells
        return 0
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes


def needed(traced: jax.stages.Traced) -> int:
    """Compiles a program, which JAX then remembers, and gives its largest `peak` on any host.

    If the compiler itself runs out of memory, as a TPU's does, that is a byte more than there is.
    """
    if traced.jaxpr not in _peaks:
        try:
            _peaks[traced.jaxpr] = peak(traced.lower().compile())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _peaks[traced.jaxpr] = -1
    peaks = distributed.gather(_peaks[traced.jaxpr])  # hosts may tune their own kernels
    return room().capacity + 1 if -1 in peaks else max(peaks)


def show(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.1f} MiB"
