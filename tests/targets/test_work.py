"""Flops and bytes, against values worked out on paper."""

import numpy as np
import pytest

from tilewright import te
from tilewright.driver.dump import Dump
from tilewright.driver.opening import open_source
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.planning.kernels import Task
from tilewright.targets import parse_target
from tilewright.targets.lowered import default_schedule, lower_task, new_schedule
from tilewright.targets.programs.work import Work, count_work
from tilewright.te import nodes
from tilewright.te.expr import Expr
from tilewright.te.tensor import PlaceholderOp, to_dims

CPU = parse_target("cpu:x86-64-v3", 2)


def of_graph(b, output):
    source, shapes = open_source(b.finish(output)), {x.name: x.shape for x in b.inputs}
    [graph] = source.kernels(source.for_values(shapes), CPU, 1, Dump(None))
    [call] = graph.calls
    return count_work(lower_task(call.task, default_schedule(call.task, CPU), CPU))


def of_tensor(output, rule=lambda schedule: None):
    task = Task("test", (output,))
    rule(schedule := new_schedule(task))
    return count_work(lower_task(task, schedule, CPU))


def weights(*shape):
    return PlaceholderOp("w", to_dims(shape, "w"), "float32", constant=True).outputs[0]


def test_a_matmul_with_its_epilogue():
    b = GraphBuilder()
    product = b.matmul(b.input("x", (12, 32)), np.ones((32, 48), "float32"))
    work = of_graph(b, b.relu(b.add(product, np.arange(48, dtype="float32"))))
    constants = 4 * (32 * 48 + 48)
    assert work == Work(12 * 48 * (2 * 32 + 2), constants + 4 * (12 * 32 + 12 * 48), constants)


def test_padding_is_multiplied_but_not_read():
    b = GraphBuilder()
    y = b.conv(b.input("x", (1, 4, 8, 8)), b.input("w", (16, 4, 3, 3)), pads=((1, 1), (1, 1)))
    assert of_graph(b, y) == Work(2 * 16 * 64 * 4 * 9, 4 * (4 * 64 + 16 * 4 * 9 + 16 * 64), 0)


def test_a_gather_reads_only_its_rows():
    b = GraphBuilder()
    y = b.gather(b.constant(np.ones((1000, 16), "float32")), b.input("i", (5,), "int64"))
    assert of_graph(b, y) == Work(0, 5 * 8 + 2 * 5 * 16 * 4, 5 * 16 * 4)


@pytest.mark.parametrize(
    ("element", "flops", "read"),
    [
        (lambda x, i: x[3, i + 20], 0, 10),
        (lambda x, i: x[3, 4 * i], 0, 10),
        (lambda x, i: x[i, i], 0, 10),
        (lambda x, i: x[0, i // 2], 0, 5),
        (lambda x, i: x[0, i] + x[0, i + 1], 1, 11),
        (lambda x, i: x[0, i] + x[99, i + 50], 1, 20),
        (lambda x, i: (x[0, i] + 1) * (x[0, i] + 1), 2, 10),
        (lambda x, i: Expr(nodes.call("fma", *[x[0, i].node] * 3)), 2, 10),
        (lambda x, i: te.if_then_else(i < 3, x[0, i] + 1, te.exp(x[0, i] * 3) - 2), 3, 10),
        (lambda x, i: te.if_then_else(x[0, i] + 1 < 0, x[0, i] + 1, x[0, i] * 3), 3, 10),
        (lambda x, i: (x[0, i].astype("int32") * 3).astype("float32"), 0, 10),
    ],
)
def test_ten_elements_of_a_large_tensor(element, flops, read):
    x = te.placeholder((100, 100))
    assert of_tensor(te.compute((10,), lambda i: element(x, i))) == Work(10 * flops, 4 * (10 + read), 0)


def test_a_stage_counts_only_as_far_as_it_is_read():
    x = te.placeholder((1000,))
    doubled = te.compute((1000,), lambda i: x[i] * 2)
    assert of_tensor(te.compute((10,), lambda i: doubled[i] + 1)) == Work(20, 80, 0)


def test_what_is_computed_at_compile_time_is_free():
    x, w = te.placeholder((10,)), weights(10, 7)
    k = te.reduce_axis((0, 7))
    sums = te.compute((10,), lambda i: te.sum(w[i, k], axis=k))
    assert of_tensor(te.compute((10,), lambda i: x[i] * sums[i])) == Work(10, 120, 40)


def test_packed_weights_count_as_they_are_stored():
    x, w = te.placeholder((10,)), weights(10)
    y = te.compute((10,), lambda i: x[i] * w[i])

    def rule(s):
        s[y].split(y.op.axis[0], 8)
        s.pack(w, y)

    assert of_tensor(y, rule) == Work(10, 80 + 64, 64)


def test_the_stages_that_a_schedule_adds_count():
    x, k = te.placeholder((64,)), te.reduce_axis((0, 64))
    y = te.compute((1,), lambda i: te.sum(x[k], axis=k))
    assert of_tensor(y).flops == 64
    assert of_tensor(y, lambda s: s.rfactor(y, s[y].split(k, 8)[1])) == Work(64 + 8, 4 * 65, 0)


def test_hand_written_loops_have_bytes_but_no_flops():
    def first(b, ins, outs):
        outs[0][0] = ins[0][0] * 2

    assert of_tensor(te.extern((1,), [te.placeholder((10,))], first)) == Work(None, 44, 0)
