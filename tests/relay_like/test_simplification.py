"""Each rewrite fires where it should, stays away where its condition fails, and keeps the results."""

import itertools

import numpy as np
import pytest

from tests.graphs import run_graph
from tests.random_graphs import assert_equivalent
from tilewright import dtypes
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.eliminate_reshapes import eliminate_reshapes
from tilewright.relay_like.passes.eliminate_transposes import eliminate_transposes
from tilewright.relay_like.passes.fold_batch_norm import fold_batch_norm
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.simplify_algebra import simplify_algebra

SHAPE = (2, 4, 4, 4)  # Equal sizes, so that a rewrite along the wrong axis is well typed and shows in the values.
BORDER = ((0, 0), (0, 0), (1, 2), (0, 1))
NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def weights(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(np.float32)


def build(define, shape=SHAPE, dtype="float32"):
    b = GraphBuilder()
    return b.finish(define(b, b.input("x", shape, dtype)))


def ops(graph):
    return " ".join(node.op for node in graph.nodes)


def check(simplify, define, expected):
    """`expected` lists the operators that are left. None means that nothing may change."""
    graph = build(define)
    result = simplify(graph)
    assert ops(result) == (ops(graph) if expected is None else expected)
    assert_equivalent(graph, result, tolerance=1e-5)
    return result


def conv(b, x, groups=1):
    return b.conv(x, weights(4, 4 // groups, 1, 1), groups=groups)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.mul(1.0, b.div(b.sub(b.add(x, -0.0), 0.0), np.ones(4, np.float32))), ""),
        (lambda b, x: b.mul(x, np.ones((3, *SHAPE), np.float32)), None),
        (lambda b, x: b.mul(x, np.float32([1, 1, 1, 2])), None),
        (lambda b, x: [b.add(x, 0.0), b.sub(x, -0.0), b.sub(0.0, x), b.div(1.0, x), b.mul(x, 0.0), b.sub(x, x)], None),
        (lambda b, x: b.add(conv(b, x), 0.0), "conv"),
        (lambda b, x: b.add(b.cast(x, dtype="int32"), 0), "cast"),
        (lambda b, x: [b.div(x, 8.0), b.div(x, 3.0), b.div(x, 2.0**-130)], "mul div div"),
        (lambda b, x: b.div(b.cast(x, dtype="int32"), 2), None),
        (lambda b, x: [b.pow(x, 1.0), b.pow(x, 2.0), b.pow(x, 0.5), b.pow(2.0, x)], "mul pow pow"),
        (lambda b, x: b.neg(b.neg(b.neg(b.relu(b.relu(b.maximum(x, x)))))), "relu neg"),
        (lambda b, x: b.cast(b.cast(x, dtype="float64"), dtype="float32"), ""),
        (lambda b, x: b.cast(b.cast(x, dtype="float16"), dtype="float32"), None),
        (lambda b, x: b.pad(b.broadcast_to(x, shape=SHAPE), pads=[(0, 0)] * 4, mode="edge"), ""),
        (lambda b, x: b.slice(x, starts=(0, 0, 0, 0), sizes=SHAPE), ""),
        (lambda b, x: b.slice(x, starts=(0, 0, 0, 3), sizes=SHAPE, steps=(1, 1, 1, -1)), None),
        (lambda b, x: b.concat(np.zeros((2, 0, 4, 4), np.float32), x, axis=-3), ""),
        (lambda b, x: b.add(x, b.broadcast_to(weights(4, 1), shape=SHAPE)), "add"),
        (
            lambda b, x: b.relu(b.broadcast_to(b.broadcast_to(x, shape=(1, *SHAPE)), shape=(3, *SHAPE))),
            "relu broadcast_to",
        ),
        (lambda b, x: b.matmul(x, b.broadcast_to(weights(4), shape=(4, 4))), None),
        (lambda b, x: b.where(np.ones(4, bool), x, b.exp(x)), ""),
        (lambda b, x: b.where(False, x, 1.5), "broadcast_to"),
        (lambda b, x: b.where(np.arange(4) < 3, x, 1.5), None),
        (lambda b, x: b.conv(b.pad(x, pads=BORDER), weights(3, 4, 3, 3), pads=[(1, 0)] * 2, strides=(2, 2)), "conv"),
        (lambda b, x: conv(b, b.pad(x, pads=BORDER, value=1)), None),
        (lambda b, x: conv(b, b.pad(x, pads=BORDER, mode="reflect")), None),
        (lambda b, x: conv(b, b.pad(x, pads=[(1, 0), (0, 0), (1, 1), (1, 1)])), None),
        (lambda b, x: b.max_pool(b.pad(b.neg(b.abs(x)), pads=BORDER), kernel=(2, 2)), None),
    ],
)
def test_algebra(define, expected):
    check(simplify_algebra, define, expected)


def test_a_zero_keeps_its_sign():
    graph = simplify_algebra(build(lambda b, x: b.div(1.0, b.add(x, 0.0)), ()))
    assert run_graph(graph, {"x": np.float32(-0.0)}) == [np.inf]


@pytest.mark.parametrize("source", dtypes.BITS)
def test_no_chain_of_casts_changes_a_value(source):
    edges = np.array(
        [sign * (2.0**bits + step) for sign in (1, -1) for bits in range(0, 65, 4) for step in (-1, 0.5, 1)]
    )
    with np.errstate(all="ignore"):
        x = (edges if dtypes.is_float(source) else edges.astype(np.int64) | 1).astype(dtypes.to_numpy(source))
    pairs = list(itertools.product(dtypes.BITS, repeat=2))
    graph = build(lambda b, x: [b.cast(b.cast(x, dtype=m), dtype=t) for m, t in pairs], x.shape, source)
    for pair, found, wanted in zip(pairs, run_graph(simplify_algebra(graph), {"x": x}), run_graph(graph, {"x": x})):
        assert found.tobytes() == wanted.tobytes(), pair


def ones(b, *shape):
    return b.broadcast_to(b.constant(1, "float32"), shape=shape)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.add(x, b.sqrt(b.matmul(b.transpose(weights(3, 4), perm=(-1, 0)), weights(3, 4)))), "add"),
        (lambda b, x: b.add(x, ones(b, *SHAPE)), "add"),
        (lambda b, x: b.exp(ones(b, 100, 100)), None),
        (lambda b, x: b.mul(weights(100, 1), weights(100)), None),
        (lambda b, x: b.reduce_sum(b.exp(ones(b, 100, 100))), ""),
        (lambda b, x: [big := ones(b, 100, 100), b.reduce_sum(big)], "broadcast_to"),
        (lambda b, x: b.concat(*[weights(1000 + n) for n in range(9)], axis=0), ""),
        (lambda b, x: b.cast(weights(100, 100).astype(np.float16), dtype="float64"), ""),
    ],
)
def test_constant_folding(define, expected):
    check(fold_constants, define, expected)


