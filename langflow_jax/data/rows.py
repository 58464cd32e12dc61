"""One split, as rows of tokens that can be read in any order."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Int

from langflow_jax import limits
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.parallel import heartbeat

Indices = Int[np.ndarray, " rows"]
Tokens = Int[np.ndarray, "rows length"]
Mask = Bool[np.ndarray, "rows length"]
Spans = Int[np.ndarray, "rows 2"]
Batch = tuple[Tokens, Mask | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Rows of one length. They stay on disk until they are read."""

    count: int
    length: int
    padded: bool
    fingerprint: str
    """The identity of the content, whatever its path or age."""
    protocol: dict[str, str | int | bool]
    """What a figure measured on these rows must state."""
    take: Callable[[Indices], Batch] = dataclasses.field(repr=False)
    bytes_per_token: float | None = None
    """UTF-8 bytes of text for each position that is not padding, BOS and EOS included."""
    labels: Callable[[Indices], Indices] | None = dataclasses.field(default=None, repr=False)
    """The class numbers of rows, where the data has labels."""
    responses: Callable[[Indices], Spans] | None = dataclasses.field(default=None, repr=False)
    """For pairs, where each row's response starts and ends. What precedes it is given."""

    def __len__(self) -> int:
        return self.count

    def read(self, indices: Indices) -> Batch:
        """The tokens, and if rows are padded a mask that is true on the real ones."""
        indices = np.asarray(indices, np.int64)  # offsets pass 2³² on large corpora
        if indices.size and not 0 <= indices.min() <= indices.max() < self.count:
            raise IndexError(f"Rows are numbered 0 to {self.count - 1}.")
        tokens, mask = self.take(indices)
        return tokens.astype(np.int32), mask

    def given(self, indices: Indices) -> Mask | None:
        """For pairs, true on the prompts."""
        return self.responses and np.arange(self.length) < self.responses(indices)[:, :1]

    def real(self, indices: Indices) -> Mask | None:
        """For pairs, false on the EOS that fills a row after the response's own."""
        return self.responses and np.arange(self.length) < self.responses(indices)[:, 1:]

    def templates(self, indices: Indices) -> Tokens:
        """For pairs, the prompts, with −1 after them."""
        return np.where(np.asarray(self.given(indices)), self.read(indices)[0], -1)

    def batch(self, indices: Indices) -> tuple:
        """The tokens and the mask, then any labels, and then any given positions."""
        labels = self.labels and self.labels(indices)
        more = (labels, self.given(indices)) if self.responses else (labels,) if self.labels else ()
        return *self.read(indices), *more

    def batches(self, order: Indices | None = None) -> Iterator[Batch]:
        """All the rows, or those in `order`, a million tokens or so at a time."""
        for chunk in chunks(len(self if order is None else order), self.length):
            heartbeat.beat()
            yield self.read(np.r_[chunk] if order is None else order[chunk])

    def lengths(self) -> tuple[int, ...]:
        """For padded rows, 256 quantiles of their lengths, from up to 4,096 evenly spaced ones."""
        if not self.padded:
            return ()
        count = min(len(self), 4096)
        batches = self.batches(np.arange(count) * len(self) // count)
        sizes = np.sort(np.concatenate([np.asarray(mask).sum(1) for _, mask in batches]))
        return tuple(sizes[(2 * np.arange(256) + 1) * count // 512].tolist())

    def subset(self, chosen: Indices, mark: list, split: str) -> "Rows":
        """`mark` is JSON that tells this choice of rows from any other."""
        responses = self.responses
        return dataclasses.replace(
            self,
            count=len(chosen),
            responses=responses and (lambda indices: responses(chosen[indices])),
            take=lambda indices: self.take(chosen[indices]),
            fingerprint=storage.digest([self.fingerprint, *mark]),
            protocol=self.protocol | {"split": split},
        )

    def checksum(self) -> str:
        content = hashlib.sha256()
        for batch in self.batches():
            for array in batch[: 1 + self.padded]:
                content.update(np.ascontiguousarray(array).data)
        if self.responses:
            content.update(self.responses(np.arange(len(self))).astype("<i8").tobytes())
        return content.hexdigest()

    def save(self, folder: epath.PathLike) -> None:
        """Writes a copy that `load_rows` opens without the corpus."""
        folder = storage.as_path(folder)
        if (folder / "rows.json").exists():
            if storage.read_json(folder / "rows.json")["fingerprint"] != self.fingerprint:
                raise UserError(f"{folder} holds other rows. Choose another folder.")
            return
        folder.mkdir(parents=True, exist_ok=True)
        largest = max(tokens.max() for tokens, _ in self.batches())
        arrays = [("tokens.npy", np.min_scalar_type(largest).str), ("mask.npy", "|b1")]
        for which, (name, dtype) in enumerate(arrays[: 1 + self.padded]):
            with (folder / name).open("wb") as file:
                header = {"descr": dtype, "fortran_order": False, "shape": (len(self), self.length)}
                np.lib.format.write_array_header_1_0(file, header)
                for batch in self.batches():
                    file.write(np.asarray(batch[which], dtype).tobytes())
        for name in _OF_EACH_ROW:
            if values := getattr(self, name):
                with (folder / f"{name}.npy").open("wb") as file:
                    np.save(file, values(np.arange(len(self))))
        self.describe(folder)

    def describe(self, folder: epath.Path) -> None:
        keys = ("padded", "fingerprint", "protocol", "bytes_per_token")
        about = {key: getattr(self, key) for key in keys} | {"checksum": self.checksum()}
        storage.write_json(folder / "rows.json", about)


_OF_EACH_ROW = ("labels", "responses")
SAVED = ("rows.json", "tokens.npy", "mask.npy", *(f"{name}.npy" for name in _OF_EACH_ROW))
"""The files that `Rows.save` may write."""


def load_rows(folder: epath.PathLike) -> Rows:
    """The rows that `Rows.save` wrote. Those of format 1 have no checksum."""
    folder = storage.as_path(folder)
    saved = storage.read_json(folder / "rows.json")
    checksum, tokens = saved.pop("checksum", None), map_array(folder / "tokens.npy")
    mask = map_array(folder / "mask.npy") if saved["padded"] else None
    for name in _OF_EACH_ROW:
        if (file := folder / f"{name}.npy").exists():
            saved[name] = map_array(file).__getitem__
    if tokens.ndim == 2 and (mask is None or mask.shape == tokens.shape):
        rows = Rows(len(tokens), tokens.shape[1], take=_indexer(tokens, mask), **saved)
        if checksum is None or checksum == rows.checksum():
            return rows
    raise UserError(
        f"The rows in {folder} have changed since they were saved: their checksum is wrong. "
        "Restore the folder, or name other data with --data."
    )


def share_label(share: float) -> str:
    return f"held-out {float(f'{100 * share:.3g}'):g}%"


def rows_from_array(tokens: Any, mask: Any = None, *, name: str = "array") -> Rows:
    """Integer rows as they are. `mask` is true on real tokens, and padding comes last."""
    try:
        tokens = np.asarray(tokens)
    except ValueError as error:
        raise UserError(
            f"The rows of {name} differ in length. Pad them and give a mask."
        ) from error
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise UserError(
            f"{name} must be integers of shape [rows, length], not {tokens.dtype} of shape "
            f"{list(tokens.shape)}."
        )
    if tokens.min() < 0 or tokens.max() >= limits.VOCABULARY:
        raise UserError(
            f"{name} holds ids from {tokens.min()} to {tokens.max()}. They must lie from 0 to "
            f"below the limit of {limits.VOCABULARY:,} on a vocabulary."
        )
    limits.check_count(f"The length of a row of {name}", tokens.shape[1], limits.LENGTH)
    content = hashlib.sha256()
    for chunk in chunks(*tokens.shape):
        content.update(np.ascontiguousarray(tokens[chunk], "<i4").data)
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
            raise UserError(f"The mask must be booleans of shape {list(tokens.shape)}.")
        mask = mask.astype(bool)
        if not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
            raise UserError("Each row must begin with a real token, and its padding come last.")
        content.update(mask.tobytes())
    count, length = tokens.shape
    fingerprint = storage.digest([content.hexdigest(), length])
    protocol: dict[str, Any] = {
        "data": name,
        "split": "all",
        "tokenizer": "none",
        "packing": "as given",
        "length": length,
    }
    return Rows(count, length, mask is not None, fingerprint, protocol, _indexer(tokens, mask))


def map_array(path: epath.Path) -> np.ndarray:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    try:
        return np.asarray(np.lib.format.open_memmap(storage.on_disk(path), mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Write an array of integers with numpy.save."
        ) from error


def chunks(count: int, length: int) -> Iterator[slice]:
    """Covers `count` rows a million tokens or so at a time."""
    step = max(1, (1 << 20) // length)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _indexer(tokens: Tokens, mask: Mask | None) -> Callable[[Indices], Batch]:
    return lambda indices: (tokens[indices], None if mask is None else mask[indices])
