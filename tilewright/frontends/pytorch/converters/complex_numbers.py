"""Operators on complex tensors, which a graph holds as two real ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, as_dtype, aten
from tilewright.frontends.pytorch.converters.pieces import pad
from tilewright.frontends.pytorch.converters.sizes import assert_metadata, get_item
from tilewright.frontends.pytorch.table import Complex, complex_converter, converter, part_by_part
from tilewright.frontends.recipes.einsum import einsum
from tilewright.frontends.recipes.formulas import hypot
from tilewright.frontends.recipes.fourier import times
from tilewright.relay_like import Value

part_by_part(
    *aten("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "resolve_conj", "resolve_neg", "neg", "copy"),
    *aten("view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int", "squeeze.default|dim|dims"),
    *aten("unsqueeze", "expand", "permute", "transpose.int", "t", "flip", "repeat", "cat", "stack"),
    *aten("slice.Tensor", "select.int", "narrow", "split.Tensor", "split_with_sizes", "chunk", "unbind.int"),
    *aten("slice_scatter", "select_scatter", "sum.default|dim_IntList", "mean.default|dim"),
    *aten("_to_copy", "to.dtype|dtype_layout|device", "zeros", "zeros_like", "new_zeros", "empty.memory_format"),
)
part_by_part(*aten("index.Tensor", "index_select", "gather"), only_first=True)


def parts_of(b: FoldingBuilder, x: Any, dtype: str) -> list[Value]:
    """One for a real tensor or number, and two for a complex one."""
    return [as_dtype(b, part, dtype) for part in ((x.real, x.imag) if isinstance(x, Complex | complex) else (x,))]


def _sum(op: str, b: FoldingBuilder, x: Any, y: Any, alpha: Any = 1, *, result_dtype: str) -> Complex:
    left, right = parts_of(b, x, result_dtype), parts_of(b, y, result_dtype)
    right = right if alpha == 1 else times(b, right, parts_of(b, alpha, result_dtype))
    zero = b.constant(0, result_dtype)
    real, imag = b.call(op, left[0], right[0]), b.call(op, [*left, zero][1], [*right, zero][1])
    return Complex(real, b.expanded(imag, real.shape))


def _product(op: str, b: FoldingBuilder, x: Any, y: Any, *, result_dtype: str) -> Complex:
    return Complex(*times(b, parts_of(b, x, result_dtype), parts_of(b, y, result_dtype), partial(b.call, op)))


@complex_converter(*aten("div.Tensor|Scalar"))
def divide(b: FoldingBuilder, x: Any, y: Any, *, result_dtype: str) -> Complex:
    top, (size, *imaginary) = parts_of(b, x, result_dtype), parts_of(b, y, result_dtype)
    if imaginary:  # Dividing by the magnitude twice avoids its square, which could overflow.
        real, size = size, hypot(b, size, *imaginary)
        top = times(b, top, [b.div(real, size), b.neg(b.div(*imaginary, size))])
    return Complex(*(b.div(part, size) for part in top))


@complex_converter(*aten("polar"))
def polar(b: FoldingBuilder, size: Value, angle: Value) -> Complex:
    return Complex(b.mul(size, b.cos(angle)), b.mul(size, b.sin(angle)))


@complex_converter(*aten("complex"))
def from_parts(b: FoldingBuilder, real: Value, imag: Value) -> Complex:
    shape = b.add(real, imag).shape
    return Complex(b.expanded(real, shape), b.expanded(imag, shape))


@complex_converter(*aten("constant_pad_nd"))
def pad_with(b: FoldingBuilder, x: Complex, amounts: Integers, value: complex) -> Complex:
    return Complex(pad(b, x.real, amounts, "constant", value.real), pad(b, x.imag, amounts, "constant", value.imag))


@complex_converter(*aten("view_as_complex"))
def from_pairs(b: FoldingBuilder, x: Value) -> Complex:
    return Complex(*(b.take(x, b.constant(part), x.type.rank - 1) for part in (0, 1)))


@complex_converter(
    *aten("einsum"), unless=lambda given: None if len(given["tensors"]) == 2 else "it needs two operands"
)
def einstein_sum(b: FoldingBuilder, equation: str, operands: Sequence[Any], path: Any, *, result_dtype: str) -> Complex:
    left, right = (parts_of(b, x, result_dtype) for x in operands)
    return Complex(*times(b, left, right, lambda *pair: einsum(b, equation, pair)))


converter(*aten("_neg_view"))(lambda b, x: b.neg(x))  # The imaginary part of a conjugate.
complex_converter("operator.getitem")(get_item)
complex_converter(*aten("_assert_tensor_metadata"))(assert_metadata)
complex_converter(*aten("sym_size.int"))(lambda b, x, dim: shape_of(x.real)[dim])
complex_converter(*aten("add.Tensor|Scalar"))(partial(_sum, "add"))
complex_converter(*aten("sub.Tensor|Scalar"))(partial(_sum, "sub"))
complex_converter(*aten("mul.Tensor|Scalar"))(partial(_product, "mul"))
complex_converter(*aten("matmul", "mm", "bmm"))(partial(_product, "matmul"))
complex_converter(*aten("view_as_real"))(lambda b, x: b.stack([x.real, x.imag], x.real.type.rank))
complex_converter(*aten("reciprocal"))(lambda b, x: divide(b, 1, x, result_dtype=x.real.dtype))
complex_converter(*aten("real"))(lambda b, x: x.real)
complex_converter(*aten("imag"))(lambda b, x: x.imag)
complex_converter(*aten("conj", "_conj", "conj_physical"))(lambda b, x: Complex(x.real, b.neg(x.imag)))
complex_converter(*aten("abs"))(lambda b, x: hypot(b, x.real, x.imag))
complex_converter(*aten("angle"))(lambda b, x: b.atan2(x.imag, x.real))
complex_converter(*aten("exp"))(lambda b, x: polar(b, b.exp(x.real), x.imag))
