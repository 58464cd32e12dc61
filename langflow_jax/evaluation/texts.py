"""Users' own texts, or responses to prompts, as rows to score."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from langflow_jax.data import Tokenizer, pairs, rows_from_array
from langflow_jax.data.readers import text_of
from langflow_jax.errors import require
from langflow_jax.evaluation.likelihood import UNKNOWN_AFTER, Likelihood
from langflow_jax.io import storage
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.sampling.prompts import (
    Prompt,
    Row,
    Text,
    continuation,
    for_each,
    given_ids,
    ids_of,
    is_chat,
    needed,
)


def _padded(rows: Sequence[Row], filler: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    mask = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    tokens = np.full(mask.shape, filler, np.int64)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def _width(rows: Sequence[Row], length: int, spare: int = 0) -> int:
    """A power of two, so that similar calls share a compiled program."""
    return min(length, max(16, 1 << (max(map(len, rows)) + spare - 1).bit_length()))


def _with_texts(figure: Likelihood, owners: np.ndarray, indices: Sequence[int]) -> Likelihood:
    nats, tokens = (np.bincount(owners, x) for x in (figure.row_nats, figure.row_tokens))
    texts = [
        {"index": int(index), "nll": x / n, "tokens": int(n)}
        for index, x, n in zip(indices, nats.tolist(), tokens.tolist(), strict=True)
    ]
    return dataclasses.replace(figure, texts=texts)


class Windows:
    """Texts cut into consecutive windows, each wrapped in BOS … EOS as training rows are."""

    def __init__(self, texts: Mapping[int, str], tokenizer: Tokenizer | None, length: int) -> None:
        """The texts come under their places in the user's list."""
        tokenizer, windows, owners, names = needed(tokenizer), [], [], []
        require(length > 2, f"Rows of {length} tokens leave no room for text between BOS and EOS.")
        self.indices = list(texts)
        for index, text in texts.items():
            text_of({"text": text}, "text", f"Text {index + 1}")
        for number, ids in enumerate(tokenizer.encode(list(texts.values()))):
            require(
                len(ids), f"Text {self.indices[number] + 1} is empty: there is nothing to score."
            )
            name = 0
            for start in range(0, len(ids), length - 2):
                windows.append(
                    np.r_[tokenizer.bos_id, ids[start : start + length - 2], tokenizer.eos_id]
                )
                owners.append(number)
                # Noise follows the text itself, so that its score does not depend on the others.
                names.append(name := zlib.crc32(windows[-1].astype("<i4").tobytes(), name))

        tokens, mask = _padded(windows, tokenizer.eos_id, _width(windows, length))
        rows = rows_from_array(tokens, mask, name="texts")
        self.rows = dataclasses.replace(
            rows,
            protocol=rows.protocol
            | {"tokenizer": tokenizer.name, "packing": "windows", "length": length},
            bytes_per_token=sum(len(text.encode()) for text in texts.values()) / mask.sum(),
        )
        self.owners, self.names = np.array(owners), np.array(names, np.uint32)

    def by_text(self, figure: Likelihood) -> Likelihood:
        """The figure, with each text's own added."""
        return _with_texts(figure, self.owners, self.indices)


def split_pair(prompt: Prompt, response: Text, model: Checkpoint) -> tuple[Row, Row]:
    """The given ids and the scored ones.

    A model of plain text gets the tokens of the whole text. Those that are not the prompt's own are
    the response's, as is any space at the prompt's end.
    """
    tokenizer = model.tokenizer
    if not isinstance(response, str):
        return given_ids(prompt, tokenizer, model.layout), ids_of(response, tokenizer)
    own = ids_of(response, tokenizer)[1:]
    if model.layout or is_chat(prompt):
        return given_ids(prompt, tokenizer, model.layout), own
    if not isinstance(prompt, str):
        return given_ids(prompt, tokenizer, None), continuation(response, needed(tokenizer))
    given, whole = ids_of(prompt.rstrip(" "), tokenizer), ids_of(prompt + response, tokenizer)
    size = min(len(given), len(whole))
    same = np.r_[given[:size] == whole[:size], False].argmin()
    return whole[:same], whole[same:]


class Responses:
    """Each behind its prompt: laid out as training pairs were, or else as plain text."""

    def __init__(self, responses: Sequence[Text], prompts: Any, model: Checkpoint) -> None:
        single = isinstance(prompts, str) or is_chat(prompts)
        prompts = [prompts] * len(responses) if single else list(prompts)
        require(
            len(prompts) == len(responses),
            f"There are {len(responses):,} responses and {len(prompts):,} prompts. Give one each.",
        )
        vocabulary, length = model.spec.vocabulary, model.spec.vocabulary.length

        def checked(pair: tuple[Prompt, Text]) -> tuple[Row, Row]:
            given, own = split_pair(*pair, model)
            size = len(given) + max(len(own), 1)
            unscored = model.spec.objective.left_to_right and not len(given)
            require(model.layout or len(own) > unscored, "The response has nothing to score.")
            require(
                size <= length, f"With its prompt it takes {size:,} tokens; a row has {length:,}."
            )
            vocabulary.check(np.r_[given, own])
            return given, own

        both = for_each(zip(prompts, responses, strict=True), "Response", checked)
        sizes, rows = np.array([list(map(len, x)) for x in both]), list(map(np.concatenate, both))
        mask: np.ndarray | None = None
        if model.layout:
            tokens, _ = _padded(rows, needed(model.tokenizer).end_id, length)
            spans = pairs.response_spans(sizes, length)
        else:
            filler, width = int(vocabulary.mask_id == 0), _width(rows, length, UNKNOWN_AFTER)
            (tokens, mask), spans = _padded(rows, filler, width), sizes.cumsum(1)
        plain = rows_from_array(tokens, mask, name="responses")
        name = model.tokenizer.name if model.tokenizer else "none"
        self.rows = dataclasses.replace(
            plain,
            fingerprint=storage.digest([plain.fingerprint, spans.tolist()]),
            protocol=plain.protocol | {"tokenizer": name, "packing": model.layout or "continued"},
            responses=spans.__getitem__,
        )
        # A prompt's responses share their noise, which makes their differences far more exact.
        self.names = np.array([zlib.crc32(x.astype("<i4").tobytes()) for x, _ in both], np.uint32)

    def by_text(self, figure: Likelihood, chosen: np.ndarray) -> Likelihood:
        return _with_texts(figure, np.arange(len(chosen)), chosen.tolist())
