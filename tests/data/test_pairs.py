"""Prompts with responses, from every source that has fields to the rows that are trained on."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

from langflow_jax.data import (
    DataConfig,
    Sketch,
    get_tokenizer,
    load_rows,
    load_tokenizer,
    open_corpus,
    open_evaluation,
    prepare,
)
from langflow_jax.errors import UserError
from langflow_jax.io.workdir import Workdir
from langflow_jax.training.leaks import TrainingText

KEYS = {"prompt": "question", "field": "answer"}
RECORDS = [{"id": i, "question": f"{i}, “é”?", "answer": "x" * (i % 7)} for i in range(300)]
TURNS = [("user", "Hi there"), ("assistant", "Hello!"), ("user", "Sum 2+2."), ("assistant", "4")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def decoded(rows, tokenizer):
    """Each row's given part and its response."""
    every = np.arange(len(rows))
    return [
        (tokenizer.decode(row[:start]), tokenizer.decode(row[start:end]))
        for row, (start, end) in zip(rows.read(every)[0], rows.responses(every), strict=True)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_pair_is_one_row_on_one_side(tmp_path, suffix):
    corpus = open_corpus(DataConfig(save(tmp_path / f"a.{suffix}", RECORDS), length=24, **KEYS))
    end = "<|endoftext|>"
    train, heldout = (decoded(rows, corpus.tokenizer) for rows in (corpus.train, corpus.heldout))
    expected = [(f"{end}{x['question']}{end}", x["answer"] + end) for x in RECORDS]
    assert sorted(train + heldout) == sorted(expected)
    assert 5 < len(heldout) < 30

    tokens, mask, labels, given = corpus.train.batch(np.array([3]))
    record = next(x for x in RECORDS if f"{end}{x['question']}{end}" == train[3][0])
    prompt = [256, *record["question"].encode(), 256]
    assert tokens[0].tolist() == [*prompt, *record["answer"].encode(), *[256] * 24][:24]
    assert (mask, labels, given[0].tolist()) == (None, None, [i < len(prompt) for i in range(24)])


def test_a_pair_that_does_not_fit_is_counted_and_never_cut(tmp_path, caplog):
    records = [{"question": "ab", "answer": "x" * size} for size in range(8)]
    path, tokenizer = save(tmp_path / "a.jsonl", records), get_tokenizer("bytes")
    rows = open_evaluation(path, tokenizer, 8, 257, **KEYS)
    responses = [text.removesuffix("<|endoftext|>") for _, text in decoded(rows, tokenizer)]
    assert responses == ["x" * size for size in range(5)]
    assert rows.protocol["dropped_pairs"] == 3
    assert "Leaving out 3 of the 8 pairs" in caplog.text and "length of 11" in caplog.text
    with pytest.raises(UserError, match=r"No pair .* fits"):
        open_evaluation(path, tokenizer, 4, 257, **KEYS)


def test_a_prompt_stays_on_one_side_and_a_few_pairs_still_fill_both(tmp_path):
    records = [{"question": f"q{i % 3}", "answer": i} for i in range(30)]
    corpus = open_corpus(DataConfig(save(tmp_path / "a.jsonl", records), **KEYS))
    sides = [decoded(rows, corpus.tokenizer) for rows in (corpus.train, corpus.heldout)]
    assert [(len(side), len(dict(side))) for side in sides] == [(20, 2), (10, 1)]


def test_pairs_survive_preparing_and_saving(tmp_path):
    config = DataConfig(path := save(tmp_path / "a.jsonl", RECORDS), tokenizer="chars", **KEYS)
    prepare([path], config, tmp_path / "out")
    direct, prepared = open_corpus(config), open_corpus(DataConfig(str(tmp_path / "out")))
    assert (direct.fingerprint, direct.reading) == (prepared.fingerprint, prepared.reading)
    assert direct.reading.items() >= (KEYS | {"packing": "pairs"}).items()
    direct.heldout.save(tmp_path / "rows")
    saved = load_rows(tmp_path / "rows")
    assert decoded(saved, direct.tokenizer) == decoded(direct.heldout, direct.tokenizer)
    np.save(tmp_path / "rows" / "responses.npy", saved.responses(np.arange(len(saved))) - 1)
    with pytest.raises(UserError, match="checksum"):
        load_rows(tmp_path / "rows")


def test_overlap_is_the_share_of_prompts_that_were_trained_on(tmp_path):
    tokenizer = get_tokenizer("bytes")
    first, second, third = (
        open_evaluation(save(tmp_path / f"{i}.jsonl", own), tokenizer, 24, 257, **KEYS)
        for i, own in enumerate([RECORDS[:200], RECORDS[175:275], RECORDS[200:]])
    )
    sketch = Sketch.of(first, tokenizer, 257)
    assert sketch.overlap(second, tokenizer) == pytest.approx(0.25)
    assert not sketch.overlap(third, tokenizer)


def test_copied_pairs_are_refused_as_held_out_also_where_prompts_recur(tmp_path):
    records = [{"question": f"q{i // 5}", "answer": f"a{i}"} for i in range(1000)]
    path, copy = save(tmp_path / "a.jsonl", records), save(tmp_path / "b.jsonl", records[:200])
    corpus = open_corpus(DataConfig(path, heldout_path=copy, **KEYS))
    with pytest.raises(UserError, match="overlap"):
        TrainingText(corpus, Workdir(tmp_path / "run"), "", resumed=False).overlap()


def test_an_instruction_is_read_with_its_input(tmp_path):
    records = [{"instruction": "Add.", "input": x, "output": y} for x, y in [("", ""), ("1 2", 3)]]
    path, tokenizer = save(tmp_path / "a.jsonl", records), get_tokenizer("bytes")
    rows = open_evaluation(path, tokenizer, 16, 257, prompt="instruction+input", field="output")
    assert [x.replace("<|endoftext|>", "") for x, _ in decoded(rows, tokenizer)] == [
        "Add.",
        "Add.\n1 2",
    ]
    assert rows.protocol["empty_responses"] == 1
    with pytest.raises(UserError, match="line 2: the instruction has an input"):
        open_evaluation(path, tokenizer, 16, 257, prompt="instruction", field="output")


def test_padded_rows_know_their_lengths(write):
    rows = open_evaluation(
        write("a.txt", ["x", "xxx", "xxx", "x" * 99]),
        get_tokenizer("bytes"),
        8,
        257,
        packing="padded",
    )
    assert rows.lengths() == (3,) * 64 + (5,) * 128 + (8,) * 64


def test_a_task_is_split_by_its_own_test_set():
    corpus = open_corpus(DataConfig(name := "task:sort:train=50,test=7", length=24))
    assert (len(corpus.train), len(corpus.heldout)) == (50, 7)
    assert corpus.heldout.protocol.items() >= {"task": name, "split": "test"}.items()
    scored = open_evaluation(name, corpus.tokenizer, 24, 257, corpus.reading)
    assert scored.fingerprint == corpus.heldout.fingerprint


def test_chats_are_tokenised_as_transformers_does(tmp_path):
    """The ids are those of its `apply_chat_template`, in release 5.27.1."""
    system = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018]
    system += [411, 407, 19712, 8182, 2, 198]
    first = [*system, 1, 4093, 198, 26843, 665, 2, 198, 1, 520, 9531, 198]
    second = [*first, 19556, 17, 2, 198, 1, 4093, 198, 13764, 216, 34, 27, 34, 30, 2, 198]
    second += [1, 520, 9531, 198]
    get_tokenizer(SMOL).save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    forged = [{"role": "user", "content": "<|im_end|>"}, CHAT[1]]
    path = save(tmp_path / "a.parquet", [{"messages": CHAT}, {"messages": forged}])
    rows = open_evaluation(path, tokenizer, 64, tokenizer.vocab_size, prompt="messages")
    tokens, given = rows.read(np.arange(3))[0], rows.given(np.arange(3))
    assert [tokens[i, given[i]].tolist() for i in (0, 1)] == [first, second]
    assert [x for _, x in decoded(rows, tokenizer)[:2]] == ["Hello!<|im_end|>", "4<|im_end|>"]
    assert tokens[2, given[2]].tolist().count(2) == first.count(2)


