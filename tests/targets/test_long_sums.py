"""The rounding error of a sum does not grow with its length, on any target and whatever the rules decide."""

import math
import random

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tests.slices import seeds
from tests.targets.cuda import test_sampled
from tests.targets.cuda.assembled import EMULATOR
from tilewright import dtypes, te
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.planning.kernels import expression_kernels
from tilewright.targets import parse_target
from tilewright.targets.lowered import new_schedule, recorded_schedule
from tilewright.te.evaluate import evaluate

TOLERANCE = 1e-5
LEVELS = 0, 1, 2


def compiled(define, *arrays, target="cpu", **options):
    b = GraphBuilder()
    graph = b.finish(define(b, *[b.input(f"x{n}", x.shape, x.dtype.name) for n, x in enumerate(arrays)]))
    return tw.compile(graph, target, log=False, **options)(*arrays)


def assert_near(actual, exact, dtype="float32"):
    assert (actual.shape, actual.dtype) == (np.shape(exact), dtype)
    np.testing.assert_allclose(actual, exact, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("opt_level", LEVELS)
@pytest.mark.parametrize(("target", "shrink"), [("cpu", 1), (EMULATOR, 8)])
def test_frames_pools_and_phases(target, shrink, opt_level):
    def check(define, shape, value, reference):
        x = np.full(shape, value, "float32")
        assert_near(compiled(define, x, target=target, opt_level=opt_level), reference(x))

    check(
        lambda b, x: b.reduce_mean(x, axes=(0, 1)),
        (1080 // shrink, 1920, 3),
        200,
        lambda x: x.mean((0, 1), "float64"),
    )
    check(
        lambda b, x: b.reduce_mean(x, axes=(2, 3)),
        (1, 16, 2048 // shrink, 2048 // shrink),
        0.7,
        lambda x: np.full((1, 16), x.item(0)),
    )
    check(lambda b, x: b.reduce_sum(x), 2**24 // shrink**2, 0.1, lambda x: x.sum(dtype="float64"))
    check(lambda b, x: b.cumulative(x, axis=0), 480_000, 440 / 48_000, lambda x: x.cumsum(dtype="float64"))


def random_sum(seed, most_terms):
    """An operator with a long sum, its inputs, and its result in float64. Terms are positive, so none cancel."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    terms = most_terms if seed % 5 == 0 else int(2 ** pick.uniform(9, math.log2(most_terms)))
    others = pick.choice([n for n in (1, 3, 8, 21) if n * terms <= 3 * most_terms])

    def values(*shape):
        # Equal terms all round the same way, which is the worst case.
        level = pick.uniform(0.1, 300)
        return np.full(shape, level, "float32") if pick.random() < 0.7 else rng.random(shape, "float32") * level

    side = pick.choice([math.isqrt(terms), 3, 40])
    match ["sum", "mean", "matmul", "softmax", "norm", "pool", "conv"][seed % 7]:
        case "sum" | "mean" as kind:
            order = pick.sample(range(3), 3)
            x = values(*[(side, terms // side, others)[n] for n in order])
            axes = order.index(0), order.index(1)
            return (lambda b, x: b.call(f"reduce_{kind}", x, axes=axes)), [x], getattr(x, kind)(axes, "float64")
        case "matmul":
            x, y = values(others, terms), values(terms, min(pick.choice([1, 9, 40]), 4 * most_terms // terms))
            if pick.random() < 0.5:
                return (lambda b, x: b.matmul(x, y)), [x], x.astype(float) @ y
            return (lambda b, x, y: b.matmul(x, y)), [x, y], x.astype(float) @ y
        case "softmax":
            axis = pick.randrange(2)
            x = values(*[(terms, others), (others, terms)][axis]) / -300
            x[0, 0] = x[-1, -1] = 0
            weights = np.exp(x.astype(float))
            return (lambda b, x: b.softmax(x, axis=axis)), [x], weights / weights.sum(axis, keepdims=True)
        case "norm":
            x = values(others, terms) + np.float32(0.1)
            exact = x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-5)
            return (lambda b, x: b.rms_norm(x, np.float32([1]))), [x], exact
        case "pool":
            x = values(1, others, side, terms // side + 1)
            exact = np.stack([x[..., :-1].mean((2, 3), float), x[..., 1:].mean((2, 3), float)], -1)[:, :, None]
            return (lambda b, x: b.average_pool(x, kernel=(side, terms // side))), [x], exact
        case "conv":
            x, w = values(1, terms // 36, 4, 5), values(pick.choice([2, 16]), terms // 36, 3, 3)
            windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
            return (
                (lambda b, x: b.conv(x, w)),
                [x],
                np.tensordot(windows, w, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2),
            )


@pytest.mark.parametrize("seed", seeds(21, 280))
def test_random_sums_under_random_decisions(seed, decide_at_random):
    define, arrays, exact = random_sum(seed, 2**24)
    decide_at_random(seed)
    assert_near(compiled(define, *arrays, opt_level=seed % 3, threads=1 + seed % 2), exact)


@pytest.mark.parametrize("seed", seeds(7, 140))
def test_random_sums_under_random_decisions_on_a_gpu(seed, monkeypatch):
    define, arrays, exact = random_sum(seed, 2**16)
    test_sampled.decide_at_random(monkeypatch, seed)
    assert_near(compiled(define, *arrays, target=EMULATOR, opt_level=seed % 3), exact)


def test_tensor_cores_sum_in_blocks():
    A, B, k = (
        te.placeholder((16, 20_001), "float16"),
        te.placeholder((20_001, 16), "float16"),
        te.reduce_axis((0, 20_001)),
    )
    C = te.compute((16, 16), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), axis=k))
    a, b = np.full(A.shape, 0.7, "float16"), np.full(B.shape, 1.3, "float16")
    a[:, 0] = np.arange(16) * 100
    assert_near(tw.compile([A, B, C], EMULATOR, log=False)(a, b), a.astype(float) @ b)


@pytest.mark.parametrize(("shape", "axes"), [((100, 190, 3), (0, 1)), ((3, 9000), (1,))])
def test_the_npu_sums_in_blocks(shape, axes):
    b, x = GraphBuilder(), np.full(shape, 0.7, "float32")
    model = tw.compile(b.finish(b.reduce_mean(b.input("x", shape), axes=axes)), "npu", log=False)
    assert_near(model(x), x.mean(axes, "float64"))


def test_a_sum_of_symbolic_length_is_right_at_any():
    b = GraphBuilder()
    x = b.input("x", (te.var("length"), 24))
    sums = [b.reduce_sum(x, axes=(0,)), b.matmul(b.transpose(x, perm=(1, 0)), x)]
    model = tw.compile(b.finish(sums), log=False)
    for length in (0, 1, 64, 65, 512, 513, 200_003):
        x = np.full((length, 24), 0.7, "float32")
        for actual, exact in zip(model(x), (x.sum(0, "float64"), x.T.astype(float) @ x), strict=True):
            assert_near(actual, exact)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan, 3e38])
def test_a_long_sum_keeps_infinities(special):
    x = np.ones((10_000, 8), "float32")
    x[[5, 7000], 3] = special
    with np.errstate(over="ignore"):
        assert_equal(compiled(lambda b, x: b.reduce_sum(x, axes=(0,)), x), x.sum(0, "float64").astype("float32"))


def test_a_users_own_sum_has_blocks_too():
    X, k, add = (
        te.placeholder((100_000, 8)),
        te.reduce_axis((0, 100_000)),
        te.comm_reducer(lambda a, b: b + a, lambda _: 0),
    )
    x = np.full(X.shape, 0.7, "float32")
    assert_near(tw.compile([X, te.compute((8,), lambda i: add(X[k, i], axis=k))], log=False)(x), x.sum(0, "float64"))


def test_long_products():
    x = np.full(2**20, 1 + 2**-20, "float32")
    assert_near(compiled(lambda b, x: b.reduce_prod(x), x), x.prod(dtype="float64"))
    assert_near(compiled(lambda b, x: b.cumulative(x, axis=0, kind="prod"), x), x.cumprod(dtype="float64"))


@pytest.mark.parametrize("opt_level", LEVELS)
@pytest.mark.parametrize("target", ["cpu", EMULATOR])
@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", 3000), ("float16", 3000), ("float32", 100_000)])
def test_updates_that_meet_are_rounded_once(dtype, count, target, opt_level):
    def define(b, few, many, rows, updates):
        each = b.broadcast_to(rows, shape=updates.shape)
        return [
            b.scatter_nd(few, rows, updates, reduction="add"),
            b.scatter_elements(many, each, updates, reduction="add"),
        ]

    kind = dtypes.to_numpy(dtype)
    few, many, updates = np.ones((3, 2), kind), np.ones((count + 1, 2), kind), np.full((count, 2), 0.7, kind)
    results = compiled(define, few, many, np.ones((count, 1), "int64"), updates, target=target, opt_level=opt_level)
    for result, expected in zip(results, (few, many), strict=True):
        expected[1] = 1 + count * float(updates[0, 0])
        assert_equal(result, expected)


def test_constants_are_folded_without_drift(monkeypatch):
    monkeypatch.setattr("tilewright.te.grid.MAX_GRID_POINTS", 4)
    X, k = te.placeholder((3001, 4)), te.reduce_axis((0, 3001))
    x = np.full(X.shape, 0.7, "float32")
    [total] = evaluate([te.compute((4,), lambda i: te.sum(X[k, i], axis=k))], {X: x})
    np.testing.assert_allclose(total, x.sum(0, "float64"), rtol=3e-7)


def column_sums(rows, columns=8):
    X, k = te.placeholder((rows, columns), name="X"), te.reduce_axis((0, rows), name="k")
    return X, te.compute((columns,), lambda i: te.sum(X[k, i], axis=k), name="S")


def test_a_hand_schedule_keeps_its_order_until_it_asks_for_blocks():
    (X, S), x = column_sums(100_000), np.full((100_000, 8), 0.7, "float32")
    s = tw.create_schedule(S)
    assert_equal(run({X: x}, [S], s)[0], x.cumsum(0)[-1])
    s[S].sum_in_blocks(64)
    assert_near(run({X: x}, [S], tw.create_schedule(S).replay(s.trace))[0], x.sum(0, "float64"))


@pytest.mark.parametrize("terms", [1, 2, 7])
@pytest.mark.parametrize("order", ["ko ki io ii", "ko io ki ii", "io ko ii ki", "io ii ko ki"])
def test_blocks_fit_any_order_of_loops_with_tails(order, terms):
    (X, S), x = column_sums(301, 11), whole_numbers(301, 11)
    s = tw.create_schedule(S)
    axes = dict(zip(("ko", "ki", "io", "ii"), (*s[S].split(S.op.reduce_axis[0], 4), *s[S].split(S.op.axis[0], 4))))
    s[S].reorder(*map(axes.get, order.split()))
    s[S].unroll(axes["ii"])
    s[S].sum_in_blocks(terms)
    assert_equal(run({X: x}, [S], s)[0], x.sum(0))


def test_only_a_sum_of_floats_has_blocks():
    X, k = te.placeholder((100,)), te.reduce_axis((0, 100))
    M = te.compute((), lambda: te.max(X[k], axis=k), name="M")
    with pytest.raises(tw.ScheduleError, match="M is not a sum of floats"):
        tw.create_schedule(M)[M].sum_in_blocks(8)


@pytest.mark.parametrize(("rule", "terms"), [("cpu@2", 64), ("template:mine@1", 0)])
def test_a_record_gets_blocks_unless_a_template_made_it(rule, terms):
    [task] = expression_kernels(column_sums(100_000), ["X", "S"]).tasks.values()
    schedule = recorded_schedule(task, parse_target("cpu"), rule, new_schedule(task).trace)
    assert schedule.output_stages[0].block_terms == terms


@pytest.mark.parametrize(("target", "length"), [("cpu", 1920 * 1080), (EMULATOR, 100_000)])
def test_sums_inside_a_reducer_of_several_values(target, length):
    def welford(a, b):
        count, step = a[0] + b[0], b[1] - a[1]
        return count, a[1] + step * te.select(count > 0, b[0] / count, 0.0)

    X, k = te.placeholder((length, 3), name="X"), te.reduce_axis((0, length))
    moments = te.comm_reducer(
        lambda a, b: (a[0] + b[0], te.max(a[1], b[1]), a[2] + b[2]), lambda *_: (0.0, -math.inf, 0.0)
    )
    total, peak, squares = te.compute((3,), lambda c: moments((X[k, c], X[k, c], X[k, c] * X[k, c]), axis=k))
    running = te.comm_reducer(welford, lambda *_: (0.0, 0.0))
    count, mean = te.compute((3,), lambda c: running((te.const(1, "float32"), X[k, c]), axis=k))
    x = np.stack([np.full(length, 200), np.full(length, 0.7), np.linspace(1, 2, length)], 1).astype("float32")
    found, x = tw.compile([X, total, peak, squares, count, mean], target, log=False)(x), x.astype(float)
    for actual, exact in zip(found, [x.sum(0), x.max(0), (x * x).sum(0), np.full(3, length), x.mean(0)], strict=True):
        assert_near(actual, exact)


def test_a_sum_of_many_16_bit_operands_is_rounded_once():
    graph = f"g (float16[2] x) => (float16[2] y) {{ y = Sum({', '.join('x' * 200)}) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    x = np.float16([0.1, 17])
    assert_equal(tw.compile(model, log=False)(x), (x.astype(float) * 200).astype("float16"))
