"""Values with their quantisation, and the steps that the converters of quantised operators share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.tflite.tensors import Quantization, Tensor
from tilewright.relay_like import Value
from tilewright.relay_like.ops.fixed_point import MAX_LEFT_SHIFT
from tilewright.relay_like.packed_matrix import PackedMatrix, pack_matrix

Range = tuple[float, float]

ACTIVATIONS: dict[str, Range] = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


@dataclass(frozen=True)
class Grid:
    """The numbers that a quantised tensor holds: `(q - zero) * scale`, for `q` from `low` to `high`."""

    dtype: str
    scale: np.float32
    zero: int
    low: int
    high: int

    @classmethod
    def of(cls, tensor: Tensor, ends: Range = ACTIVATIONS["NONE"]) -> Grid:
        found = quantization_of(tensor)
        if found.scale.ndim:
            raise UnsupportedError(f'the tensor "{tensor.name}" has a scale for each channel, as only weights may')
        whole = cls(tensor.dtype, np.float32(found.scale), int(found.zero), *dtypes.integer_range(tensor.dtype))
        return whole.within(ends)

    def within(self, ends: Range) -> Grid:
        """The part that is left after an activation, which clips to these real numbers."""
        return Grid(self.dtype, self.scale, self.zero, *self.nearest(np.array(ends, np.float32) / self.scale).tolist())

    def nearest(self, steps: Any) -> Array:
        """The integers that are so many steps from zero, with halves rounded away from it."""
        steps = np.nan_to_num(np.asarray(steps, np.float64))
        return np.asarray(
            np.clip(np.trunc(steps + np.copysign(0.5, steps)) + self.zero, self.low, self.high), self.dtype
        )

    @property
    def zero_point(self) -> Array:
        return np.array(self.zero, self.dtype)

    @property
    def limits(self) -> dict[str, int]:
        return {"low": self.low, "high": self.high}


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    value: Value
    imaginary: Value | None = None

    @property
    def grid(self) -> Grid:
        return Grid.of(self.tensor)


def quantization_of(tensor: Tensor) -> Quantization:
    if tensor.quantization is None or not tensor.is_quantized:
        raise ModelError(f'the tensor "{tensor.name}" is {tensor.dtype} with no scale, and must be quantised')
    if tensor.quantization.block:
        raise UnsupportedError(f'the tensor "{tensor.name}" is quantised by blocks')
    return tensor.quantization


def in_blocks(x: Operand) -> PackedMatrix | None:
    """The transpose of weights that are quantised by blocks. None if these are not."""
    if not (found := x.tensor.quantization) or not found.block:
        return None
    if x.value.data is None or x.value.data.shape != x.tensor.shape:
        raise UnsupportedError(f'the tensor "{x.tensor.name}" is quantised by blocks, and must be constant')
    return pack_matrix(x.value.data.T, found.scale.T, found.zero, found.block)


def clipped(b: FoldingBuilder, x: Value, ends: Range) -> Any:
    low, high = dtypes.integer_range(x.dtype) if dtypes.is_integer(x.dtype) else (-np.inf, np.inf)
    if ends[0] > low:
        x = b.relu(x) if ends[0] == 0 else b.maximum(x, ends[0])
    return b.minimum(x, ends[1]) if ends[1] < high else x


def activated(b: FoldingBuilder, x: Value, name: str) -> Any:
    """For the recurrent layers, whose activation may also be tanh."""
    if name not in ("TANH", *ACTIVATIONS):
        raise UnsupportedError(f"the activation {name} is not supported")
    return b.tanh(x) if name == "TANH" else clipped(b, x, ACTIVATIONS[name])


def dequantized(b: FoldingBuilder, x: Operand) -> Any:
    """Weights become float constants, which is what the passes look for."""
    if (found := x.tensor.quantization) and found.block and x.tensor.data is not None:
        return b.constant(x.tensor.data * np.repeat(found.scale, found.block, axis=1))
    found = quantization_of(x.tensor)
    if x.value.data is not None:
        return b.constant((x.value.data.astype(np.float32) - found.zero.astype(np.float32)) * found.scale)
    return b.dequantize(x.value, found.scale, found.zero)


def quantized(b: FoldingBuilder, x: Value, grid: Grid) -> Any:
    return b.quantize(x, grid.scale, grid.zero_point, rounding="half_away", **grid.limits)


def centred(b: FoldingBuilder, x: Operand) -> Any:
    """How many steps each element is from zero, in int32."""
    zero = quantization_of(x.tensor).zero
    return b.sub(b.convert(x.value, "int32"), zero.astype(np.int32)) if zero.any() else b.convert(x.value, "int32")


def ratio(scales: Sequence[Any], result: Any = 1) -> Array:
    """The product of `scales` over that of a result, in float64 as in LiteRT."""
    found = np.asarray(math.prod(np.asarray(scale, np.float64) for scale in scales) / np.float64(result))
    if not (found < 2.0**MAX_LEFT_SHIFT).all():
        raise ModelError(f"the scales of its operands are {found.max():g} times that of its result")
    return found


def requantized(b: FoldingBuilder, steps: Value, scales: Sequence[Any], grid: Grid, rounding: str = "twice") -> Any:
    """One of the `steps` is worth the product of `scales`."""
    return b.requantize(steps, ratio(scales, grid.scale), grid.zero_point, rounding=rounding, **grid.limits)


def saturated(b: FoldingBuilder, steps: Value, grid: Grid) -> Any:
    """The integers that are so many whole steps from zero."""
    return b.convert(b.clamp(b.add(steps, grid.zero) if grid.zero else steps, grid.low, grid.high), grid.dtype)


def all_values(dtype: str) -> Array:
    """The values of a dtype of 8 or 16 bits, in the order of a table for `looked_up`."""
    bits = dtypes.BITS[dtype]
    return np.arange(1 << bits, dtype=f"uint{bits}").view(dtype).astype(np.int32)


def looked_up(b: FoldingBuilder, x: Value, table: Array | Value) -> Any:
    """An index that is unsigned, and no wider than the table, needs no check."""
    return b.gather(table, b.convert(x, f"uint{dtypes.BITS[x.dtype]}"))
