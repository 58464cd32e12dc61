"""Tokenises text into a prepared folder: streaming, on all cores, and resumable."""

import collections
import functools
import hashlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int
from tqdm import tqdm

from langflow_jax.data.prepared import (
    ENDS_DTYPE,
    FORMAT,
    MANIFEST,
    PROGRESS,
    VERSION,
    Prepared,
    file_names,
    split_names,
)
from langflow_jax.data.splitting import HELDOUT, TRAIN, Passage, Text
from langflow_jax.data.subwords import train_sentencepiece
from langflow_jax.data.tokenizer import DESCRIPTION, Characters, Ids, Tokenizer
from langflow_jax.data.tokenizer_names import FILES, load_tokenizer, size_to_train
from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.io.cache import cache_dir
from langflow_jax.parallel import heartbeat

log = logging.getLogger(__name__)

REVISION = 1
"""Raise this when the same input would give other tokens, so that caches are not reused."""
BATCH_SIZE = 1 << 20
"""Characters in a unit of work."""
SECONDS_BETWEEN_SAVES = 10.0

_COUNTS = ("tokens", "documents", "text_bytes", "unknown_tokens")
_FILES = (*file_names(TRAIN), *file_names(HELDOUT), *FILES, PROGRESS)
"""What an attempt writes. The mark that it is ours comes last, and so goes last."""


def write_corpus(
    text: Text,
    tokenizer: Tokenizer | str,
    separator: bool,
    out: epath.Path | None = None,
    workers: int = 0,
) -> Prepared:
    """Prepares `text` in `out` or else in the cache, unless that is done already.

    A name in place of the tokenizer is that of one to make from the text.
    """
    trained = isinstance(tokenizer, str) and (size_to_train(tokenizer) or tokenizer)
    wanted = tokenizer.fingerprint if isinstance(tokenizer, Tokenizer) else trained
    job = storage.digest([REVISION, text.identity, text.splits, wanted, separator])
    # Names are reported with figures, so the same text under another name is cached apart.
    names = [text.protocol, getattr(tokenizer, "name", None)]
    names += ["whole files"] * (text.about.get("reading", {}).get("document") == "auto")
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
            if not begun_job(folder):
                _clear(folder)
            raise
        if folder != target:
            _upload(folder, target)
    return Prepared(target)


def begun_job(folder: epath.Path) -> dict[str, Any] | None:
    """The manifest there, or the record of an attempt that has saved some work."""
    manifest = storage.our_record(folder / MANIFEST, "format", "job")
    return manifest or storage.our_record(folder / PROGRESS, "job", "passages")


def _claim(folder: epath.Path, job: str) -> bool:
    """Whether the job is already done there. Refuses a folder that holds any other work."""
    if record := begun_job(folder):
        finished = "format" in record
        if record["job"] != job:
            raise UserError(
                f"{folder} was {'' if finished else 'partly '}prepared from other text or with "
                "other settings. Choose another folder, or delete this one."
            )
        return finished
    attempt = storage.our_record(folder / PROGRESS, "job")
    storage.require_empty(folder, _FILES if attempt and len(attempt) == 1 else ())
    with storage.writing(folder):
        _clear(folder)
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_json(folder / PROGRESS, {"job": job})
    return False


def _clear(folder: epath.Path) -> None:
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)


def _write(
    folder: epath.Path,
    job: str,
    text: Text,
    tokenizer: Tokenizer | str,
    separator: bool,
    workers: int,
) -> None:
    if isinstance(tokenizer, str):
        tokenizer = _trained_tokenizer(folder, text, tokenizer)
    tokenizer.save(folder)
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    counts, checksums = _tokenise(folder, text, tokenizer, separator, dtype, workers)
    _check(text, tokenizer, counts)
    # Tokens are dropped only when the stream is cut into rows, which report how many.
    splits = {s: {"name": text.splits[s], **counts[s], "dropped_tokens": 0} for s in counts}
    manifest = {
        "format": FORMAT,
        "version": VERSION if "packing" in text.about.get("reading", {}) else 1,
        "job": job,
        "tokenizer": tokenizer.describe(),
        "protocol": text.protocol | {"separator": separator},
        **text.about,
        "dtype": dtype,
        "splits": {s: splits[s] | {"name": name} for s, name in split_names(splits).items()},
        "files": {
            name: {"bytes": (folder / name).stat().length, "sha256": checksum}
            for name, checksum in checksums.items()
        },
    }
    storage.write_json(folder / MANIFEST, manifest)
    (folder / PROGRESS).unlink()


