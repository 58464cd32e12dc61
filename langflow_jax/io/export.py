"""Models as folders of `config.json`, `model.safetensors` and perhaps `tokenizer/`."""

import re
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from langflow_jax import plugins
from langflow_jax.data import get_tokenizer, load_tokenizer
from langflow_jax.data.config import READING
from langflow_jax.data.tokenizer_names import FILES
from langflow_jax.errors import require
from langflow_jax.io import format_1, published, storage
from langflow_jax.io.model_files import CONFIG, WEIGHTS, fetch, read_tensors
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.io.storage import UNFINISHED, as_path
from langflow_jax.spec import ModelSpec

FORMAT_VERSION = 2
MODEL_TYPE = "langflow-jax"
TOKENIZER = "tokenizer"
LAYOUTS = ("langflow-jax", "authors")
_MARK = {"job": "export"}


def download(name: str) -> epath.Path:
    """The local copy of a checkpoint on the Hugging Face Hub."""
    require(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).parent.exists(),
        f"There is no checkpoint at {name!r}. Give a run's folder, an exported one or a Hub id.",
    )
    # The gigabytes come only once the model is known to be of a kind that loads.
    file = fetch(name, [CONFIG]) / CONFIG
    require(
        file.exists(), f"{name} on the Hugging Face Hub has no {CONFIG}, so it is no checkpoint."
    )
    if (config := storage.read_json(file)).get("model_type") != MODEL_TYPE:
        published.read_spec(config, name)
    return fetch(name, [CONFIG, WEIGHTS, f"{TOKENIZER}/*"])


def read(folder: epath.Path, name: str) -> Checkpoint:
    """An exported folder, or one in a published layout. `name` is what the user called it."""
    require(
        (folder / CONFIG).exists(),
        f"{name} is not a checkpoint: it holds neither a whole run.json of ours nor {CONFIG}. "
        "Give the folder of a run or of an exported model.",
    )
    config = storage.read_json(folder / CONFIG)
    reading = {key: x for key, x in config.get("reading", {}).items() if key in READING}
    tokenizer = load_tokenizer(folder / TOKENIZER) if (folder / TOKENIZER).exists() else None
    if config.get("model_type") == MODEL_TYPE:
        storage.read_versioned(folder / CONFIG, FORMAT_VERSION)
        for key in ("objective", "method", "model", "alphabet", "origin"):
            require(key in config, f"{folder / CONFIG} lacks the key {key!r}. Restore the file.")
        require(
            not tokenizer or config.get("tokenizer") in (None, tokenizer.fingerprint),
            f"{folder / TOKENIZER} is not the tokenizer that was exported. Restore it.",
        )
        with plugins.needed_by(name, config):
            spec = ModelSpec.from_dict(config)
        weights = read_tensors(folder / WEIGHTS)
        weights = format_1.new_names(weights) if config["format_version"] == 1 else weights
        spec.check(weights, folder / WEIGHTS)
        origin = config["origin"]
    else:
        spec = published.read_spec(config, name)
        weights = published.read_weights(spec, read_tensors(folder / WEIGHTS), folder / WEIGHTS)
        origin = {"weights": "published"}
        if tokenizer is None and config["vocab_size"] in published.TOKENIZERS:
            tokenizer = get_tokenizer(published.TOKENIZERS[config["vocab_size"]])
    if tokenizer:
        require(
            tokenizer.vocab_size <= spec.vocabulary.size,
            f"The tokenizer in {name} has {tokenizer.vocab_size} tokens and the model only "
            f"{spec.vocabulary.size}. Restore the tokenizer that it was trained with.",
        )
    return Checkpoint(spec, weights, tokenizer, origin | {"checkpoint": name}, None, reading)


def write(checkpoint: Checkpoint, folder: epath.Path, layout: str = LAYOUTS[0]) -> None:
    """Exports to a new or empty folder, in our layout or in that of LangFlow's authors."""
    folder = as_path(folder)
    require(layout in LAYOUTS, f"Unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}.")
    begun = storage.our_record(folder / UNFINISHED, "job") == _MARK
    storage.require_empty(folder, (WEIGHTS, TOKENIZER, CONFIG, UNFINISHED) if begun else ())
    if layout == "authors":
        config, tensors = published.to_langflow_layout(checkpoint.spec, checkpoint.weights)
    else:
        origin = {key: value for key, value in checkpoint.origin.items() if key != "checkpoint"}
        config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, "origin": origin}
        config["tokenizer"] = checkpoint.tokenizer and checkpoint.tokenizer.fingerprint
        config["reading"] = checkpoint.reading
        config, tensors = config | checkpoint.spec.to_dict(), checkpoint.weights
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_json(folder / UNFINISHED, _MARK)
        for file in (folder / CONFIG, *(folder / TOKENIZER / name for name in FILES)):
            file.unlink(missing_ok=True)
        if not checkpoint.tokenizer and (folder / TOKENIZER).exists():
            (folder / TOKENIZER).rmdir()
        # `transformers` refuses a file without this format tag.
        storage.write_bytes(folder / WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
        if checkpoint.tokenizer:
            checkpoint.tokenizer.save(folder / TOKENIZER)
        # The config comes last, so that an interrupted export does not pass for a model.
        storage.write_json(folder / CONFIG, config)
        (folder / UNFINISHED).unlink()
