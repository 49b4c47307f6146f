"""The ways to tile a product for the array, and an estimate of the cycles that each takes."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import MAX_TILE_ELEMENTS
from tilewright.targets.npu.memory import aligned

ROW_CORES = (1, 2, 4)
TILE_CYCLES = 12  # A tile's share of the latencies that are not hidden.
TRAFFIC_WEIGHT = 0.08  # Even transfers that are hidden on average get in each other's way.


class RowTile(NamedTuple):
    shape: tuple[int, ...]
    blocks: int  # The tiles that cover the result's rows.
    rows: int
    image_bytes: tuple[int, ...]  # Of the left operand's tile, for each of the problem's `depths`.
    held_bytes: tuple[int, ...]  # Of all of it that a core needs, for each of `ROW_CORES`.


@dataclass(frozen=True)
class Problem:
    npu: Npu
    fixed_bytes: int  # Of the scratchpad, that any plan needs beside its tiles.
    copies: int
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
    lanes, found = p.npu.array_columns, {}
    widths = {min(lanes << n, p.group) for n in range(5)}
    if p.group < p.columns:
        widths = {
            size for size in (*widths, *range(1, lanes)) if p.group % size == 0 and 2 * size > min(lanes, p.group)
        }
    splits = [n for n in ROW_CORES if n <= p.npu.cores]
    for cores, order, hold, depth, width, tile in itertools.product(
        splits, ("rows", "columns"), (False, True), range(len(p.depths)), sorted(widths or {1}), p.tiles
    ):
        plan = Plan(cores, order, hold, p.depths[depth][0], width, tile.shape)
        if (estimate := _estimate(p, plan, tile, depth)) is not None:
            found[plan] = estimate
    return found


def _estimate(p: Problem, plan: Plan, tile: RowTile, depth: int) -> Estimate | None:
    """None if it does not fit, or repeats another plan."""
    npu, grouped, by_rows = p.npu, p.group < p.columns, plan.outermost == "rows"
    across = -(-p.columns // plan.width)
    row_cores, column_cores = min(plan.row_cores, tile.blocks), min(npu.cores // plan.row_cores, across)
    down, along = -(-tile.blocks // row_cores), -(-across // column_cores)
    if plan.hold and (plan.blocks > 1 or min(down, along) == 1 or (p.batched if by_rows else grouped)):
        return None
    if not by_rows and (p.batched or min(down, along) == 1):
        return None

    # Each operand: the bytes of its buffer, and those that a core loads in all.
    image, panel = tile.image_bytes[0], p.steps * plan.width
    if plan.hold and not by_rows:
        left = (tile.held_bytes[ROW_CORES.index(plan.row_cores)],) * 2
    elif by_rows and not grouped and (plan.blocks == 1 or along > 1):
        left = image * (p.copies if down > 1 else 1), image * down
    else:
        left = tile.image_bytes[depth] * p.copies, tile.image_bytes[depth] * plan.blocks * down * along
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
    remote = (1 - 1 / npu.cores) * (0.2 if row_cores == npu.cores else 1)
    dram = cores * sum(n for n, near in zip(moved, p.on_chip) if not near) / npu.dram_bytes_per_cycle
    link = cores * remote * sum(n for n, near in zip(moved, p.on_chip) if near) / npu.link_bytes_per_cycle
    queue = sum(moved[:3]) / min(npu.dram_bytes_per_cycle, npu.link_bytes_per_cycle)
    # Nothing hides the first tile's loads, or the last tile's epilogue and store.
    first = image * (max(cores * remote, 1) if p.on_chip[0] else cores)
    first += min(panel / plan.blocks, p.steps * npu.array_columns if plan.hold and by_rows else panel) * cores
    last = elements * (1 + bool(p.residual_bytes) + (max(cores * remote, 1) if p.on_chip[3] else cores))
    ends = (
        first / npu.dram_bytes_per_cycle
        + last / npu.vector_lanes
        + array / (down * along * plan.blocks) * (dram > array)
    )
    steady = max(array, dram, link, queue) if p.copies > 1 else array + dram + link
    if plan.hold and p.copies > 1:
        # All of the held operand must arrive during the first iteration of the outer loop.
        held, trips = (1, down) if by_rows else (0, along)
        rate = (
            npu.link_bytes_per_cycle / max(cores * remote, 1) if p.on_chip[held] else npu.dram_bytes_per_cycle / cores
        )
        steady = max(steady, moved[held] / rate + array * (1 - 1 / trips))
    cycles = steady + ends + TRAFFIC_WEIGHT * (dram + link + queue) + TILE_CYCLES * down * along * plan.blocks
    return Estimate(cycles, nbytes)
