"""The (data, fsdp) mesh and the rules that place arrays on it.

| Array                                   | Placement                                         |
|-----------------------------------------|---------------------------------------------------|
| Batches and activations                 | rows split over both axes                         |
| Weights, their averages, Adam's moments | the longest axis that `fsdp` divides, split by it |
| Vectors and scalars                     | whole on every device                             |
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from langflow_jax.errors import require
from langflow_jax.parallel import allocator

Tree = TypeVar("Tree")

AXES = ("data", "fsdp")
AUTO = (AxisType.Auto,) * len(AXES)
ROWS = P(AXES)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The `mesh` section of a config."""

    fsdp: int = 0
    """Devices that share one copy of the training state. 0: up to 8, within a slice."""

    def __post_init__(self) -> None:
        require(self.fsdp >= 0, f"mesh.fsdp is {self.fsdp}; give 0 or a number of devices.")

    def shape(self, devices: int, slices: int = 1) -> tuple[int, int]:
        """The (data, fsdp) sizes. Only `data` spans slices, whose links are the slow ones."""
        in_slice = devices // slices
        fsdp = self.fsdp or math.gcd(in_slice, 8)
        require(
            in_slice % fsdp == 0,
            f"mesh.fsdp={fsdp} does not divide the {in_slice} device(s) of a slice or host; "
            "choose a divisor, or 0 for the default.",
        )
        return devices // fsdp, fsdp


def count_slices(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})


def device_grid(config: MeshConfig, devices: Sequence[Any]) -> np.ndarray:
    """The devices as [data, fsdp], with each row inside one TPU slice or GPU host."""
    slices = count_slices(devices)
    data, fsdp = config.shape(len(devices), slices)
    if slices > 1:
        return mesh_utils.create_hybrid_device_mesh(
            (data // slices, fsdp), (slices, 1), devices, allow_split_physical_axes=True
        )
    return mesh_utils.create_device_mesh((data, fsdp), devices, allow_split_physical_axes=True)


def make_mesh(config: MeshConfig) -> Mesh:
    """A mesh over every device of every host."""
    if jax.default_backend() == "cpu":
        allocator.keep_freed_memory()
    return Mesh(device_grid(config, jax.devices()), AXES, axis_types=AUTO)


def on(mesh: Mesh | AbstractMesh) -> AbstractContextManager:
    """Makes a mesh current, also one whose devices are not here."""
    return jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)


def weight_shardings(mesh: Mesh | AbstractMesh, arrays: Any) -> Any:
    """The placement of each array in a tree of weights or optimiser state."""

    def place(array: jax.ShapeDtypeStruct) -> NamedSharding:
        sizes = [size if size % mesh.shape["fsdp"] == 0 else 0 for size in array.shape]
        if len(sizes) < 2 or not any(sizes):
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, P(*[None] * int(np.argmax(sizes)), "fsdp"))

    return jax.tree.map(place, arrays)


def _put(array: np.ndarray, place: NamedSharding) -> jax.Array:
    """Places an array that every host holds whole. Each device receives only its own part."""
    return jax.make_array_from_callback(array.shape, place, lambda index: array[index])


def put_rows(arrays: Any, mesh: Mesh) -> Any:
    """Splits host arrays by row over the mesh."""
    return jax.tree.map(lambda array: _put(array, NamedSharding(mesh, ROWS)), arrays)


def put_weights(weights: dict[str, np.ndarray], mesh: Mesh) -> dict[str, jax.Array]:
    """Places host weights on the mesh."""
    return jax.tree.map(_put, weights, weight_shardings(mesh, weights))


def replicate(arrays: Tree) -> Tree:
    """Gathers arrays onto every device: results that each host reads, tables that rows index."""
    return jax.lax.with_sharding_constraint(arrays, P()) if device_count() > 1 else arrays


def device_count() -> int:
    """The size of the mesh that `jax.set_mesh` has made current, or 1."""
    return max(jax.sharding.get_abstract_mesh().size, 1)


def by_rows(arrays: Tree) -> Tree:
    """Keeps activations split by row, so that it is the weights that travel."""
    return jax.lax.with_sharding_constraint(arrays, ROWS) if device_count() > 1 else arrays


def dealt(rows: int, devices: int) -> np.ndarray:
    """The number of the row in each place of a training batch. Devices take rows in turn.

    A row's number sets its stratum of noise, so in order, one device would get all the fully
    masked rows, and the others would wait for its head.
    """
    return np.arange(rows).reshape(-1, devices).T.ravel()


def sum_in_parts(function: Callable[..., Tree], rows: tuple, parts: int) -> Tree:
    """The sum of `function(*rows)` over equal parts of the rows, taken one at a time."""
    if parts == 1:
        return function(*by_rows(rows))

    # Part p is every row i with i mod parts = p, so no row leaves its device.
    split = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]), rows)

    def part(p: int | jax.Array) -> Tree:
        return function(*by_rows(jax.tree.map(lambda x: x[:, p], split)))

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
    return jax.lax.fori_loop(0, parts, lambda p, sums: jax.tree.map(jnp.add, sums, part(p)), zero)


def on_each_device(function: Callable, in_specs: Any, out_specs: Any) -> Callable:
    """Runs `function` on each device's own rows, where loops and kernels need local shapes."""
    if device_count() == 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
