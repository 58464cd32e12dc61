"""Run twice at once by `test_failures.py`, with the name of a scene in place of a command."""

import json
import os
import signal
import sys
import threading
import time
from unittest import mock

from langflow_jax.cli import main

main._set_up()  # before JAX is imported, as in the real program

import jax  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402

from langflow_jax import distributed  # noqa: E402
from langflow_jax.errors import require  # noqa: E402
from langflow_jax.io import storage  # noqa: E402
from langflow_jax.parallel import failures, heartbeat  # noqa: E402


def meet_on_the_devices():
    multihost_utils.process_allgather(1)


def peer_dies():
    meet_on_the_devices()
    if distributed.number() == 1:
        time.sleep(0.2)
        signal.raise_signal(signal.SIGKILL)
    time.sleep(0.5)
    meet_on_the_devices()


def peer_dies_behind_another_error():
    """As when orbax fails at a save."""
    distributed.gather(None)
    if distributed.number() == 1:
        time.sleep(0.2)
        signal.raise_signal(signal.SIGKILL)
    time.sleep(0.5)
    with storage.writing("the checkpoint"):
        raise ValueError("A peer did not write its part")


def one_host_errs():
    require(distributed.number() != int(os.environ["CULPRIT"]), "This disk is full.")
    distributed.gather(None)


def one_host_errs_after_the_other_is_done():
    require(distributed.number() != int(os.environ["CULPRIT"]), "This disk is full.")


def both_err_and_cannot_leave():
    """As after a failed save, for which orbax leaves a thread waiting."""
    threading.Thread(target=time.sleep, args=[600]).start()
    require(False, "This disk is full.")


def one_host_is_slow():
    """The first waits for longer than the limit, while the second makes progress."""
    heartbeat.BRIEF_SECONDS = 0.1
    heartbeat.arm(1)
    for _ in range(30 * distributed.number()):
        time.sleep(0.05)
        heartbeat.beat()
    distributed.gather(None)
    heartbeat.arm(60)
    meet_on_the_devices()
    print(json.dumps(jax.config.jax_compilation_cache_dir))


if __name__ == "__main__":
    distributed.HEARTBEAT_SECONDS = int(os.environ.get("HEARTBEAT", 3))
    failures.LISTEN_SECONDS = 0.2
    with mock.patch("langflow_jax.cli.sample.run", lambda _: globals()[sys.argv[1]]()):
        main.main(["sample", "--checkpoint", ""])