@pytest.mark.parametrize(
    "define",
    [
        lambda b, x: b.neg(b.gather(weights(5), np.int64([0, 5]))),
        lambda b, x: b.reduce_sum(ones(b, *x.shape)),
        lambda b, x: b.slice(weights(5), starts=x.shape, sizes=(2,)),
        lambda b, x: b.reduce_sum(ones(b, 1 << 20, 1 << 20)),
    ],
    ids=["out of range", "symbolic size", "symbolic attribute", "too much work"],
)
def test_what_cannot_be_folded_stays(define):
    graph = build(define, ("n",))
    assert ops(fold_constants(graph)) == ops(graph)


def test_integers_fold_as_integers():
    graph = fold_constants(build(lambda b, x: b.div(np.int64([9007199254740993, -7]), np.int64([1, 2]))))
    assert (graph.outputs[0].dtype, graph.outputs[0].data.tolist()) == ("int64", [9007199254740993, -3])


def test_weights_are_viewed_and_not_copied():
    graph = build(lambda b, x: b.transpose(b.reshape(weights(10_000), shape=(50, 200)), perm=(1, 0)))
    assert np.shares_memory(fold_constants(graph).outputs[0].data, graph.constants[0].data)


def nearly_ones():
    array = np.ones((1000, 4), np.float32)
    array[0, 1] = 2
    return array


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: [b.relu(conv(b, x)), b.relu(conv(b, x))], "conv relu"),
        (lambda b, x: [b.sub(x, 1.0), b.sub(1.0, x), b.softmax(x, axis=1), b.softmax(x, axis=2)], None),
        (lambda b, x: [b.mul(x, 0.0), b.mul(x, -0.0), b.mul(x, np.zeros(1, np.float32))], None),
        (lambda b, x: [b.pad(x, pads=BORDER, value=0.0), b.pad(x, pads=BORDER, value=-0.0)], None),
        (lambda b, x: [b.mul(x, np.nan), b.mul(x, np.nan)], "mul"),
        (lambda b, x: [b.neg(nearly_ones()), b.neg(np.ones((1000, 4), np.float32))], None),
        (lambda b, x: [b.neg(nearly_ones()), b.neg(np.asfortranarray(nearly_ones()))], "neg"),
    ],
)
def test_common_subexpressions(define, expected):
    check(eliminate_common_subexpressions, define, expected)


