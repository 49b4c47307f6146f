"""Variable tensors keep their values from one call to the next, as in LiteRT."""

import numpy as np
import pytest

import tilewright as tw
from tests.driver.test_dynamic_shapes import assert_close, saved
from tests.frontends.tflite_models import MLPERF, TANH, Net, interpreter, options

TRAINED = MLPERF.parent / "field" / "tflite-micro" / "trained_lstm.tflite"


def recurrent(batch=1):
    """An LSTM, whose cell is read before it and after it."""
    net = Net()
    weights = [net.weights(shape) for shape in [(5, 4)] * 4 + [(5, 5)] * 4 + [(5,)] * 4]
    x, [hidden, cell] = net.input((batch, 2, 4), name="x"), [net.variable((batch, 5), "float32", name=n) for n in "hc"]
    operands = [x, *weights[:8], *[None] * 3, *weights[8:], None, None, hidden, cell, *[None] * 4]
    net.op("NEG", [cell])
    net.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    )
    net.op("NEG", [cell])
    return net


def follow(model, path, calls=5):
    runner, rng = interpreter(path), np.random.default_rng(0)
    runner.allocate_tensors()
    [port] = runner.get_input_details()
    for _ in range(calls):
        runner.set_tensor(port["index"], x := rng.random(port["shape"], "float32"))
        runner.invoke()
        expected = [runner.get_tensor(each["index"]) for each in runner.get_output_details()]
        assert_close(model.run({model.inputs[0].name: x}), expected)


@pytest.mark.parametrize(("target", "opt_level"), [("cpu", 0), ("cpu", 1), ("cuda:sm_80,emulate=true", 2)])
def test_an_lstm_goes_on_where_it_stopped(target, opt_level, tmp_path):
    path = recurrent().save(tmp_path)
    follow(tw.compile(path, target, opt_level=opt_level), path)


def test_a_saved_model_starts_afresh_and_so_does_one_that_is_reset(tmp_path):
    model = tw.compile(path := recurrent().save(tmp_path))
    follow(model, path)
    follow(loaded := saved(model, tmp_path), path)
    loaded.reset()
    assert list(loaded.state) == ["c", "h"]
    follow(loaded, path)


def test_the_state_has_the_batch_of_the_input(tmp_path):
    net = recurrent()
    net.graph.tensors[net.graph.inputs[0]].shapeSignature = [-1, 2, 4]
    follow(tw.compile(net.save(tmp_path), shapes={"x": (3, 2, 4)}), recurrent(3).save(tmp_path, "three.tflite"))


def test_any_operator_may_write_a_variable_beside_paired_state(tmp_path):
    net = Net()
    total, x, last = net.variable((2,), "float32"), net.input((2,), name="x"), net.input((2,), name="last")
    net.op("ABS", [net.op("ADD", [total, x], options("Add"), inner=True)], inner=True)
    net.graph.operators[-1].outputs = [total.index]
    net.op("SUB", [total, last], options("Sub"), name="y")
    net.op("NEG", [x], name="next")
    model = tw.compile(net.save(tmp_path), state={"last": "next"})
    assert [model(np.float32([1, 2])).tolist() for _ in range(3)] == [[1, 2], [3, 6], [4, 8]]


@pytest.mark.full
@pytest.mark.skipif(not TRAINED.is_file(), reason="the TFLite Micro models are not in ../shared")
@pytest.mark.parametrize("opt_level", [0, 1, 2])
def test_a_trained_lstm(opt_level):
    follow(tw.compile(TRAINED, opt_level=opt_level), TRAINED)
