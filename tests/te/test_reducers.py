"""A user's reducer gives what its terms give in their written order, or is refused."""

import random
from functools import reduce

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run
from tilewright import te
from tilewright.relay_like.planning.kernels import Task
from tilewright.targets import parse_target
from tilewright.targets.lowered import sample_schedule
from tilewright.te.evaluate import evaluate


def constant(*values):
    return lambda *dtypes: values if len(values) > 1 else values[0]


def first_largest(x, y):
    return te.select(x[1] >= y[1], x[0], y[0]), te.select(x[1] >= y[1], x[1], y[1])


def log_add_exp(x, y):
    peak = te.max(x, y)
    return peak + te.log(te.exp(x - peak) + te.exp(y - peak))


def welford(x, y):
    count, step = x[0] + y[0], y[1] - x[1]
    return count, x[1] + step * y[0] / count, x[2] + y[2] + step * step * x[0] * y[0] / count


def online_softmax(x, y):
    peak = te.max(x[0], y[0])
    return peak, x[1] * te.exp(x[0] - peak) + y[1] * te.exp(y[0] - peak)


def two_largest(x, y):
    return te.max(x[0], y[0]), te.select(x[0] > y[0], te.max(x[1], y[0]), te.max(y[1], x[0]))


ARGMAX = te.comm_reducer(first_largest, lambda index, value: (-1, te.min_value(value)), "argmax")
SATURATING = te.comm_reducer(lambda x, y: te.max(te.min(x + y, 100), -100), constant(0), "saturating")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8"])
@pytest.mark.parametrize(
    ("combine", "identity", "message"),
    [
        (lambda x, y: x - y, 0, r"not associative: f\(f\(\d, \d\), \d\) is -?\d+, but f\(\d, f\(\d, \d\)\) is"),
        (lambda x, y: x + y * y, 0, "not associative"),
        (lambda x, y: te.div(x + y, 2), 0, "not associative"),
        (lambda x, y: x + y, 1, r"identity changes a result: f\(1, \d\) is"),
        (lambda x, y: y, 0, "identity changes a result"),
        (lambda x, y: x * y, 0, r"swallows every term: f\(0, \d\) is 0"),
    ],
)
def test_a_broken_law_is_refused_with_a_counter_example(combine, identity, message, dtype):
    A, k = te.placeholder((16,), dtype), te.reduce_axis((0, 16))
    with pytest.raises(tw.ExpressionError, match=f"reducer mine: .*{message}"):
        te.comm_reducer(combine, constant(identity), "mine")(A[k], axis=k)


LAWFUL = {
    "product": (lambda x, y: x * y, [1], lambda a: a, lambda a: a.prod()),
    "hypot": (lambda x, y: te.sqrt(x * x + y * y), [0], lambda a: a, np.linalg.norm),
    "magnitude": (lambda x, y: te.max(te.abs(x), te.abs(y)), [0], lambda a: a, lambda a: abs(a).max()),
    "either": (lambda x, y: x + y - x * y, [0], lambda a: a, lambda a: 1 - (1 - a).prod()),
    "log_sum_exp": (log_add_exp, [-np.inf], lambda a: a, np.logaddexp.reduce),
    "variance": (welford, [0, 0, 0], lambda a: (1.0, a, 0.0), lambda a: a.var() * len(a)),
    "softmax": (online_softmax, [-np.inf, 0], lambda a: (a, 1.0), lambda a: np.exp(a - a.max()).sum()),
    "second": (two_largest, [-np.inf] * 2, lambda a: (a, -np.inf), lambda a: np.sort(a)[-2]),
}


