"""Scales fold away, and the projections of one value merge, only where that adds no kernel and copies no weights."""

import numpy as np
import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.random_graphs import assert_equivalent, assert_same_results
from tilewright.relay_like import GraphBuilder, from_text, to_text
from tilewright.relay_like.passes.eliminate_transposes import eliminate_transposes
from tilewright.relay_like.passes.fold_scales import fold_scales
from tilewright.relay_like.passes.merge_projections import merge_projections
from tilewright.relay_like.passes.pipeline import passes_at, run_passes
from tilewright.targets import parse_target


def weights(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(np.float32) / 2


def build(define, shape=(4, 4), dtype="float32"):
    b = GraphBuilder()
    return b.finish(define(b, b.input("x", shape, dtype)))


def ops(graph):
    return " ".join(node.op for node in graph.nodes)


def check(simplify, define, expected, shape=(4, 4)):
    """`expected` lists the operators that are left. None means that nothing may change."""
    graph = build(define, shape)
    result = simplify(graph)
    assert ops(result) == (ops(graph) if expected is None else expected)
    assert_equivalent(graph, from_text(to_text(result)), tolerance=1e-5)


def linear(b, x, seed=0):
    return b.add(weights(4, seed=seed), b.matmul(x, weights(4, 4, seed=seed)))


def flip(b, x):
    return b.transpose(x, perm=(1, 0))


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.mul(b.reshape(flip(b, linear(b, x)), shape=(2, 8)), 0.3), "matmul add transpose reshape"),
        (lambda b, x: b.div(flip(b, b.matmul(x, weights(4, 4))), -3.0), "matmul transpose"),
        (
            lambda b, x: b.mul(3.0, b.reshape(b.conv(b.input("y", (1, 2, 5)), weights(3, 2, 2)), shape=(12,))),
            "conv reshape",
        ),
        (lambda b, x: b.matmul(b.mul(x, 0.3), flip(b, b.div(x, 7.0))), "transpose matmul mul"),
        (lambda b, x: b.matmul(y := b.mul(x, 0.3), y), "matmul mul"),
        (lambda b, x: b.matmul(b.mul(x, 0.3), weights(4, 4)), "matmul"),
        (lambda b, x: [y := linear(b, x), b.matmul(b.mul(flip(b, y), 0.3), x)], "matmul add transpose matmul mul"),
        (lambda b, x: [y := flip(b, linear(b, x)), b.mul(y, 0.3)], None),
        (lambda b, x: [b.mul(flip(b, b.matmul(x, w := b.constant(weights(4, 4)))), 0.3), b.add(x, w)], None),
        (lambda b, x: b.mul(flip(b, b.add(b.matmul(x, weights(4, 4)), x)), 0.3), None),
        (lambda b, x: b.mul(flip(b, linear(b, x)), weights(4)), None),
        (lambda b, x: b.mul(flip(b, linear(b, x)), weights(1, 1, 1)), None),
        (lambda b, x: b.div(0.3, flip(b, linear(b, x))), None),
        (lambda b, x: [y := b.mul(x, 0.3), b.matmul(y, x)], None),
        (lambda b, x: b.matmul(b.mul(b.matmul(x, x), 0.3), x), None),
    ],
)
def test_scales(define, expected):
    check(fold_scales, define, expected)


@pytest.mark.parametrize(
    ("factor", "dtype"),
    [*((factor, "float32") for factor in (0.0, np.inf, np.nan, 1e-20, 1e20)), (3.0, "float16"), (3, "int32")],
)
def test_scales_that_could_change_a_result_stay(factor, dtype):
    def define(b, x):
        return b.matmul(b.mul(flip(b, b.matmul(x, np.ones((4, 4), dtype))), factor), x)

    graph = build(define, dtype=dtype)
    assert ops(fold_scales(graph)) == ops(graph)


def test_weights_that_would_overflow_stay():
    graph = build(lambda b, x: b.mul(flip(b, b.matmul(x, weights(4, 4) * 1e37)), 1000.0))
    assert ops(fold_scales(graph)) == ops(graph)


