"""Scalar operations on the emulator, and as PTX for the oldest and the newest GPUs."""

import math

import mpmath
import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal
from tests.targets import test_arithmetic as on_cpu
from tests.targets.cuda.assembled import EMULATOR, also_as_ptx, checked_ptx
from tests.targets.test_arithmetic import FLOATS, INTEGERS, all_pairs, edge_values
from tilewright import dtypes, te

LANES = 8
SAMPLES = [400, pytest.param(10_000, marks=pytest.mark.full)]


def compute_all(functions, arrays, mode="scalar", architectures=(75, 90)):
    """Each function applied to the elements of `arrays`, in one launch."""
    count = len(arrays[0])
    arrays = [np.resize(array, -(-count // LANES) * LANES) for array in arrays]
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    outputs = te.compute(arrays[0].shape, lambda i: tuple(f(*[x[i] for x in inputs]) for f in functions))
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    s = tw.create_schedule(outputs[0].op)
    [axis], stage = outputs[0].op.axis, s[outputs[0]]
    if mode == "vector":
        axis, lanes = stage.split(axis, LANES)
        stage.vectorize(lanes)
    for loop, tag in zip(stage.split(axis, 64), ("blockIdx.x", "threadIdx.x")):
        stage.bind(loop, te.thread_axis(tag))
    results = [np.empty(output.shape, dtypes.to_numpy(output.dtype)) for output in outputs]
    with also_as_ptx(*architectures):
        tw.build(s, [*inputs, *outputs], EMULATOR)(*arrays, *results)
    return [result[:count] for result in results]


def variants(all_dtypes, *quick):
    """Scalars and vectors of each dtype, of which CI runs some."""
    every = [(dtype, mode) for dtype in all_dtypes for mode in ("scalar", "vector")]
    return [pytest.param(*each, marks=() if " ".join(each) in quick else pytest.mark.full) for each in every]


class TestAsOnTheCpu:
    @pytest.fixture(autouse=True)
    def on_gpu(self, monkeypatch):
        monkeypatch.setattr(on_cpu, "compute_all", compute_all)

    @pytest.mark.parametrize(("dtype", "mode"), variants(INTEGERS, "int8 scalar", "uint64 scalar"))
    def test_integer_operations(self, dtype, mode):
        on_cpu.test_integer_operations(dtype, mode)

    @pytest.mark.parametrize(("dtype", "mode"), variants(FLOATS, "float16 scalar", "float32 vector", "float64 scalar"))
    def test_float_operations(self, dtype, mode):
        on_cpu.test_float_operations(dtype, mode)

    @pytest.mark.parametrize("mode", ["scalar", "vector"])
    def test_logic(self, mode):
        on_cpu.test_logic(mode)

    @pytest.mark.parametrize(
        ("dtype", "mode"), variants(dtypes.BITS, "float64 scalar", "float16 scalar", "bool vector")
    )
    def test_casts(self, dtype, mode):
        on_cpu.test_casts(dtype, mode)

    @pytest.mark.parametrize(("dtype", "mode"), variants(["float16", "float32", "float64"], "float16 vector"))
    def test_mathematical_functions(self, dtype, mode):
        on_cpu.test_mathematical_functions(dtype, mode)

    def test_float32_polynomials(self):
        x = np.concatenate([any_bits("float32", 20_000), np.linspace(-10, 10, 20_001, dtype="float32")])
        results = compute_all([getattr(te, name) for name in on_cpu.ULPS], [x])
        for (name, (exact, ulps)), result in zip(on_cpu.ULPS.items(), results):
            with np.errstate(all="ignore"):
                on_cpu.assert_within_ulps(result, exact(x.astype("float64")), ulps, name)


def any_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def assert_same_bits(actual, expected):
    """Zeros have a sign, but all NaNs are alike."""
    assert_equal(actual, expected)
    assert_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def worst_error(ours, by_libm, precisely, *arrays):
    """In ulp. Where the C library gives a zero, an infinity or NaN, ours must be the same."""
    [actual] = compute_all([ours], arrays)
    with np.errstate(all="ignore"):
        rounded = by_libm(*[array.astype("float64") for array in arrays]).astype(actual.dtype)
        special = ~np.isfinite([rounded, *arrays]).all(0) | (rounded == 0) | (arrays[-1] == 0)
        assert_same_bits(actual[special], rounded[special])
    errors, limits = [], np.finfo(actual.dtype)
    with mpmath.workprec(120):
        for found, *operands in zip(*[array[~special].tolist() for array in (actual, *arrays)]):
            exact = precisely(*map(mpmath.mpf, operands))
            exponent = max(mpmath.frexp(exact)[1] - 1, limits.minexp)
            errors.append(float(mpmath.ldexp(abs(found - exact), limits.nmant - exponent)))
    return np.max(errors)


def arguments(name, dtype, count):
    """Some from everywhere, and as many from each place where the function is hard."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([-1, 1], count) * 2 ** rng.uniform(-60, 60, count)
    # The last is the float64 that lies nearest to a multiple of pi / 2.
    zeros = [*np.round(2 ** rng.uniform(0, 40, count)) * math.pi / 2, 2.0**30, 6381956970095103 * 2.0**797]
    hard = {
        "exp": [*rng.uniform(-750, 712, count), 709.782712893384, -745.1332191019411],
        "log": 1 + sizes,
        "tanh": rng.uniform(-21, 21, count),
        "erf": rng.uniform(-6.5, 6.5, count),
    }.get(name, zeros)
    with np.errstate(over="ignore"):
        chosen = np.concatenate([hard, sizes, rng.uniform(-2, 2, count)]).astype(dtype)
    return np.concatenate([chosen, any_bits(dtype, count), edge_values(dtype)])


ULPS = {"float32": 0.501, "float64": 1}


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float64") for name in ("exp", "log", "tanh", "erf", "sin", "cos")),
        ("sin", "float32"),
        ("cos", "float32"),
    ],
)
def test_functions_are_as_accurate_as_stated(name, dtype, count):
    by_libm = on_cpu.erf if name == "erf" else getattr(np, name)
    error = worst_error(getattr(te, name), by_libm, getattr(mpmath, name), arguments(name, dtype, count))
    print(f"{error:.3f} ulp")
    assert error <= ULPS[dtype]


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize("dtype", ULPS)
def test_powers_are_as_accurate_as_stated(dtype, count):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    near_one = 1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-limits.nmant, -1, count)
    x = np.concatenate(
        [np.abs(any_bits(dtype, count)), near_one.astype(dtype), rng.uniform(0.5, 2, count).astype(dtype)]
    )
    with np.errstate(all="ignore"):
        # The results span the whole range, at whose ends an error in the logarithm counts most.
        y = (rng.uniform(limits.minexp - limits.nmant, limits.maxexp, x.size) / np.log2(x)).astype(dtype)
    small = np.array(np.meshgrid(np.arange(-12, 13), np.arange(-9, 9, 0.5)), dtype).reshape(2, -1)
    x, y = (np.concatenate(each) for each in zip((x, y), small, all_pairs(dtype)))
    error = worst_error(te.power, np.power, mpmath.power, x, y)
    print(f"{error:.3f} ulp")
    assert error <= ULPS[dtype]


def test_powers_that_a_float_can_hold_are_exact():
    rows = [(x, y, x**y) for x in range(-40, 41) for y in range(53) if abs(x**y) < 2**53]
    rows += [(x * x, 0.5, x) for x in range(200)] + [(2, y, 2.0**y) for y in range(-1074, 1024)]
    x, y, expected = np.array(rows, "float64").T
    assert_equal(compute_all([te.power], [x, y], architectures=[80])[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(dtype):
    close = (np.random.default_rng(0).standard_normal((2, 3000)) * [[1000], [3]]).astype(dtype)
    tiny = (close * 1000 * np.finfo(dtype).smallest_subnormal).astype(dtype)
    a, b = (np.concatenate([any_bits(dtype, 3000, n), close[n], tiny[n], (close[0], tiny[1])[n]]) for n in (0, 1))
    results = compute_all([te.truncmod, te.floormod, te.floordiv], [a, b], architectures=[80])
    for result, reference in zip(results, (np.fmod, np.mod, np.floor_divide)):
        with np.errstate(all="ignore"):
            assert_same_bits(result, reference(a, b))


def test_a_product_is_rounded_before_it_is_added():
    x = np.float32([1 + 2**-12])
    with also_as_ptx() as modules:
        [result] = compute_all([lambda x: x * x - 1], [x])
    assert result.tolist() == [2**-11]
    assert "fma" not in checked_ptx(modules[0], 90)
