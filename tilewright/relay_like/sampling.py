"""Decisions of graph passes. They take a sampler as schedule rules do, and a heuristic gives each its default.

A decision is named by its kind and by a hash of the nodes that it concerns, without their names, layouts or weights. So
repeated layers decide alike, and what was found on one model serves another.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.relay_like.graph import Node, Value
from tilewright.schedule.sampling import Decision


@dataclass
class GraphSampler:
    """Decides as `preferred` says, or by default, and notes what it was asked. Without `preferred` it notes nothing."""

    preferred: Mapping[str, Any] | None = None
    decisions: dict[str, Decision] = field(default_factory=dict)
    sources: dict[str, set[str]] = field(default_factory=dict)  # Of all the nodes that each decision concerns.
    stale: set[str] = field(default_factory=set)  # Those whose preferred value was no option.

    def choose(self, kind: str, nodes: Sequence[Node], options: Iterable[Any], default: Any) -> Any:
        if self.preferred is None or len(choices := tuple(dict.fromkeys(options))) < 2:
            return default
        name = decision_name(kind, nodes)
        if (value := self.preferred.get(name, default)) not in choices:
            self.stale.add(name)
            value = default
        self.decisions[name] = Decision(name, choices, value)
        self.sources.setdefault(name, set()).update(source for node in nodes for source in node.sources)
        return value

    def recall(self, kind: str, nodes: Sequence[Node]) -> tuple[str, Any]:
        """The name and the value, or None, of a decision that has no list of options. Its caller must check it."""
        if self.preferred is None:
            return "", None
        name = decision_name(kind, nodes)
        return name, self.preferred.get(name)


DEFAULTS = GraphSampler()


def decision_name(kind: str, nodes: Iterable[Node]) -> str:
    return f"{kind}@{subgraph_key(nodes)}"


def subgraph_key(nodes: Iterable[Node], *, with_weights: bool = False) -> str:
    numbers: dict[Value, int] = {}
    digest = hashlib.sha256()
    inner = (x for node in nodes for x in (node, *(x for region in node.regions for x in region.all_nodes())))
    for node in (member for each in inner for member in each.members()):
        ports = []
        for value in (*node.inputs, *node.outputs):
            if with_weights and value.data is not None and value not in numbers:
                digest.update(value.data.tobytes("C"))
            ports.append((numbers.setdefault(value, len(numbers)), value.shape, value.dtype, value.data is not None))
        digest.update(repr((node.op, sorted(node.attrs.items()), len(node.inputs), ports)).encode())
    return digest.hexdigest()
