"""Lesson 4: reductions in vectors, across threads, and with a rule of your own."""

import numpy as np

import tilewright as tw
from tilewright import te

ROWS, COLUMNS = 37, 1003
A = te.placeholder((ROWS, COLUMNS), name="A")
a = np.random.default_rng(0).random(A.shape, np.float32)

# 1. In vectors. Each lane keeps a partial sum, and the lanes are added up at the end. That changes the order of
# the additions, and so the last bits of the result.
k = te.reduce_axis((0, COLUMNS), name="k")
sums = te.compute((ROWS,), lambda i: te.sum(A[i, k], axis=k), name="sums")
s = tw.create_schedule(sums.op)
ko, ki = s[sums].split(k, factor=16)
s[sums].vectorize(ki)

kernel, result = tw.build(s, [A, sums]), np.empty(ROWS, np.float32)
kernel(a, result)
np.testing.assert_allclose(result, a.sum(axis=1), rtol=1e-4)
print(kernel.loops)

# 2. Across threads. Threads cannot share one sum, and the schedule says so.
r = te.reduce_axis((0, ROWS), name="r")
total = te.compute((), lambda: te.sum(A[r, k], axis=[r, k]), name="total")
s = tw.create_schedule(total.op)
try:
    s[total].parallel(r)
except tw.ScheduleError as error:
    print(f"\nScheduleError: {error}")

# rfactor adds a stage with a partial sum for each r. There r is an ordinary axis, which threads can share.
partial = s.rfactor(total, r)
s[partial].parallel(partial.op.axis[0])

kernel, result = tw.build(s, [A, total]), np.empty((), np.float32)
kernel(a, result)
np.testing.assert_allclose(result, a.sum(), rtol=1e-4)
print(f"\n{kernel.loops}")


# 3. A rule of your own: argmax reduces (position, value) pairs. A schedule may combine them in any order, so a tie
# is settled by comparing positions, and not by which argument came first.
def better(x, y):
    x_wins = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
    return te.if_then_else(x_wins, x[0], y[0]), te.if_then_else(x_wins, x[1], y[1])


def worst(position_dtype, value_dtype):
    return te.max_value(position_dtype), te.min_value(value_dtype)


argmax = te.comm_reducer(better, worst, name="argmax")
where, peak = te.compute((ROWS,), lambda i: argmax((k.astype("int32"), A[i, k]), axis=k), name="best")
s = tw.create_schedule(where.op)
ko, ki = s[where].split(k, factor=8)
s[where].vectorize(ki)

tied = a.round(1)
positions, peaks = np.empty(ROWS, np.int32), np.empty(ROWS, np.float32)
tw.build(s, [A, where, peak])(tied, positions, peaks)
np.testing.assert_array_equal(positions, tied.argmax(axis=1))
np.testing.assert_array_equal(peaks, tied.max(axis=1))
print(f"\nThe first largest element of each row: {positions[:8]} ...")
