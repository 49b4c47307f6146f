"""A program that is linked into this process and ready to run."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime import abi
from tilewright.runtime.failures import Stray
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.native import Context, Plan, load_support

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
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self._threads = threads
        self._support = load_support(program.support)
        native = [step for step in program.steps if step.device == "cpu"]
        code = {step.kernel: program.kernels[step.kernel] for step in native}
        self._library = Library(code.values(), code)
        self._plan = self._plan_of(native)
        # With an accelerator, the model is a list of segments, each on one device.
        self._segments: list[tuple[Sequence[Step], Plan | Simulator]] = []
        for device, run in itertools.groupby(program.steps if len(native) < len(program.steps) else (), _device):
            steps = list(run)
            if device == "cpu":
                self._segments.append((steps, self._plan_of(steps)))
            else:
                self._segments += [([step], Simulator(program.kernels[step.kernel])) for step in steps]
        self._idle: list[Context] = []

    def run(self, inputs: Sequence[Array], times: Array | None = None) -> list[Array]:
        """One native call."""
        outputs = self._new_outputs()
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        bases = context.bases
        for position, array in enumerate((*inputs, *outputs), abi.FIRST_PORT):
            bases[position] = address(array)
        if self._segments:
            self._run_segments(context, [*inputs, *outputs])
        elif (failed := context.run(times=times)) is not None:
            raise ExecutionError(self._explain(self.program.steps[failed], context.stray, inputs))
        self._idle.append(context)
        return outputs

    @property
    def simulators(self) -> list[Simulator]:
        return [each for _, each in self._segments if isinstance(each, Simulator)]

    def _run_segments(self, context: Context, ports: Sequence[Array]) -> None:
        regions = [context.scratch, context.arena, self.program.weights, *(x.reshape(-1).view(np.uint8) for x in ports)]
        for steps, segment in self._segments:
            if isinstance(segment, Simulator):
                segment.run(regions)
            elif (failed := context.run(part=segment)) is not None:
                raise ExecutionError(self._explain(steps[failed], context.stray, ports))

    def _plan_of(self, steps: Sequence[Step]) -> Plan:
        return Plan([(self._library[step.kernel], step.arguments) for step in steps])

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        times = np.zeros(self._plan.count + 1, np.int64)
        self.run(inputs, times)
        return np.diff(times) * 1e-9

    def _new_context(self) -> Context:
        program = self.program
        context = Context(
            self._support,
            self._plan,
            ports=len(program.inputs) + len(program.outputs),
            threads=self._threads,
            arena=program.arena_bytes,
            scratch=program.scratch_bytes,
            thread_scratch=program.thread_scratch_bytes,
        )
        context.bases[abi.WEIGHTS] = address(program.weights)
        return context


def _device(step: Step) -> str:
    return step.device
