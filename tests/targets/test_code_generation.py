"""The instructions that each CPU gets, and addresses that need more than 32 bits."""

import mmap
import re

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import RUNNABLE_TARGETS, assert_equal, run, whole_numbers
from tests.schedule.examples import matmul
from tilewright import te


def register_tile(m, n, columns):
    A, B, C = matmul(m, n, 33)
    s = tw.create_schedule(C)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 4, columns)
    s[C].reorder(io, jo, *C.op.reduce_axis, ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    s[C].parallel(io)
    return s, A, B, C


@pytest.mark.parametrize(
    ("cpu", "lanes", "instruction"),
    [
        ("x86-64-v2", 4, r"mulps\s.*%xmm"),
        ("x86-64-v3", 8, r"vfmadd\d+ps\s.*%ymm"),
        ("x86-64-v4", 16, r"vfmadd\d+ps\s.*%zmm"),
        ("neoverse-n1", 4, r"fmla\s+v\d+\.4s"),
    ],
)
def test_a_register_tile_is_one_multiplication_per_vector_and_no_spills(cpu, lanes, instruction):
    s, *args = register_tile(16, 64, 2 * lanes)
    assembly = tw.build(s, args, f"cpu:{cpu}").assembly
    [inner_loop] = [block for block in re.split(r"^\.LBB.*", assembly, flags=re.M) if re.search(instruction, block)]
    assert len(re.findall(instruction, inner_loop)) == 8
    assert not re.search(r"mm\d+, .*\(%r[sb]p\)|st[rp]\s+q.*\[sp", inner_loop)


def test_padding_masks_only_the_reads_that_hang_over():
    A, B, C = matmul(14, 40, 33)
    s = tw.create_schedule(C)
    (io, ii), (jo, ji) = s[C].split(C.op.axis[0], 6), s[C].split(C.op.axis[1], 16, tail="pad")
    s[C].reorder(io, jo, *C.op.reduce_axis, ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    updates = [line for line in tw.build(s, [A, B, C]).loops.splitlines() if "B[" in line]
    assert [line.count("select(") for line in updates] == [0, 1, 0, 1]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_prime_sizes_on_each_cpu_that_runs_here(target):
    s, A, B, C = register_tile(13, 37, 16)
    a, b = whole_numbers(13, 33), whole_numbers(33, 37)
    assert_equal(run({A: a, B: b}, [C], s, target)[0], a @ b)


@pytest.mark.parametrize(("cpu", "masked"), [("x86-64-v3", "vmaskmovps"), ("x86-64-v4", r"\{%k\d\}")])
def test_a_symbolic_tail_is_a_masked_vector(cpu, masked):
    A = te.placeholder((te.var("n"),))
    B = te.compute(A.shape, lambda i: te.exp(A[i]))
    s = tw.create_schedule(B)
    s[B].vectorize(B.op.axis[0])
    assembly = tw.build(s, [A, B], f"cpu:{cpu}").assembly
    assert re.search(masked, assembly) and "call" not in assembly


@pytest.mark.parametrize(("cpu", "instruction"), [("x86-64-v3", "prefetcht0"), ("neoverse-n1", "prfm")])
def test_a_prefetch_is_an_instruction(cpu, instruction):
    A, B, C = matmul(4, 16, 64)
    s = tw.create_schedule(C)
    s[C].prefetch(B, C.op.reduce_axis[0], 4)
    assert instruction in tw.build(s, [A, B, C], f"cpu:{cpu}").assembly


def test_code_for_another_architecture_builds_but_does_not_run():
    A, B, C = matmul(2, 2, 2)
    foreign = "cpu:x86-64-v2" if "cpu:x86-64-v2" not in RUNNABLE_TARGETS else "cpu:neoverse-n1"
    kernel = tw.build(tw.create_schedule(C), [A, B, C], foreign)
    with pytest.raises(tw.TargetError):
        kernel(*np.zeros((3, 2, 2), "float32"))


def test_float16_needs_its_instructions():
    A, B, C = matmul(2, 2, 2, "float16")
    with pytest.raises(tw.UnsupportedError, match="F16C"):
        tw.build(tw.create_schedule(C), [A, B, C], "cpu:x86-64-v2")


def untouched(*shape):
    """Zero bytes that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    return np.ndarray(shape, np.uint8, mmap.mmap(-1, int(np.prod(shape)), flags=flags))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("vectorized", [None, 0, 1])
def test_offsets_past_2_to_the_32(vectorized, symbolic):
    rows, width = 9, 2**29 + 3
    a, rows_wanted = untouched(rows, width), np.arange(rows, dtype="int32")[::-1]
    a[:, -8:] = corner = np.arange(1, 73, dtype="uint8").reshape(rows, 8)
    n = te.var("n") if symbolic else width
    A, R = te.placeholder((rows, n), "uint8", "A"), te.placeholder((rows,), "int32", "R")
    outputs = [
        te.compute((rows, 8), lambda i, j: A[i, n - 8 + j]),
        te.compute((rows, 8), lambda i, j: A[R[i], n - 8 + j]),
        te.compute((rows, 8), lambda i, j: A[(i * n + n - 8 + j) // n, (i * n + n - 8 + j) % n]),
        te.compute((rows, 8), lambda i, j: (i * n + j) // 7),
    ]
    s = tw.create_schedule(outputs)
    for output in outputs if vectorized is not None else ():
        s[output].vectorize(output.op.axis[vectorized])
    results = [np.zeros((rows, 8), output.dtype) for output in outputs]
    tw.build(s, [A, R, *outputs])(a, rows_wanted, *results)
    i, j = np.indices((rows, 8))
    for result, expected in zip(results, [corner, corner[::-1], corner, (i * width + j) // 7]):
        assert_equal(result, expected)
