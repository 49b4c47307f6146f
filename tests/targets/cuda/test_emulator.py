"""The GPU emulator, on LLVM modules that are written by hand."""

import math
import re

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from tilewright.errors import ExecutionError, TargetError, UnsupportedError
from tilewright.runtime.cuda.device import Call
from tilewright.runtime.cuda.emulator import Emulator
from tilewright.runtime.cuda.kernels import GpuKernel, Launch
from tilewright.targets.cuda.emulation import compile_for_host
from tilewright.targets.cuda.emulation.support import scheduler_module

G, S = "ptr addrspace(1)", "ptr addrspace(3)"
BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"
COMMIT = "call void @llvm.nvvm.cp.async.commit.group()"
WAIT = f"{COMMIT}\ncall void @llvm.nvvm.cp.async.wait.group(i32 0)"
INDICES = [f"{kind}.{axis}" for kind in ("tid", "ctaid") for axis in "xyz"]


def module(body, tensors, threads=1024):
    """The body finds `%tid.x` and the like, and the thread's own word of each memory as `%a0.own` and `%s.own`."""
    names = [f"%a{n}" for n in range(tensors)]
    lines = [f"%{index} = call i32 @llvm.nvvm.read.ptx.sreg.{index}()" for index in INDICES]
    lines += [f"{name}.own = getelementptr i32, {G} {name}, i32 %tid.x" for name in names]
    lines += [f"%s.own = getelementptr i32, {S} @shared, i32 %tid.x", body, "ret void"]
    code = "\n".join(lines)
    declarations = {
        f"declare {result} {name}({', '.join(operand.rpartition(' ')[0] for operand in operands.split(', '))})"
        for result, name, operands in re.findall(r"call (.+) (@[\w.]+)\((.*)\)", code)
    }
    parameters = ", ".join(f"{G} noalias align 16 {name}" for name in ["%status", "%scratch", *names])
    return f"""
@shared = external addrspace(3) global [0 x i8], align 128
define ptx_kernel void @kernel({parameters}) #0 {{
entry:
{code}
}}
{chr(10).join(sorted(declarations))}
attributes #0 = {{ nounwind "nvvm.maxntid"="{threads}" }}
"""


def dim3(extents):
    return (*np.atleast_1d(extents).tolist(), 1, 1)[:3]


