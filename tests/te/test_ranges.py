"""Reductions whose range varies: with the other axes, or with what is loaded."""

from itertools import pairwise

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tilewright import te
from tilewright.autotune.samples import made_up_indices
from tilewright.relay_like.planning.kernels import Task
from tilewright.schedule.trace import decisions
from tilewright.targets import parse_target

TARGETS = ["cpu", "cuda:sm_80,emulate=true"]
STARTS = np.int32([0, 3, 3, 43, 40, 60])  # One range is empty, and one ends before it starts.


def bags(columns, reducer=te.sum):
    starts, picks = te.placeholder((6,), "int32", "starts"), te.placeholder((60,), "int32", "picks")
    table = te.placeholder((9, *columns), name="table")

    def element(i, *j):
        k = te.reduce_axis((starts[i], starts[i + 1]), name="k")
        return reducer(table[picks[k], *j], axis=k)

    return [starts, picks, table, te.compute((5, *columns), element, name="bags")]


def bag_inputs(columns):
    return [STARTS.copy(), np.random.default_rng(0).integers(0, 9, 60, "int32"), whole_numbers(9, *columns)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("columns", [(), (37,), (3, 150)])
def test_embedding_bags(columns, target):
    starts, picks, table = arrays = bag_inputs(columns)
    expected = np.stack([table[picks[a:b]].sum(0) for a, b in pairwise(starts)])
    assert_equal(tw.compile(bags(columns), target, log=False)(*arrays), expected)


def test_an_empty_range_gives_the_identity():
    found = tw.compile(bags((), te.max), log=False)(*bag_inputs(()))
    assert np.isneginf(found).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("array", "value", "message"),
    [
        (0, 61, "index 60 is out of range for axis 0 of size 60 in bags; it comes from input 'starts'$"),
        (1, 9, "index 9 is out of range for axis 0 of size 9 in bags; it comes from inputs 'starts' and 'picks'$"),
    ],
)
def test_reads_along_a_loaded_range_are_checked(array, value, message):
    arrays = bag_inputs((37,))
    arrays[array][-1] = value
    with pytest.raises(tw.ExecutionError, match=message):
        tw.compile(bags((37,)), log=False)(*arrays)


def test_a_loaded_range_stays_inside_the_loop_that_it_depends_on():
    *inputs, out = bags((4,))
    s = tw.create_schedule(out.op)
    with pytest.raises(tw.ScheduleError, match="range"):
        s[out].reorder(out.op.reduce_axis[0], out.op.axis[0])
        tw.lower(s, [*inputs, out])


def test_a_triangle_is_skipped_and_not_only_masked():
    A = te.placeholder((40, 40), name="A")

    def row(i):
        j = te.reduce_axis((0, i + 1), name="j")
        return te.sum(A[i, j], axis=j)

    sums, a = te.compute((40,), row), whole_numbers(40, 40)
    assert "for j in range(i + 1)" in str(tw.lower(tw.create_schedule(sums.op), [A, sums]))
    assert_equal(run({A: np.where(np.tri(40), a, np.nan)}, [sums])[0], np.tril(a).sum(1))


@pytest.mark.parametrize("tokens", [1, 50])
def test_experts_that_tokens_pick_get_the_contraction_rule(tokens):
    X, W, picks = te.placeholder((tokens, 40)), te.placeholder((3, 40, 70)), te.placeholder((tokens,), "int64", "picks")
    k = te.reduce_axis((0, 40))
    out = te.compute((tokens, 70), lambda t, n: te.sum(X[t, k] * W[picks[t], k, n], axis=k))
    model = tw.compile([X, W, picks, out], log=False)
    x, w, chosen = whole_numbers(tokens, 40), whole_numbers(3, 40, 70), np.arange(tokens) ** 2 % 3
    assert_equal(model(x, w, chosen), np.einsum("tk,tkn->tn", x, w[chosen]))
    parse_target("cpu", 2).schedule(s := tw.create_schedule(out.op))
    assert any(name.endswith("column_block") for name in decisions(s.trace))
    assert ("group_rows" in s.trace) == (tokens > 1)
    with pytest.raises(tw.ExecutionError, match="index 3 is out of range"):
        model(x, w, np.where(chosen, chosen, 3))


