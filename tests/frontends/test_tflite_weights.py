"""Weights that are quantised by blocks, and channels that have been pruned."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright as tw
from tests.frontends.tflite_models import Net, check, options


def in_blocks(net, rows, depth, block):
    weights, scales = net.weights((rows * depth // 2,), "int8"), net.weights((rows, depth // block), "float16")
    tensor = net[weights]
    tensor.shape, tensor.type = [rows, depth], schema.TensorType.INT4
    tensor.quantization = found = schema.QuantizationParametersT()
    found.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    found.details = schema.BlockwiseQuantizationT(scales.index, -1, block)
    return weights


def test_int4_by_blocks(tmp_path):
    """LiteRT has this product only among its optimised kernels."""
    net = Net()
    x = net.input((2, 3, 64))
    for block, bias in [(32, net.weights((5,))), (16, None), (64, None)]:
        weights = in_blocks(net, 5, 64, block)
        net.op("FULLY_CONNECTED", [x, weights, bias], options("FullyConnected", keepNumDims=block == 32))
    net.op("EMBEDDING_LOOKUP", [net.input(np.int32([6, 0, 3])), in_blocks(net, 7, 64, 32)], dtype="float32")
    check(net, tmp_path, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES")


def test_what_is_wrong_with_blocks_is_named(tmp_path):
    net = Net()
    net.op("BATCH_MATMUL", [net.input((2, 4)), weights := in_blocks(net, 4, 64, 32)], options("BatchMatMul"))
    with pytest.raises(tw.UnsupportedError, match=r"BATCH_MATMUL.*by blocks"):
        tw.compile(net.save(tmp_path))
    for size, message in [(0, "no whole blocks"), (16, "need 32 bytes")]:
        net[weights].quantization.details.blockSize = size
        with pytest.raises(tw.ModelError, match=message):
            tw.compile(net.save(tmp_path))


@pytest.mark.parametrize("dtype", ["int8", *[pytest.param(x, marks=pytest.mark.full) for x in ("int16", "float32")]])
def test_a_pruned_channel_has_the_scale_zero(tmp_path, dtype):
    net, scales, steps = Net(), np.float32([0.01, 0, 0.02, 0]), {"strideH": 1, "strideW": 1}
    q = {"int8": (0.05, 3), "int16": (0.05, 0)}.get(dtype)
    x, result = net.input((1, 4, 4, 4), dtype, q), q and (0.2, q[1])
    bias = net.weights((4,), {"int8": "int32", "int16": "int64"}.get(dtype, dtype), q and (scales * 0.05, 0))
    for operator, shape, axis, settings in [
        ("CONV_2D", (4, 2, 2, 4), 0, options("Conv2D", **steps)),
        ("DEPTHWISE_CONV_2D", (1, 2, 2, 4), 3, options("DepthwiseConv2D", depthMultiplier=1, **steps)),
        ("FULLY_CONNECTED", (4, 4), 0, options("FullyConnected")),
    ]:
        net.op(operator, [x, net.weights(shape, "int8", (scales, 0, axis)), bias], settings, q=result)
    check(net, tmp_path)
