"""Updating state where it lies, so that a key-value cache is never copied.

The graph stays pure: state is its last inputs, paired with outputs. Two kinds of update need no copy.

- State that is *concatenated* with new values is stored with that axis first, so that those go behind the old ones.
- State that is *scattered* into, or in part cleared, is overwritten, once nothing needs its old contents. The kernel
  saves what it overwrites, and should a later one fail, that is put back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.dimensions import OpenSizes
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.ops.scatter import apply_updates, each_cleared, each_update, write_rows
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.runtime.state import StateSlot
from tilewright.te.builder import ExternOp, View, write_loops
from tilewright.te.index import Index, as_index
from tilewright.te.tensor import PlaceholderOp, to_dims


def check_state(graph: Graph, sizes: OpenSizes, count: int) -> OpenSizes:
    """Each of the last `count` outputs must fit its input. Returns the sizes, with the limits of what grows."""
    full: dict[Index, str] = {}
    symbols = {dimension.name: symbol for symbol, dimension in sizes.dimensions.items()}
    for port, new in zip(sizes.ports[len(sizes.ports) - count :], graph.outputs[len(graph.outputs) - count :]):
        dims = port.shape or ()
        fits = len(dims) == new.type.rank and all(isinstance(dim, str) or dim == n for dim, n in zip(dims, new.shape))
        if not fits or port.dtype != new.dtype:
            raise ModelError(f"the state {port} cannot take its next value, which is {new.type}")
        for dim, size in zip(dims, map(as_index, new.shape)):
            if not isinstance(dim, str) or (growth := size - symbols[dim]) == 0:
                continue
            allowed, state = sizes.dimensions[symbols[dim]], f"the state {port.name!r}"
            if (most := allowed.most) < MAX_SIZE:
                full.setdefault(
                    most - size, f"{state} is full: {size} must fit its dimension {dim}, which holds {most}"
                )
            if (least := allowed.least) and growth.lo < 0:
                full.setdefault(size - least, f"{state} needs that {size}, its next {dim}, is at least {least}")
    return replace(sizes, requirements={**full, **sizes.requirements})


def grow_at_the_end(
    graph: Graph, sizes: OpenSizes, state: Sequence[StateSlot]
) -> tuple[Graph, OpenSizes, tuple[StateSlot, ...]]:
    """Turn each concatenation of a state into `append_rows`, between transposes that fuse with their neighbours.

    What then fits the result to rows of different lengths goes between them too: a mask, and a scatter.
    """
    inputs, outputs, ports, slots = list(graph.inputs), list(graph.outputs), list(sizes.ports), list(state)
    first: list[Node] = []
    instead: dict[Node, list[Node]] = {}
    for n in range(-len(state), 0):
        old, node = inputs[n], graph.producers.get(outputs[n])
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
        inputs[n] = outputs[n] = Value(old.name, replace(old.type, shape=tuple(old.shape[each] for each in front)))
        b.inputs.append(inputs[n])
        for each in filter(None, (node, mask, scatter)):
            count = len(b.nodes)
            b.inputs += each.inputs[:1] if each is mask else each.inputs[1:]
            if each is node:
                outputs[n] = b.append_rows(outputs[n], b.transpose(each.inputs[1], perm=front))
            elif each is mask:
                keep = b.transpose(each.inputs[0], perm=front)
                leading = outputs[n].shape[: max((k + 1 for k, x in enumerate(keep.shape) if x != 1), default=0)]
                keep = b.broadcast_to(b.reshape(keep, shape=keep.shape[: len(leading)]), shape=leading)
                outputs[n] = b.clear_slices(outputs[n], keep)
            else:
                places = b.gather(each.inputs[1], np.array(front[:depth]), axis=-1)
                outputs[n] = b.scatter_nd(outputs[n], places, each.inputs[2], **each.attrs)
            whole = Node("transpose", (outputs[n],), {"perm": back}, each.outputs, each.sources)
            instead[each] = [*b.nodes[count:], whole]
        first.append(Node("transpose", (inputs[n],), {"perm": back}, (old,)))
        ports[n] = replace(ports[n], shape=tuple((ports[n].shape or ())[each] for each in front))
        slots[n] = replace(slots[n], axis=axis)
    nodes = (*first, *(new for node in graph.nodes for new in instead.get(node, [node])))
    graph = replace(graph, inputs=tuple(inputs), nodes=nodes, outputs=tuple(outputs))
    return graph, replace(sizes, ports=tuple(ports)), tuple(slots)


def _clears(node: Node) -> bool:
    """Whether it is a `where` that keeps its second operand, or else gives zero."""
    if node.op != "where":
        return False
    keep, x, other = node.inputs
    is_zero = other.data is not None and not any(other.data.tobytes())
    return is_zero and node.output.type == x.type and keep.type.rank == x.type.rank


def update_in_place(graph: KernelGraph) -> KernelGraph:
    assert graph.sizes is not None
    calls, places, slots = list(graph.calls), dict(graph.places), list(graph.state)
    made_at = {value: step for step, call in enumerate(calls) for value in call.outputs}
    last_read = {graph.locate(value)[0]: step for step, call in enumerate(calls) for value in call.inputs}
    outputs, undoing = graph.outputs[: len(graph.outputs) - len(graph.sizes.measured)], []

    def overwrites(node: Node, step: int) -> bool:
        if node.op not in ("append_rows", "clear_slices", "scatter_nd", "scatter_elements"):
            return False
        x, *others = (graph.locate(value)[0] for value in node.inputs)
        plain = x is node.inputs[0] and not any(value.type.layout for value in (*node.inputs, node.output))
        unread = last_read.get(x, 0) <= step and x not in others and x not in outputs
        return plain and (node.op == "append_rows" or unread)

    for n in range(-len(slots), 0):
        chain, value = [], outputs[n]
        while (step := made_at.get(value)) is not None and (node := calls[step].node) and overwrites(node, step):
            chain.append((step, node))
            value = node.inputs[0]
        if value is not graph.inputs[n] or not chain or any(node.op == "append_rows" for _, node in chain[:-1]):
            continue
        if len(chain) > 1 and (last_read[value] >= chain[-2][0] or value in outputs):
            continue  # What was appended to is still needed when the next step overwrites it.
        slots[n] = replace(slots[n], in_place=True)
        for step, node in chain:
            places[node.output] = value, 0
            if node.op == "append_rows":
                calls[step] = _call(calls[step], node.inputs[1:], node.outputs, _appending(node))
                continue
            clears = node.op == "clear_slices"
            saved = Value("overwritten", node.inputs[0 if clears else 2].type)
            loops = _clearing if clears else _scattering(node)
            calls[step] = _call(calls[step], node.inputs[1:], (node.output, saved), loops)
            undo = _call(calls[step], (node.inputs[1], saved), node.outputs, loops)
            undoing.append(replace(undo, undoes=step, node=None))
            if not clears:
                calls[step] = replace(calls[step], failure=_beyond(value, node))
    undoing.sort(key=lambda call: -(call.undoes or 0))
    return replace(graph, calls=(*calls, *undoing), places=places, state=tuple(slots))


def _beyond(state: Value, scatter: Node) -> str:
    first = scatter.attrs["axis"] % max(state.type.rank, 1)
    count = as_index(scatter.inputs[1].shape[-1]).const if scatter.op == "scatter_nd" else 1
    limits = " and ".join(f"dimension {axis} holds {state.shape[axis]}" for axis in range(first, first + count))
    return f"the state {state.name!r} is full, or is written out of range: its {limits}"


_Loops = Callable[[te.LoopBuilder, list[View], list[View]], Any]


def _appending(node: Node) -> _Loops:
    return lambda builder, ins, outs: write_rows(builder, ins[0], outs[0], node.inputs[0].shape[0])


def _clearing(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
    """With a second output it saves what it clears there, and with a second input it puts that back."""
    [keep, *old], [result, *saved] = ins, outs
    with each_cleared(builder, keep, result) as at:
        for each in saved:
            each[at] = result[at]
        result[at] = old[0][at] if old else te.const(0, result.dtype)


def _scattering(node: Node) -> _Loops:
    """With a second output, it first saves what it will overwrite, which also checks every index."""
    axis = node.attrs["axis"] % max(node.output.type.rank, 1)

    def loops(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        [where, what], [result, *saved] = ins, outs
        for each in saved:
            with each_update(node.op, builder, where, result, axis) as (at, source):
                each[source] = result[at]
        apply_updates(node.op, builder, where, what, result, axis, node.attrs["reduction"] if saved else "none")

    return loops


def _call(old: KernelCall, inputs: Sequence[Value], outputs: Sequence[Value], loops: _Loops) -> KernelCall:
    """A kernel that leaves the rest of its first output as it finds it."""
    tensors = [PlaceholderOp("x", to_dims(x.shape, "x"), x.dtype, x.data is not None).outputs[0] for x in inputs]
    op = ExternOp("update", tensors, [(to_dims(x.shape, "x"), x.dtype) for x in outputs])
    op.body = write_loops(loops, op.name, tensors, op.outputs)
    return replace(
        old,
        task=Task(old.task.name, op.outputs, in_place=True),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        places={},
    )
