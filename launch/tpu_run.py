"""One command, through as many slices as it takes. A part of `tpu.py`."""

from __future__ import annotations

import hashlib
import json
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

from tpu_slice import ARCHIVE, ATTEMPTS, SECRETS, GcloudError, LaunchError, Slice, say
from tpu_workers import Workers

LAUNCH = Path(__file__).resolve().parent
NOT_STARTED, STALLED, PREEMPTED = 75, 142, 143
"""A worker's statuses. Any other above 128 is a crash, or the loss of a peer."""
SILENT = 255
"""The ending of a slice on which a machine stopped answering, or was restarted."""
NO_CAPACITY = -1
"""The ending of a request that the zone could not meet, which has cost nothing."""
FRUITLESS = 4
"""Slices in a row that may fail without having achieved anything."""
EXHAUSTED, TRANSIENT = 8, (4, 10, 13, 14)
"""Google's error codes: RESOURCE_EXHAUSTED; DEADLINE_EXCEEDED, ABORTED, INTERNAL, UNAVAILABLE."""
REASONS = {
    NOT_STARTED: "The workers could not all start.",
    STALLED: "The job stopped making progress.",
    PREEMPTED: "The slice was preempted.",
    SILENT: "The slice lost a machine.",
}


def restartable(status: int) -> bool:
    return status > 128 or status == NOT_STARTED


def outcome(jobs: list[str]) -> int | None:
    """What the workers' answers add up to, or None while the job goes on."""
    if str(PREEMPTED) in jobs:
        return PREEMPTED
    if "lost" in jobs:
        return SILENT
    # The others abort when one worker ends, so the cause is the status that is not an abort.
    errors = [int(job) for job in jobs if job not in ("running", "0")]
    if errors:
        return min(errors, key=lambda status: (restartable(status), status not in REASONS, status))
    return None if "running" in jobs else 0


