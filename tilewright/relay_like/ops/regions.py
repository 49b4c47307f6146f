"""Pooling over regions of images whose places and sizes are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_same, to_integers
from tilewright.relay_like.ops.stages import stage
from tilewright.relay_like.registry import operator
from tilewright.te.expr import Size, to_size
from tilewright.te.index import Index, as_index

MARGIN = 2  # Samples.


class _Corner(NamedTuple):
    pixel: te.Expr
    weight: te.Expr
    inside: te.Expr


@operator
def pool_regions(
    pixels: te.Tensor,
    images: te.Tensor,
    starts: te.Tensor,
    lengths: te.Tensor,
    counts: te.Tensor,
    *,
    sizes: Sequence[Size],
    bins: Sequence[int],
    mode: str = "avg",
) -> te.Tensor:
    """The mean of evenly spaced bilinear samples in each bin of each region: [regions, *bins, channels].

    `pixels` has a row of channels for each pixel of images of these two `sizes`, and a last row that stands for what
    lies more than a pixel outside. `images` says which image each region is in. The rest are [regions, 2]: where its
    first bin starts, the length of a bin, and the number of samples along that. The mode "max" takes the largest of
    the samples' weighted corners.
    """
    check_dtypes("floats", pixels, starts, lengths, counts)
    check_dtypes("integers", images)
    check_choice("mode", mode, ("avg", "max"))
    if pixels.ndim != 2 or images.ndim != 1 or not isinstance(sizes, tuple | list) or len(sizes) != 2:
        raise ModelError("it takes a matrix of pixels, a vector of images, and two sizes")
    for each in (starts, lengths, counts):
        check_same(each.dims, (*images.dims, as_index(2)), "each region needs two starts, two lengths and two counts")
    bins, (height, width) = to_integers("bins", bins, 2, least=1), (to_size(size, "a size") for size in sizes)
    rows, columns = (_Samples(starts, lengths, counts, n, bins[n], size) for n, size in enumerate((height, width)))

    def element(region: te.Expr, i: te.Expr, j: te.Expr, channel: te.Expr) -> Any:
        (down, ys), (across, xs) = rows.corners(region, i), columns.corners(region, j)
        image = images[region].astype("int64")

        def weighted(y: _Corner, x: _Corner) -> Any:
            row = te.select(y.inside & x.inside, (image * height + y.pixel) * width + x.pixel, pixels.dims[0] - 1)
            return pixels[row, channel] * (y.weight * x.weight)

        terms = [weighted(y, x) for y in ys for x in xs]
        if mode == "max":
            return te.max(reduce(te.max, terms), axis=[down, across])
        return te.sum(reduce(add, terms), axis=[down, across]) * (1 / (rows.count(region) * columns.count(region)))

    return stage("pool_regions", (*images.dims, *map(as_index, bins), pixels.dims[1]), element)


class _Samples:
    """Along one axis. Of those that miss the image only a few are visited, so a huge region costs no more than that."""

    def __init__(
        self, starts: te.Tensor, lengths: te.Tensor, counts: te.Tensor, axis: int, bins: int, size: Index
    ) -> None:
        self._lengths, self._counts, self._axis, self._size = lengths, counts, axis, size
        self._end = end = te.cast(size, starts.dtype)
        shape = starts.dims[0], bins

        def edge(region: te.Expr, number: te.Expr) -> Any:
            return starts[region, axis] + number.astype(starts.dtype) * lengths[region, axis]

        def visited(region: te.Expr, number: te.Expr) -> tuple[te.Expr, te.Expr]:
            """The first, and how many: those inside, and some on each side, which cover any rounding."""
            count = self.count(region)
            spacing = lengths[region, axis] / count
            low, high = ((limit - edge(region, number)) / spacing for limit in (-1, end))
            first, stop = te.floor(te.min(low, high)) - MARGIN, te.ceil(te.max(low, high)) + MARGIN
            first = te.select(first > 0, te.min(first, count - 1), 0)
            stop = te.select(stop < count, te.max(stop, first + 1), count)
            # Far from the image, `first` and `stop` are too coarse to subtract. A NaN leaves one sample.
            most = (end + 1) / abs(spacing) + 2 * (MARGIN + 1)
            return first, te.max(te.min(stop - first, most).astype("int32"), 1)

        self._edges = stage("edges", shape, edge)
        self._firsts, self._visits = te.compute(shape, visited, "visited")

    def count(self, region: te.Expr) -> Any:
        return te.max(self._counts[region, self._axis], 1)

    def corners(self, region: te.Expr, number: te.Expr) -> tuple[Any, list[_Corner]]:
        """An axis over the samples of a bin, and the two pixels around each."""
        step = te.reduce_axis((0, self._visits[region, number]), "sample")
        sample = self._firsts[region, number] + step.astype(self._end.dtype)
        at = self._edges[region, number] + (sample + 0.5) * self._lengths[region, self._axis] / self.count(region)
        inside = (self._counts[region, self._axis] > 0) & (at >= -1) & (at <= self._end)
        at = te.min(te.max(at, 0), self._end - 1)
        low, share = at.astype("int64"), at - te.floor(at)
        return step, [_Corner(low, 1 - share, inside), _Corner(te.min(low + 1, self._size - 1), share, inside)]
