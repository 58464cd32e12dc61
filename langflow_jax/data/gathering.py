"""Gathers the sources of one corpus, and says which text goes to which split."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from langflow_jax import tasks
from langflow_jax.data import labels, listing, pairs, revision_1, sources
from langflow_jax.data.config import DataConfig
from langflow_jax.data.readers import Part
from langflow_jax.data.recipes import find_recipe, names_files, recipe_text
from langflow_jax.data.sources import Source
from langflow_jax.data.splitting import HELDOUT, TRAIN, Passage, Text, all_to, hold_out
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.errors import require
from langflow_jax.io import storage

LISTED_FILES = 1000


def gather(
    inputs: Sequence[str], config: DataConfig, training: bool, tokenizer: Tokenizer | None = None
) -> tuple[Text, set[str]]:
    """The text to train on and hold out, or only to score, and the settings that it follows.

    Chats need the tokenizer, for its template.
    """
    if recipe := next(filter(find_recipe, inputs), None):
        require(len(inputs) == 1, f"The recipe {recipe} cannot be mixed with other inputs.")
        require(not config.paired, f"{recipe} is plain text, and has no pairs. Unset data.prompt.")
        splits = (TRAIN, HELDOUT) if training else (HELDOUT,)
        return recipe_text(recipe, splits, config.revision), set()
    return _text(inputs, config, training, *_open(inputs, config, training), tokenizer)


def gather_classes(config: DataConfig) -> tuple[dict[str, Text], set[str]]:
    """The same for each class of `data.label`, with the sources opened once."""
    main, held, heldout_name = _open([config.path], config, training=True)
    texts = {}
    for name in labels.classes(main[0], config):
        own, own_held = ([labels.only(x, config, name) for x in each] for each in (main, held))
        texts[name], follows = _text([config.path], config, True, own, own_held, heldout_name)
    return texts, follows | {"label"}


def _text(
    inputs: Sequence[str],
    config: DataConfig,
    training: bool,
    main: list[Source],
    held: list[Source],
    heldout_name: str,
    tokenizer: Tokenizer | None = None,
) -> tuple[Text, set[str]]:
    follows = {key for source in main + held for key in source.follows} - {"label"}
    identity: list = [[source.identity for source in each] for each in (main, held)]
    if not training:
        names = {HELDOUT: ", ".join(dict.fromkeys(source.split or "all" for source in main))}
    elif held:
        names, identity = {TRAIN: "train", HELDOUT: heldout_name}, [identity, heldout_name]
        follows.add("heldout_path")
    else:
        names = {TRAIN: "train", HELDOUT: f"held-out {100 * config.heldout_share:g}%"}
        identity += [] if config.revision == 1 else [config.revision]
        follows |= {"heldout_path", "heldout_share"}

    def dealt_pairs() -> Iterator[tuple[str, pairs.Pair]]:
        own, set_apart = (
            (pair for source in each for pair in source.read_pairs(config)) for each in (main, held)
        )
        if training and not held:
            return pairs.hold_out(own, config.heldout_share)
        first = ((TRAIN if training else HELDOUT, pair) for pair in own)
        return itertools.chain(first, ((HELDOUT, pair) for pair in set_apart))

    def read() -> Iterator[Passage]:
        if config.paired:
            return pairs.passages(dealt_pairs(), tokenizer, config.layout)
        if not training:
            return all_to(HELDOUT, _parts(main))
        if held:
            return itertools.chain(all_to(TRAIN, _parts(main)), all_to(HELDOUT, _parts(held)))
        rule = revision_1.hold_out if config.revision == 1 else hold_out
        return rule(_parts(main), config.heldout_share)

    if config.paired:
        template = config.layout == "chat" and tokenizer and tokenizer.chat_template
        identity = [identity, config.prompt, config.layout, template]
        follows -= {"field"} if config.prompt == "messages" else set()
    protocol = {"data": ", ".join(inputs), "detokeniser": "none"}
    scored = [config.heldout_path] if training and config.heldout_path else inputs
    if len(scored) == 1 and scored[0].startswith(tasks.PREFIX):
        protocol["task"] = scored[0]
    return Text(identity, protocol, names, read, _about(main + held, config, follows)), follows


def _open(
    inputs: Sequence[str], config: DataConfig, training: bool
) -> tuple[list[Source], list[Source], str]:
    """The inputs, and the sources that the user or a folder has set apart, with their name."""
    if not training:
        return [sources.open_source(name, config, "test") for name in inputs], [], ""
    if config.heldout_path:
        held = sources.open_source(config.heldout_path, config, "validation")
        main = [sources.open_source(name, config, "train", held.files) for name in inputs]
        return main, [held], config.heldout_path
    main = [sources.open_source(name, config) for name in inputs]
    folders = (name for name, source in zip(inputs, main, strict=True) if source.split)
    named = [sources.open_source(folder, config, "validation") for folder in folders]
    return main, named, ", ".join(dict.fromkeys(source.split for source in named))


def _about(opened: list[Source], config: DataConfig, follows: set[str]) -> dict[str, Any]:
    # `auto` is recorded only where nobody has said what the documents are.
    document = config.unit if config.unit == "line" or config.delimiter else config.document
    reading = {"field": config.field, "document": document, "delimiter": config.delimiter}
    reading = {key: value for key, value in reading.items() if key in follows}
    if config.paired:
        usual = (
            {"prompt": config.prompt}
            if config.prompt
            else {"prompt": "prompt", "field": "response"}
        )
        reading |= usual | {"packing": config.layout}
    files = [str(file) for source in opened for file in source.files]
    return {
        "revision": config.revision,
        "reading": reading,
        "inputs": {"count": len(files), "files": files[:LISTED_FILES]},
    }


def _parts(chosen: Iterable[Source]) -> Iterator[Part]:
    """Passes over blank records, as the reader of plain text passes over blank lines."""
    within = False
    for text, last in itertools.chain.from_iterable(source.read() for source in chosen):
        if within or (text and not (last and text.isspace())):
            yield text, last
            within = not last


def is_local(name: str) -> bool:
    return names_files(name) and not storage.is_remote(name)


def require_apart(config: DataConfig, folder: epath.Path, files: Iterable[str]) -> None:
    """Refuses to write these files where the corpus would then take them in."""
    for name in filter(names_files, (config.path, config.heldout_path)):
        require(
            not listing.would_list(name, folder, files),
            f"The workdir {folder} would become a part of the data, {name}, and the run could not "
            "resume. Choose another workdir.",
        )
