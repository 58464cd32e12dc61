"""Class labels: each class's documents are packed by themselves, so that a row has one label."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from langflow_jax import heartbeat, storage
from langflow_jax.data import readers
from langflow_jax.data.config import DataConfig
from langflow_jax.data.readers import Part
from langflow_jax.data.rows import Batch, Indices, Rows, share_label
from langflow_jax.data.sources import Source
from langflow_jax.errors import UserError, require

MOST_CLASSES = 256


def by_class(source: Source, config: DataConfig) -> dict[str, Source]:
    """A source for each value of the label, in order of value. Each reads the whole of `source`."""
    field = config.label
    require("label" in source.follows, "data.label needs JSON, a table, or an hf: data set.")

    def labels() -> Iterator[str]:
        assert source.paths
        for path in source.paths():
            for record, where in readers.records(path, config, field):
                heartbeat.beat()
                value = record.get(field) if isinstance(record, dict) else None
                if isinstance(value, bool) or not isinstance(value, str | int):
                    raise UserError(
                        f"{where}: data.label needs text or a whole number in {field!r}."
                    )
                yield str(value)

    names = sorted(set(labels()))
    require(
        2 <= len(names) <= MOST_CLASSES,
        f"data.label={field!r} takes {len(names):,} value(s), not from 2 to {MOST_CLASSES}.",
    )

    def only(name: str) -> Source:
        def read() -> Iterator[Part]:
            parts = source.read()
            for label in labels():
                for text, last in parts:
                    if label == name:
                        yield text, last
                    if last:
                        break

        return dataclasses.replace(source, identity=[source.identity, field, name], read=read)

    return {name: only(name) for name in names}


def joined_splits(classes: Sequence[Sequence[Rows]]) -> tuple[Rows, Rows]:
    """The training and held-out rows of all classes, from each one's."""
    train, heldout = map(_joined, zip(*classes, strict=True))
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
