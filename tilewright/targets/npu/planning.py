"""From a graph of layers to the kernels of a model for the NPU.

O0 runs the layers one after the other, O1 overlaps transfers with work, and O2 keeps tensors on chip between layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.planning.kernels import KernelGraph, Task, extract_kernels
from tilewright.relay_like.planning.memory import first_fit, live_ranges
from tilewright.runtime.npu.hardware import Npu
from tilewright.targets.base import Watch
from tilewright.targets.npu.groups import choose_groups
from tilewright.targets.npu.memory import aligned
from tilewright.targets.npu.notes import Notes
from tilewright.targets.npu.partition import Partition, Placement, check_quantized, multiply_adds, share_bytes
from tilewright.targets.npu.strips import cut_into_strips
from tilewright.te.index import as_index

ON_CPU = (("device", "cpu"),)


@dataclass(frozen=True, eq=False)
class NpuKernels(KernelGraph):
    reasons: Mapping[Value, str] = field(default_factory=dict)  # By a kernel's result: why it stays on the CPU.
    macs: Mapping[Value, int] = field(default_factory=dict)
    on_chip: Mapping[Value, tuple[int, int]] = field(default_factory=dict)  # Its address, and its bytes in each core.


@dataclass(frozen=True)
class _Layers:
    """A graph whose nodes are layers, or strips of layers. All is keyed by the nodes' results."""

    graph: Graph
    kernels: KernelGraph
    placements: Mapping[Value, Placement]
    macs: Mapping[Value, int]
    origins: Mapping[Value, Value] = field(default_factory=dict)  # The layer that each strip was cut from.
    on_chip: Mapping[Value, tuple[int, int]] = field(default_factory=dict)


def plan_kernels(graph: Graph, opt_level: int, npu: Npu, watch: Watch) -> NpuKernels:
    check_quantized(graph)
    partition, kernels = Partition(npu, pipelined=opt_level > 0), extract_kernels(graph, 2)
    placements = {call.outputs[0]: partition.place(call, kernels) for call in kernels.calls}
    macs = {node.outputs[0]: multiply_adds(node) for node in graph.nodes if not node.is_control}
    opt_level = min(opt_level, 1) if kernels.flow else opt_level  # The host must reach what it branches on or carries.
    # Only its code, for its final shape and share of the scratchpad, shows for sure that the NPU can take a kernel.
    while True:
        layers = _Layers(graph, kernels, placements, macs)
        layers = _grouped(layers, partition, npu) if opt_level == 2 else layers
        planned = _with_notes(layers, npu, pipelined=opt_level > 0)
        refused = {
            layers.origins.get(call.outputs[0], call.outputs[0]): reason
            for call in planned.calls
            if call.task.notes != ON_CPU and (reason := partition.refusal(call.task))
        }
        if not refused:
            break
        placements |= {x: partition.demoted(placements[x], reason) for x, reason in refused.items()}
    if opt_level == 2:
        watch("layer_groups", layers.graph)
    return planned


def _with_notes(layers: _Layers, npu: Npu, *, pipelined: bool) -> NpuKernels:
    """Tell each task where it runs, which of its tensors are on chip, and how much room those that are alive leave."""
    kernels, on_chip = layers.kernels, layers.on_chip
    lives, share = live_ranges(kernels), share_bytes(npu)
    tasks: dict[str, Task] = {}
    calls = []
    for step, call in enumerate(kernels.calls):
        taken = max((start + aligned(size) for x, (start, size) in on_chip.items() if step in lives[x]), default=0)
        near = tuple(n for n, x in enumerate((*call.inputs, *call.outputs)) if kernels.locate(x)[0] in on_chip)
        free = (npu.scratchpad_bytes - taken) // share * share if taken else npu.scratchpad_bytes
        placement = layers.placements[call.outputs[0]]
        notes = ON_CPU if placement.reason else Notes(free, pipelined and not placement.single_buffers, near).items()
        task = replace(call.task, notes=notes)
        calls.append(replace(call, task=tasks.setdefault(task.key, task)))
    reasons = {x: each.reason for x, each in layers.placements.items()}
    return NpuKernels(**vars(replace(kernels, calls=tuple(calls))), reasons=reasons, macs=layers.macs, on_chip=on_chip)


def _grouped(layers: _Layers, partition: Partition, npu: Npu) -> _Layers:
    """Cut the groups into strips, each with its layer's placement and a share of its work, and keep tensors on chip."""
    graph, kernels, placements, macs = layers.graph, layers.kernels, dict(layers.placements), dict(layers.macs)
    origins: dict[Value, Value] = {}
    replaced: dict[Node, list[Node]] = {}
    inner: set[Value] = set()
    is_on_cpu = {call.outputs[0]: bool(placements[call.outputs[0]].reason) for call in kernels.calls}
    for on_cpu, run in itertools.groupby(is_on_cpu, is_on_cpu.get):
        rooms = {
            graph.producers[x]: npu.scratchpad_bytes - placements[x].scratchpad for x in run if x in graph.producers
        }
        for group in () if on_cpu else choose_groups(graph, rooms, npu):
            if group.strips == 1:
                inner |= {node.output for node in group.layers if set(graph.users[node.output]) <= set(group.layers)}
                continue
            nodes = cut_into_strips(group.layers, group.strips)
            replaced |= {node: [] for node in group.layers} | {group.layers[-1]: [node for node, _ in nodes]}
            origins |= {node.output: (of or group.layers[-1]).output for node, of in nodes}
            for layer in group.layers:
                strips = [node.output for node, of in nodes if of is layer]
                share, rest = divmod(macs.pop(layer.output), len(strips))
                macs |= {strip: share + (n < rest) for n, strip in enumerate(strips)}
                placements |= dict.fromkeys(strips, placements.pop(layer.output))
                inner.update(strips)
    graph = replace(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))
    kernels = extract_kernels(graph, 2) if replaced else kernels
    placements = {c.outputs[0]: placements.get(c.outputs[0]) or partition.place(c, kernels) for c in kernels.calls}
    return _Layers(graph, kernels, placements, macs, origins, _keep_on_chip(kernels, placements, inner, npu))


def _keep_on_chip(
    kernels: KernelGraph, placements: Mapping[Value, Placement], inner: set[Value], npu: Npu
) -> dict[Value, tuple[int, int]]:
    """Allocate by live ranges: first what the groups pass on, and then whatever else finds room."""
    lives = live_ranges(kernels)
    rooms = [npu.scratchpad_bytes - placements[call.outputs[0]].scratchpad for call in kernels.calls]
    candidates = sorted((x for x in lives if x.type.nbytes), key=lambda x: (x not in inner, -x.type.nbytes))
    sizes = {x: _stripe(x, npu.cores) for x in candidates}
    starts = first_fit({x: aligned(size) for x, size in sizes.items()}, lives, rooms.__getitem__)
    return {x: (start, sizes[x]) for x, start in starts.items()}


def _stripe(x: Value, cores: int) -> int:
    """Each core holds an equal number of lines, as it computes them, where there are enough."""
    lines = next((n for n in (as_index(size).const for size in x.type.physical_shape) if n > 1), 1)
    return -(-lines // cores) * (x.type.nbytes // lines) if lines >= cores else aligned(-(-x.type.nbytes // cores))
