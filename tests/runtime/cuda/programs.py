"""Small programs for the GPU, whose results are exact."""

import numpy as np

import tilewright as tw
from tests.small_models import WEIGHTS
from tilewright import te
from tilewright.relay_like import GraphBuilder


def two_layers():
    """A graph, an input and its output."""
    rng, b = np.random.default_rng(0), GraphBuilder()
    x, first, second = (rng.integers(-3, 4, shape).astype("float32") for shape in ((5, 24), (24, 40), (40, 7)))
    graph = b.finish({"y": b.matmul(b.relu(b.matmul(b.input("x", x.shape), first)), second)})
    return graph, x, np.maximum(x @ first, 0) @ second


def lookup():
    """The second of its kernels is the one that reads by index."""
    b = GraphBuilder()
    return b.finish({"y": b.gather(b.relu(b.input("table", WEIGHTS.shape)), b.input("rows", (2,), "int64"), axis=0)})


def scale(size, dtype="float32"):
    """The schedule and the arguments of y = x + x."""
    x = te.placeholder((size,), dtype, name="x")
    y = te.compute((size,), lambda i: x[i] + x[i], name="y")
    s = tw.create_schedule(y.op)
    block, thread = s[y].split(y.op.axis[0], 32)
    s[y].bind(block, te.thread_axis("blockIdx.x"))
    s[y].bind(thread, te.thread_axis("threadIdx.x"))
    return s, [x, y]


def tiled_product(size, depth):
    """One block, which keeps all of A in shared memory."""
    A, B = te.placeholder((size, depth), name="A"), te.placeholder((depth, size), name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = tw.create_schedule(C.op)
    shared = s.cache_read(A, "shared", [C])
    block, thread = s[C].split(s[C].fuse(*C.op.axis), size * size)
    s[C].bind(block, te.thread_axis("blockIdx.x"))
    s[C].bind(thread, te.thread_axis("threadIdx.x"))
    s[shared].compute_at(s[C], thread)
    _, lane = s[shared].split(s[shared].fuse(*shared.op.axis), size * size)
    s[shared].bind(lane, te.thread_axis("threadIdx.x"))
    return s, [A, B, C]
