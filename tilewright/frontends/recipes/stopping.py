"""Stopping where the source framework stops."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.symbolic.integers import assume, is_exact
from tilewright.relay_like import Value
from tilewright.te.index import as_index

_KEEPING_ELEMENTS = ("reshape", "transpose", "slice", "broadcast_to")


def require(b: FoldingBuilder, condition: Value, message: str) -> None:
    """The model stops with the message, as it runs, unless every element is true."""
    holds = b.convert(condition, "bool")
    if not (b.is_constant(holds) and b.array(holds, "the condition").all()):
        b.check(b.reduce_min(holds) if holds.shape else holds, message=message)


def divisor(b: FoldingBuilder, y: Value) -> Value:
    """`y`. If it is integers, a zero among them stops the model."""
    if dtypes.is_integer(y.dtype) and not _is_never_zero(b, y):
        require(b, b.logical_not(b.equal(y, 0)), "integer division by zero")
    return y


def checked_power(b: FoldingBuilder, x: Value, exponent: Value) -> Any:
    if dtypes.is_integer(exponent.dtype) and dtypes.is_signed(exponent.dtype):
        require(b, b.less_equal(0, exponent), "an integer is raised to a negative power")
    return b.pow(x, exponent)


def _is_never_zero(b: FoldingBuilder, y: Value) -> bool:
    if (sizes := b.dynamic_sizes(y)) is not None:
        if any(map(is_exact, sizes.flat)):
            return all((size != 0) is True for size in sizes.flat)
        return all(assume(size > 0 if as_index(size).typical >= 0 else size < 0) for size in sizes.flat)
    return bool(b.array(y, "the divisor").all()) if b.is_constant(y) else _is_positive(b, y)


def _is_positive(b: FoldingBuilder, y: Value) -> bool:
    if b.is_constant(y):
        return bool((b.array(y, "the divisor") > 0).all())
    if (node := b.producers.get(y)) is None:
        return False
    if node.op in ("minimum", "maximum"):
        return (all if node.op == "minimum" else any)(_is_positive(b, x) for x in node.inputs)
    source = node.inputs[0] if node.op in (*_KEEPING_ELEMENTS, "cast") else None
    return source is not None and _holds_all(y.dtype, source.dtype) and _is_positive(b, source)


def _holds_all(dtype: str, other: str) -> bool:
    return dtypes.is_integer(other) and dtypes.integer_range(other)[1] <= dtypes.integer_range(dtype)[1]


def unsigned(b: FoldingBuilder, indices: Value) -> Any:
    """Indices of which a negative one is out of range instead of counting from the back. An error shows its sign."""
    if b.is_constant(indices) and b.array(indices, "the indices").min(initial=0) >= 0:
        return indices
    return b.convert(indices, "uint64") if dtypes.is_signed(indices.dtype) else indices
