"""Runs encoded programs: the checks first, and then the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime.npu import operations
from tilewright.runtime.npu.accesses import Extents, accesses, distinct, phases, pieces, source_extents, whole_table
from tilewright.runtime.npu.assembly import fault
from tilewright.runtime.npu.dataflow import check_dataflow
from tilewright.runtime.npu.encoding import decode
from tilewright.runtime.npu.isa import DRAM, Immediate, Instruction, Load, Matmul, Operand, Reduce, Store, Vector, View
from tilewright.runtime.npu.legality import check_program
from tilewright.runtime.npu.memory import Memory, on_chip_sizes
from tilewright.runtime.npu.timing import Timing, count_cycles

__all__ = ["Simulator", "Timing", "count_cycles"]

_EXACT_STEPS = 256  # This many products of bytes stay below 2**24, so float32 sums them exactly in any order.
# OpenBLAS shares larger products among threads, which on a busy machine wait milliseconds for each other.
_UNTHREADED_MACS = 1 << 18


class Simulator:
    def __init__(self, code: bytes) -> None:
        self.program = decode(code)
        check_program(self.program)
        self._dataflow_is_checked = False

    @cached_property
    def timing(self) -> Timing:
        return count_cycles(self.program)

    def run(self, regions: Sequence[Array]) -> None:
        """Runs the program on `regions`, the bytes of DRAM. If a check fails, none of them has changed."""
        program = self.program
        self._check_regions(regions)
        if not self._dataflow_is_checked:
            used = {region for region, _ in self._furthest} - set(program.constant_regions)
            check_dataflow(program, {region: regions[region].size for region in used})
            self._dataflow_is_checked = True
        banks = {bank: np.zeros(size, np.uint8) for bank, size in on_chip_sizes(program).items()}
        memory = Memory(banks | {(DRAM, n): region for n, region in enumerate(regions)})
        with np.errstate(all="ignore"):
            # Without races, any order of the cores between two barriers gives the same result.
            for phase in phases(program):
                for core, numbers in enumerate(phase):
                    for number in numbers:
                        _execute(program.streams[core][number], core, memory)

    def bytes_used(self, *, written: bool) -> dict[int, int]:
        """For each region of DRAM that it reads, or that it writes: how many bytes from the start it reaches."""
        return {region: end for (region, writes), (end, *_) in self._furthest.items() if writes == written}

    @cached_property
    def _furthest(self) -> dict[tuple[int, bool], tuple[int, int, int]]:
        """How far the reads and the writes of each region reach, and the core and number of the one that does."""
        found: dict[tuple[int, bool], tuple[int, int, int]] = {}
        for core, stream in enumerate(self.program.streams):
            for number, instruction in enumerate(stream):
                for view, extents, writes in accesses(instruction) if isinstance(instruction, Load | Store) else ():
                    if view.space == DRAM:
                        [(_, _, end)] = pieces(core, view, extents)
                        if end > found.get((view.base, writes), (0,))[0]:
                            found[view.base, writes] = end, core, number
        return found

    def _check_regions(self, regions: Sequence[Array]) -> None:
        for n, array in enumerate(regions):
            if not (isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 1):
                raise ExecutionError(f"region {n} of DRAM must be an array of uint8 with one dimension")
            if not array.flags.c_contiguous:
                raise ExecutionError(f"region {n} of DRAM must be contiguous")
        for (region, writes), (end, core, number) in self._furthest.items():
            if region >= len(regions):
                cause = f"it uses region {region} of DRAM, which has {len(regions)} regions"
            elif end > regions[region].size:
                cause = f"it reaches byte {end} of region {region} of DRAM, which has {regions[region].size}"
            elif writes and not regions[region].flags.writeable:
                cause = f"it writes to region {region} of DRAM, which is read-only"
            else:
                continue
            raise fault(self.program, core, number, cause)


def _execute(instruction: Instruction, core: int, memory: Memory) -> None:
    def tile(view: View, extents: Extents) -> Array:
        return memory.read(core, view, extents, view.dtype)

    def value(operand: Operand, extents: Extents) -> Array:
        if isinstance(operand, Immediate):
            return np.array(operand.value, operand.dtype, ndmin=len(extents))
        found = tile(operand, distinct(operand.strides, extents))
        return np.asarray(found.view(np.uint8) != 0) if operand.dtype == "bool" else found

    match instruction:
        case Matmul(target, rows, weights, (y, x, t, k, n), accumulate):
            sums = _product(tile(rows, (y, x, t, k)), tile(weights, (t, k, n)))
            result = tile(target, (y, x, n))
            result[...] = result + sums if accumulate else sums
        case Vector("lookup", target, (View() as table, index), extents):
            values = [value(whole_table(table), (operations.TABLE_ENTRIES,)), value(index, extents)]
            tile(target, extents)[...] = operations.evaluate("lookup", values, target.dtype)
        case Vector(op, target, operands, extents):
            values = [value(operand, extents) for operand in operands]
            tile(target, extents)[...] = operations.evaluate(op, values, target.dtype)
        case Load(target, source, extents, pads, Immediate() as fill) if pads:
            # The source may be the very bytes that the target covers, by way of a shared tensor.
            padded, inner = np.full(extents, value(fill, ())), source_extents(instruction)
            if all(inner):
                padded[tuple(slice(before, before + n) for (before, _), n in zip(pads, inner))] = tile(source, inner)
            tile(target, extents)[...] = padded
        case Load(target, source, extents) | Store(target, source, extents):
            memory.write(core, target, extents, target.dtype, tile(source, extents).copy())
        case Reduce(op, target, source, extents):
            result = operations.reduce(op, value(target, extents), np.broadcast_to(value(source, extents), extents))
            tile(target, distinct(target.strides, extents))[...] = result


def _product(rows: Array, weights: Array) -> Array:
    """By way of floats, which NumPy multiplies far faster than integers."""
    right = weights.astype(np.float32, order="C").reshape(-1, weights.shape[-1])
    left = rows.astype(np.float32, order="C").reshape(-1, len(right))
    sums = np.zeros((len(left), right.shape[1]), np.int32)
    part = np.empty(sums.shape, np.float32)
    for start in range(0, len(right), _EXACT_STEPS):
        steps = slice(start, start + _EXACT_STEPS)
        height = max(1, _UNTHREADED_MACS // right[steps].size)
        for top in range(0, len(left), height):
            np.matmul(left[top : top + height, steps], right[steps], out=part[top : top + height])
        sums += part.astype(np.int32)
    return sums.reshape(*rows.shape[:2], -1)
