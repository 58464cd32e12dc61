"""Which files a path, folder or glob stands for, and which split each belongs to."""

import collections
import functools
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from etils import epath
from fsspec.utils import glob_translate

from langflow_jax.data.tokenizer import DESCRIPTION
from langflow_jax.errors import UserError, require
from langflow_jax.io import storage

log = logging.getLogger(__name__)

Files = list[epath.Path]

SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing",
}
_WORDS = SPLIT_WORDS | {"validation": SPLIT_WORDS["validation"] + "|eval|held-?out|holdout"}
_GROUPS = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_SPLIT_WORD = re.compile(f"(?<![a-z])(?:{_GROUPS})(?![a-z])")
_OURS = ((storage.UNFINISHED, "job"), ("run.json", "alphabet"), ("restarts.json", "starts"))
"""The files, and a key of each, that mark an unfinished corpus or a run."""
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|(?-i:COPYING|NOTICE|CITATION))(\.\w+)?|.*(~|\.bak|\.orig|\.swp|\.tmp)|#.*#"
    r"|thumbs\.db|desktop\.ini|_success|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)


def list_files(name: str) -> Files:
    """A file, the visible files under a folder, or the matches of a glob, in order of name."""
    path = storage.as_path(name)
    matches = [path] if path.exists() else _matches(name, path)
    files = sorted({file for match in matches for file in _files_under(match)}, key=str)
    require(files, f"There are no files in {name}. Check the path.")
    return files


def _matches(name: str, path: epath.Path) -> Files:
    """Of a glob, apart from those in folders of ours that it reaches into."""
    if not (wildcard := re.search(r"[^/]*[*?[].*", str(path))):
        raise UserError(
            f"{name} does not exist. Give a file, a folder, a glob, hf:OWNER/NAME, tfds:NAME "
            "or the name of a recipe."
        )
    root, ours = epath.Path(str(path)[: wildcard.start()]), functools.cache(_is_ours)
    if storage.is_remote(path):
        require(
            "**" not in name, f"{name}: ** is not available in a bucket. Use * or name the folder."
        )
        found = list(root.glob(wildcard[0]))
    else:  # epath has no `**`
        found = list(map(epath.Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    depth = len(root.parts)
    return [x for x in found if not any(len(p.parts) > depth and ours(p) for p in x.parents)]


def _is_ours(folder: epath.Path) -> bool:
    marked = (storage.our_record(folder / name, key) for name, key in _OURS)
    return (folder / DESCRIPTION).exists() or any(marked)


def _files_under(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        if not storage.is_remote(path) and Path(path).exists() and not Path(path).is_file():
            raise UserError(
                f"{path} is a pipe or device, which cannot be read twice. Save it first."
            )
        yield path
        return
    if _is_ours(path):
        log.warning("Passing over %s, which langflow-jax wrote", path)
        return
    for child in storage.children(path):
        if not child.name.startswith("."):
            yield from _files_under(child)


def data_files(files: Files) -> Files:
    """Without notices, backups and other tools' records, unless there is nothing else."""
    return [file for file in files if not _NOT_DATA.fullmatch(file.name)] or files


def _split_word(name: str) -> tuple[str, str]:
    """The split that a relative path names, or "", and what stands before the word."""
    match = _SPLIT_WORD.search(name.lower())
    return (match.lastgroup or "", name[: match.start()]) if match else ("", "")


def split_in(name: str) -> str:
    """As in `test/0.txt` and `wiki.valid.raw`. Empty if there is none."""
    return _split_word(name)[0]


def named_splits(files: Files) -> dict[str, Files]:
    """The files of each split, if a training split and another are named alike.

    A book's title can have such a word, but hardly after the same start as another's.
    """
    root = os.path.commonpath([Path(str(file)).absolute().parent for file in files])
    splits, starts = collections.defaultdict(list), collections.defaultdict(set)
    for file in files:
        split, start = _split_word(os.path.relpath(str(file), root))
        splits[split].append(file)
        starts[split].add(start)
    if not starts["train"] & (starts["validation"] | starts["test"]):
        return {}
    require(
        "" not in splits,
        f"The data has named splits, and also {some(splits.get('', []))}, which belong to none. "
        "Move those, or name the training files in data.path and the others in data.heldout_path.",
    )
    return dict(splits)


def some(files: Sequence[epath.Path], most: int = 8) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def canonical(path: epath.Path) -> str:
    return str(path if storage.is_remote(path) else path.resolve())


def would_list(name: str, folder: epath.Path, files: Iterable[str]) -> bool:
    """Whether `name` is that folder, or a glob that these files would match if it had them."""
    path, home = canonical(storage.as_path(name)), canonical(folder)
    return path == home or any(re.match(glob_translate(path), f"{home}/{x}") for x in files)
