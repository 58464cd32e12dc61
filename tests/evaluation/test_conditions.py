"""A figure is of the rows that it claims, and says what is wrong with it."""

import dataclasses
import math
import shutil

import numpy as np
import pytest
from support import every_objective, random_model

import langflow_jax
from langflow_jax import api
from langflow_jax.data import DataConfig, get_tokenizer, open_corpus
from langflow_jax.errors import UserError

QUICK = ("--estimator", "sde", "--steps", 2, "--rows", 4, "--json")


def exact_model(tokenizer="bytes", length=16):
    tokenizer = get_tokenizer(tokenizer)
    model = random_model("ar", tokenizer.vocab_size, length)
    return api.Model(dataclasses.replace(model.checkpoint, tokenizer=tokenizer))


def test_a_figure_on_training_text_says_so_wherever_it_is_shown(command, run, corpus, tmp_path):
    words = ("eval", "--checkpoint", run, "--data")
    trained = command(*words, corpus, *QUICK)
    assert trained["overlap"] > 0.8
    assert "overlaps the model's training text" in trained["warnings"][0]
    assert trained["warnings"][0] in command(*words, corpus, *QUICK[:-1])
    (other := tmp_path / "other.txt").write_text(corpus.read_text()[::-1])
    clean = command(*words, other, *QUICK)
    assert (clean["overlap"], clean["warnings"]) == (0, [])
    files = langflow_jax.write_report(run, tmp_path / "r.html", calls=0)
    assert all("of this text overlaps" in file.read_text() for file in files)


def test_users_text_is_read_as_the_models_own_was(corpus, tmp_path):
    (unseen := tmp_path / "unseen.txt").write_text(corpus.read_text()[::-1])
    settings = {"document": "paragraph", "packing": "unwrapped", "separator": False, "length": 16}
    trained_on = open_corpus(DataConfig(path=str(corpus), heldout_path=str(unseen), **settings))
    model = api.Model(dataclasses.replace(exact_model().checkpoint, reading=trained_on.reading))
    model.export(tmp_path / "export")
    for each in (model, langflow_jax.load(tmp_path / "export")):
        assert each.rows(unseen).fingerprint == trained_on.heldout.fingerprint
    assert model.rows(unseen, packing="wrapped").protocol["packing"] == "wrapped"
    assert model.rows(f"ptb:{unseen}").protocol["packing"] == "wrapped"


def test_an_option_need_suit_only_one_of_several_sources(command, run, corpus, tmp_path):
    (records := tmp_path / "a.jsonl").write_text('{"body": "the tide and the lamp"}\n' * 9)
    words = ("eval", "--checkpoint", run, "--field", "body", *QUICK, "--data", corpus, records)
    assert len(command(*words)["results"]) == 2


def test_rows_are_a_seeded_sample_of_the_whole():
    model = random_model("ar")
    tokens = np.repeat([[0] * 6, [3] * 6], 200, 0)
    whole = model.score(tokens)
    first, again, other = (model.score(tokens, rows=100, seed=seed) for seed in (0, 0, 1))
    assert first.nll == again.nll != other.nll
    assert first.nll == pytest.approx(whole.nll, abs=3 * first.stderr)
    assert first.protocol["sampled_from"] == 400
    assert "sampled_from" not in whole.protocol


def test_bits_a_byte_count_the_sampled_rows_own_bytes(tmp_path):
    """A row holds 14 letters of one byte or of three, so the corpus's mean would be wrong."""
    (file := tmp_path / "a.txt").write_text("a" * 1400 + "猫" * 1400)
    tokenizer = open_corpus(
        DataConfig(
            path=str(file),
            tokenizer="chars",
            heldout_path=str(shutil.copy(file, tmp_path / "b.txt")),
        )
    ).tokenizer
    model = api.Model(
        dataclasses.replace(random_model("ar", 4, 16).checkpoint, tokenizer=tokenizer)
    )
    figures = [model.score(model.rows(file), rows=1, seed=seed) for seed in range(8)]
    sizes = {round(x.nll * x.tokens / math.log(2) / x.bits_per_byte, 3) for x in figures}
    assert sizes == {14, 42}


def test_a_sample_of_texts_names_them():
    texts = ["a" * size for size in range(1, 11)]
    scored = exact_model().score(texts, rows=3).texts
    assert [text["tokens"] for text in scored] == [text["index"] + 2 for text in scored]
    assert [text["index"] for text in scored] != [0, 1, 2]


def test_unknown_tokens_are_counted_in_a_figure_and_refused_in_a_prompt():
    model = exact_model("google-bert/bert-base-uncased")
    figure = model.score("a 龘 b 龘").to_dict()
    assert figure["unknown_tokens"] == 2
    assert "2 of the 5 tokens are unknown" in figure["warnings"][0]
    with pytest.raises(UserError, match="cannot spell '龘'"):
        model.sample(1, prompt="a 龘")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "caf\udce9"}, "not UTF-8"),
        ({"infill": "a{1000000000}"}, "over the limit"),
        ({"length": 10**9}, "over the limit"),
        ({"steps": 10**9}, "over the limit"),
        ({"num": 10**9}, "over the limit"),
        ({"temperature": 1e-45}, "temperature"),
    ],
)
def test_a_sample_out_of_bounds_is_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        exact_model().sample(**options)


def test_steps_do_nothing_for_an_exact_likelihood():
    with pytest.raises(UserError, match="steps has no effect"):
        exact_model().score("text", steps=4)


@pytest.mark.parametrize("name", every_objective("ar", "duo", "langflow"))
def test_weights_that_overflow_give_no_sample(name):
    with pytest.raises(UserError, match="diverged"):
        random_model(name, spread=1e30).sample(1, steps=2)


def test_weights_are_refused_for_their_output_and_not_their_size():
    assert len(random_model("mdlm", spread=1.5).sample(1, steps=2)) == 1
    with pytest.raises(UserError, match="diverged"):
        random_model("mdlm", spread=40).sample(1, steps=2)


def test_a_checkpoint_that_is_pruned_during_a_sweep_is_skipped(run, monkeypatch, caplog):
    load = api.load

    def pruned(checkpoint, step, **options):
        shutil.rmtree(run / "checkpoints" / "2", ignore_errors=True)
        return load(checkpoint, step=step, **options)

    monkeypatch.setattr(api, "load", pruned)
    monkeypatch.setattr("langflow_jax.evaluation.evaluate.log.handlers", [caplog.handler])
    figures = langflow_jax.evaluate(run, step="all", estimator="sde", steps=2, rows=4)
    assert [figure["protocol"]["step"] for figure in figures] == [4]
    assert "Skipping step 2" in caplog.text
