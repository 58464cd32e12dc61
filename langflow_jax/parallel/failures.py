"""How a job of several hosts fails: soon, on every host, and with a status that tells the cause.

Launchers restart a job whose status is above 128, as after a signal, and no other. Left alone, JAX
gets both cases wrong. A host that outlives a dead peer may see an ordinary exception and exit with
1. And when one host exits for a user's mistake, JAX aborts the others, with 134.
"""

import atexit
import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from langflow_jax import distributed

LOST = 134
"""The status of a host that has lost a peer. It is also that of JAX's own abort."""
NOT_STARTED = 75
"""The status of a host whose peers never came. `launch/environment.sh` uses it too."""
LISTEN_SECONDS = 2.0
"""How often a host asks whether another has failed."""

leaving = threading.Event()
"""Set once this host has heard of a failure, after which its own errors are only consequences."""

_disconnected = threading.Event()
_callers: list[threading.Thread] = []
"""Threads that call the service. One that is in a call when Python finalises aborts the process."""

_FAILED, _VERDICT = "langflow_jax_failed/", "langflow_jax_verdict"
_GONE = (jax.errors.JaxRuntimeError, AttributeError)
"""What a call to the coordination service raises once the job is over."""
_RUNTIME = re.compile(r"(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS): ")
_COLLECTIVE = re.compile(r"[A-Z_]+: .*\b(Gloo|NCCL)\b")


def is_connection_fault(error: BaseException | None) -> bool:
    """Whether the runtime has lost touch with a host or a device, however that was reported."""
    while error is not None:
        if isinstance(error, jax.errors.JaxRuntimeError) and _RUNTIME.match(str(error)):
            return True
        if _COLLECTIVE.match(str(error)):  # a jitted function's fast path raises it as ValueError
            return True
        error = error.__cause__
    return False


@contextlib.contextmanager
def joining(seconds: float) -> Iterator[None]:
    """Bounds the wait for the other hosts. JAX's own limit would abort, and so look restartable."""
    message = f"The other hosts did not join within {seconds / 60:g} minutes. See their logs."
    timer = threading.Timer(seconds, _exit, [NOT_STARTED, message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def exit_soon(status: int, error: BaseException) -> None:
    """Ends every host with this status, unless they leave by themselves or one proves to be dead.

    Hosts that have all failed get a few seconds to leave. Otherwise this one waits for as long as
    JAX takes to miss a dead peer, which may be the real cause. JAX then aborts, with `LOST`.
    """
    message = f"Host {distributed.number()} failed: {type(error).__name__}: {error}"

    def announce() -> None:
        deadline = time.monotonic() + 1.2 * distributed.HEARTBEAT_SECONDS
        with contextlib.suppress(*_GONE):  # or another host has announced its failure first
            distributed.service().key_value_set(f"{_FAILED}{distributed.number()}", "")
            while time.monotonic() < deadline:
                _disconnected.wait(2 * LISTEN_SECONDS)
                if len(distributed.service().key_value_dir_get(_FAILED)) == distributed.count():
                    break
            distributed.service().key_value_set(_VERDICT, json.dumps([status, message[:2000]]))

    _start(announce)


def _start(caller: Callable[[], None]) -> None:
    _callers.append(thread := threading.Thread(target=caller, daemon=True))
    thread.start()


def listen() -> None:
    """Makes this host leave when any, itself included, announces a failure.

    Hosts disconnect together first, since the exit of the one that runs the coordination service
    would abort the others. The threads start now: Python may start none once it is exiting.
    """
    one_at_a_time = threading.Lock()

    def disconnect() -> None:
        with one_at_a_time, contextlib.suppress(*_GONE):  # JAX aborts on two calls at once
            jax.distributed.shutdown()
        _disconnected.set()

    def poll() -> None:
        while not _disconnected.wait(LISTEN_SECONDS):
            with contextlib.suppress(*_GONE):  # none has, or the job is over
                status, message = json.loads(distributed.service().key_value_try_get(_VERDICT))
                leaving.set()
                _disconnected.wait(6 * LISTEN_SECONDS)
                _exit(status, message)

    def follow() -> None:
        leaving.wait()
        time.sleep(2 * LISTEN_SECONDS)  # so that the others hear too
        disconnect()

    def finish() -> None:
        disconnect()
        for thread in _callers:
            thread.join(10 * LISTEN_SECONDS)

    _start(poll)
    threading.Thread(target=follow, daemon=True).start()
    atexit.register(finish)  # Handlers run last to first, so JAX's own finds nothing to do.


def _exit(status: int, message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="replace"))
    os._exit(status)
