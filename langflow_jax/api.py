"""The Python interface, which the commands call."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from langflow_jax import distributed, limits, sharding
from langflow_jax.checkpoint import Checkpoint
from langflow_jax.config import Config, ConfigFile, read_spec
from langflow_jax.data import Rows, Tokenizer, open_corpus, open_evaluation, rows_from_array
from langflow_jax.errors import UserError, require
from langflow_jax.evaluation import conditions, edits, likelihood, sampling, templates, texts
from langflow_jax.evaluation.likelihood import Likelihood
from langflow_jax.evaluation.runner import Runner, inference_mesh
from langflow_jax.interop import folders
from langflow_jax.options import idle_if, refuse_idle
from langflow_jax.planning.plan import planned_blueprint
from langflow_jax.training import distilling, fitting, loop, resuming, transfer
from langflow_jax.training.boards import WeightsAndBiases
from langflow_jax.training.workdir import Workdir

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sample:
    """One generated row."""

    tokens: list[int]
    text: str | None
    """None if the model has no tokenizer."""


class Model:
    """A trained model of any objective. `load` makes one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.blueprint = checkpoint.blueprint
        self.tokenizer: Tokenizer | None = checkpoint.tokenizer

    def __repr__(self) -> str:
        return f"Model({self.blueprint.objective.name}, {self.checkpoint.origin['checkpoint']!r})"

    @functools.cached_property
    def _runner(self) -> Runner:
        mesh = inference_mesh(self.checkpoint.weights)
        runner = Runner(self.blueprint, sharding.put_weights(self.checkpoint.weights, mesh), mesh)
        likelihood.require_finite(runner, self.checkpoint.weights)
        return runner

    def runner(self, batch_size: int | None = None) -> Runner:
        """The weights on the devices, for the functions of `langflow_jax.evaluation`."""
        return dataclasses.replace(self._runner, batch_size=batch_size)

    def sample(self, num: int = 4, **options: Any) -> list[Sample]:
        """`num` samples. The options are those of `stream`."""
        return list(self.stream(num, **options))

    def stream(
        self,
        num: int = 4,
        *,
        steps: int | None = None,
        sampler: str | None = None,
        prompt: templates.Text | None = None,
        infill: templates.Text | None = None,
        stop: bool = False,
        length: int | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Sample]:
        """Yields samples as they are made. Sample i depends only on `seed` and i.

        `steps` counts network calls. `prompt` is text or ids to continue; `infill` is text with
        `{N}` for a gap of N tokens, or ids with −1 in the gaps. `stop` cuts each sample at the end
        of its text. Further options, such as `temperature`, are fields of `base.Sampling`.
        """
        how = sampling.choose(self.blueprint, sampler, steps, length, **options)
        if steps not in (None, how.steps):
            log.info("This sampler makes %d network calls, not %d.", how.steps, steps)
        template = templates.template(prompt, infill, self.tokenizer, self.blueprint, how.length)
        eos = templates.needed(self.tokenizer).eos_id if stop else -1
        for batch in sampling.generate(self.runner(batch_size), num, how, seed, template):
            rows = [templates.until_end(row, template, eos) for row in batch]
            yield from self._samples(rows, given_text=template[0] >= 0)

    def _samples(self, rows: Iterable[np.ndarray], given_text: bool = True) -> list[Sample]:
        """Where the user gave text, the BOS that was put before it is left out of `text`."""
        if (tokenizer := self.tokenizer) is None:
            return [Sample(row.tolist(), None) for row in rows]
        starts = ((row, int(given_text and row[0] == tokenizer.bos_id)) for row in rows)
        return [Sample(row.tolist(), sampling.show(row[i:], tokenizer)) for row, i in starts]

    def encode(self, text: templates.Text, *, steps: int = 64, seed: int = 0) -> np.ndarray:
        """The noise [tokens, dimension] that a continuous model's flow carries the text to."""
        return edits.encode(
            self.runner(), templates.ids_of(text, self.tokenizer)[None], steps, seed
        )[0]

    def decode(self, latent: np.ndarray, *, steps: int = 64) -> Sample:
        """The text that the flow carries this noise to."""
        return self._samples(edits.decode(self.runner(), np.asarray(latent)[None], steps))[0]

    def interpolate(
        self,
        first: templates.Text,
        last: templates.Text,
        num: int = 5,
        *,
        steps: int = 64,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Sample]:
        """`num` texts along the arc between two texts' noise, both ends included."""
        limits.check_count("The number of texts", num, limits.EDITS)
        # Each end has a seed of its own, since the arc needs them to be independent.
        a, b = (self.encode(x, steps=steps, seed=seed ^ i) for i, x in enumerate((first, last)))
        latents = edits.path_between(a, b, num, seed)
        return self._samples(edits.decode(self.runner(batch_size), latents, steps))

    def rewrite(
        self,
        text: templates.Text,
        strength: float = 0.3,
        num: int = 4,
        *,
        steps: int = 32,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Sample]:
        """Variations on a text, of which noise has destroyed about the share `strength`."""
        limits.check_count("The number of texts", num, limits.EDITS)
        rows = np.tile(templates.ids_of(text, self.tokenizer), (num, 1))
        how = sampling.choose(self.blueprint, steps=steps)
        return self._samples(edits.rewrite(self.runner(batch_size), rows, strength, how, seed))

    def rows(self, source: str | os.PathLike | None = None, **options: Any) -> Rows:
        """Data for `score`: text files, a prepared folder, a recipe or a `.npy` of rows.

        Without a source, the run's own held-out split. The options are `format`, `field`,
        `document`, `delimiter`, `packing` and `separator`, as in a config's `data` section. All but
        the first are by default those that the model was trained with.
        """
        alphabet, usual = self.blueprint.alphabet, self.checkpoint.reading
        if source is not None:
            return open_evaluation(
                os.fspath(source), self.tokenizer, alphabet.length, alphabet.size, usual, **options
            )
        if self.checkpoint.heldout is None:
            raise UserError("Only a run's folder has a held-out split. Name the data, with --data.")
        refuse_idle(options, idle_if(True, options, "without data to read"))
        return self.checkpoint.heldout()

    def score(
        self,
        data: str | Sequence[str] | np.ndarray | Rows | None = None,
        *,
        mask: np.ndarray | None = None,
        estimator: str | None = None,
        steps: int | None = None,
        rows: int | None = None,
        seed: int = 0,
        self_conditioning: bool = True,
        batch_size: int | None = None,
    ) -> Likelihood:
        """The likelihood of a text, a list of texts, integer rows, or what `self.rows` returns.

        A string is always a text, never a path. With no data, the run's held-out split is scored.
        `mask` marks the real tokens of padded integer rows. `rows` takes a sample, by `seed`.
        """
        given = ["steps"] * (steps is not None) + ["no_self_conditioning"] * (not self_conditioning)
        refuse_idle(given, likelihood.idle(self.blueprint.objective, estimator), "--")
        estimate = functools.partial(
            likelihood.estimate,
            self.runner(batch_size),
            tokenizer=self.tokenizer,
            trained_on=self.checkpoint.trained_on(),
            estimator=estimator,
            steps=steps,
            seed=limits.check_seed(seed),
            self_conditioning=self_conditioning,
            identity=self.checkpoint.fingerprint,
        )
        limits.check_count("The number of rows", rows)
        data = self.rows() if data is None else [data] if isinstance(data, str) else data
        require(len(data), "There is nothing to score: the list is empty.")
        if not isinstance(data, Rows) and all(isinstance(text, str) for text in data):
            require(
                mask is None, "A mask is for integer rows. Texts are padded and masked for you."
            )
            chosen = {int(i): str(data[i]) for i in conditions.choose_rows(len(data), rows, seed)}
            windows = texts.Windows(chosen, self.tokenizer, self.blueprint.alphabet.length)
            figure = windows.by_text(estimate(windows.rows, names=windows.names))
        else:
            if not isinstance(data, Rows):
                data = rows_from_array(data, mask)
            figure = estimate(data, count=rows)
        for warning in figure.warnings:
            log.warning(warning)
        dtype = {"dtype": self.blueprint.network.compute_dtype.name}
        return dataclasses.replace(
            figure, protocol=figure.protocol | self.checkpoint.origin | dtype
        )

    def export(self, folder: str | os.PathLike, layout: str = folders.LAYOUTS[0]) -> None:
        """Writes a safetensors folder. The layout `authors` is that of LangFlow's PyTorch code."""
        distributed.on_first(lambda: folders.write(self.checkpoint, epath.Path(folder), layout))


