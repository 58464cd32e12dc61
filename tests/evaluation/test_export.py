"""Exported folders load to the same model, or not at all."""

import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import CHAIN, full

import langflow_jax
from langflow_jax.data import get_tokenizer
from langflow_jax.errors import UserError
from langflow_jax.io import storage


def logits(model):
    z = np.random.default_rng(0).normal(size=(2, 32, 16)).astype("f4")

    @jax.jit
    def forward(weights):
        denoiser = model.spec.bind(weights).denoiser()
        return full(denoiser.logits(z, np.float32([0, 3]), z[::-1]))

    return np.asarray(forward(model.checkpoint.weights))


@pytest.mark.parametrize(("layout", "step"), [("langflow-jax", 2), ("authors", 4)])
def test_round_trip(command, trained, tmp_path, layout, step):
    command(
        "export", "--checkpoint", trained, "--step", step, "--layout", layout, "--out", tmp_path
    )
    before, after = langflow_jax.load(trained, step=step), langflow_jax.load(tmp_path)
    np.testing.assert_array_equal(logits(after), logits(before))
    assert after.tokenizer.fingerprint == before.tokenizer.fingerprint


def test_the_authors_layout_gives_back_their_own_file(tmp_path):
    langflow_jax.load(CHAIN).export(tmp_path, "authors")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, CHAIN))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, rtol=1e-6, strict=True)


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    langflow_jax.load(CHAIN).export("~/model")
    assert (tmp_path / "model" / "config.json").exists()


def test_refusals_write_nothing(refusal, trained, tmp_path):
    words = ("export", "--checkpoint", trained, "--out")
    assert "ramp" in refusal(*words, tmp_path / "new", "--step", 2, "--layout", "authors")
    assert not any(tmp_path.iterdir())
    assert "not an empty folder" in refusal(*words, trained)


@pytest.mark.parametrize("writes", range(4))
def test_an_export_that_was_cut_short_can_be_repeated(trained, tmp_path, monkeypatch, writes):
    model, write, calls = langflow_jax.load(trained), storage.write_bytes, itertools.count()

    def killed(path, content):
        if next(calls) == writes:
            path.with_name(f".{path.name}.draft").write_bytes(content[:9])
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(storage, "write_bytes", killed)
    with pytest.raises(KeyboardInterrupt):
        model.export(tmp_path)
    with pytest.raises(UserError, match="not a checkpoint"):
        langflow_jax.load(tmp_path)
    model.export(tmp_path)
    assert langflow_jax.load(tmp_path).checkpoint.fingerprint == model.checkpoint.fingerprint
    assert {x.name for x in tmp_path.iterdir()} == {"config.json", "model.safetensors", "tokenizer"}


def test_a_hub_model_of_another_kind_is_refused_before_its_weights_come(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    fetched = []

    def download(name, allow_patterns):
        fetched.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match="model_type 'bert'"):
        langflow_jax.load("someone/model")
    assert fetched == ["config.json"]


def truncate(folder):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])


def swap_tokenizer(folder):
    shutil.rmtree(folder / "tokenizer")
    get_tokenizer("text8").save(folder / "tokenizer")


def edited(change):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config)
        (folder / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "truncated"),
        (swap_tokenizer, "not the tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "as JSON"),
        (edited(lambda config: config["model"].update(blocks=2)), "do not fit"),
        (edited(lambda config: config.pop("alphabet")), "lacks the key"),
        (edited(lambda config: config.update(format_version=99)), "Upgrade"),
    ],
)
def test_a_damaged_export_is_refused(trained, tmp_path, damage, cause):
    langflow_jax.load(trained).export(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=cause):
        langflow_jax.load(tmp_path)
