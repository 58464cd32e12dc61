"""Asynchronous orbax checkpoints of the training state, and which of them are kept.

A step's folder has three items: `weights` (parameters, their EMA and buffers, by name),
`optimizer` (its state) and `progress` (JSON, with the format version and checksums). It counts
only once it is whole, and earlier ones are removed only then.
"""

import contextlib
import dataclasses
import functools
import json
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from langflow_jax import distributed
from langflow_jax.errors import UserError
from langflow_jax.io import format_1, storage
from langflow_jax.io.storage import is_remote
from langflow_jax.parallel import heartbeat

FORMAT_VERSION = 2
"""Of a checkpoint. A release that raises it must still open every earlier one."""

COMMITTED = "commit_success.txt"
"""What orbax writes last in a bucket, where a folder cannot be renamed into place."""
REMOVED = "removed"
"""On a disk, an old checkpoint first moves there, so that a kill leaves none that is half gone."""
UNFINISHED = rf"{REMOVED}|\d+(\.removed|\.orbax-checkpoint-tmp.*)?"

Parts = dict[str, Any]
"""The arrays of `step`, `params`, `average`, `buffers` and `moments`."""


@dataclasses.dataclass
class Progress:
    """What the trainer remembers beside the arrays."""

    seconds: float = 0.0
    """Time spent in updates, without compiling, evaluating or saving."""
    logged_seconds: float = 0.0
    """That time at the last logged step."""
    window: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The sum and count of each metric since then."""
    kept: list[int] = dataclasses.field(default_factory=list)
    """The steps that are kept for good, whatever `train.keep_every` is later."""


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints were finished, in order."""
    paths = [p for p in storage.children(folder) if p.name.isdigit()] if folder.exists() else []
    return sorted(int(p.name) for p in paths if not is_remote(p) or (p / COMMITTED).exists())


def _bit_sums(arrays: Any) -> list:
    """The sum of each array's bit patterns mod 2³², which is the same on any mesh or host."""
    return [x.view(f"uint{8 * x.itemsize}").sum(dtype=np.uint32) for x in jax.tree.leaves(arrays)]


def _checksums(sums: dict[str, list]) -> dict[str, int]:
    return {part: sum(map(int, each)) % 2**32 for part, each in jax.device_get(sums).items()}


@jax.jit
def _audit(state: Parts) -> tuple[dict[str, list], jax.Array]:
    """The bit sums of each part of the state, and whether the parameters are finite."""
    finite = jnp.array([jnp.isfinite(x).all() for x in state["params"].values()]).all()
    return {part: _bit_sums(arrays) for part, arrays in state.items()}, finite


def _verify(sums: dict[str, list], stored: dict[str, Any]) -> None:
    # The compressed arrays carry no checksum of their own, so a flipped bit could pass unseen.
    for part, checksum in _checksums(sums).items():
        if checksum != stored["checksums"][part]:
            raise ValueError(f"the checksum of {part} is wrong")


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:  # a lost host or a full device is not the checkpoint's fault
        raise
    except Exception as error:  # orbax and tensorstore raise many types for a damaged file
        raise UserError(
            f"The checkpoint {path} is damaged or unreadable ({storage.brief(error)}). Nothing was "
            f"changed: move that folder out of {path.parent} to use the checkpoint before it."
        ) from error


def _read_progress(path: epath.Path) -> dict[str, Any]:
    file = path / "progress" / "metadata"
    with _reading(path):
        stored = json.loads(file.read_bytes())
    return storage.check_version(stored, file, FORMAT_VERSION)


def _items(state: Parts) -> dict[str, Any]:
    weights = {part: arrays for part, arrays in state.items() if part != "moments"}
    return {"weights": weights, "optimizer": state["moments"]}


def read_weights(folder: epath.Path, step: int, averaged: bool) -> dict[str, np.ndarray]:
    """One checkpoint's parameters and buffers in host memory, without the rest of the state."""
    path = folder / str(step)
    stored = _read_progress(path)
    # A handler, unlike a checkpointer, does not wait for other hosts, which need not be reading.
    with _reading(path), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        tree = reader.metadata(path / "weights").tree
        wanted = {part: tree[part] for part in ("average" if averaged else "params", "buffers")}
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        parts = reader.restore(path / "weights", args=args)
        _verify({part: _bit_sums(arrays) for part, arrays in parts.items()}, stored)
    weights = {name: array for part in parts.values() for name, array in (part or {}).items()}
    return format_1.new_names(weights) if stored["format_version"] == 1 else weights


