"""A program that is linked into this process and ready to run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError, TilewrightError
from tilewright.runtime import abi
from tilewright.runtime.failures import Stray
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.bytecode import BASES
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.native import load_support
from tilewright.runtime.vm.support import support_for
from tilewright.runtime.vm.translation import Translation, resumption

_FIRST_PORT = BASES + abi.FIRST_PORT
_PLAIN = 0x101  # NumPy's flags for C order and for alignment.


def are_plain(values: Sequence[object], types: Iterable[tuple[object, object]]) -> bool:
    for x, (shape, dtype) in zip(values, types):
        if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _PLAIN != _PLAIN:
            return False
    return True


class Linked(ABC):
    """What a model needs of a program that is ready to run, on whichever device."""

    def __init__(self, program: Program) -> None:
        program.machine.check_host()
        self.program = program
        self._inputs, self._outputs = (
            [(cast(tuple[int, ...], port.shape), dtypes.to_numpy(port.dtype)) for port in ports]
            for ports in (program.inputs, program.outputs)
        )

    def takes(self, values: Sequence[object]) -> bool:
        """Whether these are arrays that `run` can use as they are. It is the quick test for the usual case."""
        return are_plain(values, self._inputs)

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs have been checked, and are contiguous."""

    @abstractmethod
    def time_steps(self, inputs: Sequence[Array]) -> Array:
        """Run once, and return the seconds that each step took."""

    def _explain(self, step: Step, stray: Stray, inputs: Sequence[Array]) -> str:
        named = {port.name: array for port, array in zip(self.program.inputs, inputs)}
        return self.program.explain(step, stray, named)

    def _new_outputs(self) -> list[Array]:
        try:
            return [np.empty(shape, dtype) for shape, dtype in self._outputs]
        except MemoryError as error:
            raise ExecutionError(f"out of memory for the model's outputs: {error}") from None


class Executable(Linked):
    """Runs on the interpreter. With fixed shapes, a call is one native call."""

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self._translation = Translation(program)
        bytecode = self._translation.asm.finish()
        library = Library([program.kernels[symbol] for symbol in bytecode.kernels], bytecode.kernels)
        self._code = Code(bytecode, load_support(support_for(program)), library, threads)
        on_npu = [(n, step) for n, step in enumerate(program.steps) if step.device == "npu"]
        self._offloaded = {resumption(n): Simulator(program.kernels[step.kernel]) for n, step in on_npu}
        self._idle: list[Frame] = []

    @property
    def simulators(self) -> list[Simulator]:
        return list(self._offloaded.values())

    def run(self, inputs: Sequence[Array], times: Array | None = None) -> list[Array]:
        outputs = self._new_outputs()
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame.sized(self._code, address(self.program.weights))
        registers = frame.registers
        for position, array in enumerate((*inputs, *outputs), _FIRST_PORT):
            registers[position] = address(array)
        if times is not None or self._offloaded:
            self._run_steps(frame, inputs, outputs, times)
        elif (failed := frame.run()) is not None:  # The usual case, in as few calls of Python's as can be.
            raise self._failure(failed, frame, inputs)
        self._idle.append(frame)
        return outputs

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        """A step that these sizes do not need takes no time."""
        self.run(inputs, times := np.zeros(len(self.program.steps), np.int64))
        return times * 1e-9

    def _run_steps(self, frame: Frame, inputs: Sequence[Array], outputs: Sequence[Array], times: Array | None) -> None:
        frame.time_into(times)
        try:
            failed = frame.run()
            for routine, simulator in self._offloaded.items():
                if failed is None:
                    simulator.run(self._regions(frame, [*inputs, *outputs]))
                    failed = frame.run(routine)
        finally:
            frame.time_into(None)
        if failed is not None:
            raise self._failure(failed, frame, inputs)

    def _failure(self, position: int, frame: Frame, inputs: Sequence[Array]) -> TilewrightError:
        step = self.program.steps[position]
        return (InputError if step.failure else ExecutionError)(self._explain(step, frame.stray, inputs))

    def _regions(self, frame: Frame, ports: Sequence[Array]) -> list[Array]:
        """The NPU's DRAM."""
        scratch = frame.view(abi.SCRATCH, abi.aligned(self.program.scratch_bytes))
        arena = frame.view(BASES + abi.ARENA, abi.aligned(self.program.arena_bytes))
        return [scratch, arena, self.program.weights, *(x.reshape(-1).view(np.uint8) for x in ports)]
