"""Recipes and data sets, on small copies in the layouts of their homes."""

import dataclasses
import functools
import http.server
import json
import threading
import zipfile

import huggingface_hub
import pyarrow.parquet
import pytest

from langflow_jax.data import ZERO_SHOT, DataConfig, hub, open_evaluation, prepare, recipes
from langflow_jax.data.sources import open_source
from langflow_jax.data.tokenizer import Bytes
from langflow_jax.errors import UserError

CONVERTED = "refs/convert/parquet"


@pytest.fixture
def scored(tokens_of):
    """All the text that `eval` would score."""
    return lambda source: Bytes().decode(
        tokens_of(open_evaluation(source, Bytes(), 1, 257, packing="unwrapped"))[:, 0]
    )


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """Serves tmp_path/REPO/REVISION/ through the two calls that reach the Hub."""

    def dataset_info(self, repo, revision):
        root = tmp_path / repo / revision
        if not (tmp_path / repo).exists():
            raise ConnectionError
        names = [str(file.relative_to(root)) for file in root.rglob("*.*")]
        card = json.loads(file.read_text()) if (file := root / "card").exists() else None
        return huggingface_hub.DatasetInfo(
            id=repo, sha=str(root), siblings=[{"rfilename": n} for n in names], cardData=card
        )

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repo, name, repo_type, revision: f"{revision}/{name}",
    )


# For each zero-shot set: its repository, the evaluation split's file, the field, and the result.
HOMES = {
    "ptb": ("ptb-text-only/ptb_text_only", "penn_treebank/validation/0000", "sentence", "a , ?."),
    "wikitext": (
        "Salesforce/wikitext",
        "wikitext-103-raw-v1/validation-00000-of-00001",
        "text",
        "a, <unk>.",
    ),
    "lm1b_zero_shot": ("billion-word-benchmark/lm1b", "plain_text/test/0000", "text", "a, <unk>."),
    "lambada": ("EleutherAI/lambada_openai", "default/test/default", "text", "\na , <unk>\n."),
    "ag_news": ("fancyzhx/ag_news", "data/test-00000-of-00001", "text", "a , <unk>."),
    "pubmed": ("armanc/scientific_papers", "pubmed/validation/0000", "article", "a, <unk>."),
    "arxiv": ("armanc/scientific_papers", "arxiv/validation/0000", "article", "a, <unk>."),
}


@pytest.mark.parametrize("name", ZERO_SHOT)
def test_zero_shot_sets_from_the_hub_and_from_a_copy(name, fake_hub, write, scored, tmp_path):
    repo, file, field, expected = HOMES[name]
    decoys = [file.replace("validation", "train").replace("test", "train")]
    if repo.endswith(("wikitext", "openai", "papers")):
        decoys.append("other/" + file.partition("/")[2])
    for root in (f"{repo}/main", f"copies/{name.removesuffix('_zero_shot')}"):
        write(f"{root}/{file}.parquet", ["a , <unk>", "."], field)
        write(f"{root}/README.md", ["A card"])
        for decoy in decoys:
            write(f"{root}/{decoy}.parquet", ["wrong"], field)
    assert scored(name) == scored(f"{name}:{tmp_path}/copies") == expected


@pytest.mark.parametrize(
    ("name", "file", "lines", "expected"),
    [
        ("ptb", "ptb.valid.txt", [" it 's N a ", " b "], "it's 1 ab"),
        (
            "wikitext",
            "wikitext-103-raw/wiki.valid.raw",
            [" ", " = A = ", " b , c "],
            " = A =\n b, c\n",
        ),
        ("lambada", "data/lambada_test.jsonl", ["“a”"], '\n"a"'),
        ("arxiv", "val.txt", [json.dumps({"article_text": ["a , b", "c"]})], "a, b\nc"),
    ],
)
def test_copies_as_their_authors_ship_them(name, file, lines, expected, write, scored, tmp_path):
    write(f"copy/{file}", lines)
    write("copy/data/lambada_test_de.jsonl", ["falsch"])
    if name == "ptb":
        write("copy/ptb.char.valid.txt", ["w r o n g"])
    assert scored(f"{name}:{tmp_path}/copy") == expected


