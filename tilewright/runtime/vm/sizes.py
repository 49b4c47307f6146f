"""Bytecode for the sizes of a call: its dimensions, and the formulas and guards on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.runtime import abi
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import MAX_VALUE, Dimension
from tilewright.runtime.vm.bytecode import OVERFLOW, ZERO, Assembler, Cause, Op, Register, base

_OPERATIONS = {"+": Op.ADD, "*": Op.MULTIPLY, "//": Op.DIVIDE, "%": Op.MODULO, "min": Op.MIN, "max": Op.MAX}


class Sizes:
    def __init__(self, asm: Assembler, program: Program) -> None:
        self._asm, self._inputs, self._sizing = asm, program.inputs, program.sizing
        self.given, self.derived = program.split_dimensions()
        self.dimensions = {each.name: each for each in (*self.given, *self.derived)}
        self.registers = {name: asm.register() for name in self.dimensions}  # The host writes those that it gives.
        self.values: list[Register] = []  # Of the formulas, once they are evaluated.

    def shape(self, port: Port) -> list[Register]:
        """Of an input."""
        return [self.registers[dim] if isinstance(dim, str) else self._asm.constant(dim) for dim in port.shape or ()]

    def nbytes(self, port: Port, shape: Sequence[Register]) -> Register:
        return self._asm.product([*shape, self._asm.constant(dtypes.itemsize(port.dtype))])

    def spelled(self, link: str, names: Iterable[str]) -> list[str | Register]:
        """For a message: the link, and then each dimension with its size."""
        pairs = [(f"{' and' if n else link} {name} is ", self.registers[name]) for n, name in enumerate(names)]
        return [piece for pair in pairs for piece in pair]

    def check_range(self, dimension: Dimension, size: Register, prefix: str = "") -> None:
        asm, least, most = self._asm, dimension.least, dimension.most
        message = f"{prefix}the dimension {dimension.name} is ", size, f", outside its range of {least} to {most}"
        asm.require_order(asm.constant(least), size, Cause.SIZE, *message)
        asm.require_order(size, asm.constant(most), Cause.SIZE, *message)

    def check_overflow(self, names: Iterable[str]) -> None:
        """Whatever has been computed since OVERFLOW was cleared."""
        message = "the model's tensors are too large", *self.spelled(" when", names)
        self._asm.require_order(OVERFLOW, ZERO, Cause.SIZE, *message)

    def check_shape(
        self, port: Port, shape: Sequence[Register], known: dict[str, tuple[Register, str]], prefix: str = ""
    ) -> None:
        """That an input can take it. `known` has each dimension that has been met, with where, and gains the others."""
        asm = self._asm
        for axis, (dim, size) in enumerate(zip(port.shape or (), shape)):
            if isinstance(dim, int):
                message = f"{prefix}axis {axis} of input {port.name!r} is ", size, f", but the model takes {dim} there"
                if size != asm.constant(dim):
                    asm.require_equal(size, asm.constant(dim), Cause.SIZE, *message)
                continue
            self.check_range(self.dimensions[dim], size, prefix)
            first, where = known.setdefault(dim, (size, port.name))
            if first != size:
                start = f"{prefix}the dimension {dim} is ", first, f" in input {where!r}, but "
                asm.require_equal(first, size, Cause.SIZE, *start, size, f" in {port.name!r}")

    def read_elements(self) -> None:
        """The dimensions that are numbers in inputs."""
        asm = self._asm
        for dimension in self.derived:
            if dimension.element is None:
                continue
            position, number = dimension.element
            port, data, reads = (
                self._inputs[position],
                base(abi.FIRST_PORT + position),
                f"the model reads {dimension.name}",
            )
            count, width = asm.product(self.shape(port)), dtypes.itemsize(port.dtype)
            asm.require_order(
                asm.constant(number + 1), count, Cause.SIZE, f"{reads}, but that input has no such element"
            )
            asm.require_order(asm.constant(1), data, Cause.MISUSE, f"{reads}, but the pointer to that input is null")
            size = asm.load(data, number * width, -width if dtypes.to_numpy(port.dtype).kind == "i" else width)
            asm.emit(Op.MOVE, self.registers[dimension.name], size)
            with asm.if_less(asm.constant(-1), size):  # A guard refuses a negative one, in its own words.
                self.check_range(dimension, size)

    def evaluate(self) -> None:
        asm, sizing, values = self._asm, self._sizing, self.values
        asm.emit(Op.SET, OVERFLOW, 0)
        if sizing is None:
            values.append(ZERO)
            return
        names = [dimension.name for dimension in sizing.dimensions]
        if any(op == "number" and abs(n) > MAX_VALUE for op, n, _ in sizing.formulas):
            asm.emit(Op.SET, OVERFLOW, 1)
        for op, left, right in sizing.formulas:
            if op == "number":
                values.append(asm.constant(left))
            elif op == "dimension":
                values.append(self.registers[names[left]])
            else:
                values.append(asm.compute(_OPERATIONS[op], values[left], values[right]))
        self.check_overflow(names)
        for formula, text, about in sizing.guards:
            sizes = self.spelled(", but", [names[n] for n in about])
            asm.require_order(ZERO, values[formula], Cause.GUARD, text, *sizes)
