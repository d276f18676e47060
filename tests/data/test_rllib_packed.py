"""Packed columns are pickles, which must be read without being run."""

import base64
import json
import pickle
from pathlib import Path

import lz4.frame
import numpy as np
import pytest

import maskrl
from maskrl import safe_pickle
from maskrl.data.rllib_packed import RowUnpacker, unpack


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_values_come_back(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    for array in (grid, grid.T, grid.swapaxes(0, 1), grid.astype(">f4"), grid > 3, np.float32(2)):
        np.testing.assert_array_equal(unpack(packed(array, protocol)), array)
    steps = np.array([{"a": [1.0], "b": (2, None)}, {"a": [3.0], "b": "x"}], object)
    assert unpack(packed(steps, protocol)) == steps.tolist()


def test_rows_of_one_shape_are_sliced_out_correctly():
    rows = [np.zeros(4), np.arange(4.0), np.ones(4), np.arange(4), np.ones((2, 2))]
    unpacker = RowUnpacker()
    for row in rows:
        np.testing.assert_array_equal(unpacker(packed(row)), row, strict=True)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    line = {"type": "SampleBatch", "obs": packed(Touch()), "actions": [0], "dones": [True]}
    (tmp_path / "log.json").write_text(json.dumps(line))
    with pytest.raises(maskrl.DataError, match=r"log\.json.*line 1.*could run code"):
        maskrl.read_dataset(tmp_path / "log.json")
    assert not (tmp_path / "ran").exists()


def test_size_and_nesting_are_limited(monkeypatch):
    deep = wide = [0]
    for _ in range(40):
        deep = [deep]
    for _ in range(12):
        wide = [wide] * 10  # A small pickle of 10**12 numbers.
    with pytest.raises(maskrl.DataError, match="nested over 32"):
        unpack(packed(deep))
    with pytest.raises(maskrl.DataError, match="unpacks to over 1,024 MB"):
        unpack(packed(wide))
    monkeypatch.setattr(safe_pickle, "MOST_BYTES", 2**20)
    with pytest.raises(maskrl.DataError, match="unpacks to over 1 MB"):
        unpack(packed(np.zeros(2**18)))


def test_an_incomplete_value_is_refused():
    with pytest.raises(maskrl.DataError, match="damaged"):
        unpack(packed(np.arange(99))[:-16])
