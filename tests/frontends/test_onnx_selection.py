"""Scatters, scans, and the operators whose values decide a shape, against ONNX Runtime, NumPy and paper."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, one_node, run_node, run_reference
from tilewright.errors import ExecutionError, ModelError


def with_inputs(op, *arrays, outputs="y", opset=20, **attributes):
    """One node, all of whose operands are inputs of the model; and its feeds."""
    feeds = {f"x{n}": np.asarray(array) for n, array in enumerate(arrays)}
    return make_model([node(op, " ".join(feeds), outputs, **attributes)], feeds, outputs=outputs, opset=opset), feeds


def run(model, feeds, opt_level=2):
    return tw.compile(model, threads=2, log=False, opt_level=opt_level).run(feeds)


def check(model, feeds, opt_level=2):
    for actual, expected in zip(run(model, feeds, opt_level), run_reference(model, feeds), strict=True):
        assert_close(actual, expected)


def sparse(*shape, dtype="float32"):
    return (floats(*shape) * 1.2).astype("int64").astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9,), "bool"), ((3, 1, 5), "float32"), ((4, 6), "uint8"), ((2, 0), "int64")]
)
@pytest.mark.parametrize("opt_level", [0, 2])
def test_nonzero(shape, dtype, opt_level):
    x = sparse(*shape, dtype=dtype)
    assert_close(run(*one_node("NonZero", x), opt_level)[0], np.array(np.nonzero(x), "int64"))


def test_nonzero_follows_the_values_from_call_to_call():
    model = tw.compile(one_node("NonZero", floats(3))[0], log=False)
    for x, expected in [([0, np.nan, -0.0], [1]), ([0, 0, 0], []), ([2, 0, 0], [0]), ([1, 1, 1], [0, 1, 2])]:
        assert_close(model(np.float32(x)), np.int64([expected]))


def test_nonzero_of_a_scalar_has_no_rows():
    assert run_node("NonZero", np.array(3, "float32")).shape == (0, 1)


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("condition", [[0, 1, 1], [0, 0], []])
def test_compress(attributes, condition):
    x, condition = floats(3, 4), np.array(condition, bool)
    [result] = run(*with_inputs("Compress", x, condition, **attributes))
    assert_close(result, np.compress(condition, x, **attributes))


def test_a_constant_condition_leaves_one_program(tmp_path):
    x, condition = floats(2, 100), floats(100) > 0
    tw.compile(one_node("Compress", x, condition, axis=1)[0], log=False).save(tmp_path / "m.twm")
    assert_close(tw.load(tmp_path / "m.twm")(x), x[:, condition])


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize(("attributes", "dtype"), [({}, "float32"), ({"axis": 0}, "int8"), ({"axis": -2}, "int64")])
def test_unique(attributes, dtype, ascending):
    x = np.tile(sparse(5, 4, 2, dtype=dtype), (2, 2, 1))
    check(*one_node("Unique", x, outputs="y first inverse counts", sorted=ascending, **attributes), 2 * ascending)


def test_unique_of_nan_and_of_nothing():
    assert_close(run_node("Unique", np.float32([np.nan, 0, -0.0, np.nan, -1])), np.float32([-1, 0, np.nan]))
    assert_close(run_node("Unique", floats(2, 0)), floats(0))
    assert_close(run_node("Unique", floats(2, 0), axis=0), floats(1, 0))


def detections(batch, classes, count):
    """Whole coordinates, so that no overlap is near a threshold by rounding; some boxes are flipped or empty."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 30, (batch, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-12, 13, corners.shape)], axis=-1).astype("float32")
    return boxes, rng.integers(0, 50, (batch, classes, count)).astype("float32") / 50


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_thresholds_that_change(centred):
    boxes, scores = detections(2, 30, 150)
    model, feeds = with_inputs(
        "NonMaxSuppression", boxes, scores, np.int64([1]), np.float32([0]), np.float32([0]), center_point_box=centred
    )
    compiled = tw.compile(model, threads=2, log=False, opt_level=2 * centred)
    for limit, overlap, bar in [(2**63 - 1, 0.25, 0.1), (3, 0.5, 0.5), (-1, 0.5, 0), (9, 0, 2), (200, 0, -1)]:
        feeds |= {"x2": np.int64([limit]), "x3": np.float32([overlap]), "x4": np.float32([bar])}
        assert_close(compiled.run(feeds)[0], run_reference(model, feeds)[0])


@pytest.mark.parametrize("count", [0, 1, 33])
@pytest.mark.parametrize("given", [0, 1, 2])
def test_suppression_with_constants_and_defaults(count, given):
    feeds = dict(zip(("boxes", "scores"), detections(1, 2, count)))
    constants = dict([("limit", np.int64([7])), ("overlap", np.float32([0.3]))][:given])
    check(make_model([node("NonMaxSuppression", " ".join([*feeds, *constants]))], feeds, constants), feeds)


