import numpy as np
import pytest

from langflow_jax.data import DataConfig, load_rows, open_corpus, open_evaluation, rows_from_array
from langflow_jax.data.packing import Stream, pack
from langflow_jax.data.tokenizer import Bytes
from langflow_jax.errors import UserError


@pytest.mark.parametrize("packing", ["wrapped", "unwrapped", "padded"])
@pytest.mark.parametrize("length", [7, 40])
def test_bytes_and_dropped_tokens_add_up(write, lines, packing, length):
    """With the bytes tokenizer, every position that is not special is exactly one byte."""
    rows = open_evaluation(write("a.jsonl", lines), Bytes(), length, 257, packing=packing)
    tokens, mask = rows.read(np.arange(len(rows)))
    positions = tokens.size if mask is None else mask.sum()
    assert rows.bytes_per_token * positions == pytest.approx((tokens < 256).sum())
    stream = sum(len(line.encode()) + (packing != "padded") for line in lines)
    wrappers = 0 if packing == "unwrapped" else 2 * len(rows)
    assert rows.protocol["dropped_tokens"] == stream - (positions - wrappers)


@pytest.mark.parametrize("packing", ["wrapped", "padded"])
def test_saved_rows_are_the_same(write, lines, tmp_path, bucket, packing):
    rows = open_corpus(DataConfig(path=write("a.txt", lines), packing=packing)).heldout
    indices = np.arange(len(rows))[::-1]
    for folder in (tmp_path / "rows", f"{bucket}/rows"):
        rows.save(folder)
        rows.save(folder)
        loaded = load_rows(folder)
        assert repr(loaded) == repr(rows)
        np.testing.assert_equal(loaded.read(indices), rows.read(indices))
        assert loaded.read(indices)[0].dtype == np.int32
        with pytest.raises(UserError, match="holds other rows"):
            rows_from_array([[1]]).save(folder)


@pytest.mark.parametrize("packing", ["wrapped", "padded"])
def test_rows_past_four_billion_tokens(tmp_path, packing):
    start = 1022 * 8_806_262  # nine billion, in a sparse file
    tokens = np.memmap(tmp_path / "sparse", "<u2", "w+", shape=start + 1022)
    tokens[start:] = np.arange(1022)
    ends = np.array([[start, start], [len(tokens), len(tokens)]])
    rows = pack(Stream(tokens, ends, False, "", {}), Bytes(), 1024, packing)
    last = np.array([len(rows) - 1], np.int32)
    assert rows.read(last)[0].tolist() == [[256, *range(1022), 256]]
    with pytest.raises(IndexError):
        rows.read(last + 1)


@pytest.mark.parametrize("name", ["tokens.npy", "mask.npy"])
def test_altered_rows_do_not_pass_under_the_old_identity(write, lines, tmp_path, name):
    open_corpus(DataConfig(path=write("a.txt", lines), packing="padded")).heldout.save(tmp_path)
    array = np.load(tmp_path / name)
    array[3, 5] = 0
    np.save(tmp_path / name, array)
    with pytest.raises(UserError, match="have changed"):
        load_rows(tmp_path)


def test_in_revision_1_npy_rows_set_length_and_vocabulary(tmp_path, tokens_of):
    array = np.arange(500).reshape(100, 5)
    array[97] = array[3]
    np.save(path := str(tmp_path / "rows.npy"), array)
    corpus = open_corpus(DataConfig(path=path, revision=1))
    assert (corpus.length, corpus.vocab_size, corpus.tokenizer) == (5, 500, None)
    np.testing.assert_array_equal(tokens_of(corpus.train), array[:95])
    np.testing.assert_array_equal(tokens_of(corpus.heldout), array[[95, 96, 98, 99]])
    np.testing.assert_array_equal(tokens_of(open_evaluation(path, None, 64, 500)), array)
    assert open_corpus(DataConfig(path=path, vocab_size=600)).vocab_size == 600
    np.save(other := str(tmp_path / "other.npy"), np.asfortranarray(array, ">u2"))
    assert open_corpus(DataConfig(path=other, revision=1)).fingerprint == corpus.fingerprint
    assert len(open_corpus(DataConfig(path=path, heldout_path=other)).train) == 100


def test_in_revision_1_rows_that_all_repeat_are_held_out_with_a_warning(tmp_path, caplog):
    np.save(path := str(tmp_path / "rows.npy"), np.ones((40, 4), int))
    assert (
        "also in training"
        in open_corpus(DataConfig(path=path, revision=1)).heldout.protocol["split"]
    )
    assert "training row too" in caplog.text


@pytest.mark.parametrize("mask", [[[1, 0, 1]], [[0, 0, 0]], [[1, 1]], [[2, 1, 1]]])
def test_bad_masks(mask):
    with pytest.raises(UserError, match=r"mask|padding"):
        rows_from_array([[1, 2, 3]], mask)
