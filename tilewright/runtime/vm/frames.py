"""Running bytecode from Python."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError
from tilewright.runtime import abi
from tilewright.runtime.failures import Stray
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address
from tilewright.runtime.sizing import UnmetRequirement
from tilewright.runtime.vm import bytecode
from tilewright.runtime.vm.bytecode import BASES, CLOCK, STEP, STEP_FAILED, Bytecode, Cause, Register
from tilewright.runtime.vm.native import Support, ThreadPool, shared_pool

_ERRORS = {Cause.SIZE: InputError, Cause.GUARD: UnmetRequirement}


class Code:
    """Bytecode, linked to the interpreter and to its kernels."""

    def __init__(self, bytecode: Bytecode, support: Support, library: Library, threads: int) -> None:
        self.bytecode, self.support, self.library, self.threads = bytecode, support, library, threads
        self.kernels = np.array([library[symbol] for symbol in bytecode.kernels], np.int64)
        start = address(bytecode.words)
        self.routines = {name: ctypes.c_void_p(start + 8 * word) for name, word in bytecode.routines.items()}


class Frame:
    """All that one call writes to. A call has a frame to itself, and calls that overlap have one each."""

    def __init__(self, code: Code, weights: int = 0) -> None:
        self._code, self._interpret, self._routines = code, code.support.interpret, code.routines
        self._pool: ThreadPool | None = None
        registers = self.registers = (ctypes.c_int64 * code.bytecode.registers)()
        registers[abi.PARALLEL_FOR], registers[BASES + abi.WEIGHTS] = code.support.parallel_for, weights
        registers[bytecode.FRAME], registers[bytecode.KERNELS] = ctypes.addressof(registers), address(code.kernels)
        registers[bytecode.THREADS] = code.threads
        self.perform("start")
        # Once Python is exiting the memory is left to the system, since a daemon thread may still be in a model.
        weakref.finalize(self, _release, code, registers).atexit = False

    @classmethod
    def sized(cls, code: Code, weights: int = 0) -> Frame:
        """One that is ready to run code whose sizes are fixed."""
        (frame := cls(code, weights)).perform("size")
        return frame

    def bind(self, addresses: Sequence[int], first_port: int = 0) -> None:
        start = BASES + abi.FIRST_PORT + first_port
        self.registers[start : start + len(addresses)] = [*addresses]

    def perform(self, routine: str) -> None:
        """One that runs no step which can fail."""
        if number := self._interpret(self.registers, self._routines[routine]):
            cause, message = self._code.bytecode.faults[number - 1]
            text = "".join(piece if isinstance(piece, str) else str(self.registers[piece]) for piece in message)
            raise _ERRORS.get(cause, ExecutionError)(text)

    def run(self, routine: str = "run") -> int | None:
        """Returns the position of the step that failed, if one did."""
        if (code := self._code).threads > 1 and (self._pool is None or self._pool.pid != os.getpid()):
            self._pool = shared_pool(code.support, code.threads)
            self.registers[abi.POOL] = self._pool.address
        failed = self._interpret(self.registers, self._routines[routine]) == STEP_FAILED
        return self.registers[STEP] if failed else None

    def time_into(self, nanoseconds: Array | None) -> None:
        """From now on, each step that runs writes its time to its element. The caller keeps the array alive."""
        self.registers[CLOCK] = 0 if nanoseconds is None else address(nanoseconds)

    def view(self, start: Register | int, nbytes: int) -> Array:
        """Of the frame's memory, from the address in a register. It is valid until the next routine runs."""
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.registers[start]))

    @property
    def stray(self) -> Stray:
        """What the step that failed has reported, if it is one that does."""
        return Stray.of(self.view(abi.SCRATCH, abi.REPORT_BYTES))


def _release(code: Code, registers: ctypes.Array[ctypes.c_int64]) -> None:
    code.support.interpret(registers, code.routines["release"])
