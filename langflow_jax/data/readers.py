"""Reads a file's documents as a stream: plain text, FASTA, or a field of each record."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from etils import epath

from langflow_jax import limits
from langflow_jax.data.config import ARRAYS, DataConfig
from langflow_jax.data.formats import format_of, opened, require_prose
from langflow_jax.errors import UserError, require
from langflow_jax.parallel import heartbeat

Part = tuple[str, bool]
"""A stretch of a document, and whether it is the last. Most documents are one part."""
Records = Iterator[tuple[Any, str]]
"""Each record, and where it stands."""

PART_SIZE = 1 << 20
_TOO_LONG = f"a record is longer than the limit of {limits.RECORD:,} characters. Split it up."
_CHATS = " For chats, set data.prompt=messages (--prompt messages)."


class MissingField(UserError):
    """A record, or a table's header, lacks the key that was asked for."""


def read_file(path: epath.Path, config: DataConfig) -> Iterator[Part]:
    if (kind := format_of(path, config)) in ("text", "fasta"):
        return _plain_text(path, config) if kind == "text" else _fasta(path)
    return ((text_of(x, config.field, at), True) for x, at in records(path, config, config.field))


def records(path: epath.Path, config: DataConfig, *keys: str) -> Records:
    """Those of a file with fields. They need hold no other than `keys`."""
    kind = format_of(path, config)
    require(kind not in ARRAYS, f"{path} holds ids and not text. Give it as data.path, by itself.")
    require(kind != "other", f"Cannot read {path}. Unpack it, or convert it to text, JSON or CSV.")
    if kind == "json":
        return _json(path, keys[0])
    return (_columns if kind in ("parquet", "arrow") else _csv)(path, kind, keys)


