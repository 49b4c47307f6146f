"""Laying a graph's regions end to end, with the runtime's controls (`runtime/flow.py`) between their kernels.

What a region returns is copied to where its node's results lie. So every value still has one place in memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright import dtypes
from tilewright.relay_like.control import NUMBER, bindings, is_counted, row_shapes
from tilewright.relay_like.graph import DEFINE, IF, LOWERED, MEASURE, REFIT, REQUIRE, Graph, Node, Value
from tilewright.relay_like.planning.aliases import Places
from tilewright.relay_like.types import TensorType
from tilewright.runtime.flow import Control
from tilewright.runtime.sizing import MAX_VALUE
from tilewright.te.index import ZERO, Index, Var, as_index, minimum, span

PlannedControl: TypeAlias = Control[Index, Value]
Limits: TypeAlias = Mapping[Var, int]  # Every size that is decided as the model runs, and the most that it can be.


def upper_bound(size: Index, limits: Limits) -> Index | None:
    """In the dimensions alone. None if no bound is known."""
    decided = size.free & limits.keys()
    if any(symbol.lo < 0 or limits[symbol] == MAX_VALUE for symbol in decided):
        return None
    ranges = {symbol: Var(symbol.name, limits[symbol] + 1) for symbol in decided}
    found = span(size.substitute({x: as_index(var) for x, var in ranges.items()}), frozenset(ranges.values()))
    return found and found[0] + found[1]


class Flattened:
    """`nodes` has no regions. A control is a node of its own there, whose results are what it writes."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.places: Places = {}
        self.pinned: set[Value] = set()  # They must have memory of their own.
        self.limits: dict[Var, int] = {}
        self._sources: tuple[str, ...] = ()
        for node in graph.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        self._sources = node.sources
        if not node.is_control:
            self.nodes.append(node)
        elif node.op in (MEASURE, DEFINE):
            self._define(node)
        elif node.op == REQUIRE:
            self._require(as_index(node.attrs["holds"]), node.attrs["message"], assumed=node.attrs["assumed"])
        elif node.op == REFIT:
            have, need = (as_index(x.type.size) for x in (*node.inputs, node.output))
            words = f"{self._place}: ", " elements cannot fill a shape of ", ""
            self._emit("require", minimum(have - need, need - have), have, need, text=words)
            self._alias(node.inputs[0], node.output)
        elif node.op == IF:
            self._branch(node)
        else:
            self._loop(node)

    @property
    def _place(self) -> str:
        return f'node "{self._sources[-1]}"' if self._sources else "the model"

    def _region(self, region: Graph, operands: Sequence[Value]) -> list[Value]:
        sources, ours = self._sources, dict(zip(region.inputs, operands))
        for node in region.nodes:
            ours |= {value: replace(value) for value in node.outputs}  # Two nodes may share one region.
            self._add(node.substitute(ours))
        self._sources = sources
        return [ours.get(value, value) for value in region.outputs]

    def _define(self, node: Node) -> None:
        [symbol], limit = node.defines, node.attrs["limit"]
        self.limits[symbol], size = limit, as_index(symbol)
        if node.op == DEFINE:
            self._emit("set", size, as_index(node.attrs["value"]))
        else:
            self._load(symbol, node.inputs[0], node.attrs["at"])
        if symbol.lo == 0:
            # Two tests, since the algebra would take it that a size is never negative.
            words = f"{self._place}: a size is ", f", and must be from 0 to {limit}"
            self._emit("require", size, size, text=words)
            self._emit("require", limit - size, size, text=words)

    def _branch(self, node: Node) -> None:
        self._emit("if", as_index(node.attrs["holds"]))
        for region, ending in zip(node.regions, ("else", "end")):
            self._assign(node, node.outputs, results := self._region(region, node.inputs))
            self._emit(ending)
            for symbol, size in bindings(node, node.outputs, [x.shape for x in results]).items():
                self.limits[symbol] = max(self.limits.get(symbol, 0), self._limit(size))

    def _loop(self, node: Node) -> None:
        [body], count, (trips, *others) = node.regions, node.attrs["carried"], node.defines
        length = as_index(MAX_VALUE if node.attrs["count"] is None else node.attrs["count"])
        self.limits |= {trips: self._limit(length)} | dict.fromkeys(others, MAX_VALUE)
        number, going = Value("trip", NUMBER), self._variable("going", 1)
        carried, rows = [replace(x) for x in body.inputs[1 : count + 1]], row_shapes(node)
        stacks = [Value("rows", TensorType((as_index(trips), *row.shape), row.dtype)) for row in rows]

        self._assign(node, carried, node.inputs[1 : count + 1])
        for symbol in bindings(node, rows, [row.shape for row in rows]):
            self._emit("set", as_index(symbol), ZERO)
        for stack in stacks:
            self._allocate(stack, ZERO)
        holds = length - trips - 1
        if not is_counted(node):
            self._load(going, node.inputs[0])
            holds = minimum(holds, as_index(going) - 1)
        self._emit("while", holds, as_index(trips))
        if body.users[body.inputs[0]] or body.inputs[0] in body.outputs:
            self._emit("store", as_index(trips), target=number)
        condition, *results = self._region(body, [number, *carried, *node.inputs[count + 1 :]])
        if not is_counted(node):
            self._load(going, condition)
        self._stack(node, stacks, results[count:])
        self._carry(node, carried, results[:count])
        self._emit("end")
        for result, value in zip(node.outputs, [*carried, *stacks]):
            self._copy(result, value)

    def _stack(self, loop: Node, stacks: Sequence[Value], rows: Sequence[Value]) -> None:
        trips = as_index(loop.defines[0])
        for symbol, size in bindings(loop, row_shapes(loop), [row.shape for row in rows]).items():
            self._emit("if", -trips)
            self._emit("set", known := as_index(symbol), size)
            self._emit("end")
            words = f"{self._place}: a stacked result has a size of ", " once, and of ", " another time"
            self._emit("require", minimum(known - size, size - known), known, size, text=words)
        for stack, row in zip(stacks, rows):
            self._allocate(stack, (trips + 1) * row.type.room, kept=trips * row.type.room)
            self._emit("copy", trips * row.type.room, row.type.room, target=stack, source=row)

    def _carry(self, loop: Node, carried: Sequence[Value], results: Sequence[Value]) -> None:
        """All take their next values at once, so none of those may lie in the memory of a carried one."""
        self.pinned.update(results)
        apart = list(results)
        for n, value in enumerate(results):
            if value is not carried[n] and (value in carried or value in self.places):
                apart[n] = Value(value.name, value.type)
                self._copy(apart[n], value)
        self._assign(loop, carried, apart)

    def _assign(self, node: Node, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        for target, source in zip(targets, sources):
            if target is not source:
                self._copy(target, source)
        sizes = bindings(node, targets, [x.shape for x in sources])
        held = [as_index(self._variable("next", MAX_VALUE)) for _ in sizes]
        for variable, size in (*zip(held, sizes.values()), *zip(map(as_index, sizes), held)):
            self._emit("set", variable, size)

    def _copy(self, target: Value, source: Value) -> None:
        self._allocate(target, source.type.room)
        self._emit("copy", ZERO, source.type.room, target=target, source=source)

    def _allocate(self, target: Value, nbytes: Index, kept: Index = ZERO) -> None:
        """It is dropped later, if the tensor gets a place in the arena."""
        self._emit("allocate", nbytes, kept, target=target, text=(f"a result of {self._place}",))

    def _load(self, symbol: Var, source: Value, at: int = 0) -> None:
        offset = as_index(at * dtypes.itemsize(source.dtype))
        self._emit("load", as_index(symbol), offset, source=source, text=(source.dtype,))
        if source.dtype == "bool":  # NumPy takes any byte but 0 for true.
            self._emit("set", as_index(symbol), minimum(as_index(symbol), as_index(1)))

    def _require(self, holds: Index, message: str, *, assumed: bool) -> None:
        symbols = sorted(holds.free, key=lambda symbol: symbol.order)
        links = [f"{' and' if n else ', but'} {symbol.name} is " for n, symbol in enumerate(symbols)]
        words = (message + "".join(links[:1]), *links[1:], *[""] * bool(links))
        self._emit("assume" if assumed else "require", holds, *map(as_index, symbols), text=words)

    def _alias(self, source: Value, result: Value) -> None:
        self.places[result] = source, 0
        self.pinned.add(result)
        self.nodes.append(Node(LOWERED, (source,), {"control": None}, (result,), self._sources))

    def _emit(
        self, op: str, *sizes: Index, target: Value | None = None, source: Value | None = None, text: Sequence[str] = ()
    ) -> None:
        written, read = (tuple(filter(None, [value])) for value in (target, source))
        control: PlannedControl = Control(op, sizes, (*written, *read), tuple(text))
        self.pinned.update(written)
        self.nodes.append(Node(LOWERED, read, {"control": control}, written * (op != "allocate"), self._sources))

    def _variable(self, name: str, limit: int) -> Var:
        self.limits[symbol := Var(name)] = limit
        return symbol

    def _limit(self, size: Index) -> int:
        bound = upper_bound(size, self.limits)
        return MAX_VALUE if bound is None or bound.terms else min(max(bound.const, 0), MAX_VALUE)
