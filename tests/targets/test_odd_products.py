"""Products and copies for which the usual register tile does not fit, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks.operator_cases import Draw
from tests.frontends.onnx_models import run_reference
from tests.kernels import RUNNABLE_TARGETS, assert_equal, run, whole_numbers
from tests.slices import seeds
from tilewright import te
from tilewright.relay_like import GraphBuilder


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize(("m", "k", "n"), [(37, 101, 2), (3, 9001, 3), (1, 611, 1203), (2, 1030, 700)])
def test_few_columns_or_few_rows(m, k, n, seed, decide_at_random):
    if seed:
        decide_at_random(seed)
    b, x, y = GraphBuilder(), whole_numbers(m, k), whole_numbers(k, n)
    graph = b.finish(b.matmul(b.input("x", x.shape), b.constant(y) if n < 8 else b.input("y", y.shape)))
    model = tw.compile(graph, RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)], threads=2, log=False)
    assert_equal(model.run({"x": x} | ({} if n < 8 else {"y": y}))[0], x @ y)


@pytest.mark.parametrize("seed", seeds(4, 120))
def test_any_transpose(seed):
    b, rng = GraphBuilder(), np.random.default_rng(seed)
    shape, order = rng.choice([2, 3, 9, 17, 35], 4).tolist(), rng.permutation(4).tolist()
    x = rng.standard_normal(shape, np.float32)
    graph = b.finish(b.transpose(b.input("x", shape), perm=tuple(order)))
    model = tw.compile(graph, RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)], threads=2, log=False)
    assert_equal(model.run({"x": x})[0], x.transpose(order))


def test_a_packed_cache_lies_in_the_order_of_the_loops():
    X = te.placeholder((6, 8))
    Y = te.compute((6, 8), lambda i, j: X[i, j] * 2)
    s, x = tw.create_schedule(Y.op), whole_numbers(6, 8)
    outer, inner = s[Y].split(Y.op.axis[1], 2)
    s[Y].reorder(outer, Y.op.axis[0], inner)
    assert s.cache_write(Y, "global", packed=True).shape == (4, 6, 2)
    assert_equal(run({X: x}, [Y], s)[0], x * 2)


@pytest.mark.parametrize("length", [7, 33, 63, 150])
def test_interleaved_vectors_give_what_each_gives_alone(length):
    X, x = te.placeholder((length,)), np.linspace(-9, 9, length, dtype=np.float32)
    Y = te.compute((length,), lambda i: te.exp(X[i]) + te.erf(X[length - 1 - i]))
    s = tw.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    assert_equal(run({X: x}, [Y], s)[0], run({X: x}, [Y])[0])


def test_heads_that_share_their_keys_keep_their_scores_in_the_task():
    draw = Draw(np.random.default_rng(0), large=False)

    def shared(*shape):
        return draw.Reshape(draw.Expand(draw.input(1, 2, 1, *shape), [1, 2, 3, *shape]), [1, 6, *shape])

    draw.MatMul(draw.Softmax(draw.MatMul(draw.input(1, 6, 200, 32), shared(32, 256))), shared(256, 32))
    model = tw.compile(draw.model(), threads=2, log=False)
    assert model.report.arena_bytes < 6 * 200 * 256 * 4
    np.testing.assert_allclose(model.run(draw.feeds)[0], run_reference(draw.model(), draw.feeds)[0], atol=1e-4)
