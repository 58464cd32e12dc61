"""Which files a path, folder or glob stands for, and which split each belongs to."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from etils import epath
from fsspec.utils import glob_translate

from langflow_jax import storage
from langflow_jax.data.tokenizer import DESCRIPTION
from langflow_jax.errors import UserError, require

log = logging.getLogger(__name__)

Files = list[epath.Path]

SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing",
}
_OURS = ((storage.UNFINISHED, "job"), ("run.json", "alphabet"), ("restarts.json", "starts"))
"""The files, and a key of each, that mark an unfinished corpus or a run."""
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)(\.\w+)?|.*(~|\.bak|\.orig|\.swp|\.tmp)|#.*#"
    r"|thumbs\.db|desktop\.ini|_success|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)


def list_files(name: str) -> Files:
    """A file, the visible files under a folder, or the matches of a glob, in order of name."""
    path = storage.as_path(name)
    if path.exists():
        matches = [path]
    elif not (wildcard := re.search(r"[^/]*[*?[].*", str(path))):
        raise UserError(
            f"{name} does not exist. Give a file, a folder, a glob, hf:OWNER/NAME, tfds:NAME "
            "or the name of a recipe."
        )
    elif storage.is_remote(path):
        if "**" in name:
            raise UserError(f"{name}: ** is not available in a bucket. Use * or name the folder.")
        matches = list(epath.Path(str(path)[: wildcard.start()]).glob(wildcard[0]))
    else:  # epath has no `**`
        matches = list(map(epath.Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = sorted({file for match in matches for file in _files_under(match)}, key=str)
    require(files, f"There are no files in {name}. Check the path.")
    return files


def _files_under(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        if not storage.is_remote(path) and Path(path).exists() and not Path(path).is_file():
            raise UserError(
                f"{path} is a pipe or device, which cannot be read twice. Save it first."
            )
        yield path
        return
    if (path / DESCRIPTION).exists() or any(storage.our_record(path / x, key) for x, key in _OURS):
        log.warning("Passing over %s, which langflow-jax wrote", path)
        return
    for child in storage.children(path):
        if not child.name.startswith("."):
            yield from _files_under(child)


def data_files(files: Files) -> Files:
    """Without notices, backups and other tools' records, unless there is nothing else."""
    return [file for file in files if not _NOT_DATA.fullmatch(file.name)] or files


def split_in(name: str) -> str | None:
    """The split that a relative path names, as `test/0.txt` and `wiki.valid.raw` do."""
    for part in name.lower().split("/"):
        words = re.findall("[a-z]+", part)
        named = [x for x, own in SPLIT_WORDS.items() if set(own.split("|")) & set(words)]
        if named:
            return named[0] if len(named) == 1 else None
    return None


def named_splits(files: Files) -> dict[str, Files]:
    """The files of each split, if these are a training split and at least one other."""
    root = os.path.commonpath([Path(str(file)).absolute().parent for file in files])
    names = [os.path.relpath(str(file), root) for file in files]
    splits: dict[str, Files] = {}
    for file, name in zip(files, names, strict=True):
        splits.setdefault(split_in(name) or "", []).append(file)
    if not (others := splits.get("")):
        return splits if "train" in splits and len(splits) > 1 else {}
    # Among other files, only a bare name is a split: a book's title can have such a word.
    bare = re.compile(rf"(?:.*[./])?({'|'.join(SPLIT_WORDS.values())})[./]", re.IGNORECASE)
    found = {split_in(match[1]) for name in names if (match := bare.match(name))}
    require(
        "train" not in found or len(found) < 2,
        f"The data has named splits, and also {some(others)}, which belong to none. Move "
        "those, or name the training files with data.path and the others with data.heldout_path.",
    )
    return {}


def some(files: Sequence[epath.Path], most: int = 8) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def canonical(path: epath.Path) -> str:
    return str(path if storage.is_remote(path) else path.resolve())


def would_list(name: str, folder: epath.Path, files: Iterable[str]) -> bool:
    """Whether `name` is that folder, or a glob that these files would match if it had them."""
    path, home = canonical(storage.as_path(name)), canonical(folder)
    return path == home or any(re.match(glob_translate(path), f"{home}/{x}") for x in files)
