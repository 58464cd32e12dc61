"""Draws any number of samples from any model. Sample i depends only on the seed and i."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langflow_jax import limits, schema
from langflow_jax.data import Tokenizer
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Batch, Positions, Tokens
from langflow_jax.nn.weights import Weights
from langflow_jax.options import refuse_idle
from langflow_jax.parallel import randomness, sharding
from langflow_jax.parallel.batching import Runner, check_seed
from langflow_jax.sampling import healing
from langflow_jax.sampling.base import Sampler
from langflow_jax.sampling.prompts import Row, Template, draw_lengths

if TYPE_CHECKING:
    from langflow_jax.spec import ModelSpec

Templates = Callable[[Int[np.ndarray, " rows"]], Int[np.ndarray, "rows length"]]
"""For the numbers of some samples, their given tokens, with −1 where the model is to write."""

NEUTRAL = ("temperature", "nucleus", "noise", "warmth")
"""At 1 these change nothing, so every sampler takes them so, and one command serves them all."""


class Sampling(NamedTuple):
    """A sampler with its options, checked against a model."""

    sampler: Sampler
    steps: int
    """NFE: network calls for each sample."""
    length: int
    lengths: tuple[int, ...] = ()
    """Those to draw each sample's own from, for a model that was always shown where a row ends."""
    end_id: int = 0


class Trajectory(NamedTuple):
    """A sample at each network call, and then at the end."""

    tokens: Int[np.ndarray, "... frames length"]
    """A discrete model's state, with −1 where it is masked, or a continuous one's best guess."""
    latents: Float[np.ndarray, "... frames length dimension"]
    """A continuous model's z. For a discrete one, the last axis is empty."""


def choose(
    spec: ModelSpec,
    sampler: str | Sampler | None = None,
    steps: int | None = None,
    length: int | None = None,
    **options: Any,
) -> Sampling:
    """Checks a request against the model, and fills in its defaults."""
    name, longest, samplers = spec.objective.name, spec.vocabulary.length, spec.samplers()
    limits.check_count("The number of steps", steps, limits.STEPS)
    length = longest if length is None else length
    limits.check_count("The length", length, limits.LENGTH)
    spec.check_length(length)
    require(
        length <= longest or spec.objective.left_to_right,
        f"{name} cannot write rows longer than the {longest} tokens it was trained on.",
    )
    if not isinstance(sampler, Sampler):
        require(samplers, f"{name} has no sampler. Register one, or list it in `samplers`.")
        sampler = sampler or next((x for x in samplers if samplers[x].suits(steps)), None)
        require(
            sampler in samplers,
            f"{name} has no sampler {sampler!r}; choose {', '.join(samplers)}, or name the file "
            "that registers it for this model with --plugin.",
        )
        sampler = samplers[str(sampler)]
    require(
        isinstance(spec.abstract, sampler.model_type),
        f"{sampler.name} samples from a {sampler.model_type.__name__}, which {name} has not.",
    )
    sampler = _with_options(sampler, options, spec)
    refuse_idle(changed_options(sampler), sampler.idle(spec.abstract))
    classes = spec.vocabulary.classes
    require(sampler.label in (None, *classes), f"The label must be one of {', '.join(classes)}.")
    lengths = () if spec.objective.left_to_right else spec.vocabulary.lengths
    return Sampling(
        sampler, sampler.nfe(spec.abstract, steps, length), length, lengths, spec.vocabulary.end_id
    )


def _with_options(sampler: Sampler, options: dict[str, Any], spec: ModelSpec) -> Sampler:
    own, typed = schema.fields(type(sampler)), {}
    for key, value in options.items():
        kind = own.get(key, float if key in NEUTRAL else None)
        if value is not None and schema.is_plain(kind):
            value = schema.convert(f"The option {key}", value, kind)
        if value is not None and key in own:
            typed[key] = value
        elif value is not None and not (key in NEUTRAL and value == 1):
            others = [x for x, y in spec.samplers().items() if key in schema.fields(type(y))]
            hint = f" Use --sampler {' or '.join(others)}." if others else ""
            raise UserError(
                f"{spec.objective.name}'s sampler {sampler.name} has no sampling option {key!r}; "
                f"it has {', '.join(own)}.{hint}"
            )
    return dataclasses.replace(sampler, **typed)


