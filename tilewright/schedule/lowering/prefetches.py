"""The statements that a stage's `prefetch` becomes: one for each cache line."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.schedule.footprints import CACHE_LINE
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.lowering.regions import Range, read_region
from tilewright.schedule.relations import Split
from tilewright.schedule.stage import Hint
from tilewright.te import loops, nodes
from tilewright.te.index import ONE, ZERO, Index, Var, ceil_div, minimum, product
from tilewright.te.loops import Block, Buffer, Prefetch
from tilewright.te.nodes import Load, Node

MAX_UNROLLED = 16

Place: TypeAlias = Callable[[Sequence[Node]], list[Node]]  # Moves reads from tensors to buffers.


def prefetch(hint: Hint, nest: Nest, nests: Sequence[Nest], place: Place) -> Block:
    tensor, around = hint.tensor, nest.down_to(hint.at)
    outer = around if hint.across is None else nest.down_to(hint.across)[: len(around)]
    for producer in nests:
        if tensor in producer.stage.op.outputs and producer is not nest and len(producer.outer) >= len(outer):
            raise ScheduleError(
                f"{nest.stage} prefetches {tensor.name} at {outer[-1].axis}, but that is computed inside the loop.\n"
                f"  Prefetch what {tensor.name} is computed from, in its own stage."
            )
    reads = [read for read in nodes.loads(nest.body) if read.source is tensor]
    reads += [nodes.load(tensor, nest.element)] if tensor in nest.stage.op.outputs else []
    if not reads or not tensor.dims:
        return ()
    region = read_region(tensor.dims, [read.indices for read in reads], {loop.var for loop in outer})
    line = CACHE_LINE // dtypes.itemsize(tensor.dtype)

    def element(indices: Sequence[Index]) -> Load:
        [placed] = place([nodes.load(tensor, indices)])
        assert isinstance(placed, Load)
        return placed

    if hint.across is not None:
        over = [(loop.var, _sure_trips(loop, nest)) for loop in around[len(outer) :]]
        return _slice(element([part.start for part in region]), region, over, hint.ahead, line)
    later = {outer[-1].var: ZERO + outer[-1].var + hint.ahead}
    inside = [loop for loop in nest.loops[len(outer) - len(nest.outer) :] if loop.var in reads[0].free]
    if len(reads) == 1 and not reads[0].children and _volume(inside) < _volume(region):
        # What the loops touch is no box, as when a tile of pixels runs over the end of a line. So follow the loops.
        offset = loops.offset(element(reads[0].indices))
        steps = [line if offset.stride(loop.var) == 1 else 1 for loop in inside]
        variables = [Var(f"line{n}", ceil_div(loop.extent, step)) for n, (loop, step) in enumerate(zip(inside, steps))]
        moved = {loop.var: ONE * var * step for loop, var, step in zip(inside, variables, steps)} | later
        return _each_line(variables, element([index.substitute(moved) for index in reads[0].indices]))
    steps = [1] * (tensor.ndim - 1) + [line]
    variables = [Var(f"line{n}", ceil_div(part.extent, step)) for n, (part, step) in enumerate(zip(region, steps))]
    at = [part.start.substitute(later) + ONE * var * step for part, var, step in zip(region, variables, steps)]
    return _each_line(variables, element(at))


def _sure_trips(loop: Loop, nest: Nest) -> int:
    """Where a symbolic size may end a loop early, the trips that it is counted on to make."""
    splits = [each for each in nest.stage.relations if isinstance(each, Split) and each.inner is loop.axis]
    limits = [loop.extent, *(each.parent.extent for each in splits if each.parent.extent.terms)]
    return min(max(size.typical * 3 // 4, 1) if size.terms else size.const for size in limits)


def _slice(first: Load, region: Sequence[Range], over: Sequence[tuple[Var, int]], ahead: int, line: int) -> Block:
    """This iteration's share of a later part. The parts are taken to follow each other in memory, as packed ones do."""
    assert isinstance(first.source, Buffer)
    size, count, iteration = product(part.extent for part in region), math.prod(trips for _, trips in over), ZERO
    if not (size.value and count):
        return ()
    for var, trips in over:
        iteration = iteration * trips + minimum(ZERO + var, ZERO + trips - 1)
    share = ceil_div(size, count)
    var = Var("line", ceil_div(share, line))
    position = loops.offset(first) + size * ahead + iteration * share + ONE * var * line
    return _each_line([var], loops.element_at(first.source, position))


def _volume(parts: Sequence[Loop | Range]) -> float:
    return math.prod(part.extent.hi for part in parts)


def _each_line(variables: Sequence[Var], target: Load) -> Block:
    block: Block = (Prefetch(target),)
    few = math.prod(var.hi + 1 for var in variables) <= MAX_UNROLLED
    for var in reversed(variables):
        block = loops.loop(var, block, "unrolled" if few else "serial")
    return block
