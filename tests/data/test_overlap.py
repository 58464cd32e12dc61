"""The sketch of training text, against overlaps that are known by construction."""

import textwrap

import numpy as np
import pytest

from langflow_jax.data import Sketch, open_evaluation, overlap, rows_from_array
from langflow_jax.data.tokenizer import Bytes


def test_a_spans_hash_is_its_polynomial_wherever_it_stands():
    tokens = np.random.default_rng(0).integers(50_000, size=300)
    starts, ends = np.array([0, 7, 290]), np.array([5, 200, 300])
    expected = [
        sum((int(token) + 1) * overlap._BASE ** (j + 2) for j, token in enumerate(tokens[a:b]))
        for a, b in zip(starts, ends, strict=True)
    ]
    assert overlap.span_hashes(tokens, starts, ends).tolist() == [x % 2**64 for x in expected]


@pytest.mark.parametrize("size", [1 << 19, 2000])
@pytest.mark.parametrize("shared", [0, 30, 100])
def test_the_share_of_copied_rows_is_measured(monkeypatch, tmp_path, size, shared):
    monkeypatch.setattr(overlap, "SIZE", size)
    tokens = np.random.default_rng(0).integers(9000, size=(500, 64))
    Sketch.of(rows_from_array(tokens[:400]), None, 9000).save(tmp_path / "sketch")
    sketch, rows = Sketch.load(tmp_path / "sketch"), rows_from_array(tokens[400 - shared :][:100])
    assert len(sketch.hashes) <= 1.1 * size
    assert not sketch.chance.any()
    assert sketch.overlap(rows, None) == pytest.approx(shared / 100, abs=0.07 * (size == 2000))


def test_text_is_recognised_in_other_lines_rows_and_documents(write, lines):
    def rows(name, texts, length, **options):
        return open_evaluation(write(name, texts), Bytes(), length, 257, **options)

    sketch = Sketch.of(rows("a.jsonl", lines[:200], 16), Bytes(), 257)
    rewrapped = textwrap.wrap(" ".join(lines[50:150]), 30)
    assert sketch.overlap(rows("b.txt", rewrapped, 100, packing="unwrapped"), Bytes()) == 1
    assert sketch.overlap(rows("c.txt", lines[200:], 64), Bytes()) == 0
    both = sketch.joined(Sketch.of(rows("c.txt", lines[200:], 8), Bytes(), 257))
    assert both.overlap(rows("d.txt", lines[:150] + lines[250:], 64), Bytes()) > 0.99


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_short_lines_are_recognised_in_any_order(write, suffix):
    rng = np.random.default_rng(0)
    texts = [" ".join(map(str, rng.integers(10**4, 10**5, 5))) for _ in range(400)]
    train, some = (
        open_evaluation(write(name + suffix, x), Bytes(), 16, 257)
        for name, x in (("a", texts[:300]), ("b", rng.permutation(texts[200:])))
    )
    assert Sketch.of(train, Bytes(), 257).overlap(some, Bytes()) == pytest.approx(0.5, abs=0.02)


def test_finding_nothing_is_no_verdict_where_it_could_have_been_missed():
    tokens = np.random.default_rng(0).integers(9000, size=(20, 64))
    sketch = Sketch.of(rows_from_array(tokens[:10]), None, 9000)
    assert sketch.overlap(rows_from_array(tokens[:1, :5]), None) is None
    assert sketch.overlap(other := rows_from_array(tokens[10:]), None) == 0
    assert sketch.joined(None).overlap(other, None) is None


@pytest.mark.parametrize("copies", [2, 3])
def test_copied_files_are_not_taken_for_chance(copies):
    tokens = np.tile(np.random.default_rng(0).integers(9000, size=(50, 64)), (copies, 1))
    assert Sketch.of(rows_from_array(tokens), None, 9000).chance.max() < 0.02


def test_recurrence_within_training_predicts_that_of_fresh_rows():
    tokens = np.random.default_rng(0).geometric(0.5, size=(8000, 5))
    sketch = Sketch.of(rows_from_array(tokens[:4000]), None, 99)
    assert 0.5 < sketch.chance[1] < 0.9
    assert sketch.overlap(rows_from_array(tokens[4000:]), None) == pytest.approx(
        sketch.chance[1], abs=0.03
    )
