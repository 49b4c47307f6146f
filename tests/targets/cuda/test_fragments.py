"""Hand schedules for the tensor cores: deep pipelines, swizzled tiles, `wgmma`, and work on sums in their registers."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.targets.cuda import recipes
from tests.targets.cuda.assembled import also_as_ptx
from tests.targets.cuda.recipes import BLOCK_X, THREAD_Y
from tests.targets.cuda.test_schedules import build, check, product, run
from tilewright import te
from tilewright.targets.cuda import CudaTarget


def in_warps_of_16_rows(block, depth, copies, *, dtype="float16", transposed=(False, False), steps=5):
    s, (A, B, C) = recipes.matmul(2 * block[0], block[1], steps * depth, dtype, transposed=transposed)
    tiles = [s[s.cache_read(factor, "shared", [C])] for factor in (A, B)]
    blocks, rows = s[C].split(C.op.axis[0], block[0])
    warps, rows = s[C].split(rows, 16)
    outer, inner = s[C].split(C.op.reduce_axis[0], depth)
    s[C].reorder(blocks, warps, outer, rows, C.op.axis[1], inner)
    recipes.bind(s[C], (blocks, BLOCK_X), (warps, THREAD_Y))
    for tile in tiles:
        tile.compute_at(s[C], outer)
        recipes.fetch_together(tile, block[0] // 16, 32, 8)
        tile.swizzle()
        if copies > 1:
            tile.double_buffer(copies)
    s[C].tensorize(rows, tw.intrinsics.mma(16, block[1], depth, dtype))
    return s, [A, B, C]


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("block", "depth", "copies", "dtype"),
    [((64, 16), 16, 1, "float16"), ((128, 96), 32, 2, "bfloat16"), ((64, 128), 128, 4, "float16")],
)
def test_four_warps_multiply_together_however_the_tiles_lie(block, depth, copies, dtype, transposed):
    def reference(a, b):
        return product(a.T if transposed[0] else a, b.T if transposed[1] else b)

    with also_as_ptx():
        code = run(*in_warps_of_16_rows(block, depth, copies, dtype=dtype, transposed=transposed), reference, "90a")
    assert "wgmma.mma_async" in code and "ldmatrix" not in code


@pytest.mark.parametrize(("rows", "architecture"), [(48, "90a"), (64, 90), (64, 75)])
@pytest.mark.parametrize(("copies", "steps"), [(3, 7), (6, 2)])
def test_other_warps_multiply_alone_from_the_same_tiles(rows, architecture, copies, steps):
    code = run(*in_warps_of_16_rows((rows, 32), 32, copies, steps=steps), product, architecture)
    assert "wgmma" not in code and "ldmatrix" in code


@pytest.mark.parametrize(
    ("wait", "later", "message"),
    [
        (r"cp.async.wait.group\(i32 1\)", "cp.async.wait.group(i32 2)", None),
        (r"wait_group.sync.aligned 1;", "wait_group.sync.aligned 2;", "with no barrier between"),
    ],
)
def test_the_emulator_catches_a_wait_that_is_too_short(wait, later, message, monkeypatch):
    s, arguments = in_warps_of_16_rows((128, 32), 32, 4, steps=9)
    text, count = re.subn(wait, later, run(s, arguments, product, "90a"))
    generate = CudaTarget.generate
    monkeypatch.setattr(CudaTarget, "generate", lambda *args: replace(generate(*args), text=text))
    assert count
    with pytest.raises(tw.ExecutionError if message else (tw.ExecutionError, AssertionError), match=message):
        check(build(s, arguments, "90a"), arguments, product)


def test_sums_may_leave_the_registers_between_steps():
    s, (A, B, C) = recipes.matmul(32, 16, 32, "float16")
    (rows, columns, steps), inner = zip(*(s[C].split(x, n) for x, n in zip(s[C].leaf_iter_vars, (16, 8, 16))))
    s[C].reorder(rows, steps, columns, *inner)
    s[C].bind(rows, BLOCK_X)
    s[C].tensorize(inner[0], tw.intrinsics.mma(16, 8, 16))
    run(s, [A, B, C], product)


def reducing_products(make):
    """A warp takes 16 rows of a product, and `make` gives a vector from those."""
    _, (A, B, C) = recipes.matmul(32, 24, 16, "float16")
    result = make(C)
    s = tw.create_schedule(result.op)
    blocks, _ = s[result].split(result.op.axis[0], 16)
    s[result].bind(blocks, BLOCK_X)
    s[C].compute_at(s[result], blocks)
    s[C].set_scope("local")
    s[C].tensorize(C.op.axis[0], tw.intrinsics.mma(16, 24, 16))
    return s, [A, B, result]


@pytest.mark.parametrize(("reducer", "reference"), [(te.sum, np.sum), (te.max, np.max), (te.min, np.min)])
def test_rows_are_reduced_in_the_registers(reducer, reference):
    turn, j = te.reduce_axis((0, 3)), te.reduce_axis((0, 24))
    s, arguments = reducing_products(lambda C: te.compute((32,), lambda i: reducer(C[i, j] - turn, axis=[turn, j])))
    code = run(s, arguments, lambda a, b: reference(product(a, b) - np.arange(3)[:, None, None], axis=(0, 2)))
    assert "shfl" in code


@pytest.mark.parametrize(
    "element", [lambda C, i, j: C[i, 23 - j], lambda C, i, j: C[i, j] * C[i, 0], lambda C, i, j: C[i // 16 * 16, j]]
)
def test_a_lane_cannot_read_the_sums_of_another(element):
    s, arguments = reducing_products(lambda C: te.compute((32, 24), lambda i, j: element(C, i, j) + C[i, j]))
    with pytest.raises(tw.ScheduleError, match="a lane has only a part"):
        build(s, arguments)
