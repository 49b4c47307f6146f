"""The primitive that computes a sum of float32 products in narrower arithmetic, with no calibration.

Each factor is rounded into a new tensor. For integers, every row of a factor, which is all that one result sums over,
is first divided by a scale of its own. A dot product is at most the product of its operands' Euclidean norms, so scales
that keep the product of the norms below 2**31 leave no int32 sum that could overflow, whatever the data.

A convolution's rows are its windows. So a value, however large, affects only the results that it is a term of.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from tilewright import dtypes, te
from tilewright.errors import ScheduleError
from tilewright.schedule.contractions import Contraction, find_contraction
from tilewright.schedule.relations import invert
from tilewright.schedule.stage import Stage
from tilewright.te import nodes
from tilewright.te.expr import Axis, Expr
from tilewright.te.fields import Field, find_field
from tilewright.te.index import as_index, product
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule

NARROW = ("int16", "int8", "bfloat16")
MAX_TERMS = 1 << 24  # Beyond this, rounding alone would take up much of an integer row's norm.
MAX_KEPT_TERMS = 1 << 14  # Quantised weights leave a longer row of the other factor too small a norm.
_SLACK = 1 - 2.0**-16  # For the rounding of the scales themselves.
_ROUNDER = 1.5 * 2**23  # Adding this to a small float leaves the nearest integer in the low bits of the sum.
_LEAST_SCALE = 2.0**-126  # Whose inverse is finite.


class Narrowed(NamedTuple):
    """One factor. Its dimensions are the loops that it moves with, in their order, and those of the sum last."""

    values: Tensor
    scales: Tensor | None  # What 1 stands for in each row, and NaN if the row is not finite. Floats need none.

    def __repr__(self) -> str:
        return f"a narrowed factor ({', '.join(self._fields)})"


class Quantised(NamedTuple):
    steps: Node
    field: Field
    zero: Node | None
    scale: Node | None


class _Factor(NamedTuple):
    """As the stage reads it. It stands for `(value - raised - zero) * scale`."""

    tensors: Narrowed
    value: Expr
    raised: int = 0
    zero: Expr | None = None
    scale: Expr | None = None


def find_narrowable(op: ComputeOp) -> Contraction[Node] | None:
    """The factors, if `op` sums a fixed number of float32 products, whose places do not depend on data."""
    found = find_contraction(op)
    if found is None or found.left.dtype != "float32":
        return None
    terms, factors = product(axis.extent for axis in op.reduce_axis).value, [found.left, found.right]
    is_plain = not any(read.children for read in nodes.loads(factors)) and all(factor.reads for factor in factors)
    return found if is_plain and terms and 1 < terms <= MAX_TERMS else None


def find_quantised(op: ComputeOp, factor: Node) -> Quantised | None:
    """The parts of a factor that is `(field - zero) * scale`, or less, with fields along the sum's one axis."""
    zero = scale = None
    if isinstance(factor, Call) and factor.op == "mul":
        factor, scale = factor.args
    if isinstance(factor, Call) and factor.op == "sub":
        factor, zero = factor.args
    if not (isinstance(factor, Call) and factor.op == "cast" and len(op.reduce_axis) == 1):
        return None
    found = find_field(factor.args[0], op.reduce_axis[0].value)
    return found and Quantised(factor.args[0], found, zero, scale)


