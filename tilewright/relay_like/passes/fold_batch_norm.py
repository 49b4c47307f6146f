"""Folding batch normalisation, and any other constant scale and shift for each channel, into weights and one bias."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, Rule, rewrite
from tilewright.te.index import as_index

PRODUCTS = ("conv", "conv_transpose", "matmul")
# `x * factor + shift` subtracts the mean after scaling, and so loses as many digits as the mean exceeds the spread.
MAX_CANCELLATION = {"bfloat16": 16, "float16": 16, "float32": 1024, "float64": 1024}
_SMALLEST_NORMAL = {"bfloat16": 2.0**-126, "float16": 2.0**-14, "float32": 2.0**-126, "float64": 2.0**-1022}


def fold_batch_norm(graph: Graph) -> Graph:
    """Results change by rounding only. Nothing is folded that would overflow, vanish or cancel."""
    with np.errstate(all="ignore"):
        return rewrite(graph, RULES)


def _scale_and_shift(b: Rewriter, node: Node) -> Replacement:
    x, *parameters = node.inputs
    arrays = [value.data.astype(np.float64) for value in parameters if value.data is not None]
    if len(arrays) < len(parameters):
        return None
    scale, bias, mean, variance = (array.reshape(array.size, *[1] * (x.type.rank - 2)) for array in arrays)
    factor = scale / np.sqrt(variance + node.attrs["epsilon"])
    if _peak(mean * factor) > MAX_CANCELLATION[x.dtype] * max(_peak(scale), _peak(bias)):
        return None
    factor, shift = (array.astype(dtypes.to_numpy(x.dtype)) for array in (factor, bias - mean * factor))
    if not _keeps_precision(factor) or not np.isfinite(shift).all():
        return None
    return b.add(b.mul(x, b.adopt(factor)), b.adopt(shift))


def _scale_weights(b: Rewriter, node: Node) -> Replacement:
    """`product(x, w) * c` is `product(x, w * c)`."""
    scale = np.multiply if node.op == "mul" else np.divide
    for scaled, factor in constant_operands(node):
        if result := scaled_product(b, scaled, node, scale, factor, copy_shared=True):
            return result
    return None


def scaled_product(
    b: Rewriter, scaled: Value, reader: Node, scale: np.ufunc, factor: Array, *, copy_shared: bool
) -> Value | None:
    """`scale(scaled, factor)` by new constants, if `scaled` is a product and optional bias that only `reader` needs.

    Without `copy_shared`, weights that another node reads are left alone.
    """
    addition = b.sole_producer(scaled, reader, "add")
    for value, bias in constant_operands(addition) if addition else [(scaled, None)]:
        product = b.sole_producer(value, addition or reader, *PRODUCTS)
        if not product or not is_per_channel(product, factor, bias):
            continue
        x, weights = product.inputs
        if weights.data is None or not (copy_shared or b.is_read_only_by(weights, [product])):
            continue
        # One operation in the weights' own dtype is rounded correctly, so a wider one would gain nothing.
        new_weights = scale(weights.data, _along_filters(product, factor))
        new_bias = None if bias is None else scale(bias, factor)
        if _keeps_precision(new_weights) and (new_bias is None or np.isfinite(new_bias).all()):
            result = b.redo(product, x, b.adopt(new_weights, weights.name))
            return b.redo(addition, result, b.adopt(new_bias)) if addition and new_bias is not None else result
    return None


def _along_filters(product: Node, factor: Array) -> Array:
    """One factor, or one for each output channel, in the shape that broadcasts over the product's weights."""
    weights = product.inputs[1]
    if product.op == "matmul" or factor.size == 1:
        return factor.reshape(factor.size)
    if product.op == "conv":
        return factor.reshape(factor.size, *[1] * (weights.type.rank - 1))
    # A transposed convolution's weights begin with the input channel, whose group says which outputs follow.
    groups = product.attrs["groups"]
    by_group = factor.reshape(groups, factor.size // groups, *[1] * (weights.type.rank - 2))
    return by_group.repeat(as_index(weights.shape[0]).const // groups, axis=0)


def _merge_biases(b: Rewriter, node: Node) -> Replacement:
    for shifted, second in constant_operands(node):
        addition = b.sole_producer(shifted, node, "add")
        for value, first in constant_operands(addition) if addition else ():
            product = b.producer(value, *PRODUCTS)
            if product and is_per_channel(product, first, second) and np.isfinite(first + second).all():
                return b.add(value, b.adopt(first + second))
    return None


def constant_operands(node: Node) -> Iterator[tuple[Value, Array]]:
    """The ways to read `node` as a value combined with a constant. A divisor must be the constant."""
    for value, other in [node.inputs] if node.op == "div" else [node.inputs, node.inputs[::-1]]:
        if other.data is not None and dtypes.is_float(other.dtype):
            yield value, other.data


def is_per_channel(product: Node, *operands: Array | None) -> bool:
    """Whether the operands, broadcast over the result of `product`, vary at most from one output channel to another."""
    result = product.output.type
    # Counted from the back, as broadcasting counts. A product with a vector has no channels.
    axis = 1 - result.rank if product.op != "matmul" else -1 if product.inputs[1].type.rank > 1 else None
    return all(
        operand.ndim <= result.rank
        and all(n == 1 or (at == axis and n == result.shape[at]) for at, n in enumerate(operand.shape, -operand.ndim))
        for operand in operands
        if operand is not None
    )


def _peak(array: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    return float(np.abs(array).max(initial=0))


def _keeps_precision(array: Array) -> bool:
    """Whether the largest element is a normal number: neither overflowed nor in the imprecise range near zero."""
    return _SMALLEST_NORMAL[array.dtype.name] <= _peak(array) < math.inf


RULES: list[Rule] = [
    (Pattern("batch_norm"), _scale_and_shift),
    (Pattern("mul"), _scale_weights),
    (Pattern("div"), _scale_weights),
    (Pattern("add"), _merge_biases),
]
