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


@pytest.mark.parametrize("mask", [[[1, 0, 1]], [[0, 0, 0]], [[1, 1]], [[2, 1, 1]]])
def test_bad_masks(mask):
    with pytest.raises(UserError, match=r"mask|padding"):
        rows_from_array([[1, 2, 3]], mask)
