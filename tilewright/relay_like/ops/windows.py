"""Operators that slide a window over 1 to 3 spatial axes, which follow a batch axis and a channel axis.

Each is a padding stage and then a reduction that needs no conditions. Strides and dilations default to ones, and
pads, which are a pair (before, after) for each spatial axis, to zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import (
    check_at_least,
    check_dtypes,
    check_flag,
    check_same,
    to_integers,
    to_pads,
    to_sizes,
    to_steps,
)
from tilewright.relay_like.ops.movement import surround
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import attributes_of, operator
from tilewright.te.expr import Size, to_index
from tilewright.te.index import ZERO, Index, as_index, ceil_div, maximum, minimum, product

Steps: TypeAlias = tuple[int, ...] | None
Pads: TypeAlias = tuple[tuple[Size, Size], ...] | None


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one axis. Positions count from the start of the padding."""

    size: Index
    taps: Index
    stride: int
    dilation: int
    before: Index
    after: Index
    ceil_mode: bool

    @property
    def reach(self) -> Index:
        """The length that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> Index:
        return self.before + self.size + self.after

    @property
    def count(self) -> Index:
        """The number of windows. With `ceil_mode` the last may hang over the end, but not start in the padding."""
        if not self.ceil_mode:
            return (self.padded_size - self.reach) // self.stride + 1
        return ceil_div(self.before + self.size + minimum(self.after - self.reach + self.stride, ZERO), self.stride)

    @property
    def overhang(self) -> Index:
        """How far the last window reaches beyond the padding, or at most does if that depends on a symbol."""
        if not self.ceil_mode:
            return ZERO
        beyond = (self.count - 1) * self.stride + self.reach - self.padded_size
        return as_index(self.stride - 1 if beyond.terms else max(beyond.const, 0))

    def taps_between(self, window: te.Expr, low: Index, high: Index) -> Index:
        """How many taps of this window lie from position `low` up to but not including `high`."""
        origin = to_index(window, "a window") * self.stride
        first = maximum(ceil_div(low - origin, self.dilation), ZERO)
        stop = minimum(ceil_div(high - origin, self.dilation), self.taps)
        return maximum(stop - first, ZERO)


class Window:
    """A window on `x`, which is surrounded by `fill`."""

    def __init__(
        self,
        x: te.Tensor,
        fill: te.Expr,
        *,
        kernel: tuple[Size, ...],
        strides: Steps = None,
        pads: Pads = None,
        dilations: Steps = None,
        ceil_mode: bool = False,
    ) -> None:
        rank = x.ndim - 2
        if not 1 <= rank <= 3:
            raise ModelError("the input needs a batch axis, a channel axis and 1 to 3 spatial axes")
        check_flag("ceil_mode", ceil_mode)
        columns = zip(
            x.dims[2:],
            to_sizes("the kernel", kernel, rank),
            to_steps("strides", strides, rank),
            to_steps("dilations", dilations, rank),
            to_pads(((0, 0),) * rank if pads is None else pads, rank),
        )
        self.slides = [
            _Slide(size, taps, stride, dilation, before, after, ceil_mode)
            for size, taps, stride, dilation, (before, after) in columns
        ]
        for axis, slide in enumerate(self.slides, 2):
            check_at_least(slide.taps, 1, f"the kernel is empty along axis {axis}")
            complaint = f"along axis {axis} the window covers {slide.reach} elements"
            check_at_least(slide.count, 1, f"{complaint}, and the padded input has only {slide.padded_size}")
        self.counts = [slide.count for slide in self.slides]
        self.taps = [te.reduce_axis((0, s.taps), f"k{name}") for s, name in zip(self.slides, "dhw"[-rank:])]
        margins = [(ZERO, ZERO)] * 2 + [(slide.before, slide.after + slide.overhang) for slide in self.slides]
        self._padded = surround("padded", x, margins, fill) if any(a + b != 0 for a, b in margins) else x

    def read(self, n: te.Expr, channel: te.Expr, window: Sequence[te.Expr]) -> Any:
        """The element under `self.taps` in the window number `window`."""
        at = [i * slide.stride + k * slide.dilation for i, k, slide in zip(window, self.taps, self.slides)]
        return self._padded[(n, channel, *at)]

    def pool(self, name: str, reduce: Callable[[te.Expr, Sequence[te.Expr]], Any]) -> te.Tensor:
        """A stage with a result for each window of each channel. `reduce` gets what `read` gives, and the window."""
        return stage(name, (*self._padded.dims[:2], *self.counts), lambda n, c, *at: reduce(self.read(n, c, at), at))


def correlate(
    x: te.Tensor,
    weights: te.Tensor,
    fill: te.Expr,
    dtype: str,
    *,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    groups: int = 1,
) -> te.Tensor:
    """A convolution whose result is a `dtype`, of an image that is surrounded by `fill`."""
    to_integers("groups", (groups,), least=1)
    if weights.ndim != x.ndim:
        raise ModelError(f"the weights have {weights.ndim} dimensions, and need the input's {x.ndim}")
    window = Window(x, fill, kernel=weights.shape[2:], strides=strides, pads=pads, dilations=dilations)
    filters, depth = weights.dims[:2]
    check_same(
        x.dims[1:2], [depth * groups], f"the input has {x.dims[1]} channels, and the weights expect {depth * groups}"
    )
    if filters % groups != 0:
        raise ModelError(f"{filters} output channels cannot be divided into {groups} groups")
    c = te.reduce_axis((0, depth), "c")

    def element(n: te.Expr, o: te.Expr, *at: te.Expr) -> Any:
        channel = c if groups == 1 or filters == 0 else o // (filters // groups) * depth + c
        term = widen(window.read(n, channel, at).astype(dtype)) * widen(weights[(o, c, *window.taps)].astype(dtype))
        return te.sum(term, axis=[c, *window.taps]).astype(dtype)

    return stage("conv", (x.dims[0], filters, *window.counts), element)


@operator
@attributes_of(correlate)
def conv(x: te.Tensor, weights: te.Tensor, **attributes: Any) -> te.Tensor:
    """Cross-correlate `x`, laid out as (N, C, ...), with `weights`, laid out as (O, C / groups, ...)."""
    check_dtypes("numbers", x, weights)
    return correlate(x, weights, te.const(0, x.dtype), x.dtype, **attributes)


@operator
@attributes_of(Window)
def max_pool(x: te.Tensor, **attributes: Any) -> te.Tensor:
    """The largest element in each window. Padding never wins."""
    check_dtypes("numbers", x)
    window = Window(x, te.min_value(x.dtype), **attributes)
    return window.pool("max_pool", lambda value, _: te.max(value, axis=window.taps))


@operator
@attributes_of(Window)
def average_pool(x: te.Tensor, *, count_include_pad: bool = False, **attributes: Any) -> te.Tensor:
    """The mean of each window. What hangs over the padding under `ceil_mode` never counts."""
    check_dtypes("floats", x)
    check_flag("count_include_pad", count_include_pad)
    window = Window(x, te.const(0, x.dtype), **attributes)
    counted = [(ZERO, s.padded_size) if count_include_pad else (s.before, s.before + s.size) for s in window.slides]

    def mean(value: te.Expr, at: Sequence[te.Expr]) -> Any:
        total = te.sum(widen(value), axis=window.taps)
        count = product(slide.taps_between(i, *ends) for slide, i, ends in zip(window.slides, at, counted))
        return (total / te.cast(count, total.dtype)).astype(x.dtype)

    return window.pool("average_pool", mean)


@operator
@attributes_of(Window)
def sum_pool(x: te.Tensor, **attributes: Any) -> te.Tensor:
    check_dtypes("numbers", x)
    window = Window(x, te.const(0, x.dtype), **attributes)
    return window.pool("sum_pool", lambda value, _: te.sum(value, axis=window.taps))


@operator
@attributes_of(Window)
def max_pool_indices(x: te.Tensor, **attributes: Any) -> te.Tensor:
    """Where in its channel's flattened image `max_pool` first finds each result; -1 for a window of only padding."""
    peaks, window = max_pool(x, **attributes), Window(x, te.min_value(x.dtype), **attributes)

    def element(n: te.Expr, c: te.Expr, *at: te.Expr) -> Any:
        flat, inside = te.const(0, "int64"), []
        for i, k, slide in zip(at, window.taps, window.slides):
            position = i * slide.stride + k * slide.dilation - slide.before
            flat = flat * slide.size + position
            inside += [position >= 0, position < slide.size]
        value = window.read(n, c, at)
        wins = (value == peaks[(n, c, *at)]) | te.isnan(value)
        first = te.min(flat, axis=window.taps, where=te.all(*inside, wins))
        return te.select(first == te.max_value("int64"), -1, first)

    return stage("max_pool_indices", peaks.dims, element)
