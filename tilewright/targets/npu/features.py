"""What the cost model sees of an NPU schedule: the work of each unit, and the sizes of the first and last tiles."""

from __future__ import annotations

import math

from tilewright.runtime.npu.hardware import Npu
from tilewright.schedule import Schedule
from tilewright.schedule.nests import Nest
from tilewright.targets.npu.notes import Notes
from tilewright.targets.npu.rules.staging import is_transfer, kernel_nests, scratchpad_bytes, tile_bytes

COUNT = 22


def describe(schedule: Schedule, npu: Npu) -> tuple[float, ...]:
    notes, nests = Notes.of(schedule, npu), kernel_nests(schedule)
    on_chip, result = notes.tensors_on_chip(schedule), nests[-1]
    cores = math.prod(loop.extent.const for loop in result.loops if loop.kind == "core")

    def runs(nest: Nest) -> int:
        """On one core."""
        return math.prod(loop.extent.const for loop in nest.outer if loop.kind != "core")

    loads = sorted((nest for nest in nests[:-1] if is_transfer(nest.stage)), key=lambda n: -runs(n) * tile_bytes(n))
    near, far = ([n for n in loads if on_chip.isdisjoint(n.stage.op.inputs) is not flag] for flag in (True, False))
    near_bytes, far_bytes = (sum(runs(nest) * tile_bytes(nest) for nest in each) for each in (near, far))
    tile = next((nest for nest in reversed(nests[:-1]) if nest.outer), result)
    rows, columns = ([1, *(part.extent.const for part in parts)] for parts in (tile.region[:-1], tile.region[-1:]))
    steps = math.prod(loop.extent.const for loop in tile.loops if loop.axis.is_reduction)
    slots = max(math.prod(rows), npu.array_rows) * math.ceil(columns[-1] / npu.array_columns)
    compute = runs(tile) * slots * math.ceil(steps / (npu.array_rows if tile.stage.tensorized else 1))
    bound = max(compute, 1)
    shares = [
        cores * far_bytes / npu.dram_bytes_per_cycle / bound,
        cores * near_bytes / npu.link_bytes_per_cycle / bound,
        (near_bytes + far_bytes) / npu.dram_bytes_per_cycle / bound,
        cores * sum(map(tile_bytes, loads)) / npu.dram_bytes_per_cycle / bound,
        # The share of the array's or the lanes' work that is of use.
        math.prod(dim.const for dim in result.stage.op.outputs[0].dims)
        / (npu.cores * runs(tile) * slots * npu.array_columns),
        scratchpad_bytes(schedule, npu) / notes.scratchpad,
    ]
    largest = [x for nest in loads[:3] for x in (tile_bytes(nest), runs(nest), len(nest.outer))]
    sizes = [compute, cores, runs(tile), math.prod(rows), columns[-1], steps, 1 + len(near), *largest]
    return tuple([*shares, *(math.log2(max(size, 1)) for size in sizes), *[0.0] * COUNT][:COUNT])