def test_suppression_reaches_a_box_behind_many_that_are_dropped():
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, 300, 1))
    boxes[0, 290] += 5
    [result] = run(*with_inputs("NonMaxSuppression", boxes, np.ones((1, 1, 300), "float32"), np.int64([2])))
    assert_close(result, np.int64([[0, 0, 0], [0, 0, 290]]))


@pytest.mark.full
def test_suppression_of_many_boxes():
    boxes, scores = detections(1, 80, 20_000)
    check(*with_inputs("NonMaxSuppression", boxes, scores, np.int64([100]), np.float32([0.5]), np.float32([0.05])))


def test_each_version_of_top_k():
    x = sparse(3, 9)
    check(*one_node("TopK", x, outputs="y at", k=2, opset=9))
    check(*one_node("TopK", x, np.int64([2]), outputs="y at", axis=0, opset=10))
    check(*with_inputs("TopK", x, np.int64([4]), outputs="y at", largest=0))


def test_each_version_of_scatter():
    operands = floats(3, 2), np.int64([[2, -3], [1, 1]]), floats(2, 2)
    check(*with_inputs("Scatter", *operands, opset=9))
    check(*with_inputs("ScatterElements", *operands, opset=11))
    check(*with_inputs("ScatterND", floats(3, 4), operands[1], floats(2), opset=18, reduction="max"))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float16", "float64"])
def test_a_scattered_mean_does_not_overflow(dtype):
    limits = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    x = np.array([limits.max, limits.min, 1, 5], dtype)
    updates = np.array([limits.max, limits.min, 2], dtype)
    [result] = run(*with_inputs("ScatterElements", x, np.int64([0, 1, 2]), updates, opset=29, reduction="mean"))
    np.testing.assert_array_equal(result, np.array([limits.max, limits.min, 1 if "int" in dtype else 1.5, 5], dtype))


def test_tensor_scatter():
    cache, update = np.zeros((2, 1, 4), "int32"), np.int32([[[1, 2]], [[3, 4]]])
    [result] = run(*with_inputs("TensorScatter", cache, update, np.int64([1, 7]), axis=-1, mode="circular", opset=24))
    assert_close(result, np.int32([[[0, 1, 2, 0]], [[4, 0, 0, 3]]]))
    model, feeds = with_inputs("TensorScatter", cache, update, np.int64([2, 0]), axis=-1, opset=24)
    compiled = tw.compile(model, log=False)
    assert_close(compiled.run(feeds)[0], np.int32([[[0, 0, 1, 2]], [[3, 4, 0, 0]]]))
    for stray in (3, -1):
        with pytest.raises(ExecutionError, match="out of range"):
            compiled.run(feeds | {"x2": np.int64([0, stray])})


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis):
    axes = {"time_axis": time_axis, "batch_axis": 1 - time_axis}
    model, feeds = with_inputs("ReverseSequence", floats(4, 4, 3), np.int64([0, 4, 1, 3]), **axes)
    check(model, feeds)
    compiled = tw.compile(model, log=False)
    for stray in (5, -1):
        with pytest.raises(ExecutionError, match="out of range"):
            compiled.run(feeds | {"x1": np.int64([1, 1, stray, 1])})


def test_max_unpool():
    x, indices = floats(2, 2, 2), np.int64([0, 2, 3, 5, 6, 8, 10, 11]).reshape(2, 2, 2)
    window = {"kernel_shape": [2], "strides": [2]}
    check(*with_inputs("MaxUnpool", x, indices, pads=[1, 0], **window))
    check(*with_inputs("MaxUnpool", x, indices, np.int64([2, 2, 5]), **window))
    with pytest.raises(ExecutionError, match="out of range"):
        run(*with_inputs("MaxUnpool", x, indices - 1, **window))


def test_the_importer_leaves_loops_over_constants_to_kernels():
    nodes = [node("CumSum", "c axis", "sums"), node("Add", "x sums")]
    feeds = {"x": np.float32([10, 20, 30])}
    [result] = run(make_model(nodes, feeds, {"c": np.float32([1, 2, 3]), "axis": np.int32(-1)}), feeds)
    assert_close(result, np.float32([11, 23, 36]))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("TopK", [floats(3), np.int64([-1])], {"outputs": "y at"}, "negative"),
        ("TopK", [floats(3), np.int64([4])], {"outputs": "y at"}, "only 3 elements"),
        ("CumSum", [floats(3), np.int64(1)], {}, "no axis 1"),
        ("Compress", [floats(2), np.array([False, False, True])], {}, "past the end"),
        ("ReverseSequence", [floats(2, 1), np.int64([3])], {}, "length 3 is not from 0 to 2"),
        ("ReverseSequence", [floats(2, 2), np.int64([1, 1])], {"batch_axis": 0}, "not the first two"),
        ("NonMaxSuppression", [floats(1, 3, 4), floats(1, 2, 4)], {}, r"not \[batch, boxes, 4\]"),
        ("MaxUnpool", [floats(1, 1, 2), np.int64([[[0, 1]]])], {"kernel_shape": [2, 2]}, "do not all fit"),
    ],
)
def test_mistakes(op, operands, attributes, message):
    with pytest.raises(ModelError, match=message):
        run_node(op, *operands, **attributes)
