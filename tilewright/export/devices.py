"""The launches of an export for a device. Bytecode works out all their arguments, so a driver only passes them on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tilewright.runtime import abi
from tilewright.runtime.cuda.kernels import GpuKernel, fold
from tilewright.runtime.cycles import handover_cycles, host_cycles
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.program import CPU, Program, Step
from tilewright.runtime.vm.blocks import Block
from tilewright.runtime.vm.bytecode import STEP, STEP_FAILED, ZERO, Assembler, Op, Register, base
from tilewright.runtime.vm.sizes import OPERATIONS
from tilewright.runtime.vm.steps import launch_if, regions


class Entry(NamedTuple):
    """What a driver loads, and later launches."""

    code: bytes
    name: str


class NpuLaunches:
    """A launch takes the address of a counter, to which the device adds its cycles, and then each region of DRAM.

    The steps on the CPU work in the device's memory, and add their own cycles.
    """

    def __init__(self, asm: Assembler, program: Program, cycles: Register) -> None:
        self._asm, self._program, self._npu, self._cycles = asm, program, program.npu or Npu(), cycles
        names = list(dict.fromkeys(step.kernel for step in program.steps if step.device != CPU))
        self.entries, self._numbers = [Entry(program.kernels[x], x) for x in names], {x: n for n, x in enumerate(names)}
        self._counter, self._fixed = asm.register(), host_cycles(program.steps, self._npu)
        asm.hold_address(self._counter, cycles)

    def __call__(
        self, first: int, run: Sequence[Step], value: Callable[[int], Register], nbytes: Sequence[Register]
    ) -> None:
        asm = self._asm
        for position, step in enumerate(run, first):
            spent = self._host_cycles(position, value) if step.device == CPU else ZERO
            if step.device == CPU:
                launch_if(asm, step.when, position, step, value)
            with asm.if_less(asm.constant(-1), value(step.when)):
                asm.emit(Op.ADD, self._cycles, self._cycles, spent)
                if step.device != CPU:
                    given = [(each, 0, ZERO) for each in (self._counter, *regions(nbytes))]
                    asm.launch(None, position, given, self._numbers[step.kernel])
                    asm.ask(Op.WAIT, 0, position)

    def release(self) -> None:
        """It has no memory of its own."""

    def _host_cycles(self, position: int, value: Callable[[int], Register]) -> Register:
        asm, steps, rate = self._asm, self._program.steps, self._npu.host_ops_per_cycle
        if not steps[position].counted:
            return asm.constant(self._fixed[position])
        rounded = asm.compute(Op.ADD, value(steps[position].counted), asm.constant(rate - 1))
        handovers = asm.constant(handover_cycles(steps, position, self._npu))
        return asm.compute(Op.ADD, asm.compute(Op.DIVIDE, rounded, asm.constant(rate)), handovers)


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
