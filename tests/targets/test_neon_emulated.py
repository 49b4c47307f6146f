"""Code for AArch64, run under emulation and compared with NumPy."""

import math
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.emulated import StepFailed, needs_emulator, run_emulated
from tests.graphs import run_graph
from tests.kernels import assert_equal
from tests.random_graphs import assert_same_results, random_graph
from tests.targets.byte_tiles import SIGNS, byte_operands, byte_product, tile_bytes
from tests.targets.test_arithmetic import ULPS, assert_within_ulps, converted, edge_values, erf
from tilewright import dtypes, te
from tilewright.relay_like import GraphBuilder
from tilewright.targets.cpu import CpuTarget, rules

pytestmark = needs_emulator


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def emulate(define, *arrays, **options):
    """The outputs of the graph that `define` builds on an input for each array."""
    b, feeds = GraphBuilder(), {f"x{n}": array for n, array in enumerate(arrays)}
    graph = b.finish(define(b, *[b.input(name, array.shape, array.dtype.name) for name, array in feeds.items()]))
    return run_emulated(graph, feeds, **options)


def emulate_elementwise(functions, array):
    x = te.placeholder(array.shape, array.dtype, "x")
    return run_emulated([x, *(te.compute(x.shape, lambda i, f=f: f(x[i])) for f in functions)], {"x": array})


def assert_close(actual, expected, tolerance=1e-5):
    assert_same_results(actual, [array.astype(np.float32) for array in expected], tolerance)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(37, 131, 75), (1, 300, 211), (101, 70, 1), full(333, 444, 555), full(13, 4099, 29), full(3, 1, 2)],
)
def test_matmul(m, k, n):
    x, y, w = normal(m, k), normal(k, n, seed=1), normal(k, n, seed=2)
    results = emulate(lambda b, x, y: [b.matmul(x, y), b.relu(b.matmul(x, w))], x, y)
    assert_close(results, [x.astype(float) @ y, np.maximum(x.astype(float) @ w, 0)])


