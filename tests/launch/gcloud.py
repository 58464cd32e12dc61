"""A stand-in for `gcloud compute tpus queued-resources`, whose workers are local processes.

`$CLOUD` holds `resource.json`, `calls.jsonl`, and a home folder for each of a slice's workers. Only
flags that the real command documents are accepted. These files there cause the real one's faults:

    grants       JSON states that the next requests reach, in place of ACTIVE
    unreachable  workers that drop packets. Each of ten attempts lasts until ssh gives up
    frozen       workers that accept a connection, and then say nothing
    unprepared   verbs that skip the node with a warning, and exit with 0
    garbled      the next large answer has one worker's output in the middle of another's line
    outage       verbs that fail
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

WORKERS = 2
REACH = ["--node", "--worker"]
FLAGS = {
    "list": ["--format"],
    "create": [
        *("--node-id", "--node-count", "--accelerator-type", "--runtime-version", "--labels"),
        *("--metadata-from-file", "--scopes"),
    ],
    "delete": [],
    "scp": [*REACH, "--scp-flag"],
    "ssh": [*REACH, "--command", "--ssh-flag"],
}
SWITCHES = {"create": ["--spot"], "delete": ["--force", "--async"]}
NOT_CARRIED = ("HF_TOKEN", "WANDB_", "LANGFLOW_JAX_STALL", "LANGFLOW_JAX_SECRETS")
NEXT = {"WAITING_FOR_RESOURCES": "PROVISIONING", "PROVISIONING": "ACTIVE"}


class Cloud:
    def __init__(self, folder):
        self.folder, self.file = Path(folder), Path(folder, "resource.json")

    def read(self):
        return json.loads(self.file.read_text()) if self.file.exists() else None

    def write(self, resource):
        (draft := self.folder / f"draft{os.getpid()}").write_text(json.dumps(resource))
        draft.replace(self.file)

    def set_state(self, state, initiator="SERVICE"):
        self.write(self.read() | {"state": {"state": state, "stateInitiator": initiator}})

    def calls(self, verb):
        file = self.folder / "calls.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        return [words for words in map(json.loads, lines) if words[0] == verb]

    def homes(self):
        return sorted(self.folder.glob("worker*"))

    def signal(self, number, workers=range(WORKERS)):
        """Signals the jobs that this cloud started, if they still run."""
        for worker in workers:
            job = self.folder / f"worker{worker}" / "langflow-jax-job"
            with contextlib.suppress(OSError, ValueError):
                if not (job / "status").exists():
                    os.kill(int((job / "pid").read_text()), number)

    def fault(self, name, *values):
        (self.folder / name).write_text(json.dumps(values))

    def faults(self, name):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / name).read_text())
        return []

    def list(self, args):
        if (resource := self.read()) and (state := NEXT.get(resource["state"].get("state"))):
            if grants := self.faults("grants"):
                self.fault("grants", *grants[1:])
            self.write(resource | {"state": grants[0] if grants else {"state": state}})
        print(json.dumps([resource] if resource else []))

    def create(self, args):
        assert not self.read(), "ALREADY_EXISTS"
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        for worker in range(WORKERS):
            (self.folder / f"worker{worker}").mkdir()
        shutil.copy(
            args.metadata_from_file.removeprefix("startup-script="), self.folder / "startup"
        )
        node = {"labels": dict([args.labels.split("=")])}
        self.write(
            {
                "name": f"projects/p/locations/{args.zone}/queuedResources/{args.words[0]}",
                "state": {"state": "WAITING_FOR_RESOURCES"},
                "tpu": {"nodeSpec": [{"node": node}]},
                "port": port,
            }
        )

    def delete(self, args):
        assert args.force, "An active resource needs --force."
        self.signal(signal.SIGKILL)
        self.file.unlink()
        for home in self.homes():
            shutil.rmtree(home, ignore_errors=True)

    def on_workers(self, verb, args, work):
        """As in gcloud's `tpu_vm/ssh.py`: all are tried, and one failure decides the status."""
        ready = self.read()["state"]["state"] == "ACTIVE"
        if not ready or verb in self.faults("unprepared"):
            cause = "SSHKeyNotInAgent: SSH Key is not present" if ready else "TPUInUnusableState"
            warning = f"WARNING: Could not prepare all 1 nodes, attempting to {verb} into the rest."
            return print(f"Exception in thread Thread-1:\n{cause}\n{warning}", file=sys.stderr)
        homes = self.homes() if args.worker == "all" else self.homes()[:1]
        unreachable, frozen = self.faults("unreachable"), self.faults("frozen")
        done = [work(i, home) for i, home in enumerate(homes) if i not in unreachable + frozen]
        outputs = [each.stdout for each in done]
        if self.faults("garbled") and len(outputs) > 1 and len(outputs[0]) > 3000:
            self.fault("garbled")
            outputs = [outputs[0][:1500], *outputs[1:], outputs[0][1500:]]
        print(*outputs, sep="", end="", flush=True)
        bounded = any("ConnectTimeout" in flag for flag in getattr(args, f"{verb}_flag") or ())
        if frozen or (unreachable and not bounded):
            time.sleep(60)
        for worker in unreachable * 10:
            print(f"{verb.upper()}: Attempting to connect to worker {worker}...", file=sys.stderr)
            print(f"ssh: connect to host 10.0.0.{worker}: Connection timed out", file=sys.stderr)
            time.sleep(0.01)
        sys.exit(255 if unreachable else max(each.returncode for each in done))

    def scp(self, args):
        *sources, target = args.words

        def copy(index, home):
            place = home / target.partition(":")[2]
            return subprocess.run(["cp", *sources, place], stdout=subprocess.PIPE, text=True)

        self.on_workers("scp", args, copy)

    def ssh(self, args):
        def run(index, home):
            cluster = f"127.0.0.1:{self.read()['port']},{index},{WORKERS}"
            own = {"HOME": str(home), "TMPDIR": str(home), "LANGFLOW_JAX_CLUSTER": cluster}
            # What the tests set stands for the image. The launcher's own variables do not travel.
            image = {k: x for k, x in os.environ.items() if not k.startswith(NOT_CARRIED)}
            return subprocess.run(
                ["bash", "-c", args.command],
                cwd=home,
                env=image | own | {"HOSTNAME": f"w-{index}"},
                stdout=subprocess.PIPE,
                text=True,
            )

        self.on_workers("ssh", args, run)


if __name__ == "__main__":
    assert sys.argv[1:4] == ["compute", "tpus", "queued-resources"]
    cloud, verb = Cloud(os.environ["CLOUD"]), sys.argv[4]
    with (cloud.folder / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps(sys.argv[4:]) + "\n")
    if verb in cloud.faults("outage"):
        sys.exit(f"ERROR: (gcloud.compute.tpus.queued-resources.{verb}) UNAVAILABLE")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    for flag in ("--zone", "--project", *FLAGS[verb]):
        action = "append" if flag.endswith("-flag") else "store"
        parser.add_argument(flag, required=flag == "--zone", action=action)
    for flag in ("--quiet", *SWITCHES.get(verb, ())):
        parser.add_argument(flag, action="store_true")
    getattr(cloud, verb)(parser.parse_args(sys.argv[5:]))
