"""Single kernels as the compiler meets them inside models: a set to train the starting model on, and one to test it."""

import random

import numpy as np

from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.pipeline import passes_at, run_passes
from tilewright.relay_like.planning.kernels import KernelGraph, extract_kernels
from tilewright.relay_like.types import Blocked

MODEL_WEIGHT_BYTES = 48 << 20  # Kernels are timed as if they stood in a model of this size.


def _weights(b, *shape):
    return b.constant(np.random.default_rng(0).standard_normal(shape, np.float32))


def _image(b, batch, channels, size):
    """The model's input, or an image that another kernel has made, whose layout is free."""
    if channels == 3:
        return b.input("x", (batch, 3, size, size))
    return b.max_pool(b.input("x", (batch, channels, size, size + 1)), kernel=(1, 2))


def conv(channels, filters, size, window=1, stride=1, groups=1, batch=1):
    def define(b):
        pads = ((window // 2,) * 2,) * 2
        x, w = _image(b, batch, channels, size), _weights(b, filters, channels // groups, window, window)
        y = b.conv(x, w, strides=(stride, stride), pads=pads, groups=groups)
        return b.relu(b.add(y, _weights(b, filters, 1, 1)))

    return f"conv {channels}>{filters} {batch}x{size}x{size} k{window} s{stride} g{groups}", define


def depthwise(channels, size, window=3, stride=1):
    return conv(channels, channels, size, window, stride, groups=channels)


def expansion(channels, expanded, size, window=3, stride=1):
    """A 1x1 convolution and the depthwise one after it, which make one kernel."""

    def define(b):
        x, pads = conv(channels, expanded, size)[1](b), ((window // 2,) * 2,) * 2
        w = _weights(b, expanded, 1, window, window)
        return b.relu(
            b.add(b.conv(x, w, strides=(stride,) * 2, pads=pads, groups=expanded), _weights(b, expanded, 1, 1))
        )

    return f"expansion {channels}>{expanded} {size}x{size} k{window} s{stride}", define


def attention(heads, length, depth):
    def define(b):
        packed = b.input("qkv", (length, 3 * heads * depth))

        def part(number, perm):
            columns = b.slice(packed, starts=(0, number * heads * depth), sizes=(length, heads * depth))
            return b.transpose(b.reshape(columns, shape=(length, heads, depth)), perm=perm)

        scores = b.mul(b.matmul(part(0, (1, 0, 2)), part(1, (1, 2, 0))), depth**-0.5)
        mixed = b.matmul(b.softmax(scores), part(2, (1, 0, 2)))
        return b.reshape(b.transpose(mixed, perm=(1, 0, 2)), shape=(length, heads * depth))

    return f"attention {heads}x{length}x{depth}", define


def pool(channels, size, window, stride):
    def define(b):
        pads = ((window // 2,) * 2,) * 2
        return b.max_pool(_image(b, 1, channels, size), kernel=(window,) * 2, strides=(stride,) * 2, pads=pads)

    return f"max pool {channels} {size}x{size} k{window} s{stride}", define


def dense(m, k, n):
    return f"dense {m}x{k}x{n}", lambda b: b.add(b.matmul(b.input("x", (m, k)), _weights(b, k, n)), _weights(b, n))


def matmul(batch, m, k, n, transposed=False):
    def define(b):
        right = b.input("y", (batch, n, k) if transposed else (batch, k, n))
        return b.matmul(b.input("x", (batch, m, k)), b.transpose(right, perm=(0, 2, 1)) if transposed else right)

    return f"matmul {batch}x{m}x{k}x{n}{' transposed' * transposed}", define


def softmax(rows, length):
    return f"softmax {rows}x{length}", lambda b: b.softmax(b.input("x", (rows, length)))


def layer_norm(rows, length):
    def define(b):
        return b.layer_norm(b.input("x", (rows, length)), _weights(b, length), _weights(b, length))

    return f"layer norm {rows}x{length}", define


class _ChannelsLast:
    """The layout that images have in the middle of a model, whatever would suit the ends of this short one."""

    panel_width, lanes, multiplies_halves, widened_halves, passes = 0, 0, False, (), {}

    def layouts(self, image):
        return [Blocked(1, image.shape[1])]

    def layout_cost(self, kernel):
        return 0


def kernel(define):
    """The one kernel that computes a workload."""
    b = GraphBuilder()
    result = define(b)
    is_image = result.type.rank == 4
    graph = b.finish(b.conv(result, _weights(b, 1, result.shape[1], 1, 1)) if is_image else result)
    *_, (_, graph) = run_passes(graph, passes_at(2), _ChannelsLast())
    call = extract_kernels(graph, 2).calls[-2 if is_image else -1]
    return KernelGraph((), (call,), (), ())


# No workload here is trained on. The first five also compare the search strategies.
HELD_OUT = [
    matmul(1, 128, 384, 1536),
    conv(72, 112, 18, window=3),
    conv(224, 352, 15),
    dense(77, 640, 448),
    depthwise(168, 38, window=5),
    conv(3, 40, 150, window=3, stride=2),
    conv(104, 208, 26, window=3, stride=2),
    matmul(10, 90, 48, 90, transposed=True),
    dense(12, 896, 1152),
    conv(56, 280, 45),
]


def training_set():
    rng = random.Random(0)

    def sized(make, flops, count):
        """Draws whose arithmetic is neither trivial nor slow to measure."""
        found = {}
        while len(found) < count:
            arguments = make()
            if 1e7 <= flops(*arguments) <= 2.5e8:
                found[arguments] = None
        return list(found)

    channels, sizes = (
        (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512, 768, 1024, 2048),
        (7, 10, 14, 20, 28, 40, 56, 80, 112),
    )
    lengths, widths = (
        (8, 16, 32, 50, 64, 100, 128, 197, 256, 512, 1000),
        (64, 128, 256, 320, 512, 768, 1000, 1024, 2048, 3072),
    )

    def convs(window, strides, count):
        draws = sized(
            lambda: (rng.choice(channels), rng.choice(channels), rng.choice(sizes), window, rng.choice(strides)),
            lambda c, f, size, k, stride: 2 * c * f * (size * k / stride) ** 2,
            count,
        )
        return [conv(*arguments) for arguments in draws]

    products = sized(
        lambda: (rng.choice(lengths), rng.choice(widths), rng.choice(widths)), lambda m, k, n: 2 * m * k * n, 16
    )
    return [
        *convs(1, (1, 1, 1, 2), 13),
        *convs(3, (1, 1, 2), 12),
        conv(3, 64, 160, window=7, stride=2),
        conv(3, 32, 192, window=3, stride=2),
        conv(3, 192, 128, window=16, stride=16),
        conv(256, 256, 14, window=3, groups=8),
        conv(64, 64, 14, window=3, batch=4),
        *(dense(*shape) for shape in products[:10]),
        dense(1, 1024, 1000),
        dense(4, 768, 768),
        *(matmul(1, *shape) for shape in products[10:]),
        matmul(12, 128, 64, 128, transposed=True),
        matmul(6, 197, 197, 64),
        matmul(8, 64, 32, 64, transposed=True),
        depthwise(32, 96),
        depthwise(96, 80, stride=2),
        depthwise(192, 28),
        depthwise(512, 14),
        depthwise(240, 20, window=5),
        depthwise(96, 28, window=7),
        depthwise(1024, 7),
        pool(64, 96, 3, 2),
        softmax(1024, 128),
        layer_norm(197, 768),
        *convs(1, (1, 1, 1, 2), 14),
        *convs(3, (1, 2), 18),
        *convs(5, (1, 2), 2),
        *(conv(3, filters, size, window, 2) for filters, size, window in ((16, 224, 3), (48, 128, 3), (24, 160, 5))),
        *(
            dense(m, k, n)
            for m, k, n in ((2, 2048, 512), (8, 512, 2048), (10, 1024, 768), (20, 1536, 384), (40, 384, 1280))
        ),
        *(matmul(1, m, k, n) for m, k, n in ((96, 512, 1024), (160, 256, 2048), (300, 320, 500), (64, 768, 1280))),
        *(matmul(b, m, k, m, transposed=True) for b, m, k in ((16, 77, 64), (4, 150, 40), (24, 49, 32))),
        depthwise(144, 56),
        depthwise(120, 30, window=5),
        depthwise(320, 16, window=5, stride=2),
        *(
            conv(channels, channels, size, window=3)
            for channels, size in ((32, 80), (64, 56), (128, 28), (256, 14), (512, 7))
        ),
        conv(104, 104, 28, window=3, groups=13),
        *(
            expansion(*shape)
            for shape in ((16, 96, 112, 3, 2), (24, 144, 56), (32, 192, 28), (96, 576, 14), (160, 960, 7))
        ),
        expansion(40, 240, 28, window=5),
        *(attention(*shape) for shape in ((12, 128, 32), (6, 257, 64), (2, 700, 64), (16, 49, 32), (12, 64, 64))),
        *(conv(3, filters, size, window, 2) for filters, size, window in ((32, 224, 3), (64, 112, 3), (96, 96, 7))),
        *(dense(m, k, n) for m, k, n in ((16, 384, 1536), (6, 1280, 1024), (14, 640, 2048))),
    ]
