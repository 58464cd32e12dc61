"""Keeps every test on the CPU, off the network's metadata services and out of the user's cache."""

import gc
import os
import sys
from pathlib import Path

import pytest

os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")


def pytest_configure(config):
    """The quick tests mostly compile, so LLVM hurries there. Later stages compile as users do."""
    if config.option.markexpr == "not slow" and "accelerators" not in str(config.args):
        hurry = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
        os.environ.setdefault("XLA_FLAGS", hurry)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LANGFLOW_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program keeps many memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        sys.modules["jax"].clear_caches()
        gc.collect()
