"""Tokenises text into a prepared folder: streaming, on all cores, and resumable."""

import collections
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from etils import epath
from tqdm import tqdm

from langflow_jax import heartbeat, storage
from langflow_jax.cache import cache_dir
from langflow_jax.data.prepared import (
    ENDS_DTYPE,
    FORMAT,
    MANIFEST,
    PROGRESS,
    VERSION,
    Prepared,
    file_names,
    is_prepared,
)
from langflow_jax.data.splitting import HELDOUT, TRAIN, Passage, Text
from langflow_jax.data.subwords import HuggingFace, SentencePiece, train_sentencepiece
from langflow_jax.data.tokenizer import DESCRIPTION, Ids, Tokenizer
from langflow_jax.data.tokenizer_names import load_tokenizer
from langflow_jax.errors import UserError

log = logging.getLogger(__name__)

REVISION = 1
"""Raise this when the same input would give other tokens, so that caches are not reused."""
BATCH_SIZE = 1 << 20
"""Characters in a unit of work."""
SECONDS_BETWEEN_SAVES = 10.0

_COUNTS = ("tokens", "documents", "text_bytes", "unknown_tokens")


def write_corpus(
    text: Text,
    tokenizer: Tokenizer | int,
    separator: bool,
    out: epath.Path | None = None,
    workers: int = 0,
) -> Prepared:
    """Prepares `text` in `out` or else in the cache, unless that is done already.

    An integer in place of the tokenizer is the size of a SentencePiece model to train.
    """
    wanted = tokenizer if isinstance(tokenizer, int) else tokenizer.fingerprint
    job = storage.digest([REVISION, text.identity, text.splits, wanted, separator])
    # Names are reported with figures, so the same text under another name is cached apart.
    names = [text.protocol, getattr(tokenizer, "name", None)]
    cached = epath.Path(cache_dir() / "corpora" / storage.digest([job, names]))
    # A bucket cannot be appended to, so its corpus is built here and then copied.
    folder = cached if out is None or storage.is_remote(out) else out
    target = out or cached
    with storage.locked(folder):
        if _claim(target, job):
            if out == folder:
                Prepared(folder).verify()
            return Prepared(target)
        try:
            if folder == target or not _claim(folder, job):
                workers = workers or min(os.cpu_count() or 1, 32)
                _write(folder, job, text, tokenizer, separator, workers)
        except UserError:
            # Saved progress is kept, since the cause may be a download that will work next time.
            if not _has_progress(folder):
                _clear(folder)
            raise
        if folder != target:
            _upload(folder, target)
    return Prepared(target)


def _claim(folder: epath.Path, job: str) -> bool:
    """Whether the job is already done there. Refuses a folder that holds any other work."""
    finished = (folder / MANIFEST).exists() and is_prepared(folder)
    if finished or _has_progress(folder):
        if storage.read_json(folder / (MANIFEST if finished else PROGRESS))["job"] != job:
            raise UserError(
                f"{folder} was {'' if finished else 'partly '}prepared from other text or with "
                "other settings. Choose another folder, or delete this one."
            )
        return finished
    if (folder / PROGRESS).exists():
        _clear(folder)
    elif folder.exists() and (
        not folder.is_dir() or any(f.name != f"{PROGRESS}.tmp" for f in storage.children(folder))
    ):
        raise UserError(f"{folder} is not an empty folder. Choose a new one.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_json(folder / PROGRESS, {"job": job})
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Choose another folder.") from error
    return False


def _has_progress(folder: epath.Path) -> bool:
    return (folder / PROGRESS).exists() and "passages" in storage.read_json(folder / PROGRESS)


def _clear(folder: epath.Path) -> None:
    """Removes an attempt's files, and none that someone else may have put there."""
    tokenizer = [DESCRIPTION, HuggingFace.model_file, SentencePiece.model_file]
    for name in (*file_names(TRAIN), *file_names(HELDOUT), *tokenizer, PROGRESS):
        (folder / name).unlink(missing_ok=True)


def _write(
    folder: epath.Path,
    job: str,
    text: Text,
    tokenizer: Tokenizer | int,
    separator: bool,
    workers: int,
) -> None:
    if isinstance(tokenizer, int):
        tokenizer = _trained_tokenizer(folder, text, tokenizer)
    tokenizer.save(folder)
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    counts = _tokenise(folder, text, tokenizer, separator, dtype, workers)
    _check(text, tokenizer, counts)
    files = [folder / name for split in counts for name in file_names(split)]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "job": job,
        "tokenizer": tokenizer.describe(),
        "protocol": text.protocol | {"separator": separator},
        "dtype": dtype,
        # Tokens are dropped only when the stream is cut into rows, which report how many.
        "splits": {s: {"name": text.splits[s], **counts[s], "dropped_tokens": 0} for s in counts},
        "files": {
            file.name: {"bytes": file.stat().length, "sha256": storage.checksum(file)}
            for file in files
        },
    }
    storage.write_json(folder / MANIFEST, manifest)
    (folder / PROGRESS).unlink()


