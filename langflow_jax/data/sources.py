"""Finds the documents that a name stands for: files, a data set or the quick start's corpus."""

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from langflow_jax import storage
from langflow_jax.data import hub, python_docs, readers
from langflow_jax.data.prepared import PROGRESS
from langflow_jax.data.readers import Part
from langflow_jax.data.tokenizer import DESCRIPTION
from langflow_jax.errors import UserError

log = logging.getLogger(__name__)

_DATA_SET = re.compile(r"(hf|tfds):([^:/][^:]*)(?::(.+))?")
_OURS = (PROGRESS, DESCRIPTION, "heldout/rows.json")
"""What marks a folder as an unfinished corpus, a whole one, or a run."""


@dataclasses.dataclass(frozen=True)
class Source:
    """Documents in a fixed order."""

    identity: Any
    """JSON that changes whenever the documents do."""
    read: Callable[[], Iterator[Part]]
    count: Callable[[], int]
    paths: Callable[[], Iterator[epath.Path]] | None = None
    """The files that hold the documents, if files do."""


def open_source(
    name: str, field: str, document: str, split: str = "train", without: Sequence[epath.Path] = ()
) -> Source:
    """`split` applies to a data set whose name gives none; `without` are files to pass over."""
    if name == "python-docs":
        return Source(
            [storage.stamp(epath.Path(file)) for file in python_docs.source_files()],
            lambda: ((paragraph, True) for paragraph in python_docs.paragraphs()),
            lambda: sum(1 for _ in python_docs.paragraphs()),
        )
    if match := _DATA_SET.fullmatch(name):
        if match[1] == "tfds":
            return _from_tfds(match[2], match[3] or split, field)
        identity, files = hub.find_split(match[2], match[3] or split)
        return _from_paths(identity, files, field, document)
    skipped = set(map(_canonical, without))
    found = [path for path in list_files(name) if _canonical(path) not in skipped]
    if not found:
        raise UserError(f"All of {name} is held out, which leaves nothing to train on.")
    if len(formats := {readers.format_of(path): path for path in found}) > 1:
        raise UserError(
            f"{name} mixes kinds of file, such as {' and '.join(p.name for p in formats.values())}."
            " Choose the data with a glob, as in 'folder/*.jsonl'."
        )
    return from_files(found, field, document)


def is_files(name: str) -> bool:
    return name != "python-docs" and not _DATA_SET.fullmatch(name)


def from_files(paths: Sequence[epath.Path], field: str, document: str) -> Source:
    try:
        identity = [[path.name, storage.stamp(path)] for path in paths]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return _from_paths(identity, lambda: iter(paths), field, document)


def _from_paths(
    identity: Any, paths: Callable[[], Iterator[epath.Path]], field: str, document: str
) -> Source:
    return Source(
        [identity, field, document],
        lambda: (part for path in paths() for part in readers.read_file(path, field, document)),
        lambda: sum(readers.count_documents(path, field, document) for path in paths()),
        paths,
    )


def list_files(name: str) -> list[epath.Path]:
    """A file, the visible files under a folder, or the matches of a glob, in order of name."""
    path = storage.as_path(name)
    if path.exists():
        matches = [path]
    elif not (wildcard := re.search(r"[^/]*[*?[].*", str(path))):
        raise UserError(
            f"{name} does not exist. Give a file, a folder, a glob, hf:OWNER/NAME, tfds:NAME "
            "or the name of a recipe."
        )
    elif storage.is_remote(path):
        if "**" in name:
            raise UserError(f"{name}: ** is not available in a bucket. Use * or name the folder.")
        matches = list(epath.Path(str(path)[: wildcard.start()]).glob(wildcard[0]))
    else:  # epath has no `**`
        matches = list(map(epath.Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = sorted({file for match in matches for file in _files_under(match)}, key=str)
    if not files:
        raise UserError(f"There are no files in {name}. Check the path.")
    return files


def _files_under(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        if not storage.is_remote(path) and Path(path).exists() and not Path(path).is_file():
            raise UserError(
                f"{path} is a pipe or device, which cannot be read twice. Save it first."
            )
        yield path
        return
    if any((path / name).exists() for name in _OURS):
        log.warning("Passing over %s, which langflow-jax wrote", path)
        return
    for child in storage.children(path):
        if not child.name.startswith("."):
            yield from _files_under(child)


def _canonical(path: epath.Path) -> str:
    return str(path if storage.is_remote(path) else path.resolve())


def _from_tfds(name: str, split: str, field: str) -> Source:
    """A data set already built as ArrayRecord. `field` may join several, as in `title+body`."""
    import tensorflow_datasets as tfds

    try:
        # Reading only what is on disk needs neither TensorFlow nor the network.
        builder = tfds.core.read_only_builder.builder_from_files(
            name, data_dir=os.environ.get("TFDS_DATA_DIR")
        )
        records = builder.as_data_source(split=split)
    except (tfds.core.DatasetNotFoundError, ValueError, KeyError, NotImplementedError) as error:
        raise UserError(
            f"Cannot read the split {split!r} of tfds:{name}: {str(error).splitlines()[0]} Build "
            f"it with `tfds build {name} --file_format=array_record`, or set TFDS_DATA_DIR."
        ) from error

    def read() -> Iterator[Part]:
        for start in range(0, len(records), 1024):
            batch = records.__getitems__(range(start, min(start + 1024, len(records))))
            for index, record in enumerate(batch, start + 1):
                where = f"tfds:{name}, record {index}"
                yield " ".join(readers.text_of(record, f, where) for f in field.split("+")), True

    stamps = [storage.stamp(path) for path in list_files(str(builder.data_path))]
    return Source([stamps, split, field], read, lambda: len(records))
