"""A likelihood figure for any objective, with its kind, its errors and its protocol."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from langflow_jax import limits
from langflow_jax.data import Rows, Sketch, Tokenizer, rows_from_array
from langflow_jax.errors import require
from langflow_jax.evaluation import conditions, journal
from langflow_jax.models.base import Batch, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.objectives.base import Scoring, Terms
from langflow_jax.options import Idle, idle_if
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner, check_seed
from langflow_jax.spec import ModelSpec

Results = dict[str, np.ndarray]

SAFE_WEIGHT, SAFE_GAIN = 50, 6
"""Up to these, for any number and for the norm of a layer's column, nothing comes near overflow."""
UNKNOWN_AFTER = 16
"""Masks that follow a continuation. Without them a masked model takes it for the end of a row."""


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """Nats a token over some rows."""

    nll: float
    stderr: float
    """How much `nll` would vary with other rows from the same source, noise included."""
    mc_stderr: float
    """How much it would vary with another seed on these rows. 0 if exact."""
    kind: str
    """`exact`, `bound` (an upper one) or `not_a_bound`."""
    estimator: str
    tokens: int
    rows: int
    terms: dict[str, float]
    """The parts of `nll`."""
    bits_per_byte: float | None
    half_steps: dict[str, float] | None
    """For a solver: the `change` in `nll` at half the `steps`, with its `stderr`."""
    overlap: float | None
    """The share of the data that is also training text, where that is known."""
    unknown_tokens: int
    protocol: dict[str, Any]
    row_nats: Float[np.ndarray, " rows"] = dataclasses.field(repr=False)
    """Each row's total."""
    row_tokens: Int[np.ndarray, " rows"] = dataclasses.field(repr=False)
    texts: list[dict[str, float]] | None = None
    """Where texts were scored: the `index`, `nll` and `tokens` of each."""
    response_nll: float | None = None
    """For pairs: nats for a whole response. `tokens` are then the responses', with one end each."""

    @property
    def ppl(self) -> float:
        return perplexity(self.nll)

    @property
    def warnings(self) -> list[str]:
        return conditions.warnings(vars(self))

    def to_dict(self) -> dict[str, Any]:
        """The figures, without the rows' own."""
        shown = [field.name for field in dataclasses.fields(self) if field.repr]
        shown = [name for name in shown if getattr(self, name) is not None] + ["warnings"]
        return {"nll": self.nll, "ppl": self.ppl} | {name: getattr(self, name) for name in shown}


@functools.partial(jax.jit, static_argnums=(0, 1))
def score_batch(
    spec: ModelSpec,
    estimator: str,
    scoring: Scoring,
    seed: Int[Array, ""],
    weights: Weights,
    tokens: Tokens,
    mask: Bool[Array, "batch length"] | None,
    names: Int[Array, " batch"],
    repeats: Int[Array, " batch"],
    given: Bool[Array, "batch length"] | None = None,
) -> Terms:
    """Each row's terms and its count of scored `tokens`. Its noise follows its name and repeat."""
    keys = jax.vmap(jax.random.fold_in)(randomness.row_keys(jax.random.key(seed), names), repeats)
    batch, objective = Batch(tokens, mask, keys, given), spec.objective
    spec.check_length(tokens.shape[1])
    model = spec.bind(spec.for_inference(weights), given=given)
    terms = objective.estimators[estimator].nll(model, batch, scoring)
    return sharding.replicate(terms | {"tokens": objective.scored(batch).sum(1)})


def perplexity(nll: float) -> float:
    """exp(nll), kept finite so that JSON can hold it."""
    return math.exp(min(nll, 700))


def ratio_stderr(totals: Float[np.ndarray, " rows"], counts: Int[np.ndarray, " rows"]) -> float:
    """The standard error of Σ totals / Σ counts over independent rows. 0 for one row."""
    residuals, size = totals - counts * totals.sum() / counts.sum(), len(counts)
    return math.sqrt((residuals**2).sum() * size / max(size - 1, 1)) / int(counts.sum())


def idle(spec: ModelSpec, estimator: str | None) -> Idle:
    """The options of a likelihood that do nothing for this model."""
    estimators, one_pass = spec.objective.estimators, not spec.abstract.self_conditioned
    method = estimators.get(estimator or next(iter(estimators), ""))
    return {
        **idle_if(method and method.kind == "exact", "steps", "on an exact likelihood"),
        **idle_if(one_pass, "no_self_conditioning", "on a model without self-conditioning"),
    }