def test_dead_code_goes_and_unused_inputs_stay():
    check(eliminate_dead_code, lambda b, x: [b.exp(b.neg(b.input("unused", (3,)))), b.relu(x)][1], "relu")


def norm(b, x, mean=1.0, variance=1.0):
    return b.batch_norm(x, weights(4), weights(4)[::-1], weights(4) * mean, weights(4)[[1, 3, 0, 2]] * variance)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (norm, "mul add"),
        *[(lambda b, x, groups=groups: norm(b, conv(b, x, groups)), "conv add") for groups in (1, 2, 4)],
        (lambda b, x: norm(b, norm(b, b.add(weights(1, 4, 1, 1), conv(b, x)))), "conv add"),
        (lambda b, x: norm(b, b.matmul(b.reshape(x, shape=(32, 4)), weights(4, 4))), "reshape matmul add"),
        (lambda b, x: norm(b, b.matmul(x, weights(4, 4))), "matmul mul add"),
        (lambda b, x: b.div(b.add(b.matmul(x, weights(4, 4, 4)), weights(4)), weights(4)), "matmul add"),
        (lambda b, x: b.mul(0.25, b.matmul(x, weights(4))), "matmul"),
        (lambda b, x: b.mul(weights(4), b.matmul(x, weights(4))), None),
        (lambda b, x: b.mul(b.matmul(x, weights(4, 1)), weights(4)), None),
        (lambda b, x: b.mul(conv(b, x), weights(4)), None),
        (lambda b, x: b.mul(conv(b, x), weights(1, 1, 4, 1, 1)), None),
        (lambda b, x: b.div(weights(4, 1, 1), conv(b, x)), None),
        (lambda b, x: b.mul(b.matmul(x, x), 2.0), None),
        (lambda b, x: b.mul(b.add(conv(b, x), x), 2.0), None),
        (lambda b, x: [y := conv(b, x), b.mul(y, 2.0)], None),
        (lambda b, x: b.add(y := b.add(conv(b, x), 1.0), b.mul(y, 2.0)), None),
        (lambda b, x: [norm(b, conv(b, x)), b.conv(x, b.nodes[0].inputs[1])], "conv add conv"),
        (lambda b, x: [b.div(conv(b, x), 0.0), b.mul(conv(b, x), 3e38), b.mul(conv(b, x), 1e-42)], None),
        (lambda b, x: b.div(b.matmul(b.cast(x, dtype="int32"), np.ones((4, 4), np.int32)), 2), None),
        (lambda b, x: norm(b, x, variance=-1.0), None),
        (lambda b, x: norm(b, x, mean=80_000.0), None),
        (lambda b, x: b.batch_norm(x, b.input("scale", (4,)), weights(4), weights(4), weights(4)), None),
    ],
)
def test_batch_norm_folding(define, expected):
    check(fold_batch_norm, define, expected)


