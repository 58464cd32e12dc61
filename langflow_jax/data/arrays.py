"""Ids that are tokenised already: rows in a .npy, or one stream in a .npy or a .bin."""

import dataclasses
import math

import numpy as np
from etils import epath
from fsspec.utils import infer_compression
from jaxtyping import Bool, Int, UInt64

from langflow_jax.data import listing, revision_1
from langflow_jax.data.config import ARRAYS, DataConfig
from langflow_jax.data.formats import format_of
from langflow_jax.data.overlap import span_hashes, window_hashes
from langflow_jax.data.recipes import names_files
from langflow_jax.data.rows import Batch, Indices, Rows, map_array, rows_from_array, share_label
from langflow_jax.data.tokenizer import Ids
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage
from langflow_jax.parallel import heartbeat

STRETCH = 1024
"""Tokens of a stream that are held out together."""
LONG, COPIES = 32, 16
"""So many copies of a row of at least that length are taken for duplicates, and not for chance."""
_LLM_C = (20240520, 20240801)
"""The first word of the 1,024 bytes that llm.c puts before ids of 16 and of 32 bits."""


def find_arrays(source: str, config: DataConfig) -> dict[str, str]:
    """Each split's file: an array is `all`, and a folder may have `train.bin` and `val.bin`."""
    if not names_files(source):
        return {}
    if not (path := storage.as_path(source)).is_dir():
        return {"all": source} if format_of(source, config) in ARRAYS else {}
    if config.revision == 1 or config.format not in ("auto", *ARRAYS):
        return {}
    files = [file for file in storage.children(path) if file.suffix in (".bin", ".npy")]
    found = {listing.split_in(x.stem): str(x) for x in files if x.stem.isalpha()}
    return found if "train" in found else {}


def is_stream(config: DataConfig) -> bool:
    files = find_arrays(config.path, config)
    return bool(files) and _map(files.get("all") or files["train"], config).ndim == 1


def open_array(source: str, config: DataConfig, vocab_size: int) -> tuple[Rows, int]:
    """All the rows, and their vocabulary: `vocab_size`, or the largest id + 1 if that is 0."""
    tokens = _map(source, config)
    if flat := tokens.ndim == 1:
        require(len(tokens) >= config.length, _too_few(source, len(tokens), config.length))
        tokens = tokens[: len(tokens) - len(tokens) % config.length].reshape(-1, config.length)
    rows, largest = rows_from_array(tokens, name=source), int(tokens.max())
    if vocab_size and largest >= vocab_size:
        raise UserError(
            f"{source} holds the id {largest}, outside the vocabulary of {vocab_size}. Use ids "
            "made with the model's tokenizer, or train with a larger data.vocab_size."
        )
    if flat:
        rows = dataclasses.replace(rows, protocol=rows.protocol | {"packing": "unwrapped"})
    return rows, vocab_size or largest + 1


def _too_few(what: str, tokens: int, length: int) -> str:
    return f"{what} has {tokens:,} tokens, too few for one row of {length}. Lower data.length."


def _map(source: str, config: DataConfig) -> np.ndarray:
    path: epath.Path = storage.as_path(source)
    require(
        not (infer_compression(source) or source.endswith(".zst")),
        f"{path} is compressed. Unpack it, to be read in place.",
    )
    if (kind := format_of(source, config)) == "npy":
        return map_array(path)
    require(path.exists() and path.stat().length, f"{path} is empty or missing. Check the path.")
    raw: np.ndarray = np.memmap(storage.on_disk(path), np.uint8, "r")
    require(
        raw[:4].tobytes() not in (b"PK\3\4", b"\x93NUM"),
        f"{path} is a zip archive or a .npy, and not plain ids. Write them with tofile().",
    )
    if (magic := int.from_bytes(raw[:4].tobytes(), "little")) in _LLM_C:
        raw, kind = raw[1024:], ("uint16", "uint32")[_LLM_C.index(magic)]
    dtype = np.dtype(kind).newbyteorder("<")
    require(len(raw) % dtype.itemsize == 0, f"{path} does not hold a whole number of {kind} ids.")
    ids = np.asarray(raw).view(dtype)
    if config.format == "auto":
        _require_width(ids[: 1 << 16], path)
    return ids


def _require_width(ids: Ids, path: epath.Path) -> None:
    """A .bin does not say how wide its ids are, and would be read at any width."""
    # Read at half their width, ids alternate with their upper halves, which are next to nothing.
    lower, upper = ids[::2].max(initial=0), ids[1::2].max(initial=0)
    wider = lower and upper <= lower >> 12
    # Read at twice their width, they are large, yet their low bytes take few values.
    narrower = len(ids) > 4096 and np.median(ids) > 255 and len(np.unique(ids & 255)) < 160
    require(
        not (wider or narrower),
        f"{path} seems not to hold ids of {ids.dtype}. Set data.format="
        f"{'uint32' if wider else 'uint8, or text'}, or {ids.dtype} if it does.",
    )


