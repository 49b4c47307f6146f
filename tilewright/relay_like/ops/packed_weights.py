"""Operators on a matrix [K, N] of real numbers that is stored as small integers, and unpacked as it is read.

Element (k, n) stands for `(q[k, n] - zeros[k // group, n]) * scales[k // group, n]`. An element of `weights` is a byte
or a 32-bit word of consecutive k, as `te/fields.py` lays them out. Without `group`, all of K is one group. The last
word and the last group may be partly unused.
"""

from __future__ import annotations

from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_one_of, to_integers
from tilewright.relay_like.ops.indexing import from_front
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import operator
from tilewright.te.fields import WIDTHS, WORDS, field
from tilewright.te.index import ONE, Index, as_index, ceil_div

FLOATS = ("float32", "float16", "bfloat16")


@operator
def packed_matmul(
    x: te.Tensor,
    weights: te.Tensor,
    scales: te.Tensor,
    zeros: te.Tensor | None = None,
    *,
    bits: int = 8,
    group: int | None = None,
) -> te.Tensor:
    """`x` [..., K] times the matrix, summed in float32."""
    check_one_of(FLOATS, x=x)
    if x.ndim == 0:
        raise ModelError("a scalar is not a matrix; use mul")
    _check_matrix(weights, scales, zeros, x.dims[-1], bits, group, along=0)
    k = te.reduce_axis((0, x.dims[-1]), "k")

    def element(*index: te.Expr) -> Any:
        *row, n = index
        left, at = widen(x[(*row, k)]), (k // group if group else 0, n)
        steps = _steps(weights[k // _per_word(weights, bits), n], k, bits, None if zeros is None else zeros[at])
        if scales.dims[0] == 1:
            return (te.sum(left * steps, axis=k) * widen(scales[0, n])).astype(x.dtype)
        return te.sum(left * (steps * widen(scales[at])), axis=k).astype(x.dtype)

    return stage("packed_matmul", (*x.dims[:-1], weights.dims[1]), element)


@operator
def packed_gather(
    indices: te.Tensor,
    weights: te.Tensor,
    scales: te.Tensor,
    zeros: te.Tensor | None = None,
    *,
    length: int,
    bits: int = 8,
    group: int | None = None,
    axis: int = 1,
) -> te.Tensor:
    """For each index, that column of the matrix as a row of `length` float32: a look-up in a table of embeddings.

    With `axis=0` all three operands are stored transposed, which suits a table that no product shares.
    """
    check_dtypes("integers", indices)
    check_choice("axis", axis, (0, 1))
    to_integers("length", (length,), least=0)
    _check_matrix(weights, scales, zeros, as_index(length), bits, group, along=1 - axis)

    def element(*index: te.Expr) -> Any:
        k, n = index[-1], from_front(indices[index[:-1]], weights.dims[axis])

        def read(tensor: te.Tensor, at: Any) -> Any:
            return tensor[at, n] if axis else tensor[n, at]

        at = k // group if group else 0
        steps = _steps(
            read(weights, k // _per_word(weights, bits)), k, bits, None if zeros is None else read(zeros, at)
        )
        return steps * widen(read(scales, at))

    return stage("packed_gather", (*indices.dims, length), element)


def _per_word(weights: te.Tensor, bits: int) -> int:
    return dtypes.BITS[weights.dtype] // bits


def _steps(word: te.Expr, k: te.Expr, bits: int, zero: te.Expr | None) -> Any:
    """Element k out of its word, less its zero point, in float32."""
    value = field(word, k, bits).astype("float32")
    return value if zero is None else value - zero.astype("float32")


def _check_matrix(
    weights: te.Tensor,
    scales: te.Tensor,
    zeros: te.Tensor | None,
    depth: Index,
    bits: int,
    group: int | None,
    *,
    along: int,
) -> None:
    """K, which is `depth` long, runs `along` this axis of each operand."""
    to_integers("bits and group", (bits, 1 if group is None else group), least=1)
    check_choice("bits", bits, WIDTHS)
    check_one_of(WORDS, weights=weights)
    check_one_of(FLOATS, scales=scales)
    if zeros is not None:
        check_one_of((*BYTES, *FLOATS), zeros=zeros)
    if weights.ndim != 2:
        raise ModelError(f"the weights have {weights.ndim} dimensions, and need 2")
    columns, groups = weights.dims[1 - along], (depth + (group - 1)) // group if group else ONE
    words = ceil_div(depth, _per_word(weights, bits))
    wanted = ("weights", weights, words), ("scales", scales, groups), ("zeros", zeros, groups)
    for name, tensor, rows in wanted:
        dims = (columns, rows) if along else (rows, columns)
        if tensor is not None and tensor.dims != dims:
            raise ModelError(f"for a depth of {depth}, the {name} need shape {list(dims)}, not {list(tensor.dims)}")
