"""Reads the text of an optimised HLO module."""

import dataclasses
import math
import re
from typing import NamedTuple

COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) \(")
INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>[\w.-]+) = (?P<results>.*?) (?P<operation>[a-z][a-z-]*)"
    r"\((?P<operands>.*?)\)(?P<attributes>,.*)?$"
)
ARRAY = re.compile(r"\b(pred|bf16|[fsuc]\d+)\[([\d,]*)\]")


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return int(re.sub(r"\D", "", self.dtype) or 8) // 8

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.sizes))}]"


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    operation: str
    results: list[Shape]
    operands: list["Instruction"]
    attributes: str
    calls: dict[str, list["Instruction"]]
    """The computations that it runs, by attribute. Each ends with its root."""

    @property
    def inputs(self) -> list[Shape]:
        return [shape for operand in self.operands for shape in operand.results]

    def find(self, pattern: str) -> str | None:
        """The pattern's first group, among the attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


def parse(text: str) -> list[Instruction]:
    """The entry computation. A module lists each computation before those that call it."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if header := COMPUTATION.match(line):
            current = computations[header["name"]] = []
            by_name: dict[str, Instruction] = {}
            root = None
            if header["entry"]:
                computations["entry"] = current
        elif computations and (found := INSTRUCTION.match(line)):
            by_name[found["name"]] = instruction = _instruction(found, by_name, computations)
            current.insert(len(current) - bool(root), instruction)
            root = instruction if found["root"] else root
    return computations["entry"]


def _instruction(
    found: re.Match, earlier: dict[str, Instruction], computations: dict[str, list[Instruction]]
) -> Instruction:
    attributes = found["attributes"] or ""
    called = dict(re.findall(r"(\w+)=%([\w.-]+)", attributes))
    if branches := re.search(r"branch_computations=\{(.*?)\}", attributes):
        called |= {f"branch {i}": name for i, name in enumerate(_names(branches[1]))}
    shapes = ARRAY.findall(found["results"])
    return Instruction(
        found["name"],
        found["operation"],
        [Shape(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in shapes],
        [earlier[name] for name in _names(found["operands"]) if name in earlier],
        attributes,
        {role: computations[name] for role, name in called.items() if name in computations},
    )


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)
