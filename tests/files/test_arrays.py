"""Whatever NumPy saves is read back as it was."""

import numpy as np
import pytest

from tilewright.files.arrays import read_arrays

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "plain": X,
    "by columns": np.asfortranarray(X),
    "big-endian": X.astype(">i2"),
    "scalar": np.array(True),
    "no rows": X[:0],
    "empty rows": X[:, :0],
    "raw": X.view("V2"),
}


def assert_same(found, expected):
    assert type(found) is np.ndarray
    assert found.flags.writeable
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", ARRAYS)
def test_one_array(tmp_path, name):
    np.save(tmp_path / "x.npy", ARRAYS[name])
    assert_same(read_arrays(tmp_path / "x.npy", "an input"), ARRAYS[name])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_by_name(tmp_path, save):
    save(tmp_path / "x.npz", **ARRAYS)
    found = read_arrays(tmp_path / "x.npz", "an input")
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert_same(found[name], array)
