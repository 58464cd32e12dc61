"""Which side a text falls on depends on that text alone, and the share is honoured."""

import itertools
import random
import textwrap

import pytest

from langflow_jax.data import DataConfig, open_corpus, prepare, splitting
from langflow_jax.data.splitting import HELDOUT, TRAIN, hold_out

WORDS = ["".join(random.Random(i).choices("etaoinshré", k=1 + i % 8)) for i in range(3000)]


def prose(rng, size, layout="paragraphs"):
    """About `size` characters, with line breaks as users' files have them."""
    paragraphs = []
    while size > 0:
        words = [rng.choice(WORDS) + "." * (rng.random() < 0.1) for _ in range(rng.randint(3, 99))]
        paragraphs.append(" ".join(words))
        size -= len(paragraphs[-1])
    if layout == "wrapped":
        return "\n\n".join(textwrap.fill(text) for text in paragraphs)
    text = ("\n" if layout == "paragraphs" else " ").join(paragraphs)
    return text.replace(".", "") if layout == "no stops" else text


def sides(documents, share=0.05, part=10**9):
    """The stretches of each split, when the documents arrive in parts of that size."""
    parts = (
        (text[start : start + part], start + part >= len(text))
        for text in documents
        for start in range(0, len(text), part)
    )
    found, open_text = {TRAIN: [], HELDOUT: []}, ""
    for split, text, last in hold_out(parts, share):
        open_text += text
        if last:
            found[split].append(open_text)
            open_text = ""
    return found


def size(texts):
    return sum(map(len, texts))


def mixed_corpus(rng, count):
    return [prose(rng, int(2 ** rng.uniform(4, 15))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_adding_removing_or_reordering_documents_moves_no_other_text(seed):
    rng = random.Random(seed)
    kept, removed, added = (mixed_corpus(rng, count) for count in (60, 30, 90))
    before = sides(kept + removed)
    after = sides(rng.sample(kept + added, len(kept + added)), part=rng.randint(50, 5000))
    for split in (TRAIN, HELDOUT):
        assert sorted(before[split] + sides(added)[split]) == sorted(
            after[split] + sides(removed)[split]
        )
    assert size(before[TRAIN]) + size(before[HELDOUT]) == size(kept + removed)


def test_copies_of_a_document_fall_on_one_side(lines):
    found = sides(lines * 2, 0.2)
    assert set(found[TRAIN]).isdisjoint(found[HELDOUT])
    assert found[TRAIN] == [line for line in lines * 2 if line in set(found[TRAIN])]


@pytest.mark.parametrize("layout", ["paragraphs", "wrapped", "one line", "no stops"])
def test_a_book_is_held_out_in_long_stretches_that_stay_as_it_grows(layout):
    book = prose(random.Random(0), 2_000_000, layout)
    found, shorter = sides([book]), sides([book[:700_000]])
    assert "".join(sorted(found[TRAIN] + found[HELDOUT], key=book.index)) == book
    assert size(found[HELDOUT]) / len(book) == pytest.approx(0.05, rel=1 / 3)
    assert min(map(len, found[HELDOUT][:-1])) >= 1024
    for split in (TRAIN, HELDOUT):
        assert all(map(str.startswith, found[split], shorter[split]))


@pytest.mark.parametrize("layout", ["paragraphs", "wrapped", "one line"])
def test_text_put_before_a_book_moves_only_what_is_near(layout):
    rng = random.Random(1)
    preface, book = prose(rng, 5000, layout), prose(rng, 500_000, layout)
    before, after = (set(sides([text], 0.2)[HELDOUT]) for text in (book, preface + book))
    assert max(map(book.index, before - after), default=0) < 30_000


def test_a_small_share_of_a_few_long_documents_is_honoured_and_labelled(write):
    rng = random.Random(2)
    novels = [prose(rng, 200_000) for _ in range(20)]
    config = DataConfig(heldout_share=0.01)
    splits = prepare([write("a.jsonl", novels)], config).manifest["splits"]
    share = splits[HELDOUT]["text_bytes"] / sum(len(text.encode()) for text in novels)
    assert 1 / 1.5 < share / 0.01 < 1.5
    assert splits[HELDOUT]["name"] == f"held-out {100 * share:.3g}%"


@pytest.mark.parametrize("seed", range(20))
def test_a_tiny_corpus_has_both_splits_and_never_holds_out_what_it_trained_on(seed):
    rng = random.Random(seed)
    documents = [prose(rng, 2600) for _ in range(8)]
    grown = [sides(documents[:count]) for count in range(2, 9)]
    for count, (old, new) in enumerate(itertools.pairwise(grown), 2):
        assert min(size(old[TRAIN]), size(old[HELDOUT])) >= splitting.TOO_LITTLE
        known = [text for text in new[HELDOUT] if any(text in x for x in documents[:count])]
        assert all(any(text in held for held in old[HELDOUT]) for text in known)


def test_plain_text_keeps_its_line_breaks_and_has_no_ends_but_the_stretches(write, documents_of):
    book = prose(random.Random(3), 200_000, "wrapped")
    prepared = prepare([write("book.txt", [book])], DataConfig())
    train, heldout = (documents_of(prepared, split) for split in (TRAIN, HELDOUT))
    assert "".join(sorted(train + heldout, key=book.index)) == book
    assert len(train) <= len(heldout) + 1 < 20


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("a.txt", "14b00e769be78fbf577de5b0f1450d0c"),
        ("b.jsonl", "2f9b547d2e41d90e0f33d6aa478e05cd"),
        (".", "aeaf7d629c96ff69c65fcda3d51e5750"),
    ],
)
def test_revision_1_gives_the_rows_of_the_first_release(write, lines, tmp_path, name, fingerprint):
    """That release computed these fingerprints, and its runs check them on resuming."""
    write("a.txt", lines)
    if name == "b.jsonl":
        write(name, [" ".join(lines[:250]), " ".join(lines[250:])])
    for other in ("README", "train.txt", "test.txt"):
        write(other, [other, '{"text": "<|endoftext|>"}'])
    assert open_corpus(DataConfig(path=str(tmp_path / name), revision=1)).fingerprint == fingerprint
