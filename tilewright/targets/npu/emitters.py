"""The instructions for one tile. It is cut where its conditions change, and each piece goes to the unit that fits."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cache

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import DRAM, MAX_RANK, MAX_TILE_ELEMENTS, SCRATCHPAD, View
from tilewright.targets.npu.cursor import Cursor
from tilewright.targets.npu.matmuls import matmuls
from tilewright.targets.npu.selection import is_operand
from tilewright.targets.npu.tiles import Box, Tile, chunks, extents_of, fitted, value_of, volume_of
from tilewright.targets.npu.vectors import recipe_for, vector_instructions
from tilewright.te import nodes
from tilewright.te.nodes import Call, Const, Holds, Load, Node, Storage

LAZY_PIECE_BYTES = 4096


class Emitter:
    def __init__(self, npu: Npu, cursor: Cursor, summed: Collection[Storage]) -> None:
        """`summed` are the accumulators of the array."""
        self._npu, self._cursor, self._streams = npu, cursor, cursor.streams
        self._started: dict[Storage, set[int]] = {buffer: set() for buffer in summed}  # Offsets, since the reset.
        self._decided, self._recipe_for = cache(_decided), cache(recipe_for)

    def emit(self, tile: Tile) -> None:
        if len(tile.store.targets) > 1:
            raise ScheduleError("it reduces several values together, and the vector unit reduces one")
        [target], [value], values = tile.store.targets, tile.store.values, self._cursor.values
        if target.children:
            raise ScheduleError("it writes where data says, which the NPU cannot")
        if target.source in self._started and value is nodes.const(0, "int32"):
            self._started[target.source].clear()  # The first product overwrites, so nothing needs to be zeroed.
            return
        for box in tile.boxes(values):
            parts = self._lazy_parts(target, value, self._ordered(box, target, value))
            lazy = len(parts) > 1
            if not tile.on_array:
                parts = [chunk for part in parts for chunk in chunks(part, MAX_TILE_ELEMENTS)]
            for part in parts:
                if load := self._padded_load(tile, target, value, part):
                    self._streams.add(load, lazy=lazy)
                    continue
                for piece in tile.pieces(part, values):
                    self._cursor.go_to(piece)
                    truths = tuple((test, value_of(test.index, values) >= 0) for test in tile.conditions)
                    self._piece(tile, target, self._decided(value, truths), piece, lazy)

    def _piece(self, tile: Tile, target: Load, value: Node, box: Box, lazy: bool) -> None:
        cursor = self._cursor
        copied = value if isinstance(value, Load) and is_operand(value) else None
        if cursor.space(target) == DRAM:
            if copied is None or cursor.space(copied) == DRAM:
                name = target.source.name
                raise ScheduleError(
                    f'{name} lies in DRAM, where only copies go; use s.cache_write({name}, "scratchpad")'
                )
            self._transfer(isa.Store, target, copied, box, lazy)
        elif copied is not None and cursor.space(copied) == DRAM and not _is_padding(tile, copied, cursor):
            self._transfer(isa.Load, target, copied, box, lazy)
        elif tile.on_array:
            self._product(target, value, box)
        else:
            reduces = any(var not in target.free and len(span) > 1 for var, span in box.items())
            for instruction in vector_instructions(cursor, self._recipe_for(target, value, reduces), target, box):
                self._streams.add(instruction)

    def _ordered(self, box: Box, target: Load, value: Node) -> Box:
        """With the axes by falling stride in the largest operand, so that lanes run along memory."""
        self._cursor.go_to(box)
        widest = max([target, *nodes.loads([value])], key=lambda access: len(access.free & box.keys()))
        strides = dict(zip(box, self._cursor.view(widest, box).strides))
        return {var: box[var] for var in sorted(box, key=lambda var: -abs(strides[var] or math.inf))}

    def _lazy_parts(self, target: Load, value: Node, box: Box) -> list[Box]:
        """A large load that fills its buffer for good comes in parts, so that work can start on the first."""
        var = next((var for var, span in box.items() if len(span) > 1), None)
        if var is None or not self._cursor.memory.homes[target.source].is_lazy:
            return [box]
        if not any(map(self._cursor.needs_transfer, nodes.loads([value]))):
            return [box]
        step = -(-LAZY_PIECE_BYTES * len(box[var]) // (volume_of(box) * dtypes.itemsize(target.dtype)))
        return [{**box, var: box[var][start : start + step]} for start in range(0, len(box[var]), step)]

    def _transfer(self, kind: type[isa.Load | isa.Store], target: Load, source: Load, box: Box, lazy: bool) -> None:
        views = self._cursor.view(target, box), self._cursor.view(source, box)
        for extents, (to, of) in fitted(extents_of(box), views, MAX_RANK):
            self._streams.add(kind(to, of, extents), lazy=lazy)

    def _padded_load(self, tile: Tile, target: Load, value: Node, box: Box) -> isa.Load | None:
        """`select(inside, source, fill)` as one load, if it is that and reaches into the source."""
        cursor = self._cursor
        match value:
            case Call("select", (condition, Load(children=()) as source, Const() | Load() as fill)):
                tests = nodes.conjuncts(condition)
            case _:
                return None
        is_number = not isinstance(fill, Load) or fill.source in cursor.memory.numbers
        if (cursor.space(target), cursor.space(source)) != (SCRATCHPAD, DRAM) or not is_number:
            return None
        inside = box
        for test in tests:
            if not isinstance(test, Holds) or test not in tile.conditions:
                return None
            if (narrower := tile.where(test.index, inside, cursor.values)) is None:
                return None
            inside = narrower
        axes = {var: span for var, span in box.items() if len(span) > 1}
        if inside == box or len(axes) > MAX_RANK:
            return None
        cursor.go_to(box)
        to = cursor.view(target, axes)
        cursor.go_to(inside)
        pads = tuple((inside[var].start - span.start, span.stop - inside[var].stop) for var, span in axes.items())
        return isa.Load(to, cursor.view(source, axes), extents_of(axes), pads, cursor.operand(fill, axes))

    def _product(self, target: Load, value: Node, box: Box) -> None:
        factors = [read for read in nodes.loads([value]) if read is not target]
        operands = [self._cursor.operand(read, box) for read in (target, factors[0], factors[-1])]
        views = [view for view in operands if isinstance(view, View) and view.space != DRAM]
        if views != operands:
            raise ScheduleError('the array reads only the scratchpad; use s.cache_read(..., "scratchpad", ...)')
        (sums, left, right), started = views, self._started[target.source]
        for matmul in matmuls(sums, left, right, extents_of(box), self._npu.array_columns):
            self._streams.add(matmul._replace(accumulate=matmul.target.offset in started))
            started.add(matmul.target.offset)


def _is_padding(tile: Tile, read: Load, cursor: Cursor) -> bool:
    """A number that fills a border is an immediate. A tensor that happens to have one element is loaded."""
    value = tile.store.values[0]
    return isinstance(value, Call) and value.args[-1] is read and not cursor.needs_transfer(read)


def _decided(value: Node, truths: tuple[tuple[Holds, bool], ...]) -> Node:
    known: dict[Node, Node] = {test: nodes.TRUE if holds else nodes.FALSE for test, holds in truths}
    return nodes.rewrite([value], lambda node: known.get(node, node))[0] if known else value
