"""From a graph to its text."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.text.container import MAGIC, VERSION, format_block
from tilewright.relay_like.text.numbers import format_elements
from tilewright.relay_like.text.tokens import Label, quote
from tilewright.relay_like.types import TensorType
from tilewright.runtime.sizing import MAX_SIZE, Dimension
from tilewright.te.index import Index, Var, as_index
from tilewright.te.printer import format_index

MAX_INLINE_ELEMENTS = 32


def to_text(graph: Graph, *, elide_constants: bool = False) -> str:
    """The text that `from_text` reads back. With `elide_constants` it omits large constants, and is for people only."""
    return "\n".join([*text_lines(graph, elide_constants=elide_constants), ""])


def text_lines(graph: Graph, *, elide_constants: bool = False) -> Iterator[str]:
    """The text in pieces, each of which a newline follows. Writing them one by one spares holding them all."""
    printer = _Printer(graph, elide_constants)
    yield f"{MAGIC} {VERSION if printer.sizes else 1}"
    yield ""
    yield from map(printer.declaration, printer.symbols)
    yield from printer.guards()
    yield from printer.graph(graph, indent="")
    yield ""
    yield from (format_block(number, array) for number, array in printer.blocks.values())
    yield "end"


class _Scope:
    """The labels of the values of one graph, or of one body."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.labels: dict[Value, str] = {}
        self._numbers = numbers
        self._copies: Counter[str] = Counter()

    def define(self, value: Value, *, keep_name: bool = False) -> str:
        named = value.name or keep_name
        label = Label(value.name, self._copies[value.name]) if named else Label(None, next(self._numbers))
        self._copies[value.name] += 1
        self.labels[value] = label.as_value()
        return self.labels[value]

    def label(self, value: Value) -> str:
        # A broken graph is the one that most needs printing. The parser refuses what this makes of it.
        return self.labels.get(value, "<undefined>")


class _Printer:
    def __init__(self, graph: Graph, elide_constants: bool) -> None:
        self.symbols: dict[Var, str] = {}
        self.blocks: dict[int, tuple[int, Array]] = {}  # By the array's identity: bodies may share a constant.
        self._elide_constants = elide_constants
        self._numbers = itertools.count()
        self.sizes = graph.sizes
        if self.sizes and self.sizes.is_unconstrained and not (graph.state or any(x.is_control for x in graph.nodes)):
            self.sizes = None
        self._decided = {symbol for node in graph.all_nodes() for symbol in node.defines}
        declared = set(self.sizes.dimensions if self.sizes else ())
        copies: Counter[str] = Counter()
        # Symbols are declared in the order of their making, which is what orders the terms of a size.
        for symbol in sorted(declared.union(*(size.free for size in _sizes(graph))), key=lambda var: var.order):
            self.symbols[symbol] = Label(symbol.name, copies[symbol.name]).as_size()
            copies[symbol.name] += 1

    def declaration(self, symbol: Var) -> str:
        text = f"size {self.symbols[symbol]}"
        if symbol in self._decided:
            return f"{text} {'signed' if symbol.lo < 0 else 'decided'} {symbol.typical}"
        if self.sizes and (dimension := self.sizes.dimensions.get(symbol)):
            ends = dimension.least, dimension.most
            text += f" range {self._attribute(ends)}" * (ends != (0, MAX_SIZE))
            text += f" role {dimension.role}" * (dimension.role != Dimension.role)
            text += f" element {self._attribute(dimension.element)}" * bool(dimension.element)
        return text

    def guards(self) -> Iterator[str]:
        for index, message in self.sizes.guards.items() if self.sizes else ():
            yield f"guard ({self._attribute(index)} >= 0) {quote(message)}"

    def graph(self, graph: Graph, indent: str) -> Iterator[str]:
        scope = _Scope(self._numbers)
        for position, value in enumerate(graph.inputs):
            port = "" if indent else self._port(position, value)
            yield f"{indent}input {scope.define(value, keep_name=not indent)}: {self._type(value.type)}{port}"
        for node in graph.nodes:
            yield from self._constants(node.inputs, scope, indent)
            bodies = (node.body,) if node.body else node.regions
            yield indent + self._node(node, scope) + " {" * bool(bodies)
            for position, body in enumerate(bodies, 1):
                yield from self.graph(body, indent + "  ")
                yield indent + "}" + " else {" * (position < len(bodies))
        yield from self._constants(graph.outputs, scope, indent)
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            yield f"{indent}output {quote(name)} = {scope.label(value)}"
        for (taken, given), slot in zip(graph.state_pairs, graph.state):
            value = graph.inputs[taken]
            text = f"state {scope.label(value)} = {quote(graph.output_names[given])}"
            text += f" axis {slot.axis}" * bool(slot.axis)
            if slot.initial is not None:
                initial = Value("", TensorType(slot.initial.shape, value.dtype), slot.initial)
                yield from self._constants((initial,), scope, indent)
                text += f" initial {scope.label(initial)}"
            yield text

    def _port(self, position: int, value: Value) -> str:
        """The shape as the caller sees it, where the graph has a formula in place of a dimension."""
        if self.sizes is None:
            return ""
        symbols = {dimension.name: as_index(symbol) for symbol, dimension in self.sizes.dimensions.items()}
        shape = tuple(symbols[d] if isinstance(d, str) else d for d in self.sizes.ports[position].shape or ())
        return "" if shape == value.shape else f" as {self._attribute(shape)}"

    def _node(self, node: Node, scope: _Scope) -> str:
        arguments = [scope.label(value) for value in node.inputs]
        arguments += [f"{name}={self._attribute(value)}" for name, value in node.attrs.items()]
        results = ", ".join(f"{scope.define(value)}: {self._type(value.type)}" for value in node.outputs)
        sources = " from " + ", ".join(map(quote, node.sources)) if node.sources else ""
        return f"{results}{' = ' * bool(results)}{node.op}({', '.join(arguments)}){sources}"

    def _constants(self, values: tuple[Value, ...], scope: _Scope, indent: str) -> Iterator[str]:
        for value in values:
            if value.data is not None and value not in scope.labels:
                elements = self._elements(value.data, value.dtype)
                yield f"{indent}const {scope.define(value)}: {self._type(value.type)} = {elements}"

    def _elements(self, array: Array, dtype: str) -> str:
        if array.size <= MAX_INLINE_ELEMENTS:
            elements = ", ".join(format_elements(array, dtype))
            return f"[{elements}]" if array.ndim else elements
        if self._elide_constants:
            return "elided"
        return f"data {self.blocks.setdefault(id(array), (len(self.blocks), array))[0]}"

    def _type(self, type_: TensorType) -> str:
        layout = f"{{{type_.layout.axis}:{type_.layout.size}}}" if type_.layout else ""
        return f"{type_.dtype}{self._attribute(type_.shape)}{layout}"

    def _attribute(self, value: Any) -> str:
        match value:
            case tuple():
                return f"[{', '.join(map(self._attribute, value))}]"
            case Index():
                return format_index(value, self.symbols.__getitem__)
            case str():
                return quote(value)
            case float():
                return format_elements(np.array(value), "float64")[0]
        return str(value).lower()


def _sizes(graph: Graph) -> Iterator[Index]:
    """Every symbolic size in a type or an attribute."""
    items: list[Any] = [value.shape for value in graph.inputs]
    for node in graph.nodes:
        items += [*node.attrs.values(), *(value.shape for value in node.outputs)]
        for body in (node.body,) if node.body else node.regions:
            yield from _sizes(body)
    while items:
        item = items.pop()
        if isinstance(item, tuple):
            items += item
        elif isinstance(item, Index):
            yield item
