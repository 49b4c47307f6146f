"""`te.scan`: tensors whose values at each step of time follow from those at earlier steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.index import ZERO, Index, as_index, is_nonnegative, maximum, minimum
from tilewright.te.nodes import Load, Node, Storage
from tilewright.te.safety import check_reads
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, operations


class StateOp(Operation):
    """A scan's result as its own steps read it."""

    def __init__(self, name: str, dims: Sequence[Index], dtype: str) -> None:
        self.name, self.outputs = name, (Tensor(self, 0, name, dims, dtype),)


class ScanOp(Operation):
    """Each output is its `start` for the first steps, then its `update`, which reads earlier steps as its `state`.

    Those three and the output are one piece of memory. The stages that run at every step are the *cell*. A *lane* is a
    dimension along which the cell never mixes elements, so that each can go through time by itself.
    """

    reduction, reduce_axis = None, ()

    def __init__(self, name: str, inputs: Sequence[Tensor], written: Mapping[Tensor, Tensor] | None = None) -> None:
        """`inputs` are the states, the starts and the updates. `written` leads to them from the user's own tensors."""
        self.name, self.inputs, self.written, count = name, tuple(inputs), dict(written or {}), len(inputs) // 3
        self.states, self.starts, self.updates = (self.inputs[n * count : (n + 1) * count] for n in range(3))
        names = [name] if count == 1 else [f"{name}.v{position}" for position in range(count)]
        self.outputs = tuple(Tensor(self, n, names[n], x.dims, x.dtype) for n, x in enumerate(self.states))
        self.first = self.starts[0].dims[0].const  # The first step that an update computes.

        stages = _after(self.states, self.updates)
        self.cell = frozenset([*self.inputs, *(tensor for op in stages for tensor in op.outputs)])
        reads = [(op, read) for op in stages if isinstance(op, ComputeOp) for read in op.reads]
        reads = [(op, read) for op, read in reads if read.source in self.cell]
        self.lookback = max((_lag(op, read) or 0 for op, read in reads), default=0)

        dims = self.states[0].dims
        self.lanes = tuple(
            p
            for p in range(1, min(tensor.ndim for tensor in self.cell))
            if dims[p] != 1 and all(tensor.dims[p] == dims[p] for tensor in self.cell)
            if all(read.indices[p] == as_index(op.axis[p].var) for op, read in reads)
        )
        update = self.updates[0].op
        assert isinstance(update, ComputeOp)
        self.scan_axis = Axis(update.axis[0].name, dims[0])
        self.axis = (self.scan_axis, *(Axis(update.axis[p].name, dims[p]) for p in self.lanes))


def scan(init: Any, update: Any, state_placeholder: Any, inputs: Any = None, name: str = "scan", tag: str = "") -> Any:
    """The tensor that starts as `init`, and then takes each step of its first dimension from `update`.

    `update` reads the earlier steps from `state_placeholder`, as in `state[t - 1, i]`. With lists of these three there
    are several states, and a tuple of results. `inputs` and `tag` are accepted for TVM's sake and ignored.
    """
    several = isinstance(state_placeholder, list | tuple)
    inits, updates, states = (
        list(x) if isinstance(x, list | tuple) else [x] for x in (init, update, state_placeholder)
    )
    _check_types(name, inits, updates, states)
    ours = {state: StateOp(state.name, state.dims, state.dtype).outputs[0] for state in states}
    if any(state.op in operations((x.op for x in inits), unchecked=True) for state in states):
        raise ExpressionError(f"{name}: an init reads the state, which has no value before it")
    for op in _after(states, updates):
        ours |= zip(op.outputs, _in_cell(name, op, ours, states, inits[0].dims[0]).outputs)

    stepped = [ours.get(x, x) for x in updates]
    is_own = [x in ours and x not in states and len(x.op.outputs) == updates.count(x) == 1 for x in updates]
    stepped = [x if own else _copy(x, f"{state.name}.update") for x, own, state in zip(stepped, is_own, states)]
    starts = [_copy(x, f"{state.name}.start") for x, state in zip(inits, states)]
    outputs = ScanOp(str(name), [*(ours[state] for state in states), *starts, *stepped], ours).outputs
    return outputs if several else outputs[0]


