import json
from pathlib import Path

import numpy as np
import pytest

from langflow_jax.data import DataConfig, get_tokenizer, load_tokenizer, open_corpus, prepare
from langflow_jax.data.subwords import train_sentencepiece
from langflow_jax.errors import UserError

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"


@pytest.fixture(scope="module")
def trained(lines):
    return train_sentencepiece(lines, 340)


@pytest.fixture
def tokenizer(request, named, trained):
    return trained if request.param == "trained" else named(request.param)


def small_json(model, specials=()):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": s, "special": True, **flags} for i, s in enumerate(specials)]
    spec = dict.fromkeys(["normalizer", "post_processor", "decoder", "padding", "truncation"])
    spec |= {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return json.dumps(spec | {"added_tokens": added, "model": model}).encode()


@pytest.mark.parametrize("tokenizer", ["bytes", "text8", GPT2, BERT, "trained"], indirect=True)
def test_a_saved_tokenizer_is_the_same_and_decodes_every_id(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert loaded.describe() == tokenizer.describe()
    ids = np.random.default_rng(0).permutation(tokenizer.vocab_size)
    assert loaded.decode(ids) == tokenizer.decode(ids) != ""
    assert loaded.decode([]) == ""


@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, "trained"], indirect=True)
def test_round_trip(tokenizer):
    texts = ["  Two  spaces,\ta tab\nand 中文 🙂 ", "", "<|endoftext|> </s>"]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts


@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, BERT, "trained"], indirect=True)
def test_spellings_of_special_tokens_are_ordinary_text(tokenizer):
    (ids,) = tokenizer.encode(["[MASK] [CLS] [SEP] [PAD] <|endoftext|> <s> </s>"])
    specials = {getattr(tokenizer, f"{role}_id") for role in ("mask", "bos", "eos", "sep", "pad")}
    assert specials.isdisjoint(ids.tolist())


def test_a_unigram_model_does_not_find_the_mask_in_its_own_vocabulary(write):
    specials = ["<unk>", "</s>", "<mask>"]
    vocab = [[token, 0.0] for token in specials] + [[c, -5.0] for c in "<mask>"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": vocab}
    tokenizer = get_tokenizer(write("t.json", small_json(model, specials)))
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.mask_id) == (1, 1, 2)
    assert tokenizer.encode(["<mask>"])[0].tolist() == [3, 4, 5, 6, 7, 8]


def test_ids_past_65536_and_a_tokenizer_without_an_end_token(write, tokens_of):
    vocab = {f"w{i}": i for i in range(70_000)}
    name = write("t.json", small_json({"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}))
    text = [f"w{i} w{i}" for i in range(69_900, 70_000)]
    corpus = open_corpus(DataConfig(path=write("a.jsonl", text), tokenizer=name, length=5))
    assert corpus.vocab_size == 70_001
    rows = np.concatenate([tokens_of(corpus.train), tokens_of(corpus.heldout)]).tolist()
    assert sorted(rows) == [[70_000, i, i, 70_000, 70_000] for i in range(69_900, 70_000)]


def test_chars_takes_its_alphabet_from_the_corpus(write, tmp_path):
    texts = [
        "".join(np.random.default_rng(i).choice(list("ACGT猫\n"), 50)) + "A" for i in range(99)
    ]
    prepare([write("a.jsonl", texts)], DataConfig(tokenizer="chars"), tmp_path / "out")
    tokenizer = get_tokenizer(str(tmp_path / "out"))
    (ids,) = tokenizer.encode(["\nA猫N"])
    assert (ids.tolist(), tokenizer.vocab_size, tokenizer.eos_id) == ([0, 1, 5, 6], 8, 7)
    assert tokenizer.is_unknown(ids).tolist() == [False, False, False, True]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts


@pytest.mark.parametrize(("size", "advice"), [(40, r"need 2\d\d\. Raise"), (9000, "at most")])
def test_a_sentencepiece_size_that_cannot_be_had_names_one_that_can(write, lines, size, advice):
    with pytest.raises(UserError, match=advice):
        prepare([write("a.jsonl", lines)], DataConfig(tokenizer=f"sentencepiece:{size}"))


@pytest.mark.parametrize("name", ["bytes", GPT2])
def test_the_lengths_of_a_texts_tokens_add_up_to_its_bytes(named, name):
    text, tokenizer = "Ünïcode , 中文 🙂 and\n\n spaces .", named(name)
    ids = np.r_[tokenizer.bos_id, tokenizer.encode([text])[0]]
    assert tokenizer.byte_lengths(ids).sum() == len(text.encode())


def test_fingerprints_never_change(named):
    """They are stored with corpora and runs, which other library versions must open."""
    assert {name: named(name).fingerprint for name in ("bytes", GPT2, BERT)} == {
        "bytes": "08d4f9df85ebab8c3400176688f6dbbe",
        GPT2: "f325f2d580f7f8936ddac1aedc22a370",
        BERT: "a0c45d3b749ff6b1fb0ad65bd45bb760",
    }


def test_a_fingerprint_follows_behaviour_and_not_the_file(named, write):
    spec = json.loads(named(BERT).model)
    same = get_tokenizer(write("same.json", json.dumps(spec, indent=2).encode()))
    spec["normalizer"]["lowercase"] = False
    cased = get_tokenizer(write("cased.json", json.dumps(spec).encode()))
    assert same.fingerprint == named(BERT).fingerprint != cased.fingerprint


def test_sentencepiece_is_trained_on_the_training_split_alone(write, lines, tmp_path):
    heldout = write("heldout.jsonl", ["zzzz zzzz zzzz"] * 500)
    config = DataConfig(tokenizer="sentencepiece:340", heldout_path=heldout)
    tokenizer = prepare([write("a.jsonl", lines)], config, tmp_path / "out").tokenizer
    assert tokenizer.vocab_size == 340
    assert [len(ids) for ids in tokenizer.encode([" harbour", "zzzz"])] == [1, 4]
    from_file = get_tokenizer(str(tmp_path / "out" / "tokenizer.model"))
    assert from_file.fingerprint == tokenizer.fingerprint


def test_mistakes(write, lines, tmp_path, trained):
    for name, message in [
        ("missing.json", "does not exist"),
        ("not a name", "is not a file"),
        (write("bad.json", b"{}"), "not a Hugging Face tokenizer"),
        (write("bad.model", b"junk"), "not a SentencePiece model"),
        ("sentencepiece:300", "trained on a corpus"),
    ]:
        with pytest.raises(UserError, match=message):
            get_tokenizer(name)
    with pytest.raises(UserError, match="Cannot train sentencepiece:50000"):
        train_sentencepiece(lines, 50_000)
    with pytest.raises(UserError, match="holds 'T'"):
        get_tokenizer("text8").encode(["The end"])
    trained.save(tmp_path / "t")
    with pytest.raises(UserError, match="another tokenizer"):
        get_tokenizer("bytes").save(tmp_path / "t")
    Path(tmp_path, "t", "tokenizer.model").write_bytes(train_sentencepiece(lines, 330).model)
    with pytest.raises(UserError, match="not the tokenizer that was saved"):
        load_tokenizer(tmp_path / "t")
