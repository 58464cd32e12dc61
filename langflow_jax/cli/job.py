"""A command as a launcher's job: its secrets, its other hosts, and how it fails.

But for plugins, all of it is asked for by environment variables, which launchers set.
"""

import contextlib
import logging
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from langflow_jax import plugins
from langflow_jax.errors import UserError, require
from langflow_jax.parallel import heartbeat

log = logging.getLogger(__name__)


@contextlib.contextmanager
def running(workdir: str | None, plugin_names: Sequence[str] = ()) -> Iterator[None]:
    """Surrounds a command. `workdir` is the run's folder, if the command trains."""
    if seconds := _stall_seconds():
        heartbeat.arm(seconds)
        log.info(
            "After %g minutes without progress, this process prints its stacks and ends with "
            "status 142.",
            seconds / 60,
        )
    if path := os.environ.get("LANGFLOW_JAX_SECRETS"):
        os.environ.update(_read_secrets(path))
    with contextlib.ExitStack() as stack:
        if cluster := os.environ.get("LANGFLOW_JAX_CLUSTER"):
            stack.enter_context(_joined(cluster, seconds))
        if seconds and workdir:
            from langflow_jax.training import restarts

            excused = bool(os.environ.get("LANGFLOW_JAX_PREEMPTED"))
            stack.enter_context(restarts.counted(workdir, excused))
        _load_on_every_host(plugin_names) if cluster else plugins.load(plugin_names)
        yield


def _load_on_every_host(plugin_names: Sequence[str]) -> None:
    """Hosts that ran different programs would wait for each other, or mix their results."""
    from langflow_jax import distributed

    with distributed.together():
        plugins.load(plugin_names)
        plugins.known("objective")
    require(
        len(set(distributed.gather(plugins.fingerprint()))) == 1,
        "The hosts have different plugins. Give each the same files.",
    )


def _stall_seconds() -> float:
    text = os.environ.get("LANGFLOW_JAX_STALL_MINUTES") or "0"
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    require(
        0 <= minutes < 1e6,
        f"LANGFLOW_JAX_STALL_MINUTES is {text!r}. Give a number of minutes, or 0 for no limit.",
    )
    return 60 * minutes


def _read_secrets(path: str) -> dict[str, str]:
    """The `NAME=VALUE` lines of a file, which may be in a bucket. No message quotes them."""
    from langflow_jax.io import storage

    try:
        text = storage.as_path(path).read_bytes().decode(errors="replace")
    except Exception as error:  # a bucket's client has errors of its own
        raise UserError(
            f"Cannot read LANGFLOW_JAX_SECRETS={path} ({type(error).__name__}). Check the path, "
            "and that this machine's account may read it."
        ) from None
    secrets = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            if not (match := re.fullmatch(r"([A-Za-z_]\w*)=([\"']?)([^\0]*)\2", line)):
                raise UserError(f"Line {number} of {path} is not NAME=VALUE. Correct it.")
            secrets[match[1]] = match[3]
    return secrets


@contextlib.contextmanager
def _joined(cluster: str, stall_seconds: float) -> Iterator[None]:
    from langflow_jax import distributed
    from langflow_jax.parallel import failures

    # A host may take that long to install, and ends the job itself if it takes longer.
    patience = stall_seconds or distributed.JOIN_SECONDS
    with heartbeat.waiting(), failures.joining(patience):
        distributed.start(cluster, patience + 60)
    _reserve_stdout()
    failures.listen()
    try:
        yield
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if failures.leaving.is_set():
            threading.Event().wait()  # The thread that has heard why ends the process.
        if not failures.is_connection_fault(error):
            failures.exit_soon(2 if isinstance(error, UserError | OSError) else 1, error)
            raise
        failures.exit_soon(failures.LOST, error)
        traceback.print_exc()
        log.error("Lost the connection to another host. The same command resumes the work.")
        raise SystemExit(failures.LOST) from None


def _reserve_stdout() -> None:
    """Keeps standard output for results. What Gloo and NCCL print there goes to standard error."""
    old = sys.__stdout__
    if old and sys.stdout is old:  # or else a caller is capturing the results already
        old.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", 1, encoding=old.encoding, errors=old.errors)
        os.dup2(2, 1)
