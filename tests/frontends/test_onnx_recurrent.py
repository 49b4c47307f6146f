"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, run_reference
from tilewright.errors import ExecutionError, ModelError, UnsupportedError
from tilewright.frontends.recipes import recurrent

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
OPERANDS = ("x", "w", "r", "b", "lengths", "h", "c", "p")


def operands(op, given, *, steps=5, batch=3, size=9, directions=1):
    rows = GATES[op] * size
    arrays = {
        "x": floats(steps, batch, 4),
        "w": floats(directions, rows, 4) / 2,
        "r": floats(directions, rows, size) / 4,
        "b": floats(directions, 2 * rows),
        "lengths": np.int32([2, steps, 0][:batch]),
        "h": floats(directions, batch, size),
        "c": floats(directions, size, batch).reshape(directions, batch, size),
        "p": floats(directions, 3 * size),
    }
    return {name: arrays[name] for name in ("x", "w", "r", *given.split())}


def layer(op, arrays, *, constants="w r b p", outputs=None, opset=14, **attributes):
    """A model of one layer, and its feeds."""
    outputs = outputs or ("y yh yc" if op == "LSTM" else "y yh")
    weights = {name: array for name, array in arrays.items() if name in constants.split()}
    feeds = {name: array for name, array in arrays.items() if name not in weights}
    names = " ".join(name if name in arrays else "-" for name in OPERANDS[: 8 if op == "LSTM" else 6])
    nodes = [node(op, names, outputs, **{"hidden_size": arrays["r"].shape[-1], **attributes})]
    return make_model(nodes, feeds, weights, outputs=outputs.replace("-", ""), opset=opset), feeds


def run(model, feeds, opt_level=2):
    return tw.compile(model, threads=2, log=False, opt_level=opt_level).run(feeds)


def assert_all_close(actual, expected, tolerance=1e-5):
    for one, wanted in zip(actual, expected, strict=True):
        assert_close(one, wanted, tolerance, tolerance)


def check(op, given, *, opt_level=2, **options):
    arrays = operands(op, given, directions=1 + (options.get("direction") == "bidirectional"))
    model, feeds = layer(op, arrays, **options)
    assert_all_close(run(model, feeds, opt_level), run_reference(model, feeds))


@pytest.mark.parametrize(
    ("op", "given", "options"),
    [
        ("RNN", "", {"opset": 7}),
        ("RNN", "b lengths h", {"direction": "bidirectional", "clip": 0.5, "activations": ["Relu", "Tanh"]}),
        ("GRU", "b h", {"direction": "reverse", "opt_level": 0}),
        ("GRU", "b lengths h", {"direction": "bidirectional", "linear_before_reset": 1, "clip": 0.7}),
        ("GRU", "lengths", {"constants": "lengths", "outputs": "- yh"}),
        ("LSTM", "b", {"opset": 7, "opt_level": 0, "outputs": "y"}),
        ("LSTM", "b lengths h c p", {"direction": "bidirectional", "clip": 0.6}),
        ("LSTM", "b c p", {"input_forget": 1, "constants": "", "opset": 22}),
    ],
)
def test_layers(op, given, options):
    check(op, given, **options)


@pytest.mark.full
@pytest.mark.parametrize("opt_level", [0, 1, 2])
@pytest.mark.parametrize("constants", ["", "w r b p lengths h c"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_every_operand(op, direction, constants, opt_level):
    given = "b lengths h c p" if op == "LSTM" else "b lengths h"
    check(op, given, direction=direction, constants=constants, opt_level=opt_level)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "LeakyRelu", "ScaledTanh"], [0.3, 0.2, 0.9], [0.4, 0.7]),
        (["Softsign", "Affine", "Elu"], [0.5, 1.5], [0.1]),
        (["sigmoid", "ThresholdedRelu", "Softplus"], [0.4], None),
    ],
)
def test_activations_take_their_parameters_in_turn(names, alphas, betas):
    check("LSTM", "b", activations=names, activation_alpha=alphas, activation_beta=betas)


def test_the_batch_may_come_first():
    arrays = operands("LSTM", "b lengths h c", directions=2)
    y, *states = run_reference(*layer("LSTM", arrays, direction="bidirectional"))
    swapped = arrays | {name: arrays[name].swapaxes(0, 1) for name in "xhc"}
    actual = run(*layer("LSTM", swapped, direction="bidirectional", layout=1))
    assert_all_close(actual, [y.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in states]])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-10), ("float64", 1e-5)])
