"""Lesson 12: a matrix multiplication on a GPU, from a thread for each result to the tensor cores.

It runs on the emulator, which checks results but says nothing of speed. On a GPU, pass "cuda" to see times as well.
"""

import sys

import numpy as np

import tilewright as tw
from tilewright import te

TARGET = sys.argv[1] if len(sys.argv) > 1 else "cuda:sm_80,emulate=true"
EMULATED = "emulate" in TARGET
N = 128 if EMULATED else 4096
TILE, DEPTH = 64, 32  # A block computes a square of C, from this many steps of the sum at a time.

A = te.placeholder((N, N), "float16", name="A")
B = te.placeholder((N, N), "float16", name="B")
k = te.reduce_axis((0, N), name="k")
C = te.compute((N, N), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), axis=k), name="C")

a, b = np.random.default_rng(0).random((2, N, N)).astype(np.float16)
expected = a.astype(np.float32) @ b.astype(np.float32)


def check(step, s):
    kernel, c = tw.build(s, [A, B, C], TARGET), np.zeros((N, N), np.float32)
    kernel(a, b, c)
    np.testing.assert_allclose(c, expected, rtol=1e-4)
    speed = "right, on the emulator" if EMULATED else f"{2e-12 * N**3 / kernel.time(a, b, c):.1f} TFLOP/s"
    print(f"{step:<24}{speed}")


def bind(stage, **axes):
    for name, axis in axes.items():
        stage.bind(axis, te.thread_axis(name.replace("_", "Idx.")))


def blocks(size):
    """A new schedule with a block for each square of C. It comes with the loops over a square's rows and columns."""
    s = tw.create_schedule(C.op)
    io, jo, rows, columns = s[C].tile(*C.op.axis, size, size)
    bind(s[C], block_y=io, block_x=jo)
    return s, rows, columns


def fetch(s, at, threads, pipelined):
    """In each iteration of `at`, a block's threads copy its tiles of A and B to shared memory between them."""
    for tensor in (A, B):
        tile = s[s.cache_read(tensor, "shared", [C])]
        tile.compute_at(s[C], at)
        rows, columns = tile.op.axis
        # Rows that lie an odd number of 16 bytes apart start in different banks.
        tile.storage_align(rows, 16, 8)
        # Neighbouring threads copy neighbouring vectors of 16 bytes, so a warp reads whole lines.
        rest, lanes = tile.split(tile.fuse(rows, columns), 8)
        rest, x = tile.split(rest, threads[0])
        rest, y = tile.split(rest, threads[1])
        bind(tile, thread_x=x, thread_y=y)
        tile.vectorize(lanes)
        if pipelined:
            tile.double_buffer()


# Each thread loads two numbers from global memory for every multiply-add.
s, rows, columns = blocks(16)
bind(s[C], thread_y=rows, thread_x=columns)
check("a thread for each sum", s)


def register_tiles(pipelined):
    s, rows, columns = blocks(TILE)
    # A thread has 4 by 4 sums in registers, so 8 loads feed 16 multiply-adds. Its columns are those of two virtual
    # threads, half a tile apart, so that the threads of a warp read neighbouring words.
    halves, columns = s[C].split(columns, nparts=2)
    down, across, rows, columns = s[C].tile(rows, columns, 4, 2)
    tiles, steps = s[C].split(k, DEPTH)
    s[C].reorder(halves, down, across, tiles, steps, rows, columns)
    s[C].bind(halves, te.thread_axis("vthread"))
    bind(s[C], thread_y=down, thread_x=across)
    s[C].unroll(rows)
    s[C].unroll(columns)
    fetch(s, tiles, (16, 16), pipelined)
    return s


# Each number now comes from global memory once for 64 uses. The compiler puts in the barriers.
check("shared tiles", register_tiles(pipelined=False))

# With two places for each tile, `cp.async` brings the next while the threads work on this one.
check("double buffers", register_tiles(pipelined=True))

# The tensor cores work for a whole warp. Its 32 lanes are threadIdx.x, and they hold a quarter of the block's sums.
s, rows, columns = blocks(TILE)
down, across, rows, columns = s[C].tile(rows, columns, 32, 32)
tiles, steps = s[C].split(k, DEPTH)
s[C].reorder(down, across, tiles, rows, columns, steps)
bind(s[C], thread_y=s[C].fuse(down, across))
s[C].tensorize(rows, tw.intrinsics.mma(32, 32, DEPTH))
fetch(s, tiles, (32, 4), pipelined=True)
check("tensor cores", s)

print(f"\n{tw.lower(s, [A, B, C])}")
