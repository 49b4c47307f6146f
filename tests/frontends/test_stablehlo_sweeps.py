"""Random attributes for the operators that have many, against the specification's interpreter."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.frontends.stablehlo_models import check, check_by_specification

pytestmark = pytest.mark.full


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, low, high, count):
        return tuple(self.number(low, high) for _ in range(count))

    def order(self, count):
        return tuple(self.rng.permutation(count).tolist())

    def array(self, shape, dtype="float32"):
        """Small whole numbers, whose sums are exact in any order."""
        return np.asarray(self.rng.integers(-4, 5, shape), dtype)


def dot_general(draw):
    batch, summed, rows, columns = (draw.numbers(1, 3, draw.number(0, 2)) for _ in range(4))
    shapes = batch + summed + rows, batch + summed + columns
    orders = [draw.order(len(shape)) for shape in shapes]
    x, y = (draw.array(shape).transpose(order) for shape, order in zip(shapes, orders))
    groups = range(len(batch), len(batch + summed)), range(len(batch))
    numbers = [[[order.index(axis) for axis in group] for order in orders] for group in groups]
    return lambda a, b: (lax.dot_general(a, b, numbers), lax.dot_general(x, b, numbers)), x, y


def convolution(draw):
    rank, (groups, batches) = draw.number(0, 3), [(1, 1), (2, 1), (1, 2)][draw.number(0, 2)]
    depth, layouts = draw.number(1, 3), lax.ConvDimensionNumbers(*(draw.order(rank + 2) for _ in range(3)))
    x = draw.array((2, depth * groups, *draw.numbers(3, 5, rank))).transpose(np.argsort(layouts[0]))
    weights = draw.array((4, depth, *draw.numbers(1, 3, rank))).transpose(np.argsort(layouts[1]))
    strides, spacings, dilations = (draw.numbers(1, draw.number(1, 3), rank) for _ in range(3))
    pads = [draw.numbers(-1, 3, 2) for _ in range(rank)]
    options = (strides, pads, spacings, dilations, layouts, groups, batches)
    return lambda x, weights: lax.conv_general_dilated(x, weights, *options), x, weights


def reduce_window(draw):
    rank, dtype = draw.number(1, 4), ["float32", "int32"][draw.number(0, 1)]
    x = draw.array(draw.numbers(2, 4, rank), dtype)
    taps, strides, spacings, dilations = (draw.numbers(1, draw.number(1, most), rank) for most in (5, 2, 2, 2))
    pads = [draw.numbers(-1, 3, 2) if count > 1 else (0, 0) for count in taps]
    far = np.inf if dtype == "float32" else np.iinfo(dtype).max
    start, combine = [(0, lax.add), (-far, lax.max), (far, lax.min), (1, lax.max)][draw.number(0, 3)]
    return lambda x: lax.reduce_window(x, np.array(start, dtype), combine, taps, strides, pads, spacings, dilations), x


def pad(draw):
    shape = draw.numbers(0, 4, draw.number(0, 3))
    config = [(draw.number(-size, 3), draw.number(0, 2), draw.number(0, 2)) for size in shape]
    config = [(*[(low, high), (high, low)][draw.number(0, 1)], gap) for low, high, gap in config]
    return lambda x, fill: (lax.pad(x, fill, config), lax.pad(x, 9.0, config)), draw.array(shape), draw.array(())


def _windows(draw):
    """A tensor, starts, the sizes of the windows, and the dimension numbers in the order that `lax` has them."""
    shape = draw.numbers(1, 4, draw.number(1, 4))
    axes, count = draw.order(len(shape)), draw.number(0, min(len(shape) - 1, 2))
    paired, free = sorted(axes[:count]), axes[count:]
    indexed, dropped = free[: draw.number(1, len(free))], sorted(axis for axis in free if draw.number(0, 1))
    window = [1 if axis in (*paired, *dropped) else draw.number(1, size) for axis, size in enumerate(shape)]
    batch = [*(shape[axis] for axis in paired), *draw.numbers(1, 3, draw.number(0, 2))]
    order = draw.order(len(batch))
    starts = draw.array((*(batch[axis] for axis in order), len(indexed)), "int32") // 2 + 1
    kept = len(shape) - len(paired) - len(dropped)
    offsets = sorted(draw.order(len(batch) + kept)[:kept])
    numbers = tuple(map(tuple, (offsets, dropped, indexed, paired, map(order.index, range(count)))))
    return draw.array(shape), starts, window, numbers


def gather(draw):
    x, starts, window, numbers = _windows(draw)
    return lambda x, at: lax.gather(x, at, lax.GatherDimensionNumbers(*numbers), window, mode="clip"), x, starts


def scatter(draw):
    x, starts, window, numbers = _windows(draw)
    shape = jax.eval_shape(lambda: lax.gather(x, starts, lax.GatherDimensionNumbers(*numbers), window)).shape
    combine = [lax.scatter_add, lax.scatter_sub, lax.scatter_min, lax.scatter_max][draw.number(0, 3)]
    return lambda *operands: combine(*operands, lax.ScatterDimensionNumbers(*numbers)), x, starts, draw.array(shape)


def dynamic_slices(draw):
    shape = draw.numbers(1, 4, draw.number(1, 3))
    window, known = [draw.number(1, size) for size in shape], draw.numbers(-1, 4, len(shape))

    def function(x, update, starts):
        both = (list(starts), known)
        return [(lax.dynamic_slice(x, at, window), lax.dynamic_update_slice(x, update, at)) for at in both]

    return function, draw.array(shape), draw.array(window), draw.array(len(shape), "int32")


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("case", [dot_general, convolution, reduce_window, pad, gather, scatter, dynamic_slices])
def test_random_attributes(tmp_path, case, seed):
    function, *arguments = case(Draw(seed))
    # The interpreter aborts on some convolutions, and keeps a part of a stray window that JAX promises to drop.
    if case in (convolution, scatter):
        check(function, *arguments)
    else:
        check_by_specification(tmp_path, function, *arguments)
