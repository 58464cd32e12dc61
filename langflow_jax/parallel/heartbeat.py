"""Ends a process that has stopped making progress, so that its launcher can start it again.

The timer is the kernel's, and its signal is handled in C. It therefore works whatever the process
is stuck in, even with the GIL held. Nothing here has any effect until `arm` is called.
"""

import contextlib
import faulthandler
import math
import signal
import time
from collections.abc import Iterator

BRIEF_SECONDS = 1.0
"""So much of every wait counts as time without progress, or a polling loop could never stall."""

_limit = 0.0
_beaten_at = -math.inf


def arm(seconds: float) -> None:
    """From now on, so long without a `beat` prints every thread's stack and gives status 142."""
    global _limit
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, file=2, all_threads=True, chain=True)
    _limit = seconds
    signal.setitimer(signal.ITIMER_REAL, seconds)


def beat() -> None:
    """Reports progress. It is cheap enough to call for every line of a corpus."""
    global _beaten_at
    if _limit and (now := time.monotonic()) - _beaten_at > _limit / 1000:
        _beaten_at = now
        signal.setitimer(signal.ITIMER_REAL, _limit)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Stops the clock during a wait for another process, which has a timer of its own."""
    left = signal.setitimer(signal.ITIMER_REAL, 0)[0] if _limit else 0.0
    if not left:  # not armed, or stopped already
        yield
        return
    began = time.monotonic()
    try:
        yield
    finally:
        left -= min(time.monotonic() - began, BRIEF_SECONDS)
        if left < 1e-3:
            signal.raise_signal(signal.SIGALRM)
        signal.setitimer(signal.ITIMER_REAL, left)
