"""Generated tasks: their answers are right by an independent rule, and their splits are apart."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest

from langflow_jax.errors import UserError
from langflow_jax.tasks import find_task

SMALL = ["reverse", "sort", "addition:digits=2", "star", "countdown:numbers=2", "sudoku:size=4"]


def drawn(name, count):
    task, rng = find_task(f"task:{name}"), random.Random(5)
    return [task.draw(rng) for _ in range(count)]


@pytest.mark.parametrize("name", SMALL)
def test_no_test_problem_is_trained_on_and_each_answer_passes(name):
    task = dataclasses.replace(find_task(f"task:{name}"), train=600, test=200)
    train, test = (list(task.pairs(split)) for split in ("train", "test"))
    held = {task.problem(prompt) for prompt, _ in test}
    assert (len(train), len(test), len(held)) == (600, 200, 200)
    assert held.isdisjoint(task.problem(prompt) for prompt, _ in train)
    assert test == list(dataclasses.replace(task, train=1).pairs("test"))
    for prompt, answer in test:
        assert task.solves(prompt, answer, answer)
        assert not any(task.solves(prompt, x, answer) for x in ("", answer[:-1], answer + "1", "é"))


def test_one_problem_in_other_words_is_the_same_problem():
    for name, a, b in [
        ("addition", "12+7", "7+12"),
        ("sort", "abb", "bab"),
        ("countdown", "3,4,5,12", "5,3,4,12"),
        ("star", "ab ac/ab", "ac ab/ac"),
    ]:
        task = find_task(f"task:{name}")
        assert task.problem(a) == task.problem(b) != task.problem(a[1:])


def test_strings_and_sums():
    assert all(list(b) == list(reversed(a)) for a, b in drawn("reverse", 50))
    assert all(list(b) == sorted(a) for a, b in drawn("sort", 50))
    assert {len(a) for a, _ in drawn("sort:shortest=2,longest=4", 50)} == {2, 3, 4}
    assert all(sum(map(int, a.split("+"))) == int(b) for a, b in drawn("addition:digits=9", 50))


def test_a_stars_answer_is_the_path_from_its_centre_to_the_goal():
    for prompt, path in drawn("star:arms=4,length=5", 50):
        edges, ends = prompt.split("/")
        parent = {b: a for a, b in edges.split()}
        assert len(parent) == 20 and collections.Counter(parent.values())[ends[0]] == 4
        walked = ends[1]
        while walked[0] in parent:
            walked = parent[walked[0]] + walked
        assert (walked, walked[0], len(walked)) == (path, ends[0], 6)


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("20/4=5,5+7=12", True),
        ("20/4=5,7+5=12", True),
        ("20/4=5,5+7=13", False),
        ("20-7=13,13-4=12", False),
        ("4+4=8,20-8=12", False),
        ("20/4=5,5+7=12,12*1=12", False),
        ("20/7=3,3*4=12", False),
        ("7+5=12", False),
        ("20/4=5", False),
        ("20/0=5,5+7=12", False),
        ("9" * 5000 + "+1=12", False),
    ],
    ids=lambda x: str(x)[:24],
)
def test_countdown_takes_any_valid_chain_and_no_other(response, right):
    assert find_task("task:countdown").solves("7,20,4,12", response, "") == right


def solutions(grid, high, wide):
    """By plain backtracking, cell after cell."""
    if not len(blanks := np.argwhere(grid == 0)):
        return [grid.copy()]
    found, (r, c) = [], blanks[0]
    box = grid[r - r % high :, c - c % wide :][:high, :wide]
    for digit in set(range(1, len(grid) + 1)) - {*grid[r], *grid[:, c], *box.ravel()}:
        grid[r, c] = digit
        found += solutions(grid, high, wide)
    grid[r, c] = 0
    return found


@pytest.mark.parametrize(
    ("size", "high", "clues", "count"), [(4, 2, 5, 30), (6, 2, 14, 8), (9, 3, 35, 2)]
)
def test_a_sudoku_has_its_clues_and_one_solution(size, high, clues, count):
    for pair in drawn(f"sudoku:size={size},clues={clues}", count):
        puzzle, answer = (np.array([list(map(int, x)) for x in y.split("|")]) for y in pair)
        assert (puzzle > 0).sum() == clues
        (only,) = solutions(puzzle, high, size // high)
        assert (only == answer).all()
        boxes = answer.reshape(size // high, high, high, size // high).swapaxes(1, 2)
        for unit in itertools.chain(answer, answer.T, boxes.reshape(size, size)):
            assert sorted(unit) == list(range(1, size + 1))


def test_a_task_gives_the_same_problems_in_every_release():
    firsts = [next(find_task(f"task:{x},test=1").pairs("test")) for x in SMALL if ":" in x]
    assert firsts == [
        ("49+97", "146"),
        ("50,98,48", "98-50=48"),
        ("0321|0200|0010|0002", "4321|1234|2413|3142"),
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sudokku", "Unknown task 'sudokku'"),
        ("sudoku:size=5", "choose from 4, 6, 9"),
        ("sudoku:clues=10", "from 24 to 80"),
        ("sudoku:clue=30", "no setting 'clue'; it has train, test, size, clues"),
        ("sort:longest=3,longest=4", "twice"),
        ("star:arms=9", "arms × length < nodes"),
        ("addition:digits=1", "only about 55 problems"),
        ("addition:test=0", "must be positive"),
    ],
)
def test_a_mistake_is_named(name, cause):
    with pytest.raises(UserError, match=cause):
        list(find_task(f"task:{name}").pairs("train"))
