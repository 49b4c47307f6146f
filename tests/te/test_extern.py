"""Loops written by hand."""

import numpy as np
import pytest

import tilewright as tw
from tests import fences
from tests.kernels import assert_equal, run, whole_numbers
from tilewright import te


@pytest.mark.parametrize(("outer", "inner"), [("serial", "serial"), ("serial", "vectorize"), ("serial", "parallel")])
def test_a_scan_between_scheduled_stages(outer, inner):
    def scan(builder, ins, outs):
        [x], [y] = ins, outs
        with builder.for_range(0, x.shape[0], kind=outer) as t, builder.for_range(0, x.shape[1], kind=inner) as j:
            with builder.if_scope(t == 0):
                y[t, j] = x[t, j]
            with builder.else_scope():
                y[t, j] = y[t - 1, j] + x[t, j]

    A = te.placeholder((te.var("m"), te.var("n")), name="A")
    sums = te.extern(A.shape, [te.compute(A.shape, lambda i, j: A[i, j] * 2)], scan)
    B = te.compute(A.shape, lambda i, j: sums[i, j] + 1)
    kernel = tw.build(tw.create_schedule(B), [A, B], threads=2)
    for shape in [(5, 19), (1, 1), (0, 3), (3, 0)]:
        a, b = fences.fenced_copy(whole_numbers(*shape), at_end=True), fences.fenced(shape, "float32", at_end=True)
        kernel(a, b)
        assert_equal(b, np.cumsum(a * 2, axis=0) + 1)


def test_a_stable_sort_with_two_outputs():
    def sort(builder, ins, outs):
        [x], (values, order) = ins, outs
        with builder.for_range(0, 3, kind="parallel") as row, builder.for_range(0, 11) as i:
            values[row, i], order[row, i] = x[row, i], i
            with builder.for_range(0, i) as step, builder.if_scope(values[row, i - step] < values[row, i - step - 1]):
                for view in outs:
                    held = builder.let(view[row, i - step])
                    view[row, i - step] = view[row, i - step - 1]
                    view[row, i - step - 1] = held

    A, a = te.placeholder((3, 11), name="A"), whole_numbers(3, 11)
    values, order = run({A: a}, te.extern([(3, 11), (3, 11)], [A], sort, dtype=["float32", "int64"]))
    assert_equal(values, np.sort(a))
    assert_equal(order, np.argsort(a, kind="stable"))


@pytest.mark.parametrize("kind", ["serial", "unroll", "vectorize", "parallel"])
def test_a_scatter_checks_its_indices_and_leaves_zeros(kind):
    def scatter(builder, ins, outs):
        with builder.for_range(0, 3, kind=kind) as i:
            outs[0][ins[0][i]] = ins[1][i]

    where, what = te.placeholder((3,), "int32"), te.placeholder((3,))
    out, values = te.extern((5,), [where, what], scatter, dtype="float32"), np.array([1, 2, 3], "float32")
    assert run({where: np.array([4, 0, 2], "int32"), what: values}, [out])[0].tolist() == [2, 0, 3, 0, 1]
    for stray in (5, -1, 2**31 - 1):
        with pytest.raises(tw.ExecutionError, match="out of range"):
            run({where: np.array([4, stray, 2], "int32"), what: values}, [out])


@pytest.mark.parametrize("kind", ["serial", "vectorize", "parallel"])
def test_loop_bounds_from_data(kind):
    def expand(builder, ins, outs):
        with builder.for_range(0, 4) as row, builder.for_range(ins[0][row], ins[0][row + 1], kind=kind) as i:
            outs[0][i] = row + 1

    starts = te.placeholder((5,), "int32")
    out = te.extern((14,), [starts], expand)
    assert run({starts: np.array([0, 2, 2, 13, 1], "int32")}, [out])[0].tolist() == [1, 1] + [3] * 11 + [0]
    with pytest.raises(tw.ExecutionError):
        run({starts: np.array([0, 2, 2, 13, 15], "int32")}, [out])


