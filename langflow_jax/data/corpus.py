"""The ways in: open a corpus to train on, open rows to score, or prepare a folder.

Each takes `asked`, the settings that the user gave, and refuses those that the source would ignore.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from langflow_jax import limits
from langflow_jax.data import arrays, labels
from langflow_jax.data.config import PAIRED, READING, DataConfig
from langflow_jax.data.gathering import gather, gather_classes
from langflow_jax.data.preparation import begun_job, write_corpus
from langflow_jax.data.prepared import Prepared, is_prepared
from langflow_jax.data.recipes import find_recipe, names_files, scored_with_separator
from langflow_jax.data.rows import Rows
from langflow_jax.data.splitting import HELDOUT, TRAIN
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.data.tokenizer_names import comes_from_corpus, get_tokenizer
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage
from langflow_jax.options import idle_if, refuse_idle

Notice = Callable[[tuple[str, ...]], None]
"""Is told the corpus's classes, if it has labels."""
Asked = Collection[str] | None
"""By default, the settings that are not at their defaults."""

_SETTINGS = [field.name for field in dataclasses.fields(DataConfig)]
_OF_TEXT = {"path", "tokenizer", "length", "packing", "separator", "revision"}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Training and held-out rows, with the tokenizer that made them if there was one."""

    train: Rows
    heldout: Rows
    tokenizer: Tokenizer | None
    vocab_size: int
    classes: tuple[str, ...] = ()
    """The values of `data.label`, in the order of their numbers."""
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that would make rows like these of other text."""
    given_heldout: bool = False
    """Whether the user chose the held-out text, and not a hash or a published protocol."""

    @property
    def length(self) -> int:
        return self.train.length

    @property
    def fingerprint(self) -> str:
        """The identity of the content, whatever its path or age."""
        splits = [self.train.fingerprint, self.heldout.fingerprint]
        return storage.digest([*splits, self.vocab_size, *self.classes])


def open_corpus(
    config: DataConfig, before_reading: Notice = lambda classes: None, asked: Asked = None
) -> Corpus:
    """Raw text is prepared into the cache, once; a prepared folder brings its own tokenizer.

    That can take hours, so `before_reading` is called first, once the text has been found.
    """
    asked = _asked(config, asked)
    if files := arrays.find_arrays(config.path, config):
        return _array_corpus(files, config, asked)
    if prepared := _prepared(config.path):
        _only(asked, _OF_TEXT - {"revision"}, "a prepared folder", config)
        _require_as_prepared(prepared, config, asked)
    elif config.label and not find_recipe(config.path):
        return _labelled_corpus(config, before_reading, asked)
    else:
        prepared = prepare([config.path], config, before_reading=before_reading, asked=asked)
    train, heldout = (prepared.rows(s, config.length, config.packing) for s in (TRAIN, HELDOUT))
    return _corpus(train, heldout, prepared, config)


def _corpus(
    train: Rows, heldout: Rows, prepared: Prepared, config: DataConfig, classes: Iterable[str] = ()
) -> Corpus:
    tokenizer, manifest = prepared.tokenizer, prepared.manifest
    published = "source" in manifest["protocol"]
    reading = manifest.get("reading", {} if published else {"document": "line"})
    reading = reading | {
        "separator": manifest["protocol"]["separator"],
        "packing": heldout.protocol["packing"],
    }
    given = not published and not str(heldout.protocol["split"]).startswith("held-out ")
    return Corpus(train, heldout, tokenizer, tokenizer.vocab_size, tuple(classes), reading, given)


