"""Our speed and memory beside the authors' PyTorch code, as ratios from one run.

    python benchmarks/peers/compare.py --langflow PATH [--bd3lms PATH] [--python PYTORCH_PYTHON]

`--langflow` is a checkout of nealchen2003/LangFlow at its `eval-mode` branch, and `--bd3lms` one
of kuleshov-group/bd3lms, whose network is MDLM's. The peers need torch, transformers, einops and
torchdiffeq. Each timing is a process of its own, so that peak memory is that job's alone.
The case `product` times only each side's matrix library, on an MLP's first product.
With `--together`, all jobs start and compile at once, and then take turns to be timed.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import READY

from langflow_jax.parallel import allocator

Job = dict[str, Any]

BASE = {"width": 768, "blocks": 12, "heads": 12}
SIZES = {
    "owt": BASE | {"vocabulary": 50257, "length": 1024},
    "lm1b": BASE | {"vocabulary": 30522, "length": 128},
    "small": {"width": 256, "blocks": 4, "heads": 4, "vocabulary": 8000, "length": 256},
    "quickstart": {"width": 128, "blocks": 2, "heads": 4, "vocabulary": 257, "length": 64},
}
CASES = ("product", "train", "compiled", "sample", "sample-1", "ode", "mdlm")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--langflow", required=True, type=Path, metavar="PATH")
    add("--bd3lms", type=Path, metavar="PATH")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--size", choices=SIZES, default="owt")
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add(
        "--tokens",
        nargs="+",
        type=int,
        default=[16384, 32768],
        help="batch sizes to train at. Each side's best counts; the first serves the other cases",
    )
    add("--rounds", type=int, default=3, help="timed calls, or groups of four training steps")
    add("--steps", type=int, default=16, help="network calls for a sample; an eighth for the ODE")
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--together", action="store_true", help="for a GPU host with 16 cores and 64 GB")
    return parser.parse_args()


def jobs(args: argparse.Namespace, case: str) -> Iterator[Job]:
    """The case at each batch size that it is tried at."""
    size, trains = SIZES[args.size], case in ("train", "mdlm", "compiled")
    for tokens in args.tokens if trains else args.tokens[:1]:
        job = size | {"objective": "mdlm" if case == "mdlm" else "langflow"}
        job |= {"checkout": str(args.bd3lms if case == "mdlm" else args.langflow)}
        job |= {"rows": 1 if case == "sample-1" else max(tokens // size["length"], 1)}
        if case == "product":
            yield job | {"work": case, "warm_up": 2, "calls": 4 * args.rounds}
        elif trains:
            job |= {"work": "train", "warm_up": 2, "calls": 4 * args.rounds}
            yield job | {"compile": case == "compiled"}
        else:
            work, steps = (
                ("ode", max(args.steps // 8, 1)) if case == "ode" else ("sample", args.steps)
            )
            yield job | {"work": work, "steps": steps, "warm_up": 1, "calls": args.rounds}


class Worker:
    """A job's process. It sets itself up, and is timed when its turn comes."""

    def __init__(self, python: str, script: str, job: Job, **variables: str) -> None:
        self.script, self.job, self.folder = script, job, tempfile.TemporaryDirectory()
        # A compiled peer warms up before its turn too.
        shape = (job["rows"] * (2 * job["warm_up"] + job["calls"]), job["length"])
        data, self.log = f"{self.folder.name}/rows.npy", Path(self.folder.name, "log")
        np.save(data, np.random.default_rng(0).integers(job["vocabulary"], size=shape))
        command = [python, str(Path(__file__).with_name(script)), json.dumps(job | {"data": data})]
        # Our side tunes the allocator by itself, so the peer gets the same help.
        tuned = os.environ | variables | ({} if script == "ours.py" else allocator.VARIABLES)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, **pipes, stderr=log, text=True, env=tuned)

    def set_up(self) -> None:
        next((line for line in self.process.stdout if line.strip() == READY), None)

    def result(self) -> Job | None:
        """Its tokens a second and peak memory, or None if it fails, as when memory runs out."""
        job, (output, _) = self.job, self.process.communicate("\n")
        if self.process.returncode:
            cause = self.log.read_text()[-600:]
            print(f"{self.script} failed at {job['rows']} rows: {cause}", file=sys.stderr)
            return None
        result = json.loads(output.splitlines()[-1])
        # One step in four is self-conditioned, so training is timed in groups of four.
        groups = np.reshape(result["times"], (-1, 4 if job["work"] == "train" else 1)).mean(1)
        speed = job["rows"] * job["length"] / statistics.median(groups)
        return result | {"rows": job["rows"], "speed": speed}


def start_together(args: argparse.Namespace, cache: str) -> dict[tuple[str, str], list[Worker]]:
    """Every job's worker, set up and waiting, by its side and case."""
    shared = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    started = {("peer", case): list(workers(args, "peer", case)) for case in args.cases}
    own = dict.fromkeys(map(our_case, args.cases))
    # These only fill the cache. JAX's usual pool would keep the memory that tuning kernels takes.
    frugal = shared | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    once = [job | {"warm_up": 1, "calls": 0} for case in own for job in jobs(args, case)]
    filling = [Worker(sys.executable, "ours.py", job, **frugal) for job in once]
    for worker in filling:
        print(file=worker.process.stdin, flush=True)
    for worker in filling:
        worker.process.communicate()
    shared |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    started |= {("ours", case): list(workers(args, "ours", case, **shared)) for case in own}
    for worker in itertools.chain(*started.values()):
        worker.set_up()
    return started


def workers(args: argparse.Namespace, side: str, case: str, **variables: str) -> Iterator[Worker]:
    python, script = (sys.executable, "ours.py") if side == "ours" else (args.python, "pytorch.py")
    return (Worker(python, script, job, **variables) for job in jobs(args, case))


def our_case(case: str) -> str:
    """`torch.compile` changes only the peer."""
    return "train" if case == "compiled" else case


def row(case: str, ours: list[Job], peer: list[Job]) -> str:
    """Each side's best speed, and memory at the peer's best batch."""
    if not ours or not peer:
        return f"| {case} | not measured | | | | | |"
    fast, best = (max(side, key=lambda result: result["speed"]) for side in (ours, peer))
    same = min(ours, key=lambda result: abs(result["rows"] - best["rows"]))
    speeds = [f"{x['speed']:,.0f} ({x['rows']})" for x in (fast, best)]
    memory = [f"{x['peak_bytes'] / 2**30:.2f}" for x in (same, best)]
    ratios = fast["speed"] / best["speed"], same["peak_bytes"] / best["peak_bytes"]
    cells = [case, *speeds, f"{ratios[0]:.2f}×", *memory, f"{ratios[1]:.2f}×"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    args, began = parse(), time.monotonic()
    args.cases = [case for case in args.cases if case != "mdlm" or args.bd3lms]
    with tempfile.TemporaryDirectory() as cache:
        waiting = start_together(args, cache) if args.together else {}

        @functools.cache
        def results(side: str, case: str) -> list[Job]:
            started = waiting.get((side, case)) or workers(args, side, case)
            return [result for worker in started if (result := worker.result())]

        print(f"| {args.size} | Ours, tokens/s (rows) | Peer | Speed | Ours, GiB | Peer | Memory |")
        print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
        for case in args.cases:
            late = time.monotonic() - began > args.seconds
            sides = ([], []) if late else (results("ours", our_case(case)), results("peer", case))
            print(row(case, *sides), flush=True)
        for worker in itertools.chain(*waiting.values()):
            worker.process.kill()


if __name__ == "__main__":
    main()
