"""Class labels: each class's documents are packed by themselves, so that a row has one label."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from langflow_jax.data import readers
from langflow_jax.data.config import DataConfig
from langflow_jax.data.readers import Part
from langflow_jax.data.rows import Batch, Indices, Rows, share_label
from langflow_jax.data.sources import Source
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage
from langflow_jax.parallel import heartbeat

MOST_CLASSES = 256


def _labels(source: Source, config: DataConfig) -> Iterator[str]:
    require("label" in source.follows, "data.label needs JSON, a table, or an hf: data set.")
    for path in source.paths() if source.paths else ():
        for record, where in readers.records(path, config, config.label):
            heartbeat.beat()
            value = record.get(config.label) if isinstance(record, dict) else None
            if isinstance(value, bool) or not isinstance(value, str | int):
                raise UserError(
                    f"{where}: data.label needs text or a whole number in {config.label!r}."
                )
            yield str(value)


def classes(source: Source, config: DataConfig) -> list[str]:
    """The values of the label, in order."""
    names = sorted(set(_labels(source, config)))
    require(
        2 <= len(names) <= MOST_CLASSES,
        f"data.label={config.label!r} takes {len(names):,} value(s), not from 2 to {MOST_CLASSES}.",
    )
    return names


def only(source: Source, config: DataConfig, name: str) -> Source:
    """The documents of one class. It reads the whole of `source`."""

    def read() -> Iterator[Part]:
        both = zip(_labels(source, config), source.read(), strict=True)  # a record is one part
        return (part for label, part in both if label == name)

    return dataclasses.replace(source, identity=[source.identity, config.label, name], read=read)


def joined_splits(classes: Sequence[Sequence[Rows]]) -> tuple[Rows, Rows]:
    """The training and held-out rows of all classes, from each one's."""
    train, heldout = map(_joined, zip(*classes, strict=True))
    if not str(heldout.protocol["split"]).startswith("held-out "):
        return train, heldout
    label = share_label(len(heldout) / (len(train) + len(heldout)))
    return train, dataclasses.replace(heldout, protocol=heldout.protocol | {"split": label})


def _joined(classes: Sequence[Rows]) -> Rows:
    """The rows of all classes, interleaved, each class in its own order."""
    owners = np.repeat(np.arange(len(classes), dtype=np.int32), [len(rows) for rows in classes])
    places = np.concatenate([np.arange(len(rows)) for rows in classes])
    order = np.argsort((places + 0.5) / np.bincount(owners)[owners], kind="stable")
    owners, places, first = owners[order], places[order], classes[0]

    def take(indices: Indices) -> Batch:
        shape = (len(indices), first.length)
        tokens, mask = np.empty(shape, np.int32), np.empty(shape, bool) if first.padded else None
        for number in np.unique(owners[indices]):
            own = owners[indices] == number
            tokens[own], real = classes[number].read(places[indices[own]])
            if mask is not None:
                mask[own] = real
        return tokens, mask

    text_bytes = sum(len(rows) * (rows.bytes_per_token or 0) for rows in classes)
    return dataclasses.replace(
        first,
        count=len(owners),
        fingerprint=storage.digest([rows.fingerprint for rows in classes]),
        protocol={key: x for key, x in first.protocol.items() if key != "dropped_tokens"},
        take=take,
        bytes_per_token=None if first.padded else text_bytes / len(owners),
        labels=owners.__getitem__,
    )
