"""What every tokenizer offers, and those of bytes and characters."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from etils import epath
from jaxtyping import Bool, Int

from langflow_jax.errors import UserError
from langflow_jax.io import storage

Ids = Int[np.ndarray, " tokens"]

# Not "tokenizer.json", which other tools expect to be a Hugging Face tokenizer.
DESCRIPTION = "tokenizer_info.json"


class Tokenizer(ABC):
    """Text to ids and back."""

    kind: ClassVar[str]
    model_file: ClassVar[str] = ""
    model: bytes = b""

    name: str
    vocab_size: int
    bos_id: int
    eos_id: int
    mask_id: int | None = None
    unk_id: int | None = None
    pad_id: int | None = None
    sep_id: int | None = None
    """Ends a padded row in place of EOS, as BERT's [SEP] does."""
    chat_template: str | None = None

    @property
    def end_id(self) -> int:
        """What ends a document that has a row to itself, or a response."""
        return self.eos_id if self.sep_id is None else self.sep_id

    def pieces(self) -> list[str]:
        """Each token's spelling, with a space before a word's first, if any begins another."""
        return []

    def swap_specials(self, text: str) -> str:
        """Exchanges each special token's spelling with text that `encode` reads as that token."""
        return text

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Arrays of one dtype. Adds no special tokens, and treats their spellings as plain text."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def _content(self) -> Any:
        """Whatever tells two tokenizers of this kind apart."""
        return None

    def decode(self, ids: Ids | Sequence[int]) -> str:
        """Spells special tokens out, as the Gen. PPL protocol needs."""
        return self._decode(np.asarray(ids).tolist())

    def byte_lengths(self, ids: Ids) -> Ids:
        """About how many UTF-8 bytes of text each stands for. BOS and the like stand for none."""
        word = self.encode(["a"])[0].tolist()  # Some spaces are only written after a word.
        before = self._decode(word)

        def length(token: int) -> int:
            added = self._decode([*word, token]).removeprefix(before)
            return len(added.replace("\ufffd", "?").encode())  # a part of a character

        none, known = self.special_ids, self.vocab_size
        return np.array([0 if x in none or x >= known else length(x) for x in ids.tolist()], int)

    @property
    def special_ids(self) -> set[int]:
        """Those that packing adds."""
        return {x for x in (self.bos_id, self.eos_id, self.pad_id, self.sep_id) if x is not None}

    def is_unknown(self, ids: Ids) -> Bool[np.ndarray, " tokens"]:
        """Where they stand for text that the tokenizer cannot spell."""
        return (
            np.zeros(ids.shape, bool) if self.unk_id in (None, self.eos_id) else ids == self.unk_id
        )

    def count_unknown(self, ids: Ids) -> int:
        return 0 if self.unk_id is None else int(np.count_nonzero(self.is_unknown(ids)))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, whatever they are called."""
        ids = [self.vocab_size, self.bos_id, self.eos_id, self.mask_id]
        return storage.digest([self.kind, ids, self._content()])

    def describe(self) -> dict[str, Any]:
        keys = "kind name fingerprint vocab_size bos_id eos_id mask_id unk_id pad_id sep_id"
        keys += " chat_template" * bool(self.chat_template)
        return {key: getattr(self, key) for key in keys.split()}

    def save(self, folder: epath.PathLike) -> None:
        """Writes what `load_tokenizer` needs, with no network."""
        folder = storage.as_path(folder)
        if (folder / DESCRIPTION).exists():
            if storage.read_json(folder / DESCRIPTION)["fingerprint"] != self.fingerprint:
                raise UserError(f"{folder} holds another tokenizer. Choose another folder.")
            return
        folder.mkdir(parents=True, exist_ok=True)
        if self.model_file:
            (folder / self.model_file).write_bytes(self.model)
        storage.write_json(folder / DESCRIPTION, self.describe())


def decode_runs(
    ids: list[int], spellings: dict[int, str], decode: Callable[[list[int]], str]
) -> str:
    """Spells out the ids in `spellings`, and decodes the runs between them."""
    return "".join(
        "".join(spellings[token] for token in run) if special else decode(list(run))
        for special, run in itertools.groupby(ids, spellings.__contains__)
    )


class Bytes(Tokenizer):
    """UTF-8 bytes, and one more token that is both BOS and EOS."""

    kind = name = "bytes"
    vocab_size = 257
    bos_id = eos_id = 256

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        spellings = {self.eos_id: "<|endoftext|>"}
        return decode_runs(ids, spellings, lambda run: bytes(run).decode(errors="replace"))


class Characters(Tokenizer):
    """A corpus's own characters in order, then a token for any other, then BOS and EOS as one."""

    kind = name = "chars"
    model_file = "characters.txt"

    def __init__(self, texts: Iterable[str]) -> None:
        seen: set[str] = set()
        for text in texts:
            seen.update(text)
        self._alphabet = "".join(sorted(seen))
        self.model, self.unk_id = self._alphabet.encode(), len(seen)
        self.bos_id = self.eos_id = len(seen) + 1
        self.vocab_size = len(seen) + 2
        self._ids = np.full(0x110000, self.unk_id, np.int32)
        self._ids[list(map(ord, self._alphabet))] = np.arange(len(seen))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [self._ids[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]

    def _decode(self, ids: list[int]) -> str:
        spellings = {self.eos_id: "<|endoftext|>", self.eos_id - 1: "\ufffd"}
        return "".join(spellings.get(token) or self._alphabet[token] for token in ids)

    def _content(self) -> Any:
        return self._alphabet


class Text8(Tokenizer):
    """The 27 characters of text8, numbered as MDLM and DUO number them."""

    kind = name = "text8"
    vocab_size = 35
    sep_id, bos_id, eos_id, mask_id, pad_id, unk_id = 1, 2, 3, 4, 5, 7
    _SPECIALS = ("[CLS]", "[SEP]", "[BOS]", "[EOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]")
    _ALPHABET = "abcdefghijklmnopqrstuvwxyz "
    _TO_IDS = bytes.maketrans(_ALPHABET.encode(), bytes(range(8, 35)))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if stranger := re.search("[^a-z ]", "".join(texts)):
            raise UserError(
                f"The text8 tokenizer knows only a to z and the space, and the text holds "
                f"{stranger[0]!r}. Clean the text or use the bytes tokenizer."
            )
        ids = (text.encode().translate(self._TO_IDS) for text in texts)
        return [np.frombuffer(row, np.uint8).astype(np.int32) for row in ids]

    def _decode(self, ids: list[int]) -> str:
        symbols = (*self._SPECIALS, *self._ALPHABET)
        return "".join(symbols[token] for token in ids)