def _trained_tokenizer(folder: epath.Path, text: Text, name: str) -> Tokenizer:
    if (folder / DESCRIPTION).exists():
        return load_tokenizer(folder)
    if not (size := size_to_train(name)):
        return Characters(passage.text for passage in _read(text))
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
                "fill both splits. Add text, change data.heldout_share, or set data.heldout_path."
            )
        if unknown := count["unknown_tokens"]:
            log.warning(
                f"{unknown:,} of {count['tokens']:,} {split} tokens stand for text that "
                f"{tokenizer.name} cannot spell."
            )


def _tokenise(
    folder: epath.Path, text: Text, tokenizer: Tokenizer, separator: bool, dtype: str, workers: int
) -> tuple[dict[str, dict[str, int]], dict[str, str]]:
    """Appends to the files from where the last attempt got to. Returns counts and checksums."""
    fresh = {"passages": 0, "counts": {s: dict.fromkeys(_COUNTS, 0) for s in text.splits}}
    fresh["revision"] = text.about["revision"]
    progress: dict[str, Any] = fresh | storage.read_json(folder / PROGRESS)
    counts = progress["counts"]
    with ExitStack() as stack:
        writers = {s: _Writer(stack, Path(folder), s, counts[s], dtype) for s in text.splits}
        bar = stack.enter_context(
            tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None)
        )
        remaining = itertools.islice(_with_context(_read(text)), progress["passages"], None)
        saved = time.monotonic()
        encode = functools.partial(_encode, tokenizer, separator, dtype)
        for batch, pieces in _in_parallel(encode, _batches(remaining), workers):
            for split, piece in pieces.items():
                writers[split].append(piece)
                bar.update(len(piece.tokens))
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
    return counts, {name: x for each in writers.values() for name, x in each.checksums().items()}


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


class _Piece(NamedTuple):
    """What a batch adds to one split."""

    tokens: Ids
    ends: Int[np.ndarray, "documents 2"]
    """From the piece's start, in tokens and in UTF-8 bytes."""
    text_bytes: int
    unknown_tokens: int


def _encode(tokenizer: Tokenizer, eos: bool, dtype: str, batch: Batch) -> dict[str, _Piece]:
    """Some tokenizers mark the start of a text, so a continuation is encoded behind a word."""
    word, *encoded = tokenizer.encode(["a", *("a" * within + p.text for p, within in batch)])
    splits = collections.defaultdict(list)
    for ids, (passage, within) in zip(encoded, batch, strict=True):
        own = ids[len(word) :] if within else ids
        splits[passage.split].append((own, len(own), len(passage.text.encode()), passage.last))

    separator = np.full(int(eos), tokenizer.eos_id, word.dtype).tobytes()

    def piece(each: tuple, sizes: tuple, text_bytes: tuple, lasts: tuple) -> _Piece:
        # `np.concatenate` would give up the GIL for each passage, and wait to get it back.
        pairs = zip(each, [separator * last for last in lasts], strict=True)
        joined = b"".join(itertools.chain.from_iterable(pairs))
        tokens, last = np.frombuffer(joined, word.dtype).astype(dtype), np.array(lasts)
        ends = np.cumsum([sizes + eos * last, text_bytes], 1).T
        return _Piece(tokens, ends[last], sum(text_bytes), tokenizer.count_unknown(tokens))

    return {split: piece(*zip(*passages, strict=True)) for split, passages in splits.items()}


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
        with (folder / tokens).open("rb") as kept:
            self.digest = hashlib.file_digest(kept, "sha256")
        # Tokens are written and hashed while the next are read.
        self.thread = stack.enter_context(ThreadPoolExecutor(1))
        self.written: Future = self.thread.submit(int)

    def append(self, piece: _Piece) -> None:
        ends = piece.ends + [self.counts["tokens"], self.counts["text_bytes"]]  # noqa: RUF005
        self.written.result()
        self.written = self.thread.submit(self._write, piece.tokens)
        self.ends.write(ends.astype(ENDS_DTYPE).tobytes())
        added = len(piece.tokens), len(ends), piece.text_bytes, piece.unknown_tokens
        for name, count in zip(_COUNTS, added, strict=True):
            self.counts[name] += count

    def _write(self, tokens: Ids) -> None:
        self.tokens.write(tokens.data)
        self.digest.update(tokens.data)

    def checksums(self) -> dict[str, str]:
        tokens, ends = Path(self.tokens.name), Path(self.ends.name)
        return {tokens.name: self.digest.hexdigest(), ends.name: storage.checksum(ends)}

    def sync(self) -> None:
        self.written.result()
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
