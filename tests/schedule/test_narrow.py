"""`narrow` keeps its error bound whatever the data, against products in float64."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import run
from tests.slices import seeds
from tilewright import te

KINDS = [("int16", None), ("int8", None), ("int8", 0), ("int8", 1), ("bfloat16", None)]


def product(m, k, n, constant=False):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B", constant=constant)
    step = te.reduce_axis((0, k))
    return A, B, te.compute((m, n), lambda i, j: te.sum(A[i, step] * B[step, j], axis=step), name="C")


def multiplied(a, b, dtype, unsigned=None, constant=False):
    A, B, C = product(*a.shape, b.shape[1], constant)
    s = tw.create_schedule(C.op)
    s.narrow(C, dtype, unsigned)
    s[C].sum_in_blocks(512) if dtype == "bfloat16" else None
    return run({A: a, B: b}, [C], s)[0]


def hard_rows(rng, k, extreme):
    """Ordinary, constant, zero, with an outlier, one-hot, alternating, huge and tiny."""
    rows = rng.standard_normal((8, k))
    rows[1], rows[2], rows[4], rows[5] = -0.7, 0, 0, (-1) ** np.arange(k)
    rows[3, rng.integers(k)], rows[4, 0] = 1e4, 3
    return (rows * np.array([1] * 6 + [extreme, 1 / extreme])[:, None]).astype(np.float32)


def bound(a, b, dtype):
    """As the manual states it."""
    (norm_a, norm_b), k = (np.linalg.norm(x.astype(float), axis=1) for x in (a, b)), a.shape[1]
    each = {"int16": math.sqrt(k) / 2**16, "int8": math.sqrt(k) / 253, "bfloat16": 2**-8}[dtype]
    return (2 * each + each**2 + 1e-5) * np.outer(norm_a, norm_b) + 1e-35


@pytest.mark.parametrize("seed", seeds(3, 30))
@pytest.mark.parametrize(("dtype", "unsigned"), KINDS)
def test_no_sum_overflows(dtype, unsigned, seed):
    rng = np.random.default_rng(seed)
    k = (65_536, 2, 151, 200_000)[seed] if seed < 4 else int(2 ** rng.uniform(1, 16))
    a, b = hard_rows(rng, k, 1e30), hard_rows(rng, k, 100)
    found = multiplied(a, np.ascontiguousarray(b.T), dtype, unsigned, constant=seed % 2 == 0)
    expected = a.astype(float) @ b.T
    assert (abs(found - expected) <= bound(a, b, dtype)).all()
    # Equal rows meet the limit on the sum, where the bound of int8 would hide an overflow.
    np.testing.assert_allclose([found[1, 1], found[5, 5]], [expected[1, 1], expected[5, 5]], rtol=0.02)
    assert not found[2].any() and not found[:, 2].any()


@pytest.mark.parametrize(("dtype", "unsigned"), KINDS)
def test_what_is_not_finite_reaches_its_own_row_alone(dtype, unsigned):
    a, b = np.random.default_rng(0).standard_normal((2, 6, 6), np.float32)
    clean = multiplied(a, b, dtype, unsigned)
    a[1, 2], a[3, 0], a[4, 5] = np.nan, -np.inf, -3e38
    found = multiplied(a, b, dtype, unsigned)
    assert not np.isfinite(found[[1, 3]]).any()
    np.testing.assert_array_equal(found[[0, 2, 5]], clean[[0, 2, 5]])


@pytest.mark.parametrize(
    ("arguments", "message"), [(["float16"], "int16, int8, bfloat16"), (["int16", 0], "unsigned is 0 or 1")]
)
def test_other_dtypes_are_refused(arguments, message):
    C = product(4, 4, 4)[2]
    with pytest.raises(tw.ScheduleError, match=message):
        tw.create_schedule(C.op).narrow(C, *arguments)


def test_a_length_that_is_not_fixed_is_refused():
    C = product(4, te.var("k"), 4)[2]
    with pytest.raises(tw.ScheduleError, match="fixed length"):
        tw.create_schedule(C.op).narrow(C, "int16")


def test_a_split_with_a_tail_is_refused():
    C = product(4, 4, 4)[2]
    s = tw.create_schedule(C.op)
    s[C].split(C.op.axis[0], 3)
    with pytest.raises(tw.ScheduleError, match="call narrow first"):
        s.narrow(C, "int16")
