"""The ways in: open a corpus to train on, open rows to score, or prepare a folder."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from langflow_jax import storage
from langflow_jax.data import arrays, labels, sources
from langflow_jax.data.config import DataConfig
from langflow_jax.data.preparation import write_corpus
from langflow_jax.data.prepared import Prepared, is_prepared
from langflow_jax.data.readers import Part
from langflow_jax.data.recipes import find_recipe, recipe_text, scored_with_separator
from langflow_jax.data.rows import Rows
from langflow_jax.data.splitting import HELDOUT, TRAIN, Text, all_to, hold_out
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.data.tokenizer_names import get_tokenizer, size_to_train
from langflow_jax.errors import UserError

Notice = Callable[[tuple[str, ...]], None]
"""Is told the corpus's classes, if it has labels."""

_ABOUT_RAW_TEXT = ("field", "label", "document", "heldout_share", "heldout_path")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Training and held-out rows, with the tokenizer that made them if there was one."""

    train: Rows
    heldout: Rows
    tokenizer: Tokenizer | None
    vocab_size: int
    classes: tuple[str, ...] = ()
    """The values of `data.label`, in the order of their numbers."""

    @property
    def length(self) -> int:
        return self.train.length

    @property
    def fingerprint(self) -> str:
        """The identity of the content, whatever its path or age."""
        splits = [self.train.fingerprint, self.heldout.fingerprint]
        return storage.digest([*splits, self.vocab_size, *self.classes])


def open_corpus(config: DataConfig, before_reading: Notice = lambda classes: None) -> Corpus:
    """Raw text is prepared into the cache, once; a prepared folder brings its own tokenizer.

    That can take hours, so `before_reading` is called first, once the text has been found.
    """
    if arrays.is_array(config.path):
        return _array_corpus(config)
    if prepared := _prepared(config.path):
        _refuse(config, "a prepared folder", *_ABOUT_RAW_TEXT)
        if prepared.manifest["protocol"]["separator"]:
            _refuse(config, "a folder prepared with separators", "separator")
    elif config.label and not find_recipe(config.path):
        return _labelled_corpus(config, before_reading)
    else:
        prepared = prepare([config.path], config, before_reading=before_reading)
    tokenizer = prepared.tokenizer
    if config.vocab_size not in (0, tokenizer.vocab_size):
        raise UserError(
            f"data.vocab_size is {config.vocab_size}, but {tokenizer.name} has "
            f"{tokenizer.vocab_size} tokens. Leave it at 0: it is for .npy rows."
        )
    train, heldout = (prepared.rows(s, config.length, config.packing) for s in (TRAIN, HELDOUT))
    return Corpus(train, heldout, tokenizer, tokenizer.vocab_size)


def open_evaluation(
    source: str, tokenizer: Tokenizer | None, length: int, vocab_size: int, **options: Any
) -> Rows:
    """All of a raw source or .npy, or the held-out split of a prepared folder or a recipe.

    `options` are DataConfig's `field`, `document`, `packing` and `separator`.
    """
    if arrays.is_array(source):
        return arrays.open_array(source, vocab_size)[0]
    if tokenizer is None:
        raise UserError(f"This model has no tokenizer to read {source}. Give it a .npy of rows.")
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"{tokenizer.name} has {tokenizer.vocab_size} tokens, outside the model's vocabulary "
            f"of {vocab_size}. Use the tokenizer that the model was trained with."
        )
    usual: dict[str, Any] = {"separator": scored_with_separator(source)}
    config = DataConfig(path=source, length=length, **usual | options)
    prepared = _prepared(source) or write_corpus(
        _text([source], config, (HELDOUT,)), tokenizer, config.separator
    )
    if prepared.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{source} was prepared with the tokenizer {prepared.tokenizer.name}, which is not "
            f"the model's ({tokenizer.name}). Give the raw text, or prepare it with the model's."
        )
    separator = prepared.manifest["protocol"]["separator"]
    if options.get("separator", separator) != separator:
        raise UserError(
            f"{source} was prepared {'with' if separator else 'without'} EOS between documents, "
            "which cannot be changed now. Give the raw text, or prepare it again."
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
) -> Prepared:
    """Tokenises `inputs`, which stand in for `config.path`, into `out` or else the cache."""
    if workers < 0:
        raise UserError(f"--workers must be positive, or 0 for the default, not {workers}.")
    size = size_to_train(config.tokenizer)
    tokenizer = get_tokenizer(config.tokenizer) if size is None or evaluation_only else size
    folder = None if out is None else storage.as_path(out)
    for source in inputs:
        if _prepared(source):
            raise UserError(f"{source} is prepared already. Train on it, or give its raw text.")
    text = _text(inputs, config, (HELDOUT,) if evaluation_only else (TRAIN, HELDOUT))
    before_reading(())
    return write_corpus(text, tokenizer, config.separator, folder, workers)


def _prepared(source: str) -> Prepared | None:
    if find_recipe(source) or not sources.is_files(source):
        return None
    return Prepared(folder) if is_prepared(folder := storage.as_path(source)) else None


def _labelled_corpus(config: DataConfig, before_reading: Notice) -> Corpus:
    """Each class is prepared by itself, with its own held-out share."""
    _refuse(config, "data.label", "heldout_path", "vocab_size")
    source = sources.open_source(config.path, config.field, config.document)
    classes = labels.by_class(source, config.label)
    before_reading(tuple(classes))
    trained = size_to_train(config.tokenizer) is not None
    tokenizer = (
        prepare([config.path], config).tokenizer if trained else get_tokenizer(config.tokenizer)
    )
    splits = []
    for name, own in classes.items():
        try:
            text = _text([config.path], config, (TRAIN, HELDOUT), [own])
            prepared = write_corpus(text, tokenizer, config.separator)
            splits.append(
                [prepared.rows(s, config.length, config.packing) for s in (TRAIN, HELDOUT)]
            )
        except UserError as error:
            raise UserError(f"In the class {name!r}: {error}") from error
    train, heldout = map(labels.joined, zip(*splits, strict=True))
    return Corpus(train, heldout, tokenizer, tokenizer.vocab_size, tuple(classes))


def _text(
    inputs: Sequence[str],
    config: DataConfig,
    splits: tuple[str, ...],
    opened: list[sources.Source] | None = None,
) -> Text:
    if recipe := next(filter(find_recipe, inputs), None):
        if len(inputs) > 1:
            raise UserError(f"The recipe {recipe} cannot be mixed with other inputs.")
        _refuse(config, "a recipe", *_ABOUT_RAW_TEXT)
        return recipe_text(recipe, splits)
    held, without = [], []
    if config.heldout_path:
        _refuse(config, "data.heldout_path", "heldout_share")
        held = [
            sources.open_source(config.heldout_path, config.field, config.document, "validation")
        ]
        if sources.is_files(config.heldout_path):
            without = sources.list_files(config.heldout_path)
    split = "train" if TRAIN in splits else "test"
    main = opened or [
        sources.open_source(i, config.field, config.document, split, without) for i in inputs
    ]

    def parts(chosen: list[sources.Source]) -> Iterator[Part]:
        """Passes over blank records, as the reader of plain text passes over blank lines."""
        within = False
        for text, last in itertools.chain.from_iterable(source.read() for source in chosen):
            if within or not last or text.strip():
                yield text, last
            within = not last

    identity = [source.identity for source in main], [source.identity for source in held]
    protocol = {"data": ", ".join(inputs), "detokeniser": "none"}
    if TRAIN not in splits:
        return Text(identity, protocol, {HELDOUT: "all"}, lambda: all_to(HELDOUT, parts(main)))
    if held:
        return Text(
            [identity, config.heldout_path],
            protocol,
            {TRAIN: "train", HELDOUT: config.heldout_path},
            lambda: itertools.chain(all_to(TRAIN, parts(main)), all_to(HELDOUT, parts(held))),
        )
    names = {TRAIN: "train", HELDOUT: f"held-out {100 * config.heldout_share:g}%"}
    return Text(identity, protocol, names, lambda: hold_out(parts(main), config.heldout_share))


def _array_corpus(config: DataConfig) -> Corpus:
    _refuse(config, "a .npy of rows", "field", "label", "document", "separator", "packing")
    rows, vocab_size = arrays.open_array(config.path, config.vocab_size)
    if not config.heldout_path:
        return Corpus(*arrays.split_rows(rows, config.heldout_share), None, vocab_size)
    heldout, heldout_vocab_size = arrays.open_array(config.heldout_path, config.vocab_size)
    if heldout.length != rows.length:
        raise UserError(
            f"data.heldout_path has rows of {heldout.length} tokens and data.path has rows of "
            f"{rows.length}. Give them one length."
        )
    return Corpus(rows, heldout, None, max(vocab_size, heldout_vocab_size))


def _refuse(config: DataConfig, reason: str, *keys: str) -> None:
    """A setting that would do nothing is an error, not a surprise."""
    for key in keys:
        if getattr(config, key) != getattr(DataConfig, key):
            raise UserError(f"data.{key} has no effect with {reason}. Leave it unset.")
