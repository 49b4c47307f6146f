"""What a user's samples tell the tuner: the sizes that occur, and the inputs of kernels whose time depends on data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright import dtypes
from tilewright.autotune.builds import Builds
from tilewright.autotune.calibration import Batch
from tilewright.dtypes import Array
from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.runtime.ports import Port
from tilewright.schedule.lowering.ragged import data_ranges
from tilewright.te.builder import ExternOp
from tilewright.te.lookups import find_lookups
from tilewright.te.tensor import operations

MAX_BYTES = 32 << 20  # Of one input that is sent to the workers.
MAX_TIMED = 6  # Calls of different sizes, that a whole model is timed on.


def sizes_of(sample: Batch, ports: Sequence[Port]) -> dict[str, int]:
    pairs = (pair for port in ports for pair in zip(port.shape or (), sample[port.name].shape))
    return {dim: size for dim, size in pairs if isinstance(dim, str)}


def to_time(samples: Sequence[Batch], ports: Sequence[Port]) -> list[Batch]:
    """A few whose sizes are spread as those of all are."""
    ordered = sorted(samples, key=lambda sample: math.prod(sizes_of(sample, ports).values()))
    count = min(len(ordered), MAX_TIMED if len({tuple(sizes_of(x, ports).values()) for x in ordered}) > 1 else 1)
    return [ordered[len(ordered) * (2 * n + 1) // (2 * count)] for n in range(count)]


def kernel_inputs(graph: KernelGraph, builds: Builds, samples: Sequence[Batch]) -> dict[str, dict[int, Array]]:
    """By the key of each task that looks up, sorts or loops by data: what its first call reads, by position.

    A task is timed at its typical sizes, so it gets them only from a sample that has those.
    """
    calls = {call.task.key: call for call in reversed(graph.calls) if call.task.is_tunable and _follows_data(call.task)}
    wanted = [x for call in calls.values() for x in call.inputs if x.data is None and x.type.room.typical <= MAX_BYTES]
    holders = [x for x in dict.fromkeys(graph.locate(each)[0] for each in wanted) if x not in graph.inputs]
    inner = [x for x in holders if x not in graph.outputs]
    outputs, names = (*inner, *graph.outputs), (*(f"<{n}>" for n in range(len(inner))), *graph.output_names)
    # The positions of state count from the end.
    probe = replace(graph, outputs=outputs, output_names=names)
    samples = list({tuple(x.shape for x in sample.values()): sample for sample in samples}.values())
    results = builds.outputs(builds.program(probe), samples) if holders else [[] for _ in samples]
    found: dict[str, dict[int, Array]] = {}
    for sample, arrays in zip(samples, results):
        known = {x: sample[x.name] for x in graph.inputs if x.name in sample} | dict(zip(outputs, arrays))
        for key, call in calls.items():
            if key not in found and (inputs := _read_by(call, graph, known)):
                found[key] = inputs
    return found


def _follows_data(task: Task) -> bool:
    ops = operations(tensor.op for tensor in task.outputs)
    return bool(find_lookups(task.outputs)) or any(isinstance(op, ExternOp) or data_ranges(op) for op in ops)


def _read_by(call: KernelCall, graph: KernelGraph, known: Mapping[Value, Array]) -> dict[int, Array]:
    """Floats that are constant stay made up. The others go together, so it is all of them or none."""
    inputs = {}
    for position, (tensor, value) in enumerate(zip(call.task.inputs, call.inputs)):
        holder, offset = graph.locate(value)
        array = known.get(holder) if value.data is None else value.data
        if dtypes.is_float(value.dtype) and (array is None or value.data is not None or array.nbytes > MAX_BYTES):
            continue
        if array is None or (array.nbytes != tensor.nbytes and not holder.type.is_static):
            return {}
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)[offset : offset + tensor.nbytes]
        if data.nbytes != tensor.nbytes:
            return {}
        inputs[position] = data
    return inputs
