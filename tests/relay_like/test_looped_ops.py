"""The operators with hand-written loops, compiled and compared with NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.errors import ExecutionError, ModelError
from tilewright.relay_like import GraphBuilder, from_text, to_text

SOME_DTYPES = ["bool", "int8", "uint64", "float16", "float32"]
OTHER_DTYPES = ["uint8", "int16", "uint16", "int32", "uint32", "int64", "bfloat16", "float64"]
DTYPES = [*SOME_DTYPES, *(pytest.param(dtype, marks=pytest.mark.full) for dtype in OTHER_DTYPES)]
COMBINE = {"none": lambda old, new: new, "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def compiled(op, *arrays, opt_level=2, **attrs):
    b = GraphBuilder()
    results = b.call(op, *[b.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)], **attrs)
    return tw.compile(b.finish(results), threads=2, log=False, opt_level=opt_level)


def apply(op, *arrays, **attrs):
    return compiled(op, *arrays, **attrs)(*arrays)


def small(*shape, dtype="float32", seed=0):
    """Whole numbers with many ties. Unsigned ones wrap, and so reach the top of their range."""
    numbers = np.random.default_rng([seed, *shape]).integers(-3, 4, shape)
    return np.asarray(numbers > 0 if dtype == "bool" else numbers).astype(getattr(ml_dtypes, dtype, dtype))


def awkward(*shape, dtype):
    x, rng = small(*shape, dtype=dtype), np.random.default_rng(shape)
    if dtype != "bool":
        limits = np.iinfo(dtype) if "int" in dtype else None
        for value in (limits.min, limits.max) if limits else (np.nan, -np.nan, np.inf, -np.inf, -0.0):
            x[rng.random(shape) < 0.03] = value
    return x


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = "float64" if "float" in actual.dtype.name else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def ranks(x):
    """Integers in the order of `x`, with NaN last."""
    wide = x.astype("float64") if "float" in x.dtype.name else x
    return np.unique(wide, return_inverse=True)[1].reshape(x.shape)


def check_top_k(x, k, axis, largest, **options):
    values, positions = apply("top_k", x, k=k, axis=axis, largest=largest, **options)
    expected = np.argsort(-ranks(x) if largest else ranks(x), axis, kind="stable").take(np.arange(k), axis)
    assert_same(positions, expected)
    assert_same(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_k_is_stable_and_takes_nan_for_largest(dtype):
    check_top_k(awkward(3, 201, dtype=dtype), 23, 1, True)
    check_top_k(awkward(30, 21, dtype=dtype), 1, 1, True)
    check_top_k(awkward(30, 9, dtype=dtype), 8, 1, False)
    check_top_k(awkward(67, 2, dtype=dtype), 67, 0, False, opt_level=0)


@pytest.mark.parametrize(
    ("shape", "k", "axis"),
    [((1,), 1, 0), ((16,), 1, 0), ((5, 3000, 2), 5, -2), ((4, 7), 0, 1), ((0, 7), 2, 1), ((3, 0), 0, 1)],
)
def test_top_k_of_awkward_shapes(shape, k, axis):
    check_top_k(np.random.default_rng(0).standard_normal(shape), k, axis, True)


@pytest.mark.parametrize("largest", [False, True])
def test_top_k_of_a_sorted_row(largest):
    check_top_k(np.arange(1000, dtype="int32"), 9, 0, largest)


@pytest.mark.parametrize(("length", "k"), [(70, 1), (64, 2), (33, 33), (100, 7), (5003, 50), (1400, 1400), (9001, 700)])
def test_top_k_of_rows_in_any_order(length, k):
    """Random, with ties, constant, sorted both ways, and with all the best in one of the groups that set the bar."""
    noise, at = np.random.default_rng(length).standard_normal(length), np.arange(length)
    rows = [noise, awkward(length, dtype="float32"), 0 * at, at, -at, noise + 9 * (at % 16 == 3)]
    check_top_k(np.float32(rows), k, 1, True)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_top_k_of_nothing_but_the_extreme_keys(dtype):
    limits = np.iinfo(dtype)
    check_top_k(np.repeat(np.array([[limits.min], [limits.max]], dtype), 300, 1), 20, 1, True)


def test_a_scatter_copies_all_of_a_large_tensor():
    x = np.arange(251 * 333, dtype="float32").reshape(251, 333)
    check_scatter_nd(x, (40,), 1, "none")


@pytest.mark.parametrize("dtype", DTYPES)
def test_distinct_rows(dtype):
    x = awkward(150, 2, dtype=dtype)
    _, *expected = np.unique(ranks(x), return_index=True, return_inverse=True, return_counts=True, axis=0)
    firsts, inverse, counts, total = apply("distinct_rows", x)
    for actual, wanted in zip((firsts[:total], inverse, counts[:total]), expected):
        assert_same(actual, wanted.reshape(-1))
    assert not firsts[total:].any() and not counts[total:].any()


def scattered(x, places, updates, reduction):
    result = x.copy()
    with np.errstate(all="ignore"):
        for place, update in zip(places, updates, strict=True):
            result[place] = COMBINE[reduction](result[place], update)
    return result


def check_scatter_elements(x, shape, axis, reduction, **options):
    indices = np.random.default_rng(shape).integers(-x.shape[axis], x.shape[axis], shape)
    updates = awkward(*shape, dtype=x.dtype.name)
    places = [(*at[:axis], indices[at], *at[axis + 1 :]) for at in np.ndindex(shape)]
    actual = apply("scatter_elements", x, indices, updates, axis=axis, reduction=reduction, **options)
    assert_same(actual, scattered(x, places, updates.reshape(-1), reduction))


def check_scatter_nd(x, rows, depth, reduction, **options):
    sizes = np.array(x.shape[:depth], "int32")
    indices = np.random.default_rng(depth).integers(-sizes, sizes, (*rows, depth), "int32")
    updates = awkward(*rows, *x.shape[depth:], dtype=x.dtype.name)
    places, slices = [tuple(indices[at]) for at in np.ndindex(rows)], [updates[at] for at in np.ndindex(rows)]
    actual = apply("scatter_nd", x, indices, updates, reduction=reduction, **options)
    assert_same(actual, scattered(x, places, slices, reduction))


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_scatters_apply_duplicates_in_order(dtype, reduction):
    check_scatter_elements(small(3, 4, 5, dtype=dtype), (2, 9, 3), 1, reduction)
    check_scatter_nd(small(4, 7, 3, dtype=dtype), (2, 3), 1, reduction, opt_level=0)


def test_scatters_of_awkward_shapes():
    check_scatter_elements(small(90, 50), (90, 100), 1, "add")
    check_scatter_elements(small(5, 2), (0, 2), 0, "none")
    check_scatter_elements(small(1), (1,), 0, "add")
    for rows, depth in [((9,), 2), ((), 1), ((0,), 1), ((2,), 0)]:
        check_scatter_nd(small(3, 4), rows, depth, "add")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_index_out_of_range_is_an_error(dtype):
    x, fine = small(3, 4), np.zeros((1, 2), dtype)
    cases = [("scatter_elements", small(1, 2)), ("scatter_nd", small(1))]
    for op, updates in cases:
        model = compiled(op, x, fine, updates)
        for stray in (4, -5, np.iinfo(dtype).min, np.iinfo(dtype).max):
            with pytest.raises(ExecutionError, match="out of range"):
                model(x, np.array([[0, stray]], dtype), updates)
        model(x, fine, updates)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "kind", "exclusive", "reverse"),
    [
        ((7,), 0, "float32", "sum", False, False),
        ((3, 5, 7, 3), 1, "float64", "prod", True, True),
        ((100, 90), -1, "int64", "sum", True, False),
        ((9, 33), 0, "uint8", "prod", False, True),
        ((1, 1), 1, "int32", "prod", True, False),
        ((3, 0, 2), 1, "float32", "sum", False, False),
        ((3, 2, 0), 1, "float32", "sum", False, False),
    ],
)
def test_cumulative(shape, axis, dtype, kind, exclusive, reverse):
    x = small(*shape, dtype=dtype)
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], kind == "prod"), rows[:-1]])
    expected = getattr(np, f"cum{kind}")(rows, 0, dtype)[:: -1 if reverse else 1]
    actual = apply("cumulative", x, axis=axis, kind=kind, exclusive=exclusive, reverse=reverse)
    assert_same(actual, np.moveaxis(expected, 0, axis))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_accumulate_in_float32(dtype):
    assert_same(apply("cumulative", np.ones(5000, dtype), axis=0), np.arange(1.0, 5001).astype(dtype))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 2, 3, 3), (40, 19, 19), (2, 0, 0), (0, 3, 3)])
def test_det(shape):
    x = np.random.default_rng(shape).standard_normal(shape)
    np.testing.assert_allclose(apply("det", x), np.asarray(np.linalg.det(x)), rtol=1e-10, strict=True)


def test_det_pivots_and_keeps_nan():
    x = np.float16([[[0, 1], [1, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 2]], [[0, 1], [np.nan, 2]], [[0, np.nan], [0, 2]]])
    assert_same(apply("det", x), np.float16([-1, 0, 0, np.nan, np.nan]))


@pytest.mark.parametrize("opt_level", [0, 2])
def test_loops_over_constants_stay_kernels(opt_level):
    b = GraphBuilder()
    sums = b.cumulative(np.float32([3, -1, 2]), axis=0)
    values, positions = b.top_k(sums, k=2)
    changed = b.scatter_elements(b.input("x", (3,)), positions, b.mul(values, 2.0))
    model = tw.compile(
        b.finish(b.scatter_nd(changed, np.int64([[1]]), np.float32([9]))), log=False, opt_level=opt_level
    )
    assert_same(model(np.zeros(3, "float32")), np.float32([6, 9, 8]))


def test_symbolic_sizes_and_the_text_form():
    b = GraphBuilder()
    values, _ = b.top_k(b.cumulative(b.input("x", ("rows", "n")), axis=0), k=2)
    model, x = tw.compile(from_text(to_text(b.finish(values))), log=False), small(3, 40)
    assert_same(model(x), np.sort(x.cumsum(0))[:, :-3:-1])


@pytest.mark.parametrize(
    ("op", "arrays", "attrs", "message"),
    [
        ("top_k", [small(3)], {"k": 4}, "only 3 elements"),
        ("cumulative", [small(3, dtype="bool")], {"axis": 0}, "expected numbers"),
        ("cumulative", [small(3)], {"axis": 0, "kind": "max"}, "not one of 'sum', 'prod'"),
        ("scatter_elements", [small(3), np.int64([0]), small(2)], {}, "one shape"),
        ("scatter_elements", [small(3, 1), np.int64([[0, 0]]), small(1, 2)], {}, "2 indices for 1 elements"),
        ("scatter_nd", [small(3), np.int64([[0, 0]]), small(1)], {}, "at most 1"),
        ("scatter_nd", [small(3, 2), np.int64([[0]]), small(1, 3)], {}, r"the shape \[1, 2\]"),
        ("scatter_nd", [small(3), small(1, 1), small(1)], {}, "expected integers"),
        ("det", [small(2, 3)], {}, "square"),
    ],
)
def test_mistakes(op, arrays, attrs, message):
    with pytest.raises(ModelError, match=message):
        compiled(op, *arrays, **attrs)
