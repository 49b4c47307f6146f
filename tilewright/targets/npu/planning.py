"""From a graph to the kernels of a model for the NPU.

Every level folds quantisation and fuses epilogues, since a layer is what the hardware runs. O0 runs the layers one
after the other, O1 overlaps transfers with work, and O2 keeps tensors on chip from layer to layer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright import dtypes
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.kernels import KernelCall, KernelGraph, Task, extract_kernels
from tilewright.relay_like.memory import first_fit, live_ranges
from tilewright.relay_like.passes.assign_layouts import assign_layouts
from tilewright.relay_like.passes.fuse_operators import fuse_operators
from tilewright.relay_like.passes.pipeline import PassTarget, passes_at, run_passes
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, rewrite
from tilewright.runtime.npu.hardware import Npu
from tilewright.targets.npu.groups import choose_groups
from tilewright.targets.npu.memory import aligned
from tilewright.targets.npu.notes import Notes
from tilewright.targets.npu.partition import Partition, check_quantized, multiply_adds
from tilewright.targets.npu.strips import cut_into_strips
from tilewright.te.index import as_index

ON_CPU = (("device", "cpu"),)
SHARES = 8  # At O2 a kernel's part of the scratchpad is counted in these, so that similar layers stay one task.
LEAST_SHARES = 2


@dataclass(frozen=True, eq=False)
class NpuKernels(KernelGraph):
    reasons: Mapping[Value, str] = field(default_factory=dict)  # By a kernel's result: why it stays on the CPU.
    macs: Mapping[Value, int] = field(default_factory=dict)
    on_chip: Mapping[Value, tuple[int, int]] = field(default_factory=dict)  # Its address, and its bytes in each core.


def plan(graph: Graph, opt_level: int, npu: Npu, target: PassTarget, watch: Callable[[str, Graph], None]) -> NpuKernels:
    passes_at(opt_level)
    for name, graph in run_passes(graph, passes_at(1)[:-1], target):  # noqa: B020
        watch(name, graph)
    check_quantized(graph)
    graph = rewrite(graph, [(Pattern("byte_conv"), lambda b, node: _fill_the_array(b, node, npu))])
    graph = assign_layouts(fuse_operators(_with_own_ends(graph), bare=True), target)
    watch("layers", graph)

    whole = Notes(npu.scratchpad_bytes, pipelined=opt_level > 0)
    least = replace(whole, scratchpad=npu.scratchpad_bytes * LEAST_SHARES // SHARES)
    partition, kernels = Partition(npu), extract_kernels(graph, 2)
    floats = {x for x in graph.inputs if dtypes.is_float(x.dtype)}

    def reason(call: KernelCall, notes: Notes) -> str:
        return partition.reason(call, any(kernels.locate(x)[0] in floats for x in call.inputs), notes)

    # A kernel is modest if the least share is enough for it, and only such kernels leave room for tensors.
    modest = {call.outputs[0] for call in kernels.calls if opt_level == 2 and not reason(call, least)}
    reasons = {c.outputs[0]: "" if c.outputs[0] in modest else reason(c, whole) for c in kernels.calls}
    macs = {node.outputs[0]: multiply_adds(node) for node in graph.nodes}
    on_chip: dict[Value, tuple[int, int]] = {}
    if opt_level == 2:
        room = npu.scratchpad_bytes - least.scratchpad
        graph, inner = _grouped(graph, kernels, modest, macs, npu, room)
        watch("layer_groups", graph)
        kernels = extract_kernels(graph, 2)
        for call in kernels.calls:
            if call.outputs[0] not in reasons:
                reasons[call.outputs[0]] = reason(call, least) if call.outputs[0] not in inner else ""
                modest |= set() if reasons[call.outputs[0]] else {call.outputs[0]}
        on_chip = _keep_on_chip(kernels, modest, inner, npu, room)

    lives, unit = live_ranges(kernels), npu.scratchpad_bytes // SHARES
    tasks: dict[str, Task] = {}
    calls = []
    for step, call in enumerate(kernels.calls):
        taken = max((start + size for x, (start, size) in on_chip.items() if step in lives[x]), default=0)
        near = [n for n, x in enumerate((*call.inputs, *call.outputs)) if kernels.locate(x)[0] in on_chip]
        notes = replace(whole, scratchpad=(npu.scratchpad_bytes - taken) // unit * unit, on_chip=tuple(near))
        task = replace(call.task, notes=ON_CPU if reasons[call.outputs[0]] else notes.items())
        calls.append(replace(call, task=tasks.setdefault(task.key, task)))
    ports = kernels.inputs, tuple(calls), kernels.outputs, kernels.output_names, kernels.places
    return NpuKernels(*ports, reasons, macs, on_chip)


def _fill_the_array(b: Rewriter, node: Node, npu: Npu) -> Replacement:
    """Narrow groups, those of a depthwise convolution above all, go through the array several at a time."""
    groups, (filters, depth, *_) = node.attrs["groups"], [as_index(size).const for size in node.inputs[1].shape]
    most = min(npu.array_rows // max(depth, 1), npu.array_columns * groups // max(filters, 1))
    merge = max((n for n in range(1, most + 1) if groups % n == 0), default=1)
    return b.merged_byte_conv(*node.inputs, **node.attrs, merge=merge) if merge > 1 and filters else None


def _with_own_ends(graph: Graph) -> Graph:
    """The caller's images are row-major. With a copy at each end, every layer can have its channels last.

    A copy that changes no layout takes no kernel.
    """

    def copy(x: Value) -> Node:
        return Node("reshape", (x,), {"shape": x.shape}, (Value(x.name, x.type),))

    first = {x: copy(x) for x in graph.inputs if x.type.rank >= 3}
    inside = {x: node.output for x, node in first.items()}
    nodes = [replace(node, inputs=tuple(inside.get(x, x) for x in node.inputs)) for node in graph.nodes]
    last = {x: copy(x) for x in graph.outputs if x.type.rank >= 3 and x in graph.producers}
    outputs = tuple(last[x].output if x in last else x for x in graph.outputs)
    return replace(graph, nodes=(*first.values(), *nodes, *last.values()), outputs=outputs)


def _grouped(
    graph: Graph, kernels: KernelGraph, modest: set[Value], macs: dict[Value, int], npu: Npu, room: int
) -> tuple[Graph, set[Value]]:
    """The graph with its groups cut into strips, and the results that their layers pass on. Strips get their `macs`."""
    replaced: dict[Node, list[Node]] = {}
    inner: set[Value] = set()
    for is_modest, run in itertools.groupby(kernels.calls, lambda call: call.outputs[0] in modest):
        layers = [graph.producers[call.outputs[0]] for call in run if call.outputs[0] in graph.producers]
        for group in choose_groups(graph, layers, npu, room) if is_modest else ():
            if group.strips == 1:
                inner |= {node.output for node in group.layers if set(graph.users[node.output]) <= set(group.layers)}
                continue
            nodes = cut_into_strips(group.layers, group.strips)
            replaced |= {node: [] for node in group.layers} | {group.layers[-1]: [node for node, _ in nodes]}
            for layer in group.layers:
                strips = [node.output for node, of in nodes if of is layer]
                share, rest = divmod(macs[layer.output], len(strips))
                macs |= {strip: share + (n < rest) for n, strip in enumerate(strips)}
                inner.update(strips)
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node]))), inner


def _keep_on_chip(
    kernels: KernelGraph, modest: set[Value], inner: set[Value], npu: Npu, room: int
) -> dict[Value, tuple[int, int]]:
    """Allocate by live ranges: first what the groups pass on, and then whatever else finds room."""
    lives = live_ranges(kernels)
    fine = [call.outputs[0] in modest for call in kernels.calls]
    candidates = [x for x, steps in lives.items() if all(fine[steps.start : steps.stop]) and x.type.nbytes]
    sizes = {x: _stripe(x, npu.cores) for x in sorted(candidates, key=lambda x: (x not in inner, -x.type.nbytes))}
    starts = first_fit({x: aligned(size) for x, size in sizes.items()}, lives, room)
    return {x: (start, sizes[x]) for x, start in starts.items()}


def _stripe(x: Value, cores: int) -> int:
    """Each core holds an equal number of lines, as it computes them, where there are enough."""
    lines = next((n for n in (as_index(size).const for size in x.type.physical_shape) if n > 1), 1)
    return -(-lines // cores) * (x.type.nbytes // lines) if lines >= cores else aligned(-(-x.type.nbytes // cores))
