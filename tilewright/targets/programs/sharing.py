"""Several programs for one model, with one copy of the weights that they pack alike."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from weakref import WeakValueDictionary

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.memory import address, allocate
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import Formula


def with_general(program: Program, general: Program) -> Program:
    """In one file. Neither has state. What only the second needs goes behind the weights of the first."""
    offsets = {_digest(piece): start for start, piece in _pieces(program)}
    moved, added, end = {}, [], abi.aligned(program.weights.nbytes)
    for start, piece in _pieces(general):
        moved[start] = offsets.setdefault(_digest(piece), end)
        if moved[start] == end:
            added.append((end, piece))
            end += abi.aligned(piece.nbytes)
    block = allocate(end)
    for start, piece in [(0, program.weights), *added]:
        block[start : start + piece.nbytes] = piece
    return replace(program, weights=block, general=_moved(general, block, moved))


class WeightPool:
    """For programs that run on the CPU of this process, and are never saved. It keeps nothing alive by itself."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[bytes, Array] = WeakValueDictionary()

    def share(self, program: Program) -> Program:
        """It keeps only the weights that no earlier program has."""
        if program.state:
            return program
        pieces = {start: (_digest(piece), piece) for start, piece in _pieces(program)}
        used = {digest: self._held.get(digest, piece) for digest, piece in pieces.values()}
        own, block = {digest: piece for digest, piece in pieces.values() if digest not in self._held}, program.weights
        if len(own) < len(used):
            starts = [0, *accumulate(abi.aligned(piece.nbytes) for piece in own.values())]
            block = allocate(starts[-1])
            for start, (digest, piece) in zip(starts, own.items()):
                used[digest] = block[start : start + piece.nbytes]
                used[digest][...] = piece
        self._held.update(used)
        moved = {start: address(used[digest]) - address(block) for start, (digest, _) in pieces.items()}
        return replace(_moved(program, block, moved), pooled=tuple(used.values()))


def _moved(program: Program, block: Array, moved: Mapping[int, int]) -> Program:
    """`moved` has each piece's offset from the new block."""
    formulas = list(program.sizing.formulas if program.sizing else ())

    def moved_tensor(place: tuple[int, int]) -> tuple[int, int]:
        if place[0] != abi.WEIGHTS:
            return place
        formulas.append(Formula("number", moved[formulas[place[1]].left]))
        return abi.WEIGHTS, len(formulas) - 1

    steps = tuple(
        replace(step, arguments=tuple((base, moved[at] if base == abi.WEIGHTS else at) for base, at in step.arguments))
        for step in program.steps
    )
    flow = tuple(control.converted(int, moved_tensor) for control in program.flow)
    sizing = program.sizing and replace(program.sizing, formulas=tuple(formulas))
    return replace(program, steps=steps, flow=flow, sizing=sizing, weights=block)


def _pieces(program: Program) -> Iterator[tuple[int, Array]]:
    """Each runs from a place that something reads to the next."""
    formulas = program.sizing.formulas if program.sizing else ()
    starts = {at for step in program.steps for base, at in step.arguments if base == abi.WEIGHTS}
    starts |= {formulas[at].left for control in program.flow for base, at in control.tensors if base == abi.WEIGHTS}
    for start, end in pairwise([*sorted(starts), program.weights.nbytes]):
        yield start, program.weights[start:end]


def _digest(piece: Array) -> bytes:
    return hashlib.sha256(piece.data).digest()
