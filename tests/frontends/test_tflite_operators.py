"""Operators on floats and plain integers, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright as tw
from tests.frontends.tflite_models import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    TANH,
    VALID,
    Net,
    check,
    interpreter,
    invoke,
    options,
)


@pytest.fixture
def net():
    return Net()


@pytest.mark.parametrize("padding", [SAME, VALID])
def test_windows(net, tmp_path, padding):
    x, bias = net.input((2, 8, 7, 4)), net.weights((8,))
    steps = {"padding": padding, "strideH": 2, "strideW": 3}
    net.op("CONV_2D", [x, net.weights((8, 3, 2, 2)), bias], options("Conv2D", fusedActivationFunction=RELU6, **steps))
    settings = options("DepthwiseConv2D", depthMultiplier=2, dilationHFactor=2, **steps)
    net.op("DEPTHWISE_CONV_2D", [x, net.weights((1, 2, 3, 8)), bias], settings)
    shape = [2, 15, 21, 8] if padding == SAME else [2, 18, 20, 8]
    settings = options("TransposeConv", fusedActivationFunction=RELU, **steps)
    net.op("TRANSPOSE_CONV", [shape, net.weights((8, 3, 2, 4)), x, bias], settings, dtype="float32")
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        net.op(name, [x], options("Pool2D", filterHeight=3, filterWidth=4, **steps))
    check(net, tmp_path)


def test_matrix_products_and_float16_weights(net, tmp_path):
    x = net.input((2, 3, 4))
    weights = net.op("DEQUANTIZE", [net.weights((5, 4), "float16")], dtype="float32", inner=True)
    net.op("FULLY_CONNECTED", [x, weights, net.weights((5,))], options("FullyConnected", keepNumDims=True))
    net.op("FULLY_CONNECTED", [x, net.weights((2, 6)), None], options("FullyConnected", fusedActivationFunction=RELU))
    net.op("BATCH_MATMUL", [x, net.input((4, 1, 5, 3))], options("BatchMatMul", adjX=True, adjY=True))
    check(net, tmp_path)


def test_functions_of_one_number(net, tmp_path):
    x, positive = net.input(np.linspace(-7.5, 7.5, 31, dtype=np.float32)), net.input(np.float32([0.1, 1, 7]))
    names = "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC NEG ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"
    for name in [*names.split(), "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"]:
        net.op(name, [x])
    for name in ("LOG", "SQRT", "RSQRT"):
        net.op(name, [positive])
    net.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=1.5))
    net.op("GELU", [x], options("Gelu", approximate=True))
    for dtype in ("int32", "bool"):
        net.op("CAST", [x], dtype=dtype)
    check(net, tmp_path)


@pytest.mark.parametrize("name", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_integer_division_by_zero_stops(tmp_path, name):
    net = Net()
    net.op(name, [net.input(np.int32([7, 8])), net.input(np.int32([2, 0]))])
    with pytest.raises(RuntimeError):
        check(net, tmp_path)
    with pytest.raises(tw.ExecutionError, match="integer division by zero"):
        tw.compile(net.save(tmp_path), log=False).run(net.feeds)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_functions_of_two(net, tmp_path, dtype):
    x, y = net.input(np.array([[-7], [0], [3], [8]], dtype)), net.input(np.array([-2, 3, 8], dtype))
    for name in ("MUL", "SUB", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
        net.op(name, [x, y])
    net.op("ADD", [x, y], options("Add", fusedActivationFunction=RELU_N1_TO_1))
    net.op("POW", [y, np.array(2, dtype)])
    net.op("ADD_N", [x, x, x])
    less, equal, *_ = (
        net.op(name, [x, y], dtype="bool")
        for name in ("LESS", "EQUAL", "NOT_EQUAL", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    )
    net.op("LOGICAL_AND", [net.op("LOGICAL_OR", [less, equal]), net.op("LOGICAL_NOT", [less])])
    net.op("SELECT_V2", [less, x, y], dtype=dtype)
    net.op("SELECT", [net.input(np.array([True, False, True])), *[net.input((3, 3), dtype) for _ in "xy"]], dtype=dtype)
    if dtype == "float32":
        net.op("PRELU", [net.input((4, 3)), y])
        net.op("ATAN2", [y, net.input((3,))])
    else:
        net.op("BITWISE_XOR", [x, y])
    check(net, tmp_path)


def test_reductions(net, tmp_path):
    x, flags = net.input((2, 3, 5)), net.input((4, 3), "bool")
    for keep, name in enumerate(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")):
        net.op(name, [x, [0, -1, 2]], options("Reducer", keepDims=keep % 2 == 1))
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        net.op(name, [flags, 1], options("Reducer"))
    ties = net.input(np.float32([[1, 3, 3, 1], [2, 2, 0, 0]]))
    net.op("ARG_MAX", [ties, -1], options("ArgMax", outputType=schema.TensorType.INT64), dtype="int64")
    net.op("ARG_MIN", [ties, [1]], options("ArgMin", outputType=schema.TensorType.INT32), dtype="int32")
    net.op("TOPK_V2", [ties, 3], dtype=["float32", "int32"], count=2)
    net.op("CUMSUM", [x, 1], options("Cumsum", exclusive=True, reverse=True))
    net.op("SOFTMAX", [x], options("Softmax", beta=0.5))
    net.op("LOG_SOFTMAX", [x])
    net.op("L2_NORMALIZATION", [x], options("L2Norm"))
    check(net, tmp_path)


def test_rearranging(net, tmp_path):
    x, margins = net.input((2, 4, 6, 1)), [[0, 0], [1, 3], [2, 0], [0, 0]]
    net.op("RESHAPE", [x, [3, -1]])
    net.op("RESHAPE", [x], options("Reshape", newShape=[-1, 8]))
    net.op("EXPAND_DIMS", [net.op("SQUEEZE", [x], options("Squeeze")), -2])
    net.op("TRANSPOSE", [x, [2, 0, 3, 1]])
    net.op("TILE", [x, [1, 2, 1, 3]])
    net.op("BROADCAST_TO", [x, net.op("BROADCAST_ARGS", [[2, 4, 1, 1], [6, 3]], inner=True)])
    net.op("REVERSE_V2", [x, [1]])
    net.op("PAD", [x, margins])
    net.op("PADV2", [x, margins, np.float32(-3)])
    for mode in (0, 1):
        net.op("MIRROR_PAD", [x, margins], options("MirrorPad", mode=mode))
    deep = net.op("SPACE_TO_DEPTH", [net.input((2, 4, 6, 3))], options("SpaceToDepth", blockSize=2))
    net.op("DEPTH_TO_SPACE", [deep], options("DepthToSpace", blockSize=2))
    batch = net.op("SPACE_TO_BATCH_ND", [x, [2, 4], margins[1:3]])
    net.op("BATCH_TO_SPACE_ND", [batch, [4, 2], [[0, 1], [1, 1]]])
    net.op("CONCATENATION", [x, net.input((2, 1, 6, 1))], options("Concatenation", axis=-3))
    net.op("PACK", [x, net.input((2, 4, 6, 1))], options("Pack", valuesCount=2, axis=-2))
    check(net, tmp_path, tolerance=0)


def test_pieces_and_indices(net, tmp_path):
    x = net.input((2, 4, 6))
    net.op("UNPACK", [x], options("Unpack", num=2, axis=-3), count=2)
    net.op("SPLIT", [2, x], options("Split", numSplits=2), dtype="float32", count=2)
    net.op("SPLIT_V", [x, [1, -1], 1], options("SplitV", numSplits=2), count=2)
    net.op("SLICE", [x, [1, 0, 2], [1, -1, 3]])
    indices = net.input(np.int32([[[3, 0], [1, 1]], [[2, 3], [0, 2]]]))
    net.op("GATHER", [x, indices], options("Gather", axis=-1))
    net.op("GATHER", [x, indices], options("Gather", axis=2, batchDims=1))
    net.op("GATHER", [x, 1], options("Gather", axis=1))
    net.op("GATHER_ND", [x, net.input(np.int32([[1, 3], [0, 2], [1, 0]]))])
    net.op("ONE_HOT", [indices, 3, np.float32(2), np.float32(-1)], options("OneHot", axis=1), dtype="float32")
    check(net, tmp_path, tolerance=0)


def test_strided_slices(net, tmp_path):
    x = net.input((3, 5, 6))
    for begin, end, strides, masks in [
        ([1, -2, 9], [3, 0, -9], [1, -1, -2], {}),
        ([1, 1, 1], [2, 2, 2], [1, 2, -1], {"beginMask": 5, "endMask": 2}),
        ([-1, 2], [0, 3], [1, 1], {"shrinkAxisMask": 3}),
        ([0, 0, 1], [0, 0, 4], [1, 1, 2], {"newAxisMask": 1, "ellipsisMask": 2}),
        ([1, 1, 2], [1, 3, 2], [1, 1, 1], {"offset": True}),
        ([2, 0, 0], [1, 5, 6], [1, 1, 1], {}),
    ]:
        net.op("STRIDED_SLICE", [x, begin, end, strides], options("StridedSlice", **masks))
    check(net, tmp_path, tolerance=0)


def test_shapes_that_are_computed(net, tmp_path):
    x = net.input((2, 3))
    shape = net.op("SHAPE", [x], options("Shape", outType=schema.TensorType.INT32), dtype="int32")
    net.op("FILL", [shape, np.float32(2)], dtype="float32")
    net.op("RANGE", [7, net.op("RANK", [x], dtype="int32"), -2])
    net.op("RANGE", [np.float32(0.5), np.float32(2), np.float32(0.1)])
    net.op("RESHAPE", [x, net.input(np.int32([3, -1]))])
    net.op("WHERE", [net.input((3, 4), "bool")], dtype="int64")
    check(net, tmp_path, tolerance=0)


@pytest.mark.parametrize("flags", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str)
def test_resizing(net, tmp_path, flags):
    """From 26 to 22 elements, a coordinate that should be whole falls just short in float32."""
    x = net.input((1, 26, 4, 2))
    for size in ([22, 8], [1, 7]):
        net.op("RESIZE_BILINEAR", [x, size], options("ResizeBilinear", **flags))
        net.op("RESIZE_NEAREST_NEIGHBOR", [x, size], options("ResizeNearestNeighbor", **flags))
    check(net, tmp_path)


@pytest.mark.parametrize(("time_major", "coupled", "peepholes"), [(0, 0, 0), (1, 0, 1), (0, 1, 1)])
def test_lstm(net, tmp_path, time_major, coupled, peepholes):
    def gates(shape, count=4):
        return [None if coupled and not n else net.weights(shape) for n in range(count)]

    states = [net.tensor((3 if time_major else 2, 5), "float32") for _ in range(2)]
    for state in states:
        net[state].isVariable = True
    weights = [*gates((5, 4)), *gates((5, 5)), *(gates((5,), 3) if peepholes else [None] * 3), *gates((5,))]
    settings = options(
        "UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=0.7, timeMajor=bool(time_major)
    )
    net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [net.input((2, 3, 4)), *weights, None, None, *states, *[None] * 4], settings)
    check(net, tmp_path)


def test_an_lstm_with_int8_weights_is_the_float_one_of_the_numbers_that_they_stand_for(tmp_path):
    def lstm(quantized):
        net = Net()

        def weights(shape):
            steps, scale = net.random(shape, "int8").clip(-127), np.float32(net.rng.uniform(0.002, 0.01))
            return net.constant(steps, (scale, 0)) if quantized else net.constant(steps * scale)

        states = [net.tensor((2, 5), "float32") for _ in range(2)]
        for state in states:
            net[state].isVariable = True
        gates = [*map(weights, [(5, 4)] * 4 + [(5, 5)] * 4 + [(5,)] * 3), *[net.weights((5,)) for _ in range(4)]]
        operands = [net.input((2, 3, 4)), *gates, None, None, *states, *[None] * 4]
        settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
        net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings)
        return net

    net = lstm(quantized=True)
    check(net, tmp_path, tolerance=2e-2)  # LiteRT rounds the activations too.
    [expected] = invoke(interpreter(lstm(quantized=False).save(tmp_path)), list(net.feeds.values()))
    [found] = tw.compile(net.save(tmp_path), log=False).run(net.feeds)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize(("shape", "lengths"), [((3, 1, 12), [1, 16]), ((2, 3, 10), [4, 8])])
def test_spectra(net, tmp_path, shape, lengths):
    spectrum = net.op("RFFT2D", [net.input(shape), lengths], dtype="complex64", inner=True)
    rows = net.op("RESHAPE", [spectrum, [shape[0], -1]], inner=True)
    for name in ("COMPLEX_ABS", "REAL", "IMAG"):
        net.op(name, [rows], dtype="float32")
    check(net, tmp_path)


def sparse_weights(net):
    """A matrix of 4 x 6, with three blocks of 2 x 2."""
    ref, levels = net.weights((12,), name="sparse"), [schema.DimensionMetadataT(denseSize=2) for _ in range(4)]
    levels[1] = schema.DimensionMetadataT(
        1, 0, 3, schema.Uint8VectorT([0, 2, 3]), schema.SparseIndexVector.Int32Vector, schema.Int32VectorT([0, 2, 1])
    )
    net[ref].shape, net[ref].sparsity = [4, 6], schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
    return ref


def test_sparse_weights(net, tmp_path):
    net.op("ADD", [net.input((4, 6)), net.op("DENSIFY", [sparse_weights(net)], inner=True)])
    check(net, tmp_path, tolerance=0)
