"""The interpreter's instructions, and an assembler for them.

Bytecode is a row of 64-bit words, four to an instruction, with no address in it. It is divided into *routines*, which
the host starts by name. All that they keep lies in a *frame*: a row of 64-bit registers that belongs to one caller.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial, reduce
from typing import NamedTuple, NewType

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.sizing import MAX_VALUE

Register = NewType("Register", int)


class Op(IntEnum):
    """The operands are a, b and c. One in brackets is a register, and any other a number."""

    STOP = 0  # Return a: 0, or the number of a fault.
    SET = auto()  # [a] = b
    MOVE = auto()  # [a] = [b]
    LOAD = auto()  # [a] = the unsigned integer of c bytes at the address [b], or for a negative c the signed one.
    # [a] = [b] op [c]. A result beyond the limit of sizes is clamped, and sets OVERFLOW.
    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # This and the next round down, and give 0 unless [c] is positive.
    MODULO = auto()
    MIN = auto()
    MAX = auto()
    BRANCH = auto()  # If [a] >= [b], go on c words from here.
    NOW = auto()  # [a] = the time in nanoseconds.
    # The rest are the functions of a device. They are the CPU's, or if the number is negated, the program's device's.
    ALLOCATE = auto()  # [a] = the address of [b] bytes, or 0. They are zeros, unless c marks them as working memory.
    RELEASE = auto()  # Give back the [b] bytes at [a], unless that is 0.
    COPY = auto()  # [c] bytes from the address [b] to [a].
    # Start step b with c arguments. For each, three words follow: it is [first] + second + [third].
    # The CPU calls kernel a. Any other device is given the whole segment that starts at that step: a regions, each
    # as an address and its bytes, and then the values of formulas. An export launches the device's entry a instead.
    LAUNCH = auto()
    WAIT = auto()  # For the segment that starts at step b.
    PAUSE = auto()  # Always negated. The host does nothing but go on, and Python can then act on Ctrl-C.


STEP_FAILED = -1  # What the interpreter returns if a kernel fails. STEP then says which.
FOR_DEVICE = -2  # And at an instruction for the program's device, whose address is in ASKED. The host carries it out.

# A frame starts with the context that kernels are given. The host sets the next five registers.
FRAME, KERNELS, THREADS, CLOCK, ARGUMENT = map(Register, range(abi.CONTEXT_FIELDS, abi.CONTEXT_FIELDS + 5))
# Where a call's arguments are gathered; the step that is running, or after the last their number; and see `Op.ADD`.
GATHERED, STEP, OVERFLOW, ASKED = map(Register, range(ARGUMENT + 1, ARGUMENT + 5))
BASES = 16  # The first of the bases, as `abi` numbers them.
ZERO = Register(BASES + abi.NOTHING)


def base(number: int) -> Register:
    return Register(BASES + number)


class Cause(Enum):
    MISUSE = auto()
    SIZE = auto()
    GUARD = auto()
    UNPREPARED = auto()
    MEMORY = auto()


class Fault(NamedTuple):
    """Why a routine refuses to go on. The message is pieces of text, and registers whose values stand between them."""

    cause: Cause
    message: tuple[str | Register, ...]


@dataclass(frozen=True, eq=False)
class Bytecode:
    words: Array
    routines: Mapping[str, int]  # The first word of each. "start" must run first, and once.
    registers: int
    kernels: tuple[str, ...]  # The symbols whose addresses the table at KERNELS has.
    faults: tuple[Fault, ...]  # The first has the number 1.
    is_lent: Sequence[Register]  # With a device, the host sets each port's to say that its base is on that already.


class Assembler:
    def __init__(self, ports: int, further_bases: int = 0, *, has_device: bool = False) -> None:
        """With a device, all memory is the device's."""
        self._words: list[int] = []
        self._routines: dict[str, int] = {}
        self._registers, self._most_arguments = BASES + abi.FIRST_PORT + ports + further_bases, 0
        self._constants = {0: ZERO}
        self._addresses: dict[Register, Register] = {}
        self._kernels: dict[str, int] = {}
        self._faults: list[Fault] = []
        self.has_device, self.is_lent = has_device, [self.register() for _ in range(ports) if has_device]

    def register(self) -> Register:
        """One that starts as 0. Those that are asked for in a row lie in a row."""
        self._registers += 1
        return Register(self._registers - 1)

    def constant(self, value: int) -> Register:
        """One beyond the limit of sizes is clamped, as a result is."""
        if (value := max(min(value, MAX_VALUE), -MAX_VALUE)) not in self._constants:
            self._constants[value] = self.register()
        return self._constants[value]

    def hold_address(self, holder: Register, held: Register) -> None:
        """From the start, one register has the address of another."""
        self._addresses[holder] = held

    def emit(self, op: Op, a: int = 0, b: int = 0, c: int = 0) -> None:
        self._words += op, a, b, c

    def ask(self, op: Op, a: int = 0, b: int = 0, c: int = 0) -> None:
        """Of the program's device, or of the CPU if it has no other."""
        self._words += -op if self.has_device else op, a, b, c

    def compute(self, op: Op, left: Register, right: Register) -> Register:
        self.emit(op, result := self.register(), left, right)
        return result

    def product(self, factors: Sequence[Register]) -> Register:
        return reduce(partial(self.compute, Op.MULTIPLY), factors or [self.constant(1)])

    def load(self, address: Register, offset: int, width: int = -8) -> Register:
        self.emit(Op.LOAD, result := self.register(), self.compute(Op.ADD, address, self.constant(offset)), width)
        return result

    def launch(
        self, kernel: str | None, step: int, arguments: Sequence[tuple[Register, int, Register]], detail: int = 0
    ) -> None:
        """A kernel of the CPU's, or with None work of the device's. `detail` is then the operand a."""
        if kernel is None:
            self.ask(Op.LAUNCH, detail, step, len(arguments))
        else:
            self.emit(Op.LAUNCH, self._kernels.setdefault(kernel, len(self._kernels)), step, len(arguments))
        self._words += [word for argument in arguments for word in argument]
        self._most_arguments = max(self._most_arguments, len(arguments))

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Inside, memory is the CPU's."""
        had_device, self.has_device = self.has_device, False
        yield
        self.has_device = had_device

    @contextmanager
    def routine(self, name: str) -> Iterator[None]:
        self.begin(name)
        yield
        self.emit(Op.STOP)

    def begin(self, name: str) -> None:
        self._routines[name] = len(self._words)

    @contextmanager
    def if_less(self, left: Register, right: Register) -> Iterator[None]:
        start = len(self._words)
        self.emit(Op.BRANCH, left, right)
        yield
        self._words[start + 3] = len(self._words) - start

    @property
    def here(self) -> int:
        return len(self._words)

    def jump_back(self, word: int) -> None:
        self.emit(Op.BRANCH, ZERO, ZERO, word - self.here)

    def pause(self) -> None:
        self._words += -Op.PAUSE, 0, 0, 0

    def require_order(self, low: Register, high: Register, cause: Cause, *message: str | Register) -> None:
        """Stop with a fault unless `low <= high`."""
        self._faults.append(Fault(cause, message))
        self._words += Op.BRANCH, high, low, 8, Op.STOP, len(self._faults), 0, 0

    def require_equal(self, left: Register, right: Register, cause: Cause, *message: str | Register) -> None:
        self.require_order(left, right, cause, *message)
        self._words += Op.BRANCH, left, right, 8, Op.STOP, len(self._faults), 0, 0

    def finish(self) -> Bytecode:
        self.hold_address(GATHERED, self.register())
        self._registers += self._most_arguments
        distances = {holder: self.constant(8 * held) for holder, held in self._addresses.items()}
        with self.routine("start"):
            for value, register in self._constants.items():
                self.emit(Op.SET, register, value)
            for holder, distance in distances.items():
                self.emit(Op.ADD, holder, FRAME, distance)
        words = np.array(self._words, np.int64)
        return Bytecode(words, self._routines, self._registers, tuple(self._kernels), tuple(self._faults), self.is_lent)
