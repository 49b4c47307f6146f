"""Whatever a rule decides, on whatever it is given, the kernel is right."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks import workloads
from tests.graphs import run_graph
from tests.kernels import RUNNABLE_TARGETS
from tests.random_graphs import assert_same_results, random_graph
from tests.schedule.random_kernels import Program
from tests.slices import seeds
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.planning.kernels import expression_kernels
from tilewright.targets import parse_target
from tilewright.targets.cpu.hardware import host
from tilewright.targets.lowered import lower_task, sample_schedule


@pytest.mark.parametrize("first", seeds(10, 100))
def test_random_expressions(first, decide_at_random):
    for seed in range(first * 10, first * 10 + 10):
        if seed % 10 == 5:
            decide_at_random(seed)
        program = Program(seed)
        arrays, tensors = program.arrays(program.sizes[0]), program.tensors()
        try:
            model = tw.compile([tensors[name] for name in (*program.inputs, *program.outputs)], threads=3, log=False)
            results = model.run({port.name: arrays[name] for port, name in zip(model.inputs, program.inputs)})
        except tw.ModelError as error:
            # `tw.build` takes such a size as an argument, but a model has only its inputs to go by.
            assert "follow from the inputs' shapes" in str(error)
            continue
        for name, result in zip(program.outputs, results, strict=True):
            np.testing.assert_array_equal(result, arrays[name], strict=True, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", seeds(15, 200))
def test_random_decisions_on_random_graphs(seed, decide_at_random):
    decide_at_random(seed)
    graph, feeds = random_graph(1000 + seed)
    model = tw.compile(graph, RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)], threads=3, log=False)
    assert_same_results(model.run(feeds), run_graph(graph, feeds))


def reverse_rows(b, x):
    return b.slice(x, starts=(0, x.shape[1] - 1), sizes=x.shape, steps=(1, -1))


LARGE = [
    workloads.conv(72, 40, 13, window=3),
    workloads.conv(3, 24, 37, window=7, stride=2),
    workloads.conv(48, 96, 9, window=3, groups=4, batch=2),
    workloads.depthwise(44, 17, window=5, stride=2),
    workloads.pool(20, 15, 3, 2),
    workloads.dense(37, 1531, 75),
    workloads.dense(1, 600, 211),
    workloads.matmul(3, 29, 301, 53, transposed=True),
    workloads.matmul(1, 101, 700, 1),
    workloads.conv(64, 3, 19, window=3),
    ("reversed", lambda b: b.matmul(b.input("x", (32, 32)), reverse_rows(b, b.input("y", (32, 32))))),
    ("gram", lambda b: b.matmul(x := b.input("x", (45, 70)), b.transpose(x, perm=(1, 0)))),
    workloads.layer_norm(67, 301),
    ("long sum", lambda b: b.reduce_mean(b.input("x", (1, 700_001)), axes=(1,))),
    ("softmax across rows", lambda b: b.softmax(b.input("x", (3, 37, 301)), axis=1)),
]


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize(("name", "define"), LARGE, ids=[name for name, _ in LARGE])
def test_kernels_that_are_large_enough_to_be_blocked(name, define, seed, decide_at_random):
    if seed:
        decide_at_random(seed)
    b, rng = GraphBuilder(), np.random.default_rng(seed)
    result = define(b)
    graph = b.finish(b.reduce_max(result, axes=(3,)) if result.type.rank == 4 and seed % 2 else result)
    feeds = {value.name: rng.standard_normal(value.shape, np.float32) for value in graph.inputs}
    assert_same_results(tw.compile(graph, threads=2, log=False).run(feeds), run_graph(graph, feeds))


def byte_product(m, k, n, left, right):
    A, B, r = te.placeholder((m, k), left, "A"), te.placeholder((k, n), right, "B"), te.reduce_axis((0, k))
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r].astype("int32") * B[r, j].astype("int32"), axis=r))]


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_byte_products_are_exact(seed, decide_at_random):
    if seed >= 4:
        decide_at_random(seed)
    rng = np.random.default_rng(seed)
    m, k, n = (int(size) for size in (rng.integers(16, 70), rng.integers(1, 200) * 2, rng.integers(2, 70)))
    left, right = ("int8", "uint8")[seed % 2], ("int8", "uint8")[seed // 2 % 2]
    a, b = rng.integers(0, 256, (m, k)).astype(left), rng.integers(0, 256, (k, n)).astype(right)
    result = tw.compile(byte_product(m, k, n, left, right), threads=2, log=False)(a, b)
    np.testing.assert_array_equal(result, a.astype(np.int32) @ b.astype(np.int32), strict=True)


def test_byte_products_do_not_saturate():
    result = tw.compile(byte_product(24, 64, 32, "uint8", "int8"), log=False)(
        np.full((24, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    )
    assert (result == 2_072_640).all()


def test_an_intrinsic_is_refused_for_a_cpu_that_lacks_its_instruction():
    A, B, C = byte_product(3, 2, 8, "int8", "int8")
    s = tw.create_schedule(C)
    s.pack(B, C)
    s[C].tensorize(C.op.axis[0], tw.intrinsics.int8_dot(3, 8, lanes=8))
    with pytest.raises(tw.TargetError, match="requires avx2, which neoverse-n1 lacks"):
        tw.build(s, [A, B, C], "cpu:neoverse-n1")


@pytest.mark.parametrize("lanes", [4, host().integer_lanes])
def test_the_int8_intrinsic_by_hand(lanes):
    A, B, C = byte_product(7, 10, 2 * lanes, "uint8", "int8")
    s = tw.create_schedule(C)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 3, lanes)
    ko, ki = s[C].split(C.op.reduce_axis[0], 2)
    s[C].reorder(io, jo, ko, ii, ji, ki)
    s.pack(B, C)
    s[C].tensorize(ii, tw.intrinsics.int8_dot(3, lanes, "uint8", "int8", lanes))
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, tensor.shape).astype(tensor.dtype) for tensor in (A, B))
    c = np.zeros(C.shape, np.int32)
    tw.build(s, [A, B, C])(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    ("target", "dtype", "intrinsic", "instruction"),
    [
        ("cpu:x86-64-v3", "float32", "outer_product", "vfmadd231ps\t%ymm"),
        ("cpu:x86-64-v4", "float32", "outer_product", "%zmm"),
        ("cpu:neoverse-n1", "float32", "outer_product", "fmla"),
        ("cpu:x86-64-v3", "int8", "int8_dot", "vpmaddwd\t%ymm"),
        ("cpu:x86-64-v4", "int8", "int8_dot", "vpmaddwd\t%zmm"),
    ],
)
def test_rules_use_the_intrinsics(target, dtype, intrinsic, instruction):
    machine = parse_target(target, 2)
    if dtype == "int8":
        graph = expression_kernels(byte_product(48, 64, 96, dtype, dtype), "ABC")
    else:
        graph = workloads.kernel(workloads.dense(48, 64, 96)[1])
    [task] = graph.tasks.values()
    schedule = sample_schedule(task, machine.schedule)
    assert f"cpu.{intrinsic}" in schedule.trace
    assert instruction in machine.assembly(lower_task(task, schedule, machine).source)
