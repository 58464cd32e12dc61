"""The `data` section of a config."""

from dataclasses import dataclass
from typing import ClassVar

from langflow_jax.errors import UserError

DOCUMENTS = ("auto", "file", "paragraph", "line")
PAIRED = ("pairs", "chat")
PACKINGS = ("wrapped", "unwrapped", "padded", *PAIRED)
REVISION = 2

ARRAYS = ("npy", "uint8", "uint16", "uint32")
_OF_RECORDS = ("field", "prompt", "label")
FORMATS = {
    "text": ("document", "delimiter"),
    **dict.fromkeys(("json", "jsonl", "csv", "tsv", "raw_tsv"), _OF_RECORDS),
    **dict.fromkeys(("parquet", "arrow"), _OF_RECORDS),
    "fasta": (),
    **dict.fromkeys(ARRAYS, ("vocab_size",)),
}
"""The settings that each format follows."""
READING = ("field", "prompt", "document", "delimiter", "separator", "packing")
"""The settings with which a model reads other text as it read its own."""


@dataclass(frozen=True)
class DataConfig:
    """Where the text is, and how it becomes rows of tokens."""

    spelt: ClassVar[bool] = False
    """Whether the text is expected to spell out special tokens, as samples do."""

    path: str = "python-docs"
    """A file, folder, glob, `hf:` or `tfds:` data set, `task:`, recipe, prepared folder or ids."""
    format: str = "auto"
    """The format of the files, where their names do not tell it."""
    tokenizer: str = "bytes"
    """`bytes`, `chars`, `text8`, a Hub name, a tokenizer.json, a .model or `sentencepiece:SIZE`."""
    length: int = 64
    """Tokens in a row, BOS and EOS included. Rows in a .npy keep their own length."""
    vocab_size: int = 0
    """The vocabulary of an array of ids; 0 takes the largest id + 1."""
    field: str = "text"
    """The key or column that holds the text in JSON, tables and data sets."""
    prompt: str = ""
    """For pairs: the prompt's key or column, beside the response in `field`. `messages`: chats."""
    label: str = ""
    """The key or column that holds each document's class, for class-conditional training."""
    document: str = "auto"
    """In plain text, a `file`, `paragraph` or `line`. `auto` is a file, or a line if padded."""
    delimiter: str = ""
    """Text that stands between the documents of a plain file, such as `<|endoftext|>`."""
    heldout_share: float = 0.05
    """The share to hold out, unless `heldout_path`, a folder or a recipe names a split."""
    heldout_path: str = ""
    """A source to hold out instead of a share of `path`."""
    separator: bool = True
    """Whether EOS follows each document."""
    packing: str = "wrapped"
    """`wrapped` in BOS…EOS, `unwrapped`, or `padded` with one document a row. `pairs` or `chat`."""
    revision: int = REVISION
    """1 reads and splits as release 0.1.0 did, which gives the rows of that release's runs."""

    def __post_init__(self) -> None:
        shortest = 1 if self.packing == "unwrapped" or self.path.endswith(".npy") else 3
        for key, valid, expected in [
            ("path", self.path, "the name of a source"),
            ("format", self.format in ("auto", *FORMATS), f"one of auto, {', '.join(FORMATS)}"),
            ("tokenizer", self.tokenizer, "the name of a tokenizer"),
            ("length", self.length >= shortest, f"at least {shortest}"),
            ("vocab_size", self.vocab_size >= 0, "positive, or 0 to infer it"),
            ("field", self.field, "the name of a key or column"),
            (
                "prompt",
                self.prompt != self.field or self.prompt == "messages",
                "another key than data.field",
            ),
            ("prompt", self.paired or self.packing not in PAIRED, f"set for {self.packing}"),
            ("label", not (self.label and self.paired), "unset for pairs"),
            ("document", self.document in DOCUMENTS, f"one of {', '.join(DOCUMENTS)}"),
            ("delimiter", self.delimiter.strip() or not self.delimiter, "more than white space"),
            ("delimiter", "\\n" not in self.delimiter, "the mark itself, without \\n around it"),
            ("heldout_share", 0 < self.heldout_share < 1, "above 0 and below 1"),
            ("packing", self.packing in PACKINGS, f"one of {', '.join(PACKINGS)}"),
            ("revision", 1 <= self.revision <= REVISION, f"from 1 to {REVISION}"),
        ]:
            if not valid:
                raise UserError(f"data.{key} must be {expected}, not {getattr(self, key)!r}.")

    @property
    def paired(self) -> bool:
        return bool(self.prompt) or self.path.startswith("task:")

    @property
    def layout(self) -> str:
        """The packing, where pairs have settled it."""
        if not self.paired:
            return self.packing
        return "chat" if self.packing == "chat" or self.prompt == "messages" else "pairs"

    @property
    def unit(self) -> str:
        """What a document of plain text is, with `auto` settled."""
        if self.document != "auto":
            return self.document
        by_line = self.revision == 1 or (self.packing == "padded" and not self.delimiter)
        return "line" if by_line else "file"
