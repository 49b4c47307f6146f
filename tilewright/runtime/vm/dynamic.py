"""Calling a program that has dynamic shapes or state: arrays become sizes, and sizes become arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.arrays import check_shapes, to_native
from tilewright.runtime.device import HOST, AnyArray, DeviceArray, Placement
from tilewright.runtime.memory import address
from tilewright.runtime.program import Program
from tilewright.runtime.state import State
from tilewright.runtime.vm.bytecode import ZERO, Register, base
from tilewright.runtime.vm.executable import Executable, are_plain
from tilewright.runtime.vm.frames import Frame

MAX_REMEMBERED = 128  # Sets of shapes whose sizes are kept.


class DynamicExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program, threads)
        self._ports, self._slots = program.callers_inputs, self._translation.slots
        sizes = self._translation.sizes
        self._given = {each.name: sizes.registers[each.name] for each in sizes.given}
        self._reads_numbers = {each.element[0] for each in sizes.derived if each.element}  # From these inputs.
        self._dtypes = [dtype for _, dtype in self._inputs]
        self._results = [(shape, dtype) for shape, (_, dtype) in zip(self._translation.output_shapes, self._outputs)]
        self._decided = sorted(n for n in program.decided_outputs if n < len(self._results))
        self._planned = [(shape if n not in self._decided else [ZERO], x) for n, (shape, x) in enumerate(self._results)]
        self._met: dict[tuple[object, ...], list[tuple[int, int]]] = {}

    def try_run(self, values: Sequence[Any]) -> list[Array] | None:
        """Only in shapes that have been met, and so are known to be allowed."""
        shapes = tuple([getattr(x, "shape", None) for x in values])
        fit = not self._reads_numbers and are_plain(values, zip(shapes, self._dtypes)) and shapes in self._met
        return self.run(values) if fit else None

    def run(self, inputs: Sequence[Any], times: Array | None = None, to: Placement = HOST) -> list[Any]:
        """If there is state, the inputs end with its value, and the outputs with its next."""
        with self.kernels.turn:
            frame = self._take_frame()
            try:
                if not self._slots.all:
                    return self.advance(frame, inputs, times, to)
                frame.registers[self._slots.is_trial] = 1
                self.adopt(frame, inputs[len(self._ports) :])
                return self.advance(frame, inputs[: len(self._ports)], times) + self.state_in(frame)
            finally:
                self._idle.append(frame)

    def advance(
        self, frame: Frame, inputs: Sequence[AnyArray], times: Array | None = None, to: Placement = HOST
    ) -> list[Any]:
        """One call, on the state that the frame has."""
        if to is HOST:
            return self._advance(frame, inputs, times, to)
        is_read = self._reads_numbers.__contains__
        inputs = [x.numpy() if is_read(n) and isinstance(x, DeviceArray) else x for n, x in enumerate(inputs)]
        with to.running(self.program, self.kernels.segments.values()):
            return self._advance(frame, inputs, times, to)

    def _advance(self, frame: Frame, inputs: Sequence[AnyArray], times: Array | None, to: Placement) -> list[Any]:
        registers, shapes = frame.registers, tuple([array.shape for array in inputs])
        if (sizes := self._met.get(shapes)) is None:
            found = check_shapes(self._ports, {port.name: shape for port, shape in zip(self._ports, shapes)})
            sizes = [(register, found[name]) for name, register in self._given.items()]
        for register, size in sizes:
            registers[register] = size
        frame.bind(inputs)
        frame.perform("size")
        if len(self._met) >= MAX_REMEMBERED:
            self._met.clear()
        self._met[shapes] = sizes
        device = self.kernels.device
        outputs = [to.new([registers[axis] for axis in shape], dtype, device) for shape, dtype in self._planned]
        frame.bind(outputs, len(self._inputs))
        try:
            self._run_steps(frame, inputs, times)
            for n in self._decided:
                shape, dtype = self._results[n]
                outputs[n] = self._copied(frame, base(abi.FIRST_PORT + len(self._inputs) + n), shape, dtype, to)
            if self._slots.all:
                frame.perform("commit")
        except BaseException:  # Also Ctrl-C, which takes effect as the native call returns.
            frame.run("undo")
            raise
        return outputs

    def state_in(self, frame: Frame) -> list[Array]:
        """A copy of it, or nothing until a call has succeeded."""
        slots = self._slots.all if frame.registers[self._slots.started] else ()
        return [self._copied(frame, slot.block.address, slot.shape, dtypes.to_numpy(slot.port.dtype)) for slot in slots]

    def _copied(
        self, frame: Frame, start: Register, shape: Sequence[Register], dtype: np.dtype[Any], to: Placement = HOST
    ) -> Any:
        array = to.new([frame.registers[axis] for axis in shape], dtype, self.kernels.device)
        frame.copy(
            array.address if isinstance(array, DeviceArray) else address(array), frame.registers[start], array.nbytes
        )
        return array

    def adopt(self, frame: Frame, arrays: Sequence[Array]) -> None:
        for slot, array in zip(self._slots.all, arrays):
            for dim, axis, size in zip(slot.port.shape or (), slot.shape, array.shape):
                if isinstance(dim, str):
                    frame.registers[axis] = size
        frame.perform("adopt")
        for slot, array in zip(self._slots.all, map(to_native, arrays)):
            frame.copy(frame.registers[slot.block.address], address(array), array.nbytes)


class FrameState(State):
    """The state of a model that is one program. It lies in a frame, and never passes through Python."""

    _home: tuple[DynamicExecutable, Frame] | None = None

    def call(self, executable: DynamicExecutable, inputs: Sequence[AnyArray], to: Placement = HOST) -> list[Any]:
        with self._turn, executable.kernels.turn:
            self._home = self._home or (executable, executable.new_frame())
            return executable.advance(self._home[1], inputs, None, to)

    def reset(self) -> None:
        with self._turn:
            if self._home:
                self._home[1].perform("reset")

    def values(self) -> list[Array]:
        return self._home[0].state_in(self._home[1]) if self._home else []

    def _take_copy(self, other: State) -> None:
        if isinstance(other, FrameState) and other._home and (values := other.values()):
            self.adopt(other._home[0], values)

    def adopt(self, executable: DynamicExecutable, values: Sequence[Array]) -> None:
        with self._turn:
            self._home = self._home or (executable, executable.new_frame())
            executable.adopt(self._home[1], values)
