"""Objectives, samplers, blocks and tasks from outside the package.

Code is imported only from what the user names, or from an installed package's entry point. A
checkpoint records where its classes came from, but only so that an error can say what is missing.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from langflow_jax.errors import UserError, require

log = logging.getLogger(__name__)

Class = TypeVar("Class", bound=type)

ENTRY_POINTS = "langflow_jax.plugins"
TABLES: dict[str, dict[str, Any]] = {"objective": {}, "sampler": {}, "block": {}, "task": {}}
"""Classes by name, for each `plugin_kind`."""

_FILE = "_langflow_jax_plugin_"
"""Starts the module name of a file whose own name is taken."""


class Missing(UserError):
    """No class has that name."""


def register(cls: Class) -> Class:
    """Makes a subclass of `Objective`, `Sampler`, `Block` or `Task` available by its `name`."""
    kind, name = getattr(cls, "plugin_kind", ""), vars(cls).get("name")
    require(kind, f"{cls.__name__} must extend Objective, Sampler, Block or Task.")
    require(
        isinstance(name, str) and re.fullmatch(r"\w[\w-]*(?<!_distilled)", name),
        f"The {kind} {cls.__name__} needs a `name` of its own: one word, such as 'mine', that "
        "does not end in _distilled.",
    )
    # A file or a notebook's cell may run again.
    taken = TABLES[kind].get(str(name), cls)
    require(
        (origin(taken), taken.__qualname__) == (origin(cls), cls.__qualname__),
        f"There is already a {kind} {name!r}, {taken.__name__} in {origin(taken)}. Give "
        f"{cls.__name__} another name.",
    )
    TABLES[kind][str(name)] = cls
    return cls


def origin(cls: type) -> str:
    """The file or module that defines the class."""
    module, file = cls.__module__, _file(cls)
    return file.name if file and "." not in module and file.stem != "__init__" else module


def _file(cls: type) -> Path | None:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def origins(*classes: type) -> list[str]:
    """Of those among the classes that are not this package's."""
    return sorted({origin(x) for x in classes if not x.__module__.startswith("langflow_jax.")})


def fingerprint() -> str:
    """A hash of the files that define plugins' classes, and of those imported beside them."""
    files = {_file(cls) for table in TABLES.values() for cls in table.values() if origins(cls)}
    folders = {file.parent for file in files if file}
    loaded = {vars(module).get("__file__") for module in list(sys.modules.values()) if folders}
    sources = (Path(name) for name in loaded if name and Path(name).parent in folders)
    digests = sorted(
        hashlib.sha256(file.read_bytes()).digest() for file in sources if file.is_file()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()


def source_digest(classes: Iterable[type]) -> str:
    """A hash of the files that define the classes. It is new each time for one that has none."""
    files = (_file(cls) for cls in classes if getattr(cls, "plugin_kind", ""))
    return hashlib.sha256(
        b"".join(x.read_bytes() if x else os.urandom(8) for x in files)
    ).hexdigest()


def known(kind: str) -> dict[str, Any]:
    """The classes of one kind, with those of installed packages."""
    while waiting := _entry_points():
        entry = waiting.pop()
        try:
            entry.load()
        except Exception as error:  # Another package's fault must not stop work that lacks it.
            log.warning("Passing over the installed plugin %s: %r", entry.value, error)
    return TABLES[kind]


@functools.cache
def _entry_points() -> list[importlib.metadata.EntryPoint]:
    """Those that are still to be loaded."""
    return list(importlib.metadata.entry_points(group=ENTRY_POINTS))


def find(kind: str, name: str) -> Any:
    if name not in (table := known(kind)):
        raise Missing(
            f"Unknown {kind} {name!r}; choose from {', '.join(table)}, or name the file that "
            "registers it with --plugin."
        )
    return table[name]


@contextlib.contextmanager
def needed_by(model: object, record: dict[str, Any]) -> Iterator[None]:
    """Adds what a stored model's `record` says of its plugins to the error for a missing one."""
    try:
        yield
    except Missing as error:
        if not record.get("plugins"):
            raise
        raise UserError(
            f"{model} was made with the plugins {record['plugins']!r}, and a checkpoint never "
            f"imports code. If you trust them, pass each with --plugin, or import it. {error}"
        ) from None


def load(names: Iterable[str]) -> None:
    """Imports Python files, and modules that are installed or in the current folder."""
    for name in dict.fromkeys(names):
        path = Path(name).expanduser().absolute()
        is_file = name.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", name)
        require(
            not is_file or (path.is_file() and path.suffix == ".py"),
            f"--plugin {name} is not a Python file. Give a .py file, or a module's name.",
        )
        sys.path.append(folder := str(path.parent))
        try:
            _run(path) if is_file else importlib.import_module(name)
        except UserError:
            raise
        except Exception as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if x.name == "<module>"]
            place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
            raise UserError(
                f"--plugin {name} failed{place}: {type(error).__name__}: {error}"
            ) from error
        finally:
            sys.path.remove(folder)


def _run(path: Path) -> None:
    """Under its own name where that is free, so that another plugin's import finds it done."""
    found = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
    if found and found.origin and Path(found.origin).resolve() == path.resolve():
        importlib.import_module(path.stem)
        return
    name = _FILE + re.sub(r"\W", "_", str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
