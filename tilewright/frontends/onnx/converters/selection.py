"""Operators that choose elements by their values. For all but TopK, the values also decide how many."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes import selection
from tilewright.frontends.symbolic.integers import assume, least
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_axis
from tilewright.te.index import as_index


@converter("TopK", since=10)
def top_k(b: FoldingBuilder, x: Value, k: Value, *, axis: int, largest: Flag = 1, sorted: Flag = 1) -> Any:
    """Without `sorted` any order will do, and so the sorted one does."""
    if not dtypes.is_integer(k.dtype):
        raise ModelError(f"k must be an integer, not {k.type}")
    if not assume((count := b.number(k, "k")) >= 0):
        raise ModelError(f"k is {count}, which is negative")
    return b.top_k(x, k=count, axis=axis, largest=bool(largest))


converter("NonZero")(selection.nonzero)
converter("TopK")(lambda b, x, *, k, axis: top_k(b, x, b.constant(k, "int64"), axis=axis))


@converter("Compress")
def compress(b: FoldingBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Any:
    if condition.dtype != "bool" or condition.type.rank != 1:
        raise ModelError(f"the condition must be a vector of bools, not {condition.type}")
    if axis is None:
        x, axis = b.reshape(x, shape=(size_of(x),)), 0
    axis, chosen = to_axis(axis, x.type.rank), selection.flat_nonzero(b, condition)
    if chosen.data is not None and not assume((last := int(chosen.data.max(initial=-1))) < shape_of(x)[axis]):
        raise ModelError(f"the condition is true at {last}, which is past the end of axis {axis} of {x.type}")
    return b.gather(x, chosen, axis=axis)


@converter("Unique")
def unique(b: FoldingBuilder, x: Value, *, axis: int | None = None, sorted: Flag) -> Any:
    return selection.unique(b, x, axis=None if axis is None else to_axis(axis, x.type.rank), ascending=bool(sorted))


@converter("NonMaxSuppression")
def non_max_suppression(
    b: FoldingBuilder,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: Flag,
) -> Any:
    complaint = f"{boxes.type} and {scores.type} are not [batch, boxes, 4] and [batch, classes, boxes]"
    check_same(boxes.shape, (*scores.shape[::2], 4) if scores.type.rank == 3 else (), complaint)
    batch, classes, capacity = shape_of(scores)
    limit = _scalar(b, limit, "max_output_boxes_per_class") or b.constant(0, "int64")
    if b.is_constant(limit):
        capacity = least(max(int(b.number(limit, "the limit")), 0), capacity)
    if as_index(batch * classes * capacity) == 0:
        return b.constant(np.empty((0, 3), np.int64))

    first, second = (b.slice_along(boxes, 2, start, 2) for start in (0, 2))
    if center_point_box:
        low, high = b.sub(first, b.mul(second, 0.5)), b.add(first, b.mul(second, 0.5))
    else:
        low, high = b.minimum(first, second), b.maximum(first, second)
    overlap = _scalar(b, iou_threshold, "iou_threshold") or b.constant(0, boxes.dtype)
    bars = filter(None, [_scalar(b, score_threshold, "score_threshold")])
    kept = b.suppress_boxes(low, high, scores, limit, overlap, *bars, capacity=capacity)

    numbers = b.reshape(kept, shape=(size_of(kept),))
    places = selection.flat_nonzero(b, b.less_equal(0, kept))
    places = b.reshape(places, shape=(size_of(places), 1))
    image, kind = b.div(places, classes * capacity), b.mod(b.div(places, capacity), classes)
    return b.concat(image, kind, b.gather(numbers, places), axis=1)


def _scalar(b: FoldingBuilder, x: Value | None, name: str) -> Any:
    """An empty tensor is an input that is left out."""
    if x is None or not size_of(x):
        return None
    if size_of(x) != 1:
        raise ModelError(f"{name} must be one number, not {x.type}")
    return b.reshape(x, shape=())
