#!/usr/bin/env python3
"""Runs a langflow-jax command on a Cloud TPU slice that exists only for as long as the command.

    launch/tpu.py run owt --zone Z --type v5litepod-256 --spot -- train --config owt --workdir gs://…
    launch/tpu.py status|logs|delete owt --zone Z

`run` queues for the slice, ships this checkout, starts it on every worker and watches. A slice
that is preempted, stalls or loses a machine is created again, and any other ending deletes it. Only
Python and gcloud are needed here.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tpu_run import LAUNCH, Run, release
from tpu_slice import LaunchError, Slice, say
from tpu_workers import Workers, headed

RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
WANDB = ("WANDB_API_KEY", "WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY")


def value_of(flag: str, command: list[str]) -> str:
    """What the command gives for `--flag VALUE` or `--flag=VALUE`."""
    words = [part for word in command for part in word.split("=", word.startswith("--"))]
    return words[words.index(flag) + 1] if flag in words[:-1] else ""


def check(args: argparse.Namespace, command: list[str]) -> None:
    """Refuses, before anything is billed, what would fail or be lost on the slice."""
    if not (args.type and command):
        raise LaunchError("`run` needs --type, and after -- a langflow-jax command.")
    args.runtime = args.runtime or RUNTIMES.get(args.type.partition("-")[0])
    if not args.runtime:
        raise LaunchError(f"Give --runtime for {args.type}. It is known for {', '.join(RUNTIMES)}.")
    for flag in ("--workdir", "--out"):
        path = value_of(flag, command)
        if path and not path.startswith("gs://") and not args.shared_disk:
            raise LaunchError(
                f"{flag} {path} would be deleted with the slice. Put it on gs://, or pass "
                "--shared-disk if every worker mounts it."
            )
    config = Path(value_of("--config", command).partition(":")[0])
    shipped = LAUNCH.parent / "configs" / config.with_suffix(".py").name if config.name else None
    if shipped and not (shipped.is_file() and str(config.parent) in (".", "configs")):
        raise LaunchError(f"The config {config} would not be shipped. Put it in configs/.")
    packed = subprocess.run([LAUNCH / "pack.sh", *command], capture_output=True)
    if packed.returncode:
        raise LaunchError(packed.stderr.decode().strip())
    if not (args.stall >= 0 and args.silence > 0):
        raise LaunchError("--stall must not be negative, and --silence must be positive.")
    if args.secrets and not args.secrets.startswith("gs://") and not args.shared_disk:
        raise LaunchError("The workers cannot read LANGFLOW_JAX_SECRETS. Put that file on gs://.")
    if args.log_folder and not args.log_folder.startswith("gs://"):
        raise LaunchError("--log-folder must be on gs://. For a file on this machine, use --log.")


def plan_logs(args: argparse.Namespace, command: list[str]) -> None:
    """Makes sure that the output has somewhere to go, here and in a bucket."""
    paths = [value_of(flag, command) for flag in ("--workdir", "--out", "--checkpoint")]
    buckets = [path.split("/")[2] for path in paths if path.startswith("gs://")]
    if not args.log_folder and buckets:
        args.log_folder = f"gs://{buckets[0]}/langflow-jax-logs/{args.name}"
    args.log_folder = args.log_folder.rstrip("/")
    if args.dry_run:
        return
    if not args.log_folder:
        say("With no --log-folder, output is kept only while this launcher runs.")
    try:
        args.log.parent.mkdir(parents=True, exist_ok=True)
        args.log.open("a").close()
    except OSError as error:
        raise LaunchError(f"Cannot write {args.log}: {error}. Choose another --log.") from None


def secrets_for(args: argparse.Namespace, command: list[str]) -> dict[str, str]:
    """The variables of this shell that the workers get, in a file and never on a command line."""
    if args.secrets:  # the workers have a file of their own
        return {}
    extras = subprocess.check_output([LAUNCH / "extras.sh", *command], cwd=LAUNCH.parent, text=True)
    wandb = "wandb" in extras.split()
    names = ("HF_TOKEN", *WANDB * wandb)
    found = {name: value for name in names if (value := os.environ.get(name, "").strip())}
    if (
        wandb
        and "WANDB_API_KEY" not in found
        and found.get("WANDB_MODE") not in ("offline", "disabled")
    ):
        raise LaunchError(
            "train.wandb needs WANDB_API_KEY in this shell, since `wandb login` does not reach the "
            "workers. Export it, or pass --config.train.wandb= to do without."
        )
    if found and not args.dry_run:
        say(f"The workers will get {', '.join(found)}.")
    return found


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("action", choices=("run", "status", "logs", "delete"))
    add("name", help="of the queued resource")
    add("--zone", required=True)
    add("--project", help="default: gcloud's")
    add("--type", help="the accelerator type, such as v5litepod-256 or v4-64")
    add("--slices", type=int, default=1, help="copies of that slice (default: 1)")
    add("--runtime", help="the runtime version (default: Google's advice for the type)")
    add("--spot", action="store_true", help="cheaper, and may be preempted")
    add("--retries", type=int, default=100, help="recreations of the slice (default: 100)")
    add("--poll", type=float, default=60, help="seconds between checks (default: 60)")
    add("--idle", type=int, default=1800, help="seconds after which an idle slice deletes itself")
    add(
        "--stall",
        type=float,
        default=os.environ.get("LANGFLOW_JAX_STALL_MINUTES") or 30,
        help="minutes without progress after which a job is restarted (default: 30; 0 for never)",
    )
    add(
        "--silence",
        type=float,
        help="seconds after which a worker that does not answer is lost (default: 600)",
    )
    add("--log-folder", default="", help="a gs:// folder for the slice's own copy of the output")
    add("--log", type=Path, help="where the workers' output is kept (default: runs/NAME.log)")
    add("--shared-disk", action="store_true", help="allow a workdir that is not on gs://")
    add("--create-flag", action="append", default=[], help="as in --create-flag=--reserved")
    add("--ssh-flag", action="append", default=[], help="as in --ssh-flag=--internal-ip")
    add("--dry-run", action="store_true", help="print the gcloud commands instead")
    args = parser.parse_args(words)
    args.log = args.log or Path("runs", f"{args.name}.log")
    if args.silence is None:  # short enough to replace a slice before it deletes itself
        args.silence = min(max(args.idle / 3, 60), 600)
    args.secrets = os.environ.get("LANGFLOW_JAX_SECRETS", "")
    return args


def show(tpu: Slice, action: str) -> int:
    """Prints what the workers that answer have to say. The status is 2 if some do not."""
    with tempfile.TemporaryDirectory() as folder:
        workers, state = Workers(tpu, Path(folder, "log")), tpu.state()
        if action == "logs" and state != "ACTIVE" and not tpu.args.dry_run:
            raise LaunchError(f"{tpu.name} is {state}. Earlier output is in {tpu.args.log}.")
        asked = action == "logs" or state == "ACTIVE"
        if action == "logs":
            workers.catch_up()
            print(headed(workers.outputs()), end="")
        else:
            print(state, *(workers.ask() if asked else ()))
    return 2 if asked and not workers.complete and not tpu.args.dry_run else 0


def main(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    args, command = parse(words[:split]), words[split + 1 :]
    tpu = Slice(args)
    if args.action in ("status", "logs"):
        return show(tpu, args.action)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, signal.default_int_handler)
    if args.action == "delete":
        tpu.label()  # refuses someone else's slice
        if args.dry_run:
            tpu.delete()
        else:
            release(tpu, Workers(tpu, args.log), for_good=True)
        return 0
    check(args, command)
    secrets = secrets_for(args, command)
    plan_logs(args, command)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(tpu, command, secrets, Path(folder))
        return run.rehearse() if args.dry_run else run.supervise()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except LaunchError as error:
        say(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
