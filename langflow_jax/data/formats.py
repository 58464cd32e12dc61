"""Which format a file is in, and its bytes without their compression."""

import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO

import fsspec.compression
from etils import epath
from fsspec.utils import infer_compression

from langflow_jax.data.config import DataConfig
from langflow_jax.errors import UserError, require

_SUFFIXES = {
    "json": ".json .jsonl .jsonlines .ndjson",
    "csv": ".csv",
    "tsv": ".tsv",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather",
    "fasta": ".fasta .fa .fna .faa",
    "npy": ".npy",
    "uint16": ".bin",
    "other": ".tar .tgz .7z .rar .npz .pt .pkl .pdf .doc .docx .epub .xls .xlsx .fastq .fq",
}
_FORMATS = {suffix: name for name, each in _SUFFIXES.items() for suffix in each.split()}
_RELEASED = (".json", ".jsonl", ".ndjson", ".parquet", ".npy")
_HEADER = r'"?[A-Za-z_]*"?(,"?[A-Za-z_]\w*"?)+\n.*,'


def format_of(path: epath.PathLike, config: DataConfig = DataConfig()) -> str:  # noqa: B008
    """`data.format`, or else what the suffix says under any compression or shard's number."""
    if config.format != "auto":
        return "json" if config.format == "jsonl" else config.format
    name = PurePath(str(path).lower()).name
    inner = re.sub(r"\.(gz|xz|bz2|zip|zst|lzma)$", "", name)
    if config.revision == 1:
        return _FORMATS[suffix] if (suffix := PurePath(inner).suffix) in _RELEASED else "text"
    found = _FORMATS.get(PurePath(re.sub(r"\.\d+$", "", inner)).suffix)
    if not found and name.endswith(".zip") and isinstance(path, epath.Path):
        with opened(path) as file:
            return format_of(file.name)
    return found or "text"


@contextmanager
def opened(path: epath.Path) -> Iterator[IO[bytes]]:
    import pyarrow

    try:
        with path.open("rb") as file:
            if (suffix := path.suffix.lower()) == ".zip":
                yield _only_member(zipfile.ZipFile(file), path)
            elif suffix == ".zst":  # fsspec would need one more package
                yield io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            else:
                yield fsspec.compression.compr[infer_compression(path.name)](file, mode="rb")
    except (
        OSError,
        EOFError,
        UnicodeDecodeError,
        lzma.LZMAError,
        zlib.error,
        zipfile.BadZipFile,
        pyarrow.ArrowException,
    ) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that it is whole.") from error


def _only_member(archive: zipfile.ZipFile, path: epath.Path) -> IO[bytes]:
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^./]", name)]
    require(len(names) == 1, f"{path} holds {len(names)} files. Unpack it, and give the folder.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise UserError(f"Cannot read {path}: {error}. Unpack it first.") from error


def require_prose(block: str, first: bool, path: epath.Path, config: DataConfig) -> None:
    """Refuses a file that would be read as plain text, but has the signs of something else."""
    found = _other_format(block[: 1 << 16], config) if first else None
    marked = "|" in block and "<|endoftext|>" in block  # one character is far quicker to rule out
    if not (found or config.delimiter or config.spelt) and marked:
        found = "several documents", "delimiter='<|endoftext|>'"
    if found:
        what, setting = found
        raise UserError(
            f"{path} looks like {what}. To read it so, set data.{setting} (--{setting}). "
            "To take it as the plain text that it is, set data.format=text (--format=text)."
        )


def _other_format(start: str, config: DataConfig) -> tuple[str, str] | None:
    """What a file with this start looks like, and the setting that would read it."""
    column = rf'(?i:"?{re.escape(config.field)}"?)'
    signs = {
        r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*("[^"\n]*"|\d+)\s*,': ("JSON", "format=json"),
        r">.*\n[A-Za-z*-]{20,}\s*(\n|$)": ("FASTA", "format=fasta"),
        rf"{column}\t|.*\t{column}[\t\n]|{_HEADER.replace(',', chr(9))}": ("a table", "format=tsv"),
        rf"{column}[,;]\S|.*[,;]{column}[,;\n]|{_HEADER}": ("a table", "format=csv"),
    }
    return next((found for sign, found in signs.items() if re.match(sign, start)), None)
