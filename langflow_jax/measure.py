"""What `eval` does: each figure that was asked for, over data, step counts and checkpoints."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from langflow_jax import api, distributed, limits, results
from langflow_jax.data import ZERO_SHOT, Rows, Tokenizer, get_tokenizer, open_evaluation
from langflow_jax.errors import UserError, require
from langflow_jax.evaluation import conditions, generation, journal, sampling, scorer
from langflow_jax.evaluation.reading import read_texts
from langflow_jax.evaluation.sampling import Row
from langflow_jax.options import IdleOption, idle_if, refuse_idle
from langflow_jax.results import Result
from langflow_jax.training.workdir import Workdir

log = logging.getLogger(__name__)

METRICS = ("likelihood", "generation", "mauve")
PUBLISHED_SAMPLES = 1024
EXAMPLES = 3

Opened = TypeVar("Opened")


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `evaluate`, which are those of the command. A sequence makes a sweep."""

    checkpoint: str | None = None
    step: Sequence[int | str] = ()
    """A run's checkpoints, or `all`. By default the latest."""
    averaged: bool = True
    dtype: str = "auto"
    metrics: Sequence[str] = ()
    """By default `likelihood`, or `generation` for a file of samples. `mauve` extends that."""
    data: Sequence[str] = ()
    """What `Model.rows` takes, or `zero-shot[:FOLDER]`. By default the run's held-out split."""
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options of `Model.rows`, for the data and the samples."""
    estimator: str | None = None
    steps: Sequence[int | None] = ()
    """Solver intervals, or draws for each row. With generation alone, the same as `calls`."""
    rows: int | None = None
    """The size of a sample of the rows, which `seed` chooses."""
    self_conditioning: bool = True
    samples: str | None = None
    """A file of samples made elsewhere, to judge instead of a model's own."""
    num: int | None = None
    """Samples to make or to read. By default `rows`, or else 1,024 or the whole file."""
    calls: Sequence[int | None] = ()
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options of `Model.sample`, such as `sampler` and `temperature`."""
    scorer: str | None = None
    """A GPT-2's Hub id or folder, or `none` for diversity alone. By default GPT-2 Large."""
    tokenizer: str | None = None
    """For samples or a model without a tokenizer. By default the model's, or else the scorer's."""
    seed: int = 0
    batch_size: int | None = None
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

    def _check(self) -> None:
        require(self.checkpoint or self.samples, "Give --checkpoint, or --samples with a file.")
        for name in self.metrics:
            require(name in METRICS, f"Unknown metric {name!r}; choose from {', '.join(METRICS)}.")
        counts = {"steps": limits.STEPS, "calls": limits.STEPS, "rows": None, "num": limits.SAMPLES}
        for name, limit in counts.items():
            for value in np.ravel(getattr(self, name)).tolist():
                limits.check_count(f"--{name}", value, limit)
        require(
            not (self.samples and self.likelihood),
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
                    [*making, "num", "scorer", "tokenizer"],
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


def evaluate(checkpoint: str | os.PathLike | None = None, **options: Any) -> list[Result]:
    """Measures, records and returns one result for each figure. `Request` lists the options."""
    request, found = Request(_plain(checkpoint), **options), []
    with journal.until_finished():
        for result in _Evaluation(request).run():
            if jax.process_index() == 0:
                results.record(result, request.samples or request.checkpoint or "", request.out)
            found.append(result)
    return found


def expand(sources: Sequence[str]) -> Iterator[str]:
    """The sources, with `zero-shot[:FOLDER]` replaced by its seven recipes."""
    for source in sources:
        name, colon, copy = source.partition(":")
        yield from [f"{r}{colon}{copy}" for r in ZERO_SHOT] if name == "zero-shot" else [source]


def left_out(sources: Sequence[str], found: Sequence[Result]) -> list[str]:
    """The sets that `zero-shot` among the sources stands for, and that got no likelihood."""
    scored = {result["protocol"]["data"] for result in found if result["metric"] == "likelihood"}
    asked = (source.partition(":")[0] for source in expand(sources) if source not in sources)
    return [name for name in dict.fromkeys(asked) if scored and name not in scored]


class _Evaluation:
    """Everything that a user can get wrong is opened or checked before the first figure."""

    def __init__(self, request: Request) -> None:
        self.request, self.sources = request, list(expand(request.data))
        self.steps: Sequence[Any] = request.step or [None]
        self.unsuited: collections.Counter[str] = collections.Counter()
        if request.step:
            workdir = Workdir(request.checkpoint or "")
            saved = workdir.steps() if workdir.is_run() else []
            require(saved, f"{request.checkpoint} is not a run with checkpoints to choose from.")
            for step in request.step:
                require(
                    step in ("all", *saved),
                    f"The run has no checkpoint at step {step}; it has {str(saved)[1:-1]}.",
                )
            self.steps = saved if "all" in request.step else request.step
        require(
            not (request.out and Workdir(request.out).is_run()),
            f"{request.out} is a run, which holds only its own figures. Choose another --out.",
        )
        if "mauve" in request.metrics:
            generation.require_mauve()

    def _load(self, step: int | None) -> api.Model:
        r = self.request
        return api.load(r.checkpoint or "", step=step, averaged=r.averaged, dtype=r.dtype)

    def _models(self) -> Iterator[api.Model]:
        """A run that is still training may prune a checkpoint before its turn comes."""
        loaded = False
        for step in self.steps:
            try:
                with distributed.together():
                    model = self._load(step)
            except UserError:
                workdir = Workdir(self.request.checkpoint or "")
                if "all" not in self.request.step or step in distributed.on_first(workdir.steps):
                    raise
                log.warning("Skipping step %d, whose checkpoint the run has since removed.", step)
            else:
                loaded = True
                yield model
        require(loaded, "The run has removed all of those checkpoints. Retry.")

    def _open(self, read: Callable[..., Opened]) -> Opened:
        """Reads one source. An option need not suit it, provided that it suits another."""
        options = dict(self.request.reading)
        while True:
            try:
                return read(**options)
            except IdleOption as error:
                self.unsuited[error.name] += 1
                if self.unsuited[error.name] == len(self.sources) + bool(self.request.samples):
                    raise
                del options[error.name]

    def _data(self, model: api.Model) -> list[Rows]:
        """The rows of each source. Of the sets that `zero-shot` stands for, one is enough."""
        data, failures = [], {}
        for source in self.sources:
            try:
                with distributed.together():  # Every host must score the same sets.
                    rows = self._open(functools.partial(model.rows, source))
                data.append(rows)
            except UserError as error:
                if source in self.request.data or isinstance(error, IdleOption):
                    raise
                failures[source] = error
        if failures and not data:
            raise next(iter(failures.values()))
        for source, failure in failures.items():
            log.warning("Leaving out %s. %s", source.partition(":")[0], failure)
        return data

    def run(self) -> Iterator[Result]:
        r = self.request
        if r.samples:
            yield self._file(r.samples)
            return
        model = next(models := self._models())
        data = self._data(model)
        if not data and (r.likelihood or model.checkpoint.heldout):
            data = [model.rows()]
        samplers = []
        if r.generation:
            samplers = [
                sampling.choose(model.blueprint, steps=calls, **r.sampling)
                for calls in r.calls or (() if r.likelihood else r.steps) or [None]
            ]
            tokenizer = self._tokenizer(model)
            require(
                tokenizer or r.scorer == "none",
                "This model has no tokenizer, so GPT-2 cannot read its samples. Name one with "
                "--tokenizer, or use --scorer none for entropy and repetition alone.",
            )
            # Among several data sets, none is the one that the samples should resemble.
            real = data[0] if len(self.sources) == 1 else _heldout(model)
            num = r.num or r.rows or PUBLISHED_SAMPLES
            judge = _Judge(r, self._scorer, tokenizer, real, num, samplers[0].length)

        for model in itertools.chain([model], models):  # noqa: B020
            at = f"step {model.checkpoint.origin['step']}, " if len(self.steps) > 1 else ""
            for rows in data if r.likelihood else ():
                for steps in r.steps or [None]:
                    count = min(r.rows or len(rows), len(rows))
                    what = "{data} ({split})".format(**rows.protocol)
                    log.info("Scoring %s%s rows of %s", at, f"{count:,}", what)
                    yield self._likelihood(model, rows, steps)
            # Some samplers round their calls, so that two requests come to the same thing.
            for how in dict.fromkeys(samplers):
                log.info("Sampling %s%s rows in %d calls each", at, f"{num:,}", how.steps)
                runner, identity = model.runner(r.batch_size), model.checkpoint.fingerprint
                drawn = generation.draw(runner, num, how, r.seed, identity)
                made = generation.protocol(how)
                made |= {"objective": model.blueprint.objective.name, "seed": r.seed}
                made |= model.checkpoint.origin
                made["dtype"] = model.blueprint.network.compute_dtype.name
                yield judge(drawn, [sampling.show(row, tokenizer) for row in drawn], made)

    def _likelihood(self, model: api.Model, rows: Rows, steps: int | None) -> Result:
        names = ("estimator", "rows", "seed", "self_conditioning", "batch_size")
        figure = model.score(rows, steps=steps, **{x: getattr(self.request, x) for x in names})
        return {"metric": "likelihood", **figure.to_dict(), "data_id": rows.fingerprint}

    def _file(self, path: str) -> Result:
        r = self.request
        require(len(self.sources) < 2, "Samples are compared with one --data, not several.")
        texts = self._open(functools.partial(read_texts, path, r.num))
        texts = [texts[i] for i in conditions.choose_rows(len(texts), r.rows, r.seed)]
        model = self._load(None) if r.checkpoint else None
        tokenizer = self._tokenizer(model) or (self._scorer and self._scorer.tokenizer)
        require(tokenizer, "Entropy counts tokens, so without a scorer it needs --tokenizer.")
        assert tokenizer
        rows = scorer.encode_spelt(tokenizer, texts)
        length = int(np.median([len(row) for row in rows]))
        # The scorer's tokenizer would make nonsense of ids that it did not produce.
        real = _heldout(model) if model and (model.tokenizer or r.tokenizer) else None
        if self.sources:
            shape = max(length, 3), tokenizer.vocab_size
            usual = model.checkpoint.reading if model else None
            real = self._open(
                functools.partial(open_evaluation, self.sources[0], tokenizer, *shape, usual)
            )
        judge = _Judge(r, self._scorer, tokenizer, real, len(rows), length)
        return judge(rows, texts, {"file": path, "length": length, "retokenised": True})

    def _tokenizer(self, model: api.Model | None) -> Tokenizer | None:
        own = model.tokenizer if model else None
        require(
            not (own and self.request.tokenizer),
            "This model has its own tokenizer. Leave out --tokenizer.",
        )
        return get_tokenizer(self.request.tokenizer) if self.request.tokenizer else own

    @functools.cached_property
    def _scorer(self) -> scorer.Scorer | None:
        name = self.request.scorer or scorer.DEFAULT
        if name == "none":
            return None
        log.info("Loading the scorer %s", name)
        return scorer.Scorer.load(name, self.request.batch_size)


def _heldout(model: api.Model) -> Rows | None:
    return model.rows() if model.checkpoint.heldout else None


@dataclasses.dataclass
class _Judge:
    """Scores samples, beside as many rows of real text."""

    request: Request
    scorer: scorer.Scorer | None
    tokenizer: Tokenizer | None
    real: Rows | None
    num: int
    length: int

    def __post_init__(self) -> None:
        self.warnings = []
        if self.real is None:
            require("mauve" not in self.request.metrics, "MAUVE needs real text. Give --data.")
            log.warning("There is no real text to set the samples beside. Name some with --data.")
        elif self.real.length < self.length:
            self.warnings.append(
                f"The samples have {self.length:,} tokens and the real rows {self.real.length:,}. "
                "Every figure depends on the length, so theirs cannot be compared."
            )
            log.warning(self.warnings[0])

    @functools.cached_property
    def _real(self) -> generation.Quality:
        assert self.real
        log.info("Scoring real text from %s", self.real.protocol["data"])
        return generation.real_quality(
            self.real, self.num, self.length, self.tokenizer, self.scorer
        )

    def __call__(self, rows: list[Row], texts: list[str], made: dict[str, Any]) -> Result:
        quality = generation.quality(rows, texts, self.scorer)
        result: Result = {"metric": "generation", **quality.to_dict()}
        if "mauve" in self.request.metrics:
            result["mauve"] = generation.mauve(self._real, quality)
        protocol = (self.real.protocol if self.real else {}) | made
        protocol["tokenizer"] = self.tokenizer.name if self.tokenizer else "none"
        protocol["scorer"] = self.scorer.name if self.scorer else "none"
        unknown = (
            int(self.tokenizer.is_unknown(np.concatenate(rows)).sum()) if self.tokenizer else 0
        )
        return result | {
            "real": self._real.to_dict() if self.real else None,
            "unknown_tokens": unknown,
            "warnings": self.warnings
            + [f"{unknown:,} of the samples' tokens are unknown."] * bool(unknown),
            "examples": texts[:EXAMPLES],
            "protocol": protocol,
            "data_id": self.real.fingerprint if self.real else None,
        }
