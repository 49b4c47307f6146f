"""Products of float activations and int8 weights, which "dynamic-range" models have.

TFLite quantises each image or row by its own range as it runs, and multiplies integers. A product with the dequantised
weights would be nearer to the model that was trained, but not to the one that its author has tested.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array
from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value


class Bytes(NamedTuple):
    """Stands for `(values - zero) * scale`."""

    values: Value
    zero: Value
    scale: Value

    def steps(self, b: FoldingBuilder) -> Any:
        """`values - zero` in float32, for the products that have no integer operator."""
        return b.sub(b.convert(self.values, "float32"), b.convert(self.zero, "float32"))

    def scaled(self, b: FoldingBuilder, sums: Value, weight_scales: Array) -> Any:
        return b.mul(b.convert(sums, "float32"), b.mul(self.scale, weight_scales))


def to_bytes(b: FoldingBuilder, x: Value, axes: Sequence[int], *, asymmetric: bool) -> Bytes:
    """The elements along `axes` share a scale. If they are all 0, any scale will do."""
    unit = np.float32(1)
    if not asymmetric:
        peak = b.reduce_max(b.abs(x), axes=axes, keepdims=True)
        peak, zero = b.where(b.equal(peak, 0), 1.0, peak), b.constant(0, "int8")
        values = b.quantize(b.mul(x, b.div(127.0, peak)), unit, zero, rounding="half_away", low=-127)
        return Bytes(values, zero, b.div(peak, 127.0))
    low = b.minimum(b.reduce_min(x, axes=axes, keepdims=True), 0.0)
    span = b.sub(b.relu(b.reduce_max(x, axes=axes, keepdims=True)), low)
    scale = b.where(b.equal(span, 0), 1.0, b.div(span, 255.0))
    zero = b.quantize(b.neg(low), scale, np.int8(-128), rounding="half_away")
    return Bytes(b.quantize(b.mul(x, b.div(1.0, scale)), unit, zero, rounding="half_away"), zero, scale)
