"""Ordering kernels so that a size which depends on values is measured before it is used."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter

from tilewright.relay_like.graph import Value, stable_order
from tilewright.relay_like.planning.kernels import KernelGraph


def measure_first(graph: KernelGraph) -> KernelGraph:
    """No value leads from the kernel that measures a size to those that take it, so only this keeps them in order."""
    if not (graph.sizes and (measured := graph.sizes.measured)):
        return graph
    measures = dict(zip(measured, graph.outputs[-len(measured) :]))
    writers, order = defaultdict[Value, list[int]](list), TopologicalSorter[int]()
    for step, call in enumerate(graph.calls):
        order.add(step, *(writer for x in call.inputs for writer in writers[graph.locate(x)[0]]))
        for value in call.outputs:
            writers[graph.locate(value)[0]].append(step)
    for step, call in enumerate(graph.calls):
        order.add(step, *(writer for s in call.task.symbols if s in measures for writer in writers[measures[s]]))
    return replace(graph, calls=tuple(graph.calls[step] for step in stable_order(order)))
