"""Ends a run that is restarted again and again without ever reaching a new checkpoint.

The count is kept in the workdir, since on some clusters nothing else outlives a restart.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from langflow_jax import distributed
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.io.workdir import Workdir
from langflow_jax.parallel import failures

ATTEMPTS = 4
"""Starts from one checkpoint that may end in a stall, a crash or a lost host."""


@contextlib.contextmanager
def counted(path: str, excused: bool = False) -> Iterator[None]:
    """Counts this start, and takes the count back if the command ends in an orderly way.

    A start is `excused` if the launcher knows that the one before it was preempted. This uses no
    device, since starting the devices may be what hangs.
    """
    workdir, absent = Workdir(path), []
    with distributed.together():
        if keeper := distributed.number() == 0:
            workdir.require_ours()
            absent = _absent_folders(workdir)
            _count(workdir, excused)
    orderly = True
    try:
        yield
    except Exception as error:
        orderly = not failures.is_connection_fault(error)
        raise
    finally:
        if keeper and orderly:
            workdir.restarts.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # they are empty only if the command was refused
                for folder in absent:
                    folder.rmdir()


def _absent_folders(workdir: Workdir) -> list[Path]:
    """Those that counting will make on a disk, the innermost first."""
    if storage.is_remote(workdir.path):
        return []
    path = Path(workdir.path)
    return [folder for folder in (path, *path.parents) if not folder.exists()]


def _count(workdir: Workdir, excused: bool) -> None:
    file, step = workdir.restarts, max(workdir.steps(), default=0)
    earlier = storage.read_json(file) if file.exists() else {}
    failed = max(earlier.get("starts", 0) - excused, 0) if earlier.get("step") == step else 0
    if failed >= ATTEMPTS:
        file.unlink()
        raise UserError(
            f"{workdir.path} was started {failed} times from step {step} and never reached another "
            "checkpoint. The logs show where it stopped. If that stage is only slow, raise "
            "LANGFLOW_JAX_STALL_MINUTES. Then run the same command again."
        )
    with storage.writing(workdir.path):
        workdir.path.mkdir(parents=True, exist_ok=True)
        storage.write_json(file, {"step": step, "starts": failed + 1})
