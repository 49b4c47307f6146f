"""Each rounding of the quantised operators, against its definition in exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.text import from_text, to_text

HALF = Fraction(1, 2)


def run(op, *operands, inputs=(0,), **attrs):
    b = GraphBuilder()
    values = [b.input(f"x{n}", x.shape, x.dtype) if n in inputs else x for n, x in enumerate(operands)]
    graph = from_text(to_text(b.finish(b.call(op, *values, **attrs))))
    return tw.compile(graph, log=False)(*[operands[n] for n in inputs])


def away(x):
    return math.floor(abs(x) + HALF) * (1 if x >= 0 else -1)


def twice(x, scale):
    fraction, exponent = math.frexp(scale)
    product = Fraction(x * 2 ** max(exponent, 0) * away(Fraction(fraction) * 2**31), 2**31)
    return away(Fraction(math.floor(product + HALF), 2 ** max(-exponent, 0)))


ROUNDINGS = {
    "float32": lambda x, scale: round(float(np.float32(x) * np.float32(scale))),
    "once": lambda x, scale: away(Fraction(x * scale)),
    "twice": twice,
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantize(rounding, dtype):
    rng = np.random.default_rng(0)
    # Powers of two make ties, and the number below one rounds up to the next exponent.
    scales = np.array([0.5, 0.25, 2**-7, 1.0, 3.0, 1 - 2**-40, 1e-12, *10 ** rng.uniform(-7, 0, 12)])
    x = (rng.uniform(-300, 300, (200, 19)) / scales).clip(-(2**31), 2**31 - 1).astype(np.int32)
    x[:21] = np.arange(-10, 11)[:, None]
    limits = np.iinfo(dtype)
    expected = [[ROUNDINGS[rounding](int(value), float(scale)) + 7 for value, scale in zip(row, scales)] for row in x]
    result = run("requantize", x, scales, np.array(7, dtype), rounding=rounding, high=120)
    assert_equal(result, np.clip(expected, limits.min, 120).astype(dtype))


def test_the_roundings_differ_as_the_manual_says():
    x, scale, zero = np.int32([5, -5, 10, -10]), np.float64(0.25), np.int8(0)
    results = {name: run("requantize", x, scale, zero, rounding=name).tolist() for name in ROUNDINGS}
    assert results == {"float32": [1, -1, 2, -2], "once": [1, -1, 3, -3], "twice": [2, -1, 3, -3]}


@pytest.mark.parametrize(("rounding", "ties"), [("half_even", [0, 2, 2, 0, -2]), ("half_away", [1, 2, 3, -1, -2])])
def test_quantize(rounding, ties):
    x = np.float32([1, 3, 5, -1, -3, np.nextafter(np.float32(1), 0), 1e30, -np.inf, np.nan])
    result = run("quantize", x, np.float32(2), np.int8(1), rounding=rounding, low=-100)
    assert_equal(result, np.int8([*(tie + 1 for tie in ties), 1, 127, -100, -100]))


@pytest.mark.parametrize("subtract", [False, True])
@pytest.mark.parametrize("rounding", ["float32", "twice"])
def test_every_sum_of_two_bytes(rounding, subtract):
    a, b = np.arange(-128, 128, dtype=np.int8)[:, None], np.arange(0, 256, 3, dtype=np.uint8)
    sa, sb, scale = np.float32([0.031, 0.077, 0.093])
    operands = a, sa, np.int8(-9), b, sb, np.uint8(140), scale, np.int8(4)
    result = run("quantized_add", *operands, inputs=(0, 3), rounding=rounding, subtract=subtract)
    x, y, sign = a.astype(int) + 9, b.astype(int) - 140, -1 if subtract else 1
    if rounding == "float32":
        steps = np.rint(np.float32(x) * (sa / scale) + sign * np.float32(y) * (sb / scale))
    else:
        common, scaled = 2 * float(sb), np.vectorize(lambda value, by: twice(int(value), by))
        total = scaled(x << 20, float(sa) / common) + sign * scaled(y << 20, float(sb) / common)
        steps = scaled(total, common / (float(scale) * 2**20))
    assert_equal(result, np.clip(steps + 4, -128, 127).astype(np.int8))


def test_layers_that_differ_only_in_their_scales_share_a_kernel(tmp_path):
    b, weights = GraphBuilder(), np.ones((8, 8), np.int8)
    x = b.input("x", (4, 8), "uint8")  # Every CPU multiplies these as they are.
    for n in (1, 2, 3):
        x = b.requantize(b.integer_matmul(x, weights, np.uint8(n)), np.float64(0.1 + n), np.uint8(n), rounding="once")
    report = tw.compile(b.finish(x), log=False).report
    assert (report.kernels, len(report.misses)) == (3, 1)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "cause"),
    [
        ("requantize", [np.int32([1]), np.float32(1), np.int8(0)], {"rounding": "once"}, "scale is float32"),
        ("requantize", [np.int32([1]), np.float64(1), np.int8(0)], {"rounding": "up"}, "rounding is 'up'"),
        ("quantize", [np.float32([1]), np.float32(1), np.uint8(0)], {"low": -1}, "no range of uint8"),
        ("integer_matmul", [np.int8([[1, 2]]), np.int8([[1], [2]]), np.int8([1, 2])], {}, "does not broadcast"),
    ],
)
def test_refusals(op, operands, attrs, cause):
    with pytest.raises(tw.ModelError, match=cause):
        run(op, *operands, **attrs)
