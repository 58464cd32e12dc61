"""What a run reports: `metrics.jsonl`, dashboards, a profile and a progress bar."""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from clu import metrics
from etils import epath
from tqdm import tqdm

from langflow_jax import distributed
from langflow_jax.config import Config
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.io.storage import copy, is_remote
from langflow_jax.io.workdir import Workdir
from langflow_jax.training.boards import Record, TensorBoard, WeightsAndBiases

UPLOAD_SECONDS = 120
"""How far the logs in a bucket may lag. They are also uploaded before each checkpoint."""


class Window:
    """The mean of each metric since the last logged step. It is saved with each checkpoint."""

    def __init__(self, sums: dict[str, list[float]]) -> None:
        self.means = {name: metrics.Average(*np.array(pair)) for name, pair in sums.items()}

    def __len__(self) -> int:
        return max((int(mean.count) for mean in self.means.values()), default=0)

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            new = metrics.Average(*np.array([value, 1]))
            self.means[name] = self.means[name].merge(new) if name in self.means else new

    def sums(self) -> dict[str, list[float]]:
        return {name: [float(mean.total), float(mean.count)] for name, mean in self.means.items()}

    def take(self) -> dict[str, float]:
        """The means, after which the window is empty."""
        means, self.means = self.means, {}
        return {name: float(mean.compute()) for name, mean in means.items()}


def read_records(path: epath.Path) -> list[Record]:
    """The records of `metrics.jsonl`. A last line that a crash cut short is no record."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"A line of {path} is not JSON ({error}). Delete that line.") from error


def set_aside(workdir: Workdir, start: int) -> None:
    """Copies the records after `start`, and the config that made them, before `Logs` drops them."""
    later = [record for record in read_records(workdir.metrics) if record["step"] > start]
    if later:
        name = f"{later[0]['step']}-{later[-1]['step']}-{storage.digest(later)[:8]}"
        with storage.writing(folder := workdir.superseded / name):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / workdir.manifest.name).exists():
                storage.write_bytes(folder / workdir.manifest.name, workdir.manifest.read_bytes())
            storage.write_text(folder / workdir.metrics.name, _as_lines(later))


def _as_lines(records: list[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class Logs:
    """Writes on the first host only. Opening drops the records after `start`, which will recur.

    An object in a bucket cannot be appended to, so there the logs grow in a local folder, and the
    files that have changed are uploaded whole.
    """

    def __init__(self, workdir: Workdir, config: Config, start: int) -> None:
        self.workdir = self.local = workdir
        self.boards: list[TensorBoard | WeightsAndBiases] = []
        self.uploaded: dict[Path, int] = {}
        self.flushed_at, self.tracing = -math.inf, False
        self.stack = contextlib.ExitStack()
        self._on_first(lambda: self._open(config, start))
        self.bar = tqdm(
            initial=start,
            total=config.train.steps,
            unit="step",
            disable=not distributed.is_first(),
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 30,
        )

    def _on_first(self, write: Callable[[], None]) -> None:
        with distributed.together(), storage.writing(self.workdir.path):
            if distributed.is_first():
                write()

    def _open(self, config: Config, start: int) -> None:
        if is_remote(self.workdir.path):
            self.local = Workdir(self.stack.enter_context(tempfile.TemporaryDirectory()))
        kept = [record for record in read_records(self.workdir.metrics) if record["step"] <= start]
        storage.write_text(self.local.metrics, _as_lines(kept))
        self.stack.callback(self._flush)
        self._add(TensorBoard(Path(self.local.tensorboard), start))
        if config.train.wandb:
            self._add(WeightsAndBiases(config, self.workdir.wandb))

    def _add(self, board: TensorBoard | WeightsAndBiases) -> None:
        self.boards.append(board)
        self.stack.callback(board.close)

    def write(self, record: Record) -> None:
        self._on_first(lambda: self._write(record))
        speed = f"{record['tokens_per_second']:,.0f} tokens/s"
        self.bar.set_postfix_str(f"loss {record['loss']:.3f}, {speed}", refresh=False)

    def _write(self, record: Record) -> None:
        with self.local.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")
        for board in self.boards:
            board.write(record)
        if time.monotonic() - self.flushed_at > UPLOAD_SECONDS:
            self._flush()

    def flush(self) -> None:
        """Makes the records so far outlive this machine."""
        self._on_first(self._flush)

    def _flush(self) -> None:
        self.flushed_at = time.monotonic()
        if self.local is self.workdir:
            with self.local.metrics.open("a") as records:
                os.fsync(records.fileno())
            return
        for file in Path(self.local.path).rglob("*"):
            if file.is_file() and self.uploaded.get(file) != (size := file.stat().st_size):
                copy(file, self.workdir.path / file.relative_to(self.local.path))
                self.uploaded[file] = size

    def profile(self, on: bool) -> None:
        """Starts or ends a trace of the first host and its devices, for TensorBoard."""
        if distributed.is_first() and on != self.tracing:
            self.tracing = on
            jax.profiler.start_trace(self.local.tensorboard) if on else jax.profiler.stop_trace()

    def close(self) -> None:
        with storage.writing(self.workdir.path), self.stack:
            self.profile(False)
            self.bar.close()
