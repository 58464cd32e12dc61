"""Finds the documents that a name stands for: files, a data set or the quick start's corpus."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from langflow_jax import plugins, schema, tasks
from langflow_jax.data import hub, listing, pairs, python_docs, readers
from langflow_jax.data.config import FORMATS, DataConfig
from langflow_jax.data.formats import format_of
from langflow_jax.data.readers import Part, Records
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage

log = logging.getLogger(__name__)

_DATA_SET = re.compile(r"(hf|tfds):([^:/][^:]*)(?::(.+))?")
_KEPT = 10**5
"""Up to this many problems are drawn once, though a learned tokenizer reads them twice."""
_INSTEAD = {"validation": "test", "test": "validation"}


@dataclasses.dataclass(frozen=True)
class Source:
    """Documents in a fixed order."""

    identity: Any
    """JSON that changes whenever the documents do."""
    read: Callable[[], Iterator[Part]]
    count: Callable[[], int]
    paths: Callable[[], Iterator[epath.Path]] | None = None
    """The files that hold the documents, if files do."""
    follows: tuple[str, ...] = ()
    """The settings that say how it is read."""
    split: str = ""
    """Which of a folder's named splits this is, if it has any."""
    files: Sequence[epath.Path] = ()
    """Those of `paths` that the user has named, and that need no download."""
    records: Callable[..., Records] | None = None
    """If it has fields: its records, which need hold only the keys that are given."""
    generated: Callable[[], Iterator[pairs.Pair]] | None = None
    """The problems of a task."""

    def read_pairs(self, config: DataConfig) -> Iterator[pairs.Pair]:
        if self.generated:
            return self.generated()
        if not self.records:
            raise UserError(
                f"Pairs need JSON, a table, a data set or a task, and {config.path} is plain text."
            )
        found = self.records(*pairs.keys(config))
        return (pair for record, where in found for pair in pairs.of_record(record, where, config))


def open_source(
    name: str, config: DataConfig, split: str = "train", without: Sequence[epath.Path] = ()
) -> Source:
    """`split` applies to a source that has several; `without` are files to pass over."""
    if name == "python-docs":
        return Source(
            [storage.stamp(epath.Path(file)) for file in python_docs.source_files()],
            lambda: ((paragraph, True) for paragraph in python_docs.paragraphs()),
            lambda: sum(1 for _ in python_docs.paragraphs()),
        )
    if task := tasks.find_task(name):
        return _from_task(task, "train" if split == "train" else "test")
    if match := _DATA_SET.fullmatch(name):
        if match[1] == "tfds":
            return _from_tfds(match[2], match[3] or split, config.field)
        identity, names, paths = hub.find_split(match[2], match[3] or split)
        return _from_paths(identity, paths, format_of(names[0], config), config)
    files, split = choose_files(name, config, split, without)
    return dataclasses.replace(from_files(files, config), split=split, files=files)


def choose_files(
    name: str, config: DataConfig, split: str, without: Sequence[epath.Path] = ()
) -> tuple[listing.Files, str]:
    """The files to read, all of one format, and the named split that they are, if any."""
    listed = files = listing.list_files(name)
    if config.revision > 1:
        files = listing.data_files(listed)
    if splits := listing.named_splits(files) if config.revision > 1 else {}:
        files = splits[split := split if split in splits else _INSTEAD[split]]
    skipped = set(map(listing.canonical, without))
    files = [file for file in files if listing.canonical(file) not in skipped]
    require(files, f"All of {name} is held out, and would overlap any text to train on.")
    kinds = {format_of(file, config): file for file in files}
    require(
        len(kinds) == 1,
        f"{name} mixes kinds of file, such as {' and '.join(x.name for x in kinds.values())}. "
        f"Choose the data with a glob, as in 'folder/*{files[len(files) // 2].suffix}'.",
    )
    if len(listed) > 1:
        rest = sorted(set(listed) - set(files), key=str)
        log.info(
            f"Reading {len(files):,} file(s) of {name}{f' as its {split} split' * bool(splits)}: "
            f"{listing.some(files)}.{f' Passing over {listing.some(rest)}.' * bool(rest)}"
        )
    return files, split if splits else ""


def is_files(name: str) -> bool:
    return not (name == "python-docs" or name.startswith(tasks.PREFIX) or _DATA_SET.fullmatch(name))


def from_files(paths: Sequence[epath.Path], config: DataConfig) -> Source:
    try:
        identity = [[path.name, storage.stamp(path)] for path in paths]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return _from_paths(identity, lambda: iter(paths), format_of(paths[0], config), config)


def _from_paths(
    identity: Any, paths: Callable[[], Iterator[epath.Path]], kind: str, config: DataConfig
) -> Source:
    identity = [identity, config.field, config.unit]
    if config.revision > 1 or config.delimiter or config.format != "auto":
        identity += [config.delimiter, config.format]

    def records(*keys: str) -> Records:
        return (record for path in paths() for record in readers.records(path, config, *keys))

    return Source(
        identity,
        lambda: (part for path in paths() for part in readers.read_file(path, config)),
        lambda: sum(hub.count_documents(path, config) for path in paths()),
        paths,
        follows := ("format", *FORMATS.get(kind, ())),
        records=records if "field" in follows else None,
    )


def _from_task(task: tasks.Task, split: str) -> Source:
    """A cached copy serves for as long as the task's code is unchanged."""

    kept = functools.cache(lambda: list(task.pairs(split)))

    def generated() -> Iterator[pairs.Pair]:
        for prompt, response in kept() if getattr(task, split) <= _KEPT else task.pairs(split):
            record, where = {"prompt": prompt, "response": response}, f"The task {task.name}"
            prompt, response = (pairs.value_of(record, key, where) for key in record)
            yield pairs.Pair(prompt, response, where)

    def read() -> Iterator[Part]:
        raise UserError(f"The task {task.name} gives pairs, and cannot be mixed with plain text.")

    code = plugins.source_digest(type(task).__mro__)
    identity = [task.name, schema.to_dict(task), split, code]
    return Source(identity, read, lambda: getattr(task, split), split=split, generated=generated)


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

    def each(*keys: str) -> Records:
        for start in range(0, len(records), 1024):
            batch = records.__getitems__(range(start, min(start + 1024, len(records))))
            yield from ((x, f"tfds:{name}, record {i}") for i, x in enumerate(batch, start + 1))

    def read() -> Iterator[Part]:
        for record, where in each():
            yield " ".join(readers.text_of(record, f, where) for f in field.split("+")), True

    stamps = [storage.stamp(path) for path in listing.list_files(str(builder.data_path))]
    identity, follows = [stamps, split, field], ("field", "prompt")
    return Source(identity, read, lambda: len(records), follows=follows, records=each)
