"""Lesson 14: the selective scan of a Mamba layer, in which each step follows from the one before."""

import numpy as np

import tilewright as tw
from tilewright import te

STEPS, CHANNELS, STATES = 256, 192, 16
x, delta = (te.placeholder((STEPS, CHANNELS), name=name) for name in ("x", "delta"))
B, C = (te.placeholder((STEPS, STATES), name=name) for name in "BC")
A = te.placeholder((CHANNELS, STATES), name="A")


def taken_in(t, c, n):
    return delta[t, c] * x[t, c] * B[t, n]


# The placeholder stands for the result, so that the update can read the step before its own.
state = te.placeholder((STEPS, CHANNELS, STATES), name="state")
first = te.compute((1, CHANNELS, STATES), lambda _, c, n: taken_in(0, c, n), name="first")
update = te.compute(
    state.shape, lambda t, c, n: te.exp(delta[t, c] * A[c, n]) * state[t - 1, c, n] + taken_in(t, c, n), name="update"
)
h = te.scan(first, update, state, name="h")
k = te.reduce_axis((0, STATES), name="k")
y = te.compute((STEPS, CHANNELS), lambda t, c: te.sum(h[t, c, k] * C[t, k], axis=k), name="y")

tensors, rng = [x, delta, A, B, C], np.random.default_rng(0)
xs, deltas, a, bs, cs = arrays = [rng.random(tensor.shape, np.float32) for tensor in tensors]
a *= -1
hidden, expected = np.zeros((CHANNELS, STATES)), np.empty(y.shape)
for t in range(STEPS):
    hidden = np.exp(deltas[t, :, None] * a) * hidden + np.outer(deltas[t] * xs[t], bs[t])
    expected[t] = hidden @ cs[t]


def run(what, s):
    kernel, result = tw.build(s, [*tensors, y]), np.empty(y.shape, np.float32)
    kernel(*arrays, result)
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    print(f"{what}: {kernel.time(*arrays, result) * 1e3:.2f} ms")
    return kernel


# 1. As written, every step of h is stored, and then y reads them.
s = tw.create_schedule(y.op)
run("as written", s)

# 2. The update is scheduled as any stage is. It runs once for each step.
s[update].vectorize(update.op.axis[2])
s[y].vectorize(k)
run("in vectors", s)

# 3. Channels never mix, so a thread takes some of them through all steps. With h computed in y's loop over time and
# stored outside it, each iteration takes one new step, and memory for one is enough.
time, channel = y.op.axis
tasks, _ = s[y].split(channel, 32)
s[y].reorder(tasks, time)
s[y].parallel(tasks)
s[h].compute_at(s[y], time)
s[h].store_at(s[y], tasks)
s[first].compute_inline()
print(run("step by step", s).loops)

# tw.compile finds such a schedule by itself.
np.testing.assert_allclose(tw.compile([*tensors, y], log=False)(*arrays), expected, rtol=1e-4)
