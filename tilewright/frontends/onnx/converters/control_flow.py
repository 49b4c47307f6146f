"""Operators that hold graphs. `captured` are the outer values that those read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.values import KINDS, Operand
from tilewright.frontends.recipes.indexing import flipped
from tilewright.relay_like import Value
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
    """Only the branch that is taken is imported, so the two may differ in their shapes."""
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ModelError(f"its branches have {len(then_branch.outputs)} and {len(else_branch.outputs)} outputs")
    return (then_branch if b.number(condition, "the condition") else else_branch).build(b, [], captured)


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

    def step(b: FoldingBuilder, number: Value, going: Value, values: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        going, *results = body.build(b, [number, going, *values], dict(zip(captured, outer)))
        check_tensors([going, *results[len(carried) :]])
        if going.dtype != "bool":
            raise ModelError(f"its body's condition is {going.dtype}, not bool")
        return Iteration(results[: len(carried)], results[len(carried) :], going)

    return repeat(b, Loop(step, count, condition, carried, [*captured.values()], body.declared[1 + len(carried) :]))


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
    if len(lengths := {shape_of(x)[0] for x in scanned}) > 1:
        raise ModelError(f"the scanned inputs have the lengths {sorted(lengths)}")

    def step(b: FoldingBuilder, number: Value, going: Value, values: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        elements = [b.take(x, number) for x in outer[: len(scanned)]]
        results = body.build(b, [*values, *elements], dict(zip(captured, outer[len(scanned) :])))
        check_tensors(results)
        return Iteration(results[:states], results[states:])

    count, invariant = b.constant(lengths.pop(), "int64"), [*scanned, *captured.values()]
    results = repeat(b, Loop(step, count, None, operands[:states], invariant, body.declared[states:]))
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
    return flipped(b, x, [0]) if backwards and shape_of(x)[0] else x
