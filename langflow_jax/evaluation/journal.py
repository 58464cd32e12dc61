"""Partial results of a long evaluation, kept in the cache so that an interrupted one resumes."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from langflow_jax import plugins
from langflow_jax.io.cache import cache_dir
from langflow_jax.io.storage import digest
from langflow_jax.parallel.batching import Runner

log = logging.getLogger(__name__)

_open: contextvars.ContextVar[list[Path]] = contextvars.ContextVar("journals")


@contextlib.contextmanager
def until_finished() -> Iterator[None]:
    """Journals that are written within are deleted once the outermost such block has succeeded."""
    outer = _open.get(None)
    token = _open.set(paths := [] if outer is None else outer)
    try:
        yield
    finally:
        _open.reset(token)
    for path in paths if outer is None else ():
        with contextlib.suppress(OSError):
            path.unlink()


def resuming(runner: Runner, identity: Any) -> Runner:
    """A runner that skips the batches which an earlier one of this identity finished.

    The identity is JSON that names everything the results depend on. None keeps no journal.
    """
    return runner if identity is None else _Resuming(**vars(runner), identity=identity)


@dataclasses.dataclass(frozen=True)
class _Resuming(Runner):
    identity: Any = None

    def batches(
        self, function: Callable, inputs: Callable[[np.ndarray], tuple], jobs: range, size: int
    ) -> Iterator[Any]:
        whole = [self.identity, repr(jobs), size, jax.process_index()]
        whole += [_program(), plugins.fingerprint()]
        _open.get().append(path := cache_dir() / "journals" / f"{digest(whole)}.jsonl")
        if done := _recover(path):
            log.info("Resuming after %d rows.", min(len(done) * size, len(jobs)))
        yield from done
        rest = super().batches(function, inputs, jobs[len(done) * size :], size)
        for number, batch in enumerate(rest, len(done)):
            _append(path, [number, jax.tree.map(np.ndarray.tolist, batch)])
            yield batch


@functools.cache
def _program() -> str:
    """A hash of this package's source, so that an edited program never continues an old figure."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _recover(path: Path) -> list[Any]:
    """The batches that every host has already finished."""
    batches = {}
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a line that a crash cut short
                number, batch = json.loads(line)
                batches[number] = batch
    done = next(number for number in range(len(batches) + 1) if number not in batches)
    if jax.process_count() > 1:
        done = int(multihost_utils.process_allgather(np.int32(done)).min())
    arrays = functools.partial(jax.tree.map, np.array, is_leaf=lambda x: isinstance(x, list))
    return [arrays(batches[number]) for number in range(done)]


def _append(path: Path, entry: list) -> None:
    # A full or read-only cache costs the means to resume, and must not cost the figure.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"\n{json.dumps(entry)}")  # The newline ends any line that was cut short.
