"""Random quantised networks with every kind of window, in one to three dimensions."""

import numpy as np
from onnx import helper

from tests.quantized_networks import Network


class WindowNetwork(Network):
    def window(self, sizes, *, dilate=True):
        """Its attributes, and the sizes that it leaves. No pad is as wide as the window."""
        taps = [self.pick(1, 2, 3, 3, 5 if len(sizes) < 3 else 1) for _ in sizes]
        taps = [min(n, size) for n, size in zip(taps, sizes)]
        dilations = [self.pick(1, 1, 2) if dilate and 2 * n <= size else 1 for n, size in zip(taps, sizes)]
        strides = [self.pick(1, 1, 1, 2, 3) for _ in sizes]
        before, after = ([int(self.rng.integers(n)) for n in taps] for _ in range(2))
        counts = [
            (size + a + b - (n - 1) * d - 1) // s + 1
            for size, a, b, n, d, s in zip(sizes, before, after, taps, dilations, strides)
        ]
        attributes = {"kernel_shape": taps, "strides": strides, "pads": before + after}
        return attributes | ({"dilations": dilations} if dilate else {}), counts

    def conv(self, x):
        n, channels, *sizes = x[1]
        groups = self.pick(1, 1, channels, self.pick(*[g for g in range(1, 9) if channels % g == 0]))
        filters = groups * (self.pick(1, 1, 2, 3) if groups > 2 else self.pick(1, 3, 8, 16, 33, 40))
        attributes, counts = self.window(sizes)
        operands = self.weights(x, (filters, channels // groups, *attributes["kernel_shape"]), 0)[: self.pick(1, 2, 2)]
        return self.activated(self.node("Conv", x[0], *operands, group=groups, **attributes), (n, filters, *counts))

    def residual(self, x):
        (_, channels, *sizes), taps = x[1], self.pick(1, 3)
        operands = self.weights(x, (channels, channels, *[taps] * len(sizes)), 0)
        y = self.activated(self.node("Conv", x[0], *operands, pads=[taps // 2] * 2 * len(sizes)), x[1])
        return self.activated(self.node(self.pick("Add", "Add", "Sub", "Mul"), x[0], y[0]), x[1])

    def pool(self, x):
        op = self.pick("MaxPool", "AveragePool")
        attributes, counts = self.window(x[1][2:], dilate=op == "MaxPool")
        attributes |= {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
        return self.quantized(self.node(op, x[0], **attributes), (*x[1][:2], *counts))

    def concat(self, x):
        axis = int(self.rng.integers(len(x[1])))
        shape = tuple(size * (1 + (n == axis)) for n, size in enumerate(x[1]))
        return self.quantized(self.node("Concat", x[0], self.residual(x)[0], axis=axis), shape)

    def pad(self, x):
        pads = self.rng.integers(0, 3, (2, len(x[1]))) * (np.arange(len(x[1])) >= self.pick(1, 2))
        return self.node("Pad", x[0], pads.ravel()), tuple((x[1] + pads.sum(0)).tolist()), x[2]

    def gate(self, x):
        """As in squeeze and excitation: a factor for each channel."""
        pooled = self.quantized(self.node(self.pick("GlobalAveragePool", "GlobalMaxPool"), x[0]), ())
        return self.quantized(self.node("Mul", x[0], pooled[0]), x[1])

    def attention(self, x):
        n, channels, *sizes = x[1]
        flat = self.node("Reshape", x[0], np.array([n, channels, -1]))
        scores = self.node("MatMul", flat, self.node("Transpose", flat, perm=[0, 2, 1]))
        scores = self.quantized(self.node("Mul", self.quantized(scores, ())[0], np.float32(0.125)), ())
        return self.quantized(self.node("MatMul", scores[0], flat), (n, channels, int(np.prod(sizes))))

    def finish(self, *results):
        model, feeds = super().finish(results[0])
        others = {name: shape for name, shape, _ in results if name != results[0][0]}
        model.graph.output.extend(helper.make_tensor_value_info(name, 1, shape) for name, shape in others.items())
        return model, feeds


def window_network(seed):
    rng = np.random.default_rng([seed, 2])
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    sizes = rng.integers(1 if seed % 5 == 0 else 4, {1: 50, 2: 16, 3: 6}[rank], rank).tolist()
    net = WindowNetwork(seed, (int(rng.choice([1, 1, 1, 2, 3])), int(rng.choice([1, 3, 6, 16, 36])), *sizes))
    layers = [net.conv(net.input)]
    for _ in range(3):
        layer = net.pick(net.conv, net.conv, net.conv, net.residual, net.pool, net.concat, net.pad, net.gate)
        layers.append(layer(layers[-1]))
    last = net.pick(net.classifier, net.attention, net.conv, net.pool)(layers[-1])
    return net.finish(last, *[net.pick(*layers)] * net.pick(0, 0, 1))


def tall_network(seed):
    """One image with many lines, which can be cut into strips."""
    net = WindowNetwork(seed, (1, 4, 24 + seed % 13, 5))
    x = net.conv(net.input)
    for _ in range(3):
        x = net.pick(net.conv, net.residual, net.residual, net.pool)(x)
    return net.finish(x)
