"""Quantised operators equal LiteRT's reference kernels. Scales that are powers of two make ties common."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.tflite_models import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Net, check, options


class QuantizedNet(Net):
    def __init__(self, dtype, ties, seed):
        super().__init__(seed)
        self.dtype, self.ties, self.middle = dtype, ties, 128 * (dtype == "uint8")
        self.batch = 2 if seed == 0 else 2000

    def scale(self, near, shape=()):
        spread = self.rng.uniform(-1, 1, shape)
        return np.float32(2 ** np.round(np.log2(near) + spread) if self.ties else near * 2**spread)

    def grid(self, near):
        return self.scale(near), self.middle + int(self.rng.integers(-30, 30))

    def bytes_in(self, shape, near=0.05):
        return self.input(shape, self.dtype, self.grid(near))

    def layer(self, x, shape, axis, per_channel=True):
        """Small weights and a bias, so that the result is scaled by little, and its rounding shows."""
        per_channel &= self.dtype == "int8"
        scales, zero = self.scale(0.02, shape[axis] if per_channel else ()), 125 * (self.dtype == "uint8")
        weights = (self.rng.integers(-3, 4, shape) + zero).astype(self.dtype)
        bias = self.weights(shape[axis : axis + 1], "int32", (self[x].quantization.scale[0] * scales, 0))
        return [self.constant(weights, (scales, zero, axis)), bias]


CASES = [("int8", True, 0), ("uint8", False, 0)]
SWEEP = [("int8", False, 0), *[(dtype, seed == 1, seed) for dtype in ("int8", "uint8") for seed in range(1, 5)]]


@pytest.fixture(params=[*CASES, *[pytest.param(each, marks=pytest.mark.full) for each in SWEEP]], ids=str)
def net(request):
    return QuantizedNet(*request.param)


def test_convolutions(net, tmp_path):
    x = net.bytes_in((net.batch, 7, 6, 4))
    dense = options("Conv2D", padding=SAME, strideH=2, strideW=1, dilationWFactor=2, fusedActivationFunction=RELU)
    net.op("CONV_2D", [x, *net.layer(x, (8, 3, 2, 4), 0)], dense, q=net.grid(0.01))
    grouped = options("Conv2D", padding=VALID, strideH=1, strideW=1)
    net.op("CONV_2D", [x, *net.layer(x, (6, 1, 2, 2), 0, per_channel=False)], grouped, q=net.grid(0.005))
    depthwise = options(
        "DepthwiseConv2D", strideH=1, strideW=2, depthMultiplier=2, fusedActivationFunction=RELU_N1_TO_1
    )
    net.op("DEPTHWISE_CONV_2D", [x, *net.layer(x, (1, 3, 3, 8), 3)], depthwise, q=net.grid(0.01))
    check(net, tmp_path)


def test_transposed_convolution(net, tmp_path):
    x = net.bytes_in((net.batch, 4, 5, 3))
    weights, bias = net.layer(x, (4, 3, 2, 3), 0)
    settings = options("TransposeConv", padding=SAME, strideH=2, strideW=2, fusedActivationFunction=RELU)
    net.op("TRANSPOSE_CONV", [[net.batch, 8, 10, 4], weights, x, bias], settings, dtype=net.dtype, q=net.grid(0.005))
    check(net, tmp_path)


def test_matrix_products(net, tmp_path):
    x = net.bytes_in((net.batch, 24, 8))
    net.op(
        "FULLY_CONNECTED",
        [x, *net.layer(x, (16, 8), 0)],
        options("FullyConnected", keepNumDims=True),
        q=net.grid(0.005),
    )
    net.op("FULLY_CONNECTED", [x, *net.layer(x, (24, 4), 0, False)], options("FullyConnected"), q=net.grid(0.005))
    if net.dtype == "int8":
        y = net.input(net.rng.integers(-1, 6, (1, 24, 8)).astype(np.int8), q=(net.scale(0.02), 2))
        net.op("BATCH_MATMUL", [x, y], options("BatchMatMul", adjY=True), q=net.grid(0.005))
        net.op("BATCH_MATMUL", [x, y], options("BatchMatMul", adjX=True), q=net.grid(0.01))
    check(net, tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_scales_are_multiplied_in_the_same_precision(tmp_path, dtype):
    """In float32 these scales give exactly 1/2, and in float64 a little less, so every other result is at stake."""
    net, first, second = Net(), np.float32(0.04), np.float32(12.5)
    assert first * second == 0.5 > float(first) * float(second)
    zero = 128 * (dtype == "uint8")
    x, result = net.input((1, 8, 8, 1), dtype, (first, zero)), {"dtype": dtype, "q": (1, zero)}
    one, steps = net.constant(np.full((1, 1, 1, 1), zero + 1, dtype), (second, zero)), {"strideH": 1, "strideW": 1}
    matrix, bias = net.constant(np.full((1, 1), zero + 1, dtype), (second, zero)), net.constant([0], (0.5, 0))
    net.op("CONV_2D", [x, one, bias], options("Conv2D", **steps), **result)
    net.op("DEPTHWISE_CONV_2D", [x, one, bias], options("DepthwiseConv2D", depthMultiplier=1, **steps), **result)
    net.op("TRANSPOSE_CONV", [[1, 8, 8, 1], one, x], options("TransposeConv", **steps), **result)
    net.op("FULLY_CONNECTED", [x, matrix, bias], options("FullyConnected"), **result)
    net.op("MUL", [x, one], options("Mul"), **result)
    net.op("PRELU", [x, one], **result)
    net.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=second), **result)
    if dtype == "int8":
        net.op("BATCH_MATMUL", [x, matrix], options("BatchMatMul"), **result)
    check(net, tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_scales_are_divided_in_the_same_precision(tmp_path, dtype):
    """In float32 the quotient is exactly 3/2, and the limit of RELU6 exactly 7.5 steps; in float64 both are less."""
    net, first, second, third = Net(), np.float32(0.15), np.float32(0.1), np.float32(0.8)
    while not (first / second == 1.5 > float(first) / float(second)):
        second = np.nextafter(second, 1)
        first = second * np.float32(1.5)
    assert np.float32(6) / third == 7.5 > 6 / float(third)
    zero = 128 * (dtype == "uint8")
    x = net.input(np.arange(256, dtype=np.uint8).view(dtype).reshape(256, 1), q=(first, zero))
    for name in ("RELU", "QUANTIZE", "ABS")[: 2 + (dtype == "int8")]:
        net.op(name, [x], q=(second, zero))
    for name in ("SUM", "MEAN"):
        net.op(name, [x, [1]], options("Reducer"), q=(second, zero))
    net.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=1), q=(second, zero))
    net.op("PRELU", [x, x], q=(second, zero))
    nothing = net.constant(np.full(1, zero, dtype), (first, zero))
    net.op("ADD", [x, nothing], options("Add"), q=(second, zero))
    net.op("CONCATENATION", [x, x], options("Concatenation"), q=(second if zero else first, zero))
    net.op("RELU6", [x], q=(third, zero))
    net.op("ADD", [x, nothing], options("Add", fusedActivationFunction=RELU6), q=(third, zero))
    check(net, tmp_path)


def every_pair(net):
    values = np.arange(256, dtype=np.uint8).view(net.dtype)
    return [net.input(values.reshape(shape), q=net.grid(0.05)) for shape in ((256, 1), (1, 256))]


def test_arithmetic_on_every_pair(net, tmp_path):
    x, y = every_pair(net)
    net.op("ADD", [x, y], options("Add", fusedActivationFunction=RELU6), q=net.grid(0.1))
    net.op("SUB", [x, y], options("Sub"), q=net.grid(0.1))
    net.op("MUL", [x, y], options("Mul"), q=net.grid(0.1))
    net.op("PRELU", [net.bytes_in((200, 256)), y], q=net.grid(0.1))
    for name in ("LESS", "EQUAL", "GREATER_EQUAL"):
        net.op(name, [x, y], dtype="bool")
    if net.dtype == "int8":
        net.op("SQUARED_DIFFERENCE", [x, y], q=net.grid(0.5))
    check(net, tmp_path)


def test_activations_on_every_byte(net, tmp_path):
    x, _ = every_pair(net)
    for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU"):
        net.op(name, [x], q=net.grid(0.05))
    net.op("RELU6", [x])
    net.op("GELU", [x], options("Gelu", approximate=True), q=net.grid(0.05))
    net.op("LOGISTIC", [x], q=(1 / 256, net.middle - 128))
    net.op("TANH", [x], q=(1 / 128, net.middle))
    for alpha in (0.25, -0.3):
        net.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=alpha), q=net.grid(0.1))
    for near in (0.003, 0.6):
        net.op("HARD_SWISH", [net.bytes_in((1000,), near)], q=net.grid(near))
    if net.dtype == "int8":
        for name in ("ABS", "ELU", "EXP"):
            net.op(name, [x], q=net.grid(0.1))
        positive = net.input(np.arange(-127, 128).astype(np.int8), q=(net.scale(0.05), -128))
        for name in ("LOG", "SQRT"):
            net.op(name, [positive], q=net.grid(0.03))
    check(net, tmp_path)


def test_softmax(net, tmp_path):
    for depth, near, beta in ((2, 0.02, 1), (10, 0.2, 0.7), (300, 0.05, 1)):
        x = net.bytes_in((10 * net.batch, depth), near)
        net.op("SOFTMAX", [x], options("Softmax", beta=beta), q=(1 / 256, net.middle - 128))
    check(net, tmp_path)


def test_pools_and_reductions(net, tmp_path):
    x = net.bytes_in((net.batch, 7, 6, 8))
    window = {"strideH": 2, "strideW": 1, "filterHeight": 2, "filterWidth": 3}
    net.op("AVERAGE_POOL_2D", [x], options("Pool2D", padding=SAME, **window))
    net.op("MAX_POOL_2D", [x], options("Pool2D", padding=SAME, fusedActivationFunction=RELU_N1_TO_1, **window))
    net.op("MEAN", [x, [1, 2]], options("Reducer", keepDims=True), q=net.grid(0.01))
    net.op("MEAN", [x, [2]], options("Reducer"))
    net.op("MEAN", [x, [-1]], options("Reducer"), q=net.grid(0.03))
    net.op("SUM", [x, [1]], options("Reducer"), q=net.grid(0.2))
    net.op("SUM", [x, [2]], options("Reducer"))
    net.op("ARG_MAX", [x, 3], options("ArgMax", outputType=2), dtype="int32")
    check(net, tmp_path)


def test_changes_of_storage(net, tmp_path):
    x, _ = every_pair(net)
    grid = net.grid(0.05)
    halves = np.arange(-300, 300, dtype=np.float32) / 2 * grid[0]
    net.op("QUANTIZE", [net.input(halves)], dtype=net.dtype, q=grid)
    net.op("QUANTIZE", [x], q=net.grid(0.2))
    net.op("QUANTIZE", [x], dtype="uint8" if net.dtype == "int8" else "int8", q=(net[x].quantization.scale, 100))
    net.op("DEQUANTIZE", [x], dtype="float32")
    wide = net.op("QUANTIZE", [net.input((100,))], dtype="int16", q=(net.scale(0.001), 0))
    net.op("QUANTIZE", [wide], dtype="int8", q=(net.scale(0.02), 3))
    check(net, tmp_path, tolerance=0)


def test_movement_pads_with_the_zero_point(net, tmp_path):
    x = net.bytes_in((2, 3, 4, 2))
    net.op("PAD", [x, [[0, 0], [1, 2], [0, 1], [0, 0]]])
    net.op("SPACE_TO_BATCH_ND", [x, [2, 2], [[1, 0], [0, 2]]])
    net.op("CONCATENATION", [x, net.bytes_in((2, 3, 4, 30)) if net.middle else x], options("Concatenation", axis=-1))
    check(net, tmp_path)


def test_bilinear_resizing(net, tmp_path):
    x = net.bytes_in((1, 5, 7, 4))
    for size, flags in (([10, 9], {}), ([13, 4], {"alignCorners": True}), ([11, 14], {"halfPixelCenters": True})):
        net.op("RESIZE_BILINEAR", [x, size], options("ResizeBilinear", **flags))
    check(net, tmp_path, steps=int(net.dtype == "uint8"))


def test_what_goes_through_float_is_within_a_step(net, tmp_path):
    """The scales keep clear of the two places where LiteRT itself is further from the real result."""
    x = net.bytes_in((net.batch, 50, 10), 0.03)
    net.op("L2_NORMALIZATION", [x], options("L2Norm"), q=(1 / 128, net.middle))
    net.op("LOG_SOFTMAX", [x], q=(1 / 16, net.middle + 127))
    divisor = net.input(
        (net.rng.integers(-100, 128, (50, 10)) + net.middle).astype(net.dtype), q=(0.01, net.middle - 128)
    )
    net.op("DIV", [net.bytes_in((50, 10), 0.2), divisor], options("Div"), q=net.grid(0.05))
    if net.dtype == "int8":
        net.op("RSQRT", [divisor], q=(net.scale(0.01), -128))
    check(net, tmp_path, steps=1)


def test_weights_of_four_bits(tmp_path):
    net = Net()
    x, weights = net.input((3, 6), "int8", (0.05, 3)), net.weights((5, 3), "int8", (0.1, 0))
    net[weights].shape, net[weights].type = [5, 6], 17
    net.op("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), q=(0.1, -2))
    check(net, tmp_path)


@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.full)])
def test_dynamic_range_convolutions(tmp_path, batch):
    net = Net()
    x, scales = net.input(net.random((batch, 5, 6, 4)) + 1), np.linspace(0.01, 0.02, 8)
    steps, bias = {"strideH": 2, "strideW": 1}, net.weights((8,))
    for q in ((0.01, 0), (scales, 0, 0)):
        settings = options("Conv2D", fusedActivationFunction=RELU, **steps)
        net.op("CONV_2D", [x, net.weights((8, 3, 3, 4), "int8", q), bias], settings)
    filters = net.weights((1, 3, 3, 8), "int8", (scales, 0, 3))
    net.op("DEPTHWISE_CONV_2D", [x, filters, bias], options("DepthwiseConv2D", depthMultiplier=2, **steps))
    inputs = [[batch, 10, 6, 8], net.weights((8, 3, 3, 4), "int8", (scales, 0, 0)), x, bias]
    net.op("TRANSPOSE_CONV", inputs, options("TransposeConv", **steps), dtype="float32")
    check(net, tmp_path)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_range_matrices(tmp_path, asymmetric):
    net = Net()
    x, scales = net.input(net.random((2, 3, 16)) * np.float32([[0], [1], [9]])), np.linspace(0.01, 0.02, 8)
    for q in ((0.01, 0), (scales, 0, 0)):
        settings = options("FullyConnected", asymmetricQuantizeInputs=asymmetric)
        net.op("FULLY_CONNECTED", [x, net.weights((8, 16), "int8", q), net.weights((8,))], settings)
    settings = options("BatchMatMul", asymmetricQuantizeInputs=asymmetric)
    net.op("BATCH_MATMUL", [x, net.weights((16, 5), "int8", (0.01, 0))], settings)
    table = net.weights((8, 4), "int8", (scales, 0, 0))
    net.op("EMBEDDING_LOOKUP", [net.input(np.int32([7, 0, 3])), table], dtype="float32")
    check(net, tmp_path)


def test_a_product_saturates_where_its_result_has_no_range(tmp_path):
    """LiteRT's shift overflows here, so the result is worked out on paper."""
    net = Net()
    x = net.input(np.uint8([128, 129, 127, 255]), q=(0.02, 128))
    net.op("MUL", [x, net.constant(np.uint8([1]), (0.004, 0))], options("Mul"), q=(3e-35, 100))
    assert tw.compile(net.save(tmp_path), log=False).run(net.feeds)[0].tolist() == [100, 255, 0, 255]
