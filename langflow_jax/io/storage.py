"""Files that may be on this machine or in a bucket."""

import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import fsspec.config
from etils import epath

from langflow_jax.errors import UserError, require
from langflow_jax.io.cache import cache_dir
from langflow_jax.parallel import heartbeat

log = logging.getLogger(__name__)

# Reading this many bytes takes well under a second, so such files are checked by content.
CHEAP_TO_HASH = 1 << 27

UNFINISHED = "unfinished.json"
"""Marks a folder that `prepare` or `export` has begun, and says for which `job`."""

# gcsfs would remember a folder's listing for ever, and so miss what other hosts write there.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def as_path(path: epath.PathLike) -> epath.Path:
    try:
        return epath.Path(path if is_remote(path) else Path(path).expanduser())
    except KeyError as error:  # epath's answer to a scheme that it does not know
        raise UserError(f"Cannot open {path}. Download it, and give its local path.") from error


def children(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds, in order of name.

    The Cloud Console and gcsfuse make a folder as an empty object, which gcsfs lists as the folder
    itself and epath turns into a child of the same name.
    """
    listed = sorted(set(folder.iterdir()), key=str)
    if is_remote(folder):
        return [path for path in listed if path.name != folder.name or path.exists()]
    return listed


def digest(value: Any) -> str:
    """A short identity for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def checksum(path: epath.PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: epath.Path) -> str:
    """Changes whenever the file does."""
    if is_remote(path):
        remote = path.stat()
        return digest([str(path), remote.length, remote.mtime])
    local = Path(path).stat()
    if local.st_size <= CHEAP_TO_HASH:
        return checksum(path)
    return digest([str(path.resolve()), local.st_size, local.st_mtime_ns, local.st_ctime_ns])


def copy(source: epath.PathLike, target: epath.PathLike) -> None:
    with epath.Path(source).open("rb") as old, epath.Path(target).open("wb") as new:
        while chunk := old.read(1 << 24):
            new.write(chunk)
            heartbeat.beat()


@contextmanager
def locked(path: epath.PathLike) -> Iterator[None]:
    """Makes this machine's processes take turns at `path`. A killed one loses its turn."""
    lock = filelock.FileLock(cache_dir() / "locks" / digest(str(Path(path).resolve())))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.warning("Waiting for another process that is writing %s", path)
        with heartbeat.waiting():
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def on_disk(path: epath.Path, version: str | None = None) -> Path:
    """The file itself, or a cached copy of a remote one: shuffled reads need a memory map."""
    if not is_remote(path):
        return Path(path)
    cached = cache_dir() / "downloads" / f"{version or stamp(path)}-{path.name}"
    with locked(cached):
        if not cached.exists():
            log.info("Copying %s to %s", path, cached)
            cached.parent.mkdir(parents=True, exist_ok=True)
            copy(path, draft := cached.with_name(cached.name + ".tmp"))
            draft.replace(cached)
    return cached


@contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a message that names the place."""
    try:
        yield
    except (OSError, ValueError) as error:  # tensorstore reports the system's errors as ValueError
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot write {path}: {brief(error)}. Free some space or check the permissions, and "
            "run the same command again. What was saved before is intact."
        ) from error


def brief(error: BaseException) -> str:
    """A library's message, without the annotations that tensorstore appends."""
    text = str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
    return text if len(text) < 400 else f"{text[:150]} … {text[-200:]}"


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Replaces a file in one move, so that a reader or a crash never sees half of it."""
    if is_remote(path):  # an object appears whole or not at all
        path.write_bytes(content)
        return
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: epath.Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a path in it need not be UTF-8


def write_json(path: epath.Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def read_json(path: epath.Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. Restore the file.") from error
    require(isinstance(record, dict), f"{path} does not hold a JSON object. Restore the file.")
    return record


def our_record(path: epath.Path, *keys: str) -> dict[str, Any] | None:
    """The JSON object there, if it has these keys. A file's name alone proves nothing."""
    try:
        record = read_json(path) if path.exists() else {}
    except UserError:
        return None
    return record if all(key in record for key in keys) else None


def require_empty(folder: epath.Path, ours: Collection[str] = ()) -> None:
    """Refuses a file, and a folder with anything but these files and what a kill leaves of them."""
    names = [child.name for child in children(folder)] if folder.is_dir() else []
    known = {*ours, *(f".{name}.draft" for name in (UNFINISHED, *ours))}
    require(
        (folder.is_dir() or not folder.exists()) and known.issuperset(names),
        f"{folder} already exists and is not an empty folder. Choose a new one.",
    )


def check_version(record: dict[str, Any], path: epath.Path, version: int) -> dict[str, Any]:
    """A record of ours, provided that its `format_version` is this release's or an earlier one."""
    require(
        record.get("format_version") in range(1, version + 1),
        f"{path} has format version {record.get('format_version')}, but this release reads "
        f"up to version {version}. Upgrade langflow-jax.",
    )
    return record


def read_versioned(path: epath.Path, version: int) -> dict[str, Any]:
    return check_version(read_json(path), path, version)
