"""The format of a prepared corpus, which every later release must open.

manifest.json      written last, so a folder that has it is whole
tokenizer_info.json, with tokenizer.json, tokenizer.model or characters.txt if there is one
SPLIT.tokens       the documents' ids end to end, in the manifest's `dtype`
SPLIT.documents    pairs of little-endian int64: where each ends, in tokens and in UTF-8 bytes

A corpus of pairs has version 2, and its documents are prompts and responses in turn.
"""

import re
from functools import cached_property
from typing import Any

import numpy as np
from etils import epath

from langflow_jax.data import pairs
from langflow_jax.data.config import PAIRED
from langflow_jax.data.packing import Stream, pack
from langflow_jax.data.rows import Rows, share_label
from langflow_jax.data.splitting import HELDOUT
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.data.tokenizer_names import load_tokenizer
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage

FORMAT, VERSION = "langflow-jax corpus", 2
MANIFEST = "manifest.json"
PROGRESS = storage.UNFINISHED
ENDS_DTYPE = "<i8"


def file_names(split: str) -> tuple[str, str]:
    return f"{split}.tokens", f"{split}.documents"


def is_prepared(folder: epath.Path) -> bool:
    """Raises if preparation began there and did not finish."""
    if manifest := storage.our_record(folder / MANIFEST, "format"):
        return manifest["format"] == FORMAT
    if storage.our_record(folder / PROGRESS, "job"):
        raise UserError(f"{folder} is only partly prepared. Run the same `prepare` to finish it.")
    if (folder / file_names(HELDOUT)[1]).exists():
        raise UserError(f"{folder / MANIFEST} is missing or damaged. Restore it.")
    return False


def split_names(splits: dict[str, dict[str, Any]]) -> dict[str, str]:
    """A share that was asked for is replaced by the one that came out."""
    names = {split: about["name"] for split, about in splits.items()}
    if re.fullmatch("held-out .*%", names[HELDOUT]):
        total = sum(about["text_bytes"] for about in splits.values())
        names[HELDOUT] = share_label(splits[HELDOUT]["text_bytes"] / total)
    return names


class Prepared:
    """A prepared folder, open for reading."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = storage.read_json(folder / MANIFEST)
        if self.manifest["version"] > VERSION:
            raise UserError(
                f"{folder} is in format {self.manifest['version']}, and this release reads up to "
                f"{VERSION}. Upgrade langflow-jax."
            )

    @property
    def layout(self) -> str | None:
        """`pairs` or `chat`, if it holds pairs."""
        return self.manifest.get("reading", {}).get("packing")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        if tokenizer.fingerprint != self.manifest["tokenizer"]["fingerprint"]:
            raise UserError(f"The tokenizer in {self.folder} was replaced. Restore it.")
        return tokenizer

    def rows(self, split: str, length: int, packing: str) -> Rows:
        if split not in self.manifest["splits"]:
            raise UserError(f"{self.folder} was prepared for evaluation, and has no {split} split.")
        protocol = self.manifest["protocol"] | {
            "split": split_names(self.manifest["splits"])[split]
        }
        if packing == "padded" and self.manifest.get("reading", {}).get("document") == "auto":
            raise UserError(
                f"{self.folder} holds whole files, and a padded row holds one document. Prepare it "
                "again with --document line, or paragraph."
            )
        names = file_names(split)
        stream = Stream(
            # A figure carries the checksum of its rows, so these must have it whatever their size.
            self._map(names[0], self.manifest["dtype"], thorough=split == HELDOUT),
            self._map(names[1], ENDS_DTYPE).reshape(-1, 2),
            protocol["separator"],
            storage.digest([self.manifest["files"][name]["sha256"] for name in names]),
            protocol,
        )
        if self.layout:
            return pairs.pack(stream, self.tokenizer, length, self.layout)
        require(packing not in PAIRED, f"{self.folder} was prepared as plain text, not as pairs.")
        return pack(stream, self.tokenizer, length, packing)

    def verify(self) -> None:
        """Reads every file in full and compares it with its checksum."""
        for name in self.manifest["files"]:
            self._map(name, "u1", thorough=True)

    def _map(self, name: str, dtype: str, thorough: bool = False) -> np.ndarray:
        expected, path = self.manifest["files"][name], self.folder / name
        if not path.exists():
            raise UserError(f"{path} is missing. Restore it, or prepare the corpus again.")
        file = storage.on_disk(path, expected["sha256"])
        thorough = thorough or expected["bytes"] <= storage.CHEAP_TO_HASH
        if file.stat().st_size != expected["bytes"] or (
            thorough and storage.checksum(file) != expected["sha256"]
        ):
            raise UserError(
                f"{file} does not match the manifest of {self.folder}. Restore it, or delete the "
                "folder and prepare the corpus again."
            )
        return np.asarray(np.memmap(file, dtype, "r")) if expected["bytes"] else np.empty(0, dtype)
