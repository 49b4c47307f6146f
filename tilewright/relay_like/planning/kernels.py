"""From a graph to kernels: each node becomes one normalised tensor expression on physical tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.equal_constants import originals
from tilewright.relay_like.graph import CHECK, Graph, Node, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.patterns import is_literal
from tilewright.relay_like.planning.aliases import Places, find_places
from tilewright.relay_like.planning.decisions import decided_products
from tilewright.relay_like.planning.flow import Flattened, Limits, PlannedControl
from tilewright.relay_like.planning.provenance import Provenance, expression_checks
from tilewright.relay_like.planning.sliced_inputs import sliced_inputs
from tilewright.relay_like.planning.sparse_filters import has_sparse_filters
from tilewright.relay_like.registry import attribute_key, find_operator
from tilewright.relay_like.types import Blocked, TensorType
from tilewright.runtime.failures import Check
from tilewright.runtime.state import StateSlot
from tilewright.schedule.convolutions import find_convolution
from tilewright.te import loops
from tilewright.te.builder import ExternOp
from tilewright.te.canonical import canonical_text
from tilewright.te.index import ZERO, Index, Var, as_index, minimum
from tilewright.te.nodes import Load, load
from tilewright.te.normalize import normalize
from tilewright.te.sizes import size_symbols
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations, to_dims
from tilewright.te.windows import read_windows


@dataclass(frozen=True, eq=False)
class Task:
    """What a kernel computes. Tasks with one key are interchangeable, argument for argument."""

    name: str
    outputs: tuple[Tensor, ...]
    direct: bool = True  # False lets the rules compute a convolution by another algorithm.
    notes: tuple[tuple[str, Hashable], ...] = ()  # From a target's planning to its rules, such as where operands lie.
    in_place: bool = False  # It writes only a part of its first output, and keeps the rest.
    asserts: bool = False  # It does nothing but stop the model, if its one input is false.
    bucket: str = ""  # If it is one of a kernel's shape buckets: how many rows it is for.
    own_rule: str = ""  # If a user's function schedules it: a digest of what that does.

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        ops = operations(tensor.op for tensor in self.outputs)
        return tuple(op.outputs[0] for op in ops if isinstance(op, PlaceholderOp))

    @cached_property
    def symbols(self) -> tuple[Var, ...]:
        """The sizes that the kernel is given."""
        return tuple(sorted(size_symbols(self.outputs), key=lambda symbol: symbol.order))

    @cached_property
    def text(self) -> str:
        notes = "".join(f"\nwith {name} = {value}" for name, value in self.notes)
        notes += f"\nscheduled by {self.own_rule}" * bool(self.own_rule)
        return canonical_text(self.outputs) + ("" if self.direct else " by any algorithm") + notes

    @property
    def is_tunable(self) -> bool:
        return not (self.in_place or self.asserts)

    @property
    def can_stop(self) -> bool:
        """Whether it checks something as it runs."""
        return "require(" in self.text

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class KernelCall:
    """A task applied to values of the graph, which match its inputs and outputs by position."""

    task: Task
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    sources: tuple[str, ...] = ()
    places: Places = field(default_factory=dict)  # Of the inputs that are a part of some value.
    node: Node | None = None
    sizes: tuple[Var, ...] = ()  # The graph's symbols that the task's stand for.
    when: Index = ZERO  # It runs if this is at least 0. Of the buckets of a kernel, one does.
    undoes: int | None = None  # It runs only if a kernel fails after the one at that position, to undo its writes.
    failure: str = ""  # What it means if an index is out of range.
    checks: tuple[Check, ...] = ()
    operations: Index = ZERO  # On the host of a simulated device: what its cycles are counted from.


@dataclass(frozen=True, eq=False)
class KernelGraph:
    """A model as a list of kernels. Each output is a distinct value that kernels write, whole or in its parts."""

    inputs: tuple[Value, ...]
    calls: tuple[KernelCall, ...]
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...]
    places: Places = field(default_factory=dict)
    sizes: DynamicShapes | None = field(default=None, kw_only=True)  # If it is for many shapes, or has state.
    state: tuple[StateSlot, ...] = field(default=(), kw_only=True)
    flow: tuple[PlannedControl, ...] = field(default=(), kw_only=True)
    limits: Limits = field(default_factory=dict, kw_only=True)

    def locate(self, value: Value) -> tuple[Value, int]:
        """The value in whose memory `value` lies, and where."""
        offset = 0
        while value in self.places:
            value, offset = self.places[value][0], offset + self.places[value][1]
        return value, offset

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        return {call.task.key: call.task for call in self.calls}

    def with_tasks(self, tasks: Mapping[Task, Task]) -> KernelGraph:
        calls = (replace(call, task=tasks[call.task]) if call.task in tasks else call for call in self.calls)
        return replace(self, calls=tuple(calls))

    def repeats(self) -> list[int]:
        """For each call, a guess at how often it runs in one inference."""
        counts, open_blocks = [1] * len(self.calls), []
        for control in self.flow:
            if control.op in ("if", "while"):
                open_blocks.append(control)
            elif control.op == "end" and (opening := open_blocks.pop()).op == "while":
                for position in range(opening.before, control.before):
                    counts[position] *= max(opening.sizes[1].typical, 1)
        return counts

    def passing(self, max_trips: int | None = None) -> KernelGraph:
        """With the model's own checks all satisfied and its loops cut short, so that it can run on made-up inputs."""

        def ending(control: PlannedControl) -> PlannedControl:
            if control.op != "while" or max_trips is None or (control.sizes[0] + control.sizes[1]).value is not None:
                return control
            holds, trips = control.sizes
            return control._replace(sizes=(minimum(holds, max_trips - 1 - trips), trips))

        true = Value("", TensorType((), "bool"), np.array(True))
        calls = (replace(call, inputs=(true,) * len(call.inputs)) if call.task.asserts else call for call in self.calls)
        return replace(self, calls=tuple(calls), flow=tuple(map(ending, self.flow)))


