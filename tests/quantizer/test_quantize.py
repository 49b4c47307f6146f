"""The quantiser's output: where it rounds, what it stores, and how near it stays to the float model."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, parse, run_model, run_reference


def build(nodes, shape, weights, **options):
    """Each node is named after its result."""
    for each in nodes:
        each.name = each.output[0]
    return make_model(nodes, {"x": floats(*shape)}, weights, **options)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


class Quantized:
    """A result that is valid ONNX, and whose reported error is what ONNX Runtime finds."""

    def __init__(self, model, data, within=0.05, **options):
        before = model.SerializeToString()
        self.result = tw.quantize(model, data, progress=False, **options)
        assert model.SerializeToString() == before
        onnx.checker.check_model(self.result.model, full_check=True)
        graph = self.result.model.graph
        assert [x.name for x in (*graph.input, *graph.output)] == [*data, *(x.name for x in model.graph.output)]
        self.nodes = {each.name: each for each in graph.node}
        self.producers = {name: each for each in graph.node for name in each.output}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.layers = {layer.name: layer for layer in self.result.layers}
        self.operators = [each.op_type for each in graph.node]
        found, wanted = (run_reference(each, data) for each in (self.result.model, model))
        errors = list(map(distance, found, wanted))
        assert list(self.result.output_errors.values()) == pytest.approx(errors, rel=0.2, abs=1e-6)
        assert max(errors) < within

    def operand(self, name, position=0):
        """The integers if they are constant, the scale and the zero point. None if the operand is not quantised."""
        source = self.producers.get(self.nodes[name].input[position])
        is_rounded = source is not None and source.op_type == "DequantizeLinear"
        return [self.constants.get(x) for x in source.input] if is_rounded else None

    def readers(self, name):
        return [each for each in self.nodes.values() if self.nodes[name].output[0] in each.input]

    def grid_after(self, name):
        """The scale and the zero point, or None if the result is not quantised at once."""
        readers = self.readers(name)
        is_rounded = [each.op_type for each in readers] == ["QuantizeLinear"]
        return [self.constants[x] for x in readers[0].input[1:]] if is_rounded else None


def convnet():
    norm = {"gamma": floats(6), "beta": floats(7)[:6], "mean": floats(8)[:6], "variance": floats(9)[:6] ** 2 + 0.5}
    nodes = [
        node("Conv", "x w1", "conv1", pads=[1] * 4, group=2),
        node("BatchNormalization", "conv1 gamma beta mean variance", "norm"),
        node("Relu", "norm", "relu"),
        node("MaxPool", "relu", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "pool w2 b2", "conv2", pads=[1] * 4),
        node("Add", "conv2 pool", "residual"),
        node("Clip", "residual zero six", "clip"),
        node("Concat", "clip pool", "concat", axis=1),
        node("GlobalAveragePool", "concat", "mean_pool"),
        node("Flatten", "mean_pool", "flat"),
        node("Gemm", "flat w3 b3", "dense", transB=1, alpha=0.25, beta=2.0),
        node("Softmax", "dense"),
    ]
    weights = {"w1": floats(6, 2, 3, 3) / 4, "w2": floats(6, 6, 3, 3) / 8, "b2": floats(6), "w3": floats(5, 12)}
    constants = {"b3": floats(1, 5) / 4, "zero": np.float32(0), "six": np.float32(6)}
    return build(nodes, (8, 4, 6, 6), weights | norm | constants)


@pytest.mark.parametrize(("activations", "per_channel"), [("int8", True), ("uint8", False)])
def test_a_convolutional_network_is_in_integers_from_end_to_end(activations, per_channel):
    data = {"x": floats(8, 4, 6, 6)}
    q = Quantized(convnet(), data, activations=activations, per_channel=per_channel)
    assert list(q.layers) == ["conv1", "conv2", "residual", "concat", "mean_pool", "dense"]
    assert {layer.dtype for layer in q.layers.values()} == {activations}
    assert "BatchNormalization" not in q.operators
    assert [[each.name for each in q.readers(name)] for name in ("conv1", "residual")] == [["relu"], ["clip"]]
    for name in ("relu", "conv2", "clip", "concat", "mean_pool", "dense"):
        assert q.grid_after(name)[1].dtype == activations
    assert q.grid_after("relu")[1] == np.iinfo(activations).min
    for name in ("pool", "flat"):
        assert q.grid_after(name) == q.operand(name)[1:]
    for name, channels in {"conv1": 6, "conv2": 6, "dense": 5}.items():
        (_, scale, _), (weights, weight_scale, weight_zero), (bias, bias_scale, _) = (
            q.operand(name, n) for n in range(3)
        )
        assert (weights.dtype, bias.dtype, bias.shape) == ("int8", "int32", (channels,))
        assert weight_scale.shape == (channels,) * per_channel and not weight_zero.any()
        assert np.all(np.abs(weights).reshape(weight_scale.size, -1).max(1) == 127)
        np.testing.assert_array_equal(bias_scale, scale * weight_scale)
    assert q.producers["y"].op_type == "Softmax"
    assert distance(run_model(q.result.model, data)[0], run_reference(q.result.model, data)[0]) < 0.01


def test_heads_of_unlike_size_are_not_rounded_to_one_scale_when_no_layer_reads_their_concatenation():
    nodes = [node("Conv", "x w1", "boxes"), node("Conv", "x w2", "scores"), node("Concat", "boxes scores", axis=1)]
    data = {"x": floats(4, 3, 8)}
    model = build(nodes, (4, 3, 8), {"w1": floats(4, 3, 1) * 600, "w2": floats(2, 3, 1)})
    actual, expected = (run_reference(each, data)[0][:, 4:] for each in (Quantized(model, data).result.model, model))
    assert distance(actual, expected) < 0.03


def test_attention_has_integer_products_and_float_masks_norms_and_residuals():
    model = parse(
        """block (float[B, T, 8] x, float[B, 1, T] mask) => (float[B, T, 8] y) <float root = {3}> {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub (x, mean)
            projected = MatMul (centred, w)
            query = Add (b, projected)
            sizes = Shape (query)
            same = Reshape (query, sizes)
            key = Transpose <perm = [0, 2, 1]> (same)
            scores = MatMul (query, key)
            masked = Add (scores, mask)
            scaled = Div (masked, root)
            shares = Softmax <axis = 2> (scaled)
            mixed = MatMul (shares, query)
            residual = Add (mixed, centred)
            y = Erf (residual)
        }""",
        '"": 11',
    )
    model.graph.initializer.extend(map(numpy_helper.from_array, (floats(8, 8) / 4, floats(8)), "wb"))
    for each in model.graph.node:
        each.name = each.output[0]
    q = Quantized(model, {"x": floats(4, 5, 8), "mask": np.float32([[[0, 0, 0, 0, -1e9]]] * 4)})
    assert list(q.layers) == ["projected", "scores", "mixed"]
    assert [each.name for each in q.readers("projected")] == ["query"]
    assert q.operand("query", 1)[0].dtype == "int32"
    assert q.operand("scores")[1:] == q.grid_after("key") == q.operand("scores", 1)[1:]
    assert q.grid_after("scores") is q.grid_after("mixed") is None
    assert q.operand("masked", 1) is q.operand("residual", 1) is q.operand("mean") is None
    assert q.grid_after("masked") is q.grid_after("scaled") is q.grid_after("residual") is None
    assert q.result.model.opset_import[0].version == 13 and "Flatten" not in q.operators


def test_weights_are_found_behind_constants_casts_and_transposes():
    nodes = [
        node("Constant", "", "half", value=numpy_helper.from_array(floats(6, 12).astype("float16"))),
        node("Cast", "half", "single", to=onnx.TensorProto.FLOAT),
        node("Transpose", "single", "w"),
        node("Flatten", "x", "flat"),
        node("MatMul", "flat w", "product"),
        node("BatchNormalization", "product gamma gamma gamma variance", "norm"),
        node("MatMul", "left norm"),
    ]
    weights = {"gamma": floats(6), "variance": floats(6) ** 2 + 1, "left": floats(2, 8)}
    q = Quantized(build(nodes, (8, 3, 4), weights), {"x": floats(8, 3, 4)})
    assert set(q.operators) == {"QuantizeLinear", "DequantizeLinear", "Flatten", "MatMul", "Add"}
    assert q.operand("product", 1)[1].shape == (6,) and q.operand("y")[0].dtype == "int8"
    assert q.grid_after("flat") == q.operand("flat")[1:]


@pytest.mark.parametrize("shape", [(), (4, 1, 1), (1, 4, 1, 1), (4,), (4, 4), (1, 1, 4, 1, 1)])
def test_only_what_varies_by_channel_is_folded_into_a_convolution(shape):
    nodes = [node("Conv", "x w", "conv"), node("Mul", "c conv", "scaled"), node("Add", "scaled c")]
    q = Quantized(build(nodes, (2, 3, 4, 4), {"w": floats(4, 3, 1, 1), "c": floats(*shape)}), {"x": floats(2, 3, 4, 4)})
    assert ("Add" not in q.operators) == ("Mul" not in q.operators) == (shape in [(), (4, 1, 1), (1, 4, 1, 1)])


def test_a_tensor_that_is_read_elsewhere_is_not_folded_away():
    nodes = [node("Gemm", "x w", "dense"), node("Mul", "dense two", "twice"), node("Relu", "dense")]
    model = build(nodes, (8, 4), {"w": floats(4, 3), "two": np.float32(2)}, outputs="y twice dense")
    Quantized(model, {"x": floats(8, 4)})


def test_subgraphs_stay_in_float_and_functions_do_not():
    model = parse("""
        main (float[6, 2] x) => (float[6, 2] y) <float[2, 2] w = {1, 2, -3, 0.5}, bool yes = {1}> {
            h = local.dense (x, w)
            y = If (yes) <
                then_branch = a () => (float[6, 2] h_float) { h_float = MatMul (h, w) },
                else_branch = b () => (float[6, 2] h_quantized) { h_quantized = Neg (h) }
            >
        }
        <domain: "local", opset_import: ["": 20]>
        dense (a, b) => (c) { c = MatMul (a, b) }
    """)
    q = Quantized(model, {"x": floats(6, 2)})
    assert len(q.layers) == 2 and q.layers["h_float"].dtype == "float32" and q.constants["w"].dtype == "float32"
    assert q.producers["y"].attribute == model.graph.node[1].attribute


def test_layers_on_both_sides_of_a_shape_that_depends_on_values():
    nodes = [
        node("Gemm", "x w1 b", "before", transA=1),
        node("NonZero", "keep", "found"),
        node("Squeeze", "found zero", "rows"),
        node("Gather", "before rows", "picked"),
        node("MatMul", "picked w2"),
    ]
    data = {"x": floats(4, 8), "keep": floats(8) > 0}
    model = make_model(nodes, data, {"w1": floats(4, 6), "b": floats(6), "w2": floats(6, 3), "zero": np.array([0])})
    q = Quantized(model, data)
    assert [(layer.operator, layer.dtype) for layer in q.result.layers] == [("Gemm", "int8"), ("MatMul", "int8")]


def test_a_model_with_external_data_becomes_one_file(tmp_path):
    weights, x = floats(16, 8), floats(8, 16)
    nodes = [node("Constant", "", "c", value=numpy_helper.from_array(floats(8, 8))), node("MatMul", "x w", "p")]
    model = build([*nodes, node("Sub", "p c")], x.shape, {"w": weights})
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, weights.shape))
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    tw.quantize(tmp_path / "in/m.onnx", x, progress=False).save(tmp_path / "out.onnx")
    assert distance(run_model(tmp_path / "out.onnx", {"x": x})[0], x @ weights - floats(8, 8)) < 0.03


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(("x_size", "w_size"), [(1e-6, 1e-6), (0, 1), (1, 0), (1e-30, 1e-30)])
def test_a_bias_survives_tiny_and_zero_ranges(x_size, w_size, per_channel):
    weights = {"w": floats(4, 3) * np.float32([1, 0, 1]) * w_size, "b": np.float32([5, -3, 0])}
    check = partial(Quantized, within=0.01, per_channel=per_channel)
    check(build([node("Gemm", "x w b")], (8, 4), weights), {"x": floats(8, 4) * x_size})
    model = build([node("Conv", "x w b")], (8, 4, 1), weights | {"w": weights["w"].T[..., None]})
    q = check(model, {"x": floats(8, 4, 1) * x_size})
    assert all(np.all(q.operand("y", n)[1] >= np.finfo("float32").tiny) for n in range(3))
    bias, scale, _ = q.operand("y", 2)
    np.testing.assert_allclose(bias * scale, weights["b"], atol=1e-3)


def test_the_longest_sum_fits_in_int32():
    x = np.ones((1, 100_000), "float32")
    q = Quantized(build([node("MatMul", "x w")], x.shape, {"w": x.T.copy()}), {"x": x})
    assert 255 * q.operand("y", 1)[0].sum(dtype="int64") < 2**31


def chain():
    """Between the layers stands float work. The middle one's sum cancels a large term that is in every channel."""
    nodes = [
        node("MatMul", "x w1", "first"),
        node("Tanh", "first", "a"),
        node("ReduceSum", "a last", "total"),
        node("Mul", "total gain", "common"),
        node("Add", "a common", "lifted"),
        node("MatMul", "lifted w2", "middle"),
        node("Tanh", "middle", "b"),
        node("MatMul", "b w3"),
    ]
    weights = {"w1": floats(8, 8) / 3, "w2": (floats(8, 6) - floats(8, 6).mean(0)) / 3, "w3": floats(6, 4)}
    return build(nodes, (32, 8), weights | {"gain": np.float32(50), "last": np.array([-1])})


