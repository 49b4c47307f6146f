"""The instructions for one tile: a transfer, a product on the array, or passes of the vector unit."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import DRAM, MAX_RANK, SCRATCHPAD, Immediate, Operand, View
from tilewright.runtime.npu.operations import REDUCE_OPS
from tilewright.targets.npu.memory import Memory
from tilewright.targets.npu.selection import Pass, is_operand, select
from tilewright.targets.npu.streams import Streams
from tilewright.targets.npu.tiles import Box, Tile, Values, corners, fitted, merged, value_of, volume_of
from tilewright.te import nodes
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Storage

LAZY_PIECE_BYTES = 4096


class Emitter:
    def __init__(self, npu: Npu, memory: Memory, streams: Streams, values: Values, summed: Collection[Storage]) -> None:
        """`summed` are the accumulators of the array."""
        self.npu, self.memory, self.streams, self.values = npu, memory, streams, values
        self._started: dict[Storage, set[int]] = {buffer: set() for buffer in summed}  # Offsets, since the reset.
        self._decided, self._passes = cache(_decided), cache(_passes)
        self._lazy = False  # Of the loads of the present tile.

    def emit(self, tile: Tile) -> None:
        if len(tile.store.targets) > 1:
            raise ScheduleError("it reduces several values together, and the vector unit reduces one")
        [target], [value] = tile.store.targets, tile.store.values
        if target.children:
            raise ScheduleError("it writes where data says, which the NPU cannot")
        if target.source in self._started and value is nodes.const(0, "int32"):
            self._started[target.source].clear()  # The first product overwrites, so nothing needs to be zeroed.
            return
        for box in tile.boxes(self.values):
            box = self._ordered(box, target, value)
            parts = self._lazy_parts(target, value, box)
            self._lazy = len(parts) > 1
            for part in parts:
                if self._padded_load(tile, target, value, part):
                    continue
                for piece in tile.pieces(part, self.values):
                    self._go_to(piece)
                    truths = tuple((c, value_of(c.index, self.values) >= 0) for c in tile.conditions)
                    self._piece(tile, target, self._decided(value, truths), piece)

    def _piece(self, tile: Tile, target: Load, value: Node, box: Box) -> None:
        in_dram = isinstance(value, Load) and is_operand(value) and self._space(value) == DRAM
        if self._space(target) == DRAM:
            if not (isinstance(value, Load) and is_operand(value)) or in_dram:
                name = target.source.name
                raise ScheduleError(
                    f'{name} lies in DRAM, where only copies go; use s.cache_write({name}, "scratchpad")'
                )
            self._transfer(isa.Store, target, value, box)
        elif in_dram and isinstance(value, Load) and value.source not in self.memory.numbers:
            self._transfer(isa.Load, target, value, box)
        elif tile.on_array:
            self._product(target, value, box)
        else:
            self._vectors(target, value, box)

    def _space(self, access: Load) -> str:
        return self.memory.homes[access.source].space

    def _go_to(self, box: Box) -> None:
        self.values.update({var: span.start for var, span in box.items()})

    def _view(self, access: Load, box: Box) -> View:
        return self.memory.view(access, box, self.values, self.streams.core)

    def _operand(self, node: Node, box: Box) -> Operand:
        match node:
            case Const(number):
                return Immediate(node.dtype, number)
            case IndexValue(index):
                return Immediate(node.dtype, value_of(index, self.values))
        assert isinstance(node, Load)
        if self._space(node) == DRAM and node.source not in self.memory.numbers:
            name = node.source.name
            raise ScheduleError(
                f'{name} lies in DRAM, which only copies read; use s.cache_read({name}, "scratchpad", ...)'
            )
        return self._view(node, box)

    def _ordered(self, box: Box, target: Load, value: Node) -> Box:
        """With the axes by falling stride in the largest operand, so that lanes run along memory."""
        self._go_to(box)
        widest = max([target, *nodes.loads([value])], key=lambda access: len(access.free & box.keys()))
        strides = dict(zip(box, self._view(widest, box).strides))
        return {var: box[var] for var in sorted(box, key=lambda var: -abs(strides[var] or math.inf))}

    # Transfers.

    def _lazy_parts(self, target: Load, value: Node, box: Box) -> list[Box]:
        """A large load that fills its buffer for good comes in parts, so that work can start on the first."""
        var = next((var for var, span in box.items() if len(span) > 1), None)
        loads = any(
            self._space(read) == DRAM and read.source not in self.memory.numbers for read in nodes.loads([value])
        )
        if var is None or not loads or not self.memory.homes[target.source].is_lazy:
            return [box]
        step = -(-LAZY_PIECE_BYTES * len(box[var]) // (volume_of(box) * dtypes.itemsize(target.dtype)))
        return [{**box, var: box[var][start : start + step]} for start in range(0, len(box[var]), step)]

    def _transfer(self, kind: type[isa.Load | isa.Store], target: Load, source: Load, box: Box) -> None:
        views = self._view(target, box), self._view(source, box)
        for extents, (to, of) in fitted(_extents(box), views, MAX_RANK):
            self.streams.add(kind(to, of, extents), lazy=self._lazy)

    def _padded_load(self, tile: Tile, target: Load, value: Node, box: Box) -> bool:
        """Write `select(inside, source, fill)` as one load, if it is that and reaches into the source."""
        match value:
            case Call("select", (condition, Load(children=()) as source, Const() | Load() as fill)):
                tests = nodes.conjuncts(condition)
            case _:
                return False
        is_number = not isinstance(fill, Load) or fill.source in self.memory.numbers
        if (self._space(target), self._space(source)) != (SCRATCHPAD, DRAM) or not is_number:
            return False
        inside: Box | None = box
        for test in tests:
            known = isinstance(test, Holds) and test in tile.conditions and inside is not None
            inside = tile.where(test.index, inside or {}, self.values) if known and isinstance(test, Holds) else None
        axes = {var: span for var, span in box.items() if len(span) > 1}
        if inside is None or inside == box or len(axes) > MAX_RANK:
            return False
        self._go_to(box)
        to = self._view(target, axes)
        self._go_to(inside)
        pads = tuple((inside[var].start - span.start, span.stop - inside[var].stop) for var, span in axes.items())
        load = isa.Load(to, self._view(source, axes), _extents(axes), pads, self._operand(fill, axes))
        self.streams.add(load, lazy=self._lazy)
        return True

    # The array.

    def _product(self, target: Load, value: Node, box: Box) -> None:
        factors = [read for read in nodes.loads([value]) if read is not target]
        views = [self._operand(read, box) for read in (target, factors[0], factors[-1])]
        if not all(isinstance(view, View) and view.space != DRAM for view in views):
            raise ScheduleError('the array reads only the scratchpad; use s.cache_read(..., "scratchpad", ...)')
        c, a, b = (view for view in views if isinstance(view, View))
        dims = [dim for dim in zip(_extents(box), zip(c.strides, a.strides, b.strides)) if dim[0] > 1]
        if any(strides[0] == 4 and strides[1] == 1 and not strides[2] for _, strides in dims):
            # The weights are the factor that runs along the accumulator's rows, whichever was written first.
            a, b, dims = b, a, [(extent, (x, z, y)) for extent, (x, y, z) in dims]

        def group(chosen: Sequence[tuple[int, tuple[int, ...]]], by: int) -> list[tuple[int, tuple[int, ...]]]:
            chosen = sorted(chosen, key=lambda dim: -abs(dim[1][by]))
            return merged([extent for extent, _ in chosen], list(zip(*[strides for _, strides in chosen])))

        nothing = 1, (0, 0, 0)
        columns = next((dim for dim in dims if dim[1][:2] == (4, 0)), (1, (4, 0, 1)))
        rows = [nothing] * 2 + group([dim for dim in dims if dim[1][0] and not dim[1][2] and dim is not columns], 0)
        steps = [nothing] + group([dim for dim in dims if not dim[1][0]], 1)
        steps += [] if steps[-1][1][1] == 1 else [(1, (0, 1, 0))]
        batch = [dim for dim in dims if dim[1][0] and dim[1][2] and dim is not columns]
        (y, x), (t, k), width = rows[-2:], steps[-2:], self.npu.array_columns
        for start in range(0, columns[0], width):
            extents = y[0], x[0], t[0], k[0], min(width, columns[0] - start)
            for moved in corners(batch + rows[:-2] + steps[:-2], 3):
                c_at, a_at, b_at = (v.offset + by + start * s for v, by, s in zip((c, a, b), moved, columns[1]))
                self.streams.add(
                    isa.Matmul(
                        c._replace(offset=c_at, strides=(y[1][0], x[1][0], 4)),
                        a._replace(offset=a_at, strides=tuple(dim[1][1] for dim in (y, x, t, k))),
                        b._replace(offset=b_at, strides=tuple(dim[1][2] for dim in (t, k, columns))),
                        extents,
                        c_at in self._started[target.source],
                    )
                )
                self._started[target.source].add(c_at)

    # The vector unit.

    def _vectors(self, target: Load, value: Node, box: Box) -> None:
        reduces = any(var not in target.free and len(span) > 1 for var, span in box.items())
        combine, passes, slots = self._passes(target, value, reduces)
        sizes = [dtypes.itemsize(node.dtype) for node in slots]
        slot_bytes = len(self.memory.temporaries) // (max(slots.values(), default=0) + 1) // 8 * 8
        for chunk in _chunks(box, slot_bytes // max(sizes) if sizes else volume_of(box)):
            self._go_to(chunk)
            held: dict[Node, View] = {}
            for each in passes:
                own = chunk
                if each.result in slots:
                    # A value is held only along the axes that it varies with.
                    own = {var: span if var in each.result.free else span[:1] for var, span in chunk.items()}
                    start = self.memory.temporaries.start + slots[each.result] * slot_bytes
                    to = _dense(each.result.dtype, start, _extents(own))
                else:
                    to = self._view(target, chunk)
                # A table's own node is the result of its look-up, and so is not held yet.
                self._pass(each.op, to, [held.get(x) or self._operand(x, chunk) for x in each.operands], own)
                held[each.result] = to
            if combine:
                source = held.get(combine[1]) or self._operand(combine[1], chunk)
                assert isinstance(source, View)
                for extents, (to, of) in fitted(_extents(chunk), [self._view(target, chunk), source], MAX_RANK):
                    self.streams.add(isa.Reduce(combine[0], to, of, extents))

    def _pass(self, op: str, target: View, operands: Sequence[Operand], box: Box) -> None:
        views = [target, *(each for each in operands if isinstance(each, View))]
        for extents, (to, *moved) in fitted(_extents(box), views, MAX_RANK):
            placed = tuple([moved.pop(0) if isinstance(each, View) else each for each in operands])
            self.streams.add(isa.Vector(op, to, placed, extents))


def _decided(value: Node, truths: tuple[tuple[Holds, bool], ...]) -> Node:
    known: dict[Node, Node] = {test: nodes.TRUE if holds else nodes.FALSE for test, holds in truths}
    return nodes.rewrite([value], lambda node: known.get(node, node))[0] if known else value


def _passes(target: Load, value: Node, reduces: bool) -> tuple[tuple[str, Node] | None, list[Pass], dict[Node, int]]:
    """The reduction that ends it, if any; the passes before that; and the slot of each value between them."""
    combine = None
    match value if reduces else None:
        case Call("fma", (a, b, total)) if total is target:
            combine = "add", nodes.call("mul", a, b)
        case Call(op, (total, term)) if total is target and op in REDUCE_OPS and target.source not in term.reads:
            inner = term.children[0] if isinstance(term, Call) and term.op == "cast" else term
            widens = dtypes.is_integer(term.dtype) and dtypes.is_integer(inner.dtype)
            combine = op, inner if widens and dtypes.BITS[inner.dtype] < dtypes.BITS[term.dtype] else term
        case Node():
            raise ScheduleError(f"the vector unit reduces only by {', '.join(REDUCE_OPS)}")
    root = combine[1] if combine else value
    passes = [] if combine and isinstance(root, Load) and is_operand(root) and root.free else select(root)
    slots: dict[Node, int] = {}
    for position, each in enumerate(passes if combine else passes[:-1]):
        needed = {slots[x] for later in passes[position:] for x in later.operands if x in slots}
        slots[each.result] = next(n for n in range(len(passes)) if n not in needed)
    return combine, passes, slots


def _extents(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box.values()))


def _dense(dtype: str, start: int, extents: Sequence[int]) -> View:
    size = dtypes.itemsize(dtype)
    return View(
        SCRATCHPAD, dtype, start, tuple(size * math.prod(extents[n + 1 :]) * (e > 1) for n, e in enumerate(extents))
    )


def _chunks(box: Box, most: int) -> Iterator[Box]:
    """Parts of at most that many elements."""
    if most < 1:
        raise ScheduleError("its expression needs more temporaries than the scratchpad keeps for them")
    if volume_of(box) <= most:
        yield box
        return
    var, span = next((var, span) for var, span in box.items() if len(span) > 1)
    step = max(most * len(span) // volume_of(box), 1)
    for start in range(0, len(span), step):
        yield from _chunks({**box, var: span[start : start + step]}, most)
