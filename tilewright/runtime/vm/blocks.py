"""Bytecode for memory that a frame owns, and that grows as calls need more."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.runtime import abi
from tilewright.runtime.memory import HUGE_PAGE
from tilewright.runtime.vm.bytecode import THREADS, ZERO, Assembler, Cause, Op, Register, base

_MAX_BYTES = 1 << 50  # More than a system will map, and so little that sums of such sizes cannot overflow.


class Block:
    def __init__(self, asm: Assembler, occasion: Sequence[str | Register]) -> None:
        """`occasion` completes the message "out of memory"."""
        self._asm, self._occasion = asm, occasion
        self.address, self.nbytes = asm.register(), asm.register()

    def replace(self, nbytes: Register, *, keep: Register = ZERO, working: bool = False) -> None:
        """By one that starts with `keep` bytes of the old, and unless it is for `working` in, has zeros behind them.

        If there is no memory, the old one stays.
        """
        asm, new = self._asm, self._asm.register()
        nbytes = asm.compute(Op.MAX, nbytes, asm.constant(1))
        asm.ask(Op.ALLOCATE, new, nbytes, working)
        message = "out of memory", *self._occasion, ": cannot allocate ", nbytes, " bytes"
        asm.require_order(asm.constant(1), new, Cause.MEMORY, *message)
        asm.ask(Op.COPY, new, self.address, keep)
        self._become(new, nbytes)

    def fit(self, needed: Register, room: Register, *, keep: Register = ZERO, working: bool = False) -> None:
        """If it is too small, make it as large as `room`."""
        with self._asm.if_less(self.nbytes, self._asm.compute(Op.MAX, needed, self._asm.constant(1))):
            self.replace(room, keep=keep, working=working)

    def release(self) -> None:
        self._become(ZERO, ZERO)

    def swap(self, other: Block) -> None:
        held = self._asm.register()
        for ours, theirs in ((self.address, other.address), (self.nbytes, other.nbytes)):
            for target, source in ((held, ours), (ours, theirs), (theirs, held)):
                self._asm.emit(Op.MOVE, target, source)

    def _become(self, address: Register, nbytes: Register) -> None:
        """The old memory is forgotten before it is freed, since Ctrl-C can end a routine at any call of a device."""
        asm, old = self._asm, (self._asm.register(), self._asm.register())
        for target, source in zip((*old, self.address, self.nbytes), (self.address, self.nbytes, address, nbytes)):
            asm.emit(Op.MOVE, target, source)
        asm.ask(Op.RELEASE, *old)


def ample(asm: Assembler, nbytes: Register) -> Register:
    """A quarter to spare keeps sizes that creep upwards from allocating at every call."""
    return asm.compute(Op.ADD, nbytes, asm.compute(Op.DIVIDE, nbytes, asm.constant(4)))


class Scratch(Block):
    """For kernels that need more scratch memory than could be known before the run."""

    def __init__(self, asm: Assembler) -> None:
        super().__init__(asm, ())
        self._shared, self._stride = asm.register(), asm.register()

    def shared_bytes(self) -> Register:
        """That kernels have now, in this block or in the working memory."""
        asm = self._asm
        return asm.compute(Op.ADD, Register(abi.THREAD_SCRATCH), asm.product([Register(abi.SCRATCH), asm.constant(-1)]))

    def reserve(self, shared: Register, each_thread: Register) -> None:
        """At least as much as there is, so that it serves the other kernels too."""
        asm = self._asm
        for held, needed in ((self._shared, shared), (self._stride, each_thread)):
            asm.emit(Op.MOVE, held, _whole_lines(asm, needed))
        asm.emit(Op.MAX, self._stride, self._stride, abi.THREAD_STRIDE)
        asm.emit(Op.MAX, self._shared, self._shared, self.shared_bytes())
        total = asm.compute(Op.ADD, self._shared, asm.product([THREADS, self._stride]))
        self.fit(total, ample(asm, total), working=True)
        asm.emit(Op.MOVE, abi.SCRATCH, self.address)
        asm.emit(Op.ADD, abi.THREAD_SCRATCH, abi.SCRATCH, self._shared)
        asm.emit(Op.MOVE, abi.THREAD_STRIDE, self._stride)


def _rounded_up(asm: Assembler, value: Register, unit: Register) -> Register:
    return asm.compute(Op.ADD, value, asm.compute(Op.MODULO, asm.product([value, asm.constant(-1)]), unit))


def _whole_lines(asm: Assembler, nbytes: Register) -> Register:
    limited = asm.compute(Op.MIN, asm.compute(Op.MAX, nbytes, ZERO), asm.constant(_MAX_BYTES))
    return _rounded_up(asm, limited, asm.constant(abi.ALIGNMENT))


def fit_working_memory(asm: Assembler, block: Block, needs: Sequence[Register], *, may_grow: bool) -> None:
    """One block holds the arena, the scratch memory, and that of each thread. `needs` has the bytes of those three."""
    add, line = partial(asm.compute, Op.ADD), asm.constant(abi.ALIGNMENT)
    arena, scratch, stride = (_whole_lines(asm, each) for each in needs)
    total, alignment = add(add(arena, scratch), asm.product([THREADS, stride])), asm.register()
    asm.emit(Op.MOVE, alignment, line)
    with asm.if_less(asm.constant(HUGE_PAGE // 2), total):
        asm.emit(Op.SET, alignment, HUGE_PAGE)
    padded = add(total, add(alignment, alignment))  # So that both ends lie in whole pages.
    block.fit(padded, ample(asm, padded) if may_grow else padded, working=True)
    asm.emit(Op.MOVE, base(abi.ARENA), _rounded_up(asm, block.address, alignment))
    asm.emit(Op.ADD, abi.SCRATCH, base(abi.ARENA), arena)
    asm.emit(Op.ADD, abi.THREAD_SCRATCH, abi.SCRATCH, scratch)
    asm.emit(Op.MOVE, abi.THREAD_STRIDE, stride)
