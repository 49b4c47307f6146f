"""A parallel or vector loop is refused if two of its iterations meet in an element that one of them writes."""

import random

import numpy as np
import pytest

import tilewright as tw
from tilewright import te


def define(body, kind="vectorize", length=16):
    """`body(b, out, x, where, k)` is one iteration."""

    def emit(builder, ins, outs):
        with builder.for_range(0, length(ins) if callable(length) else length, "k", kind) as k:
            body(builder, outs[0], *ins, k)

    size = length if isinstance(length, te.Expr) else 64
    return te.extern(
        (size,), [te.placeholder((size,), name="x"), te.placeholder((size,), "int32")], emit, "out", "float32"
    )


def total(b, out, x, where, k):
    out[0] += x[k]


def pairs(b, out, x, where, k):
    out[k // 2] = x[k]


def running(b, out, x, where, k):
    with b.if_scope(k > 0):
        out[k] = out[k - 1] + x[k]


def largest(b, out, x, where, k):
    with b.if_scope(x[k] > out[0]):
        out[0] = x[k]


def chosen_by_data(b, out, x, where, k):
    out[where[0]] += x[k]


def overlapping_rows(b, out, x, where, k):
    with b.for_range(0, 4) as j:
        out[3 * k + j] = x[k]


def far_apart(b, out, x, where, k):
    out[k % 512] = x[k]


@pytest.mark.parametrize("kind", ["vectorize", "parallel"])
@pytest.mark.parametrize(
    ("body", "length", "message"),
    [
        (total, 16, r"iteration 1 reads out\[0\], which iteration 0 writes"),
        (total, te.var("n"), r"reads out\[0\]"),
        (total, lambda ins: ins[1][0], r"reads out\[0\]"),
        (pairs, 16, r"iterations 0 and 1 both write out\[0\]"),
        (running, 16, r"iteration 2 reads out\[1\], which iteration 1 writes"),
        (largest, 16, r"reads out\[0\]"),
        (chosen_by_data, 16, "reads out"),
        (overlapping_rows, 16, r"iterations 0 and 1 both write out\[3\]"),
        (far_apart, te.var("n"), "iterations 0 and 512 both write"),
    ],
)
def test_iterations_that_meet(body, length, message, kind):
    with pytest.raises(tw.ExpressionError, match=f"out: the loop k cannot be of kind '{kind}'.*{message}"):
        define(body, kind, length)
    define(body, "serial", length)


def test_a_scalar_outside_the_loop_is_shared():
    def emit(builder, ins, outs):
        held = builder.allocate("float32", (), "held")
        with builder.for_range(0, 16, kind="parallel") as k:
            held[()] = ins[0][k]
            outs[0][k] = held[()]

    with pytest.raises(tw.ExpressionError, match=r"reads held\[\(\)\]"):
        te.extern((16,), [te.placeholder((16,))], emit)


@pytest.mark.parametrize("kind", ["vectorize", "parallel"])
def test_a_histogram_loses_no_count(kind):
    def count(b, out, x, where, k):
        out[where[k]] += x[k]

    out, counts = define(count, kind, 64), np.empty(64, np.float32)
    kernel = tw.build(tw.create_schedule(out.op), [*out.op.inputs, out], threads=2)
    kernel(np.ones(64, np.float32), np.arange(64, dtype=np.int32) % 2, counts)
    assert counts.tolist() == [32, 32] + [0] * 62 and "for k in range(64)" in kernel.loops


def own_scalar(b, out, x, where, k):
    out[k] += b.let(x[k])


def red_and_black(b, out, x, where, k):
    with b.if_scope(k % 2 == 1):
        out[k] = out[k - 1] + out[k + 1]


def guarded_read(b, out, x, where, k):
    out[2 * k] = te.if_then_else(k < 8, out[30 + 2 * k + 2], out[2 * k])


def one_iteration(b, out, x, where, k):
    with b.if_scope(k == 3):
        out[0] += x[k]


def clamped_tail(b, out, x, where, k):
    out[te.min(k, 12)] = x[te.min(k, 12)]


def the_one_that_matches(b, out, x, where, k):
    with b.if_scope(where[k] == 7):
        out[0] = x[k]


def between_places_in_data(b, out, x, where, k):
    out[where[0] + k] = out[where[1] + k + 1]


@pytest.mark.parametrize(
    "body",
    [
        own_scalar,
        red_and_black,
        guarded_read,
        one_iteration,
        clamped_tail,
        the_one_that_matches,
        between_places_in_data,
    ],
)
def test_iterations_that_need_not_meet(body):
    define(body)


def test_a_loop_is_refused_exactly_if_its_iterations_meet():
    rng, refusals = random.Random(0), 0

    def index():
        scale, start, divisor, period = map(rng.choice, [range(1, 5), range(41), (1, 1, 2, 3), (7, 64)])
        return lambda k: (scale * k + start) // divisor % period

    for _ in range(60):
        write, read = index(), index()

        def body(b, out, x, where, k, write=write, read=read):
            out[write(k)] = out[read(k)] + x[k]

        meet = any(write(i) in (write(j), read(j)) for i in range(6) for j in range(6) if i != j)
        try:
            define(body, length=6)
        except tw.ExpressionError:
            refusals += 1
            assert meet
        else:
            assert not meet
    assert 10 < refusals < 50
