"""Sudoku puzzles with one solution, made as in S-FLM (arXiv 2605.11125)."""

import dataclasses
import functools
import random
from typing import Literal

from langflow_jax.errors import UserError, require
from langflow_jax.plugins import register
from langflow_jax.tasks.base import Task

CLUES = {4: (4, 6), 6: (10, 14), 9: (24, 30)}
"""For each size: the fewest clues that removing cells reaches in good time, and the default."""
ATTEMPTS = 1000


@functools.cache
def _units(size: int) -> list[tuple[int, int, int]]:
    """For each cell, the numbers of its row, its column and its box, counted together."""
    high = int(size**0.5)
    cells = (divmod(cell, size) for cell in range(size * size))
    return [(r, size + c, 2 * size + r // high * high + c // (size // high)) for r, c in cells]


class Grid:
    """Cells that hold a digit d as the bit 1 << d, or else 0, and the digits in each unit."""

    def __init__(self, size: int) -> None:
        self.size, self.units, self.digits = size, _units(size), (2 << size) - 2
        self.cells, self.taken = [0] * size**2, [0] * (3 * size)

    def toggle(self, cell: int, bit: int) -> None:
        """Writes the digit, or erases it."""
        self.cells[cell] ^= bit
        for unit in self.units[cell]:
            self.taken[unit] ^= bit

    def completion(self, rng: random.Random | None, without: tuple = (-1, 0)) -> list[int] | None:
        """A solution, by backtracking from the tightest cell. `without` bars a cell one digit."""
        taken, best, options, fewest = self.taken, -1, 0, self.size + 1
        for cell, bit in enumerate(self.cells):
            if not bit:
                row, column, box = self.units[cell]
                free = self.digits & ~(taken[row] | taken[column] | taken[box])
                free &= ~without[1] if cell == without[0] else free
                if (count := free.bit_count()) < fewest:
                    best, options, fewest = cell, free, count
                    if count < 2:
                        break
        if best < 0:
            return list(self.cells)
        bits = [1 << digit for digit in range(1, self.size + 1) if options >> digit & 1]
        for bit in rng.sample(bits, len(bits)) if rng else bits:
            self.toggle(best, bit)
            found = self.completion(rng, without)
            self.toggle(best, bit)
            if found:
                return found
        return None

    def __str__(self) -> str:
        text = "".join(str(max(bit.bit_length() - 1, 0)) for bit in self.cells)
        return "|".join(text[start : start + self.size] for start in range(0, len(text), self.size))


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Task):
    """A grid's rows, with 0 for a blank, as in `1004|0010|0300|4003` → `1234|3412|2341|4123`."""

    name = "sudoku"

    train: int = 48_000
    test: int = 2000
    size: Literal[4, 6, 9] = 9
    """Cells on a side."""
    clues: int = 0
    """Cells that are filled in. 0 takes 6, 14 or 30, by the size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        fewest, most = CLUES[self.size][0], self.size**2 - 1
        require(
            not self.clues or fewest <= self.clues <= most,
            f"sudoku.clues must be from {fewest} to {most} at size={self.size}.",
        )

    def draw(self, rng: random.Random) -> tuple[str, str]:
        """Fills a grid, and erases cells for as long as the solution stays unique."""
        for _ in range(ATTEMPTS):
            grid, left = Grid(self.size), self.size**2
            for cell, bit in enumerate(bits := grid.completion(rng) or []):
                grid.toggle(cell, bit)
            solution = str(grid)
            for cell in rng.sample(range(left), left):
                grid.toggle(cell, bits[cell])
                if grid.completion(None, (cell, bits[cell])):
                    grid.toggle(cell, bits[cell])
                elif (left := left - 1) == (self.clues or CLUES[self.size][1]):
                    return str(grid), solution
        raise UserError(f"No puzzle with {self.clues} clues was found. Raise sudoku.clues.")
