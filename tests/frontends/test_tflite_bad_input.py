"""What is wrong or unsupported gets an error that names it, and no damage gets anything but an error or a model."""

import copy
from itertools import product

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright as tw
from tests.frontends import (
    test_tflite_custom,
    test_tflite_int16,
    test_tflite_integers,
    test_tflite_operators,
    test_tflite_recurrent,
    test_tflite_resources,
    test_tflite_weights,
)
from tests.frontends.tflite_models import TANH, Net, options
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.targets import parse_target


def classifier():
    net = Net()
    x = net.input((1, 4, 4, 2), "int8", (0.05, 3), name="image")
    filters = net.weights((3, 2, 2, 2), "int8", ([0.01, 0.02, 0.03], 0, 0), name="filters")
    bias = net.weights((3,), "int32", ([5e-4, 1e-3, 1.5e-3], 0, 0), name="bias")
    steps = {"strideH": 1, "strideW": 2}
    y = net.op("CONV_2D", [x, filters, bias], options("Conv2D", **steps), q=(0.1, -5), inner=True, name="features")
    y = net.op("AVERAGE_POOL_2D", [y], options("Pool2D", filterHeight=2, filterWidth=2, **steps), inner=True)
    y = net.op("SOFTMAX", [net.op("RESHAPE", [y, [1, -1]], inner=True)], options("Softmax", beta=1), q=(1 / 256, -128))
    net.sign("run", {"image": x}, {"shares": y})
    return net


def named(net, name):
    return next(tensor for tensor in net.graph.tensors if tensor.name == name)


@pytest.mark.parametrize(
    ("name", "scale"),
    [("image", 0), ("features", 0), *product(["image", "filters", "bias", "features"], [-0.5, np.inf, np.nan])],
)
def test_a_bad_scale_names_its_tensor(tmp_path, name, scale):
    net = classifier()
    named(net, name).quantization.scale[-1] = scale
    with pytest.raises(tw.ModelError, match=f'tensor "{name}".*positive and finite'):
        tw.compile(net.save(tmp_path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda net: named(net, "image").quantization.zeroPoint.fill(200), 'tensor "image".*200 is no int8'),
        (lambda net: named(net, "filters").shape.append(2), 'tensor "filters".*need 48 bytes'),
        (lambda net: setattr(named(net, "filters"), "buffer", 0), 'tensor "filters" is read, but has no data'),
        (lambda net: setattr(named(net, "filters").quantization, "quantizedDimension", 1), "3 scales for axis 1"),
        (lambda net: setattr(named(net, "image"), "quantization", None), 'tensor "image" is int8 with no scale'),
        (lambda net: named(net, "features").quantization.scale.fill(1e-30), 'node "features".*scales'),
        (lambda net: setattr(net.graph.operators[0].builtinOptions, "strideH", 0), "CONV_2D.*stride 0"),
        (lambda net: net.graph.operators[0].inputs.append(99), "number 99 of the tensors"),
        (lambda net: net.graph.operators.reverse(), "is not computed"),
        (lambda net: net.graph.operators.append(net.graph.operators[0]), '"features" gets its value twice'),
    ],
)
def test_inconsistent_models(tmp_path, damage, message):
    damage(net := classifier())
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(net.save(tmp_path))


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    net = Net()
    x, weights = net.input((2, 2)), net.weights((2, 2))
    for name in ("Warp", "FlexErf", "LSH_PROJECTION", "LSH_PROJECTION"):
        net.op(name, [x])
    net.op("FULLY_CONNECTED", [x, weights], options("FullyConnected", weightsFormat=1))
    net.op("FULLY_CONNECTED", [x, weights], options("FullyConnected", quantSpec=[1]))
    net.op("ADD", [x, x], options("Add", fusedActivationFunction=TANH))
    net.op("ELU", [net.input((2,), "int16", (0.1, 0))])
    net.op("CAST", [x], dtype="string", name="words")
    with pytest.raises(tw.UnsupportedError, match="7 operators") as caught:
        tw.compile(net.save(tmp_path))
    wanted = ["Warp", "custom", "FlexErf", "SELECT_TF_OPS", '2 nodes, first "LSH_PROJECTION2"', "newer"]
    wanted += ["weights_format = SHUFFLED", "activation TANH", "quantised int16", '"words" has the type string']
    assert not [each for each in wanted if each not in str(caught.value)]


def test_a_negative_index_is_an_error_as_it_is_in_litert(tmp_path):
    net = Net()
    net.op("GATHER", [net.weights((3,)), net.input(np.int32([-1]))], options("Gather"))
    with pytest.raises(tw.ExecutionError):
        tw.compile(net.save(tmp_path), log=False).run(net.feeds)


def test_files_that_are_no_models(tmp_path):
    content, path = classifier().bytes(), tmp_path / "m.tflite"
    with pytest.raises(tw.ModelError, match="no such file"):
        tw.compile(path)
    for damaged in (b"not a model", *(content[:length] for length in range(0, len(content) - 8, 7))):
        path.write_bytes(damaged)
        with pytest.raises(tw.ModelError, match=r"m\.tflite"):
            tw.compile(path)


def survives(path, optimise):
    try:
        graph = import_graph(path, {})
        if optimise:
            apply_passes(graph, passes_at(2), parse_target("cpu"))
    except tw.TilewrightError:
        return False
    return True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [200, pytest.param(4000, marks=pytest.mark.full)])
