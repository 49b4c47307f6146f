"""Bytecode for the sizes of a call: its dimensions, and the formulas and guards on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.runtime import abi
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import MAX_SIZE, MAX_VALUE, Dimension
from tilewright.runtime.vm.bytecode import OVERFLOW, ZERO, Assembler, Cause, Op, Register, base

OPERATIONS = {"+": Op.ADD, "*": Op.MULTIPLY, "//": Op.DIVIDE, "%": Op.MODULO, "min": Op.MIN, "max": Op.MAX}


def load_width(dtype: str) -> int:
    """As `Op.LOAD` takes it."""
    return dtypes.itemsize(dtype) * (-1 if dtypes.to_numpy(dtype).kind == "i" else 1)


class Sizes:
    def __init__(self, asm: Assembler, program: Program) -> None:
        self._asm, self._inputs, self._sizing = asm, program.inputs, program.sizing
        self.given, self.derived = program.split_dimensions()
        self.dimensions = {each.name: each for each in (*self.given, *self.derived)}
        self.registers = {name: asm.register() for name in self.dimensions}  # The host writes those that it gives.
        self._first_variable, self._varying = (
            program.first_variable,
            program.sizing.varying if program.sizing else set(),
        )
        self._values = {0: ZERO}  # Of the formulas that have been evaluated.

    def value(self, formula: int) -> Register:
        """One that reads variables is evaluated here, unless it has been since they last changed."""
        pending = [formula]
        while pending:
            if (position := pending.pop()) in self._values:
                continue
            assert self._sizing is not None
            op, left, right = self._sizing.formulas[position]
            if op == "number":
                self._values[position] = self._asm.constant(left)
            elif op == "dimension":
                self._values[position] = self.registers[self._sizing.dimensions[left].name]
            elif op == "variable":
                self._values[position] = base(self._first_variable + left)
            elif left in self._values and right in self._values:
                self._values[position] = self._asm.compute(OPERATIONS[op], self._values[left], self._values[right])
            else:
                pending += position, left, right
        return self._values[formula]

    def forget(self) -> None:
        """A variable has changed, or control can come here by another way."""
        self._values = {formula: held for formula, held in self._values.items() if formula not in self._varying}

    def shape(self, port: Port) -> list[Register]:
        """Of an input."""
        return [self.registers[dim] if isinstance(dim, str) else self._asm.constant(dim) for dim in port.shape or ()]

    def nbytes(self, port: Port, shape: Sequence[Register]) -> Register:
        return self._asm.product([*shape, self._asm.constant(dtypes.itemsize(port.dtype))])

    def spelled(self, link: str, names: Iterable[str]) -> list[str | Register]:
        """For a message: the link, and then each dimension with its size."""
        pairs = [(f"{' and' if n else link} {name} is ", self.registers[name]) for n, name in enumerate(names)]
        return [piece for pair in pairs for piece in pair]

    def check_range(self, dimension: Dimension, size: Register, prefix: str = "", cause: Cause = Cause.SIZE) -> None:
        asm, least, most = self._asm, dimension.least, dimension.most
        message = f"{prefix}the dimension {dimension.name} is ", size, f", outside its range of {least} to {most}"
        asm.require_order(asm.constant(least), size, Cause.SIZE, *message)
        asm.require_order(size, asm.constant(most), cause, *message)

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
            count, width = asm.product(self.shape(port)), load_width(port.dtype)
            asm.require_order(
                asm.constant(number + 1), count, Cause.SIZE, f"{reads}, but that input has no such element"
            )
            asm.require_order(asm.constant(1), data, Cause.MISUSE, f"{reads}, but the pointer to that input is null")
            size = asm.load(data, number * abs(width), width)
            asm.emit(Op.MOVE, self.registers[dimension.name], size)
            with asm.if_less(asm.constant(-1), size):  # A guard refuses a negative one, in its own words.
                # One that is too large for a size may mean something to the model, as the end of a slice does.
                self.check_range(dimension, size, cause=Cause.GUARD if dimension.most == MAX_SIZE else Cause.SIZE)

    def evaluate(self) -> None:
        """All formulas that read no variable, and the guards."""
        asm, sizing = self._asm, self._sizing
        asm.emit(Op.SET, OVERFLOW, 0)
        if sizing is None:
            return
        names = [dimension.name for dimension in sizing.dimensions]
        if any(op == "number" and abs(n) > MAX_VALUE for op, n, _ in sizing.formulas):
            asm.emit(Op.SET, OVERFLOW, 1)
        for formula in range(len(sizing.formulas)):
            if formula not in self._varying:
                self.value(formula)
        self.check_overflow(names)
        for formula, text, about in sizing.guards:
            sizes = self.spelled(", but", [names[n] for n in about])
            asm.require_order(ZERO, self.value(formula), Cause.GUARD, text, *sizes)
