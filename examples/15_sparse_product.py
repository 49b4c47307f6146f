"""Lesson 15: a sparse matrix times a dense one, where the data says how long each sum is."""

import numpy as np

import tilewright as tw
from tilewright import te

ROWS, DEPTH, COLUMNS = 1000, 800, 64
rng = np.random.default_rng(0)
matrix = rng.random((ROWS, DEPTH), np.float32) * (rng.random((ROWS, DEPTH)) < rng.random((ROWS, 1)) ** 4 / 8)
dense = rng.random((DEPTH, COLUMNS), np.float32)

# In the CSR format, the entries of row i are those from starts[i] up to starts[i + 1]. Their number is a symbol, so one
# kernel serves every matrix of this shape.
entries = te.var("entries")
starts = te.placeholder((ROWS + 1,), "int32", name="starts")
where = te.placeholder((entries,), "int32", name="where")
values = te.placeholder((entries,), name="values")
X = te.placeholder(dense.shape, name="X")


def element(i, j):
    k = te.reduce_axis((starts[i], starts[i + 1]), name="k")
    return te.sum(values[k] * X[where[k], j], axis=k)


Y = te.compute((ROWS, COLUMNS), element, name="Y")

rows, columns = matrix.nonzero()
arrays = [
    np.searchsorted(rows, range(ROWS + 1)).astype(np.int32),
    columns.astype(np.int32),
    matrix[rows, columns],
    dense,
]


def run(what, s):
    kernel, result = tw.build(s, [starts, where, values, X, Y], name="product"), np.empty(Y.shape, np.float32)
    kernel(*arrays, result)
    np.testing.assert_allclose(result, matrix @ dense, rtol=1e-4)
    print(f"{what}: {kernel.time(*arrays, result) * 1e3:.2f} ms")
    return kernel


# 1. As written, each element of Y goes through its row's entries by itself.
s = tw.create_schedule(Y.op)
run("as written", s)

# 2. The columns share the row's range, so they go inside it, and their sums stay in registers.
(i, j), [k] = Y.op.axis, Y.op.reduce_axis
s[Y].reorder(i, k, j)
s[Y].vectorize(j)
s[Y].parallel(i)
kernel = run("a row at a time", s)
print(kernel.loops)

# 3. Nothing is known of the indices beforehand, so each is checked as the kernel runs.
arrays[1][7] = DEPTH
try:
    kernel(*arrays, np.empty(Y.shape, np.float32))
except tw.ExecutionError as error:
    print(f"\nExecutionError: {error}")
