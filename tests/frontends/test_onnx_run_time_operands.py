"""Operands that decide no shape stay tensors, so the model is not compiled again for each of their values."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, parse, run_node, run_reference
from tests.frontends.onnx_sweeps import applied, check
from tilewright.frontends.folding import FoldingBuilder


@pytest.fixture
def builders(monkeypatch):
    """Grows by one for each stage that is imported."""
    made, original = [], FoldingBuilder.__init__
    monkeypatch.setattr(FoldingBuilder, "__init__", lambda b, *args: made.append(b) or original(b, *args))
    return made


def test_a_moving_window_is_compiled_once(builders):
    nodes = [node("Slice", "x start end"), node("Range", "start end one", "positions")]
    feeds = {"x": floats(9, 2), "start": np.int64([0]), "end": np.int64([3])}
    model, counts = tw.compile(make_model(nodes, feeds, {"one": np.int64(1)}, outputs="y positions"), log=False), []
    for start in range(4):
        rows, positions = model.run(feeds | {"start": np.int64([start]), "end": np.int64([start + 3])})
        assert_close(rows, feeds["x"][start : start + 3])
        assert_close(positions, np.arange(start, start + 3))
        counts.append(len(builders))
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize("steps", [(1, -1), (2, -3), (-(2**63), 2**63 - 1)])
def test_slices_clamp_at_run_time(steps):
    feeds = {"x": floats(5, 4), "starts": np.int64([0, 0]), "ends": np.int64([0, 0])}
    source = make_model([node("Slice", "x starts ends axes steps")], feeds, {"axes": [0, 1], "steps": np.int64(steps)})
    model = tw.compile(source, log=False)
    for start, end in [(0, 2**62), (-1, -(2**63)), (-9, 3), (9, 1), (-9, -9)]:
        feeds |= {"starts": np.int64([start] * 2), "ends": np.int64([end] * 2)}
        assert_close(model.run(feeds)[0], run_reference(source, feeds)[0])


def test_the_end_of_a_slice_of_any_length_may_be_the_largest_integer(tmp_path):
    source = parse(
        "g (float[n] x, int64[1] end) => (float[?] y) { start = Constant<value_ints = [1]>() y = Slice(x, start, end) }"
    )
    (model := tw.compile(source, log=False)).save(tmp_path / "m.twm")
    for each, end in itertools.product((model, tw.load(tmp_path / "m.twm")), (3, -1, 2**63 - 1)):
        assert_close(each(floats(5), np.int64([end])), floats(5)[1:end])


@pytest.mark.parametrize("ends", [(10, 1, -4), (3, 3, 1), (5, 0, 2), (-(2**63), 2**63 - 1, 2**62)])
def test_ranges(ends):
    check(*applied("Range", *map(np.array, ends)), [np.int64(range(*ends))], levels=[2])


def test_a_range_that_stands_still():
    with pytest.raises(tw.ExecutionError, match="delta is 0"):
        check(*applied("Range", *map(np.array, (0, 5, 0))), [None])


def test_one_hot_wraps_negative_indices_from_opset_11():
    for opset, expected in [(9, [[0, 0], [1, 0]]), (11, [[0, 1], [1, 0]])]:
        assert run_node("OneHot", np.int64([-1, 0]), np.int64(2), np.int64([0, 1]), opset=opset).tolist() == expected
