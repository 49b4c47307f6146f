"""State that is concatenated with new values is stored with that axis first, so that those go behind the old ones."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index


def append_to_state(graph: Graph) -> Graph:
    """Turn each concatenation of a state into `append_rows`, between transposes that fuse with their neighbours.

    What then fits the result to rows of different lengths goes between them too: a mask, and a scatter.
    """
    if (sizes := graph.sizes) is None:
        return graph
    inputs, outputs, ports, slots = list(graph.inputs), list(graph.outputs), list(sizes.ports), list(graph.state)
    first: list[Node] = []
    instead: dict[Node, list[Node]] = {}
    for slot, (n, out) in enumerate(graph.state_pairs):
        old, node = inputs[n], graph.producers.get(outputs[out])
        scatter = node if node and node.op == "scatter_nd" and node not in instead else None
        node = graph.producers.get(scatter.inputs[0]) if scatter else node
        mask = node if node and _clears(node) and node not in instead else None
        node = graph.producers.get(mask.inputs[1]) if mask else node
        if not node or node.op != "concat" or len(node.inputs) != 2 or node.inputs[0] is not old or node in instead:
            continue
        axis = node.attrs["axis"] % old.type.rank
        depth = as_index(scatter.inputs[1].shape[-1]).const if scatter else 0
        if scatter and (scatter.attrs["axis"] or axis >= depth):
            continue
        front = (axis, *replaced(range(old.type.rank), axis))
        back = (*range(1, axis + 1), 0, *range(axis + 1, old.type.rank))
        b = GraphBuilder()
        b.sources = node.sources
        inputs[n] = outputs[out] = Value(old.name, replace(old.type, shape=tuple(old.shape[each] for each in front)))
        b.inputs.append(inputs[n])
        for each in filter(None, (node, mask, scatter)):
            count = len(b.nodes)
            b.inputs += each.inputs[:1] if each is mask else each.inputs[1:]
            if each is node:
                outputs[out] = b.append_rows(outputs[out], b.transpose(each.inputs[1], perm=front))
            elif each is mask:
                keep = b.transpose(each.inputs[0], perm=front)
                leading = outputs[out].shape[: max((k + 1 for k, x in enumerate(keep.shape) if x != 1), default=0)]
                keep = b.broadcast_to(b.reshape(keep, shape=keep.shape[: len(leading)]), shape=leading)
                outputs[out] = b.clear_slices(outputs[out], keep)
            else:
                places = b.gather(each.inputs[1], np.array(front[:depth]), axis=-1)
                outputs[out] = b.scatter_nd(outputs[out], places, each.inputs[2], **each.attrs)
            whole = Node("transpose", (outputs[out],), {"perm": back}, each.outputs, each.sources)
            instead[each] = [*b.nodes[count:], whole]
        first.append(Node("transpose", (inputs[n],), {"perm": back}, (old,)))
        ports[n] = replace(ports[n], shape=tuple((ports[n].shape or ())[each] for each in front))
        slots[slot] = replace(slots[slot], axis=axis)
    nodes = (*first, *(new for node in graph.nodes for new in instead.get(node, [node])))
    sizes = replace(sizes, ports=tuple(ports))
    return Graph(tuple(inputs), nodes, tuple(outputs), graph.output_names, sizes, tuple(slots))


def _clears(node: Node) -> bool:
    """Whether it is a `where` that keeps its second operand, or else gives zero."""
    if node.op != "where":
        return False
    keep, x, other = node.inputs
    is_zero = other.data is not None and not any(other.data.tobytes())
    return is_zero and node.output.type == x.type and keep.type.rank == x.type.rank