def _trained_tokenizer(folder: epath.Path, text: Text, size: int) -> Tokenizer:
    if (folder / DESCRIPTION).exists():
        return load_tokenizer(folder)
    log.info("Training a SentencePiece model of %d tokens", size)
    return train_sentencepiece((p.text for p in _read(text) if p.split == TRAIN), size)


def _read(text: Text) -> Iterator[Passage]:
    """Reading is progress, even while it only skips what an earlier attempt has tokenised."""
    for passage in text.read():
        heartbeat.beat()
        yield passage


def _check(text: Text, tokenizer: Tokenizer, counts: dict[str, dict[str, int]]) -> None:
    data = text.protocol["data"]
    if not any(count["text_bytes"] for count in counts.values()):
        raise UserError(f"{data} is empty: there is no text in it. Check the path and the field.")
    for split, count in counts.items():
        if not count["text_bytes"]:
            raise UserError(
                f"The {split} split of {data} is empty: there is too little distinct text to "
                "fill both splits. Add text, or name a held-out source with data.heldout_path."
            )
        if unknown := count["unknown_tokens"]:
            log.warning(
                f"{unknown:,} of {count['tokens']:,} {split} tokens stand for text that "
                f"{tokenizer.name} cannot spell."
            )


def _tokenise(
    folder: epath.Path, text: Text, tokenizer: Tokenizer, separator: bool, dtype: str, workers: int
) -> dict[str, dict[str, int]]:
    """Appends to the splits' files from where the last attempt got to, and returns their counts."""
    fresh = {"passages": 0, "counts": {s: dict.fromkeys(_COUNTS, 0) for s in text.splits}}
    progress: dict[str, Any] = fresh | storage.read_json(folder / PROGRESS)
    counts = progress["counts"]
    with ExitStack() as stack:
        writers = {s: _Writer(stack, Path(folder), s, counts[s], dtype) for s in text.splits}
        bar = stack.enter_context(
            tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None)
        )
        remaining = itertools.islice(_with_context(_read(text)), progress["passages"], None)
        saved = time.monotonic()
        for batch, ids in _in_parallel(
            lambda b: _encode(tokenizer, b), _batches(remaining), workers
        ):
            for split, writer in writers.items():
                mine = [(p, i) for (p, _), i in zip(batch, ids, strict=True) if p.split == split]
                if mine:
                    bar.update(writer.append(mine, tokenizer, separator))
            progress["passages"] += len(batch)
            if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
                for writer in writers.values():
                    writer.sync()
                storage.write_json(folder / PROGRESS, progress)
                saved = time.monotonic()
                if bar.disable:
                    log.info(f"Tokenised {sum(c['tokens'] for c in counts.values()):,} tokens")
        for writer in writers.values():
            writer.sync()
            writer.check()
    return counts


Batch = list[tuple[Passage, bool]]


def _with_context(passages: Iterable[Passage]) -> Iterator[tuple[Passage, bool]]:
    """Marks the passages that begin at a space in the middle of a document."""
    within = False
    for passage in passages:
        yield passage, within and passage.text.startswith(" ")
        within = not passage.last


