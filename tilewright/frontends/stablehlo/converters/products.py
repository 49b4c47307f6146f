"""`dot_general`, as a matrix product whose operands are arranged so that little has to move."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.operands import is_always
from tilewright.frontends.stablehlo.table import converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.ops.quantized import BYTES


class _Factor(NamedTuple):
    value: Value
    summed: Sequence[int]
    places: dict[int, int]  # For each of its other axes, in their order, the result's axis.

    @property
    def sums_last_axis(self) -> bool:
        return self.value.type.rank - 1 in self.summed


def multiplied(b: FoldingBuilder, op: str, x: Value, y: Value, dtype: str, **attrs: Any) -> Value:
    """A `matmul` or `conv` whose result is a `dtype`. It is computed in that, unless an operand is wider."""
    if dtype == "int32" and x.dtype in BYTES and y.dtype in BYTES and op != "conv_transpose":
        return cast(Value, b.call(f"integer_{op}", x, y, b.constant(0, x.dtype), **attrs))
    widest = max(dtype, x.dtype, y.dtype, key=lambda each: (dtypes.is_float(each), dtypes.BITS[each]))
    if len({dtype, x.dtype, y.dtype} & {"float16", "bfloat16"}) == 2 and widest != "float64":
        widest = "float32"
    widest = "int32" if widest == "bool" else widest
    return b.convert(b.call(op, b.convert(x, widest), b.convert(y, widest), **attrs), dtype)


@converter("dot_general")
def dot_general(
    b: FoldingBuilder,
    x: Value,
    y: Value,
    *,
    lhs_batching_dimensions: Sequence[int],
    rhs_batching_dimensions: Sequence[int],
    lhs_contracting_dimensions: Sequence[int],
    rhs_contracting_dimensions: Sequence[int],
    dtype: str,
) -> Value:
    """The result has the batch axes, then the other axes of `x`, and then those of `y`."""
    left = _factor(x, lhs_batching_dimensions, lhs_contracting_dimensions, len(lhs_batching_dimensions))
    right = _factor(y, rhs_batching_dimensions, rhs_contracting_dimensions, len(left.places))
    for own, other in zip((*lhs_batching_dimensions, *left.summed), (*rhs_batching_dimensions, *right.summed)):
        check_same([x.shape[own]], [y.shape[other]], f"axis {own} of {x.type} and {other} of {y.type} differ")
    # JAX orders the operands of an einsum as it likes. Weights belong on the right, and attention's scores on the left.
    left, right = sorted((left, right), key=lambda each: (b.is_constant(each.value), not each.sums_last_axis))
    return _product(b, left, right, dtype)


converter("dot")(lambda b, x, y, *, dtype: multiplied(b, "matmul", x, y, dtype))


def _factor(x: Value, batch: Sequence[int], summed: Sequence[int], first: int) -> _Factor:
    own = [axis for axis in range(x.type.rank) if axis not in (*batch, *summed)]
    places = {axis: place for place, axis in (*enumerate(batch), *enumerate(own, first))}
    return _Factor(x, summed, dict(sorted(places.items())))


def _product(b: FoldingBuilder, left: _Factor, right: _Factor, dtype: str) -> Value:
    """One of the left operand's own axes gives the rows, and the right operand broadcasts over the others."""
    size = {place: shape_of(each.value)[axis] for each in (left, right) for axis, place in each.places.items()}
    on_left, on_right = ({place: axis for axis, place in each.places.items()} for each in (left, right))
    own, columns = [p for p in on_left if p not in on_right], [p for p in on_right if p not in on_left]
    rows = ([place for place in own if not is_always(size[place], 1)] or own)[-1:]
    outer = [place for place in on_left if place not in rows]
    shared = [place for place in outer if place in on_right]
    height, width = (math.prod(size[place] for place in group) for group in (rows, columns))
    depth = math.prod(shape_of(left.value)[axis] for axis in left.summed)
    a = b.transposed(left.value, [on_left[place] for place in outer + rows] + [*left.summed])
    a = b.reshaped(a, [*(size[place] for place in outer), height, depth])
    batch = [size[place] if place in shared else 1 for place in outer] if shared else []
    perm = [*map(on_right.__getitem__, shared), *right.summed, *map(on_right.__getitem__, columns)]
    result = multiplied(b, "matmul", a, b.reshaped(b.transposed(right.value, perm), [*batch, depth, width]), dtype)
    places = outer + rows + columns
    return b.reordered(b.reshaped(result, [size[place] for place in places]), places)
