"""Ensembles of decision trees, in the one form that `walk_trees` takes: every test is `feature <= bar`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.relay_like import Value

Aggregate: TypeAlias = Literal["SUM", "AVERAGE", "MIN", "MAX"]
_OPPOSITES = {"LEQ": "GT", "LT": "GTE", "GTE": "LT", "GT": "LEQ"}


class Test(NamedTuple):
    feature: int
    mode: str  # LEQ, LT, GTE or GT, with one number. EQ or NEQ, with any number of them.
    numbers: Sequence[float]
    yes: Hashable
    no: Hashable
    missing_passes: bool


@dataclass(frozen=True)
class Forest:
    """Nodes go by keys of the importer's choice."""

    roots: Sequence[Hashable]
    tests: Mapping[Hashable, Test]
    leaves: Mapping[Hashable, Sequence[tuple[int, float]]]  # The targets and what is given to them.


def predict(b: FoldingBuilder, x: Value, forest: Forest, targets: int, aggregate: Aggregate) -> Any:
    """[rows, targets], in the dtype of `x`. A target that is given nothing is 0."""
    given = [target for leaf in forest.leaves.values() for target, _ in leaf]
    if not forest.roots or not all(0 <= target < targets for target in given):
        raise ModelError(f"it has no trees, or a leaf for another target than the {targets} that there are")
    table = _Table(forest, shape_of(x)[1], np.dtype(x.dtype))
    roots = sorted((table.numbers[root] for root in forest.roots), key=lambda root: -table.depths[root])
    features = b.concat(x, b.neg(x), axis=1) if table.negates else x
    tables = np.array(table.links, np.uint32), np.array(table.bars, x.dtype), np.array(roots, np.uint32)
    ends = b.convert(b.walk_trees(features, *tables, np.array([table.depths[n] for n in roots], np.uint32)), "uint32")

    own = [table.targets[root] for root in roots]
    if aggregate in ("SUM", "AVERAGE") and targets > 2 and all(len(each) == 1 for each in own):
        # Boosting grows a tree for each class. A product sorts their results, and no leaf needs a row of zeros.
        weights = np.array([sum(weight for _, weight in leaf) for leaf in forest.leaves.values()], x.dtype)
        classes = np.eye(targets, dtype=x.dtype)[[min(each) for each in own]]
        total = b.matmul(b.transpose_matrices(b.gather(weights, ends)), classes)
    else:
        op, combine, nothing = {"MIN": ("min", min, math.inf), "MAX": ("max", max, -math.inf)}.get(
            aggregate, ("sum", sum, 0)
        )
        check_table(len(forest.leaves) * targets, "weights")
        rows = np.full((len(forest.leaves), targets), nothing, x.dtype)
        for row, leaf in zip(rows, forest.leaves.values()):
            for target, weight in leaf:
                row[target] = combine((row[target], weight))
        total = b.call(f"reduce_{op}", b.gather(rows, ends), axes=(0,))
        total = b.where(b.equal(total, nothing), 0.0, total) if nothing else total
    return b.div(total, len(roots)) if aggregate == "AVERAGE" else total


class _Table:
    """The leaves come first. A test the other way round reads the negated feature, behind the others."""

    def __init__(self, forest: Forest, width: int, dtype: np.dtype[Any]) -> None:
        self._width, self._type, self.negates = width, dtype.type, False
        self.numbers = {key: n for n, key in enumerate(forest.leaves)}
        self.links = [(0, n, n) for n in range(len(forest.leaves))]
        self.bars, self.depths = [0.0] * len(self.links), [0] * len(self.links)
        self.targets = defaultdict(
            frozenset[int], enumerate(frozenset(t for t, _ in x) for x in forest.leaves.values())
        )
        try:
            order = list(TopologicalSorter({key: (x.yes, x.no) for key, x in forest.tests.items()}).static_order())
        except CycleError:
            raise ModelError("a tree has a cycle") from None
        for key in (*order, *forest.roots):
            if key not in self.numbers:
                if key not in forest.tests:
                    raise ModelError(f"a tree leads to the node {key}, which does not exist")
                self.numbers[key] = self._add(forest.tests[key])

    def _add(self, test: Test) -> int:
        if not 0 <= test.feature < self._width:
            raise ModelError(f"a tree reads feature {test.feature}, and there are {self._width}")
        yes, no, missing_passes = self.numbers[test.yes], self.numbers[test.no], test.missing_passes
        if test.mode in _OPPOSITES:
            return self._compare(test.feature, test.mode, test.numbers[0], yes, no, missing_passes)
        if test.mode == "NEQ":  # NaN differs from any number.
            yes, no, missing_passes = no, yes, False
        elif test.mode != "EQ":
            raise ModelError(f"a node has the unknown mode {test.mode}")
        for number in test.numbers:
            at_least = self._compare(test.feature, "GTE", number, yes, no, missing_passes)
            no = self._compare(test.feature, "LEQ", number, at_least, no, missing_passes)
        return no

    def _compare(self, feature: int, mode: str, bar: Any, yes: int, no: int, missing_passes: bool) -> int:
        if missing_passes:  # NaN fails every test, and so the opposite one.
            mode, yes, no = _OPPOSITES[mode], no, yes
        if mode.startswith("G"):
            feature, bar, self.negates = feature + self._width, -bar, True
        if (exact := self._type(bar)) > np.float64(bar) or (exact == np.float64(bar) and mode.endswith("T")):
            exact = math.nan if exact == -math.inf else np.nextafter(exact, self._type(-math.inf))
        self.targets[len(self.links)] = self.targets[yes] | self.targets[no]
        self.links.append((feature, yes, no))
        self.bars.append(exact)
        self.depths.append(1 + max(self.depths[yes], self.depths[no]))
        return len(self.links) - 1
