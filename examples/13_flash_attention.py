"""Lesson 13: flash attention, from attention as a textbook writes it."""

import numpy as np

import tilewright as tw
from tilewright import te

LENGTH, DEPTH = 512, 32
Q, K, V = (te.placeholder((LENGTH, DEPTH), name=name) for name in "QKV")


def over_keys(reducer, i, term):
    """Each query sees the keys up to its own. The range is a triangle, and the loops will skip the rest."""
    j = te.reduce_axis((0, i + 1), name="j")
    return reducer(term(j), axis=j)


d = te.reduce_axis((0, DEPTH), name="d")
scores = te.compute((LENGTH, LENGTH), lambda i, j: te.sum(Q[i, d] * K[j, d], axis=d) / DEPTH**0.5, name="scores")
peak = te.compute((LENGTH,), lambda i: over_keys(te.max, i, lambda j: scores[i, j]), name="peak")
weights = te.compute((LENGTH, LENGTH), lambda i, j: te.exp(scores[i, j] - peak[i]), name="weights")
total = te.compute((LENGTH,), lambda i: over_keys(te.sum, i, lambda j: weights[i, j]), name="total")
out = te.compute(Q.shape, lambda i, x: over_keys(te.sum, i, lambda j: weights[i, j] * V[j, x]) / total[i], name="out")

q, k, v = np.random.default_rng(0).standard_normal((3, LENGTH, DEPTH), np.float32)
exponentials = np.tril(np.exp(q @ k.T / DEPTH**0.5))
expected = exponentials @ v / exponentials.sum(axis=1, keepdims=True)


def check(s, target="cpu"):
    kernel, result = tw.build(s, [Q, K, V, out], target), np.empty_like(q)
    kernel(q, k, v, result)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    return kernel


def one_pass(block):
    """Each step of the scan takes a block of keys, and only that block's scores are computed for it."""
    s = tw.create_schedule(out.op)
    online = s.online_softmax(out, block)
    scan = s[online.scan]
    s[scores].compute_at(scan, scan.op.scan_axis)
    return s, online, scan


def register_tile(stage, rows, columns):
    """As in lesson 2."""
    _, _, row, column = stage.tile(rows, columns, 4, 16)
    stage.reorder(*stage.op.reduce_axis, row, column)
    stage.unroll(row)
    stage.vectorize(column)


# 1. As written, the scores and the weights are stored whole, and read three times.
print(f"as written: {check(tw.create_schedule(out.op)).time(q, k, v, np.empty_like(q)) * 1e3:.2f} ms")

# 2. In one pass. A task takes 32 queries through all the keys, and all that it stores fits the nearest cache.
s, online, scan = one_pass(block=64)
tasks, _ = s[out].split(out.op.axis[0], 32)
s[out].parallel(tasks)
scan.compute_at(s[out], tasks)
register_tile(s[scores], *scores.op.axis)
s[s.pack(K, scores)].compute_at(scan, scan.op.scan_axis)
register_tile(s[online.sums], *online.sums.op.axis[1:])
for tensor in (online.scores, online.weights, online.scale, out):
    s[tensor].vectorize(tensor.op.axis[-1])
for tensor in (online.peak, online.total):
    s[tensor].vectorize(s[tensor].split(tensor.op.reduce_axis[0], 16)[1])
print(f"in one pass: {check(s).time(q, k, v, np.empty_like(q)) * 1e3:.2f} ms")

# 3. On a GPU, here the emulator, a thread takes one query through the same steps.
s, online, scan = one_pass(block=8)
blocks, threads = s[out].split(out.op.axis[0], 64)
s[out].bind(blocks, te.thread_axis("blockIdx.x"))
s[out].bind(threads, te.thread_axis("threadIdx.x"))
scan.compute_at(s[out], threads)
print(f"\n{check(s, 'cuda:sm_80,emulate=true').loops}")