def open_evaluation(
    source: str,
    tokenizer: Tokenizer | None,
    length: int,
    vocab_size: int,
    usual: Mapping[str, Any] | None = None,
    **options: Any,
) -> Rows:
    """All of a raw source or array, or else its test split, or a prepared folder's held-out one.

    `options` are `format` and the settings of `READING`. Those not given come from `usual`, the
    model's own, unless the text has a published protocol.
    """
    for name in options.keys() - {"format", *READING}:
        raise UserError(f"Unknown option {name!r}; there are format, {', '.join(READING)}.")
    prepared = _prepared(source)
    if find_recipe(source) or (prepared and "source" in prepared.manifest["protocol"]):
        usual = {"separator": scored_with_separator(source)}
    config = DataConfig(path=source, length=length, **{**(usual or {}), **options})
    if files := arrays.find_arrays(source, config):
        _only(options, {"format"}, "an array of ids", config, "--")
        file = next(
            files[split] for split in ("all", "test", "validation", "train") if split in files
        )
        return arrays.open_array(file, config, vocab_size)[0]
    if tokenizer is None:
        raise UserError(f"This model has no tokenizer to read {source}. Give it a .npy of rows.")
    require(
        tokenizer.vocab_size <= vocab_size,
        f"{tokenizer.name} has {tokenizer.vocab_size} tokens, outside the model's vocabulary "
        f"of {vocab_size}. Use the tokenizer that the model was trained with.",
    )
    if prepared:
        _only(options, _OF_TEXT, "a prepared folder", config, "--")
        _require_as_prepared(prepared, config, options)
    else:
        text, follows = gather([source], config, False, tokenizer)
        _only(options, _OF_TEXT | follows, source, config, "--")
        prepared = write_corpus(text, tokenizer, config.separator)
    require(
        prepared.tokenizer.fingerprint == tokenizer.fingerprint,
        f"{source} was prepared with the tokenizer {prepared.tokenizer.name}, which is not "
        f"the model's ({tokenizer.name}). Give the raw text, or prepare it with the model's.",
    )
    return prepared.rows(HELDOUT, length, config.packing)


def prepare(
    inputs: Sequence[str],
    config: DataConfig,
    out: epath.PathLike | None = None,
    *,
    workers: int = 0,
    evaluation_only: bool = False,
    before_reading: Notice = lambda classes: None,
    asked: Asked = None,
) -> Prepared:
    """Tokenises `inputs`, which stand in for `config.path`, into `out` or else the cache."""
    limits.check_count("--workers", workers or None, limits.WORKERS)
    asked, name = _asked(config, asked), config.tokenizer
    tokenizer = name if comes_from_corpus(name) and not evaluation_only else get_tokenizer(name)
    folder = None if out is None else storage.as_path(out)
    for source in inputs:
        require(
            not _prepared(source), f"{source} is prepared already. Train on it, or give its text."
        )
        require(
            not arrays.find_arrays(source, config),
            f"{source} holds ids, which need no preparing. Give it to train as data.path.",
        )
    if folder and (begun := begun_job(folder)) and "revision" not in asked:
        config = dataclasses.replace(config, revision=begun.get("revision", 1))
    config = dataclasses.replace(config, path=inputs[0])
    known = tokenizer if isinstance(tokenizer, Tokenizer) else None
    text, follows = gather(inputs, config, not evaluation_only, known)
    _only(asked, _OF_TEXT | follows, ", ".join(inputs), config, "--" if folder else "data.")
    before_reading(())
    return write_corpus(text, tokenizer, config.separator, folder, workers)


def holds_pairs(config: DataConfig) -> bool:
    return config.paired or bool((prepared := _prepared(config.path)) and prepared.layout)


def _asked(config: DataConfig, asked: Asked) -> Collection[str]:
    changed = [key for key in _SETTINGS if getattr(config, key) != getattr(DataConfig, key)]
    return changed if asked is None else asked


def _only(
    asked: Iterable[str], follows: set[str], what: str, config: DataConfig, prefix: str = "data."
) -> None:
    idle = idle_if(config.packing == "padded", "separator", "on padded rows")
    idle |= idle_if(config.paired, "separator", "on pairs")
    idle |= idle_if(config.paired and config.packing not in PAIRED, "packing", "on pairs")
    idle |= idle_if(True, set(_SETTINGS) - follows, f"with {what}")
    if "heldout_path" in follows:
        idle |= idle_if("heldout_share" in idle, "heldout_share", "where held-out text is named")
    refuse_idle(asked, idle, prefix)


