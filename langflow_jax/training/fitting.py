"""Fits the training step into a device's memory, by choosing `train.accumulation`.

An estimate from the traced step proposes a number of parts, and the compiler's figure decides.
`plan` makes the same proposal for devices that are not here.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from langflow_jax import distributed
from langflow_jax.config import Config
from langflow_jax.errors import require
from langflow_jax.nn import attention, selfcheck
from langflow_jax.objectives.base import Metrics
from langflow_jax.parallel import memory
from langflow_jax.spec import ModelSpec
from langflow_jax.training import block_check, footprint
from langflow_jax.training.state import TrainState, abstract_state
from langflow_jax.training.step import seed_of, trace_step

log = logging.getLogger(__name__)


class Step(NamedTuple):
    """A compiled step. A batch of another shape is an error, and not a recompilation."""

    update: Callable[..., tuple[TrainState, Metrics]]
    """Called as `update(state, tokens, mask)`."""
    parts: int
    peak_bytes: int


def check_batch(config: Config, devices: int) -> None:
    """Every device must get the same whole number of rows in each part of a batch."""
    size, parts = config.train.batch_size, config.train.accumulation
    each = f" × train.accumulation={parts}" if parts else ""
    require(
        size % (multiple := devices * (parts or 1)) == 0,
        f"train.batch_size={size} is not divisible by {devices} device(s){each}. "
        f"Use a multiple of {multiple}.",
    )


def remedies(config: Config, rows: int) -> str:
    """For a step that does not fit with this many rows at once on a device."""
    if rows > 1:
        return "raise train.accumulation, or leave it unset"
    remat = "" if config.model.remat else "set model.remat, "
    return f"{remat}raise mesh.fsdp, or use more devices or shorter rows"


def fewest_parts(choices: list[int], free: int, working: Callable[[int], float]) -> int:
    """The first choice whose working memory is at most `free`, or else the last.

    That memory falls no faster than the parts grow, so most choices need not be tried.
    """
    parts = choices[0]
    while parts < choices[-1] and (needed := working(parts)) > free:
        enough = (more for more in choices if more * free >= parts * needed)
        parts = next(enough, choices[-1])
    return parts


class Candidates:
    """A config's step with each accumulation that it allows."""

    def __init__(
        self, spec: ModelSpec, config: Config, mesh: Mesh | AbstractMesh, padded: bool
    ) -> None:
        check_batch(config, mesh.size)
        self.spec, self.config, self.mesh, self.padded = spec, config, mesh, padded
        self.rows = config.train.batch_size // mesh.size
        divisors = [parts for parts in range(1, self.rows + 1) if self.rows % parts == 0]
        self.choices = [config.train.accumulation] if config.train.accumulation else divisors
        self.state = abstract_state(spec, config.optimizer, mesh)
        self.held = memory.bytes_per_device(self.state)
        self.traced = functools.cache(self._trace)

    def with_parts(self, parts: int) -> Config:
        train = dataclasses.replace(self.config.train, accumulation=parts)
        return dataclasses.replace(self.config, train=train)

    def _trace(self, parts: int) -> jax.stages.Traced:
        return trace_step(self.spec, self.with_parts(parts), self.mesh, self.padded)

    def estimate(self, parts: int) -> int:
        """The working memory on a device, beside the state that it holds."""
        return footprint.working_bytes(self.traced(parts).jaxpr.jaxpr, self.mesh)

    def propose(self, room: memory.Room) -> int:
        return fewest_parts(self.choices, room.budget - self.held, self.estimate)


def fit(config: Config, mesh: Mesh, spec: ModelSpec, padded: bool) -> Step:
    """The step, checked and compiled. It raises a `UserError` if the devices cannot hold it."""
    room, steps = memory.room(), Candidates(spec, config, mesh, padded)
    require(
        steps.held < room.capacity,
        f"The weights and the optimiser's state take {memory.show(steps.held)} on each device, "
        f"and JAX has {memory.show(room.capacity)}. Raise mesh.fsdp, use more devices, or shrink "
        "the model.",
    )
    with attention.recording() as uses:
        steps.traced(first := steps.propose(room))
    with distributed.together():
        selfcheck.check(uses)
        block_check.check(spec, padded)

    def working(parts: int) -> int:
        return memory.needed(steps.traced(parts)) - steps.held

    later = steps.choices[steps.choices.index(first) :]
    parts = fewest_parts(later, room.budget - steps.held, working)
    peak = steps.held + working(parts)
    taken = "more" if peak == room.capacity + 1 else memory.show(peak)
    summary = (
        f"With train.accumulation={parts}, a device takes {steps.rows // parts} row(s) at once. "
        f"JAX has {memory.show(room.capacity)} there, and the step needs {taken}"
    )
    remedy = remedies(config, steps.rows // parts)
    require(peak <= room.capacity, f"{summary}. To make it fit, {remedy}.")
    if distributed.is_first():
        log.info("%s.", summary)
    program, seed = steps.traced(parts).lower().compile(), seed_of(config)
    return Step(lambda state, *batch: program(state, seed, *batch), parts, peak)
