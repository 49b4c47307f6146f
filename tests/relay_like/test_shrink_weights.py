import numpy as np
import pytest

import tilewright as tw
from tilewright import dtypes
from tilewright.relay_like import GraphBuilder

ROWS, WIDTH = 515, 130


def tied(table, count):
    b = GraphBuilder()
    rows = b.gather(table, b.input("tokens", (count,), "int64"), axis=0)
    return b.finish({"logits": b.matmul(rows, table.T)})


def table_in(dtype):
    table = np.random.default_rng(0).standard_normal((ROWS, WIDTH))
    table[3, :3] = 2**-24, -0.0, 60_000  # The first is a denormal of float16.
    return table.astype(dtypes.to_numpy(dtype)).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "count", "last", "itemsize"),
    [("float16", 1, 0, 2), ("bfloat16", 3, 0, 2), ("float16", 1, 0.1, 4), ("bfloat16", 9, 0, 4)],
)
def test_weights_take_16_bits_only_if_nothing_is_lost(dtype, count, last, itemsize):
    table, tokens = table_in(dtype), np.arange(ROWS - count, ROWS)
    table[-1, -1] = last
    model = tw.compile(tied(table, count), log=False)
    assert model.report.weight_bytes // table.size == itemsize
    exact = table[tokens].astype(np.float64) @ table.T
    assert (abs(model(tokens) - exact) <= 1e-6 * (abs(table[tokens]) @ abs(table.T))).all()


@pytest.mark.full
@pytest.mark.parametrize("options", [{"precision": "int16"}, {"precision": "bfloat16"}, {"weights": "int8"}])
def test_with_narrower_arithmetic(options):
    table, tokens = table_in("bfloat16").clip(-9, 9), np.arange(8)
    found, exact = tw.compile(tied(table, 8), log=False, **options)(tokens), table[tokens] @ table.T
    assert np.linalg.norm(found - exact) < 2e-2 * np.linalg.norm(exact)
