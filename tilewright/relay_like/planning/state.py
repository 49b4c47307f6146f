"""Updating state where it lies, so that a key-value cache is never copied.

The graph stays pure: state is its last inputs, paired with outputs. Two kinds of update need no copy.

- State that is *appended* to, as `append_to_state` arranges, takes its new rows behind the old ones.
- State that is *scattered* into, or in part cleared, is overwritten, once nothing needs its old contents. The kernel
  saves what it overwrites, and should a later one fail, that is put back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright import te
from tilewright.relay_like.graph import Node, Value
from tilewright.relay_like.ops.scatter import apply_updates, each_cleared, each_update, write_rows
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.te.builder import ExternOp, View, write_loops
from tilewright.te.index import as_index
from tilewright.te.tensor import PlaceholderOp, to_dims


def update_in_place(graph: KernelGraph, *, can_undo: bool = True) -> KernelGraph:
    assert graph.sizes is not None
    calls, places, slots = list(graph.calls), dict(graph.places), list(graph.state)
    made_at = {value: step for step, call in enumerate(calls) for value in call.outputs}
    last_read = {graph.locate(value)[0]: step for step, call in enumerate(calls) for value in call.inputs}
    for control in graph.flow:
        last_read |= {x: max(last_read.get(x, 0), control.before) for x, _ in map(graph.locate, control.tensors)}
    outputs, undoing = graph.outputs, []

    def overwrites(node: Node, step: int) -> bool:
        if node.op not in ("append_rows", "clear_slices", "scatter_nd", "scatter_elements"):
            return False
        x, *others = (graph.locate(value)[0] for value in node.inputs)
        plain = x is node.inputs[0] and not any(value.type.layout for value in (*node.inputs, node.output))
        unread = last_read.get(x, 0) <= step and x not in others and x not in outputs
        is_planned = graph.limits.keys().isdisjoint(node.output.type.room.free)  # Its room is made before the run.
        return plain and is_planned and (node.op == "append_rows" or (unread and can_undo))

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