MERGED = "matmul add slice slice matmul"


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.matmul(linear(b, x), linear(b, x, 1)), MERGED),
        (lambda b, x: b.matmul(linear(b, x), b.matmul(x, weights(4, 7))), MERGED),
        (lambda b, x: b.matmul(linear(b, x), b.add(b.matmul(x, flip(b, weights(7, 4))), 2.0)), MERGED),
        (lambda b, x: b.matmul(b.matmul(x, weights(4, 4)), b.matmul(x, weights(4, 1))), "matmul slice slice matmul"),
        (
            lambda b, x: [b.matmul(linear(b, x), linear(b, x, 1)), b.relu(linear(b, x, 2))],
            f"{MERGED} matmul add relu",
        ),
        (
            lambda b, x: b.matmul(linear(b, y := linear(b, x), 1), b.matmul(linear(b, y, 2), linear(b, x, 3))),
            "matmul add slice slice matmul add slice slice matmul matmul",
        ),
        (lambda b, x: b.mul(b.gelu(linear(b, x)), linear(b, x, 1)), None),
        (lambda b, x: b.matmul(linear(b, x), b.relu(flip(b, linear(b, x, 1)))), None),
        (lambda b, x: [y := flip(b, linear(b, x)), b.matmul(y, linear(b, x, 1))], None),
        (lambda b, x: [y := b.matmul(x, weights(4, 4)), b.matmul(b.add(y, 1.0), linear(b, x, 1))], None),
        (lambda b, x: b.matmul(linear(b, x), linear(b, b.neg(x), 1)), None),
        (lambda b, x: b.matmul(linear(b, x), b.add(b.matmul(x, weights(4, 4)), weights(4, 1))), None),
        (lambda b, x: b.matmul(linear(b, x), b.matmul(x, weights(2, 4, 4))), None),
        (lambda b, x: b.matmul(linear(b, x), b.matmul(x, b.input("w", (4, 4)))), None),
        (lambda b, x: [b.matmul(linear(b, x), b.matmul(x, w := b.constant(weights(4, 4)))), b.add(x, w)], None),
        (lambda b, x: [b.matmul(linear(b, x), b.matmul(x, flip(b, w := b.constant(weights(4, 4))))), w], None),
    ],
)
def test_projections(define, expected):
    check(merge_projections, define, expected)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_merging_keeps_sources_and_symbolic_sizes(dtype):
    b = GraphBuilder()
    x = b.input("x", ("n", 4), dtype)
    b.sources = ("q",)
    q = b.add(b.matmul(x, np.ones((4, 2), dtype)), 3)
    b.sources = ("k",)
    k = b.matmul(x, np.ones((4, 2), dtype))
    matmul, addition, *_ = merge_projections(b.finish(b.matmul(q, flip(b, k)))).nodes
    assert (matmul.sources, addition.sources) == (("q", "k"), ("q",))
    assert addition.inputs[1].data.tobytes() == np.array([3, 3, -0.0, -0.0]).astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("middle", "perm", "expected"),
    [
        ((4, 2, 2), (0, 2, 1), "transpose reshape"),
        ((1, 4, 1, 2, 2), (0, 1, 2, -1, 3), "transpose reshape"),
        ((4, 2, 2), (1, 0, 2), None),
        ((2, 2, 4), (0, 2, 1), None),
    ],
)
def test_transposes_merge_across_a_reshape_of_the_batch(middle, perm, expected):
    def define(b, x):
        return b.transpose(b.reshape(b.transpose(x, perm=(0, 2, 1, 3)), shape=middle), perm=perm)

    check(eliminate_transposes, define, expected, (2, 2, 2, 2))


@pytest.mark.parametrize("gemm", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_exported_attention_has_one_projection_and_then_only_views(batch, gemm):
    tokens, heads, width = 5, 3, 12
    matrices, biases = [weights(width, width, seed=n) for n in range(3)], [weights(width), 0, weights(width, seed=1)]

    def define(b, x):
        def project(matrix, bias):
            y = b.matmul(b.reshape(x, shape=(batch * tokens, width)) if gemm else x, flip(b, matrix.T))
            y = b.reshape(b.add(y, bias) if np.any(bias) else y, shape=x.shape)
            return b.transpose(b.reshape(y, shape=(batch, tokens, heads, 4)), perm=(0, 2, 1, 3))

        q, k, v = map(project, matrices, biases)
        k = b.transpose(b.reshape(k, shape=(batch * heads, tokens, 4)), perm=(0, 2, 1))
        k = b.reshape(k, shape=(batch, heads, 4, tokens))
        return b.matmul(b.softmax(b.matmul(b.mul(q, 0.7), b.mul(k, 0.7))), v)

    graph = build(define, (batch, tokens, width))
    simplified = dict(run_passes(graph, passes_at(1), parse_target("cpu")))["merge_projections"]
    assert ops(simplified).count("transpose") == 3
    others = [node.op for node in simplified.nodes if node.op not in ("reshape", "transpose", "slice")]
    assert others == ["matmul", "add", "matmul", "softmax", "matmul"]

    x = weights(batch, tokens, width)
    q, k, v = ((x @ w + c).reshape(batch, tokens, heads, 4).swapaxes(1, 2) for w, c in zip(matrices, biases))
    scores = np.exp(q @ k.swapaxes(2, 3) * 0.49)
    expected = [scores / scores.sum(-1, keepdims=True) @ v]
    assert_same_results(run_graph(simplified, {"x": x}), expected, tolerance=1e-5)
    assert_same_results(tw.compile(graph, log=False).run({"x": x}), expected, tolerance=1e-5)
