"""Speed and memory of a config's training step, samplers and likelihood, on random tokens."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from langflow_jax.config import Config
from langflow_jax.errors import require
from langflow_jax.evaluation import likelihood
from langflow_jax.objectives.base import Scoring
from langflow_jax.parallel import memory, sharding
from langflow_jax.parallel.batching import Runner
from langflow_jax.planning.flops import step_flops
from langflow_jax.planning.plan import planned_spec
from langflow_jax.sampling import generate
from langflow_jax.spec import ModelSpec
from langflow_jax.training import fitting
from langflow_jax.training.state import initial_state

WORK = ("training", "sampling", "likelihood")
SAMPLING_CALLS, LIKELIHOOD_STEPS = 8, 2
"""Short loops. Time grows in proportion to either, and memory with neither."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """One compiled program, timed after a warm-up call."""

    work: str
    variant: str
    """The sampler or estimator."""
    rows: int
    steps: int
    """In one call: network calls of a sampler, or intervals or draws of an estimator."""
    seconds: float
    """For one call: the median, or for training the mean, since some steps do more than others."""
    tokens_per_second: float
    """Rows × length ÷ seconds."""
    peak_bytes: int
    """On one device: the program's arguments, results and working memory, by the compiler."""
    compile_seconds: float
    mflop_per_token: tuple[float, float] | None = None
    """Training's matrix products, without and with the work that only some steps or tokens do."""


def _time(call: Callable[[], Any], budget: float) -> list[float]:
    """Seconds for each of at least three calls, until the budget is spent."""
    jax.block_until_ready(call())
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return times


def _compile(lower: Callable[[], jax.stages.Lowered]) -> tuple[Any, dict[str, Any]]:
    start = time.perf_counter()
    program = lower().compile()
    return program, {
        "peak_bytes": memory.peak(program),
        "compile_seconds": time.perf_counter() - start,
    }


def random_rows(spec: ModelSpec, count: int) -> np.ndarray:
    vocabulary = spec.vocabulary
    rows = np.random.default_rng(0).integers(vocabulary.size, size=(count, vocabulary.length))
    return np.where(rows == vocabulary.mask_id, 0, rows).astype(np.int32)


def fitting_batch(config: Config) -> int:
    """The config's batch, or as many rows of it as make 32,768 tokens a device (1,024 on a CPU)."""
    tokens = 1024 if jax.default_backend() == "cpu" else 32768
    rows = max(tokens // config.data.length, 1) * jax.device_count()
    return min(config.train.batch_size, rows * (config.train.accumulation or 1))


def measure(config: Config, work: tuple[str, ...] = WORK, seconds: float = 3.0) -> Iterator[Timing]:
    """Times each program for about `seconds`, on batches of `train.batch_size` rows."""
    require(set(work) <= set(WORK), f"Unknown work {work}; choose from {', '.join(WORK)}.")
    mesh, spec = sharding.make_mesh(config.mesh), planned_spec(config)
    fitting.check_batch(config, mesh.size)
    rows = random_rows(spec, config.train.batch_size)
    known = spec.statistics(random_rows(spec, 256))

    def timing(work: str, variant: str, steps: int, took: float, **rest: Any) -> Timing:
        return Timing(work, variant, len(rows), steps, took, rows.size / took, **rest)

    with jax.set_mesh(mesh):
        state = initial_state(spec, config.optimizer, mesh, config.seed, known)
    tokens, numbers = sharding.put_rows((rows, np.arange(len(rows), dtype=np.uint32)), mesh)
    if "training" in work:
        start = time.perf_counter()
        step = fitting.fit(config, mesh, spec, padded=False)
        cost = {"peak_bytes": step.peak_bytes, "compile_seconds": time.perf_counter() - start}

        given = np.broadcast_to(np.arange(rows.shape[1]) < rows.shape[1] // 2, rows.shape)
        prompts = sharding.put_rows((None, given), mesh) if spec.vocabulary.paired else ()

        def update() -> Any:
            nonlocal state
            state, metrics = step.update(state, tokens, None, *prompts)
            return metrics

        flops = tuple(x / rows.size / 1e6 for x in step_flops(spec, config))
        took = statistics.mean(_time(update, seconds))
        yield timing("training", "step", 1, took, mflop_per_token=flops, **cost)

    runner = Runner(spec, state.ema_weights, mesh)
    del state
    programs = _samplers(runner, tokens, numbers) if "sampling" in work else []
    programs += _estimators(runner, tokens, numbers) if "likelihood" in work else []
    for kind, variant, steps, function, static, arguments in programs:
        with jax.set_mesh(mesh):
            program, cost = _compile(functools.partial(function.lower, *static, *arguments))
        took = statistics.median(_time(functools.partial(program, *arguments), seconds))
        yield timing(kind, variant, steps, took, **cost)


def _samplers(runner: Runner[ModelSpec], tokens: jax.Array, numbers: jax.Array) -> list[tuple]:
    spec, arguments = runner.spec, (np.uint32(0), runner.weights, numbers, tokens, None)
    chosen = {name: generate.choose(spec, name, SAMPLING_CALLS) for name in spec.samplers()}
    return [
        ("sampling", name, how.steps, generate.sample_batch, (spec, how, False), arguments)
        for name, how in chosen.items()
    ]


def _estimators(runner: Runner[ModelSpec], tokens: jax.Array, numbers: jax.Array) -> list[tuple]:
    """The default estimator, and the one that training logs."""
    spec, programs = runner.spec, []
    for number, (name, estimator) in enumerate(spec.objective.estimators.items()):
        if number == 0 or name == spec.monitor():
            steps = min(LIKELIHOOD_STEPS, estimator.steps)
            arguments = (
                Scoring(steps),
                np.uint32(0),
                runner.weights,
                tokens,
                None,
                numbers,
                numbers,
            )
            static = (spec, name)
            programs.append(("likelihood", name, steps, likelihood.score_batch, static, arguments))
    return programs