def _read(name: str, step: int | None = None, averaged: bool = True) -> Checkpoint:
    if (workdir := Workdir(name)).is_run():
        return workdir.load(step, averaged)
    run = Workdir(workdir.path.parent.parent)
    require(
        not (workdir.path.parent == run.checkpoints and run.is_run()),
        f"{name} is part of a run. Use --checkpoint {run.path} --step {workdir.path.name}.",
    )
    require(
        step is None and averaged,
        f"{name} is not a run's folder, so it has no other steps or weights to choose from.",
    )
    return folders.read(workdir.path if workdir.path.exists() else folders.download(name), name)


def load(
    checkpoint: str | os.PathLike,
    *,
    step: int | None = None,
    averaged: bool = True,
    dtype: str = "auto",
) -> Model:
    """Opens a run's folder, an exported folder, or a folder or Hub id in a published layout.

    For a run, `step` picks a checkpoint other than the latest, and `averaged=False` the weights
    that the optimiser holds. `dtype` is the precision of products, as in a config's `model.dtype`.
    """
    read = _read(os.fspath(checkpoint), step, averaged)
    network = dataclasses.replace(read.blueprint.network, dtype=dtype)
    blueprint = dataclasses.replace(read.blueprint, network=network)
    return Model(dataclasses.replace(read, blueprint=blueprint))


