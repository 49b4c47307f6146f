"""The primitive that computes a convolution by Winograd's minimal filtering, in stages of its own.

The output is cut into tiles. The inputs under each tile, and the weights, are transformed along one window axis
after the other. At each position of the transformed tile, one matrix product then takes tiles by channels to tiles
by filters, and the products are transformed back.

On small integers the method is exact. With four points its only fraction is a half in the weights, so those are
doubled along each axis, and the result is halved again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.stage import Stage
from tilewright.te import cook_toom, nodes
from tilewright.te.expr import Axis
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, digits_of, minimum, number_of, product
from tilewright.te.magnitudes import magnitude
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


class Winograd(NamedTuple):
    """The new tensors. A *position* is one index for each window axis."""

    inputs: tuple[Tensor, ...]  # A pass for each window axis: [tile, position, channel], the last [position, tile, ..].
    weights: Tensor  # [position, channel, filter]
    products: Tensor  # [position, tile, filter]
    outputs: tuple[Tensor, ...]  # [tile, position, filter]. The pass along the last axis is the convolution's stage.


@dataclass(frozen=True)
class Convolution:
    """The roles of the axes in a sum of `image[..., at + tap, ...] * weights[..., tap, ...]`."""

    image: Load
    weights: Load
    windows: list[tuple[Axis, Axis]]  # Each `at` with its `tap`.
    channels: list[Axis]  # The other axes of the sum.
    filters: list[Axis]  # The output's axes that the weights move with.
    batch: list[Axis]  # And its others.

    @property
    def in_integers(self) -> bool:
        return dtypes.is_integer(self.image.dtype)

    @property
    def tile_sizes(self) -> list[int]:
        counts = [4] if self.in_integers else list(cook_toom.PAIRS)
        sizes = [{points + 1 - taps.extent.const for points in counts} for _, taps in self.windows]
        return sorted(size for size in set.intersection(*sizes) if size > 1)


def find_convolution(op: ComputeOp) -> Convolution | None:
    """The roles, if `op` is a convolution without groups, with some window axis of stride and dilation 1."""
    match op.reduction:
        case Reduce(combiner, [Call("mul", (Load() as a, Load() as b), dtype="float32" | "float64")]):
            if combiner.name == "sum" and not (a.children or b.children):
                return _roles(op, a, b) or _roles(op, b, a)
        case Reduce(
            combiner, [Call("mul", (Call("cast", (Load() as a,)), Call("cast", (Load() as b,))), dtype="int32")]
        ):
            if combiner.name == "sum" and not any(x.children or not dtypes.is_integer(x.dtype) for x in (a, b)):
                conv = _roles(op, a, b) or _roles(op, b, a)
                return conv if conv and conv.tile_sizes and _cannot_overflow(op, conv) else None
    return None


def _cannot_overflow(op: ComputeOp, conv: Convolution) -> bool:
    """Whether the transformed operands fit int16, and the doubled result int32. In between, sums may wrap."""
    image, weights, axes = magnitude(conv.image), magnitude(conv.weights), len(conv.windows)
    terms = product(_extents(op.reduce_axis)).hi
    return max(image << axes, weights * int(3**axes)) < 1 << 15 and terms * (image * weights << axes) < 1 << 31


def _roles(op: ComputeOp, image: Load, weights: Load) -> Convolution | None:
    def slides(at: Axis, tap: Axis) -> bool:
        moving = [index for index in image.indices if at.var in index.free or tap.var in index.free]
        alike = all(index.stride(at.var) == 1 and index.stride(tap.var) == 1 for index in moving)
        return len(moving) == 1 and alike and at.var not in weights.free and (tap.extent.value or 0) > 1

    windows = [(at, tap) for at in op.axis for tap in op.reduce_axis if slides(at, tap)]
    used = [axis for window in windows for axis in window]
    filters = [axis for axis in op.axis if axis.var in weights.free]
    if not windows or len(set(used)) < len(used) or any(axis.var in image.free for axis in filters):
        return None
    if any(axis.extent.value == 0 for axis in (*op.axis, *op.reduce_axis)):
        return None
    channels = [axis for axis in op.reduce_axis if axis not in used]
    return Convolution(image, weights, windows, channels, filters, [a for a in op.axis if a not in used + filters])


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
    inputs, weights = builder.inputs(), builder.weights()
    products = builder.products(inputs[-1], weights)
    outputs, element = builder.outputs(products)
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda n: element if isinstance(n, Reduce) else n))
    replace_reduction_axes(stage, [])
    return Winograd(inputs, weights, products, outputs)


# An element of a tile: by the tile's number, the position in it, and the channel or filter.
_Element = Callable[[Index, Sequence[Index], Index], Node]


class _Builder:
    def __init__(self, schedule: Schedule, stage: Stage, conv: Convolution, tile: int) -> None:
        self.schedule, self.stage, self.conv, self.tile = schedule, stage, conv, tile
        self.points = [tile + taps.extent.const - 1 for _, taps in conv.windows]
        self.grid = [axis.extent for axis in conv.batch] + [ceil_div(at.extent, tile) for at, _ in conv.windows]
        self.channels, self.filters = (product(_extents(axes)) for axes in (conv.channels, conv.filters))

    def _operand(self, read: Node) -> Node:
        return nodes.cast(read, "int16") if self.conv.in_integers else read

    def inputs(self) -> tuple[Tensor, ...]:
        conv = self.conv

        def under_tile(number: Index, position: Sequence[Index], channel: Index) -> Node:
            digits = digits_of(number, self.grid)
            values = dict(zip(_variables(conv.batch), digits)) | _spread(channel, conv.channels)
            for (at, tap), start, offset in zip(conv.windows, digits[len(conv.batch) :], position):
                # The last tile may hang over the image. What it reads there reaches no output that is stored.
                last = at.extent + tap.extent - 2
                values |= {at.var: minimum(start * self.tile + offset, last), tap.var: ZERO}
            return self._operand(conv.image.substitute(values))

        passes: list[Tensor] = []
        element: _Element = under_tile
        for along in range(len(self.points)):
            transformed = self._along(element, along, cook_toom.transform_inputs)
            is_last = along == len(self.points) - 1
            passes.append(self._add_pass(f"input{along}", self.points, self.channels, transformed, is_last))
            element = _reader(passes[-1], is_last)
        return tuple(passes)

    def weights(self) -> Tensor:
        conv, sizes = self.conv, [tap.extent.const for _, tap in self.conv.windows]

        # First a copy with a contiguous matrix for each tap, which NumPy transforms several times as fast.
        *taps, channel, filter_ = axes = self._matrix_axes(sizes)
        values = dict(zip(_variables([tap for _, tap in conv.windows]), _values(taps)))
        values |= _spread(as_index(channel.var), conv.channels) | _spread(as_index(filter_.var), conv.filters)
        by_tap = self._add("taps", axes, self._operand(conv.weights.substitute(values)))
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

    def _matrix_axes(self, sizes: Sequence[int]) -> list[Axis]:
        position = [Axis(f"p{n}", as_index(size)) for n, size in enumerate(sizes)]
        return [*position, Axis("channel", self.channels), Axis("filter", self.filters)]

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

    def outputs(self, products: Tensor) -> tuple[tuple[Tensor, ...], Node]:
        """The passes but the last, and the last as the expression that replaces the sum."""
        conv, passes = self.conv, []
        element = _reader(products, position_first=True)
        for along in range(len(self.points)):
            element = self._along(element, along, lambda values: cook_toom.transform_products(values, self.tile))
            if along < len(self.points) - 1:
                sizes = [self.tile] * (along + 1) + self.points[along + 1 :]
                passes.append(self._add_pass(f"output{along}", sizes, self.filters, element, False))
                element = _reader(passes[-1], position_first=False)
        places = _values([at for at, _ in conv.windows])
        number = number_of([*_values(conv.batch), *(at // self.tile for at in places)], self.grid)
        filter_ = number_of(_values(conv.filters), _extents(conv.filters))
        result = element(number, [at % self.tile for at in places], filter_)
        halved = nodes.call("shr", result, nodes.const(len(self.points), "int32")) if conv.in_integers else result
        return tuple(passes), halved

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
        self.schedule.add_stage(op, "global", self.schedule.stages.index(self.stage))
        return op.outputs[0]


def _reader(tensor: Tensor, position_first: bool) -> _Element:
    return lambda number, at, last: nodes.load(tensor, [*at, number, last] if position_first else [number, *at, last])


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
