"""Choosing layer groups by dynamic programming. What passes between the layers of a group stays on chip.

A group is a run of layers, and a number of strips. More strips need less of the scratchpad, but compute more lines
twice and load the weights once each. The best plan for the first `j` layers is the best for the first `i`, for some
`i`, and one group of the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.runtime.npu.hardware import Npu
from tilewright.targets.npu.partition import multiply_adds
from tilewright.targets.npu.strips import can_be_cut, height, lines_read, strips_of, union

STRIP_COUNTS = (1, 2, 3, 4, 5, 7, 10, 14, 20, 28)
MAX_LAYERS = 128  # In a group.
LAYER_CYCLES = 2000  # To fill and drain the queues, for each strip of each layer.
PACKING = 0.97  # Of the space, since tensors of different sizes leave gaps.


@dataclass(frozen=True)
class Group:
    layers: Sequence[Node]
    strips: int


def other_strip_counts(group: Group) -> list[int]:
    """The nearest to its own into which it can be cut."""
    counts = [n for n in STRIP_COUNTS if len(strips_of(group.layers[-1].output, n)) == n]
    position = counts.index(group.strips)
    return counts[max(position - 1, 0) : position + 2]


def choose_groups(graph: Graph, rooms: Mapping[Node, int], npu: Npu, traffic: float) -> list[Group]:
    """`rooms` has layers that follow each other on the NPU, and the bytes of each scratchpad that they leave free.

    `traffic` is what a cycle of DRAM costs, against one of arithmetic.
    """
    layers = list(rooms)
    best: list[tuple[float, int, int]] = [(0, 0, 1)]  # For each number of layers: the cost, and the last group.
    planner = _Planner(graph, layers, npu, [room * npu.all_cores * PACKING for room in rooms.values()], traffic)
    for stop in range(1, len(layers) + 1):
        options = [
            (best[start][0] + cost, start, strips)
            for strips in STRIP_COUNTS
            for start, cost in planner.groups_ending_at(stop, strips)
        ]
        best.append(min(options))
    groups, stop = [], len(layers)
    while stop:
        _, start, strips = best[stop]
        groups.append(Group(layers[start:stop], strips))
        stop = start
    return groups[::-1]


class _Planner:
    def __init__(self, graph: Graph, layers: Sequence[Node], npu: Npu, rooms: Sequence[float], traffic: float) -> None:
        self._layers, self._rooms = layers, rooms
        # Each chip reads its own weights, but an activation in DRAM lies on one chip, and the others use the link.
        self._weight_cost = traffic / npu.dram_bytes_per_cycle
        self._activation_cost = max(self._weight_cost, traffic * (1 - 1 / npu.chips) / npu.chip_link_bytes_per_cycle)
        position = {node: n for n, node in enumerate(layers)}
        self._cuttable = [can_be_cut(node) for node in layers]
        self._work = [multiply_adds(node) / npu.macs_per_cycle for node in layers]
        self._weights = [sum(x.type.nbytes for x in node.inputs if x.data is not None) for node in layers]
        # The last layer that reads each result. What something else reads must reach DRAM.
        self._last_use = {
            node.output: math.inf
            if node.output in graph.outputs
            else max((position.get(user, math.inf) for user in graph.users[node.output]), default=math.inf)
            for node in layers
        }

    def groups_ending_at(self, stop: int, count: int) -> Iterator[tuple[int, float]]:
        """Each first layer for which the group fits, and its cost: cycles of arithmetic plus cycles of DRAM."""
        last = self._layers[stop - 1].output
        if count > 1 and not (self._cuttable[stop - 1] and len(strips_of(last, count)) == count):
            return
        needed: dict[Value, list[range]] = {last: strips_of(last, count)} if count > 1 else {}
        read: dict[Value, float] = {}  # The bytes that the group reads of each value.
        alive, cycles, written = [0.0] * stop, 0.0, 0
        for start in range(stop - 1, max(stop - MAX_LAYERS, 0) - 1, -1):
            node = self._layers[start]
            result, end = node.output, self._last_use[node.output]
            if count > 1 and not (self._cuttable[start] and (end < stop or result is last)):
                return
            shares = [len(lines) / height(result) for lines in needed[result]] if count > 1 else [1.0]
            if end < stop:
                read.pop(result, None)
                for step in range(start, int(end) + 1):
                    alive[step] += max(shares) * result.type.nbytes
                    if alive[step] > self._rooms[step]:
                        return
            else:
                written += result.type.nbytes
            for x, share in self._reads(node, needed):
                read[x] = read.get(x, 0) + share * x.type.nbytes
            cycles += sum(shares) * self._work[start] + count * LAYER_CYCLES
            cycles += count * self._weights[start] * self._weight_cost
            yield start, cycles + (sum(read.values()) + written) * self._activation_cost

    @staticmethod
    def _reads(node: Node, needed: dict[Value, list[range]]) -> Iterator[tuple[Value, float]]:
        """The share of each input that the layer reads, and notes the lines in `needed`."""
        if not needed:
            yield from ((x, 1) for x in node.inputs if x.data is None)
            return
        strips = needed[node.output]
        for column in zip(*[lines_read(node, lines) for lines in strips]):
            x, before = column[0][0], needed.get(column[0][0], [None] * len(strips))
            needed[x] = [union(old, lines) for old, (_, lines) in zip(before, column)]
            yield x, sum(len(lines) for _, lines in column) / height(x)
