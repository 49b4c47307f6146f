"""Operators that hold graphs. `captured` are the outer values that those read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, as_region, repeat
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.packed_sequences import Form, PackedSequence, form_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.values import KINDS, AnySequence, Operand
from tilewright.frontends.recipes.indexing import flipped
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, assume
from tilewright.relay_like import Value
from tilewright.relay_like.control import NUMBER
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced


@converter("If")
def if_(
    b: FoldingBuilder,
    condition: Value,
    *,
    then_branch: SourceGraph,
    else_branch: SourceGraph,
    captured: Mapping[str, Any],
) -> Any:
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ModelError(f"its branches have {len(then_branch.outputs)} and {len(else_branch.outputs)} outputs")
    return branch(b, condition, *(partial(each.build, b, [], captured) for each in (then_branch, else_branch)))


@converter("Loop")
def loop(
    b: FoldingBuilder,
    count: Value | None = None,
    condition: Value | None = None,
    *carried: Operand,
    body: SourceGraph,
    captured: Mapping[str, Any],
) -> Any:
    if len(body.outputs) <= len(carried):
        raise ModelError(f"its body has {len(body.outputs)} outputs, too few for a condition and {len(carried)} values")

    def step(number: Value, values: Sequence[Any]) -> Iteration:
        true = b.constant(np.ones(shape_of(condition) if condition else (), bool))
        going, *results = body.build(b, [number, true, *values], captured)
        check_tensors([going, *results[len(carried) :]])
        if going.dtype != "bool":
            raise ModelError(f"its body's condition is {going.dtype}, not bool")
        return Iteration(results[: len(carried)], results[len(carried) :], going)

    return repeat_with_sequences(b, Loop(step, count, condition, carried, body.declared[1 + len(carried) :]))


def repeat_with_sequences(b: FoldingBuilder, loop: Loop) -> list[Any]:
    has_sequences = any(isinstance(x, AnySequence) for x in loop.carried)
    return repeat(b, loop, region=partial(_with_packed, b, loop) if has_sequences else None)


class _Misfit(Exception):
    """A trip has put tensors into these sequences for which their forms have no room."""


def _with_packed(b: FoldingBuilder, loop: Loop) -> list[Any]:
    """The region carries two tensors for each sequence. A first trip, which is thrown away, shows what those hold."""
    if not b.is_symbolic:
        raise NeedsFixedSizes("it carries a sequence")
    seen = {n: [x] for n, x in enumerate(loop.carried) if isinstance(x, AnySequence)}
    with b.inside(b.scope.inner(is_region=True)):
        first = loop.step(b.parameter(NUMBER), loop.carried).carried
    following: Sequence[Any] = first

    def flattened(values: Sequence[Any]) -> list[Any]:
        packed = {n: values[n].packed(b, form) for n, form in forms.items()}
        return [
            *(packed[n].rows if n in packed else x for n, x in enumerate(values)),
            *(x.sizes for x in packed.values()),
        ]

    def gathered(tensors: Sequence[Any]) -> list[Any]:
        count, ragged = len(loop.carried), {n: tuple(size is None for size in x.shape) for n, x in forms.items()}
        sizes = {n: b.reshape_to(x, (tensors[n].shape[0], x.shape[1])) for n, x in zip(forms, tensors[count:])}
        return [PackedSequence(x, sizes[n], ragged[n]) if n in forms else x for n, x in enumerate(tensors[:count])]

    def step(number: Value, tensors: Sequence[Any]) -> Iteration:
        nonlocal following
        following = (result := loop.step(number, gathered(tensors))).carried
        if any(Form.of(form.dtype, [form.shape, *following[n].shapes]) != form for n, form in forms.items()):
            raise _Misfit
        return result._replace(carried=flattened(following))

    while True:
        if not all(isinstance(following[n], AnySequence) for n in seen):
            raise ModelError("its body takes a sequence, and returns something else for it")
        seen = {n: [*sequences, following[n]] for n, sequences in seen.items()}
        forms = {n: form_of(b, *sequences) for n, sequences in seen.items()}
        with suppress(_Misfit):
            results = as_region(b, loop._replace(step=step, carried=flattened(loop.carried)))
            return [*gathered(results), *results[len(loop.carried) + len(forms) :]]


@converter("Scan", since=9)
def scan(
    b: FoldingBuilder,
    *operands: Value,
    body: SourceGraph,
    captured: Mapping[str, Any],
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> Any:
    states = len(operands) - num_scan_inputs
    if not 0 <= states < len(operands) or len(body.outputs) < states:
        raise ModelError(f"{num_scan_inputs} scanned inputs fit neither its {len(operands)} inputs nor its body")
    walks = _walks(operands[states:], scan_input_axes, scan_input_directions)
    scanned = [_reversed(b, _move_axis(b, x, to_axis(axis, x.type.rank), 0), back) for x, axis, back in walks]
    length, *others = (shape_of(x)[0] for x in scanned)
    if not all(assume(other == length) for other in others):
        raise ModelError(f"the scanned inputs have the lengths {[length, *others]}")

    def step(number: Value, values: Sequence[Any]) -> Iteration:
        results = body.build(b, [*values, *[b.take(x, number) for x in scanned]], captured)
        check_tensors(results)
        return Iteration(results[:states], results[states:])

    results = repeat(b, Loop(step, b.constant(length, "int64"), None, operands[:states], body.declared[states:]))
    walks = _walks(results[states:], scan_output_axes, scan_output_directions)
    return results[:states] + [
        _move_axis(b, _reversed(b, x, back), 0, to_axis(to, x.type.rank)) for x, to, back in walks
    ]


@converter("Scan", since=8)
def batched_scan(
    b: FoldingBuilder,
    lengths: Value | None,
    *operands: Value,
    body: SourceGraph,
    captured: Mapping[str, Any],
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
) -> Any:
    """In its first version every operand has a batch axis, and each row a length of its own."""
    if not 0 < num_scan_inputs <= len(operands):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(operands)} inputs")
    if any(x.type.rank < 1 + (n >= len(operands) - num_scan_inputs) for n, x in enumerate(operands)):
        raise ModelError("an input lacks its batch axis or its sequence axis")
    states, (batch, longest) = len(operands) - num_scan_inputs, shape_of(operands[-1])[:2]
    counts = (longest,) * batch if lengths is None else b.integers(lengths, "the sequence lengths")
    if len(counts) != batch or not batch:
        raise ModelError(f"it has {len(counts)} sequence lengths for a batch of {batch}")
    rows, scan_row = [], partial(scan, body=body, captured=captured, num_scan_inputs=num_scan_inputs)
    for row, count in enumerate(counts):
        inputs = [b.take(x, b.constant(row)) for x in operands]
        inputs[states:] = [b.slice_along(x, 0, 0, count) for x in inputs[states:]]
        results = scan_row(b, *inputs, scan_input_directions=directions)
        padded = [b.pad(x, pads=((0, longest - count), *[(0, 0)] * (x.type.rank - 1))) for x in results[states:]]
        rows.append(results[:states] + padded)
    return [b.stack(column) for column in zip(*rows)]


def check_tensors(results: Sequence[Operand]) -> None:
    for each in results:
        if not isinstance(each, Value):
            raise ModelError(f"its body returns {KINDS[type(each)]} in place of a tensor")


def _walks(values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]) -> list[tuple[Value, int, int]]:
    if any(len(each) not in (0, len(values)) for each in (axes, directions)) or not set(directions) <= {0, 1}:
        raise ModelError(f"{len(values)} tensors cannot have the axes {list(axes)} and directions {list(directions)}")
    return list(zip(values, axes or [0] * len(values), directions or [0] * len(values)))


def _move_axis(b: FoldingBuilder, x: Value, source: int, destination: int) -> Value:
    others = replaced(range(x.type.rank), source)
    return b.transposed(x, (*others[:destination], source, *others[destination:]))


def _reversed(b: FoldingBuilder, x: Value, backwards: int) -> Any:
    return flipped(b, x, [0]) if backwards else x
