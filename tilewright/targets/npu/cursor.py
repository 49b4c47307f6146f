"""Where code generation stands: the core, and the values of the loops. That turns an access into an operand."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.errors import ScheduleError
from tilewright.runtime.npu.isa import DRAM, Immediate, Operand, View
from tilewright.targets.npu.memory import Memory
from tilewright.targets.npu.streams import Streams
from tilewright.targets.npu.tiles import Box, Values, value_of
from tilewright.te.nodes import Const, IndexValue, Load, Node


@dataclass(frozen=True)
class Cursor:
    memory: Memory
    streams: Streams
    values: Values = field(default_factory=dict)

    def go_to(self, box: Box) -> None:
        """To its first corner."""
        self.values.update({var: span.start for var, span in box.items()})

    def space(self, access: Load) -> str:
        return self.memory.homes[access.source].space

    def needs_transfer(self, read: Load) -> bool:
        return self.space(read) == DRAM and read.source not in self.memory.numbers

    def view(self, access: Load, box: Box) -> View:
        return self.memory.view(access, box, self.values, self.streams.core)

    def operand(self, node: Node, box: Box) -> Operand:
        match node:
            case Const(number):
                return Immediate(node.dtype, number)
            case IndexValue(index):
                return Immediate(node.dtype, value_of(index, self.values))
        assert isinstance(node, Load)
        if self.needs_transfer(node):
            name = node.source.name
            raise ScheduleError(
                f'{name} lies in DRAM, which only copies read; use s.cache_read({name}, "scratchpad", ...)'
            )
        return self.view(node, box)
