"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, get_args

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup, at_least_float32
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.converters.ml_features import Floats, as_rows, ml
from tilewright.frontends.onnx.converters.ml_models import Transform, labelled, of_both_classes, transformed
from tilewright.frontends.onnx.table import Integers
from tilewright.frontends.recipes.forests import Aggregate, Forest, Test, predict
from tilewright.relay_like import Value

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")


def _numbers(listed: Floats, tensor: Array | None) -> Sequence[float]:
    return listed if tensor is None else tensor.ravel().tolist()


def _columns(what: str, *columns: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    if len(set(map(len, columns))) > 1:
        raise ModelError(f"the lists that describe its {what} differ in length")
    return zip(*columns)


@dataclass(frozen=True)
class _Trees(AttributeGroup):
    nodes_treeids: Integers
    nodes_nodeids: Integers
    nodes_featureids: Integers
    nodes_modes: tuple[str, ...]
    nodes_truenodeids: Integers
    nodes_falsenodeids: Integers
    nodes_values: Floats = ()
    nodes_values_as_tensor: Array | None = None
    nodes_missing_value_tracks_true: Integers = ()
    nodes_hitrates: Floats = ()  # Hints for speed.
    nodes_hitrates_as_tensor: Array | None = None
    base_values: Floats = ()
    base_values_as_tensor: Array | None = None
    post_transform: Transform = "NONE"

    def predict(self, b: FoldingBuilder, x: Value, count: int, aggregate: Aggregate, *of_leaves: Sequence[Any]) -> Any:
        """`of_leaves` are the tree, the node, the target and the weight of each entry."""
        roots, tests, leaves = dict[int, Hashable](), dict[Hashable, Test](), dict[Hashable, list[tuple[int, float]]]()
        for tree, node, feature, mode, yes, no, bar, missing in _columns(
            "nodes",
            *(self.nodes_treeids, self.nodes_nodeids, self.nodes_featureids, self.nodes_modes),
            *(
                self.nodes_truenodeids,
                self.nodes_falsenodeids,
                _numbers(self.nodes_values, self.nodes_values_as_tensor),
            ),
            self.nodes_missing_value_tracks_true or [0] * len(self.nodes_modes),
        ):
            roots.setdefault(tree, (tree, node))
            if mode == "LEAF":
                leaves[tree, node] = []
            else:
                tests[tree, node] = Test(
                    feature, mode.removeprefix("BRANCH_"), [bar], (tree, yes), (tree, no), bool(missing)
                )
        for tree, node, target, weight in _columns("leaves", *of_leaves):
            leaves.get((tree, node), []).append((target, weight))  # Some converters give inner nodes weights too.
        total = predict(
            b, as_rows(b, at_least_float32(b, x)), Forest(list(roots.values()), tests, leaves), count, aggregate
        )
        bases = _numbers(self.base_values, self.base_values_as_tensor)[:count]
        return b.add(total, b.constant(bases, total.dtype)) if bases else total


@ml("TreeEnsembleRegressor")
def regressor(
    b: FoldingBuilder,
    x: Value,
    *,
    trees: _Trees,
    target_treeids: Integers,
    target_nodeids: Integers,
    target_ids: Integers,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    n_targets: int = 1,
    aggregate_function: Aggregate = "SUM",
) -> Any:
    weights = _numbers(target_weights, target_weights_as_tensor)
    total = trees.predict(b, x, n_targets, aggregate_function, target_treeids, target_nodeids, target_ids, weights)
    return b.convert(transformed(b, total, trees.post_transform), "float32")


@ml("TreeEnsembleClassifier")
def classifier(
    b: FoldingBuilder,
    x: Value,
    *,
    trees: _Trees,
    classlabels_int64s: Integers,
    class_treeids: Integers,
    class_nodeids: Integers,
    class_ids: Integers,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
) -> Any:
    """With two classes and weights for just one, the score is the second's: a probability if none is negative."""
    weights, count = _numbers(class_weights, class_weights_as_tensor), len(classlabels_int64s)
    if count == 2 and len(set(class_ids)) == 1:
        score = trees.predict(b, x, 1, "SUM", class_treeids, class_nodeids, [0] * len(class_ids), weights)
        scores = of_both_classes(b, score, total=min(weights) >= 0 and trees.post_transform == "NONE")
    else:
        scores = trees.predict(b, x, count, "SUM", class_treeids, class_nodeids, class_ids, weights)
    return labelled(b, scores, classlabels_int64s), b.convert(transformed(b, scores, trees.post_transform), "float32")


@ml("TreeEnsemble", in_float32=True)
def ensemble(
    b: FoldingBuilder,
    x: Value,
    *,
    tree_roots: Integers,
    nodes_featureids: Integers,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Integers,
    nodes_trueleafs: Integers,
    nodes_falsenodeids: Integers,
    nodes_falseleafs: Integers,
    leaf_targetids: Integers,
    leaf_weights: Array,
    n_targets: int,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Any:
    """A node goes by its number, and by whether it is a leaf. Each set of members ends in a NaN."""
    members, tests = iter(_numbers((), membership_values)), dict[Hashable, Test]()
    for n, (feature, code, bar, yes, no, missing) in enumerate(
        _columns(
            "nodes",
            *(nodes_featureids, nodes_modes.ravel().tolist(), _numbers((), nodes_splits)),
            *(list(zip(nodes_truenodeids, nodes_trueleafs)), list(zip(nodes_falsenodeids, nodes_falseleafs))),
            nodes_missing_value_tracks_true or [0] * len(nodes_featureids),
        )
    ):
        mode = _MODES[code] if code < len(_MODES) else str(code)
        numbers = list(takewhile(lambda each: not math.isnan(each), members)) if mode == "MEMBER" else [bar]
        tests[n, 0] = Test(feature, mode.replace("MEMBER", "EQ"), numbers, yes, no, bool(missing))
    entries = _columns("leaves", leaf_targetids, _numbers((), leaf_weights))
    forest = Forest([(root, 0) for root in tree_roots], tests, {(n, 1): [entry] for n, entry in enumerate(entries)})
    aggregates: Sequence[Aggregate] = ("AVERAGE", "SUM", "MIN", "MAX")
    total = predict(b, as_rows(b, at_least_float32(b, x)), forest, n_targets, aggregates[aggregate_function])
    return transformed(b, total, get_args(Transform)[post_transform])
