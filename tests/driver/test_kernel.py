"""A built kernel: what it shows, and the arguments that it takes and refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, whole_numbers
from tests.schedule.examples import matmul
from tilewright import te


def build(*args, **options):
    return tw.build(tw.create_schedule(args[-1]), args, **options)


@pytest.fixture
def kernel():
    return build(*matmul(te.var("m"), 4, te.var("depth")), name="gemm")


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def test_it_shows_each_level_and_times_itself(kernel):
    assert kernel.loops.startswith("def gemm(A: float32[m, depth]")
    assert "define i32" in kernel.llvm_ir and "ret" in kernel.assembly
    a, b, c = whole_numbers(3, 5), whole_numbers(5, 4), zeros(3, 4)
    assert kernel.time(a, b, c, seconds=0.001) > 0
    assert_equal(c, a @ b)
    with pytest.raises(tw.OptionError, match="positive"):
        kernel.time(a, b, c, seconds=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([zeros(3, 5), zeros(5, 4)], "gemm takes 3 arguments .*, but got 2"),
        ([zeros(3, 5, dtype="float64"), zeros(5, 4), zeros(3, 4)], "A has dtype float64, but must be float32"),
        ([[[1.0]], zeros(1, 4), zeros(1, 4)], "not a list"),
        ([zeros(15), zeros(5, 4), zeros(3, 4)], r"2 dimensions, but its array has shape \(15,\)"),
        ([zeros(3, 5), zeros(6, 4), zeros(3, 4)], r"B: .* cannot have shape \(6, 4\), given that depth = 5"),
        ([zeros(3, 5), zeros(5, 4), zeros(3, 5)], r"C: .* cannot have shape \(3, 5\)"),
        ([zeros(3, 5), zeros(5, 4), np.broadcast_to(zeros(4), (3, 4))], "read-only or overlaps itself"),
    ],
)
def test_wrong_arguments(kernel, arguments, message):
    kernel(zeros(3, 5), zeros(5, 4), zeros(3, 4))
    with pytest.raises(tw.InputError, match=message):
        kernel(*arguments)


def test_an_output_may_not_overlap_another_argument(kernel):
    memory = whole_numbers(8, 4)
    for output in (memory[:4], memory[3:7], memory[::2]):
        with pytest.raises(tw.InputError, match="the output C overlaps A"):
            kernel(memory[:4], zeros(4, 4), output)
    square = memory[:4].copy()
    kernel(memory[:4], memory[:4], memory[4:])
    assert_equal(memory[4:], square @ square)


def test_an_output_may_not_overlap_itself(kernel):
    with pytest.raises(tw.InputError, match="overlap"):
        kernel(zeros(3, 5), zeros(5, 4), np.lib.stride_tricks.as_strided(zeros(12), (3, 4), (4, 4)))


def test_any_strides_alignment_and_byte_order(kernel):
    a, b = whole_numbers(3, 5), whole_numbers(5, 4)
    unaligned = np.frombuffer(b"\0" + a.tobytes(), "float32", offset=1).reshape(a.shape)
    for left in (np.asfortranarray(a), a[::-1].copy()[::-1], a.astype(">f4"), unaligned):
        for c in (zeros(4, 3).T, zeros(3, 8)[:, ::2], zeros(3, 4, dtype=">f4")):
            kernel(left, b, c)
            assert_equal(c.astype("float32"), a @ b)


def test_dlpack_tensors_are_written_in_place(kernel):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, b, c = whole_numbers(3, 5), whole_numbers(5, 4), zeros(3, 4)
    kernel(*map(Foreign, (a, b, c)))
    assert_equal(c, a @ b)


def test_a_scalar_input_may_be_a_number_but_an_output_may_not():
    x = te.placeholder((), "int8", "x")
    kernel, y = build(x, te.compute((), lambda: x[()] + 1, "y")), zeros(dtype="int8")
    kernel(5, y)
    assert y == 6
    for arguments, message in [((300, y), "cannot hold 300"), ((0.5, y), "cannot hold"), ((5, 0), "NumPy array")]:
        with pytest.raises(tw.InputError, match=message):
            kernel(*arguments)
    with pytest.raises(tw.InputError, match="y is an output"):
        kernel(5, np.int8(0))


def test_sizes_are_solved_from_shapes():
    n = te.var("n")
    A = te.placeholder((2 * n + 1,), name="A")
    kernel, b = build(A, te.compute((n,), lambda i: A[2 * i + 2], "B")), zeros(3)
    kernel(np.arange(7, dtype="float32"), b)
    assert b.tolist() == [2, 4, 6]
    for length in (0, 6):
        with pytest.raises(tw.InputError, match="cannot have shape"):
            kernel(zeros(length), b)


def test_a_size_that_no_shape_gives_is_an_argument():
    n = te.var("n")
    k = te.reduce_axis((0, n - 1))
    B, b = te.compute((), lambda: te.sum(k, k), "B"), zeros(dtype="int64")
    with pytest.raises(tw.ScheduleError, match="the size n cannot be read off"):
        build(B)
    kernel = build(n, B)
    kernel(101, b)
    assert b == 4950
    for size, message in [(-1, "a whole number"), (2.0, "a whole number"), (0, "n - 1 = -1 iterations")]:
        with pytest.raises(tw.InputError, match=message):
            kernel(size, b)


def test_scratch_memory_that_cannot_be_had_is_an_error():
    n = te.var("n")
    k = te.reduce_axis((0, n))
    huge = te.compute((n, n), lambda i, j: i + j)
    kernel = build(n, te.compute((), lambda: te.sum(huge[k, k], k)))
    with pytest.raises(tw.ExecutionError, match="out of memory"):
        kernel(2**40, zeros(dtype="int64"))


def test_calls_from_several_threads_share_no_scratch_memory():
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] * 2)
    C = te.compute(A.shape, lambda i: B[A.shape[0] - 1 - i])
    s = tw.create_schedule(C)
    s[B].parallel(B.op.axis[0])
    kernel = tw.build(s, [A, C], threads=2)

    def is_right(seed):
        a = whole_numbers(20_000 + seed % 2, seed=seed)
        kernel(a, c := np.empty_like(a))
        return np.array_equal(c, a[::-1] * 2)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))
