"""Run twice at once by `test_hosts.py`. Each host prints what it saw, as JSON."""

import json
import resource
import signal
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

from training import runs

from langflow_jax import api, distributed
from langflow_jax.cli.main import main
from langflow_jax.errors import UserError
from langflow_jax.io.workdir import Workdir
from langflow_jax.training.lock import Lock
from langflow_jax.training.trainer import OVERDUE, Trainer

EVALUATED = {"eval__tokens": 64, "eval__samples": 2, "eval__sample_steps": 2, "eval__every": 6}


def ending(workdir, data, **changes):
    try:
        runs.train(workdir, data, mesh__fsdp=2, **changes)
    except (UserError, SystemExit) as error:
        return str(error)


def results(workdir):
    model = api.load(workdir)
    samples = [sample.tokens for sample in model.sample(3, steps=2)]
    return {"samples": samples, "nll": model.score(estimator="sde", steps=2).nll}


def scenes(folder, data):
    """Only the second host is ever signalled, late by its clock, or short of space."""
    run, second, seen = folder / "run", not distributed.is_first(), {}

    with closing(Lock(Workdir(run).path)) as lock:
        distributed.on_first(lock.acquire)
        seen["locked"] = ending(run, data)

    def preempt(step):
        if second and step == 5:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(
        Trainer, "_overdue", lambda t: OVERDUE if second and t.step == 3 else None
    ):
        seen["preempted"] = ending(run, data, after=preempt, train__checkpoint_every=0)
    seen["saved"] = Workdir(run).steps()
    seen["unequal"] = ending(run, data, train__steps=7 + second)
    ending(run, data, **EVALUATED)
    seen |= results(run)

    def fill(step):
        if second:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    seen["full"] = ending(run, data, after=fill, train__steps=8, train__keep=1)
    print(json.dumps(seen), flush=True)
    raise UserError("The end.")


if __name__ == "__main__":
    with mock.patch("langflow_jax.cli.train.run", lambda _: scenes(Path(sys.argv[1]), sys.argv[2])):
        main(["train", "--config", "", "--workdir", ""])