def extract_kernels(graph: Graph, opt_level: int, alignment: int = 1) -> KernelGraph:
    """At level 2, copies are saved, and convolutions may take any algorithm unless they are decided on or sparse.

    A tensor that lies inside another starts at a multiple of `alignment` bytes.
    """
    flat = Flattened(graph)
    nodes, outputs = flat.nodes, list(graph.outputs)
    for position, value in enumerate(outputs):
        if value not in graph.producers or value in outputs[:position] or value in flat.places:
            # The caller owns each output, so one that is an input, a constant or a repeat is copied.
            outputs[position] = Value(value.name, replace(value.type, layout=None))
            nodes.append(Node("reshape", (value,), {"shape": value.shape}, (outputs[position],)))
    nodes = [node for node in nodes if node.is_control or any(value.type.size != 0 for value in node.outputs)]
    graph = replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
    first_alike: dict[Hashable, Node] = {}
    decided = decided_products(graph)

    @cache
    def call_for(node: Node) -> KernelCall:
        """Models repeat their layers, and each kind is worked out once."""
        first = first_alike.setdefault((_signature(node, alignment), node in decided), node)
        reused = None if first is node else _reused(call_for(first), first, node)
        return reused or _kernel_call(node, opt_level < 2 or node in decided, alignment)

    needed, places = (
        (nodes, {}) if opt_level < 2 else find_places(graph, lambda x: _shift(call_for(x)), alignment, flat.pinned)
    )
    calls, flow = list[KernelCall](), []
    for node in needed:
        if not node.is_control:
            calls.append(_direct_if_sparse(call_for(node)))
        elif control := node.attrs["control"]:
            flow.append(control._replace(before=len(calls)))
    places |= flat.places | {part: place for call in calls for part, place in call.places.items()}
    checked = _with_checks(graph, tuple(_sharing_constants(calls) if flow else calls))
    kernels = KernelGraph(graph.inputs, checked, graph.outputs, graph.output_names, places)
    return replace(kernels, sizes=graph.sizes, state=graph.state, flow=tuple(flow), limits=flat.limits)


