"""Non-maximum suppression: of boxes that overlap, keeping the one with the best score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_dtypes
from tilewright.relay_like.ops.looping import Variable, each_index, in_vectors, sharing
from tilewright.relay_like.ops.sorted_list import SortedList, sort_key
from tilewright.relay_like.ops.stages import widen
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.expr import Size, to_size
from tilewright.te.index import ceil_div, product

GROUP = 16  # Boxes that are compared with a kept one at once.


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
    if scores.ndim != 3 or not low.dims == high.dims == (scores.dims[0], scores.dims[2], 2):
        raise ModelError("the corners must be [batch, boxes, 2], and the scores [batch, classes, boxes]")
    if any(scalar.ndim for scalar in (limit, most_overlap, *bars)):
        raise ModelError("the limit and the thresholds must be scalars")
    boxes, room = scores.dims[2], to_size(capacity, "capacity")

    def suppress(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        (low, high, score, limit, most_overlap, *bar), [result] = ins, outs
        with each_index(builder, scores.dims[:2], sharing(product(scores.dims))) as (image, kind):
            order = SortedList(builder, boxes)
            with builder.for_range(0, boxes) as box:
                value = score[image, kind, box]
                with builder.if_scope(value > bar[0][()] if bar else True):
                    order.append(sort_key(value, descending=True), box)
            order.sort()

            # In the order of the scores, each coordinate has a row of its own, so that vectors load whole.
            groups, threshold = ceil_div(boxes, GROUP), builder.let(widen(most_overlap[()]), "threshold")
            sides = builder.allocate(threshold.dtype, (4, groups, GROUP), "sides")
            dropped = builder.allocate("int32", (groups, GROUP), "dropped")
            with builder.for_range(0, order.count.now) as at:
                box, dropped[at // GROUP, at % GROUP] = builder.let(order.item(at), "box"), 0
                for n, value in enumerate(corner[image, box, axis] for corner in (low, high) for axis in (0, 1)):
                    sides[n, at // GROUP, at % GROUP] = widen(value)

            with in_vectors(builder, (room,)) as place:
                result[(image, kind, *place)] = -1
            kept, most = Variable(builder, 0, "kept"), builder.let(te.min(limit[()].astype("int64"), room), "most")
            with (
                builder.for_range(0, order.count.now) as at,
                builder.if_scope((kept.now < most) & (dropped[at // GROUP, at % GROUP] == 0)),
            ):
                result[image, kind, kept.now] = order.item(at)
                kept.set(kept.now + 1)
                winner = [builder.let(sides[n, at // GROUP, at % GROUP], "side") for n in range(4)]
                # The first group and the last also hold what is settled or unused, and marking that does no harm.
                with (
                    builder.for_range(at // GROUP, (order.count.now + GROUP - 1) // GROUP, "group") as group,
                    builder.for_range(0, GROUP, kind="vectorize") as lane,
                ):
                    beaten = _overlaps(winner, [sides[n, group, lane] for n in range(4)], threshold)
                    dropped[group, lane] = te.select(beaten, 1, dropped[group, lane])

    inputs = [low, high, scores, limit, most_overlap, *bars]
    result: te.Tensor = te.extern((*scores.dims[:2], room), inputs, suppress, "suppress_boxes", "int64")
    return result


def _overlaps(a: Sequence[te.Expr], b: Sequence[te.Expr], threshold: te.Expr) -> Any:
    """A box is its two low sides and then its two high ones. One with a NaN has no area, and so overlaps nothing."""
    # These selects are single instructions, which te.min and te.max, with their care for NaN, are not.
    height, width = (
        te.select(a[n + 2] < b[n + 2], a[n + 2], b[n + 2]) - te.select(a[n] > b[n], a[n], b[n]) for n in (0, 1)
    )
    shared, (first, second) = height * width, ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return (height > 0) & (width > 0) & (shared / (first + second - shared) > threshold)
