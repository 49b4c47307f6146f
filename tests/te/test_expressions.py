"""Writing tensor expressions: types, refusals, and reads that may leave a tensor."""

import gc
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tilewright import te
from tilewright.te.evaluate import evaluate

A, V, I = te.placeholder((4, 6), name="A"), te.placeholder((4,), name="V"), te.placeholder((4,), "int32", "I")
k, n = te.reduce_axis((0, 6), "k"), te.var("n")
S = te.placeholder((n,), name="S")


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int8", 3, "int8"),
        ("int64", 0.5, "float32"),
        ("float16", 0.5, "float16"),
        ("bool", 2, "int32"),
        ("uint8", np.int8(1), "int16"),
        ("int64", np.float16(1), "float16"),
        ("bfloat16", np.float16(1), "float32"),
        ("float32", np.float64(1), "float64"),
    ],
)
def test_promotion(left, right, result):
    x = te.placeholder((), left)[()]
    assert (x * right).dtype == (right + x).dtype == result


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda i: V[i + 1], r"reads V\[i \+ 1\] out of bounds: at i = 3 that is V\[4\].*\n.*te.if_then_else"),
        (lambda i: V[-1], "out of bounds"),
        (lambda i: te.sum(V[k], k), "at k = 4"),
        (lambda i: te.if_then_else(i < 3, V[i + 2], 0), "at i = 2"),
        (lambda i: A[i], "2 dimensions, but is read with 1"),
        (lambda i: A[i] + 1, "2 dimensions, but is read with 1"),
        (lambda i: te.exp(A[i]), "2 dimensions, but is read with 1"),
        (lambda i: V[i] + A[i], "2 dimensions, but is read with 1"),
        (lambda i: V[i, 0], "1 dimensions, but is read with 2"),
        (lambda i: V[V[i]], "must be an integer"),
        (lambda i: V[1:], "must be an integer"),
        (lambda i: V, "index it"),
        (lambda i: V * 2, "index it"),
        (lambda i: None, "expected a number or an expression"),
        (lambda i: A[i, k], r"te.sum\(\.\.\., axis=k\)"),
        (lambda i: te.sum(A[i, k], k) / te.max(A[i, k], k), "more than one reduction"),
        (lambda i: te.sum(V[i], axis=i), "not a reduction axis"),
        (lambda i: te.sum(A[i, k], axis=[k, k]), "given twice"),
        (lambda i: te.sum(A[i, k]), "axis="),
        (lambda i: V[i] if i > 0 else 0, "Python cannot branch"),
        (lambda i: max(V[i], 0), "te.max"),
        (lambda i: te.if_then_else(V[i], 1, 0), "not a bool"),
        (lambda i: I[i] / 2, "divides integers"),
        (lambda i: V[i // 0], "divided by zero"),
        (lambda i: V[i] & 1, "takes integers"),
        (lambda i: te.exp(I[i]), "takes a float"),
        (lambda i: I[i] + 2**40, "not a value of int32"),
        (lambda i: I[i].astype("uint64") + I[i], "no integer dtype holds both"),
        (lambda i: te.reinterpret(V[i], "int64"), "same width"),
        (lambda i, j: V[i], "1 dimensions, but its function takes 2"),
    ],
)
def test_an_ill_formed_element_is_refused(element, message):
    with pytest.raises(tw.ExpressionError, match=message):
        te.compute((4,), element, "B")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.placeholder((-1,)), "not between 0"),
        (lambda: te.placeholder((2.5,)), "must be an integer"),
        (lambda: te.placeholder((2**30, 2**30)), "the limit is 2"),
        (lambda: te.placeholder((1,) * 17), "the limit is 16"),
        (lambda: te.placeholder((I[0],)), "only integers and te.var"),
        (lambda: te.reduce_axis(4), "a pair"),
        (lambda: te.reduce_axis((4, 2)), "runs backwards"),
        (lambda: te.var("x", "float32"), "te.placeholder"),
        (lambda: te.compute((n,), lambda i: S[i + 1]), "out of bounds"),
        (lambda: te.compute((1 << 30,), lambda i: V[i]), "out of bounds"),
    ],
)
def test_an_ill_formed_shape_or_range_is_refused(make, message):
    with pytest.raises(tw.ExpressionError, match=message):
        make()