def test_folded_nodes_are_remembered():
    b = GraphBuilder()
    x = b.input("x", SHAPE)
    for name, layer in {"conv": conv, "norm": norm, "scale": lambda b, x: b.mul(x, 2.0)}.items():
        b.sources = (name,)
        x = layer(b, x)
    assert [node.sources for node in fold_batch_norm(b.finish(x)).nodes] == [("conv", "norm"), ("norm", "scale")]


def in_nhwc(b, x, function):
    return b.transpose(function(b.transpose(x, perm=NHWC)), perm=NCHW)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.transpose(b.transpose(x, perm=NHWC), perm=(1, 0, -1, 2)), "transpose"),
        (lambda b, x: b.transpose(b.input("y", (1, 5, 1, 1)), perm=NHWC), "reshape"),
        (lambda b, x: b.transpose(x, perm=(0, 1, 3, 2)), None),
        (lambda b, x: in_nhwc(b, x, lambda y: b.relu(b.add(y, weights(4)))), "add relu"),
        (lambda b, x: in_nhwc(b, x, lambda y: b.mul(y, b.sigmoid(y))), "sigmoid mul"),
        (lambda b, x: in_nhwc(b, x, lambda y: b.mul(y, b.input("gain", (4,)))), "reshape mul"),
        (lambda b, x: in_nhwc(b, x, lambda y: b.sub(y, b.transpose(b.exp(x), perm=NHWC))), "exp sub"),
        (lambda b, x: in_nhwc(b, x, lambda y: b.sub(y, b.transpose(x, perm=NCHW))), None),
        (lambda b, x: in_nhwc(b, x, lambda y: b.sub(y, x)), None),
        (lambda b, x: in_nhwc(b, x, b.softmax), None),
        (lambda b, x: b.relu(b.transpose(x, perm=NHWC)), None),
    ],
)
def test_transposes(define, expected):
    check(eliminate_transposes, define, expected)


def product(b, x, shape=(8, 2, 2, 4)):
    return b.reshape(b.matmul(x, weights(4, 4)), shape=shape)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda b, x: b.reshape(b.reshape(x, shape=(128,)), shape=(2, 64)), "reshape"),
        (lambda b, x: b.reshape(b.reshape(x, shape=(128,)), shape=SHAPE), ""),
        (lambda b, x: b.relu(b.add(product(b, x), weights(4))), "matmul add relu reshape"),
        (lambda b, x: b.add(product(b, x), weights(8, 1, 1, 1)), "matmul add reshape"),
        (lambda b, x: b.add(product(b, x), weights(2, 2, 1)), "matmul add reshape"),
        (lambda b, x: b.add(product(b, x), weights(2, 4)), None),
        (lambda b, x: b.add(product(b, x), weights(3, 1, 1, 1, 1)), None),
        (lambda b, x: b.add(product(b, x), b.input("y", (8, 2, 2, 4))), "matmul reshape add reshape"),
        (lambda b, x: b.mul(b.erf(y := product(b, x)), b.mul(y, 0.5)), "matmul erf mul mul reshape"),
        (lambda b, x: b.reshape(b.relu(product(b, x)), shape=SHAPE), "matmul relu"),
        (lambda b, x: [y := conv(b, x), b.relu(b.reshape(y, shape=(128,)))], None),
        (lambda b, x: b.relu(b.reshape(x, shape=(128,))), None),
        (
            lambda b, x: b.add(product(b, x), product(b, b.reshape(x, shape=(32, 4)))),
            "matmul reshape matmul reshape add reshape",
        ),
    ],
)
def test_reshapes(define, expected):
    check(eliminate_reshapes, define, expected)
