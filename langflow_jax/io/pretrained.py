"""A trained model in host memory, whichever layout it was read from."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from langflow_jax.data import Rows, Sketch, Tokenizer
from langflow_jax.errors import require
from langflow_jax.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Weights, with what is needed to use them."""

    spec: ModelSpec
    weights: dict[str, np.ndarray]
    tokenizer: Tokenizer | None
    origin: dict[str, Any]
    """For a figure's protocol: the `checkpoint`, which `weights`, and the `step` if known."""
    heldout: Callable[[], Rows] | None = None
    """Opens the held-out split of a run."""
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `data` settings with which its training text was read."""
    trained_on: Callable[[], Sketch | None] = lambda: None

    @property
    def layout(self) -> str | None:
        """`pairs` or `chat`, if it was trained on pairs."""
        return self.reading.get("packing", "pairs") if self.spec.vocabulary.paired else None

    def require_layout(self, rows: Rows) -> None:
        """Refuses pairs that are laid out otherwise than those it was trained on."""
        require(
            not rows.responses or rows.protocol["packing"] == self.layout,
            f"{rows.protocol['data']} is read as {rows.protocol['packing']}, and this model was "
            f"trained on {self.layout or 'plain text'}. For a model of plain text, use "
            "model.score(responses, prompts=…) or lm-evaluation-harness.",
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the model's settings and weights."""
        digest = hashlib.sha256(json.dumps(self.spec.to_dict()).encode())
        for name in sorted(self.weights):
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()[:16]
