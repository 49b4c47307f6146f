"""The vector unit against Python's own integers and floats."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.runtime.npu.programs import simulator
from tilewright.runtime.npu.operations import INTEGERS

FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -7.0, 300.25, 1e20, -1e20, math.inf, -math.inf, math.nan]


def run(line, operands, dtype, count):
    """Runs `line`, in which {0}, {1} and so on are the operands' places, and whose result is at acc@0."""
    places = [f"spad@{n * 16384}:{x.dtype}" for n, x in enumerate(operands)]
    loads = [f".constant {n}\nload {x.size} {places[n]} <- dram({n})@0:{x.dtype}" for n, x in enumerate(operands)]
    store = f"store {count} dram({len(operands)})@0:{dtype} <- acc@0:{dtype}"
    result = np.zeros(count, dtype)
    simulator("\n".join([*loads, line.format(*places), store])).run(
        [x.ravel().view(np.uint8) for x in (*operands, result)]
    )
    return result


def vector(op, dtype, *operands):
    places = " ".join(f"{{{n}}}" for n in range(len(operands)))
    count = operands[0].size
    return run(f"vector.{op} {count} acc@0:{dtype} <- {places}", operands, dtype, count)


def wrap(value, dtype):
    info = np.iinfo(dtype)
    return (int(value) - info.min) % 2**info.bits + info.min


def edges(dtype):
    info = np.iinfo(dtype)
    return [wrap(n, dtype) for n in (0, 1, 2, 7, -1, -7, info.bits - 1, info.bits, info.min, info.max, info.max - 2)]


def pairs(values, dtype):
    return np.array(list(itertools.product(values, values)), dtype).T.copy()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    bits = np.iinfo(dtype).bits
    meanings = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        "bit_and": operator.and_,
        "bit_or": operator.or_,
        "bit_xor": operator.xor,
        "min": min,
        "max": max,
        "floordiv": lambda a, b: b and a // b,
        "floormod": lambda a, b: b and a % b,
        "truncdiv": lambda a, b: b and math.trunc(Fraction(a, b)),
        "truncmod": lambda a, b: b and a - b * math.trunc(Fraction(a, b)),
        "shl": lambda a, b: a << b if 0 <= b < bits else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < bits else bits),
    }
    a, b = pairs(edges(dtype), dtype)
    for op, meaning in meanings.items():
        assert vector(op, dtype, a, b).tolist() == [wrap(n, dtype) for n in map(meaning, a.tolist(), b.tolist())], op
    for op in ("lt", "le", "eq", "ne"):
        assert vector(op, "bool", a, b).tolist() == list(map(getattr(operator, op), a.tolist(), b.tolist()))
    for op in ("neg", "abs"):
        assert vector(op, dtype, a).tolist() == [wrap(getattr(operator, op)(n), dtype) for n in a.tolist()]
    for to in INTEGERS:
        assert vector("copy", to, a).tolist() == [wrap(n, to) for n in a.tolist()]
    for source in ("float32", "float64"):
        x, info = np.array(FLOATS, source), np.iinfo(dtype)
        saturated = [0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()]
        assert vector("copy", dtype, x).tolist() == saturated


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats(dtype):
    a, b = pairs(FLOATS, dtype)
    for op, pick in (("min", min), ("max", max)):
        expected = [math.nan if math.isnan(x) or math.isnan(y) else pick(x, y) for x, y in zip(a, b)]
        np.testing.assert_array_equal(vector(op, dtype, a, b), expected)
    assert vector("ne", "bool", a, b).tolist() == list(map(operator.ne, a.tolist(), b.tolist()))
    a, b = pairs([0.5, -1.5, 2.5, 3.0, -7.0, 30.25], dtype)
    binary = {"div": operator.truediv, "floordiv": operator.floordiv, "floormod": operator.mod, "truncmod": math.fmod}
    for op, meaning in binary.items():
        np.testing.assert_array_equal(
            vector(op, dtype, a, b), np.array(list(map(meaning, a.tolist(), b.tolist())), dtype)
        )
    for op, meaning in {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round}.items():
        assert vector(op, dtype, a).tolist() == list(map(meaning, a.tolist()))
    x, ulps = np.abs(a), 4 * np.finfo(dtype).eps
    for op in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos"):
        np.testing.assert_allclose(vector(op, dtype, x), list(map(getattr(math, op), x.tolist())), rtol=ulps)
    np.testing.assert_allclose(vector("pow", dtype, x, a / 4), list(map(math.pow, x, a / 4)), rtol=ulps)


