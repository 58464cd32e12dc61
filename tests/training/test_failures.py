"""Hosts that die, hang, err or come late, as real processes on the loopback interface."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
from training import runs

from langflow_jax import api
from langflow_jax.errors import UserError
from langflow_jax.parallel import failures, heartbeat
from langflow_jax.training import restarts

SCENES = str(Path(__file__).with_name("on_failing_hosts.py"))
PROGRAM = ("-m", "langflow_jax")


@pytest.fixture
def hosts():
    """Starts one process of two for each dictionary of variables."""
    started = []

    def start(arguments, *variables):
        address = f"127.0.0.1:{runs.free_port()}"
        for index, own in enumerate(variables):
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=runs.environment() | {"LANGFLOW_JAX_CLUSTER": f"{address},{index},2"} | own,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            started.append(process)
        return started[-len(variables) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def ends(processes):
    """The statuses as a shell gives them, the outputs, and the errors."""
    outputs, errors = zip(*(each.communicate(timeout=240) for each in processes), strict=True)
    codes = (each.returncode for each in processes)
    return [code if code >= 0 else 128 - code for code in codes], outputs, errors


@pytest.mark.parametrize(
    "scene", ["peer_dies", pytest.param("peer_dies_behind_another_error", marks=pytest.mark.slow)]
)
def test_the_survivor_of_a_killed_peer_has_a_restartable_status(hosts, scene):
    # In the second scene, JAX's abort is slow to come, and the survivor must wait for it.
    patient = {"HEARTBEAT": "3" if scene == "peer_dies" else "15"}
    statuses, _, errors = ends(hosts([SCENES, scene], patient, patient))
    assert statuses == [failures.LOST, 137], errors
    assert ("Lost the connection" if scene == "peer_dies" else "Cannot write") in errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_mistake_on_one_host_gives_every_host_its_status(hosts, culprit):
    statuses, _, errors = ends(hosts([SCENES, "one_host_errs"], *[{"CULPRIT": str(culprit)}] * 2))
    assert statuses == [2, 2], errors
    assert f"Host {culprit} failed: UserError: This disk is full." in errors[1 - culprit]


@pytest.mark.slow
def test_a_mistake_after_the_other_host_is_done_causes_no_restart(hosts):
    scene = [SCENES, "one_host_errs_after_the_other_is_done"]
    statuses, _, errors = ends(hosts(scene, *[{"CULPRIT": "0", "HEARTBEAT": "100"}] * 2))
    assert statuses == [2, 0], errors


@pytest.mark.slow
def test_hosts_that_have_all_failed_do_not_wait_for_a_dead_peer(hosts):
    statuses, _, errors = ends(
        hosts([SCENES, "both_err_and_cannot_leave"], *[{"HEARTBEAT": "500"}] * 2)
    )
    assert statuses == [2, 2], errors


@pytest.mark.slow
def test_a_host_that_never_comes_is_waited_for_as_long_as_an_installation(hosts):
    late = {"LANGFLOW_JAX_STALL_MINUTES": "0.2"}
    statuses, _, errors = ends(hosts([SCENES, "one_host_errs"], late))
    assert statuses == [failures.NOT_STARTED], errors
    assert "did not join within 0.2 minutes" in errors[0]


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_slow_host_is_waited_for_and_only_a_shared_cache_is_used(hosts, tmp_path, shared):
    """The same relative path, in each host's own folder or in one."""
    folders = [tmp_path / ("shared" if shared else f"home{index}") for index in range(2)]
    script = "import os, runpy, sys; os.chdir(os.environ['HOME']); sys.argv.pop(0); "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    for folder in folders:
        folder.mkdir(exist_ok=True)
    variables = [
        {"HOME": str(folder), "JAX_COMPILATION_CACHE_DIR": "cache", "HEARTBEAT": "100"}
        for folder in folders
    ]
    statuses, outputs, errors = ends(hosts(["-c", script, SCENES, "one_host_is_slow"], *variables))
    assert statuses == [0, 0], errors
    assert list(map(json.loads, outputs)) == ["cache" if shared else None] * 2
    assert bool(list((folders[0] / "cache").iterdir())) == shared