def test_the_budget_leaves_the_sensitive_layer_in_float():
    data = {"x": floats(32, 8)}
    plain = Quantized(chain(), data, within=1, error_budget=9)
    assert plain.result.error > 0.2 and max(plain.result.layers, key=lambda layer: layer.own_error).name == "middle"
    assert plain.layers["y"].own_error < 0.02 < plain.layers["y"].error == plain.result.error
    mixed = Quantized(chain(), data, error_budget=0.04, within=0.04)
    assert [layer.dtype for layer in mixed.result.layers] == ["int8", "float32", "int8"]
    assert mixed.layers["middle"].sensitivity > 0.2 and mixed.result.error <= 0.04
    assert mixed.operand("middle") is mixed.operand("middle", 1) is mixed.grid_after("middle") is None
    assert Quantized(chain(), data, keep_float=["mid*"]).result.model == mixed.result.model
    assert Quantized(chain(), data).result.model == mixed.result.model


def test_a_model_that_only_a_hopeless_layer_could_speed_up_is_refused():
    with pytest.raises(tw.OptionError, match=r'limit of 0.1 that holds without an error_budget.*"middle"'):
        tw.quantize(chain(), floats(32, 8), keep_float=["first", "y"], progress=False)


def test_the_budget_holds_on_all_the_data_where_the_trial_batches_mislead():
    model = chain()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    x = np.concatenate([floats(1, 8), np.zeros((300, 8), "float32")])
    result = tw.quantize(model, x, error_budget=0.03, progress=False)
    assert result.layers[1].sensitivity == 0 and result.layers[1].dtype == "float32"
    assert distance(*(run_reference(each, {"x": x[:1]})[0] for each in (result.model, model))) <= 0.03


