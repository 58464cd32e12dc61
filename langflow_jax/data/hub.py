"""Finds one split's files in a Hugging Face data set, without running any of its code."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from langflow_jax.data.config import DataConfig
from langflow_jax.data.formats import format_of, opened
from langflow_jax.data.listing import SPLIT_WORDS
from langflow_jax.data.readers import read_file
from langflow_jax.errors import UserError, require
from langflow_jax.parallel import heartbeat

# The Hub's own Parquet conversion comes first, since its layout is always CONFIG/SPLIT/N.parquet.
# A private set has none. It cuts a split at 5 GB, and then puts every split of that configuration,
# cut or not, in CONFIG/partial-SPLIT/.
_CONVERTED, _MAIN = "refs/convert/parquet", "main"
_CONVERTED_BYTES = 5 * 10**9
_UNCOUNTED = "and nothing says how many rows the whole split has"


def _words(split: str) -> str:
    return SPLIT_WORDS.get(split, re.escape(split))


def is_partial(name: str) -> bool:
    """Whether a file is of a conversion that the Hub may have cut short."""
    return bool(re.search(r"(^|/)partial[-/]", name))


def select(names: Iterable[str], config: str, split: str) -> list[str]:
    """The files of one split, among names relative to the root of a data set.

    Partial files are chosen only if their folder has no others, and must then pass `require_whole`.
    """
    pattern = re.compile(rf"(?P<folder>(?:.*?/)??)(?:[^/]*[-._])?(?:{_words(split)})[-._/\d]")
    folders = {
        name: match["folder"]
        for name in sorted(names)
        if (match := pattern.match(name))
        and not name.endswith((".md", ".py"))
        and (not config or config in name.split("/"))
    }
    whole = {folder for name, folder in folders.items() if not is_partial(name)}
    chosen = [name for name in folders if not (is_partial(name) and folders[name] in whole)]
    chosen = [name for name in chosen if format_of(name) == "parquet"] or chosen
    chosen = [name for name in chosen if folders[name] == "default/"] or chosen
    if len(places := sorted({folders[name] or "./" for name in chosen})) > 1:
        raise UserError(
            f"The split {split!r} is in several folders: {', '.join(places)}. Name one, as in "
            "hf:OWNER/NAME/CONFIG or in the path of a local copy."
        )
    return chosen


def count_documents(path: epath.Path, config: DataConfig) -> int:
    if format_of(path, config) != "parquet":
        return sum(last for _, last in read_file(path, config))
    import pyarrow.parquet

    with opened(path) as file:
        return pyarrow.parquet.read_metadata(file).num_rows


def require_whole(what: str, paths: Sequence[epath.Path], rows: int | None) -> None:
    """Refuses the files of a partial conversion unless they hold all of the split's `rows`."""
    require(rows, _refusal(what, _UNCOUNTED))
    found = sum(count_documents(path, DataConfig()) for path in paths)
    require(found == rows, _refusal(what, f"with {found:,} rows where the split has {rows:,}"))


def _refusal(what: str, reason: str) -> str:
    return (
        f"{what} is only in a partial conversion, {reason}. Give the path of a complete copy, or "
        "of the files themselves to use them as they are."
    )


def _stated(card: Any, config: str, split: str) -> dict[str, Any]:
    """What a data set's card says of a split's size: `num_examples` and `num_bytes`."""
    try:
        configs = card["dataset_info"]
        return next(
            entry
            for each in (configs if isinstance(configs, list) else [configs])
            if each.get("config_name", "default") == config
            for entry in each["splits"]
            if re.fullmatch(_words(split), entry["name"])
        )
    except (AttributeError, KeyError, TypeError, StopIteration):  # a card can hold anything
        return {}


def find_split(name: str, split: str) -> tuple[Any, list[str], Callable[[], Iterator[epath.Path]]]:
    """For OWNER/NAME[/CONFIG]: the split's identity, its files' names, and their download."""
    from huggingface_hub import HfApi, errors, hf_hub_download

    repo, config = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])

    def failure(error: Exception) -> UserError:
        return UserError(
            f"Cannot get hf:{name} from the Hugging Face Hub ({type(error).__name__}). Check the "
            "name, the network and HF_TOKEN, or give the path of a local copy."
        )

    def download(sha: Any, names: list[str]) -> Iterator[epath.Path]:
        for file in names:
            try:
                path = hf_hub_download(repo, file, repo_type="dataset", revision=sha)
            except Exception as error:
                raise failure(error) from error
            heartbeat.beat()
            yield epath.Path(path)

    partial, card = None, None
    for revision in (_CONVERTED, _MAIN):
        try:
            info = HfApi().dataset_info(repo, revision=revision)
        except errors.RevisionNotFoundError:
            continue
        except Exception as error:  # the HTTP client's errors differ between releases
            raise failure(error) from error
        names = select((file.rfilename for file in info.siblings or []), config, split)
        if names and not any(map(is_partial, names)):
            return [repo, info.sha, names], names, functools.partial(download, info.sha, names)
        if names and not partial:
            partial = info.sha, names
        card = info.card_data
    if not partial:
        raise UserError(
            f"hf:{name} has no complete files for the split {split!r}. Name the configuration and "
            "split, as in hf:OWNER/NAME/CONFIG:SPLIT, or give the path of a local copy."
        )

    what = f"The split {split!r} of hf:{name}"
    size = _stated(card, partial[1][0].split("/")[0], split)
    rows = size.get("num_examples")
    # What is sure to be refused is not downloaded first.
    require(rows, _refusal(what, _UNCOUNTED))
    require(size.get("num_bytes", 0) < _CONVERTED_BYTES, _refusal(what, "which stops at 5 GB"))

    def checked() -> Iterator[epath.Path]:
        require_whole(what, paths := list(download(*partial)), rows)
        return iter(paths)

    return [repo, *partial], partial[1], checked
