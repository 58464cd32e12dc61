"""Several hosts running one command: joining them, and making them agree.

Hosts agree through JAX's coordination service, not through the devices. That compiles nothing,
does not wait for a running step, and fails instead of hanging when a host has died.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from langflow_jax.errors import UserError, require
from langflow_jax.parallel import heartbeat

log = logging.getLogger(__name__)

Value = TypeVar("Value")

DETECTED = {"tpu": "gcetpu", "gke": "gketpu", "slurm": "slurm"}
"""The clusters that describe themselves, and JAX's name for each."""
PATIENCE_MS = 24 * 3600 * 1000
"""How long to wait for a host that is alive but busy, perhaps preparing a corpus."""
JOIN_SECONDS = 1800
"""How long to wait for a host that has not joined, perhaps because it is still installing."""
HEARTBEAT_SECONDS = 100
"""How long a host may be silent before JAX takes it for dead and aborts the others."""

_rounds = itertools.count()
_index = [0]


def start(cluster: str, seconds: float = JOIN_SECONDS) -> None:
    """Joins the other hosts, within `seconds`. Call it before anything uses a device.

    `cluster` is `tpu`, `gke`, `slurm`, or `HOST:PORT,INDEX,COUNT`: the address of process 0, this
    process's number and the number of processes. Only `tpu` and `gke` may ask a metadata server.
    """
    given = re.fullmatch(r"([^,]+:\d+),(\d+),(\d+)", cluster)
    require(
        cluster in DETECTED or (given and int(given[2]) < int(given[3])),
        f"LANGFLOW_JAX_CLUSTER is {cluster!r}. Use {', '.join(DETECTED)}, or HOST:PORT,INDEX,COUNT "
        "with INDEX below COUNT.",
    )
    # That service would take SIGTERM for itself, and only `train` has a use for the notice.
    jax.config.update("jax_enable_preemption_service", False)
    # A compiled program records the stack that traced it. That differs if hosts have the code in
    # different folders, or if only some find the program in their cache. They would then take one
    # program for two, and wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    limits: dict[str, Any] = {
        "initialization_timeout": int(seconds),
        "heartbeat_timeout_seconds": HEARTBEAT_SECONDS,
    }
    if given:
        address, index, hosts = given[1], int(given[2]), int(given[3])
        local = address.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            address,
            hosts,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if local else None,
            **limits,
        )
    else:
        try:
            jax.distributed.initialize(cluster_detection_method=DETECTED[cluster], **limits)
        except ValueError as error:
            raise UserError(
                f"LANGFLOW_JAX_CLUSTER is {cluster}, but this machine is in no such cluster "
                f"({error}) Unset it to use this machine alone."
            ) from error
    _index[0] = int(given[2]) if given else int(os.environ.get("SLURM_PROCID", 0))
    _share_compiled_programs()


def _share_compiled_programs() -> None:
    """Turns the compilation cache off, unless it is one folder that every host sees.

    Only process 0 writes to it. With a cache of its own, it would skip a compilation that the
    others begin, and on GPUs they would wait for ever for its share of the autotuning.
    """
    folder = jax.config.values["jax_compilation_cache_dir"] or ""
    if "://" in folder:  # XLA cannot open a bucket
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    paths = set(gather(folder))
    if paths == {""} or (len(paths) == 1 and ("://" in folder or _seen_by_all(Path(folder)))):
        return
    jax.config.update("jax_compilation_cache_dir", None)
    if number() == 0:
        log.info(
            "Compiled programs are not kept, since the hosts share no cache. To keep them, set "
            "JAX_COMPILATION_CACHE_DIR to a shared folder or a bucket."
        )


def _seen_by_all(folder: Path) -> bool:
    """Whether a file that process 0 puts there appears on every host."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    if number() == 0:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
    name = gather(probe.name)[0]
    seen = all(gather(os.access(folder / name, os.F_OK)))
    with contextlib.suppress(OSError):
        probe.unlink()
    return seen


def service() -> Any:
    """The client of JAX's coordination service, or None outside a job of several hosts."""
    if not jax.distributed.is_initialized():
        return None
    from orbax.checkpoint import multihost

    return multihost.get_jax_distributed_client()


@functools.cache
def _roll_call() -> tuple[int, int]:
    """Numbers the hosts. JAX's own numbers would need the devices, whose start may hang."""
    client = service()
    name = f"{_index[0]:08}-{socket.gethostname()}-{uuid.uuid4().hex}"
    client.key_value_set(f"langflow_jax_hosts/{name}", name)
    with heartbeat.waiting():
        client.wait_at_barrier("langflow_jax_hosts", PATIENCE_MS)
    names = sorted(name for _, name in client.key_value_dir_get("langflow_jax_hosts/"))
    return names.index(name), len(names)


def number() -> int:
    """This host's number: the INDEX that it was given, or else its place among the host names."""
    return _roll_call()[0] if service() else 0


def count() -> int:
    """The number of hosts in that service."""
    return _roll_call()[1] if service() else 1


def is_first() -> bool:
    """Whether this is the host that writes logs and results."""
    return jax.process_index() == 0


def gather(value: Value | None) -> list[Value]:
    """Every host's value, by `number`, without the Nones. Values travel as JSON."""
    if not (client := service()) or count() == 1:
        require(
            client or jax.process_count() == 1,
            "This job has several hosts. Set LANGFLOW_JAX_CLUSTER, so that they can meet.",
        )
        return [] if value is None else [value]
    folder = f"langflow_jax/{next(_rounds)}/"
    if value is not None:
        client.key_value_set(f"{folder}{number():08}", json.dumps(value))
    with heartbeat.waiting():
        client.wait_at_barrier("langflow_jax", PATIENCE_MS)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raises on every host the `UserError` or `OSError` that any of them meets in the block."""
    try:
        yield
    except (UserError, OSError) as error:
        gather(str(error))
        raise
    messages: list[str] = gather(None)
    if messages:
        raise UserError(messages[0])


def on_first(function: Callable[[], Value]) -> Value:
    """Calls the function on the first host, and gives all hosts its result or its error."""
    with together():
        result = [function()] if is_first() else None
    return gather(result)[0][0]
