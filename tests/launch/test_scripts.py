"""The shell routes, with stand-ins for Python's installer, XPK and Slurm."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from langflow_jax.parallel.failures import LOST, NOT_STARTED

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"

PYTHON = """
echo "$*" >>"$CALLS"
if [[ $2 == venv ]]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
[[ $2 != pip || -z $HANGS ]] || exec tail -f /dev/null
[[ $2 != pip || -z $FLAKY ]] || ! mkdir "$CALLS.failed" 2>/dev/null || exit 1
[[ $2 != pip || -z $OFFLINE ]]
"""


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    """The launchers in a checkout of their own, at an awkward path."""
    folder = tmp_path / "my checkout"
    shutil.copytree(LAUNCH, folder / "launch")
    for name in ("pyproject.toml", "requirements.txt", "langflow_jax/api.py", "configs/mine.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def local(checkout, program, tmp_path):
    """Runs `local.sh`, and gives what it asked Python to install and to run."""
    program("python3", PYTHON)
    program("nvidia-smi", "exit 9")

    def start(*arguments, **variables):
        (calls := tmp_path / "calls").write_text("")
        run(checkout / "launch" / "local.sh", *arguments, CALLS=str(calls), **variables)
        lines = calls.read_text().splitlines()
        installs = [line.partition("--requirement ")[2] for line in lines if "-m pip" in line]
        return [line.replace(str(checkout), ".") for line in installs], lines[-1]

    return start


def test_the_scripts_pass_shellcheck():
    shellcheck = shutil.which(
        "shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    checked = run(shellcheck, *LAUNCH.glob("*.sh"))
    assert checked.returncode == 0, checked.stdout


def test_local_installs_once_and_runs_the_quick_start(local, checkout):
    plain = ["./requirements.txt --editable ."]
    quick = "-m langflow_jax train --config quickstart --workdir runs/quickstart"
    assert local() == (plain, quick)
    assert local("plan") == ([], "-m langflow_jax plan")
    assert local("test", "-x") == (["./requirements.txt --editable .[dev]"], "-m pytest -x")
    assert local() == ([], quick)
    (checkout / "requirements.txt").write_text("jax")
    assert local() == (plain, quick)


def test_a_failed_installation_runs_nothing_and_is_repeated(local):
    assert "-m pip" in local(OFFLINE="1")[1]
    assert local()[0]


def test_a_gpu_gets_the_cuda_extra(local, program):
    program("nvidia-smi", "echo 'GPU 0: NVIDIA H100'")
    assert local("test")[0] == ["./requirements.txt --editable .[cuda,dev]"]
    assert local(LANGFLOW_JAX_EXTRAS="tpu wandb")[0][0].endswith(".[tpu,wandb]")


def test_a_command_gets_the_extras_that_it_needs(local):
    assert local("eval", "--metrics", "generation,mauve")[0][0].endswith(".[mauve]")
    wandb = ("train", "--config.train.wandb=lab")
    assert local(*wandb, LANGFLOW_JAX_EXTRAS="wandb tpu")[0][0].endswith(".[wandb,tpu]")
    assert local(*wandb)[0][0].endswith(".[wandb]")


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("train --config mine:mdlm", "wandb"),
        ("train --config=configs/larger.py", "wandb"),
        ("train --config larger --config.train.wandb=", ""),
        ("distill --config.train.wandb lab --checkpoint mauve", "wandb"),
        ("train --config off", ""),
        ("plan --config mine", ""),
        ("eval --metrics=mauve", "mauve"),
    ],
)
def test_extras_are_read_from_arguments_and_configs(checkout, monkeypatch, command, extras):
    monkeypatch.chdir(checkout)
    Path("configs/mine.py").write_text('config.train.update(steps=1, wandb="lab")')
    Path("configs/larger.py").write_text('config = read_config("mine", objective)')
    Path("configs/off.py").write_text('config.train.wandb = ""  # or wandb = "lab"')
    done = run("launch/extras.sh", *command.split())
    assert (done.returncode, done.stdout.strip()) == (0, extras)


def test_on_a_cluster_an_installation_is_repeated_and_cannot_hang(
    local, checkout, program, tmp_path
):
    program("sleep", ":")
    installs, last = local("plan", LANGFLOW_JAX_CLUSTER="tpu", FLAKY="1")
    assert (len(installs), last) == (2, "-m langflow_jax plan")
    shutil.rmtree(checkout / ".venv")
    job = {"LANGFLOW_JAX_CLUSTER": "tpu", "CALLS": str(tmp_path / "calls")}
    worker = checkout / "launch" / "worker.sh"
    assert run(worker, "plan", OFFLINE="1", **job).returncode == 75
    hung = run(worker, "plan", HANGS="1", LANGFLOW_JAX_STALL_MINUTES="0.01", **job)
    assert hung.returncode == 75
    assert "took over 0.01 minutes" in hung.stderr


def test_an_old_python_is_explained(checkout, program):
    for name in ("python3", "python3.13", "python3.12", "python3.11", "python"):
        program(name, "exit 1")
    done = run(checkout / "launch" / "local.sh")
    assert done.returncode == 2
    assert "Python 3.11 or later" in done.stderr


def test_local_passes_arguments_and_status(interpreter, awkward):
    got = interpreter("exit 2")
    assert run(LAUNCH / "local.sh", *awkward).returncode == 2
    assert got() == ["-m", "langflow_jax", *awkward]


@pytest.mark.parametrize("workdir", [["--workdir", "gs://b/a run/"], ["--workdir=gs://b/a run"]])
def test_compiled_programs_are_kept_beside_a_run_in_a_bucket(interpreter, workdir):
    interpreter('echo "$JAX_COMPILATION_CACHE_DIR"')
    done = run(LAUNCH / "worker.sh", "train", *workdir, JAX_COMPILATION_CACHE_DIR="")
    assert done.stdout == "gs://b/a run/compiled\n"


def test_only_code_is_shipped(checkout):
    for name in (".env", "key.json", "configs/key.json", "launch/.netrc", "langflow_jax/id_rsa"):
        (checkout / name).write_text("a secret")
    packed = subprocess.check_output([checkout / "launch" / "pack.sh"])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        names = {str(Path(name)) for name in archive.getnames()}
    code = {"pyproject.toml", "requirements.txt", "langflow_jax/api.py", "configs/mine.py"}
    assert names == code | {f"launch/{script.name}" for script in LAUNCH.glob("*.sh")}


def test_every_file_of_the_package_is_shipped():
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output([LAUNCH / "pack.sh"]))) as archive:
        names = set(archive.getnames())
    files = [p for p in (ROOT / "langflow_jax").rglob("*.*") if p.suffix != ".pyc" and p.is_file()]
    assert {str(p.relative_to(ROOT)) for p in files if not p.name.startswith(".")} <= names


XPK = """
[[ "$1 $2" == "workload create" ]] && shift 2
echo "$@" >"$IMAGE.flags"
while [[ $# -gt 0 ]]; do
  case $1 in
    --script-dir) cp -r "$2" "$IMAGE" ;;
    --command) command=$2 ;;
    --max-restarts) restarts=$2 ;;
    --cluster | --base-docker-image | --termination-grace-period-seconds) ;;
    *) exit 9 ;;
  esac
  shift 2