def test_a_cursor_in_memory_is_checked_where_it_is_used():
    def compact(builder, ins, outs):
        count = builder.allocate("int64")
        count[()] = 0
        with builder.for_range(0, 6) as i, builder.if_scope(te.all(ins[0][i] > 0, count[()] < 3)):
            count[()] = count[()] + 1
            outs[0][count[()]] = ins[0][i]

    A = te.placeholder((6,), "int32")
    out = te.extern((3,), [A], compact)
    assert run({A: np.array([0, 7, -1, 8, 0, 0], "int32")}, [out])[0].tolist() == [0, 7, 8]
    with pytest.raises(tw.ExecutionError):
        run({A: np.ones(6, "int32")}, [out])


def test_nested_parallel_loops_that_both_run_backwards_do_nothing():
    def count(builder, ins, outs):
        m, n = ins[0].shape
        with builder.for_range(2, m, kind="parallel"), builder.for_range(2, n, kind="parallel"):
            outs[0][()] = 1

    A = te.placeholder((te.var("m"), te.var("n")))
    B, b = te.extern((), [A], count), np.ones((), "float32")
    tw.build(tw.create_schedule(B), [A, B])(np.zeros((1, 1), "float32"), b)
    assert b == 0


def past_the_end(builder, x, y):
    with builder.for_range(0, 4) as i:
        y[i + 1] = x[i]


def escaped_variable(builder, x, y):
    with builder.for_range(0, 4) as i:
        pass
    y[i] = 0


def escaped_buffer(builder, x, y):
    with builder.for_range(0, 4) as i:
        held = builder.let(x[i], "held")
    y[0] = held


def lone_else(builder, x, y):
    with builder.else_scope():
        pass


def unknown_kind(builder, x, y):
    with builder.for_range(0, 4, kind="fast"):
        pass


def reduction(builder, x, y):
    k = te.reduce_axis((0, 4))
    y[0] = te.sum(x[k], k)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (past_the_end, "out of bounds: at i = 3"),
        (escaped_variable, "uses i, which is not in scope"),
        (escaped_buffer, "uses held, which is not in scope"),
        (lone_else, "must directly follow an if_scope"),
        (unknown_kind, "serial, parallel, unroll, vectorize"),
        (reduction, "write it as a loop"),
        (lambda builder, x, y: x.__setitem__(0, 1), "is an input"),
        (lambda builder, x, y: y.__setitem__(0, x[0].astype("int8")), r"use \.astype"),
        (lambda builder, x, y: y.__setitem__((0, 0), 1), "1 dimensions"),
    ],
)
def test_mistakes(write, message):
    with pytest.raises(tw.ExpressionError, match=message):
        te.extern((4,), [te.placeholder((4,))], lambda builder, ins, outs: write(builder, *ins, *outs))


def test_tvms_signature_is_explained():
    with pytest.raises(tw.ExpressionError, match=r"\(builder, ins, outs\)"):
        te.extern((4,), [te.placeholder((4,))], lambda ins, outs: None)


def test_an_oversized_unroll_is_refused():
    def fill(builder, ins, outs):
        with builder.for_range(0, 5000, kind="unroll") as i:
            outs[0][i] = i

    out = te.extern((5000,), [], fill, dtype="int32")
    with pytest.raises(tw.ScheduleError, match="5000 copies"):
        tw.lower(tw.create_schedule(out), [out])


def test_outputs_of_different_shapes_each_get_their_own_memory():
    def fill(b, ins, outs):
        with b.for_range(0, 3000) as i:
            outs[1][i // 50, i % 50] = ins[0][i]
        outs[0][0] = 1.0

    X = te.placeholder((3000,))
    small, large = te.extern([(1,), (60, 50)], [X], fill)
    out, x = te.compute(large.shape, lambda i, j: large[i, j] + small[0]), np.arange(3000, dtype="float32")
    np.testing.assert_array_equal(run({X: x}, [out])[0], x.reshape(60, 50) + 1)