def _sharing_constants(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """Branches that use the same weights have each folded them by themselves."""
    same = originals(dict.fromkeys(x for call in calls for x in call.inputs if x.data is not None))
    return [replace(call, inputs=tuple(same.get(x, x) for x in call.inputs)) for call in calls]


def _reused(call: KernelCall, first: Node, node: Node) -> KernelCall | None:
    """The call of `first`, for a node of its signature. None if where it slices an input is a part of its task."""
    pairs = zip(sliced_inputs(first).values(), sliced_inputs(node).values())
    moves = {first.inputs[old.position]: new.offset - old.offset for old, new in pairs if new != old}
    ours, parts = dict(zip(first.inputs, node.inputs)), {}
    for part, (whole, offset) in call.places.items():
        offset += moves.pop(whole, 0)
        if not 0 <= offset <= whole.type.nbytes - part.type.nbytes:
            return None
        ours[part] = replace(part)
        parts[ours[part]] = ours[whole], offset
    inputs = tuple(ours.get(x, x) for x in call.inputs)
    return None if moves else KernelCall(call.task, inputs, node.outputs, node.sources, parts, node)


def _direct_if_sparse(call: KernelCall) -> KernelCall:
    if call.task.direct:
        return call
    constants = {tensor: x.data for tensor, x in zip(call.task.inputs, call.inputs) if x.data is not None}
    is_sparse = has_sparse_filters(call.task.outputs, constants)
    return replace(call, task=replace(call.task, direct=True)) if is_sparse else call


def _with_checks(graph: Graph, calls: tuple[KernelCall, ...]) -> tuple[KernelCall, ...]:
    stopping = {call.node for call in calls if call.task.can_stop}
    if not stopping:
        return calls
    provenance = Provenance(graph)
    return tuple(replace(c, checks=provenance.checks(c.node)) if c.node and c.node in stopping else c for c in calls)


def _signature(node: Node, alignment: int) -> Hashable:
    """Equal for nodes that come to the same kernel on their inputs, or on the slices that they take of them."""
    numbers: dict[Value, int] = {}
    slices = sliced_inputs(node)

    def describe(value: Value, user: Node) -> Hashable:
        # A constant in a body that is no literal belongs to that node alone.
        data = value.data
        constant = data is not None and (data.tobytes() if is_literal(user, value) else user is node or value)
        return numbers.setdefault(value, len(numbers)), value.type, constant

    def walk(each: Node) -> Hashable:
        ports = tuple(describe(value, each) for value in (*each.inputs, *each.outputs))
        if sliced := slices.get(each):
            starts = replaced(each.attrs["starts"], sliced.axis, None)
            return each.op, attribute_key({**each.attrs, "starts": starts}), ports, sliced.offset % alignment
        if (body := each.body) is None:
            return each.op, attribute_key(each.attrs), ports
        ends = tuple(describe(x, each) if x.data is None else x for x in (*body.inputs, *body.outputs))
        return ports, ends, tuple(map(walk, body.nodes))

    return walk(node)


def _shift(call: KernelCall) -> int | None:
    """If the kernel copies one run of its input's bytes and does nothing else, the offset of that run."""
    task, op = call.task, call.task.outputs[0].op
    if len(task.outputs) > 1 or not isinstance(op, ComputeOp) or not isinstance(read := op.body[0], Load):
        return None
    written = load(op.outputs[0], [as_index(axis.var) for axis in op.axis])
    distance = (loops.offset(read) - loops.offset(written)).value
    if distance is None or read.source not in task.inputs:
        return None
    return distance * dtypes.itemsize(read.dtype) + sum(offset for _, offset in call.places.values())


def _kernel_call(node: Node, direct: bool, alignment: int) -> KernelCall:
    values: dict[Tensor, Value] = {}
    tensors: dict[Value, Tensor] = {}
    names: list[str] = []

    def operand(value: Value, user: Node) -> Tensor:
        if value not in tensors:
            if value.data is not None and is_literal(user, value):
                number = te.const(value.data.item(), value.dtype)
                tensors[value] = te.compute(value.shape, lambda *_: number, "literal")
            else:
                name = f"{'x' if value.data is None else 'w'}{len(values)}"
                op = PlaceholderOp(name, to_dims(value.shape, name), value.dtype, constant=value.data is not None)
                tensors[value] = op.outputs[0]
                values[op.outputs[0]] = value
        return tensors[value]

    def express(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if node.body is None:
            names.append(node.op)
            return find_operator(node.op).express(inputs, node.attrs)
        inner = dict(zip(node.body.inputs, inputs))
        for member in node.body.nodes:
            inner |= zip(member.outputs, express(member, [inner.get(x) or operand(x, member) for x in member.inputs]))
        return [inner.get(value) or operand(value, node) for value in node.body.outputs]

    # A copy of each result gives it a stage of its own, even if an operator returns its input. Most are inlined.
    results = express(node, [operand(value, node) for value in node.inputs])
    ops = operations(tensor.op for tensor in results)
    in_place = [
        isinstance(t.op, ExternOp) and not x.type.layout and t not in results[:n]
        for n, (t, x) in enumerate(zip(results, node.outputs))
    ]
    stored = [t if keep else te.compute(t.dims, lambda *i, t=t: t[i], t.name) for t, keep in zip(results, in_place)]
    layouts = {tensor: value.type.layout for tensor, value in [*values.items(), *zip(stored, node.outputs)]}
    has_loops = not all(isinstance(op, ComputeOp | PlaceholderOp) for op in ops)

    def layout_of(tensor: Tensor) -> Blocked | None:
        if tensor in layouts or has_loops or len(tensor.op.outputs) > 1:
            return layouts.get(tensor)
        # An inner stage, such as a padded copy, lies like the image that has its channels.
        like = [(t, layout) for t, layout in layouts.items() if layout and t.ndim == tensor.ndim]
        return next((layout for t, layout in like if t.dims[layout.axis] == tensor.dims[layout.axis]), None)

    renewed, places = normalize(stored, layout_of), {}
    # Kernels that each read another part of a tensor, as the steps of an unrolled loop do, are one task on the parts.
    variable = {renewed[t]: t for t, value in values.items() if t in renewed and value.data is None}
    windows = read_windows([renewed[tensor] for tensor in stored], variable)
    if windows := {t: w for t, w in windows.items() if w.start * t.nbytes // t.dims[w.axis].const % alignment == 0}:
        for tensor, window in windows.items():
            whole = values[variable[tensor]]
            values[variable[tensor]] = part = Value(
                whole.name, TensorType(window.physical_shape(tensor.dims), whole.dtype)
            )
            places[part] = whole, window.start * part.type.nbytes // window.size
        narrowed = normalize([renewed[tensor] for tensor in stored], windows.get)
        renewed = {old: narrowed[new] for old, new in renewed.items() if new in narrowed}
    # A kernel that has no other algorithm is the same task at every level, and shares its tuning.
    direct = direct or not any(isinstance(t.op, ComputeOp) and find_convolution(t.op) for t in renewed.values())
    task = Task(_name(names, node.outputs[0]), tuple(renewed[tensor] for tensor in stored), direct)
    task = replace(task, asserts=node.op == CHECK)
    sources = {renewed[tensor]: value for tensor, value in values.items() if tensor in renewed}
    inputs = tuple(sources[tensor] for tensor in task.inputs)
    return KernelCall(task, inputs, node.outputs, node.sources, places, node)


def _name(operators: Sequence[str], result: Value) -> str:
    distinct = list(dict.fromkeys(operators))
    sizes = [str(dim) if isinstance(dim, int) else "N" for dim in result.shape]
    return f"{'_'.join(distinct[:5]) or 'copy'}_{'x'.join(sizes) or 'scalar'}"


def expression_kernels(tensors: Sequence[Tensor], names: Sequence[str], *, as_written: bool = False) -> KernelGraph:
    """One kernel that computes the tensors in the list from the placeholders in it, which `names` name.

    `as_written` keeps the very stages, for a user's template to schedule.
    """
    values = {tensor: Value(name, TensorType(tensor.dims, tensor.dtype)) for tensor, name in zip(tensors, names)}
    inputs = [tensor for tensor in tensors if isinstance(tensor.op, PlaceholderOp)]
    outputs = [tensor for tensor in tensors if tensor not in inputs]
    everything = [tensor for op in operations(t.op for t in outputs) for tensor in op.outputs]
    renewed = dict(zip(everything, everything)) if as_written else normalize(outputs)
    task = Task(outputs[-1].name, tuple(renewed[tensor] for tensor in outputs))
    written = {new: old for old, new in renewed.items()}
    if missing := [written[tensor].name for tensor in task.inputs if written[tensor] not in values]:
        raise ModelError(f"the list of tensors lacks the placeholder {missing[0]}")
    call = KernelCall(task, tuple(values[written[t]] for t in task.inputs), tuple(values[t] for t in outputs))
    call = replace(call, checks=expression_checks(outputs, dict(zip(tensors, names))))
    return KernelGraph(
        tuple(values[t] for t in inputs), (call,), call.outputs, tuple(value.name for value in call.outputs)
    )