def test_damaged_bytes(tmp_path, count):
    content, rng, outcomes = np.frombuffer(classifier().bytes(), np.uint8), np.random.default_rng(count), set()
    for number in range(count):
        damaged, places = content.copy(), rng.integers(content.size, size=rng.integers(1, 4))
        damaged[places] = rng.choice([0, 1, 127, 128, 255, *rng.integers(256, size=3)], places.size)
        damaged.tofile(tmp_path / "m.tflite")
        outcomes.add(survives(tmp_path / "m.tflite", optimise=number % 10 == 0))
    assert outcomes == {False, True}


@pytest.fixture
def single_operators(monkeypatch):
    """Every operator of the other tests, as (net, node), with what it reads as the net's inputs."""
    nets = []
    for module, make in ((test_tflite_operators, Net), (test_tflite_integers, test_tflite_integers.QuantizedNet)):
        monkeypatch.setattr(module, "check", lambda net, *_, **__: nets.append(net))
        for name, test in vars(module).items():
            if (
                name.startswith("test_")
                and (names := test.__code__.co_varnames[: test.__code__.co_argcount])[0] == "net"
            ):
                mark = getattr(test, "pytestmark", [None])[0]
                extra = [] if mark is None else mark.args[1][-1] if len(names) > 3 else [mark.args[1][-1]]
                test(make() if make is Net else make("int8", False, 0), None, *extra)
    return [(net, position) for net in nets for position in range(len(net.graph.operators))]


def mutate(net, node, rng):
    """Change one thing about a node, and leave the file well formed."""
    odd = int(rng.choice([0, 1, -1, 2, 3, -7, 255, 2**16, 2**31 - 1, -(2**31)]))
    tensor = net.graph.tensors[rng.choice([*node.inputs, *node.outputs])]
    match rng.integers(6):
        case 0 if tensor.buffer and tensor.type == schema.TensorType.INT32:
            values = net.model.buffers[tensor.buffer].data.view(np.int32).copy()
            values[rng.integers(values.size)] = odd
            net.model.buffers[tensor.buffer].data = values.view(np.uint8)
        case 1 if node.builtinOptions and vars(node.builtinOptions):
            name = rng.choice(list(vars(node.builtinOptions)))
            if type(getattr(node.builtinOptions, name)) in (int, float):
                setattr(
                    node.builtinOptions,
                    name,
                    odd % 5 if name.endswith(("padding", "Function", "mode", "Type", "Format")) else odd,
                )
        case 2:
            tensor.type = int(rng.choice([0, 1, 2, 3, 4, 6, 7, 8, 9]))
        case 3:
            tensor.shape = rng.choice([0, 1, 2, 3, 2**16], rng.integers(5)).tolist()
        case 4 if tensor.quantization:
            tensor.quantization.scale = np.full_like(tensor.quantization.scale, rng.choice([1e-45, 1e-20, 1e20, 3e38]))
        case _:
            node.inputs[rng.integers(len(node.inputs))] = int(rng.choice([-1, *net.graph.inputs, *node.inputs]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounds", [1, pytest.param(25, marks=pytest.mark.full)])
def test_damaged_operators(tmp_path, single_operators, rounds):
    rng, outcomes = np.random.default_rng(rounds), set()
    for whole, position in single_operators:
        needed, nodes = set(whole.graph.operators[position].outputs), []
        for node in reversed(whole.graph.operators):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                nodes.insert(0, node)
        for _ in range(rounds):
            net, net.graph.operators = copy.deepcopy((whole, nodes))
            net.graph.outputs = net.graph.operators[-1].outputs
            mutate(net, net.graph.operators[-1], rng)
            outcomes.add(survives(net.save(tmp_path), optimise=False))
    assert outcomes == {False, True}


@pytest.mark.full
@pytest.mark.filterwarnings("error")
def test_damaged_models_with_state_or_int16(tmp_path, monkeypatch):
    nets = [test_tflite_custom.detector(), test_tflite_custom.detector("uint8", use_regular_nms=True)]
    nets += [test_tflite_recurrent.lstm(has, kind, steps=1) for has in test_tflite_recurrent.QUICK for kind in (0, 1)]
    for module in (test_tflite_int16, test_tflite_weights):
        monkeypatch.setattr(module, "check", lambda net, *_, **__: nets.append(net))
    for module in (test_tflite_recurrent, test_tflite_resources):
        monkeypatch.setattr(module, "follow", lambda path, folder, draw: nets.append(draw.__self__))
    for kind in ("float", "hybrid", "integer"):
        test_tflite_recurrent.test_svdf(tmp_path, kind)
    test_tflite_resources.test_composites_nest_and_may_keep_state(tmp_path)
    test_tflite_resources.test_a_loop_is_given_a_handle_and_its_condition_assigns(tmp_path)
    test_tflite_weights.test_int4_by_blocks(tmp_path)
    test_tflite_int16.test_layers(Net(), tmp_path, "int64")
    test_tflite_int16.test_functions_of_every_value(Net(), tmp_path)
    test_tflite_int16.test_arithmetic(Net(), tmp_path)
    test_tflite_int16.test_reductions(Net(), tmp_path)
    rng, outcomes = np.random.default_rng(0), set()
    for whole in nets * 40:
        net = copy.deepcopy(whole)
        mutate(net, rng.choice([node for node in net.graph.operators if node.inputs]), rng)
        outcomes.add(survives(net.save(tmp_path), optimise=False))
    assert outcomes == {False, True}
