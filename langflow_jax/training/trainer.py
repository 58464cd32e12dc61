"""The loop itself: update, and pause to calibrate, save and report when one of those is due."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator

import jax

from langflow_jax import distributed
from langflow_jax.config import Config
from langflow_jax.io.checkpointing import Progress, Saver, diverged
from langflow_jax.objectives.base import Metrics
from langflow_jax.objectives.hooks import Calibrates
from langflow_jax.parallel import heartbeat
from langflow_jax.training import signals
from langflow_jax.training.lock import Lock
from langflow_jax.training.logs import Logs, Record, Window
from langflow_jax.training.monitor import Monitor
from langflow_jax.training.state import TrainState

log = logging.getLogger(__name__)

OVERDUE = -1
"""A host's request for a save, by its own clock. A request to stop is a signal's number."""


@dataclasses.dataclass(frozen=True)
class Agenda:
    """What is due after each step."""

    config: Config

    def _every(self, step: int, interval: int) -> bool:
        return interval > 0 and step % interval == 0

    def calibrates(self, step: int) -> bool:
        return self._every(
            step, isinstance(method := self.config.method, Calibrates) and method.calibrate_every
        )

    def evaluates(self, step: int) -> bool:
        return self._every(step, self.config.eval.every) or step == self.config.train.steps

    def logs(self, step: int) -> bool:
        return self.evaluates(step) or self._every(step, self.config.train.log_every)

    def keeps(self, step: int) -> bool:
        return self._every(step, self.config.train.keep_every)

    def saves(self, step: int) -> bool:
        train = self.config.train
        return self.keeps(step) or self._every(step, train.checkpoint_every) or step == train.steps

    def profiles(self, step: int) -> bool:
        train = self.config.train
        return 0 < train.profile_from <= step < train.profile_from + train.profile_steps

    def pauses(self, step: int) -> bool:
        due = self.logs(step) or self.saves(step) or self.calibrates(step)
        return due or self.profiles(step) != self.profiles(step + 1)


@dataclasses.dataclass
class Trainer:
    """A run in progress. Every host takes the same path through it."""

    config: Config
    state: TrainState
    progress: Progress
    update: Callable[..., tuple[TrainState, Metrics]]
    """The compiled step, as `update(state, tokens, mask)`."""
    batches: Iterator
    monitor: Monitor
    saver: Saver
    logs: Logs
    lock: Lock

    def __post_init__(self) -> None:
        self.agenda, self.window = Agenda(self.config), Window(self.progress.window)
        self.step, self.saved_at = int(self.state.step), time.monotonic()

    def run(self, record: Record) -> Record:
        """Trains on from the last `record` of `metrics.jsonl`, and returns the new last one."""
        # A step is saved before it is reported, so that a preemption need not wait for an
        # evaluation. The report may therefore still be owed.
        if record.get("step") == self.step:
            self._take_window()
        elif self.step and self.agenda.logs(self.step):
            record = self._report()

        with signals.deferred() as received:
            while self.step < self.config.train.steps:
                requests = self._update_until_pause(received)
                if self.agenda.calibrates(self.step):
                    self.state = self.monitor.calibrate(self.state)
                if requests or self.agenda.saves(self.step):
                    self._save()
                if stops := requests - {OVERDUE}:
                    self._stop(max(stops))
                if self.agenda.logs(self.step):
                    record = self._report()
            self.saver.wait()
        return record

    def _update_until_pause(self, received: list[int]) -> set[int]:
        """Updates until the agenda or some host calls for a pause. Returns the hosts' requests."""
        self.logs.profile(self.agenda.profiles(self.step + 1))
        began, earlier = time.monotonic(), None
        while True:
            self.step += 1
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, metrics = self.update(self.state, *next(self.batches))
            # Reading only the previous step's metrics keeps the devices a step ahead of the host.
            if earlier:
                self._collect(self.step - 1, earlier)
            earlier = metrics
            self.logs.bar.update()
            heartbeat.beat()
            requests = set(distributed.gather(received[0] if received else self._overdue()))
            if requests or self.agenda.pauses(self.step):
                break
        self._collect(self.step, metrics)
        self.progress.seconds += time.monotonic() - began
        self.logs.profile(self.agenda.profiles(self.step) and self.agenda.profiles(self.step + 1))
        self.saver.busy()  # raises if the last save has failed meanwhile
        with distributed.together():
            self.lock.check()
        return requests

    def _overdue(self) -> int | None:
        limit = 60 * self.config.train.checkpoint_minutes
        return OVERDUE if 0 < limit < time.monotonic() - self.saved_at else None

    def _collect(self, step: int, metrics: Metrics) -> None:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise diverged(f"{name} is {value}", step)
        self.window.add(values)

    def _save(self) -> None:
        self.logs.flush()  # first, so that a run resumed from here has no gap in its records
        self.progress.window = self.window.sums()
        if self.agenda.keeps(self.step):
            self.progress.kept.append(self.step)
        self.saver.save(self.step, self.state.stored(), self.progress)
        self.saved_at = time.monotonic()

    def _stop(self, signal: int) -> None:
        self.saver.wait()
        self.logs.bar.close()
        log.info("Saved step %d. The same command resumes the run.", self.step)
        signals.obey(signal)

    def _take_window(self) -> tuple[dict[str, float], float]:
        """The mean metrics and the updates a second since the last logged step."""
        pace = len(self.window) / max(self.progress.seconds - self.progress.logged_seconds, 1e-9)
        self.progress.logged_seconds = self.progress.seconds
        return self.window.take(), pace

    def _report(self) -> Record:
        means, pace = self._take_window()
        tokens = self.config.train.batch_size * self.monitor.corpus.length
        record = {"step": self.step, **means, **self.monitor.describe(self.state)}
        record |= {"tokens": tokens * self.step, "seconds": self.progress.seconds}
        record |= {"tokens_per_second": tokens * pace}
        if self.agenda.evaluates(self.step):
            record |= self.monitor.evaluate(self.state)
        self.logs.write(record)
        return record