def test_logic_bitcast_and_lookup():
    a, b = pairs([0, 2], "uint8").view(bool)  # Any byte but 0 is true.
    assert vector("and", "bool", a, b).tolist() == [False, False, False, True]
    assert vector("or", "bool", a, b).tolist() == [False, True, True, True]
    assert vector("not", "bool", a).tolist() == [True, True, False, False]
    assert vector("select", "int8", b, np.int8([1, 2, 3, 4]), np.int8([5, 6, 7, 8])).tolist() == [5, 2, 7, 4]
    assert vector("bitcast", "int32", np.float32([1, -0.0])).tolist() == [0x3F800000, -(2**31)]
    table, index = np.arange(256, dtype=np.int32) * -3, np.uint8([0, 255, 7])
    assert run("vector.lookup 3 acc@0:int32 <- {0}[0] {1}", [table, index], "int32", 3).tolist() == [0, -765, -21]


def test_a_sum_of_floats_is_taken_in_order():
    x = np.random.default_rng(0).normal(size=(5, 3, 200)).astype(np.float32)
    expected = np.ones(3, np.float32)
    for i, j, k in np.ndindex(x.shape):
        expected[j] += x[i, j, k]
    line = "vector.copy 3 acc@0:float32 <- 1:float32\nreduce.add 5x3x200 acc@0:float32[0,4,0] <- {0}"
    assert run(line, [x], "float32", 3).tolist() == expected.tolist()


def away(x):
    return int(math.copysign(math.floor(abs(Fraction(x)) + Fraction(1, 2)), x))


def rescaled(x, left, multiplier, right, mask):
    return away(Fraction(math.floor(Fraction(wrap(x * left, "int32") * multiplier, 2**31) + Fraction(1, 2)), mask + 1))


def test_fused_operations():
    rng, count, single = np.random.default_rng(0), 500, np.float32

    def integers(least, most, dtype="int32"):
        return rng.integers(least, most, count).astype(dtype)

    def scale(most_right):
        right = integers(0, most_right)
        return np.where(integers(0, 2), 2**30, integers(2**30, 2**31)).astype("int32"), right, (1 << right) - 1

    def check(op, dtype, operands, meaning):
        rows = zip(*(x if x.dtype == single else x.tolist() for x in operands))
        assert vector(op, dtype, *operands).tolist() == [meaning(*row) for row in rows], op

    def rounded(x, least, most, zero, nearest=round):
        return nearest(float(least if math.isnan(x) else min(max(x, least), most))) + zero

    x, bias, zero = integers(-900, 900), integers(-99, 99, "int16"), integers(-20, 20, "int8")
    factor = np.where(integers(0, 2), 0.25, rng.random(count))  # Quarters make ties.
    for dtype in ("float32", "float64"):
        ends = (-128.0 - zero).astype(dtype), (127.0 - zero).astype(dtype), zero
        steps = np.concatenate([FLOATS, [np.nextafter(*np.array([0.5, 0], dtype))], x / 4])[:count].astype(dtype)
        check("round_even", "int8", [steps, *ends], rounded)
        check("round_away", "int8", [steps, *ends], lambda *row: rounded(*row, away))
    check("requantize_once", "int8", [x, bias, factor, *ends], lambda x, b, s, *e: rounded((x + b) * s, *e, away))
    ends, factor = (*(end.astype(single) for end in ends[:2]), zero), factor.astype(single)
    check("requantize_float32", "int8", [x, bias, factor, *ends], lambda x, b, s, *e: rounded(single(x + b) * s, *e))
    a, b = ([integers(0, 256, "uint8"), integers(0, 256, "uint8")] for _ in range(2))
    check(
        "add_float32",
        "int8",
        [*a, factor, *b, factor[::-1].copy(), *ends],
        lambda a, az, sa, b, bz, sb, *e: rounded(single(a - az) * sa + single(b - bz) * sb, *e),
    )

    left, clamp = 1 << integers(0, 3), [zero, integers(-128, -90), integers(90, 128)]
    check("rescale", "int32", [integers(-(2**31), 2**31), left, *scale(32)], rescaled)

    def clamped(x, *rest):
        return min(max(rescaled(x, *rest[:4]) + rest[4], rest[5]), rest[6])

    def lifted(x, zero, *scale):
        return rescaled(x - zero << 20, 1, *scale)

    check("requantize_twice", "int8", [x, bias, left, *scale(6), *clamp], lambda x, b, *rest: clamped(x + b, *rest))
    back = [integers(1, 2), integers(2**30, 2**31), integers(19, 20), integers(2**19 - 1, 2**19)]
    check(
        "add_fixed",
        "int8",
        [*a, *scale(4), *b, *scale(4), *back, *clamp],
        lambda *row: clamped(lifted(*row[:5]) + lifted(*row[5:10]), *row[10:]),
    )