def restore(folder: epath.Path, step: int, like: Parts, tokens: int) -> tuple[Parts, Progress]:
    """The state at `step` of `tokens` each, placed as `like` is, whatever mesh saved it."""
    path = folder / str(step)
    with distributed.together():
        stored = _read_progress(path)
    old = stored["format_version"] == 1
    like = format_1.old_names(like) if old else like
    items = {name: ocp.args.StandardRestore(item) for name, item in _items(like).items()}
    with _reading(path), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        restored = reader.restore(path, args=ocp.args.Composite(**items))
        state = restored.weights | {"moments": restored.optimizer}
        _verify(_audit(state)[0], stored)
        heartbeat.beat()
        return format_1.new_state(state, tokens) if old else state, Progress(**stored["progress"])


def _barrier(*, key: str, timeout_ms: int) -> None:
    """Orbax's own, but not for a thread whose write has failed: it would wait, and not tell."""
    if sys.exception() is None or threading.current_thread() is threading.main_thread():
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


@dataclasses.dataclass
class _Kept(policies.PreservationPolicy):
    """Unlike orbax's `CustomSteps`, it follows a set that grows."""

    steps: set[int]

    def should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        return [checkpoint.step in self.steps for checkpoint in checkpoints]


class Saver:
    """Writes one run's checkpoints, by orbax's manager. Every host must make the same calls."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self.folder, self.keep, self.kept = folder, keep, set[int]()
        distributed.on_first(self._sweep)
        self.finisher = ThreadPoolExecutor(1)
        self.pending: Future | None = None
        self.failed = False

    @functools.cached_property
    def manager(self) -> ocp.CheckpointManager:
        policy = policies.AnyPreservationPolicy([policies.LatestN(self.keep), _Kept(self.kept)])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policy,
            todelete_subdir=REMOVED,
            lightweight_initialize=True,
            async_options=ocp.AsyncOptions(
                barrier_sync_fn=_barrier, post_finalization_callback=self._uncommit
            ),
        )
        return ocp.CheckpointManager(self.folder, options=options)

    def save(self, step: int, state: Parts, progress: Progress) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        sums, finite = _audit(state)
        if not finite:
            raise diverged("a parameter is not finite", step)
        stored = {"format_version": FORMAT_VERSION, "checksums": _checksums(sums)}
        stored["progress"] = dataclasses.asdict(progress)
        items = {name: ocp.args.StandardSave(item) for name, item in _items(state).items()}
        self.wait()
        self.kept.update(progress.kept)
        with storage.writing(path := self.folder / str(step)):
            args = ocp.args.Composite(**items, progress=ocp.args.JsonSave(stored))
            self.manager.save(step, args=args, force=True)
        self.pending = self.finisher.submit(self._finish, path)

    def _uncommit(self) -> None:
        """In a bucket orbax deletes in place, so an old checkpoint first stops counting."""
        if is_remote(self.folder):
            for step in set(saved_steps(self.folder)[: -self.keep]) - self.kept:
                (self.folder / str(step) / COMMITTED).unlink(missing_ok=True)

    def _finish(self, path: epath.Path) -> None:
        with storage.writing(path):
            self.manager.wait_until_finished()
            if distributed.is_first() and (self.folder / REMOVED).exists():
                (self.folder / REMOVED).rmtree()

    def _sweep(self) -> None:
        """Clears what a trainer that was killed while writing or removing left behind."""
        self.folder.mkdir(exist_ok=True)
        whole = set(map(str, saved_steps(self.folder)))
        for path in storage.children(self.folder):
            if re.fullmatch(UNFINISHED, path.name) and path.name not in whole:
                path.rmtree()

    def busy(self) -> bool:
        """Whether any host is still writing. If one has failed to, all raise its error."""
        writing = self.pending and not self.pending.done()
        self.failed = True
        with distributed.together():
            if self.pending and not writing:
                self.pending.result()
        self.failed = False
        return bool(distributed.gather(writing or None))

    def wait(self) -> None:
        # Polled, since orbax would keep the other hosts waiting for one that has failed.
        while self.busy():
            time.sleep(0.02)

    def close(self) -> None:
        """Lets a save that is under way finish, unless another host has failed at its part."""
        self.finisher.shutdown(wait=not self.failed)
        if self.pending and not self.failed:
            self.manager.close()


def diverged(symptom: str, step: int) -> UserError:
    return UserError(
        f"Training diverged: {symptom} at step {step}. Earlier checkpoints are kept. Lower "
        "optimizer.rate, in a new workdir with train.init_from if you like."
    )
