"""`tw.build` for the NPU: the scopes, `tensorize`, `double_buffer` and `bind`, against NumPy."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal
from tests.slices import seeds
from tilewright import te


def product(m, k, n, left="int8", right="int8", transposed=False):
    a, b = te.placeholder((m, k), left, "A"), te.placeholder((n, k) if transposed else (k, n), right, "B")
    r = te.reduce_axis((0, k), "k")

    def element(i, j):
        return te.sum(a[i, r].astype("int32") * (b[j, r] if transposed else b[r, j]).astype("int32"), r)

    return a, b, te.compute((m, n), element, "C")


def tiled(a, b, c, rows, columns, steps, *, cores=0, double=False):
    s = tw.create_schedule(c)
    tile = s.cache_write(c, "scratchpad")
    loads = [s.cache_read(operand, "scratchpad", [tile]) for operand in (a, b)]
    io, jo, _, _ = s[c].tile(*c.op.axis, rows, columns)
    if cores:
        s[c].bind(s[c].split(io, nparts=cores)[0], te.thread_axis("core"))
    s[tile].compute_at(s[c], jo)
    ko, ki = s[tile].split(tile.op.reduce_axis[0], steps)
    s[tile].reorder(ko, *tile.op.axis, ki)
    for load in loads:
        s[load].compute_at(s[tile], ko)
    s[tile].tensorize(tile.op.axis[0], tw.intrinsics.array_matmul(rows, columns, steps, a.dtype, b.dtype))
    for stage in (tile, *loads) if double else ():
        s[stage].double_buffer()
    return s


def run(s, a, b, c, target="npu", transposed=False):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 256, t.shape).astype(t.dtype) for t in (a, b))
    kernel, z = tw.build(s, [a, b, c], target), np.zeros(c.shape, np.int32)
    kernel(x, y, z)
    assert_equal(z, x.astype(np.int32) @ (y.T if transposed else y).astype(np.int32))
    return kernel


def test_one_tile_takes_the_cycles_worked_out_on_paper():
    """A's 2,048 bytes take DRAM 64 cycles and B's 32, so B is there at 96 + 100. The array loads it in 32 cycles, and
    the rows take 64: 292. The vector unit moves the sums in 64: 356. Their 8,192 bytes take 256, and 100 to arrive."""
    tensors = product(64, 32, 32)
    kernel = run(tiled(*tensors, 64, 32, 32), *tensors)
    assert kernel.cycles == 712
    assert [line.split()[0] for line in kernel.assembly.splitlines() if line[:1].isalpha()] == [
        *("load", "load", "matmul", "vector.copy", "store")
    ]


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_tiles_with_tails(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 31, 32, 50, 77]) for _ in range(3)]
    transposed, cores = rng.random() < 0.3, rng.choice([1, 2, 4])
    tensors = product(*sizes, *rng.choices(["int8", "uint8"], k=2), transposed)
    m, k, n = (min(size, rng.choice([7, 16, 32, 40])) for size in sizes)
    s = tiled(*tensors, m, n, k, cores=rng.choice([0, 3, cores]), double=rng.random() < 0.5)
    run(s, *tensors, f"npu:cores={cores}", transposed)


def test_double_buffers_and_cores_each_save_cycles():
    tensors = product(256, 256, 64)
    plain, double = (run(tiled(*tensors, 128, 64, 64, double=each), *tensors).cycles for each in (False, True))
    two = run(tiled(*tensors, 128, 64, 64, cores=2, double=True), *tensors, "npu:cores=2").cycles
    assert plain > double > two >= 256 * 256 * 64 // 2048


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((32, 20000, 32), r"A\S* does not fit the scratchpad: it needs 640,000 bytes"), ((600, 8, 64), "the accumulator")],
)
def test_a_tile_that_does_not_fit_is_named(sizes, message):
    tensors, (m, k, n) = product(*sizes), sizes
    with pytest.raises(tw.ScheduleError, match=message):
        tw.build(tiled(*tensors, m, n, k), list(tensors), "npu")


def test_operands_in_dram_are_answered_with_the_primitive_that_is_missing():
    a = te.placeholder((64,), "int8", "A")
    c = te.compute((64,), lambda i: a[i] + 1, "C")
    s = tw.create_schedule(c)
    with pytest.raises(tw.ScheduleError, match=r'cache_write\(C, "scratchpad"\)'):
        tw.build(s, [a, c], "npu")
    s.cache_write(c, "scratchpad")
    with pytest.raises(tw.ScheduleError, match=r'cache_read\(A, "scratchpad"'):
        tw.build(s, [a, c], "npu")


def test_a_core_cannot_read_another_cores_scratchpad():
    a, b, c = product(64, 32, 32)
    s = tw.create_schedule(c)
    s.cache_read(a, "scratchpad", [tile := s.cache_write(c, "scratchpad")])
    s.cache_read(b, "scratchpad", [tile])
    s[c].bind(s[c].split(c.op.axis[0], nparts=2)[0], te.thread_axis("core"))
    with pytest.raises(tw.ScheduleError, match="lies in core 0, but core 1 uses it"):
        tw.build(s, [a, b, c], "npu:cores=2")


def test_symbolic_sizes_are_refused():
    a = te.placeholder((te.var("n"),), "int8")
    c = te.compute(a.shape, lambda i: a[i])
    with pytest.raises(tw.ScheduleError, match="n is symbolic"):
        tw.build(tw.create_schedule(c), [a, c], "npu")
