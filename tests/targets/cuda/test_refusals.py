"""What a GPU cannot run, or would run wrongly, is refused with the reason."""

import sys

import pytest

import tilewright as tw
from tests.targets.cuda import recipes
from tests.targets.cuda.recipes import BLOCK_X, BLOCK_Y, THREAD_X, THREAD_Y, THREAD_Z, VTHREAD, bind
from tilewright import te
from tilewright.runtime.cuda import bindings


def refuses(s, arguments, message, target="cuda:sm_80"):
    with pytest.raises(tw.ScheduleError, match=message):
        tw.build(s, arguments, target)


@pytest.mark.parametrize(
    ("shape", "tags", "message"),
    [
        ((2, 1025), (BLOCK_X, THREAD_X), "1,025 iterations are bound to threadIdx.x, and its limit is 1,024"),
        ((2, 65), (BLOCK_X, THREAD_Z), "threadIdx.z, and its limit is 64"),
        ((65536, 2), (BLOCK_Y, THREAD_X), "blockIdx.y, and its limit is 65,535"),
        ((33, 32), (THREAD_Y, THREAD_X), "32 x 33 x 1 has 1,056 threads, and the limit is 1,024"),
        ((2, 65), (BLOCK_X, VTHREAD), "65 virtual threads; the limit is 64"),
        ((64, 64), (VTHREAD, VTHREAD), "4096 virtual threads; the limit is 64"),
        ((2, te.var("n")), (BLOCK_X, THREAD_X), "needs a fixed number"),
    ],
)
def test_too_many_threads(shape, tags, message):
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda i, j: A[i, j] + 1, name="B")
    s = tw.create_schedule(B.op)
    bind(s[B], *zip(B.op.axis, tags))
    refuses(s, [A, B], message)


def cached_rows(shape, scope):
    s, (A, B) = recipes.row_reduction(shape)
    tile = s[s.cache_read(A, scope, [B])]
    block, thread = s[B].split(B.op.axis[0], factor=8)
    bind(s[B], (block, BLOCK_X), (thread, THREAD_X))
    return s, [A, B], tile, (block, thread)


def test_too_much_shared_memory_for_the_architecture():
    s, arguments, tile, (block, _) = cached_rows((16, 4096), "shared")
    tile.compute_at(s[arguments[1]], block)
    refuses(s, arguments, "131,072 bytes of shared memory, and the limit of sm_75 is 65,536", "cuda:sm_75")
    assert ".entry" in tw.build(s, arguments, "cuda:sm_80").assembly


def test_shared_memory_outside_a_block():
    refuses(*cached_rows((16, 4), "shared")[:2], "is not computed inside a block")


@pytest.mark.parametrize(("scope", "tag"), [("local", THREAD_X), ("global", THREAD_X), ("shared", BLOCK_Y)])
def test_parts_that_others_cannot_see(scope, tag):
    s, arguments, tile, (block, _) = cached_rows((16, 8), scope)
    tile.compute_at(s[arguments[1]], block)
    tile.bind(tile.op.axis[1], tag)
    refuses(s, arguments, f"is computed in parts along {tag}, but is read as a whole")


def test_a_fetch_by_more_threads_than_the_block_has():
    s, arguments, tile, (_, thread) = cached_rows((16, 32), "shared")
    tile.compute_at(s[arguments[1]], thread)
    tile.bind(tile.op.axis[1], THREAD_X)
    refuses(s, arguments, "threads must wait for each other where only some of them come")


def test_threads_that_would_combine_the_sums_of_different_rows():
    s, (A, B) = recipes.row_reduction((32, 32))
    row, total = s.cache_read(A, "local", [B]), s.cache_write(B, "local")
    s[B].bind(B.op.axis[0], THREAD_X)
    for stage in (total, row):
        s[stage].compute_at(s[B], B.op.axis[0])
    s[total].bind(s[total].op.reduce_axis[0], THREAD_X)
    refuses(s, [A, B], "k of B.local is bound to threadIdx.x inside i, which is too")


@pytest.mark.parametrize("tag", [BLOCK_X, VTHREAD])
def test_a_reduction_across_blocks(tag):
    s, (_, B) = recipes.row_reduction((4, 64))
    with pytest.raises(tw.ScheduleError, match=r"(?s)k is a reduction axis.*rfactor"):
        s[B].bind(B.op.reduce_axis[0], tag)


