"""Operators on int16 activations equal LiteRT's reference kernels."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.tflite_models import RELU, RELU6, VALID, Net, check, options

SCALE, STEPS = np.float32(1.1e-3), {"strideH": 1, "strideW": 2}


@pytest.fixture(params=[0, *[pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 3)]])
def net(request):
    return Net(request.param)


def grid(net, near):
    return near * net.rng.uniform(0.7, 1.4), 0


def shorts(net, shape=(2000,), scale=SCALE):
    return net.input(shape, "int16", (scale, 0))


def every(net, scale, least=-(2**15)):
    return net.input(np.arange(least, 2**15).astype(np.int16), q=(scale, 0))


def layer(net, shape, axis, bias, per_channel=True):
    scales = np.float32(net.rng.uniform(0.01, 0.02, shape[axis] if per_channel else ()))
    return [
        net.weights(shape, "int8", (scales, 0, axis)),
        bias and net.weights([shape[axis]], bias, (scales * SCALE, 0)),
    ]


@pytest.mark.parametrize("bias", ["int64", pytest.param("int32", marks=pytest.mark.full)])
def test_layers(net, tmp_path, bias):
    x, result = shorts(net, (2, 8, 8, 4)), {"dtype": "int16", "q": grid(net, 0.01)}
    dense = options("Conv2D", dilationHFactor=2, fusedActivationFunction=RELU, **STEPS)
    net.op("CONV_2D", [x, *layer(net, (8, 2, 3, 4), 0, bias)], dense, **result)
    depthwise = options("DepthwiseConv2D", padding=VALID, depthMultiplier=2, **STEPS)
    operands = layer(net, (1, 2, 2, 8), 3, "int64")[: 1 + (bias == "int64")]  # It cannot have a bias of int32.
    net.op("DEPTHWISE_CONV_2D", [x, *operands], depthwise, **result)
    weights, added = layer(net, (3, 2, 2, 4), 0, bias)
    net.op("TRANSPOSE_CONV", [[2, 8, 16, 3], weights, x, added], options("TransposeConv", **STEPS), **result)
    net.op("FULLY_CONNECTED", [x, *layer(net, (16, 8), 0, bias, bias == "int64")], options("FullyConnected"), **result)
    net.op("BATCH_MATMUL", [x, shorts(net, (9, 4))], options("BatchMatMul", adjY=True), q=grid(net, 0.1))
    check(net, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("sums", [0, 2, 4])
def test_with_no_bias_an_option_gives_the_type_of_the_sums(tmp_path, sums):
    x, result = shorts(net := Net(), (9, 8, 8, 4)), {"dtype": "int16", "q": (0.01, 0)}
    settings = options("TransposeConv", quantizedBiasType=sums, **STEPS)
    net.op("TRANSPOSE_CONV", [[9, 8, 16, 3], layer(net, (3, 2, 2, 4), 0, None)[0], x], settings, **result)
    net.op(
        "FULLY_CONNECTED",
        [x, *layer(net, (16, 8), 0, None)],
        options("FullyConnected", quantizedBiasType=sums),
        **result,
    )
    check(net, tmp_path)


def test_sums_pass_int32(tmp_path):
    net = Net()
    x = net.input(np.int16([32767, -32768]).repeat(1000).reshape(2, 1, 1, 1000), q=(SCALE, 0))
    weights, bias = net.constant(np.full((2, 1, 1, 1000), 127, np.int8), (0.01, 0)), np.int64([0, 2**33])
    net.op("CONV_2D", [x, weights, net.constant(bias, (SCALE * 0.01, 0))], options("Conv2D", **STEPS), q=(7, 0))
    check(net, tmp_path)


def test_arithmetic(net, tmp_path):
    x, y = shorts(net), shorts(net, scale=grid(net, 2e-3)[0])
    whole, finer = shorts(net, scale=2**-10), shorts(net, scale=2**-12)
    for name in ("Add", "Sub"):
        net.op(name.upper(), [x, y], options(name), q=grid(net, 3e-3))
        net.op(name.upper(), [x, shorts(net, (1,))], options(name, fusedActivationFunction=RELU6), q=grid(net, 1e-3))
        for shifts in (False, True):
            net.op(name.upper(), [finer, whole], options(name, potScaleInt16=shifts), q=(2**-10, 0))
    net.op("MUL", [x, y], options("Mul"), q=grid(net, 0.05))
    for each in (every(net, SCALE), net.input((2000,), "int8", (0.1, 3))):
        net.op("NEG", [each], q=grid(net, 2e-3))
    near = net.input(net.feeds[net[x].name] | 1, q=grid(net, 2e-3))
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        net.op(name, [x, near], dtype="bool")
    check(net, tmp_path)


def test_functions_of_every_value(net, tmp_path):
    x, positive = every(net, grid(net, 2e-4)[0]), every(net, grid(net, 2e-4)[0], least=0)
    for name in ("RELU", "RELU6", "ABS", "EXP", "LOG"):
        net.op(name, [x], q=grid(net, 3e-4))
    for name in ("SQRT", "RSQRT"):
        net.op(name, [positive], q=grid(net, 3e-4))
    for approximate in (False, True):
        net.op("GELU", [x], options("Gelu", approximate=approximate), q=grid(net, 2e-4))
    net.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=0.3), q=grid(net, 2e-4))
    net.op("PRELU", [x, net.weights((1,), "int8", (0.01, 0))], q=grid(net, 2e-4))
    for each in (x, every(net, 2**-12), every(net, 2**-11)):
        for name in ("TANH", "LOGISTIC"):
            net.op(name, [each], q=(2**-15, 0))
    check(net, tmp_path)


def test_reductions(net, tmp_path):
    x = shorts(net, (2, 9, 8, 20), grid(net, 2e-4)[0])
    net.op("SOFTMAX", [x], options("Softmax", beta=0.7), q=(2**-15, 0))
    net.op("MEAN", [x, [1, 2]], options("Reducer", keepDims=True), q=grid(net, 1e-4))
    net.op("SUM", [x, [3]], options("Reducer"), q=grid(net, 1e-3))
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        net.op(name, [x], options("Pool2D", filterHeight=3, filterWidth=2, **STEPS))
    net.op("RESIZE_BILINEAR", [x, [13, 16]], options("ResizeBilinear", halfPixelCenters=True))
    check(net, tmp_path)


def test_quotients_are_within_a_step(tmp_path):
    net = Net()
    x, y = (net.input(net.rng.integers(1000, 2**15, 2000).astype(np.int16), q=(SCALE, 0)) for _ in range(2))
    net.op("DIV", [x, y], options("Div"), q=(2e-3, 0))
    check(net, tmp_path, steps=1)


def test_a_zero_point_is_refused(tmp_path):
    net = Net()
    net.op("TANH", [net.input((2,), "int16", (SCALE, 5))], q=(2**-15, 0))
    with pytest.raises(tw.UnsupportedError, match="zero points must be 0"):
        tw.compile(net.save(tmp_path))
