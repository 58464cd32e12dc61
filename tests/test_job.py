"""The stall timer, in real processes, and a job's other settings."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pyarrow.parquet
import pytest

from langflow_jax.cli import job
from langflow_jax.data import DataConfig, labels, preparation, prepare, sources
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.parallel import heartbeat

ROOT = Path(__file__).parents[1]
PRELUDE = """
import ctypes, time
from langflow_jax.parallel import heartbeat
heartbeat.arm(0.5)
"""


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("ctypes.PyDLL(None).sleep(30)", id="holding the GIL"),
        pytest.param(
            "for _ in range(1000):\n  with heartbeat.waiting(): time.sleep(0.02)", id="polling"
        ),
    ],
)
def test_a_stall_ends_the_process_and_shows_where(body):
    indented = body.replace("\n", "\n  ")
    done = python(f"{PRELUDE}\ndef stuck():\n  {indented}\nstuck()")
    assert done.returncode == -signal.SIGALRM
    assert " in stuck" in done.stderr


def test_progress_and_a_long_wait_are_no_stall():
    done = python(
        f"{PRELUDE}heartbeat.BRIEF_SECONDS = 0.05\n"
        "for _ in range(35): time.sleep(0.02); heartbeat.beat()\n"
        "with heartbeat.waiting(), heartbeat.waiting(): time.sleep(0.7)"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_nothing_is_armed_unless_asked_for():
    with job.running("runs/none"), heartbeat.waiting():
        heartbeat.beat()
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.fixture
def beats(monkeypatch):
    beats = []
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(None))
    return beats


def test_copying_and_preparing_are_progress(beats, tmp_path):
    (tmp_path / "large").write_bytes(content := os.urandom(1 << 24) + b"more")
    storage.copy(tmp_path / "large", tmp_path / "copy")
    assert (len(beats), (tmp_path / "copy").read_bytes() == content) == (2, True)
    (tmp_path / "a.txt").write_text("".join(f"Line {n}.\n" for n in range(200)))
    prepare([str(tmp_path / "a.txt")], DataConfig(document="line"), tmp_path / "out")
    assert len(beats) == 202


def test_each_file_from_the_hub_is_progress(beats, tmp_path, monkeypatch):
    """OpenWebText is downloaded whole, to count its documents, before any passage is read."""
    files = [SimpleNamespace(rfilename=f"default/train/{n}.parquet") for n in range(3)]
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"]}), part := tmp_path / "a.parquet")
    info, seen = SimpleNamespace(sha="0", siblings=files), []
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_, **__: seen.append(len(beats)) or part
    )
    assert sources.open_source("hf:a/b", DataConfig()).count() == 6
    assert len(set(seen)) == 3


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_records_that_are_only_counted_skipped_or_labelled_are_progress(beats, tmp_path, suffix):
    records, file = [{"text": "a", "kind": n % 2} for n in range(50)], tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    else:
        file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    source = sources.open_source(str(file), config := DataConfig(label="kind"))
    for work in (lambda: list(source.read()), lambda: labels.classes(source, config)):
        beats.clear()
        work()
        assert len(beats) >= 50


def test_waiting_for_another_task_to_prepare_is_no_stall(tmp_path, monkeypatch):
    timers, locked, waits = [], storage.locked, threading.Event()

    def setitimer(_, seconds):
        timers.append(seconds)
        waits.set()
        return 9, 0

    monkeypatch.setattr(heartbeat, "_limit", 1000.0)
    monkeypatch.setattr(signal, "setitimer", setitimer)
    monkeypatch.setattr(preparation, "_claim", lambda *_: 1 / 0)
    (tmp_path / "a.txt").write_text("Text.\n")
    seen = []

    def hold(held):
        with locked(tmp_path / "out"):
            held.set()
            waits.wait(30)
            seen.extend(timers)

    (holder := threading.Thread(target=hold, args=[held := threading.Event()])).start()
    held.wait()
    with pytest.raises(ZeroDivisionError):
        prepare([str(tmp_path / "a.txt")], DataConfig(), tmp_path / "out")
    holder.join()
    assert seen == [0]
    assert 8 <= timers[-1] < 9


@pytest.mark.parametrize("minutes", ["soon", "-1", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, minutes):
    monkeypatch.setenv("LANGFLOW_JAX_STALL_MINUTES", minutes)
    with pytest.raises(UserError, match="Give a number of minutes"), job.running(None):
        pass


def test_secrets_come_from_a_file_and_are_never_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"LANGFLOW_JAX_SECRETS": str(file := tmp_path / "keys")})
    with pytest.raises(UserError, match="Cannot read LANGFLOW_JAX_SECRETS"), job.running(None):
        pass
    file.write_text('# Mine\nHF_TOKEN=a=b\r\n\nWANDB_API_KEY="c"\n')
    with job.running(None):
        assert (os.environ["HF_TOKEN"], os.environ["WANDB_API_KEY"]) == ("a=b", "c")
    file.write_text("a-secret")
    with pytest.raises(UserError, match="Line 1 of") as caught, job.running(None):
        pass
    assert "a-secret" not in str(caught.value)


def test_xla_is_not_sent_to_a_bucket_for_its_autotuning():
    """This only builds the options, so the bucket is never opened."""
    code = """
from langflow_jax.cli import main
main._set_up()
from jax._src import compiler
options = compiler.get_compile_options(1, 1)  # Its parts are freed with it, so it needs a name.
print(repr(options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir))
"""
    done = python(code, JAX_COMPILATION_CACHE_DIR="gs://b/run/compiled")
    assert done.stdout == "''\n", done.stderr
