"""The two files in which models travel, `config.json` and `model.safetensors`, and the Hub."""

import numpy as np
import safetensors.numpy
from etils import epath

from langflow_jax.errors import UserError, require
from langflow_jax.io.storage import is_remote

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def fetch(name: str, patterns: list[str]) -> epath.Path:
    """The local copy of some files of a model on the Hugging Face Hub."""
    import huggingface_hub

    try:
        return epath.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the Hub client raises its HTTP library's types as well as its own
        raise UserError(
            f"{name!r} is not a folder, and fetching it from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name and the connection."
        ) from error


def read_tensors(path: epath.Path) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file, all of which must be finite."""
    require(
        path.exists(), f"{path} is missing. Weights load from safetensors only, never a pickle."
    )
    try:
        if is_remote(path):
            tensors = safetensors.numpy.load(path.read_bytes())
        else:
            tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
    for name, tensor in tensors.items():
        require(np.isfinite(tensor).all(), f"{name} in {path} is not finite: the file is damaged.")
    return tensors
