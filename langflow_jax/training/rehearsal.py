"""Saves, reads back and removes a small checkpoint, before there is any work to lose."""

import contextlib

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langflow_jax import distributed
from langflow_jax.errors import UserError
from langflow_jax.io import checkpointing, storage
from langflow_jax.parallel import sharding

FOLDER = "rehearsal"
EACH = 4096
"""Numbers on a device. Far fewer would go into the index, and no data file would be tried."""


def _lost(folder: epath.Path, cause: str) -> UserError:
    return UserError(
        f"A trial checkpoint was written to {folder}, but could not be read back ({cause}). "
        "Nothing was trained. Choose a workdir that every host can write, list and read."
    )


def rehearse(parent: epath.Path, mesh: Mesh) -> None:
    """Takes the path of a real checkpoint, inside `parent`. Every host writes and reads a part."""
    folder = parent / FOLDER
    part = {"numbers": sharding.put_rows(np.arange(EACH * mesh.size, dtype=np.float32), mesh)}
    step = jax.make_array_from_callback(
        (), NamedSharding(mesh, PartitionSpec()), lambda _: np.int32(0)
    )
    state = dict.fromkeys(("params", "average", "buffers", "moments"), part) | {"step": step}

    def clear() -> None:
        with storage.writing(folder):
            if folder.exists():
                folder.rmtree()

    distributed.on_first(clear)
    with contextlib.closing(checkpointing.Saver(folder, keep=1)) as saver:
        saver.save(0, state, checkpointing.Progress())
        saver.wait()
    with distributed.together():
        if checkpointing.saved_steps(folder) != [0]:
            raise _lost(folder, "it is not listed as finished")
    try:
        checkpointing.restore(folder, 0, state, 0)  # which verifies the checksums
    except UserError as error:
        raise _lost(folder, storage.brief(error.__cause__ or error)) from error
    distributed.gather(None)  # no host is still reading
    distributed.on_first(clear)
