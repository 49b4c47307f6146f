"""The dynamic dimensions of a program's inputs: their names, and the sizes that the export allows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]

from tilewright.errors import InputError
from tilewright.frontends.folding import shape_of
from tilewright.frontends.pytorch.expectations import Expected, Symbols
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_SIZE, Dimension

# PyTorch traces as if sizes were at least 2, notes that as their lower limit, and lets 0 and 1 pass all the same.
ASSUMED_LEAST = 2


class Dimensions:
    def __init__(self, inputs: Mapping[str, Expected], ranges: Mapping[Any, Any]) -> None:
        self._inputs = inputs
        self._ranges = {size: (limits.lower, limits.upper) for size, limits in ranges.items()}
        # An exported program forgets what the user called a dimension, so each is named for where it first stands.
        self._names: dict[Any, Any] = {}
        for name, expected in inputs.items():
            for axis, size in enumerate(expected.shape or ()):
                if isinstance(size, sympy.Symbol):
                    self._names.setdefault(size, sympy.Symbol(f"{name}_{axis}"))
        self.is_symbolic = any(not isinstance(size, int) for each in inputs.values() for size in _sizes(each))

    def port(self, name: str, expected: Expected) -> Port:
        return Port(name, tuple(map(self._show, expected.shape or ())), expected.dtype)

    def check(self, values: Sequence[Any]) -> None:
        """Refuse inputs, which are graph values and integers, whose sizes the program was not exported for."""
        symbols = Symbols()
        found: list[tuple[str, Any, Any]] = []
        for (name, expected), value in zip(self._inputs.items(), values):
            symbols.learn(expected, value)
            if isinstance(value, Value):
                places = [f"axis {axis} of input {name!r}" for axis in range(value.type.rank)]
                found += list(zip(places, _sizes(expected), shape_of(value)))
            else:
                found += [(f"input {name!r}", size, value) for size in _sizes(expected)]
        for place, size, actual in found:
            if isinstance(size, int):
                continue
            _solve(size, actual, symbols)
            if not assume(symbols.evaluate(size) == actual):
                raise InputError(f"{place} is {actual}, but the program was exported for {self._show(size)} there")
            least, most = self._limits(size)
            if not (assume(actual <= most) and assume(actual >= least)):
                limit = f"at most {most}" if actual > most else f"at least {least}"
                raise InputError(f"{place} is {actual}, but the program was exported for {limit}")

    @property
    def ranges(self) -> dict[str, Dimension]:
        sizes = {str(self._show(size)): size for each in self._inputs.values() for size in each.shape or ()}
        return {name: Dimension(name, *self._limits(size)) for name, size in sizes.items() if not isinstance(size, int)}

    def _limits(self, size: Any) -> tuple[int, int]:
        least, most = self._ranges.get(size, (0, MAX_SIZE))
        return int(least) if least > ASSUMED_LEAST else 0, int(min(most, MAX_SIZE))

    def _show(self, size: Any) -> int | str:
        return size if isinstance(size, int) else str(size.xreplace(self._names))


def _sizes(expected: Expected) -> tuple[Any, ...]:
    return (expected.number,) * (expected.number is not None) if expected.shape is None else expected.shape


def _solve(size: Any, actual: int, symbols: Symbols) -> None:
    """A derived dimension, such as `2 * n + 1`, may be the only place where its symbol stands."""
    if len(unknown := size.free_symbols - symbols.values.keys()) == 1:
        [symbol] = unknown
        start, second = (symbols.evaluate(size.xreplace({symbol: sympy.Integer(n)})) for n in (0, 1))
        if second != start:
            symbols.values[symbol] = (actual - start) // (second - start)
