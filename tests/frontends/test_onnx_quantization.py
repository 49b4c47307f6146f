"""Quantised operators, against ONNX Runtime, the standard's reference, and exact integer arithmetic."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontends.onnx_models import (
    assert_close,
    floats,
    make_model,
    node,
    one_node,
    run_model,
    run_node,
    run_reference,
)
from tests.frontends.onnx_sweeps import applied, check
from tilewright.frontends.onnx.converters.packed import _FORMATS


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        ("uint8", (), {}),
        ("int8", (7,), {}),
        ("int16", (3,), {"axis": -1}),
        ("uint8", (2, 3, 3), {"axis": 1, "block_size": 3}),
    ],
)
def test_there_and_back(dtype, shape, attributes):
    scale, zero = np.asarray(abs(floats(*shape)) / 50 + 0.01, "float32"), integers(dtype, *shape)
    check(*one_node("QuantizeLinear", floats(2, 7, 3) * 2, scale, zero, opset=21, **attributes))
    check(*applied("DequantizeLinear", integers(dtype, 2, 7, 3), scale, zero, opset=21, **attributes), levels=[2])


def test_ties_round_to_even_before_the_zero_point_and_the_rest_saturates():
    x = np.float32([1, 3, 5, -1, 1e30, -np.inf])
    assert_close(run_node("QuantizeLinear", x, np.float32(2), np.int8(1), opset=10), np.int8([1, 3, 3, 1, 127, -128]))


def test_products_do_not_saturate():
    result = run_node("MatMulInteger", np.full((1, 64), 255, "uint8"), np.full((64, 1), 127, "int8"))
    assert_close(result, np.int32([[2_072_640]]))


def test_a_zero_point_and_a_scale_for_each_row_and_column():
    a, b, rows, columns = integers("uint8", 4, 9), integers("int8", 9, 4), integers("uint8", 4), integers("int8", 4)
    total = (a.astype("int32") - rows[:, None]) @ (b.astype("int32") - columns)
    check(*one_node("MatMulInteger", a, b, rows, columns), [total])
    first, second = np.float32([1, 2, 3, 4]), np.float32([5, 3, 2, 1])
    expected = (np.rint(total * np.outer(first, second).astype("float64") / 2048) + 3).clip(-128, 127).astype("int8")
    check(*one_node("QLinearMatMul", a, first, rows, b, second, columns, np.float32(2048), np.int8(3)), [expected])


def test_convolutions():
    x, weights, zero = integers("uint8", 2, 4, 6, 5), integers("uint8", 6, 2, 3, 3), np.uint8(121)
    options = {"group": 2, "pads": [1, 0, 2, 1], "strides": [1, 2]}
    check(*one_node("ConvInteger", x, weights, zero, np.uint8(7), **options))
    scales, bias = 2 ** -np.float32([5, 6, 7, 5, 6, 7]), integers("int16", 6).astype("int32")
    operands = np.float32(0.25), zero, weights, scales, np.full(6, 130, "uint8"), np.float32(2), np.uint8(101), bias
    check(*one_node("QLinearConv", x, *operands, **options))


@pytest.mark.parametrize(
    "name", [name if name in ("q4_k", "q5_0") else pytest.param(name, marks=pytest.mark.full) for name in _FORMATS]
)
def test_packed_formats(name):
    elements, size, _ = _FORMATS[name]
    options = {"format": f"gguf:{name}", "shape": [3, 2 * elements], "output_dtype": TensorProto.FLOAT}
    model, feeds = applied("DequantizePacked", integers("uint8", 6 * size), opset=29, **options)
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, feeds)
    assert_close(run_model(model, feeds)[0], expected, rtol=0, atol=1e-30)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "cause"),
    [
        ("QuantizeLinear", [floats(2, 3), abs(floats(2))], {}, "each position along axis 1"),
        ("QuantizeLinear", [floats(2, 3), abs(floats(2, 3))], {"block_size": 2}, "each block of 2"),
        ("QuantizeLinear", [floats(2), floats(), np.int8(0)], {"output_dtype": TensorProto.UINT8}, "its zero point"),
        ("DequantizeLinear", [integers("uint8", 2), abs(floats()), np.int8(0)], {}, "mix uint8 and int8"),
        ("MatMulInteger", [integers("int8", 2, 3), integers("int8", 3, 2), integers("int8", 3)], {}, "broadcast"),
    ],
)
def test_refusals(op, operands, attributes, cause):
    with pytest.raises(tw.ModelError, match=cause):
        run_node(op, *operands, opset=21, **attributes)


@pytest.mark.parametrize("position", [0, 3, 5])
@pytest.mark.parametrize("op", ["QLinearConv", "QLinearMatMul"])
def test_each_scale_of_a_product_is_checked(op, position):
    x, scale, zero = integers("int8", 2, 2, 2), np.float32(1), np.int8(0)
    operands = [scale, zero, x, scale, zero, scale, zero]
    operands[position] = np.float32(np.nan)
    with pytest.raises(tw.ModelError, match=f'(?s){op}.*the scale "c{position}" holds nan'):
        run_node(op, x, *operands)


def spoilt(scale, how):
    """Negated or zeroed: all of one number, and every other one of several."""
    factors = np.resize(np.float32([{"negative": -1, "zero": 0}[how], 1]), np.shape(scale))
    return np.asarray(scale * factors, "float32")


def layers(form, per_channel, odd, how):
    """Each kind of layer that folds. Scales are powers of two, so that floats are as exact as integers."""
    channels = 2 ** -np.float32([7, 8, 6, 7] if per_channel else 7)
    scales = {"sx": 2.0**-5, "sw": channels, "sy": 2.0**-2, "sz": 2.0**-1}
    scales = {name: spoilt(scale, how) if name in odd else np.float32(scale) for name, scale in scales.items()}
    zeros = {"zx": np.uint8(121), "zw": np.zeros(channels.shape, "int8"), "zy": np.uint8(130), "zz": np.uint8(99)}
    weights = {"w": integers("int8", 4, 4, 3, 3) // 2, "m": integers("int8", 4, 4) // 2}
    weights |= {"b": integers("int16", 4).astype("int32"), "sb": scales["sx"] * scales["sw"]}

    def rounded(op, inputs, name, grid, **attributes):
        return [
            node(op, inputs, f"{name}_exact", **attributes),
            node("QuantizeLinear", f"{name}_exact s{grid} z{grid}", name),
            node("DequantizeLinear", f"{name} s{grid} z{grid}", f"{name}_real"),
        ]

    if form == "QLinear":
        outputs = "conv product"
        nodes = [
            node("QLinearConv", "x sx zx w sw zw sy zy b", "conv", pads=[1] * 4),
            node("QLinearMatMul", "x sx zx m sw zw sz zz", "product"),
        ]
    else:
        outputs = "conv product relu pool mean sum"
        nodes = [
            node("DequantizeLinear", "x sx zx", "x_real"),
            node("DequantizeLinear", "w sw zw", "w_real", axis=0),
            node("DequantizeLinear", "m sw zw", "m_real", axis=1),
            node("DequantizeLinear", "b sb", "b_real", axis=0),
            *rounded("Conv", "x_real w_real b_real", "conv", "y", pads=[1] * 4),
            *rounded("MatMul", "x_real m_real", "product", "z"),
            *rounded("Relu", "conv_exact", "relu", "y"),
            *rounded("MaxPool", "conv_real", "pool", "y", kernel_shape=[2, 2]),
            *rounded("GlobalAveragePool", "conv_real", "mean", "z"),
            *rounded("Add", "conv_real x_real", "sum", "z"),
        ]
    feeds = {"x": integers("uint8", 1, 4, 4, 4)}
    return make_model(nodes, feeds, scales | zeros | weights, outputs=outputs), feeds


def odd_scales():
    quick = [("QDQ", True, "sw", "zero"), ("QDQ", False, "sy sz", "zero"), ("QLinear", True, "sw sy", "negative")]
    places = ("sx", "sw", "sy", "sz", "sw sy", "sy sz", "sx sw sy sz")
    for case in itertools.product(("QDQ", "QLinear"), (False, True), places, ("zero", "negative")):
        if "sw" in case[2] or not case[1]:
            yield pytest.param(*case, marks=() if case in quick else pytest.mark.full)


@pytest.mark.parametrize(("form", "per_channel", "odd", "how"), list(odd_scales()))
def test_scales_may_be_zero_or_negative(form, per_channel, odd, how):
    model, feeds = layers(form, per_channel, odd.split(), how)
    expected = run_reference(model, feeds)
    for target, level in (("cpu", 0), ("cpu", 1), ("cpu", 2), ("npu", 2)):
        found = tw.compile(model, target, opt_level=level, threads=1, log=False).run(feeds)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("how", ["zero", pytest.param("negative", marks=pytest.mark.full)])
def test_weights_may_be_rounded_in_the_model_with_such_scales(how):
    feeds, scales = {"x": floats(3, 64)}, spoilt(np.full(32, 1 / 32), how)
    nodes = [node("QuantizeLinear", "w s z", "q"), node("DequantizeLinear", "q s z", "r"), node("MatMul", "x r")]
    model = make_model(nodes, feeds, {"w": floats(64, 32) * (scales != 0), "s": scales, "z": np.zeros(32, "int8")})
    assert_close(run_model(model, feeds)[0], run_reference(model, feeds)[0], atol=1e-4)
