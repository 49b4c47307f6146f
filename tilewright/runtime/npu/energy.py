"""A program's simulated energy: counts of its operations, times their costs in the description."""

from __future__ import annotations

import math
from collections import Counter

from tilewright.runtime.npu.accesses import accesses, distinct
from tilewright.runtime.npu.costs import matmul_cost
from tilewright.runtime.npu.counters import Timing
from tilewright.runtime.npu.hardware import COSTS, Npu
from tilewright.runtime.npu.isa import DRAM, ITEMSIZES, Matmul, NpuProgram, Reduce, Vector


def count_events(program: NpuProgram, timing: Timing) -> Counter[str]:
    """By the names of their costs. Every cell of an array works while rows flow, whether or not it holds a weight."""
    hardware, elements, on_chip = program.hardware, 0, 0
    for instruction in (each for stream in program.streams for each in stream):
        if isinstance(instruction, Matmul):
            y, x, t, k, n = instruction.extents
            # Each pass adds to the sums, and all but a first that overwrites them reads them too.
            visits = 2 * matmul_cost(instruction, hardware).passes - (not instruction.accumulate)
            on_chip += (y * x + n) * t * k + visits * 4 * y * x * n
            continue
        elements += math.prod(instruction.extents) if isinstance(instruction, Vector | Reduce) else 0
        for view, extents, _ in accesses(instruction):
            on_chip += (view.space != DRAM) * ITEMSIZES[view.dtype] * math.prod(distinct(view.strides, extents))
    macs = timing.busy["matrix"] * hardware.array_rows * hardware.array_columns
    counts = macs, elements, on_chip, timing.dram_bytes, timing.link_bytes, timing.chip_link_bytes
    return Counter(dict(zip(COSTS, counts)))


def joules(events: Counter[str], hardware: Npu) -> dict[str, float]:
    """For "mac", "vector", "sram", "dram", "link" and "chip_link"."""
    return {
        name.removesuffix("_pj").removesuffix("_byte"): events[name] * getattr(hardware, name) / 1e12 for name in COSTS
    }
