"""Nothing that happens to the machine changes a run's result."""

import json
import resource
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from support import every_objective
from training import runs

from langflow_jax import api
from langflow_jax.errors import UserError
from langflow_jax.io.workdir import Workdir
from langflow_jax.training.monitor import Monitor
from langflow_jax.training.trainer import Agenda


def send(number, at):
    return lambda step: step == at and signal.raise_signal(number)


def assert_same_run(one, other):
    assert runs.final_state(one) == runs.final_state(other)
    assert runs.records(one) == runs.records(other)


@pytest.mark.parametrize("objective", every_objective("langflow", "bd3lm"))
def test_an_interrupted_run_equals_an_uninterrupted_one(objective, data, tmp_path):
    """Step 3 lies inside a logging window, and step 5 in the second epoch."""
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    runs.train(whole, data, objective, train__checkpoint_every=0)
    with pytest.raises(SystemExit, match="143"):
        runs.train(broken, data, objective, send(signal.SIGTERM, 3), train__checkpoint_every=0)
    assert Workdir(broken).steps() == [3]
    runs.train(broken, data, objective, train__checkpoint_every=0)
    assert_same_run(whole, broken)


def test_ctrl_c_saves_and_the_step_is_reported_on_resuming(data, reference, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        runs.train(tmp_path, data, after=send(signal.SIGINT, 4), train__checkpoint_every=0)
    assert signal.getsignal(signal.SIGINT) is handler
    assert Workdir(tmp_path).steps() == [4]
    assert [record["step"] for record in runs.records(tmp_path)] == [2]
    runs.train(tmp_path, data)
    assert_same_run(tmp_path, reference)


def test_a_second_ctrl_c_does_not_wait(data, begun):
    def twice(step):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        runs.train(begun, data, after=twice)
    assert Workdir(begun).steps() == [2, 4]


def test_a_kill_s_leftovers_block_nothing_and_each_step_stands_once(data, reference, begun):
    for name in ("6.orbax-checkpoint-tmp", "1.removed", "notes"):
        (begun / "checkpoints" / name / "weights").mkdir(parents=True)
    with (begun / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    runs.train(begun, data)
    assert_same_run(begun, reference)
    assert {path.name for path in (begun / "checkpoints").iterdir()} == {"2", "4", "6", "notes"}


def test_a_kill_during_the_last_evaluation_only_repeats_it(data, reference, finished):
    lines = (finished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (finished / "metrics.jsonl").write_text("".join(lines[:-1]))
    assert runs.train(finished, data, after=pytest.fail)["step"] == 6
    assert_same_run(finished, reference)


def test_raising_the_steps_continues_a_finished_run(data, reference, tmp_path):
    runs.train(tmp_path, data, train__steps=4)
    runs.train(tmp_path, data)
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("steps", [6, 3])
def test_a_finished_run_is_left_alone(data, finished, steps):
    before = runs.contents(finished)
    assert runs.train(finished, data, train__steps=steps)["step"] == 6
    assert runs.contents(finished) == before


def test_saves_follow_the_clock_too(data, reference, begun):
    runs.train(begun, data, train__checkpoint_every=0, train__checkpoint_minutes=1e-9)
    assert Workdir(begun).steps() == [4, 5, 6]
    assert_same_run(begun, reference)


def test_milestones_outlive_the_setting_that_made_them(data, begun):
    runs.train(begun, data, train__steps=8, train__keep=1, train__keep_every=5)
    assert Workdir(begun).steps() == [5, 8]
    runs.train(begun, data, train__steps=10, train__keep=1)
    assert Workdir(begun).steps() == [5, 10]


def test_init_from_is_needed_only_until_the_first_checkpoint(data, finished, tmp_path):
    new = tmp_path / "new"
    runs.train(new, data, train__init_from=str(finished), train__steps=2)
    assert runs.losses(new)[0] < runs.losses(finished)[0]
    shutil.rmtree(finished)
    runs.train(new, data, train__init_from=str(finished), train__steps=3)
    runs.train(new, data, train__steps=4)
    assert Workdir(new).config().train.init_from == str(finished)
    with pytest.raises(UserError, match=r"train\.init_from"):
        runs.train(new, data, train__init_from="elsewhere")


@pytest.mark.parametrize(("poisoned", "symptom"), [(5, "is nan at step 6"), (6, "not finite")])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    data, begun, monkeypatch, poisoned, symptom
):
    def poison(self, state):
        return state._replace(params=jax.tree.map(lambda x: x * np.nan, state.params))

    monkeypatch.setattr(Monitor, "calibrate", poison)
    monkeypatch.setattr(Agenda, "calibrates", lambda self, step: step == poisoned)
    before = runs.contents(begun / "checkpoints")
    with pytest.raises(UserError, match=f"diverged.*{symptom}"):
        runs.train(begun, data, train__keep=1)
    assert runs.contents(begun / "checkpoints") == before


def test_a_full_disk_is_explained_and_loses_nothing(data, reference, begun, capsys):
    """The kernel refuses the large files, as it would with no space left. Output is in memory."""
    before, limits = runs.contents(begun / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with pytest.raises(UserError, match=r"Cannot write .*checkpoints/6: .*Free some space"):
            runs.train(begun, data, after=fill, train__keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert before.items() <= runs.contents(begun / "checkpoints").items()
    runs.train(begun, data)
    assert_same_run(begun, reference)


def data_files(checkpoint):
    return checkpoint.glob("weights/ocdbt.process_0/d/*")


def truncate(checkpoint):
    for file in data_files(checkpoint):
        file.write_bytes(file.read_bytes()[:100])


def flip_bits(checkpoint):
    for file in data_files(checkpoint):
        content = np.frombuffer(file.read_bytes(), np.uint8).copy()
        content[500::500] ^= 1
        file.write_bytes(content)


def empty(checkpoint):
    shutil.rmtree(checkpoint)
    checkpoint.mkdir()


@pytest.mark.parametrize("damage", [truncate, flip_bits, empty])
def test_a_damaged_checkpoint_is_named_and_its_remedy_works(data, reference, finished, damage):
    damage(newest := finished / "checkpoints" / "6")
    before = runs.contents(finished)
    with pytest.raises(UserError, match="checkpoints/6 is damaged"):
        runs.train(finished, data, train__steps=8)
    with pytest.raises(UserError, match="checkpoints/6 is damaged"):
        api.load(finished)
    assert runs.contents(finished) == before
    newest.rename(finished / "damaged")
    runs.train(finished, data)
    assert_same_run(finished, reference)


def test_a_host_lost_while_reading_is_not_blamed_on_the_checkpoint(data, begun, monkeypatch):
    def lost(state):
        raise jax.errors.JaxRuntimeError("Connection closed by peer")

    monkeypatch.setattr("langflow_jax.io.checkpointing._audit", lost)
    with pytest.raises(jax.errors.JaxRuntimeError):
        runs.train(begun, data)


def test_arrays_that_read_well_but_are_not_the_saved_ones_are_refused(data, finished):
    shutil.rmtree(moments := finished / "checkpoints" / "6" / "optimizer")
    shutil.copytree(finished / "checkpoints" / "4" / "optimizer", moments)
    with pytest.raises(UserError, match="checksum of moments is wrong"):
        runs.train(finished, data, train__steps=8)


@pytest.mark.parametrize("file", ["run.json", "checkpoints/6/progress/metadata"])
def test_a_later_format_asks_for_an_upgrade(finished, file):
    record = json.loads((finished / file).read_text())
    (finished / file).write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        api.load(finished)


def test_a_run_in_format_1_opens_and_continues(tmp_path):
    """The archive was written once, by the first release. It must never be made again."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.gz"), tmp_path, filter="data")
    weights, expected = (
        api.load(tmp_path / "run").checkpoint.weights,
        {
            key.replace("recall", "self_cond"): x
            for key, x in np.load(tmp_path / "sums.npz").items()
        },
    )
    assert set(weights) == set(expected)
    for name, array in weights.items():
        np.testing.assert_allclose(np.abs(array).sum(), expected[name], rtol=1e-5)
    runs.train(tmp_path / "run", str(tmp_path / "rows.npy"), train__steps=4)
    assert [record["step"] for record in runs.records(tmp_path / "run")] == [2, 4]
