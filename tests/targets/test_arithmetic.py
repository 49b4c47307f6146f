"""Every scalar operation and cast on every dtype, at the edges of its range, against NumPy."""

import math
import operator

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import RUNNABLE_TARGETS, assert_equal, run
from tilewright import dtypes, te
from tilewright.te.evaluate import evaluate

FLOATS = [dtype for dtype in dtypes.BITS if dtypes.is_float(dtype)]
INTEGERS = [dtype for dtype in dtypes.BITS if dtypes.is_integer(dtype)]
MODES = ["scalar", "vector", "evaluated"]


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        (lo, hi), bits = dtypes.integer_range(dtype), dtypes.BITS[dtype]
        values = [lo, lo + 1, -100, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, 2049, hi // 2, hi - 1, hi]
        return np.array([value for value in values if lo <= value <= hi], dtype)
    sizes = [
        0,
        1e-320,
        1e-42,
        1e-7,
        0.1,
        0.5,
        1,
        1.5,
        2.5,
        3,
        7.25,
        127.9,
        256,
        65504,
        2**31,
        2**32,
        2**63,
        3e38,
        1e308,
    ]
    with np.errstate(over="ignore"):
        return np.array([math.nan, math.inf, -math.inf, *sizes, *[-float(x) for x in sizes]]).astype(
            dtypes.to_numpy(dtype)
        )


def compute_all(functions, arrays, mode, target="cpu"):
    """Each function applied to the elements of `arrays`."""
    inputs = {te.placeholder(array.shape, array.dtype): array for array in arrays}
    outputs = [te.compute(arrays[0].shape, lambda i, f=f: f(*[x[i] for x in inputs])) for f in functions]
    if mode == "evaluated":
        return evaluate(outputs, inputs)
    s = tw.create_schedule(outputs)
    for output in outputs if mode == "vector" else ():
        s[output].vectorize(output.op.axis[0])
    return run(inputs, outputs, s, target)


def check(table, arrays, mode, zero_sign_is_free=()):
    results = compute_all([ours for ours, _ in table.values()], arrays, mode)
    for (name, (_, theirs)), actual in zip(table.items(), results):
        with np.errstate(all="ignore"):
            expected = theirs(*arrays)
            assert actual.dtype == expected.dtype, name
            if dtypes.is_float(actual.dtype.name):
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                signs = (np.signbit(actual) == np.signbit(expected)) | (actual != 0)
                assert signs.all() or name in zero_sign_is_free, (name, [array[~signs] for array in arrays])
        assert_equal(actual, expected, name)


def all_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype))]


def same_in_both(*names):
    return {name: (getattr(operator, name),) * 2 for name in names}


def exactly(function):
    """`function` on Python's integers, wrapped to the dtype."""

    def apply(*arrays):
        results = [function(*map(int, values)) % 2**64 for values in zip(*arrays)]
        return np.array(results, np.uint64).astype(arrays[0].dtype)

    return apply


def in_float32(function):
    """A 16-bit float is computed as a float32, and rounded once."""
    return lambda *xs: function(*[x.astype(np.result_type("f4", f"f{x.itemsize}")) for x in xs]).astype(xs[0].dtype)


def towards_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


