"""ONNX Runtime's operators on weights that are quantised in blocks, with activations in floats."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.quantization import dequantize
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.values import NarrowValue
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis, to_integers
from tilewright.relay_like.packed_matrix import pack_matrix, unpack_fields

Bits: TypeAlias = Literal[2, 4, 8]


@contrib("MatMulNBits")
def matmul_in_blocks(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    scales: Input,
    zeros: Input = None,
    group_indices: Input = None,
    bias: Input = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Any:
    """`accuracy_level` permits rounding the activations, which is not done."""
    x, weights = given(x), given(weights)
    to_integers("K, N and block_size", (K, N, block_size), least=1)
    if block_size * bits % 8 or weights.dtype != "uint8" or not dtypes.is_float(given(scales).dtype):
        raise ModelError("the weights must be blocks of whole uint8, and the scales floats")
    if shape_of(x)[-1:] != (K,):
        raise ModelError(f"{x.type} must end in K, which is {K}")
    if bias and bias.shape != (N,):
        raise ModelError(f"the bias is {bias.type}, and must have the shape [{N}]")
    blocks = -(-K // block_size)
    steps = unpack_fields(_rows(b, weights, "the weights", N, blocks * block_size * bits // 8), bits)[:, :K]
    if zeros is None:
        offsets = np.array([[1 << bits - 1]], np.uint8)
    elif zeros.dtype == "uint8":
        offsets = unpack_fields(_rows(b, zeros, "the zero points", N, -(-blocks * bits // 8)), bits)[:, :blocks]
    else:
        offsets = _rows(b, zeros, "the zero points", N, blocks).astype(np.float32)
    if group_indices and (order := _by_block(_rows(b, group_indices, "g_idx", 1, K)[0], block_size)) is not None:
        x, steps = b.gather(x, b.constant(order), axis=-1), steps[:, order]
    factors = _rows(b, given(scales), "the scales", N, blocks)
    product = pack_matrix(steps.T, factors.T, offsets.T, block_size, weights.name).multiply(b, x)
    return b.add(product, bias) if bias else product


@contrib("GatherBlockQuantized")
def gather_in_blocks(
    b: FoldingBuilder,
    table: Input | NarrowValue,
    indices: Input,
    scales: Input,
    zeros: Input | NarrowValue = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: Bits = 4,
) -> Any:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    table, indices, scales = given(table), b.convert(given(indices), "int64"), given(scales)
    to_integers("block_size", (block_size,), least=1)
    axis = to_axis(gather_axis, table.type.rank)
    if not isinstance(table, NarrowValue):
        if table.dtype != "uint8" or (zeros and (zeros.dtype, zeros.type.rank) != ("uint8", scales.type.rank)):
            raise ModelError("the table and its zero points must both be int4, uint4 or uint8, and of one rank")
        table = b.constant(unpack_fields(_stored(b, table, "the table"), bits), name=table.name)
        offsets = np.array(1 << bits - 1, np.uint8)
        if zeros and zeros.shape:
            offsets = unpack_fields(_stored(b, zeros, "the zero points"), bits)[..., : shape_of(scales)[-1]]
        zeros = b.constant(offsets)
    size = shape_of(table)[axis]
    inside = b.bit_and(b.less_equal(-size, indices), b.less(indices, size))
    reals = dequantize(b, table, scales, zeros, axis=quantize_axis, block_size=block_size)
    rows = b.gather(reals, b.where(inside, indices, 0), axis=axis)
    return b.where(b.reshape(inside, shape=(*indices.shape, *[1] * (table.type.rank - 1 - axis))), rows, 0)


def _stored(b: FoldingBuilder, value: Value, what: str) -> Array:
    """A tied table is a reshape of a product's weights, and may be too large for the builder to compute."""
    source = value
    while (node := b.producers.get(source)) and node.op == "reshape":
        source = node.inputs[0]
    return b.array(source, what).reshape(shape_of(value))


def _rows(b: FoldingBuilder, value: Value, what: str, count: int, length: int) -> Array:
    """Older models store these operands flat."""
    if size_of(value) != count * length:
        raise ModelError(f"{what} must have {count} x {length} elements, not {value.type}")
    return _stored(b, value, what).reshape(count, length)


def _by_block(block_of: Array, size: int) -> Array | None:
    """The order of K in which each block is a run, unless it is in that order already."""
    order, runs = np.argsort(block_of, kind="stable"), np.arange(len(block_of)) // size
    if not np.array_equal(block_of[order], runs):
        raise UnsupportedError(f"g_idx must give each block but the last {size} elements")
    return None if np.array_equal(block_of, runs) else order
