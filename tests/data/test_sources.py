"""Files as users save them give the clean file's tokens, or an error that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import pyarrow.feather
import pytest
from etils import epath

from langflow_jax import limits
from langflow_jax.data import (
    DataConfig,
    listing,
    open_corpus,
    open_evaluation,
    prepare,
    python_docs,
    readers,
)
from langflow_jax.data.tokenizer import Bytes
from langflow_jax.errors import UserError
from langflow_jax.io import storage


def fingerprint(path, **settings):
    return open_corpus(DataConfig(path=path, **settings)).fingerprint


def read(path, **settings):
    parts = readers.read_file(epath.Path(path), DataConfig(**settings))
    return "".join(text + "¶" * last for text, last in parts).split("¶")[:-1]


def zipped(raw, name="data"):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, raw)
        archive.writestr(f"__MACOSX/._{name}", b"\0")
    return content.getvalue()


def table(texts, **dialect):
    rows = [["id", "text", "note"], *([i, text, "a, b"] for i, text in enumerate(texts))]
    csv.writer(content := io.StringIO(), **dialect).writerows(rows)
    return content.getvalue().encode()


def arrow(texts, new):
    data = pyarrow.table({"id": range(len(texts)), "text": texts})
    with new(content := io.BytesIO(), data.schema) as writer:
        writer.write_table(data, 2)
    return content.getvalue()


def as_json(texts, **options):
    return json.dumps([{"meta": {"text": []}, "text": text} for text in texts], **options).encode()


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


LAYOUTS = {
    "a.json": as_json,
    "pretty.json": lambda texts: as_json(texts, indent=2, ensure_ascii=False),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "a.jsonlines": json_lines,
    "a.jsonl.00": json_lines,
    "corpus.zip": lambda texts: zipped(json_lines(texts), "corpus.jsonl"),
    "table.zip": lambda texts: zipped(table(texts), "table.csv"),
    "a.csv": table,
    "semicolons.CSV": lambda texts: b"\xef\xbb\xbf" + table(texts, delimiter=";") + b";;\r\n",
    "a.tsv": lambda texts: table(texts, delimiter="\t"),
    "a.arrow": lambda texts: arrow(texts, pyarrow.ipc.new_stream),
    "a.feather": lambda texts: arrow(texts, pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("part_size", [7, 1 << 20])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_format_gives_the_same_texts(name, write, monkeypatch, part_size):
    monkeypatch.setattr(readers, "PART_SIZE", part_size)
    rng = random.Random(0)
    texts = ["x" + "".join(rng.choices('ab ,;\t"\\\né🙂“u]}', k=size)) for size in range(60)]
    assert read(write(name, LAYOUTS[name](texts))) == texts


VARIANTS = {
    "bom{}": lambda raw: b"\xef\xbb\xbf" + raw,
    "joined files{}": lambda raw: raw.replace(b"\n", b"\n\xef\xbb\xbf", 3),
    "crlf{}": lambda raw: raw.replace(b"\n", b"\r\n"),
    "cr{}": lambda raw: raw.replace(b"\n", b"\r"),
    "blank lines{}": lambda raw: b"\n" + raw.replace(b"\n", b"\n \t\n\n"),
    "no final newline{}": lambda raw: raw[:-1],
    "mes données/été [1]{}": bytes,
    "a{}.gz": gzip.compress,
    "a{}.xz": lzma.compress,
    "a{}.bz2": bz2.compress,
    "a{}.zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
    "a{}.zip": zipped,
}


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_files_tokens(name, suffix, write, lines):
    raw = epath.Path(write("clean" + suffix, lines)).read_bytes()
    variant = write(name.format(suffix), VARIANTS[name](raw))
    settings = {"document": "line"} if suffix == ".txt" else {}
    assert fingerprint(variant, **settings) == fingerprint(write("clean.parquet", lines))


def test_parquet_fields_folders_and_globs(write, lines, tmp_path):
    expected = fingerprint(write("clean.jsonl", lines))
    assert fingerprint(write("a.parquet", [*lines, "", " "], "body"), field="body") == expected
    write("many/b/2.txt", lines[100:])
    write("many/a/1.txt", lines[:100])
    write("many/.DS_Store", b"\0\1")
    for path in ("many", "many/*/*.txt", "many/**/?.txt"):
        assert fingerprint(str(tmp_path / path), document="line") == expected


@pytest.mark.parametrize("part_size", [3, 4, 5, 1000])
def test_document_units(write, monkeypatch, part_size):
    monkeypatch.setattr(readers, "PART_SIZE", part_size)
    path = write("a.txt", b"\n one\r\ntwo     2 \n\n \nthree\n\n")
    assert read(path, document="line") == [" one", "two     2 ", "three"]
    assert read(path, document="paragraph") == [" one\ntwo     2 ", "three"]
    assert read(path) == read(path, document="file") == [" one\ntwo     2 \n\n \nthree"]


@pytest.mark.parametrize("seed", range(20))
def test_plain_text_is_the_same_however_it_arrives(write, monkeypatch, seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["a", "bc", " ", "  ", "\n", "\n\n", "<END>", "<E"], k=300))
    expected = []
    for document in text.split("<END>"):
        rows = document.split("\n")
        filled = [number for number, row in enumerate(rows) if row.strip()]
        expected += ["\n".join(rows[filled[0] : filled[-1] + 1])] if filled else []
    monkeypatch.setattr(readers, "PART_SIZE", seed + 1)
    assert read(write("a.txt", text.encode()), delimiter="<END>") == expected


@pytest.mark.parametrize(
    "rows",
    [
        ["sep=;", "ID;TEXT", "1;a, b", "2;c"],
        ["id, text", '1, "a, b"', "2, c"],
        ["text,id", '"a, b",1,', "", "text,id", "c,2"],
    ],
)
def test_tables_as_people_save_them(write, rows):
    assert read(write("a.csv", rows)) == ["a, b", "c"]


def test_a_delimiter_fasta_and_a_named_format(write):
    stories = write("a.txt", ["A fox.", "It hid.", "<|endoftext|>", "A boy.", "<|endoftext|>"])
    assert read(stories, delimiter="<|endoftext|>") == ["A fox.\nIt hid.", "A boy."]
    assert "<|endoftext|>" in read(stories, format="text")[0]
    assert read(write("a.fa", [">one", "ACG", "TT", "", ">two | x", "GG"])) == ["ACGTT", "GG"]
    assert read(write("part-00000", json_lines(["a", "b"])), format="jsonl") == ["a", "b"]
    raw = write("a.tsv", ["id\ttext", '1\t"Go," he said', '2\t"'])
    assert read(raw, format="raw_tsv") == ['"Go," he said', '"']


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.csv", b"text\n"), ("a.fa", b">a\n")]
)
def test_an_endless_record_is_refused_at_the_limit(write, monkeypatch, name, start):
    monkeypatch.setattr(limits, "RECORD", 1 << 21)
    with pytest.raises(UserError, match="longer than the limit"):
        read(write(f"{name}.gz", gzip.compress(start + b"a" * (1 << 24), 1)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n\ncaf\xe9\n", r"a\.txt, line 3: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16"), r"a\.txt, line 1: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), r"a\.txt, line 1: this is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', r"a\.jsonl, line 2: broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', r"line 3: no field 'text', only \['body'\]"),
        ("a.jsonl", b'{"text": null}', r"line 1: 'text' holds None"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"line 1: this is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n["b"]', r"line 2: expected an object"),
        ("a.json", b'[{"text": "a"},\n', r"ends inside its array"),
        ("a.json", b'["a"]\n["b"]', r"line 2: expected objects, or a single array"),
        pytest.param("a.jsonl", b'{"a": ' + b"[" * 100_000, r"line 1: .* nested", id="deep"),
        ("part-00000", json_lines(["a"]), r"looks like JSON.*data\.format=json"),
        ("a.txt", b'[\n {"text": "a"}]', r"looks like JSON"),
        ("part-00001", table(["a"]), r"looks like a table.*format=csv"),
        ("a.txt", b">chr1\n" + b"ACGT" * 15, r"looks like FASTA"),
        ("a.txt", b"One.<|endoftext|>Two.", r"data\.delimiter"),
        ("part-2", b"id,content\n1,a b", r"looks like a table"),
        pytest.param("a.txt", b"Long.\n" * 400_000 + b"<|endoftext|>", "data.delimiter", id="late"),
        ("a.xlsx", b"PK", r"convert it"),
        ("a.parquet", ["a", None], r"a\.parquet, row 2: 'text' holds None"),
        ("a.parquet", b"PAR1", r"Cannot read .*a\.parquet"),
        ("a.txt.gz", gzip.compress(b"text\n" * 99, mtime=0)[:-9], r"Cannot read .*a\.txt\.gz"),
        ("a.csv", b"id,text\n1,a\n2,b, c", r"a\.csv, line 3: 3 cell"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"c\n3,d', r"a\.csv, line 4: unexpected end"),
        ("a.csv", b"My data\nid,text\n1,a", r"line 1: no field 'text', only \['My data'\]"),
        ("a.tsv", b'id\ttext\n1\t"Go," he said', r"line 2: .*raw_tsv"),
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.txt", b"\n \n", r"a\.txt is empty"),
        ("a.jsonl", json_lines(["the same line"] * 99), r"too little distinct text"),
        ("a.jsonl", json_lines(map(str, range(20))), r"too few for one row of 64"),
    ],
)
def test_bad_files(write, name, content, message):
    with pytest.raises(UserError, match=message):
        open_corpus(DataConfig(path=write(name, content)))


@pytest.mark.parametrize("part_size", [3, 4, 7])
@pytest.mark.parametrize("ends", [["\n"], ["\r\n"], ["\r"], ["\n", "\r", "\r\n"]])
def test_a_bad_byte_is_placed_after_many_blocks(write, monkeypatch, part_size, ends):
    monkeypatch.setattr(readers, "PART_SIZE", part_size)
    text = "".join("é" * (1 + n % 9) + ends[n // 20 % len(ends)] for n in range(60))
    with pytest.raises(UserError, match="line 61: this is not UTF-8"):
        read(write("a.txt", text.encode() + b"a" * 20 + b"\xff"))


@pytest.mark.parametrize("ascii_only", [True, False])
def test_a_json_line_too_long_to_parse_at_once(write, monkeypatch, ascii_only):
    monkeypatch.setattr(readers, "PART_SIZE", 100)
    escapes = "".join(random.Random(0).choices('ab "\\\né🙂“u', k=30_000))
    texts = [escapes, "short", "é🙂" * 400_000, "tail"]
    records = [{"meta": {"text": "x" * 500}, "text": text} for text in texts]
    path = write(
        "a.jsonl", "\n".join(json.dumps(r, ensure_ascii=ascii_only) for r in records).encode()
    )
    assert read(path) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"the same line\n" * 99, "too little distinct text"),
        (b"one\ntwo\nthree\n", "too few for one row of 64"),
    ],
)
def test_too_few_lines(write, content, message):
    with pytest.raises(UserError, match=message):
        open_corpus(DataConfig(path=write("a.txt", content), document="line"))


def test_a_record_keeps_its_control_characters(write):
    texts = ["a\0b\r\nc\u2028d ", "e"]
    assert read(write("a.jsonl", texts)) == read(write("a.parquet", texts)) == texts


def test_bad_paths(write, lines, tmp_path):
    with pytest.raises(UserError, match=r"no field 'body', only \['text'\]"):
        fingerprint(write("mixed/a.parquet", lines), field="body")
    write("mixed/notes.md", ["About this data"])
    for name, message in [("gone.txt", "not exist"), ("*.gone", "no files"), ("mixed", "mixes")]:
        with pytest.raises(UserError, match=message):
            fingerprint(str(tmp_path / name))
    with pytest.raises(UserError, match="Download it"):
        fingerprint("http://127.0.0.1/a.txt")


def test_what_is_no_data_is_passed_over_and_every_file_is_named(write, lines, tmp_path, caplog):
    caplog.set_level("INFO", "langflow_jax")
    data = [write("books/a.txt", lines[:200]), write("books/train_robbery.txt", lines[200:])]
    for name in ("README.md", "LICENSE", "a.txt.bak", "a.txt~"):
        write(f"books/{name}", ["No data"])
    assert prepare([str(tmp_path / "books")], DataConfig()).manifest["inputs"]["files"] == data
    assert "a.txt, train_robbery.txt. Passing over LICENSE, README.md, a.txt.bak" in caplog.text


@pytest.mark.parametrize(
    "layout", ["{}.jsonl", "wiki.{}.jsonl", "{}/0.jsonl", "data/{}-00000-of-00001.parquet"]
)
def test_a_folder_of_named_splits_is_read_as_such(write, lines, tmp_path, documents_of, layout):
    splits = {"train": lines[:300], "valid": lines[300:350], "test": lines[350:]}
    files = {name: write(f"set/{layout.format(name)}", own) for name, own in splits.items()}
    write("set/dataset_dict.json", b"{}")
    prepared = prepare([folder := str(tmp_path / "set")], DataConfig())
    assert documents_of(prepared, "train") == splits["train"]
    assert documents_of(prepared, "heldout") == splits["valid"]
    assert prepared.manifest["splits"]["heldout"]["name"] == "validation"
    whole, test = (open_evaluation(x, Bytes(), 8, 257) for x in (folder, files["test"]))
    assert (whole.fingerprint, whole.protocol["split"]) == (test.fingerprint, "test")
    with pytest.raises(UserError, match="heldout_share has no effect"):
        fingerprint(folder, heldout_share=0.5)


def test_classes_have_the_folders_validation_split(write, lines, tmp_path):
    for name, texts in (("train", lines[:300]), ("validation", lines[300:])):
        records = ({"text": text, "kind": i % 2} for i, text in enumerate(texts))
        write(f"set/{name}.jsonl", "\n".join(map(json.dumps, records)).encode())
    corpus = open_corpus(DataConfig(path=str(tmp_path / "set"), label="kind", packing="padded"))
    assert (len(corpus.train), len(corpus.heldout)) == (300, 100)
    assert corpus.heldout.protocol["split"] == "validation"


def test_books_are_not_splits(write, lines, tmp_path):
    for name in ("night_train", "the_acid_test", "val_mcdermid"):
        write(f"books/{name}.txt", lines)
    assert prepare([str(tmp_path / "books")], DataConfig()).manifest["inputs"]["count"] == 3


@pytest.mark.parametrize("names", [("train", "test"), ("a_train", "a_eval"), ("train-0", "dev-0")])
def test_a_stray_file_among_named_splits_is_not_guessed_at(write, lines, tmp_path, names):
    for name in (*names, "extra"):
        write(f"set/{name}.txt", lines)
    with pytest.raises(UserError, match=r"extra\.txt, which belong to none"):
        fingerprint(str(tmp_path / "set"))


def test_a_bucket_as_source_and_as_destination(bucket, write, lines, tokens_of):
    local = open_corpus(DataConfig(path=write("a.txt", lines)))
    epath.Path(f"{bucket}/raw/a.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert fingerprint(f"{bucket}/raw") == fingerprint(f"{bucket}/raw/*.gz") == local.fingerprint
    epath.Path(f"{bucket}/prepared").mkdir()
    prepare([f"{bucket}/raw"], DataConfig(), f"{bucket}/prepared")
    remote = open_corpus(DataConfig(path=f"{bucket}/prepared"))
    assert (tokens_of(remote.train) == tokens_of(local.train)).all()


def test_a_folders_placeholder_is_not_one_of_its_files(monkeypatch):
    """This runs gcsfs itself, on the answers that the service gives about these objects."""
    from gcsfs.core import GCSFileSystem

    names = ["raw/", "raw/a.jsonl", "raw/empty/", "raw/b/", "raw/b/b"]
    objects = {x: {"name": x, "bucket": "bucket", "size": int(x[-1] != "/")} for x in names}

    class Service(GCSFileSystem):
        cachable = False

        async def _call(self, method, path, *args, prefix="", delimiter="", **options):
            if len(args) == 2:
                if args[1] not in objects:
                    raise FileNotFoundError(args[1])
                return objects[args[1]]
            rests = [x.removeprefix(prefix) for x in names if x.startswith(prefix)]
            deeper = [rest for rest in rests if delimiter and "/" in rest]
            return {
                "kind": "storage#objects",
                "items": [objects[prefix + rest] for rest in rests if rest not in deeper],
                "prefixes": sorted({f"{prefix}{rest.split('/')[0]}/" for rest in deeper}),
            }

    service = Service(token="anon", endpoint_url="http://127.0.0.1:1")
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: service)
    raw = epath.Path("gs://bucket/raw")
    assert storage.children(raw / "empty") == []
    assert storage.children(raw / "b") == [raw / "b/b"]
    for name in ("", "/*"):
        assert listing.list_files(f"{raw}{name}") == [raw / "a.jsonl", raw / "b/b"]


def test_python_docs_is_a_megabyte_of_prose():
    paragraphs = list(python_docs.paragraphs())
    assert sum(map(len, paragraphs)) > 1_000_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert not [text for text in paragraphs if ">>>" in text or "\n" in text]
    assert any("Assert statements" in text for text in paragraphs)  # the language reference


@pytest.mark.parametrize(
    "setting", [{"length": 2}, {"packing": "x"}, {"document": "x"}, {"heldout_share": 1.0}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=f"data.{next(iter(setting))} must be"):
        DataConfig(**setting)
