"""Parsing what a graph asks of its callers, and keeps between calls: ranges, guards and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.relay_like.control import as_signed
from tilewright.relay_like.dimensions import USUAL_MOST, DynamicShapes, typical_value
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.text.terms import TermParser
from tilewright.relay_like.text.tokens import Label, Line, quote
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_SIZE, Dimension
from tilewright.runtime.state import StateSlot
from tilewright.te.index import Index, Var, as_index


class InterfaceParser:
    """Each method reads the rest of a statement. `symbols` are those that have been declared so far."""

    def __init__(self, symbols: Mapping[Label, Var]) -> None:
        self._symbols = symbols
        self._ports: list[Port] = []
        self._dimensions: dict[Var, Dimension] = {}
        self._guards: dict[Index, str] = {}
        self._forms: dict[Var, Index] = {}
        self._state: list[tuple[Value, str, StateSlot]] = []

    def size(self, line: Line, name: str) -> Var:
        if line.next.text in ("decided", "signed"):
            is_signed, symbol = line.advance() == "signed", Var(name, typical=line.integer("its typical value"))
            return as_signed(symbol) if is_signed else symbol
        if any(each.name == name for each in self._dimensions.values()):
            raise ModelError(f"two dimensions are called {quote(name)}, and callers tell them apart by name")
        least, most = _pair(line, "an end of the range") if line.accept("range") else (0, MAX_SIZE)
        if not least <= most <= MAX_SIZE:
            raise ModelError(f"a range must rise and lie within 0 to 2**31 - 1, not {least} to {most}")
        role = line.take("word", "a role") if line.accept("role") else Dimension.role
        if role not in USUAL_MOST:
            raise ModelError(f"the role {role} is not one of {', '.join(USUAL_MOST)}")
        element = _pair(line, "a position") if line.accept("element") else None
        dimension = Dimension(name, least, most, role, element)
        self._dimensions[symbol := Var(name, typical=typical_value(dimension))] = dimension
        return symbol

    def check_defined(self, symbols: Sequence[Var]) -> None:
        if given := [symbol.name for symbol in symbols if symbol in self._dimensions]:
            raise ModelError(f"{given[0]} is a dimension, and a node can define only a size that is `decided`")

    def input(self, line: Line, value: Value) -> None:
        inner = [as_index(dim) for dim in value.shape]
        outer = line.enclosed("[]", TermParser(line, self._symbols).size) if line.accept("as") else inner
        if len(outer) != len(inner) or any(dim != form for dim, form in zip(outer, inner) if not dim.terms):
            raise ModelError(f"the shape after `as` does not fit {value.type}")
        for dim, form in zip(outer, inner):
            if dim.terms and dim.atom not in self._dimensions:
                raise ModelError(f"{dim} is no dimension that a caller can give; name one after `as`, as in `as [n]`")
            if isinstance(dim.atom, Var) and dim != form:
                self._forms[dim.atom] = form
        shape = tuple(dim.atom.name if isinstance(dim.atom, Var) else dim.const for dim in outer)
        self._ports.append(Port(value.name, shape, value.dtype))

    def guard(self, line: Line) -> None:
        terms = TermParser(line, self._symbols)

        def comparison() -> tuple[Index, Index]:
            left = terms.size()
            if line.accept("<="):
                return terms.size(), left
            line.expect(">=")
            return left, terms.size()

        if len(comparisons := line.enclosed("()", comparison)) != 1:
            raise ModelError("a guard is one comparison, as in `guard (n >= 2)`")
        [(larger, smaller)] = comparisons
        if not (slack := larger - smaller).free <= self._dimensions.keys():
            raise ModelError("a guard is checked before the model runs, so it cannot read a size that values decide")
        has_message = line.next.kind == "string"
        self._guards[slack] = line.string("why") if has_message else f"the model needs that {larger} >= {smaller}"

    def state(self, line: Line, find: Callable[[Label], Value]) -> None:
        value = find(line.value())
        line.expect("=")
        output = line.string("the name of an output")
        axis = line.integer("an axis") if line.accept("axis") else 0
        if axis >= max(value.type.rank, 1):
            raise ModelError(f"{value.type} has no axis {axis}")
        initial = find(line.value()) if line.accept("initial") else None
        if initial and (initial.data is None or initial.type != value.type):
            raise ModelError(f"the initial value of this state must be a constant of {value.type}")
        self._state.append((value, output, StateSlot(initial.data if initial else None, axis=axis)))

    def finish(self, graph: Graph) -> Graph:
        for dimension in self._dimensions.values():
            self._check_given(dimension, graph)
        values, names = tuple(value for value, *_ in self._state), tuple(name for _, name, _ in self._state)
        if graph.inputs[::-1][: len(values)] != values[::-1] or graph.output_names[::-1][: len(names)] != names[::-1]:
            raise ModelError(
                "state must be the last inputs and the last outputs, in the order of the `state` statements"
            )
        dimensions = self._dimensions
        sizes = DynamicShapes(tuple(self._ports), dimensions, self._guards, dimensions, self._forms)
        return replace(graph, sizes=sizes, state=tuple(slot for *_, slot in self._state))

    def _check_given(self, dimension: Dimension, graph: Graph) -> None:
        is_in_a_shape = any(dimension.name in (port.shape or ()) for port in self._ports)
        if is_in_a_shape == bool(dimension.element):
            raise ModelError(f"the size {dimension.name} must be either a dimension or an element of an input")
        if dimension.element:
            position, number = dimension.element
            types = [value.type for value in graph.inputs[position:]]
            if not (types and dtypes.is_integer(types[0].dtype) and number < as_index(types[0].size).hi):
                raise ModelError(f"the size {dimension.name}: input {position} has no integer at position {number}")


def _pair(line: Line, what: str) -> tuple[int, int]:
    numbers = line.enclosed("[]", lambda: line.integer(what))
    if len(numbers) != 2:
        raise ModelError(f"expected two numbers in these brackets, found {len(numbers)}")
    return numbers[0], numbers[1]
