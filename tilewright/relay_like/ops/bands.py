"""The two halves of attention on a band of a matrix: the elements from one diagonal to another.

A band is `(lowest, highest)`, where the main diagonal is 0, those above it are positive, and None is no limit.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_dtypes, to_tuple
from tilewright.relay_like.ops.matmul import multiply
from tilewright.relay_like.ops.reductions import reduce_over
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import operator
from tilewright.te.expr import Size, to_index

Band: TypeAlias = "tuple[Size | None, Size | None]"


def in_band(band: Band, row: te.Expr, column: te.Expr) -> Any:
    lowest, highest = (None if x is None else row + to_index(x, "a diagonal") for x in to_tuple("band", band, 2))
    return te.all(*[column >= x for x in [lowest] if x is not None], *[column <= x for x in [highest] if x is not None])


@operator
def hide_outside_band(x: te.Tensor, *, band: Band) -> te.Tensor:
    """Scores, with -infinity in place of those that are outside the band."""
    check_dtypes("floats", x)
    _check_matrices(x)
    return stage("visible", x.dims, lambda *i: te.select(in_band(band, *i[-2:]), x[i], -math.inf))


@operator
def banded_softmax(x: te.Tensor, *, band: Band) -> te.Tensor:
    """The softmax of the part of each row that is in the band, among zeros."""
    check_dtypes("floats", x)
    _check_matrices(x)

    def over_band(name: str, reduce: Any) -> te.Tensor:
        return reduce_over(
            name, x.dims, [x.ndim - 1], False, lambda i, k: reduce(i, axis=k, where=in_band(band, *i[-2:]))
        )

    peak = over_band("peak", lambda i, **over: te.max(widen(x[i]), **over))
    weights = stage("weights", x.dims, lambda *i: te.exp(widen(x[i]) - peak[i[:-1]]))
    share = over_band("share", lambda i, **over: 1 / te.sum(weights[i], **over))
    return stage(
        "softmax", x.dims, lambda *i: te.select(in_band(band, *i[-2:]), weights[i] * share[i[:-1]], 0).astype(x.dtype)
    )


@operator
def banded_matmul(a: te.Tensor, b: te.Tensor, *, band: Band) -> te.Tensor:
    """A `matmul` that leaves out the elements of `a` that are outside the band, even if they are NaN."""
    check_dtypes("numbers", a, b)
    _check_matrices(a)
    return multiply(a, b, a.dtype, lambda at: in_band(band, *at[-2:]))


def _check_matrices(x: te.Tensor) -> None:
    if x.ndim < 2:
        raise ModelError("only a matrix has a band")
