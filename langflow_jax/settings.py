"""Checked conversion from plain dictionaries to the frozen dataclasses that hold settings."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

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


def convert(key: str, value: Any, annotation: Any) -> Any:
    """The value as the annotated type. Text is parsed, as it comes from the command line."""
    if annotation == tuple[str, ...]:
        return tuple(map(str, value))
    kind, *optional = typing.get_args(annotation) or (annotation,)
    if optional and value in (None, "None", "none"):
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


def from_dict(cls: type[Settings], values: Mapping[str, Any], section: str) -> Settings:
    """An instance of the dataclass. Keys that are left out keep their defaults."""
    require(isinstance(values, Mapping), f"{section} is a section of keys, not {values!r}.")
    types = {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    for key in values:
        if key not in types:
            raise unknown_key(f"{section}.{key}", (f"{section}.{name}" for name in types))
    typed = {key: convert(f"{section}.{key}", x, hints[key]) for key, x in values.items()}
    for key, value in typed.items():
        if hints[key] is int and value > 0:
            name = f"{section}.{key}"
            limits.check_count(name, value, limits.KEYS.get(name, limits.WHOLE_NUMBER))
    return cls(**typed)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat
