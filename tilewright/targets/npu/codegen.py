"""From the loop IR to the NPU's instructions, by running the outer loops and making an instruction of each tile.

The memory that a tile reads and writes decides its unit: DRAM on one side makes it a transfer, and the rest goes to
the vector unit unless it is tensorized. In the result, region `n` of DRAM is the kernel's argument `n`, and an input
of one element stands where the linker will put its value.
"""

from __future__ import annotations

from functools import cache

from tilewright.errors import ScheduleError
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import NpuProgram
from tilewright.targets.npu.cursor import Cursor
from tilewright.targets.npu.emitters import Emitter
from tilewright.targets.npu.memory import Memory
from tilewright.targets.npu.streams import Streams
from tilewright.targets.npu.tiles import Tile, Values, value_of
from tilewright.te import loops, nodes
from tilewright.te.loops import Allocate, Block, For, Function, If, Prefetch
from tilewright.te.nodes import Call, Holds, Node


def generate(function: Function, npu: Npu, room: int | None = None) -> tuple[NpuProgram, int]:
    """The kernel, and the bytes of DRAM that it needs for itself. `room` limits its part of the scratchpad."""
    if function.sizes:
        raise ScheduleError(f"the size {function.sizes[0].name} is symbolic, and the NPU's tiles need integers")
    writer = _Writer(function, npu, npu.scratchpad_bytes if room is None else room)
    writer.block(function.body, None, False)
    writer.streams.flush()
    return NpuProgram(npu, tuple(map(tuple, writer.streams.lists))), writer.memory.dram_bytes


class _Writer:
    def __init__(self, function: Function, npu: Npu, room: int) -> None:
        self.npu, self.memory, self.streams = npu, Memory(function, npu, room), Streams(npu.all_cores)
        self.values: Values = {}
        self._tile_at = cache(Tile.at)
        tiles = filter(None, map(self._tile_at, loops.statements(function.body)))
        summed = {tile.store.targets[0].source for tile in tiles if tile.on_array}
        self._emitter = Emitter(npu, Cursor(self.memory, self.streams, self.values), summed)
        self._others_are_busy = False

    def block(self, block: Block, core: int | None, repeats: bool) -> None:
        for stmt in block:
            if tile := self._tile_at(stmt):
                if core is None and self._others_are_busy:
                    self.streams.barrier()
                    self._others_are_busy = False
                self._emitter.emit(tile)
                continue
            match stmt:
                case For(var, stop, body, kind, start):
                    span = range(value_of(start, self.values), value_of(stop, self.values))
                    if kind in ("core", "parallel") and core is None:
                        self._share(stmt, span, repeats)
                        continue
                    for position in span:
                        self.values[var] = position
                        self.block(body, core, repeats or var.hi > 0)
                case If(condition, then, otherwise):
                    self.block(then if self._holds(condition) else otherwise, core, repeats)
                case Allocate(buffers, body):
                    with self.memory.allocated(buffers, core, repeats):
                        self.block(body, core, repeats)
                        if any(self.memory.homes[buffer].is_lazy for buffer in buffers):
                            self.streams.flush()
                case Prefetch():
                    pass
                case _:
                    raise ScheduleError("the NPU cannot run LLVM IR; its intrinsic is tw.intrinsics.array_matmul")

    def _share(self, loop: For, span: range, repeats: bool) -> None:
        """Iterations are dealt to the cores in turn."""
        self.streams.barrier()
        for core in range(self.npu.all_cores):
            self.streams.core = core
            for position in span[core :: self.npu.all_cores]:
                self.values[loop.var] = position
                self.block(loop.body, core, repeats or len(span) > self.npu.all_cores)
            self.streams.flush()
        self.streams.core, self._others_are_busy = 0, True

    def _holds(self, condition: Node) -> bool:
        match condition:
            case Holds(index) if not index.opaque:
                return value_of(index, self.values) >= 0
            case Call("and" | "or" as op, parts):
                return (all if op == "and" else any)(map(self._holds, parts))
            case Call("not", (inner,)):
                return not self._holds(inner)
        if condition in (nodes.TRUE, nodes.FALSE):
            return condition is nodes.TRUE
        raise ScheduleError(f"the branch on `{condition}` depends on data, and the NPU has no branches")
