"""Hand schedules for a GPU, against NumPy on the emulator."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, whole_numbers
from tests.schedule.formulas import argmax
from tests.targets.cuda import recipes
from tests.targets.cuda.recipes import BLOCK_X, THREAD_X, THREAD_Y, VTHREAD, bind
from tilewright import dtypes, te
from tilewright.targets.cuda import CudaTarget


def build(s, arguments, architecture=80):
    return tw.build(s, arguments, f"cuda:sm_{architecture},emulate=true", threads=1)


def check(kernel, arguments, reference, values=whole_numbers):
    """`reference` gives the last of the arguments, or a tuple of the last few, from the others."""
    inputs = [tensor for tensor in arguments if not tensor.op.inputs]
    arrays = [values(*x.shape, seed=n).astype(int).astype(dtypes.to_numpy(x.dtype)) for n, x in enumerate(inputs)]
    results = [np.full(x.shape, 77, dtypes.to_numpy(x.dtype)) for x in arguments[len(inputs) :]]
    kernel(*arrays, *results)
    expected = reference(*arrays)
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_equal(result, wanted.astype(result.dtype))


def run(s, arguments, reference, architecture=80, values=whole_numbers):
    check(kernel := build(s, arguments, architecture), arguments, reference, values)
    return kernel.llvm_ir


def product(a, b):
    return a.astype(float) @ b.astype(float)


def negative(*shape, seed):
    return -np.random.default_rng(seed).integers(1, 120, shape)


@pytest.mark.parametrize("n", [1, 63, 64, 1001])
def test_vector_add(n):
    run(*recipes.vector_add(n), np.add)


@pytest.mark.parametrize("shape", [(64, 128), (37, 101), (3, 7), (1, 1), (5, 0)])
def test_row_reduction_with_rfactor(shape):
    s, (A, B) = recipes.row_reduction(shape)
    partial = s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor=16)[1])
    bind(s[B], *zip(s[B].split(s[B].op.axis[0], factor=32), (BLOCK_X, THREAD_Y)))
    s[B].bind(s[B].op.reduce_axis[0], THREAD_X)
    s[partial].compute_at(s[B], s[B].op.reduce_axis[0])
    run(s, [A, B], lambda a: a.sum(1))


def across_threads(s, B, threads, along=THREAD_X, rows=1):
    s[B].bind(s[B].split(B.op.reduce_axis[0], factor=threads, tail="pad")[1], along)
    bind(s[B], *zip(s[B].split(B.op.axis[0], factor=rows), (BLOCK_X, THREAD_Y if along == THREAD_X else THREAD_X)))


@pytest.mark.parametrize("along", [THREAD_X, THREAD_Y])
@pytest.mark.parametrize(("threads", "rows"), [(7, 3), (11, 1), (8, 3), (24, 2), (32, 2), (96, 3), (1024, 1)])
def test_reductions_across_any_number_of_threads(threads, rows, along):
    s, (A, B) = recipes.row_reduction((5, 2 * threads + 3))
    across_threads(s, B, threads, along, rows)
    run(s, [A, B], lambda a: a.sum(1))


@pytest.mark.parametrize("threads", [11, 16, 32, 64])
def test_idle_lanes_add_nothing_to_a_maximum(threads):
    s, (A, B) = recipes.row_reduction((2, 11), reducer=te.max)
    across_threads(s, B, threads)
    run(s, [A, B], lambda a: a.max(1), values=negative)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int64", "uint64", "int16", "int8", "uint8"])
def test_threads_exchange_any_dtype(dtype):
    s, (A, B) = recipes.row_reduction((3, 70), dtype, te.max)
    across_threads(s, B, 96)
    run(s, [A, B], lambda a: a.max(1), values=negative)


def test_threads_exchange_bools():
    either = te.comm_reducer(lambda a, b: te.any(a, b), lambda dtype: te.const(False, dtype), "either")
    s, (A, B) = recipes.row_reduction((70, 70), "bool", either)
    across_threads(s, B, 64)
    run(s, [A, B], lambda a: a.any(1), values=lambda *shape, seed: np.diag(np.arange(70) % 3))


@pytest.mark.parametrize(("threads", "along"), [(32, THREAD_X), (96, THREAD_X), (7, THREAD_Y)])
def test_argmax_across_threads(threads, along):
    A, k = te.placeholder((5, 201), name="A"), te.reduce_axis((0, 201), name="k")
    peak, place = te.compute((5,), lambda i: argmax((A[i, k], k.astype("int32")), axis=k), name="B")
    s = tw.create_schedule(peak.op)
    across_threads(s, peak, threads, along, rows=2)
    run(s, [A, peak, place], lambda a: (a.max(1), a.argmax(1)))


def test_a_reduction_across_two_axes_of_threads():
    s, (A, B) = recipes.row_reduction((3, 500))
    rest, x = s[B].split(B.op.reduce_axis[0], factor=16)
    bind(s[B], (B.op.axis[0], BLOCK_X), (x, THREAD_X), (s[B].split(rest, factor=6)[1], THREAD_Y))
    run(s, [A, B], lambda a: a.sum(1))


@pytest.mark.parametrize(
    ("sizes", "double_buffer", "architecture"),
    [
        ((64, 64, 32), False, 80),
        ((64, 64, 32), True, 80),
        ((64, 64, 8), True, 80),  # One tile, so there is nothing to overlap.
        ((32, 32, 24), True, 90),  # One block.
        ((45, 70, 27), False, 80),
        ((33, 68, 44), True, 80),
        ((33, 68, 44), True, 75),
    ],
)
def test_gemm(sizes, double_buffer, architecture):
    code = run(*recipes.gemm(*sizes, double_buffer), product, architecture)
    assert ("cp.async" in code) == (double_buffer and architecture >= 80 and sizes[2] > 8)


@pytest.mark.parametrize("sizes", [(3, 16, 64, 64), (2, 11, 70, 67)])
def test_convolution(sizes):
    def reference(a, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(1, 1), (1, 1), (0, 0), (0, 0)]), (3, 3), (0, 1))
        return np.einsum("yxcnij,ijcf->yxfn", windows, w)

    run(*recipes.convolution(*sizes), reference)


def test_virtual_threads_sum_a_shared_tile_once():
    A, k = te.placeholder((6, 5), name="A"), te.reduce_axis((0, 5), name="k")
    P = te.compute((6, 5), lambda i, j: A[i, j] + 1, name="P")
    S = te.compute((6,), lambda i: te.sum(P[i, k], axis=k), name="S")
    C = te.compute((2, 6), lambda b, i: S[i] + b, name="C")
    s = tw.create_schedule(C.op)
    bind(s[C], *zip(C.op.axis, (BLOCK_X, VTHREAD)))
    s[S].set_scope("shared")
    s[S].reorder(k, S.op.axis[0])
    for stage in (S, P):
        s[stage].compute_at(s[C], C.op.axis[1])
    run(s, [A, C], lambda a: (a + 1).sum(1) + np.arange(2)[:, None])


def test_shared_memory_in_a_parallel_loop_is_no_race():
    s, (A, B) = recipes.row_reduction((9, 5))
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], B.op.axis[0])
    s[B].parallel(B.op.axis[0])
    run(s, [A, B], lambda a: a.sum(1))


FACTORS = [("float16",) * 2, ("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]
FORMS = [(*pair, architecture) for pair in FACTORS for architecture in (75, 80)]
FORMS += [("bfloat16", "bfloat16", 80), ("float32", "float32", 80)]


@pytest.mark.parametrize("source", ["shared", "unaligned", "global"])
@pytest.mark.parametrize(("left", "right", "architecture"), FORMS)
def test_tensor_cores(left, right, architecture, source):
    s, (A, B, C) = recipes.matmul(64, 32, 64, left, right)
    recipes.on_tensor_cores(s, C, (A, B), 32, source)
    code = run(s, [A, B, C], product, architecture)
    assert "nvvm.mma" in code
    assert ("ldmatrix" in code) == (source == "shared")


@pytest.mark.parametrize("transposed", [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("dtype", ["float16", "int8", "float32"])
def test_tensor_cores_take_factors_that_lie_either_way(dtype, transposed):
    s, (A, B, C) = recipes.matmul(32, 64, 96, dtype, transposed=transposed)
    recipes.on_tensor_cores(s, C, (A, B), 32, pipelined=True)
    run(s, [A, B, C], lambda *factors: product(*(x.T if flip else x for x, flip in zip(factors, transposed))))


def test_tensor_cores_write_to_shared_memory():
    s, (A, B, C) = recipes.matmul(64, 64, 32, "float16")
    recipes.on_tensor_cores(s, C, (A, B), 16, write="shared")
    run(s, [A, B, C], product)


@pytest.mark.parametrize(("dtype", "architecture"), [("float16", 75), ("bfloat16", 90), ("int8", 80)])
def test_tensor_cores_take_any_size_once_it_is_padded(dtype, architecture):
    s, (A, B, C) = recipes.matmul(37, 51, 45, dtype)
    gemm = s.implicit_gemm(C, (32, 32, 32))
    recipes.on_tensor_cores(s, C, (gemm.left, gemm.right), 32)
    for padded in (gemm.left, gemm.right):
        s[padded].compute_inline()
    run(s, [A, B, C], product, architecture)


@pytest.mark.parametrize("order", ["ijk", "ikj", "kij"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_lone_warp_with_its_loops_in_any_order(order, cached):
    s, (A, B, C) = recipes.matmul(16, 8, 32, "float16")
    outer, k = s[C].split(C.op.reduce_axis[0], factor=16)
    inner = [dict(zip("ijk", (*C.op.axis, k)))[name] for name in order]
    s[C].reorder(outer, *inner)
    if cached:
        tile = s[s.cache_read(A, "shared", [C])]
        tile.compute_at(s[C], outer)
        recipes.fetch_together(tile, 1, 32, 8)
    s[C].tensorize(inner[0], tw.intrinsics.mma(16, 8, 16))
    run(s, [A, B, C], product)


def test_tensor_cores_take_a_factor_that_is_broadcast():
    A, B = te.placeholder((16,), "float16", name="A"), te.placeholder((16, 8), "float16", name="B")
    k = te.reduce_axis((0, 16), name="k")
    C = te.compute((16, 8), lambda i, j: te.sum(B[k, j].astype("float32") * A[k].astype("float32"), axis=k), name="C")
    s = tw.create_schedule(C.op)
    s[C].tensorize(C.op.axis[0], tw.intrinsics.mma(16, 8, 16))
    run(s, [A, B, C], lambda a, b: product(np.tile(a, (16, 1)), b))


def test_the_rules_round_to_tf32_only_when_asked():
    _, arguments = recipes.matmul(32, 32, 32)
    a, identity = np.full((32, 32), 1 + 2**-12, "float32"), np.eye(32, dtype="float32")
    for option, expected in (("", a), (",tf32=true", np.ones_like(a))):
        assert_equal(tw.compile(arguments, f"cuda:sm_80,emulate=true{option}", log=False)(a, identity), expected)


def summed_by_three_warps():
    s, (A, B) = recipes.row_reduction((3, 200))
    across_threads(s, B, 96)
    return s, [A, B]


def fetched_for_tensor_cores():
    s, (A, B, C) = recipes.matmul(32, 32, 64, "float16")
    recipes.on_tensor_cores(s, C, (A, B), 16)
    return s, [A, B, C]


@pytest.mark.parametrize(
    ("recipe", "reference", "count"),
    [
        (lambda: recipes.gemm(32, 32, 32), product, 2),
        (lambda: recipes.gemm(32, 32, 32, double_buffer=True), product, 1),
        (summed_by_three_warps, lambda a: a.sum(1), 1),
        (fetched_for_tensor_cores, product, 2),
    ],
    ids=["gemm", "double buffer", "reduction", "tensor cores"],
)
def test_the_emulator_catches_each_barrier_that_is_removed(recipe, reference, count, monkeypatch):
    s, arguments = recipe()
    lines = run(s, arguments, reference).splitlines()
    barriers = [number for number, line in enumerate(lines) if "call void @llvm.nvvm.barrier" in line]
    assert len(barriers) == count
    generate = CudaTarget.generate
    for number in barriers:
        text = "\n".join(lines[:number] + lines[number + 1 :])
        monkeypatch.setattr(CudaTarget, "generate", lambda *args, text=text: replace(generate(*args), text=text))
        with pytest.raises(tw.ExecutionError, match="with no barrier between"):
            check(build(s, arguments), arguments, reference)


def test_a_vector_that_widens_on_its_way_to_shared_memory():
    A = te.placeholder((4, 16), "int8", name="A")
    B = te.compute((4, 16), lambda i, j: A[i, j].astype("float64") * 2, name="B")
    C = te.compute((4, 16), lambda i, j: B[3 - i, j] + 1, name="C")
    s = tw.create_schedule(C.op)
    block, rows = s[C].split(C.op.axis[0], 4)
    s[C].bind(block, BLOCK_X)
    s[C].bind(rows, THREAD_X)
    s[B].set_scope("shared")
    s[B].compute_at(s[C], block)
    s[B].bind(B.op.axis[0], THREAD_X)
    s[B].vectorize(B.op.axis[1])
    check(build(s, [A, C]), [A, C], lambda a: a[::-1] * 2.0 + 1)
