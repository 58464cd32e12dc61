"""Each token's nearest neighbours, from a table of embeddings. This runs once, on the host."""

from pathlib import Path

import numpy as np
from jaxtyping import Int

from langflow_jax.data.contexts import Table
from langflow_jax.errors import UserError, require


def nearest(table: Table, count: int) -> Int[np.ndarray, "states count"]:
    """The `count` other rows with the largest cosine to each row."""
    norms = np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    unit = (table / norms).astype(np.float32)
    found = np.empty((len(table), count), np.int32)
    for start in range(0, len(table), 512):
        cosines = unit[start : start + 512] @ unit.T
        rows = np.arange(len(cosines))
        best = start + rows
        for rank in range(count):
            cosines[rows, best] = -np.inf
            found[start : start + 512, rank] = best = cosines.argmax(1)
    return found


def read_table(spec: str, states: int) -> Table:
    """The table in a `.npy`, or in a `.safetensors` file, given as `FILE` or `FILE:TENSOR`."""
    from safetensors import SafetensorError, safe_open

    path, _, name = (spec, "", "") if Path(spec).exists() else spec.rpartition(":")
    try:
        if spec.endswith(".npy"):
            table = np.load(spec, allow_pickle=False)
        else:
            with safe_open(path or spec, "numpy") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
                fitting = [key for key, shape in shapes.items() if shape[:-1] == [states]]
                if not name and len(fitting) != 1:
                    raise ValueError(
                        f"name a tensor of {states} rows as FILE:TENSOR, from {fitting}"
                    )
                table = file.get_tensor(name or fitting[0])
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise UserError(f"Cannot read method.embeddings={spec!r}: {error}") from error
    require(
        table.shape[:-1] == (states,) and np.isfinite(table := table.astype(np.float32)).all(),
        f"method.embeddings has shape {table.shape}; it needs one finite row for each of the "
        f"{states} tokens.",
    )
    return table
