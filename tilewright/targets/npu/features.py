"""What the cost model sees of an NPU schedule: how the transfers compare with the arithmetic, and the tiles' sizes."""

from __future__ import annotations

import math

from tilewright.runtime.npu.hardware import Npu
from tilewright.schedule import Schedule
from tilewright.schedule.lowering.nest import Nest
from tilewright.targets.npu.notes import Notes
from tilewright.targets.npu.rules.staging import is_transfer, kernel_nests, scratchpad_bytes, tile_bytes

COUNT = 22
LARGEST_LOADS = 3


def describe(schedule: Schedule, npu: Npu) -> tuple[float, ...]:
    notes, (*stages, result) = Notes.of(schedule, npu), kernel_nests(schedule)
    cores = math.prod(loop.extent.const for loop in result.loops if loop.kind == "core")

    # The tile that is computed last, as a matrix, and the cycles that one core spends on all such tiles.
    tile = next((nest for nest in reversed(stages) if nest.outer), result)
    *outer, columns = [1, *(part.extent.const for part in tile.region)]
    rows, steps = math.prod(outer), math.prod(loop.extent.const for loop in tile.loops if loop.axis.is_reduction)
    cycles_per_step = _runs(tile) * max(rows, npu.array_rows) * math.ceil(columns / npu.array_columns)
    compute = max(cycles_per_step * math.ceil(steps / (npu.array_rows if tile.stage.tensorized else 1)), 1)
    elements = math.prod(dim.const for dim in result.stage.op.outputs[0].dims)

    on_chip = notes.tensors_on_chip(schedule)
    loads = sorted((nest for nest in stages if is_transfer(nest.stage)), key=_loaded_bytes, reverse=True)
    near = [nest for nest in loads if not on_chip.isdisjoint(nest.stage.op.inputs)]
    all_bytes, near_bytes = sum(map(_loaded_bytes, loads)), sum(map(_loaded_bytes, near))
    transfer_cycles = {
        "DRAM": cores * (all_bytes - near_bytes) / npu.dram_bytes_per_cycle,
        "the link": cores * near_bytes / npu.link_bytes_per_cycle,
        "a core's load queue": all_bytes / npu.dram_bytes_per_cycle,
        "the first tiles": cores * sum(map(tile_bytes, loads)) / npu.dram_bytes_per_cycle,
    }

    shares = [cycles / compute for cycles in transfer_cycles.values()]
    shares.append(
        elements / max(notes.hardware(npu).all_cores * cycles_per_step * npu.array_columns, 1)
    )  # Of the work, that is of use.
    shares.append(scratchpad_bytes(schedule, npu) / notes.scratchpad)
    sizes = [compute, cores, _runs(tile), rows, columns, steps, 1 + len(near)]
    sizes += [size for nest in loads[:LARGEST_LOADS] for size in (tile_bytes(nest), _runs(nest), len(nest.outer))]
    found = (*shares, *(math.log2(max(size, 1)) for size in sizes))
    return found + (0.0,) * (COUNT - len(found))


def _runs(nest: Nest) -> int:
    """On one core."""
    return math.prod(loop.extent.const for loop in nest.outer if loop.kind != "core")


def _loaded_bytes(nest: Nest) -> int:
    return _runs(nest) * tile_bytes(nest)
