"""Lesson 3: a convolution. With several stages, a schedule also says where each one is computed."""

import numpy as np

import tilewright as tw
from tilewright import te

SIZE, CHANNELS, FILTERS = 28, 32, 32

# Channels come last, so that the filters of one pixel fill a vector.
X = te.placeholder((SIZE, SIZE, CHANNELS), name="X")
W = te.placeholder((3, 3, CHANNELS, FILTERS), name="W")
bias = te.placeholder((FILTERS,), name="bias")

# Padding is a stage like any other. Without the condition, the read would be refused as out of bounds.
padded = te.compute(
    (SIZE + 2, SIZE + 2, CHANNELS),
    lambda y, x, c: te.if_then_else(te.all(y >= 1, y <= SIZE, x >= 1, x <= SIZE), X[y - 1, x - 1, c], 0),
    name="padded",
)

# The bias and the ReLU stand around the sum, so they are applied as each finished sum is stored.
dy, dx, c = te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx"), te.reduce_axis((0, CHANNELS), "c")
Y = te.compute(
    (SIZE, SIZE, FILTERS),
    lambda y, x, f: te.max(te.sum(padded[y + dy, x + dx, c] * W[dy, dx, c, f], axis=[dy, dx, c]) + bias[f], 0),
    name="Y",
)

rng = np.random.default_rng(0)
image, weights, offsets = (rng.standard_normal(tensor.shape, np.float32) for tensor in (X, W, bias))
windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(1, 1), (1, 1), (0, 0)]), (3, 3), axis=(0, 1))
expected = np.maximum(np.einsum("yxcij,ijcf->yxf", windows, weights) + offsets, 0)
s = tw.create_schedule(Y.op)


def measure(step):
    kernel, result = tw.build(s, [X, W, bias, Y]), np.zeros(Y.shape, np.float32)
    seconds = kernel.time(image, weights, offsets, result, seconds=0.1)
    np.testing.assert_allclose(result, expected, atol=1e-3)
    print(f"{step:<32}{seconds * 1e3:8.3f} ms")


measure("naive")

# The register tile of lesson 2, with pixels for rows and filters for columns. 6 does not divide 28, so the last
# tile of a row gets code of its own.
y, x, f = Y.op.axis
xo, fo, xi, fi = s[Y].tile(x, f, 6, 16)
s[Y].reorder(y, fo, xo, dy, dx, c, xi, fi)
s[Y].unroll(xi)
s[Y].vectorize(fi)
s[padded].vectorize(padded.op.axis[2])
measure("tiled, padding stored whole")

# So far the padded image is stored whole. Inlining stores none of it, but moves its condition into the hot loop.
s[padded].compute_inline()
measure("tiled, padding inlined")

# Between the two: for each row of Y, pad just the three rows that it reads.
s[padded].compute_at(s[Y], y)
measure("tiled, padding row by row")

s[Y].parallel(y)
measure("parallel")

print(f"\n{tw.lower(s, [X, W, bias, Y])}")
