"""Hugging Face and SentencePiece tokenizers."""

import functools
import io
import json
import random
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from langflow_jax.data.tokenizer import Ids, Tokenizer, decode_runs
from langflow_jax.errors import UserError

# Libraries write the same normaliser in different ways, so a fingerprint takes in what it does to
# this text instead. Changing the text would change every stored fingerprint.
_PROBE = "The  Café's 12345 fish,\tcan't\n\nswim: ﬁn 中文 A-B. "

# How each role is usually spelt, for files that do not say. The published LM1B rows use BERT's
# [CLS] as both BOS and EOS.
_SPELLINGS = {
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[CLS]"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
    "pad": ("[PAD]", "<pad>"),
    "sep": ("[SEP]",),
}

# WordPiece forgets spacing. Gen. PPL depends on which spaces are closed up again: these are the
# ones that transformers 4.38, which the published figures used, closes.
_CLOSED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class HuggingFace(Tokenizer):
    """A tokenizer.json. `roles` gives the spelling of special tokens, as in {"eos": "</s>"}."""

    kind = "huggingface"
    model_file = "tokenizer.json"

    def __init__(self, name: str, model: bytes, roles: dict[str, str | int | None]) -> None:
        self.name, self.model = name, model
        try:
            self._spec = json.loads(model) | {"padding": None, "truncation": None}
            self._decoder = _build(self._spec)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise UserError(f"{name} is not a Hugging Face tokenizer.json: {error}") from error
        vocabulary = self._decoder.get_vocab()
        added = {token["content"] for token in self._spec.get("added_tokens", [])}

        def find(role: str) -> int | None:
            if role in roles:
                known = roles[role]
                return vocabulary.get(known) if isinstance(known, str) else known
            return next((vocabulary[token] for token in _SPELLINGS[role] if token in added), None)

        self._size = max(vocabulary.values()) + 1
        bos, eos, self.mask_id, self.unk_id, self.pad_id, self.sep_id = map(find, _SPELLINGS)
        self.eos_id = self._size if eos is None else eos
        self.bos_id = self.eos_id if bos is None else bos
        self.vocab_size = max(self._size, self.eos_id + 1)

    @functools.cached_property
    def _hidden(self) -> dict[str, str]:
        """For each special token, the spelling under which the encoder knows it."""
        reserved = {self.bos_id, self.eos_id, self.mask_id, self.pad_id, self.sep_id}
        reserved |= {token["id"] for token in self._spec["added_tokens"] if token["special"]}
        return {
            token: f"\0<hidden-special-token-{index}>\0"
            for index in reserved - {None}
            if (token := self._decoder.id_to_token(index)) is not None
        }

    @functools.cached_property
    def _swaps(self) -> tuple[re.Pattern, dict[str, str]]:
        swaps = self._hidden | {hidden: token for token, hidden in self._hidden.items()}
        longest_first = sorted(swaps, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)"), swaps

    def swap_specials(self, text: str) -> str:
        pattern, swaps = self._swaps
        return pattern.sub(lambda match: swaps[match[0]], text)

    @functools.cached_property
    def _encoder(self) -> Any:
        """A copy in which special tokens are respelt so that text does not match them.

        The library's `encode_special_tokens` is not enough: a Unigram or word-level model would
        still find them in its own vocabulary.
        """
        spec, model, hidden = self._spec, self._spec["model"], self._hidden

        def hide(token: str) -> str:
            return hidden.get(token, token)

        if isinstance(model["vocab"], list):
            model = model | {"vocab": [[hide(token), score] for token, score in model["vocab"]]}
        else:
            model = model | {"vocab": {hide(token): i for token, i in model["vocab"].items()}}
        if "merges" in model:
            pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
            model["merges"] = [p for p in pairs if hidden.keys().isdisjoint([*p, "".join(p)])]
        if model.get("unk_token"):
            model["unk_token"] = hide(model["unk_token"])
        added = [
            token | {"content": hide(token["content"]), "normalized": False}
            if token["content"] in hidden
            else token
            for token in spec["added_tokens"]
        ]
        return _build(spec | {"model": model, "added_tokens": added, "post_processor": None})

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        # Before 1.0, the "fast" variant is the one that skips character offsets.
        encode = getattr(self._encoder, "encode_batch_fast", self._encoder.encode_batch)
        return [_ids(encoding) for encoding in encode(list(texts), add_special_tokens=False)]

    def _decode(self, ids: list[int]) -> str:
        decode = functools.partial(self._decoder.decode, skip_special_tokens=False)
        text = decode_runs(ids, {self._size: "<|endoftext|>"}, decode)
        if (self._spec.get("decoder") or {}).get("type") == "WordPiece":
            for spaced in _CLOSED_UP:
                text = text.replace(spaced, spaced.strip())
        return text

    def pieces(self) -> list[str]:
        model, special = self._spec["model"], self._hidden
        if model.get("type") == "WordLevel" or model.get("end_of_word_suffix"):
            return []
        tokens = (self._decoder.id_to_token(token) or "" for token in range(self.vocab_size))
        tokens = ("" if token in special else _apart(token) for token in tokens)
        if within := model.get("continuing_subword_prefix"):
            return [
                x and (x.removeprefix(within) if x.startswith(within) else f" {x}") for x in tokens
            ]
        space = "Ġ" if '"ByteLevel"' in json.dumps(self._spec.get("decoder")) else "▁"
        return [token.replace(space, " ") for token in tokens]

    def byte_lengths(self, ids: Ids) -> Ids:
        lengths = super().byte_lengths(ids)
        if (self._spec.get("decoder") or {}).get("type") == "ByteLevel":  # a letter for each byte
            spelt = [len(self._decoder.id_to_token(token) or "") for token in ids.tolist()]
            return np.where(lengths > 0, spelt, 0)
        return lengths

    def _content(self) -> Any:
        model = self._spec["model"]
        merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", [])]
        return [self._decoder.get_vocab(), merges, self.encode([_PROBE])[0].tolist()]