ORDER = same_in_both("lt", "le", "gt", "ge", "eq", "ne") | {"min": (te.min, np.minimum), "max": (te.max, np.maximum)}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operations(dtype, mode):
    table = ORDER | same_in_both("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")
    table["truncdiv"] = te.truncdiv, exactly(towards_zero)
    table["truncmod"] = te.truncmod, exactly(lambda a, b: a - b * towards_zero(a, b) if b else 0)
    for name, function in {
        "negative": lambda a, b: -a,
        "abs": lambda a, b: abs(a),
        "invert": lambda a, b: ~a,
        "cube": lambda a, b: a**3,
        "by constants": lambda a, b: a // 7 + b % 8 + (a >> 2) + (b << 5),
        "by zero": lambda a, b: a // 0 + b % 0,
    }.items():
        table[name] = function, function
    check(table, all_pairs(dtype), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operations(dtype, mode):
    table = ORDER | same_in_both("add", "sub", "mul", "truediv")
    table["floordiv"] = te.floordiv, in_float32(np.floor_divide)
    table["floormod"] = te.floormod, in_float32(np.mod)
    table["truncmod"] = te.truncmod, in_float32(np.fmod)
    table["relu"] = lambda a, b: te.max(a, 0), lambda a, b: np.maximum(a, np.zeros_like(a))
    table["select"] = lambda a, b: te.if_then_else(a < b, a, -b), lambda a, b: np.where(a < b, a, -b)
    for name in ("abs", "sqrt", "floor", "ceil", "trunc", "round", "isnan", "isinf"):
        theirs = np.rint if name == "round" else getattr(np, name)
        table[name] = lambda a, b, name=name: getattr(te, name)(a), lambda a, b, theirs=theirs: theirs(a)
    check(table, all_pairs(dtype), mode, zero_sign_is_free=("min", "max", "relu"))


@pytest.mark.parametrize("mode", MODES)
def test_logic(mode):
    table = ORDER | same_in_both("and_", "or_", "xor")
    table |= {"all": (te.all, np.logical_and), "any": (te.any, np.logical_or), "not": (lambda a, b: ~a,) * 2}
    check(table, all_pairs("bool"), mode)


def converted(array, dtype):
    """As NumPy converts, except where it has no answer: a float saturates to an integer, and NaN becomes 0."""
    if not (dtypes.is_float(array.dtype.name) and dtypes.is_integer(dtype)):
        return array.astype(dtypes.to_numpy(dtype))
    lo, hi = dtypes.integer_range(dtype)
    return np.array([0 if math.isnan(x) else int(min(max(x, lo), hi)) for x in map(float, array)], dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", dtypes.BITS)
def test_casts(source, mode):
    table = {to: (lambda x, to=to: x.astype(to), lambda x, to=to: converted(x, to)) for to in dtypes.BITS}
    for to in dtypes.BITS:
        if dtypes.BITS[to] == dtypes.BITS[source] and "bool" not in (to, source):
            table[f"as {to}"] = lambda x, to=to: te.reinterpret(x, to), lambda x, to=to: x.view(dtypes.to_numpy(to))
    check(table, [edge_values(source)], mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_a_double_is_rounded_to_16_bits_once(dtype, ulp, mode):
    """In float32 the first two are ties, which would then round to even, in the wrong direction."""
    x = np.array([1 + ulp / 2 + 2**-40, 1 + 3 * ulp / 2 - 2**-40, 1 + ulp / 2, 1 + 3 * ulp / 2])
    [result] = compute_all([lambda x: x.astype(dtype)], [x], mode)
    assert result.astype(np.float64).tolist() == [1 + ulp, 1 + ulp, 1, 1 + 2 * ulp]


def test_constants_keep_their_bits():
    constants = [np.float32(1.23456789), np.float16(math.inf), np.float64(0.1), np.float32(-0.0), np.uint64(2**64 - 1)]
    constants += [np.float32(1e-45), np.int64(-(2**63)), dtypes.to_numpy("bfloat16").type(-3.14), np.bool_(True)]
    results = run({}, [te.compute((), lambda value=value: te.const(value)) for value in constants])
    assert [result.tobytes() for result in results] == [value.tobytes() for value in constants]


# Functions that are approximated.

erf = np.vectorize(math.erf, otypes=[np.float64])
ULPS = {"exp": (np.exp, 2), "log": (np.log, 2), "tanh": (np.tanh, 8), "erf": (erf, 8)}


def assert_within_ulps(actual, exact, ulps, what):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        special = ~np.isfinite(rounded) | (exact == 0)
        assert_equal(actual[special], rounded[special], what)
        errors = np.abs(actual.astype(np.float64) - exact)[~special] / np.spacing(np.abs(rounded[~special]))
    assert errors.max() <= ulps, what


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_float32_polynomials_are_as_accurate_as_stated(target):
    everywhere = np.arange(0, 2**32, 65521, np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([everywhere, np.linspace(-10, 10, 100_001, dtype=np.float32), edge_values("float32")])
    results = compute_all([getattr(te, name) for name in ULPS], [x], "vector", target)
    for (name, (exact, ulps)), result in zip(ULPS.items(), results):
        with np.errstate(all="ignore"):
            assert_within_ulps(result, exact(x.astype(np.float64)), ulps, name)
    assert all(np.nanmax(np.abs(result)) == 1 for result in results[2:])


def any_floats(seed, count=100_000):
    return np.random.default_rng(seed).integers(0, 2**32, count, np.uint32).view(np.float32)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_sin_and_cos_of_any_float32(target):
    rng = np.random.default_rng(0)
    near_zeros = np.concatenate([np.arange(1, 5000), rng.integers(0, 2**24, 100_000)]) * (np.pi / 2)
    x = np.concatenate([any_floats(0), np.float32(near_zeros), np.float32(rng.uniform(-10, 10, 50_000))])
    x = np.concatenate([x, edge_values("float32")])
    sine, cosine = compute_all([te.sin, te.cos], [x], "vector", target)
    with np.errstate(all="ignore"):
        assert_within_ulps(sine, np.sin(x.astype(np.float64)), 1, "sin")
        assert_within_ulps(cosine, np.cos(x.astype(np.float64)), 1, "cos")
    assert (np.signbit(sine) == np.signbit(x))[x == 0].all()


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_powers_of_any_float32s(target):
    rng = np.random.default_rng(0)
    specials = np.float32([*edge_values("float32"), 1e-45, -1e-45, 2, -2, 2**24 - 1, 1 - 2**24, 2**24 + 2, 1 + 2**-23])
    edges, whole = np.meshgrid(specials, specials), np.meshgrid(np.arange(-12, 13), np.arange(7))
    with np.errstate(all="ignore"):
        bases = np.abs(np.concatenate([any_floats(1), np.float32(rng.uniform(0.5, 2, 100_000))]))
        exponents = rng.uniform(-155, 130, len(bases)) / np.log2(bases)  # The results cover the range of float32.
        x, y = (
            np.concatenate([a.ravel(), b.ravel(), c, any_floats(n)]).astype(np.float32)
            for n, (a, b, c) in enumerate(zip(whole, edges, (bases, exponents)))
        )
        [result] = compute_all([te.power], [x, y], "vector", target)
        exact = np.power(x.astype(np.float64), y.astype(np.float64))
        assert_within_ulps(result, exact, 0.6, "pow")
    assert (np.signbit(result) == np.signbit(exact))[~np.isnan(exact)].all()
    assert result[: whole[0].size].tolist() == np.power(*whole).ravel().tolist()


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_remainders_of_any_float32s_are_exact(target):
    rng, divisors = np.random.default_rng(0), any_floats(2)
    with np.errstate(all="ignore"):
        multiples = np.float32(divisors * np.round(2 ** rng.uniform(0, 31, len(divisors))))
        a, b = np.concatenate([any_floats(3), multiples]), np.tile(divisors, 2)
        assert_equal(compute_all([te.truncmod], [a, b], "vector", target)[0], np.fmod(a, b), "truncmod")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_mathematical_functions(dtype, mode):
    table = {getattr(te, name): bounds for name, bounds in ULPS.items()} | {te.sin: (np.sin, 2), te.cos: (np.cos, 2)}
    table[lambda x: te.power(x, 2.5)] = lambda x: np.power(x, 2.5), 2
    table[lambda x: te.power(0.5, x)] = lambda x: np.power(0.5, x), 2
    x = edge_values(dtype)
    for (exact, ulps), result in zip(table.values(), compute_all(table, [x], mode)):
        with np.errstate(all="ignore"):
            assert_within_ulps(result, exact(x.astype(np.float64)), ulps, str(exact))
