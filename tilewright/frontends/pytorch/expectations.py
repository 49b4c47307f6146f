"""The dtype and shape that PyTorch noted for each node, which turn a converter's slip into an error."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]
import torch

from tilewright.errors import ModelError
from tilewright.frontends.folding import shape_of
from tilewright.frontends.pytorch.table import Complex, part_dtype
from tilewright.frontends.symbolic.integers import assume, least, most
from tilewright.relay_like import Value

NUMBERS = {"bool": (bool, torch.SymBool), "int64": (int, torch.SymInt), "float64": (float, torch.SymFloat)}
_ON_SYMBOLS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "Max": most, "Min": least}


@dataclass(frozen=True)
class Expected:
    dtype: str
    shape: tuple[Any, ...] | None  # Integers and sympy expressions. None is a Python number.
    number: Any = None  # The expression for a Python integer.
    is_complex: bool = False  # Then the dtype is that of its parts.


def expected_of(example: Any) -> Expected | None:
    if isinstance(example, torch.Tensor):
        return Expected(part_dtype(example.dtype), tuple(map(size_of, example.shape)), is_complex=example.is_complex())
    kind = next((dtype for dtype, types in NUMBERS.items() if isinstance(example, types)), None)
    return None if kind is None else Expected(kind, None, size_of(example) if kind == "int64" else None)


def is_static(example: Any) -> bool:
    """Whether a node's example value is a tensor, and its sizes are plain numbers."""
    return isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)


def size_of(size: Any) -> Any:
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, sympy.Integer) else expression


class Symbols:
    """The values of symbolic integers in one import. Each gets its value where it first stands alone."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self._evaluated: dict[Any, Any] = {}

    def learn(self, expected: Expected | None, value: Any) -> None:
        if expected is None:
            return
        value = value.real if isinstance(value, Complex) else value
        pairs = zip(expected.shape or (), shape_of(value)) if isinstance(value, Value) else [(expected.number, value)]
        for size, actual in pairs:
            if isinstance(size, sympy.Symbol):
                self.values.setdefault(size, actual)

    def evaluate(self, size: Any) -> Any:
        """An integer or a dynamic size. None if it has a symbol whose value is not known, or no such value."""
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if not size.free_symbols <= self.values.keys():
            return None
        if size not in self._evaluated:
            self._evaluated[size] = self._computed(size)
        return self._evaluated[size]

    def _computed(self, size: Any) -> Any:
        if isinstance(size, sympy.Symbol):
            return self.values[size]
        if all(isinstance(self.values[symbol], int) for symbol in size.free_symbols):
            result = size.xreplace({symbol: sympy.Integer(self.values[symbol]) for symbol in size.free_symbols})
            return int(result) if result.is_Integer else None
        operands, function = list(map(self.evaluate, size.args)), _ON_SYMBOLS.get(type(size).__name__)
        return None if function is None or any(x is None for x in operands) else reduce(function, operands)

    def check(self, expected: Expected | None, result: Any) -> None:
        if expected is None or expected.shape is None:
            return self.learn(expected, result)
        if expected.is_complex and isinstance(result, Complex):
            for part in (result.real, result.imag):
                self.check(replace(expected, is_complex=False), part)
            return
        if expected.is_complex or not isinstance(result, Value):
            raise ModelError(f"its converter returned a {type(result).__name__}, and PyTorch gives a tensor")
        self.learn(expected, result)
        sizes = list(map(self.evaluate, expected.shape))
        complaint = f"it converts to {result.type}, but the program has {expected.dtype}"
        complaint += f"[{', '.join('?' if n is None else str(n) for n in sizes)}] there"
        if result.dtype != expected.dtype or len(sizes) != result.type.rank:
            raise ModelError(complaint)
        if not all(n is None or assume(n == actual) for n, actual in zip(sizes, shape_of(result))):
            raise ModelError(complaint)
