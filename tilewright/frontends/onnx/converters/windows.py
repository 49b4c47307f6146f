"""Convolution and pooling."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_integers

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Integers: TypeAlias = tuple[int, ...]


@converter("Conv")
def conv(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Integers = (),
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
) -> Any:
    kernel = shape_of(weights)[2:]
    if kernel_shape not in ((), kernel):
        raise ModelError(f"kernel_shape is {list(kernel_shape)}, and the weights are {weights.type}")
    result = b.conv(x, weights, **_window(x, kernel, auto_pad, strides, pads, dilations), groups=group)
    if bias is None:
        return result
    if bias.shape != weights.shape[:1]:
        raise ModelError(f"the bias is {bias.type}, and there are {weights.shape[0]} output channels")
    shape = (*shape_of(bias), *[1] * len(kernel))
    if bias.data is None:
        return b.add(result, b.reshape(bias, shape=shape))
    return b.add(result, b.constant(bias.data.reshape(shape), name=bias.name))


@converter("MaxPool")
def max_pool(
    b: FoldingBuilder,
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Integers,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Any:
    """`storage_order` concerns only the second output, the indices, which is not supported."""
    window = _window(x, kernel_shape, auto_pad, strides, pads, dilations)
    return b.max_pool(x, kernel=kernel_shape, **window, ceil_mode=_rounds_up(ceil_mode, auto_pad))


@converter("AveragePool")
def average_pool(
    b: FoldingBuilder,
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Integers,
    count_include_pad: int,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    ceil_mode: int = 0,
) -> Any:
    if count_include_pad and _rounds_up(ceil_mode, auto_pad) and max(dilations, default=1) > 1:
        # The standard's text is silent. Its test of this case counts what hangs over the end; ONNX Runtime does not.
        raise UnsupportedError("the divisor is ambiguous with dilations, ceil_mode and count_include_pad together")
    return b.average_pool(
        x,
        kernel=kernel_shape,
        **_window(x, kernel_shape, auto_pad, strides, pads, dilations),
        ceil_mode=_rounds_up(ceil_mode, auto_pad),
        count_include_pad=bool(count_include_pad),
    )


def _rounds_up(ceil_mode: int, auto_pad: AutoPad) -> bool:
    """Under `auto_pad`, the standard's formulas give the same number of windows with `ceil_mode` as without."""
    return bool(ceil_mode) and auto_pad == "NOTSET"


def _window(
    x: Value, kernel: Integers, auto_pad: AutoPad, strides: Integers, pads: Integers, dilations: Integers
) -> dict[str, Any]:
    """The strides, pads and dilations as the graph's operators take them."""
    rank = len(kernel)
    if rank == 0 or x.type.rank != rank + 2:
        raise ModelError(f"a kernel of shape {list(kernel)} does not fit the input {x.type}")
    if rank > 3:
        raise UnsupportedError(f"it has {rank} spatial dimensions; the limit is 3")
    strides = to_integers("strides", strides or (1,) * rank, rank, least=1)
    dilations = to_integers("dilations", dilations or (1,) * rank, rank, least=1)
    pads = to_integers("pads", pads or (0,) * 2 * rank, 2 * rank, least=0)
    if auto_pad != "NOTSET" and any(pads):
        raise ModelError(f"it has both pads and auto_pad {auto_pad}")
    pairs = list(zip(pads[:rank], pads[rank:]))
    if auto_pad.startswith("SAME"):
        for axis, (size, taps, stride, dilation) in enumerate(zip(shape_of(x)[2:], kernel, strides, dilations)):
            last_start = (size - 1) // stride * stride
            total = max(last_start + (taps - 1) * dilation + 1 - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            pairs[axis] = before, total - before
    return {"strides": strides, "pads": pairs, "dilations": dilations}