def _check_types(name: str, inits: Sequence[Any], updates: Sequence[Any], states: Sequence[Any]) -> None:
    if not (states and len(inits) == len(updates) == len(states)):
        raise ExpressionError(f"{name} has {len(inits)} inits, {len(updates)} updates and {len(states)} states")
    if not all(isinstance(x, Tensor) and x.dims for x in (*inits, *updates, *states)):
        raise ExpressionError(f"{name}: the init, the update and the state are tensors whose first dimension is time")
    for init, update, state in zip(inits, updates, states):
        if not isinstance(state.op, PlaceholderOp) or states.count(state) > 1:
            raise ExpressionError(f"{name}: each state is a te.placeholder of its own, and {state.name} is not")
        if (update.dims, update.dtype) != (state.dims, state.dtype) or state.dims[0] != states[0].dims[0]:
            raise ExpressionError(f"{name}: the update {update!r} is not like its state {state!r}, or another's steps")
        if (init.dims[1:], init.dtype) != (state.dims[1:], state.dtype):
            raise ExpressionError(f"{name}: the init {init!r} is not like the first steps of its state {state!r}")
        if not init.dims[0].value or init.dims[0] != inits[0].dims[0]:
            raise ExpressionError(f"{name}: every init has the same fixed number of steps, from 1; not so {init!r}")


def _after(states: Sequence[Tensor], updates: Sequence[Tensor]) -> list[Operation]:
    """The operations that lead from the states to the updates, and those of the updates, in order."""
    known, found = set(states), []
    for op in operations((update.op for update in updates), unchecked=True):
        is_update = isinstance(op, ComputeOp) and any(tensor in updates for tensor in op.outputs)
        if is_update or not known.isdisjoint(op.inputs):
            known.update(op.outputs)
            found.append(op)
    return found


def _lag(op: ComputeOp, read: Load) -> int | None:
    """How many steps before its own `op` reads."""
    return (as_index(op.axis[0].var) - read.indices[0]).value if op.axis and read.indices else None


def _in_cell(
    name: str, op: Operation, ours: Mapping[Tensor, Tensor], states: Sequence[Tensor], first: Index
) -> ComputeOp:
    """`op` on the scan's own tensors, with its reads checked for the steps at which it runs."""
    if not isinstance(op, ComputeOp) or not op.axis or op.axis[0].extent != states[0].dims[0]:
        raise ExpressionError(
            f"{name}: {op.name} depends on the state, so it must be a te.compute with time as its first dimension"
        )
    time = op.axis[0]
    for read in op.reads:
        if read.source in states and not 1 <= (_lag(op, read) or 0) <= first.const:
            steps = f"{time} - 1" if first == 1 else f"{time} - 1 to {time} - {first}"
            raise ExpressionError(f"{name}: {op.name} reads {read}, but of a state only the step {steps} exists")
        if read.source in ours and read.source not in states and _lag(op, read) != 0:
            raise ExpressionError(f"{name}: {op.name} reads {read}, but only a state has steps other than {time}")
    body = list(op.body)
    if op.refusal:
        runs = nodes.holds(time.var - first)
        body = body if runs is nodes.FALSE else check_reads(op.name, body, always=(runs,))

    def redirect(node: Node) -> Node:
        source: Storage | None = node.source if isinstance(node, Load) else None
        if not isinstance(node, Load) or not isinstance(source, Tensor):
            return node
        if source in ours:
            return nodes.load(ours[source], node.indices)
        # A schedule may move this read out of the cell, where it must be safe for the first steps too.
        is_late = [op.refusal and time.var in index.free and not index.opaque for index in node.indices]
        return nodes.load(
            source, [_clamped(i, n) if late else i for i, n, late in zip(node.indices, source.dims, is_late)]
        )

    return ComputeOp(op.name, op.axis, nodes.rewrite(body, redirect))


def _clamped(index: Index, size: Index) -> Index:
    return maximum(index if is_nonnegative(size - 1 - index) else minimum(index, size - 1), ZERO)


def _copy(tensor: Tensor, name: str) -> Tensor:
    names = [axis.name for axis in tensor.op.axis] if isinstance(tensor.op, ComputeOp) else []
    axes = [Axis((*names[n:], f"i{n}")[0], dim) for n, dim in enumerate(tensor.dims)]
    return ComputeOp(name, axes, [nodes.load(tensor, [as_index(axis.var) for axis in axes])]).outputs[0]
