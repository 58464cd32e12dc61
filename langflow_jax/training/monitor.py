"""The trainer's look at held-out rows: a likelihood, baselines, curves and samples."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from langflow_jax.config import Config, OptimizerConfig
from langflow_jax.data import Corpus, Rows
from langflow_jax.data.rows import Indices
from langflow_jax.evaluation import accuracy, baselines, likelihood
from langflow_jax.models.base import Batch, CorpusSample, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.objectives.hooks import Calibrates, Describes, Profiles
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner
from langflow_jax.sampling import generate
from langflow_jax.spec import ModelSpec
from langflow_jax.training.logs import Record
from langflow_jax.training.optimizer import schedule
from langflow_jax.training.state import TrainState

SAMPLE_TOKENS = 2**22
"""Statistics of the training split come from about this many of its tokens."""


def spread(rows: Rows, tokens: int) -> Indices:
    """Evenly spaced rows that hold about `tokens` tokens, or all the rows."""
    count = min(len(rows), -(-tokens // rows.length))
    return np.arange(count) * len(rows) // count


def training_sample(corpus: Corpus, filler: bool = True) -> CorpusSample:
    """`filler` keeps the EOS that fills the rows of pairs."""
    tokens, mask = corpus.train.read(chosen := spread(corpus.train, SAMPLE_TOKENS))
    mask = corpus.train.real(chosen) if corpus.train.responses and not filler else mask
    return tokens if mask is None else np.where(mask, tokens, -1)


def _with_keys(tokens: Tokens, mask: jax.Array | None, given: jax.Array | None = None) -> Batch:
    keys = randomness.row_keys(jax.random.key(0), jnp.arange(len(tokens)))
    return Batch(tokens, mask, keys, given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def calibration(spec: ModelSpec, parts: int, weights: Weights, *rows: Any) -> Weights:
    calibrate = cast(Calibrates, spec.objective).calibrate
    return sharding.replicate(spec.changed(weights, calibrate, _with_keys(*rows), parts))


@functools.partial(jax.jit, static_argnums=(0, 1))
def profile(spec: ModelSpec, parts: int, weights: Weights, *rows: Any) -> dict[str, jax.Array]:
    objective, batch = spec.objective, _with_keys(*rows)

    def weighted(part: Batch) -> dict[str, jax.Array]:
        share = objective.scored(part).sum() / objective.scored(batch).sum()
        curves = cast(Profiles, objective).profile(spec.bind(weights, given=part.given), part)
        return {name: share * curve for name, curve in curves.items()}

    return sharding.replicate(sharding.sum_in_parts(weighted, (batch,), parts))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _describe(
    spec: ModelSpec, optimizer: OptimizerConfig, weights: Weights, step: jax.Array
) -> dict[str, jax.Array]:
    scalars = {"learning_rate": optimizer.rate * schedule(optimizer, step)}
    if isinstance(spec.objective, Describes):
        scalars |= spec.objective.describe(spec.bind(weights))
    return sharding.replicate(scalars)


@dataclasses.dataclass
class Monitor:
    """Evaluates the EMA weights on the same rows and noise each time."""

    config: Config
    spec: ModelSpec
    corpus: Corpus
    mesh: Mesh
    parts: int
    """Of a batch, as in the training step."""
    overlap: float | None = None
    """The share of the held-out text that is training text too."""

    @functools.cached_property
    def training_sample(self) -> CorpusSample:
        return training_sample(self.corpus)

    @functools.cached_property
    def _rows(self) -> Rows:
        rows, tokens = self.corpus.heldout, self.config.eval.tokens
        return rows.subset(spread(rows, tokens), [tokens], "monitored")

    @functools.cached_property
    def _baselines(self) -> Record:
        rows, every = self._rows, np.arange(len(self._rows))
        tokens, mask = rows.read(every)
        mask = rows.real(every) if rows.responses else mask
        batch = Batch(tokens, mask, None, rows.given(every))  # type: ignore[arg-type]  # no draws
        scored, train = self.spec.objective.scored(batch), training_sample(self.corpus, False)
        metrics = baselines.ngram_nll(train, tokens, np.asarray(scored), self.corpus.vocab_size)
        return {f"heldout/{name}": value for name, value in metrics.items()}

    def _run_hook(self, hook: Callable, state: TrainState) -> dict[str, jax.Array]:
        """`calibration` or `profile` on one batch's worth of held-out rows."""
        heldout, count = self.corpus.heldout, self.config.train.batch_size
        chosen = np.arange(count) * len(heldout) // count
        rows = sharding.put_rows((*heldout.read(chosen), heldout.given(chosen)), self.mesh)
        with jax.set_mesh(self.mesh):
            return hook(self.spec, self.parts, state.ema_weights, *rows)

    def calibrate(self, state: TrainState) -> TrainState:
        """The state with the objective's held-out tuning applied."""
        tuned = self._run_hook(calibration, state)
        placed = {
            name: jax.device_put(x, state.buffers[name].sharding) for name, x in tuned.items()
        }
        return state._replace(buffers=state.buffers | placed)

    def describe(self, state: TrainState) -> Record:
        """The learning rate and the objective's own scalars, as they are in training."""
        with jax.set_mesh(self.mesh):
            weights, optimizer = state.params | state.buffers, self.config.optimizer
            scalars = jax.device_get(_describe(self.spec, optimizer, weights, state.step))
        return {name: float(value) for name, value in scalars.items()}

    def evaluate(self, state: TrainState) -> Record:
        """Metrics and samples, for the step's record."""
        config, objective = self.config.eval, self.spec.objective
        runner = Runner(self.spec, state.ema_weights, self.mesh, progress=False)
        record: Record = {}
        if config.tokens and objective.estimators:
            how: Record = {"estimator": self.spec.monitor(), "steps": config.draws, "checks": False}
            result = likelihood.estimate(runner, self._rows, self.corpus.tokenizer, **how)
            for name in ("nll", "stderr", "kind", "estimator", "tokens", "unknown_tokens"):
                record[f"heldout/{name}"] = getattr(result, name)
            record |= {} if self.overlap is None else {"heldout/overlap": self.overlap}
            record |= self._baselines
            if isinstance(objective, Profiles):
                curves = jax.device_get(self._run_hook(profile, state))
                record["profile"] = {name: curve.tolist() for name, curve in curves.items()}
        if self.corpus.heldout.responses:
            return record | self._answers(runner)
        if config.samples and self.spec.samplers():
            sampler = generate.choose(self.spec, steps=config.sample_steps)
            rows = np.concatenate(list(generate.samples(runner, config.samples, sampler)))
            record["samples"] = [generate.show(row, self.corpus.tokenizer) for row in rows]
        return record

    def _answers(self, runner: Runner) -> Record:
        config, rows = self.config.eval, self.corpus.heldout
        if not (config.prompts and self.spec.samplers() and self.corpus.tokenizer):
            return {}
        how = generate.choose(self.spec, steps=config.sample_steps)
        result = accuracy.measure(
            runner, rows, self.corpus.tokenizer, how, config.prompts, examples=config.samples
        )
        record = {f"heldout/{name}": result[name] for name in ("accuracy", "accuracy_stderr")}
        record |= {"heldout/prompts": result["rows"]}
        return record | ({"samples": result["examples"]} if config.samples else {})
