"""Quantised operators, against ONNX Runtime, the standard's reference, and exact integer arithmetic."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, one_node, run_model, run_node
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