done
cd "$IMAGE"
while :; do # a pod gets none of the submitter's variables
  env -i PATH="$PATH" LANGFLOW_JAX_PYTHON="$LANGFLOW_JAX_PYTHON" bash -c "($command) & wait \\$!"
  status=$?
  ((status == 42 || status >= 127)) && ((restarts-- > 0)) || exit "$status"
done
"""
SRUN = 'while [[ $1 == --* ]]; do shift; done; exec "$@"'


@pytest.fixture
def xpk(program, tmp_path):
    """Runs `xpk.sh`, and the workload with XPK's rule for restarts (`commands/workload.py`)."""
    program("xpk", XPK)
    return lambda *command, **variables: run(
        *(LAUNCH / "xpk.sh", "--cluster", "c", "--", *command),
        **variables | {"IMAGE": str(tmp_path / "image")},
    )


def test_xpk_gets_a_folder_and_a_command_that_runs_the_arguments(xpk, interpreter, awkward):
    got = interpreter('echo "$LANGFLOW_JAX_CLUSTER $LANGFLOW_JAX_STALL_MINUTES"')
    assert xpk(*awkward).stdout == "gke 30\n"
    assert got() == ["-m", "langflow_jax", *awkward]


@pytest.mark.parametrize(("status", "starts"), [(142, 4), (LOST, 4), (NOT_STARTED, 1), (2, 1)])
def test_xpk_restarts_a_stall_or_a_lost_peer_but_not_for_ever(xpk, interpreter, status, starts):
    interpreter(f'echo "$LANGFLOW_JAX_STALL_MINUTES"; exit {status}')
    assert xpk("eval", LANGFLOW_JAX_STALL_MINUTES="5").stdout == "5\n" * starts


