"""Finds reads of bytes that nothing wrote, and races between cores. Both checks are exact to the byte.

No address depends on data, so a program that passes once passes with any input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.npu.accesses import Bank, Extents, Piece, accesses, distinct, phases, pieces
from tilewright.runtime.npu.assembly import fault, instruction_text
from tilewright.runtime.npu.isa import DRAM, ITEMSIZES, SCRATCHPAD, InstructionError, NpuProgram, View
from tilewright.runtime.npu.memory import Memory, on_chip_sizes


class _Use(NamedTuple):
    core: int
    number: int
    view: View
    extents: Extents
    writes: bool
    parts: list[Piece]


def check_dataflow(program: NpuProgram, region_sizes: Mapping[int, int]) -> None:
    """`region_sizes` has each region that the program uses, but for the constant ones."""
    sizes = on_chip_sizes(program) | {(DRAM, region): size for region, size in region_sizes.items()}
    flags = {bank: bytearray(size) for bank, size in sizes.items()}
    written = Memory({bank: np.frombuffer(data, np.uint8) for bank, data in flags.items()})
    marks = Memory({bank: np.zeros(size, np.uint8) for bank, size in sizes.items()})
    for region, offset, size in program.given:
        if region in region_sizes:
            written.banks[DRAM, region][offset : offset + size] = 1
    for phase in phases(program):
        uses = list(_uses(program, phase))
        _check_races(program, _contested(uses), marks)
        for use in uses:
            # Mostly the whole bounding range has been written, which `find` sees far sooner than a strided view.
            if all(flags[bank].find(0, lo, hi) < 0 for bank, lo, hi in use.parts):
                continue
            if use.writes:
                _set(written, use, _repeated(use, 1))
            elif (missing := _get(written, use) ^ _repeated(use, 1)).any():
                raise fault(program, use.core, use.number, f"it reads {_first(use, missing)}, which is uninitialised")


def _uses(program: NpuProgram, phase: tuple[range, ...]) -> Iterator[_Use]:
    for core, numbers in enumerate(phase):
        for number in numbers:
            for view, extents, writes in accesses(program.streams[core][number]):
                if view.space != DRAM or view.base not in program.constant_regions:
                    yield _Use(core, number, view, distinct(view.strides, extents), writes, pieces(core, view, extents))


def _contested(uses: list[_Use]) -> list[_Use]:
    """The uses that may race, going by one bounding range for each core's reads of a bank, and one for its writes."""
    bounds: dict[Bank, dict[tuple[int, bool], tuple[int, int]]] = defaultdict(dict)
    for use in uses:
        for bank, lo, hi in use.parts:
            least, most = bounds[bank].get((use.core, use.writes), (lo, hi))
            bounds[bank][use.core, use.writes] = min(least, lo), max(most, hi)
    return [
        use
        for use in uses
        if any(
            core != use.core and (writes or use.writes) and least < hi and lo < most
            for bank, lo, hi in use.parts
            for (core, writes), (least, most) in bounds[bank].items()
        )
    ]


def _check_races(program: NpuProgram, uses: list[_Use], marks: Memory) -> None:
    """A byte's mark is one more than the core that writes it. All writes come first, so that every read meets them."""
    for use in sorted(uses, key=lambda use: not use.writes):
        found = np.frombuffer(_get(marks, use).tobytes(), np.uint8)
        if (found[found != use.core + 1]).any():
            raise _race(program, use, uses, marks)
        if use.writes:
            _set(marks, use, _repeated(use, use.core + 1))
    _clear(marks, uses)


def _clear(marks: Memory, uses: list[_Use]) -> None:
    for bank, lo, hi in (part for each in uses for part in each.parts):
        marks.banks[bank][lo:hi] = 0


def _race(program: NpuProgram, use: _Use, uses: list[_Use], marks: Memory) -> InstructionError:
    _clear(marks, uses)
    _set(marks, use, _repeated(use, 1))
    rivals = (each for each in uses if each.core != use.core and (each.writes or use.writes))
    rival = next(each for each in rivals if _get(marks, each).any())
    (earlier, later), verbs = sorted((use, rival), key=lambda each: each.core), ("reads", "writes")
    cause = (
        f"a race: it {verbs[later.writes]} {_first(rival, _get(marks, rival))}, which instruction {earlier.number} of "
        f"core {earlier.core} {verbs[earlier.writes]} with no barrier between them\n"
        f"  {instruction_text(program.streams[earlier.core][earlier.number])}"
    )
    return fault(program, later.core, later.number, cause)


def _get(memory: Memory, use: _Use) -> Array:
    """The bytes of each element together, as one unsigned integer."""
    return memory.read(use.core, use.view, use.extents, f"<u{ITEMSIZES[use.view.dtype]}")


def _set(memory: Memory, use: _Use, values: Array | int) -> None:
    memory.write(use.core, use.view, use.extents, f"<u{ITEMSIZES[use.view.dtype]}", values)


def _repeated(use: _Use, byte: int) -> int:
    return int.from_bytes(bytes([byte]) * ITEMSIZES[use.view.dtype])


def _first(use: _Use, flagged: Array) -> str:
    """Names the first byte of a tile that is not zero in `flagged`."""
    space, dtype, offset, strides, base, stripe = use.view
    element, byte = divmod(int(np.flatnonzero(np.frombuffer(flagged.tobytes(), np.uint8))[0]), ITEMSIZES[dtype])
    index = np.unravel_index(element, use.extents)
    address = offset + byte + sum(int(i) * stride for i, stride in zip(index, strides))
    if space == DRAM:
        return f"byte {address} of region {base} of DRAM"
    if stripe:
        return f"byte {base + address % stripe} of the {SCRATCHPAD} of core {address // stripe}"
    return f"byte {address} of the {space} of core {use.core}"
