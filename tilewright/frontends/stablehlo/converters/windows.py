"""`reduce_window`: a pool or a running sum where it is one, and otherwise windows that double in length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.blocks import Body
from tilewright.frontends.stablehlo.converters.reductions import is_identity
from tilewright.frontends.stablehlo.converters.shapes import padded, sizes_in
from tilewright.frontends.stablehlo.operands import as_dims, part
from tilewright.frontends.stablehlo.regions import applied, check_scalar_regions, combiner, promoted
from tilewright.frontends.stablehlo.table import converter
from tilewright.frontends.symbolic.integers import is_symbolic, most
from tilewright.relay_like import Value

MAX_POOL_PAD = 32

_POOLS = {"maximum": "max_pool", "add": "sum_pool"}
_RUNNING = {"add": "sum", "multiply": "prod"}


class _Window(NamedTuple):
    """Along one axis. The default leaves the axis alone."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] = (0, 0)

    def count(self, size: int) -> int:
        return cast(int, most((size + sum(self.pads) - (self.taps - 1) * self.dilation - 1) // self.stride + 1, 0))


@converter("reduce_window", check=check_scalar_regions)
def reduce_window(
    b: FoldingBuilder,
    *operands: Value,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] = (),
    base_dilations: Sequence[int] = (),
    window_dilations: Sequence[int] = (),
    padding: Array | None = None,
    bodies: Sequence[Body],
) -> list[Value]:
    """The operands are the tensors, and then the value from which each starts, which is also its padding."""
    [body], count, ones = bodies, len(operands) // 2, (1,) * len(window_dimensions)
    values, starts = promoted(b, body, operands[:count]), promoted(b, body, operands[count:])
    pads = [(0, 0)] * len(ones) if padding is None else list(map(tuple, padding.tolist()))
    is_running = any(
        as_dims(pair) in _running_pads(taps) for taps, pair in zip(window_dimensions, pads) if is_symbolic(taps)
    )
    if (
        (is_symbolic(pads) and not is_running)
        or any(pad < 0 for pair in pads for pad in pair)
        or (base_dilations or ones) != ones
    ):
        gaps = [each - 1 for each in base_dilations or ones]
        values, pads = [padded(b, x, start, pads, gaps) for x, start in zip(values, starts)], [(0, 0)] * len(ones)
    windows = list(map(_Window, window_dimensions, window_strides or ones, window_dilations or ones, pads))
    if 0 in as_dims(shape := list(map(_Window.count, windows, shape_of(values[0])))):
        return [b.constant(np.empty(shape), x.dtype) for x in values]
    kinds = [combiner(body.block, position) for position in range(count)]
    plain = all(map(is_identity, starts, kinds))
    if plain and count == 1 and values[0].dtype != "bool":
        found = _running(b, values[0], kinds[0], windows) or _pooled(b, values[0], kinds[0], windows)
        if found:
            return [found]
    values = [padded(b, x, start, pads, [0] * len(pads)) for x, start in zip(values, starts)]
    for axis in reversed(range(len(windows))):
        values = _by_doubling(b, body, values, axis, windows[axis]._replace(pads=(0, 0)))
    return values if plain else applied(b, body, [*starts, *values])


@converter("@stablehlo.dynamic_reduce_window", check=check_scalar_regions)
def dynamic_reduce_window(b: FoldingBuilder, *operands: Value, bodies: Sequence[Body]) -> list[Value]:
    if (
        len(operands) < 7
        or len(operands) % 2 == 0
        or len(bodies) != 1
        or operands[-1].shape != (operands[0].type.rank, 2)
    ):
        raise ModelError("it takes tensors, their starts, four lists of steps and the padding, and calls one function")
    rank = operands[0].type.rank
    taps, strides, spacings, dilations = (sizes_in(b, each, "the window", rank, least=1) for each in operands[-5:-1])
    return reduce_window(
        b,
        *operands[:-5],
        window_dimensions=taps,
        window_strides=strides,
        base_dilations=spacings,
        window_dilations=dilations,
        padding=b.sizes_in(operands[-1], "the padding"),
        bodies=bodies,
    )


def _running(b: FoldingBuilder, x: Value, kind: str | None, windows: Sequence[_Window]) -> Any:
    """JAX writes `cumsum` as a window that is as long as the axis."""
    moving = [axis for axis, window in enumerate(windows) if is_symbolic(window) or window != _Window()]
    if kind not in _RUNNING or len(moving) != 1:
        return None
    size = shape_of(x)[axis := moving[0]]
    *steps, pads = windows[axis]
    if as_dims(steps) != as_dims((size, 1, 1)) or as_dims(pads) not in (forms := _running_pads(size)):
        return None
    return b.cumulative(x, axis=axis, kind=_RUNNING[kind], reverse=as_dims(pads) == forms[1])


def _running_pads(size: int) -> list[Any]:
    """Forwards, and backwards."""
    return [as_dims((size - 1, 0)), as_dims((0, size - 1))]


def _pooled(b: FoldingBuilder, x: Value, kind: str | None, windows: Sequence[_Window]) -> Value | None:
    """The first axis that the window leaves alone is the batch, and the last the channels. Missing ones are added."""
    extra = max(2 - windows.count(_Window()), 0)
    windows = [*[_Window()] * extra, *windows]
    still = [axis for axis, window in enumerate(windows) if window == _Window()]
    spatial = [axis for axis in range(len(windows)) if axis not in (still[0], still[-1])]
    # A window that is mostly padding, as that of a running maximum, would take quadratic time.
    if kind not in _POOLS or not 1 <= len(spatial) <= 3 or any(max(each.pads) > MAX_POOL_PAD for each in windows):
        return None
    order = [still[0], still[-1], *spatial]
    image = b.transposed(b.reshaped(x, (*[1] * extra, *shape_of(x))), order)
    kernel, strides, dilations, pads = zip(*[windows[axis] for axis in spatial])
    result = b.reordered(
        b.call(_POOLS[kind], image, kernel=kernel, strides=strides, dilations=dilations, pads=pads), order
    )
    return b.reshaped(result, shape_of(result)[extra:])


def _by_doubling(b: FoldingBuilder, body: Body, values: list[Value], axis: int, window: _Window) -> list[Value]:
    """Two windows of n taps make one of 2 n, and the binary digits of the length say which make the whole."""
    count = window.count(shape_of(values[0])[axis])
    total: list[Value] = []
    for digit in range(window.taps.bit_length()):
        taps = 1 << digit
        if digit:
            shift = taps // 2 * window.dilation
            length = shape_of(values[0])[axis] - shift
            values = applied(b, body, [part(b, x, axis, first, length) for first in (0, shift) for x in values])
        if window.taps & taps:
            pieces = [part(b, x, axis, window.taps % taps * window.dilation, count, window.stride) for x in values]
            total = applied(b, body, [*total, *pieces]) if total else pieces
    return total
