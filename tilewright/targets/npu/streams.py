"""The instructions of each core, as they are written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.isa import SCRATCHPAD, Instruction, View

MAX_KERNEL_INSTRUCTIONS = 200_000


class Streams:
    """A lazy load waits here until something touches its target. Work then starts as soon as its own part is in."""

    def __init__(self, cores: int) -> None:
        self.lists: list[list[Instruction]] = [[] for _ in range(cores)]
        self.core = 0
        self._waiting: list[tuple[range, Instruction]] = []
        self._count = 0

    def add(self, instruction: Instruction, *, lazy: bool = False) -> None:
        self._count += 1
        if self._count > MAX_KERNEL_INSTRUCTIONS:
            raise ScheduleError(f"it takes over {MAX_KERNEL_INSTRUCTIONS:,} instructions; its tiles are too small")
        touched = list(_touched(instruction)) if self._waiting or lazy else []
        if self._waiting and not lazy:
            due = [any(a.start < span.stop and span.start < a.stop for a in touched) for span, _ in self._waiting]
            self.lists[self.core] += [load for (_, load), now in zip(self._waiting, due) if now]
            self._waiting = [entry for entry, now in zip(self._waiting, due) if not now]
        if lazy:
            self._waiting.append((touched[0], instruction))
        else:
            self.lists[self.core].append(instruction)

    def flush(self) -> None:
        self.lists[self.core] += [load for _, load in self._waiting]
        self._waiting = []

    def barrier(self) -> None:
        self.flush()
        if (
            len(self.lists) > 1
            and any(self.lists)
            and not all(s and isinstance(s[-1], isa.Barrier) for s in self.lists)
        ):
            for stream in self.lists:
                stream.append(isa.Barrier())


def _touched(instruction: Instruction) -> Iterator[range]:
    """Bounds on the scratchpad's bytes that it reads or writes."""
    operands: Sequence[tuple[isa.Operand, Sequence[int]]] = ()
    match instruction:
        case isa.Matmul(_, rows, weights, extents):
            operands = (rows, extents[:4]), (weights, extents[2:])
        case isa.Vector("lookup", target, (View() as table, index), extents):
            yield range(table.offset, table.offset + 256 * dtypes.itemsize(table.dtype))
            operands = (target, extents), (index, extents)
        case isa.Vector(_, target, sources, extents):
            operands = [(each, extents) for each in (target, *sources)]
        case isa.Load() | isa.Store() | isa.Reduce():
            operands = (instruction.target, instruction.extents), (instruction.source, instruction.extents)
    for view, shape in operands:
        if isinstance(view, View) and view.space == SCRATCHPAD:
            reach = [stride * (extent - 1) for stride, extent in zip(view.strides, shape)]
            back, forth = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
            yield range(view.offset + back, view.offset + forth + dtypes.itemsize(view.dtype))
