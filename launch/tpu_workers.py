"""What a slice's workers report: their jobs' states and their output. A part of `tpu.py`."""

from __future__ import annotations

import base64
import contextlib
import os
import re
from pathlib import Path

from tpu_slice import GcloudError, Slice, say

_JOB = re.compile(r"<job ([\w.-]+) (\w+) (\d+)>")
_LOG = re.compile(r"<log ([\w.-]+) (\d+) ((?:[\w+/=]{4})+) \1>")
_WATCHDOG = re.compile(r"<watchdog (.*)>")


class Workers:
    """Fetches new output with every question, since a preempted machine takes its disk with it.

    Each job's output grows in a file of its own, so that a launcher that takes over goes on from
    there. `close` moves those files into the log.
    """

    def __init__(self, tpu: Slice, log: Path) -> None:
        self.tpu, self.log, self.parts = tpu, log, log.with_name(f"{log.name}.parts")
        self.jobs: dict[str, str] = {}
        """The latest answers: new, running, lost, cancelled, or an exit status."""
        self.count = 0
        """The most workers that have answered at once."""
        self.complete = self.behind = False
        self.warnings: set[str] = set()

    def ask(self) -> list[str]:
        """The states of the workers that answer. `complete` then tells whether that is all."""
        try:
            text, failed = self.tpu.ask(self._known()), False
        except GcloudError as error:
            say(str(error))
            text, failed = error.output, True
        answers = _JOB.findall(text)
        self.jobs = {job: state for job, state, _ in answers}
        self.count = max(self.count, len(self.jobs))
        self.complete = not failed and 0 < len(self.jobs) == self.count
        try:
            self._keep(text)
        except OSError as error:  # a full disk here is no reason to stop a run there
            say(f"Cannot keep the workers' output: {error}")
        known = self._known()
        self.behind = any(known.get(job, 0) < int(size) for job, _, size in answers)
        for warning in set(_WATCHDOG.findall(text)) - self.warnings:
            self.warnings.add(warning)
            say(f"WARNING from the slice's watchdog: {warning}")
        return list(self.jobs.values())

    def catch_up(self) -> None:
        """Asks again for lines that were garbled by another worker's."""
        for _ in range(5):
            self.ask()
            if not self.behind:
                return

    def _known(self) -> dict[str, int]:
        with contextlib.suppress(OSError):
            return {part.name: part.stat().st_size for part in sorted(self.parts.iterdir())}
        return {}

    def _keep(self, text: str) -> None:
        for job, at, data in _LOG.findall(text):
            self.parts.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(self.parts / job, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if int(at) <= file.seek(0, os.SEEK_END):  # or else a line before it is missing
                    file.seek(int(at))
                    file.write(base64.b64decode(data))

    def outputs(self) -> dict[str, str]:
        """What has been fetched, by job."""
        found = {}
        for job in self._known():
            with contextlib.suppress(FileNotFoundError):  # `delete` and `run` may both be closing
                found[job] = (self.parts / job).read_bytes().decode(errors="replace")
        return found

    def close(self, status: int | None = None) -> None:
        """Adds the output to the log, and shows the end of a worker that had this status."""
        if not (outputs := self.outputs()):
            return
        with self.log.open("a", encoding="utf-8") as file:
            file.write(headed(outputs))
        for job in outputs:
            (self.parts / job).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.parts.rmdir()
        shown = max(outputs, key=lambda job: (self.jobs.get(job) == str(status), len(outputs[job])))
        say(f"The output is in {self.log}. That of {shown} ends:\n{outputs[shown][-1500:]}")


def headed(outputs: dict[str, str]) -> str:
    return "".join(f"==> {job} <==\n{text.rstrip()}\n" for job, text in outputs.items())
