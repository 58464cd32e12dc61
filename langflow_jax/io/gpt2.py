"""A Hugging Face GPT-2 as our transformer, with the settings that make it one."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Tokens
from langflow_jax.nn.attention import AttentionMask
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.vocabulary import Head, Logits
from langflow_jax.nn.weights import Skeleton, Weights, check_shapes
from langflow_jax.parallel.batching import Work

_AS_RELEASED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_NAMES = {
    "blocks": "h",
    "attention_norm.norm": "ln_1",
    "mlp_norm.norm": "ln_2",
    "final_norm.norm": "ln_f",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "positions": "wpe.weight",
    "kernel": "weight",
    "scale": "weight",
}
"""From our names to theirs."""


@dataclasses.dataclass(frozen=True)
class GPT2:
    """A causal transformer in float32, with its `embedding` as the head."""

    vocabulary: int
    network: TransformerConfig

    @classmethod
    def from_config(cls, config: dict[str, Any], source: object) -> "GPT2":
        for key, value in _AS_RELEASED.items():
            require(
                config.get(key, value) == value,
                f"{source} sets {key}={config.get(key)!r}, and a scorer must be a GPT-2, with "
                f"{value!r}. Use one such as openai-community/gpt2.",
            )
        try:
            network = TransformerConfig(
                width=config["n_embd"],
                blocks=config["n_layer"],
                heads=config["n_head"],
                learned_positions=config["n_positions"],
                norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
                biases=True,
                dtype="float32",
            )
            return cls(config["vocab_size"], network)
        except KeyError as error:
            raise UserError(f"The config.json of {source} lacks the key {error}.") from error

    @functools.cached_property
    def _skeleton(self) -> Skeleton:
        return Skeleton(lambda: self.network.build(nnx.Rngs(0), timed=False))

    def weights(self, tensors: dict[str, np.ndarray], source: object) -> dict[str, np.ndarray]:
        """Ours, from a file's tensors, which are checked."""
        # Some files also hold the causal mask, and the embedding a second time.
        spare = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
        tensors = {
            name.removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
            if not name.endswith(spare)
        }
        shapes = {name: x.shape for name, x in self._skeleton.shapes.items()}
        theirs = {
            x: functools.reduce(lambda a, b: a.replace(*b), _NAMES.items(), x) for x in shapes
        }
        theirs["embedding"], shapes["embedding"] = (
            "wte.weight",
            (self.vocabulary, self.network.width),
        )
        check_shapes({theirs[name]: shape for name, shape in shapes.items()}, tensors, source)
        return {name: tensors[theirs[name]].astype(np.float32, copy=False) for name in shapes}

    def __call__(self, weights: Weights, tokens: Tokens) -> Logits:
        """At each position, the logits of the next token."""
        table, backbone = weights["embedding"], self._skeleton.bind(weights)
        features = backbone(table[tokens], None, AttentionMask(causal=True))
        return Logits(features, Head(table, jnp.zeros(len(table))))

    def tokens_at_once(self, memory: int | None, work: Work) -> int:
        # Float32 attention over 8 rows of 1,024 tokens takes 0.7 GB in GPT-2 Large.
        return 8192 if memory else 2048
