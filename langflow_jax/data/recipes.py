"""The published corpora: where each is, which split is scored and how its text is restored."""

import dataclasses
import http.client
import itertools
import json
import logging
import re
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from etils import epath

from langflow_jax.data import hub, listing, readers, sources
from langflow_jax.data.config import DataConfig
from langflow_jax.data.detokenise import DETOKENISERS
from langflow_jax.data.formats import format_of
from langflow_jax.data.readers import Part
from langflow_jax.data.sources import Source
from langflow_jax.data.splitting import HELDOUT, TRAIN, Passage, Text, all_to
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.io.cache import cache_dir

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One corpus under its published protocol."""

    home: str
    """Where it is downloaded from."""
    evaluation: str
    """The split that is scored."""
    detokeniser: str = "none"
    field: str = "text"
    zero_shot: bool = False
    """Zero-shot figures are for rows with no EOS between documents."""
    tail: int = 0
    """If set, the evaluation split is this many documents from the end of the training split."""
    originals: tuple[str, str] = ("", "")
    """Patterns for the training and evaluation files, as the corpus's authors ship them."""
    restore_line: Callable[[str], str] | None = None
    """Makes a line of those files into the document that the Hub's copy has."""
    blank_records: bool = False
    """Whether that copy has an empty document for each blank line of those files."""
    tfds_field: str = ""
    rows: int | None = None
    """The scored split's rows, which show that a copy of the Hub's partial conversion is whole."""


