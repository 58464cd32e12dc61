"""A GPT-2 that reads texts, for generative perplexity and MAUVE."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langflow_jax.data import Tokenizer, get_tokenizer
from langflow_jax.errors import require
from langflow_jax.io import model_files, storage
from langflow_jax.io.gpt2 import GPT2
from langflow_jax.io.storage import as_path
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.nn.weights import Weights
from langflow_jax.parallel import sharding
from langflow_jax.parallel.batching import Runner, inference_mesh

DEFAULT = "openai-community/gpt2-large"
LONGEST = 1024
"""Tokens of a text that are read, as in the published protocol."""


def encode_spelt(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
    """The ids of decoded samples, in which a special token's spelling stands for that token."""
    roles = (tokenizer.bos_id, tokenizer.eos_id, tokenizer.sep_id, tokenizer.pad_id)
    special = {tokenizer.decode([token]): token for token in roles if token is not None}
    pattern = re.compile(f"({'|'.join(re.escape(spelling) for spelling in special if spelling)})")

    def encode(text: str) -> np.ndarray:
        pieces = pattern.split(text)
        ids: list[Any] = list(pieces)
        ids[::2] = tokenizer.encode(pieces[::2])
        ids[1::2] = [[special[spelling]] for spelling in pieces[1::2]]
        return np.concatenate(ids).astype(np.int32)

    return [encode(text) for text in texts]


class Reading(NamedTuple):
    """What a scorer makes of some texts."""

    nats: Float[np.ndarray, "texts positions"]
    """−log p of each token after the first, and 0 past the end."""
    counts: Int[np.ndarray, " texts"]
    """How many tokens those are."""
    features: Float[np.ndarray, "texts width"]
    """The final hidden state at the last token other than EOS, where GPT-2 would start afresh."""


@functools.partial(jax.jit, static_argnums=0)
def _read_batch(
    network: GPT2,
    weights: Weights,
    tokens: Int[Array, "batch length"],
    counts: Int[Array, " batch"],
    last: Int[Array, " batch"],
) -> tuple[Array, Array]:
    logits = network(weights, tokens)
    scored = jnp.arange(tokens.shape[1]) < counts[:, None]
    nats = logits.map(cross_entropy, jnp.roll(tokens, -1, 1), where=scored)
    features = jnp.take_along_axis(logits.features, last[:, None, None], 1)[:, 0]
    return sharding.replicate((nats, features))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A GPT-2 with its weights on the devices."""

    name: str
    network: GPT2
    tokenizer: Tokenizer
    runner: Runner

    @classmethod
    def load(cls, name: str = DEFAULT, batch_size: int | None = None) -> "Scorer":
        """From a Hub id or a folder with `config.json`, `model.safetensors` and a tokenizer."""
        folder = as_path(name)
        if not folder.exists():
            name = f"openai-community/{name}" if re.fullmatch(r"gpt2(-\w+)?", name) else name
            folder = model_files.fetch(name, [model_files.CONFIG, "tokenizer*.json"])
        network = GPT2.from_config(storage.read_json(folder / model_files.CONFIG), name)
        tokenizer = get_tokenizer(str(folder))
        tokenizer.name = name  # and not the folder in this machine's cache
        require(
            tokenizer.vocab_size <= network.vocabulary,
            f"The tokenizer of {name} has more tokens than its network. Restore the right one.",
        )
        if not as_path(name).exists():  # The gigabytes come only once the rest is in order.
            folder = model_files.fetch(name, [model_files.WEIGHTS])
        weights = network.weights(model_files.read_tensors(folder / model_files.WEIGHTS), name)
        mesh = inference_mesh(weights)
        placed = sharding.put_weights(weights, mesh)
        runner = Runner(network, placed, mesh, batch_size=batch_size)
        return cls(name, network, tokenizer, runner)

    def read(self, texts: Sequence[str]) -> Reading:
        """Scores each text by itself, with no BOS added."""
        longest = min(LONGEST, self.network.network.learned_positions)
        rows = [ids[:longest] for ids in encode_spelt(self.tokenizer, texts)]
        # Attention is causal, so the padding at the end changes nothing.
        width = min(longest, 32 * (max(map(len, rows)) // 32 + 1))
        tokens = np.stack([np.pad(ids, (0, width - len(ids))) for ids in rows])
        counts = np.array([max(len(ids) - 1, 0) for ids in rows], np.int32)
        eos = self.tokenizer.eos_id
        last = np.array([np.flatnonzero(ids != eos).max(initial=0) for ids in rows], np.int32)

        results = []
        with self.runner.bar(len(rows), "text") as bar:
            for result in self.runner.batches(
                functools.partial(_read_batch, self.network),
                lambda numbers: (tokens[numbers], counts[numbers], last[numbers]),
                range(len(rows)),
                self.runner.rows_at_once(len(rows), width),
            ):
                results.append(result)
                bar.update(len(result[0]))
        nats, features = map(np.concatenate, zip(*results, strict=True))
        return Reading(nats.astype(np.float64), counts, features)
