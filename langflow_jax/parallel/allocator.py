"""Makes glibc keep a small program's working memory from one call to the next.

XLA frees that memory after every call on a CPU, and glibc returns it to the kernel. Faulting it in
again takes a third of the quick start's step. Beyond 64 MiB glibc cannot keep it for a thread.
"""

import ctypes
import functools
import os
import platform

HEAP_BYTES = 2**26
TUNING = {"MMAP_THRESHOLD": (-3, HEAP_BYTES), "TOP_PAD": (-2, HEAP_BYTES)}
TUNING |= {"TRIM_THRESHOLD": (-1, 4 * HEAP_BYTES)}
"""Each parameter's number for `mallopt`, and its value."""
VARIABLES = {f"MALLOC_{name}_": str(value) for name, (_, value) in TUNING.items()}
"""The same, for another program's environment."""


@functools.cache
def keep_freed_memory() -> None:
    """Tunes this process's allocator, unless it is not glibc's or the user has tuned it."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    for parameter, value in TUNING.values():
        # Releases before 2.35 refuse the first, without which the others would do harm.
        if not ctypes.CDLL(None).mallopt(parameter, value):
            return