@pytest.mark.parametrize(
    ("file", "split"),
    [("ptb.test.txt", "test"), ("ptb.valid.txt", "validation"), ("x.txt", "x.txt")],
)
def test_a_picked_file_is_recorded_as_what_it_is(write, file, split):
    rows = open_evaluation(f"ptb:{write(file, ['a few words'])}", Bytes(), 4, 257)
    assert rows.protocol["split"] == split


def test_wikitexts_blank_lines_are_records_as_in_the_hubs_copy(write, named, documents_of):
    text = [" ", " = Mill Pond = ", " ", " The pond lies east of the mill . ", " ", " It froze . "]
    records = [f"{line}\n" if line.strip() else "" for line in text]
    raw, converted = (
        prepare([f"wikitext2:{file}"], DataConfig(), evaluation_only=True)
        for file in (write("wiki.valid.raw", text), write("validation.parquet", records))
    )
    assert raw.manifest["files"] == converted.manifest["files"]
    assert documents_of(raw, "heldout")[:3] == ["", " = Mill Pond =\n", ""]


def test_lm1b_as_its_authors_ship_it(write, tmp_path, documents_of):
    write("training-monolingual.tokenized.shuffled/news.en-00002-of-00100", ["It is two ."])
    write("training-monolingual.tokenized.shuffled/news.en-00001-of-00100", ["It is one ."])
    write("heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050", ["Is it ?"])
    write("heldout-monolingual.tokenized.shuffled/news.en-00000-of-00100", ["All held-out text"])
    prepared = prepare([f"lm1b:{tmp_path}"], DataConfig())
    assert documents_of(prepared, "train") == ["It is one.", "It is two."]
    assert documents_of(prepared, "heldout") == ["Is it?"]


def test_openwebtext_holds_out_its_last_documents(
    fake_hub, write, lines, documents_of, monkeypatch
):
    repo = "Skylion007/openwebtext"
    write(f"{repo}/{CONVERTED}/plain_text/partial-train/0000.parquet", lines[:5])
    write(f"{repo}/main/plain_text/train-00000-of-00002.parquet", lines[:390])
    write(f"{repo}/main/plain_text/train-00001-of-00002.parquet", lines[390:])
    with pytest.raises(UserError, match="last 100,000 documents, and this copy has only 400"):
        prepare(["openwebtext"], DataConfig())
    smaller = dataclasses.replace(recipes.RECIPES["openwebtext"], tail=25)
    monkeypatch.setitem(recipes.RECIPES, "openwebtext", smaller)
    prepared = prepare(["openwebtext"], DataConfig())
    assert documents_of(prepared, "train") == lines[:-25]
    assert documents_of(prepared, "heldout") == lines[-25:]


def test_text8_is_downloaded_and_split(tmp_path, documents_of):
    with zipfile.ZipFile(tmp_path / "text8.zip", "w") as archive:
        archive.writestr("text8", " a" * 4500 + " b" * 250 + " c" * 250)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    config = DataConfig(tokenizer="text8")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        prepared = prepare([f"text8:http://127.0.0.1:{server.server_port}/text8.zip"], config)
    assert documents_of(prepared, "train") == [" a" * 128] * (9000 // 256)
    assert documents_of(prepared, "heldout") == [" c" * 128]
    assert prepare([f"text8:{tmp_path}"], config).manifest["files"] == prepared.manifest["files"]


def answers(name, prompt, field):
    """The prompts and responses of a data set's test split."""
    config = DataConfig(name, prompt=prompt, field=field)
    return [pair[:2] for pair in open_source(name, config, "test").read_pairs(config)]


def test_pairs_come_from_a_hub_data_set(fake_hub, tmp_path):
    (folder := tmp_path / "me/sums" / CONVERTED / "default/test").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"q": ["1+1"], "a": [2]}), folder / "0000.parquet")
    assert answers("hf:me/sums", "q", "a") == [("1+1", "2")]


def test_a_hub_data_set_by_name(fake_hub, write, scored):
    for config in ("en", "de"):
        write(f"me/set/{CONVERTED}/{config}/test/0000.parquet", [config])
    assert scored("hf:me/set/de") == scored("hf:me/set/de:test") == "de<|endoftext|>"
    for name, message in [
        ("hf:me/set", "several folders: de/, en/"),
        ("hf:me/set/fr", "no complete files"),
        ("hf:me/set/de:train", "no complete files"),
        ("hf:me/other", "Cannot get hf:me/other"),
    ]:
        with pytest.raises(UserError, match=message):
            scored(name)


