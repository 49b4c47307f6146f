"""LSTMs and SVDF follow LiteRT over successive calls: integers bit for bit."""

import pytest

import tilewright as tw
from tests.frontends.tflite_models import RELU, TANH, Net, assert_same, follow, interpreter, invoke, options

CELLS, FEATURES, BATCH = 8, 5, 3
QUICK = "coupled norm projection bias clip", "peepholes time_major"
SWEEP = "", "norm", "projection", "coupled peepholes", "norm peepholes projection bias", "step norm projection clip"
FEATURE_SETS = [*QUICK, *[pytest.param(each, marks=pytest.mark.full) for each in SWEEP]]


def lstm(has, integer, cell_scale=2**-12, outputs=None, steps=2):
    net = Net(len(has))
    outputs = outputs or (6 if "projection" in has and not (integer and "peepholes" in has) else CELLS)

    def typed(dtype, scale, zero=0):
        return (dtype, (scale, zero)) if integer else ("float32",)

    def gates(shape, dtype, scale, count=4, wanted=True):
        is_there = [wanted and (n > 0 or "coupled" not in has) for n in range(count)]
        return [net.weights(shape, *typed(dtype, scale * net.rng.uniform(1, 2))) if x else None for x in is_there]

    shape = (steps, BATCH) if "time_major" in has else (BATCH,) if "step" in has else (BATCH, steps)
    state = typed("int8", 0.0083, -7)
    operands = [
        net.input((*shape, FEATURES), *typed("int8", 0.013, 11)),
        *gates((CELLS, FEATURES), "int8", 0.005),
        *gates((CELLS, outputs), "int8", 0.004),
        *gates((CELLS,), "int16", 2e-5, 3, "peepholes" in has),
        *gates((CELLS,), "int32", 1e-4),
        net.weights((outputs, CELLS), *typed("int8", 0.006)) if "projection" in has else None,
        net.weights((outputs,), *typed("int32", 1e-4)) if "bias" in has else None,
        net.variable((BATCH, outputs), *state),
        net.variable((BATCH, CELLS), *typed("int16", cell_scale)),
        *gates((CELLS,), "int16", 4e-5, wanted="norm" in has),
    ]
    settings = {"fusedActivationFunction": TANH, **({"cellClip": 0.7, "projClip": 0.4} if "clip" in has else {})}
    if "step" in has:
        net.op("LSTM", operands, options("LSTM", **settings), q=state[1] if integer else None)
    else:
        settings = options("UnidirectionalSequenceLSTM", timeMajor="time_major" in has, **settings)
        net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, q=state[1] if integer else None)
    if integer:
        inner = [net.tensor((0,), "int16", (net.rng.uniform(1e-4, 4e-4), 0)) for _ in range(4)]
        inner.append(net.tensor((0,), "int8", (0.007, 5) if "projection" in has else state[1]))
        net.graph.operators[-1].intermediates = [each.index for each in inner]
    return net


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("has", FEATURE_SETS)
def test_lstms(tmp_path, has, integer):
    net = lstm(has, integer)
    follow(net.save(tmp_path), tmp_path, net.random)


@pytest.mark.full
@pytest.mark.parametrize("has", ["", "norm"])
@pytest.mark.parametrize("power", [-15, -13, -11, -9])
def test_the_cell_may_have_any_number_of_bits_after_the_point(tmp_path, power, has):
    net = lstm(has, True, 2.0**power)
    follow(net.save(tmp_path), tmp_path, net.random, calls=300)


@pytest.mark.full
@pytest.mark.parametrize("integer", [False, True])
def test_a_long_sequence_is_a_loop(tmp_path, integer):
    """A tight clip makes the layer forget. Otherwise its random weights would amplify rounding errors."""
    net = lstm("projection clip", integer, steps=1500)
    net.graph.operators[0].builtinOptions.cellClip = 0.1
    follow(net.save(tmp_path), tmp_path, net.random, calls=2)


def test_what_is_wrong_with_an_lstm_is_named(tmp_path):
    with pytest.raises(tw.UnsupportedError, match="peepholes need a state as long as the cell"):
        tw.compile(lstm("peepholes projection", True, outputs=6).save(tmp_path))
    with pytest.raises(tw.ModelError, match="must be a power of two"):
        tw.compile(lstm("", True, cell_scale=3e-4).save(tmp_path))
    (net := lstm("norm", False)).graph.operators[0].inputs[21] = -1
    with pytest.raises(tw.ModelError, match="weights are missing"):
        tw.compile(net.save(tmp_path))


@pytest.mark.parametrize("kind", ["float", "hybrid", "integer"])
def test_svdf(tmp_path, kind):
    net, integer = Net(), kind == "integer"
    x = net.input((2, 7), *(("int8", (0.02, 9)) if integer else ()))
    features = () if kind == "float" else ("int8", (0.011, 0))
    times = ("int16", (3e-5, 0)) if integer else features
    for rank, memory, has_bias, activation in [(2, 3, True, RELU), (1, 1, False, TANH), (3, 4, False, 0)]:
        weights = [net.weights((6, 7), *features), net.weights((6, memory), *times)]
        bias = net.weights((6 // rank,), "int32" if integer else "float32") if has_bias else None
        state = net.variable((2, 6 * memory), *(("int16", (1.3e-3, 0)) if integer else ("float32",)))
        activation = RELU if integer else activation
        settings = options("SVDF", rank=rank, fusedActivationFunction=activation, asymmetricQuantizeInputs=has_bias)
        net.op("SVDF", [x, *weights, bias, state], settings, q=(0.09, -20) if integer else None)
    follow(net.save(tmp_path), tmp_path, net.random)


@pytest.mark.full
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("shape", [(None, 2, FEATURES), (BATCH, None, FEATURES)])
def test_the_batch_and_the_length_may_be_dynamic(tmp_path, shape, integer):
    net = lstm(QUICK[0], integer)
    (x := net.graph.tensors[net.graph.inputs[0]]).shapeSignature = [size or -1 for size in shape]
    follow(net.save(tmp_path), tmp_path, net.random, shapes={x.name: shape})


@pytest.mark.full
def test_a_state_of_int8_starts_at_its_zero_point_for_any_batch(tmp_path):
    net, path = lstm("", True), lstm("", True).save(tmp_path, "stored.tflite")
    (x := net.graph.tensors[net.graph.inputs[0]]).shapeSignature = [-1, 2, FEATURES]
    model = tw.compile(net.save(tmp_path), shapes={x.name: (1, 2, FEATURES)}, log=False)
    [expected] = invoke(interpreter(path), [net.feeds[x.name]])
    assert_same(model, model.run({x.name: net.feeds[x.name][:1]}), [expected[:1]])
