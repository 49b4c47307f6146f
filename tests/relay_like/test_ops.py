"""Every operator against NumPy, or against values worked out on paper."""

import itertools
import math

import numpy as np
import pytest

from tests.graphs import run_graph
from tilewright.errors import ExecutionError, ModelError
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.registry import find_operator
from tilewright.te import nodes


def apply(op, *arrays, **attrs):
    b = GraphBuilder()
    feeds = {f"x{n}": np.asarray(array) for n, array in enumerate(arrays)}
    inputs = [b.input(name, array.shape, array.dtype) for name, array in feeds.items()]
    [result] = run_graph(b.finish(b.call(op, *inputs, **attrs)), feeds)
    return result


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_same(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


AWKWARD = np.float32([-np.inf, -100, -2.5, -0.5, 0, 0.5, 1.5, 100, np.inf, np.nan])
UNARY = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    "round": np.rint,
    "sign": np.sign,
    "neg": np.negative,
    "is_nan": np.isnan,
    "is_inf": np.isinf,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.float32([math.erf(value) for value in x]),
}
BINARY = {
    **{name: getattr(np, name) for name in ("add", "mod", "minimum", "maximum", "equal", "less", "less_equal")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
}


@pytest.mark.parametrize("op", UNARY)
def test_unary(op):
    with np.errstate(all="ignore"):
        assert_same(apply(op, AWKWARD), UNARY[op](AWKWARD))


@pytest.mark.parametrize("op", BINARY)
def test_binary_operators_broadcast(op):
    with np.errstate(all="ignore"):
        assert_same(apply(op, AWKWARD[:, None], AWKWARD), BINARY[op](AWKWARD[:, None], AWKWARD))


def test_logic():
    a, b = np.array([[False], [True]]), np.array([False, True])
    for op in ("logical_and", "logical_or", "logical_xor", "equal"):
        assert_same(apply(op, a, b), getattr(np, op)(a, b))
    assert_same(apply("logical_not", a), ~a)
    assert_same(apply("where", a, floats(3), floats()), np.where(a, floats(3), floats()))


def test_gelu():
    x = np.float32([-1, 0, 2])
    assert_same(apply("gelu", x), np.float32([-0.1586553, 0, 1.9544997]), 1e-6)
    assert_same(apply("gelu", x, approximate="tanh"), np.float32([-0.158808, 0, 1.9545977]), 1e-6)


def test_integer_arithmetic_is_exact():
    assert apply("div", [9007199254740993, -7, 7], [1, 2, -2]).tolist() == [9007199254740993, -3, -3]
    assert apply("mod", [-7, 7], [2, -2]).tolist() == [1, -1]
    assert apply("mod", [-7, 7], [2, -2], fmod=True).tolist() == [-1, 1]
    bases, exponents = [3, -2, 0, 0, -1, -1, 2, 1, -1], [39, 63, 0, 70, 1001, 1000, -1, -5, -3]
    assert apply("pow", bases, exponents).tolist() == [3**39, -(2**63), 1, 0, -1, 1, 0, 1, -1]
    assert_same(apply("sign", np.uint8([0, 200])), np.uint8([0, 1]))
    assert_same(apply("reduce_mean", np.int8([100, 100, 101])), np.int8(100))


def test_cast():
    assert_same(apply("cast", np.float32([-1.9, 300, 0.5]), dtype="int8"), np.int8([-1, 127, 0]))
    assert_same(apply("cast", np.float32([0, 0.5]), dtype="bool"), np.array([False, True]))


SHAPES_OF_24 = [(24,), (2, 12), (4, 6), (1, 2, 3, 1, 4, 1), (3, 2, 4), (2, 1, 4, 3)]


@pytest.mark.parametrize(
    ("old", "new"), [*itertools.product(SHAPES_OF_24, repeat=2), ((), (1, 1)), ((1,), ()), ((0, 3), (5, 0, 2))]
)
def test_reshape(old, new):
    assert_same(apply("reshape", floats(*old), shape=new), floats(*old).reshape(new))


def test_transpose_broadcast_and_slice():
    x = floats(4, 1, 9)
    assert_same(apply("transpose", x, perm=(2, 0, -2)), x.transpose(2, 0, 1))
    assert_same(apply("broadcast_to", x, shape=(2, 4, 3, 9)), np.broadcast_to(x, (2, 4, 3, 9)))
    assert_same(apply("slice", x, starts=(1, 0, 8), sizes=(2, 1, 3), steps=(2, 1, -3)), x[1::2, :, 8::-3])
    assert_same(apply("slice", x, starts=(4, 0, 0), sizes=(0, 1, 9)), x[4:])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    x, pads = floats(2, 1, 3, 4), ((0, 0), (2, 1), (7, 0), (1, 2))
    assert_same(apply("pad", x, pads=pads, mode=mode), np.pad(x, pads, mode))


def test_pad_an_empty_tensor():
    assert_same(apply("pad", floats(0), pads=((1, 1),), value=7), np.float32([7, 7]))


def test_concat_of_hundreds():
    parts = [floats(2, n % 3) + n for n in range(300)]
    assert_same(apply("concat", *parts, axis=-1), np.concatenate(parts, -1))


def test_gather():
    x, indices = floats(3, 5, 2), np.int32([[0, -1], [4, -5]])
    assert_same(apply("gather", x, indices, axis=1), np.take(x, indices, 1))
    assert_same(apply("gather", x, np.uint8(2)), x[2])
    assert_same(apply("gather_elements", x[:, :, 0], indices, axis=1), np.take_along_axis(x[:2, :, 0], indices, 1))


@pytest.mark.parametrize("op", ["gather", "gather_elements"])
@pytest.mark.parametrize("index", [5, -6, -(2**63)])
def test_an_index_out_of_range_is_an_error(op, index):
    with pytest.raises(ExecutionError, match="out of range"):
        apply(op, floats(5), [0, index])


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("axes", [None, (), (1,), (-1, 0)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axes, keepdims):
    x = floats(2, 3, 5)
    assert_same(apply(f"reduce_{name}", x, axes=axes, keepdims=keepdims), getattr(x, name)(axes, keepdims=keepdims))


def test_a_float16_mean_does_not_overflow():
    assert_same(apply("reduce_mean", np.full(100, 60000, "float16")), np.float16(60000))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_of_large_values(axis):
    x = floats(3, 1, 5) + 1000
    weights = np.exp(x.astype("float64") - 1000)
    expected = (weights / weights.sum(axis, keepdims=True)).astype("float32")
    assert_same(apply("softmax", x, axis=axis), expected)
    assert_same(apply("log_softmax", x, axis=axis), np.log(expected))


def test_layer_norm():
    x, scale, bias = floats(2, 3, 4), floats(3, 4), floats(4)
    normal = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1)
    assert_same(apply("layer_norm", x, scale, bias, axis=1, epsilon=0.1), normal * scale + bias)


def test_batch_norm():
    x, (scale, bias, mean, variance) = floats(2, 3, 4), abs(floats(4, 3, 1))
    result = apply("batch_norm", x, scale[:, 0], bias[:, 0], mean[:, 0], variance[:, 0], epsilon=0.1)
    assert_same(result, (x - mean) / np.sqrt(variance + 0.1) * scale + bias)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 4), (4, 5)), ((4,), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 1)), ((2, 0), (0, 3))],
)
def test_matmul(a, b):
    assert_same(apply("matmul", floats(*a), floats(*b)), floats(*a) @ floats(*b))


