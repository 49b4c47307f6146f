"""Products of bytes, and a schedule that computes them with `int8_dot`."""

import numpy as np

import tilewright as tw
from tilewright import dtypes, te

SIGNS = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]


def byte_operands(m, k, n, left, right):
    """Random bytes, with rows and columns that hold only the ends of their range."""
    rng = np.random.default_rng([m, k, n])
    x, y = rng.integers(0, 256, (m, k)).astype(left), rng.integers(0, 256, (k, n)).astype(right)
    (x[0], x[1]), (y[:, 0], y[:, 1]) = dtypes.integer_range(left), dtypes.integer_range(right)
    return x, y


def byte_product(x, y):
    A, B, k = te.placeholder(x.shape, x.dtype, "A"), te.placeholder(y.shape, y.dtype, "B"), te.reduce_axis((0, len(y)))
    shape = len(x), y.shape[1]
    return [A, B, te.compute(shape, lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k))]


def tile_bytes(s, rows, columns, lanes, depth):
    """Schedule the product, which is the last stage of `s`."""
    stage = s.stages[-1]
    A, B = stage.op.inputs
    io, jo, ii, ji = stage.tile(*stage.op.axis, rows, columns)
    ko, ki = stage.split(stage.op.reduce_axis[0], depth)
    stage.reorder(io, jo, ko, ii, ji, ki)
    s.pack(B, stage)
    stage.tensorize(ii, tw.intrinsics.int8_dot(rows, columns, A.dtype, B.dtype, lanes, depth))
    return s