def test_xpk_refuses_wandb_without_a_key_and_ships_no_secret(xpk, interpreter, tmp_path):
    interpreter('echo "$LANGFLOW_JAX_SECRETS"')
    command, secret = ("train", "--config.train.wandb=lab"), {"WANDB_API_KEY": "a-secret"}
    for place in ("", "my.env"):
        refused = xpk(*command, LANGFLOW_JAX_SECRETS=place, **secret)
        assert (refused.returncode, (tmp_path / "image").exists()) == (2, False)
        assert "LANGFLOW_JAX_SECRETS" in refused.stderr
    assert xpk(*command, LANGFLOW_JAX_SECRETS="gs://b/keys", **secret).stdout == "gs://b/keys\n"
    assert "--max-restarts 100" in (tmp_path / "image.flags").read_text()
    assert run("grep", "-r", "a-secret", "image", "image.flags").returncode == 1


@pytest.fixture
def slurm(program, tmp_path):
    program("srun", SRUN)
    program("scontrol", 'echo "$@"')
    job = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_ID": "7", "HOME": str(tmp_path)}
    spooled = shutil.copy(LAUNCH / "slurm.sh", "./spooled.sh")
    return lambda *command, **variables: run(spooled, *command, **job | variables)


@pytest.mark.parametrize(
    ("task", "restarts", "status", "requeued"),
    [
        pytest.param("exit 143", "50", 143, True, id="time limit"),
        pytest.param("exit 143", "100", 143, False, id="too often"),
        pytest.param("kill -TERM $PPID; exit 143", "0", 143, False, id="cancelled"),
        pytest.param("kill -ALRM $$", "0", 142, True, id="stalled"),
        pytest.param("kill -ALRM $$", "3", 142, False, id="stalled too often"),
        pytest.param(f"exit {LOST}", "0", LOST, True, id="lost a peer"),
        pytest.param("exit 1", "0", 1, False, id="error"),
        pytest.param("exit 0", "0", 0, False, id="finished"),
    ],
)
def test_slurm_requeues_what_a_restart_can_mend(
    slurm, interpreter, awkward, task, restarts, status, requeued
):
    got = interpreter(f'echo "$LANGFLOW_JAX_CLUSTER $LANGFLOW_JAX_STALL_MINUTES"; {task}')
    done = slurm(*awkward, SLURM_RESTART_COUNT=restarts)
    assert (done.returncode, done.stdout) == (status, "slurm 30\n" + "requeue 7\n" * requeued)
    assert got() == ["-m", "langflow_jax", *awkward]


def test_slurm_installs_extras_and_wants_a_key_for_wandb(slurm, local, checkout, tmp_path):
    command = ("train", "--config.train.wandb=lab")
    job = {"SLURM_SUBMIT_DIR": str(checkout), "CALLS": str(calls := tmp_path / "calls")}
    refused = slurm(*command, **job)
    assert (refused.returncode, calls.exists()) == (2, False)
    assert "WANDB_API_KEY" in refused.stderr
    (tmp_path / ".netrc").write_text("machine api.wandb.ai")
    assert slurm(*command, **job).returncode == 0
    assert f"--editable {checkout}[wandb]" in calls.read_text()
    (tmp_path / ".netrc").write_text("machine boards.example.org")
    assert slurm(*command, **job).returncode == 2
    assert slurm(*command, WANDB_BASE_URL="https://boards.example.org/", **job).returncode == 0
