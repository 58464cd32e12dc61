"""No command loses what it did not write or what was recorded, and no run hides a leak."""

import dataclasses
import json
import random
import shutil

import numpy as np
import pytest
from training import runs

from langflow_jax import api
from langflow_jax.cli.main import main
from langflow_jax.config import load_config
from langflow_jax.errors import UserError
from langflow_jax.io.workdir import Workdir

THEIRS = ["run.json", "metrics.jsonl", "heldout/rows.json", "tokenizer/vocab.txt", "config.json"]
THEIRS += ["checkpoints/5/weights", "restarts.json", "wandb.json", "evaluations/a.json"]
THEIRS += ["unfinished.json", "manifest.json", "model.safetensors", "tokenizer.json", "notes.txt"]
CONTENTS = ['{"my": "notes"}', '{"format_version": 1}', '{"job": 7, "step": 3}', "[]", "", "\xff{"]


@pytest.mark.parametrize("seed", range(24))
def test_no_command_changes_a_byte_of_anothers_files(seed, data, reference, tmp_path, monkeypatch):
    """A folder that is refused stays as it is, and one that is taken only gains files."""
    rng, folder = random.Random(seed), tmp_path / "theirs"
    for name in rng.sample(THEIRS, rng.randint(1, 3)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(rng.choice(CONTENTS), "latin-1")
    monkeypatch.setattr("langflow_jax.cli.main._set_up", lambda: None)
    monkeypatch.setattr("langflow_jax.parallel.heartbeat.arm", lambda seconds: None)
    monkeypatch.setenv("LANGFLOW_JAX_STALL_MINUTES", str(seed % 2))
    (text := tmp_path / "a.txt").write_text("".join(f"line {i}\n" for i in range(999)))
    before = runs.contents(folder)
    for command in (
        ["prepare", "--input", text, "--tokenizer", "bytes", "--out", folder],
        ["export", "--checkpoint", reference, "--out", folder],
        runs.arguments(folder, data),
    ):
        try:
            with runs.sharing_steps():
                main(list(map(str, command)))
        except SystemExit as refusal:
            assert (refusal.code, runs.contents(folder)) == (2, before)
        assert before.items() <= runs.contents(folder).items()


def test_a_run_whose_checkpoints_were_moved_away_is_left_as_it_is(data, finished, tmp_path):
    (finished / "checkpoints").rename(tmp_path / "elsewhere")
    before = runs.contents(finished)
    with pytest.raises(UserError, match="checkpoints/ is gone"):
        runs.train(finished, data)
    assert runs.contents(finished) == before


def test_records_that_lose_their_weights_are_set_aside_with_their_config(data, finished):
    recorded = runs.records(finished)
    (mine := finished / "heldout" / "mine.txt").touch()
    for checkpoint in (finished / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    runs.train(finished, data, train__steps=2)
    (kept,) = (finished / "superseded").iterdir()
    assert runs.records(kept) == recorded
    assert json.loads((kept / "run.json").read_text())["config"]["train"]["steps"] == 6
    assert mine.exists()


@pytest.mark.parametrize("path", ["texts", "texts/*", "**/*.jsonl"])
def test_a_workdir_that_would_become_data_is_refused(tmp_path, path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.jsonl").write_text('{"text": "a"}')
    with pytest.raises(UserError, match="would become a part of the data"):
        runs.train(tmp_path / "texts", str(tmp_path / path))
    assert len(runs.contents(tmp_path)) == 1


def test_a_key_keeps_the_runs_value_unless_it_is_given(data, begun):
    runs.train(begun, data, train__keep=100)
    api.train("text8", begun, {"train.steps": 10})
    assert Workdir(begun).steps() == [2, 4, 6, 8, 10]
    with pytest.raises(UserError, match="its config is text8, not owt"):
        api.train("owt", begun)


def test_a_run_that_was_killed_before_its_first_checkpoint_keeps_its_keys(
    data, reference, finished
):
    for checkpoint in (finished / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    with runs.sharing_steps():
        api.train("text8", finished)
    assert runs.records(finished) == runs.records(reference)


def test_a_run_finds_its_data_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.train("run", runs.write_rows("rows.npy"), train__steps=2)
    monkeypatch.chdir("run")
    with runs.sharing_steps():
        assert api.train("text8", ".", {"train.steps": 3})["step"] == 3


@pytest.mark.slow
def test_a_grown_corpus_is_read_with_the_starting_weights_tokenizer(tmp_path):
    text = "".join(f"line {i}\n" for i in range(400))
    keys = {"data__tokenizer": "chars", "train__steps": 1}
    for name, more, source in (("a", "", ""), ("b", "new words", tmp_path / "a")):
        (file := tmp_path / f"{name}.txt").write_text(text + more)
        runs.train(tmp_path / name, str(file), "ar", train__init_from=str(source), **keys)
    shutil.rmtree(tmp_path / "a")
    assert runs.train(tmp_path / "b", str(file), "ar", **keys | {"train__steps": 2})["step"] == 2
    assert api.load(tmp_path / "b").tokenizer.vocab_size == len(set(text)) + 2


def test_a_loaded_config_changes_what_it_was_told_to(data, begun):
    runs.train(begun, data, train__keep=100, train__log_every=3)
    config = load_config("text8", {"train.log_every": 100})  # which is the default
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, steps=8))
    with runs.sharing_steps():
        api.train(config, begun)
    assert (Workdir(begun).steps(), Workdir(begun).config().train.log_every) == ([2, 4, 6, 8], 100)


def test_a_format_1_run_keeps_the_checkpoints_that_its_file_would_not(data, finished, tmp_path):
    record = json.loads((finished / "run.json").read_text())
    del record["source"]
    (finished / "run.json").write_text(json.dumps(record))
    (file := tmp_path / "mine.py").write_text(
        "def get_config():\n    return {'train': {'keep': 1, 'steps': 7}}"
    )
    with runs.sharing_steps():
        api.train(str(file), finished)
    assert Workdir(finished).steps() == [4, 6, 7]


def test_a_left_to_right_model_is_evaluated_on_padded_lines(tmp_path):
    (text := tmp_path / "a.txt").write_text("".join(f"line {i}\n" for i in range(400)))
    keys = {"data__tokenizer": "bytes", "data__packing": "padded", "eval__tokens": 64}
    record = runs.train(tmp_path / "run", str(text), "ar", train__steps=1, **keys)
    assert 0 < record["heldout/bigram"] < record["heldout/unigram"]


def test_of_a_users_file_only_what_was_edited_counts(data, finished, tmp_path):
    def keep_after(line, **overrides):
        (file := tmp_path / "mine.py").write_text(
            "from langflow_jax.config import read_config\ndef get_config():\n"
            f"    config = read_config('text8')\n    {line}\n    return config"
        )
        steps = {"train.steps": Workdir(finished).steps()[-1] + 1}
        with runs.sharing_steps():
            api.train(str(file), finished, steps | {f"train.{k}": x for k, x in overrides.items()})
        return Workdir(finished).config().train.keep

    assert keep_after("config.train.keep = 5", keep=100) == 100
    assert keep_after("config.train.keep = 5") == 100
    assert keep_after("config.train.update(keep=7)") == 7
    assert keep_after("pass") == 7
    assert keep_after("config.train.keep = 3") == 3  # which is the default
    with pytest.raises(UserError, match=r"model\.width is 16 there, not 768"):
        keep_after("config.model.width = 768")


@pytest.mark.slow
def test_evaluation_never_changes_training(data, tmp_path):
    for name, every in (("often", 1), ("never", 0)):
        runs.train(tmp_path / name, data, "bd3lm", train__steps=3, method__search_every=2)
        runs.train(tmp_path / name, data, "bd3lm", eval__every=every)
    assert runs.final_state(tmp_path / "often") == runs.final_state(tmp_path / "never")
    assert runs.records(tmp_path / "never")[-1]["window/high"] < 1


def test_a_format_1_run_searches_when_it_did_and_reads_as_it_did(finished):
    record = json.loads((finished / "run.json").read_text())
    config = record["config"] | {"objective": "bd3lm", "method": {}, "eval": {"every": 70}}
    config["data"] = {"field": "body", "document": "line", "separator": False, "packing": "padded"}
    old = {"format_version": 1, "config": config, "alphabet": record["alphabet"], "corpus": ""}
    (finished / "run.json").write_text(json.dumps(old))
    migrated = Workdir(finished).config()
    assert (migrated.method.search_every, migrated.data.revision) == (70, 1)
    assert Workdir(finished).read()["reading"] == config["data"]


@pytest.mark.parametrize("copied", [40, 4])
def test_a_heldout_source_that_overlaps_is_refused_before_training(data, tmp_path, copied):
    fresh = np.load(runs.write_rows(tmp_path / "fresh.npy", seed=1, count=40))
    np.save(heldout := tmp_path / "heldout.npy", np.r_[np.load(data)[:copied], fresh[copied:]])
    with pytest.raises(UserError, match=f"overlap: {copied / 40:.0%} of it"):
        runs.train(tmp_path / "run", data, data__heldout_path=str(heldout))
    assert not (tmp_path / "run").exists()


def test_rows_that_recur_by_chance_are_no_leak(tmp_path):
    rng = np.random.default_rng(0)
    outcomes = np.load(runs.write_rows(tmp_path / "outcomes.npy"))
    for name in ("a", "b"):
        np.save(tmp_path / name, rng.choice(outcomes, 150))
    heldout = str(tmp_path / "b.npy")
    assert runs.train(tmp_path / "run", str(tmp_path / "a.npy"), data__heldout_path=heldout)


@pytest.mark.parametrize("sketched", [True, False], ids=["with a sketch", "of format 1"])
def test_a_run_knows_what_its_starting_weights_were_trained_on(data, finished, tmp_path, sketched):
    if not sketched:
        (finished / "trained_on.npz").unlink()
    other = runs.write_rows(tmp_path / "other.npy", seed=1, count=400)
    runs.train(tmp_path / "new", other, train__init_from=str(finished), train__steps=2)
    model, old = api.load(tmp_path / "new"), api.load(finished)
    overlap = model.checkpoint.trained_on().overlap
    assert overlap(model.rows(data), None) == pytest.approx(1 - len(old.rows()) / 72)
    assert overlap(old.rows(), None) == overlap(model.rows(), None) == 0
