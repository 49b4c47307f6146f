"""The `winograd` primitive against sums written out in NumPy."""

import itertools
import json
import random

import numpy as np
import pytest

import tilewright as tw
from tests.slices import seeds
from tilewright import te


def convolution(batch, sizes, taps, channels, filters, dtype="float32", stride=1):
    """Channels last, with a bias and a ReLU. `stride` is that of the first window axis."""
    strides = [stride] + [1] * (len(sizes) - 1)
    reach = [(size - 1) * step + count for size, step, count in zip(sizes, strides, taps)]
    X, W = te.placeholder((batch, *reach, channels), dtype, "X"), te.placeholder((*taps, channels, filters), dtype, "W")
    ks, c = [te.reduce_axis((0, count)) for count in taps], te.reduce_axis((0, channels))

    def element(n, *rest):
        at = [i * step + k for i, step, k in zip(rest, strides, ks)]
        return te.max(te.sum(X[(n, *at, c)] * W[(*ks, c, rest[-1])], axis=[*ks, c]) + 0.5, 0)

    def reference(x, w):
        total = 0.5
        for tap in itertools.product(*map(range, taps)):
            window = [slice(k, k + (size - 1) * step + 1, step) for k, size, step in zip(tap, sizes, strides)]
            total = total + x[(slice(None), *window)].astype(np.float64) @ w[tap]
        return np.maximum(total, 0)

    return [X, W, te.compute((batch, *sizes, filters), element, "Y")], reference


def error(schedule, tensors, reference, seed=0):
    rng = np.random.default_rng(seed)
    x, w, y = (rng.standard_normal(tensor.shape).astype(tensor.dtype) for tensor in tensors)
    tw.build(schedule, tensors)(x, w, y)
    expected = reference(x, w)
    return np.abs(y - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("taps", "tile"), [(2, 3), (2, 5), (3, 2), (3, 4), (3, 6), (4, 3), (5, 2), (5, 4), (7, 2)])
def test_the_transforms_are_exact_but_for_rounding(taps, tile):
    tensors, reference = convolution(2, [11], [taps], 3, 4, "float64")
    s = tw.create_schedule(tensors[-1])
    s.winograd(tensors[-1], tile)
    assert error(s, tensors, reference) < 1e-13


@pytest.mark.parametrize(("tile", "limit"), [(2, 1e-6), (4, 4e-6), (6, 2e-5)])
def test_rounding_in_float32_is_as_the_manual_says(tile, limit):
    tensors, reference = convolution(1, [12, 12], [3, 3], 128, 16)
    s = tw.create_schedule(tensors[-1])
    s.winograd(tensors[-1], tile)
    assert error(s, tensors, reference) < limit


@pytest.mark.parametrize("seed", seeds(10, 150))
def test_random_shapes(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    taps, stride = [rng.choice([1, 3, 3, 5]) for _ in range(rank - 1)] + [3], rng.choice([1, 1, 2]) if rank > 1 else 1
    sizes = [rng.randint(1, 9) for _ in range(rank - 1)] + [rng.randint(2, 13)]
    tensors, reference = convolution(
        rng.randint(1, 3), sizes, taps, rng.randint(1, 5), rng.randint(1, 9), "float64", stride
    )
    s = tw.create_schedule(tensors[-1])
    new = s.winograd(tensors[-1], rng.choice([2, 4]))
    if rng.random() < 0.5:
        s[new.products].vectorize(new.products.op.axis[-1])
        s[new.inputs[-1]].compute_at(s[new.products], new.products.op.axis[-2])
    assert error(s, tensors, reference, seed) < 1e-11


def test_it_takes_fewer_multiplications():
    (_, _, Y), _ = convolution(1, [16, 16], [3, 3], 8, 8)
    products = tw.create_schedule(Y).winograd(Y, 4).products
    assert products.shape == (6, 6, 16, 8) and [axis.extent for axis in products.op.reduce_axis] == [8]


def test_a_nan_stays_within_the_windows_that_hold_it():
    tensors, _ = convolution(1, [16], [3], 1, 1)
    s = tw.create_schedule(tensors[-1])
    s.winograd(tensors[-1], 4)
    x, y = np.ones((1, 18, 1), np.float32), np.zeros((1, 16, 1), np.float32)
    x[0, 7] = np.nan
    tw.build(s, tensors)(x, np.ones((3, 1, 1), np.float32), y)
    assert np.flatnonzero(np.isnan(y)).tolist() == [5, 6, 7]


def test_its_trace_replays():
    tensors, again = (convolution(1, [6, 7], [3, 3], 4, 8)[0] for _ in range(2))
    s = tw.create_schedule(tensors[-1])
    new = s.winograd(tensors[-1], 2)
    s[new.products].vectorize(new.products.op.axis[-1])
    assert json.loads(s.trace)["steps"][0][0] == "winograd"
    assert str(tw.lower(tw.create_schedule(again[-1]).replay(s.trace), again)) == str(tw.lower(s, tensors))


@pytest.mark.parametrize(
    ("arguments", "tile", "message"),
    [
        ((1, [8, 8], [3, 3], 2, 2), 3, r"window of 3x3 are \[2, 4, 6\], not 3"),
        ((1, [8], [9], 2, 2), 2, "window of 9 are none"),
        ((1, [8], [3], 2, 2), 0, "the tile must be between 1"),
        ((1, [8], [3], 2, 2, "float32", 2), 2, "needs a stride and a dilation of 1"),
        ((1, [8], [1], 2, 2), 2, "is not a sum of image"),
        ((1, [8], [3], 2, 2, "int32"), 2, "in float32 or float64"),
    ],
)
def test_refusals(arguments, tile, message):
    Y = convolution(*arguments)[0][-1]
    with pytest.raises(tw.ScheduleError, match=message):
        tw.create_schedule(Y).winograd(Y, tile)


def test_it_comes_before_the_loops_of_the_sum_are_scheduled():
    Y = convolution(1, [8], [3], 4, 2)[0][-1]
    s = tw.create_schedule(Y)
    s[Y].split(Y.op.reduce_axis[-1], 2)
    with pytest.raises(tw.ScheduleError, match="call winograd first"):
        s.winograd(Y, 2)
