"""Which resource variables a subgraph uses, and what they hold before its first call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, check_table
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.subgraphs import SourceNode, Subgraph
from tilewright.frontends.tflite.tensors import Tensor


@dataclass(frozen=True, eq=False)
class ResourceVariable:
    number: int
    name: str
    initial: Array = field(repr=False)
    is_assigned: bool  # Outside CALL_ONCE. Any other is a constant.


def resource_variables(graph: Subgraph) -> tuple[ResourceVariable, ...]:
    """The subgraphs of CALL_ONCE run here, so that the model need not ask whether a call is its first."""
    uses = _Uses()
    uses.visit(graph, {})
    return tuple(
        ResourceVariable(
            number, uses.names[number] or f"resource{number}", uses.initial(number), number in uses.assigned
        )
        for number in sorted(uses.declared)
    )


@dataclass
class _Uses:
    """Follows handles from where they are made, into the subgraphs that they are passed to."""

    names: dict[int, str] = field(default_factory=dict)
    declared: dict[int, Tensor] = field(default_factory=dict)  # The first tensor that is assigned to each, or read.
    assigned: set[int] = field(default_factory=set)
    initialised: dict[int, Array] = field(default_factory=dict)
    visited: set[tuple[int, frozenset[tuple[int, int]]]] = field(default_factory=set)

    def initial(self, number: int) -> Array:
        if number in self.initialised:
            return self.initialised[number]
        tensor = self.declared[number]
        check_table(int(np.prod(tensor.shape)), "elements of a variable")
        return np.zeros(tensor.shape, dtypes.to_numpy(tensor.dtype))

    def visit(self, graph: Subgraph, given: Mapping[int, int]) -> None:
        """`given` has the variables' numbers by those of the tensors that are their handles."""
        if (key := (graph.number, frozenset(given.items()))) in self.visited:
            return
        self.visited.add(key)
        handles = dict(given)
        for node in graph.nodes:
            match node.operator:
                case "VAR_HANDLE":
                    handles |= dict.fromkeys(node.outputs, node.options["resource"])
                    self.names[node.options["resource"]] = node.options["name"]
                case "READ_VARIABLE" | "ASSIGN_VARIABLE" if node.inputs[0] in handles:
                    number = handles[node.inputs[0]]
                    self.declared.setdefault(number, graph.tensors[(*node.inputs, *node.outputs)[-1]])
                    self.assigned |= {number} if node.assigns else set()
                case "CALL_ONCE":
                    self._initialise(node)
                case _:
                    for inner in node.subgraphs:
                        pairs = zip(reversed(inner.inputs), reversed(node.inputs))  # IF has its condition first.
                        self.visit(inner, {own: handles[outer] for (_, own), outer in pairs if outer in handles})
                    if node.operator == "WHILE":
                        handles |= {new: handles[old] for old, new in zip(node.inputs, node.outputs) if old in handles}

    def _initialise(self, node: SourceNode) -> None:
        [graph] = node.subgraphs
        if (key := (graph.number, frozenset[tuple[int, int]]())) in self.visited:
            return
        self.visited.add(key)
        own, b = _Uses(initialised=self.initialised), FoldingBuilder()
        own.visit(graph, {})
        if graph.draws or own.declared.keys() & self.declared.keys():
            raise UnsupportedError(f'CALL_ONCE "{node.name}" must precede the use of its variables, and draw nothing')
        before = Resources({number: b.constant(own.initial(number)) for number in own.declared})
        for number, value in before.split(graph.call(b, [], before))[1].changing.items():
            if not b.is_constant(value):
                raise UnsupportedError(f'what CALL_ONCE "{node.name}" assigns cannot be computed at compile time')
            self.initialised[number] = b.array(value, "a variable's first value")