def _batches(passages: Iterable[tuple[Passage, bool]]) -> Iterator[Batch]:
    batch, size = [], 0
    for item in passages:
        batch.append(item)
        size += len(item[0].text) + 32  # bounds the number of tiny documents too
        if size >= BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(tokenizer: Tokenizer, batch: Batch) -> list[Ids]:
    """Some tokenizers mark the start of a text, so a continuation is encoded behind a word."""
    word, *encoded = tokenizer.encode(["a", *("a" * within + p.text for p, within in batch)])
    return [ids[len(word) * within :] for ids, (_, within) in zip(encoded, batch, strict=True)]


def _in_parallel(
    work: Callable[[Batch], Any], batches: Iterable[Batch], workers: int
) -> Iterator[tuple[Batch, Any]]:
    """In order, reading only as far ahead as keeps the workers busy. Tokenizers release the GIL."""
    pending: collections.deque[tuple[Batch, Future]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in batches:
            pending.append((batch, pool.submit(work, batch)))
            if len(pending) > workers:
                oldest, result = pending.popleft()
                yield oldest, result.result()
        for oldest, result in pending:
            yield oldest, result.result()


class _Writer:
    """Appends to one split's two files, and keeps `counts` up to date."""

    def __init__(
        self, stack: ExitStack, folder: Path, split: str, counts: dict[str, int], dtype: str
    ) -> None:
        def reopen(path: Path, size: int) -> IO[bytes]:
            file = stack.enter_context(path.open("ab"))
            if file.tell() < size:
                raise UserError(f"{path} has lost data. Delete {folder} and prepare it again.")
            file.truncate(size)  # what an interrupted attempt wrote after its last save
            return file

        self.counts, self.dtype = counts, np.dtype(dtype)
        tokens, ends = file_names(split)
        self.tokens = reopen(folder / tokens, counts["tokens"] * self.dtype.itemsize)
        self.ends = reopen(folder / ends, counts["documents"] * 2 * np.dtype(ENDS_DTYPE).itemsize)

    def append(self, encoded: list[tuple[Passage, Ids]], tokenizer: Tokenizer, eos: bool) -> int:
        tokens = np.concatenate([ids for _, ids in encoded])
        last = np.array([passage.last for passage, _ in encoded])
        ends = np.cumsum([(len(ids), len(p.text.encode())) for p, ids in encoded], axis=0)
        if tokenizer.unk_id not in (None, tokenizer.eos_id):
            self.counts["unknown_tokens"] += int((tokens == tokenizer.unk_id).sum())
        if eos:
            tokens = np.insert(tokens, ends[last, 0], tokenizer.eos_id)
            ends[:, 0] += np.cumsum(last)
        ends += self.counts["tokens"], self.counts["text_bytes"]
        self.tokens.write(tokens.astype(self.dtype).tobytes())
        self.ends.write(ends[last].astype(ENDS_DTYPE).tobytes())
        self.counts["tokens"], self.counts["text_bytes"] = ends[-1].tolist()
        self.counts["documents"] += int(last.sum())
        return len(tokens)

    def sync(self) -> None:
        for file in (self.tokens, self.ends):
            file.flush()
            os.fsync(file.fileno())

    def check(self) -> None:
        """The lock is in the cache, so it does not keep out a process that has another cache."""
        if os.fstat(self.tokens.fileno()).st_size != self.counts["tokens"] * self.dtype.itemsize:
            raise UserError(
                f"Another process has written to {self.tokens.name}. Delete its folder, and run "
                "one `prepare` at a time."
            )


def _upload(folder: epath.Path, out: epath.Path) -> None:
    for file in sorted(folder.iterdir(), key=lambda file: file.name == MANIFEST):
        log.info("Copying %s to %s", file.name, out)
        if file.name == MANIFEST:
            storage.write_json(out / MANIFEST, storage.read_json(file))
        else:
            storage.copy(file, out / file.name)
    (out / PROGRESS).unlink()
