"""Open dimensions and state, as the tables that `ir/sized.ll` and its fellows interpret."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.export.constants import Constants, record
from tilewright.runtime.memory import address
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.runtime.sizing import MAX_VALUE, Dimension, Sizing

_OPERATIONS = {
    "number": "NUMBER",
    "dimension": "DIMENSION",
    "+": "ADD",
    "*": "MULTIPLY",
    "//": "DIVIDE",
    "%": "MODULO",
    "min": "MIN",
    "max": "MAX",
}
_SAYINGS = {  # For printf.
    "range": "the dimension %s is %ld, outside its range of %ld to %ld",
    "disagree": "the dimension %s is %ld in input '%s', but %ld in '%s'",
    "fixed": "axis %ld of input '%s' is %ld, but the model takes %ld there",
    "next_value": ", so the state '%s' cannot take its next value",
    "no_element": "the model reads %s, but that input has no such element",
    "no_input": "the model reads %s, but the pointer to that input is null",
    "unset": "the dimension %s has no size; call set_sizes or set_shapes",
    "unprepared": "the shape of output '%s' is new; call prepare, and make room for it",
    "too_large": "the model's tensors are too large",
    "no_memory": "out of memory",
    "text": "%s",
    "size": "%s %s is %ld",
    "but": ", but",
    "when": " when",
    "and": " and",
}
_NUMBER_BYTES = 32  # In a message, with the words around it.


def callers_ports(program: Program) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs and the outputs, without those that are state."""
    hidden = len(program.state)
    return program.inputs[: len(program.inputs) - hidden], program.outputs[: len(program.outputs) - hidden]


def dimensions(program: Program) -> tuple[list[Dimension], list[Dimension]]:
    """Those that the caller sets, and those that are read off the state or from a number in an input."""
    named = {dim for port in callers_ports(program)[0] for dim in port.shape or ()}
    every = program.sizing.dimensions if program.sizing else ()
    own = [each for each in every if each.name in named and not each.element]
    return own, [each for each in every if each not in own]


def shared_tables(data: Constants, variants: Sequence[Program]) -> dict[str, int]:
    """Adds what all variants have in common. Returns the numbers that the IR needs filled in."""
    first, sizings = variants[0], [program.sizing for program in variants if program.sizing]
    own, others = dimensions(first)
    ports, count = (*first.inputs, *first.outputs), len(own) + len(others)
    data.array("%Dimension", (_dimension(data, each, first.inputs) for each in own + others), "@dimensions")
    data.array("i64", [*range(len(own)), -1], "@callers.dimensions")
    data.array("i64", [*range(count), -1], "@all.dimensions")
    for key, text in _SAYINGS.items():
        data.string(text, f"@say.{key}")
    texts = [port.name for port in ports] + [each.text for sizing in sizings for each in sizing.requirements]
    # A message has at most three such texts, and names each dimension once.
    pieces = [*_SAYINGS.values(), *(each.name for each in own + others), *sorted(texts, key=_length)[-1:] * 3]
    return {
        **{f"OP_{name}": number for number, name in enumerate(_OPERATIONS.values())},
        "MAX_VALUE": MAX_VALUE,
        "DIMENSIONS": len(own),
        "ALL_DIMENSIONS": count,
        "SIZES_BYTES": 8 * count,
        "SLOTS": len(first.state),
        "RANK": max((len(port.shape or ()) for port in ports), default=0),
        "FORMULAS": max(len(sizing.formulas) for sizing in sizings),
        "STEPS": max(len(program.steps) for program in variants),
        "PLAN_WORDS": max(sum(2 + 2 * len(step.arguments) for step in program.steps) for program in variants),
        "MESSAGE_BYTES": sum(_length(piece) + _NUMBER_BYTES for piece in pieces),
    }


def sizing_table(data: Constants, program: Program, sizing: Sizing) -> str:
    """A variant's `%Sizing`. Its dimensions are renumbered, so that the caller's come first."""
    own, others = dimensions(program)
    numbers: dict[int | str, int] = {each.name: n for n, each in enumerate(own + others)}
    moved, codes = [numbers[each.name] for each in sizing.dimensions], {op: n for n, op in enumerate(_OPERATIONS)}
    formulas = [
        # A number past the limit is refused whatever it is, so it need not keep bits that an i64 lacks.
        record(codes[op], moved[left] if op == "dimension" else min(left, MAX_VALUE + 1), right)
        for op, left, right in sizing.formulas
    ]
    requirements = [
        record(formula, data.string(text), data.array("i64", [*(moved[n] for n in about), -1]))
        for formula, text, about in sizing.requirements
    ]
    steps = [
        record(step.when, -1 if step.undoes is None else step.undoes, data.array("i64", step.added))
        for step in program.steps
    ]
    slots = [
        record(-1 if slot.initial is None else address(slot.initial) - address(program.weights), slot.in_place)
        for slot in program.state
    ]
    axes = [*([numbers.get(dim, -1) for dim in port.shape or ()] for port in program.inputs), *sizing.outputs]
    fields = record(
        *(data.array("%Formula", formulas), len(formulas), data.array("%Requirement", requirements), len(requirements)),
        *(data.array("%Step", steps), data.array("%Slot", slots)),
        data.array("ptr", [data.array("i64", each) for each in axes]),
        *sizing.memory,
    )
    return data.value(f"%Sizing {fields}")


def _dimension(data: Constants, dimension: Dimension, inputs: Sequence[Port]) -> str:
    first = next((port.name for port in inputs if dimension.name in (port.shape or ())), "")
    position, number = dimension.element or (-1, 0)
    is_signed = position >= 0 and dtypes.to_numpy(inputs[position].dtype).kind == "i"
    limits = dimension.least, dimension.most
    return record(data.string(dimension.name), *limits, data.string(first), position, number, is_signed)


def _length(text: str) -> int:
    return len(text.encode(errors="replace"))
