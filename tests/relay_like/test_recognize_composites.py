"""Spelled-out norms, softmax and GELU become one operator. Near misses stay as they are."""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.random_graphs import assert_equivalent, assert_same_results
from tilewright.errors import ModelError
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.recognize_composites import recognize_composites

SHAPE = (4, 4, 4)  # Equal sizes, so that a wrong axis is well typed and shows in the values.
X = np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32) * 2
SCALE, BIAS = np.float32([0.5, -1, 2, 3]), np.float32([1, 0, -2, 0.25])
EPSILON, SLOPE = 0.125, math.sqrt(2 / math.pi)


def build(define, shape=SHAPE, dtype="float32"):
    b = GraphBuilder()
    return b.finish(define(b, b.input("x", shape, dtype)))


def ops(graph):
    return " ".join(node.op for node in graph.nodes)


def check(define, expected_ops, expected):
    result = recognize_composites(build(define))
    assert ops(result) == expected_ops
    assert_same_results(run_graph(result, {"x": X}), [expected.astype(np.float32)], tolerance=2e-6)


def mean(b, x, axes=(-1,), keepdims=True):
    return b.reduce_mean(x, axes=axes, keepdims=keepdims)


def rms(b, x, epsilon=EPSILON, **reduction):
    return b.div(x, b.sqrt(b.add(mean(b, b.mul(x, x), **reduction), epsilon)))


def layer(b, x, **reduction):
    return rms(b, b.sub(x, mean(b, x, **reduction)), **reduction)