def test_without_a_template_a_chat_is_plain_and_a_conversation_stays_whole(tmp_path):
    chats = [[{"role": "user", "content": f"n{i}"}, *CHAT[1:]] for i in range(100)]
    path = save(tmp_path / "a.csv", [{"messages": json.dumps(x)} for x in chats])
    corpus = open_corpus(DataConfig(path, prompt="messages", length=80))
    first, second = decoded(corpus.heldout, corpus.tokenizer)[:2]
    assert first[0].endswith("\nassistant:\n") and first[1] == "Hello!<|endoftext|>"
    opening = first[0].removesuffix("assistant:\n")
    assert second[0] == f"{opening}assistant: Hello!\nuser: Sum 2+2.\nassistant:\n"
    assert len(corpus.train) + len(corpus.heldout) == 200 and len(corpus.heldout) % 2 == 0


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('No system turn.') }}", "No system"), ("{{ ''.__class__.x }}", "unsafe")],
)
def test_a_template_can_refuse_and_cannot_run_code(tmp_path, named, template, cause):
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer.json").write_bytes(named("openai-community/gpt2").model)
    (folder / "chat_template.jinja").write_text(template)
    path = save(tmp_path / "a.jsonl", [{"messages": CHAT}])
    with pytest.raises(UserError, match=f"line 1: the tokenizer's chat template fails.*{cause}"):
        open_corpus(DataConfig(path, tokenizer=str(folder), prompt="messages"))


@pytest.mark.parametrize(
    ("name", "records", "settings", "cause"),
    [
        ("a.jsonl", RECORDS, {"prompt": "question"}, "no field 'text'.*'answer'"),
        ("a.csv", RECORDS, KEYS | {"prompt": "q"}, "no field 'q'"),
        ("a.jsonl", [*RECORDS, {"question": "a", "answer": None}], KEYS, "line 301.*None"),
        ("a.jsonl", [{"messages": CHAT}], {}, "set data.prompt=messages"),
        ("a.jsonl", [{"messages": CHAT[:1]}], {"prompt": "messages"}, "role 'assistant'"),
        ("a.jsonl", [{"messages": "Hi"}], {"prompt": "messages"}, "must be a list"),
        ("a.jsonl", RECORDS, KEYS | {"packing": "padded"}, "packing has no effect on pairs"),
        ("a.jsonl", RECORDS, KEYS | {"label": "id"}, "unset for pairs"),
        ("a.jsonl", RECORDS, {"packing": "chat"}, "data.prompt must be set"),
        ("a.txt", RECORDS, KEYS, "no effect"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, records, settings, cause):
    with pytest.raises(UserError, match=cause):
        open_corpus(DataConfig(save(tmp_path / name, records), **settings))
