"""An estimate of one H100's time for an optimised HLO module. No GPU has confirmed it.

Each kernel takes the longer of its arithmetic and its memory traffic, and then a launch.
Transfers between devices take no time.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from deviceless.hlo import Instruction, Shape

BYTES_A_SECOND, LAUNCH_SECONDS = 2.7e12, 4e-6
FLOPS_A_SECOND = {"bf16": 650e12, "tf32": 325e12, "f32": 50e12}
CAUTIOUS_ATTENTION = 350e12

NO_KERNEL = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|partition-id|add-dependency|opt-barrier"
    "|after-all|.*-done|all-.*|reduce-scatter.*|collective.*"
)
IN_PLACE, PARTIAL_READS = ("dynamic-update-slice", "scatter"), ("slice", "dynamic-slice", "gather")


@dataclasses.dataclass(frozen=True)
class Odds:
    """What the text of a program cannot tell."""

    trips: float = 4.5
    """Of a loop whose length depends on the data: the head's chunks that hold a masked token."""
    true_branch: float = 0.25
    """How often a condition holds: the share of self-conditioned steps."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    label: str
    launches: float
    traffic: int
    flops: int = 0
    precision: str = "bf16"
    attention: bool = False
    compiler_seconds: float = 0.0
    """XLA's own estimate, which it makes for fusions."""

    @property
    def seconds(self) -> float:
        return max(self.flops / FLOPS_A_SECOND[self.precision], self.traffic / BYTES_A_SECOND)

    @property
    def cautious_seconds(self) -> float:
        return max(
            self.seconds, self.compiler_seconds, self.attention * self.flops / CAUTIOUS_ATTENTION
        )


def seconds(kernels: list[Kernel], cautious: bool = False) -> float:
    return sum(
        x.launches * ((x.cautious_seconds if cautious else x.seconds) + LAUNCH_SECONDS)
        for x in kernels
    )


def kernels(computation: list[Instruction], odds: Odds, times: float = 1) -> Iterator[Kernel]:
    """Every kernel that a computation launches, with how often it does."""
    for instruction in computation:
        calls, operation = instruction.calls, instruction.operation
        if operation == "while":
            known = instruction.find(r'known_trip_count":\{"n":"(\d+)')
            yield from kernels(calls["body"], odds, times * float(known or odds.trips))
            if not known:
                yield from kernels(calls["condition"], odds, times * (odds.trips + 1))
        elif operation == "conditional":
            for role, branch in calls.items():
                true = role in ("true_computation", "branch 1")
                share = odds.true_branch if true else 1 - odds.true_branch
                yield from kernels(branch, odds, times * share)
        elif operation in ("call", "async-start"):
            yield from kernels(next(iter(calls.values())), odds, times)
        elif not NO_KERNEL.fullmatch(operation):
            yield _kernel(instruction, times)


def _bytes(shapes: list[Shape]) -> int:
    return sum(shape.bytes for shape in shapes)


def _large(shapes: list[Shape]) -> str:
    """The arrays that account for a kernel's traffic."""
    most = max((shape.bytes for shape in shapes), default=0)
    return " ".join([str(shape) for shape in shapes if 20 * shape.bytes > most][:4])


def _kernel(instruction: Instruction, times: float) -> Kernel:
    inputs, results = instruction.inputs, instruction.results
    target = instruction.find('custom_call_target="([^"]+)') or ""
    if "cublas" in target:
        results = results[:-1]  # the last is a workspace
    name = target or re.sub(r"[.\d]+$", "", instruction.name)
    label = f"{name} {_large(inputs)} → {_large(results)}"
    kernel = functools.partial(Kernel, label, times, _bytes(inputs + results))

    if "cublas" in target:
        axes = re.findall(r"\d+", instruction.find(r'lhs_contracting_dimensions":(\[.*?\])') or "")
        flops = 2 * results[0].size * math.prod(inputs[0].sizes[int(axis)] for axis in axes)
        rounded = inputs[0].dtype == "f32" and "HIGHEST" not in instruction.attributes
        return kernel(flops, "tf32" if rounded else inputs[0].dtype)
    if "fmha" in target:
        products = 5 if "Backward" in target else 2
        flops = 2 * products * results[0].size * results[0].sizes[2]
        return kernel(flops // (2 if '"CAUSAL"' in instruction.attributes else 1), attention=True)
    if instruction.operation == "fusion":
        # For Triton's fusions, the figure is a rank among tilings and not a time.
        own = 1e-6 * float(
            instruction.find(r'kind=k(?:Loop|Input).*"exec_time_us":([\d.e+-]+)') or 0
        )
        return Kernel(label, times, _traffic(instruction.calls["calls"]), compiler_seconds=own)
    return kernel()


def _traffic(fusion: list[Instruction]) -> int:
    """The bytes that a fusion reads and writes. Slices and updates touch only their own part."""
    uses = collections.defaultdict(list)
    for user in fusion:
        for position, operand in enumerate(user.operands):
            uses[operand].append((user, position))

    def size(x: Instruction) -> int:
        return sum(shape.size for shape in x.results)

    @functools.cache
    def needed(x: Instruction) -> int:
        """How many of x's elements are read."""
        total = 0 if uses[x] else size(x)
        for user, position in uses[x]:
            if user.operation in IN_PLACE and position == 0:
                continue
            partial = user.operation in PARTIAL_READS and position == 0
            elementwise = size(user) == size(x) and user.operation != "tuple"
            total += needed(user) if partial or elementwise else size(x)
        return min(total, size(x))

    def written(x: Instruction) -> int:
        if x.operation in ("tuple", "bitcast"):
            return sum(map(written, x.operands))
        if x.operation == "dynamic-update-slice":
            return _bytes(x.operands[1].results)
        return 2 * _bytes(x.operands[-1].results) if x.operation == "scatter" else _bytes(x.results)

    parameters = [x for x in fusion if x.operation == "parameter"]
    return sum(needed(x) * x.results[0].itemsize for x in parameters) + written(fusion[-1])