def test_axes_compare_by_identity_in_python_and_by_value_in_a_kernel():
    other = te.reduce_axis((0, 6), "k")
    assert k == k and k != other and other not in [k]
    trace = te.compute((), lambda: te.sum((k == other).astype("int32") + (k != other) * 100, axis=[k, other]))
    assert run({}, [trace]) == [6 + 30 * 100]


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_an_index_from_data_is_checked_as_the_kernel_runs(dtype, vectorize):
    where = te.placeholder((3,), dtype)
    B = te.compute((3,), lambda i: V[where[i]])
    s, v = tw.create_schedule(B), whole_numbers(4)
    if vectorize:
        s[B].vectorize(B.op.axis[0])
    assert_equal(run({V: v, where: np.array([3, 0, 1], dtype)}, [B], s)[0], v[[3, 0, 1]])
    for stray in (4, np.iinfo(dtype).max, np.iinfo(dtype).min or 100):
        inputs = {V: v, where: np.array([3, stray, 1], dtype)}
        with pytest.raises(tw.ExecutionError, match="out of range"):
            run(inputs, [B], s)
        with pytest.raises(tw.ExecutionError, match="out of range"):
            evaluate([B], inputs)


@pytest.mark.parametrize("vectorize", [False, True])
def test_an_index_that_overflows_reads_nothing_stray(vectorize):
    where = te.placeholder((2,), "int64")
    for index in (lambda x, i: x + i, lambda x, i: x * 4 + i, lambda x, i: x + 3, lambda x, i: te.min(x, 3) - 1):
        B = te.compute((2,), lambda i, index=index: V[index(where[i], i)])
        s = tw.create_schedule(B)
        if vectorize:
            s[B].vectorize(B.op.axis[0])
        with pytest.raises(tw.ExecutionError):
            run({V: whole_numbers(4), where: np.array([-(2**63) + 2**60, 2**63 - 1])}, [B], s)


def test_a_guarded_read_needs_no_check():
    B = te.compute((n + 2,), lambda i: te.if_then_else(te.all(i >= 1, i < n + 1), S[i - 1], 0))
    assert "require" not in str(tw.lower(tw.create_schedule(B), [S, B]))


def test_a_read_that_is_in_bounds_only_for_some_sizes():
    B = te.compute((3,), lambda i: S[i])
    kernel, b = tw.build(tw.create_schedule(B), [S, B]), np.zeros(3, "float32")
    kernel(whole_numbers(5), b)
    assert_equal(b, whole_numbers(5)[:3])
    with pytest.raises(tw.ExecutionError):
        kernel(whole_numbers(2), b)


def test_a_float16_sum_does_not_stall():
    X, r = te.placeholder((4096,), "float16"), te.reduce_axis((0, 4096))
    assert run({X: np.ones(4096, "float16")}, [te.compute((), lambda: te.sum(X[r], r))]) == [4096]


@pytest.mark.parametrize("position", [0, 5, 10])
@pytest.mark.parametrize("reducer", [te.max, te.min])
def test_nan_wins_a_maximum_wherever_it_stands(reducer, position):
    X, r, x = te.placeholder((11,)), te.reduce_axis((0, 11)), whole_numbers(11)
    x[position] = np.nan
    B = te.compute((), lambda: reducer(X[r], r))
    s = tw.create_schedule(B)
    assert np.isnan(run({X: x}, [B], s))
    s[B].vectorize(s[B].split(r, 4)[1])
    assert np.isnan(run({X: x}, [B], s))


def test_shared_subexpressions_cost_linear_time():
    def element(i):
        x = I[i]
        for _ in range(200):
            x = te.if_then_else(x > 3, x + x * x, x + 1)
        return x

    expected = start = np.arange(4, dtype="int32")
    for _ in range(200):
        expected = np.where(expected > 3, expected + expected * expected, expected + 1)
    B = te.compute((4,), element)
    assert_equal(run({I: start}, [B])[0], expected)
    assert len(str(tw.lower(tw.create_schedule(B), [I, B]))) < 20_000


def test_a_dropped_schedule_leaves_nothing_behind():
    """The tuner makes tens of thousands of them."""
    A = te.placeholder((64, 64))
    B = te.compute((64, 64), lambda i, j: A[j, i])
    s = tw.create_schedule(B)
    inner = s[B].split(B.op.axis[0], 4)[1]
    s.pack(A, B)
    tw.lower(s, [A, B])
    alive = weakref.ref(inner.var)
    del s, inner
    for _ in range(4):  # Each pass frees the nodes that only the keys of the last one's held.
        gc.collect()
    assert alive() is None
