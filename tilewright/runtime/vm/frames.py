"""Running bytecode from Python."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError
from tilewright.runtime import abi
from tilewright.runtime.device import AnyArray, DeviceArray, Stop
from tilewright.runtime.failures import Stray
from tilewright.runtime.memory import address, view
from tilewright.runtime.sizing import UnmetRequirement
from tilewright.runtime.vm import bytecode
from tilewright.runtime.vm.bytecode import ASKED, BASES, CLOCK, FOR_DEVICE, STEP, STEP_FAILED, Bytecode, Cause, Op
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.native import ThreadPool, shared_pool

_ERRORS = {Cause.SIZE: InputError, Cause.GUARD: UnmetRequirement}

_Registers: TypeAlias = "ctypes.Array[ctypes.c_int64]"


class Code:
    """Bytecode, linked to the interpreter and to its kernels."""

    def __init__(self, bytecode: Bytecode, kernels: Kernels) -> None:
        self.bytecode, self.kernels, self._start = bytecode, kernels, address(bytecode.words)
        self.table = np.array([kernels.library[symbol] for symbol in bytecode.kernels], np.int64)
        self.routines = {name: ctypes.c_void_p(self._start + 8 * word) for name, word in bytecode.routines.items()}

    def finish(self, registers: _Registers, result: int) -> int | Stop:
        """A routine that has returned `result`. While that asks for the device, call the device and go on.

        The interpreter could call back, but neither an exception nor Ctrl-C can pass through native code.
        """
        while result == FOR_DEVICE:
            at = (registers[ASKED] - self._start) // 8
            op, a, b, c = self.bytecode.words[at : at + 4].tolist()
            end = at + 4 + 3 * c * (-op == Op.LAUNCH)
            arguments = self.bytecode.words[at + 4 : end]
            if -op != Op.PAUSE and (stop := self._call_device(registers, Op(-op), a, b, c, arguments)):
                return stop
            result = self.kernels.support.interpret(registers, ctypes.c_void_p(self._start + 8 * end))
        return result

    def _call_device(self, registers: _Registers, op: Op, a: int, b: int, c: int, arguments: Array) -> Stop | None:
        device, segments = self.kernels.device, self.kernels.segments
        assert device is not None
        match op:
            case Op.ALLOCATE:
                registers[a] = device.allocate(registers[b])
                device.upload(registers[a], np.zeros(0 if c else registers[b], np.uint8))
            case Op.RELEASE if registers[a]:
                device.release(registers[a])
            case Op.COPY if registers[c]:
                device.copy(registers[a], registers[b], registers[c])
            case Op.LAUNCH:
                values = [registers[x] + offset + registers[y] for x, offset, y in arguments.reshape(-1, 3).tolist()]
                segments[b].launch(list(zip(values[: 2 * a : 2], values[1::2])), values[2 * a :])
            case Op.WAIT:
                if stop := segments[b].wait():
                    return stop._replace(step=b + stop.step)
                if registers[CLOCK] and (seconds := segments[b].time(each_step=True)):
                    times = view(registers[CLOCK] + 8 * b, 8 * len(seconds)).view(np.int64)
                    times += np.ceil(np.multiply(seconds, 1e9)).astype(np.int64)
        return None

    def release(self, registers: _Registers) -> None:
        self.finish(registers, self.kernels.support.interpret(registers, self.routines["release"]))


class Frame:
    """All that one call writes to. A call has a frame to itself, and calls that overlap have one each."""

    def __init__(self, code: Code, weights: int = 0) -> None:
        support, self._threads = code.kernels.support, code.kernels.threads
        self._code, self._interpret, self._routines = code, support.interpret, code.routines
        self._pool: ThreadPool | None = None
        registers = self.registers = (ctypes.c_int64 * code.bytecode.registers)()
        registers[abi.PARALLEL_FOR], registers[BASES + abi.WEIGHTS] = support.parallel_for, weights
        registers[bytecode.FRAME], registers[bytecode.KERNELS] = ctypes.addressof(registers), address(code.table)
        registers[bytecode.THREADS] = self._threads
        self.perform("start")
        # Once Python is exiting the memory is left to the system, since a daemon thread may still be in a model.
        weakref.finalize(self, code.release, registers).atexit = False

    def bind(self, arrays: Sequence[AnyArray | int], first_port: int = 0) -> None:
        """Arrays are contiguous. A number is the address of one on the host."""
        registers, is_lent = self.registers, self._code.bytecode.is_lent
        for port, x in enumerate(arrays, first_port):
            start = x if isinstance(x, int) else x.address if isinstance(x, DeviceArray) else address(x)
            registers[BASES + abi.FIRST_PORT + port] = start
            if is_lent:  # The pointer of an empty tensor may be null, which no kernel may be given.
                registers[is_lent[port]] = isinstance(x, DeviceArray) and x.nbytes > 0

    def perform(self, routine: str) -> None:
        """One that runs no step which can fail."""
        if result := self._interpret(self.registers, self._routines[routine]):
            self._finish(result)

    def run(self, routine: str = "run") -> Stop | None:
        """Returns the step that failed, if one did."""
        if self._threads > 1 and (self._pool is None or self._pool.pid != os.getpid()):
            self._pool = shared_pool(self._code.kernels.support, self._threads)
            self.registers[abi.POOL] = self._pool.address
        result = self._interpret(self.registers, self._routines[routine])
        return self._finish(result) if result else None

    def time_into(self, nanoseconds: Array | None) -> None:
        """From now on, each step that runs adds its time to its element. The caller keeps the array alive."""
        self.registers[CLOCK] = 0 if nanoseconds is None else address(nanoseconds)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between the host and the frame's own memory."""
        if nbytes:
            (device.copy if (device := self._code.kernels.device) else ctypes.memmove)(target, source, nbytes)

    def _finish(self, first_result: int) -> Stop | None:
        registers = self.registers
        if isinstance(result := self._code.finish(registers, first_result), Stop) or not result:
            return result or None
        if result == STEP_FAILED:
            return Stop(registers[STEP], Stray.of(view(registers[abi.SCRATCH], abi.REPORT_BYTES)))
        cause, message = self._code.bytecode.faults[result - 1]
        text = "".join(piece if isinstance(piece, str) else str(registers[piece]) for piece in message)
        raise _ERRORS.get(cause, ExecutionError)(text)
