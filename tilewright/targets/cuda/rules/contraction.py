"""Matmuls, convolutions and attention's two products, all as an implicit GEMM.

    for each block, a tile of the result:
        for each tile of the sum: all threads fetch the next tiles of both factors into shared memory,
            and each thread, or each warp on the tensor cores, updates its part from the present ones
        apply the epilogue, and store

Padding, the windows of a convolution and a softmax before the product happen in the fetch.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright import dtypes
from tilewright.dtypes import HALVES
from tilewright.relay_like.planning.precision import EXACT, allowed_precision
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.contractions import Contraction, Roles
from tilewright.schedule.gemm import Gemm, find_gemm, narrowest
from tilewright.schedule.narrowing import find_narrowable
from tilewright.schedule.stage import MAX_UNROLL
from tilewright.targets.context import is_dynamic, sure_factor, volume
from tilewright.targets.cuda import intrinsics
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.recurrences import ROUNDED_BLOCK_TERMS
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.cuda.rules.fetches import fetch
from tilewright.targets.cuda.rules.pointwise import inline_light_operands
from tilewright.targets.cuda.rules.quantized import is_quantized, unpack_in_registers
from tilewright.targets.cuda.rules.tilings import Product, Tiling, tilings
from tilewright.targets.long_sums import PRODUCT_BLOCK_TERMS
from tilewright.te import loops, nodes
from tilewright.te.expr import Axis
from tilewright.te.loops import WARP
from tilewright.te.nodes import Node
from tilewright.te.tensor import Tensor

MIN_SIDE, MIN_STEPS = 8, 4  # A narrower product uses each element too seldom to repay shared memory.
PROMISING = 2.5  # The tuner tries the tilings within this of the best estimate.


def apply(c: Context) -> bool:
    """False if the stage is no product that is worth tiling."""
    if (found := find_gemm(c.stage)) is None or len(c.op.outputs) > 1:
        return False
    unpacked = is_quantized(c, found[0].right)
    if not unpacked:
        c.split_at_divisions()
    if (found := find_gemm(c.stage)) is None:
        return False
    factors, roles = found
    # Beside 16-bit activations, quantised weights take their type. Even one row then gains by the deep pipeline.
    rounding = dtype if unpacked and (dtype := narrowest(factors.left).dtype) in HALVES and c.is_rounded else None
    can_pad = (rounding and (roles.rows or _lone_rows(c))) or (is_dynamic(roles.rows) and volume(roles.rows) > 2)
    if (
        (volume(roles.rows) < MIN_SIDE and not can_pad)
        or volume(roles.columns) < MIN_SIDE
        or volume(roles.steps) < MIN_STEPS
    ):
        return False
    if any(read.children for read in nodes.loads([factors.left, factors.right])):
        return False
    # The sum runs in the order of the memory of the factor that is not constant.
    leader = factors.right if _is_constant(c, factors.left) else factors.left
    steps = sorted(roles.steps, key=lambda axis: -_stride(leader, axis))
    c.order(*steps)
    narrows = _takes_bfloat16(c)
    product = _describe(c, _through(factors, "bfloat16" if narrows else rounding), roles._replace(steps=steps))
    product = replace(product, unpacks=bool(rounding) and product.tensor_cores)
    if not (cycles := tilings(product)):
        return False
    best = min(cycles, key=cycles.__getitem__)
    counts = sorted({each.parts for each in cycles if cycles[each] <= PROMISING * cycles[best]})
    if (parts := c.choose("parts", counts, best.parts) if len(counts) > 1 else best.parts) > 1:
        # The partial products are a stage of their own, which comes here in its turn.
        c.schedule.rfactor(c.op.outputs[0], c.stage.split(_cuttable(steps), nparts=parts)[0])
        return False
    tiling = c.choose_among({each: cycles[each] for each in cycles if each.parts == 1}, PROMISING)
    inline_light_operands(c)

    in_place = c.shares_weights and len(steps) == 1 and not unpacked

    def steps_last(factor: Node, side: list[Axis]) -> bool:
        """A tile lies as its source does, except that tensor cores can transpose only 16-bit factors."""
        if unpacked and factor is factors.right and not (rounding or narrows):
            return False
        if (_is_constant(c, factor) and not in_place) or (product.tensor_cores and product.itemsize != 2):
            return product.tensor_cores
        return not side or _stride(factor, _last(steps)) < _stride(factor, side[-1])

    layouts = steps_last(factors.left, roles.rows), steps_last(factors.right, roles.columns)
    for rounded in c.schedule.narrow(c.op.outputs[0], "bfloat16") if narrows else ():
        if not is_constant(stage := c.schedule[rounded.values]):
            stage.compute_inline()  # Into the fetch.
    gemm = c.schedule.implicit_gemm(c.op.outputs[0], (*tiling.block, tiling.depth), layouts, rounding)
    _write_loops(c, gemm, tiling, product, (unpacked or in_place) and not narrows)
    if product.block_terms:
        c.stage.sum_in_blocks(product.block_terms)
    return True


def _takes_bfloat16(c: Context) -> bool:
    if allowed_precision(c.schedule.notes) != "bfloat16" or c.gpu.architecture < 80 or c.stage.in_loops()[1]:
        return False
    found = find_narrowable(c.op)
    is_wide = found is not None and all(narrowest(x).dtype == "float32" for x in (found.left, found.right))
    return is_wide and c.choose("arithmetic", (EXACT, "bfloat16"), "bfloat16") != EXACT


def _through(factors: Contraction[Node], dtype: str | None) -> Contraction[Node]:
    left, right = (nodes.cast(nodes.cast(x, dtype or x.dtype), x.dtype) for x in (factors.left, factors.right))
    return Contraction(left, right, factors.axes)


def _is_constant(c: Context, factor: Node) -> bool:
    return all(isinstance(tensor, Tensor) and is_constant(c.schedule[tensor]) for tensor in factor.reads)


def _stride(factor: Node, axis: Axis) -> float:
    strides = [loops.offset(read).stride(axis.var) for read in nodes.loads([factor]) if axis.var in read.free]
    return min((math.inf if stride is None else abs(stride.const) for stride in strides), default=math.inf)


def _last(steps: list[Axis]) -> Axis:
    return next((axis for axis in reversed(steps) if axis.extent != 1), steps[-1])


def _cuttable(steps: list[Axis]) -> Axis:
    return max(steps, key=lambda axis: volume([axis]))


def _describe(c: Context, factors: Contraction[Node], roles: Roles) -> Product:
    left, right = (narrowest(factor).dtype for factor in (factors.left, factors.right))
    summed = factors.left.dtype
    cores = (
        left in intrinsics.FORMS
        and intrinsics.FORMS[left][1] == summed
        and (left == right or {left, right} == {"int8", "uint8"})
    )
    cores = (
        cores and (c.tf32 or left != "float32") and (c.gpu.architecture >= 80 or left in ("float16", "int8", "uint8"))
    )
    cores = cores and c.choose("unit", ("tensor cores", "threads"), "tensor cores") == "tensor cores"
    # Past the end of a loop that is part of an axis, such as a group's filters, a tile would run into the next part.
    exact = [
        sure_factor(side) * any(axis not in c.stage.roots for axis in side) for side in (roles.rows, roles.columns)
    ]
    length = sure_factor([_cuttable(roles.steps)])
    splits = [n for n in (2, 4, 8, 16) if length % (8 * n) == 0 and volume(roles.steps) >= 128 * n]
    return Product(
        c.gpu,
        volume(roles.batch),
        volume(roles.rows),
        volume(roles.columns),
        volume(roles.steps),
        max(dtypes.itemsize(left), dtypes.itemsize(right)),
        max(dtypes.itemsize(summed) // 4, 1),
        cores,
        (exact[0], exact[1]),
        (1, *([] if c.is_added else splits)),
        _block_terms(c, cores, left),
    )


def _block_terms(c: Context, tensor_cores: bool, factors: str) -> int:
    if not c.stage.sums_floats:
        return 0
    rounds = factors == "float32" or c.is_rounded
    return ROUNDED_BLOCK_TERMS if tensor_cores and rounds else PRODUCT_BLOCK_TERMS


def _write_loops(c: Context, gemm: Gemm, tiling: Tiling, product: Product, as_it_lies: bool) -> None:
    """With `as_it_lies`, constants in the right factor are not laid out again."""
    stage, (height, width) = c.stage, tiling.worker
    assert gemm.columns is not None
    row_blocks, rows = stage.split(_lone_rows(c)[0] if gemm.rows is None else gemm.rows, tiling.block[0], tail="pad")
    column_blocks, columns = stage.split(gemm.columns, tiling.block[1], tail="pad")
    tiles, steps = stage.split(gemm.steps, tiling.depth)
    blocks = [axis for axis in (gemm.batch, *_in_bands(c, row_blocks, column_blocks)) if axis is not None]
    if product.tensor_cores:
        (down, rows), (across, columns) = stage.split(rows, height), stage.split(columns, width)
        c.order(*blocks, across, down, tiles, rows, columns, steps)
        threads = WARP, volume([down, across])
        c.bind(stage.fuse(across, down), "threadIdx.y")
        stage.tensorize(rows, intrinsics.mma(height, width, tiling.depth, gemm.left.dtype, gemm.right.dtype))
    else:
        # A thread's part is a few vectors that lie far apart, so that neighbouring threads read neighbouring vectors.
        (far_rows, down, rows), (far_columns, across, columns) = (
            _interleaved(stage, axis, size, 1 if _has_steps_last(c, tensor) else VECTOR_BYTES // product.itemsize)
            for axis, size, tensor in ((rows, height, gemm.left), (columns, width, gemm.right))
        )
        c.order(*blocks, down, across, tiles, steps, far_rows, rows, far_columns, columns)
        threads = volume([across]), volume([down])
        c.bind(across, "threadIdx.x")
        c.bind(down, "threadIdx.y")
        if tiling.depth > (most := MAX_UNROLL // volume([far_rows, rows, far_columns])):
            _, steps = stage.split(steps, most)
        for axis in (steps, far_rows, rows, far_columns):
            stage.unroll(axis)
        stage.vectorize(columns)
    c.bind(stage.fuse(*blocks), "blockIdx.x")
    copies = tiling.copies if tiles.extent.hi > 1 else 1
    for tensor, side in zip((gemm.left, gemm.right), (1 if gemm.rows is None else tiling.block[0], tiling.block[1])):
        if product.unpacks and tensor is gemm.right:
            unpack_in_registers(c.of(tensor), c, tiles, threads, copies)
            continue
        shape = (side, tiling.depth) if _has_steps_last(c, tensor) else (tiling.depth, side)
        s = c.schedule
        # A constant factor is laid out at compile time, and its tiles are plain copies.
        is_laid_out = is_constant(s[tensor]) and not (as_it_lies and tensor is gemm.right)
        tile = s[s.cache_read(tensor, "shared", [stage])] if is_laid_out else s[tensor]
        tile.compute_at(stage, tiles)
        fetch(c.of(tile), shape, threads, copies, swizzles=product.tensor_cores)


def _lone_rows(c: Context) -> list[Axis]:
    """The loops of one iteration, any of which can be padded to a tile of rows."""
    return [axis for axis in c.stage.leaves if axis.extent == 1 and axis in c.op.axis]


def _in_bands(c: Context, rows: Axis, columns: Axis) -> tuple[Axis, ...]:
    """The order of the blocks. Those that run at once cover a square, which shares the most in the second cache."""
    heights = [n for n in (1, 2, 4, 8, 16) if sure_factor([rows]) % n == 0]
    if volume([rows, columns]) <= 2 * c.gpu.multiprocessors or volume([columns]) < 8:
        return rows, columns
    bands, within = c.stage.split(rows, c.choose("band", heights, 8))
    return bands, columns, within


def _has_steps_last(c: Context, factor: Tensor) -> bool:
    return bool(c.schedule[factor].op.axis[-1].name == "step")


def _interleaved(stage: Stage, axis: Axis, size: int, vector: int) -> tuple[Axis, Axis, Axis]:
    rest, lanes = stage.split(axis, min(size, vector))
    far, threads = stage.split(rest, nparts=max(size // vector, 1))
    return far, threads, lanes
