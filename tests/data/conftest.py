"""Small corpora, and stand-ins for a bucket and for the Hub's data sets."""

import functools
import json
import logging
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from langflow_jax.data import get_tokenizer


@pytest.fixture(scope="session")
def named():
    """`get_tokenizer`, loading each tokenizer once."""
    return functools.cache(get_tokenizer)


@pytest.fixture(scope="session")
def lines():
    text = "the tide café turns “late” ferry 🙂 harbour lamp keeper, rain boots dusk."
    words = text.split()
    rng = random.Random(0)
    return [f"{i} " + " ".join(rng.choices(words, k=rng.randint(3, 12))) for i in range(400)]


@pytest.fixture
def write(tmp_path):
    """Writes bytes, or documents in the format that the name's suffix asks for."""

    def write(name, content, field="text"):
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.table({field: content}), path)
        else:
            as_line = (lambda text: json.dumps({field: text})) if path.suffix == ".jsonl" else str
            path.write_bytes("".join(as_line(text) + "\n" for text in content).encode())
        return str(path)

    return write


@pytest.fixture(scope="session")
def tokens_of():
    return lambda rows: rows.read(np.arange(len(rows)))[0]


@pytest.fixture(scope="session")
def documents_of():
    """The documents in one split of a prepared corpus."""

    def documents_of(prepared, split):
        tokens = np.fromfile(prepared.folder / f"{split}.tokens", prepared.manifest["dtype"])
        ends = np.fromfile(prepared.folder / f"{split}.documents", "<i8")[::2]
        return [prepared.tokenizer.decode(ids[:-1]) for ids in np.split(tokens, ends[:-1])]

    return documents_of


@pytest.fixture
def caplog(caplog, monkeypatch):
    """The command line, which other tests run, stops the package's logs from propagating."""
    monkeypatch.setattr(logging.getLogger("langflow_jax"), "handlers", [caplog.handler])
    return caplog


@pytest.fixture
def bucket(monkeypatch):
    """A bucket in memory, put where epath would reach for Google Cloud Storage."""

    class Bucket(MemoryFileSystem):
        protocol = "gs"
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def glob(self, path):
            return [match.lstrip("/") for match in super().glob(path)]

        def listdir(self, path, detail):
            """Like gcsfs, for folders that were made in the Console: each lists itself too."""
            return [self._strip_protocol(path), *self.ls(path, detail=detail)]

    Bucket.store, Bucket.pseudo_dirs = {}, [""]
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: Bucket())
    return "gs://bucket"
