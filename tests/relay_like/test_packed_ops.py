"""The operators on packed weights, against NumPy. Whole numbers and scales that are powers of two make sums exact."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, whole_numbers
from tests.slices import seeds
from tilewright.relay_like import GraphBuilder, from_text, to_text

TARGETS = ["cpu", "cuda:sm_80,emulate=true", "npu"]


def random_matrix(rng, depth, columns, bits, group, dtype, zeros):
    """The operands, and the real numbers that they stand for."""
    least = -(1 << bits - 1) if dtype == "int8" else 0
    steps = rng.integers(least, least + (1 << bits), (depth, columns))
    weights = np.zeros((-(-depth * bits // 8), columns), np.int64)
    for k, row in enumerate(steps):
        weights[k * bits // 8] += row % (1 << bits) << k * bits % 8
    groups = np.arange(depth) // (group or depth)
    scales = np.float32(2.0 ** rng.integers(-3, 1, (groups[-1] + 1, columns)))
    zero = rng.integers(least, least + (1 << bits), scales.shape) * bool(zeros)
    operands = [weights.astype(dtype), scales, *([zero.astype(zeros)] if zeros else [])]
    return operands, (steps - zero[groups]) * scales[groups]


def check_product(target, rows, depth, columns, bits, group, dtype, zeros, real="float32"):
    rng = np.random.default_rng([depth, columns])
    operands, matrix = random_matrix(rng, depth, columns, bits, group, dtype, zeros)
    operands[1] = operands[1].astype(real)
    x, bias = whole_numbers(*rows, depth, dtype=real), whole_numbers(columns, dtype=real)
    b = GraphBuilder()
    y = b.packed_matmul(b.input("x", x.shape, real), *operands, bits=bits, group=group)
    graph = from_text(to_text(b.finish(b.relu(b.add(y, bias)))))
    assert_equal(tw.compile(graph, target, log=False)(x), np.maximum((x @ matrix).astype(real) + bias, 0))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "case",
    [
        ((1,), 64, 40, 8, None, "int8", None),
        ((2, 7), 77, 19, 4, 32, "uint8", "uint8"),
        ((), 96, 48, 4, 32, "int8", None, "float16"),
    ],
)
def test_products(target, case):
    check_product(target, *case)


@pytest.mark.parametrize("seed", seeds(3, 90))
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    rows, dtype = rng.integers(1, 9, rng.integers(3)).tolist(), str(rng.choice(["int8", "uint8"]))
    group, zeros = rng.choice([None, 1, 3, 16, 32, 500]), rng.choice([None, dtype, "float32"])
    check_product(TARGETS[seed % 3], rows, *rng.integers(1, 150, 2).tolist(), 2 << seed // 3 % 3, group, dtype, zeros)


@pytest.mark.parametrize(
    ("target", "axis", "bits", "group", "dtype", "zeros"),
    [
        ("cpu", 1, 4, 8, "int8", None),
        ("cpu", 0, 4, 8, "uint8", "uint8"),
        ("npu", 1, 8, None, "int8", None),
        (TARGETS[1], 0, 2, 16, "int8", "float32"),
    ],
)
def test_look_ups(target, axis, bits, group, dtype, zeros):
    operands, matrix = random_matrix(np.random.default_rng(0), 21, 10, bits, group, dtype, zeros)
    b = GraphBuilder()
    stored = [each if axis else each.T for each in operands]
    rows = b.packed_gather(b.input("ids", (2, 2), "int64"), *stored, length=21, bits=bits, group=group, axis=axis)
    model, ids = tw.compile(b.finish(rows), target, log=False), np.array([[9, 0], [-10, -1]])
    assert_equal(model(ids), np.float32(matrix.T[ids]))
    with pytest.raises(tw.TilewrightError, match="out of range"):
        model(ids + 1)


def test_operands_that_do_not_fit_are_refused():
    b = GraphBuilder()
    x, weights, scales = b.input("x", ("length", 9)), np.zeros((5, 3), np.int8), np.ones((2, 3), np.float32)
    assert b.packed_matmul(x, weights, scales, bits=4, group=8).shape == (x.shape[0], 3)
    with pytest.raises(tw.ModelError, match=r"the weights need shape \[9, 3\], not \[5, 3\]"):
        b.packed_matmul(x, weights, scales, group=8)
    with pytest.raises(tw.ModelError, match=r"the scales need shape \[1, 3\]"):
        b.packed_matmul(x, weights, scales, bits=4)
    with pytest.raises(tw.ModelError, match="bits is 3, not one of 2, 4, 8"):
        b.packed_matmul(x, weights, scales, bits=3)
