"""The prepared folder: its splits, its safety, and its format."""

import argparse
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from langflow_jax.cli import prepare as command
from langflow_jax.data import (
    DataConfig,
    get_tokenizer,
    open_corpus,
    open_evaluation,
    preparation,
    prepare,
    splitting,
)
from langflow_jax.data.tokenizer import Bytes
from langflow_jax.errors import UserError

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("lookahead", [1 << 24, 500], ids=["small", "large"])
def test_every_document_is_in_exactly_one_split(write, lines, documents_of, monkeypatch, lookahead):
    monkeypatch.setattr(splitting, "LOOKAHEAD", lookahead)
    prepared = prepare([write("a.txt", lines * 2)], DataConfig(heldout_share=0.2, document="line"))
    train, heldout = (documents_of(prepared, split) for split in ("train", "heldout"))
    assert set(train).isdisjoint(heldout)
    assert sorted(train + heldout) == sorted(lines * 2)
    assert train == [line for line in lines * 2 if line in set(train)]
    assert len(heldout) / 800 == pytest.approx(0.2, abs=0.05)


def test_one_long_line_is_split_in_passages(write, lines, documents_of):
    text = " ".join(lines)
    prepared = prepare([write("a.txt", [text])], DataConfig())
    train, heldout = (documents_of(prepared, split) for split in ("train", "heldout"))
    assert "".join(sorted(train + heldout, key=text.index)) == text
    assert 0.04 < sum(map(len, heldout)) / len(text) < 0.08


def test_a_named_heldout_file_is_left_out_of_training(write, lines, tmp_path, documents_of):
    write("all/most.jsonl", lines[:300])
    config = DataConfig(heldout_path=write("all/rest.jsonl", lines[300:]))
    prepared = prepare([str(tmp_path / "all")], config)
    assert documents_of(prepared, "train") == lines[:300]
    assert documents_of(prepared, "heldout") == lines[300:]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "sp"])
def test_cutting_a_long_document_changes_no_token(
    name, named, write, lines, monkeypatch, tokens_of
):
    if name == "sp":  # its defaults mark the start of every text
        import sentencepiece

        model = Path(write("sp.model", b""))
        with model.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines),
                model_writer=file,
                vocab_size=60,
                remove_extra_whitespaces=False,
                minloglevel=2,
            )
        name = str(model)
    monkeypatch.setattr(splitting, "PASSAGE_SIZE", 50)
    tokenizer, text = named(name), "  ".join(lines)
    rows = open_evaluation(write("a.txt", [text]), tokenizer, 1, 10**6, packing="unwrapped")
    assert tokens_of(rows)[:, 0].tolist() == [*tokenizer.encode([text])[0], tokenizer.eos_id]


def test_workers_and_batches_do_not_change_the_files(write, lines, tmp_path, monkeypatch):
    path = write("a.txt", lines)
    whole = prepare([path], DataConfig(), tmp_path / "1", workers=1)
    monkeypatch.setattr(preparation, "BATCH_SIZE", 300)
    assert prepare([path], DataConfig(), tmp_path / "5", workers=5).manifest == whole.manifest


def test_an_interrupted_preparation_is_refused_and_resumes(write, lines, tmp_path, monkeypatch):
    path, out = write("a.jsonl", lines), tmp_path / "out"
    whole = prepare([path], DataConfig(), tmp_path / "whole")
    monkeypatch.setattr(preparation, "BATCH_SIZE", 1000)
    monkeypatch.setattr(preparation, "SECONDS_BETWEEN_SAVES", 0)
    seen, encode, interrupt = [], Bytes.encode, True

    def watched(self, texts):
        if interrupt and lines[300] in texts:
            raise KeyboardInterrupt
        seen.extend(texts)
        return encode(self, texts)

    monkeypatch.setattr(Bytes, "encode", watched)
    with pytest.raises(KeyboardInterrupt):
        prepare([path], DataConfig(), out)
    with (out / "train.tokens").open("ab") as file:
        file.write(b"written after the last save")
    with pytest.raises(UserError, match="only partly prepared"):
        open_corpus(DataConfig(path=str(out)))
    with pytest.raises(UserError, match="partly prepared from other text"):
        prepare([write("b.txt", lines[1:])], DataConfig(), out)
    seen.clear()
    interrupt = False
    assert prepare([path], DataConfig(), out).manifest == whole.manifest
    assert set(seen).isdisjoint(lines[:250])