@pytest.mark.slow
def test_training_and_sampling_are_progress(data, tmp_path, monkeypatch):
    beats = []
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(None))
    counts = []
    runs.train(tmp_path, data, after=lambda step: counts.append(len(beats)))
    assert len(set(counts)) == 6
    beats.clear()
    api.load(tmp_path).sample(3, steps=1, batch_size=1)
    assert len(beats) == 3


def test_restarts_end_once_they_stop_reaching_checkpoints(tmp_path):
    lost = jax.errors.JaxRuntimeError("UNAVAILABLE: a peer has gone")

    def start(error=lost, excused=False):
        with pytest.raises(Exception) as caught, restarts.counted(str(tmp_path), excused):
            raise error
        return caught.value is error

    assert [start() for _ in range(3)] == [True] * 3
    (tmp_path / "run.json").write_text('{"format_version": 2, "config": {}, "alphabet": {}}')
    (tmp_path / "checkpoints" / "10").mkdir(parents=True)
    assert [start(excused=True) for _ in range(9)] == [True] * 9
    assert [start() for _ in range(5)] == [True, True, True, False, True]
    assert [start(UserError("A typing mistake.")) for _ in range(9)] == [True] * 9
    assert not (tmp_path / "restarts.json").exists()


@pytest.mark.parametrize("workdir", ["new/run", "empty", "file"])
def test_counting_leaves_nothing_behind_a_refusal(tmp_path, workdir):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    with (
        pytest.raises(UserError, match="is a file" if workdir == "file" else "Refused"),
        restarts.counted(str(tmp_path / workdir)),
    ):
        raise UserError("Refused.")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]


@pytest.mark.slow
def test_json_from_two_hosts_parses(hosts, reference):
    command = ["sample", "--checkpoint", reference, "--num=2", "--steps=2", "--json"]
    statuses, outputs, errors = ends(hosts([*PROGRAM, *command], {}, {}))
    assert statuses == [0, 0], errors
    assert [len(json.loads(line)["tokens"]) for line in outputs[0].splitlines()] == [16, 16]
    assert outputs[1] == ""


@pytest.mark.slow
def test_a_trainer_that_hangs_ends_both_hosts_and_is_resumed(hosts, data, tmp_path):
    """The first host's records go to a pipe that nobody reads, as to a disk that has hung."""
    command = runs.arguments(tmp_path, data, objective="ar", train__steps=10**6, train__keep=1)
    limit = {"LANGFLOW_JAX_STALL_MINUTES": "0.75"}
    processes, deadline = hosts([*PROGRAM, *command], limit, limit), time.monotonic() + 200
    while not (saved := runs.Workdir(tmp_path).steps()):
        assert time.monotonic() < deadline
        assert processes[0].poll() is None, ends(processes)
        time.sleep(0.1)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pipe").replace(metrics := tmp_path / "metrics.jsonl")

    statuses, _, errors = ends(processes)
    assert statuses == [128 + signal.SIGALRM, failures.LOST], errors
    assert "training/logs.py" in errors[0]
    assert json.loads((tmp_path / "restarts.json").read_text()) == {"step": 0, "starts": 1}

    metrics.unlink()
    last = runs.Workdir(tmp_path).steps()[-1]
    command = runs.arguments(tmp_path, data, objective="ar", train__steps=last + 2, train__keep=1)
    statuses, _, errors = ends(hosts([*PROGRAM, *command], limit, limit))
    assert statuses == [0, 0], errors
    assert last >= saved[-1]
    assert f"from step {last}." in errors[0]
    assert not (tmp_path / "restarts.json").exists()
