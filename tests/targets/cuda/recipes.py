"""The GPU schedules of TVM's classic tutorials. Each returns a schedule and its arguments."""

import tilewright as tw
from tilewright import te

BLOCK_X, BLOCK_Y, BLOCK_Z = (te.thread_axis(f"blockIdx.{axis}") for axis in "xyz")
THREAD_X, THREAD_Y, THREAD_Z = (te.thread_axis(f"threadIdx.{axis}") for axis in "xyz")
VTHREAD = te.thread_axis("vthread")


def bind(stage, *pairs):
    for axis, tag in pairs:
        stage.bind(axis, tag)


def vector_add(n, threads=64):
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute((n,), lambda i: A[i] + B[i], name="C")
    s = tw.create_schedule(C.op)
    bind(s[C], *zip(s[C].split(C.op.axis[0], factor=threads), (BLOCK_X, THREAD_X)))
    return s, [A, B, C]


def row_reduction(shape, dtype="float32", reducer=te.sum):
    A, k = te.placeholder(shape, dtype, name="A"), te.reduce_axis((0, shape[1]), name="k")
    B = te.compute(shape[:1], lambda i: reducer(A[i, k], axis=k), name="B")
    return tw.create_schedule(B.op), [A, B]


def matmul(m, n, k, left="float32", right=None, transposed=(False, False)):
    A = te.placeholder((k, m) if transposed[0] else (m, k), left, name="A")
    B = te.placeholder((n, k) if transposed[1] else (k, n), right or left, name="B")
    r, dtype = te.reduce_axis((0, k), name="k"), "int32" if "int" in left else "float32"

    def element(i, j):
        a, b = A[r, i] if transposed[0] else A[i, r], B[j, r] if transposed[1] else B[r, j]
        return te.sum(a.astype(dtype) * b.astype(dtype), axis=r)

    C = te.compute((m, n), element, name="C")
    return tw.create_schedule(C.op), [A, B, C]


def fetch_together(stage, threads_y, threads_x, lanes):
    rest, vector = stage.split(stage.fuse(*stage.op.axis), factor=lanes)
    rest, x = stage.split(rest, factor=threads_x)
    bind(stage, (x, THREAD_X), (stage.split(rest, factor=threads_y)[1], THREAD_Y))
    stage.vectorize(vector)


def gemm(m, n, k, double_buffer=False):
    s, (A, B, C) = matmul(m, n, k)
    AA, BB = s.cache_read(A, "shared", [C]), s.cache_read(B, "shared", [C])
    AL, BL = s.cache_read(AA, "local", [C]), s.cache_read(BB, "local", [C])
    CC = s.cache_write(C, "local")
    (by, y), (bx, x) = (s[C].split(axis, factor=32) for axis in C.op.axis)
    (vy, y), (vx, x) = s[C].split(y, nparts=2), s[C].split(x, nparts=2)
    (ty, y), (tx, x) = s[C].split(y, nparts=8), s[C].split(x, nparts=4)
    s[C].reorder(by, bx, vy, vx, ty, tx, y, x)
    bind(s[C], (by, BLOCK_Y), (bx, BLOCK_X), (vy, VTHREAD), (vx, VTHREAD), (ty, THREAD_Y), (tx, THREAD_X))
    s[CC].compute_at(s[C], tx)
    ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=8)
    s[CC].reorder(ko, ki, *s[CC].op.axis)
    for shared, local in ((AA, AL), (BB, BL)):
        s[shared].compute_at(s[CC], ko)
        s[local].compute_at(s[CC], ki)
        s[shared].storage_align(s[shared].op.axis[0], 8, 4)
        fetch_together(s[shared], 8, 4, 4)
        if double_buffer:
            s[shared].double_buffer()
    return s, [A, B, C]


