"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import AttributeGroup, at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.reductions import p_norm
from tilewright.frontends.onnx.table import Flag, Integers, converter
from tilewright.frontends.recipes.padding import same_padding
from tilewright.frontends.symbolic.integers import as_size, assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_integers

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


@dataclass(frozen=True)
class Window(AttributeGroup):
    auto_pad: AutoPad = "NOTSET"
    kernel_shape: Integers = ()
    strides: Integers = ()
    pads: Integers = ()
    dilations: Integers = ()

    def on(self, shape: tuple[Any, ...], kernel: Integers) -> dict[str, Any]:
        """The strides, pads and dilations as the graph's operators take them, for images of this shape."""
        rank = len(kernel)
        if rank == 0 or len(shape) != rank + 2:
            raise ModelError(f"a kernel of shape {list(kernel)} does not fit an input of shape {list(shape)}")
        if rank > 3:
            raise UnsupportedError(f"it has {rank} spatial dimensions; the limit is 3")
        strides = to_integers("strides", self.strides or (1,) * rank, rank, least=1)
        dilations = to_integers("dilations", self.dilations or (1,) * rank, rank, least=1)
        pads = to_integers("pads", self.pads or (0,) * 2 * rank, 2 * rank, least=0)
        if self.auto_pad != "NOTSET" and any(pads):
            raise ModelError(f"it has both pads and auto_pad {self.auto_pad}")
        pairs = list(zip(pads[:rank], pads[rank:]))
        if self.auto_pad.startswith("SAME"):
            for axis, (size, taps, stride, dilation) in enumerate(zip(shape[2:], kernel, strides, dilations)):
                total = same_padding(as_size(size), (taps - 1) * dilation + 1, stride)
                before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
                pairs[axis] = before, total - before
        return {"strides": strides, "pads": pairs, "dilations": dilations}

    def for_weights(self, x: Value, weights: Value) -> dict[str, Any]:
        if kernel := self.kernel_shape:
            check_same(kernel, weights.shape[2:], f"kernel_shape is {list(kernel)}, and the weights are {weights.type}")
        return self.on(x.shape, shape_of(weights)[2:])

    def for_pool(self, x: Value, ceil_mode: int) -> dict[str, Any]:
        """Under `auto_pad`, the standard's formulas give the same number of windows with `ceil_mode` as without."""
        rounds_up = bool(ceil_mode) and self.auto_pad == "NOTSET"
        return {"kernel": self.kernel_shape, **self.on(x.shape, self.kernel_shape), "ceil_mode": rounds_up}


@converter("Conv")
def conv(b: FoldingBuilder, x: Value, weights: Value, bias: Value | None = None, *, window: Window, group: int) -> Any:
    return with_bias(b, b.conv(x, weights, **window.for_weights(x, weights), groups=group), bias)


def with_bias(b: FoldingBuilder, x: Value, bias: Value | None = None) -> Any:
    if bias is None:
        return x
    check_same(bias.shape, x.shape[1:2], f"the bias is {bias.type}, and there are {x.shape[1]} output channels")
    return b.add_bias(x, bias)


@converter("MaxPool")
def max_pool(
    b: FoldingBuilder, x: Value, *, pool: Window, ceil_mode: int = 0, storage_order: Flag = 0, output_count: int
) -> Any:
    window = pool.for_pool(x, ceil_mode)
    peaks = b.max_pool(x, **window)
    if output_count == 1:
        return peaks
    count, channels, *sizes = shape_of(x)
    found = indices = b.max_pool_indices(x, **window)
    if storage_order:
        indices = b.constant(0, "int64")
        for axis, size in enumerate(sizes):
            at = b.mod(b.div(found, math.prod(sizes[axis + 1 :])), size)
            indices = b.add(indices, b.mul(at, math.prod(sizes[:axis])))
    images = b.reshape(b.positions(count * channels), shape=(count, channels, *[1] * len(sizes)))
    return peaks, b.where(b.less(found, 0), found, b.add(indices, b.mul(images, math.prod(sizes))))


@converter("AveragePool")
def average_pool(b: FoldingBuilder, x: Value, *, pool: Window, count_include_pad: int, ceil_mode: int = 0) -> Any:
    window = pool.for_pool(x, ceil_mode)
    if count_include_pad and window["ceil_mode"] and max(pool.dilations, default=1) > 1:
        # The standard's text is silent on what hangs over the end. Its one test of that has dilations, and counts it
        # as padding. ONNX Runtime does not, and without dilations neither does PyTorch.
        total = b.sum_pool(at_least_float32(b, x), **window)
        return b.convert(b.div(total, math.prod(pool.kernel_shape)), x.dtype)
    return b.average_pool(x, **window, count_include_pad=bool(count_include_pad))


@converter("LpPool", in_float32=True)
def lp_pool(b: FoldingBuilder, x: Value, *, pool: Window, p: int, ceil_mode: int = 0) -> Any:
    return p_norm(b, x, p, "sum_pool", **pool.for_pool(x, ceil_mode))


def count_windows(sizes: Integers, kernel: Integers, window: dict[str, Any]) -> list[tuple[int, int]]:
    """Along each axis, how many windows fit into the padded image, and how many elements they leave at its end."""
    counts = []
    for size, taps, stride, pads, dilation in zip(
        sizes, kernel, window["strides"], window["pads"], window["dilations"]
    ):
        steps, rest = divmod(size + sum(pads) - (taps - 1) * dilation - 1, stride)
        if not (assume(steps >= 0) and assume(taps >= 1)):
            raise ModelError(f"a kernel of shape {list(kernel)} does not fit into an image of shape {list(sizes)}")
        counts.append((steps + 1, rest))
    return counts
