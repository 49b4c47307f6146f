"""Operators on the bits of their operands, which broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import map_elements
from tilewright.relay_like.ops.checks import check_dtypes
from tilewright.relay_like.registry import operator


def _on_bits(name: str, function: Callable[..., Any], *operands: te.Tensor) -> te.Tensor:
    check_dtypes("bools" if operands[0].dtype == "bool" else "integers", *operands)
    return map_elements(name, function, *operands)


@operator
def bit_and(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _on_bits("bit_and", lambda x, y: x & y, a, b)


@operator
def bit_or(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _on_bits("bit_or", lambda x, y: x | y, a, b)


@operator
def bit_xor(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _on_bits("bit_xor", lambda x, y: x ^ y, a, b)


@operator
def bit_not(x: te.Tensor) -> te.Tensor:
    return _on_bits("bit_not", lambda value: ~value, x)


@operator
def shift_left(x: te.Tensor, count: te.Tensor) -> te.Tensor:
    """A count that is negative, or at least the dtype's width, shifts all bits out."""
    check_dtypes("integers", x, count)
    return map_elements("shift_left", lambda value, by: value << by, x, count)


@operator
def shift_right(x: te.Tensor, count: te.Tensor) -> te.Tensor:
    """Signed integers keep their sign. A count that is negative, or at least the dtype's width, shifts all bits out."""
    check_dtypes("integers", x, count)
    return map_elements("shift_right", lambda value, by: value >> by, x, count)


@operator
def bit_cast(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """The same bits as another dtype of the same width. A bool is a byte, and every byte but zero is true."""
    if dtypes.BITS[dtypes.dtype_name(dtype)] != dtypes.BITS[x.dtype]:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    convert = te.cast if "bool" in (x.dtype, dtype) else te.reinterpret
    return map_elements("bit_cast", lambda value: convert(value, dtype), x)
