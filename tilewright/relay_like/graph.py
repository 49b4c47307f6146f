"""The graph IR: a flat list of pure operators on typed tensors. A pass makes a new graph and changes none."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from tilewright.dtypes import Array
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.types import Dim, TensorType
from tilewright.runtime.state import StateSlot

FUSED = "fused"
CHECK = "check"  # The one operator that does more than compute a result: it may stop the model.
INTERNAL = "<"  # Starts the name of an input that is not the model's, but a result of an earlier partition.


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

    def __repr__(self) -> str:
        return f"a node of {self.op}"

    @property
    def output(self) -> Value:
        [value] = self.outputs
        return value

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
    sizes: DynamicShapes | None = (
        None  # The ranges and guards of its symbolic integers. A graph with state always has them.
    )
    state: tuple[StateSlot, ...] = ()  # One for each of the `state_pairs`.

    def __str__(self) -> str:
        from tilewright.relay_like.text import to_text

        return to_text(self, elide_constants=True)

    def __repr__(self) -> str:
        return f"a graph of {len(self.nodes)} nodes"

    @property
    def state_pairs(self) -> list[tuple[int, int]]:
        """The position of each input that is state, and of the output that it takes at the next call.

        They are the last inputs and the last outputs, but that the outputs for measured sizes follow them.
        """
        end = len(self.outputs) - len(self.sizes.measured if self.sizes else ())
        return [(len(self.inputs) + n, end + n) for n in range(-len(self.state), 0)]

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
