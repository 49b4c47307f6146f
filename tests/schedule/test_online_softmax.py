"""`online_softmax`, against the softmax of a textbook in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import run
from tilewright import te

QUERIES, KEYS, DEPTH = 21, 45, 5


def attention(*, divides_first, peak_of=lambda score: score):
    S, bias, V = te.placeholder((QUERIES, KEYS)), te.placeholder((QUERIES, KEYS)), te.placeholder((KEYS, DEPTH))
    j, k, n = (te.reduce_axis((0, KEYS)) for _ in range(3))
    scores = te.compute(S.shape, lambda i, j: S[i, j] * 0.5 + bias[i, j])
    peak = te.compute((QUERIES,), lambda i: te.max(peak_of(scores[i, j]), axis=j))
    weights = te.compute(S.shape, lambda i, j: te.exp(scores[i, j] - peak[i]))
    total = te.compute((QUERIES,), lambda i: te.sum(weights[i, k], axis=k))
    if divides_first:
        shares = te.compute(S.shape, lambda i, j: weights[i, j] / total[i])
        return [S, bias, V], te.compute((QUERIES, DEPTH), lambda i, d: te.sum(shares[i, n] * V[n, d], axis=n))
    return [S, bias, V], te.compute((QUERIES, DEPTH), lambda i, d: te.sum(weights[i, n] * V[n, d], axis=n) / total[i])


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80,emulate=true"])
@pytest.mark.parametrize(("divides_first", "block"), [(True, 16), (False, 7), (False, 64)])
def test_any_mask_and_bias(divides_first, block, target):
    inputs, out = attention(divides_first=divides_first)
    s = tw.create_schedule(out.op)
    scan = s[s.online_softmax(out, block).scan]
    rows = out.op.axis[0]
    if target != "cpu":
        s[out].bind(rows, te.thread_axis("threadIdx.x"))
    scan.compute_at(s[out], rows)

    rng = np.random.default_rng(0)
    x, v = rng.standard_normal((QUERIES, KEYS), np.float32) * 40, rng.standard_normal((KEYS, DEPTH), np.float32)
    bias = np.where(rng.random(x.shape) < 0.5, -np.inf, np.float32(rng.random(x.shape)))
    bias[0, :40], bias[1], bias[2, 30] = -np.inf, -np.inf, np.nan  # Whole blocks masked, a whole row, and a NaN.
    scores = x * 0.5 + bias.astype(np.float64)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(1, keepdims=True))
    [found] = run(dict(zip(inputs, (x, bias, v))), [out], s, target)
    np.testing.assert_allclose(found, weights @ v / weights.sum(1, keepdims=True), atol=2e-5)


def test_the_peak_must_be_that_of_the_scores():
    _, out = attention(divides_first=False, peak_of=te.abs)
    with pytest.raises(tw.ScheduleError, match=r"peak is a te\.max of that very score"):
        tw.create_schedule(out.op).online_softmax(out, 16)
