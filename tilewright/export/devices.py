"""The launches of an export for a device. Bytecode works out all their arguments, so a driver only passes them on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tilewright.runtime import abi
from tilewright.runtime.cuda.kernels import GpuKernel, fold
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.blocks import Block
from tilewright.runtime.vm.bytecode import STEP, STEP_FAILED, ZERO, Assembler, Op, Register, base
from tilewright.runtime.vm.sizes import OPERATIONS


class Entry(NamedTuple):
    """What a driver loads, and later launches."""

    code: bytes
    name: str


class GpuLaunches:
    """A launch takes its grid, its block, its bytes of shared memory, and then the entry's parameters."""

    def __init__(self, asm: Assembler, program: Program) -> None:
        self._asm, self._kernels = asm, {name: GpuKernel.from_bytes(code) for name, code in program.kernels.items()}
        self.entries = [Entry(x.code + b"\0", launch.entry) for x in self._kernels.values() for launch in x.launches]
        self._numbers = {entry.name: number for number, entry in enumerate(self.entries)}
        self._reports, self._nbytes = Block(asm, ()), asm.constant(abi.REPORT_BYTES * len(program.steps))

    def __call__(
        self, first: int, run: Sequence[Step], value: Callable[[int], Register], nbytes: Sequence[Register]
    ) -> None:
        asm, checked = self._asm, [n for n, step in enumerate(run, first) if self._kernels[step.kernel].may_fail]
        self._reports.fit(self._nbytes, self._nbytes)
        for position, step in enumerate(run, first):
            self._launch(step, checked.index(position) if position in checked else 0, value)
        asm.ask(Op.WAIT, 0, first)
        if not checked:
            return
        words, start = [asm.register() for _ in range(len(checked) * abi.REPORT_BYTES // 8)], asm.register()
        asm.hold_address(start, words[0])
        asm.ask(Op.COPY, start, self._reports.address, asm.constant(8 * len(words)))
        for position, report in zip(checked, words[:: abi.REPORT_BYTES // 8]):
            with asm.if_less(ZERO, report):
                self.release()  # The next are zeros again.
                asm.emit(Op.SET, STEP, position)
                asm.emit(Op.STOP, STEP_FAILED)

    def release(self) -> None:
        self._reports.release()

    def _launch(self, step: Step, report: int, value: Callable[[int], Register]) -> None:
        asm, kernel, added = self._asm, self._kernels[step.kernel], step.added or [0] * len(step.arguments)
        arguments = [(base(number), offset, value(formula)) for (number, offset), formula in zip(step.arguments, added)]
        sizes = [asm.compute(Op.ADD, asm.constant(at), more) for start, at, more in arguments if start == ZERO]
        pointers = [(self._reports.address, report * abi.REPORT_BYTES, ZERO), (Register(abi.SCRATCH), 0, ZERO)]
        operations = {name: partial(asm.compute, op) for name, op in OPERATIONS.items()}
        for entry, formulas, block, shared, _ in kernel.launches:
            grid = [fold(each, sizes, asm.constant, operations) for each in formulas]
            with ExitStack() as tests:
                tests.enter_context(asm.if_less(asm.constant(-1), value(step.when)))
                for blocks in grid:
                    tests.enter_context(asm.if_less(ZERO, blocks))
                geometry = [(each, 0, ZERO) for each in (*grid, *map(asm.constant, (*block, shared)))]
                asm.launch(None, 0, [*geometry, *pointers, *arguments], self._numbers[entry])
