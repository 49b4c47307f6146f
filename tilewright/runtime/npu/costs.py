"""How long each instruction takes once it has started."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.runtime.npu.accesses import Extents, distinct, reach, source_extents
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import DRAM, ITEMSIZES, Load, Matmul, NpuProgram, Reduce, Store, Vector, View
from tilewright.runtime.npu.operations import VECTOR_OPS


class Crossing(NamedTuple):
    """A transfer's use of one channel."""

    channel: str  # "dram", "link" or "chip_link".
    chip: int  # Whose it is. The link between the chips has 0.
    moved: int  # Bytes.
    cycles: int


class TransferCost(NamedTuple):
    crossings: tuple[Crossing, ...]
    queue_cycles: int
    latency: int


class MatmulCost(NamedTuple):
    first_weights: int  # Cycles to load the weights of the first pass.
    rows: int  # Cycles of one pass.
    passes: int
    cycles: int  # From the start of the first pass to the end of the last.


def transfer_cost(transfer: Load | Store, core: int, program: NpuProgram) -> TransferCost:
    if isinstance(transfer, Load):
        outside, inner = transfer.source, source_extents(transfer)
    else:
        outside, inner = transfer.target, transfer.extents
    hardware, chip, itemsize = program.hardware, program.chip_of(core), ITEMSIZES[outside.dtype]
    size, padded = itemsize * math.prod(inner), itemsize * math.prod(transfer.extents)

    def within(first: int, cores: int) -> int:
        start = first * outside.stripe - outside.offset
        return size and _bytes_within(outside.dtype, outside.strides, inner, start, start + cores * outside.stripe)

    if outside.space == DRAM:
        rate, run = hardware.dram_bytes_per_cycle, _run_bytes(itemsize, outside.strides, inner)
        near = Crossing("dram", outside.stripe, size, size // run * _ceil(run, rate) if size else 0)
        far, latency = size * (outside.stripe != chip), hardware.dram_latency
        cycles = near.cycles + _ceil(padded - size, rate)
    else:
        on_chip = within(chip * hardware.cores - program.first_core, hardware.cores) if hardware.chips > 1 else size
        rate, remote = hardware.link_bytes_per_cycle, on_chip - within(core, 1)
        near = Crossing("link", chip, remote, _ceil(remote, rate))
        far, latency, cycles = size - on_chip, hardware.link_latency, _ceil(padded, rate)
    if not far:
        return TransferCost((near,), cycles, latency)
    between = Crossing("chip_link", 0, far, _ceil(far, hardware.chip_link_bytes_per_cycle))
    return TransferCost((near, between), max(cycles, between.cycles), latency + hardware.chip_link_latency)


def matmul_cost(matmul: Matmul, hardware: Npu) -> MatmulCost:
    y, x, t, k, n = matmul.extents
    depth, rows = hardware.array_rows, y * x
    per_step = 1 if n == 1 or matmul.weights.strides[2] == 1 else n
    full, tail = divmod(k, depth)
    full_load, tail_load = depth * per_step, max(depth, tail * per_step)
    first = full_load if full else tail_load
    # Each pass but the first starts when the one before it is over and its own weights are in.
    gaps = t * (full * max(rows, full_load) + (max(rows, tail_load) if tail else 0)) - max(rows, first)
    return MatmulCost(first, rows, t * _ceil(k, depth), gaps + rows)


def vector_cycles(instruction: Vector | Reduce, hardware: Npu) -> int:
    op, target, extents = VECTOR_OPS[instruction.op], instruction.target, instruction.extents
    operands = (target, *instruction.operands) if isinstance(instruction, Vector) else (target, instruction.source)
    last, lanes, factor = extents[-1] if extents else 1, hardware.vector_lanes, op.cycles
    for operand in operands:
        itemsize = ITEMSIZES[operand.dtype]
        if itemsize == 8 and not op.fused:
            factor = 2 * op.cycles
        if isinstance(operand, View) and operand.strides and operand.strides[-1] not in (0, itemsize):
            lanes = 1
    cycles = math.prod(extents[:-1]) * _ceil(last, lanes) * factor
    if isinstance(instruction, Reduce) and last > 1 and not target.strides[-1]:
        cycles += math.prod(distinct(target.strides, extents)) * (hardware.vector_lanes - 1).bit_length()
    return cycles


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=1 << 14)
def _run_bytes(itemsize: int, strides: tuple[int, ...], extents: Extents) -> int:
    run = itemsize
    for stride, extent in zip(reversed(strides), reversed(extents)):
        if extent > 1 and stride != run:
            break
        run *= extent
    return run


@lru_cache(maxsize=1 << 14)
def _bytes_within(dtype: str, strides: tuple[int, ...], extents: Extents, start: int, stop: int) -> int:
    """How many of a tile's bytes lie from `start` up to `stop`, counted from its offset."""
    itemsize, (lo, hi) = ITEMSIZES[dtype], reach(dtype, strides, extents)
    if hi <= start or stop <= lo:
        return 0
    if start <= lo and hi <= stop:
        return itemsize * math.prod(extents)
    run, runs = _run_bytes(itemsize, strides, extents), np.zeros(1, np.int64)
    for stride, extent in zip(strides, extents):
        if runs.size * run < itemsize * math.prod(extents):
            runs = np.add.outer(runs, np.arange(extent) * stride).ravel()
    return int(np.maximum(np.minimum(runs + run, stop) - np.maximum(runs, start), 0).sum())
