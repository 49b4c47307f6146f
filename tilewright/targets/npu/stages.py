"""Cutting a model's layers into the stages of a pipeline, and seating each stage on its cores.

A *line-up* is the number of cores of each stage. The first layers have the largest tensors, which stay on chip only
if several scratchpads share them. So a line-up has some stages of one width, and before them some of twice that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.runtime.npu.hardware import Npu
from tilewright.targets.npu.groups import LAYER_CYCLES
from tilewright.targets.npu.partition import Seat, multiply_adds

MAX_STAGES = 16
ROOM = 0.7  # Of the scratchpads, that a layer's tensors can have.
SHARING_LOSS = 0.06  # Of a layer's time, for each doubling of the cores that share it.


class Cost(NamedTuple):
    """Of a layer."""

    cycles: float
    dram: float  # Cycles of that channel.


class Layout(NamedTuple):
    widths: tuple[int, ...]
    spread: bool  # Stages go to the chips so that each DRAM has as much to do, and not in their order.


def guess_costs(kernels: KernelGraph, cores: int, npu: Npu) -> list[Cost]:
    """Before any layer has been scheduled."""
    part, costs = npu.part(cores), []
    for call in kernels.calls:
        weights = sum(x.type.nbytes for x in call.inputs if x.data is not None)
        tensors = sum(x.type.nbytes for x in (*call.inputs, *call.outputs) if x.data is None)
        spilled = tensors * (tensors > ROOM * cores * npu.scratchpad_bytes)
        # Cores either each read all the weights, or pass all the tensors around.
        dram = (
            weights + spilled + min(weights * (part.cores - 1), tensors / 2 * (cores > 1))
        ) / npu.dram_bytes_per_cycle
        work = max(
            (multiply_adds(call.node) if call.node else 0) / part.macs_per_cycle, tensors / npu.vector_lanes / cores
        )
        apart = tensors * (1 - 1 / part.chips) / npu.chip_link_bytes_per_cycle
        loss = 1 + SHARING_LOSS * (cores.bit_length() - 1)
        costs.append(Cost(max(work * loss, dram / part.chips, apart) + LAYER_CYCLES / 4 * min(cores, 2), dram))
    return costs


def layouts(kernels: KernelGraph, npu: Npu) -> list[Layout]:
    """The most promising first."""
    sizes = [n for n in range(1, npu.all_cores + 1) if npu.cores % n == 0 or n % npu.cores == 0 == npu.all_cores % n]
    costs = {cores: guess_costs(kernels, cores, npu) for cores in sizes}

    def line_ups() -> Iterator[tuple[int, ...]]:
        for narrow in sizes:
            for wide in range(npu.all_cores // narrow // 2 if 2 * narrow in sizes else 0, -1, -1):
                yield (2 * narrow,) * wide + (narrow,) * (npu.all_cores // narrow - 2 * wide)

    def interval(layout: Layout) -> float:
        table = [costs[width] for width in layout.widths]
        starts = best_cuts([[each.cycles for each in row] for row in table])
        stages = [Cost(*map(sum, zip((0, 0), *row[a:b]))) for row, (a, b) in zip(table, itertools.pairwise(starts))]
        seats, dram, crossing = seat_stages(layout, [stage.dram for stage in stages], npu), [0.0] * npu.chips, 0.0
        for stage, seat in zip(stages, seats):
            chips = range(seat.first // npu.cores, -(-(seat.first + seat.cores) // npu.cores))
            for chip in chips:
                dram[chip] += stage.dram / len(chips)
        for start, before, after in zip(starts[1:], seats, seats[1:]):
            if before.first // npu.cores != after.first // npu.cores and start < len(kernels.calls):
                moved = sum(x.type.nbytes for x in kernels.calls[start].inputs if x.data is None)
                crossing += 2 * moved / npu.chip_link_bytes_per_cycle
        # A channel that is nearly full slows the stages too.
        return float((max(stage.cycles for stage in stages) ** 6 + max(*dram, crossing) ** 6) ** (1 / 6))

    few = [each for each in dict.fromkeys(line_ups()) if len(each) <= min(MAX_STAGES, max(len(kernels.calls), 1))]
    found = [Layout(each, False) for each in few]
    found += [Layout(each, True) for each in few if npu.chips > 1 and max(each) < npu.cores]
    return sorted(found, key=interval)


def best_cuts(cycles: Sequence[Sequence[float]]) -> list[int]:
    """The first layer of each stage, and then the end, so that the slowest stage is fastest.

    `cycles` has what each layer would take on each stage.
    """

    def greedy(limit: float) -> list[int]:
        starts = [0]
        for row in cycles:
            starts.append(starts[-1] + sum(total <= limit for total in itertools.accumulate(row[starts[-1] :])))
        return starts

    low, high = 0.0, sum(cycles[0]) + 1
    while high - low > 0.001 * high and high > 1:
        middle = (low + high) / 2
        low, high = (low, middle) if greedy(middle)[-1] == len(cycles[0]) else (middle, high)
    return greedy(high)


def seat_stages(layout: Layout, dram: Sequence[float], npu: Npu) -> list[Seat]:
    """`dram` has the cycles for which each stage uses it."""
    widths = layout.widths
    if not layout.spread:
        return list(map(Seat, itertools.accumulate(widths, initial=0), widths))
    loads, used, seats = [0.0] * npu.chips, [0] * npu.chips, {}
    for stage in sorted(range(len(widths)), key=lambda n: (-widths[n], -dram[n])):
        chip = min((n for n in range(npu.chips) if used[n] + widths[stage] <= npu.cores), key=loads.__getitem__)
        seats[stage] = Seat(chip * npu.cores + used[chip], widths[stage])
        loads[chip], used[chip] = loads[chip] + dram[stage], used[chip] + widths[stage]
    return [seats[stage] for stage in range(len(widths))]
