"""`reduce`. The usual bodies become the graph's reductions, and any other is applied to pairs until one is left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.formulas import position_of
from tilewright.frontends.stablehlo.blocks import Body
from tilewright.frontends.stablehlo.images import channels_first
from tilewright.frontends.stablehlo.operands import Operand, compact, number_in, part, sizes, stretched, whole
from tilewright.frontends.stablehlo.regions import applied, check_scalar_regions, combiner, extreme_of, promoted
from tilewright.frontends.stablehlo.table import converter
from tilewright.relay_like import Value

_REDUCTIONS = {"add": "reduce_sum", "multiply": "reduce_prod", "maximum": "reduce_max", "minimum": "reduce_min"}


def is_identity(start: Value, kind: str | None) -> bool:
    """Whether to combine a value with `start` leaves it as it is."""
    low, high = (-math.inf, math.inf) if dtypes.is_float(start.dtype) else dtypes.integer_range(start.dtype)
    return kind in _REDUCTIONS and number_in(start) == {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[kind]


@converter("reduce", lazy=True, check=check_scalar_regions)
def reduce(
    b: FoldingBuilder, *operands: Operand, dimensions: Sequence[int], bodies: Sequence[Body]
) -> Sequence[Operand]:
    """The operands are the tensors, and then the value from which each starts."""
    [body], count, axes = bodies, len(operands) // 2, sorted(dimensions)
    values, starts = (promoted(b, body, [whole(b, x) for x in half]) for half in (operands[:count], operands[count:]))
    if any(operands[0].shape[axis] == 0 for axis in axes):
        kept = [size for axis, size in enumerate(sizes(operands[0])) if axis not in axes]
        return [stretched(start, kept) for start in starts]
    kinds = [combiner(body.block, position) for position in range(count)]
    if all(kind in _REDUCTIONS for kind in kinds):
        results = [_reduced(b, _REDUCTIONS[str(kind)], x, axes) for kind, x in zip(kinds, values)]
        return results if all(map(is_identity, starts, kinds)) else applied(b, body, [*starts, *results])
    extreme = extreme_of(body.block) if len(axes) == 1 else None
    if extreme and is_identity(starts[0], extreme) and number_in(starts[1]) == 0 and _counts(b, operands[1], axes[0]):
        position = position_of(b, _REDUCTIONS[extreme], values[0], axis=axes[0], keepdims=False)
        return [b.call(_REDUCTIONS[extreme], values[0], axes=axes), b.convert(position, values[1].dtype)]
    return applied(b, body, [*starts, *_in_pairs(b, body, values, axes)])


def _reduced(b: FoldingBuilder, op: str, x: Value, axes: Sequence[int]) -> Any:
    order = channels_first(b, x)
    if axes and sorted(order[2:]) == axes and order[0] < order[1]:  # A global pool.
        return b.call(op, b.transposed(x, order), axes=tuple(range(2, len(order))))
    return b.call(op, x, axes=axes)


def _counts(b: FoldingBuilder, x: Operand, axis: int) -> bool:
    """Whether each element is its own position along `axis`."""
    shape, value = sizes(x), compact(x)
    if not b.is_constant(value):
        return False
    positions = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return bool((b.array(value, "the positions") == positions).all())


def _in_pairs(b: FoldingBuilder, body: Body, values: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    """Neighbours are combined, so the body must be associative but need not commute."""
    shape = shape_of(values[0])
    others = [axis for axis in range(len(shape)) if axis not in axes]
    kept, length = [shape[axis] for axis in others], math.prod(shape[axis] for axis in axes)
    rows: list[Any] = [b.reshaped(b.transposed(x, [*axes, *others]), [length, *kept]) for x in values]
    while length > 1:
        pairs, odd = divmod(length, 2)
        combined = applied(b, body, [part(b, x, 0, first, pairs, 2) for first in (0, 1) for x in rows])
        rows = [b.concat(new, part(b, x, 0, length - 1, 1), axis=0) if odd else new for new, x in zip(combined, rows)]
        length = pairs + odd
    return [b.reshaped(x, kept) for x in rows]


@converter("map", check=check_scalar_regions)
def map_(b: FoldingBuilder, *operands: Value, dimensions: Sequence[int], bodies: Sequence[Body]) -> list[Value]:
    """`dimensions` are always all."""
    return applied(b, bodies[0], operands)
