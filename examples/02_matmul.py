"""Lesson 2: a matrix multiplication from naive to peak, one primitive at a time.

A single schedule is edited throughout, and timed after each edit. Some edits only prepare the next one.
Print `kernel.loops` in `measure` to watch the loops change.
"""

import numpy as np

import tilewright as tw
from tilewright import te

M = K = N = 384
LANES = 8  # The floats in a vector register: 4 with NEON, 8 with AVX2, 16 with AVX-512.

A = te.placeholder((M, K), name="A")
B = te.placeholder((K, N), name="B")
k = te.reduce_axis((0, K), name="k")
C = te.compute((M, N), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
s = tw.create_schedule(C.op)

rng = np.random.default_rng(0)
a, b = rng.random((M, K), np.float32), rng.random((K, N), np.float32)
expected = np.einsum("ik,kj->ij", a, b)  # Unlike a @ b, this leaves no BLAS threads spinning while we time.


def measure(step):
    kernel, c = tw.build(s, [A, B, C]), np.zeros((M, N), np.float32)
    seconds = kernel.time(a, b, c, seconds=0.1)
    np.testing.assert_allclose(c, expected, rtol=1e-4)
    print(f"{step:<28}{seconds * 1e3:9.2f} ms{2e-9 * M * K * N / seconds:9.1f} GFLOP/s")


# Each sum walks down a column of B, and each addition waits for the one before it.
measure("naive")

# Work on C in tiles of 6 rows by 2 vectors. Twelve vectors of sums, two of B and one of A fit in 16 registers.
io, jo, ii, ji = s[C].tile(*C.op.axis, 6, 2 * LANES)
measure("tile")

# With k outside the tile, one step of k updates all of the tile's sums, and those are independent of each other.
# With jo outermost, successive tiles reuse the same columns of B.
s[C].reorder(jo, io, k, ii, ji)
measure("reorder")

# A row of the tile is contiguous in B and in C, so it can be done in vectors.
s[C].vectorize(ji)
measure("vectorize")

# A loop cannot index registers. Unrolled, each row has registers of its own, and the rows share the loads of B.
s[C].unroll(ii)
measure("unroll the rows")

# Two steps of k per iteration halve the counting and branching.
ko, ki = s[C].split(k, factor=2)
s[C].unroll(ki)
measure("unroll k by 2")

# The columns that a tile reads lie a whole row of B apart. Copy them side by side, once for all the tiles below.
panel = s.cache_read(B, "global", [C])
s[panel].compute_at(s[C], jo)
s[panel].vectorize(panel.op.axis[1])
measure("copy a panel of B")

# Panels are independent. Each thread gets a buffer of its own for the copy.
s[C].parallel(jo)
measure("parallel")

print(f"\n{tw.lower(s, [A, B, C])}")
