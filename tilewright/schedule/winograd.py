"""The primitive that computes a convolution by Winograd's minimal filtering, in stages of its own.

The output is cut into tiles. The inputs under each tile, and the weights, are transformed along one window axis
after the other. At each position of the transformed tile, one matrix product then takes tiles by channels to tiles
by filters, and the products are transformed back.

On small integers the method is exact. With four points its only fraction is a half in the weights, so those are
doubled along each axis, and the result is halved again.

In floats, each output of a tile carries the rounding error of all the tile's inputs, also of those outside its own
window. That does no harm while the windows are of like magnitude. A tile in which they are not is *uneven*: it has a
NaN, a huge value, or a window of zeros beside others. Such tiles are found as the kernel runs, and computed directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.convolutions import Convolution, find_convolution
from tilewright.schedule.stage import Stage
from tilewright.te import cook_toom, nodes, reducers
from tilewright.te.expr import Axis, Expr
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, digits_of, minimum, number_of, product
from tilewright.te.nodes import Node, Reduce
from tilewright.te.tensor import ComputeOp, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule

MAX_SPREAD = 16.0  # Between the largest and the smallest window of an even tile.
HEADROOM = 2.0**20  # Peaks are scaled by it, so that they overflow before a transform does, even at a share of zero.
MAX_PEAK = 1e30 * HEADROOM


class Fallback(NamedTuple):
    """The tensors that keep each output of floats to its own window."""

    peaks: Tensor  # [batch, pixel]: its largest magnitude in any channel, weighted by how much the channel counts.
    uneven: Tensor  # [tile]
    direct: Tensor  # [tile, position, filter]: the plain sums. Only those of uneven tiles are computed.

    def __repr__(self) -> str:
        return f"the fallback of winograd ({', '.join(self._fields)})"


class Winograd(NamedTuple):
    """The new tensors. A *position* is one index for each window axis."""

    inputs: tuple[Tensor, ...]  # A pass for each window axis: [tile, position, channel], the last [position, tile, ..].
    weights: Tensor  # [position, channel, filter]
    products: Tensor  # [position, tile, filter]
    outputs: tuple[Tensor, ...]  # [tile, position, filter]. The pass along the last axis is the convolution's stage.
    fallback: Fallback | None  # Integers need none.

    def __repr__(self) -> str:
        return f"the result of winograd ({', '.join(self._fields)})"


def winograd(schedule: Schedule, stage: Stage, tile: int) -> Winograd:
    stage.check_computed()
    conv = find_convolution(stage.op)
    if conv is None:
        raise ScheduleError(
            f"{stage} is not a sum of image[..., i + k, ...] * weights[..., k, ...] in float32 or float64,\n"
            "  or one of bytes in int32 that is short enough to stay exact.\n"
            "  Groups do not fit, and at least one window axis needs a stride and a dilation of 1."
        )
    if tile not in conv.tile_sizes:
        taps = "x".join(str(tap.extent) for _, tap in conv.windows)
        raise ScheduleError(f"the tile sizes for a window of {taps} are {conv.tile_sizes or 'none'}, not {tile}")
    if stage.tensorized or stage.prefetches or any(axis not in stage.leaves for axis in stage.op.reduce_axis):
        raise ScheduleError(f"the computation in {stage} has been scheduled already; call winograd first")
    for axis in stage.op.reduce_axis:
        stage.check_loose(axis)

    builder = _Builder(schedule, stage, conv, tile)
    inputs, by_tap = builder.inputs(), builder.taps()
    weights = builder.weights(by_tap)
    products = builder.products(inputs[-1], weights)
    schedule[products].block_terms = 0 if conv.in_integers else stage.block_terms
    outputs, transformed = builder.outputs(products)
    fallback = None if conv.in_integers else builder.fallback(by_tap)
    element = builder.output(transformed, fallback)
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda n: element if isinstance(n, Reduce) else n))
    replace_reduction_axes(stage, [])
    return Winograd(inputs, weights, products, outputs, fallback)


# An element of a tile: by the tile's number, the position in it, and the channel or filter.
_Element = Callable[[Index, Sequence[Index], Index], Node]


class _Builder:
    def __init__(self, schedule: Schedule, stage: Stage, conv: Convolution, tile: int) -> None:
        self.schedule, self.stage, self.conv, self.tile = schedule, stage, conv, tile
        self.tap_counts = [taps.extent.const for _, taps in conv.windows]
        self.points = [tile + count - 1 for count in self.tap_counts]
        self.grid = [axis.extent for axis in conv.batch] + [ceil_div(at.extent, tile) for at, _ in conv.windows]
        self.channels, self.filters = (product(_extents(axes)) for axes in (conv.channels, conv.filters))

    def _operand(self, read: Node) -> Node:
        return nodes.cast(read, "int16") if self.conv.in_integers else read

    def _pixel(self, number: Index, position: Sequence[Index]) -> list[Index]:
        """The batch's indices, and then those along each window axis, at a position under a tile."""
        digits, count = digits_of(number, self.grid), len(self.conv.batch)
        return [*digits[:count], *(start * self.tile + offset for start, offset in zip(digits[count:], position))]

    def _image(self, pixel: Sequence[Index], channels: Sequence[Index]) -> Node:
        conv = self.conv
        values = dict(zip(_variables([*conv.batch, *conv.channels]), [*pixel[: len(conv.batch)], *channels]))
        for (at, tap), place in zip(conv.windows, pixel[len(conv.batch) :]):
            # The last tile may hang over the image. What it reads there reaches no output that is stored.
            values |= {at.var: minimum(place, at.extent + tap.extent - 2), tap.var: ZERO}
        return self._operand(conv.image.substitute(values))

    def _under_tile(self, number: Index, position: Sequence[Index], channel: Index) -> Node:
        return self._image(self._pixel(number, position), digits_of(channel, _extents(self.conv.channels)))

    def inputs(self) -> tuple[Tensor, ...]:
        passes: list[Tensor] = []
        element: _Element = self._under_tile
        for along in range(len(self.points)):
            transformed = self._along(element, along, cook_toom.transform_inputs)
            is_last = along == len(self.points) - 1
            passes.append(self._add_pass(f"input{along}", self.points, self.channels, transformed, is_last))
            element = _reader(passes[-1], is_last)
        return tuple(passes)

    def taps(self) -> Tensor:
        """The weights with a contiguous matrix for each tap, which NumPy transforms several times as fast."""
        conv = self.conv
        *taps, channel, filter_ = axes = self._matrix_axes(self.tap_counts)
        values = dict(zip(_variables([tap for _, tap in conv.windows]), _values(taps)))
        values |= _spread(as_index(channel.var), conv.channels) | _spread(as_index(filter_.var), conv.filters)
        return self._add("taps", axes, self._operand(conv.weights.substitute(values)))

    def weights(self, by_tap: Tensor) -> Tensor:
        conv, sizes = self.conv, self.tap_counts
        *position, channel, filter_ = self._matrix_axes(self.points)

        def transformed(taps: tuple[Index, ...]) -> Node:
            # Here the coefficients are selected and not the sums, so that NumPy computes no sum in vain.
            if (along := len(taps)) == len(sizes):
                return nodes.load(by_tap, [*taps, *_values([channel, filter_])])
            terms = []
            for tap, column in enumerate(zip(*cook_toom.tap_coefficients(self.points[along], sizes[along]))):
                coefficients = [nodes.const(number * (1 + conv.in_integers), by_tap.dtype) for number in column]
                coefficient = _pick(as_index(position[along].var), coefficients)
                terms.append(nodes.call("mul", coefficient, transformed((*taps, as_index(tap)))))
            return reduce(lambda a, b: nodes.call("add", a, b), terms)

        return self._add("weights", [*position, channel, filter_], transformed(()))

    def _matrix_axes(self, sizes: Sequence[int], is_reduction: bool = False) -> list[Axis]:
        extents = {f"p{n}": as_index(size) for n, size in enumerate(sizes)}
        extents |= {"channel": self.channels, "filter": self.filters}
        return [Axis(name, extent, is_reduction=is_reduction) for name, extent in extents.items()]

    def products(self, inputs: Tensor, weights: Tensor) -> Tensor:
        position = [Axis(f"p{n}", as_index(count)) for n, count in enumerate(self.points)]
        number, filter_ = Axis("tile", product(self.grid)), Axis("filter", self.filters)
        channel = Axis("channel", self.channels, is_reduction=True)
        left = nodes.load(inputs, _values([*position, number, channel]))
        right = nodes.load(weights, _values([*position, channel, filter_]))
        reduction = self.stage.op.reduction
        term = nodes.call("mul", nodes.cast(left, reduction.dtype), nodes.cast(right, reduction.dtype))
        total = nodes.reduction(reduction.combiner, [term], [channel.var])
        return self._add("products", [*position, number, filter_], total)

    def outputs(self, products: Tensor) -> tuple[tuple[Tensor, ...], _Element]:
        """The passes but the last, and the last one's formula."""
        passes = []
        element = _reader(products, position_first=True)
        for along in range(len(self.points)):
            element = self._along(element, along, lambda values: cook_toom.transform_products(values, self.tile))
            if along < len(self.points) - 1:
                sizes = [self.tile] * (along + 1) + self.points[along + 1 :]
                passes.append(self._add_pass(f"output{along}", sizes, self.filters, element, False))
                element = _reader(passes[-1], position_first=False)
        return tuple(passes), element

    def output(self, transformed: _Element, fallback: Fallback | None) -> Node:
        """The expression that replaces the sum."""
        conv = self.conv
        places = _values([at for at, _ in conv.windows])
        number = number_of([*_values(conv.batch), *(at // self.tile for at in places)], self.grid)
        filter_ = number_of(_values(conv.filters), _extents(conv.filters))
        position = [at % self.tile for at in places]
        result = transformed(number, position, filter_)
        if fallback is None:
            return nodes.call("shr", result, nodes.const(len(self.points), "int32"))
        direct = nodes.load(fallback.direct, [number, *position, filter_])
        return nodes.call("select", _is_set(fallback.uneven, number), direct, result)

    def fallback(self, by_tap: Tensor) -> Fallback:
        peaks = self._peaks(self._shares(by_tap))
        uneven = self._uneven(peaks)
        *taps, channel, _ = self._matrix_axes(self.tap_counts, is_reduction=True)

        def direct(number: Index, position: Sequence[Index], filter_: Index) -> Node:
            image = self._under_tile(number, [at + tap.var for at, tap in zip(position, taps)], as_index(channel.var))
            term = nodes.call("mul", image, nodes.load(by_tap, [*_values([*taps, channel]), filter_]))
            total = nodes.reduction(self.stage.op.reduction.combiner, [term], _variables([*taps, channel]))
            return nodes.call("select", _is_set(uneven, number), total, nodes.const(0, total.dtype))

        sums = self._add_pass("direct", [self.tile] * len(taps), self.filters, direct, position_first=False)
        self.schedule[sums].is_sparse = True
        return Fallback(peaks, uneven, sums)

    def _shares(self, by_tap: Tensor) -> Tensor:
        """How much each channel counts: its largest weight, over the largest of all."""
        *taps, _, filter_ = self._matrix_axes(self.tap_counts, is_reduction=True)
        channel, each = Axis("channel", self.channels), Axis("channel", self.channels, is_reduction=True)
        weight = nodes.call("abs", nodes.load(by_tap, _values([*taps, channel, filter_])))
        largest = self._add("largest", [channel], _largest(weight, [*taps, filter_]))
        overall = self._add("overall", [], _largest(nodes.load(largest, _values([each])), [each]))
        channel = Axis("channel", self.channels)
        share = nodes.call("div", nodes.load(largest, _values([channel])), nodes.load(overall, []))
        return self._add("shares", [channel], share)

    def _peaks(self, shares: Tensor) -> Tensor:
        """Magnitudes order as their bits do, with NaN above all, and a maximum of integers is one instruction."""
        conv = self.conv
        covered = [tiles * self.tile + count - 1 for tiles, count in zip(self.grid[len(conv.batch) :], self.tap_counts)]
        pixel = [Axis(f"i{n}", size) for n, size in enumerate([*_extents(conv.batch), *covered])]
        channels = [Axis(axis.name, axis.extent, is_reduction=True) for axis in conv.channels]
        share = nodes.load(shares, [number_of(_values(channels), _extents(channels))])
        value = nodes.call("mul", self._image(_values(pixel), _values(channels)), nodes.const(HEADROOM, share.dtype))
        size = nodes.call("abs", nodes.call("mul", value, share))
        bits = nodes.call("bitcast", size, dtype=f"int{dtypes.BITS[size.dtype]}")
        return self._add("peaks", pixel, _largest(bits, channels))

    def _uneven(self, peaks: Tensor) -> Tensor:
        tile, dtype = Axis("tile", product(self.grid)), self.conv.image.dtype
        number, larger = as_index(tile.var), partial(nodes.call, "max")

        @cache
        def window(position: tuple[int, ...], along: int = 0) -> Node:
            """Its peak, along one axis after the other, so that neighbouring windows share most of the work."""
            if along == len(position):
                return nodes.load(peaks, self._pixel(number, list(map(as_index, position))))
            taps = range(position[along], position[along] + self.tap_counts[along])
            return reduce(larger, [window((*position[:along], n, *position[along + 1 :]), along + 1) for n in taps])

        positions = list(itertools.product(range(self.tile), repeat=len(self.points)))
        starts = digits_of(number, self.grid)[len(self.conv.batch) :]
        highest, lowest = reduce(larger, map(window, positions)), window(positions[0])
        for position in positions[1:]:
            # A window that hangs over the image holds only copies of its padding, and is no output's.
            places = zip(self.conv.windows, starts, position)
            exists = nodes.all_of(nodes.holds(at.extent - 1 - start * self.tile - n) for (at, _), start, n in places)
            lowest = nodes.call("min", lowest, nodes.call("select", exists, window(position), highest))
        highest, lowest = (nodes.call("bitcast", each, dtype=dtype) for each in (highest, lowest))
        spread, ceiling = (nodes.const(each, dtype) for each in (MAX_SPREAD, MAX_PEAK))
        is_even = nodes.call("le", highest, nodes.call("min", nodes.call("mul", lowest, spread), ceiling))
        return self._add("uneven", [tile], nodes.cast(nodes.call("not", is_even), "uint8"))

    def _along(self, source: _Element, along: int, transform: Callable[[Sequence[Node]], list[Node]]) -> _Element:
        """`source`, transformed along one window axis. Where that axis is unrolled, the selects fold away."""

        def element(number: Index, position: Sequence[Index], last: Index) -> Node:
            line = [[*position[:along], as_index(n), *position[along + 1 :]] for n in range(self.points[along])]
            return _pick(position[along], transform([source(number, at, last) for at in line]))

        return element

    def _add_pass(self, role: str, sizes: Sequence[int], depth: Index, body: _Element, position_first: bool) -> Tensor:
        number, last = Axis("tile", product(self.grid)), Axis("channel", depth)
        position = [Axis(f"p{n}", as_index(size)) for n, size in enumerate(sizes)]
        axes = [*position, number, last] if position_first else [number, *position, last]
        return self._add(role, axes, body(as_index(number.var), _values(position), as_index(last.var)))

    def _add(self, role: str, axes: Sequence[Axis], body: Node) -> Tensor:
        op = ComputeOp(f"{self.stage.name}.{role}", axes, [body])
        self.schedule.add_part(op, "global", self.stage)
        return op.outputs[0]


def _reader(tensor: Tensor, position_first: bool) -> _Element:
    return lambda number, at, last: nodes.load(tensor, [*at, number, last] if position_first else [number, *at, last])


def _is_set(flags: Tensor, number: Index) -> Node:
    return nodes.holds(nodes.load(flags, [number]).as_index() - 1)


def _largest(value: Node, axes: Sequence[Axis]) -> Node:
    result: Expr = reducers.largest(Expr(value), axis=axes)
    return result.node


def _pick(index: Index, options: Sequence[Node]) -> Node:
    picked = options[-1]
    for number in reversed(range(len(options) - 1)):
        picked = nodes.call("select", nodes.holds(number - index), options[number], picked)
    return picked


def _spread(number: Index, axes: Sequence[Axis]) -> dict[Var, Index]:
    return dict(zip(_variables(axes), digits_of(number, _extents(axes))))


def _variables(axes: Sequence[Axis]) -> list[Var]:
    return [axis.var for axis in axes]


def _values(axes: Sequence[Axis]) -> list[Index]:
    return [as_index(axis.var) for axis in axes]


def _extents(axes: Sequence[Axis]) -> list[Index]:
    return [axis.extent for axis in axes]
