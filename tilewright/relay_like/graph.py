"""The graph IR: a list of pure operators on typed tensors. A pass makes a new graph and changes none."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from tilewright.dtypes import Array
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.types import Dim, TensorType
from tilewright.runtime.state import StateSlot
from tilewright.te.index import Index, Var

FUSED = "fused"
CHECK = "check"  # The one operator that does more than compute a result: it may stop the model.
# `control.py` describes these. They have no tensor expressions, and become no kernels.
MEASURE, DEFINE, REQUIRE, REFIT, IF, WHILE = "measure", "define", "require", "refit", "if", "while"
LOWERED = "<control>"  # What `planning/flow.py` makes of them.
CONTROL = frozenset((MEASURE, DEFINE, REQUIRE, REFIT, IF, WHILE, LOWERED))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor: an input of the graph, a result of a node, or, if it has `data`, a constant.

    An input's name is exactly that in the source model. Other names are hints, and need not be unique.
    """

    name: str
    type: TensorType
    data: Array | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator.

    An attribute is None, a bool, a number, a string, a symbolic size, or a tuple of attributes. The operator
    `fused` stands for its `body`, whose inputs and outputs match the node's by position, and becomes one kernel.
    """

    op: str
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    sources: tuple[str, ...] = ()  # The nodes of the source model that this one came from.
    body: Graph | None = None
    regions: tuple[Graph, ...] = ()  # Of a branch or a loop.

    def __repr__(self) -> str:
        return f"a node of {self.op}"

    @property
    def output(self) -> Value:
        [value] = self.outputs
        return value

    @property
    def is_control(self) -> bool:
        return self.op in CONTROL

    @cached_property
    def has_effect(self) -> bool:
        """Whether it is there to stop the model, and so is needed though nothing reads it."""
        return self.op in (CHECK, REQUIRE) or any(node.has_effect for region in self.regions for node in region.nodes)

    @property
    def defines(self) -> tuple[Var, ...]:
        """The sizes that it decides."""
        return tuple(size.atom for size in self.attrs.get("defines", ())) if self.is_control else ()

    @cached_property
    def symbols(self) -> frozenset[Var]:
        """The sizes that it needs to be defined before it."""
        items: list[Any] = [*self.attrs.values(), *(value.shape for value in (*self.inputs, *self.outputs))]
        inner = [node for graph in (*filter(None, [self.body]), *self.regions) for node in graph.nodes]
        found = {symbol for node in inner for symbol in node.symbols}
        for item in items:
            if isinstance(item, tuple):
                items += item
            elif isinstance(item, Index):
                found |= item.free
        return frozenset(found.difference(self.defines, *(node.defines for node in inner)))

    def substitute(self, values: Mapping[Value, Value]) -> Node:
        """With those of its inputs and outputs replaced that are among `values`."""
        inputs, outputs = (tuple(values.get(x, x) for x in side) for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    def members(self) -> Iterator[Node]:
        """The node itself or, if it is fused, those of its body on the values around it."""
        if self.body is None:
            yield self
            return
        outer = dict(zip((*self.body.inputs, *self.body.outputs), (*self.inputs, *self.outputs)))
        for member in self.body.nodes:
            yield from member.substitute(outer).members()


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes stand after those that they read. Any value may be an output, and more than once."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...] = field(repr=False)
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...]
    # The ranges and guards of its dimensions. A graph with state or control always has them, and a region never.
    sizes: DynamicShapes | None = None
    state: tuple[StateSlot, ...] = ()  # One for each of the `state_pairs`.

    def __str__(self) -> str:
        from tilewright.relay_like.text import to_text

        return to_text(self, elide_constants=True)

    def __repr__(self) -> str:
        return f"a graph of {len(self.nodes)} nodes"

    @property
    def state_pairs(self) -> list[tuple[int, int]]:
        """The position of each input that is state, and of the output that it takes at the next call.

        They are the last inputs and the last outputs.
        """
        return [(len(self.inputs) + n, len(self.outputs) + n) for n in range(-len(self.state), 0)]

    def all_nodes(self) -> Iterator[Node]:
        """Also those of its regions, at any depth."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.all_nodes()

    def transform(self, function: Callable[[Graph], Graph]) -> Graph:
        """Apply a function to each of its regions, the innermost first, and then to the graph itself."""
        if not any(node.regions for node in self.nodes):
            return function(self)
        nodes = (
            replace(node, regions=tuple(region.transform(function) for region in node.regions))
            if node.regions
            else node
            for node in self.nodes
        )
        return function(replace(self, nodes=tuple(nodes)))

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once each. Being an output of the graph does not count."""
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        values = [*(value for node in self.nodes for value in node.inputs), *self.outputs]
        return tuple(value for value in dict.fromkeys(values) if value.data is not None)


def stable_order(sorter: TopologicalSorter[int]) -> list[int]:
    """Always taking the earliest ready position leaves what is sorted as it is. It may raise `CycleError`."""
    ready, order = list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
