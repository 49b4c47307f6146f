"""A damaged or unsupported model gets an error that names the place and the cause."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, one_node
from tilewright.errors import ModelError, TilewrightError, UnsupportedError
from tilewright.frontends.onnx import OnnxModel

X, IMAGE = floats(2, 3), floats(1, 2, 4, 4)


def convert(model):
    return OnnxModel.load(model).to_graph({})


def typed(model):
    """Declares the outputs as float32, since the types of a broken model cannot be inferred."""
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def test_a_missing_file_and_a_directory(tmp_path):
    with pytest.raises(ModelError, match=r"gone\.onnx: there is no such file"):
        tw.compile(tmp_path / "gone.onnx")
    with pytest.raises(ModelError, match="is a directory"):
        tw.compile(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a valid protobuf"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"\x80\x02}q\x00.", "pickle"),
        (b"\x08\x07", "no graph"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        tw.compile(tmp_path / "m.onnx")


def test_every_truncation_is_noticed(tmp_path):
    content = typed(one_node("Add", X, X)[0]).SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(ModelError, match="truncated"):
            OnnxModel.load(tmp_path / "m.onnx")


def test_damaged_bytes_raise_only_our_errors(tmp_path):
    nodes = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1], auto_pad="NOTSET"),
        node("Reshape", "a shape", "b"),
        node("Split", "b", "c d", axis=1, num_outputs=2),
        node("Gemm", "c d", transB=1),
    ]
    model = typed(make_model(nodes, {"x": IMAGE}, {"w": floats(1, 2, 1, 1), "shape": [2, -1]}))
    generator = random.Random(0)
    for _ in range(1000):
        content = bytearray(model.SerializeToString())
        content[generator.randrange(len(content))] = generator.choice([0, 1, 2, 7, generator.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(content)
        with contextlib.suppress(TilewrightError):
            convert(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x z", name="sum")], 'node "sum" reads "z", which nothing defines'),
        ([node("Neg", "x", "z")], 'nothing defines the output "y"'),
        ([node("Neg", "x"), node("Abs", "x")], '"y" is defined twice'),
        ([node("Neg", "y", "x")], '"x" is defined twice'),
        ([node("Neg", "b"), node("Neg", "b", "a", name="A"), node("Neg", "a", "b", name="B")], 'cycle: node "[AB]"'),
        ([node("Add", "x")], "1 inputs, and the operator has at least 2"),
        ([node("Add", "x -")], "input B is missing"),
        ([node("Neg", "x", "y z")], "2 outputs"),
        ([node("Concat", "x x")], '"axis" is missing'),
        ([node("Softmax", "x", axis=1.0)], '"axis" is of type FLOAT, not INT'),
        ([node("Constant", "")], "0 values"),
        ([node("IsNaN", "x")], "declared as float32, but is bool"),
    ],
)
def test_an_inconsistent_graph(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        convert(typed(make_model(nodes, {"x": X})))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2, 3], "raw_data": bytes(20)}, "20 bytes of data, and its shape needs 24"),
        ({"dims": [2, 3], "float_data": [1]}, "1 values, and its shape needs 6"),
        ({"dims": [2**18, 2**18]}, "0 values"),
        ({"dims": [2**40, 2**40, 0]}, "impossible"),
        ({"dims": [-1]}, "impossible"),
        ({"dims": [1] * 100}, "100 dimensions"),
    ],
)
def test_a_damaged_weight(fields, cause):
    model = typed(one_node("Add", X, X)[0])
    model.graph.initializer[0].CopyFrom(TensorProto(name="c0", data_type=TensorProto.FLOAT, **fields))
    with pytest.raises(ModelError, match=f'the initialiser "c0": .*{cause}'):
        OnnxModel.load(model)


@pytest.mark.parametrize(
    ("port", "error", "cause"),
    [
        (helper.make_tensor_value_info("x", TensorProto.FLOAT, [2**40, 2**40]), ModelError, "impossible"),
        (onnx.ValueInfoProto(name="x"), ModelError, "no element type"),
        (helper.make_tensor_value_info("x", TensorProto.STRING, [1]), UnsupportedError, "element type string"),
        (helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [1]), UnsupportedError, "sequence"),
    ],
)
def test_a_bad_input(port, error, cause):
    model = typed(one_node("Identity", X)[0])
    model.graph.input[0].CopyFrom(port)
    with pytest.raises(error, match=f'the input "x": .*{cause}'):
        OnnxModel.load(model)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "cause"),
    [
        ("Add", [X, floats(4)], {}, "3 meets 4"),
        ("Add", [X, [1]], {}, "mix float32 and int64"),
        ("MatMul", [X, X], {}, "3 columns"),
        ("Gemm", [X, X.T, floats(3, 2, 2)], {}, "the bias"),
        ("Reshape", [X, [4, -1]], {}, "cannot take the shape"),
        ("Reshape", [X, [-1, -1]], {}, "cannot take the shape"),
        ("Reshape", [X, [1, 6, 0]], {}, "copies a dimension"),
        ("Reshape", [X, floats(2)], {}, "list of integers"),
        ("Expand", [X, [2**40, 2**40, 1, 1]], {}, "limit"),
        ("Squeeze", [X, [0]], {}, "size 1"),
        ("Slice", [X, [0], [1], [0], [0]], {}, "step is 0"),
        ("Slice", [X, [0], [1, 1]], {}, "differ in length"),
        ("Split", [X], {"axis": 1, "outputs": "y z"}, "cannot be split"),
        ("Pad", [X, [1, 1]], {}, "needs 4"),
        ("Pad", [X, [-2, 0, -1, 0]], {}, "crop more"),
        ("Gather", [X, 2], {}, "index 2 is out of range"),
        ("Softmax", [X], {"axis": 2}, "no axis 2"),
        ("Conv", [IMAGE, floats(1, 3, 1, 1)], {}, "2 channels"),
        ("Conv", [IMAGE, floats(1, 2, 1, 1), floats(2)], {}, "the bias"),
        ("Conv", [IMAGE, floats(1, 2, 1, 1)], {"kernel_shape": [3, 3]}, "kernel_shape"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "pads": [1] * 4, "auto_pad": "VALID"}, "both pads and"),
        ("DepthToSpace", [IMAGE], {"blocksize": 2}, "do not fill"),
    ],
)
def test_wrong_operands_name_the_node(op, operands, attributes, cause):
    with pytest.raises(ModelError, match=rf'node "the node", {op} \(opset 20\): .*{cause}'):
        convert(typed(one_node(op, *operands, **attributes)[0]))


def test_an_opset_out_of_range():
    opset = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(UnsupportedError, match="newer than"):
        OnnxModel.load(one_node("Add", X, X, opset=opset)[0])


def test_loading_lists_everything_unsupported_at_once():
    body = helper.make_graph([node("Neg", "e", "inner")], "body", [], [onnx.ValueInfoProto(name="inner")])
    nodes = [
        node("Warp", "x", "a", domain="com.acme", name="neck/warp_0"),
        node("Warp", "a", "b", domain="com.acme"),
        node("Pad", "b pads", "c", mode="mirror", name="head/pad"),
        node("Relu", "c", "d", slope=0.5, name="head/relu"),
        node("ImageDecoder", "d", "e"),
        node("If", "x", then_branch=body, else_branch=body),
    ]
    model = make_model(nodes, {"x": X}, {"pads": [0] * 4})
    model.opset_import.append(helper.make_opsetid("com.acme", 1))
    with pytest.raises(UnsupportedError) as caught:
        OnnxModel.load(model)
    assert str(caught.value).splitlines() == [
        "the model uses 4 operators that cannot be imported:",
        '  com.acme.Warp (opset 1)    2 nodes, first "neck/warp_0"',
        '  Pad (opset 20)             "head/pad": mode "mirror" is not one of constant, edge, reflect, wrap',
        '  Relu (opset 20)            "head/relu": the attribute "slope" is unknown in this opset',
        '  ImageDecoder (opset 20)    "ImageDecoder_4"',
    ]


def test_converting_lists_everything_unsupported_at_once():
    nodes = [
        node("Range", "zero huge one", "a", name="count"),
        node("Cast", "a", to=1),
        node("Dropout", "x half true", "z", name="drop"),
    ]
    constants = {"zero": 0, "one": 1, "huge": 1 << 40, "half": np.float32(0.5), "true": True}
    model = OnnxModel.load(typed(make_model(nodes, {"x": IMAGE}, constants, outputs="y z")))
    with pytest.raises(UnsupportedError) as caught:
        model.to_graph({})
    first, second = str(caught.value).splitlines()[1:]
    assert first.startswith('  Range (opset 20)      "count": it needs a table of 1099511627776 positions')
    assert second.startswith('  Dropout (opset 20)    "drop": ') and "training" in second


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "cause"),
    [
        ("Gelu", [X], {"opset": 19}, "no such operator"),
        ("MaxPool", [IMAGE], {"kernel_shape": [1, 1], "ceil_mode": 1, "opset": 9}, '"ceil_mode" is unknown'),
        ("BatchNormalization", [X, *floats(4, 3)], {"outputs": "y a b c d", "opset": 9}, "training"),
        ("Dropout", [X, np.float32(0.5), True], {}, "training"),
        ("Cast", [X], {"to": TensorProto.STRING}, "element type string"),
    ],
)
def test_unsupported_modes(op, operands, attributes, cause):
    with pytest.raises(UnsupportedError, match=f'"the node": .*{cause}'):
        convert(typed(one_node(op, *operands, **attributes)[0]))


def test_an_attribute_that_the_converter_does_not_read():
    with pytest.raises(UnsupportedError, match='the attribute "value_string" is not supported'):
        convert(typed(make_model([node("Constant", "", value_string="text")], {})))


def test_an_enormous_constant_is_not_computed():
    nodes = [node("ConstantOfShape", "big", "a"), node("ArgMax", "a", "b"), node("Expand", "x b")]
    with pytest.raises(UnsupportedError, match="limit"):
        convert(typed(make_model(nodes, {"x": X}, {"big": [2**36]})))
    nodes[1:2] = [node("ReduceSum", "a", "sum"), node("Cast", "sum", "b", to=TensorProto.INT64)]
    with pytest.raises(UnsupportedError, match="computed from a tensor of"):
        convert(typed(make_model(nodes, {"x": X}, {"big": [2**36]})))
