"""TensorFlow operators that tf2onnx lacks or gets wrong. They reach the ONNX importer unchanged, in our own domain."""

from __future__ import annotations

from functools import partial
from typing import Any

import ml_dtypes

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx import onnx_converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.selection import never_negative, one_hot
from tilewright.relay_like import Value

DOMAIN = "tensorflow"

converter = partial(onnx_converter, domain=DOMAIN)

# tf2onnx has none of these, and Keras's GELU is an Erfc.
converter("Erfc", in_float32=True)(formulas.erfc)
converter("Expm1", in_float32=True)(formulas.expm1)
converter("Log1p", in_float32=True)(formulas.log1p)

# It computes these in float32, whatever their type.
converter("Log")(lambda b, x: b.log(x))


@converter("Less")
def less(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """The types differ only where tf2onnx has replaced a loop's counter by ONNX's, which is int64."""
    return b.less(x, y) if x.dtype == y.dtype else b.less(b.convert(x, "int64"), b.convert(y, "int64"))


converter("Greater")(lambda b, x, y: less(b, y, x))


@converter("TopKV2")
def top_k(b: FoldingBuilder, x: Value, k: Value) -> Any:
    values, positions = b.top_k(x, k=b.number(k, "k"))
    return values, b.convert(positions, "int32")


# It selects by multiplying, which lets a NaN through from the side that was not chosen.
converter("SelectV2")(lambda b, condition, x, y: b.where(condition, x, y))


@converter("Select")
def select(b: FoldingBuilder, condition: Value, x: Value, y: Value) -> Any:
    """A vector of conditions chooses whole rows."""
    shape = (*condition.shape, *(1,) * (x.type.rank - condition.type.rank))
    return b.where(b.reshape(condition, shape=shape), x, y)


# It rounds every quotient of integers towards zero, and that of floats not at all for TruncateDiv.
converter("FloorMod")(lambda b, x, y: b.mod(x, y))
converter("FloorDiv")(formulas.floor_div)


@converter("TruncateDiv")
def truncate_div(b: FoldingBuilder, x: Value, y: Value) -> Any:
    quotient = b.div(x, y)
    return b.where(b.less(quotient, 0), b.ceil(quotient), b.floor(quotient)) if dtypes.is_float(x.dtype) else quotient


# It counts a negative index from the back.
converter("OneHot")(one_hot)


@converter("ScatterNd")
def scatter_nd(b: FoldingBuilder, indices: Value, updates: Value, shape: Value) -> Any:
    """Updates of one element add up, where tf2onnx keeps the last."""
    sizes = b.integers(shape, "the shape")
    zeros = b.broadcast_to(b.constant(0, updates.dtype), shape=sizes)
    beyond_all = max(sizes, default=0)
    return b.scatter_nd(zeros, never_negative(b, indices, beyond_all), updates, reduction="add")


def _unsorted_segments(reduction: str, b: FoldingBuilder, x: Value, segments: Value, count: Value) -> Any:
    """Negative segments are dropped, here by way of a spare first row. An empty one holds the finite identity."""
    rows, inner = b.number(count, "the number of segments"), x.shape[segments.type.rank :]
    limits: Any = (ml_dtypes.finfo if dtypes.is_float(x.dtype) else ml_dtypes.iinfo)(dtypes.to_numpy(x.dtype))
    identity = b.constant({"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction], x.dtype)
    indices = b.reshape(b.maximum(b.add(b.convert(segments, "int64"), 1), 0), shape=(*segments.shape, 1))
    reduced = b.scatter_nd(b.broadcast_to(identity, shape=(rows + 1, *inner)), indices, x, reduction=reduction)
    return b.slice(reduced, starts=(1, *(0 for _ in inner)), sizes=(rows, *inner))


for _name, _reduction in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items():
    converter(f"UnsortedSegment{_name}")(partial(_unsorted_segments, _reduction))