def _prepared(source: str) -> Prepared | None:
    if not names_files(source):
        return None
    return Prepared(folder) if is_prepared(folder := storage.as_path(source)) else None


def _require_as_prepared(prepared: Prepared, config: DataConfig, asked: Collection[str]) -> None:
    """What was settled in preparing may be repeated, but not changed."""
    separator, own = prepared.manifest["protocol"]["separator"], prepared.tokenizer
    require(
        "packing" not in asked
        or prepared.layout == config.packing
        or not (prepared.layout or config.packing in PAIRED),
        f"{config.path} was prepared as {prepared.layout or 'plain text'}, which data.packing "
        "cannot change now. Leave it out.",
    )
    require(
        "separator" not in asked or config.separator == separator,
        f"{config.path} was prepared {'with' if separator else 'without'} EOS between documents, "
        "which data.separator cannot change now. Give the raw text, or prepare it again.",
    )
    if "tokenizer" in asked and (name := config.tokenizer) != own.name:
        require(
            not comes_from_corpus(name) and get_tokenizer(name).fingerprint == own.fingerprint,
            f"data.tokenizer is {name}, but {config.path} is tokenised already, with {own.name}, "
            "so it has no effect. Leave it out.",
        )


def _labelled_corpus(config: DataConfig, before_reading: Notice, asked: Collection[str]) -> Corpus:
    """Each class is prepared by itself, with its own held-out share."""
    texts, follows = gather_classes(config)
    _only(asked, _OF_TEXT | follows, "data.label", config)
    before_reading(tuple(texts))
    if comes_from_corpus(config.tokenizer):
        tokenizer = prepare([config.path], config, asked=()).tokenizer
    else:
        tokenizer = get_tokenizer(config.tokenizer)
    splits = []
    for name, text in texts.items():
        try:
            prepared = write_corpus(text, tokenizer, config.separator)
            splits.append(
                [prepared.rows(s, config.length, config.packing) for s in (TRAIN, HELDOUT)]
            )
        except UserError as error:
            raise UserError(f"In the class {name!r}: {error}") from error
    train, heldout = labels.joined_splits(splits)
    return _corpus(train, heldout, prepared, config, texts)


def _array_corpus(files: dict[str, str], config: DataConfig, asked: Collection[str]) -> Corpus:
    config = dataclasses.replace(config, path=files.get("all") or files["train"])
    held = config.heldout_path or files.get("validation") or files.get("test")
    follows = {"path", "format", "vocab_size", "length", "revision", "heldout_path"}
    follows |= set() if held else {"heldout_share"}
    _only(asked, follows | {"tokenizer"}, "an array of ids", config)
    rows, vocab_size = arrays.open_array(config.path, config, config.vocab_size)
    tokenizer = None
    if rows.protocol["packing"] != "unwrapped":
        _only(asked, follows, "rows that are tokenised already", config)
        require(
            "length" not in asked or config.length == rows.length,
            f"data.length is {config.length}, but {config.path} has rows of {rows.length} tokens. "
            "Leave it unset.",
        )
    elif "tokenizer" in asked:
        tokenizer = get_tokenizer(config.tokenizer)
    if held:
        found = arrays.find_arrays(held, config)
        file = found.get("all") or found.get("validation") or found.get("test") or ""
        require(file, f"{held} must be an array of ids, as {config.path} is.")
        train, (heldout, more) = rows, arrays.open_array(file, config, config.vocab_size)
        vocab_size = max(vocab_size, more)
        require(
            heldout.length == rows.length,
            f"data.heldout_path has rows of {heldout.length} tokens and data.path has rows of "
            f"{rows.length}. Give them one length.",
        )
    else:
        train, heldout = arrays.split(rows, config)
    if tokenizer:
        require(
            vocab_size <= tokenizer.vocab_size,
            f"{config.path} needs a vocabulary of {vocab_size}, and data.tokenizer="
            f"{tokenizer.name} has {tokenizer.vocab_size}. Name the one that made these ids.",
        )
        vocab_size = tokenizer.vocab_size
    return Corpus(train, heldout, tokenizer, vocab_size, (), {"packing": "unwrapped"}, bool(held))