def text_of(record: Any, field: str, where: str) -> str:
    """The checked text of a record."""
    heartbeat.beat()  # also for the records that a recipe only counts or skips
    if not isinstance(record, dict):
        raise UserError(f'{where}: expected an object, like {{"{field}": "..."}}.')
    if field not in record:
        raise MissingField(
            f"{where}: no field {field!r}, only {list(record)!s:.300}."
            " Name the right one with data.field or --field."
            + (_CHATS if "messages" in record else " For pairs, data.prompt names the prompt's.")
        )
    text = record[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        nested = isinstance(text, list | dict)
        shown = f"a {type(text).__name__}" if nested else repr(text)
        remedy = "Nested fields are not read, so flatten it" if nested else "Fix or remove it"
        raise UserError(
            f"{where}: {field!r} holds {shown:.40}, not text. {remedy}."
            + _CHATS * (field == "messages")
        )
    if not is_utf8(text):
        raise UserError(f"{where}: this is not UTF-8 text. Save it as UTF-8.")
    return text


def is_utf8(text: str) -> bool:
    """Bytes that could not be decoded arrive as lone surrogates, which cannot be encoded."""
    try:
        return text.isascii() or bool(text.encode("utf-16"))  # the quickest that refuses them
    except UnicodeEncodeError:
        return False


def _raw_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The last is empty. Unlike `readline`, this does not wait for the GIL every few kilobytes."""
    rest = b""
    while raw := rest + file.read(2 * PART_SIZE - len(rest)):
        end = raw.find(b"\n", PART_SIZE) + 1 or len(raw)
        raw, rest = raw[:end], raw[end:]
        yield raw
    yield b""


def _blocks(path: epath.Path) -> Iterator[str]:
    """The text, in blocks that end with a line unless that is very long."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    line, ended = 1, True
    with opened(path) as file:
        for raw in _raw_blocks(file):
            bad = raw.find(b"\0")
            try:
                block = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                bad = error.start
            if bad >= 0:
                line += len(raw[: bad + 1].splitlines()[1:])
                raise UserError(
                    f"{path}, line {line}: this is not UTF-8 text, or has a stray NUL byte. Save "
                    "the file as UTF-8, name its format with data.format, or leave it out."
                )
            if "\ufeff" in block:  # Files that were joined have byte-order marks on later lines.
                block = block.removeprefix("\ufeff" * ended).replace("\n\ufeff", "\n")
            if block:
                yield block
                # NumPy counts far quicker, but in bytes, where a lone \r has yet to become \n.
                if decoder.newlines in ("\n", "\r\n"):
                    line += int(np.count_nonzero(np.frombuffer(raw, np.uint8) == ord("\n")))
                elif decoder.newlines:
                    line += block.count("\n")
                ended = block.endswith("\n")


def lines(path: epath.Path) -> Iterator[str]:
    """Each with its newline, but for the last, which may be empty."""
    held: list[str] = []
    for line in itertools.chain.from_iterable(map(io.StringIO, _blocks(path))):
        held.append(line)
        if line.endswith("\n"):
            yield "".join(held)
            held = []
        elif sum(map(len, held)) > limits.RECORD:
            raise UserError(f"{path}: {_TOO_LONG}")
    yield "".join(held)


def _plain_text(path: epath.Path, config: DataConfig) -> Iterator[Part]:
    """Blank lines around a document, and its final newline, are not part of it."""
    ends = {"line": ["\n"], "paragraph": [r"\n\s*\n"], "file": []}[config.unit]
    ends += [re.escape(config.delimiter)] if config.delimiter else []
    held, begun = "", False
    for number, block in enumerate(itertools.chain(_blocks(path), [""])):
        if config.format == "auto" and config.revision > 1:
            require_prose(block, not number, path, config)
        *whole, held = re.split("|".join(ends), held + block) if ends else [held + block]
        for text in whole if block else [*whole, held]:
            if (size := len(text.rstrip())) or begun:
                end = text.find("\n", size)
                yield _opening(text if end < 0 else text[:end], begun), True
            begun = False
        # What may yet turn out to be a document's end, or a part of the delimiter, is held back.
        size = len(held[: max(len(held) - len(config.delimiter), 0)].rstrip())
        if block and (size := max(size, len(held) - (1 << 20))) and (begun or not held.isspace()):
            yield _opening(held[:size], begun), False
        held, begun = held[size:], begun or bool(held[:size].strip())


def _opening(text: str, begun: bool) -> str:
    blank = not begun and text[0].isspace() and re.match(r"\s*\n", text)
    return text[blank.end() :] if blank else text


def _fasta(path: epath.Path) -> Iterator[Part]:
    """Each sequence is a document, without its header and its line breaks."""
    for header, own in itertools.groupby(lines(path), lambda line: line.startswith((">", ";"))):
        if not header:
            yield from ((line.strip(), False) for line in own)
            yield "", True


def _json(path: epath.Path, key: str) -> Records:
    """Objects one after another, as in JSON Lines, or one array of objects or strings."""
    blocks, decode = _blocks(path), json.JSONDecoder().raw_decode
    gap, name = re.compile(r"[\s,]*").match, str(path)
    text, at, line, array = "", 0, 1, None
    while True:
        start = gap(text, at).end()  # type: ignore[union-attr]  # it matches anywhere
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not (text := next(blocks, "")):
                return require(array != "open", f"{path} ends inside its array. Restore the rest.")
            at = 0
        elif (array, text[at]) in ((None, "["), ("open", "]")):
            array, at = "closed" if array else "open", at + 1
        else:
            where = f"{name}, line {line}"
            require(array != "closed", f"{where}: expected objects, or a single array of them.")
            try:
                record, end = decode(text, at)
            except (RecursionError, MemoryError):
                raise UserError(f"{where}: the JSON is nested too deeply, or too large.") from None
            except ValueError as error:
                # The value may only be cut short by the block's end. If so, read as much again.
                cut = "Unterminated" in str(error) or getattr(error, "pos", 0) > len(text) - 16
                require(not cut or len(text) - at <= limits.RECORD, f"{where}: {_TOO_LONG}")
                count = (len(text) - at) // (2 * PART_SIZE) + 1
                more = "".join(itertools.islice(blocks, cut * count))
                require(more, f"{where}: broken JSON ({getattr(error, 'msg', error)}). Fix it.")
                text, at = text[at:] + more, 0
                continue
            yield {key: record} if array and isinstance(record, str) else record, where
            if text.find("\n", at, end) >= 0:  # which is far quicker than counting
                line += text.count("\n", at, end)
            at, array = end, array or ""


def _csv(path: epath.Path, kind: str, keys: Sequence[str]) -> Records:
    """A table whose header shows its dialect: much of the world's spreadsheets write semicolons."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD))
    rest = lines(path)
    filled = ((n, x) for n, x in enumerate(rest, 1) if x.strip() and not x.startswith("sep="))
    line, first = next(filled, (1, ""))
    comma, above = max(",;\t" if kind == "csv" else "\t", key=first.count), line - 1
    dialect: dict[str, Any] = {"delimiter": comma, "skipinitialspace": f"{comma} " in first}
    dialect["quoting"] = csv.QUOTE_NONE if kind == "raw_tsv" else csv.QUOTE_MINIMAL
    rows = csv.reader(itertools.chain([first], rest), strict=True, **dialect)
    try:
        header = [name.strip() for name in next(rows)]
        names = [x.lower() if x.lower() in set(keys) - set(header) else x for x in header]
        for key in keys:
            text_of(dict.fromkeys(names, ""), key, f"{path}, in the header on line {line}")
            require(
                names.count(key) == 1, f"{path} has several columns {key!r}. Rename the others."
            )
        line = above + rows.line_num + 1
        for row in rows:
            if any(map(str.strip, row)) and row != header:  # which joined files repeat
                if len(row) < len(names) or any(row[len(names) :]):
                    raise csv.Error(f"{len(row)} cell(s) under a header of {len(names)}")
                yield dict(zip(names, row, strict=False)), f"{path}, line {line}"
            line = above + rows.line_num + 1
    except csv.Error as error:
        remedy = "If quotes are ordinary text here, set data.format=raw_tsv" * (kind == "tsv")
        raise UserError(f"{path}, line {line}: {error}. {remedy or 'Check its quotes'}.") from error


def _columns(path: epath.Path, kind: str, keys: Sequence[str]) -> Records:
    import pyarrow.parquet

    with opened(path) as stream:
        file = stream if stream.seekable() else io.BytesIO(stream.read())
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=PART_SIZE, pre_buffer=False)
            schema, batches = table.schema_arrow, table.iter_batches(64, columns=list(keys))
        else:
            # Feather files hold the stream that `datasets` writes, behind eight bytes of their own.
            file.seek(8 if file.read(6) == b"ARROW1" else 0)
            schema = (batches := pyarrow.ipc.open_stream(file)).schema
        for key in keys:
            text_of(dict.fromkeys(schema.names, ""), key, name := str(path))
        rows = (row for batch in batches for row in batch.select(keys).to_pylist())
        yield from ((row, f"{name}, row {number}") for number, row in enumerate(rows, 1))
