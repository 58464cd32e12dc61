"""A Cloud TPU slice and its workers, through gcloud. A part of `tpu.py`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LABEL = "langflow-jax"
"""Marks the slices that this script made. Its value identifies the command."""
ARCHIVE, SECRETS = "langflow-jax.tar.gz", "langflow-jax.secrets"
DETACHED = "langflow-jax/launch/detached.sh"
ATTEMPTS = 20
"""At a deletion, and at a request that has worked before."""
SLOW_SECONDS = 1200
"""The limit on a creation or a deletion. That on any other call follows from `--silence`."""
SAVING_SECONDS = 240
"""How long `detached.sh stop` waits for a job."""
SSH_OPTIONS = ("-oConnectTimeout=10", "-oServerAliveInterval=15")
"""gcloud sets neither, and tries each host ten times."""
_CHATTER = re.compile(r"(SSH|SCP): Attempting|Finished preparing|Using \w+ batch|SSH key found")


class LaunchError(Exception):
    """Something that the user must put right."""


class GcloudError(LaunchError):
    """A gcloud command failed, perhaps only this once, and perhaps only on some workers."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not prevent the deletion
        print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)


def _call(command: list[str], seconds: float) -> tuple[int | None, str, str]:
    """The status, or None after `seconds`, with whatever was printed. No ssh is left behind."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
        except FileNotFoundError:
            raise LaunchError("There is no gcloud. Install the Google Cloud CLI.") from None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            if (status := process.poll()) is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0)
        err.seek(0)
        return status, out.read().decode(errors="replace"), err.read().decode(errors="replace")


class Slice:
    """A queued resource."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.name, self.args = args.name, args
        self.place = [f"--zone={args.zone}", "--quiet"]
        self.place += [f"--project={args.project}"] if args.project else []

    def command(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", "queued-resources", *words, *self.place]

    def gcloud(self, *words: str, seconds: float = 120) -> str:
        if self.args.dry_run:
            print(shlex.join(self.command(*words)))
            return ""
        status, output, errors = _call(self.command(*words), seconds)
        # ssh and scp skip a node that they could not prepare, and still exit with 0.
        if status == 0 and "Could not prepare" not in errors:
            return output
        lines = [line for line in dict.fromkeys(errors.splitlines()) if not _CHATTER.match(line)]
        how = f"did not return within {seconds:g} s" if status is None else "failed"
        raise GcloudError(f"gcloud {words[0]} {how}: " + "\n".join(lines)[-1500:], output)

    def describe(self) -> dict[str, Any] | None:
        """None if it does not exist. Unlike `describe`, a listing tells that from an outage."""
        text = self.gcloud("list", "--format=json")
        try:
            listed = json.loads(text or "[]")
        except ValueError:
            raise GcloudError(f"gcloud list did not print JSON: {text[:200]}") from None
        return next((item for item in listed if item["name"].endswith(f"/{self.name}")), None)

    def details(self) -> dict[str, Any]:
        """The state, with its cause if the service gives one."""
        return (self.describe() or {"state": {"state": "ABSENT"}})["state"]

    def state(self) -> str:
        return self.details()["state"]

    def label(self) -> str | None:
        """What the slice was made for, or None if it does not exist. Others' are refused."""
        if not (found := self.describe()):
            return None
        if label := found["tpu"]["nodeSpec"][0]["node"].get("labels", {}).get(LABEL):
            return label
        raise LaunchError(f"{self.name} was not made by this script. Choose another name.")

    def create(self, label: str, startup: Path) -> None:
        args = self.args
        self.gcloud(
            "create",
            self.name,
            f"--node-count={args.slices}" if args.slices > 1 else f"--node-id={self.name}",
            f"--accelerator-type={args.type}",
            f"--runtime-version={args.runtime}",
            f"--labels={LABEL}={label}",
            f"--metadata-from-file=startup-script={startup}",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            *["--spot"] * args.spot,
            *args.create_flag,
            seconds=SLOW_SECONDS,
        )

    def _reach(self, verb: str, *words: str, longer: float = 0) -> str:
        flags = ["--node=all", "--worker=all", *(f"--{verb}-flag={o}" for o in SSH_OPTIONS)]
        seconds = self.args.silence / 2 + longer
        return self.gcloud(verb, *words, *flags, *self.args.ssh_flag, seconds=seconds)

    def _detached(self, words: list[str], otherwise: str, longer: float = 0) -> str:
        script = f"if [ -d langflow-jax ]; then {shlex.join([DETACHED, *words])}; "
        command = f"--command={script}else {otherwise}; fi"
        return self._reach("ssh", self.name, command, longer=longer)

    def start(self, files: list[Path], variables: dict[str, str], command: list[str]) -> None:
        """Ships the files and starts the command. On a worker that has it, this changes nothing."""
        self._reach("scp", *map(str, files), f"{self.name}:")
        unpack = (
            f"[ -d langflow-jax ] || {{ mkdir -p langflow-jax.new && "
            f"tar -xzf {ARCHIVE} -C langflow-jax.new && mv langflow-jax.new langflow-jax; }}"
        )
        settings = [f"{name}={value}" for name, value in variables.items()]
        start = shlex.join(["env", *settings, DETACHED, "start", *command])
        self._reach("ssh", self.name, f"--command={unpack} && {start}")

    def ask(self, known: dict[str, int]) -> str:
        """The workers' answers to `detached.sh status`, given how much of each log is known."""
        words = ["status", *(f"{job}={size}" for job, size in known.items())]
        return self._detached(words, 'echo "<job ${HOSTNAME:-$(hostname)} new 0>"')

    def stop(self, for_good: bool = False) -> None:
        """Has the job save and end, on the workers that can be reached."""
        try:
            self._detached(["cancel" if for_good else "stop"], ":", longer=SAVING_SECONDS)
        except GcloudError as error:
            say(str(error))

    def delete(self) -> None:
        """Returns only when the slice is gone. One that is provisioning refuses for a while."""
        by_hand = shlex.join(self.command("delete", self.name, "--force"))
        warning = f"{self.name} MAY STILL BE BILLING. Delete it with: {by_hand}"
        try:
            for _ in range(ATTEMPTS):
                try:
                    if not self.args.dry_run and self.label() is None:
                        return
                    self.gcloud("delete", self.name, "--force", seconds=SLOW_SECONDS)
                    return say(f"Deleted {self.name}.")
                except GcloudError as error:
                    say(str(error))
                    time.sleep(self.args.poll)
        except LaunchError:
            raise
        except BaseException:
            say(warning)
            raise
        raise LaunchError(warning)