def train(
    config: str | Config, workdir: str | os.PathLike, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Trains, or resumes what the workdir holds, and returns the last record of `metrics.jsonl`.

    `config` is `NAME[:OBJECTIVE]` or a file, and `overrides` has dotted keys such as `train.steps`.
    """
    if isinstance(config, str):
        return _train(*read_spec(config, overrides), workdir)
    require(not overrides, "Overrides apply to a named config. Pass them to load_config.")
    return _train(*config.as_given(), workdir)


def _train(file: ConfigFile, overrides: dict[str, Any], path: str | os.PathLike) -> dict[str, Any]:
    settled = resuming.settle(file, overrides, workdir := Workdir(path))
    asked = settled.config
    mesh = sharding.make_mesh(asked.mesh)
    fitting.check_batch(asked, mesh.size)
    fit = functools.cache(functools.partial(fitting.fit, asked, mesh))

    def fit_early(classes: tuple[str, ...]) -> None:
        """A run that cannot start says so before its corpus is prepared."""
        if not distributed.on_first(workdir.steps):
            WeightsAndBiases.check(asked)
            if asked.data.tokenizer != "chars":  # whose vocabulary is not known yet
                fit(planned_blueprint(asked, classes), asked.data.packing == "padded")

    corpus = open_corpus(asked.data, fit_early, settled.data_keys)
    source = asked.train.init_from

    def starting_weights(blueprint: Any) -> dict[str, np.ndarray]:
        return transfer.weights_for(blueprint, corpus.tokenizer, _read(source)) if source else {}

    config = loop.resolve(asked, corpus)
    return loop.train(config, settled.source, corpus, path, starting_weights, fit)


def distill(
    checkpoint: str | os.PathLike,
    workdir: str | os.PathLike,
    calls: int | None = None,
    overrides: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes, a student that samples in `calls` network calls, by default 4."""
    source, overrides = Workdir(checkpoint), dict(overrides or {})
    run = source.config() if source.is_run() else None
    file = distilling.student_config(_read(os.fspath(checkpoint)), run)
    require(
        run or "data.path" in overrides or Workdir(workdir).steps(),
        f"{checkpoint} is not a run's folder, so name the data to use, with --config.data.path.",
    )
    if calls is not None:
        require(
            "method.student_calls" not in overrides,
            "--calls has no effect beside method.student_calls. Leave one out.",
        )
        overrides["method.student_calls"] = calls
    if run and source.has_tokenizer() and "data.path" not in overrides:
        overrides.setdefault("data.tokenizer", run.data.tokenizer)  # which ids alone would lose
    return _train(file, overrides, workdir)
