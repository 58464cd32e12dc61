"""Checked conversion from plain dictionaries to the frozen dataclasses that hold settings."""

import dataclasses
import difflib
import functools
import inspect
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from langflow_jax import limits
from langflow_jax.errors import UserError, require

Settings = TypeVar("Settings")

_WORDS = {"true": True, "false": False, "1": True, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """The error for a key that does not exist, with the nearest that do."""
    near = difflib.get_close_matches(key, list(known), n=3, cutoff=0.7)
    hint = f"Did you mean {' or '.join(near)}?" if near else "docs/configuration.md lists them all."
    return UserError(f"Unknown config key {key!r}. {hint}")


def is_plain(annotation: Any) -> bool:
    """Whether text can be converted to this type."""
    optional = (kind | None for kind in _KINDS)
    return typing.get_origin(annotation) is Literal or annotation in (*_KINDS, *optional)


def fields(cls: Any) -> dict[str, Any]:
    """The types of a dataclass's settings, which are those of its fields that its repr shows."""
    return _fields(cls)


@functools.cache
def _fields(cls: Any) -> dict[str, Any]:
    annotated, hints = set(inspect.get_annotations(cls)) - {"name"}, typing.get_type_hints(cls)
    own = {name for name in annotated if typing.get_origin(hints[name]) is not typing.ClassVar}
    require(
        getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        and ("__dataclass_fields__" in vars(cls) or not own),
        f"Put @dataclasses.dataclass(frozen=True) on {cls.__name__}, to make its fields settings.",
    )
    shown = [x for x in dataclasses.fields(cls) if x.repr and x.name != "name"]
    for name in (field.name for field in shown if field.name in vars(cls).keys() - annotated):
        raise UserError(f"Give {cls.__name__}.{name} a type annotation, or its value is ignored.")
    return {field.name: hints[field.name] for field in shown}


def to_dict(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in fields(type(settings))}


def check_choices(settings: Any, section: str) -> None:
    for name, annotation in fields(type(settings)).items():
        if typing.get_origin(annotation) is Literal:
            convert(f"{section}.{name}", getattr(settings, name), annotation)


def check(settings: Any, section: str, *positive: str) -> None:
    """The named numbers must be above zero, no other number below it, and every choice valid."""
    check_choices(settings, section)
    for name, value in to_dict(settings).items():
        if name in positive:
            require(value > 0, f"{section}.{name} must be positive, not {value}.")
        elif not isinstance(value, str):
            require(value >= 0, f"{section}.{name} must not be negative, but is {value}.")


def convert(key: str, value: Any, annotation: Any) -> Any:
    """The value as the annotated type. Text is parsed, as it comes from the command line."""
    if annotation in (tuple[str, ...], tuple[int, ...]):
        return tuple(map(typing.get_args(annotation)[0], value))
    if typing.get_origin(annotation) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(annotation)}
        require(str(value) in choices, f"{key} is {value!r}; choose from {', '.join(choices)}.")
        return choices[str(value)]
    require(
        is_plain(annotation),
        f"{key} is declared as {annotation}. A setting is a bool, int, float, str or Literal.",
    )
    kind, *optional = typing.get_args(annotation) or (annotation,)
    if optional and (value is None or (kind is not str and value in ("None", "none"))):
        return None
    try:
        if kind is bool:
            return _WORDS[str(value).lower()]
        if kind is str and isinstance(value, str):
            return value
        if (
            kind is not str
            and not isinstance(value, bool)
            and math.isfinite(number := float(value))
        ):
            if kind is float:
                return number
            if number.is_integer():
                return int(value) if str(value).isdigit() else int(number)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{key} must be {_KINDS[kind]}, not {value!r}.")


def from_dict(
    cls: type[Settings], values: Mapping[str, Any], section: str, **others: Any
) -> Settings:
    """An instance of the dataclass. Keys that are left out keep their defaults."""
    require(isinstance(values, Mapping), f"{section} is a section of keys, not {values!r}.")
    hints = fields(cls)
    for key in values:
        if key not in hints:
            raise unknown_key(f"{section}.{key}", (f"{section}.{name}" for name in hints))
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.default is field.default_factory and field.name not in {**values, **others}:
            raise UserError(
                f"{section}.{field.name} is missing, and {cls.__name__} has no default."
            )
    typed = {key: convert(f"{section}.{key}", x, hints[key]) for key, x in values.items()}
    for key, value in typed.items():
        if hints[key] is int and value > 0:
            name = f"{section}.{key}"
            limits.check_count(name, value, limits.KEYS.get(name, limits.WHOLE_NUMBER))
    return cls(**typed, **others)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat
