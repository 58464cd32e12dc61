"""Clusters by name, and a way to trace programs as they would be traced there."""

import contextlib
import dataclasses
import os
import re
from typing import NamedTuple
from unittest import mock

from jax.sharding import AbstractMesh

from langflow_jax import limits
from langflow_jax.errors import UserError, require
from langflow_jax.parallel import sharding
from langflow_jax.parallel.memory import Room


class Chip(NamedTuple):
    """The maker's figures for one chip."""

    memory: int
    """Bytes. For a GPU they are those in XLA's description of it."""
    flops: float
    """The dense bfloat16 peak, a second."""
    counted_as: int = 1
    """The names of v4 and v5p slices count cores, of which a chip has two."""
    host: int | None = None
    """For a GPU, how many share a host's fast links."""

    def room(self) -> Room:
        """On a GPU, JAX takes three quarters of the memory unless a variable says otherwise."""
        shares = (os.environ.get(f"XLA_{name}CLIENT_MEM_FRACTION") for name in ("", "PYTHON_"))
        share = float(next(filter(None, shares), 0.75)) if self.host else 1
        return Room(int(share * self.memory))


GIB = 2**30
CHIPS = {
    "v4": Chip(32 * GIB, 275e12, counted_as=2),
    "v5e": Chip(16 * GIB, 197e12),
    "v5litepod": Chip(16 * GIB, 197e12),
    "v5p": Chip(95 * GIB, 459e12, counted_as=2),
    "v6e": Chip(32 * GIB, 918e12),
    "a100": Chip(85_100_068_864, 312e12, host=8),
    "h100": Chip(84_942_979_072, 989e12, host=8),
    "h200": Chip(151_397_597_184, 989e12, host=8),
}


@dataclasses.dataclass(frozen=True)
class Topology:
    """Chips in slices, with fast links inside each. A GPU host counts as a slice."""

    chip: Chip
    chips: int
    slices: int

    @classmethod
    def parse(cls, name: str, slices: int = 1) -> "Topology":
        """`slices` copies of a slice such as `v5e-256`, or a number of GPUs such as `h100-16`."""
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower())
        if not match or match[1] not in CHIPS:
            raise UserError(
                f"Unknown topology {name!r}. Give one of {', '.join(CHIPS)} and a size, as in "
                "v5e-256 or h100-8."
            )
        chip, size = CHIPS[match[1]], int(match[2])
        limits.check_count("The number of slices", slices)
        limits.check_count("The number of chips", slices * size, limits.CHIPS)
        require(size % chip.counted_as == 0, f"{name} counts cores, so its size must be even.")
        chips = slices * size // chip.counted_as
        if chip.host and size > chip.host:
            require(size % chip.host == 0, f"{name} is no whole number of hosts of {chip.host}.")
            slices = chips // chip.host
        return cls(chip, chips, slices)

    def mesh(self, config: sharding.MeshConfig) -> AbstractMesh:
        return AbstractMesh(config.shape(self.chips, self.slices), sharding.AXES, sharding.AUTO)


def as_on_tpu() -> contextlib.AbstractContextManager:
    """Tracing in this block takes a TPU's paths: bfloat16, splash attention and large chunks."""
    return mock.patch("jax.default_backend", lambda: "tpu")
