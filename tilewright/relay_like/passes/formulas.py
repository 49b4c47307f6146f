"""Finding a formula in a graph, however its products are ordered, grouped and spelled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, TypeAlias

from tilewright.relay_like.graph import Node, Value
from tilewright.relay_like.ops.checks import to_axes
from tilewright.relay_like.passes.rewrite import SIGNIFICANT_BITS, Rewriter, scalar_of

# A string stands for any value, and for the same one wherever it recurs. A number stands for a constant.
Formula: TypeAlias = "str | float | Call | Reduced | Either"


@dataclass(frozen=True)
class Call:
    op: str
    operands: tuple[Formula, ...]


@dataclass(frozen=True)
class Reduced:
    """A reduction whose result broadcasts back along its axes. All those in a formula reduce one space alike.

    It binds the name "space" to the operand's shape and the sorted axes.
    """

    op: str
    operand: Formula


@dataclass(frozen=True)
class Either:
    options: tuple[Formula, ...]


def call(op: str, *operands: Formula) -> Formula:
    return Call(op, operands)


def either(*options: Formula) -> Formula:
    return Either(tuple(dict.fromkeys(options)))


def plus(left: Formula, right: Formula) -> Formula:
    return either(call("add", left, right), call("add", right, left))


def times(*factors: Formula) -> Formula:
    """The product in any order and grouping. Equal factors may be a power, and a number may divide as its inverse."""
    if len(factors) == 1:
        return factors[0]
    options = [call("pow", factors[0], len(factors))] if len(set(factors)) == 1 else []
    for count in range(1, len(factors)):
        for chosen in combinations(range(len(factors)), count):
            left = times(*[factors[n] for n in chosen])
            right = times(*[factor for n, factor in enumerate(factors) if n not in chosen])
            options.append(call("mul", left, right))
            if isinstance(right, float):
                options.append(call("div", left, 1 / right))
    return either(*options)


@dataclass(frozen=True)
class Match:
    """What the names in a formula stand for, and the nodes that spell it."""

    names: Mapping[str, Any] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()

    def bind(self, name: str, meaning: Any) -> Iterator[Match]:
        if self.names.get(name, meaning) == meaning:
            yield replace(self, names={**self.names, name: meaning})


def find(b: Rewriter, formula: Formula, root: Node) -> Iterator[Mapping[str, Any]]:
    """The ways in which `root` computes `formula` with inner values that nothing else needs."""
    for match in _Search(b, root).match(formula, root.output, Match()):
        if all(b.is_read_only_by(node.output, match.nodes) for node in match.nodes - {root}):
            yield match.names


@dataclass(frozen=True)
class _Search:
    b: Rewriter
    root: Node

    def match(self, formula: Formula, value: Value, so_far: Match) -> Iterator[Match]:
        match formula:
            case str():
                yield from so_far.bind(formula, value)
            case Either(options):
                for option in options:
                    yield from self.match(option, value, so_far)
            case Call(op, operands):
                if node := self._producer(value, op):
                    yield from self._operands(operands, node.inputs, replace(so_far, nodes=so_far.nodes | {node}))
            case Reduced():
                yield from self._reduction(formula, value, so_far)
            case _ if _is_number(value, formula):
                yield so_far

    def _operands(self, formulas: tuple[Formula, ...], values: tuple[Value, ...], so_far: Match) -> Iterator[Match]:
        if not formulas:
            yield so_far
            return
        for match in self.match(formulas[0], values[0], so_far):
            yield from self._operands(formulas[1:], values[1:], match)

    def _reduction(self, formula: Reduced, value: Value, so_far: Match) -> Iterator[Match]:
        # Some exporters drop the axes, and put them back with a reshape.
        reshape = self._producer(value, "reshape")
        node = self._producer(reshape.inputs[0] if reshape else value, formula.op)
        if node is None:
            return
        [x], axes = node.inputs, node.attrs["axes"]
        axes = tuple(range(x.type.rank) if axes is None else sorted(to_axes(axes, x.type.rank)))
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if (1,) * (x.type.rank - value.type.rank) + value.shape == kept:
            for match in replace(so_far, nodes=so_far.nodes | {node, reshape or node}).bind("space", (x.shape, axes)):
                yield from self.match(formula.operand, x, match)

    def _producer(self, value: Value, op: str) -> Node | None:
        node = self.root if value is self.root.output else self.b.producer(value)
        return node if node and node.op == op else None


def _is_number(value: Value, number: float) -> bool:
    """Whether `value` is `number`, to the last place of its dtype. Multiples of 0.5 must be exact."""
    found = scalar_of(value)
    if found is None:
        return False
    tolerance = 0 if number % 0.5 == 0 else 2.0 ** (1 - SIGNIFICANT_BITS[value.dtype])
    return abs(found - number) <= tolerance * abs(number)
