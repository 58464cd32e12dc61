"""Gathers the sources of one corpus, and says which text goes to which split."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from langflow_jax import storage
from langflow_jax.data import labels, listing, revision_1, sources
from langflow_jax.data.config import DataConfig
from langflow_jax.data.readers import Part
from langflow_jax.data.recipes import find_recipe, recipe_text
from langflow_jax.data.sources import Source
from langflow_jax.data.splitting import HELDOUT, TRAIN, Text, all_to, hold_out
from langflow_jax.errors import require

LISTED_FILES = 1000


def gather(
    inputs: Sequence[str], config: DataConfig, training: bool, label: str | None = None
) -> tuple[Text, set[str]]:
    """The text to train on and hold out, or only to score, and the settings that it follows.

    With a `label`, only the text of that class.
    """
    if recipe := next(filter(find_recipe, inputs), None):
        require(len(inputs) == 1, f"The recipe {recipe} cannot be mixed with other inputs.")
        splits = (TRAIN, HELDOUT) if training else (HELDOUT,)
        text = recipe_text(recipe, splits, config.revision)
        return dataclasses.replace(text, about={"revision": config.revision}), set()

    held, without, name = [], [], config.heldout_path
    if name and training:
        held = [sources.open_source(name, config, "validation")]
        without = list(held[0].paths()) if sources.is_files(name) and held[0].paths else []
    split = "train" if training else "test"
    main = [sources.open_source(x, config, split, without) for x in inputs]
    follows = {key for source in main + held for key in source.follows} - {"label"}
    if training and not held:
        folders = (x for x, source in zip(inputs, main, strict=True) if source.split)
        held = [sources.open_source(folder, config, "validation") for folder in folders]
        name = ", ".join(dict.fromkeys(source.split for source in held))
    if label is not None:
        main, held = ([labels.only(x, config, label) for x in each] for each in (main, held))
        follows.add("label")
    if training:
        follows |= {"heldout_path"} if held else {"heldout_path", "heldout_share"}

    identity = [source.identity for source in main], [source.identity for source in held]
    protocol = {"data": ", ".join(inputs), "detokeniser": "none"}
    reading = {key: getattr(config, key) for key in ("field", "document", "delimiter")}
    if config.unit == "line" or config.delimiter:
        reading["document"] = config.unit
    local = (
        source for source in main + held if source.paths and all(map(sources.is_files, inputs))
    )
    files = [str(file) for source in local for file in source.paths()]  # type: ignore[misc]
    about = {
        "revision": config.revision,
        "reading": {key: value for key, value in reading.items() if key in follows},
        "inputs": {"count": len(files), "files": files[:LISTED_FILES]},
    }
    if not training:
        names = {HELDOUT: ", ".join(dict.fromkeys(source.split or "all" for source in main))}
        return Text(
            identity, protocol, names, lambda: all_to(HELDOUT, _parts(main)), about
        ), follows
    if held:

        def both() -> Iterator:
            return itertools.chain(all_to(TRAIN, _parts(main)), all_to(HELDOUT, _parts(held)))

        return Text(
            [identity, name], protocol, {TRAIN: "train", HELDOUT: name}, both, about
        ), follows

    def dealt() -> Iterator:
        rule = revision_1.hold_out if config.revision == 1 else hold_out
        return rule(_parts(main), config.heldout_share)

    names = {TRAIN: "train", HELDOUT: f"held-out {100 * config.heldout_share:g}%"}
    rule = [] if config.revision == 1 else [config.revision]
    return Text([*identity, *rule], protocol, names, dealt, about), follows


def _parts(chosen: Iterable[Source]) -> Iterator[Part]:
    """Passes over blank records, as the reader of plain text passes over blank lines."""
    within = False
    for text, last in itertools.chain.from_iterable(source.read() for source in chosen):
        if within or (text and not (last and text.isspace())):
            yield text, last
            within = not last


def _names_files(name: str) -> bool:
    return bool(name) and not find_recipe(name) and sources.is_files(name)


def is_local(name: str) -> bool:
    return _names_files(name) and not storage.is_remote(name)


def require_apart(config: DataConfig, folder: epath.Path, files: Iterable[str]) -> None:
    """Refuses to write these files where the corpus would then take them in."""
    for name in filter(_names_files, (config.path, config.heldout_path)):
        require(
            not listing.would_list(name, folder, files),
            f"The workdir {folder} would become a part of the data, {name}, and the run could not "
            "resume. Choose another workdir.",
        )
