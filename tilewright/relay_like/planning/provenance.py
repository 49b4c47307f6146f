"""What can stop each node of a graph as it runs, and which of the model's inputs are to blame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import dtypes
from tilewright.relay_like.graph import CHECK, Graph, Node, Value
from tilewright.relay_like.patterns import expression
from tilewright.runtime.failures import Check
from tilewright.te.lookups import Lookup, find_lookups
from tilewright.te.tensor import Tensor

MAX_BLAMED_INPUTS = 3  # What depends on more depends on the model as a whole.
_COPYING = ("reshape", "transpose", "slice", "broadcast_to")
_UNBOUNDED = ("add", "sub", "mul", "neg", "cast", "concat")


@dataclass(frozen=True)
class _Origin:
    inputs: frozenset[Value] = frozenset()
    verbatim: bool = False  # Each element is one of an input's.
    stand_in: Value | None = None  # What has taken the place of negative elements.
    unbounded: bool = False  # An input can give it any value: nothing has clamped it.


class Provenance:
    """It sees through fused nodes."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = graph.inputs
        self._origins = {x: _Origin(frozenset([x]), verbatim=True, unbounded=True) for x in graph.inputs}
        self._producers: dict[Value, Node] = {}
        self._members = {node: list(node.members()) for node in graph.nodes}
        for members in self._members.values():
            for member in members:
                self._producers |= dict.fromkeys(member.outputs, member)
                self._origins |= dict.fromkeys(member.outputs, self._derive(member))

    def checks(self, node: Node) -> tuple[Check, ...]:
        return tuple(dict.fromkeys(check for member in self._members[node] for check in self._checks(member)))

    def may_stray(self, node: Node) -> bool:
        """Whether the node checks an index that the caller can put out of range."""
        if not any(dtypes.is_integer(x.dtype) and self._origin(x).unbounded for x in node.inputs) or node.body:
            return False
        placeholders, results = expression(node)
        read = {tensor for lookup in find_lookups(results) for tensor in lookup.origins}
        return any(self._origin(x).unbounded for tensor, x in zip(placeholders, node.inputs) if tensor in read)

    def _checks(self, node: Node) -> Iterator[Check]:
        names = ", ".join(f'"{name}"' for name in node.sources)
        place = f"node{'s' * (len(node.sources) > 1)} {names}" if names else node.op
        if node.op == CHECK:
            yield Check(place, self._names(self._merged(node.inputs)), node.attrs["message"])
            return
        placeholders, results = expression(node)
        for lookup in find_lookups(results):
            indices = [node.inputs[placeholders.index(tensor)] for tensor in lookup.origins]
            origin = self._origin(indices[0]) if len(indices) == 1 and lookup.wraps else self._merged(indices)
            size, stand_in = lookup.size.value, origin.stand_in
            if indices and size is not None and all(_lie_within(x, size) for x in indices):
                continue
            hides = stand_in is not None and (stand_in.data is None or size is None or stand_in.data.min() >= size)
            verbatim = origin.verbatim and (stand_in is None or hides)
            axis = self._axis(node, lookup)
            yield Check(place, self._names(origin), "", axis, size, lookup.wraps, bool(hides), bool(verbatim))

    def _axis(self, node: Node, lookup: Lookup) -> int | None:
        """As the source model counts. Importers check one of several indices by looking it up among the positions."""
        if node.op == "packed_gather":
            return 0
        table = node.inputs[0] if node.op == "gather" else None
        while table in self._producers and (maker := self._producers[table]).op == "reshape":
            table = maker.inputs[0]
        if table is not None and table.data is not None:
            return None if np.array_equal(table.data, np.arange(lookup.size.const)) else lookup.axis
        return None if table in self._producers and self._producers[table].op == "arange" else lookup.axis

    def _derive(self, node: Node) -> _Origin:
        if node.op in _COPYING or (node.op == "cast" and node.output.dtype in ("int64", "uint64")):
            return self._origin(node.inputs[0])
        if node.op != "where":
            unbounded = node.op in _UNBOUNDED and any(self._origin(x).unbounded for x in node.inputs)
            return replace(self._merged(node.inputs), unbounded=unbounded)
        test, chosen, other = self._producers.get(node.inputs[0]), *node.inputs[1:]
        if test and test.op == "less" and not self._origin(chosen).inputs:
            tested, bound = test.inputs
            if bound.data is not None and not bound.data.any() and self._uncast(tested) is self._uncast(other):
                return replace(self._origin(other), stand_in=chosen)
        return self._merged([chosen, other])

    def _uncast(self, value: Value) -> Value:
        while (node := self._producers.get(value)) and node.op == "cast":
            value = node.inputs[0]
        return value

    def _origin(self, value: Value) -> _Origin:
        return self._origins.get(value, _Origin())

    def _merged(self, values: Sequence[Value]) -> _Origin:
        return _Origin(frozenset().union(*[self._origin(x).inputs for x in values]))

    def _names(self, origin: _Origin) -> tuple[str, ...]:
        names = tuple(x.name for x in self._inputs if x in origin.inputs)
        return () if len(names) > MAX_BLAMED_INPUTS else names


def expression_checks(outputs: Sequence[Tensor], names: Mapping[Tensor, str] | None = None) -> tuple[Check, ...]:
    """For a kernel that a user wrote. Its placeholders go by their own names, or by `names`."""

    def check(lookup: Lookup) -> Check:
        inputs = tuple(names[x] if names else x.name for x in lookup.origins)
        return Check(lookup.stage, inputs, "", lookup.axis, lookup.size.value, lookup.wraps)

    return tuple(map(check, find_lookups(outputs)))


def _lie_within(indices: Value, size: int) -> bool:
    return indices.data is not None and bool(((indices.data >= 0) & (indices.data < size)).all())
