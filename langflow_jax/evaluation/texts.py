"""Users' own texts as rows to score."""

import dataclasses
import zlib
from collections.abc import Mapping

import numpy as np

from langflow_jax.data import Tokenizer, rows_from_array
from langflow_jax.data.readers import text_of
from langflow_jax.errors import require
from langflow_jax.evaluation.likelihood import Likelihood
from langflow_jax.sampling.prompts import needed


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

        sizes = np.array([len(window) for window in windows])
        # Rows are padded to a power of two, so that similar calls share a compiled program.
        width = min(length, max(16, 1 << int(sizes.max() - 1).bit_length()))
        mask = np.arange(width) < sizes[:, None]
        tokens = np.full(mask.shape, tokenizer.eos_id, np.int32)
        tokens[mask] = np.concatenate(windows)
        rows = rows_from_array(tokens, mask, name="texts")
        self.rows = dataclasses.replace(
            rows,
            protocol=rows.protocol
            | {"tokenizer": tokenizer.name, "packing": "windows", "length": length},
            bytes_per_token=sum(len(text.encode()) for text in texts.values()) / sizes.sum(),
        )
        self.owners, self.names = np.array(owners), np.array(names, np.uint32)

    def by_text(self, figure: Likelihood) -> Likelihood:
        """The figure, with each text's own added."""
        nats, tokens = (np.bincount(self.owners, x) for x in (figure.row_nats, figure.row_tokens))
        texts = [
            {"index": index, "nll": x / n, "tokens": int(n)}
            for index, x, n in zip(self.indices, nats.tolist(), tokens.tolist(), strict=True)
        ]
        return dataclasses.replace(figure, texts=texts)
