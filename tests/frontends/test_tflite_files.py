"""Names, shapes, signatures and the ways in which a file may store things."""

import sys

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.tflite_models import Net, interpreter, options


def dense(name="x"):
    net = Net()
    x, weights = net.input((1, 4), name=name), net.random((3, 4))
    y = net.op("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), name="y")
    return net, x, y, weights


def two_signatures():
    """In the first, neither the inputs' names nor the outputs' are in the graph's order."""
    net, other = Net(), Net()
    first, second = net.input((2,), name="serving_default_b:0"), net.input((2,), name="serving_default_a:0")
    difference, total = (net.op(name, [first, second]) for name in ("SUB", "ADD"))
    other.model = net.model
    net.model.subgraphs.append(other.graph)
    x = other.input((3,))
    net.sign("mix", {"a": second, "b": first}, {"plus": total, "remainder": difference})
    net.sign("negate", {"x": x}, {"y": other.op("NEG", [x])}, subgraph=1)
    return net


def test_a_signature_is_chosen_and_gives_the_names(tmp_path):
    path, feeds = two_signatures().save(tmp_path), {"a": np.float32([1, 2]), "b": np.float32([10, 30])}
    model = tw.compile(path, signature="mix", log=False)
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["b", "a", "remainder", "plus"]
    expected = interpreter(path).get_signature_runner("mix")(**feeds)
    np.testing.assert_equal(dict(zip(["remainder", "plus"], model.run(feeds))), expected)
    assert tw.compile(path, signature="negate", log=False)(np.float32([1, 2, 3])).tolist() == [-1, -2, -3]
    with pytest.raises(tw.OptionError, match="2 signatures: 'mix', 'negate'"):
        tw.compile(path)
    with pytest.raises(tw.OptionError, match="no signature 'other'; it has 'mix', 'negate'"):
        tw.compile(path, signature="other")


def test_an_open_batch_has_its_stored_size_unless_one_is_given(tmp_path):
    net, x, _, weights = dense()
    net[x].shapeSignature = [-1, 4]
    path, batch = net.save(tmp_path, "no_suffix"), net.random((5, 4))
    assert tw.compile(path, log=False).inputs[0].shape == (1, 4)
    for shape in ((5, 4), (None, 4)):
        model = tw.compile(path, shapes={"x": shape}, log=False)
        np.testing.assert_allclose(model(batch), batch @ weights.T, atol=1e-5)
    with pytest.raises(tw.InputError):
        tw.compile(path, shapes={"x": (1, 8)})


def test_other_open_dimensions_come_from_each_call(tmp_path):
    net = Net()
    x = net.input((1, 1))
    net[x].shapeSignature = [1, -1]
    net.op("SUM", [x, 1], options("Reducer"))
    model = tw.compile(net.save(tmp_path), log=False)
    assert [model(np.ones((1, n), np.float32)).item() for n in (3, 7)] == [3, 7]


def test_tensors_that_share_a_name_stay_apart(tmp_path):
    net = Net()
    net.op("SUB", [net.input((1,), name="x"), net.input((1,), name="x")])
    model = tw.compile(net.save(tmp_path), log=False)
    assert model.run({"x": np.float32([5]), "x#1": np.float32([3])})[0].item() == 2


@pytest.mark.parametrize("cleared", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_operator(tmp_path, cleared):
    net, _, _, weights = dense()
    setattr(net.model.operatorCodes[0], cleared, 0)
    np.testing.assert_allclose(tw.compile(net.save(tmp_path))(net.feeds["x"]), net.feeds["x"] @ weights.T, atol=1e-5)


@pytest.mark.parametrize("offset", [4097, pytest.param(2**31 + 16, marks=pytest.mark.full)])
def test_weights_after_the_flatbuffer(tmp_path, offset):
    net, _, _, weights = dense()
    buffer = net.model.buffers[1]
    buffer.data, buffer.offset, buffer.size = None, offset, weights.nbytes
    path = net.save(tmp_path)
    with pytest.raises(tw.ModelError, match=r'tensor "t1".*beyond the end'):
        tw.compile(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(weights.tobytes())
    np.testing.assert_allclose(tw.compile(path)(net.feeds["x"]), net.feeds["x"] @ weights.T, atol=1e-5)


def test_a_missing_extra_is_answered_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(tw.UnsupportedError, match=r"pip install 'tflite>="):
        tw.compile(dense()[0].save(tmp_path))
