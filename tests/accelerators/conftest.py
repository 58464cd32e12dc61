"""These tests need the `h100` extra and a process of their own: `pytest tests/accelerators`."""

import jax
import pytest
from deviceless import cuda


@pytest.fixture(scope="session", autouse=True)
def compiler():
    cuda.start()


@pytest.fixture(autouse=True)
def no_traces_of_another_device():
    jax.clear_caches()
