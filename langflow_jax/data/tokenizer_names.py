"""Finds the tokenizer that a name or a folder stands for."""

import contextlib
import re
from typing import Any

from etils import epath

from langflow_jax import limits
from langflow_jax.data.subwords import HuggingFace, SentencePiece
from langflow_jax.data.tokenizer import DESCRIPTION, Bytes, Characters, Text8, Tokenizer
from langflow_jax.errors import UserError
from langflow_jax.io import storage

_BUILT_IN = {"bytes": Bytes, "text8": Text8}
_ROLES = ("bos", "eos", "mask", "unk", "pad", "sep")
_CHOICES = "Use bytes, chars, text8, a Hub name, a tokenizer.json, a .model or sentencepiece:SIZE."
TEMPLATE = "chat_template.jinja"
WITH_FILES = {each.kind: each for each in (HuggingFace, SentencePiece, Characters)}
FILES = (DESCRIPTION, *(kind.model_file for kind in WITH_FILES.values()))
"""All that `Tokenizer.save` may write."""


def size_to_train(name: str) -> int | None:
    """N for `sentencepiece:N`, which names a tokenizer that has yet to be trained."""
    match = re.fullmatch(r"sentencepiece:(\d+)", name)
    limits.check_count(f"The size in {name}", size := match and int(match[1]), limits.VOCABULARY)
    return size


def comes_from_corpus(name: str) -> bool:
    return name == Characters.name or size_to_train(name) is not None


def get_tokenizer(name: str) -> Tokenizer:
    """`bytes`, `text8`, a tokenizer.json or .model file, a folder with one, or a Hub name."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    if comes_from_corpus(name):
        raise UserError(f"{name} is trained on a corpus. Name the prepared folder instead.")
    path = storage.as_path(name)
    if (path / DESCRIPTION).exists():
        return load_tokenizer(path)
    if path.is_dir():
        path /= HuggingFace.model_file
    elif path.suffix not in (".json", ".model") and not path.exists():
        path = _download(name)
    if not path.exists():
        raise UserError(f"The tokenizer {path} does not exist. {_CHOICES}")
    if path.suffix == ".model":
        return SentencePiece(name, path.read_bytes())
    file = path.with_name("tokenizer_config.json")
    config = storage.read_json(file) if file.exists() else {}
    tokenizer = HuggingFace(name, path.read_bytes(), _declared_roles(config))
    tokenizer.chat_template = _chat_template(path.with_name(TEMPLATE), config)
    return tokenizer


def load_tokenizer(folder: epath.PathLike) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote."""
    folder = storage.as_path(folder)
    saved = storage.read_json(folder / DESCRIPTION)
    kind, name = saved["kind"], saved["name"]
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]()
    file = folder / WITH_FILES.get(kind, HuggingFace).model_file
    if not file.exists():
        raise UserError(f"{file} is missing. Restore it.")
    model = file.read_bytes()
    tokenizer: Tokenizer
    if kind == Characters.kind:
        tokenizer = Characters([model.decode(errors="replace")])
    elif kind == SentencePiece.kind:
        tokenizer = SentencePiece(name, model)
    else:
        tokenizer = HuggingFace(name, model, {role: saved[f"{role}_id"] for role in _ROLES})
    if tokenizer.fingerprint != saved["fingerprint"]:
        raise UserError(f"{file} is not the tokenizer that was saved there. Restore it.")
    tokenizer.chat_template = saved.get("chat_template")
    return tokenizer


def _download(name: str) -> epath.Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(name, HuggingFace.model_file)
        for beside in ("tokenizer_config.json", TEMPLATE):
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(name, beside)
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise UserError(
            f"The tokenizer {name!r} is not a file, and the Hugging Face Hub gave no "
            f"tokenizer.json for it ({type(error).__name__}). {_CHOICES}"
        ) from error
    return epath.Path(path)


def _chat_template(file: epath.Path, config: dict[str, Any]) -> str | None:
    """It has a file of its own, or else stands in the config, perhaps among several by name."""
    found = file.read_text() if file.exists() else config.get("chat_template")
    if isinstance(found, list):
        return next((x["template"] for x in found if x["name"] == "default"), None)
    return found


def _declared_roles(config: dict[str, Any]) -> dict[str, Any]:
    """The special tokens that transformers' tokenizer_config.json names."""
    tokens = {role: config.get(f"{role}_token") for role in _ROLES}
    return {role: t["content"] if isinstance(t, dict) else t for role, t in tokens.items() if t}
