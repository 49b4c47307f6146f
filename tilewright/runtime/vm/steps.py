"""Bytecode for a program's steps, and for the branches, loops and allocations between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, zip_longest
from typing import TypeAlias

from tilewright.runtime import abi
from tilewright.runtime.flow import MAX_BLOCK_BYTES
from tilewright.runtime.program import CPU, Flow, Program, Step, formulas_of, segments
from tilewright.runtime.vm.blocks import Block, Scratch, ample
from tilewright.runtime.vm.bytecode import OVERFLOW, STEP, ZERO, Assembler, Cause, Op, Register, base
from tilewright.runtime.vm.sizes import Sizes, load_width

PAUSE_NANOSECONDS = 100_000_000

# `launch_segment` without its first argument.
Launcher: TypeAlias = Callable[[int, Sequence[Step], Callable[[int], Register], Sequence[Register]], None]


def launch_if(asm: Assembler, when: int, position: int, step: Step, value: Callable[[int], Register]) -> None:
    """A step of the CPU's. `value` gives the register of a formula."""
    added = step.added or [0] * len(step.arguments)
    arguments = [(base(number), offset, value(formula)) for (number, offset), formula in zip(step.arguments, added)]
    with asm.if_less(asm.constant(-1), value(when)) if when else ExitStack():
        asm.launch(step.kernel, position, arguments)


def launch_segment(
    asm: Assembler, first: int, run: Sequence[Step], value: Callable[[int], Register], nbytes: Sequence[Register]
) -> None:
    """`nbytes` has those of each region that a device is given: scratch memory, and then the bases."""
    if run[0].device == CPU:
        for position, step in enumerate(run, first):
            if step.undoes is None:
                launch_if(asm, step.when, position, step, value)
        return
    given = [*regions(nbytes), *map(value, formulas_of(run))]
    asm.launch(None, first, [(register, 0, ZERO) for register in given], len(nbytes))
    asm.ask(Op.WAIT, 0, first)


def regions(nbytes: Sequence[Register]) -> list[Register]:
    """The address and the bytes of each."""
    return list(chain.from_iterable(zip([Register(abi.SCRATCH), *map(base, range(1, len(nbytes)))], nbytes)))