def narrow(
    schedule: Schedule, stage: Stage, dtype: str, unsigned: int | None, largest: int | None
) -> tuple[Narrowed, Narrowed]:
    factors = _checked_factors(stage, dtype)
    given = [_kept(stage.op, factor) if dtypes.is_integer(dtype) else None for factor in factors]
    given[0] = None if given[1] else given[0]
    if unsigned is not None and (unsigned not in (0, 1) or not (dtype == "int8" or given[unsigned])):
        raise ScheduleError(
            f"unsigned is 0 or 1, for a factor in int8 or of quantised weights; not {unsigned!r} for {dtype}"
        )
    if largest is not None and not (unsigned is not None and type(largest) is int and 0 < largest < 1 << 7):
        raise ScheduleError(f"largest is from 1 to 127, for the factor beside an unsigned one; not {largest!r}")

    terms = product(axis.extent for axis in stage.op.reduce_axis).const
    norms = _norms(terms, [_is_constant(factor) for factor in factors], given)
    sides = [_Side(schedule, stage, name, factor) for name, factor in zip(("left", "right"), factors)]
    a, b = (
        side.kept(known, n == unsigned)
        if known
        else side.rounded(dtype, terms, norms[n], n == unsigned, None if n == unsigned else largest)
        for n, (side, known) in enumerate(zip(sides, given))
    )
    total = te.sum(a.value * b.value, axis=list(stage.op.reduce_axis))
    if dtypes.is_integer(dtype):
        pairs = (a, b, sides[1]), (b, a, sides[0])
        # What the sums gain from a factor that was raised. They may wrap on the way, which does no harm.
        for own, other, side in pairs:
            total = total - side.sums(other, own.raised, ".surplus") if own.raised else total
        total = total.astype("float32")
        for own, other, side in pairs:
            total = total if own.zero is None else total - own.zero * side.sums(other, 1, ".sums").astype("float32")
        if scales := [x.scale for x in (a, b) if x.scale is not None]:
            total *= reduce(operator.mul, scales)
        stage.block_terms = 0
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda n: total.node if isinstance(n, Reduce) else n))
    stage.arithmetic = dtype
    return a.tensors, b.tensors


def _checked_factors(stage: Stage, dtype: str) -> tuple[Node, Node]:
    stage.check_computed()
    if dtype not in NARROW:
        raise ScheduleError(f"the narrow dtypes are {', '.join(NARROW)}, not {dtype!r}")
    if (found := find_narrowable(stage.op)) is None or stage.scan:
        raise ScheduleError(
            f"{stage} is not a sum of 2 to {MAX_TERMS:,} products of float32 tensors,\n"
            "  with a fixed length, outside a scan, and at indices that do not depend on data."
        )
    if stage.tensorized or stage.prefetches or stage.in_loops()[1] or any(map(stage.attached_at, stage.leaves)):
        raise ScheduleError(f"{stage} has been scheduled already, or has a split with a tail; call narrow first")
    return found.left, found.right


def _kept(op: ComputeOp, factor: Node) -> Quantised | None:
    """Constant weights, if one zero point and one scale hold for a whole sum, and that is short enough for them."""
    found = find_quantised(op, factor)
    if found is None or not _is_constant(factor) or op.reduce_axis[0].extent.const > MAX_KEPT_TERMS:
        return None
    return None if any(op.reduce_axis[0].var in x.free for x in (found.zero, found.scale) if x) else found


def _is_constant(factor: Node) -> bool:
    ops = operations(source.op for source in factor.reads if isinstance(source, Tensor))
    return all(op.constant if isinstance(op, PlaceholderOp) else isinstance(op, ComputeOp) for op in ops)


def _norms(terms: int, constant: Sequence[bool], given: Sequence[Quantised | None]) -> list[float]:
    """That each factor's rows may have before they are rounded.

    A norm that fits int16 bounds the elements too, which saves looking for the largest as the kernel runs. Weights take
    what that leaves.
    """
    own, rounding = (1 << 15) - 1.0, math.sqrt(terms) / 2
    if bits := max(x.field.bits if x else 0 for x in given):
        return [(1 << 31 - bits) / math.sqrt(terms) - rounding] * 2
    rest = (1 << 31) / (own + rounding) - rounding
    return [own, rest] if constant[1] else [rest, own] if constant[0] else [own, own]