def test_groups_of_rows_with_two_axes_and_a_symbolic_size():
    n, k = te.var("n"), te.reduce_axis((0, 7))
    X, W, picks = te.placeholder((n, 7)), te.placeholder((5, 4, 7), "float16"), te.placeholder((n, 2), "int32")

    def element(t, slot, j):
        return te.max(te.sum(W[j, picks[t, slot], k].astype("float32") * X[t, k], axis=k), 0)

    out = te.compute((n, 2, 5), element)
    s = tw.create_schedule(out.op)
    s.group_rows(out, 3)
    model, w = tw.compile([X, W, picks, out], schedule=s, log=False), whole_numbers(5, 4, 7, dtype="float16")
    for rows in 0, 1, 2, 23:
        x, chosen = whole_numbers(rows, 7), abs(whole_numbers(rows, 2, dtype="int32")) % 4
        assert_equal(model(x, w, chosen), np.einsum("jtsk,tk->tsj", w[:, chosen].astype("float32"), x).clip(0))


def test_the_tuner_makes_up_ranges_that_are_not_empty():
    starts, picks = made_up_indices(Task("bags", (bags((4,))[-1],))).values()
    assert (np.diff(starts) >= 0).all() and 20 < starts[-1] - starts[0] <= 60
    assert set(picks) == set(range(9))


def segments(starts, values, ends=lambda start, stop: (start, stop)):
    def element(i):
        k = te.reduce_axis(ends(starts[i], starts[i + 1]))
        return te.sum(values[k], axis=k)

    return [starts, values, te.compute((starts.shape[0] - 1,), element)]


@pytest.mark.parametrize(
    ("dtype", "ends"), [("int64", [2, 2**63 - 1]), ("int64", [-(2**63), 2]), ("uint64", [2, 2**64 - 1])]
)
def test_a_range_whose_length_overflows_is_not_taken_for_empty(dtype, ends):
    model = tw.compile(segments(te.placeholder((2,), dtype), te.placeholder((50,))), log=False)
    with pytest.raises(tw.ExecutionError, match="out of range"):
        model(np.array(ends, dtype), whole_numbers(50))


def test_a_clamped_range_needs_no_checks():
    starts, values = te.placeholder((4,), "int64"), te.placeholder((n := te.var("n"),))
    tensors = segments(starts, values, lambda start, stop: (te.max(start, 0), te.min(stop, n)))
    assert "require" not in str(tw.lower(tw.create_schedule(tensors[-1]), tensors))
    x = whole_numbers(50)
    found = tw.compile(tensors, log=False)(np.int64([-(2**63), 21, 2**63 - 1, 3]), x)
    assert_equal(found, np.float32([x[:21].sum(), x[21:].sum(), 0]))


def test_offsets_for_any_number_of_rows_can_be_saved(tmp_path):
    starts = te.placeholder((te.var("rows") + 1,), "int32", "starts")
    tw.compile(segments(starts, te.placeholder((60,))), log=False).save(tmp_path / "m.twm")
    model, x = tw.load(tmp_path / "m.twm"), whole_numbers(60)
    for offsets in STARTS, STARTS[:1]:
        assert_equal(model(offsets, x), np.float32([x[a:b].sum() for a, b in pairwise(offsets)]))
    with pytest.raises(tw.InputError, match="starts_0 is at least 1"):
        model(STARTS[:0], x)


@pytest.mark.parametrize("drops", [False, True])
def test_rows_are_grouped_if_their_picks_are_clamped_or_left_out(drops):
    X, W, picks = te.placeholder((12, 16)), te.placeholder((3, 16, 16)), te.placeholder((12,), "int32")
    k = te.reduce_axis((0, 16))

    def element(t, n):
        pick = picks[t] if drops else te.min(te.max(picks[t], 0), 2)
        return te.sum(X[t, k] * W[pick, k, n], axis=k, where=picks[t] >= 0 if drops else None)

    out = te.compute((12, 16), element)
    parse_target("cpu", 1).schedule(s := tw.create_schedule(out.op))
    assert s.trace.count("group_rows") == 1
    x, w, chosen = whole_numbers(12, 16), whole_numbers(3, 16, 16), np.arange(12, dtype="int32") % 4 - 1
    expected = np.einsum("tk,tkn->tn", x, w[chosen.clip(0)])
    expected[drops & (chosen < 0)] = 0
    assert_equal(run({X: x, W: w, picks: chosen}, [out], s)[0], expected)


def test_refusals_name_a_loaded_size_and_what_the_npu_cannot_run():
    with pytest.raises(tw.ExpressionError, match=r"the size lengths\[0\] may use only"):
        te.compute((te.placeholder((1,), "int32", "lengths")[0],), lambda i: i)
    with pytest.raises(tw.ScheduleError, match="bags cannot run on this target, because"):
        tw.compile(bags(()), "npu", log=False)