def test_a_partial_split_is_used_only_if_it_has_every_row(fake_hub, write, scored):
    """One split that is cut gives the prefix to all, and the card is only on the main branch."""
    repo = "armanc/scientific_papers"
    write(f"{repo}/main/scientific_papers.py", ["A loading script"])
    for split in ("train", "validation", "test", "extra"):
        for shard, text in enumerate("ab"):
            name = f"{repo}/{CONVERTED}/arxiv/partial-{split}/000{shard}.parquet"
            write(name, [text], "article")
    with pytest.raises(UserError, match="nothing says how many rows"):
        scored("arxiv")

    def config(name, **sizes):
        splits = [{"name": k, "num_examples": n, "num_bytes": b} for k, (n, b) in sizes.items()]
        return {"config_name": name, "splits": splits}

    arxiv = config("arxiv", train=(9, 7 * 10**9), validation=(2, 2), test=(3, 3))
    card = {"dataset_info": [config("pubmed", validation=(5, 5), extra=(2, 2)), arxiv]}
    write(f"{repo}/main/card", json.dumps(card).encode())
    assert scored("arxiv") == "ab"
    for split, cause in [("train", "5 GB"), ("test", "2 rows where .* 3"), ("extra", "nothing")]:
        with pytest.raises(UserError, match=cause):
            scored(f"hf:{repo}/arxiv:{split}")


def test_a_copy_of_a_partial_conversion_is_counted(write, scored, tmp_path):
    write("copy/arxiv/partial-validation/0000.parquet", ["a"] * 6000, "article")
    with pytest.raises(UserError, match="6,000 rows where the split has 6,436"):
        scored(f"arxiv:{tmp_path}/copy")
    write("copy/arxiv/partial-validation/0001.parquet", ["b"] * 436, "article")
    assert scored(f"arxiv:{tmp_path}/copy") == "a" * 6000 + "b" * 436
    write("news/partial-test/0000.parquet", ["a"])
    with pytest.raises(UserError, match="nothing says how many rows"):
        scored(f"ag_news:{tmp_path}/news")


def test_a_split_is_a_whole_word():
    names = ["data/contest.jsonl", "data/c4-test.00001.json.gz", "data/test1.jsonl", "test.py"]
    assert hub.select(names, "", "test") == names[1:3]


def test_another_corpus_is_never_taken_for_a_missing_copy(write, scored, tmp_path):
    write("ag_news/test.parquet", ["news"])
    with pytest.raises(UserError, match="no folder lambada"):
        scored(f"lambada:{tmp_path}")
    with pytest.raises(UserError, match="no files for the split 'validation'"):
        scored(f"ptb:{tmp_path}/ag_news")
    for size in (2, 103):
        write(f"wikitext/wikitext-{size}-raw/wiki.valid.raw", ["text"])
    with pytest.raises(UserError, match="several folders"):
        scored(f"wikitext:{tmp_path}")


def test_tfds(tmp_path, monkeypatch, scored):
    import tensorflow_datasets as tfds

    class HarbourNews(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None  # finding it needs a package that TFDS does not declare

        def _info(self):
            features = {key: tfds.features.Text() for key in ("text", "title", "description")}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"text": "café", "title": "Tide", "description": "It turned."}

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    HarbourNews(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    assert scored("tfds:harbour_news") == "café<|endoftext|>"
    assert scored("ag_news:tfds:harbour_news") == "Tide It turned."
    assert answers("tfds:harbour_news", "title", "description") == [("Tide", "It turned.")]
    for name in ("tfds:harbour_news:train", "tfds:unbuilt"):
        with pytest.raises(UserError, match="Cannot read the split"):
            scored(name)


def test_a_recipe_that_hides_a_local_folder_says_so(write, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "find_split", lambda *_: ("id", ["0.parquet"], None))
    write("ptb/mine.txt", ["text"])
    recipes.recipe_text("ptb", ("heldout",), 2)
    assert "give ./ptb" in caplog.text
