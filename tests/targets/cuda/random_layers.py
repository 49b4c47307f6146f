"""Small random layers, each with what NumPy makes of it in float64. Values are whole, so sums are exact."""

import math
import random

import numpy as np

from tilewright import dtypes
from tilewright.relay_like import GraphBuilder

FLOATS = ["float32"] * 4 + ["float16"] * 3 + ["bfloat16"] * 2 + ["float64"]
KINDS = ["matmul"] * 3 + ["conv"] * 3 + ["pool", "reduce", "softmax", "norm", "attention"]
SIZES = [1, 2, 3, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 40, 48, 64, 70]


class Layer:
    def __init__(self, seed, kinds=KINDS):
        self.rng, self.numbers = random.Random(f"layer {seed}"), np.random.default_rng(seed)
        self.b, self.feeds = GraphBuilder(), {}
        self.name = kinds[seed % len(kinds)]
        result, plain = getattr(self, self.name)()
        result, self.expected = self.epilogue(result, plain)
        # What is rounded before the epilogue may be larger than what is left after it.
        self.largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in (plain, self.expected))
        self.graph, self.dtype = self.b.finish(result), result.dtype

    def tensor(self, shape, dtype, constant=False, values=(-3, 3)):
        array = self.numbers.integers(0 if dtype == "uint8" else values[0], values[1] + 1, shape)
        stored = array.astype(dtypes.to_numpy(dtype))
        if constant:
            return self.b.constant(stored), array.astype(float)
        name = f"x{len(self.feeds)}"
        self.feeds[name] = stored
        return self.b.input(name, shape, dtype), array.astype(float)

    def sizes(self, count, most=70):
        return self.rng.choices([size for size in SIZES if size <= most], k=count)

    def epilogue(self, result, expected):
        if self.rng.random() < 0.5:
            shape = result.shape[self.rng.randint(0, len(result.shape)) :]
            bias, array = self.tensor(shape, result.dtype, self.rng.random() < 0.5)
            result, expected = self.b.add(result, bias), expected + array
        return (self.b.relu(result), np.maximum(expected, 0)) if self.rng.random() < 0.3 else (result, expected)

    def factor_dtypes(self):
        dtype = self.rng.choice([*FLOATS, "int32", "bytes", "bytes", "bytes"])
        return self.rng.choices(["int8", "uint8"], k=2) if dtype == "bytes" else [dtype, dtype]

    def matmul(self):
        rng, (m, n), (left, right) = self.rng, self.sizes(2), self.factor_dtypes()
        k, batch = rng.choice([*SIZES, 96, 130, 256, 512]), rng.choice([(), (), (3,), (2, 2)])

        def factor(shape, dtype, constant):
            if rng.random() < 0.7:
                return self.tensor(shape, dtype, constant)
            order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            value, array = self.tensor([shape[axis] for axis in order], dtype, constant)
            return self.b.transpose(value, perm=order), array.transpose(order)

        x, a = factor((*batch, m, k), left, False)
        y, b = factor((*rng.choice([batch, ()]), k, n), right, rng.random() < 0.5)
        return self.b.call("byte_matmul" if "int8" in left else "matmul", x, y), a @ b

    def window(self):
        """The sizes of an image, a window, and how that moves."""
        rng, rank = self.rng, self.rng.choice([1, 2, 2, 2, 3])
        kernel, strides, dilations = (
            tuple(rng.choices(options, k=rank)) for options in ([1, 2, 3, 3, 5][: 6 - rank], [1, 1, 2, 3], [1, 1, 1, 2])
        )
        pads = tuple((rng.randint(0, size // 2), rng.randint(0, size // 2)) for size in kernel)
        image = [(size - 1) * step + rng.randint(1, (40, 10, 4)[rank - 1]) for size, step in zip(kernel, dilations)]
        return image, kernel, {"strides": strides, "pads": pads, "dilations": dilations}

    def conv(self):
        rng, (left, right), (image, kernel, moves) = self.rng, self.factor_dtypes(), self.window()
        groups, inputs, outputs = rng.choice(
            [(1, *self.sizes(2, 40))] * 3
            + [(rng.randint(2, 3), *self.sizes(2, 24))] * 2
            + [(*self.sizes(1), 1, rng.choice([1, 1, 2]))]
        )
        x, a = self.tensor((rng.randint(1, 2), groups * inputs, *image), left)
        w, b = self.tensor((groups * outputs, inputs, *kernel), right, rng.random() < 0.8)
        fill = rng.randint(0, 3) if "int8" in left else 0
        seen = taps(a, kernel, fill, **moves)
        seen = seen.reshape(len(seen), len(a), groups, inputs, *seen.shape[3:])
        expected = np.einsum("tngc...,goct->ngo...", seen, b.reshape(groups, outputs, inputs, -1))
        expected = expected.reshape(len(a), -1, *expected.shape[3:])
        if "int8" in left:
            return self.b.byte_conv(x, w, self.b.constant(fill, left), groups=groups, **moves), expected
        return self.b.conv(x, w, groups=groups, **moves), expected

    def pool(self):
        image, kernel, moves = self.window()
        x, a = self.tensor((self.rng.randint(1, 2), *self.sizes(1), *image), self.rng.choice(FLOATS), values=(-9, 2))
        if self.rng.random() < 0.5:
            return self.b.max_pool(x, kernel=kernel, **moves), taps(a, kernel, -np.inf, **moves).max(0)
        mean = self.b.average_pool(x, kernel=kernel, count_include_pad=True, **moves)
        return mean, taps(a, kernel, 0, **moves).mean(0)

    def rows(self):
        shape = [*self.sizes(self.rng.randint(0, 2), 17), self.rng.choice([*SIZES, 130, 301, 1024])]
        if self.rng.random() < 0.12:
            shape = [self.rng.randint(1, 3), self.rng.choice([16384, 20001, 70000])]
        return shape if self.rng.random() < 0.7 else self.rng.sample(shape, len(shape))

    def reduce(self):
        rng, shape, dtype = self.rng, self.rows(), self.rng.choice([*FLOATS, "int32", "int64", "int16"])
        axes = tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)))))
        kind = rng.choice(["sum", "sum", "max", "min", *["mean"] * ("float" in dtype)])
        x, a = self.tensor(shape, dtype, values={"max": (-200, -1), "min": (1, 200)}.get(kind, (-3, 3)))
        keep = rng.random() < 0.5
        return self.b.call(f"reduce_{kind}", x, axes=axes, keepdims=keep), getattr(np, kind)(a, axes, keepdims=keep)

    def softmax(self):
        x, a = self.tensor(self.rows(), self.rng.choice(FLOATS))
        axis = self.rng.choice([-1, self.rng.randrange(a.ndim)])
        if self.rng.random() < 0.3:
            return self.b.log_softmax(x, axis=axis), np.log(softmax(a, axis))
        return self.b.softmax(x, axis=axis), softmax(a, axis)

    def norm(self):
        x, a = self.tensor(self.rows(), self.rng.choice(FLOATS))
        axis = self.rng.choice([a.ndim - 1, self.rng.randrange(a.ndim)])
        (scale, s), (bias, c) = (self.tensor(a.shape[axis:], x.dtype, True) for _ in range(2))
        axes = tuple(range(axis, a.ndim))
        if self.rng.random() < 0.4:
            return self.b.rms_norm(x, scale, axis=axis), a / np.sqrt(np.mean(a * a, axes, keepdims=True) + 1e-5) * s
        normal = (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 1e-5)
        return self.b.layer_norm(x, scale, bias, axis=axis), normal * s + c

    def attention(self):
        b, dtype, heads, (m, n, d) = self.b, self.rng.choice(FLOATS), self.rng.randint(1, 3), self.sizes(3)
        (x, q), (y, k), (z, v) = (self.tensor((heads, size, d), dtype, values=(-1, 1)) for size in (m, n, n))
        scores, expected = b.mul(b.matmul(x, b.transpose(y, perm=(0, 2, 1))), 0.25), q @ k.transpose(0, 2, 1) / 4
        if self.rng.random() < 0.5:
            mask, array = self.tensor((m, n), dtype)
            scores, expected = b.add(scores, mask), expected + array
        return b.matmul(b.softmax(scores), z), softmax(expected, -1) @ v


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def taps(image, kernel, fill, strides, pads, dilations):
    """For each place in the window, what it sees as the window moves."""
    padded = np.pad(image, [(0, 0), (0, 0), *pads], constant_values=fill)
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, image.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    return np.moveaxis(windows.reshape(*windows.shape[: image.ndim], math.prod(kernel)), -1, 0)
