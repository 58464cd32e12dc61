"""What `eval` does: each figure that was asked for, over data, step counts and checkpoints."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from langflow_jax import distributed
from langflow_jax.data import ZERO_SHOT, Rows, Tokenizer, get_tokenizer, open_evaluation
from langflow_jax.errors import UserError, require
from langflow_jax.evaluation import accuracy, conditions, generation, journal, results, scorer
from langflow_jax.evaluation.reading import read_texts
from langflow_jax.evaluation.results import Result
from langflow_jax.io.workdir import Workdir
from langflow_jax.measure import Request
from langflow_jax.options import IdleOption
from langflow_jax.sampling import generate
from langflow_jax.sampling.generate import Row
from langflow_jax.sampling.prompts import needed

if TYPE_CHECKING:
    from langflow_jax.model import Model

log = logging.getLogger(__name__)

PUBLISHED_SAMPLES = 1024
EXAMPLES = 3

Opened = TypeVar("Opened")


def evaluate(request: Request, load: Callable[..., Model]) -> list[Result]:
    """Measures, records and returns one result for each figure."""
    found = []
    with journal.until_finished():
        for result in _Evaluation(request, load).run():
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

    def __init__(self, request: Request, load: Callable[..., Model]) -> None:
        self.request, self.load, self.sources = request, load, list(expand(request.data))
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

    def _load(self, step: int | None) -> Model:
        r = self.request
        return self.load(r.checkpoint or "", step=step, averaged=r.averaged, dtype=r.dtype)

    def _models(self) -> Iterator[Model]:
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

    def _data(self, model: Model) -> list[Rows]:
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
        if not data and (r.likelihood or r.accuracy or model.checkpoint.heldout):
            data = [model.rows()]
        self._check(model, data)
        asked = r.calls or (() if r.likelihood else r.steps) or [None]
        # Some samplers round their calls, so that two requests come to the same thing.
        samplers = [
            *dict.fromkeys(
                generate.choose(model.spec, steps=calls, **r.sampling)
                for calls in (asked if r.generation or r.accuracy else ())
            )
        ]
        if r.generation:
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
            for rows, how in itertools.product(data if r.accuracy else (), samplers):
                log.info("Answering %s%s in %d calls", at, rows.protocol["data"], how.steps)
                yield self._accuracy(model, rows, how)
            for how in samplers if r.generation else ():
                log.info("Sampling %s%s rows in %d calls each", at, f"{num:,}", how.steps)
                runner, identity = model.runner(r.batch_size), model.checkpoint.fingerprint
                drawn = generation.draw(runner, num, how, r.seed, identity)
                texts = [generate.show(row, tokenizer) for row in drawn]
                yield judge(drawn, texts, self._made(model, how))

    def _check(self, model: Model, data: list[Rows]) -> None:
        require(
            not (self.request.generation and model.layout),
            "This model answers prompts, and has not learned to write any. Use --metrics accuracy.",
        )
        for rows in data:
            model.checkpoint.require_layout(rows)
            if self.request.accuracy:
                accuracy.task_of(rows)
                require(
                    rows.responses,
                    f"Accuracy needs pairs, and {rows.protocol['data']} is read as plain text. "
                    "Train with data.prompt or on a task, or use lm-evaluation-harness.",
                )

    def _made(self, model: Model, how: generate.Sampling) -> dict[str, Any]:
        made = {"objective": model.spec.objective.name, "seed": self.request.seed}
        dtype = {"dtype": model.spec.network.compute_dtype.name}
        return generation.protocol(how) | made | model.checkpoint.origin | dtype

    def _accuracy(self, model: Model, rows: Rows, how: generate.Sampling) -> Result:
        r, tokenizer, sketch = self.request, needed(model.tokenizer), model.checkpoint.trained_on()
        result = accuracy.measure(model.runner(r.batch_size), rows, tokenizer, how, r.rows, r.seed)
        sampled = {"sampled_from": len(rows)} if result["rows"] < len(rows) else {}
        result["protocol"] = rows.protocol | self._made(model, how) | sampled
        result["overlap"] = sketch and sketch.overlap(rows, tokenizer)
        result["warnings"] = conditions.warnings(result)
        return {"metric": "accuracy", **result, "data_id": rows.fingerprint}

    def _likelihood(self, model: Model, rows: Rows, steps: int | None) -> Result:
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

    def _tokenizer(self, model: Model | None) -> Tokenizer | None:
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


def _heldout(model: Model) -> Rows | None:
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