class Steps:
    def __init__(
        self, asm: Assembler, program: Program, sizes: Sizes, blocks: Mapping[int, Block], *, pauses: bool
    ) -> None:
        """`blocks` are those that exist already, by their bases. With `pauses`, a long loop lets its host run."""
        self._asm, self._program, self._sizes, self._pauses = asm, program, sizes, pauses
        self._blocks, self._scratch = defaultdict(lambda: Block(asm, ()), blocks), Scratch(asm)
        self._scratch_grows = asm.has_device and any(control.op == "reserve" for control in program.flow)
        self._open: list[ExitStack] = []
        self._word, self._word_address, self._deadline = asm.register(), asm.register(), asm.register()
        asm.hold_address(self._word_address, self._word)

    def run(self, nbytes: Sequence[Register], launch: Launcher) -> None:
        """`nbytes` is as for `launch_segment`, as far as the ports."""
        asm, program = self._asm, self._program
        controls, runs = defaultdict[int, list[Flow]](list), dict(segments(program.steps, program.flow))
        for control in program.flow:
            controls[control.before].append(control)
        bases = range(len(nbytes), program.bases if program.flow else 0)
        rooms = [self._blocks[n].nbytes if n in self._blocks else size for n, size in enumerate(nbytes)]
        rooms += [self._blocks[n].nbytes for n in bases if asm.has_device]
        if program.flow:
            asm.emit(Op.SET, OVERFLOW, 0)
            self._pause_later()
        for position in sorted({*controls, *runs}):
            for control in controls[position]:
                if control.op in ("require", "assume", "allocate", "reserve", "while"):
                    asm.emit(Op.SET, STEP, position)  # If it stops, all steps so far are to be undone.
                self._control(control)
            if position in runs:
                if self._scratch_grows:
                    rooms[0] = self._scratch.shared_bytes()
                launch(position, runs[position], self._sizes.value, rooms)
        asm.emit(Op.SET, STEP, len(program.steps))

    def undo(self) -> None:
        asm, steps = self._asm, self._program.steps
        asm.emit(Op.MOVE, reached := asm.register(), STEP)
        for position, step in enumerate(steps):
            if step.undoes is not None:
                self._sizes.forget()
                with asm.if_less(asm.constant(step.undoes), reached):
                    launch_if(asm, steps[step.undoes].when, position, step, self._sizes.value)
        asm.emit(Op.SET, STEP, 0)

    def release(self) -> None:
        for block in (*self._blocks.values(), self._scratch):
            block.release()

    def _control(self, control: Flow) -> None:
        asm, sizes = self._asm, self._sizes
        if control.op in ("else", "while", "end"):
            sizes.forget()
        if control.op == "while":
            self._loop(*control.sizes)
            return
        values = list(map(sizes.value, control.sizes))
        addresses = [asm.compute(Op.ADD, base(number), sizes.value(offset)) for number, offset in control.tensors]
        match control.op, values, addresses:
            case "set", [variable, value], []:
                asm.emit(Op.MOVE, variable, value)
                sizes.forget()
            case "load", [variable, offset], [source]:
                address, width = asm.compute(Op.ADD, source, offset), load_width(*control.text)
                if asm.has_device:
                    asm.ask(Op.COPY, self._word_address, address, asm.constant(abs(width)))
                asm.emit(Op.LOAD, variable, self._word_address if asm.has_device else address, width)
                sizes.forget()
            case "store", [value], [target]:
                asm.emit(Op.MOVE, self._word, value)
                asm.ask(Op.COPY, target, self._word_address, asm.constant(8))
            case "copy", [offset, nbytes], [target, source]:
                asm.ask(Op.COPY, asm.compute(Op.ADD, target, offset), source, nbytes)
            case "swap", [], _:
                first, second = (self._blocks[number] for number, _ in control.tensors)
                first.swap(second)
                for number, _ in control.tensors:
                    asm.emit(Op.MOVE, base(number), self._blocks[number].address)
            case "allocate", [nbytes, kept], _:
                self._allocate(control.tensors[0][0], nbytes, kept, *control.text)
            case "reserve", needs, []:
                self._scratch.reserve(*needs)
            case "require" | "assume", [claim, *shown], []:
                message = [x for x in chain.from_iterable(zip_longest(control.text, shown)) if x is not None]
                asm.require_order(ZERO, claim, Cause.SIZE if control.op == "require" else Cause.GUARD, *message)
                asm.require_order(OVERFLOW, ZERO, Cause.SIZE, *message)
            case "if", [claim], []:
                self._open.append(ExitStack())
                self._open[-1].enter_context(asm.if_less(asm.constant(-1), claim))
            case "else", [], []:
                skipping = ExitStack()
                skipping.enter_context(asm.if_less(ZERO, ZERO))
                self._open.pop().close()
                self._open.append(skipping)
            case "end", [], []:
                self._open.pop().close()

    def _allocate(self, number: int, nbytes: Register, kept: Register, what: str) -> None:
        asm, block = self._asm, self._blocks[number]
        start, end = f"{what} would take ", f" bytes; the limit is {MAX_BLOCK_BYTES >> 30} GiB"
        asm.require_order(nbytes, asm.constant(MAX_BLOCK_BYTES), Cause.MEMORY, start, nbytes, end)
        asm.require_order(OVERFLOW, ZERO, Cause.MEMORY, f"{start}more than 2**62{end}")
        block.fit(nbytes, ample(asm, nbytes), keep=kept, working=True)
        asm.emit(Op.MOVE, base(number), block.address)

    def _loop(self, claim: int, counter: int) -> None:
        asm, trips, ending = self._asm, self._sizes.value(counter), ExitStack()
        asm.emit(Op.SET, trips, 0)
        top = asm.here
        ending.enter_context(asm.if_less(asm.constant(-1), self._sizes.value(claim)))

        def repeat() -> None:
            asm.emit(Op.ADD, trips, trips, asm.constant(1))
            if self._pauses:
                asm.emit(Op.NOW, now := asm.register())
                with asm.if_less(self._deadline, now):
                    asm.pause()
                    self._pause_later()
            asm.jump_back(top)

        ending.callback(repeat)
        self._open.append(ending)

    def _pause_later(self) -> None:
        self._asm.emit(Op.NOW, self._deadline)
        self._asm.emit(Op.ADD, self._deadline, self._deadline, self._asm.constant(PAUSE_NANOSECONDS))
