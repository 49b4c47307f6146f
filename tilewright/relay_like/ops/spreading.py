"""Operators that spread each element over a window of the result: the transposes of those that slide one.

Element `i` and tap `k` land at `i * stride + k * dilation - before`. Seen from the result, the position modulo the
stride, its *phase*, decides which taps reach it. Each phase is therefore an ordinary window of stride 1 over just
those taps, and no zeros are inserted between the elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_at_least, check_dtypes, check_same, to_integers, to_steps, to_tuple
from tilewright.relay_like.ops.movement import surround
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.ops.windows import Steps
from tilewright.relay_like.registry import operator
from tilewright.te.expr import to_index
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, maximum, minimum

FEW_FILTERS = 8  # Fewer would not fill a vector, so the taps join them in a matrix product, whose windows are added up.


@dataclass(frozen=True)
class _Spread:
    """How one axis is spread."""

    size: Index
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def length(self) -> Index:
        return (self.size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.before - self.after

    @property
    def count(self) -> Index:
        """Of the result's positions that have one phase."""
        return ceil_div(self.length, self.stride)

    @property
    def period(self) -> int:
        """The distance between the taps that reach one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def taps(self) -> int:
        """The most that reach one phase."""
        return -(-self.kernel // self.period)

    def locate(self, phase: Index, step: Index) -> tuple[Index, Index, te.Expr]:
        """For one step of the window of a phase: how far ahead it reads, with which tap, and whether that exists."""
        common, position = self.stride // self.period, phase + self.before
        first = position // common * pow(self.dilation // common, -1, self.period) % self.period
        ahead = (position if self.dilation == 1 else position - first * self.dilation) // self.stride
        back = self.taps - 1 - step
        tap = first + back * self.period
        exists = te.all(te.cast(tap, "int64") < self.kernel, te.cast(position % common, "int64") < 1)
        return ahead - back * (self.dilation // common), minimum(tap, as_index(self.kernel - 1)), exists

    def margins(self) -> tuple[Index, Index]:
        """The padding within which all windows stay."""
        ahead = self.locate(as_index(Var("phase", as_index(self.stride))), as_index(Var("k", as_index(self.taps))))[0]
        return as_index(max(-int(ahead.lo), 0)), maximum(self.count + int(ahead.hi) - self.size, ZERO)


def _spreads(
    sizes: Sequence[Index], kernel: Any, strides: Steps, pads: Any, dilations: Steps, extra: Steps
) -> list[_Spread]:
    rank = len(sizes)
    columns = zip(
        sizes,
        to_integers("the kernel", kernel, rank, least=1),
        to_steps("strides", strides, rank),
        to_steps("dilations", dilations, rank),
        [to_integers("an entry of pads", pair, 2) for pair in to_tuple("pads", pads or ((0, 0),) * rank, rank)],
        to_integers("output_padding", (0,) * rank if extra is None else extra, rank, least=0),
    )
    spreads = [
        _Spread(size, taps, stride, dilation, before, after - more)
        for size, taps, stride, dilation, (before, after), more in columns
    ]
    for axis, spread in enumerate(spreads, 2):
        for size in (spread.size, spread.length):
            check_at_least(size, 1, f"along axis {axis} the input is empty, or the pads crop all of the result")
    return spreads


def _padded(x: te.Tensor, spreads: Sequence[_Spread]) -> tuple[te.Tensor, list[Index]]:
    """`x` with zeros around its last axes, and where it starts along each of them."""
    margins = [spread.margins() for spread in spreads]
    if any(before + after != 0 for before, after in margins):
        x = surround("padded", x, [(ZERO, ZERO)] * (x.ndim - len(spreads)) + margins, te.const(0, x.dtype))
    return x, [before for before, _ in margins]


@operator
def conv_transpose(
    x: te.Tensor,
    weights: te.Tensor,
    *,
    strides: Steps = None,
    pads: tuple[tuple[int, int], ...] | None = None,
    dilations: Steps = None,
    output_padding: Steps = None,
    groups: int = 1,
) -> te.Tensor:
    """The transpose of `conv`, with `weights` laid out as (C, O / groups, ...).

    The pads crop the result, or extend it if they are negative. `output_padding` extends its end.
    """
    check_dtypes("numbers", x, weights)
    to_integers("groups", (groups,), least=1)
    if not 3 <= x.ndim <= 5 or weights.ndim != x.ndim:
        raise ModelError("the input and the weights need two axes and then the same 1 to 3 spatial axes")
    check_same(
        x.dims[1:2], weights.dims[:1], f"the input has {x.dims[1]} channels, and the weights expect {weights.dims[0]}"
    )
    if x.dims[1] % groups != 0:
        raise ModelError(f"{x.dims[1]} channels cannot be divided into {groups} groups")
    spreads = _spreads(x.dims[2:], tuple(weights.shape[2:]), strides, pads, dilations, output_padding)
    if weights.dims[1].hi < FEW_FILTERS <= x.dims[1].lo // groups:
        return _added(_products(x, weights, groups), spreads, x.dtype)
    return _by_phases(x, weights, spreads, groups)


def _products(x: te.Tensor, weights: te.Tensor, groups: int) -> te.Tensor:
    """What each element of `x` adds through each tap, laid out as (N, O, *taps, *elements)."""
    depth, per_group, rank = x.dims[1] // groups, weights.dims[1], x.ndim - 2
    c = te.reduce_axis((0, depth), "c")

    def element(n: te.Expr, o: te.Expr, *rest: te.Expr) -> Any:
        index = to_index(o, "a channel")
        source = c + index // per_group * depth
        term = widen(x[(n, source, *rest[rank:])]) * widen(weights[(source, index % per_group, *rest[:rank])])
        return te.sum(term, axis=c)

    return stage("products", (x.dims[0], per_group * groups, *weights.dims[2:], *x.dims[2:]), element)


def _by_phases(x: te.Tensor, weights: te.Tensor, spreads: Sequence[_Spread], groups: int) -> te.Tensor:
    """A convolution of stride 1 with a set of filters for each phase, whose results are then interleaved."""
    padded, origins = _padded(x, spreads)
    depth, per_group, filters = x.dims[1] // groups, weights.dims[1], weights.dims[1] * groups
    c = te.reduce_axis((0, depth), "c")
    steps = [te.reduce_axis((0, spread.taps), f"k{name}") for spread, name in zip(spreads, "dhw"[-len(spreads) :])]
    places = [math.prod(spread.stride for spread in spreads[axis + 1 :]) for axis in range(len(spreads))]

    def convolved(n: te.Expr, channel: te.Expr, *at: te.Expr) -> Any:
        index = to_index(channel, "a channel")
        phase, o = index // filters, index % filters
        found = [s.locate(phase // place % s.stride, k.value) for s, place, k in zip(spreads, places, steps)]
        aheads, taps, exist = zip(*found)
        source = c + o // per_group * depth
        value = padded[(n, source, *[i + origin + ahead for i, origin, ahead in zip(at, origins, aheads)])]
        term = widen(value) * widen(weights[(source, o % per_group, *taps)])
        return te.sum(term, axis=[c, *steps], where=te.all(*exist)).astype(x.dtype)

    def interleaved(read: Callable[..., Any]) -> te.Tensor:
        def element(n: te.Expr, o: te.Expr, *at: te.Expr) -> Any:
            phase: Any = sum(i % spread.stride * place for i, spread, place in zip(at, spreads, places))
            return read(n, phase * filters + o, *[i // spread.stride for i, spread in zip(at, spreads)])

        return stage("conv_transpose", (x.dims[0], filters, *[spread.length for spread in spreads]), element)

    # One stage can store each phase in its place if the strides divide the result. Without a window to slide, it would
    # not be seen to be a convolution, and get no layout; the two stages then become one later.
    if all(s.length % s.stride == 0 for s in spreads) and any(s.taps > 1 for s in spreads):
        return interleaved(convolved)
    channels = filters * places[0] * spreads[0].stride
    phases = stage("phases", (x.dims[0], channels, *[spread.count for spread in spreads]), convolved)
    return interleaved(lambda *index: phases[index])


@operator
def add_windows(
    x: te.Tensor,
    *,
    strides: Steps = None,
    pads: tuple[tuple[int, int], ...] | None = None,
    dilations: Steps = None,
) -> te.Tensor:
    """Add up overlapping windows, laid out as (N, C, *taps, *windows). The pads are those of `conv_transpose`."""
    check_dtypes("numbers", x)
    if x.ndim < 4 or x.ndim % 2:
        raise ModelError("the input needs a batch axis, a channel axis, and two axes for each spatial one")
    rank = x.ndim // 2 - 1
    return _added(x, _spreads(x.dims[-rank:], tuple(x.shape[2:-rank]), strides, pads, dilations, None), x.dtype)


def _added(x: te.Tensor, spreads: Sequence[_Spread], dtype: str) -> te.Tensor:
    padded, origins = _padded(x, spreads)
    steps = [te.reduce_axis((0, spread.taps), f"k{axis}") for axis, spread in enumerate(spreads)]

    def element(n: te.Expr, c: te.Expr, *at: te.Expr) -> Any:
        found = [s.locate(to_index(i % s.stride, "a phase"), k.value) for s, i, k in zip(spreads, at, steps)]
        aheads, taps, exist = zip(*found)
        windows = [i // s.stride + origin + ahead for i, s, origin, ahead in zip(at, spreads, origins, aheads)]
        return te.sum(padded[(n, c, *taps, *windows)], axis=steps, where=te.all(*exist)).astype(dtype)

    return stage("add_windows", (*x.dims[:2], *[spread.length for spread in spreads]), element)
