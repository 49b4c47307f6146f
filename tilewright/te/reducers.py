"""Reductions: `sum`, `max`, `min`, `prod`, and the ones that users define."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te import nodes, reducer_laws
from tilewright.te.expr import Axis, Expr, Operand, binary, const, to_node
from tilewright.te.functions import max_value, min_value, to_condition
from tilewright.te.nodes import Combiner, Const, Node, Storage


class Parameter(Storage):
    """A scalar argument of a combiner."""

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.dtype, self.dims = name, dtype, ()


class Reducer:
    """Reduces an expression, or a tuple of them, over axes: `reducer(A[i, k], axis=k)`.

    Called with several scalars and no axis, it combines just those: `te.max(x, 0)`.
    """

    def __init__(self, combine: Callable[..., Any], identity: Callable[..., Any], name: str) -> None:
        self._combine, self._identity, self.name = combine, identity, name
        self._combiners: dict[tuple[tuple[str, ...], bool], Combiner] = {}

    def __repr__(self) -> str:
        return f"the reducer {self.name.removeprefix('custom_')}"

    def __call__(self, expr: Any, *more: Any, axis: Any = None, where: Operand | None = None) -> Any:
        if axis is None and len(more) == 1 and self._names_axes(expr, more[0]):
            axis, more = more[0], ()
        if axis is None and more and where is None:
            return reduce(self._combine, more, Expr(to_node(expr)) if isinstance(more[0], int | float) else expr)
        if axis is None or more:
            raise ExpressionError(f"te.{self.name} takes an expression and axis=, or two or more expressions")
        axes = list(axis) if isinstance(axis, list | tuple) else [axis]
        for position, each in enumerate(axes):
            if not (isinstance(each, Axis) and each.is_reduction):
                raise ExpressionError(f"te.{self.name}: `{each}` is not a reduction axis; make one with te.reduce_axis")
            if each in axes[:position]:
                raise ExpressionError(f"te.{self.name}: the axis {each} is given twice")
        several = isinstance(expr, list | tuple)
        sources = [to_node(each) for each in (expr if several else [expr])]
        conditions = [each.condition for each in axes]
        if where is not None:
            conditions.append(to_condition(where, f"te.{self.name}"))
        results = self._reduce(sources, axes, nodes.all_of(conditions), several)
        return tuple(map(Expr, results)) if several else Expr(results[0])

    def _names_axes(self, expr: Any, argument: Any) -> bool:
        """Whether the second argument of `reducer(expr, argument)` is the axis, and not another scalar."""
        if isinstance(argument, list | tuple):
            return all(isinstance(each, Axis) for each in argument)
        if not (isinstance(argument, Axis) and argument.is_reduction):
            return False
        # `te.max(i - 1, k)` clamps an index, where `te.max(A[i, k], k)` reduces.
        return self.name not in ("max", "min") or bool(to_node(expr).reads)

    def _reduce(self, sources: list[Node], axes: list[Axis], condition: Node, several: bool) -> list[Node]:
        combiner = self._combiner(sources, several)
        sources = [nodes.call("select", condition, *pair) for pair in zip(sources, combiner.identity)]
        if not axes:
            return sources
        variables = [axis.var for axis in axes]
        return [nodes.reduction(combiner, sources, variables, position) for position in range(len(sources))]

    def _combiner(self, sources: Sequence[Node], several: bool) -> Combiner:
        types = tuple(source.dtype for source in sources)
        if (types, several) not in self._combiners:
            left, right = (
                tuple(nodes.load(Parameter(f"{side}{n}", dtype), ()) for n, dtype in enumerate(types)) for side in "xy"
            )
            x, y = (tuple(map(Expr, side)) if several else Expr(side[0]) for side in (left, right))
            results = self._typed(self._combine(x, y), types, "combine function")
            identity = self._typed(self._identity(*types), types, "identity")
            if any(n.free or n.reads - {p.source for p in left + right} for n in results + identity):
                raise ExpressionError(f"reducer {self.name}: it may use only its arguments and constants")
            self._combiners[types, several] = Combiner(self.name, left, right, results, identity)
        return self._combiners[types, several]

    def _typed(self, values: Any, types: Sequence[str], what: str) -> tuple[Node, ...]:
        values = values if isinstance(values, list | tuple) else [values]
        if len(values) != len(types):
            raise ExpressionError(
                f"reducer {self.name}: its {what} gives {len(values)} values for {len(types)} sources"
            )
        return tuple(const(value, dtype).node for value, dtype in zip(values, types))


class _Accumulating(Reducer):
    """Sums and products of 16-bit floats are kept in float32: in float16, 2048 + 1 is 2048."""

    def _reduce(self, sources: list[Node], axes: list[Axis], condition: Node, several: bool) -> list[Node]:
        wide = [nodes.cast(s, "float32") if dtypes.is_float(s.dtype) and "16" in s.dtype else s for s in sources]
        results = super()._reduce(wide, axes, condition, several)
        return [nodes.cast(result, source.dtype) for result, source in zip(results, sources)]


class _Custom(Reducer):
    """A user's promise is tried when the reducer is used, since only then are its dtypes known."""

    def _combiner(self, sources: Sequence[Node], several: bool) -> Combiner:
        varies = any(not isinstance(source, Const) for source in sources)
        constants = tuple(source if varies and isinstance(source, Const) else None for source in sources)
        return reducer_laws.checked(super()._combiner(sources, several), constants)


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Reducer:
    """A reducer from a commutative, associative `fcombine(x, y)` and its `fidentity(*dtypes)`.

    To reduce several values at once, as argmax does, `x` and `y` are tuples and both functions return tuples.
    Where it is used, one that is plainly not associative, or whose identity is wrong, is refused. One that depends
    on the order of its terms, if only in ties, gets no schedule that changes their order.
    """
    # The prefix keeps a user's "sum" apart from ours, about which the compiler knows more.
    return _Custom(fcombine, fidentity, f"custom_{name}")


total = _Accumulating(lambda a, b: binary("add", a, b), lambda dtype: 0, "sum")
product = _Accumulating(lambda a, b: binary("mul", a, b), lambda dtype: 1, "prod")
largest = Reducer(lambda a, b: binary("max", a, b), min_value, "max")
smallest = Reducer(lambda a, b: binary("min", a, b), max_value, "min")

BUILT_IN = frozenset({"sum", "prod", "max", "min"})
