"""Operators that read images where other tensors say, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import tilewright as tw
from tests.frontends.onnx_models import floats, run_model
from tests.frontends.onnx_sweeps import applied, check, combinations
from tilewright.runtime.model import bind

IMAGES = floats(2, 4, 9, 7)
# Inside, tiny, over the edges, outside, and backwards.
BOXES = np.float32([[1, 2, 11, 15], [3.2, 3.1, 3.4, 3.3], [-5, -4, 20, 22], [40, 40, 50, 50], [9, 9, 2, 4]])
OWNERS = np.int64([0, 1, 1, 0, 1])


@pytest.mark.parametrize(
    ("mode", "padding", "align"),
    combinations(["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [0, 1], quick=(4, 7, 15)),
)
def test_grid_sample(mode, padding, align):
    grid = floats(2, 5, 6, 2) * 1.5
    expected = functional.grid_sample(torch.from_numpy(IMAGES), torch.from_numpy(grid), mode, padding, bool(align))
    model, feeds = applied("GridSample", IMAGES, grid, opset=16, mode=mode, padding_mode=padding, align_corners=align)
    check(model, feeds, [expected], levels=[2 * align])


@pytest.mark.full
@pytest.mark.parametrize(("sizes", "mode"), [((5,), "cubic"), ((3, 1, 4), "linear"), ((2, 3, 2, 2), "linear")])
def test_grid_sample_in_other_ranks(sizes, mode):
    x, grid = floats(1, 2, *sizes), floats(1, *[2] * len(sizes), len(sizes))
    model, feeds = applied("GridSample", x, grid, mode=mode, padding_mode="reflection")
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds), levels=[2])


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, np.nan]), ("border", [3, 1, 3, np.nan])])
def test_wild_coordinates(padding, expected):
    grid = np.float32([np.inf, -np.inf, 1e30, np.nan]).reshape(1, 4, 1)
    check(
        *applied("GridSample", np.float32([[[1, 2, 3]]]), grid, padding_mode=padding), [np.float32([[expected]])], [2]
    )


def test_the_nearest_integer_keeps_its_bits():
    x, grid = np.int64([[[2**62 + 1, 7]]]), np.float32([[[-0.6], [0.6], [3]]])
    check(*applied("GridSample", x, grid, mode="nearest"), [np.int64([[[2**62 + 1, 7, 0]]])], [2])


@pytest.mark.parametrize(("mode", "ratio", "opset"), combinations(["avg", "max"], [0, 2], [10, 16], quick=(1, 7)))
def test_roi_align(mode, ratio, opset):
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    check(*applied("RoiAlign", IMAGES, BOXES, OWNERS, opset=opset, **options), levels=[2 * (opset == 16)])


@pytest.mark.parametrize("ratio", [0, 2])
def test_no_boxes(ratio):
    model, feeds = applied("RoiAlign", IMAGES, BOXES[:0], OWNERS[:0], sampling_ratio=ratio)
    check(model, feeds, [floats(0, 4, 1, 1)])


@pytest.mark.parametrize("owner", [-1, 2])
def test_a_box_in_an_image_that_does_not_exist(owner):
    with pytest.raises(tw.TilewrightError, match="out of range"):
        run_model(*applied("RoiAlign", IMAGES, BOXES[:1], np.int64([owner]), sampling_ratio=1))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_boxes_of_any_size_share_one_program(mode):
    x = floats(1, 19, 23, 30)
    corners = np.sort(np.random.default_rng(0).uniform(-40, 70, (30, 2, 2)), axis=1)
    boxes = np.float32([*corners.reshape(-1, 4), *corners.reshape(-1, 4).round()])
    options = {"mode": mode, "output_height": 3, "output_width": 4}
    model, feeds = applied("RoiAlign", x, boxes, np.zeros(60, np.int64), opset=16, **options)
    check(model, feeds, levels=[2])
    assert bind(tw.compile(model, log=False), feeds)[0].program.steps  # A partitioned model has no one program.


def test_absurd_boxes_cost_no_more_than_the_image():
    """Of the first box's 1e10 samples, 10 x 8 lie within a pixel of the image."""
    boxes = np.float32([[0, 0, 1e5, 1e5], [-1e30, -1e30, 1e30, 1e30], [0, 0, np.inf, 5], [0, np.nan, 3, 5]])
    model, feeds = applied("RoiAlign", np.ones((1, 1, 9, 7), np.float32), boxes, np.zeros(4, np.int64))
    [result] = run_model(model, feeds)
    np.testing.assert_allclose(result.ravel(), [80e-10, 0, np.nan, np.nan], rtol=1e-5)


def test_max_roi_pool():
    boxes = np.concatenate([OWNERS[:, None].astype("float32"), BOXES], 1)
    check(*applied("MaxRoiPool", IMAGES - 2, boxes, opset=20, pooled_shape=[3, 2], spatial_scale=0.5), levels=[2])


@pytest.mark.parametrize(("group", "offset_group"), combinations([1, 2], [1, 2], quick=[1]))
def test_deform_conv(group, offset_group):
    weights, offsets = floats(6, 4 // group, 3, 2), floats(2, offset_group * 12, 4, 6) * 2
    options = {
        "group": group,
        "offset_group": offset_group,
        "strides": [2, 1],
        "pads": [1, 0, 0, 1],
        "dilations": [1, 2],
    }
    check(
        *applied("DeformConv", IMAGES, weights, offsets, floats(6), floats(2, offset_group * 6, 4, 6), **options),
        levels=[2],
    )


@pytest.mark.parametrize(
    ("op", "operands", "cause"),
    [
        ("GridSample", [floats(2, 3, 3, 3)], "does not hold a point"),
        ("RoiAlign", [BOXES[:, :3], OWNERS], "boxes of 4 floats"),
        ("RoiAlign", [BOXES, OWNERS[:2]], "there are 5 boxes"),
        ("DeformConv", [floats(1, 4, 1, 1), floats(2, 2, 9, 6)], r"offsets must have shape \[2, 2, 9, 7\]"),
    ],
)
def test_refusals(op, operands, cause):
    with pytest.raises(tw.ModelError, match=cause):
        run_model(*applied(op, IMAGES, *operands))
