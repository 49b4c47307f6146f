"""Resize and Upsample against ONNX Runtime and values worked out on paper, and what they become in the graph."""

import random
from typing import get_args

import numpy as np
import pytest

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
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx import OnnxModel
from tilewright.frontends.recipes.resizing import Policy, Transformation
from tilewright.relay_like.patterns import Pattern, classify

IMAGE = floats(2, 3, 10, 7)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
METHODS = [
    *({"nearest_mode": each} for each in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


def scales(*values):
    return None, np.float32(values)


def sizes(*values):
    return None, None, np.int64(values)


def matches_reference(*arguments, **options):
    model, feeds = one_node(*arguments, **options)
    assert_close(run_model(model, feeds)[0], run_reference(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: "-".join(map(str, method.values())))
def test_each_method_with_each_transformation(method, transformation):
    for target in (scales(1, 1, 0.25, 2), sizes(2, 3, 23, 3)):
        matches_reference("Resize", IMAGE, *target, coordinate_transformation_mode=transformation, **method)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_old_opsets(mode):
    matches_reference("Upsample", IMAGE, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    matches_reference("Upsample", IMAGE, np.float32([1, 1, 2.5, 3]), opset=9, mode=mode)
    matches_reference("Resize", IMAGE, np.float32([1, 1, 0.6, 1.5]), opset=10, mode=mode)
    empty, transformation = np.float32([]), {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    matches_reference("Resize", IMAGE, empty, empty, np.int64([2, 3, 4, 16]), opset=11, mode=mode, **transformation)


def test_a_scale_is_the_fraction_that_it_stands_for():
    x, options = np.arange(10), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert run_node("Resize", x, *scales(0.6), **options).tolist() == [0, 1, 3, 5, 6, 8]
    assert run_node("Resize", x, *scales(0.7), **options).tolist() == [0, 1, 2, 4, 5, 7, 8]


def test_cropping():
    x = np.float32([0, 10, 20, 30, 40])
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    for roi, target, expected in [
        ([0.4, 1], sizes(4), [16, 24, 32, 40]),
        ([1.5, -0.5], sizes(5), [-1, 40, 20, 0, -1]),
        ([0.25, 0.5], sizes(1), [15]),
        ([0, 0.5], scales(2), [0, 5, 10, 15, 20]),  # The specification scales the region, not the whole input.
    ]:
        assert_close(run_node("Resize", x, np.float32(roi), *target[1:], **options), np.float32(expected))


def test_other_dtypes():
    options = {"coordinate_transformation_mode": "align_corners"}
    for dtype in ("float16", "float64", "uint8", "int32"):
        result = run_node("Resize", np.array([0, 2], dtype), *sizes(4), mode="linear", **options)
        expected = [0, 2 / 3, 4 / 3, 2] if "float" in dtype else [0, 1, 1, 2]
        assert_close(result, np.array(expected, dtype), rtol=1e-12, atol=0)
    overshooting = run_node("Resize", np.uint8([0, 0, 255, 255]), *sizes(7), mode="cubic", **options)
    assert overshooting.tolist() == [0, 0, 0, 128, 255, 255, 255]
    assert run_node("Resize", np.int64([2**62 + 1, 3]), *sizes(3), **options).tolist() == [2**62 + 1, 2**62 + 1, 3]
    assert run_node("Resize", np.array([True, False]), *scales(2)).tolist() == [True, True, False, False]


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_empty_tensors(mode):
    assert run_node("Resize", floats(0, 3), *scales(1, 2), mode=mode).shape == (0, 6)
    assert run_node("Resize", floats(2, 3), *sizes(0, 5), mode=mode).shape == (0, 5)


def test_nearest_by_whole_factors_is_a_view():
    model, feeds = one_node("Resize", IMAGE, *scales(1, 1, 0.5, 3))
    assert {classify(each) for each in OnnxModel.load(model).to_graph({}).nodes} == {Pattern.VIEW}
    assert_close(run_model(model, feeds)[0], IMAGE[:, :, ::2].repeat(3, axis=3))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_between_convolutions(mode):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Resize", "a - scales", "b", mode=mode),
        node("Conv", "b w", pads=[1] * 4),
    ]
    feeds = {"x": floats(1, 16, 5, 6)}
    model = make_model(nodes, feeds, {"w": floats(16, 16, 3, 3) / 12, "scales": np.float32([1, 1, 2, 2])})
    assert_close(run_model(model, feeds)[0], run_reference(model, feeds)[0], atol=1e-5)


def test_an_interpolated_constant_is_folded():
    nodes = [node("Transpose", "table", "t"), node("Resize", "t - - sizes", "r", mode="linear"), node("Add", "x r")]
    feeds = {"x": floats(90, 80)}
    model = make_model(nodes, feeds, {"table": floats(9, 8), "sizes": np.int64([90, 80])})
    assert [each.op for each in OnnxModel.load(model).to_graph({}).nodes] == ["add"]
    assert_close(run_model(model, feeds)[0], run_reference(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("operands", "options", "error", "cause"),
    [
        ((), {}, ModelError, "either scales or sizes"),
        ((*scales(1, 2), np.int64([2, 6])), {}, ModelError, "either scales or sizes"),
        (scales(2), {}, ModelError, "scales has 1 entries, and needs 2"),
        (scales(1, np.nan), {}, ModelError, "positive and finite"),
        (sizes(2, -1), {}, ModelError, "cannot be resized to -1"),
        (sizes(2, 2), {"axes": [1, -1]}, ModelError, "twice"),
        (sizes(2, 2), {"coordinate_transformation_mode": "tf_crop_and_resize"}, ModelError, "needs a roi"),
        (scales(1, 1e30), {}, UnsupportedError, "the limit is"),
        (sizes(2, 2), {"mode": "area"}, UnsupportedError, '"area" is not one of nearest, linear, cubic'),
        (sizes(2, 2), {"coordinate_transformation_mode": "x"}, UnsupportedError, "not one of half_pixel"),
    ],
)
def test_refusals(operands, options, error, cause):
    model, _ = one_node("Resize", floats(2, 3), *operands, **options)
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    with pytest.raises(error, match=cause):
        OnnxModel.load(model).to_graph({})


def test_scales_may_be_an_input():
    feeds = {"x": IMAGE, "scales": np.float32([1, 1, 2, 2])}
    [result] = run_model(make_model([node("Resize", "x - scales")], feeds), feeds)
    assert_close(result, IMAGE.repeat(2, axis=2).repeat(2, axis=3))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 6)) for n in range(150)])
def test_a_file_for_any_sizes_and_scales_gives_what_a_build_for_each_does(seed, tmp_path):
    rng = random.Random(seed)
    mode, by_sizes = rng.choice(["nearest", "linear", "cubic"]), rng.random() < 0.5
    transformation = rng.choice([each for each in get_args(Transformation) if each != "tf_half_pixel_for_nn"])
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    attributes |= {"antialias": rng.randrange(2), "exclude_outside": rng.randrange(2)} if mode != "nearest" else {}
    attributes |= {"keep_aspect_ratio_policy": rng.choice(get_args(Policy))} if by_sizes else {}
    nodes = [node("Resize", "x roi - sizes" if by_sizes else "x roi scales", **attributes)]

    def draw():
        x = floats(2, rng.randint(1, 9), rng.randint(1, 9))
        x[0, 0, 0] = np.inf if attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch" else 0
        sizes = {"sizes": np.int64([2, rng.randint(1, 12), rng.randint(1, 12)])}
        scales = {"scales": np.float32([1, rng.choice([0.6, 1, 2, 1.7]), rng.uniform(1, 3)])}
        return x, {"roi": np.float32([0, 0.1, -0.2, 1, 0.8, 1.1]), **(sizes if by_sizes else scales)}

    x, operands = draw()
    source = make_model(nodes, {"x": x, **operands})
    for dim, name in zip(source.graph.input[0].type.tensor_type.shape.dim[1:], "hw"):
        dim.dim_param = name
    tw.compile(source, log=False).save(tmp_path / "m.twm")
    for x, operands in (draw() for _ in range(3)):
        expected = tw.compile(make_model(nodes, {"x": x}, operands), log=False)(x)
        # The infinity in the first image must not reach the second.
        assert_close(tw.load(tmp_path / "m.twm").run({"x": x, **operands})[0][1:], expected[1:], 1e-5, 1e-5)
