"""Patterns for a formula, however its products are ordered, grouped and spelled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from tilewright.relay_like.graph import Node
from tilewright.relay_like.ops.reductions import reduced_axes
from tilewright.relay_like.passes.rewrite import Match, Operand, Pattern, Rewriter, match_operands


def call(op: str, *operands: Operand) -> Pattern:
    return Pattern(frozenset({op}), operands=operands)


def either(*options: Pattern) -> Pattern:
    """Any of the patterns that this module makes."""
    ops = frozenset(op for each in options if isinstance(each.op, frozenset) for op in each.op)
    return _Either(ops, options=tuple(dict.fromkeys(options)))


def reduced(op: str, operand: Operand) -> Pattern:
    """A reduction whose result broadcasts back along its axes. All those in a formula reduce one space alike.

    It binds the name "space" to the operand's shape and the sorted axes.
    """
    # Some exporters drop the axes, and put them back with a reshape.
    return _Reduced(frozenset({op, "reshape"}), operands=(operand,))


def plus(left: Operand, right: Operand) -> Pattern:
    return either(call("add", left, right), call("add", right, left))


def times(*factors: Operand) -> Pattern:
    """The product in any order and grouping. Equal factors may be a power, and a number may divide as its inverse."""
    options = [call("pow", factors[0], len(factors))] if len(set(factors)) == 1 else []
    for count in range(1, len(factors)):
        for chosen in combinations(range(len(factors)), count):
            sides = ([x for n, x in enumerate(factors) if (n in chosen) == is_left] for is_left in (True, False))
            left, right = (times(*side) if len(side) > 1 else side[0] for side in sides)
            options.append(call("mul", left, right))
            if isinstance(right, float):
                options.append(call("div", left, 1 / right))
    return either(*options)


@dataclass(frozen=True)
class _Either(Pattern):
    options: tuple[Pattern, ...] = ()

    def search(self, b: Rewriter, node: Node, so_far: Match) -> Iterator[Match]:
        for option in self.options:
            if option.accepts(node):
                yield from option.search(b, node, so_far)


class _Reduced(Pattern):
    def search(self, b: Rewriter, node: Node, so_far: Match) -> Iterator[Match]:
        reduction = b.producer(node.inputs[0]) if node.op == "reshape" else node
        if reduction is None or reduction.op == "reshape" or not self.accepts(reduction):
            return
        [x] = reduction.inputs
        axes = reduced_axes(reduction.attrs["axes"], x.type.rank)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if (1,) * (x.type.rank - node.output.type.rank) + node.output.shape == kept:
            for match in replace(so_far, inner=so_far.inner | {reduction}).bind("space", (x.shape, axes)):
                yield from match_operands(b, self.operands, [x], match)
