"""What `eval` can be asked to measure. The command's flags come from these fields."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from langflow_jax import limits
from langflow_jax.errors import require
from langflow_jax.options import idle_if, refuse_idle

METRICS = ("likelihood", "generation", "mauve", "accuracy")


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `evaluate`, which are those of the command. A sequence makes a sweep."""

    checkpoint: str | None = None
    """A run's folder, an exported one, or a folder or Hub id in a published layout."""
    step: Sequence[int | str] = ()
    """A run's checkpoints, or `all`. By default the latest."""
    averaged: bool = True
    """False takes a run's raw weights instead of their EMA."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of products. `auto` is bfloat16 on accelerators."""
    metrics: Sequence[str] = ()
    """Any of `likelihood` (the default), `generation` (that for `samples`), `mauve`, `accuracy`."""
    data: Sequence[str] = ()
    """Text, a recipe, a prepared folder, a .npy or `zero-shot[:FOLDER]`. By default held-out."""
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options of `Model.rows`, for the data and the samples."""
    estimator: str | None = None
    """For continuous models: `ode` (the default), `ode_exact`, `sde` or `ode_detached`."""
    steps: Sequence[int | None] = ()
    """Solver intervals, or draws for each row. Without a likelihood, the same as `calls`."""
    rows: int | None = None
    """The size of a sample of the rows, which `seed` chooses."""
    self_conditioning: bool = True
    """False scores the one-pass model."""
    samples: str | None = None
    """A file of samples made elsewhere, to judge instead of a model's own."""
    num: int | None = None
    """Samples to make or to read. By default `rows`, or else 1,024 or the whole file."""
    calls: Sequence[int | None] = ()
    """Network calls (NFE) for each sample."""
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options of `Model.sample`, such as `sampler` and `temperature`."""
    scorer: str | None = None
    """A GPT-2's Hub id or folder, or `none` for diversity alone. By default GPT-2 Large."""
    tokenizer: str | None = None
    """For samples or a model without a tokenizer. By default the model's, or else the scorer's."""
    seed: int = 0
    """The random seed."""
    batch_size: int | None = None
    """The most rows at once. It changes no result."""
    out: str | None = None
    """A folder to record the figures in, instead of the usual place."""

    def __post_init__(self) -> None:
        for name in ("step", "metrics", "data", "steps", "calls"):
            value = getattr(self, name)
            values = [value] if isinstance(value, int | str | os.PathLike) else value or ()
            object.__setattr__(self, name, tuple(dict.fromkeys(map(_plain, values))))
        for name in ("checkpoint", "samples", "scorer", "tokenizer", "out"):
            object.__setattr__(self, name, _plain(getattr(self, name)))
        self._check()

    @property
    def likelihood(self) -> bool:
        return "likelihood" in self.metrics or not (self.metrics or self.samples)

    @property
    def generation(self) -> bool:
        return bool(self.samples or {"generation", "mauve"} & set(self.metrics))

    @property
    def accuracy(self) -> bool:
        return "accuracy" in self.metrics

    def _check(self) -> None:
        require(self.checkpoint or self.samples, "Give --checkpoint, or --samples with a file.")
        for name in self.metrics:
            require(name in METRICS, f"Unknown metric {name!r}; choose from {', '.join(METRICS)}.")
        counts = {"steps": limits.STEPS, "calls": limits.STEPS, "rows": None, "num": limits.SAMPLES}
        for name, limit in counts.items():
            for value in np.ravel(getattr(self, name)).tolist():
                limits.check_count(f"--{name}", value, limit)
        require(
            not (self.samples and (self.likelihood or self.accuracy)),
            "--samples is for generation. For the likelihood of texts, use --texts or --data.",
        )
        require(
            self.likelihood or not (self.steps and self.calls),
            "With generation alone, --steps counts network calls too. Give only --calls.",
        )
        require(
            self.scorer != "none" or "mauve" not in self.metrics,
            "MAUVE compares a scorer's features. Leave out --scorer none.",
        )
        making = ["calls", *self.sampling]
        given = {name: getattr(self, name) for name in ("calls", "num", "scorer", "tokenizer")}
        given |= {name: getattr(self, name) for name in ("estimator", "steps", "step", "rows")}
        given |= {
            "no_self_conditioning": not self.self_conditioning,
            "raw_weights": not self.averaged,
        }
        refuse_idle(
            [*filter(given.get, given), *self.sampling, *self.reading],
            {
                **idle_if(
                    self.samples, [*making, "steps", "step", "raw_weights"], "on a file of samples"
                ),
                **idle_if(
                    not self.generation,
                    [*(["length"] if self.accuracy else making), "num", "scorer", "tokenizer"],
                    "without --metrics generation",
                ),
                **idle_if(
                    not self.likelihood,
                    "estimator no_self_conditioning",
                    "without --metrics likelihood",
                ),
                **idle_if(not self.likelihood and self.num, "rows", "beside --num"),
                **idle_if(not (self.data or self.samples), self.reading, "without --data"),
            },
            "--",
        )


def _plain(value: Any) -> Any:
    """Paths and NumPy's numbers as JSON holds them."""
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