def convolution(size, channels, filters, batch):
    """3 by 3 and padded, with the batch last."""
    A, W = te.placeholder((size, size, channels, batch), name="A"), te.placeholder((3, 3, channels, filters), name="W")
    padded = te.compute(
        (size + 2, size + 2, channels, batch),
        lambda y, x, c, n: te.if_then_else(te.all(y >= 1, y <= size, x >= 1, x <= size), A[y - 1, x - 1, c, n], 0.0),
        name="padded",
    )
    ry, rx, rc = te.reduce_axis((0, 3), "ry"), te.reduce_axis((0, 3), "rx"), te.reduce_axis((0, channels), "rc")
    B = te.compute(
        (size, size, filters, batch),
        lambda y, x, f, n: te.sum(padded[y + ry, x + rx, rc, n] * W[ry, rx, rc, f], axis=[ry, rx, rc]),
        name="B",
    )
    s = tw.create_schedule(B.op)
    s[padded].compute_inline()
    AA, WW = s.cache_read(padded, "shared", [B]), s.cache_read(W, "shared", [B])
    AL, WL = s.cache_read(AA, "local", [B]), s.cache_read(WW, "local", [B])
    BL = s.cache_write(B, "local")
    y, x, f, n = s[B].op.axis
    bz, (by, f), (bx, n) = s[B].fuse(y, x), s[B].split(f, factor=64), s[B].split(n, factor=64)
    (vy, f), (vx, n) = s[B].split(f, nparts=2), s[B].split(n, nparts=2)
    (ty, f), (tx, n) = s[B].split(f, nparts=8), s[B].split(n, nparts=8)
    s[B].reorder(bz, by, bx, vy, vx, ty, tx, f, n)
    bind(s[B], (bz, BLOCK_Z), (by, BLOCK_Y), (bx, BLOCK_X), (vy, VTHREAD), (vx, VTHREAD))
    bind(s[B], (ty, THREAD_Y), (tx, THREAD_X))
    s[BL].compute_at(s[B], tx)
    rco, rci = s[BL].split(rc, factor=8)
    s[BL].reorder(rco, ry, rx, rci, *s[BL].op.axis[2:])
    for shared, local in ((AA, AL), (WW, WL)):
        s[shared].compute_at(s[BL], rx)
        s[local].compute_at(s[BL], rci)
        y, x, c, n = s[shared].op.axis
        (ty, c), (tx, n) = s[shared].split(c, nparts=8), s[shared].split(n, nparts=8)
        s[shared].reorder(ty, tx, y, x, c, n)
        bind(s[shared], (ty, THREAD_Y), (tx, THREAD_X))
        s[shared].vectorize(s[shared].split(n, factor=4)[1])
    return s, [A, W, B]


def on_tensor_cores(s, C, factors, depth, source="shared", write=None, pipelined=False):
    """A block has 2 by 2 warps, each with a tile of 16 by 16. `source` is where they read the `factors`."""
    tiles = [s.cache_read(factor, "shared", [C]) for factor in factors if source != "global"]
    summing = s[s.cache_write(C, write) if write else C]
    (by, y), (bx, x) = (s[C].split(axis, factor=32, tail="pad") for axis in s[C].leaf_iter_vars[:2])
    s[C].reorder(by, bx, y, x)
    bind(s[C], (by, BLOCK_Y), (bx, BLOCK_X))
    if write:
        summing.compute_at(s[C], bx)
        y, x = summing.op.axis
    wy, wx, y, x = summing.tile(y, x, 16, 16)
    ko, ki = summing.split(summing.leaf_iter_vars[-1], factor=depth)
    summing.reorder(wy, wx, ko, y, x, ki)
    summing.bind(summing.fuse(wy, wx), THREAD_Y)
    for tile in tiles:
        s[tile].compute_at(summing, ko)
        fetch_together(s[tile], 4, 32, 4)
        if source == "unaligned":
            s[tile].storage_align(s[tile].op.axis[-2], 2, 1)
        if pipelined:
            s[tile].double_buffer()
    summing.tensorize(y, tw.intrinsics.mma(16, 16, depth, *(factor.dtype for factor in factors)))
