"""Non-maximum suppression: of boxes that overlap, keeping the one with the best score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_dtypes
from tilewright.relay_like.ops.looping import Variable, any_in_vectors, each_index, in_vectors, sharing, written_whole
from tilewright.relay_like.ops.sorted_list import SortedList, key_dtype, sort_key
from tilewright.relay_like.ops.stages import widen
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.expr import Size, to_size
from tilewright.te.index import Index, as_index, ceil_div, product

GROUP = 16  # Kept boxes that a candidate is compared with at once.
# Only the best candidates are sorted, and more if those do not fill the limit. The last attempt takes all.
ATTEMPTS, GROWTH, SPARE = 3, 4, 16


@operator
def suppress_boxes(
    low: te.Tensor,
    high: te.Tensor,
    scores: te.Tensor,
    limit: te.Tensor,
    most_overlap: te.Tensor,
    score_bar: te.Tensor | None = None,
    *,
    capacity: Size,
) -> te.Tensor:
    """The numbers of the boxes that are kept, best first and padded with -1: int64[batch, classes, capacity].

    `low` and `high` are the corners, [batch, boxes, 2], and `scores` is [batch, classes, boxes]. The rest are scalars.
    A box is kept unless its score is not above `score_bar`, or `limit` or `capacity` boxes have been kept already, or
    its intersection with one of those is more than `most_overlap` of their union. Ties go to the earlier box.
    """
    bars = [] if score_bar is None else [score_bar]
    check_dtypes("floats", low, high, scores, most_overlap, *bars)
    check_dtypes("integers", limit)
    if scores.ndim != 3 or not low.dims == high.dims == (scores.dims[0], scores.dims[2], as_index(2)):
        raise ModelError("the corners must be [batch, boxes, 2], and the scores [batch, classes, boxes]")
    if any(scalar.ndim for scalar in (limit, most_overlap, *bars)):
        raise ModelError("the limit and the thresholds must be scalars")
    boxes, room = scores.dims[2], to_size(capacity, "capacity")
    barred = te.max_value(key_dtype(scores.dtype))  # No float has this key.

    def suppress(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        if room == 0:
            return
        (low, high, score, limit, most_overlap, *bar), [result] = ins, outs
        with each_index(builder, scores.dims[:2], sharing(product(scores.dims))) as (image, kind):
            with in_vectors(builder, (room,)) as place:
                result[(image, kind, *place)] = -1

            def key_at(box: te.Expr) -> te.Expr:
                key = sort_key(score[image, kind, box], descending=True)
                return te.select(score[image, kind, box] > bar[0][()], key, barred) if bar else key

            most = builder.let(te.min(limit[()].astype("int64"), room), "most")
            order, kept = SortedList(builder, boxes, scores.dtype), _Kept(builder, room, widen(most_overlap[()]))
            seen, wanted = Variable(builder, 0, "seen"), Variable(builder, 0, "wanted")
            with (
                builder.for_range(0, ATTEMPTS, "attempt") as attempt,
                builder.if_scope((kept.count.now < most) & (seen.now == wanted.now)),
            ):
                more = te.select(attempt == 0, most + most // 2 + SPARE, wanted.now * GROWTH)
                wanted.set(te.select(attempt + 1 < ATTEMPTS, more, boxes + 1))
                order.select(wanted.now, boxes, key_at, barred - 1)
                with builder.for_range(seen.now, order.count.now) as rank, builder.if_scope(kept.count.now < most):
                    box = builder.let(order.item(rank), "box")
                    sides = [builder.let(widen(corner[image, box, axis])) for corner in (low, high) for axis in (0, 1)]
                    with builder.if_scope(~kept.suppresses(sides)):
                        result[image, kind, kept.count.now] = box
                        kept.append(sides)
                seen.set(order.count.now)

    inputs = [low, high, scores, limit, most_overlap, *bars]
    return written_whole("suppress_boxes", inputs, [((*scores.dims[:2], room), "int64")], suppress)[0]


class _Kept:
    """The boxes that have been kept. Each side has a row of its own, so that vectors load whole."""

    def __init__(self, builder: te.LoopBuilder, room: Index, threshold: te.Expr) -> None:
        self._builder, self._groups = builder, ceil_div(room, GROUP)
        self._threshold = builder.let(threshold, "threshold")
        self._sides = builder.allocate(threshold.dtype, (self._groups, 4, GROUP), "sides")
        self.count = Variable(builder, 0, "count")

    def append(self, box: Sequence[te.Expr]) -> None:
        builder = self._builder
        group, lane = builder.let(self.count.now // GROUP, "group"), builder.let(self.count.now % GROUP, "lane")
        # The rest of a new group is boxes without area, which overlap nothing.
        with builder.if_scope(lane == 0), in_vectors(builder, self._sides.storage.dims[1:]) as at:
            self._sides[(group, *at)] = 0
        for n, side in enumerate(box):
            self._sides[group, n, lane] = side
        self.count.set(self.count.now + 1)

    def suppresses(self, box: Sequence[te.Expr]) -> te.Expr:
        builder = self._builder
        hit = Variable(builder, False, "hit")
        with builder.for_range(0, (self.count.now + GROUP - 1) // GROUP, "group") as group:

            def overlaps(lane: te.Expr) -> Any:
                # The minimum changes nothing. It shows that the reads are in bounds, so that they need no masks.
                others = [self._sides[te.min(group, self._groups - 1), n, lane] for n in range(4)]
                return _overlaps(box, others, self._threshold)

            hit.set(hit.now | any_in_vectors(builder, GROUP, overlaps))
        return hit.now


def _overlaps(a: Sequence[te.Expr], b: Sequence[te.Expr], threshold: te.Expr) -> Any:
    """A box is its two low sides and then its two high ones. One with a NaN has no area, and so overlaps nothing."""
    # These selects are single instructions, which te.min and te.max, with their care for NaN, are not.
    height, width = (
        te.select(a[n + 2] < b[n + 2], a[n + 2], b[n + 2]) - te.select(a[n] > b[n], a[n], b[n]) for n in (0, 1)
    )
    shared, (first, second) = height * width, ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return (height > 0) & (width > 0) & (shared / (first + second - shared) > threshold)
