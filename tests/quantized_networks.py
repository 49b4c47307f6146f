"""Small ONNX networks in QDQ form, with seeded weights, scales and zero points."""

import numpy as np
from onnx import helper, numpy_helper


class Network:
    """Layers in QDQ form. Each method takes and returns a real tensor: its name, its shape and its scale."""

    def __init__(self, seed, shape):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []
        self.dtype = self.pick("int8", "uint8")
        self.feeds = {"x": self.rng.standard_normal(shape, np.float32)}
        self.input = self.quantized("x", shape)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def quantized(self, name, shape):
        scale = np.float32(self.rng.uniform(0.02, 0.04))
        zero = np.array(self.rng.integers(-60, 60) + 128 * (self.dtype == "uint8"), self.dtype)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", name, scale, zero), scale, zero), shape, scale

    def activated(self, name, shape):
        match self.pick("none", "relu", "clip"):
            case "relu":
                name = self.node("Relu", name)
            case "clip":
                name = self.node("Clip", name, np.float32(-0.7), np.float32(1.3))
        return self.quantized(name, shape)

    def weights(self, x, shape, axis):
        """And a bias for them."""
        count, dtype = shape[axis], self.pick("int8", "int8", "uint8")
        size = self.pick((), (count,))
        scale = np.asarray(self.rng.uniform(0.5, 1, size) / 60 / np.sqrt(np.prod(shape) / count), np.float32)
        zero = np.asarray(self.rng.integers(100, 156, size) if dtype == "uint8" else np.zeros(size), dtype)
        data = self.rng.integers(0, 256, shape).astype(dtype)
        if self.pick(False, False, True):  # As training frameworks export them.
            real = self.rng.standard_normal(shape, np.float32) * 50 * scale.mean()
            data = self.node("QuantizeLinear", real, scale, zero, axis=axis)
        bias = self.rng.integers(-3000, 3000, count, np.int32)
        weights = self.node("DequantizeLinear", data, scale, zero, axis=axis)
        return weights, self.node("DequantizeLinear", bias, scale * x[2], axis=0)

    def conv(self, x):
        n, channels, height, width = x[1]
        groups = self.pick(1, 1, 1, channels, 2 - channels % 2)
        filters = groups * self.pick(1, 1, 2) if groups > 2 else groups * self.pick(3, 8, 16, 21, 40)
        size, stride = self.pick(1, 1, 3, 5), self.pick(1, 1, 2)
        operands = self.weights(x, (filters, channels // groups, size, size), 0)[: self.pick(1, 2, 2)]
        y = self.node("Conv", x[0], *operands, group=groups, strides=[stride] * 2, pads=[size // 2] * 4)
        return self.activated(y, (n, filters, -(-height // stride), -(-width // stride)))

    def residual(self, x):
        y = self.activated(self.node("Conv", x[0], *self.weights(x, (x[1][1], x[1][1], 1, 1), 0)), x[1])
        return self.activated(self.node(self.pick("Add", "Sub"), x[0], y[0]), x[1])

    def pool(self, x):
        op = self.pick("MaxPool", "AveragePool")
        options = {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
        return self.quantized(self.node(op, x[0], kernel_shape=[3, 3], pads=[1] * 4, **options), x[1])

    def concat(self, x):
        n, channels, *rest = x[1]
        return self.quantized(self.node("Concat", x[0], self.residual(x)[0], axis=1), (n, 2 * channels, *rest))

    def pad(self, x):
        n, channels, height, width = x[1]
        return self.node("Pad", x[0], np.array([0, 0, 1, 0, 0, 0, 0, 2])), (n, channels, height + 1, width + 2), x[2]

    def classifier(self, x):
        n, channels, *_ = x[1]
        pooled = self.quantized(self.node("GlobalAveragePool", x[0]), ())
        flat = self.node("Flatten", pooled[0])
        return self.activated(self.node("Gemm", flat, *self.weights(pooled, (19, channels), 0), transB=1), (n, 19))

    def attention(self, x):
        n, channels, height, width = x[1]
        rows = self.node("Transpose", self.node("Reshape", x[0], np.array([n, channels, -1])), perm=[0, 2, 1])
        weights, bias = self.weights(x, (channels, 12), 1)
        keys = self.quantized(self.node("Add", bias, self.node("MatMul", rows, weights)), ())[0]
        scores = self.node("MatMul", keys, self.node("Transpose", keys, perm=[0, 2, 1]))
        return self.quantized(scores, (n, height * width, height * width))

    def finish(self, y):
        ports = [[helper.make_tensor_value_info(name, 1, shape)] for name, shape, *_ in (("x", self.input[1]), y)]
        graph = helper.make_graph(self.nodes, "network", *ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), self.feeds


def random_network(seed):
    rng = np.random.default_rng([seed, 1])
    net = Network(seed, (int(rng.choice([1, 1, 2])), int(rng.choice([1, 3, 4, 16])), *rng.integers(4, 15, 2).tolist()))
    x = net.conv(net.input)
    for _ in range(3):
        x = net.pick(net.conv, net.conv, net.residual, net.pool, net.concat, net.pad)(x)
    return net.finish(net.pick(net.classifier, net.attention)(x))