def test_an_axis_that_is_taken_or_unknown():
    s, (*_, C) = recipes.matmul(4, 4, 4)
    s[C].bind(C.op.axis[0], THREAD_X)
    with pytest.raises(tw.ScheduleError, match=r"i is bound to threadIdx\.x already"):
        s[C].bind(C.op.axis[1], THREAD_X)
    with pytest.raises(tw.ScheduleError, match=r"there is no thread axis 'threadIdx\.w'"):
        s[C].bind(C.op.axis[1], "threadIdx.w")


def one_warp(m=16, n=8, k=16, dtype="float16"):
    """The tile's loops, and outside them those of rows, columns and steps."""
    s, (A, B, C) = recipes.matmul(m, n, k, dtype)
    outer, inner = zip(*(s[C].split(axis, size) for axis, size in zip(s[C].leaf_iter_vars, (16, 8, 16))))
    s[C].reorder(*outer, *inner)
    s[C].tensorize(inner[0], tw.intrinsics.mma(16, 8, 16, dtype))
    return s, [A, B, C], outer


def test_a_gpus_schedule_on_the_cpu():
    refuses(*recipes.vector_add(100), 'is bound to blockIdx.x, which a CPU lacks; build for "cuda"', "cpu")


def test_an_npus_intrinsic_on_a_gpu():
    s, (A, B, C) = recipes.matmul(20, 8, 40, "int8")
    s[C].tensorize(C.op.axis[0], tw.intrinsics.array_matmul(20, 8, 40))
    refuses(s, [A, B, C], "its own is tw.intrinsics.mma")


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("sizes", [(20, 8, 16), (32, 12, 16), (32, 8, 24)])
def test_tensor_cores_on_a_tile_that_is_cut_short(sizes, bound):
    s, arguments, (rows, *_) = one_warp(*sizes)
    if bound:
        s[arguments[2]].bind(rows, BLOCK_X)
    refuses(s, arguments, "(?s)may be cut short.*implicit_gemm")


@pytest.mark.parametrize("warps", [2, 32, 64])
def test_tensor_cores_without_their_lanes(warps):
    s, arguments, (rows, *_) = one_warp(m=16 * warps)
    s[arguments[2]].bind(rows, THREAD_X)
    refuses(s, arguments, "bind warps to threadIdx.y")


@pytest.mark.parametrize(("scope", "steps"), [("local", 16), ("shared", 8)])
def test_a_tile_that_cannot_be_swizzled(scope, steps):
    s, (A, B, C) = recipes.matmul(16, 16, 32, "float16")
    tile = s[s.cache_read(A, scope, [C])]
    outer, inner = s[C].split(C.op.reduce_axis[0], steps)
    s[C].reorder(outer, *C.op.axis, inner)
    tile.compute_at(s[C], outer)
    tile.swizzle()
    refuses(s, [A, B, C], "cannot be swizzled")


def test_tensor_cores_whose_warps_share_a_sum():
    s, arguments, (*_, steps) = one_warp(k=32)
    s[arguments[2]].bind(steps, THREAD_Y)
    refuses(s, arguments, "split the sum with s.rfactor")


@pytest.mark.parametrize("scope", ["local", "global"])
def test_tensor_cores_that_write_to_one_threads_memory(scope):
    s, (A, B, C) = recipes.matmul(64, 64, 32, "float16")
    recipes.on_tensor_cores(s, C, (A, B), 16, write=scope)
    refuses(s, [A, B, C], 'Give it the scope "shared"')


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_dtypes_that_turing_lacks(dtype):
    with pytest.raises(tw.TargetError, match=f"{dtype} needs sm_80"):
        tw.build(*one_warp(dtype=dtype)[:2], "cuda:sm_75")


@pytest.mark.parametrize(
    "arguments", [(8, 8, 16), (16, 8, 8), (128, 64, 16), (16, 8, 16, "float64"), (16, 8, 32, "int8", "float16")]
)
def test_tiles_that_no_tensor_core_has(arguments):
    with pytest.raises(tw.OptionError, match=r"a warp's tile is a multiple|the tensor cores multiply two of"):
        tw.intrinsics.mma(*arguments)


def test_without_a_driver_nothing_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    bindings.load_driver.cache_clear()
    with pytest.raises(tw.TargetError, match="emulate=true"):
        tw.build(*recipes.vector_add(100), "cuda")
