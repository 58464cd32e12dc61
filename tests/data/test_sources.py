"""Files as users save them give the clean file's tokens, or an error that names the place."""

import bz2
import gzip
import json
import lzma
import random

import pytest
from etils import epath

from langflow_jax import storage
from langflow_jax.data import DataConfig, open_corpus, prepare, python_docs, readers, sources
from langflow_jax.errors import UserError


def fingerprint(path, **settings):
    return open_corpus(DataConfig(path=path, **settings)).fingerprint


def read(path, document="line"):
    parts = readers.read_file(epath.Path(path), "text", document)
    return "".join(text + "¶" * last for text, last in parts).split("¶")[:-1]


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
}


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_files_tokens(name, suffix, write, lines):
    raw = epath.Path(write("clean" + suffix, lines)).read_bytes()
    variant = write(name.format(suffix), VARIANTS[name](raw))
    assert fingerprint(variant) == fingerprint(write("clean.txt", lines))


def test_parquet_fields_folders_and_globs(write, lines, tmp_path):
    expected = fingerprint(write("clean.txt", lines))
    assert fingerprint(write("a.parquet", [*lines, "", " "], "body"), field="body") == expected
    write("many/b/2.txt", lines[100:])
    write("many/a/1.txt", lines[:100])
    write("many/.DS_Store", b"\0\1")
    for path in ("many", "many/*/*.txt", "many/**/?.txt"):
        assert fingerprint(str(tmp_path / path)) == expected


@pytest.mark.parametrize("part_size", [3, 4, 5, 1000])
def test_document_units(write, monkeypatch, part_size):
    monkeypatch.setattr(readers, "PART_SIZE", part_size)
    path = write("a.txt", b"\n one\r\ntwo     2 \n\n \nthree\n\n")
    assert read(path) == [" one", "two     2 ", "three"]
    assert read(path, "paragraph") == [" one\ntwo     2 ", "three"]
    assert read(path, "file") == [" one\ntwo     2 \n\n \nthree"]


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
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n\ncaf\xe9\n", r"a\.txt, line 3: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16"), r"a\.txt, line 1: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), r"a\.txt, line 1: this is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', r"a\.jsonl, line 2: broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', r"line 3: no field 'text', only \['body'\]"),
        ("a.jsonl", b'{"text": null}', r"line 1: 'text' holds None"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"line 1: this is not UTF-8"),
        ("a.json", b'[{"text": "a"}]', r"line 1: expected one object a line"),
        ("a.parquet", ["a", None], r"a\.parquet, row 2: 'text' holds None"),
        ("a.parquet", b"PAR1", r"Cannot read .*a\.parquet"),
        ("a.txt.gz", gzip.compress(b"text\n" * 99)[:-9], r"Cannot read .*a\.txt\.gz"),
        ("a.csv", b"id,text\n1,a", r"Convert it"),
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.txt", b"\n \n", r"a\.txt is empty"),
        ("a.txt", b"the same line\n" * 99, r"too little distinct text"),
        ("a.txt", b"one\ntwo\nthree\n", r"too few for one row of 64"),
    ],
)
def test_bad_files(write, name, content, message):
    with pytest.raises(UserError, match=message):
        open_corpus(DataConfig(path=write(name, content)))


def test_a_record_keeps_its_control_characters(write):
    texts = ["a\0b\r\nc\u2028d ", "e"]
    assert read(write("a.jsonl", texts)) == read(write("a.parquet", texts)) == texts


def test_bad_paths(write, lines, tmp_path):
    with pytest.raises(UserError, match=r"no field 'body', only \['text'\]"):
        fingerprint(write("mixed/a.parquet", lines), field="body")
    write("mixed/README.md", ["About this data"])
    for name, message in [("gone.txt", "not exist"), ("*.gone", "no files"), ("mixed", "mixes")]:
        with pytest.raises(UserError, match=message):
            fingerprint(str(tmp_path / name))
    with pytest.raises(UserError, match="Download it"):
        fingerprint("http://127.0.0.1/a.txt")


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
        assert sources.list_files(f"{raw}{name}") == [raw / "a.jsonl", raw / "b/b"]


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
