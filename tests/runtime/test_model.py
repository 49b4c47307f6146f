import re

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, make_model, node
from tests.small_models import WEIGHTS, X, Y, dense, unranked
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.runtime import Port
from tilewright.runtime import model as model_module


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_ports_and_both_ways_to_call():
    model = tw.compile(dense())
    assert (model.inputs, model.outputs) == ((Port("x", (2, 3), "float32"),), (Port("y", (2, 4), "float32"),))
    assert_close(model(X), Y)
    assert_close(*model.run({"x": X}), Y)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "input 'x' is missing"),
        ({"x": X, "z": X}, "there is no input 'z'"),
        ({"x": X.T}, "has shape (3, 2), but the model takes x: float32[2, 3]"),
        ({"x": X.ravel()}, "has shape (6,)"),
        ({"x": X.astype("float64")}, "has dtype float64, but must be float32"),
        ({"x": X.tolist()}, "not a list"),
        ([X], "takes a dict"),
    ],
)
def test_wrong_inputs(inputs, cause):
    with pytest.raises(tw.InputError, match=re.escape(cause)):
        tw.compile(dense()).run(inputs)


def test_a_wrong_number_of_inputs():
    with pytest.raises(tw.InputError, match="but got 2"):
        tw.compile(dense())(X, X)


def test_any_strides_alignment_and_byte_order():
    model = tw.compile(dense())
    unaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(X.shape)
    views = [np.asfortranarray(X), X.repeat(2, 1)[:, ::2], X[::-1].copy()[::-1], X.astype(">f4"), unaligned]
    for x in [*views, OnlyDLPack(X.copy()), OnlyDLPack(np.asfortranarray(X))]:
        assert_close(model(x), Y)
    assert_close(model(np.broadcast_to(X[0], X.shape)), Y[[0, 0]])


@pytest.mark.parametrize("level", range(3))
def test_inputs_are_never_written_and_outputs_are_the_callers_own(level, tmp_path):
    b = GraphBuilder()
    x = b.input("x", X.shape)
    y = b.add(x, 1)
    model = tw.compile(b.finish([x, y, y, b.reshape(x, shape=(6,)), b.constant(WEIGHTS)]), opt_level=level)
    np.save(tmp_path / "x.npy", X)
    given = np.load(tmp_path / "x.npy", mmap_mode="r")  # A write to these pages would end the process.
    for _ in range(2):
        outputs = model(given)
        model(-X)
        for output, expected in zip(outputs, [X, X + 1, X + 1, X.ravel(), WEIGHTS], strict=True):
            assert_close(output, expected)
            output[...] = 99


def compilations(model, row_counts):
    """Whether each call compiled, which shows as a new report."""
    compiled = []
    for rows in row_counts:
        report, x = model.report, np.ones((rows, 3), "float32")
        assert_close(model(x), np.maximum(x @ WEIGHTS, 0))
        compiled.append(model.report is not report)
    return compiled


def test_a_model_is_compiled_once_for_all_sizes_or_else_once_for_each():
    model = tw.compile(dense("batch"))
    assert model.inputs[0].shape == ("batch", 3)
    assert compilations(model, [2, 5, 0]) == [False] * 3
    assert compilations(tw.compile(unranked()), [2, 5, 2, 0, 5]) == [True, True, False, True, False]


def test_the_shape_that_was_used_longest_ago_is_dropped(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_SPECIALISATIONS", 2)
    assert compilations(tw.compile(unranked()), [1, 2, 1, 3, 1, 2]) == [True, True, False, True, False, True]


def test_tensor_expressions_with_a_size_symbol():
    n = te.var("n")
    A, B = te.placeholder((n,), "float32", name="A"), te.placeholder((n,), "float32", name="B")
    tensors = [A, B, te.compute((n,), lambda i: A[i] * B[i], name="C")]
    model = tw.compile(tensors)
    for size in (1, 19):
        a = np.arange(size, dtype="float32")
        assert_close(model(a, a), a * a)
    with pytest.raises(tw.InputError, match="n is 3 in input 'A', but 2 in 'B'"):
        model(X[0], X[:, 0])
    assert tw.compile(tensors, shapes={"A": (4,)}).outputs[0].shape == (4,)


def test_save_says_which_shapes_it_needs(tmp_path):
    model = tw.compile(unranked())
    model(X)
    with pytest.raises(tw.OptionError, match=r"(?s)no known number of dimensions.*--shape x=D0xD1"):
        model.save(tmp_path / "m.twm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_names_the_node_and_harms_nothing(index):
    feeds = {"i": np.int64([0])}
    model = tw.compile(make_model([node("Gather", "data i", name="embed/lookup")], feeds, {"data": [1, 2, 3, 4, 5]}))
    with pytest.raises(tw.ExecutionError, match=r"out of range .*embed/lookup"):
        model(np.int64([index]))
    assert model(np.int64([-1])).tolist() == [5]