def test_other_floats(dtype, tolerance):
    arrays = {name: x.astype("float16") for name, x in operands("GRU", "b h").items()}
    expected = run_reference(*layer("GRU", {name: x.astype("float32") for name, x in arrays.items()}))
    actual = run(*layer("GRU", {name: x.astype(dtype) for name, x in arrays.items()}))
    assert_all_close(actual, [x.astype(dtype) for x in expected], tolerance)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_sequences_and_batches(steps, batch):
    y, last = run(*layer("GRU", operands("GRU", "b", steps=steps, batch=batch), direction="reverse"))
    assert_close(y, np.zeros((steps, 1, batch, 9), "float32"))
    assert_close(last, np.zeros((1, batch, 9), "float32"))


@pytest.mark.parametrize("op", GATES)
def test_the_steps_that_a_row_lacks_are_not_read(op):
    model, feeds = layer(op, operands(op, "lengths", steps=3, directions=2), direction="bidirectional")
    expected = run_reference(model, feeds)
    feeds["x"] = np.where(np.arange(3)[:, None, None] < feeds["lengths"][:, None], feeds["x"], np.nan)
    assert_all_close(run(model, feeds), expected)


def test_lengths_stay_a_tensor_and_are_checked(tmp_path):
    model, feeds = layer("RNN", operands("RNN", "lengths"))
    tw.compile(model, log=False).save(tmp_path / "m.twm")
    for stray in (6, -1):
        with pytest.raises(ExecutionError, match="out of range"):
            tw.load(tmp_path / "m.twm").run(feeds | {"lengths": np.int32([1, stray, 1])})


@pytest.mark.parametrize("op", GATES)
def test_steps_share_their_kernels_and_weights(op):
    short, long = (
        tw.compile(layer(op, operands(op, "b", steps=steps, batch=2, size=32))[0], threads=2, log=False)
        for steps in (12, 24)
    )
    assert len(short._first.program.kernels) == len(long._first.program.kernels)
    assert short.report.weight_bytes == long.report.weight_bytes
    assert long.report.kernels - short.report.kernels <= 3 * 12


def test_a_sequence_too_long_to_unroll(monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_UNROLLED_NODES", 10)
    check("LSTM", "b lengths h c p", direction="bidirectional")


@pytest.mark.parametrize(
    ("changes", "attributes", "kind", "message"),
    [
        ({}, {"hidden_size": 8}, ModelError, "hidden_size is 8"),
        ({}, {"direction": "bidirectional"}, ModelError, "W must have 3 dimensions, and 2 entries"),
        ({}, {"activations": ["Tanh"]}, ModelError, "needs 2"),
        ({}, {"activations": ["Tanh", "Gelu"]}, UnsupportedError, '"Gelu" is not one of'),
        ({}, {"activations": ["Tanh", "ScaledTanh"]}, ModelError, "has no defaults"),
        ({}, {"activation_alpha": [0.5]}, ModelError, "more values than the activations take"),
        ({"w": floats(1, 27, 5)}, {}, ModelError, "the input's weights"),
        ({"b": floats(1, 27)}, {}, ModelError, "B must have the shape"),
        ({"h": floats(1, 2, 9)}, {}, ModelError, "an initial state"),
        ({"lengths": np.int32([1])}, {}, ModelError, "one for each sequence"),
    ],
)
def test_mistakes(changes, attributes, kind, message):
    with pytest.raises(kind, match=message):
        run(*layer("GRU", operands("GRU", "") | changes, **attributes))


@pytest.mark.parametrize(
    ("op", "given", "options"),
    [
        ("RNN", "b h", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
        ("GRU", "b h", {"direction": "reverse", "linear_before_reset": 1}),
        ("GRU", "", {"linear_before_reset": 1}),
        ("LSTM", "b h c", {"direction": "bidirectional"}),
    ],
)
def test_a_layer_of_dynamic_length_is_one_scan_that_saves(op, given, options, tmp_path):
    directions = 1 + (options.get("direction") == "bidirectional")
    model, _ = layer(op, operands(op, given, directions=directions), **options)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    tw.compile(model, threads=2, log=False).save(tmp_path / "m.twm")
    loaded = tw.load(tmp_path / "m.twm")
    for steps in 1, 2, 19:
        _, feeds = layer(op, operands(op, given, steps=steps, directions=directions), **options)
        assert_all_close(loaded.run(feeds), run_reference(model, feeds))
