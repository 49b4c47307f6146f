"""The dtype and shape that PyTorch noted for each node, which turn a converter's slip into an error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]
import torch

from tilewright.errors import ModelError
from tilewright.frontends.pytorch.table import dtype_of
from tilewright.relay_like import Value

NUMBERS = {"bool": (bool, torch.SymBool), "int64": (int, torch.SymInt), "float64": (float, torch.SymFloat)}


@dataclass(frozen=True)
class Expected:
    dtype: str
    shape: tuple[Any, ...] | None  # Integers and sympy expressions. None is a Python number.
    number: Any = None  # The expression for a Python integer.


def expected_of(example: Any) -> Expected | None:
    if isinstance(example, torch.Tensor):
        return Expected(dtype_of(example.dtype), tuple(map(_size, example.shape)))
    kind = next((dtype for dtype, types in NUMBERS.items() if isinstance(example, types)), None)
    return None if kind is None else Expected(kind, None, _size(example) if kind == "int64" else None)


def _size(size: Any) -> Any:
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, sympy.Integer) else expression


class Symbols:
    """The values of size symbols in one import. Each gets its value where it first stands alone."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self._evaluated: dict[Any, int] = {}

    def learn(self, expected: Expected | None, value: Any) -> None:
        if expected is None:
            return
        pairs = zip(expected.shape or (), value.shape) if isinstance(value, Value) else [(expected.number, value)]
        for size, actual in pairs:
            if isinstance(size, sympy.Symbol):
                self.values.setdefault(size, sympy.Integer(actual))

    def evaluate(self, size: Any) -> int | None:
        """None if the size has a symbol whose value is not known."""
        if isinstance(size, int):
            return size
        if size not in self._evaluated:
            if not (result := size.xreplace(self.values)).is_Integer:
                return None
            self._evaluated[size] = int(result)
        return self._evaluated[size]

    def check(self, expected: Expected | None, result: Any) -> None:
        if expected is None or expected.shape is None:
            return self.learn(expected, result)
        if not isinstance(result, Value):
            raise ModelError(f"its converter returned a {type(result).__name__}, and PyTorch gives a tensor")
        self.learn(expected, result)
        sizes = list(map(self.evaluate, expected.shape))
        fits = len(sizes) == result.type.rank and all(n in (None, actual) for n, actual in zip(sizes, result.shape))
        if result.dtype != expected.dtype or not fits:
            dims = ", ".join("?" if n is None else str(n) for n in sizes)
            raise ModelError(f"it converts to {result.type}, but the program has {expected.dtype}[{dims}] there")
