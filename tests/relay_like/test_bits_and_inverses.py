"""The bitwise operators and the inverse functions, compiled and folded, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.graphs import run_graph
from tilewright.relay_like import GraphBuilder


def both_ways(op, *arrays, **attrs):
    b = GraphBuilder()
    feeds = {f"x{n}": array for n, array in enumerate(arrays)}
    graph = b.finish(b.call(op, *[b.input(name, x.shape, x.dtype) for name, x in feeds.items()], **attrs))
    return [*tw.compile(graph, log=False).run(feeds), *run_graph(graph, feeds)]


def assert_within_ulps(op, *arrays):
    with np.errstate(all="ignore"):
        expected = getattr(np, f"arc{op[1:]}")(*[x.astype("longdouble") for x in arrays]).astype(arrays[0].dtype)
    for result in both_ways(op, *arrays):
        np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(expected.dtype).eps, atol=0, strict=True)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", ["asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_near_zero_one_and_infinity(op, dtype):
    limits = np.finfo(dtype)
    small = np.geomspace(float(limits.tiny) * 4, 1, 500)
    near = np.geomspace(float(limits.eps), 1, 500)
    x = np.concatenate([small, 1 / small, 1 - near, 1 + near, np.linspace(0, 4, 1001), [limits.max, np.inf, np.nan]])
    assert_within_ulps(op, np.concatenate([x, -x]).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_atan2_in_every_quadrant(dtype):
    sizes = np.array([0, 1e-10, 0.4, 1, 2.5, 1e10, np.inf, np.nan], dtype)
    x = np.concatenate([sizes, -sizes])
    assert_within_ulps("atan2", x[:, None], x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_bits(dtype):
    x = np.array([0, 1, 5, 7, 8, 63, 64, 100, -1, -77]).astype(dtype)
    functions = {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    for op, function in (functions | {"shift_left": np.left_shift, "shift_right": np.right_shift}).items():
        for result in both_ways(op, x[:, None], x):
            np.testing.assert_array_equal(result, function(x[:, None], x), strict=True)
    for result in both_ways("bit_not", x):
        np.testing.assert_array_equal(result, ~x, strict=True)


def test_bit_cast():
    for result in both_ways("bit_cast", np.float32([1, -0.0]), dtype="uint32"):
        np.testing.assert_array_equal(result, np.uint32([0x3F800000, 1 << 31]), strict=True)
    with pytest.raises(tw.ModelError, match="differ in width"):
        both_ways("bit_cast", np.float32([1]), dtype="int64")
