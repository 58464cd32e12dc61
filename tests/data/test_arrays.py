"""Ids that are tokenised already, as rows or as a stream."""

import collections

import numpy as np
import pytest

from langflow_jax.data import DataConfig, open_corpus, open_evaluation
from langflow_jax.errors import UserError


@pytest.fixture
def corpus_of(tmp_path):
    def corpus_of(array, **settings):
        np.save(path := str(tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"), array)
        return open_corpus(DataConfig(path=path, **settings))

    return corpus_of


@pytest.fixture
def counted(tokens_of):
    return lambda rows: collections.Counter(map(tuple, tokens_of(rows).tolist()))


def test_rows_set_length_and_vocabulary(corpus_of, counted, tmp_path, tokens_of):
    corpus = corpus_of(array := np.arange(500).reshape(100, 5))
    assert (corpus.length, corpus.vocab_size, corpus.tokenizer) == (5, 500, None)
    assert sorted(counted(corpus.train) + counted(corpus.heldout)) == list(map(tuple, array))
    assert corpus.heldout.protocol["split"] == f"held-out {len(corpus.heldout)}%"
    path = str(tmp_path / "0.npy")
    np.testing.assert_array_equal(tokens_of(open_evaluation(path, None, 64, 500)), array)
    assert corpus_of(array, vocab_size=600).vocab_size == 600
    assert corpus_of(np.asfortranarray(array, ">u2")).fingerprint == corpus.fingerprint
    assert len(corpus_of(array, heldout_path=path).train) == 100


@pytest.mark.parametrize("length", [8, 64])
def test_rows_that_recur_by_chance_are_held_out_without_bias(corpus_of, tokens_of, length):
    tokens = (np.random.default_rng(0).random((20_000, length)) < 1 / length).astype(int)
    heldout = tokens_of(corpus_of(tokens).heldout)
    assert len(heldout) == pytest.approx(1000, abs=150)
    assert (heldout.sum(1) == 0).mean() == pytest.approx((1 - 1 / length) ** length, abs=0.06)


def test_duplicates_of_long_rows_fall_on_one_side(corpus_of, counted):
    corpus = corpus_of(np.tile(np.random.default_rng(0).integers(99, size=(400, 64)), (3, 1)))
    assert not counted(corpus.train) & counted(corpus.heldout)


def test_adding_and_reordering_rows_moves_none(corpus_of, counted):
    rng = np.random.default_rng(0)
    rows = rng.integers(3, size=(3000, 6))
    small, large = corpus_of(rows[:1000]), corpus_of(rng.permutation(rows))
    assert counted(small.train) <= counted(large.train)
    assert counted(small.heldout) <= counted(large.heldout)


def test_a_stream_is_held_out_in_stretches_that_stay_as_it_grows(corpus_of, tokens_of):
    stream = np.random.default_rng(0).permutation(1 << 20)
    small, large = (corpus_of(x, length=32) for x in (stream[37 : 1 << 19], stream))
    train, heldout = (tokens_of(rows).ravel() for rows in (large.train, large.heldout))
    assert len(stream) - 64 < len(np.union1d(train, heldout)) == len(train) + len(heldout)
    assert np.isin(tokens_of(small.heldout), heldout).all()
    assert np.isin(tokens_of(small.train), train).all()
    assert (np.diff(np.argsort(stream)[heldout]) != 1).sum() < len(heldout) / 1024
    assert len(heldout) / len(stream) == pytest.approx(0.05, rel=1 / 3)


def test_binary_files_and_a_folder_of_them(corpus_of, write, tmp_path, tokens_of):
    ids = np.random.default_rng(0).integers(257, size=50_000)
    header = np.r_[20240520, 1, len(ids), [0] * 253].astype("<i4").tobytes()
    narrow, wide = ids.astype("<u2").tobytes(), write("wide.bin", ids.astype("<u4").tobytes())
    configs = [DataConfig(path=write("a.bin", narrow)), DataConfig(path=wide, format="uint32")]
    configs.append(DataConfig(path=write("llm.c.bin", header + narrow)))
    assert {open_corpus(x).fingerprint for x in configs} == {corpus_of(ids).fingerprint}
    with pytest.raises(UserError, match="format=uint32"):
        open_corpus(DataConfig(path=wide))
    with pytest.raises(UserError, match="format=uint8"):
        open_corpus(DataConfig(path=write("small.bin", (ids % 65).astype("u1").tobytes())))
    with pytest.raises(UserError, match="is compressed"):
        open_corpus(DataConfig(path=write("a.bin.gz", narrow)))

    for name, content in [("train.bin", narrow), ("val.bin", narrow[:256]), ("meta.pkl", b"")]:
        write(f"nano/{name}", content)
    corpus = open_corpus(DataConfig(path=str(tmp_path / "nano")), asked=["tokenizer"])
    assert (corpus.tokenizer.name, len(corpus.train)) == ("bytes", 50_000 // 64)
    np.testing.assert_array_equal(tokens_of(corpus.heldout).ravel(), ids[:128])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4)), "must be integers"),
        (np.arange(4), "too few for one row of 64"),
        (np.zeros((0, 4), int), r"shape \[rows, length\]"),
        (np.zeros((4, 4, 4), int), r"shape \[rows, length\]"),
        (np.array([[1, -100], [1, 2]]), "from -100"),
        (np.array([[1, 2**31 - 1], [1, 2]]), "limit of 2,097,152"),
        (np.array([[1, 2]]), "one row"),
        (np.array([[1], [1, 2]], object), "Cannot read"),
    ],
)
def test_bad_npy(corpus_of, array, message):
    with pytest.raises(UserError, match=message):
        corpus_of(array)
