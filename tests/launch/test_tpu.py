"""`launch/tpu.py` against a stand-in gcloud, whose workers are real local processes."""

import argparse
import contextlib
import http.server
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from training import runs

from langflow_jax.io.workdir import Workdir

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="TPU workers are Linux machines")

STAND_IN = Path(__file__).with_name("gcloud.py")
LAUNCHER = runs.ROOT / "launch" / "tpu.py"
WAITS = "trap 'echo saved; exit 143' TERM; echo waiting; while sleep 0.05; do :; done"


@pytest.fixture
def cloud(program, tmp_path, monkeypatch):
    (folder := tmp_path / "cloud").mkdir()
    monkeypatch.setenv("CLOUD", str(folder))
    program("gcloud", f'exec {shlex.join([sys.executable, "-S", str(STAND_IN)])} "$@"')
    cloud = runpy.run_path(str(STAND_IN))["Cloud"](folder)
    yield cloud
    cloud.signal(signal.SIGKILL)


@pytest.fixture
def tpu(cloud):
    started = []

    def start(action, *flags, command=("sample",), poll=0.02):
        place = ["job", "--zone=z", "--type=v5litepod-16", f"--poll={poll}"]
        words = [sys.executable, "-S", LAUNCHER, action, *place, *flags, "--", *command]
        started.append(subprocess.Popen(words, stdout=-1, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
        launcher.communicate()


@pytest.fixture
def google(cloud, program, tmp_path):
    """The metadata server, the TPU API and Cloud Storage on loopback, and a worker to boot."""

    class Google(http.server.BaseHTTPRequestHandler):
        def answer(self, status, text=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.startswith("/computeMetadata/v1/"):
                token = json.dumps({"access_token": "ya29.t", "token_type": "Bearer"})
                allowed = self.headers["Metadata-Flavor"] == "Google"
                return self.answer(200 if allowed else 403, token if "token" in self.path else "p")
            if self.headers["Authorization"] != "Bearer ya29.t":
                return self.answer(401)
            if self.command == "PUT":
                server.objects[f"gs:/{self.path}"] = body.decode()
                return self.answer(200)
            path, _, query = self.path.partition("?")
            if not server.permitted or path != "/v2/projects/p/locations/z/queuedResources/job":
                return self.answer(403)
            if not cloud.read():
                return self.answer(404)
            if self.command == "DELETE" and server.failing:  # accepted, as an operation that fails
                server.failing -= 1
            elif self.command == "DELETE":
                cloud.delete(argparse.Namespace(force=query == "force=true"))
            self.answer(200, "{}")

        do_GET = do_PUT = do_DELETE = handle_any
        protocol_version = "HTTP/1.1"

        def log_message(self, *words):
            pass

    def boot():
        """Runs the first worker's startup script, on an image whose gcloud is too old."""
        (old := tmp_path / "image").mkdir()
        (old / "gcloud").symlink_to(program("old", "echo \"Invalid choice: '$3'\" >&2; exit 2"))
        address = f"127.0.0.1:{server.server_port}"
        machine = {
            "PATH": f"{old}:{os.environ['PATH']}",
            "TMPDIR": str(cloud.homes()[0]),
            "HOSTNAME": "w-0",
            "GCE_METADATA_HOST": address,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{address}/",
            "STORAGE_EMULATOR_HOST": f"http://{address}",
        }
        startup = ["bash", cloud.folder / "startup"]
        booted.append(subprocess.Popen(startup, env=machine, start_new_session=True))
        assert booted[-1].wait() == 0

    server, booted = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Google), []
    server.objects, server.permitted, server.failing, server.boot = {}, True, 0, boot
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    for startup in booted:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(startup.pid, signal.SIGKILL)
    server.shutdown()
    server.server_close()


def undated(log):
    """The workers' output, each under its machine's name alone."""
    return re.sub(r"==> \d+T\d+-(.*) <==", r"\1:", log)


def kept():
    return undated(Path("runs/job.log").read_text())


def end(launcher):
    said = launcher.communicate(timeout=300)[0]
    return launcher.returncode, said


def until(condition, launcher=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert launcher is None or launcher.poll() is None, end(launcher)
        time.sleep(0.01)


def waiting(cloud, slices=1):
    """Whether both workers of that slice have got as far as handling signals."""
    logs = cloud.folder.glob("worker*/langflow-jax-job/log")
    try:
        return (
            len(cloud.calls("create")) == slices
            and sum("waiting" in p.read_text() for p in logs) == 2
        )
    except FileNotFoundError:
        return False


@pytest.mark.slow
def test_a_run_is_created_preempted_resumed_and_deleted(cloud, tpu, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", runs.environment()["XLA_FLAGS"])
    monkeypatch.setenv("LANGFLOW_JAX_PYTHON", sys.executable)
    monkeypatch.delenv("PYTHONPATH", raising=False)  # the workers run the code that was shipped
    data, run = runs.write_rows(tmp_path / "rows.npy"), Workdir(tmp_path / "it's a run")
    changes = {"objective": "ar", "train__steps": 100, "train__checkpoint_every": 0}
    command = runs.arguments(run.path, data, **changes)
    launcher = tpu("run", "--spot", "--shared-disk", command=command, poll=0.5)

    until(lambda: run.metrics.exists() and run.metrics.read_text(), launcher)
    cloud.signal(signal.SIGTERM)
    until(run.steps, launcher)
    (preempted,) = run.steps()
    cloud.set_state("SUSPENDED")
    status, said = end(launcher)

    assert status == 0, said
    assert run.steps() == [preempted, 100]
    assert f"from step {preempted}." in Path("runs/job.log").read_text()
    assert (len(cloud.calls("create")), cloud.read()) == (2, None)
    runs.train(tmp_path / "whole", data, **changes)
    assert runs.losses(run.path) == pytest.approx(runs.losses(tmp_path / "whole"), rel=1e-4)


def test_an_error_is_not_retried_and_arguments_arrive_intact(cloud, tpu, interpreter, awkward):
    """The other worker would wait for ever."""
    got = interpreter(f"[[ $HOME == *1 ]] && {{ echo Unknown key; exit 2; }}; {WAITS}")
    status, said = end(tpu("run", command=awkward))
    assert status == 2
    assert "Unknown key" in said
    assert got() == ["-m", "langflow_jax", *awkward]
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


def test_retries_are_bounded(cloud, tpu, interpreter):
    interpreter("exit 143")
    status, said = end(tpu("run", "--retries=1"))
    assert status == 2
    assert "Gave up" in said
    assert (len(cloud.calls("create")), cloud.read()) == (2, None)


def test_an_error_while_a_worker_is_unreachable_may_be_a_preemption(cloud, tpu, interpreter):
    interpreter(WAITS)
    launcher = tpu("run", "--retries=0", poll=0.2)
    until(lambda: waiting(cloud), launcher)
    cloud.fault("unreachable", 1)
    asked = len(cloud.calls("ssh"))
    until(lambda: len(cloud.calls("ssh")) > asked, launcher)
    cloud.signal(signal.SIGKILL)
    until(lambda: len(cloud.calls("ssh")) > asked + 1, launcher)
    cloud.set_state("SUSPENDING")
    assert "was preempted" in end(launcher)[1]


def failed(code, message):
    return {"state": "FAILED", "failedData": {"error": {"code": code, "message": message}}}


def test_a_lack_of_capacity_is_waited_out_and_uses_up_no_retry(cloud, tpu, interpreter):
    interpreter()
    cloud.fault("grants", *[failed(8, "There is no more capacity in the zone")] * 2)
    status, said = end(tpu("run", "--retries=0"))
    assert status == 0, said
    assert (len(cloud.calls("create")), cloud.read()) == (3, None)


@pytest.mark.parametrize("fault", ["unreachable", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_silent_worker_is_given_up_by_the_clock_and_its_log_is_kept(
    cloud, tpu, interpreter, fault
):
    interpreter(WAITS)
    launcher = tpu("run", "--retries=0", "--silence=2")
    until(lambda: len(list(Path("runs").glob("*.parts/*"))) == 2, launcher)
    cloud.fault(fault, 1)
    if fault == "frozen":  # `stop` may take as long as a save
        until(lambda: " stop;" in cloud.calls("ssh")[-1][2], launcher)
        until(lambda: (cloud.homes()[0] / "langflow-jax-job/status").exists(), launcher)
        launcher.terminate()
    status, said = end(launcher)
    if fault == "frozen":
        assert (status, said.count("did not return within 1 s")) == (130, 3), said
    else:
        assert "lost a machine" in said
        assert "10.0.0.1: Connection timed out" in said
    assert kept() == "w-0:\nwaiting\n" + "saved\n" * (fault != "frozen") + "w-1:\nwaiting\n"
    assert cloud.read() is None


def test_a_preempted_slice_leaves_its_output(cloud, tpu, interpreter):
    interpreter(WAITS)
    launcher = tpu("run", "--retries=0")
    until(lambda: len(list(Path("runs").glob("*.parts/*"))) == 2, launcher)
    cloud.set_state("SUSPENDED")
    assert "was preempted" in end(launcher)[1]
    assert (kept(), cloud.read()) == ("w-0:\nwaiting\nw-1:\nwaiting\n", None)
    assert not Path("runs/job.log.parts").exists()


def test_output_that_gcloud_mixes_up_is_fetched_again(cloud, tpu, interpreter):
    interpreter("seq 3000")
    cloud.fault("garbled", True)
    assert end(tpu("run"))[0] == 0
    numbers = "".join(f"{n + 1}\n" for n in range(3000))
    assert (kept(), cloud.faults("garbled")) == (f"w-0:\n{numbers}w-1:\n{numbers}", [])


@pytest.mark.parametrize("verb", [pytest.param("ssh", marks=pytest.mark.slow), "scp"])
def test_a_node_that_gcloud_skips_is_explained(cloud, tpu, verb):
    cloud.fault("unprepared", verb)
    status, said = end(tpu("run", "--silence=1"))
    assert status == 2
    assert "SSH Key is not present" in said
    assert "Cannot start the workers" in said
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (134, 142, "stopped making progress"),
        pytest.param(134, 137, "lost a peer", marks=pytest.mark.slow),
        pytest.param(75, 75, "not all start", marks=pytest.mark.slow),
    ],
)
def test_a_stall_a_lost_peer_or_a_slow_host_gets_a_new_slice(
    cloud, tpu, interpreter, first, second, reason
):
    interpreter(
        f"""[[ $(grep -c '^."create' "$CLOUD/calls.jsonl") == 2 ]] && exit
        echo "limit $LANGFLOW_JAX_STALL_MINUTES"
        [[ $HOME == *0 ]] && exit {first}; exit {second}"""
    )
    status, said = end(tpu("run", poll=0.2))
    assert status == 0, said
    assert reason in said
    assert kept() == "w-0:\nlimit 30\nw-1:\nlimit 30\n"
    assert (len(cloud.calls("create")), cloud.read()) == (2, None)


@pytest.mark.slow
def test_a_job_that_always_stalls_is_given_up(cloud, tpu, interpreter):
    interpreter("exit 142")
    status, said = end(tpu("run"))
    assert status == 2
    assert "Gave up after 4 such failures" in said
    assert (len(cloud.calls("create")), cloud.read()) == (4, None)


@pytest.mark.slow
def test_an_error_that_aborts_the_others_is_not_retried(cloud, tpu, interpreter):
    interpreter("[[ $HOME == *1 ]] && exit 2; sleep 0.1; exit 134")
    assert end(tpu("run", poll=0.3))[0] == 2
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


@pytest.mark.slow
def test_delete_keeps_the_output_and_is_not_taken_for_a_preemption(cloud, tpu, interpreter):
    interpreter(WAITS)
    launcher = tpu("run", "--log=elsewhere.log")
    until(lambda: waiting(cloud), launcher)
    launcher.send_signal(signal.SIGSTOP)
    cloud.fault("outage", "delete")  # so that `run` sees the jobs' ends before the slice's
    deleter = tpu("delete", poll=0.2)
    until(lambda: cloud.calls("delete"), deleter)
    deleter.terminate()
    assert "MAY STILL BE BILLING" in end(deleter)[1]
    assert kept() == "w-0:\nwaiting\nsaved\nw-1:\nwaiting\nsaved\n"
    cloud.fault("outage")
    launcher.send_signal(signal.SIGCONT)
    assert "stopped by `delete`" in end(launcher)[1]
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


def test_a_deletion_that_is_under_way_is_not_taken_for_a_preemption(cloud, tpu, interpreter):
    """A forced deletion suspends the slice first, and `run` may see nothing else of it."""
    interpreter(WAITS)
    launcher = tpu("run", "--retries=0")
    until(lambda: len(list(Path("runs").glob("*.parts/*"))) == 2, launcher)
    cloud.set_state("SUSPENDING", "USER")
    status, said = end(launcher)
    assert (status, "was deleted" in said, "preempted" in said) == (2, True, False), said
    assert (kept(), cloud.read()) == ("w-0:\nwaiting\nw-1:\nwaiting\n", None)


@pytest.mark.slow
def test_a_fault_in_the_launcher_still_deletes_the_slice(cloud, tpu, interpreter):
    interpreter(WAITS)
    launcher = tpu("run")
    until(lambda: waiting(cloud), launcher)
    cloud.write(cloud.read() | {"state": {"unforeseen": True}})
    assert "KeyError" in end(launcher)[1]
    assert cloud.read() is None


def test_secrets_reach_the_workers_in_a_private_file_only(cloud, tpu, interpreter, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a-secret\n")
    monkeypatch.setenv("WANDB_API_KEY", "b-secret")
    interpreter('cp -p "${LANGFLOW_JAX_SECRETS/#\\~/$HOME}" "$CLOUD/../seen-$HOSTNAME"; env')
    status, said = end(tpu("run", command=["train", "--config.train.wandb=lab"]))
    assert status == 0, said
    assert Path("seen-w-1").read_text() == "HF_TOKEN=hf_a-secret\nWANDB_API_KEY=b-secret\n"
    assert Path("seen-w-1").stat().st_mode & 0o777 == 0o600
    public = [(cloud.folder / name).read_text() for name in ("calls.jsonl", "startup")]
    assert not any(re.search("[ab]-secret", text) for text in (*public, said, kept()))

    assert end(tpu("run"))[0] == 0
    assert Path("seen-w-1").read_text() == "HF_TOKEN=hf_a-secret\n"


def test_a_request_that_fails_is_deleted_and_not_repeated(cloud, tpu):
    cloud.fault("grants", failed(3, "Invalid runtime version"))
    status, said = end(tpu("run"))
    assert status == 2
    assert "FAILED: Invalid runtime version" in said
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


def test_the_job_outlives_its_launcher_and_a_new_one_takes_over(cloud, tpu, interpreter):
    interpreter(WAITS)
    launcher = tpu("run")
    until(lambda: waiting(cloud), launcher)
    launcher.kill()
    assert end(tpu("status")) == (0, "ACTIVE running running\n")
    status, said = end(tpu("logs"))
    assert (status, undated(said)) == (0, "w-0:\nwaiting\nw-1:\nwaiting\n")
    cloud.fault("unreachable", 0)
    status, said = end(tpu("logs"))
    assert (status, undated(said)[-13:]) == (2, "w-1:\nwaiting\n")
    cloud.fault("unreachable")
    assert "runs another command" in end(tpu("run", command=["eval"]))[1]

    asked, launcher = len(cloud.calls("ssh")), tpu("run")
    until(lambda: len(cloud.calls("ssh")) > asked, launcher)
    launcher.terminate()
    assert end(launcher)[0] == 130
    assert kept() == "w-0:\nwaiting\nsaved\nw-1:\nwaiting\nsaved\n"
    assert (len(cloud.calls("create")), cloud.read()) == (1, None)


def test_a_slice_keeps_its_output_and_deletes_itself_once_it_has_no_job(
    cloud, tpu, interpreter, google
):
    interpreter(WAITS)
    launcher = tpu("run", "--idle=0", command=["train", "--workdir=gs://b/a/run"])
    until(lambda: waiting(cloud), launcher)
    launcher.kill()
    google.boot()
    until(lambda: google.objects)
    time.sleep(0.2)
    assert cloud.read()
    cloud.signal(signal.SIGTERM)
    until(lambda: not cloud.read())
    ((name, output),) = google.objects.items()
    assert re.fullmatch(r"gs://b/langflow-jax-logs/job/\d+T\d+-w-0\.log", name)
    assert output == "waiting\nsaved\n"


@pytest.mark.slow
def test_a_slice_that_survives_its_deletion_asks_again(cloud, tpu, interpreter, google):
    interpreter(WAITS)
    launcher = tpu("run", "--idle=0")
    until(lambda: waiting(cloud), launcher)
    launcher.kill()
    cloud.signal(signal.SIGTERM)
    google.failing = 1
    google.boot()
    until(lambda: not cloud.read())
    assert not google.failing


@pytest.mark.slow
def test_a_slice_that_may_not_delete_itself_says_so(cloud, tpu, interpreter, google):
    interpreter(WAITS)
    google.permitted = False
    launcher = tpu("run", "--idle=0", "--log-folder=gs://b/logs/", poll=0.2)
    until(lambda: waiting(cloud), launcher)
    google.boot()
    assert any("watchdog: Cannot see this slice" in line for line in launcher.stdout)
    launcher.kill()
    cloud.signal(signal.SIGTERM)
    until(lambda: "gs://b/logs/STILL-BILLING-w-0.log" in google.objects)
    assert re.search("STILL BILLING: .* 403", google.objects["gs://b/logs/STILL-BILLING-w-0.log"])


def test_delete_spares_a_slice_that_someone_else_made(cloud, tpu):
    theirs = {"name": "q/job", "state": {"state": "ACTIVE"}, "tpu": {"nodeSpec": [{"node": {}}]}}
    cloud.write(theirs)
    for action in ("run", "delete"):
        assert "not made by this script" in end(tpu(action))[1]
    theirs["tpu"]["nodeSpec"][0]["node"]["labels"] = {"langflow-jax": "0"}
    cloud.write(theirs)
    assert end(tpu("delete"))[0] == 0
    assert cloud.read() is None


def test_a_dry_run_only_prints(cloud, tpu, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    status, said = end(tpu("run", "--dry-run", "--slices=2", "--spot"))
    create = shlex.split(said.splitlines()[0])
    assert status == 0
    assert {"--node-count=2", "--runtime-version=v2-alpha-tpuv5-lite", "--spot"} <= set(create)
    assert "a-secret" not in said
    assert not list(cloud.folder.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config owt --workdir runs/owt", "would be deleted with the slice"),
        ("export --checkpoint gs://b/owt --out=model", "would be deleted with the slice"),
        ("train --config=mine/owt.py:mdlm --workdir=gs://b/owt", "would not be shipped"),
        ("sample --plugin examples/sampler.py --plugin=/mine.py", "/mine.py would not be shipped"),
        ("train --config owt --config.train.wandb lab", "needs WANDB_API_KEY"),
        ("", "needs --type, and after --"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(cloud, tpu, command, message):
    status, said = end(tpu("run", command=command.split()))
    assert status == 2
    assert message in said
    assert not list(cloud.folder.iterdir())
