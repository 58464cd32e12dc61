"""A model as Python programs and the commands use it."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, Float, Int

from langflow_jax import distributed, limits
from langflow_jax.data import Rows, Tokenizer, open_evaluation, rows_from_array
from langflow_jax.errors import UserError, require
from langflow_jax.evaluation import conditions, features, likelihood, texts
from langflow_jax.evaluation.likelihood import Likelihood
from langflow_jax.io import export
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.models.base import Positions, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.objectives.base import Metrics
from langflow_jax.options import idle_if, refuse_idle
from langflow_jax.parallel import sharding
from langflow_jax.parallel.batching import Runner, inference_mesh
from langflow_jax.sampling import editing, generate
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.prompts import (
    Prompt,
    Template,
    Text,
    for_each,
    for_infill,
    for_prompt,
    ids_of,
    needed,
    until_end,
)
from langflow_jax.training import block_check
from langflow_jax.training.loss import step_loss

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sample:
    """One generated row."""

    tokens: list[int]
    text: str | None
    """None if the model has no tokenizer."""


@dataclasses.dataclass(frozen=True)
class Answer(Sample):
    """A sample from a model that was trained on pairs."""

    response: str
    """What follows the prompt, up to its end."""


class Model:
    """A model of any objective. `load` and `create` make one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.spec = checkpoint.spec
        self.tokenizer: Tokenizer | None = checkpoint.tokenizer
        self.layout: str | None = checkpoint.layout

    def __repr__(self) -> str:
        return f"Model({self.spec.objective.name}, {self.checkpoint.origin['checkpoint']!r})"

    @functools.cached_property
    def _runner(self) -> Runner:
        block_check.check(self.spec, padded=False)
        mesh = inference_mesh(self.checkpoint.weights)
        runner = Runner(self.spec, sharding.put_weights(self.checkpoint.weights, mesh), mesh)
        likelihood.require_finite(runner, self.checkpoint.weights)
        return runner

    def runner(self, batch_size: int | None = None) -> Runner:
        """The weights on the devices, for the functions of `evaluation` and `sampling`."""
        return dataclasses.replace(self._runner, batch_size=batch_size)

    def sample(self, num: int | None = None, **options: Any) -> list[Sample]:
        """`num` samples. The options are those of `stream`."""
        return list(self.stream(num, **options))

    def stream(
        self, num: int | None = None, *, stop: bool = False, **options: Any
    ) -> Iterator[Sample]:
        """Yields samples as they are made. Sample i depends only on `seed`, i and its prompt.

        `steps` counts network calls (NFE), and `sampler` is a name or a `Sampler`, whose own
        options, such as `temperature`, are keywords too. `prompt` is text or ids to continue;
        `infill` is text with `{N}` for a gap of N tokens, or ids with −1 in the gaps. There are
        `num` samples, by default 4, or for each of a list of `prompts` by default one. `stop` cuts
        each sample at the end of its text. There are also `length`, `seed` and `batch_size`.
        """
        given, num, request = self._request(num, **options)
        padded = self.spec.vocabulary.lengths
        tokenizer = needed(self.tokenizer) if stop or self.layout or padded else None
        for number, row in enumerate(itertools.chain.from_iterable(generate.samples(*request))):
            template = given[number // num]
            cut = until_end(row, template.end, tokenizer) if tokenizer else row
            (sample,) = self._samples([cut], given_text=any(template.ids[:1] >= 0))
            fields = (cut if stop else row).tolist(), sample.text
            if self.layout:
                yield Answer(*fields, generate.show(cut[template.end :], tokenizer))
            else:
                yield Sample(*fields)

    def trajectories(self, num: int = 1, **options: Any) -> generate.Trajectory:
        """The `tokens` and `latents` of the same samples at each network call, and at the end."""
        return generate.trajectories(*self._request(num, **options)[2])

    def _request(
        self,
        num: int | None,
        steps: int | None = None,
        sampler: str | Sampler | None = None,
        prompt: Prompt | None = None,
        prompts: Iterable[Prompt] | None = None,
        infill: Text | None = None,
        length: int | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[list[Template], int, tuple]:
        """What is given, the number of samples of each, and the arguments that make them."""
        how = generate.choose(self.spec, sampler, steps, length, **options)
        if steps not in (None, how.steps):
            log.info("This sampler makes %d network calls, not %d.", how.steps, steps)
        asked = sum(x is not None for x in (prompt, prompts, infill))
        require(asked < 2, "Give a prompt, a list of prompts or text to infill, not both.")
        if self.layout and not asked:
            log.warning("This model answers prompts, and gets an empty one. Give it --prompt.")
            prompt = ""
        generate.check_number(num := (4 if prompts is None else 1) if num is None else num)
        model = self.tokenizer, self.spec, how.length
        if prompts is not None:
            given = for_each(prompts, "Prompt", lambda x: for_prompt(x, *model, self.layout))
        elif infill is not None:
            given = [for_infill(infill, *model)]
        else:
            given = [for_prompt([] if prompt is None else prompt, *model, self.layout)]
        runner = self.runner(batch_size)
        templates = generate.templates_of(given, num, runner, how, seed, self.tokenizer)
        return given, num, (runner, num * len(given), how, seed, templates)

    def _samples(self, rows: Iterable[np.ndarray], given_text: bool = True) -> list[Sample]:
        """Where the user gave text, the BOS that was put before it is left out of `text`."""
        if (tokenizer := self.tokenizer) is None:
            return [Sample(row.tolist(), None) for row in rows]
        starts = ((row, int(given_text and row[0] == tokenizer.bos_id)) for row in rows)
        return [Sample(row.tolist(), generate.show(row[i:], tokenizer)) for row, i in starts]

    def encode(self, text: Text, *, steps: int = 64, seed: int = 0) -> np.ndarray:
        """The noise [tokens, dimension] that a continuous model's flow carries the text to."""
        return editing.encode(self.runner(), ids_of(text, self.tokenizer)[None], steps, seed)[0]

    def decode(self, latent: np.ndarray, *, steps: int = 64) -> Sample:
        """The text that the flow carries this noise to."""
        return self._samples(editing.decode(self.runner(), np.asarray(latent)[None], steps))[0]

    def interpolate(
        self,
        first: Text,
        last: Text,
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
        latents = editing.path_between(a, b, num, seed)
        return self._samples(editing.decode(self.runner(batch_size), latents, steps))

    def rewrite(
        self,
        text: Text,
        strength: float = 0.3,
        num: int = 4,
        *,
        steps: int = 32,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Sample]:
        """Variations on a text, of which noise has destroyed about the share `strength`."""
        limits.check_count("The number of texts", num, limits.EDITS)
        rows = np.tile(ids_of(text, self.tokenizer), (num, 1))
        return self._samples(editing.rewrite(self.runner(batch_size), rows, strength, steps, seed))

    def rows(self, source: str | os.PathLike | None = None, **options: Any) -> Rows:
        """Data for `score`: text files, a prepared folder, a recipe or a `.npy` of rows.

        Without a source, the run's own held-out split. The options are `format`, `field`,
        `prompt`, `document`, `delimiter`, `packing` and `separator`, as in a config's `data`
        section. All but the first are by default those that the model was trained with.
        """
        vocabulary, usual = self.spec.vocabulary, self.checkpoint.reading
        if source is not None:
            return open_evaluation(
                os.fspath(source),
                self.tokenizer,
                vocabulary.length,
                vocabulary.size,
                usual,
                **options,
            )
        if self.checkpoint.heldout is None:
            raise UserError("Only a run's folder has a held-out split. Name the data, with --data.")
        refuse_idle(options, idle_if(True, options, "without data to read"))
        return self.checkpoint.heldout()

    def score(
        self,
        data: str | Sequence[str] | np.ndarray | Rows | None = None,
        *,
        prompts: Prompt | Sequence[Prompt] | None = None,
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
        With `prompts`, the data are responses, each scored given its prompt or given the only one.
        """
        given = ["steps"] * (steps is not None) + ["no_self_conditioning"] * (not self_conditioning)
        refuse_idle(given, likelihood.idle(self.spec, estimator), "--")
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
        if prompts is not None:
            require(
                not isinstance(data, Rows) and mask is None, "Prompts need a list of responses."
            )
            pairs = texts.Responses(cast(Any, data), prompts, self.checkpoint)
            result = estimate(pairs.rows, names=pairs.names, count=rows)
            figure = pairs.by_text(result, conditions.choose_rows(len(data), rows, seed))
        elif not isinstance(data, Rows) and all(isinstance(text, str) for text in data):
            require(
                mask is None, "A mask is for integer rows. Texts are padded and masked for you."
            )
            chosen = {int(i): str(data[i]) for i in conditions.choose_rows(len(data), rows, seed)}
            windows = texts.Windows(chosen, self.tokenizer, self.spec.vocabulary.length)
            figure = windows.by_text(estimate(windows.rows, names=windows.names))
        else:
            if not isinstance(data, Rows):
                data = rows_from_array(data, mask)
            self.checkpoint.require_layout(data)
            figure = estimate(data, count=rows)
        for warning in figure.warnings:
            log.warning(warning)
        dtype = {"dtype": self.spec.network.compute_dtype.name}
        return dataclasses.replace(
            figure, protocol=figure.protocol | self.checkpoint.origin | dtype
        )

    def features(
        self,
        texts: Text | Sequence[Text],
        *,
        noise: float = 0.0,
        layer: int | None = None,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Float[np.ndarray, "tokens width"]]:
        """The hidden states of each text, after BOS is put before it, or of each row of ids.

        `noise` is a level from 0 to 1. `layer` takes the residual stream after that many blocks,
        instead of what the head reads.
        """
        single = isinstance(texts, str) or (len(texts) and isinstance(texts[0], int | np.integer))
        rows = [ids_of(cast(Any, x), self.tokenizer) for x in ([texts] if single else texts)]
        return features.features(self.runner(batch_size), rows, noise, layer, seed)

    def variables(self) -> tuple[Weights, Weights]:
        """Copies of the parameters, which are trained, and of the buffers, which are not."""
        buffers = {name: jnp.array(x) for name, x in self.checkpoint.weights.items()}
        return {name: buffers.pop(name) for name in self.spec.names()}, buffers

    def with_variables(self, params: Weights, buffers: Weights) -> "Model":
        """The same model with other weights."""
        self.spec.check(weights := jax.tree.map(np.array, params | buffers), "the arguments")
        origin = {"checkpoint": "in memory", "weights": "raw"}
        return Model(dataclasses.replace(self.checkpoint, weights=weights, origin=origin))

    def loss(
        self,
        params: Weights,
        buffers: Weights,
        step: Int[ArrayLike, ""],
        tokens: Tokens,
        mask: Positions | None = None,
        labels: Int[Array, " batch"] | None = None,
        given: Positions | None = None,
        seed: Int[ArrayLike, ""] = 0,
    ) -> tuple[Float[Array, ""], tuple[Weights, Metrics]]:
        """The training loss a token, with the next buffers and the metrics. It is pure.

        The noise follows `seed` and `step`, which counts from 1. `mask` is False on padding, and
        `given` is True at positions that are neither noised nor scored.
        """
        tokens = np.asarray(tokens) if isinstance(tokens, list) else tokens
        require(
            tokens.ndim == 2 and tokens.dtype.kind in "iu",
            "Give the tokens as integers [rows, length].",
        )
        require(
            all(x is None or (x.shape, x.dtype) == (tokens.shape, bool) for x in (mask, given)),
            "`mask` and `given` must be boolean arrays of the tokens' shape.",
        )
        require(labels is None or self.spec.vocabulary.classes, "This model has no classes.")
        if isinstance(tokens, np.ndarray):
            self.spec.vocabulary.check(tokens)
        rows = jnp.arange(len(tokens)), jnp.asarray(tokens, jnp.int32), mask, labels, given
        loss = step_loss(self.spec, params, buffers, seed, jnp.asarray(step), *rows)
        total, metrics = loss.part(params, *loss.rows)
        return total, (loss.buffers_after(metrics), metrics)

    def export(self, folder: str | os.PathLike, layout: str = export.LAYOUTS[0]) -> None:
        """Writes a safetensors folder. The layout `authors` is that of LangFlow's PyTorch code."""
        distributed.on_first(lambda: export.write(self.checkpoint, epath.Path(folder), layout))