def windows(x, size, stride, dilation=1, fill=0):
    """As [batch, channel, row, column, row of the window, column of the window]."""
    reach = (size - 1) * dilation + 1
    padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(reach // 2,) * 2] * 2, constant_values=fill)
    return sliding_window_view(padded, (reach, reach), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]


def convolve(x, w, stride=1, dilation=1, groups=1):
    parts = zip(np.split(windows(x, w.shape[-1], stride, dilation), groups, 1), np.split(w, groups))
    return np.concatenate([np.einsum("ncyxij,fcij->nfyx", *part, optimize=True) for part in parts], 1)


CONVOLUTIONS = {
    # Channels, filters, size of the image, size of the window, stride, dilation, groups.
    "3x3": (32, 32, 28, 3, 1, 1, 1),
    "1x1": (24, 43, 13, 1, 1, 1, 1),
    "strided": (5, 22, 19, 3, 2, 1, 1),
    "grouped": (12, 24, 9, 3, 1, 1, 3),
    "dilated": (8, 12, 11, 3, 1, 2, 1),
    "depthwise": (22, 22, 17, 3, 1, 1, 22),
}
MORE_CONVOLUTIONS = {
    "3x3 on an odd image": (72, 50, 27, 3, 1, 1, 1),
    "3x3 on a small image": (128, 128, 7, 3, 1, 1, 1),
    "7x7": (3, 24, 37, 7, 2, 1, 1),
    "strided 1x1": (64, 128, 14, 1, 2, 1, 1),
    "strided depthwise": (44, 44, 17, 5, 2, 1, 44),
    "depthwise with a multiplier": (8, 16, 10, 3, 1, 1, 8),
}


@pytest.mark.parametrize("name", [*CONVOLUTIONS, *map(full, MORE_CONVOLUTIONS)])
def test_convolution(name):
    channels, filters, image, size, stride, dilation, groups = (CONVOLUTIONS | MORE_CONVOLUTIONS)[name]
    x, w, bias = normal(1, 2, image, image), normal(filters, channels // groups, size, size), normal(filters, 1, 1)
    # Between two other convolutions, it reads and writes the layout that it has inside a model.
    first, last = normal(channels, 2, 1, 1), normal(3, filters, 1, 1)

    def define(b, x):
        shape = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [(size // 2 * dilation,) * 2] * 2}
        return b.conv(b.relu(b.add(b.conv(b.conv(x, first), w, groups=groups, **shape), bias)), last)

    middle = np.maximum(convolve(convolve(x, first), w, stride, dilation, groups) + bias, 0)
    assert_close(emulate(define, x), [convolve(middle, last)], 1e-4)


def test_convolution_from_input_to_output():
    x, w = normal(1, 32, 28, 28), normal(34, 32, 3, 3)
    assert_close(emulate(lambda b, x: b.conv(x, w, pads=[(1, 1)] * 2), x, threads=(2,)), [convolve(x, w)], 1e-4)


def test_pooling():
    x, w = normal(2, 3, 15, 15), normal(10, 3, 1, 1)

    def define(b, x):
        y, window = b.conv(x, w), {"kernel": (3, 3), "strides": (2, 2), "pads": [(1, 1)] * 2}
        return [b.max_pool(y, **window), b.average_pool(y, **window), b.reduce_mean(y, axes=(2, 3), keepdims=False)]

    y = convolve(x, w)
    taps = windows(y, 3, 2, fill=math.nan)
    assert_close(emulate(define, x), [np.nanmax(taps, (4, 5)), np.nanmean(taps, (4, 5)), y.mean((2, 3))])


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def test_softmax_layer_norm_and_gelu():
    x, scale, bias = 3 * normal(37, 301), normal(301), normal(301, seed=1)
    results = emulate(lambda b, x: [b.softmax(x), b.softmax(x, axis=0), b.layer_norm(x, scale, bias), b.gelu(x)], x)
    x = x.astype(float)
    normalized = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_close(results, [softmax(x), softmax(x, 0), normalized * scale + bias, x * (1 + erf(x / math.sqrt(2))) / 2])


@pytest.mark.parametrize(("heads", "tokens", "depth"), [(3, 50, 32), full(2, 197, 64), full(5, 7, 10)])
def test_attention(heads, tokens, depth):
    q, k, v = (normal(1, heads, tokens, depth, seed=seed) for seed in range(3))

    def define(b, q, k, v):
        return b.matmul(b.softmax(b.mul(b.matmul(q, b.transpose(k, perm=(0, 1, 3, 2))), depth**-0.5)), v)

    assert_close(emulate(define, q, k, v), [softmax(q.astype(float) @ k.swapaxes(2, 3) * depth**-0.5) @ v])


@pytest.mark.parametrize(
    ("left", "right", "k"),
    [(*SIGNS[0], 68), (*SIGNS[1], 70), *(full(*pair, k) for pair in SIGNS for k in (33, 66, 400))],
)
def test_byte_products_are_exact(left, right, k):
    x, y = byte_operands(35, k, 29, left, right)
    assert_equal(run_emulated(byte_product(x, y), {"A": x, "B": y})[0], x.astype(np.int32) @ y.astype(np.int32))


@pytest.mark.parametrize("depth", [2, 4])
@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_the_int8_intrinsic_is_exact(left, right, depth, monkeypatch):
    monkeypatch.setattr(CpuTarget, "schedule", lambda target, s: tile_bytes(s, 3, 8, 4, depth))
    x, y = byte_operands(7, 72, 16, left, right)
    [result] = run_emulated(byte_product(x, y), {"A": x, "B": y}, threads=(1,))
    assert_equal(result, x.astype(np.int32) @ y.astype(np.int32))


def test_float16():
    x, w = normal(19, 45).astype(np.float16), normal(45, 21).astype(np.float16)
    product, square = emulate(lambda b, x: [b.matmul(x, w), b.mul(x, x)], x)
    assert_same_results([product], [(x.astype(float) @ w).astype(np.float16)], 1e-3)
    assert_equal(square, x * x)


def test_polynomials_are_as_accurate_as_stated_with_nan_and_infinities():
    everywhere = np.arange(0, 2**32, 655_211, np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([everywhere, np.linspace(-10, 10, 5001, dtype=np.float32), edge_values("float32")])
    table = ULPS | {"sin": (np.sin, 2), "sqrt": (np.sqrt, 1)}
    results = emulate_elementwise([getattr(te, name) for name in table], x)
    for (name, (function, ulps)), result in zip(table.items(), results):
        with np.errstate(all="ignore"):
            assert_within_ulps(result, function(x.astype(float)), ulps, name)


def test_maxima_keep_nan():
    x = normal(5, 37)
    x[0, 3], x[1, 36], x[2, 9], x[3] = math.nan, math.nan, math.inf, -math.inf

    def define(b, x):
        return [b.relu(x), b.minimum(x, b.neg(x)), b.reduce_max(x, axes=(1,), keepdims=False)]

    for result, expected in zip(emulate(define, x), [np.maximum(x, 0), np.minimum(x, -x), x.max(1)], strict=True):
        assert_equal(result, expected)


def test_every_thread_keeps_denormals():
    x = np.full(400_000, 2e-38, np.float32)
    assert_equal(emulate_elementwise([lambda x: x * 0.25], x)[0], x * 0.25)


@pytest.mark.parametrize("source", [name if name == "float32" else full(name) for name in dtypes.BITS])
def test_casts(source):
    x = edge_values(source)
    with np.errstate(all="ignore"):
        for dtype, result in zip(
            dtypes.BITS, emulate_elementwise([lambda x, t=t: x.astype(t) for t in dtypes.BITS], x)
        ):
            expected = converted(x, dtype)
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            wide = float if dtypes.is_float(dtype) else dtype
            assert_equal(result.astype(wide), expected.astype(wide), dtype)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_index_out_of_range_stops_the_model(threads):
    table, indices = normal(50, 130), np.arange(2000) % 100 - 50

    def look_up():
        return emulate(lambda b, indices: b.gather(table, indices), indices, threads=(threads,))

    assert_equal(look_up()[0], table[indices])
    indices[-3] = 50
    with pytest.raises(StepFailed, match="gather"):
        look_up()


@pytest.mark.parametrize("seed", [*range(6), *map(full, range(6, 100))])
def test_random_graphs(seed, monkeypatch):
    """Odd seeds take random decisions in place of the default schedules."""
    rng = random.Random(seed)

    def schedule_at_random(target, s):
        s._sampler = lambda name, options, default: rng.choice(options)
        rules.apply_rules(s, target.cpu, target.threads)

    if seed % 2:
        monkeypatch.setattr(CpuTarget, "schedule", schedule_at_random)
    graph, feeds = random_graph(2000 + seed)
    assert_same_results(run_emulated(graph, feeds), run_graph(graph, feeds))