def _apart(piece: str) -> str:
    """A fallback byte's name, such as <0x41>, is changed so that no text begins it."""
    return f"\0\0{piece}" if re.fullmatch("<0x[0-9A-F]{2}>", piece) else piece


def _ids(encoding: Any) -> Ids:
    if hasattr(encoding, "ids_dlpack"):  # new in 1.0; a list of ints costs as much as tokenising
        return np.from_dlpack(encoding.ids_dlpack)
    return np.array(encoding.ids, np.int32)


def _build(spec: dict[str, Any]) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec, check_circular=False))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # new in 1.0


class SentencePiece(Tokenizer):
    """A SentencePiece .model file."""

    kind = "sentencepiece"
    model_file = "tokenizer.model"

    def __init__(self, name: str, model: bytes) -> None:
        import sentencepiece

        self.name, self.model = name, model
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{name} is not a SentencePiece model: {error}") from error
        size = len(processor)
        self.eos_id = processor.eos_id() if processor.eos_id() >= 0 else size
        self.bos_id = processor.bos_id() if processor.bos_id() >= 0 else self.eos_id
        self.pad_id = processor.pad_id() if processor.pad_id() >= 0 else None
        self.unk_id = processor.unk_id()
        self.vocab_size = max(size, self.eos_id + 1)
        controls = filter(processor.is_control, range(size))
        self._spellings = {i: processor.id_to_piece(i) for i in controls} | {size: "</s>"}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        encoded = self._processor.encode(list(texts), num_threads=1)
        return [np.array(ids, np.int32) for ids in encoded]

    def _decode(self, ids: list[int]) -> str:
        return decode_runs(ids, self._spellings, self._processor.decode)

    def pieces(self) -> list[str]:
        processor, none = self._processor, {*self._spellings, self.unk_id}
        tokens = range(self.vocab_size)
        return [
            "" if x in none else _apart(processor.id_to_piece(x)).replace("▁", " ") for x in tokens
        ]

    def _content(self) -> Any:
        pieces = self._processor.id_to_piece(list(range(len(self._processor))))
        return [pieces, self.encode([_PROBE])[0].tolist()]


def train_sentencepiece(texts: Iterable[str], size: int, sample: int = 200_000) -> SentencePiece:
    """Trains a lossless BPE model on a uniform sample of stretches of up to 1,000 characters."""
    import sentencepiece

    stretches = (text[i : i + 1000] for text in texts for i in range(0, len(text), 1000))
    reservoir: list[str] = []
    rng = random.Random(0)
    for seen, stretch in enumerate(stretches):
        if seen < sample:
            reservoir.append(stretch)
        elif (slot := int(rng.random() * (seen + 1))) < sample:
            reservoir[slot] = stretch
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(reservoir),
            model_writer=model,
            vocab_size=size,
            model_type="bpe",  # unlike unigram, the same on every host whatever its core count
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2]
        if least := re.search(r"required_chars\. \d+ vs (\d+)", reason):
            reason = f"its bytes and characters need {least[1]}. Raise the size, or use chars."
        elif most := re.search(r"value <= (\d+)", reason):
            reason = f"it gives at most {most[1]} tokens. Lower the size, or use chars."
        raise UserError(f"Cannot train sentencepiece:{size} on this text: {reason}") from error
    return SentencePiece(f"sentencepiece:{size}", model.getvalue())