def split(rows: Rows, config: DataConfig) -> tuple[Rows, Rows]:
    """The training rows and the held-out ones."""
    name, share = rows.protocol["data"], config.heldout_share
    require(len(rows) > 1, f"{name} has one row, and training needs another to hold out.")
    if rows.protocol["packing"] == "unwrapped":
        return _split_stream(rows, _map(config.path, config), share)
    if config.revision == 1:
        return revision_1.split_rows(rows, share)
    held = _low(_row_hashes(rows), share)
    return (
        rows.subset(np.flatnonzero(~held), ["t", share], "train"),
        rows.subset(np.flatnonzero(held), ["h", share], share_label(held.mean())),
    )


def _row_hashes(rows: Rows) -> UInt64[np.ndarray, " rows"]:
    """Of each row and its number among its copies.

    Rows from a small distribution recur by chance. If all copies fell on one side, the held-out
    rows would be those that training never sees, and their figure would be biased.
    """

    def of(tokens: np.ndarray) -> np.ndarray:
        starts = np.arange(len(tokens)) * rows.length
        return span_hashes(tokens.ravel(), starts, starts + rows.length)

    hashes = np.concatenate([of(tokens) for tokens, _ in rows.batches()])
    ranked = hashes[order := np.argsort(hashes, kind="stable")]
    copy = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    hashes[order] += np.where(copy < COPIES * (rows.length >= LONG), 0, copy).astype(np.uint64)
    for odd in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants
        hashes = (hashes ^ hashes >> np.uint64(30)) * np.uint64(odd)
    return hashes


def _low(hashes: UInt64[np.ndarray, " n"], share: float) -> Bool[np.ndarray, " n"]:
    """Those in the lowest `share` of the range. Among very few, each side still gets one."""
    require(
        hashes.min() < hashes.max(),
        "There are too few distinct ids to hold some out. Add more, or set data.heldout_path.",
    )
    return (hashes <= max(np.uint64(share * 2.0**64), hashes.min())) & (hashes < hashes.max())


def _held_tokens(stream: Ids, share: float, least: int) -> Int[np.ndarray, " edges"]:
    """Where held-out stretches start and end, in turn. One starts after each window of low hash."""
    limit = np.uint64(-math.log1p(-share) / STRETCH * 2.0**64)
    starts, lowest = [], []
    for first in range(0, len(stream) - LONG, 1 << 20):
        heartbeat.beat()
        hashes = window_hashes(stream[first : first + (1 << 20) + LONG - 1], LONG)
        starts.append(first + LONG + np.flatnonzero(hashes < limit))
        lowest.append((hashes.min(), first + LONG + int(hashes.argmin())))
    begins, size = np.concatenate([np.empty(0, int), *starts]), STRETCH
    if not len(begins) or begins[0] + least > len(stream):  # a stream too short for the odds
        size = max(min(int(share * len(stream)), STRETCH), least)
        begins = np.array([min(min(lowest, default=(0, 0))[1], len(stream) - size)])
    apart = np.diff(begins) > size
    edges = np.c_[begins[np.r_[True, apart]], begins[np.r_[apart, True]] + size]
    return np.minimum(edges.ravel(), len(stream))


def _split_stream(rows: Rows, stream: Ids, share: float) -> tuple[Rows, Rows]:
    """Each side's stretches are joined, and cut into rows."""
    edges = np.r_[0, _held_tokens(stream, share, rows.length), len(stream)]
    starts, sizes = edges[:-1], np.diff(edges)

    def side(own: slice, label: str) -> Rows:
        ends, what = sizes[own].cumsum(), f"The split '{label}' of {rows.protocol['data']}"
        require(ends[-1] >= rows.length, _too_few(what, ends[-1], rows.length))
        shifts = starts[own] - (ends - sizes[own])

        def take(indices: Indices) -> Batch:
            places = indices[:, None] * rows.length + np.arange(rows.length)
            return stream[places + shifts[np.searchsorted(ends, places, "right")]], None

        return dataclasses.replace(
            rows,
            count=int(ends[-1]) // rows.length,
            take=take,
            fingerprint=storage.digest([rows.fingerprint, len(stream), label, share]),
            protocol=rows.protocol | {"split": label},
        )

    label = share_label(sizes[1::2].sum() / len(stream))
    return side(np.s_[::2], "train"), side(np.s_[1::2], label)
