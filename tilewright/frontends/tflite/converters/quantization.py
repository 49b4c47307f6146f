"""Operators that change how numbers are stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.tflite.operands import Grid, Operand, centred, dequantized, quantized, requantized, saturated
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_choice
from tilewright.relay_like.ops.quantized import QUANTIZED


@quantized_converter("QUANTIZE", dtypes=QUANTIZED)
def quantize(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    if x.value.dtype == "float32":
        return quantized(b, x.value, output)
    if x.grid.scale == output.scale:  # As between uint8 and int8, at the ends of many models.
        return saturated(b, centred(b, x), output)
    return requantized(b, centred(b, x), [x.grid.scale], output)


@converter("DEQUANTIZE")
def widen(b: FoldingBuilder, x: Value) -> Any:
    check_choice("the dtype of an input with no scale", x.dtype, ("float16", "bfloat16"))
    return b.convert(x, "float32") if x.data is None else b.constant(x.data.astype(np.float32))


converter("CAST", quantized="stored")(lambda b, x, *, dtype: b.convert(x, dtype))
quantized_converter("DEQUANTIZE", dtypes=QUANTIZED)(dequantized)


@converter("DENSIFY", quantized="stored")
def densify(b: FoldingBuilder, x: Value) -> Any:
    """Sparse tensors are made dense as they are read."""
    return x
