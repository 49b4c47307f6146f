"""ConvTranspose and Col2Im, which spread each element over a window."""

from __future__ import annotations

import math
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.windows import Window, count_windows, with_bias
from tilewright.frontends.onnx.table import Integers, converter
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_integers


@converter("ConvTranspose")
def conv_transpose(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    placement: Window,
    group: int,
    output_padding: Integers = (),
    output_shape: Integers = (),
) -> Any:
    """Before opset 11 the formula for the pads swaps their sides, against the text on `auto_pad`. The text holds."""
    kernel, sizes, auto_pad = shape_of(weights)[2:], shape_of(x)[2:], placement.auto_pad
    window = placement.for_weights(x, weights)
    extra = to_integers("output_padding", output_padding or (0,) * len(sizes), len(sizes), least=0)
    if output_shape or auto_pad.startswith("SAME"):
        if len(output_shape) == x.type.rank:  # Some exporters put the batch and the channels first.
            output_shape = output_shape[2:]
        lengths = output_shape and to_integers("output_shape", output_shape, len(sizes), least=1)
        for axis, length in enumerate(lengths or [size * stride for size, stride in zip(sizes, window["strides"])]):
            reach = (kernel[axis] - 1) * window["dilations"][axis] + 1
            total = (sizes[axis] - 1) * window["strides"][axis] + reach + extra[axis] - length
            # A result that is longer than the windows reach grows at its end, as with output_padding.
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            window["pads"][axis] = before, total - before
    return with_bias(b, b.conv_transpose(x, weights, **window, output_padding=extra, groups=group), bias)


@converter("Col2Im")
def col_to_im(b: FoldingBuilder, x: Value, image_shape: Value, block_shape: Value, *, placement: Window) -> Any:
    sizes, kernel = b.integers(image_shape, "the image's shape"), b.integers(block_shape, "the block's shape")
    window = placement.on((1, 1, *sizes), kernel)
    counts, rests = zip(*count_windows(sizes, kernel, window))
    if x.type.rank != 3 or shape_of(x)[1] % math.prod(kernel) or not assume(shape_of(x)[2] == math.prod(counts)):
        raise ModelError(f"{x.type} does not hold {math.prod(counts)} blocks of shape {list(kernel)} for each channel")
    window["pads"] = [(before, after - rest) for (before, after), rest in zip(window["pads"], rests)]
    blocks = b.reshape_to(x, (x.shape[0], shape_of(x)[1] // math.prod(kernel), *kernel, *counts))
    return b.add_windows(blocks, **window)
