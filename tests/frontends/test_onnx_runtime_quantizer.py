"""Models that ONNX Runtime's own quantiser writes, in each of its forms, against ONNX Runtime layer by layer."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, run_model, run_reference
from tests.quantized_layers import folded_operators

FLOAT_LAYERS = {"conv", "matmul", "average_pool", "reduce_mean"}


def convnet():
    nodes = [
        node("Conv", "x w1 b1", "conv", pads=[1] * 4),
        node("Relu", "conv", "relu"),
        node("MaxPool", "relu", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "pool w2", "depthwise", pads=[1] * 4, group=8),
        node("Clip", "depthwise zero six", "clip"),
        node("GlobalAveragePool", "clip", "squeezed"),
        node("Sigmoid", "squeezed", "gate"),
        node("Mul", "clip gate", "gated"),
        node("Add", "gated pool", "residual"),
        node("LeakyRelu", "residual", "leaky", alpha=0.2),
        node("Concat", "leaky pool", "concat", axis=1),
        node("AveragePool", "concat", "mean", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat w3 b3", "dense", transB=1, alpha=0.5, beta=2.0),
        node("Softmax", "dense"),
    ]
    weights = {"w1": floats(8, 3, 3, 3) / 5, "b1": floats(8), "w2": floats(8, 1, 3, 3), "w3": floats(5, 64) / 16}
    return nodes, (2, 3, 8, 8), weights | {"b3": floats(5) / 4, "zero": np.float32(0), "six": np.float32(6)}


def transformer():
    nodes = [
        node("LayerNormalization", "x gain", "norm"),
        node("MatMul", "norm w1", "projected"),
        node("Add", "projected b1", "biased"),
        node("Reshape", "biased split", "heads"),
        node("Transpose", "heads", "query", perm=[0, 2, 1, 3]),
        node("Transpose", "heads", "key", perm=[0, 2, 3, 1]),
        node("MatMul", "query key", "scores"),
        node("Mul", "scores root", "scaled"),
        node("Softmax", "scaled", "shares"),
        node("MatMul", "shares query", "mixed"),
        node("Transpose", "mixed", "tokens", perm=[0, 2, 1, 3]),
        node("Reshape", "tokens merge", "attended"),
        node("Add", "attended x", "residual"),
        node("Gelu", "residual", "gelu"),
        node("MatMul", "gelu w2"),
    ]
    weights = {"gain": floats(16), "w1": floats(16, 16) / 4, "b1": floats(17)[1:], "w2": floats(16, 7) / 4}
    shapes = {"split": np.int64([0, 0, 2, 8]), "merge": np.int64([0, 0, 16])}
    return nodes, (2, 5, 16), weights | shapes | {"root": np.float32(0.35)}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, *batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def quantized(network, form, folder, **options):
    """The model, whose batch is open, and feeds for it."""
    nodes, shape, weights = network()
    feeds, path = {"x": floats(*shape)}, folder / "quantized.onnx"
    model = make_model(nodes, feeds, weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model = onnx.shape_inference.infer_shapes(model)
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    else:
        quantization.quantize_static(model, path, Reader(feeds), QuantFormat[form], **options)
    return onnx.load(path), feeds


def assert_agrees_by_layer(model, feeds):
    """In ONNX Runtime each layer reads our integers, so that differences do not add up."""
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    del tapped.graph.value_info[:]
    rounding = [each for each in model.graph.node if each.op_type.startswith(("Q", "DynamicQ"))]
    taps = [name for each in rounding for name in each.output]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in taps)
    names = [port.name for port in tapped.graph.output]
    ours = dict(zip(names, run_model(tapped, feeds), strict=True))
    for each in tapped.graph.node:
        each.input[:] = [f"ours/{name}" if name in taps else name for name in each.input]
    tapped.graph.initializer.extend(numpy_helper.from_array(ours[name], f"ours/{name}") for name in taps)
    for name, theirs in zip(names, run_reference(tapped, feeds), strict=True):
        assert (ours[name].shape, ours[name].dtype) == (theirs.shape, theirs.dtype), name
        np.testing.assert_allclose(
            ours[name] * 1.0, theirs, 1e-5, 1e-5 if theirs.dtype.kind == "f" else 1, err_msg=name
        )
    return ours["y"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("network", "form", "activations", "weights", "per_channel"),
    [
        (convnet, "QOperator", "QUInt8", "QInt8", True),
        (transformer, "QOperator", "QInt8", "QInt8", False),
        *[
            slow(network, form, activations, weights, per_channel)
            for network in (convnet, transformer)
            for form in ("QDQ", "QOperator", "dynamic")
            for activations, weights in (("QInt8", "QInt8"), ("QUInt8", "QUInt8"))
            for per_channel in (False, True)
        ],
    ],
)
def test_networks_run_on_integers_and_agree(network, form, activations, weights, per_channel, tmp_path):
    # With signed weights of 7 bits, ONNX Runtime's sums do not saturate on AVX2.
    is_signed = weights == "QInt8" or (form == "QOperator" and per_channel)
    options = {"weight_type": QuantType[weights], "per_channel": per_channel, "reduce_range": is_signed}
    if form != "dynamic":
        options["activation_type"] = QuantType[activations]
    model, feeds = quantized(network, form, tmp_path, **options)
    operators = folded_operators(model, feeds)
    assert {"integer_conv", "integer_matmul"} & set(operators)
    assert form == "dynamic" or FLOAT_LAYERS.isdisjoint(operators), operators
    assert_close(run_model(model, feeds)[0], assert_agrees_by_layer(model, feeds), atol=1e-5)


@pytest.mark.full
def test_sixteen_bits_in_onnx_runtimes_domain(tmp_path):
    options = {"activation_type": QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}, "per_channel": True}
    model, feeds = quantized(convnet, "QDQ", tmp_path, **options)
    assert ("com.microsoft", "QuantizeLinear") in {(each.domain, each.op_type) for each in model.graph.node}
    assert_agrees_by_layer(model, feeds)


def contrib(op, *inputs, **attributes):
    """A model of one node and its feeds. The first input is fed, and None leaves one out."""
    names = ["-" if x is None else f"c{n}" for n, x in enumerate(inputs)]
    weights = {name: x for name, x in zip(names, inputs) if x is not None}
    feeds = {"c0": np.asarray(weights.pop("c0"))}
    model = make_model([node(op, " ".join(names), domain="com.microsoft", **attributes)], feeds, weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def operand(*shape, dtype="int8", scale=0.03, zero=9):
    data = np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)
    return data, np.float32(scale), np.array(zero, dtype)


RESULT = np.float32(0.02), np.int8(-7)
COLUMNS = operand(5, 4, scale=[0.01, 0.02, 0.03, 0.04], zero=[0, 3, -5, 1])
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", [*operand(3, 1), *operand(5, scale=0.01), *RESULT], {}),
        ("DequantizeLinear", operand(2, 3, dtype="int16", scale=[1, 2, 3], zero=[4, 5, 6]), {}),
        ("QuantizeLinear", [floats(2, 3), np.float32([0.01, 0.02]), np.int16([300, -4])], {"axis": 0}),
        ("QLinearLeakyRelu", [*operand(70), *RESULT], {}),
        ("QLinearWhere", [floats(4, 1) > 0, *operand(4, 3), *operand(3, scale=0.01), *RESULT], {}),
        ("QLinearSoftmax", [*operand(2, 3, 4), np.float32(1 / 256), np.int8(-128)], {"opset": 11, "axis": 1}),
        ("QLinearSoftmax", [*operand(2, 3, 4), np.float32(1 / 256), np.int8(-128)], {"opset": 13, "axis": 1}),
        ("QLinearGlobalAveragePool", [*operand(2, 3, 4, 5), *RESULT], {"channels_last": 1}),
        ("QLinearAveragePool", [*operand(1, 6, 7, 3), *RESULT], {**WINDOW, "channels_last": 1, "ceil_mode": 1}),
        ("QLinearAveragePool", [*operand(1, 3, 6, 7), *RESULT], {**WINDOW, "count_include_pad": 1}),
        ("QLinearAveragePool", [*operand(1, 3, 6, 7), *RESULT], {**WINDOW, "count_include_pad": 1, "ceil_mode": 1}),
        (
            "QLinearAveragePool",
            [*operand(1, 3, 6, 7), *RESULT],
            {**WINDOW, "pads": None, "auto_pad": "VALID", "ceil_mode": 1},
        ),
        ("QGemm", [*operand(5, 3), *COLUMNS, np.int32([[900], [-4000], [70]]), *RESULT], {"transA": 1, "alpha": 0.1}),
        ("QGemm", [*operand(3, 5), *COLUMNS], {}),
    ],
)
def test_attributes_and_optional_inputs(op, inputs, attributes):
    model, feeds = contrib(op, *inputs, **attributes)
    [ours], [theirs] = run_model(model, feeds), run_reference(model, feeds)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours * 1.0, theirs, 1e-6, 1 if theirs.dtype.kind == "i" else 0)


def test_a_zero_point_that_is_left_out_is_0():
    x, scale, zero = operand(70, zero=0)
    [expected] = run_reference(*contrib("QLinearSigmoid", x, scale, zero, RESULT[0], zero))
    assert_close(run_model(*contrib("QLinearSigmoid", x, scale, None, RESULT[0]))[0], expected)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("QLinearAdd", [*operand(3), *RESULT], {}, "needs 2 operands"),
        ("QLinearSigmoid", [*operand(3), None, RESULT[1]], {}, "scale is missing"),
        ("QLinearSigmoid", [*operand(3, scale=np.inf), *RESULT], {}, 'the scale "c1" holds inf'),
        ("QLinearConcat", [*RESULT, *operand(3)[:2]], {"axis": 0}, "a scale and a zero point"),
        ("QLinearSoftmax", [*operand(3), *RESULT], {"opset": 0}, "no opset 0"),
        ("QGemm", [*operand(5), *COLUMNS], {}, "not two matrices"),
        ("QGemm", [*operand(3, 5, scale=np.nan), *COLUMNS], {}, 'the scale "c1" holds nan'),
    ],
)
def test_refusals(op, inputs, attributes, cause):
    with pytest.raises(tw.ModelError, match=f"(?s){op}.*{cause}"):
        run_model(*contrib(op, *inputs, **attributes))
