"""Bytecode that takes a caller's arrays to the device that has the program's memory, and back."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tilewright.runtime import abi
from tilewright.runtime.vm.blocks import Block
from tilewright.runtime.vm.bytecode import Assembler, Op, Register, base


class Transfers:
    def __init__(self, asm: Assembler, ports: Collection[int], read: Collection[int], written: Collection[int]) -> None:
        """Ports are given by position. Those that are `read` are copied there, and those that are `written` back."""
        self._asm, self._read, self._written = asm, read, written
        self._copies = {port: (Block(asm, ()), asm.register()) for port in ports if asm.has_device}

    @contextmanager
    def around(self, nbytes: Sequence[Register]) -> Iterator[None]:
        """Inside, each port's base is an address on the device."""
        asm, one = self._asm, self._asm.constant(1)
        for port, (block, given) in self._copies.items():
            with asm.if_less(asm.is_lent[port], one):
                block.fit(nbytes[port], nbytes[port], working=True)
                asm.emit(Op.MOVE, given, base(abi.FIRST_PORT + port))
                asm.emit(Op.MOVE, base(abi.FIRST_PORT + port), block.address)
                if port in self._read:
                    asm.ask(Op.COPY, block.address, given, nbytes[port])
        yield
        for port, (block, given) in self._copies.items():
            with asm.if_less(asm.is_lent[port], one):
                asm.emit(Op.MOVE, base(abi.FIRST_PORT + port), given)
                if port in self._written:
                    asm.ask(Op.COPY, given, block.address, nbytes[port])

    def release(self) -> None:
        for block, _ in self._copies.values():
            block.release()
