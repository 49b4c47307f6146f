"""Small ONNX models of each family of operators, with the neighbours that usually fuse with them, at drawn sizes.

A family is a function of a `Draw`, which builds the model and returns a few words on it.
"""

import math

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


class Draw:
    """Draws sizes, and builds a model. Each attribute that starts with a capital adds that operator."""

    def __init__(self, rng, large):
        self.rng, self.large = rng, large
        self.nodes, self.weights, self.feeds = [], [], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, small, large):
        """Within a factor of 1.5 of one of the two, and most likely no multiple of anything."""
        return max(round((large if self.large else small) * 1.5 ** self.rng.uniform(-1, 1)), 1)

    def channels(self, small, large):
        step = self.pick(1, 4, 8, 8, 16)
        return max(round(self.size(small, large) / step), 1) * step

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def feed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def input(self, *shape):
        return self.feed(self.floats(*shape))

    def weight(self, *shape, fan_in=1):
        return self.floats(*shape) / np.float32(math.sqrt(fan_in))

    def __getattr__(self, op):
        def add(*operands, results=1, **attributes):
            outputs = [f"v{len(self.nodes)}_{n}" for n in range(results)]
            self.nodes.append(helper.make_node(op, list(map(self._name, operands)), outputs, **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.weights.append(numpy_helper.from_array(array, name := f"w{len(self.weights)}"))
        return name

    def conv(self, x, channels, filters, taps=1, *, rank=2, groups=1, stride=1, dilation=1):
        depth = channels // groups
        weights = self.weight(filters, depth, *[taps] * rank, fan_in=depth * taps**rank)
        window = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [taps // 2 * dilation] * 2 * rank}
        return self.Conv(x, weights, self.weight(filters), group=groups, **window)

    def linear(self, x, depth, width):
        return self.Add(self.MatMul(x, self.weight(depth, width, fan_in=depth)), self.weight(width))

    def model(self):
        """Its outputs are those of the last operator."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def shown(*shape):
    return "x".join(map(str, shape))


def inside_a_network(d, side, channels, middle, after=None):
    """Between two thin convolutions, so that the engines choose the layouts as they would in a model."""
    x = middle(d.Relu(d.conv(d.input(1, 8, side, side), 8, channels)))
    d.conv(d.Relu(x), after or channels, 8)


# Convolutions.


@family
def conv(d, channels=None):
    side, taps, stride = d.size(14, 44), d.pick(1, 3, 3, 3, 5), d.pick(1, 1, 2)
    drawn, filters = d.channels(48, 100), d.channels(48, 100)
    channels, filters = channels or drawn, channels or filters
    inside_a_network(d, side, channels, lambda x: d.conv(x, channels, filters, taps, stride=stride), filters)
    return f"{side}x{side}, {channels} to {filters}, {taps} taps, stride {stride}"


@family
def conv_alone(d):
    batch, side, taps, dilation = d.pick(1, 1, 3), d.size(16, 48), d.pick(1, 3, 3, 7), d.pick(1, 1, 2)
    channels, filters = d.pick(1, 3, d.channels(24, 48), d.channels(24, 48)), d.pick(3, *[d.channels(24, 48)] * 3)
    d.Relu(d.conv(d.input(batch, channels, side, side), channels, filters, taps, dilation=dilation))
    return f"{shown(batch, channels, side, side)} to {filters}, {taps} taps, dilation {dilation}"


@family
def grouped_conv(d, width=None):
    side, drawn, groups, stride = d.size(14, 30), d.pick(2, 4, 8, 12, 24, 24, 40, 56), d.size(4, 9), d.pick(1, 1, 2)
    channels = groups * (width or drawn)
    inside_a_network(d, side, channels, lambda x: d.conv(x, channels, channels, 3, groups=groups, stride=stride))
    return f"{side}x{side}, {groups} groups of {width or drawn}, stride {stride}"


@family
def depthwise(d, channels=None):
    side, drawn, taps, stride = d.size(16, 52), d.channels(80, 140), d.pick(3, 3, 5, 7), d.pick(1, 1, 2)
    channels = channels or drawn
    inside_a_network(d, side, channels, lambda x: d.conv(x, channels, channels, taps, groups=channels, stride=stride))
    return f"{side}x{side}, {channels} channels, {taps} taps, stride {stride}"


@family
def conv_1d(d):
    length, channels, filters = d.size(200, 2000), d.channels(40, 96), d.channels(40, 96)
    taps, dilation, groups = d.pick(1, 3, 7, 11), d.pick(1, 1, 3), d.pick(1, 1, 1, channels)
    filters = channels if groups > 1 else filters
    x = d.LeakyRelu(d.input(1, channels, length))
    d.conv(x, channels, filters, taps, rank=1, dilation=dilation, groups=groups)
    return f"{channels}x{length} to {filters}, {taps} taps, dilation {dilation}, {groups} groups"


@family
def conv_3d(d):
    side, channels, filters = d.size(8, 16), d.channels(12, 24), d.channels(16, 32)
    d.Relu(d.conv(d.input(1, channels, side, side, side), channels, filters, 3, rank=3))
    return f"{shown(channels, side, side, side)} to {filters}"


@family
def conv_transpose(d):
    rank, channels, filters = d.pick(1, 2), d.channels(48, 96), d.pick(3, *[d.channels(24, 48)] * 3)
    side, stride = (d.size(200, 900), d.pick(2, 4, 8)) if rank == 1 else (d.size(12, 32), 2)
    taps = stride * d.pick(1, 2)
    weights = d.weight(channels, filters, *[taps] * rank, fan_in=channels)
    x = d.input(1, channels, *[side] * rank)
    d.ConvTranspose(x, weights, d.weight(filters), strides=[stride] * rank, pads=[(taps - stride) // 2] * 2 * rank)
    return f"{shown(channels, *[side] * rank)} to {filters}, {taps} taps, stride {stride}"


# Products.


@family
def linear(d):
    rows, depth, width = d.pick(d.size(6, 20), d.size(50, 400)), d.channels(200, 600), d.channels(200, 900)
    d.pick(d.Gelu, d.Relu, d.Tanh)(d.linear(d.input(rows, depth), depth, width))
    return shown(rows, depth, width)


@family
def matmul(d):
    batch, m, k, n = d.pick(1, 1, d.size(4, 12)), d.size(40, 200), d.size(60, 200), d.size(40, 200)
    turned = d.pick("", "", "left", "right")
    a = d.Transpose(d.input(batch, k, m), perm=[0, 2, 1]) if turned == "left" else d.input(batch, m, k)
    b = d.Transpose(d.input(batch, n, k), perm=[0, 2, 1]) if turned == "right" else d.input(batch, k, n)
    d.MatMul(a, b)
    return f"{shown(batch, m, k, n)}{f', {turned} transposed' * bool(turned)}"


@family
def matrix_vector(d):
    rows, depth, way = d.size(500, 2000), d.size(500, 2000), d.pick("M v", "v M", "v W", "W v")
    matrix = d.input(rows, depth) if "M" in way else d.weight(rows, depth)
    d.MatMul(*((matrix, d.input(depth)) if way[-1] == "v" else (d.input(rows), matrix)))
    return f"{way}, {shown(rows, depth)}"


@family
def long_sum(d):
    m, k, n = d.size(2, 5), d.size(20_000, 150_000), d.size(2, 8)
    d.MatMul(d.input(m, k), d.pick(d.input, d.weight)(k, n))
    return shown(m, k, n)


@family
def attention(d, depth=None):
    batch, heads, length, mask = d.pick(1, 1, 2), d.pick(2, 4, 6, 12), d.size(64, 400), d.pick("", "causal", "padding")
    depth = [d.pick(16, 24, 26, 32, 36, 40, 48, 64, 72, 80), depth][bool(depth)]

    def by_heads(order):
        return d.Transpose(d.Reshape(d.input(batch, length, heads * depth), [batch, length, heads, depth]), perm=order)

    scores = d.Mul(d.MatMul(by_heads([0, 2, 1, 3]), by_heads([0, 2, 3, 1])), depth**-0.5)
    if mask == "causal":
        scores = d.Where(np.tri(length, dtype=bool), scores, -math.inf)
    elif mask:
        scores = d.Add(scores, d.input(batch, 1, 1, length))
    mixed = d.MatMul(d.Softmax(scores), by_heads([0, 2, 1, 3]))
    d.Reshape(d.Transpose(mixed, perm=[0, 2, 1, 3]), [batch, length, heads * depth])
    return f"{shown(batch, heads, length, depth)} {mask}"


@family
def recurrent(d):
    (op, gates), steps, batch = d.pick(("LSTM", 4), ("GRU", 3)), d.size(10, 40), d.pick(1, 1, 5)
    depth, size = d.channels(40, 120), d.channels(64, 200)
    weights = [d.weight(1, gates * size, n, fan_in=n) for n in (depth, size)]
    getattr(d, op)(d.input(steps, batch, depth), *weights, d.weight(1, 2 * gates * size), hidden_size=size)
    return f"{op}, {shown(steps, batch, depth)} to {size}"


# Norms and reductions.


@family
def layer_norm(d):
    rows, width = d.size(60, 1200), d.pick(d.channels(24, 48), d.channels(300, 700))
    d.LayerNormalization(d.Add(d.input(rows, width), d.input(rows, width)), d.weight(width), d.weight(width))
    return shown(rows, width)


@family
def image_norm(d):
    side, groups, kind = d.size(20, 56), d.pick(4, 8, 32), d.pick("group", "instance", "channels")
    channels = groups * max(d.size(48, 100) // groups, 1)
    scales = d.weight(channels), d.weight(channels)

    def norm(x):
        if kind == "group":
            return d.GroupNormalization(x, *scales, num_groups=groups)
        if kind == "instance":
            return d.InstanceNormalization(x, *scales)
        return d.Transpose(d.LayerNormalization(d.Transpose(x, perm=[0, 2, 3, 1]), *scales), perm=[0, 3, 1, 2])

    inside_a_network(d, side, channels, norm)
    return f"{kind}, {shown(channels, side, side)}{f', {groups} groups' * (kind == 'group')}"


@family
def softmax(d):
    total = d.size(40_000, 600_000)
    length = d.pick(total, d.size(10, 20), d.size(200, 1000), d.size(200, 1000))
    inner, op = d.pick(1, 1, d.size(30, 100)) if length < total else 1, d.pick("Softmax", "Softmax", "LogSoftmax")
    shape = max(total // length // inner, 1), length, inner
    getattr(d, op)(d.input(*shape), axis=1)
    return f"{op}, axis 1 of {shown(*shape)}"


@family
def reduction(d):
    shape = list(d.rng.permutation([d.size(3, 5), d.size(40, 200), d.size(600, 1500)]).tolist())
    op = d.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ArgMax", "CumSum")
    axes = d.pick([0], [1], [2], *[[0, 1], [1, 2], [0, 2], [0, 1, 2]] * op.startswith("Reduce"))
    x = d.input(*shape)
    d.ArgMax(x, axis=axes[0]) if op == "ArgMax" else getattr(d, op)(x, axes[0] if op == "CumSum" else axes)
    return f"{op}, axes {axes} of {shown(*shape)}"


@family
def pool(d):
    side, channels, op = d.size(20, 56), d.channels(64, 128), d.pick("MaxPool", "MaxPool", "AveragePool")
    (taps, stride), alone = d.pick((2, 2), (3, 2), (3, 1), (5, 1), (9, 1), (13, 1)), d.pick(False, True)

    def pooled(x):
        return getattr(d, op)(x, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=[(taps - 1) // 2] * 4)

    pooled(d.input(1, channels, side, side)) if alone else inside_a_network(d, side, channels, pooled)
    return f"{op}, {shown(channels, side, side)}, {taps} taps, stride {stride}{', alone' * alone}"


@family
def squeeze_excite(d):
    side, channels = d.size(14, 40), d.channels(100, 200)

    def gated(x):
        return d.Mul(x, d.Sigmoid(d.conv(d.Relu(d.conv(d.GlobalAveragePool(x), channels, 12)), 12, channels)))

    inside_a_network(d, side, channels, gated)
    return shown(channels, side, side)


# One element at a time.


@family
def function(d):
    names = "Exp Log Sqrt Sin Cos Tan Atan Tanh Erf Sigmoid Softplus Mish Elu HardSwish Pow Pow Mod Asin Sinh Round"
    op, count = d.pick(*names.split()), d.size(30_000, 700_000)
    x = d.feed(d.rng.random(count, np.float32) + np.float32(1e-3) * (op != "Asin"))
    second = [d.pick(lambda: d.input(count), lambda: 1.7)()] if op == "Pow" else [0.3] * (op == "Mod")
    getattr(d, op)(x, *second, **{"fmod": 1} if op == "Mod" else {})
    return f"{op}, {count}"


@family
def broadcast(d):
    shape = list(d.rng.permutation([d.size(3, 5), d.size(40, 150), d.size(500, 1200)]).tolist())
    other, op = [d.pick(1, size) for size in shape], d.pick("Add", "Mul", "Div", "Max", "Less")
    getattr(d, op)(d.input(*shape), d.input(*other))
    return f"{op}, {shown(*shape)} and {shown(*other)}"


# Moving elements.


@family
def transpose(d):
    shape, order = d.pick(
        ([d.size(300, 1100), d.size(300, 1100)], [1, 0]),
        ([d.size(2, 4), d.channels(64, 128), d.size(24, 50), d.size(24, 50)], d.pick([0, 2, 3, 1], [0, 3, 1, 2])),
        ([1, d.size(200, 500), d.size(200, 500), 3], [0, 3, 1, 2]),
        ([1, 3, d.size(200, 500), d.size(200, 500)], [0, 2, 3, 1]),
        ([2, d.size(100, 400), 12, d.channels(40, 64)], d.pick([0, 2, 1, 3], [0, 2, 3, 1])),
    )
    d.Transpose(d.input(*shape), perm=order)
    return f"{shown(*shape)} to {order}"


@family
def movement(d):
    channels, side = 4 * d.size(6, 14), 2 * d.size(24, 56)
    x, op = d.input(1, channels, side, side), d.pick("Concat", "Pad", "Slice", "DepthToSpace", "SpaceToDepth", "Tile")
    if op == "Concat":
        d.Concat(x, d.input(1, channels, side, side), axis=(detail := d.pick(1, 2, 3)))
    elif op == "Pad":
        d.Pad(x, [0, 0, 2, 2] * 2, mode=(detail := d.pick("constant", "reflect", "edge")))
    elif op == "Slice":
        d.Slice(x, [1, 1], [side, side], [2, 3], [detail := d.pick(1, 2)] * 2)
    elif op == "Tile":
        d.Tile(x, detail := d.pick([1, 2, 1, 1], [1, 1, 1, 2]))
    else:
        getattr(d, op)(x, blocksize=(detail := 2))
    return f"{op} {detail}, {shown(channels, side, side)}"


@family
def resize(d):
    side, channels, scale = d.size(12, 28), d.channels(32, 80), d.pick(2, 2, 4, 1.5)
    mode, alone = d.pick("nearest", "linear", "linear", "cubic"), d.pick(False, True)
    larger = int(side * scale)

    def resized(x):
        return d.Resize(x, "", "", [1, channels, larger, larger], mode=mode)

    def joined(x):
        return d.Concat(resized(x), d.conv(d.input(1, 8, larger, larger), 8, channels), axis=1)

    resized(d.input(1, channels, side, side)) if alone else inside_a_network(d, side, channels, joined, 2 * channels)
    return f"{mode}, {shown(channels, side, side)} to {larger}{', alone' if alone else ', into a concatenation'}"


@family
def gather(d):
    rows, width, count = d.size(2000, 20_000), d.channels(64, 300), d.size(500, 3000)
    op = d.pick("Gather rows", "Gather columns", "GatherElements", "GatherND", "ScatterND", "ScatterElements")
    shape = (count, width) if "Elements" in op else (width, rows) if "columns" in op else (rows, width)
    x, picks = d.input(*shape), d.rng.permutation(max(rows, count))[:count] % rows
    if "Elements" in op:
        operands = [x, d.feed(d.rng.permuted(np.tile(np.arange(width), (count, 1)), axis=1))]
        getattr(d, op)(*operands, *[d.input(*shape) for _ in range("Scatter" in op)], axis=1)
    elif "ND" in op:
        picks = np.unique(picks)
        getattr(d, op)(x, d.feed(picks[:, None]), *[d.input(len(picks), width) for _ in range("Scatter" in op)])
    else:
        d.Gather(x, d.feed(picks), axis=int("columns" in op))
    return f"{op}, {count} of {shown(*shape)}"


@family
def sampling(d):
    side, channels, op = d.size(24, 56), d.channels(24, 64), d.pick("GridSample", "RoiAlign")
    x = d.input(1, channels, side, side)
    if op == "GridSample":
        grid = d.rng.uniform(-1.1, 1.1, (1, side, side, 2)).astype(np.float32)
        d.GridSample(x, d.feed(grid), mode=(detail := d.pick("linear", "linear", "nearest")))
    else:
        corners = np.sort(d.rng.uniform(0, side, (count := d.size(20, 100), 2, 2)), axis=1).astype(np.float32)
        boxes = d.feed(corners.reshape(count, 4)), d.feed(np.zeros(count, np.int64))
        d.RoiAlign(x, *boxes, output_height=7, output_width=7, sampling_ratio=(detail := d.pick(0, 2)))
    return f"{op} {detail}, {shown(channels, side, side)}"


@family
def top_k(d):
    rows, length = d.pick((1, d.size(30_000, 200_000)), (d.size(30, 200), d.size(600, 1500)), (d.size(800, 5000), 64))
    d.TopK(d.input(rows, length), [count := d.pick(1, 5, 50, min(300, length))], results=2)
    return f"{count} of {shown(rows, length)}"


@family
def suppression(d):
    count, classes, limit = d.size(1000, 8000), d.pick(1, 4), d.pick(20, 100)
    boxes = np.concatenate([d.rng.uniform(0, 600, (1, count, 2)), d.rng.uniform(20, 150, (1, count, 2))], axis=2)
    scores = d.feed(d.rng.random((1, classes, count), np.float32) ** 4)
    d.NonMaxSuppression(d.feed(boxes.astype(np.float32)), scores, [limit], 0.5, 0.05, center_point_box=1)
    return f"{limit} of {count}, {classes} classes"