def changed_options(sampler: Sampler) -> dict[str, Any]:
    """Those that are not at their defaults."""
    usual = {field.name: field.default for field in dataclasses.fields(sampler)}
    return {key: x for key, x in schema.to_dict(sampler).items() if x != usual[key]}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def sample_batch(
    spec: ModelSpec,
    sampling: Sampling,
    record: bool,
    seed: Int[Array, ""],
    weights: Weights,
    numbers: Int[Array, " batch"],
    tokens: Tokens,
    given: Positions | None,
) -> Tokens | tuple[Array, Array]:
    """The samples with these numbers, or if `record` their trajectories."""
    (sampler, steps, *_), labels = sampling, None
    if sampler.label is not None:
        labels = jnp.full(len(numbers), spec.vocabulary.classes.index(sampler.label))
    batch = Batch(tokens, None, randomness.sample_keys(seed, numbers), given)
    real = draw_lengths(batch, sampling.lengths) if sampling.lengths else None
    model = spec.bind(spec.for_inference(weights), labels, sampler.guidance, given, real)

    def ended(rows: Tokens) -> Tokens:
        if real is None:
            return rows
        text = jnp.arange(rows.shape[1]) < real.sum(1, keepdims=True) - 1
        return batch.keep_given(jnp.where(text, rows, sampling.end_id))

    if not record:
        return sharding.replicate(ended(sampler(model, batch, steps)))

    count, frames = jax.new_ref(jnp.int32(0)), jnp.arange(steps + 1)
    states = jax.new_ref(jnp.zeros((steps + 1, *tokens.shape), tokens.dtype))
    path = jax.new_ref(jnp.zeros((steps + 1, *tokens.shape, model.latent_width), jnp.float32))

    def watch(tokens: Tokens, latents: Array | None = None) -> None:
        frame = jnp.minimum(count[...], steps - 1)
        states[frame], count[...] = tokens, frame + 1
        if latents is not None:
            path[frame] = latents

    # A sampler that finishes early stays at its end.
    final = ended(sampler(model, batch, steps, watch))
    shown = jnp.where(frames[:, None, None] < count[...], states[...], final)
    latents = path[...][jnp.minimum(frames, count[...] - 1)]
    return sharding.replicate((shown.swapaxes(0, 1), latents.swapaxes(0, 1)))


def check_number(count: int) -> None:
    require(
        isinstance(count, int | np.integer) and count > 0,
        f"The number of samples must be a positive whole number, not {count!r}.",
    )
    limits.check_count("The number of samples", count, limits.SAMPLES)


def templates_of(
    prompts: Sequence[Template],
    each: int,
    runner: Runner[ModelSpec],
    sampling: Sampling,
    seed: int,
    tokenizer: Tokenizer | None,
) -> Templates | None:
    """For `each` samples of one prompt after another. None if nothing is given."""

    def templates(numbers: np.ndarray) -> np.ndarray:
        chosen = [prompts[number // each] for number in numbers]
        rows = np.full((len(chosen), sampling.length), -1, np.int32)
        for row, (ids, _) in zip(rows, chosen, strict=True):
            row[: len(ids)] = ids
        if any(openings := [x.openings for x in chosen]) and (
            order := healing.alphabetical(tokenizer)
        ):
            healing.heal(runner, sampling.sampler, seed, order, numbers, rows, openings)
        return rows

    return templates if any((x.ids >= 0).any() for x in prompts) else None


def _batches(
    runner: Runner[ModelSpec],
    count: int,
    sampling: Sampling,
    seed: int,
    templates: Templates | None,
    record: bool,
) -> Iterator[Any]:
    check_number(count)
    size, model = runner.spec.vocabulary.size, runner.spec.abstract
    given = np.array(-1)

    def inputs(numbers: np.ndarray) -> tuple:
        nonlocal given
        given = templates(numbers) if templates else np.full((len(numbers), sampling.length), -1)
        return np.uint32(numbers), np.int32(given.clip(0)), given >= 0 if templates else None

    function = functools.partial(sample_batch, runner.spec, sampling, record, check_seed(seed))
    guided = {"guide", "guidance"} & set(changed_options(sampling.sampler))
    steered = guided or (templates and not model.reads_given)
    at_once = runner.rows_at_once(count, sampling.length, "steering" if steered else "sampling")
    with runner.bar(count, "sample") as bar:
        for batch in runner.batches(function, inputs, range(count), at_once):
            rows = batch[0][:, -1] if record else batch
            require(
                ((rows >= 0) & (rows < size) & (rows != model.mask_id)).all()
                and ((rows == given) | (given < 0)).all(),
                f"The sampler {sampling.sampler.name} has left a mask, reached a value that is not "
                "finite, written an id outside the vocabulary, or changed a given token.",
            )
            bar.update(len(rows))
            yield batch


def samples(
    runner: Runner[ModelSpec],
    count: int,
    sampling: Sampling,
    seed: int = 0,
    templates: Templates | None = None,
) -> Iterator[Int[np.ndarray, "batch length"]]:
    """Yields batches of samples, `count` in all."""
    return _batches(runner, count, sampling, seed, templates, False)


def trajectories(
    runner: Runner[ModelSpec],
    count: int,
    sampling: Sampling,
    seed: int = 0,
    templates: Templates | None = None,
) -> Trajectory:
    """Those of the same samples."""
    batches = _batches(runner, count, sampling, seed, templates, True)
    return Trajectory(*map(np.concatenate, zip(*batches, strict=True)))


def show(row: Row, tokenizer: Tokenizer | None) -> str:
    """A sample's text, or its ids where there is no tokenizer."""
    if tokenizer is None:
        return " ".join(map(str, row))
    # The published DUO has one state beyond its tokenizer, which is padding.
    return tokenizer.decode(row[row < tokenizer.vocab_size])