class _Side:
    """The new stages of one factor."""

    def __init__(self, schedule: Schedule, stage: Stage, name: str, factor: Node) -> None:
        self._schedule, self._stage, self._name = schedule, stage, f"{stage.name}.{name}"
        [self._factor] = stage.moved_to_loops([factor])
        self._rows = [axis for axis in stage.leaves if not axis.is_reduction and axis.var in self._factor.free]
        self._steps = [axis for axis in stage.leaves if axis.is_reduction]

    def kept(self, found: Quantised, is_unsigned: bool) -> _Factor:
        """Bytes get a tensor of their own, as rounded factors do. Narrower fields are read from their words."""
        word, bits = found.field
        raised = (is_unsigned and word.dtype.startswith("int")) << bits - 1
        zero, scale = (None if x is None else Expr(x) for x in (found.zero, found.scale))
        if found.field.per_word > 1:
            assert isinstance(word, Load) and isinstance(word.source, Tensor)
            value = Expr(found.steps) + raised if raised else Expr(found.steps)
            return _Factor(Narrowed(word.source, None), value, raised, zero, scale)
        rows, steps, element = self._on_new_axes(summed=False, part=word)
        values = self._add("", [*rows, *steps], element.astype("uint8") ^ raised if raised else element)
        return _Factor(Narrowed(values, None), self._read(values).astype("int32"), raised, zero, scale)

    def rounded(self, dtype: str, terms: int, norm: float, is_unsigned: bool, largest: int | None) -> _Factor:
        if not dtypes.is_integer(dtype):
            rows, steps, element = self._on_new_axes(summed=False)
            values = self._add("", [*rows, *steps], element.astype(dtype))
            return _Factor(Narrowed(values, None), self._read(values).astype("float32"))
        scales, raised = self._scales(largest or dtypes.integer_range(dtype)[1], terms, norm), 128 * is_unsigned
        rows, steps, element = self._on_new_axes(summed=False)
        scale = _at(scales, rows)
        inverses = self._add(".inverses", rows, te.select(scale > 0, 1 / scale, 0))
        rows, steps, element = self._on_new_axes(summed=False)
        scaled = element * _at(inverses, rows)
        value = te.reinterpret(scaled + (_ROUNDER + raised), "int32").astype("u" * is_unsigned + dtype)
        values = self._add("", [*rows, *steps], value)
        return _Factor(Narrowed(values, scales), self._read(values).astype("int32"), raised, None, self._read(scales))

    def sums(self, own: _Factor, times: int, suffix: str) -> Expr:
        """Of each row of this factor, once it is rounded."""
        rows, steps, _ = self._on_new_axes(summed=True)
        element = _at(own.tensors.values, [*rows, *steps]).astype("int32")
        total = te.sum(element - own.raised if own.raised else element, axis=steps)
        return self._read(self._add(suffix, rows, total if times == 1 else total * times))

    def _read(self, tensor: Tensor) -> Expr:
        """In terms of the roots, not the loops, so that it stays right however the loops change later."""
        position = invert(self._stage.relations, self._stage.roots)
        return Expr(nodes.load(tensor, [position[axis] for axis in (*self._rows, *self._steps)[: tensor.ndim]]))

    def _scales(self, largest: int, terms: int, norm: float) -> Tensor:
        """Either limit is left out where the other implies it."""
        limits: list[tuple[Tensor, Callable[[Expr], Expr]]] = []
        if needs_norm := largest * math.sqrt(terms) > norm:
            rows, steps, element = self._on_new_axes(summed=True)
            wide = element.astype("float64")  # In which no square overflows or vanishes.
            squares = self._add(".squares", rows, te.sum(wide * wide, axis=steps))
            limits.append((squares, lambda total: (te.sqrt(total) * (1 / (norm * _SLACK))).astype("float32")))
        if largest < norm or not needs_norm:
            rows, steps, element = self._on_new_axes(summed=True)
            peaks = self._add(".peaks", rows, te.max(abs(element), axis=steps))
            limits.append((peaks, lambda peak: peak * (1 / (largest * _SLACK))))
        rows = self._on_new_axes(summed=False)[0]
        scale = reduce(te.max, [least(_at(tensor, rows)) for tensor, least in limits])
        # An infinity becomes NaN. Zero stays, since products with the least scale are slow on some processors.
        return self._add(".scales", rows, te.select(scale == 0, scale, te.max(scale, _LEAST_SCALE) + (scale - scale)))

    def _on_new_axes(self, *, summed: bool, part: Node | None = None) -> tuple[list[Axis], list[Axis], Expr]:
        rows = [Axis(axis.name, axis.extent) for axis in self._rows]
        steps = [Axis(axis.name, axis.extent, is_reduction=summed) for axis in self._steps]
        renamed = {old.var: as_index(new.var) for old, new in zip([*self._rows, *self._steps], [*rows, *steps])}
        [element] = [self._factor] if part is None else self._stage.moved_to_loops([part])
        return rows, steps, Expr(element.substitute(renamed))

    def _add(self, suffix: str, axes: Sequence[Axis], body: Expr) -> Tensor:
        op = ComputeOp(self._name + suffix, axes, [body.node])
        self._schedule.add_part(op, "global", self._stage)
        return op.outputs[0]


def _at(tensor: Tensor, axes: Sequence[Axis]) -> Expr:
    return Expr(nodes.load(tensor, [as_index(axis.var) for axis in axes]))
