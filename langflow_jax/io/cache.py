"""Where work that can be redone is kept: corpora prepared on the fly and compiled programs."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`$LANGFLOW_JAX_CACHE`, or `langflow-jax` in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LANGFLOW_JAX_CACHE") or home / "langflow-jax")


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache. Call it before JAX is imported."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX would tell XLA to keep its GPU autotuning there too, but XLA cannot open a bucket.
    if "://" in folder:
        os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
