"""Where a kernel's buffers lie, and how an access to one becomes an instruction's operand.

Buffers take the scratchpad from its end downwards, and so leave its start to the tensors that stay between kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import ACCUMULATOR, DRAM, ITEMSIZES, SCRATCHPAD, View
from tilewright.targets.npu.tiles import Box, Values, known_offset, value_of
from tilewright.te.loops import Buffer, Function
from tilewright.te.nodes import Load, Storage

ALIGNMENT = 32
_SPACES = {"global": DRAM, "scratchpad": SCRATCHPAD, "local": ACCUMULATOR}


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def temporary_bytes(npu: Npu) -> int:
    """At the very end of the scratchpad, for the values between the vector unit's passes."""
    return aligned(npu.scratchpad_bytes // 32)


@dataclass(frozen=True)
class Home:
    space: str
    start: int
    region: int = 0  # In DRAM: the number of the kernel's argument, or the next for its own temporaries.
    core: int = 0
    is_lazy: bool = False  # It is filled once, and may be filled piece by piece as it is needed.


class Memory:
    def __init__(self, function: Function, npu: Npu, room: int) -> None:
        """`room` is the part of the scratchpad that no tensor of another kernel lies in."""
        self.homes: dict[Storage, Home] = {buffer: Home(DRAM, 0, n) for n, buffer in enumerate(function.params)}
        self.numbers = {buffer for buffer in function.params if buffer.size == 1} - function.outputs
        self.temporaries = range(npu.scratchpad_bytes - temporary_bytes(npu), npu.scratchpad_bytes)
        self.dram_bytes = 0
        self._arguments = len(function.params)
        self._capacities = {SCRATCHPAD: npu.scratchpad_bytes, ACCUMULATOR: npu.accumulator_bytes}
        self._rooms = self._capacities | {SCRATCHPAD: room}
        self._used = {DRAM: 0, SCRATCHPAD: len(self.temporaries), ACCUMULATOR: 0}
        self._turns: dict[tuple[Buffer, int], int] = {}
        self._offset = cache(known_offset)

    @contextmanager
    def allocated(self, buffers: Sequence[Buffer], core: int | None, repeats: bool) -> Iterator[None]:
        """`core` is None outside a loop over the cores. `repeats` says whether this core comes here again."""
        before = dict(self._used)
        for buffer in buffers:
            space, size, copies = _SPACES[buffer.scope], aligned(buffer.nbytes.const), buffer.copies if repeats else 1
            self._used[space] += size * copies
            if space == DRAM and core is not None:
                raise ScheduleError(f'{buffer.name} is made inside a core\'s loop; give it the scope "scratchpad"')
            if space == DRAM:
                self.dram_bytes = max(self.dram_bytes, self._used[DRAM])
                self.homes[buffer] = Home(DRAM, self._used[DRAM] - size * copies, self._arguments)
                continue
            if (free := self._rooms[space] - self._used[space]) < 0:
                raise ScheduleError(
                    f"{buffer.name} does not fit the {space}: it needs {size * copies:,} bytes, and "
                    f"{size * copies + free:,} of {self._rooms[space]:,} are free.\n"
                    "  Make the tiles smaller, or compute it at an inner loop."
                )
            start = self._capacities[space] - self._used[space]
            turn = self._turns[buffer, core or 0] = self._turns.get((buffer, core or 0), -1) + 1
            self.homes[buffer] = Home(space, start + turn % copies * size, 0, core or 0, buffer.copies > copies)
        yield
        self._used = before

    def view(self, access: Load, box: Box, values: Values, core: int) -> View:
        """With a stride for each axis of `box`. `values` holds its first corner."""
        home, offset, size = self.homes[access.source], self._offset(access), dtypes.itemsize(access.dtype)
        if access.dtype not in ITEMSIZES:
            raise ScheduleError(f"the NPU has no {access.dtype}")
        if home.space != DRAM and home.core != core:
            raise ScheduleError(
                f"{access.source.name} lies in core {home.core}, but core {core} uses it.\n"
                "  Compute it at the loop that is bound to the cores, or at one inside that."
            )
        strides = tuple([offset.terms.get((var,), 0) * size for var in box])
        return View(home.space, access.dtype, home.start + value_of(offset, values) * size, strides, home.region)