def test_nothing_is_overwritten(write, lines, tmp_path):
    path, out = write("a.txt", lines), tmp_path / "out"
    manifest = prepare([str(tmp_path)], DataConfig(), out).manifest
    before = {file: file.stat().st_mtime_ns for file in out.iterdir()}
    assert prepare([str(tmp_path)], DataConfig(), out).manifest == manifest
    with pytest.raises(UserError, match="other settings"):
        prepare([path], DataConfig(separator=False), out)
    assert {file: file.stat().st_mtime_ns for file in out.iterdir()} == before
    for taken in (tmp_path, path):
        with pytest.raises(UserError, match="not an empty folder"):
            prepare([path], DataConfig(), taken)


@pytest.mark.parametrize("name", ["unfinished.json", "manifest.json"])
def test_another_tools_files_under_our_names_are_left_alone(write, lines, tmp_path, name):
    theirs = {write(f"out/{name}", b'{"my": "notes"}'), write("out/tokenizer.json", b"{}")}
    with pytest.raises(UserError, match="not an empty folder"):
        prepare([write("a.txt", lines)], DataConfig(), tmp_path / "out")
    assert set(map(str, (tmp_path / "out").iterdir())) == theirs


def test_a_folder_of_the_first_release_is_still_what_its_command_makes(write, lines, tmp_path):
    path, out = write("a.txt", lines), tmp_path / "out"
    manifest = prepare([path], DataConfig(revision=1), out).manifest
    assert manifest["job"] == "11e79c858774cbc7e359e698cdf8c4d0"  # as that release computes it
    old = {key: x for key, x in manifest.items() if key not in ("revision", "reading", "inputs")}
    old["splits"]["heldout"]["name"] = "held-out 0.1%"
    write("out/manifest.json", json.dumps(old).encode())
    assert prepare([path], DataConfig(), out).manifest == old
    assert (
        open_corpus(DataConfig(path=str(out))).heldout.protocol["split"] == "held-out 5.05%"
    )  # 1,005 of 19,891 bytes


def test_whole_files_are_not_cut_down_to_padded_rows(write, lines, tmp_path):
    path = write("a.txt", lines)
    corpus = open_corpus(DataConfig(path=path, packing="padded"))
    assert len(corpus.train) + len(corpus.heldout) == len(lines)
    prepare([path], DataConfig(), tmp_path / "out")
    with pytest.raises(UserError, match="--document line"):
        open_corpus(DataConfig(path=str(tmp_path / "out"), packing="padded"))


def test_a_run_inside_the_corpus_is_not_read_as_text(write, lines, tmp_path):
    write("a.txt", lines)
    corpus = open_corpus(DataConfig(path=str(tmp_path)))
    write("run/run.json", b'{"format_version": 2, "config": {}, "alphabet": {}}')
    write("run/checkpoints/1/commit_success.txt", ["Saved"])
    for path in (tmp_path, tmp_path / "**" / "*.txt"):
        assert open_corpus(DataConfig(path=str(path))).fingerprint == corpus.fingerprint