def windows(x, kernel, strides, pads, dilations, fill):
    """Every window of `x`, as an array of shape (N, C, *windows, *kernel)."""
    padded = np.pad(x, ((0, 0), (0, 0), *pads), constant_values=fill)
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations)]
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, x.ndim))
    return views[(..., *[slice(None, None, step) for step in (*strides, *dilations)])]


WINDOWS = [
    ((3,), {"strides": (2,), "pads": ((0, 0),), "dilations": (1,)}),
    ((3, 2), {"strides": (2, 1), "pads": ((2, 1), (0, 1)), "dilations": (2, 3)}),
    ((2, 1, 3), {"strides": (1, 3, 2), "pads": ((1, 1), (0, 0), (1, 2)), "dilations": (1, 1, 1)}),
]


@pytest.mark.parametrize(("kernel", "attrs"), WINDOWS)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_conv(kernel, attrs, groups):
    x, weights = floats(2, 4, *(7, 6, 5)[: len(kernel)]), floats(8, 4 // groups, *kernel)
    views = windows(x, kernel, **attrs, fill=0)
    patches = views.reshape(2, groups, 4 // groups, -1, math.prod(kernel))
    expected = np.einsum("ngcpk,gock->ngop", patches, weights.reshape(groups, 8 // groups, 4 // groups, -1))
    assert_same(apply("conv", x, weights, **attrs, groups=groups), expected.reshape(2, 8, *views.shape[2 : x.ndim]))


@pytest.mark.parametrize(("kernel", "attrs"), WINDOWS)
def test_pools(kernel, attrs):
    x, taps = floats(2, 3, *(7, 6, 5)[: len(kernel)]) - 5, tuple(range(-len(kernel), 0))
    views = windows(x, kernel, **attrs, fill=np.nan)
    assert_same(apply("max_pool", x, kernel=kernel, **attrs), np.nanmax(views, taps))
    assert_same(apply("average_pool", x, kernel=kernel, **attrs), np.nanmean(views, taps))
    with_padding = apply("average_pool", x, kernel=kernel, **attrs, count_include_pad=True)
    assert_same(with_padding, np.nan_to_num(views).mean(taps))


def test_ceil_mode():
    x = np.arange(1, 10, dtype="float32").reshape(1, 1, 9)
    result = apply("average_pool", x, kernel=(7,), strides=(3,), pads=((3, 3),), ceil_mode=True, count_include_pad=True)
    assert_same(result, np.float32([[[10 / 7, 4, 39 / 7, 4]]]))
    assert apply("max_pool", x, kernel=(2,), strides=(2,), ceil_mode=True).tolist() == [[[2, 4, 6, 8, 9]]]
    # A fourth window would start in the padding.
    assert apply("max_pool", x, kernel=(2,), strides=(3,), pads=((0, 1),), ceil_mode=True).tolist() == [[[2, 5, 8]]]


def test_symbolic_sizes_flow_through_without_run_time_checks():
    b = GraphBuilder()
    x = b.input("x", ("n", 4, "h", 6))
    n, _, h, _ = x.shape
    y = b.max_pool(b.conv(x, floats(8, 2, 3, 3), pads=((1, 1), (1, 1)), groups=2), kernel=(1, 2), strides=(1, 2))
    y = b.reshape(b.transpose(b.concat(y, y, axis=2), perm=(0, 2, 1, 3)), shape=(n, 2 * h, 24))
    y = b.layer_norm(b.softmax(b.matmul(y, floats(24, 5)), axis=1), 1.0, 0.0)
    y = b.reduce_mean(b.slice(y, starts=(0, h, 0), sizes=(n, h, 5)), axes=(2,))
    assert y.shape == (n, h)
    for node in b.nodes:
        [result] = find_operator(node.op).sample([value.type for value in node.inputs], node.attrs)[1]
        assert not any(getattr(each, "op", None) == "require" for each in nodes.walk(result.op.body)), node.op


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "cause"),
    [
        ("add", [floats(2), floats(3)], {}, "2 meets 3"),
        ("add", [floats(2), [1, 2]], {}, "mix float32 and int64"),
        ("add", [[True], [True]], {}, "expected numbers"),
        ("exp", [[1]], {}, "expected floats"),
        ("where", [floats(2)] * 3, {}, "not bool"),
        ("gelu", [floats(2)], {"approximate": "fast"}, "not one of 'none', 'tanh'"),
        ("reshape", [floats(6)], {"shape": (4,)}, "6 elements"),
        ("reshape", [floats(6)], {"shape": (-1,)}, "not between 0"),
        ("reshape", [floats(6)], {"shape": 6}, "not a tuple"),
        ("transpose", [floats(2, 3)], {"perm": (0, -2)}, "twice"),
        ("transpose", [floats(2, 3)], {"perm": (0,)}, "needs 2"),
        ("broadcast_to", [floats(2, 3)], {"shape": (1, 3)}, "does not broadcast"),
        ("slice", [floats(5)], {"starts": (1,), "sizes": (3,), "steps": (2,)}, "from 1 to 5"),
        ("slice", [floats(5)], {"starts": (1,), "sizes": (3,), "steps": (0,)}, "step"),
        ("pad", [floats(5)], {"pads": ((-1, 0),)}, "not between 0"),
        ("pad", [floats(0)], {"pads": ((1, 0),), "mode": "edge"}, "empty axis"),
        ("pad", [[1]], {"pads": ((1, 0),), "value": 0.5}, "not a value of int64"),
        ("concat", [floats(2, 3), floats(3, 2)], {"axis": 0}, "only along axis 0"),
        ("concat", [], {"axis": 0}, "nothing"),
        ("gather", [floats(2), floats(2)], {}, "expected integers"),
        ("gather_elements", [floats(2, 2), [[0]] * 3], {"axis": 1}, "3 indices for 2"),
        ("softmax", [floats(2)], {"axis": 1}, "no axis 1"),
        ("layer_norm", [floats(3), floats(2, 3), floats(3)], {}, "the scale"),
        ("batch_norm", [floats(1, 3), *[floats(3)] * 3, floats(2)], {}, "the variance"),
        ("matmul", [floats(2, 3), floats(4, 5)], {}, "3 columns"),
        ("matmul", [floats(), floats(4, 5)], {}, "scalar"),
        ("conv", [floats(1, 3, 5), floats(4, 2, 3)], {}, "3 channels"),
        ("conv", [floats(1, 4, 5), floats(3, 2, 3)], {"groups": 2}, "2 groups"),
        ("conv", [floats(1, 2, 2), floats(4, 2, 3)], {}, "covers 3"),
        ("max_pool", [floats(1, 2, 4)], {"kernel": (2,), "strides": (0,)}, "less than 1"),
        ("max_pool", [floats(4, 4)], {"kernel": (2,)}, "spatial axes"),
    ],
)
def test_refusals_name_the_operator_and_the_cause(op, operands, attrs, cause):
    with pytest.raises(ModelError, match=rf"^{op}\(.*{cause}"):
        apply(op, *operands, **attrs)