class Run:
    """Ships the command, watches it, and decides whether it gets another slice."""

    def __init__(
        self, tpu: Slice, command: list[str], secrets: dict[str, str], folder: Path
    ) -> None:
        self.tpu, self.args, self.command = tpu, tpu.args, command
        args = tpu.args
        identity = json.dumps([command, args.type, args.slices])
        self.label = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.workers, self.reached = Workers(tpu, args.log), False

        # Packed once, so that later edits to the checkout do not reach a recreated slice.
        self.files, self.startup = [folder / ARCHIVE], folder / "startup.sh"
        self.files[0].write_bytes(subprocess.check_output([LAUNCH / "pack.sh"]))
        self.variables = {"LANGFLOW_JAX_STALL_MINUTES": f"{args.stall:g}"}
        if args.secrets:
            self.variables["LANGFLOW_JAX_SECRETS"] = args.secrets
        elif secrets:
            self.files.append(file := folder / SECRETS)
            file.touch(0o600)  # scp keeps that mode
            file.write_text("".join(f"{name}={value}\n" for name, value in secrets.items()))
            self.variables["LANGFLOW_JAX_SECRETS"] = f"~/{SECRETS}"
        settings = [str(args.idle), args.project or "", args.zone, tpu.name, args.log_folder]
        watchdog = (LAUNCH / "watchdog.sh").read_text()
        self.startup.write_text(f"#!/bin/bash\nset -- {shlex.join(settings)}\n{watchdog}")

    def rehearse(self) -> int:
        self.tpu.create(self.label, self.startup)
        self.tpu.start(self.files, self.variables, self.command)
        self.tpu.ask({})
        self.tpu.delete()
        return 0

    def supervise(self) -> int:
        """The command's exit status."""
        if self.tpu.label() not in (None, self.label):
            raise LaunchError(f"{self.tpu.name} runs another command. Delete it, or rename this.")
        retries = fruitless = 0
        patience = 1
        while True:
            status, seconds = self._attempt(patience)
            patience = ATTEMPTS
            if status == NO_CAPACITY:
                time.sleep(self.args.poll)
                continue
            if not restartable(status):
                return status
            say(REASONS.get(status, f"A worker crashed or lost a peer, with status {status}."))
            self.variables["LANGFLOW_JAX_PREEMPTED"] = "1" * (status == PREEMPTED)
            # A trainer that got under way counts its own restarts, by its checkpoints.
            under_way = status != NOT_STARTED and seconds / 60 > 2 * (self.args.stall or 30)
            if under_way and self.command[0] in ("train", "distill"):
                fruitless = 0
            elif status != PREEMPTED and (fruitless := fruitless + 1) == FRUITLESS:
                raise LaunchError(f"Gave up after {fruitless} such failures. See {self.args.log}.")
            if (retries := retries + 1) > self.args.retries:
                raise LaunchError(
                    f"Gave up after {self.args.retries} retries. Run it again to resume."
                )

    def _attempt(self, patience: int) -> tuple[int, float]:
        """How one slice ended, and after how many seconds of work. Whatever happens, it goes."""
        self.workers, status = Workers(self.tpu, self.args.log), None
        try:
            self._create(patience)
            status, seconds = self._watch()
            return status, seconds
        finally:
            release(self.tpu, self.workers, status)

    def _create(self, patience: int) -> None:
        """A request that has worked before is repeated if it fails, since the fault may pass."""
        for left in reversed(range(patience)):
            try:
                if self.tpu.label() is None:
                    self.tpu.create(self.label, self.startup)
                return
            except GcloudError as error:
                if not left:
                    raise
                say(str(error))
                time.sleep(self.args.poll)

    def _watch(self) -> tuple[int, float]:
        shown, started, active, silent = "", False, 0.0, 0.0
        while True:
            began = time.monotonic()
            details, jobs = self._poll()
            state = details["state"]
            if shown != (shown := f"{state} {' '.join(sorted(set(jobs)))}".strip()):
                say(f"{self.tpu.name}: {shown}")
            if "cancelled" in jobs:
                raise LaunchError(f"{self.tpu.name} was stopped by `delete`.")
            # A forced deletion passes through these states too.
            suspended = state in ("SUSPENDING", "SUSPENDED")
            if suspended and details.get("stateInitiator") != "USER":
                return PREEMPTED, active
            if state == "FAILED":
                return self._after_failure(details), active
            if suspended or state in ("DELETING", "ABSENT"):
                copies = f" Its output is in {self.args.log_folder}." * bool(self.args.log_folder)
                raise LaunchError(f"{self.tpu.name} has deleted itself, or was deleted.{copies}")

            # Survivors of a preemption fail too, so an error counts only if all workers answer.
            answered = bool(jobs) and self.workers.complete and "new" not in jobs
            self.reached, started = self.reached or bool(set(jobs) - {"new"}), started or answered
            if answered and (status := outcome(jobs)) is not None:
                return status, active
            if silent > self.args.silence and state == "ACTIVE" and not answered:
                if not self.reached and (not jobs or self.workers.complete):
                    raise LaunchError("Cannot start the workers. See gcloud's messages above.")
                return SILENT if started else NOT_STARTED, active
            time.sleep(self.args.poll)
            if state == "ACTIVE":  # time in which this machine is offline says nothing
                spent = time.monotonic() - began
                active, silent = active + spent, 0 if answered else silent + spent

    def _after_failure(self, details: dict[str, Any]) -> int:
        error = details.get("failedData", {}).get("error", {})
        message = f"{self.tpu.name} has FAILED: {error.get('message', details)}"
        if error.get("code") != EXHAUSTED and not (self.reached or error.get("code") in TRANSIENT):
            raise LaunchError(message)
        say(message)
        return NO_CAPACITY if error.get("code") == EXHAUSTED else PREEMPTED

    def _poll(self) -> tuple[dict[str, Any], list[str]]:
        """The slice's state and its workers' jobs, which are started if need be."""
        details, jobs = {"state": "UNKNOWN"}, []
        try:
            if (details := self.tpu.details())["state"] == "ACTIVE":
                if "new" in (jobs := self.workers.ask()):
                    self.tpu.start(self.files, self.variables, self.command)
                elif set(jobs) - {"running", "0"}:
                    details = self.tpu.details()  # a preemption may have been announced meanwhile
        except GcloudError as error:
            say(str(error))
        return details, jobs


def release(
    tpu: Slice, workers: Workers, status: int | None = None, for_good: bool = False
) -> None:
    """Lets the job save, keeps its output and deletes the slice. Nothing prevents the last."""
    try:
        try:
            reachable = tpu.state() in ("ACTIVE", "SUSPENDING")
        except GcloudError:
            reachable = True
        if reachable:
            tpu.stop(for_good)
            workers.catch_up()
    finally:
        try:
            workers.close(status)
        except OSError as error:
            say(f"Cannot write {workers.log}: {error}. The output is in {workers.parts}.")
        finally:
            tpu.delete()
