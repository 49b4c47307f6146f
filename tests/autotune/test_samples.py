"""The inputs on which the tuner checks a quantised kernel must let a wrong one show."""

from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.quantized_networks import random_network
from tilewright import te
from tilewright.autotune import bench
from tilewright.autotune.devices import Request, make_workload
from tilewright.autotune.samples import made_up_inputs
from tilewright.autotune.saturation import unsaturated_levels
from tilewright.driver import compile as compiling
from tilewright.relay_like.planning.kernels import Task
from tilewright.targets import parse_target
from tilewright.te import nodes
from tilewright.te.evaluate import evaluate
from tilewright.te.index import as_index
from tilewright.te.tensor import ComputeOp, operations

QUICK = [(4, "cpu:x86-64-v3"), (11, "cpu:cascadelake")]  # With nested clamps, and with a pool after a product.
CASES = [(seed, "cpu:x86-64-v3" if seed % 2 == 0 else "cpu:cascadelake") for seed in range(40)]


def tasks_of(seed, target, monkeypatch):
    graphs = []
    monkeypatch.setattr(compiling, "build_program", lambda graph, *_: (graphs.append(graph), None))
    monkeypatch.setattr(compiling.Compiler, "finish", lambda *_: None)
    tw.compile(random_network(seed)[0], target, log=False)
    return list(graphs[0].tasks.values())


def results(task, inputs):
    return evaluate(task.outputs, dict(zip(task.inputs, inputs)))


def reductions(task):
    stages = [op for op in operations([tensor.op for tensor in task.outputs]) if isinstance(op, ComputeOp)]
    return [(op, node) for op in stages for node in nodes.walk(op.body) if isinstance(node, nodes.Reduce)]


def plant(patch, op, right, wrong):
    changed = op.with_body(nodes.rewrite(op.body, lambda node: wrong if node is right else node))
    for name, value in vars(changed).items():
        patch.setattr(op, name, value)


def without_a_step(total):
    """The reduction without the middle step of its longest axis."""
    axis = max(total.axes, key=lambda axis: axis.extent.const)
    offset = as_index(axis) - axis.extent.const // 2
    is_skipped = nodes.all_of([nodes.holds(offset), nodes.holds(-offset)])
    source = nodes.call("select", is_skipped, total.combiner.identity[0], total.sources[0])
    return nodes.reduction(total.combiner, [source], total.axes)


@pytest.mark.parametrize(
    ("seed", "target"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.full) for case in CASES]
)
def test_every_kernel_has_varied_results_which_show_a_step_missing_from_any_reduction(seed, target, monkeypatch):
    for task in tasks_of(seed, target, monkeypatch):
        inputs = made_up_inputs(task, unsaturated_levels(task, partial(results, task)))
        expected = results(task, inputs)
        assert all(len(np.unique(each)) >= min(8, each.size // 4) for each in expected), task.text
        for op, total in reductions(task):
            with monkeypatch.context() as patch:
                plant(patch, op, total, without_a_step(total))
                assert bench.difference(task.outputs, results(task, inputs), expected), task.text


def test_a_compiled_kernel_whose_sum_is_slightly_wrong_is_caught_behind_three_clamps(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")  # The fault is planted behind the back of the key.
    target = parse_target("cpu", threads=1)
    task = next(task for task in tasks_of(4, "cpu", monkeypatch) if "quantized_add_dequantize" in task.name)
    workload = make_workload(task, target, 0)
    [(op, total)] = reductions(task)
    plant(monkeypatch, op, total, nodes.call("add", total, nodes.const(100, "int32")))
    right, wrong = (bench.build(each, workload.default_trace) for each in (workload, make_workload(task, target, 0)))
    request = Request(workload, workload.default_trace, thorough=True)
    assert [bench.measure(request, each, None, right).status for each in (right, wrong)] == ["ok", "wrong"]


def test_a_table_of_bytes_is_varied_even_though_its_indices_are_checked():
    table, rows = te.placeholder((50, 64), "int8"), te.placeholder((3,), "int64")
    task = Task("look_up", (te.compute((3, 64), lambda i, j: table[rows[i], j]),))
    [found] = results(task, made_up_inputs(task, unsaturated_levels(task, partial(results, task))))
    assert "require(" in task.text and len(np.unique(found)) > 20


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_only_a_sum_of_floats_may_tip_a_rare_byte_by_one_step(dtype):
    x, k = te.placeholder((1000, 8), dtype), te.reduce_axis((0, 8))
    y = te.compute((1000,), lambda i: te.sum(x[i, k], k).astype("int8"))

    def is_wrong(count, steps):
        return bool(
            bench.difference([y], [np.int8(np.arange(1000) < count) * np.int8(steps)], [np.zeros(1000, "int8")])
        )

    assert is_wrong(1, 1) == (dtype == "int32")
    assert is_wrong(1, 2) and is_wrong(2, 1)
