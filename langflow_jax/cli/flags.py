"""Flags and help that are generated from dataclasses: their fields' names, types and docstrings."""

import argparse
import collections
import dataclasses
import inspect
import textwrap
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langflow_jax import schema
from langflow_jax.errors import UserError

Parser = argparse._ActionsContainer


def documentation(cls: type, name: str) -> str:
    """The docstring or comment of a field."""
    from simple_parsing.docstring import get_attribute_docstring

    found = get_attribute_docstring(cls, name)
    return " ".join((found.docstring_below or found.comment_inline or found.comment_above).split())


def _converter(flag: str, annotation: Any) -> Callable[[str], Any]:
    """A sequence is given with commas, and `int | str` is a number where it can be."""
    listed = typing.get_origin(annotation) is Sequence
    kind = typing.get_args(annotation)[0] if listed else annotation

    def one(word: str) -> Any:
        if kind == int | str:
            return int(word) if word.isdecimal() else word
        return schema.convert(flag, word, kind)

    def convert(text: str) -> Any:
        try:
            return [one(word.strip()) for word in text.split(",")] if listed else one(text)
        except UserError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix(f"{flag} ")) from None

    return convert


def add_fields(parser: Parser, cls: type, names: str, **how: Any) -> None:
    """A flag for each named field. One that is not given is None."""
    for name in names.split():
        flag, annotation = "--" + name.replace("_", "-"), schema.fields(cls)[name]
        own: dict[str, Any] = {"type": _converter(flag, annotation)}
        if annotation is bool:
            own = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(annotation) is Sequence:
            own["metavar"] = "A[,B…]"
        if parser.get_default("helping"):
            own["help"] = documentation(cls, name).replace("%", "%%")
        parser.add_argument(flag, **own | how)


def _sampler_options() -> dict[str, list[type]]:
    """For each option that text can give, the samplers that have it."""
    from langflow_jax.spec import every_sampler

    owners: dict[str, list[type]] = collections.defaultdict(list)
    for cls in dict.fromkeys(type(sampler) for _, sampler in every_sampler()):
        for name, annotation in schema.fields(cls).items():
            owners[name] += [cls] * schema.is_plain(annotation)
    return {name: classes for name, classes in owners.items() if classes}


def add_sampler_options(parser: argparse.ArgumentParser) -> list[str]:
    """Their values stay text, which the chosen sampler's own types convert."""
    group, owners = parser.add_argument_group("options of samplers"), _sampler_options()
    for name, classes in owners.items():
        how: dict[str, Any] = {"dest": f"sampler_{name}", "metavar": name.upper()}
        if (annotation := schema.fields(classes[0])[name]) is bool:
            how = {"dest": how["dest"], "action": argparse.BooleanOptionalAction}
        elif typing.get_origin(annotation) is typing.Literal:
            how["metavar"] = "|".join(str(x) for x in typing.get_args(annotation) if x != "")
        if parser.get_default("helping"):
            default = next(x.default for x in dataclasses.fields(classes[0]) if x.name == name)
            shown = "" if default in (None, "") else f" Default: {default}."
            how["help"] = (documentation(classes[0], name) + shown).replace("%", "%%")
        try:
            group.add_argument("--" + name.replace("_", "-"), **how)
        except argparse.ArgumentError:
            raise UserError(
                f"The option {name} of the sampler {vars(classes[0]).get('name')} has the name of "
                "one of the command's own flags. Rename that field."
            ) from None
    return list(owners)


def _table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    def line(name: str, text: str) -> str:
        start = f"  {name:<27} "
        return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * 30) or start

    return "\n".join([f"{title}:", *(line(*row) for row in rows)])


def _summary(cls: type) -> str:
    """Its docstring's first paragraph. Where it has none, `dataclasses` writes a signature."""
    text = inspect.cleandoc(vars(cls).get("__doc__") or "").partition("\n\n")[0]
    return "" if text.startswith(f"{cls.__name__}(") else " ".join(text.split())


def list_samplers() -> str:
    from langflow_jax.spec import every_sampler

    users = collections.defaultdict(list)
    for objective, sampler in every_sampler():
        users[type(sampler)].append(objective or f"any {sampler.model_type.__name__}")
    rows, owners = [], _sampler_options()
    for cls, objectives in users.items():
        flags = (f"--{x}" for x, y in owners.items() if cls in y)
        own = ", ".join(x.replace("_", "-") for x in flags if x not in ("--label", "--guidance"))
        rows.append((cls.name, f"For {', '.join(objectives)}. {_summary(cls)} {own}"))
    return _table("samplers, for --sampler", rows)


def _keys(section: str, cls: type) -> list[tuple[str, str]]:
    usual = {field.name: field.default for field in dataclasses.fields(cls)}
    return [(f"{section}.{x}={usual[x]}", documentation(cls, x)) for x in schema.fields(cls)]


def list_keys(students: bool = False) -> str:
    """The objectives, the blocks, and every config key with its default."""
    from langflow_jax import plugins
    from langflow_jax.config import SECTIONS

    objectives = plugins.known("objective")
    keys = [("seed=0", "The random seed of the weights, the order of the data and the noise.")]
    keys += [row for section, cls in SECTIONS.items() for row in _keys(section, cls)]
    tables = [
        _table("objectives, for C:OBJECTIVE", ((x, _summary(y)) for x, y in objectives.items())),
        _table("blocks", ((x, _summary(y)) for x, y in plugins.known("block").items())),
        _table("keys, for --config.KEY=VALUE, with the defaults that a config may change", keys),
    ]
    for name, cls in objectives.items():
        if (owner := cls.student if students else cls) and (rows := _keys("method", owner)):
            tables.append(_table(f"keys of {name}" + "'s student" * students, rows))
    return "\n\n".join(tables[2 * students :])
