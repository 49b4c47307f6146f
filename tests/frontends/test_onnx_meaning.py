"""What operators mean at the edges, on paper, and in older opsets, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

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
from tilewright.errors import ExecutionError
from tilewright.frontends.onnx import OnnxModel

IMAGE = floats(2, 4, 7, 6)
CHANNELS = [abs(floats(4)) + n for n in range(4)]
HUGE = 2**63 - 1


def case(op, opsets, *operands, **attributes):
    return [pytest.param(op, opset, operands, attributes, id=f"{op}-{opset}") for opset in opsets]


@pytest.mark.parametrize(
    ("op", "opset", "operands", "attributes"),
    [
        *case("Softmax", (7, 11, 13), IMAGE),
        *case("LogSoftmax", (7, 12, 13), IMAGE, axis=2),
        *case("Hardmax", (11, 13), IMAGE, axis=1),
        *case("Clip", (7,), IMAGE, min=-0.5),
        *case("Clip", (11, 13), IMAGE, None, np.float32(0.5)),
        *case("Pad", (7,), IMAGE, pads=[0, 0, 1, -2, 0, 1, -1, 3], value=1.5),
        *case("Pad", (11, 18), IMAGE, [0, 0, 2, -2, 0, 0, -1, 3], mode="reflect"),
        *case("Pad", (19,), IMAGE, [2, 1], None, [-1], mode="wrap"),
        *case("Slice", (7,), IMAGE, starts=[1, -3], ends=[HUGE, -1], axes=[1, 3]),
        *case("Slice", (10, 13), IMAGE, [-1, -100, 2], [-HUGE, -100, HUGE], [3, 2, 1], [-2, -1, HUGE]),
        *case("Squeeze", (7, 13), floats(1, 3, 1)),
        *case("Squeeze", (11,), floats(1, 3, 1), axes=[-1]),
        *case("Unsqueeze", (7, 11), IMAGE, axes=[4, 0]),
        *case("Split", (7, 11), IMAGE, axis=2, split=[3, 4], outputs="y z"),
        *case("Split", (7, 13), IMAGE, axis=3, outputs="y z w"),
        *case("Split", (18,), IMAGE, axis=2, num_outputs=3, outputs="y z w"),
        *case("Flatten", (7, 11), IMAGE, axis=4),
        *case("Reshape", (7, 14), IMAGE, [0, -1, 0]),
        *case("Tile", (7,), IMAGE, [1, 2, 1, 3]),
        *case("Expand", (8,), floats(3, 1), [2, 1, 4]),
        *case("Gather", (7, 13), IMAGE, [-1], axis=2),
        *case("GatherND", (12,), IMAGE, [[[-1, 2]], [[3, -7]]], batch_dims=1),
        *case("ReduceSum", (7, 11), IMAGE, axes=[1, 3], keepdims=0),
        *case("ReduceMean", (7, 13, 18), IMAGE),
        *case("ReduceL2", (11, 17), IMAGE, axes=[-1]),
        *case("ReduceLogSumExp", (11,), IMAGE * 1000, axes=[1], keepdims=0),
        *case("ArgMax", (7, 12), IMAGE.round(), axis=2),
        *case("Dropout", (7, 10, 12), IMAGE),
        *case("Gemm", (7, 11), floats(3, 2), floats(4, 3), floats(4), transA=1, transB=1, alpha=0.5, beta=2.0),
        *case("Pow", (12,), np.int32([2, -3]), [3, 2]),
        *case("Pow", (12,), np.int64([4, 9]), np.float32(0.5)),
        *case("Conv", (7, 11), IMAGE, floats(6, 2, 2, 3), floats(6), group=2, strides=[2, 2], auto_pad="SAME_LOWER"),
        *case("Conv", (11,), IMAGE, floats(3, 4, 1, 2), strides=[4, 3], auto_pad="SAME_UPPER"),
        *case("Conv", (11,), IMAGE, floats(3, 4, 3, 2), dilations=[2, 1], pads=[1, 0, 2, 3]),
        *case("MaxPool", (7, 12), IMAGE, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
        *case("MaxPool", (10,), IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
        *case("AveragePool", (7, 11, 19), IMAGE, kernel_shape=[3, 3], pads=[1, 2, 0, 1]),
        *case("BatchNormalization", (7, 9, 15), IMAGE, *CHANNELS),
        *case("InstanceNormalization", (7,), IMAGE, *CHANNELS[:2]),
        *case("GroupNormalization", (21,), IMAGE, *CHANNELS[:2], num_groups=2),
        *case("LRN", (7,), IMAGE, size=3, alpha=0.5),
        *case("PRelu", (7, 16), IMAGE, floats(4, 1, 1)),
        *case("Selu", (7,), IMAGE),
        *case("DepthToSpace", (7,), IMAGE, blocksize=2),
    ],
)
def test_against_onnx_runtime(op, opset, operands, attributes):
    model, feeds = one_node(op, *operands, opset=opset, **attributes)
    for result, expected in zip(run_model(model, feeds), run_reference(model, feeds), strict=True):
        assert_close(result, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_changes_meaning_with_the_opset(opset, share):
    assert_close(run_node("Softmax", np.zeros((2, 3, 4), "float32"), opset=opset), np.full((2, 3, 4), share, "float32"))


def test_group_norm_scales_whole_groups_in_opset_18():
    x, scale, bias = np.float32([[0, 2, 5, 1]]), np.float32([2, 3]), np.float32([10, 20])
    model, feeds = one_node("GroupNormalization", x, scale, bias, num_groups=2, epsilon=0.0, opset=18)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_close(run_model(model, feeds)[0], np.float32([[8, 12, 23, 17]]))


def test_negative_indices_at_run_time():
    feeds = {"i": np.int64([-1, -3, 0])}
    model = make_model([node("Gather", "data i")], feeds, {"data": [1, 2, 3, 4, 5]})
    assert run_model(model, feeds)[0].tolist() == [5, 3, 1]
    with pytest.raises(ExecutionError, match="out of range"):
        run_model(model, {"i": np.int64([0, 5, 0])})


def test_gather_nd_does_not_stray_into_the_next_row():
    feeds = {"i": np.int64([[0, 3]])}
    with pytest.raises(ExecutionError, match="out of range"):
        run_model(make_model([node("GatherND", "data i")], feeds, {"data": floats(2, 3)}), feeds)


def test_an_unnamed_part_of_a_split_keeps_its_share():
    x = np.arange(6, dtype="float32")
    assert run_model(make_model([node("Split", "x", "- y -")], {"x": x}, opset=13), {"x": x})[0].tolist() == [2, 3]


def test_batch_norm_takes_a_vector_as_one_channel():
    scale, bias, mean, variance = np.float32([[3], [1], [2], [4]])
    result = run_node("BatchNormalization", np.float32([0, 2, 6]), scale, bias, mean, variance, epsilon=0.0)
    assert result.tolist() == [-2, 1, 7]


def test_window_edges():
    x = np.arange(1, 10, dtype="float32").reshape(1, 1, 9)
    result = run_node("AveragePool", x, kernel_shape=[7], strides=[3], pads=[3, 3], ceil_mode=1, count_include_pad=1)
    assert_close(result, np.float32([[[10 / 7, 4, 39 / 7, 4]]]))


def test_an_empty_slice():
    assert_close(run_node("Slice", floats(10), [0], [5], [0], [-1]), floats(0))


def test_layer_norm_does_not_cancel():
    result = run_node("LayerNormalization", np.float32([80000, 80001, 80002, 80003]), np.ones(4, "float32"))
    assert_close(result, np.float32([-1.3416, -0.4472, 0.4472, 1.3416]), 1e-4)


def test_constants_fold_in_their_own_dtype():
    model = make_model([node("Div", "a b")], {}, {"a": [9007199254740993, -7], "b": [1, 2]})
    assert run_model(model, {})[0].tolist() == [9007199254740993, -3]


def test_zero_padding_before_a_max_pool_is_kept():
    feeds = {"x": np.float32([[[-1, -2, -3]]])}
    nodes = [node("Pad", "x pads", "p"), node("MaxPool", "p", kernel_shape=[2])]
    assert run_model(make_model(nodes, feeds, {"pads": [0, 0, 1, 0, 0, 1]}), feeds)[0].tolist() == [[[0, -1, -2, 0]]]


def test_formulas_hold_at_the_extremes():
    x = np.float32([-np.inf, -30, -1e-8, 1e-8, 89, np.inf, np.nan])
    with np.errstate(all="ignore"):
        for op, reference in [("Softplus", lambda x: np.logaddexp(x, 0)), ("Sinh", np.sinh), ("Cosh", np.cosh)]:
            assert_close(run_node(op, x), reference(x.astype("float64")).astype("float32"), atol=0)
    assert_close(run_node("ReduceL2", np.float16([300, 400]), keepdims=0), np.array(500, "float16"))
    assert run_node("ArgMax", np.float32([1, np.nan, 5])).tolist() == [1]


def test_shape_arithmetic_leaves_no_nodes():
    nodes = [
        node("Shape", "x", "shape"),
        node("Constant", "", "zero", value_int=0),
        node("Gather", "shape zero", "rows"),
        node("Unsqueeze", "rows first", "list"),
        node("ConstantOfShape", "one", "rest", value=numpy_helper.from_array(np.int64([-1]))),
        node("Concat", "list rest", "target", axis=0),
        node("Reshape", "x target", name="flatten"),
    ]
    model = OnnxModel.load(make_model(nodes, {"x": floats(5, 2, 3)}, {"first": [0], "one": [1]}))
    [only] = model.to_graph({}).nodes
    assert (only.op, only.attrs, only.sources) == ("reshape", {"shape": (5, 6)}, ("flatten",))


def test_a_large_constant_is_computed_only_for_a_shape():
    nodes = [node("Neg", "w", "negative"), node("ReduceMax", "negative", "top"), node("Expand", "x top")]
    feeds, weights = {"x": floats(1)}, {"w": np.arange(-3, 1000)}
    graph = OnnxModel.load(make_model(nodes, feeds, weights)).to_graph({})
    assert [(each.op, each.output.shape) for each in graph.nodes] == [("broadcast_to", (3,))]
    graph = OnnxModel.load(make_model(nodes, feeds, weights, outputs="negative")).to_graph({})
    assert [each.op for each in graph.nodes] == ["neg"]
