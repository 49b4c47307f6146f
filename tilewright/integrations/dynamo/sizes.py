"""Dynamic shapes: where Dynamo has left sizes open, which calls a trace for them serves, and their values in a call.

Our trace has symbols and guards of its own, since it is made after Dynamo has finished with its.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, has_free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.dimensions import ASSUMED_LEAST
from tilewright.runtime.sizing import MAX_SIZE

Size = int | str  # A number, or a formula in Python.


class OpenSizes:
    """An integer argument that is no tensor's size travels as the width of an empty tensor, its *carrier*."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        examples: list[Any] = [node.meta.get("example_value") for node in placeholders]
        self.places: dict[Any, list[tuple[int, int]]] = {}  # The arguments and axes that have each size.
        for n, x in enumerate(examples):
            shape: Any = x.shape if torch.is_tensor(x) else ()
            for axis, size in enumerate(shape):
                if _is_open(size):
                    self.places.setdefault(size.node.expr, []).append((n, axis))
        self.integers = {n: x.node.expr for n, x in enumerate(examples) if _is_open(x)}
        self.carried = [n for n, size in self.integers.items() if size not in self.places and placeholders[n].users]
        for n in self.carried:
            self.places.setdefault(self.integers[n], []).append((n, 1))

    def with_carriers(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """None unless every size is one that PyTorch can trace as a symbol."""
        firsts = [places[0] for places in self.places.values()]
        sizes = [arguments[n] if n in self.integers else arguments[n].shape[axis] for n, axis in firsts]
        if not sizes or min(sizes) < ASSUMED_LEAST or max(sizes) > MAX_SIZE:
            return None
        arguments = list(arguments)
        for n in self.carried:
            arguments[n] = torch.empty((0, arguments[n]), dtype=torch.uint8, device="cpu")
        return arguments

    def dynamic_shapes(self, positions: Sequence[int]) -> Any:
        """For `torch.export`, of a function that takes the arguments at these positions as `*tensors`."""
        axes: dict[int, dict[int, Any]] = {n: {} for n in positions}
        for places in self.places.values():
            for n, axis in places:
                axes[n][axis] = torch.export.Dim.AUTO
        return (tuple(axes.values()),)

    def traced_integers(self, tensors: Mapping[int, Any]) -> dict[int, Any]:
        """It also tells the trace which sizes Dynamo knows to be equal."""
        sizes = {size: [tensors[n].shape[axis] for n, axis in places] for size, places in self.places.items()}
        for first, *others in sizes.values():
            for other in others:
                torch._check(other == first)  # type: ignore[no-untyped-call, unused-ignore]
        return {n: sizes[size][0] for n, size in self.integers.items() if size in sizes}


class Values(dict[Size, int]):
    """The sizes in one call. A formula is evaluated when it is first looked up."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._symbols = symbols

    def __missing__(self, size: Size) -> int:
        self[size] = size if isinstance(size, int) else int(eval(_compiled(size), SYMPY_INTERP, self._symbols))
        return self[size]


class Guards:
    """What a trace has assumed of the sizes and strides of its inputs."""

    def __init__(self, examples: Mapping[int, Any]) -> None:
        """`examples` are the traced tensors that may vary, by their positions among the arguments."""
        self._positions, numbers = list(examples), _numbers(examples.values())
        if not (symbolic := {n: x for n, x in enumerate(numbers) if _is_open(x)}):
            raise UnsupportedError("tracing has fixed all its sizes")
        # Formulas that were noted before decomposing may name symbols that it has since replaced.
        names = ((n, x.node._expr) for n, x in enumerate(numbers) if isinstance(x, torch.SymInt))
        self._symbols = {str(x): n for n, x in names if x.is_Symbol}
        self._symbols |= {str(x.node.expr): n for n, x in symbolic.items() if x.node.expr.is_Symbol}
        if {str(each) for x in symbolic.values() for each in x.node.expr.free_symbols} - self._symbols.keys():
            raise UnsupportedError("one of its sizes stands only in formulas")
        self._environment = next(iter(symbolic.values())).node.shape_env
        self._code = _compiled(self._environment.produce_guards_expression(numbers, ignore_static=False) or "True")

    def values(self, arguments: Sequence[Any]) -> Values | None:
        """None if the trace does not hold for them."""
        numbers = _numbers(arguments[n] for n in self._positions)
        if not self._environment.evaluate_guards_expression(self._code, numbers):
            return None
        return Values({name: numbers[n] for name, n in self._symbols.items()})


def formula(size: Any) -> Size:
    return str(PythonPrinter().doprint(size.node.expr)) if _is_open(size) else int(size)


def is_known(example: Any) -> bool:
    """Whether the sizes of a traced tensor, or a traced integer, follow from those of the inputs."""
    return not has_free_unbacked_symbols(example)


def _is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _numbers(tensors: Iterable[Any]) -> list[Any]:
    return [number for x in tensors for number in (*x.shape, *x.stride())]


@cache
def _compiled(source: str) -> CodeType:
    """PyTorch has written it in this process, from numbers and its own symbols."""
    return compile(source, "<sizes>", "eval")