def test_a_second_writer_cannot_leave_a_corpus_that_looks_whole(
    write, lines, tmp_path, monkeypatch
):
    def intruded(self, texts, encode=Bytes.encode):
        write("out/train.tokens", b"theirs")
        return encode(self, texts)

    monkeypatch.setattr(Bytes, "encode", intruded)
    with pytest.raises(UserError, match="Another process"):
        prepare([write("a.txt", lines)], DataConfig(), tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_in_a_cluster_only_the_first_host_prepares(monkeypatch):
    monkeypatch.setenv("LANGFLOW_JAX_CLUSTER", "127.0.0.1:1,1,2")
    monkeypatch.setattr("langflow_jax.distributed.on_first", lambda _: None)
    command.run(argparse.Namespace())  # would fail at once if it went on


def test_a_corrected_file_can_be_prepared_into_the_same_folder(write, lines, tmp_path):
    with pytest.raises(UserError, match="line 2"):
        prepare([write("a.txt", b"fine\n\xff")], DataConfig(), tmp_path / "out")
    splits = prepare([write("a.jsonl", lines)], DataConfig(), tmp_path / "out").manifest["splits"]
    assert sum(split["documents"] for split in splits.values()) == len(lines)


def test_the_cache_is_shared_and_never_stale(write, lines):
    config = DataConfig(path=write("a.txt", lines))
    with ThreadPoolExecutor(4) as pool:
        (fingerprint,) = {corpus.fingerprint for corpus in pool.map(open_corpus, [config] * 4)}
    before = Path(config.path).stat()
    write("a.txt", lines[::-1])
    os.utime(config.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_corpus(config).fingerprint != fingerprint


@pytest.mark.parametrize("damage", [lambda raw: raw[:-2], lambda raw: b"\1" + raw[1:]])
def test_damage_is_noticed(tmp_path, damage):
    file = Path(shutil.copytree(FORMAT_1, tmp_path / "copy"), "train.tokens")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match="does not match the manifest"):
        open_corpus(DataConfig(path=str(file.parent), length=6))


def test_format_1_opens_for_ever(tokens_of, tmp_path):
    """Never regenerate this folder: users have others like it."""
    corpus = open_corpus(DataConfig(path=str(FORMAT_1), length=6))
    end = 256
    assert tokens_of(corpus.train).tolist() == [
        [end, *b"tide", end],
        [end, end, *b"lam", end],
        [end, *b"ps", end, *b"b", end],
    ]
    assert tokens_of(corpus.heldout).tolist() == [[end, *b"caf\xc3", end]]
    assert corpus.train.protocol["dropped_tokens"] == 3
    assert (
        corpus.fingerprint == "a3cb91527d2cd7e517338b270abb8d94"
    )  # a run checks it when it resumes
    newer = Path(shutil.copytree(FORMAT_1, tmp_path / "copy"), "manifest.json")
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        open_corpus(DataConfig(path=str(newer.parent)))


def test_evaluation_refuses_what_it_cannot_score_fairly(write, tmp_path):
    assert len(open_evaluation(str(FORMAT_1), Bytes(), 6, 257)) == 1
    np.save(tmp_path / "rows.npy", [[1, 300]])
    for source, tokenizer, size, message in [
        (FORMAT_1, get_tokenizer("text8"), 35, "prepared with the tokenizer bytes"),
        (write("a.txt", ["text"]), None, 257, "no tokenizer"),
        (write("a.txt", ["text"]), Bytes(), 16, "outside the model's vocabulary"),
        (tmp_path / "rows.npy", Bytes(), 257, "id 300, outside the vocabulary of 257"),
        (write("b.txt", ["a"]), Bytes(), 257, "too few for one row of 6.*--texts"),
    ]:
        with pytest.raises(UserError, match=message):
            open_evaluation(str(source), tokenizer, 6, size)
    with pytest.raises(UserError, match="prepared with EOS"):
        open_evaluation(str(FORMAT_1), Bytes(), 6, 257, separator=False)


def test_a_setting_without_effect_is_refused():
    for key, value in [("heldout_share", 0.5), ("separator", False), ("vocab_size", 300)]:
        with pytest.raises(UserError, match=f"data.{key}"):
            open_corpus(DataConfig(path=str(FORMAT_1), length=6, **{key: value}))


def test_unknown_tokens_are_counted_and_reported(write, named, caplog):
    open_evaluation(write("a.txt", ["a 🙂 b"]), named("google-bert/bert-base-uncased"), 4, 30522)
    assert "1 of 4 heldout tokens" in caplog.text


def test_the_command(write, lines, tmp_path, capsys):
    def run(*arguments):
        command.add_arguments(parser := argparse.ArgumentParser())
        command.run(parser.parse_args(["--tokenizer=bytes", *arguments]))
        return capsys.readouterr().out

    inputs = write("a.jsonl", lines[:9], "body"), write("b.txt", lines[9:])
    out = run(
        "--input", *inputs, "--field=body", "--document=line", f"--out={tmp_path}/out", "--json"
    )
    tokens = sum(split["tokens"] for split in json.loads(out)["splits"].values())
    assert tokens == sum(len(line.encode()) + 1 for line in lines)
    copy = write("ptb.valid.txt", [" a b ", " c "])
    out = run(f"--input=ptb:{copy}", f"--out={tmp_path}/ptb", "--evaluation-only")
    assert "heldout: 4 tokens in 2 documents" in out
