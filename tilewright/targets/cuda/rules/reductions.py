"""Threads that share a row: long reductions, and chains of them such as softmax and the norms.

    for each block, a few rows; for each row, a warp or more:
        for each reduction: every thread takes its share of the row, and then they combine
        every thread computes its share of the result

A reduction with too few results to fill the GPU is first split among blocks, whose partial results a second launch
combines.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Stage
from tilewright.targets import chains
from tilewright.targets.context import volume
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.cuda.rules.pointwise import inline_light_operands
from tilewright.te.expr import Axis
from tilewright.te.loops import WARP
from tilewright.te.reducers import BUILT_IN

MIN_LENGTH = 16  # A shorter row is left to one thread.
MIN_SPLIT = 4096  # Elements that are worth a block of their own.
MAX_WINDOW = 256  # Taps. A larger window is shared among threads like any sum.
BLOCK_THREADS = 128


def apply(c: Context) -> bool:
    """False if the stage is not of this kind."""
    if c.op.reduction is not None:
        return _apply_reduction(c)
    rows, followers = chains.rowwise(c)
    columns = [axis for axis in c.spatial if axis not in rows]
    sums = [stage for stage in followers if stage.op.reduction is not None]
    per_row = all(volume(stage.op.axis) == volume(rows) and _commutes(stage) for stage in sums)
    if not (sums and per_row and volume(columns) >= MIN_LENGTH and _is_contiguous(c, columns[-1])):
        return False
    if volume(rows) * MIN_SPLIT * 16 < volume(columns) and volume(rows) < c.gpu.multiprocessors // 8:
        return False
    threads = _threads_per_row(c, volume(rows), min(volume(columns), *(volume(s.op.reduce_axis) for s in sums)))
    c.order(*rows, *columns)
    thread = _share_row(c, c.stage.fuse(*columns), threads)
    _bind_rows(c, rows, threads)
    for stage in followers:
        if volume(stage.op.axis) > volume(rows):
            stage.compute_inline()  # Computing an element again costs less than keeping a row of them.
            continue
        stage.set_scope("local")
        stage.compute_at(c.stage, thread)
        if steps := c.of(stage).reducing:
            c.of(stage).order(*steps)
            _share_row(c.of(stage), stage.fuse(*steps), threads)
    return True


def _apply_reduction(c: Context) -> bool:
    rows, length = c.spatial, volume(c.reducing)
    few = volume(rows) * 4 < c.busy_threads
    along = [axis for axis in c.reducing if _is_contiguous(c, axis)]
    windowed = reuses_elements(c.op) and len(c.operands()) == 1 and length <= MAX_WINDOW
    if length < MIN_LENGTH or not _commutes(c.stage) or windowed or not (along or (few and length >= 8 * MIN_LENGTH)):
        return False
    inline_light_operands(c)
    c.order(*rows, *sorted(c.reducing, key=lambda axis: axis in along))
    steps = c.stage.fuse(*c.reducing)
    parts = [
        n
        for n in (1, 4, 16, 64, 256)
        if n == 1 or (length // n >= MIN_SPLIT and volume(rows) * n <= 8 * c.gpu.multiprocessors)
    ]
    if len(parts) > 1 and not c.is_added and (count := c.choose("parts", parts, parts[-1])) > 1:
        c.schedule.rfactor(c.op.outputs[0], c.stage.split(steps, nparts=count)[0], factor_axis=-1)
        steps, length, along = c.reducing[0], count, c.reducing
    if along or not rows:
        threads = _threads_per_row(c, volume(rows), length)
        _share_row(c, steps, threads)
        _bind_rows(c, rows, threads)
        return True
    # Neighbouring results lie together, so a warp takes those, and the warps of a block share their sums.
    steps, share = c.stage.split(steps, c.choose("threads", (4, 8, 16, 32), 8 if length < 1024 else 16))
    c.bind(share, "threadIdx.y")
    blocks, thread = c.stage.split(c.stage.fuse(*rows), WARP)
    c.bind(blocks, "blockIdx.x")
    c.bind(thread, "threadIdx.x")
    return True


def _commutes(stage: Stage) -> bool:
    """A user's reducer keeps its order, since it may break ties by it."""
    return stage.op.reduction.combiner.name in BUILT_IN


def _is_contiguous(c: Context, axis: Axis) -> bool:
    accesses = c.operands() if axis.is_reduction else [c.output()]
    return bool(accesses) and max(accesses, key=lambda access: access.tensor.nbytes).stride(axis) == 1


def _threads_per_row(c: Context, rows: int, length: int) -> int:
    options = [n for n in (2, 4, 8, 16, 32, 64, 128, 256, 512) if n <= max(length, 2) and n >= min(length // 2, WARP)]
    threads: int = c.choose("row_threads", options or [2], min(max(c.busy_threads // rows, WARP), max(length // 4, 2)))
    return threads


def _share_row(c: Context, row: Axis, threads: int) -> Axis:
    """Neighbouring threads take neighbouring elements. Returns their loop."""
    rest, thread = c.stage.split(row, threads, tail="pad")
    c.stage.reorder(thread, rest)
    c.bind(thread, "threadIdx.x")
    if volume([rest]) <= 8:
        c.stage.unroll(rest)
    return thread


def _bind_rows(c: Context, rows: list[Axis], threads: int) -> None:
    if rows:
        blocks, row = c.stage.split(c.stage.fuse(*rows), max(BLOCK_THREADS // threads, 1))
        c.bind(blocks, "blockIdx.x")
        c.bind(row, "threadIdx.y")
