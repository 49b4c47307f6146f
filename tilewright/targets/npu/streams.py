"""The instructions of each core, as they are written."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.errors import ScheduleError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.accesses import accesses, reach
from tilewright.runtime.npu.isa import SCRATCHPAD, Instruction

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
        have_met = all(stream and isinstance(stream[-1], isa.Barrier) for stream in self.lists)
        if len(self.lists) > 1 and any(self.lists) and not have_met:
            for stream in self.lists:
                stream.append(isa.Barrier())


def _touched(instruction: Instruction) -> Iterator[range]:
    """Bounds on the scratchpad's bytes that it reads or writes."""
    for view, extents, _ in accesses(instruction):
        if view.space == SCRATCHPAD:
            lo, hi = reach(view.dtype, view.strides, extents)
            yield range(view.offset + lo, view.offset + hi)
