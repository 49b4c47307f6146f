"""The rules that each instruction must keep on its own, and that barriers must meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tilewright import dtypes
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.accesses import Extents, accesses, phases, reach, source_extents
from tilewright.runtime.npu.assembly import fault
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import DRAM, ITEMSIZES, SCRATCHPAD, SHARED, InstructionError, NpuProgram, View
from tilewright.runtime.npu.operations import check_types

_ON_CHIP, _OUTSIDE = (SCRATCHPAD, isa.ACCUMULATOR), (DRAM, SHARED)
_RANGES = {dtype: dtypes.integer_range(dtype) for dtype in ITEMSIZES if not dtypes.is_float(dtype)}


def check_program(program: NpuProgram) -> None:
    for core, stream in enumerate(program.streams):
        for number, instruction in enumerate(stream):
            try:
                _check_form(instruction, program)
                for view, extents, writes in accesses(instruction):
                    _check_tile(view, extents, writes, program)
            except InstructionError as error:
                raise fault(program, core, number, error) from None
    phases(program)


def _check_form(instruction: isa.Instruction, program: NpuProgram) -> None:
    match instruction:
        case isa.Matmul():
            _check_matmul(instruction, program.hardware)
        case isa.Vector():
            _check_vector(instruction)
        case isa.Load():
            _check_load(instruction)
        case isa.Store():
            _check_transfer(instruction, _OUTSIDE, _ON_CHIP)
        case isa.Reduce(op, target, source):
            _check_ends(instruction, _ON_CHIP, _ON_CHIP)
            integers = dtypes.is_integer(source.dtype) and dtypes.is_integer(target.dtype)
            widens = integers and ITEMSIZES[source.dtype] < ITEMSIZES[target.dtype]
            check_types(op, (target.dtype, target.dtype, target.dtype if widens else source.dtype))
        case isa.Mark(layer) if layer >= len(program.layers):
            raise InstructionError(f"the program has {len(program.layers)} layers")


def _check_matmul(matmul: isa.Matmul, hardware: Npu) -> None:
    target, rows, weights, extents, _ = matmul
    if len(extents) != 5 or min(extents) < 1:
        raise InstructionError("a matmul has five extents of at least 1: y, x, t, k and n")
    _check_view("the target", target, (isa.ACCUMULATOR,), 3)
    _check_view("the tile of rows", rows, (SCRATCHPAD,), 4)
    _check_view("the tile of weights", weights, (SCRATCHPAD,), 3)
    if target.dtype != "int32" or not {rows.dtype, weights.dtype} <= {"int8", "uint8"}:
        raise InstructionError("the array multiplies int8 or uint8, and sums in int32")
    k, n = extents[3:]
    if n > hardware.array_columns:
        raise InstructionError(f"n is {n}, and the array has {hardware.array_columns} columns")
    if (n > 1 and target.strides[2] != 4) or (k > 1 and rows.strides[3] != 1):
        raise InstructionError("the target must be contiguous along n, and the rows along k")


def _check_vector(vector: isa.Vector) -> None:
    op, target, operands, extents = vector
    _check_extents(extents)
    check_types(op, (target.dtype, *[operand.dtype for operand in operands]))
    _check_view("the target", target, _ON_CHIP, len(extents))
    if op == "lookup":
        table, operands = operands[0], operands[1:]
        if not isinstance(table, View) or table.space not in _ON_CHIP or any(table.strides):
            raise InstructionError("the table must be a view of its first element on chip, with strides of 0")
    for operand in operands:
        if isinstance(operand, View):
            _check_view("an operand", operand, _ON_CHIP, len(extents))
        else:
            _check_immediate(operand)


def _check_load(load: isa.Load) -> None:
    _check_transfer(load, (SCRATCHPAD,), _OUTSIDE)
    if load.pads and (len(load.pads) != len(load.extents) or min(source_extents(load)) < 0):
        raise InstructionError("each extent needs one pair of pads, which together are no larger than it")
    if load.fill is not None or any(map(any, load.pads)):
        if not isinstance(load.fill, isa.Immediate) or load.fill.dtype != load.target.dtype:
            raise InstructionError(f"the fill must be an immediate {load.target.dtype}")
        _check_immediate(load.fill)


def _check_transfer(transfer: isa.Load | isa.Store, targets: Sequence[str], sources: Sequence[str]) -> None:
    _check_ends(transfer, targets, sources)
    if transfer.target.dtype != transfer.source.dtype:
        raise InstructionError(f"a transfer cannot convert {transfer.source.dtype} to {transfer.target.dtype}")


def _check_ends(instruction: isa.Load | isa.Store | isa.Reduce, targets: Sequence[str], sources: Sequence[str]) -> None:
    _check_extents(instruction.extents)
    _check_view("the target", instruction.target, targets, len(instruction.extents))
    _check_view("the source", instruction.source, sources, len(instruction.extents))


def _check_extents(extents: Extents) -> None:
    if len(extents) > isa.MAX_RANK or min(extents, default=1) < 1:
        raise InstructionError(f"a tile has at most {isa.MAX_RANK} extents, each at least 1")


def _check_view(role: str, view: View, spaces: Sequence[str], rank: int) -> None:
    if view.space not in spaces:
        raise InstructionError(f"{role} lies in {view.space}, and must lie in {' or '.join(spaces)}")
    if len(view.strides) != rank:
        raise InstructionError(f"{role} has {len(view.strides)} strides for {rank} extents")


def _check_immediate(operand: isa.Immediate) -> None:
    if operand.dtype in _RANGES:
        least, most = _RANGES[operand.dtype]
        if not least <= operand.value <= most:
            raise InstructionError(f"{operand.value} does not fit {operand.dtype}")


def _check_tile(view: View, extents: Extents, writes: bool, program: NpuProgram) -> None:
    space, dtype, offset, strides, base, stripe = view
    hardware = program.hardware
    lo, hi = _checked_reach(dtype, strides, extents, writes)
    lo, hi = lo + offset, hi + offset
    if lo < 0 or base < 0:
        raise InstructionError(f"a tile in {space} starts at a negative address")
    if space == DRAM:
        if writes and base in program.constant_regions:
            raise InstructionError(f"it writes to region {base} of DRAM, which is constant")
        if not 0 <= stripe < hardware.chips:
            raise InstructionError(f"it uses the DRAM of chip {stripe}, and the chips are 0 to {hardware.chips - 1}")
        return
    if space == SHARED:
        if hi > stripe * (cores := len(program.streams)):
            raise InstructionError(f"a tile reaches byte {hi} of a shared tensor of {cores} x {stripe} bytes")
        space, hi = SCRATCHPAD, base + min(hi, stripe)
    elif base or stripe:
        raise InstructionError(f"a view of the {space} has neither a base nor a stripe")
    capacity = hardware.scratchpad_bytes if space == SCRATCHPAD else hardware.accumulator_bytes
    if hi > capacity:
        raise InstructionError(f"a tile does not fit: it reaches byte {hi} of the {space}, which has {capacity}")


@lru_cache(maxsize=1 << 14)
def _checked_reach(dtype: str, strides: tuple[int, ...], extents: Extents, writes: bool) -> tuple[int, int]:
    if math.prod(extents) > isa.MAX_TILE_ELEMENTS:
        raise InstructionError(f"a tile has at most {isa.MAX_TILE_ELEMENTS} elements, not {math.prod(extents)}")
    if writes and _overlaps_itself(ITEMSIZES[dtype], strides, extents):
        raise InstructionError("the target overlaps itself")
    return reach(dtype, strides, extents)


def _overlaps_itself(itemsize: int, strides: tuple[int, ...], extents: Extents) -> bool:
    axes = sorted((abs(stride), extent) for stride, extent in zip(strides, extents) if extent > 1)
    covered, nested = itemsize, True
    for stride, extent in axes:
        nested &= stride >= covered
        covered += stride * (extent - 1)
    if nested or covered < itemsize * math.prod(extents):
        return not nested
    # Axes that interleave may still miss each other, which only their addresses tell.
    addresses = sum(np.ix_(*[np.arange(extent) * stride for stride, extent in axes]))
    return bool(np.diff(np.sort(addresses, axis=None)).min() < itemsize)
