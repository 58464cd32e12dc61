"""The lease and the logs on `gs://`, with a bucket that is a dictionary in this process."""

import json
import time

import pytest
from etils import epath
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

from langflow_jax.config import load_config
from langflow_jax.errors import UserError
from langflow_jax.io import checkpointing
from langflow_jax.io.workdir import Workdir
from langflow_jax.training import lock
from langflow_jax.training.lock import Lock
from langflow_jax.training.logs import Logs, read_records

RUN = epath.Path("gs://bucket/run")


class Bucket(MemoryFileSystem):
    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **options):
        assert "a" not in mode, "An object cannot be appended to."
        return super()._open(path, mode, **options)


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    files = Bucket()
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: files)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)
    return files


def acquired(folder):
    held = Lock(folder)
    held.acquire()
    return held


def test_a_live_lease_refuses_and_a_released_one_does_not():
    first = acquired(RUN)
    with pytest.raises(UserError, match="Another trainer"):
        acquired(RUN)
    first.check()
    first.close()
    acquired(RUN).close()
    assert not (RUN / ".lock").exists()


def test_a_lease_that_is_not_renewed_lapses():
    (RUN / ".lock").write_text(json.dumps({"holder": "killed", "renewed": (then := time.time())}))
    acquired(RUN).close()
    assert time.time() - then > 6 * lock.RENEWAL_SECONDS


def test_a_trainer_that_lost_its_lease_stops_and_leaves_it():
    stalled = acquired(RUN)
    while not stalled.lease.lost:
        (RUN / ".lock").write_text(json.dumps({"holder": "other", "renewed": time.time()}))
        time.sleep(0.03)
    with pytest.raises(UserError, match="Another trainer"):
        stalled.check()
    stalled.close()
    assert "other" in (RUN / ".lock").read_text()


def test_a_disk_without_locks_gets_a_lease(tmp_path, monkeypatch):
    def unsupported(file, operation):
        raise OSError("No locks available")

    monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    first = acquired(epath.Path(tmp_path))
    with pytest.raises(UserError, match="Another trainer"):
        acquired(epath.Path(tmp_path))
    first.close()


def test_logs_reach_the_bucket_and_each_step_stands_once():
    workdir, config = Workdir(RUN), load_config("text8")
    for start, end in [(0, 3), (2, 4)]:
        logs = Logs(workdir, config, start)
        for step in range(start + 1, end + 1):
            logs.write({"step": step, "loss": start, "tokens_per_second": 1})
        logs.flush()
        assert read_records(workdir.metrics)[-1]["step"] == end
        logs.close()
    records = read_records(workdir.metrics)
    assert [(r["step"], r["loss"]) for r in records] == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert len(list(workdir.tensorboard.iterdir())) == 2


def test_only_committed_checkpoints_count_and_the_rest_are_swept():
    folder = RUN / "checkpoints"
    for name in ("2/weights", f"2/{checkpointing.COMMITTED}", "4/weights"):
        (folder / name).write_text("")
    assert checkpointing.saved_steps(folder) == [2]
    checkpointing.Saver(folder, keep=1).close()
    assert [path.name for path in folder.iterdir()] == ["2"]


def test_an_old_checkpoint_stops_counting_before_orbax_deletes_it():
    folder = RUN / "checkpoints"
    for step in (2, 4, 6):
        (folder / str(step) / checkpointing.COMMITTED).write_text("")
    (saver := checkpointing.Saver(folder, keep=1)).kept.add(2)
    saver._uncommit()
    assert checkpointing.saved_steps(folder) == [2, 6]
