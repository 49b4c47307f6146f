"""Two programs for one model in one file, with one copy of the weights that they pack alike."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.memory import allocate
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import Formula


def with_general(program: Program, general: Program) -> Program:
    """Neither has state. What only the second needs goes behind the weights of the first."""
    assert general.sizing is not None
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

    formulas = list(general.sizing.formulas)

    def moved_tensor(place: tuple[int, int]) -> tuple[int, int]:
        if place[0] != abi.WEIGHTS:
            return place
        formulas.append(Formula("number", moved[formulas[place[1]].left]))
        return abi.WEIGHTS, len(formulas) - 1

    steps = tuple(
        replace(step, arguments=tuple((base, moved[at] if base == abi.WEIGHTS else at) for base, at in step.arguments))
        for step in general.steps
    )
    flow = tuple(control.converted(int, moved_tensor) for control in general.flow)
    sizing = replace(general.sizing, formulas=tuple(formulas))
    return replace(
        program, weights=block, general=replace(general, steps=steps, flow=flow, sizing=sizing, weights=block)
    )


def _pieces(program: Program) -> Iterator[tuple[int, Array]]:
    """Each runs from a place that something reads to the next."""
    formulas = program.sizing.formulas if program.sizing else ()
    starts = {at for step in program.steps for base, at in step.arguments if base == abi.WEIGHTS}
    starts |= {formulas[at].left for control in program.flow for base, at in control.tensors if base == abi.WEIGHTS}
    for start, end in pairwise([*sorted(starts), program.weights.nbytes]):
        yield start, program.weights[start:end]


def _digest(piece: Array) -> bytes:
    return hashlib.sha256(piece.data).digest()
