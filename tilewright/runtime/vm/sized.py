"""Running a program that has open dimensions or state.

Its table of steps is filled in for the sizes of a call, and is then run like any other: in one native call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError
from tilewright.runtime import abi
from tilewright.runtime.arrays import check_shapes
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.runtime.state import zeros
from tilewright.runtime.vm.executable import Linked, are_plain
from tilewright.runtime.vm.native import Context, Plan, load_support

MAX_REMEMBERED = 128  # Sets of sizes whose tables are kept.
MAX_RESERVED_BYTES = 1 << 30  # For a state that grows. Beyond it, or without a range, the room doubles as it fills.


@dataclass(frozen=True, eq=False)
class _Call:
    """A program, for one set of sizes."""

    plan: Plan
    steps: Array  # Which of the program's steps the plan has.
    values: Array  # Of the formulas.
    outputs: list[tuple[int, ...]]
    memory: tuple[int, ...]


class SizedExecutable(Linked):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        assert program.sizing is not None
        self._sizing, self._threads, steps = program.sizing, threads, program.steps
        self._support = load_support(program.support)
        library = self._library = Library(program.kernels.values(), program.kernels)
        self._plan = Plan([(library[step.kernel], step.arguments) for step in steps])
        # For each word of the table: its step, and the formula that is added to it.
        self._owners = np.repeat(np.arange(len(steps)), [2 + 2 * len(step.arguments) for step in steps])
        self._added = np.array([n for step in steps for added in (0, *step.added) for n in (0, added)], np.intp)
        self._when = np.array([step.when for step in steps], np.intp)
        self._undoes = np.array([-1 if step.undoes is None else step.undoes for step in steps], np.intp)
        self._can_undo = bool((self._undoes >= 0).any())
        self._elements = [dimension.element for dimension in self._sizing.dimensions if dimension.element]
        count, ports = len(program.state), (program.inputs, program.outputs)
        pairs = zip(*[range(len(each) - count, len(each)) for each in ports], program.state)
        self._in_place = {output: position for position, output, slot in pairs if slot.in_place}
        self._dtypes = [dtype for _, dtype in self._inputs]
        self._calls: dict[Any, _Call] = {}
        self._idle: list[tuple[Context, tuple[int, ...]]] = []

    def takes(self, values: Sequence[object]) -> bool:
        """Only in shapes that have been met, and so are known to be allowed."""
        shapes = [getattr(x, "shape", None) for x in values]
        return are_plain(values, zip(shapes, self._dtypes)) and (tuple(shapes),) in self._calls

    def run(self, inputs: Sequence[Array], times: Array | None = None) -> list[Array]:
        call, inputs = self._call(inputs), list(inputs)
        try:
            outputs = [
                self._extended(inputs, self._in_place[n], shape) if n in self._in_place else np.empty(shape, dtype)
                for n, (shape, (_, dtype)) in enumerate(zip(call.outputs, self._outputs))
            ]
        except (MemoryError, ValueError) as error:
            raise ExecutionError(f"out of memory for the model's outputs: {error}") from None
        context, room = self._context(call.memory)
        context.bases[abi.FIRST_PORT : abi.FIRST_PORT + len(inputs) + len(outputs)] = [*map(address, inputs + outputs)]
        if times is None and self._can_undo:
            times = np.zeros(call.plan.count + 1, np.int64)
        try:
            if (failed := context.run(times=times, part=call.plan)) is not None:
                step = self.program.steps[call.steps[failed]]
                raise (InputError if step.failure else ExecutionError)(self._explain(step, context.stray, inputs))
        except BaseException:
            # Ctrl-C takes effect as the native call returns, and then only the clock tells how far that came.
            if times is not None and self._can_undo:
                self._undo(context, call, call.steps[: max(np.count_nonzero(times) - 1, 0)])
            raise
        finally:
            self._idle.append((context, room))
        return outputs

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        """A step that these sizes do not need takes no time."""
        call = self._call(inputs)
        times, seconds = np.zeros(call.plan.count + 1, np.int64), np.zeros(len(self.program.steps))
        self.run(inputs, times)
        seconds[call.steps] = np.diff(times) * 1e-9
        return seconds

    def _call(self, inputs: Sequence[Array]) -> _Call:
        shapes = tuple([array.shape for array in inputs])
        key = shapes, *[inputs[position].flat[n : n + 1].tobytes() for position, n in self._elements]
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= MAX_REMEMBERED:
                self._calls.clear()
            values = self._sizing.evaluate(self._sizes(inputs))
            numbers = np.array(values, np.int64)
            chosen = (numbers[self._when] >= 0) & (self._undoes < 0)
            [steps] = chosen.nonzero()
            outputs = [tuple([values[formula] for formula in shape]) for shape in self._sizing.outputs]
            memory = tuple(values[formula] for formula in self._sizing.memory)
            call = self._calls[key] = _Call(self._filled(chosen, numbers), steps, numbers, outputs, memory)
        return call

    def _sizes(self, inputs: Sequence[Array]) -> list[int]:
        ports = self.program.inputs
        sizes = check_shapes(ports, {port.name: array.shape for port, array in zip(ports, inputs)})
        for dimension in self._sizing.dimensions:
            if dimension.element:
                position, number = dimension.element
                if number >= inputs[position].size:
                    raise InputError(f"the model reads {dimension.name}, but that input has no such element")
                sizes[dimension.name] = int(inputs[position].flat[number])
        return [sizes[dimension.name] for dimension in self._sizing.dimensions]

    def _filled(self, chosen: Array, values: Array) -> Plan:
        words = chosen[self._owners].nonzero()[0]
        return self._plan.with_table(self._plan.table[words] + values[self._added[words]], int(chosen.sum()))

    def _extended(self, inputs: list[Array], position: int, shape: tuple[int, ...]) -> Array:
        """The state in its next shape, on the same memory. It moves only if it has outgrown its room."""
        if (array := inputs[position]).shape == shape:
            return array
        block = array.base if isinstance(array.base, np.ndarray) else array
        start, row_bytes = address(array) - address(block), array.itemsize * int(np.prod(shape[1:]))
        if start + shape[0] * row_bytes <= block.nbytes and array.size:
            return np.ndarray(shape, array.dtype, block, start)
        port = self.program.inputs[position]
        most = next((d.most for d in self._sizing.dimensions if d.name == (port.shape or ())[0]), MAX_SIZE)
        moved = zeros(shape, port.dtype, most if most * row_bytes <= MAX_RESERVED_BYTES else min(2 * shape[0], most))
        moved[: len(array)] = array
        inputs[position] = moved
        return moved

    def _context(self, memory: tuple[int, ...]) -> tuple[Context, tuple[int, ...]]:
        try:
            context, room = self._idle.pop()
        except IndexError:
            room = (0, 0, 0)
        else:
            if all(needed <= held for needed, held in zip(memory, room)):
                return context, room
            del context
        # A quarter to spare keeps sizes that creep upwards from allocating at every call.
        room = tuple(held if needed <= held else needed + needed // 4 for needed, held in zip(memory, room))
        table = len(self.program.inputs) + len(self.program.outputs)
        arena, scratch, thread_scratch = room
        context = Context(
            self._support,
            self._plan,
            ports=table + 1 + self._sizing.measured,
            threads=self._threads,
            arena=arena,
            scratch=scratch,
            thread_scratch=thread_scratch,
        )
        context.bases[abi.WEIGHTS] = address(self.program.weights)
        context.bases[abi.FIRST_PORT + table] = context.bases_address
        return context, room

    def _undo(self, context: Context, call: _Call, finished: Array) -> None:
        context.run(part=self._filled(np.isin(self._undoes, finished), call.values))
