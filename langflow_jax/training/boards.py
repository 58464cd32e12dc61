"""Dashboards that show a run's records: TensorBoard, and Weights & Biases if asked for."""

import importlib.util
import textwrap
import time
import uuid
from pathlib import Path
from typing import Any

from etils import epath

from langflow_jax.config import Config
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage
from langflow_jax.io.cache import cache_dir

Record = dict[str, Any]


def _scalars(record: Record) -> dict[str, float]:
    return {k: x for k, x in record.items() if isinstance(x, int | float) and k != "step"}


class TensorBoard:
    """An event file, written in this thread: `SummaryWriter`'s own hangs once the disk is full."""

    def __init__(self, folder: Path, start: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(exist_ok=True)
        self.writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # This hides what earlier files hold after `start`, which is about to recur.
        self._add(start + 1, session_log={"status": "START"})

    def _add(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self.writer.write_event(Event(wall_time=time.time(), step=step, **content))

    def write(self, record: Record) -> None:
        from tensorboardX import summary

        for name, value in _scalars(record).items():
            self._add(record["step"], summary=summary.scalar(name, value))
        for number, sample in enumerate(record.get("samples", ())):
            # TensorBoard renders Markdown, in which an indented block is shown as it is.
            block = textwrap.indent(sample, "    ", lambda line: True)
            self._add(record["step"], summary=summary.text(f"samples/{number}", block))
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """One W&B run for a workdir, however often it is resumed."""

    @staticmethod
    def check(config: Config) -> None:
        require(
            not config.train.wandb or importlib.util.find_spec("wandb"),
            "train.wandb needs the wandb package. Install it, or leave train.wandb unset.",
        )

    def __init__(self, config: Config, identity: epath.Path) -> None:
        import wandb

        if not identity.exists():
            storage.write_json(identity, {"id": uuid.uuid4().hex})
        entity, _, project = config.train.wandb.rpartition("/")
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                id=storage.read_json(identity)["id"],
                name=identity.parent.name,
                resume="allow",
                dir=cache_dir(),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases refused train.wandb={config.train.wandb}: {error}. Run "
                "`wandb login`, set WANDB_MODE=offline, or leave train.wandb unset."
            ) from error
        self.run.config.update(config.to_dict(), allow_val_change=True)

    def write(self, record: Record) -> None:
        # W&B cannot forget steps. Those that recur after a resume have the same metrics anyway.
        if record["step"] >= self.run.step:
            samples = {f"samples/{i}": text for i, text in enumerate(record.get("samples", ()))}
            self.run.log(_scalars(record) | samples, step=record["step"], commit=True)

    def close(self) -> None:
        self.run.finish()