def require_finite(runner: Runner, weights: dict[str, np.ndarray]) -> None:
    """Refuses weights that overflow, from which a sampler would draw rows without complaint."""
    spec = runner.spec
    gains = (np.linalg.norm(x, axis=0) for name, x in weights.items() if name.endswith(".kernel"))
    with np.errstate(over="ignore"):
        tame = all(gain.max() <= SAFE_GAIN for gain in gains)
    tame = tame and all(np.abs(weights[name]).max() <= SAFE_WEIGHT for name in spec.names())
    if tame or not (estimator := spec.monitor()):
        return
    ids = [x for x in range(min(spec.vocabulary.size, 64)) if x != spec.vocabulary.mask_id]
    rows = rows_from_array(np.resize(ids, (1, spec.vocabulary.length)))
    once = np.zeros(1, int), np.zeros(1, int), Scoring(4)
    (results,) = _score(runner, rows, None, estimator, np.uint32(0), [once], runner.mesh.size, None)
    require(
        np.isfinite(_total(results)).all(),
        "The model's output is not finite: the weights have diverged. Use an earlier checkpoint.",
    )


def estimate(
    runner: Runner,
    rows: Rows,
    tokenizer: Tokenizer | None = None,
    *,
    trained_on: Sketch | None = None,
    estimator: str | None = None,
    steps: int | None = None,
    count: int | None = None,
    seed: int = 0,
    self_conditioning: bool = True,
    names: Int[np.ndarray, " rows"] | None = None,
    checks: bool = True,
    identity: str | None = None,
) -> Likelihood:
    """Scores each row exactly once, or each of a sample of `count`, which the seed chooses.

    Some are then scored again with fresh noise, which measures `mc_stderr`, and some with half a
    solver's steps; `checks=False` skips both. A row's noise follows the seed and its entry in
    `names`, by default its index. With the weights' `identity`, an interrupted call resumes.
    """
    objective = runner.spec.objective
    require(objective.estimators, f"{objective.name} only samples, and has no likelihood.")
    estimator = estimator or next(iter(objective.estimators))
    require(
        estimator in objective.estimators,
        f"{objective.name} has no estimator {estimator!r}; "
        f"choose from {', '.join(objective.estimators)}.",
    )
    method = objective.estimators[estimator]
    scoring = functools.partial(Scoring, self_conditioning=self_conditioning)
    limits.check_count("The number of steps", steps, limits.STEPS)
    steps = 1 if method.kind == "exact" else steps or method.steps
    count = len(chosen := conditions.choose_rows(len(rows), count, seed))
    protocol = rows.protocol | {"objective": objective.name, "estimator": estimator}
    two_pass = self_conditioning and runner.spec.abstract.self_conditioned
    protocol |= {"steps": steps, "seed": seed, "self_conditioning": two_pass}
    if count < len(rows):
        protocol["sampled_from"] = len(rows)
    if runner.spec.vocabulary.paired and not rows.responses:
        protocol["unprompted"] = True
    open_ended = rows.responses and runner.spec.abstract.mask_id is not None
    if rows.padded and method.kind != "exact" and not open_ended:
        # A network that sees a whole row sees where its padding starts.
        protocol["given_length"] = True

    noisy, solved = checks and method.kind != "exact", checks and method.discretised and steps > 1
    repeated = int(np.clip(max(count // 8, min(count, 32)), 8, 512)) if noisy else 0
    checked = min(count, int(np.clip(count // 8, 16, 256))) if solved else 0
    again = np.arange(repeated) * count // max(repeated, 1)
    # With fewer rows than repeats, a row is repeated several times.
    repeats = 1 + np.arange(repeated) - np.searchsorted(again, again)
    passes = [(np.r_[chosen, chosen[again]], np.r_[np.zeros(count, int), repeats], scoring(steps))]
    if checked:
        some = (chosen[np.arange(checked) * count // checked], np.zeros(checked, int))
        passes += [(*some, scoring(steps, True)), (*some, scoring(steps // 2, True))]

    # The checks run in batches of the same shape, which must not dwarf the work itself.
    size = runner.rows_at_once(
        max(count // 8, checked) if checked else count + repeated, rows.length
    )
    work = identity and [identity, rows.fingerprint, protocol, count]
    first, *halving = _score(runner, rows, names, estimator, check_seed(seed), passes, size, work)

    tokens = first.pop("tokens")[:count].astype(np.int64)
    if rows.responses:  # The EOS that fills a row is paid for, but is too easy to count.
        tokens = np.minimum(tokens, np.diff(rows.responses(chosen))[:, 0])
    require(
        tokens.any(), "There is nothing to score: this model does not score a row's first token."
    )
    totals = _total(first)
    require(np.isfinite(totals).all(), "The likelihood is not finite: the weights have diverged.")
    nats, scored = totals[:count], int(tokens.sum())
    variance = ((totals[count:] - nats[again]) ** 2).mean() / 2 if repeated else 0.0
    mc_stderr = math.sqrt(count * variance) / scored
    half_steps = None
    if halving:
        counts, change = halving[0]["tokens"], _total(halving[1]) - _total(halving[0])
        half_steps = {
            "steps": steps // 2,
            "change": float(change.sum() / counts.sum()),
            "stderr": ratio_stderr(change, counts),
        }
    text_bytes, unknown = conditions.count_text(rows, chosen, tokenizer, objective.left_to_right)
    return Likelihood(
        nll=float(nats.sum() / scored),
        stderr=max(ratio_stderr(nats, tokens), mc_stderr),
        mc_stderr=mc_stderr,
        kind=method.kind if runner.spec.learns_given() or not rows.responses else "not_a_bound",
        estimator=estimator,
        tokens=scored,
        rows=count,
        terms={name: float(term[:count].sum() / scored) for name, term in first.items()},
        bits_per_byte=float(nats.sum() / math.log(2) / text_bytes) if text_bytes else None,
        half_steps=half_steps,
        overlap=trained_on.overlap(rows, tokenizer) if trained_on else None,
        unknown_tokens=unknown,
        protocol=protocol,
        row_nats=nats,
        row_tokens=tokens,
        response_nll=float(nats.mean()) if rows.responses else None,
    )


def _total(results: Results) -> Float[np.ndarray, " rows"]:
    return np.sum([term for name, term in results.items() if name != "tokens"], 0)


def _score(
    runner: Runner,
    rows: Rows,
    names: np.ndarray | None,
    estimator: str,
    seed: np.uint32,
    passes: list[tuple[np.ndarray, np.ndarray, Scoring]],
    size: int,
    identity: Any,
) -> list[Results]:
    """The results of each pass, which is some row indices, their repeat numbers and a scoring."""
    objective, mask_id = runner.spec.objective, runner.spec.abstract.mask_id
    causal = objective.left_to_right and objective.estimators[estimator].kind == "exact"

    def inputs(indices: np.ndarray, repeats: np.ndarray, jobs: np.ndarray) -> tuple:
        named = indices[jobs] if names is None else names[indices[jobs]]
        tokens, mask = rows.read(indices[jobs])
        runner.spec.vocabulary.check(tokens if mask is None else tokens[mask])
        given = rows.given(indices[jobs])
        if rows.responses and causal:  # Its response has ended at the first EOS.
            mask = rows.real(indices[jobs])
        elif given is not None and mask is not None and mask_id is not None:
            unknown = ~mask & (np.arange(rows.length) < mask.sum(1, keepdims=True) + UNKNOWN_AFTER)
            tokens, mask, given = (
                np.where(unknown, mask_id, tokens),
                mask | unknown,
                given | unknown,
            )
        return tokens, mask, np.uint32(named), np.uint32(repeats[jobs]), given

    results, total = [], sum(len(indices) for indices, _, _ in passes)
    with journal.until_finished(), runner.bar(total, "row") as bar:
        for number, (indices, repeats, scoring) in enumerate(passes):
            batches = []
            for batch in journal.resuming(runner, identity and [identity, number]).batches(
                functools.partial(score_batch, runner.spec, estimator, scoring, seed),
                functools.partial(inputs, indices, repeats),
                range(len(indices)),
                size,
            ):
                batches.append(batch)
                bar.update(len(batch["tokens"]))
            results.append(jax.tree.map(lambda *x: np.concatenate(x, dtype=np.float64), *batches))
    return results