def prepare(device, body, arrays, *, grid=1, block=32, shared=0, architecture=80):
    """A call whose tensors lie side by side, as in an arena. A shape instead of an array is fresh int32 memory."""
    launch = Launch("kernel", dim3(grid), dim3(block), shared)
    code = compile_for_host(module(body, len(arrays)), [launch])
    [function] = device.functions(GpuKernel.from_bytes(GpuKernel(architecture, True, (launch,), code).to_bytes()))
    arrays = [np.zeros(1, np.int32), (0,), *arrays]
    sizes = [4 * math.prod(array) if isinstance(array, tuple) else array.nbytes for array in arrays]
    starts = np.cumsum([0, *(-(-size // 16) * 16 for size in sizes)]).tolist()
    base = device.allocate(starts.pop())
    for array, start in zip(arrays, starts):
        if not isinstance(array, tuple):
            device.upload(base + start, array)
    return Call(function, launch, tuple(base + start for start in starts), tuple(sizes))


def fetch(device, address, shape, dtype=np.int32):
    array = np.empty(shape, dtype)
    device.download(array, address)
    return array


def run(body, *arrays, seed=0, threads=1, **options):
    """The last tensor, which is given by its shape."""
    device = Emulator(threads, seed)
    call = prepare(device, body, arrays, **options)
    device.replay(device.record([call]))
    return fetch(device, call.pointers[-1], arrays[-1])


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def counting(count):
    return np.arange(1, count + 1, dtype=np.int32)


def only_if(condition, line):
    return f"%chosen = {condition}\nbr i1 %chosen, label %then, label %after\nthen:\n{line}\nbr label %after\nafter:"


def reverse_through_shared(count, between, fill=None):
    fill = fill or f"%v = load i32, {G} %a0.own, align 4\nstore i32 %v, {S} %s.own, align 4"
    return f"""
    {fill}
    {between}
    %mirror = sub i32 {count - 1}, %tid.x
    %p = getelementptr i32, {S} @shared, i32 %mirror
    %w = load i32, {S} %p, align 4
    store i32 %w, {G} %a1.own, align 4"""


@pytest.mark.parametrize("threads", [1, 2])
def test_every_thread_of_every_block_runs_with_its_indices(threads):
    extents = 5, 3, 7, 4, 6, 2 + threads
    lines = [f"%p0 = getelementptr i8, {G} %a0, i32 0"]
    for n, index in enumerate(INDICES):
        lines.append(f"%p{n + 1} = getelementptr [{6 * math.prod(extents[n + 1 :])} x i32], {G} %p{n}, i32 %{index}")
    for n, index in enumerate(INDICES):
        lines.append(f"%q{n} = getelementptr i32, {G} %p6, i32 {n}\nstore i32 %{index}, {G} %q{n}, align 4")
    result = run("\n".join(lines), (*extents, 6), block=extents[:3], grid=extents[3:], threads=threads)
    assert_equal(result, np.moveaxis(np.indices(extents, np.int32), 0, -1))


@pytest.mark.parametrize("count", [1, 33, 1024])
def test_a_barrier_joins_a_block(count):
    result = run(reverse_through_shared(count, BARRIER), counting(count), (count,), block=count, shared=4 * count)
    assert_equal(result, counting(count)[::-1])


def test_private_arrays_and_vector_registers_outlive_checks_and_barriers():
    body = f"""
    %private = alloca [16384 x i32]
    %slot = getelementptr i32, ptr %private, i32 %tid.x
    store i32 %tid.x, ptr %slot, align 4
    %one = insertelement <8 x i32> poison, i32 %tid.x, i32 0
    %all = shufflevector <8 x i32> %one, <8 x i32> poison, <8 x i32> zeroinitializer
    %wide = mul <8 x i32> %all, <i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8>
    %row = getelementptr <4 x i32>, {S} @shared, i32 %tid.x
    store <4 x i32> <i32 1, i32 2, i32 3, i32 4>, {S} %row, align 16
    %first = load <4 x i32>, {S} %row, align 16
    %twice = shufflevector <4 x i32> %first, <4 x i32> poison, <8 x i32> splat (i32 3)
    %both = add <8 x i32> %wide, %twice
    {BARRIER}
    %kept = load i32, ptr %slot, align 4
    %sum = call i32 @llvm.vector.reduce.add.v8i32(<8 x i32> %both)
    %total = add i32 %sum, %kept
    store i32 %total, {G} %a0.own, align 4"""
    assert_equal(run(body, (256,), block=256, shared=4096), 37 * np.arange(256, dtype=np.int32) + 32)


def test_fresh_memory_is_nan_in_every_block():
    body = f"""
    %old = load i32, {S} %s.own, align 4
    store i32 0, {S} %s.own, align 4
    %p = getelementptr i32, {G} %a0, i32 %ctaid.x
    store i32 %old, {G} %p, align 4"""
    result = run(body, (4,), grid=3, block=1, shared=4)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        assert np.isnan(result.view(dtype)).all()


@pytest.mark.parametrize(("index", "geometry"), [("tid.x", {"block": 64}), ("ctaid.x", {"grid": 64, "block": 1})])
def test_the_order_varies_with_the_seed_and_from_run_to_run(index, geometry):
    def last_writers(seed):
        device = Emulator(seed=seed)
        call = prepare(device, f"store i32 %{index}, {G} %a0, align 4", [(1,)], **geometry)
        return [(device.replay([call]), fetch(device, call.pointers[-1], ()).item())[1] for _ in range(20)]

    first = last_writers(0)
    assert min(first) < 32 <= max(first)
    assert first == last_writers(0) != last_writers(1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "body",
    [
        reverse_through_shared(64, ""),
        reverse_through_shared(64, "%x = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 0, i32 1, i32 31)"),
        reverse_through_shared(64, BARRIER) + f"\nstore i32 0, {S} %s.own, align 4",
        f"store i32 %tid.x, {S} @shared, align 4",
        f"%v = load i32, {S} @shared, align 4\n%w = add i32 %v, 1\nstore i32 %w, {S} @shared, align 4",
        f"%v = load <4 x i32>, {S} @shared, align 16\n"
        + only_if("icmp eq i32 %tid.x, 3", f"store i8 0, {S} %s.own, align 1"),
    ],
    ids=["no barrier", "only a shuffle", "no second barrier", "two writers", "increment", "one byte"],
)
def test_a_race_is_found_in_any_order(body, seed):
    with pytest.raises(ExecutionError, match=r"in kernel, block \(0, 0, 0\), thread .* no barrier between: a race"):
        run(body, counting(64), (64,), block=64, shared=256, seed=seed)


def test_writing_the_same_value_or_neighbouring_bytes_is_no_race():
    body = f"""
    %byte = trunc i32 %tid.x to i8
    %p = getelementptr i8, {S} @shared, i32 %tid.x
    store i8 %byte, {S} %p, align 1
    %q = getelementptr i8, {S} @shared, i32 4
    store float 2.0, {S} %q, align 4
    {BARRIER}
    %all = load <2 x i32>, {S} @shared, align 8
    store <2 x i32> %all, {G} %a0, align 8"""
    assert run(body, (2,), block=4, shared=8).tobytes() == bytes(range(4)) + np.float32(2).tobytes()


@pytest.mark.parametrize(
    ("base", "offset", "access", "message"),
    [
        (f"{G} %a0", 32, "%v = load i32, POINTER, align 4", r"0x\w+, which is out of bounds: offset 32 in parameter 2"),
        (f"{G} %a1", -1, "store i8 0, POINTER, align 1", "offset -1 in parameter 3, which has 24 bytes"),
        (f"{G} %a1", 16, "%v = load <4 x float>, POINTER, align 16", "16 bytes of global memory .* out of bounds"),
        (f"{G} %either", 56, "%v = load i8, POINTER, align 1", "out of bounds of every parameter"),
        (f"{G} %a0", 2**45, "store i8 0, POINTER, align 1", "out of bounds"),
        (f"{G} %a0", 8, "%v = load <8 x half>, POINTER, align 16", "misaligned access to global memory"),
        (f"{S} @shared", 40, "store i8 0, POINTER, align 1", "shared memory at offset 40, which is out of bounds"),
        (f"{S} @shared", -4, "%v = load i32, POINTER, align 4", "shared memory at offset -4, which is out of bounds"),
        (f"{S} @shared", 32, "%v = load <3 x i32>, POINTER, align 4", "12 bytes of shared .* the launch has 40"),
        (f"{S} @shared", 4, "store double 0.0, POINTER, align 8", "offset 4 is not a multiple of 8"),
    ],
)
def test_a_bad_access_names_its_thread(base, offset, access, message):
    body = f"""
    %odd = trunc i32 %tid.x to i1
    %either = select i1 %odd, {G} %a0, {G} %a1
    %fine = load i32, {G} %either, align 4
    %p = getelementptr i8, {base}, i64 {offset}
    %product = mul i32 %tid.x, %ctaid.y
    {only_if("icmp eq i32 %product, 62", access.replace("POINTER", base.rpartition(" ")[0] + " %p"))}"""
    with pytest.raises(ExecutionError, match=rf"in kernel, block \(0, 2, 0\), thread \(31, 0, 0\) .*{message}"):
        run(body, counting(8), (6,), grid=(1, 3), shared=40)


@pytest.mark.parametrize("split", [5, 32])
@pytest.mark.parametrize("other", ["", BARRIER])
def test_a_divergent_barrier(split, other):
    body = only_if(f"icmp ult i32 %tid.x, {split}", f"{BARRIER}\nret void\nunreached:") + "\n" + other
    with pytest.raises(ExecutionError, match=r"waits at the barrier on line \d+.*divergent barrier"):
        run(body, (1,), block=64)


def shuffle(distance, value="%tid.x", result="%got"):
    return f"{result} = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {value}, i32 {distance}, i32 31)"


def test_shuffles_sum_each_warp():
    lines = [f"%v0 = load i32, {G} %a0.own, align 4"]
    for n in range(5):
        lines += [shuffle(1 << n, f"%v{n}", f"%w{n}"), f"%v{n + 1} = add i32 %v{n}, %w{n}"]
    values = np.random.default_rng(0).integers(1000, size=(3, 32), dtype=np.int32)
    result = run("\n".join([*lines, f"store i32 %v5, {G} %a1.own, align 4"]), values, (3, 32), block=96)
    assert_equal(result, np.repeat(values.sum(1, np.int32, keepdims=True), 32, 1))


def test_a_shuffle_from_a_lane_that_does_not_exist_gives_poison():
    result = run(f"{shuffle(4)}\nstore i32 %got, {G} %a0.own, align 4", (38,), block=38)
    assert result.tolist() == [n ^ 4 if n ^ 4 < 38 else -1 for n in range(38)]


def test_whole_warps_may_skip_a_shuffle_but_lanes_may_not():
    skipping = only_if("icmp ult i32 %tid.x, LIMIT", f"{shuffle(1)}\nstore i32 %got, {G} %a0, align 4") + "\n" + BARRIER
    assert 0 <= run(skipping.replace("LIMIT", "32"), (1,), block=64) < 32
    with pytest.raises(ExecutionError, match="divergent warp operation"):
        run(skipping.replace("LIMIT", "48"), (1,), block=64)


def copy(nbytes, target, source, present):
    name = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.{nbytes}.s"
    return f"call void @llvm.nvvm.{name}({S} {target}, {G} {source}, i32 {present})"


@pytest.mark.parametrize("nbytes", [4, 8, 16])
def test_an_asynchronous_copy_fills_with_zeros_and_lands_at_the_wait(nbytes):
    body = f"""
    %target = getelementptr [{nbytes} x i8], {S} @shared, i32 %tid.x
    store <{nbytes} x i8> splat (i8 7), {S} %target, align {nbytes}
    {copy(nbytes, "%target", "%a0", "%tid.x")}
    {BARRIER}
    %early = load <{nbytes} x i8>, {S} %target, align {nbytes}
    {WAIT}
    %late = load <{nbytes} x i8>, {S} %target, align {nbytes}
    %p = getelementptr [2 x <{nbytes} x i8>], {G} %a1, i32 %tid.x
    %q = getelementptr i8, {G} %p, i32 {nbytes}
    store <{nbytes} x i8> %early, {G} %p, align {nbytes}
    store <{nbytes} x i8> %late, {G} %q, align {nbytes}"""
    source = np.arange(1, nbytes + 1, dtype=np.uint8)
    result = run(body, source, (nbytes + 1, 2, nbytes // 4), block=nbytes + 1, shared=512).view(np.uint8)
    assert (result[:, 0] == 255).all()
    assert_equal(result[:, 1], np.tril(np.tile(source, (nbytes + 1, 1)), -1))


def test_other_threads_see_a_copy_after_the_wait_and_then_a_barrier():
    def reverse(between):
        body = reverse_through_shared(64, between, copy(4, "%s.own", "%a0.own", 4))
        return run(body, counting(64), (64,), block=64, shared=256)

    assert_equal(reverse(f"{WAIT}\n{BARRIER}"), counting(64)[::-1])
    assert (reverse(BARRIER) == -1).all()
    with pytest.raises(ExecutionError, match="a race"):
        reverse(f"{BARRIER}\n{WAIT}")


@pytest.mark.parametrize(
    ("target", "source", "present", "message"),
    [
        (0, 4099, 0, None),
        (0, 32, 4, None),
        (0, 32, 5, "5 bytes of global memory .* out of bounds"),
        (0, 8, 16, "misaligned access to global"),
        (8, 0, 16, "misaligned access to shared"),
        (32, 0, 0, "shared memory at offset 32, which is out of bounds"),
        (0, 0, 17, "17 source bytes"),
    ],
)
def test_the_rules_for_asynchronous_copies(target, source, present, message):
    body = f"""
    %target = getelementptr i8, {S} @shared, i32 {target}
    %source = getelementptr i8, {G} %a0, i32 {source}
    {copy(16, "%target", "%source", present)}
    {WAIT}
    {BARRIER}
    %v = load <4 x i32>, {S} %target, align 16
    store <4 x i32> %v, {G} %a1, align 16"""
    if message:
        with pytest.raises(ExecutionError, match=message):
            run(body, counting(9), (4,), shared=32)
    else:
        assert run(body, counting(9), (4,), shared=32).tolist() == [9 if present else 0, 0, 0, 0]


def structure(element, count):
    return element if count == 1 else "{" + ", ".join([element] * count) + "}"


def store_registers(element, count, tensor):
    lines = []
    for n in range(count):
        lines.append(f"%out{n} = getelementptr [{count} x i32], {G} {tensor}, i32 %tid.x, i32 {n}")
        lines.append(
            f"%d{n} = " + (f"extractvalue {structure(element, count)} %d, {n}" if count > 1 else "or i32 %d, 0")
        )
        lines.append(f"store {element} %d{n}, {G} %out{n}, align 4")
    return "\n".join(lines)


def load_matrices(offsets, count=4, trans="", between=BARRIER, **options):
    """Shared memory holds the int16s from 0 to 255, and each lane passes its own offset into that."""
    body = f"""
    %source = getelementptr i128, {G} %a0, i32 %tid.x
    %target = getelementptr i128, {S} @shared, i32 %tid.x
    {copy(16, "%target", "%source", 16)}
    {WAIT}
    {between}
    %offset = load i32, {G} %a1.own, align 4
    %row = getelementptr i8, {S} @shared, i32 %offset
    %d = call {structure("i32", count)} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{trans}.b16.p3({S} %row)
    {store_registers("i32", count, "%a2")}"""
    arrays = np.arange(256, dtype=np.int16), np.asarray(offsets, np.int32), (32, count)
    return run(body, *arrays, shared=512, **options).view(np.int16)


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, trans):
    rows = np.random.default_rng(count).permutation(32)
    matrices = np.arange(256, dtype=np.int16).reshape(32, 8)[rows].reshape(4, 8, 8)[:count]
    # Consecutive lanes hold consecutive pairs of each matrix.
    pairs = (matrices.transpose(0, 2, 1) if trans else matrices).reshape(count, 32, 2)
    assert_equal(load_matrices(16 * rows, count, trans), pairs.transpose(1, 0, 2).reshape(32, -1))


def test_the_rules_for_ldmatrix():
    rows = 16 * np.arange(32)
    only_eight = np.where(rows < 128, rows, 4096)
    assert_equal(load_matrices(only_eight, 1), np.arange(64, dtype=np.int16).reshape(32, 2))
    with pytest.raises(ExecutionError, match="out of bounds"):
        load_matrices(only_eight, 1, architecture=75)
    with pytest.raises(ExecutionError, match="misaligned"):
        load_matrices(rows // 2)
    with pytest.raises(ExecutionError, match="a race"):
        load_matrices(rows, between="")
    with pytest.raises(ExecutionError, match="needs all 32 lanes"):
        load_matrices(rows, block=16)


# The layouts of CUTLASS's mma_traits_sm80.hpp, as (extent, stride) in a column-major matrix, fastest first: those of
# the lane, and then those of a lane's values. B is N by K.
C_16X8, C_8X8 = [(4, 32), (8, 1), (2, 16), (2, 8)], [(4, 16), (8, 1), (2, 8)]
BYTES_8X16 = [(4, 32), (8, 1), (4, 8)]
HALVES = [*C_16X8, (2, 128)], [*C_8X8, (2, 64)], C_16X8
TF32 = [(4, 16), (8, 1), (2, 8), (2, 64)], [(4, 8), (8, 1), (2, 32)], C_16X8
BYTES = [(4, 64), (8, 1), (4, 16), (2, 8), (2, 256)], [*BYTES_8X16, (2, 128)], C_16X8
SIGNS = {"s8": ("i1", "i1"), "u8": ("u1", "u1"), "s8.u8": ("i1", "u1"), "u8.s8": ("u1", "i1")}
PRODUCTS = {
    "m16n8k8.row.col.f32.f32": (("f2", "f2"), (C_16X8, C_8X8, C_16X8)),
    "m16n8k16.row.col.f32.f32": (("f2", "f2"), HALVES),
    "m16n8k16.row.col.bf16": ((ml_dtypes.bfloat16,) * 2, HALVES),
    "m16n8k8.row.col.tf32": (("f4", "f4"), TF32),
    **{f"m16n8k32.row.col.{name}": (types, BYTES) for name, types in SIGNS.items()},
    **{f"m8n8k16.row.col.{name}": (types, (BYTES_8X16, BYTES_8X16, C_8X8)) for name, types in SIGNS.items()},
}


def fragments(matrices, layout):
    """For each warp's matrix, the registers of each lane."""
    places = sum(np.ix_(*(stride * np.arange(extent) for extent, stride in layout)))
    places = places.ravel("F").reshape(-1, 32).T
    return np.ascontiguousarray(np.concatenate([matrix.ravel("F")[places] for matrix in matrices]))


@pytest.mark.parametrize("name", PRODUCTS)
def test_mma(name):
    types, layouts = PRODUCTS[name]
    m, n, k = map(int, re.findall(r"\d+", name)[:3])
    total, dtype = ("i32", np.int32) if types in SIGNS.values() else ("float", np.float32)
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (2, rows, k)).astype(kind) for rows, kind in zip((m, n), types))
    c = random.integers(-1000, 1000, (2, m, n)).astype(dtype)
    expected = c + a.astype(dtype) @ b.astype(dtype).transpose(0, 2, 1)
    if "tf32" in name:
        a, b = ((x.view(np.int32) | np.where(x, 0x1FFF, 0).astype(np.int32)).view(np.float32) for x in (a, b))
    arrays = [fragments(x, layout) for x, layout in zip((a, b, c), layouts)]
    lines, operands = [], []
    for t, array in enumerate(arrays):
        count = array[0].nbytes // 4
        register = total if t == 2 else "<2 x half>" if array.dtype == np.float16 else "i32"
        for r in range(count):
            lines.append(f"%p{t}{r} = getelementptr [{count} x i32], {G} %a{t}, i32 %tid.x, i32 {r}")
            lines.append(f"%r{t}{r} = load {register}, {G} %p{t}{r}, align 4")
            operands.append(f"{register} %r{t}{r}")
    lines.append(f"%d = call {structure(total, count)} @llvm.nvvm.mma.{name}({', '.join(operands)})")
    result = run("\n".join([*lines, store_registers(total, count, "%a3")]), *arrays, (64, count), block=64)
    assert_equal(result.view(dtype), fragments(expected, layouts[2]))


def test_rounding_to_tf32():
    body = f"""
    %v = load float, {G} %a0.own, align 4
    %r = call i32 @llvm.nvvm.f2tf32.rna(float %v)
    store i32 %r, {G} %a1.own, align 4"""
    half = 2.0**-11
    values = np.array([1 + half, -1 - half, 1 + 0.99 * half, 2 - half, np.inf, np.nan], np.float32)
    values.view(np.int32)[-1] = 0x7FFFFFFF  # Adding to this NaN would carry into the sign.
    expected = np.array([1 + 2 * half, -1 - 2 * half, 1, 2, np.inf, np.nan], np.float32)
    assert_equal(run(body, values, (6,), block=6).view(np.float32), expected)


def test_a_bad_index_stops_the_launch_quietly():
    body = (
        only_if("icmp eq i32 %tid.x, 40", f"store i32 1, {G} %status, align 4\nret void\nunreached:") + "\n" + BARRIER
    )
    device = Emulator()
    call = prepare(device, body, [], grid=3, block=64)
    device.replay(device.record([call]))
    assert fetch(device, call.pointers[0], ()) == 1


def test_too_much_private_memory():
    body = f"""
    %private = alloca [{2**17} x i32]
    %slot = getelementptr i32, ptr %private, i32 %tid.x
    store i32 0, ptr %slot, align 4
    {BARRIER}"""
    with pytest.raises(ExecutionError, match="KiB of private memory"):
        run(body, (1,))


@pytest.mark.parametrize(
    "geometry",
    [{"block": (1, 1, 65)}, {"block": 0}, {"grid": (1, 65536)}, {"grid": 2**31}, {"grid": 0}, {"shared": 228 << 10}]
    + [{"grid": (2**20, 2**15)}],
)
def test_launch_limits(geometry):
    with pytest.raises(ExecutionError, match="cannot launch kernel"):
        run("", (1,), **geometry)


def test_calls_and_memory_are_checked():
    device = Emulator()
    call = prepare(device, "", [(4,)])
    with pytest.raises(ExecutionError, match="2048 threads, and the limit is 1024"):
        device.replay([call._replace(launch=call.launch._replace(block=(64, 32, 1)))])
    with pytest.raises(ExecutionError, match="compiled for 16 threads"):
        compile_for_host(module("", 1, threads=16), [call.launch])
    with pytest.raises(ExecutionError, match="takes 3 pointers"):
        device.replay([call._replace(pointers=call.pointers[:2], sizes=call.sizes[:2])])
    with pytest.raises(ExecutionError, match=r"parameter 2 of kernel has 17 bytes .* in no allocation"):
        device.replay([call._replace(sizes=(4, 0, 17))])
    with pytest.raises(ExecutionError, match="a copy has 20 bytes"):
        device.upload(call.pointers[-1], counting(5))
    device.free(call.pointers[0])
    with pytest.raises(ExecutionError, match="in no allocation"):
        device.replay([call])
    with pytest.raises(ExecutionError, match="no allocation starts there"):
        device.free(call.pointers[0])
    with pytest.raises(TargetError, match="emulate=true"):
        device.functions(GpuKernel(80, False, (call.launch,), b".version 8.0"))


@pytest.mark.parametrize(
    "line",
    [
        "%v = call i32 @llvm.nvvm.read.ptx.sreg.laneid()",
        "%v = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 255, i32 0, i32 1, i32 31)",
        "%v = call float @expf(float 1.0)",
        "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 1)",
        f"%v = atomicrmw add {G} %a0, i32 1 monotonic",
        f"%v = addrspacecast {G} %a0 to ptr",
        f"%v = load i32, {G} %a0",
        f"%v = load <64 x i32>, {S} @shared, align 32",
    ],
)
def test_what_it_cannot_check_is_refused(line):
    with pytest.raises(UnsupportedError, match="the GPU emulator does not know"):
        run(line, (8,))


def test_the_scheduler_for_aarch64_is_valid_ir():
    parsed = llvm.parse_assembly(scheduler_module(is_arm=True))
    parsed.verify()
    assert "br x3" in str(parsed.get_function("switch"))
