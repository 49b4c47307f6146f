"""Matrix products, and distances between rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import as_dtype, aten
from tilewright.frontends.pytorch.converters.reductions import vector_norm
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.einsum import einsum
from tilewright.frontends.recipes.experts import grouped_product, groups_of
from tilewright.frontends.recipes.formulas import binary
from tilewright.relay_like import Value

converter(*aten("matmul", "mm", "bmm", "mv", "dot"))(binary("matmul"))


@converter(*aten("linear"))
def linear(b: FoldingBuilder, x: Value, weights: Value, bias: Value | None) -> Any:
    product = b.matmul(x, b.transpose(weights, perm=(1, 0)) if weights.type.rank == 2 else weights)
    return product if bias is None else b.add(product, bias)


@converter(*aten("bilinear"), in_float32=True)
def bilinear(b: FoldingBuilder, x: Value, y: Value, weights: Value, bias: Value | None) -> Any:
    product = einsum(b, "...i,oij,...j->...o", [x, weights, y])
    return product if bias is None else b.add(product, bias)


@converter(*aten("addmm", "baddbmm", "addmv"))
def add_product(b: FoldingBuilder, bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> Any:
    """With a `beta` of 0 the bias is not read, so a NaN in it does not spread."""

    def scaled(value: Value, factor: Any) -> Any:
        return value if factor == 1 else b.mul(value, as_dtype(b, factor, value.dtype))

    product = scaled(b.matmul(x, y), alpha)
    return product if beta == 0 else b.add(product, scaled(bias, beta))


@converter(*aten("_grouped_mm"), "transformers.grouped_mm_fallback.default")
def grouped(
    b: FoldingBuilder, x: Value, y: Value, ends: Value | None, *, out_dtype: Any = None, result_dtype: str
) -> Any:
    """`ends` divide the rows of a plain `x`, the columns of a plain `y`, or if both are plain the terms of the sum."""
    x, y = b.convert(x, result_dtype), b.convert(y, result_dtype)
    if ends is None:
        return b.matmul(x, y)
    if y.type.rank == 3:
        return grouped_product(b, x, y, ends)
    if x.type.rank == 3:
        return b.transposed(grouped_product(b, b.transposed(y, (1, 0)), b.transposed(x, (0, 2, 1)), ends), (1, 0))
    count = shape_of(ends)[0]
    is_own = b.equal(groups_of(b, shape_of(x)[1], ends), b.positions(count, trailing_axes=2))
    return b.masked_matmul(b.expanded(x, (count, *x.shape)), y, is_own)


@converter(*aten("einsum"))
def einstein_sum(b: FoldingBuilder, equation: str, operands: Sequence[Value], path: Any, *, result_dtype: str) -> Any:
    """`path` is advice on the order of the products, which the recipe works out for itself."""
    return einsum(b, equation, [b.convert(x, result_dtype) for x in operands])


@converter(*aten("cdist", "_cdist_forward"), in_float32=True)
def distances(b: FoldingBuilder, x: Value, y: Value, p: float, compute_mode: int | None) -> Any:
    """`compute_mode` permits a less accurate formula, which is not used."""
    rows, columns = b.unsqueeze(x, x.type.rank - 1), b.unsqueeze(y, y.type.rank - 2)
    return vector_norm(b, b.sub(rows, columns), p, [-1], result_dtype=x.dtype)


@converter(*aten("pdist", "_pdist_forward"), in_float32=True)
def pairwise_distances(b: FoldingBuilder, x: Value, p: float) -> Any:
    first, second = (b.gather(x, b.constant(rows)) for rows in np.triu_indices(shape_of(x)[0], 1))
    return vector_norm(b, b.sub(first, second), p, [-1], result_dtype=x.dtype)
