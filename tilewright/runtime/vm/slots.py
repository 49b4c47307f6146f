"""Bytecode for the state that a frame keeps between calls.

Each slot has a block for its value and, unless that is updated in place, one for the next. The two change places once a
call has succeeded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.runtime import abi
from tilewright.runtime.memory import address
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.runtime.vm.blocks import Block, ample
from tilewright.runtime.vm.bytecode import OVERFLOW, Assembler, Op, Register, base
from tilewright.runtime.vm.sizes import Sizes

MAX_RESERVED_BYTES = 1 << 30  # For a state that grows. Beyond it, or without a range, the room doubles as it fills.


@dataclass(frozen=True, eq=False)
class Slot:
    port: Port
    input: Register  # The bases of its value, and of the next.
    output: Register
    shape: list[Register]  # A fixed axis is a constant.
    block: Block
    next_block: Block
    initial: tuple[int, int] | None  # Its offset in the weights, and its bytes.


class Slots:
    def __init__(self, asm: Assembler, program: Program, sizes: Sizes) -> None:
        self._asm, self._sizes, self._callers = asm, sizes, program.callers_inputs
        self.started = asm.register()  # Whether a call has succeeded since the last reset.
        self.is_trial = asm.register()  # If the host sets it, no call follows this one, and any next value will do.
        self.all: list[Slot] = []
        occasion = sizes.spelled(" when", [each.name for each in sizes.given])
        for position, slot in enumerate(program.state, len(self._callers)):
            port, block = program.inputs[position], Block(asm, occasion)
            bases = base(abi.FIRST_PORT + position), base(abi.FIRST_PORT + position + len(program.outputs))
            shape = [asm.constant(dim) if isinstance(dim, int) else asm.register() for dim in port.shape or ()]
            first = slot.initial
            initial = None if first is None else (address(first) - address(program.weights), first.nbytes)
            self.all.append(Slot(port, *bases, shape, block, block if slot.in_place else Block(asm, occasion), initial))

    def measure(self) -> None:
        """Find the state's dimensions. Until a call has succeeded the state is made anew, as small as it can be."""
        asm, sizes = self._asm, self._sizes
        with asm.if_less(self.started, asm.constant(1)):
            asm.emit(Op.SET, OVERFLOW, 0)
            for dimension in sizes.derived:
                asm.emit(Op.SET, sizes.registers[dimension.name], dimension.least)
            for slot in self.all:
                self._reshape(slot, sizes.shape(slot.port))
                nbytes = sizes.nbytes(slot.port, slot.shape)
                sizes.check_overflow(each.name for each in sizes.given)
                slot.block.replace(nbytes)
                if slot.initial:
                    offset, nbytes = map(asm.constant, slot.initial)
                    asm.ask(Op.COPY, slot.block.address, asm.compute(Op.ADD, base(abi.WEIGHTS), offset), nbytes)
        named = [(dim, port.name) for port in reversed(self._callers) for dim in port.shape or ()]
        known = {dim: (sizes.registers[dim], where) for dim, where in named if isinstance(dim, str)}
        for slot in self.all:
            sizes.check_shape(slot.port, slot.shape, known)
            asm.emit(Op.MOVE, slot.input, slot.block.address)
        for name, (size, _) in known.items():
            asm.emit(Op.MOVE, sizes.registers[name], size)

    def check_next(self, shapes: Mapping[Slot, Sequence[Register]]) -> None:
        """That the next call can take values of these shapes."""
        with self._asm.if_less(self.is_trial, self._asm.constant(1)):
            for slot, shape in shapes.items():
                prefix = f"the state {slot.port.name!r} is full, or cannot take its next value: "
                self._sizes.check_shape(slot.port, shape, {}, prefix)

    def make_room(self, shapes: Mapping[Slot, Sequence[Register]]) -> None:
        """For next values of these shapes."""
        asm, sizes = self._asm, self._sizes
        self.check_next(shapes)
        for slot, shape in shapes.items():
            needed = sizes.nbytes(slot.port, shape)
            if slot.next_block is slot.block:
                slot.block.fit(needed, self._reserve(slot, shape, needed), keep=sizes.nbytes(slot.port, slot.shape))
            else:
                slot.next_block.fit(needed, ample(asm, needed))
            asm.emit(Op.MOVE, slot.input, slot.block.address)
            asm.emit(Op.MOVE, slot.output, slot.next_block.address)

    def commit(self, shapes: Sequence[Sequence[Register]]) -> None:
        # A next shape may be made of the registers of the dimensions, but never of those of a slot.
        for slot, shape in zip(self.all, shapes):
            self._reshape(slot, shape)
            if slot.next_block is not slot.block:
                slot.block.swap(slot.next_block)
        self._asm.emit(Op.SET, self.started, 1)

    def adopt(self) -> None:
        """Make room for values of the shapes that the host has written, which it then copies in."""
        for slot in self.all:
            nbytes = self._sizes.nbytes(slot.port, slot.shape)
            slot.block.fit(nbytes, nbytes)
        self._asm.emit(Op.SET, self.started, 1)

    def reset(self) -> None:
        self._asm.emit(Op.SET, self.started, 0)
        for slot in self.all:
            slot.block.release()
            slot.next_block.release()

    def _reshape(self, slot: Slot, shape: Sequence[Register]) -> None:
        for dim, old, new in zip(slot.port.shape or (), slot.shape, shape):
            if isinstance(dim, str):
                self._asm.emit(Op.MOVE, old, new)

    def _reserve(self, slot: Slot, shape: Sequence[Register], needed: Register) -> Register:
        """The room for a value that grows along its first axis."""
        asm, rows = self._asm, next(iter(slot.port.shape or ()), 0)
        if isinstance(rows, int):
            return needed
        room = asm.compute(Op.ADD, needed, needed)
        whole = self._sizes.nbytes(slot.port, [asm.constant(self._sizes.dimensions[rows].most), *shape[1:]])
        with asm.if_less(whole, asm.constant(MAX_RESERVED_BYTES + 1)):
            asm.emit(Op.MAX, room, whole, needed)
        return room
