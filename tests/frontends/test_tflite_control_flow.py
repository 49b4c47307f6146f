"""Subgraphs, and operands that decide a shape, from a saved file and against LiteRT."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close
from tests.frontends.tflite_models import Net, interpreter, invoke, options


def compare(net, folder, *calls):
    path = net.save(folder)
    tw.compile(path, log=False).save(folder / "m.twm")
    model = tw.load(folder / "m.twm")
    for changes in calls:
        arrays = [np.asarray(changes.get(n, x), x.dtype) for n, x in enumerate(net.feeds.values())]
        for ours, theirs in zip(
            model.run(dict(zip(net.feeds, arrays))), invoke(interpreter(path), arrays), strict=True
        ):
            assert_close(ours, theirs, 1e-5, 1e-5)


def branching(second="NEG"):
    net = Net()
    (then, yes), (otherwise, no) = net.inner(), net.inner()
    then.op("CONCATENATION", [x := then.input((2, 3)), x], options("Concatenation"))
    otherwise.op(second, [otherwise.input((2, 3))])
    settings = options("If", thenSubgraphIndex=yes, elseSubgraphIndex=no)
    net.op("TANH", [net.op("IF", [net.input((), "bool"), net.input((2, 3))], settings, dtype="float32", inner=True)])
    return net


def test_branches_of_different_shapes(tmp_path):
    compare(branching(), tmp_path, {0: True}, {0: False})


def test_a_loop_whose_value_grows(tmp_path):
    net = Net()
    (test, asks), (body, steps) = net.inner(), net.inner()
    test.op("LESS", [test.input((), "int32"), test.input((), "int32")], dtype="bool")
    test.input((1, 3))
    count, limit, rows = body.input((), "int32"), body.input((), "int32"), body.input((1, 3))
    body.op("ADD", [count, 1], options("Add"))
    body.graph.outputs.append(limit.index)
    total = body.op("SUM", [rows, [0]], options("Reducer", keepDims=True), inner=True)
    body.op("CONCATENATION", [rows, total], options("Concatenation"))
    settings = options("While", condSubgraphIndex=asks, bodySubgraphIndex=steps)
    operands = [0, net.input((), "int32"), net.input((1, 3))]
    net.op("WHILE", operands, settings, dtype=["int32", "int32", "float32"], count=3)
    compare(net, tmp_path, {0: 0}, {0: 1}, {0: 6})


def test_what_is_wrong_in_a_subgraph_is_named(tmp_path):
    with pytest.raises(tw.UnsupportedError, match="Warp"):
        tw.compile(branching("Warp").save(tmp_path))
    for number, message in ((0, "subgraph 0 runs itself"), (9, "number 9 of the subgraphs")):
        (net := branching()).graph.operators[0].builtinOptions.elseSubgraphIndex = number
        with pytest.raises(tw.ModelError, match=message):
            tw.compile(net.save(tmp_path))


@pytest.mark.parametrize(
    ("operator", "settings", "choices"),
    [
        ("RESHAPE", None, [[[4, -1]], [[2, 12]]]),
        ("TRANSPOSE", None, [[[0, 3, 1, 2]], [[3, 2, 1, 0]]]),
        ("TILE", None, [[[1, 2, 1, 3]], [[2, 1, 1, 1]]]),
        ("PAD", None, [[[[0, 0], [1, 2], [0, 3], [0, 0]]], [[[1, 0]] * 4]]),
        ("MIRROR_PAD", options("MirrorPad", mode=1), [[[[0, 0], [1, 2], [0, 3], [0, 0]]], [[[1, 0]] * 4]]),
        ("MIRROR_PAD", options("MirrorPad", mode=0), [[[[0, 0], [1, 1], [0, 2], [0, 0]]], [[[0, 0]] * 4]]),
        ("SLICE", None, [[[0, 1, 0, 1], [1, -1, 2, 3]], [[0, 0, 2, 0], [-1, 2, -1, 1]]]),
        ("SUM", options("Reducer"), [[[1, -1]], [[2, 0]]]),
        ("EXPAND_DIMS", None, [[0], [-1], [2]]),
        ("CUMSUM", options("Cumsum"), [[1], [-1]]),
        ("RESIZE_BILINEAR", options("ResizeBilinear", halfPixelCenters=True), [[[5, 2]], [[1, 7]]]),
        ("RESIZE_NEAREST_NEIGHBOR", options("ResizeNearestNeighbor", alignCorners=True), [[[5, 2]], [[1, 7]]]),
    ],
)
def test_operands_that_are_inputs(tmp_path, operator, settings, choices):
    net = Net()
    net.op(operator, [net.input((1, 2, 3, 4)), *[net.input(np.array(x, np.int32)) for x in choices[0]]], settings)
    compare(net, tmp_path, *[dict(enumerate(operands, 1)) for operands in choices])


def test_a_range_and_pieces_that_inputs_decide(tmp_path):
    net = Net()
    numbers = net.op("RANGE", [1, net.input((), "int32"), net.input((), "int32")])
    net.op("SPLIT_V", [numbers, net.input((2,), "int32"), 0], options("SplitV", numSplits=2), count=2)
    compare(net, tmp_path, {0: 9, 1: 2, 2: [1, -1]}, {0: -8, 1: -3, 2: [-1, 2]})


def test_random_numbers_have_their_distributions(tmp_path):
    net, settings = Net(), options("Random", seed=3)
    for operator in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        net.op(operator, [[100, 200]], settings, dtype="float32")
    net.op("MULTINOMIAL", [net.input(np.log(np.float32([[1, 3]]))), 20_000], settings, dtype="int64")
    model = tw.compile(net.save(tmp_path), log=False)
    uniform, normal, drawn = model.run(net.feeds)
    assert_close(
        np.float64([uniform.mean(), normal.mean(), normal.std(), drawn.mean()]), np.array([0.5, 0, 1, 0.75]), 0, 0.03
    )
    assert (model.run(net.feeds)[0] != uniform).any()
