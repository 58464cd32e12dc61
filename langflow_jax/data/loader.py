"""Training batches on the device, as a function of the seed and the batch's number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from langflow_jax.data.rows import Indices, Rows
from langflow_jax.errors import UserError

if TYPE_CHECKING:
    import jax

    DeviceBatches = Generator[tuple[jax.Array | None, ...], None, None]


def train_batches(
    rows: Rows,
    *,
    seed: int,
    batch_size: int,
    start: int,
    sharding: jax.sharding.NamedSharding,
    order: Indices | None = None,
) -> DeviceBatches:
    """Global batches `start`, `start + 1`, … without end. Call `.close()` to stop the prefetch.

    Every epoch is a fresh permutation of all rows, and batch n is the nth run of `batch_size`
    rows in that order, on any number of hosts. A host reads only the rows that its devices hold.
    A batch is what `Rows.batch` gives. `order` says which of the batch's rows stands in each place.
    """
    import grain  # here, so that preparing text does not wait for JAX to load
    import jax

    if len(rows) < batch_size:
        raise UserError(
            f"{rows.protocol['data']} gives {len(rows)} training rows of {rows.length} tokens, "
            f"fewer than one batch of {batch_size}. Add text, or lower train.batch_size or "
            "data.length."
        )
    shape, slots = (batch_size, rows.length), np.arange(batch_size)
    shards = sharding.addressable_devices_indices_map(shape).values()
    local = np.unique(np.concatenate([slots[shard[0]] for shard in shards if shard]))
    wanted, places = np.unique(local if order is None else order[local], return_inverse=True)
    row_at = _shuffled(len(rows), seed)

    def read(number: int) -> tuple:
        return rows.batch(row_at(number * batch_size + wanted)[places])

    def place(array: np.ndarray) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            return array[np.searchsorted(local, slots[index[0]])][:, *index[1:]]

        return jax.make_array_from_callback(shape[: array.ndim], sharding, shard)

    def batches() -> DeviceBatches:
        pipeline = (
            grain.MapDataset.range(start, 2**62)
            .map(read)
            .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
            .map(functools.partial(jax.tree.map, place))
        )
        prefetched = grain.experimental.ThreadPrefetchIterDataset(pipeline, prefetch_buffer_size=4)
        with closing(prefetched.__iter__()) as iterator:
            yield from iterator

    return batches()


def _shuffled(count: int, seed: int) -> Callable[[Indices], Indices]:
    """Maps rising positions in the endless sequence of epochs to rows.

    grain's own shuffle skips a row and repeats another when there are 2ᵏ + 1 of them (k ≥ 16),
    and gives seed 1 the epochs of seed 0, shifted by one.
    """

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> Indices:
        rows = np.arange(count, dtype=np.min_scalar_type(count))
        # Unlike Generator's, RandomState's results are frozen across NumPy releases.
        np.random.RandomState(np.random.PCG64([seed, epoch])).shuffle(rows)
        return rows

    def row_at(positions: Indices) -> Indices:
        epochs, places = np.divmod(positions, count)
        return np.concatenate([order(int(e))[places[epochs == e]] for e in np.unique(epochs)])

    return row_at
