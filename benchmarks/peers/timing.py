"""How both sides of `compare.py` are timed. It needs only the standard library."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

READY = "ready"


def wait_for_turn() -> None:
    """Tells `compare.py` that the job is set up, and waits until the device is its alone."""
    print(READY, flush=True)
    sys.stdin.readline()


def time_calls(call: Callable[[int], Any], job: dict[str, Any]) -> list[float]:
    """Seconds for each call after the warm-up. `call(number)` must wait for its device."""
    times = []
    for number in range(job["warm_up"] + job["calls"]):
        start = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - start)
    return times[job["warm_up"] :]


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
