"""A program that is linked into this process and ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError, TilewrightError
from tilewright.runtime import abi
from tilewright.runtime.cuda.queueing import TensorCalls
from tilewright.runtime.cuda.segments import GraphSegment
from tilewright.runtime.device import HOST, AnyArray, DeviceArray, Memory, Placement, Stop
from tilewright.runtime.memory import address
from tilewright.runtime.program import Program
from tilewright.runtime.tensors import from_tensor
from tilewright.runtime.vm.bytecode import BASES
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.translation import Translation

_FIRST_PORT = BASES + abi.FIRST_PORT
_PLAIN = 0x101  # NumPy's flags for C order and for alignment.


def are_plain(values: Sequence[object], types: Iterable[tuple[object, object]]) -> bool:
    for x, (shape, dtype) in zip(values, types):
        if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _PLAIN != _PLAIN:
            return False
    return True


class Executable:
    """With fixed shapes on the CPU, a call is one native call."""

    def __init__(self, program: Program, threads: int) -> None:
        program.machine.check_host()
        self.program, self._translation = program, Translation(program)
        self.kernels = Kernels(program.steps, program.kernels, program.device, program.support, threads, program.flow)
        self._code = Code(self._translation.asm.finish(), self.kernels)
        self._inputs, self._outputs = (
            [(cast(tuple[int, ...], port.shape), dtypes.to_numpy(port.dtype)) for port in ports]
            for ports in (program.inputs, program.outputs)
        )
        self._ports_at = slice(_FIRST_PORT, _FIRST_PORT + len(self._inputs) + len(self._outputs))
        self._idle: list[Frame] = []
        self._weights: Memory | None = None
        self._tensor_calls: TensorCalls | None = None
        if device := self.kernels.device:
            self._weights = Memory(device, program.weights.nbytes)
            device.upload(self._weights.address, program.weights)

    def try_run(self, values: Sequence[Any]) -> list[Array] | None:
        """`run` for the usual case, in as few steps of Python's as can be. None unless the arrays fit as they are."""
        if not (self._idle and self._weights is None and are_plain(values, self._inputs)):
            return None
        try:
            outputs, frame = list(starmap(np.empty, self._outputs)), self._idle.pop()
        except (MemoryError, IndexError):
            return None
        frame.registers[self._ports_at] = [*map(id, values), *map(id, outputs)]
        if stop := frame.run("run_arrays"):
            raise self._failure(stop, values)
        self._idle.append(frame)
        return outputs

    def allow_queueing(self) -> None:
        """After a run on PyTorch's GPU tensors, which has set up all that later ones need."""
        if isinstance(segment := self.kernels.segments.get(0), GraphSegment) and not self.program.sizing:
            self._tensor_calls = self._tensor_calls or TensorCalls(self.program, segment)

    def try_queue(self, values: Sequence[Any]) -> list[Any] | None:
        """As `try_run`, for such tensors. The work may still be running when this returns."""
        if self._tensor_calls is None:
            return None
        with self.kernels.turn:
            result = self._tensor_calls.queue(values)
        if isinstance(result, Stop):
            raise self._failure(result, [from_tensor(x.cpu()) for x in values])
        return result

    def new_frame(self) -> Frame:
        return Frame(self._code, self._weights.address if self._weights else address(self.program.weights))

    def run(self, inputs: Sequence[AnyArray], times: Array | None = None, to: Placement = HOST) -> list[Any]:
        """The inputs have been checked, and are contiguous."""
        outputs = [to.new(shape, dtype, self.kernels.device) for shape, dtype in self._outputs]
        self.run_into(inputs, outputs, times, to)
        return outputs

    def run_into(
        self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], times: Array | None = None, to: Placement = HOST
    ) -> None:
        with self.kernels.turn, to.running(self.program, self.kernels.segments.values()):
            frame = self._take_frame()
            try:
                frame.bind([*inputs, *outputs])
                self._run_steps(frame, inputs, times)
            finally:
                self._idle.append(frame)

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        """Run once, and return the seconds that each step took. One that these sizes do not need takes none."""
        self.run(inputs, times := np.zeros(len(self.program.steps), np.int64))
        return times * 1e-9

    def _take_frame(self) -> Frame:
        try:
            return self._idle.pop()
        except IndexError:
            frame = self.new_frame()
        if not self.program.sizing:
            frame.perform("size")
        return frame

    def _run_steps(self, frame: Frame, inputs: Sequence[AnyArray], times: Array | None) -> None:
        frame.time_into(times)
        try:
            if stop := frame.run():
                raise self._failure(stop, inputs)
        finally:
            frame.time_into(None)

    def _failure(self, stop: Stop, inputs: Sequence[AnyArray]) -> TilewrightError:
        step, arrays = self.program.steps[stop.step], (x.numpy() if isinstance(x, DeviceArray) else x for x in inputs)
        named = {port.name: array for port, array in zip(self.program.inputs, arrays)}
        return (InputError if step.failure else ExecutionError)(self.program.explain(step, stop.stray, named))
