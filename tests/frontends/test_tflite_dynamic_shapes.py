"""TFLite models with dynamic dimensions, against LiteRT at several sizes."""

import numpy as np

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.onnx_models import assert_close
from tests.frontends.tflite_models import Net, interpreter, invoke, options, schema


def open_input(net, shape, signature):
    x = net.input(shape, name="x")
    net[x].shapeSignature = signature
    return x


def compare(model, path, net, *shapes):
    for x in map(net.random, shapes):
        for ours, theirs in zip(model.run({"x": x}), invoke(interpreter(path), [x]), strict=True):
            assert_close(ours, theirs)


def test_one_build_slices_and_broadcasts_by_the_real_sizes(tmp_path):
    net = Net()
    x = open_input(net, (1, 1, 3), [-1, -1, 3])
    shape = net.op("SHAPE", [x], options("Shape", outType=schema.TensorType.INT32), dtype="int32", shape=(3,))
    net.op("BROADCAST_ARGS", [shape, [1, 1, 1, 3]])
    net.op("STRIDED_SLICE", [x, [0, -1, 0], [0, 0, 3], [1, -2, 1]], options("StridedSlice", endMask=3))
    net.op("STRIDED_SLICE", [x, [0, -1], [0, 0], [1, 1]], options("StridedSlice", endMask=1, shrinkAxisMask=2))
    net.op("SLICE", [x, [0, 0, 1], [-1, -1, 2]])
    net.op("RESHAPE", [x, np.int32([-1, 3])])
    path = net.save(tmp_path)
    compare(one_build(path, tmp_path), path, net, (1, 1, 3), (2, 2, 3), (3, 7, 3))


def test_squeezing_all_axes_depends_on_the_sizes(tmp_path):
    net = Net()
    net.op("SQUEEZE", [open_input(net, (2, 1), [2, -1])], options("Squeeze"))
    path = net.save(tmp_path)
    model = tw.compile(path, log=False)
    assert "SQUEEZE" in model.report.requirements[0]
    compare(model, path, net, (2, 1), (2, 3))
