"""The trainer's look at held-out rows: a likelihood figure, baselines, curves and samples."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from langflow_jax import randomness, sharding
from langflow_jax.config import Config
from langflow_jax.data import Corpus, Rows, rows_from_array
from langflow_jax.evaluation import baselines, likelihood, sampling
from langflow_jax.evaluation.runner import Runner
from langflow_jax.objectives.base import Batch, Tokens
from langflow_jax.objectives.blueprint import Blueprint, Weights
from langflow_jax.training.logs import Record
from langflow_jax.training.state import TrainState

SAMPLE_TOKENS = 2**22
"""Statistics of the training split come from about this many of its tokens."""


def spread(rows: Rows, tokens: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Evenly spaced rows that hold about `tokens` tokens, or all the rows."""
    count = min(len(rows), -(-tokens // rows.length))
    return rows.read(np.arange(count) * len(rows) // count)


def _with_keys(tokens: Tokens, mask: jax.Array | None) -> Batch:
    return Batch(tokens, mask, randomness.row_keys(jax.random.key(0), jnp.arange(len(tokens))))


@functools.partial(jax.jit, static_argnums=(0, 1))
def calibration(blueprint: Blueprint, parts: int, weights: Weights, *rows: Any) -> Weights:
    model = blueprint.bind(weights)
    return sharding.whole(blueprint.objective.calibrate(model, _with_keys(*rows), parts))


@functools.partial(jax.jit, static_argnums=(0, 1))
def profile(blueprint: Blueprint, parts: int, weights: Weights, *rows: Any) -> dict[str, jax.Array]:
    objective, batch = blueprint.objective, _with_keys(*rows)

    def weighted(part: Batch) -> dict[str, jax.Array]:
        share = objective.scored(part).sum() / objective.scored(batch).sum()
        return {
            name: share * curve
            for name, curve in objective.profile(blueprint.bind(weights), part).items()
        }

    return sharding.whole(sharding.sum_in_parts(weighted, (batch,), parts))


@functools.partial(jax.jit, static_argnums=0)
def _describe(blueprint: Blueprint, weights: Weights) -> dict[str, jax.Array]:
    return sharding.whole(blueprint.objective.describe(blueprint.bind(weights)))


@dataclasses.dataclass
class Monitor:
    """Evaluates the averaged weights on the same rows and noise each time."""

    config: Config
    blueprint: Blueprint
    corpus: Corpus
    mesh: Mesh
    parts: int
    """Of a batch, as in the training step."""
    overlap: float | None = None
    """The share of the held-out text that is training text too."""

    @functools.cached_property
    def training_sample(self) -> np.ndarray:
        """Some training rows, with −1 on padding."""
        tokens, mask = spread(self.corpus.train, SAMPLE_TOKENS)
        return tokens if mask is None else np.where(mask, tokens, -1)

    @functools.cached_property
    def _rows(self) -> Rows:
        return rows_from_array(*spread(self.corpus.heldout, self.config.eval.tokens))

    @functools.cached_property
    def _baselines(self) -> Record:
        tokens, mask = self._rows.read(np.arange(len(self._rows)))
        batch = Batch(tokens, mask, None)  # type: ignore[arg-type]  # `scored` draws nothing
        scored = np.asarray(self.blueprint.objective.scored(batch))
        figures = baselines.ngram_nll(self.training_sample, tokens, scored, self.corpus.vocab_size)
        return {f"heldout/{name}": value for name, value in figures.items()}

    def _run_hook(self, hook: Callable, state: TrainState) -> dict[str, jax.Array]:
        """`calibration` or `profile` on one batch's worth of held-out rows."""
        heldout, count = self.corpus.heldout, self.config.train.batch_size
        rows = sharding.put_rows(heldout.read(np.arange(count) * len(heldout) // count), self.mesh)
        with jax.set_mesh(self.mesh):
            return hook(self.blueprint, self.parts, state.averaged, *rows)

    def calibrate(self, state: TrainState) -> TrainState:
        """The state with the objective's held-out tuning applied."""
        tuned = self._run_hook(calibration, state)
        placed = {
            name: jax.device_put(x, state.buffers[name].sharding) for name, x in tuned.items()
        }
        return state._replace(buffers=state.buffers | placed)

    def describe(self, state: TrainState) -> Record:
        """The objective's own scalars, as they are in training."""
        with jax.set_mesh(self.mesh):
            scalars = jax.device_get(_describe(self.blueprint, state.params | state.buffers))
        return {name: float(value) for name, value in scalars.items()}

    def evaluate(self, state: TrainState) -> Record:
        """Figures and samples, for the step's record."""
        config, objective = self.config.eval, self.blueprint.objective
        runner = Runner(self.blueprint, state.averaged, self.mesh, progress=False)
        record: Record = {}
        if config.tokens:
            how: Record = {"estimator": objective.monitor(), "steps": config.draws, "checks": False}
            figure = likelihood.estimate(runner, self._rows, self.corpus.tokenizer, **how)
            for name in ("nll", "stderr", "kind", "estimator", "tokens", "unknown_tokens"):
                record[f"heldout/{name}"] = getattr(figure, name)
            record |= {} if self.overlap is None else {"heldout/overlap": self.overlap}
            record |= self._baselines
            if curves := jax.device_get(self._run_hook(profile, state)):
                record["profile"] = {name: curve.tolist() for name, curve in curves.items()}
        if config.samples:
            sampler = sampling.choose(self.blueprint, steps=config.sample_steps)
            rows = np.concatenate(list(sampling.generate(runner, config.samples, sampler)))
            record["samples"] = [sampling.show(row, self.corpus.tokenizer) for row in rows]
        return record
