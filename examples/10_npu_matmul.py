"""Lesson 10: an int8 matrix multiplication on the simulated NPU, one primitive at a time.

The NPU has no caches. Its units work on tiles in a scratchpad, and the schedule says which tiles are there when.
Print `kernel.assembly` in `measure` to watch the instructions change.
"""

import numpy as np

import tilewright as tw
from tilewright import te

M, K, N = 1024, 1024, 256
ROWS = 32  # Of C, in a tile.

A = te.placeholder((M, K), "int8", name="A")
B = te.placeholder((K, N), "int8", name="B")
k = te.reduce_axis((0, K), name="k")
C = te.compute((M, N), lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k), name="C")
s = tw.create_schedule(C.op)

rng = np.random.default_rng(0)
a, b = rng.integers(-128, 128, (M, K), np.int8), rng.integers(-128, 128, (K, N), np.int8)
expected = a.astype(np.float64) @ b.astype(np.float64)  # Exact, and far quicker than in integers.


def measure(step, cores=1):
    kernel, c = tw.build(s, [A, B, C], f"npu:cores={cores}"), np.zeros((M, N), np.int32)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, expected)
    capacity = kernel.cycles * cores * 32 * 32
    print(f"{step:<28}{kernel.cycles:>12,} simulated cycles{M * K * N / capacity:8.1%} of the arrays' capacity")


# Arguments lie in DRAM, which only copies can reach, so the plain schedule is refused.
try:
    tw.build(s, [A, B, C], "npu")
except tw.ScheduleError as error:
    print(f"{error}\n")

# The operands and the result get copies in the scratchpad. Each of these copies becomes transfers by DMA.
tile = s.cache_write(C, "scratchpad")
rows, weights = s.cache_read(A, "scratchpad", [tile]), s.cache_read(B, "scratchpad", [tile])

# They do not fit whole. Split the rows of C into four parts, for the cores that come later, and each part into tiles.
part, i = s[C].split(C.op.axis[0], nparts=4)
io, ii = s[C].split(i, ROWS)
for tensor in (tile, rows, weights):
    s[tensor].compute_at(s[C], io)

# Left as it is, the sum would go to the vector unit, at about a hundredth of the array's rate. The array holds 32x32
# weights and multiplies one row by them in each cycle; its intrinsic takes a tile of any size that fits.
s[tile].tensorize(tile.op.axis[0], tw.intrinsics.array_matmul(ROWS, N, K))
measure("DMA and tensorize")

# Every tile loads all of B again. Further out, it is loaded once for each part.
s[weights].compute_at(s[C], part)
measure("keep B on chip")

# The next tile's load must wait until the array has read this one, since both use the same bytes. With two places in
# turn, the load queue runs ahead.
s[rows].double_buffer()
measure("double_buffer the loads")

# Likewise, the array can start on the next tile while this one's sums are moved and stored.
s[tile].double_buffer()
measure("double_buffer the results")

# Give each part to a core. They share one DRAM, and that now sets the pace.
s[C].bind(part, te.thread_axis("core"))
measure("bind, on 2 cores", cores=2)
measure("bind, on 4 cores", cores=4)

print(f"\n{tw.lower(s, [A, B, C])}")
