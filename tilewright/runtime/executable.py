"""A program that is linked into this process and ready to run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime import abi
from tilewright.runtime.memory import address
from tilewright.runtime.native import Context, Library, Plan, load_support
from tilewright.runtime.program import Program

_PLAIN = 0x101  # NumPy's flags for C order and for alignment.


class Executable:
    def __init__(self, program: Program, threads: int) -> None:
        program.machine.check_host()
        self.program, self._threads = program, threads
        self._support = load_support(program.support)
        self._library = Library(program.kernels.values(), program.kernels)
        self._plan = Plan([(self._library[step.kernel], step.arguments) for step in program.steps])
        self._inputs, self._outputs = (
            [(tuple(map(int, port.shape or ())), dtypes.to_numpy(port.dtype)) for port in ports]
            for ports in (program.inputs, program.outputs)
        )
        self._idle: list[Context] = []

    def takes(self, values: Sequence[object]) -> bool:
        """Whether these are arrays that `run` can use as they are. It is the quick test for the usual case."""
        for x, (shape, dtype) in zip(values, self._inputs):
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _PLAIN != _PLAIN:
                return False
        return True

    def run(self, inputs: Sequence[Array], times: Array | None = None) -> list[Array]:
        """One native call. The inputs have been checked, and are contiguous."""
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        except MemoryError as error:
            raise ExecutionError(f"out of memory for the model's outputs: {error}") from None
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        bases = context.bases
        for position, array in enumerate((*inputs, *outputs), abi.FIRST_PORT):
            bases[position] = address(array)
        failed = context.run(flush_denormals=True, times=times)
        self._idle.append(context)
        if failed is not None:
            step = self.program.steps[failed]
            nodes = f" (nodes {', '.join(map(repr, step.sources))})" if step.sources else ""
            raise ExecutionError(f"an index is out of range in {step.name}{nodes}")
        return outputs

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        """Run once, and return the seconds that each step took."""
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
