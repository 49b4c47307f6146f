"""Values with Python's operators, so that a formula reads as one, and pairs of them for twice the precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tilewright.targets.llvm_ir import arithmetic
from tilewright.targets.llvm_ir.assembler import Assembler, Operand, Value, literal

FRACTION_BITS, BIAS = 52, 1023  # Of a float64.


def _operator(op: str, *, swap: bool = False) -> Callable[[Number, Number | float], Number]:
    def method(self: Number, other: Number | float) -> Number:
        return self.like(other).apply(op, self) if swap else self.apply(op, other)

    return method


@dataclass(frozen=True)
class Number:
    """A float64, an int64 or a bool. Each operator writes one operation, and rounds once."""

    asm: Assembler
    value: Value

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __floordiv__, __mod__ = _operator("div"), _operator("floordiv"), _operator("floormod")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __and__, __or__ = _operator("bit_and"), _operator("bit_or")
    __lt__, __gt__, equals = _operator("lt"), _operator("lt", swap=True), _operator("eq")

    def __neg__(self) -> Number:
        return self.apply("neg")

    def __abs__(self) -> Number:
        return self.apply("abs")

    def __invert__(self) -> Number:
        return self.apply("not")

    def like(self, other: Number | float) -> Number:
        return other if isinstance(other, Number) else Number(self.asm, literal(other, self.value.dtype))

    def apply(self, op: str, *others: Number | float) -> Number:
        args = [self.value, *[self.like(other).value for other in others]]
        return Number(self.asm, arithmetic.apply(self.asm, op, args, self.value.dtype))

    def cast(self, dtype: str) -> Number:
        return Number(self.asm, arithmetic.cast(self.asm, self.value, dtype))

    def view(self, dtype: str) -> Number:
        return Number(self.asm, self.asm.convert("bitcast", self.value, dtype))

    def fma(self, factor: Number | float, addend: Number | float) -> Number:
        return Number(self.asm, self.asm.intrinsic("fma", self.value, _operand(factor), _operand(addend)))


def _operand(number: Number | float) -> Operand:
    return number.value if isinstance(number, Number) else number


def where(condition: Number, then: Number | float, otherwise: Number | float) -> Number:
    return Number(condition.asm, condition.asm.select(condition.value, _operand(then), _operand(otherwise)))


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def two_to_the(exponent: Number) -> Number:
    """For an exponent that a normal float can have."""
    return (exponent + BIAS << FRACTION_BITS).view("float64")


def decompose(size: Number) -> tuple[Number, Number]:
    """The integers m < 2**53 and e for which size = m * 2**e."""
    bits = size.view("int64")
    field = (bits >> FRACTION_BITS).apply("max", 1)
    return bits - (field - 1 << FRACTION_BITS), field - (BIAS + FRACTION_BITS)


def parts(constant: Fraction, count: int = 2) -> list[float]:
    """Ever smaller floats whose sum is the constant."""
    return [float(constant), *parts(constant - Fraction(float(constant)), count - 1)] if count else []


@dataclass(frozen=True)
class Pair:
    """The sum of a finite float and a much smaller one, which has about 100 bits."""

    high: Number
    low: Number

    @staticmethod
    def sum(a: Number, b: Number | float) -> Pair:
        """Exact."""
        total = a + b
        share = total - a
        return Pair(total, (a - (total - share)) + (b - share))

    @staticmethod
    def product(a: Number, b: Number | float) -> Pair:
        """Exact."""
        rounded = a * b
        return Pair(rounded, a.fma(b, -rounded))

    def constant(self, number: Fraction) -> Pair:
        return Pair(*map(self.high.like, parts(number)))

    def __add__(self, other: Pair | Number | float) -> Pair:
        total = Pair.sum(self.high, other.high if isinstance(other, Pair) else other)
        return Pair.sum(total.high, total.low + (self.low + other.low if isinstance(other, Pair) else self.low))

    def __mul__(self, other: Pair | Number) -> Pair:
        high = other.high if isinstance(other, Pair) else other
        product = Pair.product(self.high, high)
        low = self.low.fma(high, product.low)
        return Pair(product.high, self.high.fma(other.low, low) if isinstance(other, Pair) else low)

    def __truediv__(self, other: Pair) -> Pair:
        quotient = self.high / other.high
        left = (-quotient).fma(other.low, (-quotient).fma(other.high, self.high) + self.low)
        return Pair(quotient, left / other.high)

    def rounded(self) -> Number:
        return self.high + self.low
