"""Draws any number of samples from any objective. Sample i depends only on the seed and i."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from langflow_jax import limits, randomness, sharding
from langflow_jax.data import Tokenizer
from langflow_jax.errors import require
from langflow_jax.evaluation.runner import Runner, check_seed
from langflow_jax.objectives.base import Given, Sampling, Tokens, Watch
from langflow_jax.objectives.blueprint import Blueprint, Weights

Row = Int[np.ndarray, " length"]


def choose(
    blueprint: Blueprint,
    sampler: str | None = None,
    steps: int | None = None,
    length: int | None = None,
    **options: Any,
) -> Sampling:
    """Checks a request against the objective, and fills in its defaults."""
    objective, longest = blueprint.objective, blueprint.alphabet.length
    sampler = sampler or objective.default_sampler(steps)
    require(
        sampler in objective.samplers,
        f"{objective.name} has no sampler {sampler!r}; choose {', '.join(objective.samplers)}.",
    )
    limits.check_count("The number of steps", steps, limits.STEPS)
    length = longest if length is None else length
    limits.check_count("The length", length, limits.LENGTH)
    require(
        length <= longest or objective.left_to_right,
        f"{objective.name} cannot write rows longer than the {longest} tokens it was trained on.",
    )
    unset = {field.name: field.default for field in dataclasses.fields(Sampling)}
    options = {name: x for name, x in options.items() if x not in (None, unset.get(name))}
    allowed = (*objective.sampling_options, "label", "guidance")
    for name in options:
        require(
            name in allowed,
            f"{objective.name} has no sampling option {name!r}; it has {', '.join(allowed)}, "
            "beside the arguments of `stream`.",
        )
    how = Sampling(sampler, objective.calls(sampler, steps, length), length, **options)
    classes = blueprint.alphabet.classes
    for valid, message in [
        (1e-6 <= how.temperature <= 1e6, "The temperature must be positive: from 1e-6 to 1e6."),
        (0 < how.nucleus <= 1, "The nucleus must be above 0 and at most 1."),
        (how.grid in ("", "ends", "midpoints"), "The grid must be ends or midpoints."),
        (
            (np.abs([how.guidance, how.warmth, how.noise]) <= 1e6).all(),
            "Guidance, warmth and noise must be finite, and at most 1e6.",
        ),
        (
            how.warmth == 1 or vars(objective).get("self_conditioning"),
            "Warmth needs a model with self-conditioning.",
        ),
        (how.noise >= 0, "The noise must not be negative."),
        (how.noise == 1 or sampler == "ancestral", "Only the sampler ancestral adds noise."),
        (how.guidance == 1 or how.label is not None, "Guidance needs a label to guide towards."),
        (how.label is None or classes, "This model was trained without labels; see data.label."),
        (how.label in (None, *classes), f"The label must be one of {', '.join(classes)}."),
    ]:
        require(valid, message)
    return how


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def sample_batch(
    blueprint: Blueprint,
    sampling: Sampling,
    watch: Watch | None,
    seed: Int[Array, ""],
    weights: Weights,
    numbers: Int[Array, " batch"],
    tokens: Tokens,
    known: Bool[Array, "batch length"],
) -> Tokens:
    """The samples with these numbers."""
    keys, labels = randomness.sample_keys(seed, numbers), None
    if sampling.label is not None:
        labels = jnp.full(len(numbers), blueprint.alphabet.classes.index(sampling.label))
    model = blueprint.bind(blueprint.for_inference(weights), labels, sampling.guidance)
    rows = blueprint.objective.sample(model, keys, sampling, Given(tokens, known), watch)
    return sharding.whole(rows)


def generate(
    runner: Runner,
    count: int,
    sampling: Sampling,
    seed: int = 0,
    template: Row | None = None,
    watch: Watch | None = None,
) -> Iterator[Int[np.ndarray, "batch length"]]:
    """Yields batches of samples, `count` in all. They keep the ids ≥ 0 of `template`."""
    require(
        isinstance(count, int | np.integer) and count > 0,
        f"The number of samples must be a positive whole number, not {count!r}.",
    )
    limits.check_count("The number of samples", count, limits.SAMPLES)
    given = np.full(sampling.length, -1, np.int32) if template is None else np.int32(template)

    sampling = dataclasses.replace(sampling, conditional=bool((given >= 0).any()))

    def inputs(numbers: np.ndarray) -> tuple:
        rows = np.tile(given, (len(numbers), 1))
        return np.uint32(numbers), np.maximum(rows, 0), rows >= 0

    function = functools.partial(sample_batch, runner.blueprint, sampling, watch, check_seed(seed))
    size = runner.rows_at_once(count, sampling.length, sampling)
    with runner.bar(count, "sample") as bar:
        for batch in runner.batches(function, inputs, range(count), size):
            bar.update(len(batch))
            yield batch


def trace(runner: Runner, sampling: Sampling, seed: int = 0) -> Int[np.ndarray, "frames length"]:
    """Sample 0 at each network call and at the end, with −1 where nothing is decided yet."""
    frames: dict[int, np.ndarray] = {}

    def keep(call: np.ndarray, row: np.ndarray) -> None:
        frames[int(call)] = np.array(row)

    def watch(call: Int[Array, ""], tokens: Tokens) -> None:
        jax.debug.callback(keep, call, sharding.whole(tokens)[0])

    (final,) = generate(runner, 1, sampling, seed, watch=watch)
    jax.effects_barrier()
    return np.stack([*(frames[call] for call in sorted(frames)), final[0]])


def show(row: Row, tokenizer: Tokenizer | None) -> str:
    """A sample's text, or its ids where there is no tokenizer."""
    if tokenizer is None:
        return " ".join(map(str, row))
    # The published DUO has one state beyond its tokenizer, which is padding.
    return tokenizer.decode(row[row < tokenizer.vocab_size])