def test_a_budget_that_no_integer_layer_fits_is_refused():
    with pytest.raises(tw.OptionError, match=r"budget of 1e-06 cannot be met.*least sensitive"):
        tw.quantize(chain(), floats(32, 8), error_budget=1e-6, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "entropy"}, "method must be one of minmax, percentile, mse"),
        ({"activations": "int4"}, "activations must be one of int8, uint8"),
        ({"per_channel": "no"}, "per_channel"),
        ({"method": "percentile", "percentile": 0.999}, "percentile must be above 50"),
        ({"percentile": 99}, "the method is minmax"),
        *[({"error_budget": bad}, "error_budget must be") for bad in (0, -1, float("nan"), "1%", True)],
        ({"keep_float": ["midle"]}, "no layer is called 'midle'; the nearest names are 'middle'"),
        ({"keep_float": [3]}, "names of layers"),
        ({"keep_float": "*"}, "nothing to quantise"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tw.OptionError, match=message):
        tw.quantize(chain(), floats(32, 8), **options)


def test_a_model_that_cannot_be_quantised_is_refused():
    x = floats(8, 4)
    model = build([node("MatMul", "x w")], x.shape, {"w": floats(4, 3)})
    logarithm = build([node("Log", "x", "log"), node("MatMul", "log w")], x.shape, {"w": floats(4, 3)})
    for source, message in [
        (tw.quantize(model, x, progress=False).model, "quantised already"),
        ([], "nothing to compute"),
        ("absent.onnx", "no such file"),
        (build([node("Relu", "x")], x.shape, {}), "nothing to quantise"),
        (build([node("MatMul", "x w")], x.shape, {"w": floats(5, 3)}), '"y"'),
        (build([node("MatMul", "x w")], x.shape, {"w": floats(4, 3) * np.inf}), '"y" hold.* NaN or infinity'),
        (logarithm, 'tensor "log" holds NaN or infinity'),
    ]:
        with pytest.raises(tw.TilewrightError, match=message):
            tw.quantize(source, x, progress=False)


