"""Reads documents from text, JSON Lines and Parquet files, however long a line is."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import operator
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Any

from etils import epath

from langflow_jax import heartbeat
from langflow_jax.errors import UserError

Part = tuple[str, bool]
"""A stretch of a document, and whether it is the last. Most documents are one part."""

PART_SIZE = 1 << 22


def _unzip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    if len(names := archive.namelist()) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} files, so unpack it first")
    return archive.open(names[0])


_UNPACK: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zip": _unzip,
}
_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".arrow", ".zst", ".tar", ".tgz", ".npy", ".npz"], "other"),
    ".parquet": "parquet",
}


def format_of(name: epath.PathLike) -> str:
    """`jsonl`, `parquet`, `text` or `other`, from the suffix under any compression."""
    path = PurePath(str(name).lower())
    return _FORMATS.get(
        PurePath(path.stem).suffix if path.suffix in _UNPACK else path.suffix, "text"
    )


def read_file(path: epath.Path, field: str, document: str) -> Iterator[Part]:
    match format_of(path):
        case "parquet":
            return _parquet(path, field)
        case "jsonl":
            return _json_lines(path, field)
        case "text":
            return _plain_text(path, document)
    raise UserError(f"Cannot read {path} as text. Convert it to plain text, JSON Lines or Parquet.")


def count_documents(path: epath.Path, field: str, document: str) -> int:
    if format_of(path) == "parquet":
        with _parquet_file(path) as file:
            return file.metadata.num_rows
    return sum(last for _, last in read_file(path, field, document))


def read_labels(path: epath.Path, field: str) -> Iterator[str]:
    """The field of each record that `read_file` gives a document for, as text."""

    def label(record: Any, where: str) -> str:
        heartbeat.beat()
        value = record.get(field) if isinstance(record, dict) else None
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise UserError(f"{where}: data.label needs text or a whole number in {field!r}.")
        return str(value)

    if format_of(path) == "parquet":
        with _parquet_file(path) as file:
            records = (x for batch in file.iter_batches(columns=[field]) for x in batch.to_pylist())
            label(dict.fromkeys(file.schema_arrow.names, ""), str(path))
            yield from (label(x, f"{path}, row {row}") for row, x in enumerate(records, 1))
    elif format_of(path) == "jsonl":
        for where, parts in itertools.groupby(_lines(path), operator.itemgetter(0)):
            if not (line := "".join(part for _, part in parts)).isspace():
                yield label(_parse(line, where), where)
    else:
        raise UserError(f"{path} has no fields for data.label. Use JSON Lines or Parquet.")


def text_of(record: Any, field: str, where: str) -> str:
    """The checked text of a record."""
    heartbeat.beat()  # also for the records that a recipe only counts or skips
    if not isinstance(record, dict):
        raise UserError(f'{where}: expected one object a line, like {{"{field}": "..."}}.')
    if field not in record:
        raise UserError(
            f"{where}: no field {field!r}, only {list(record)}."
            " Name the right one with data.field or --field."
        )
    text = record[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        raise UserError(f"{where}: {field!r} holds {text!r:.40}, not text. Fix or remove it.")
    _require_utf8(text, where)
    return text


def _require_utf8(text: str, where: str) -> None:
    """Bytes that could not be decoded arrive here as lone surrogates, which cannot be encoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: this is not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def _opened(path: epath.Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield _UNPACK.get(path.suffix.lower(), lambda file: file)(file)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that it is whole.") from error


def _lines(path: epath.Path) -> Iterator[tuple[str, str]]:
    """Each line's place and text, ending in a newline. A long line comes in several parts."""
    with _opened(path) as file:
        # Bad bytes are let through the decoder so that the error can name their line.
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        name, number, ended = str(path), 1, True
        while part := text.readline(PART_SIZE):
            _require_utf8(part, where := f"{name}, line {number}")
            if "\0" in part:
                raise UserError(
                    f"{where}: this is not UTF-8 text, or has a stray NUL byte. Save the file as "
                    "UTF-8, remove the NUL, or leave the file out."
                )
            # Files that were joined end to end have byte-order marks past the first line.
            yield where, part.removeprefix("\ufeff") if ended else part
            ended = part.endswith("\n")
            number += ended
        if not ended:
            yield where, "\n"


def _plain_text(path: epath.Path, document: str) -> Iterator[Part]:
    """Blank lines around a document, and its final newline, are not part of it."""
    held = gap = ""  # the latest text, and the newlines and blank lines since
    mid_line = False
    for _, part in _lines(path):
        text, line_ends = part.removesuffix("\n"), part.endswith("\n")
        blank = not mid_line and not text.strip()
        if blank:
            gap += part if held else ""
        elif text:
            if held:
                yield held + gap, False
            held, gap = text, "\n" * line_ends
        else:
            gap = "\n"
        mid_line = not blank and not line_ends
        if held and line_ends and (document == "line" or (document == "paragraph" and blank)):
            yield held, True
            held = ""
    if held:
        yield held, True


def _json_lines(path: epath.Path, field: str) -> Iterator[Part]:
    lines = _lines(path)
    for where, line in lines:
        if not line.endswith("\n"):
            yield from _long_json_line(itertools.chain([line], (p for _, p in lines)), field, where)
        elif not line.isspace():
            yield text_of(_parse(line, where), field, where), True


def _parse(line: str | bytes, where: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise UserError(
            f"{where}: broken JSON ({getattr(error, 'msg', error)}). "
            "Each line must be one whole JSON object."
        ) from error


_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
# A bounded stretch of a JSON string that splits no character, escape or surrogate pair.
_STRETCH = re.compile(
    rb"(?:[^\\]{1,1000}+[\x80-\xbf]*+|(?:\\u[dD][89abAB]..)?\\u....|\\.){1,1000}+"
)


def _long_json_line(parts: Iterable[str], field: str, where: str) -> Iterator[Part]:
    """Holds the line once, as UTF-8, where `json.loads` would need up to eight times that.

    Long strings are swapped for their positions, the rest is parsed, and the field's string is
    then decoded a stretch at a time.
    """
    line = bytearray()
    for part in parts:
        line += part.encode()
        if part.endswith("\n"):
            break
    if line.isspace():
        return
    spans: dict[str, tuple[int, int]] = {}

    def set_aside(string: re.Match[bytes]) -> bytes:
        if string.end() - string.start() < PART_SIZE:
            return string[0]
        name = f"<the string at byte {string.start()}>"
        spans[name] = string.start() + 1, string.end() - 1
        return json.dumps(name).encode()

    text = text_of(_parse(_STRING.sub(set_aside, line), where), field, where)
    if text not in spans:
        yield text, True
        return
    for stretch in _STRETCH.finditer(line, *spans[text]):
        record = {field: _parse(b'"' + stretch[0] + b'"', where)}
        yield text_of(record, field, where), stretch.end() == spans[text][1]


@contextmanager
def _parquet_file(path: epath.Path) -> Iterator[Any]:
    import pyarrow.parquet

    with _opened(path) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=PART_SIZE, pre_buffer=False)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path}: {error} Check that it is whole.") from error


def _parquet(path: epath.Path, field: str) -> Iterator[Part]:
    with _parquet_file(path) as file:
        text_of(dict.fromkeys(file.schema_arrow.names, ""), field, name := str(path))
        batches = file.iter_batches(batch_size=64, columns=[field])
        texts = (text for batch in batches for text in batch.column(0).to_pylist())
        for row, text in enumerate(texts, 1):
            yield text_of({field: text}, field, f"{name}, row {row}"), True