def _article(line: str) -> str:
    try:
        return "\n".join(json.loads(line)["article_text"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"Expected JSON with an 'article_text' list, not {line!r:.60}.") from error


_LM1B = Recipe(
    "hf:billion-word-benchmark/lm1b",
    "test",
    "lm1b",
    # The folder matters: the held-out one also has all its text as news.en-00000-of-00100.
    originals=("training-*/news.en-?????-of-00100*", "news.en.heldout-?????-of-00050*"),
    restore_line=str.strip,
)
_WIKITEXT = Recipe(
    "hf:Salesforce/wikitext/wikitext-103-raw-v1",
    "validation",
    "wikitext",
    zero_shot=True,
    originals=("wiki.train.raw*", "wiki.valid.raw*"),
    restore_line="{}\n".format,
    blank_records=True,
)
_PUBMED = Recipe(
    "hf:armanc/scientific_papers/pubmed",
    "validation",
    "scientific_papers",
    "article",
    zero_shot=True,
    restore_line=_article,
    rows=6633,
)
RECIPES = {
    "lm1b": _LM1B,
    "openwebtext": Recipe("hf:Skylion007/openwebtext", "train", tail=100_000),
    "text8": Recipe("https://mattmahoney.net/dc/text8.zip", "test"),
    "ptb": Recipe(
        "hf:ptb-text-only/ptb_text_only",
        "validation",
        "ptb",
        "sentence",
        zero_shot=True,
        originals=("ptb.train.txt*", "ptb.valid.txt*"),
        restore_line=str.strip,
    ),
    "wikitext": _WIKITEXT,
    "wikitext2": dataclasses.replace(_WIKITEXT, home="hf:Salesforce/wikitext/wikitext-2-raw-v1"),
    "lm1b_zero_shot": dataclasses.replace(_LM1B, zero_shot=True),
    "lambada": Recipe(
        "hf:EleutherAI/lambada_openai/default",
        "test",
        "lambada",
        zero_shot=True,
        originals=("", "lambada_test.jsonl*"),
    ),
    "ag_news": Recipe(
        "hf:fancyzhx/ag_news", "test", zero_shot=True, tfds_field="title+description"
    ),
    "pubmed": _PUBMED,
    "arxiv": dataclasses.replace(_PUBMED, home="hf:armanc/scientific_papers/arxiv", rows=6436),
}
ZERO_SHOT = ("ptb", "wikitext", "lm1b_zero_shot", "lambada", "ag_news", "pubmed", "arxiv")


def find_recipe(source: str) -> Recipe | None:
    """The recipe of `NAME`, or of `NAME:COPY`, which reads it from COPY and not from its home."""
    return RECIPES.get(source.partition(":")[0])


def names_files(source: str) -> bool:
    """Whether it is a path or a glob, and not a recipe or a data set."""
    return bool(source) and not find_recipe(source) and sources.is_files(source)


def scored_with_separator(source: str) -> bool:
    """Whether the rows that score `source` have EOS after each document."""
    recipe = find_recipe(source)
    return not (recipe and recipe.zero_shot)


def recipe_text(source: str, splits: tuple[str, ...], revision: int) -> Text:
    name, _, copy = source.partition(":")
    recipe = RECIPES[name]
    place = _own_folder(name, copy) if copy else recipe.home
    if not copy and epath.Path(name).exists():
        log.warning(f"{name} is the recipe, read from {place}. For your own {name}, give ./{name}.")
    published = {TRAIN: "train", HELDOUT: recipe.evaluation}
    opened = {split: _open(name, place, published[split], revision) for split in splits}
    published |= {split: source.split for split, source in opened.items() if source.split}
    if recipe.tail:
        published = {TRAIN: f"train[:-{recipe.tail}]", HELDOUT: f"train[-{recipe.tail}:]"}
    detokenise = DETOKENISERS[recipe.detokeniser]

    def read() -> Iterator[Passage]:
        for split, source in opened.items():
            texts = _documents(source)
            if recipe.tail:
                boundary = _before_tail(source, recipe.tail)
                bounds = (0, boundary) if split == TRAIN else (boundary, None)
                texts = itertools.islice(texts, *bounds)
            yield from all_to(split, ((detokenise(text), True) for text in texts))

    protocol = {"data": name, "source": place, "detokeniser": recipe.detokeniser}
    identity = [name, *(source.identity for source in opened.values())]
    return Text(
        identity,
        protocol,
        {split: published[split] for split in splits},
        read,
        {"revision": revision},
    )


def _own_folder(name: str, copy: str) -> str:
    """One folder may hold copies of several corpora, each in a folder named after its recipe."""
    if _is_url(copy) or not sources.is_files(copy):
        return copy
    root, name = storage.as_path(copy), name.removesuffix("_zero_shot")
    if not any((root / other).is_dir() for other in RECIPES):
        return copy
    if not (root / name).is_dir():
        raise UserError(f"{copy} holds copies of other corpora, but no folder {name}. Add it.")
    return str(root / name)


def _as_published(field: str, document: str = "line") -> DataConfig:
    """A recipe knows its files, so they need none of the later checks on users' own."""
    return DataConfig(field=field, document=document, revision=1)


def _open(name: str, place: str, split: str, revision: int) -> Source:
    recipe = RECIPES[name]
    if name == "text8":
        return _text8(place, split)
    if not sources.is_files(place):
        field = recipe.tfds_field if place.startswith("tfds:") else ""
        return sources.open_source(place, _as_published(field or recipe.field), split)
    files, config = _local_files(recipe, place, split), _as_published(recipe.field)
    if (kind := format_of(files[0])) != format_of(files[0], config):
        config = dataclasses.replace(config, format=kind)
    source = sources.from_files(files, config)
    if not storage.as_path(place).is_dir():  # Files that the user picked may be of any split.
        named = {listing.split_in(file.name) or file.name for file in files}
        source = dataclasses.replace(source, split=", ".join(sorted(named)))
    if kind != "text":
        return source
    if (restore := recipe.restore_line) is None:
        raise UserError(f"{files[0]} is plain text. Give {name} as Parquet or JSON Lines.")
    blanks = recipe.blank_records and revision > 1

    def read() -> Iterator[Part]:
        for line in itertools.chain.from_iterable(map(readers.lines, files)):
            if line.strip():
                yield restore(line.removesuffix("\n")), True
            elif line and blanks:
                yield "", True

    identity = [source.identity, "blank records"] if blanks else source.identity
    return dataclasses.replace(source, identity=identity, read=read)


def _local_files(recipe: Recipe, copy: str, split: str) -> list[epath.Path]:
    root, files = storage.as_path(copy), listing.list_files(copy)
    if not root.is_dir():  # the user has picked the files
        if split != recipe.evaluation:
            raise UserError(f"Training needs both splits. Give the folder that holds {copy}.")
        return files
    by_name = {str(file.relative_to(root)): file for file in files}
    pattern, config = recipe.originals[split != "train"], "/".join(recipe.home.split("/")[2:])
    # Outside a folder named for the configuration, only files at the top are surely this corpus.
    at_top = [name for name in by_name if re.fullmatch(f"((partial-)?{split}/)?[^/]*", name)]
    originals = [name for name in by_name if pattern and PurePosixPath(name).match(pattern)]
    if len({PurePosixPath(name).parent for name in originals}) > 1:
        raise UserError(f"{copy} has {pattern} in several folders. Give the path of one.")
    names = originals or hub.select(by_name, config, split) or hub.select(at_top, "", split)
    if not names:
        raise UserError(
            f"{copy} has no files for the split {split!r}. Lay it out as {recipe.home} is, "
            f"or name them like {split}-00000-of-00001.parquet or {split}.jsonl."
        )
    files = [by_name[name] for name in names]
    if any(map(hub.is_partial, names)):
        rows = recipe.rows if split == recipe.evaluation else None
        hub.require_whole(f"The split {split!r} in {copy}", files, rows)
    return files


def _documents(source: Source) -> Iterator[str]:
    """Whole, since a detokeniser's rules reach across a document."""
    parts = []
    for text, last in source.read():
        parts.append(text)
        if last:
            yield "".join(parts)
            parts = []


def _before_tail(source: Source, tail: int) -> int:
    if (count := source.count()) <= tail:
        raise UserError(
            f"The recipe holds out the last {tail:,} documents, and this copy has only {count:,}. "
            "Give a part of the corpus as an ordinary path, without the recipe's name."
        )
    return count - tail


def _text8(place: str, split: str) -> Source:
    """The first 90% or the last 5% of the file, in whole documents of 256 characters."""
    files = [_download(place)] if _is_url(place) else listing.list_files(place)
    files = [file for file in files if file.stem == "text8"][:1] or files
    whole = sources.from_files(files, _as_published("text", "file"))

    def read() -> Iterator[Part]:
        text = "".join(_documents(whole))
        text = text[: len(text) * 18 // 20] if split == "train" else text[len(text) * 19 // 20 :]
        return ((text[end - 256 : end], True) for end in range(256, len(text) + 1, 256))

    return Source(whole.identity, read, lambda: sum(1 for _ in read()))


def _is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def _download(url: str) -> epath.Path:
    path = cache_dir() / "downloads" / storage.digest(url) / PurePosixPath(url).name
    with storage.locked(path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    path.with_suffix(".tmp").write_bytes(response.read())
            except (OSError, http.client.HTTPException) as error:
                raise UserError(
                    f"Cannot download {url}: {error}. Fetch it yourself and give text8:PATH."
                ) from error
            path.with_suffix(".tmp").replace(path)
    return epath.Path(path)