def normalised(x, axes=-1, centre=True, epsilon=EPSILON):
    x = x.astype(np.float64)
    x = x - centre * x.mean(axes, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


DIVISIONS = [
    lambda b, x, variance: b.div(x, b.sqrt(variance)),
    lambda b, x, variance: b.div(x, b.pow(variance, 0.5)),
    lambda b, x, variance: b.mul(x, b.div(1.0, b.sqrt(variance))),
    lambda b, x, variance: b.mul(b.pow(b.sqrt(variance), -1.0), x),
    lambda b, x, variance: b.mul(b.pow(variance, -0.5), x),
]


@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize(("centre", "order", "affine"), list(itertools.product((True, False), (1, -1), (True, False))))
def test_norms(divide, centre, order, affine):
    def define(b, x):
        x = b.sub(x, mean(b, x, axes=(2,))) if centre else x
        square = b.mul(x, x) if order == 1 else b.pow(x, 2.0)
        y = divide(b, x, b.add(*[mean(b, square), EPSILON][::order]))
        return b.add(*[b.mul(*[y, SCALE][::order]), BIAS][::order]) if affine else y

    expected = normalised(X, centre=centre)
    expected_ops = "layer_norm" if centre else "rms_norm" + " add" * affine
    check(define, expected_ops, expected * SCALE + BIAS if affine else expected)


@pytest.mark.parametrize(("scaled", "shifted"), list(itertools.product((True, False), repeat=2)))
def test_the_layer_norm_of_tensorflow(scaled, shifted):
    def define(b, x):
        centred = b.sub(x, centre := mean(b, x))
        factor = b.div(1.0, b.sqrt(b.add(mean(b, b.mul(centred, centred)), EPSILON)))
        factor = b.mul(factor, SCALE) if scaled else factor
        return b.add(b.mul(x, factor), b.sub(BIAS, b.mul(centre, factor)) if shifted else b.mul(b.neg(centre), factor))

    check(define, "layer_norm", normalised(X) * (SCALE if scaled else 1) + BIAS * shifted)


def test_other_forms_of_norms():
    def unsqueezed(b, x):
        square = b.reshape(mean(b, b.mul(x, x), keepdims=False), shape=(4, 4, 1))
        return b.mul(x, b.mul(b.pow(square, -0.5), SCALE))

    check(unsqueezed, "rms_norm", normalised(X, centre=False, epsilon=0) * SCALE)
    check(lambda b, x: layer(b, x, axes=(2, 1)), "layer_norm", normalised(X, (1, 2)))
    check(lambda b, x: layer(b, x, axes=None), "layer_norm", normalised(X, None))
    check(lambda b, x: b.mul(b.add(layer(b, x), BIAS), SCALE), "layer_norm mul", (normalised(X) + BIAS) * SCALE)
    check(lambda b, x: b.add(layer(b, x), x), "layer_norm add", normalised(X) + X)
    wider = np.ones((2, 1, 1, 1), np.float32)
    check(lambda b, x: b.mul(layer(b, x), wider), "layer_norm mul", normalised(X) * wider)


def softmax(b, x, axes=(-1,), keepdims=True):
    return b.div(weights := b.exp(x), b.reduce_sum(weights, axes=axes, keepdims=keepdims))


def shifted(b, x, axis):
    return b.sub(x, b.reduce_max(x, axes=(axis,), keepdims=True))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(axis):
    def by_reciprocal(b, x):
        return b.mul(b.div(1.0, b.reduce_sum(weights := b.exp(x), axes=(axis,), keepdims=True)), weights)

    expected = np.exp(X) / np.exp(X).sum(axis, keepdims=True)
    check(by_reciprocal, "softmax", expected)
    check(lambda b, x: softmax(b, x, (axis,)), "softmax", expected)
    check(lambda b, x: softmax(b, shifted(b, x, axis), (axis,)), "softmax", expected)


HALVES = [
    lambda b, x, curve: b.mul(b.mul(x, 0.5), b.add(1.0, curve)),
    lambda b, x, curve: b.mul(b.mul(x, b.add(curve, 1.0)), 0.5),
    lambda b, x, curve: b.mul(x, b.mul(0.5, b.add(curve, 1.0))),
    lambda b, x, curve: b.div(b.mul(b.add(curve, 1.0), x), 2.0),
    lambda b, x, curve: b.mul(b.add(0.5, b.mul(curve, 0.5)), x),
]
ERF_CURVES = [lambda b, x: b.erf(b.div(x, 1.4142135)), lambda b, x: b.erf(b.mul(math.sqrt(0.5), x))]
TANH_CURVES = [
    lambda b, x: b.tanh(b.mul(SLOPE, b.add(x, b.mul(0.044715, b.pow(x, 3.0))))),
    lambda b, x: b.tanh(b.mul(b.add(b.mul(b.mul(x, b.mul(x, x)), 0.044715), x), 0.79788456)),
    lambda b, x: b.tanh(b.mul(b.mul(x, SLOPE), b.add(1.0, b.mul(b.mul(0.044715, x), x)))),
]
ERF_GELU = 0.5 * X * (1 + np.vectorize(math.erf)(X / math.sqrt(2)))
TANH_GELU = 0.5 * X * (1 + np.tanh(SLOPE * (X + 0.044715 * X**3)))


@pytest.mark.parametrize("halve", HALVES)
@pytest.mark.parametrize("curve", ERF_CURVES + TANH_CURVES)
def test_gelu(halve, curve):
    check(lambda b, x: halve(b, x, curve(b, x)), "gelu", ERF_GELU if curve in ERF_CURVES else TANH_GELU)


def test_gelu_by_erfc():
    check(lambda b, x: b.mul(b.mul(0.5, x), b.sub(1.0, b.erf(b.mul(b.neg(x), math.sqrt(0.5))))), "gelu", ERF_GELU)


def gelu(b, x, half=0.5, one=1.0, root=2**0.5):
    return b.mul(b.mul(x, half), b.add(b.erf(b.div(x, root)), one))


@pytest.mark.parametrize(
    "define",
    [
        lambda b, x: layer(b, x, axes=(1,)),
        lambda b, x: layer(b, x, axes=(0, 2)),
        lambda b, x: layer(b, x, axes=()),
        lambda b, x: layer(b, x, keepdims=False),
        lambda b, x: rms(b, x, epsilon=np.abs(SCALE)),
        lambda b, x: rms(b, x, epsilon=np.ones((1, 1, 1, 1), np.float32)),
        lambda b, x: b.div(x, b.add(b.sqrt(mean(b, b.mul(x, x))), EPSILON)),
        lambda b, x: b.div(b.neg(x), b.sqrt(mean(b, b.mul(x, x)))),
        lambda b, x: b.div(x, b.sqrt(mean(b, b.pow(x, 4.0)))),
        lambda b, x: b.div(x, b.sqrt(b.reshape(mean(b, b.mul(x, x)), shape=(4, 1, 4)))),
        lambda b, x: b.div(b.sqrt(mean(b, b.mul(x, x))), x),
        lambda b, x: [b.div(x, root := b.sqrt(mean(b, b.mul(x, x)))), root],
        lambda b, x: softmax(b, x, axes=(1, 2)),
        lambda b, x: softmax(b, x, keepdims=False),
        lambda b, x: b.softmax(shifted(b, x, 1)),
        lambda b, x: b.div(b.exp(x), b.reduce_sum(b.exp(b.neg(x)), axes=(2,), keepdims=True)),
        lambda b, x: [b.div(weights := b.exp(x), b.reduce_sum(weights, axes=(2,), keepdims=True)), b.neg(weights)],
        lambda b, x: gelu(b, x, half=0.50000006),
        lambda b, x: gelu(b, x, one=-1.0),
        lambda b, x: gelu(b, x, root=1.414),
        lambda b, x: gelu(b, x, root=math.nan),
        lambda b, x: gelu(b, x, half=np.float32([0.5, 0.5, 0.5, 1])),
        lambda b, x: HALVES[0](b, b.neg(x), ERF_CURVES[0](b, x)),
        lambda b, x: HALVES[0](b, x, b.erf(b.div(math.sqrt(2), x))),
        lambda b, x: HALVES[0](b, x, b.tanh(b.mul(SLOPE, b.add(x, b.mul(0.044715, b.mul(x, x)))))),
        lambda b, x: [HALVES[0](b, x, curve := TANH_CURVES[0](b, x)), curve],
    ],
)
def test_near_misses_stay(define):
    graph = build(define)
    result = recognize_composites(graph)
    assert ops(result) == ops(graph)
    assert_equivalent(graph, result, tolerance=0)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: rms(b, b.sub(x, mean(b, x, axes=(1,)))), "reduce_mean sub rms_norm"),
        (lambda b, x: [rms(b, centred := b.sub(x, mean(b, x))), centred], "reduce_mean sub rms_norm"),
        (lambda b, x: [y := layer(b, x), b.mul(y, SCALE)], "layer_norm mul"),
        (lambda b, x: softmax(b, shifted(b, x, 0)), "reduce_max sub softmax"),
        (lambda b, x: b.mul(gelu(b, b.mul(x, 0.5)), x), "mul gelu mul"),
    ],
)
def test_only_the_part_that_fits_is_replaced(define, expected):
    graph = build(define)
    assert ops(recognize_composites(graph)) == expected
    assert_equivalent(graph, recognize_composites(graph), tolerance=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_dtypes_and_symbolic_sizes(dtype):
    graph = build(lambda b, x: softmax(b, gelu(b, layer(b, x))), ("n", "d"), dtype)
    assert ops(recognize_composites(graph)) == "layer_norm gelu softmax"


def test_a_constant_must_be_as_precise_as_its_dtype():
    graph = build(lambda b, x: gelu(b, x, root=1.4142135), dtype="float64")
    assert ops(recognize_composites(graph)) == ops(graph)


def test_the_replacement_remembers_its_sources():
    b = GraphBuilder()
    x = b.input("x", SHAPE)
    b.sources = ("norm",)
    y = layer(b, x)
    b.sources = ("scale",)
    [node] = recognize_composites(b.finish(b.mul(y, SCALE))).nodes
    assert node.sources == ("norm", "scale")


def test_rms_norm_compiles_and_squares_in_float32():
    x = (X * 300).astype(np.float16)
    graph = build(lambda b, x: b.rms_norm(x, SCALE.astype(np.float16), axis=1, epsilon=EPSILON), dtype="float16")
    expected = (normalised(x, (1, 2), centre=False) * SCALE).astype(np.float16)
    assert_same_results([tw.compile(graph, log=False)(x)], [expected], tolerance=1e-3)
    with pytest.raises(ModelError, match="the scale"):
        build(lambda b, x: b.rms_norm(x, np.ones((2, *SHAPE), np.float32)))


@pytest.mark.parametrize("shift", [False, True])
def test_log_softmax(shift):
    def define(b, x):
        x = b.sub(x, b.reduce_max(x, axes=(1,), keepdims=True)) if shift else x
        return b.sub(x, b.log(b.reduce_sum(b.exp(x), axes=(1,), keepdims=True)))

    check(define, "log_softmax", X - np.log(np.exp(X.astype(np.float64)).sum(1, keepdims=True)))
