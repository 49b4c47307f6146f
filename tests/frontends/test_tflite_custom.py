"""The custom operators of SSD and of MediaPipe."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tilewright as tw
from tests.frontends.tflite_models import VALID, Net, assert_same, interpreter, invoke, options

BOXES = 60


def detector(dtype="float32", background=1, coordinates=4, **settings):
    net = Net()
    settings = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_iou_threshold": 0.3,
        "nms_score_threshold": 0.25,
        "y_scale": 10.0,
        "x_scale": 8.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        **settings,
    }
    anchors, shape = net.rng.uniform(0.2, 0.8, (BOXES, 4)), (1, BOXES, settings["num_classes"] + background)
    if dtype == "uint8":  # Few scores, so that many are equal, also to the threshold.
        scores = net.input(net.rng.integers(0, 5, shape).astype(dtype), q=(0.25, 0))
        operands = [net.input((1, BOXES, coordinates), dtype, (0.02, 120)), scores]
        operands.append(net.constant((anchors * 255).astype(dtype), (1 / 255, 0)))
    else:
        operands = [net.input((1, BOXES, coordinates)), net.input(shape), net.constant(anchors.astype(dtype))]
    net.op("TFLite_Detection_PostProcess", operands, dtype="float32", count=4)
    net.graph.operators[0].customOptions = list(flexbuffers.Dumps(settings))
    return net


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "uint8", "max_detections": 70, "nms_score_threshold": 1.0},
        {"dtype": "uint8", "use_regular_nms": True, "detections_per_class": 4, "background": 0},
        {"max_classes_per_detection": 2, "coordinates": 6},
        *[
            pytest.param(each, marks=pytest.mark.full)
            for each in [
                {"use_regular_nms": True, "max_detections": 50, "nms_score_threshold": 1.0},
                {"use_regular_nms": True, "detections_per_class": 2, "max_classes_per_detection": 2},
                {"use_regular_nms": True, "nms_score_threshold": 9.0},
                {"nms_score_threshold": 9.0},
                {"num_classes": 1, "max_classes_per_detection": 2, "nms_iou_threshold": 1.0},
                {"dtype": "uint8", "num_classes": 40, "nms_score_threshold": 0.0},
            ]
        ],
    ],
    ids=str,
)
def test_detections(tmp_path, settings):
    net = detector(**settings)
    *expected, count = invoke(interpreter(path := net.save(tmp_path)), list(net.feeds.values()))
    # LiteRT does not write the other rows.
    width = 1 if settings.get("use_regular_nms") else settings.get("max_classes_per_detection", 1)
    box, place = np.divmod(np.arange(expected[1].size), width)
    for each in expected:
        each[0, (box >= count) | (place >= settings.get("num_classes", 3))] = 0
    model = tw.compile(path, log=False, threads=1)
    assert_same(model, model.run(net.feeds), [*expected, count], tolerance=1e-7)


def test_what_is_wrong_with_a_detector_is_named(tmp_path):
    for settings, message in [({"background": 2}, "3 classes"), ({"nms_iou_threshold": 0.0}, "nms_iou_threshold")]:
        with pytest.raises(tw.ModelError, match=message):
            tw.compile(detector(**settings).save(tmp_path))
    (net := detector()).graph.operators[0].customOptions = [1, 2, 3]
    with pytest.raises(tw.ModelError, match="options are missing or damaged"):
        tw.compile(net.save(tmp_path))


@pytest.mark.parametrize(
    ("padding", "kernel", "strides", "crops"),
    [
        (1, (2, 2), (2, 2), [(0, 0), (0, 1)]),
        (1, (4, 3), (2, 1), [(1, 1), (1, 1)]),
        (2, (3, 2), (2, 3), [(0, 0), (0, 0)]),
    ],
)
def test_mediapipe_crops_a_transposed_convolution(tmp_path, padding, kernel, strides, crops):
    """LiteRT's reference kernels lack it. The crops are worked out by MediaPipe's rule, for an image of 4 by 5."""
    ours, theirs = nets = Net(), Net()
    (x, weights, bias), _ = [(n.input((2, 4, 5, 3)), n.weights((6, *kernel, 3)), n.weights((6,))) for n in nets]
    ours.op("Convolution2DTransposeBias", [x, weights, bias])
    ours.graph.operators[0].customOptions = list(struct.pack("<3i", padding, *strides[::-1]))
    sizes = [(size - 1) * step + taps for size, step, taps in zip((4, 5), strides, kernel)]
    settings = options("TransposeConv", padding=VALID, strideH=strides[0], strideW=strides[1])
    theirs.op("TRANSPOSE_CONV", [[2, *sizes, 6], weights, x, bias], settings, dtype="float32")
    [whole] = invoke(interpreter(theirs.save(tmp_path)), list(theirs.feeds.values()))
    rows, columns = (slice(before, size - after) for size, (before, after) in zip(sizes, crops))
    model = tw.compile(ours.save(tmp_path), log=False, threads=1)
    assert_same(model, model.run(ours.feeds), [whole[:, rows, columns]])
