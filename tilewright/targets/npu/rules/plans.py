"""The ways to tile a product for the array, and an estimate of the cycles that each takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import MAX_TILE_ELEMENTS
from tilewright.targets.npu.memory import aligned

TILE_CYCLES = 12  # A tile's share of the latencies that are not hidden.
TRAFFIC_WEIGHT = 0.08  # Even transfers that are hidden on average get in each other's way.
SPARE_SHARE = 0.3  # Of the weights that are prefetched, those for which earlier layers had DRAM's time to spare.
LATE_SHARE = 0.2  # Of a first block of weights, that is not prefetched after all. A large one often finds no room.
SHARED_TRAFFIC_WEIGHT = 0.5  # In a pipeline, the other stages want DRAM too.


class RowTile(NamedTuple):
    shape: tuple[int, ...]
    blocks: int  # The tiles that cover the result's rows.
    rows: int
    image_bytes: tuple[int, ...]  # Of the left operand's tile, for each of the problem's `depths`.
    held_bytes: tuple[int, ...]  # Of all of it that a core needs, for each of the problem's `splits`.


@dataclass(frozen=True)
class Problem:
    npu: Npu
    fixed_bytes: int  # Of the scratchpad, that any plan needs beside its tiles.
    copies: int
    splits: tuple[int, ...]  # The numbers of cores that may divide the rows.
    tiles: tuple[RowTile, ...]
    rows: int
    columns: int
    group: int  # Columns that share their rows.
    steps: int
    depths: tuple[tuple[int, int], ...]  # Ways to cut the sum: the number of blocks, and the array's passes for each.
    batched: bool  # The right operand differs from one block of rows to another.
    result_bytes: int  # For each element.
    residual_bytes: int
    on_chip: tuple[bool, bool, bool, bool]  # The left operand, the right one, the residuals and the result.


class Plan(NamedTuple):
    """In the order in which the tuner decides."""

    row_cores: int  # The other cores divide the columns.
    chips_by_columns: bool  # The cores that share columns are neighbours, and not those that share rows.
    outermost: str  # "rows" or "columns".
    hold: bool  # The operand of the inner loop is loaded once, and not for each iteration of the outer.
    blocks: int  # Of the sum.
    width: int
    shape: tuple[int, ...]


class Estimate(NamedTuple):
    cycles: float
    scratchpad: int


@lru_cache(maxsize=256)
def plans(p: Problem) -> dict[Plan, Estimate]:
    """All that fit the hardware."""
    lanes = p.npu.array_columns
    widths = {min(lanes << n, p.group) for n in range(5)}
    if p.group < p.columns:
        widths = {
            size for size in (*widths, *range(1, lanes)) if p.group % size == 0 and 2 * size > min(lanes, p.group)
        }
    found = _plans(p, sorted(widths or {1}))
    # Columns of the array that stand idle still beat the CPU.
    narrow = [n for n in (lanes >> k for k in range(1, lanes.bit_length())) if p.group == p.columns or p.group % n == 0]
    return found or _plans(p, [n for n in narrow if n < p.group])


def _plans(p: Problem, widths: Sequence[int]) -> dict[Plan, Estimate]:
    found, everyone = {}, p.npu.all_cores
    splits = [(n, turned) for n in p.splits for turned in (False, True)[: 1 + (p.npu.chips > 1 and 1 < n < everyone)]]
    for split, order, hold, depth, width, tile in itertools.product(
        splits, ("rows", "columns"), (False, True), range(len(p.depths)), widths, p.tiles
    ):
        plan = Plan(*split, order, hold, p.depths[depth][0], width, tile.shape)
        if (estimate := _estimate(p, plan, tile, depth)) is not None:
            found[plan] = estimate
    return found


def prefetched_bytes(own: int, npu: Npu) -> float:
    """Of a core's weights, between layers that keep their tensors on chip, if the kernel's `own` tiles take so many."""
    return max(min(0.7 * npu.scratchpad_bytes - own, npu.scratchpad_bytes / 3), 0)


def divides_weights(plan: Plan, npu: Npu) -> bool:
    """Whether no two chips read the same columns."""
    return plan.row_cores == 1 or (plan.chips_by_columns and npu.cores % plan.row_cores == 0)


def _estimate(p: Problem, plan: Plan, tile: RowTile, depth: int) -> Estimate | None:
    """None if it does not fit, or repeats another plan."""
    npu, grouped, by_rows = p.npu, p.group < p.columns, plan.outermost == "rows"
    across = -(-p.columns // plan.width)
    row_cores, column_cores = min(plan.row_cores, tile.blocks), min(npu.all_cores // plan.row_cores, across)
    down, along = -(-tile.blocks // row_cores), -(-across // column_cores)
    if plan.hold and (plan.blocks > 1 or min(down, along) == 1 or (p.batched if by_rows else grouped)):
        return None
    if not by_rows and (p.batched or min(down, along) == 1):
        return None

    # Each operand: the bytes of its buffer, and those that a core loads in all.
    image, panel, in_blocks = tile.image_bytes[0], p.steps * plan.width, False
    if plan.hold and not by_rows:
        left = (tile.held_bytes[p.splits.index(plan.row_cores)],) * 2
    elif by_rows and not grouped and (plan.blocks == 1 or along > 1):
        left = image * (p.copies if down > 1 else 1), image * down
    else:
        left = tile.image_bytes[depth] * p.copies, tile.image_bytes[depth] * plan.blocks * down * along
        in_blocks = True
    if plan.hold and by_rows:
        right = panel * along, panel * along
    elif not by_rows and plan.blocks == 1:
        right = panel * p.copies, panel * along
    else:
        once = down == 1 == along and plan.blocks == 1
        right = -(-panel // plan.blocks) * (1 if once else p.copies), panel * along * down
    elements = tile.rows * plan.width
    nbytes = p.fixed_bytes + left[0] + right[0] + elements * (p.result_bytes + p.residual_bytes) * p.copies
    if nbytes > npu.scratchpad_bytes or aligned(elements * 4) * p.copies > npu.accumulator_bytes:
        return None
    if tile.rows * p.steps // plan.blocks > MAX_TILE_ELEMENTS:
        return None

    rows = p.rows / tile.blocks if row_cores == 1 else tile.rows
    passes = plan.blocks * p.depths[depth][1] * math.ceil(plan.width / npu.array_columns)
    array = down * along * passes * max(rows, npu.array_rows)
    moved = [left[1], right[1], *(down * along * rows * plan.width * n for n in (p.residual_bytes, p.result_bytes))]
    cores = row_cores * column_cores
    # Tensors on chip are spread over the cores by rows, so cores that divide the rows alike mostly meet their own.
    aligned_rows = row_cores == npu.all_cores
    remote = (1 - 1 / npu.all_cores) * (0.2 if aligned_rows else 1)
    off_chip, on_chip = (cores * sum(n for n, near in zip(moved, p.on_chip) if near == x) for x in (False, True))
    # Each chip has the weights that it reads, but an activation in DRAM lies on one chip.
    chips, weights = -(-cores // npu.cores), cores * moved[1] * (not p.on_chip[1] and not p.batched)
    ahead = min(moved[1], prefetched_bytes(nbytes, npu)) if weights and any(p.on_chip) else 0
    dram = (off_chip - weights + (weights - SPARE_SHARE * cores * ahead) / chips) / npu.dram_bytes_per_cycle
    link = remote * on_chip / chips / npu.link_bytes_per_cycle
    crossing = (off_chip - weights) * (1 - 1 / chips) + on_chip * (1 - 1 / npu.chips) * (0.1 if aligned_rows else 1)
    link = max(link, crossing / npu.chip_link_bytes_per_cycle)
    alone = {False: npu.dram_bytes_per_cycle, True: npu.link_bytes_per_cycle}
    queue = sum(n / alone[near] for n, near in zip(moved[:3], p.on_chip)) - ahead / alone[False]
    # Nothing hides the first tile's loads, or the last tile's epilogue and store.
    rates = {False: npu.dram_bytes_per_cycle / cores, True: npu.link_bytes_per_cycle / max(cores * remote, 1)}
    first_panel = panel / plan.blocks
    first = min(image, left[1] / (down * along * plan.blocks) if in_blocks else image) / rates[p.on_chip[0]]
    first += max(first_panel - ahead, LATE_SHARE * first_panel) / rates[p.on_chip[1]]
    last = elements * ((1 + bool(p.residual_bytes)) / npu.vector_lanes + p.result_bytes / rates[p.on_chip[3]])
    ends = first + last + array / (down * along * plan.blocks) * min((dram / array) ** 8, 1)
    steady = max(array, dram, link, queue) if p.copies > 1 else array + dram + link
    if plan.hold and p.copies > 1:
        # All of the held operand must arrive during the first iteration of the outer loop.
        held, trips = (1, down) if by_rows else (0, along)
        steady = max(steady, (moved[held] - ahead * held) / rates[p.on_chip[held]] + array * (1 - 1 / trips))
    cycles = steady + ends + TRAFFIC_WEIGHT * (dram + link + queue) + TILE_CYCLES * down * along * plan.blocks
    return Estimate(cycles + SHARED_TRAFFIC_WEIGHT * dram * npu.pipeline, nbytes)