@pytest.mark.parametrize("name", LAWFUL)
def test_a_lawful_reducer_runs_in_lanes_of_which_most_are_idle(name):
    combine, identity, terms, reference = LAWFUL[name]
    A, k = te.placeholder((5,)), te.reduce_axis((0, 5))
    results = te.compute((), lambda: te.comm_reducer(combine, constant(*identity))(terms(A[k]), axis=k))
    result = results[-1] if len(identity) > 1 else results
    s, a = tw.create_schedule(result.op), np.float32([0.5, -2, 3, 0.25, -1.5])
    s[result].vectorize(s[result].split(k, 16, tail="pad")[1])
    np.testing.assert_allclose(run({A: a}, [result], s)[0], reference(a.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_rounding_is_no_counter_example(dtype):
    A, k = te.placeholder((5,), dtype), te.reduce_axis((0, 5))
    for combine, identity, terms, _ in LAWFUL.values():
        sources = terms(A[k])
        sources = tuple(te.const(x, dtype) if type(x) is float else x for x in sources) if identity[1:] else sources
        result = te.comm_reducer(combine, constant(*identity))(sources, axis=k)
        assert not (result[0] if identity[1:] else result).node.combiner.order_matters


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
def test_bitwise_reducers_are_free_of_order(dtype):
    A, k = te.placeholder((5,), dtype), te.reduce_axis((0, 5))
    ones = -1 if dtype == "int64" else te.max_value(dtype)
    for combine, identity in ((lambda x, y: x | y, 0), (lambda x, y: x ^ y, 0), (lambda x, y: x & y, ones)):
        assert not te.comm_reducer(combine, constant(identity))(A[k], axis=k).node.combiner.order_matters


def tied_argmax():
    A, r, k = te.placeholder((6, 8), name="A"), te.reduce_axis((0, 6), "r"), te.reduce_axis((0, 8), "k")
    where, _ = te.compute((), lambda: ARGMAX((r * 8 + k, A[r, k]), axis=[r, k]), "T")
    return A, where, r, k, tw.create_schedule(where.op)


@pytest.mark.parametrize(
    "change",
    [
        lambda s, T, r, k: s[T].reorder(k, r),
        lambda s, T, r, k: s[T].vectorize(k),
        lambda s, T, r, k: s[T].bind(k, te.thread_axis("threadIdx.x")),
        lambda s, T, r, k: s[T].tile(r, k, 2, 2),
        lambda s, T, r, k: s.rfactor(T, k),
    ],
)
def test_ties_that_go_by_order_refuse_another_order(change):
    _, where, r, k, s = tied_argmax()
    with pytest.raises(tw.ScheduleError, match=r"changes the order .* argmax is not commutative: f\(\("):
        change(s, where, r, k)


def test_ties_that_go_by_order_survive_partial_results_of_runs():
    (A, where, r, _, s), a = tied_argmax(), np.zeros((6, 8), np.float32)
    a[1, 7] = a[2, 0] = a[4, 1] = 1
    partial, _ = s.rfactor(where, s[where].split(r, nparts=3)[0])
    s[partial].parallel(partial.op.axis[0])
    assert run({A: a}, [where], s)[0] == 15


def test_a_reducer_that_regroups_only_on_some_values_is_never_regrouped():
    A, k = te.placeholder((8, 3), "int32"), te.reduce_axis((0, 8))
    B = te.compute((3,), lambda i: SATURATING(A[k, i], axis=k))
    a = np.int32([[90] * 4 + [-90, -90, 90, 90], [90] * 6 + [-90] * 2, [90, 0, 0, 0, 90, -90, 0, 0]]).T
    expected = reduce(lambda x, y: np.clip(x + y, -100, 100), a)
    s = tw.create_schedule(B.op)
    outer, inner = s[B].split(k, 4)
    with pytest.raises(tw.ScheduleError, match="saturating is not associative"):
        s.rfactor(B, outer)
    s[B].reorder(outer, B.op.axis[0], inner)
    assert_equal(run({A: a}, [B], s)[0], expected)
    assert_equal(evaluate([B], {A: a})[0], expected)


@pytest.mark.parametrize("target", ["cpu", "cuda:emulate=true"])
@pytest.mark.parametrize("pattern", ["window", "product", "rows"])
def test_no_rule_changes_the_order(pattern, target):
    """The axes are listed against the order of memory, which the rules would otherwise follow."""
    A, B = te.placeholder((16, 20, 18)), te.placeholder((4, 18, 16))
    r, k = te.reduce_axis((0, 4)), te.reduce_axis((0, 3 if pattern == "window" else 18))
    a, b = (np.random.default_rng(0).integers(0, 2, x.shape).astype(np.float32) for x in (A, B))
    term = {
        "window": lambda A, B, i, j, r, k: A[i, j + r, k] + B[r, k, j],
        "product": lambda A, B, i, j, r, k: A[i, r, k] * B[r, k, j],
        "rows": lambda A, B, i, j, r, k: A[i, r, k] + B[r, k, 0],
    }[pattern]
    shape = (16, 1 if pattern == "rows" else 16)
    where, peak = te.compute(shape, lambda i, j: ARGMAX((k * 4 + r, term(A, B, i, j, r, k)), axis=[k, r]))
    i, j, ks, rs = np.indices((*shape, k.extent.const, 4))
    expected = term(a, b, i, j, rs, ks).reshape(*shape, -1).argmax(axis=2)
    for seed in range(2):
        rng = random.Random(seed)
        sampler = (lambda _, options, default, rng=rng: rng.choice(options)) if seed else (lambda *args: args[2])
        s = sample_schedule(Task("T", (where, peak)), parse_target(target).schedule, sampler)
        found, peaks = np.empty(shape, np.int64), np.empty(shape, np.float32)
        tw.build(s, [A, B, where, peak], target)(a, b, found, peaks)
        assert_equal(found, expected)
    assert_equal(tw.compile([A, B, where, peak], target, log=False)(a, b)[0], expected)
