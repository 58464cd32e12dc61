"""Two real processes of two devices each, which meet on the loopback interface."""

import json
import shutil
import subprocess
import sys

import pytest
from training import on_two_hosts, runs

from langflow_jax.io.workdir import Workdir


def on_both(*commands):
    """Runs one command line on each of two hosts, and returns what came of them."""
    address = f"127.0.0.1:{runs.free_port()}"
    hosts = [
        subprocess.Popen(
            [sys.executable, *command],
            env=runs.environment(2) | {"LANGFLOW_JAX_CLUSTER": f"{address},{index},2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, command in enumerate(commands)
    ]
    try:
        outputs = [host.communicate(timeout=300) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    return [host.returncode for host in hosts], outputs


@pytest.mark.slow
def test_plugins_work_on_two_hosts_that_have_the_same(data, tmp_path):
    files = [runs.ROOT / "examples" / f"{name}.py" for name in ("objective", "block", "sampler")]
    named = [f"--plugin={file}" for file in files]
    chosen = runs.arguments(tmp_path, data, objective="reweighted", model__block="squared_relu")
    train = ["-m", "langflow_jax", *chosen, *named]
    statuses, outputs = on_both(train, train[:-1])
    assert statuses == [2, 2] and "different plugins" in outputs[0][1], outputs
    assert on_both(train, train)[0] == [0, 0]

    sample = ["-m", "langflow_jax", "sample", f"--checkpoint={tmp_path}", *named, "--steps=4"]
    sample += ["--sampler=remasking", "--remask=0.2"]
    statuses, outputs = on_both(sample, sample)
    alone = subprocess.check_output([sys.executable, *sample], env=runs.environment(), text=True)
    assert (statuses, outputs[0][0]) == ([0, 0], alone), outputs


@pytest.mark.slow
def test_pairs_train_on_two_hosts_as_on_one(tmp_path):
    task = "task:sort:longest=5,train=200,test=12"
    changes = {"data__tokenizer": "chars", "eval__prompts": 12, "eval__sample_steps": 2}
    train = ["-m", "langflow_jax", *runs.arguments(tmp_path / "two", task, **changes)]
    statuses, outputs = on_both(train, train)
    assert statuses == [0, 0], outputs
    runs.train(tmp_path / "one", task, **changes)
    assert runs.losses(tmp_path / "two") == pytest.approx(runs.losses(tmp_path / "one"), rel=1e-5)
    assert runs.records(tmp_path / "two")[-1]["heldout/prompts"] == 12


@pytest.mark.slow
def test_two_hosts_act_as_one(data, reference, finished, tmp_path):
    """One process trains to step 2, two go on to step 6, and one takes over again."""
    run = finished
    for step in ("4", "6"):
        shutil.rmtree(run / "checkpoints" / step)
    statuses, outputs = on_both(*[[on_two_hosts.__file__, tmp_path, data]] * 2)
    assert statuses == [2, 2], outputs
    assert not any("Traceback" in errors for _, errors in outputs), outputs
    first, second = (json.loads(output) for output, _ in outputs)

    assert first == second
    assert "Another trainer" in first["locked"]
    assert (first["preempted"], first["saved"]) == ("143", [2, 3, 5])
    assert "disagree on config.train.steps" in first["unequal"]
    assert "Cannot write" in first["full"]
    assert Workdir(run).steps() == [3, 5, 6]

    alone = on_two_hosts.results(reference)
    assert first["samples"] == alone["samples"]
    assert first["nll"] == pytest.approx(alone["nll"], rel=1e-5)
    assert {"heldout/nll", "samples"} <= set(runs.records(run)[2])

    runs.train(run, data, train__steps=8, mesh__fsdp=0)
    runs.train(whole := tmp_path / "whole", data, train__steps=8, train__checkpoint_every=0)
    assert runs.losses(run) == pytest.approx(runs.losses(whole), rel=1e-5)
