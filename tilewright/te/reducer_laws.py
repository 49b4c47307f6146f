"""Trying a user's reducer on small whole numbers, for counter-examples to the laws that schedules rely on.

What the data will be is not known. So a reducer is refused only for what it does to plain positive values. One that
breaks a law elsewhere, as an argmax does that settles ties by position, is bound to the order of its terms instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.grid import Grid, combine
from tilewright.te.nodes import Combiner, Const, Node

SAMPLES = 256
POSITIVE = (1, 2, 3, 4, 5, 6, 7, 8)
SIGNED = (-1000, -100, -3, -2, -1, 0, 1, 2, 3, 100, 1000)
# Floats count as different if they are this far apart, relative to the largest in sight: far more than rounding.
TOLERANCES = {"bfloat16": 0.1, "float16": 0.03, "float32": 0.001, "float64": 0.001}
LARGEST = 1 << 16  # Beyond it lie overflows and poles, where floats show nothing.


class _Operand(NamedTuple):
    values: Sequence[Array]  # For each value of the reducer, one for each sample.
    formula: str  # As a template, with a place for each of `leaves`.
    leaves: tuple[Sequence[Array], ...]


@lru_cache(maxsize=256)
def checked(combiner: Combiner, constants: tuple[Const | None, ...]) -> Combiner:
    """`combiner`, with what is known of its order. `constants` has those of its sources that never vary."""
    trial = _Trial(combiner, constants)
    name, start = combiner.name.removeprefix("custom_"), trial.identity
    x, y, z = (trial.operand(POSITIVE, alike=True) for _ in range(3))
    if example := trial.regrouping(x, y, z):
        raise ExpressionError(
            f"reducer {name}: its combine function is not associative: {example}.\n"
            "  A reduction also combines partial results with each other. Move what is done to a single term into the "
            "expression, as in te.sum(-A[k], axis=k), or write the loop with te.extern."
        )
    # A reduction starts from the identity, and a schedule or a mask may bring that in again anywhere.
    first = trial.apply(start, x)
    usable = np.logical_and.reduce([a != b for a, b, c in zip(x.values, start.values, constants) if c is None])
    again = trial.difference(first, trial.apply(first, start), usable)
    if example := again or trial.difference(first, trial.apply(start, first), usable):
        raise ExpressionError(f"reducer {name}: its identity changes a result: {example}")
    if all(_same(trial.apply(start, each).values, start.values) for each in (x, trial.operand(SIGNED, alike=False))):
        ignored = f"{trial.spell(first, 0)} is {_number(start.values, 0)}"
        raise ExpressionError(f"reducer {name}: its identity swallows every term: {ignored}")

    combiner = _keeping_identity(combiner) if trial.is_nan(trial.apply(start, start)) else combiner
    x, y, z = trial.wide_operands()
    if example := trial.regrouping(x, y, z):
        return replace(combiner, order_matters=f"{name} is not associative: {example}", associative=False)
    if example := trial.difference(trial.apply(x, y), trial.apply(y, x)):
        return replace(combiner, order_matters=f"{name} is not commutative: {example}")
    return combiner


def _keeping_identity(combiner: Combiner) -> Combiner:
    """Two empty parts make an empty one, where a formula such as log-sum-exp or a running mean would make NaN."""
    pairs = zip(combiner.left + combiner.right, combiner.identity * 2)
    empty = nodes.all_of(nodes.call("eq", *pair) for pair in pairs)
    results = [nodes.call("select", empty, *pair) for pair in zip(combiner.identity, combiner.results)]
    return replace(combiner, results=tuple(results))


class _Trial:
    def __init__(self, combiner: Combiner, constants: Sequence[Const | None]) -> None:
        self._combiner, self._constants, self._rng = combiner, constants, np.random.default_rng(0)
        self._types = [node.dtype for node in combiner.left]
        used = {node.dtype for node in nodes.walk([*combiner.left, *combiner.results])}
        self._tolerance = max(TOLERANCES.get(dtype, 0) for dtype in used)
        self.identity = _leaf([self._repeated(node) for node in combiner.identity])

    def operand(self, choices: Sequence[int], *, alike: bool) -> _Operand:
        """With `alike` its values are all one number, which suits any tuple, also one that must be in order."""
        values, numbers = [], self._rng.choice(choices, SAMPLES)
        for dtype, constant in zip(self._types, self._constants):
            numbers = numbers if alike else self._rng.choice(choices, SAMPLES)
            drawn = (numbers % 2 if dtype == "bool" else numbers).astype(dtypes.to_numpy(dtype))
            values.append(drawn if constant is None else self._repeated(constant))
        return _leaf(values)

    def wide_operands(self) -> list[_Operand]:
        """Tuples stay positive, since they may hold counts, and so do 16-bit floats, whose digits would cancel."""
        signed = len(self._types) == 1 and self._tolerance <= TOLERANCES["float32"]
        lo, hi = (-math.inf, math.inf) if dtypes.is_float(self._types[0]) else dtypes.integer_range(self._types[0])
        choices = [n for n in SIGNED if lo <= n <= hi] if signed else POSITIVE
        return [self.operand(choices, alike=False) for _ in range(3)]

    def apply(self, a: _Operand, b: _Operand) -> _Operand:
        values = [np.broadcast_to(each, SAMPLES) for each in combine(self._combiner, a.values, b.values)]
        return _Operand(values, f"f({a.formula}, {b.formula})", a.leaves + b.leaves)

    def regrouping(self, x: _Operand, y: _Operand, z: _Operand) -> str:
        return self.difference(self.apply(self.apply(x, y), z), self.apply(x, self.apply(y, z)))

    def difference(self, a: _Operand, b: _Operand, usable: Array | bool = True) -> str:
        """A sample in which the two differ, or nothing."""
        differ = np.zeros(SAMPLES, bool)
        for position, (dtype, ours, theirs) in enumerate(zip(self._types, a.values, b.values)):
            if not dtypes.is_float(dtype):
                differ |= ours != theirs
                continue
            terms = [leaf[position] for leaf in a.leaves if leaf is not self.identity.values]
            numbers = np.array([ours, theirs, *terms], np.float64)
            numbers[~np.isfinite(numbers)] = LARGEST
            size = np.abs(numbers).max(axis=0, initial=1)
            differ |= (size < LARGEST) & (np.abs(numbers[0] - numbers[1]) > self._tolerance * size)
        if not (differ := differ & usable).any():
            return ""
        n = int(differ.argmax())
        return f"{self.spell(a, n)} is {_number(a.values, n)}, but {self.spell(b, n)} is {_number(b.values, n)}"

    def is_nan(self, operand: _Operand) -> bool:
        return any(np.isnan(each[0]) for each, dtype in zip(operand.values, self._types) if dtypes.is_float(dtype))

    @staticmethod
    def spell(operand: _Operand, sample: int) -> str:
        return operand.formula.format(*[_number(leaf, sample) for leaf in operand.leaves])

    @staticmethod
    def _repeated(constant: Node) -> Array:
        return np.broadcast_to(Grid([], {}).value(constant), SAMPLES)


def _leaf(values: Sequence[Array]) -> _Operand:
    return _Operand(values, "{}", (values,))


def _same(a: Sequence[Array], b: Sequence[Array]) -> bool:
    return all(map(np.array_equal, a, b))


def _number(values: Sequence[Array], sample: int) -> str:
    items = [each[sample].item() for each in values]
    words = [f"{item:g}" if isinstance(item, float) else str(item) for item in items]
    return words[0] if len(words) == 1 else f"({', '.join(words)})"