@pytest.mark.parametrize(
    "methods", [["minmax"], pytest.param(["percentile", "mse"], marks=pytest.mark.full)], ids="-".join
)
def test_a_network_trained_on_digits_loses_at_most_one_point(request, methods):
    torch = pytest.importorskip("torch")
    from sklearn.datasets import load_digits

    digits, order = load_digits(), np.random.default_rng(0).permutation(1797)
    images, labels = (digits.images[order, None] / 16).astype("float32"), digits.target[order]
    torch.manual_seed(0)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # Its threads spin, which makes tiny steps crawl on a busy machine.
    nn = torch.nn
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(150):
        part = slice(step % 20 * 60, step % 20 * 60 + 60)
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(torch.from_numpy(images[part])), torch.from_numpy(labels[part])).backward()
        optimiser.step()
    nodes = [
        node("Conv", "x 0.weight 0.bias", "a", pads=[1] * 4),
        node("BatchNormalization", "a 1.weight 1.bias 1.running_mean 1.running_var", "b"),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "d 4.weight 4.bias", "e"),
        node("Relu", "e", "f"),
        node("Flatten", "f", "g"),
        node("Gemm", "g 7.weight 7.bias", transB=1),
    ]
    unseen = {"x": images[1200:]}
    model = make_model(nodes, unseen, {name: x.numpy() for name, x in net.state_dict().items()})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    exact = np.mean(net.eval()(torch.from_numpy(unseen["x"])).argmax(1).numpy() == labels[1200:])
    assert exact > 0.95
    for method in methods:
        quantized = tw.quantize(model, images[:200], method=method, threads=1, progress=False).model
        [ours], [theirs] = run_model(quantized, unseen), run_reference(quantized, unseen)
        assert np.mean(ours.argmax(1) == labels[1200:]) >= exact - 0.01
        step = np.diff(np.unique(theirs)).min()
        assert np.abs(ours - theirs).max() <= 1.01 * step and np.mean(ours != theirs) < 0.01


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_a_real_network_is_wholly_in_integers(name):
    from benchmarks.models import CASES

    q = Quantized(onnx.load(CASES[name].path()), CASES[name].inputs(), within=0.5)
    assert all(q.operand(name) for name, each in q.nodes.items() if each.op_type in ("Conv", "Gemm", "Add"))
