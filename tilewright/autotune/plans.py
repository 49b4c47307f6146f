"""A *plan* is a model cut into kernels by some decisions of the graph passes. Two plans differ in a few *regions*."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.relay_like.graph import Graph
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.sampling import GraphSampler


@dataclass(frozen=True)
class Plan:
    graph: KernelGraph  # The sources of its calls are numbers, which mean the same nodes in every plan.
    sampler: GraphSampler

    @property
    def preferred(self) -> dict[str, Any]:
        """Those of the decisions that were asked for which it has followed."""
        asked = self.sampler.preferred or {}
        return {name: x for name, x in asked.items() if name in self.sampler.decisions.keys() - self.sampler.stale}


Planning: TypeAlias = Callable[[Mapping[str, Any]], Plan]


@dataclass(frozen=True)
class Region:
    """The positions of the calls that do the same work in two graphs."""

    old: Sequence[int]
    new: Sequence[int]
    sources: frozenset[str]


def with_numbered_nodes(graph: Graph) -> Graph:
    numbers = map(str, itertools.count())
    return graph.transform(
        lambda x: replace(x, nodes=tuple(replace(node, sources=(next(numbers),)) for node in x.nodes))
    )


def with_numbered_calls(graph: KernelGraph) -> KernelGraph:
    """For a job that leaves the graph's decisions alone."""
    return replace(graph, calls=tuple(replace(call, sources=(str(n),)) for n, call in enumerate(graph.calls)))


def compare(old: KernelGraph, new: KernelGraph) -> tuple[list[Region], list[Region]]:
    """The calls that both have, each a region by itself; and the smallest regions that hold the others."""
    waiting = defaultdict(list)
    for position, call in enumerate(old.calls):
        waiting[call.task.key, call.sources].append(position)
    same, parts = [], []
    for position, call in enumerate(new.calls):
        if twins := waiting[call.task.key, call.sources]:
            same.append(Region([twins.pop(0)], [position], frozenset(call.sources)))
        else:
            parts.append(Region([], [position], frozenset(call.sources)))
    parts += [Region([n], [], frozenset(old.calls[n].sources)) for left in waiting.values() for n in left]
    regions: list[Region] = []
    for part in parts:
        touching = [each for each in regions if each.sources & part.sources]
        regions = [*(each for each in regions if not each.sources & part.sources), joined([*touching, part])]
    return same, regions


def joined(regions: Sequence[Region]) -> Region:
    old, new = sorted(n for x in regions for n in x.old), sorted(n for x in regions for n in x.new)
    return Region(old, new, frozenset().union(*(each.sources for each in regions)))
