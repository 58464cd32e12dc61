import os

import pytest


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a stand-in first on the PATH. It is a few lines of bash."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    for name in ("PYTHON", "VENV", "EXTRAS", "CLUSTER", "RETRIES", "STALL_MINUTES", "SECRETS"):
        monkeypatch.delenv(f"LANGFLOW_JAX_{name}", raising=False)
    for name in ("HF_TOKEN", "WANDB_API_KEY", "WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def install(name, body):
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return install


@pytest.fixture
def awkward():
    """Arguments that careless quoting would change or run."""
    return ["sample", "--prompt", 'it\'s  a "b" $(touch owned) `x` $HOME; *\n{é}\\', "", "--"]


@pytest.fixture
def interpreter(program, tmp_path, monkeypatch):
    """Replaces Python by a script, and gives a function that reads the arguments it last got."""

    def install(body="exit 0"):
        keep = f"printf '%s\\0' \"$@\" >'{tmp_path}'/$$ && mv '{tmp_path}'/$$ '{tmp_path}/got'"
        monkeypatch.setenv("LANGFLOW_JAX_PYTHON", str(program("interpreter", f"{keep}\n{body}")))
        return lambda: (tmp_path / "got").read_text().split("\0")[:-1]

    return install
