"""Weight-only quantisation, of a graph and of an ONNX file."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, run_model, run_reference
from tests.graphs import run_graph
from tilewright.driver.graphs import import_graph
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.quantize_weights import quantize_weights
from tilewright.relay_like.weight_rounding import check_kind, round_matrix

IDS = {"ids": np.array([[3, 0, 49], [7, 7, 2]])}


def real_numbers(matrix, kind):
    scheme = check_kind(kind)
    rounded = round_matrix(matrix, scheme)
    assert -(1 << scheme.bits - 1) <= rounded.steps.min() and rounded.steps.max() < 1 << scheme.bits - 1
    return rounded.steps * rounded.scales[np.arange(len(matrix)) // (scheme.group or len(matrix))]


def language_model(dtype="float32", opset=17):
    """Its table is tied to its last product, and its length is open."""
    nodes = [
        node("Gather", "table ids", "rows", name="embed"),
        node("MatMul", "rows up", "wide", name="up"),
        node("Reshape", "wide shape", "flat"),
        node("Gemm", "flat down bias", "narrow", name="down", transB=1),
        node("Transpose", "table", "turned"),
        node("MatMul", "narrow turned", name="head"),
    ]
    shapes = {"table": (50, 40), "up": (40, 75), "down": (40, 75), "bias": (40,)}
    weights = {name: (floats(*shape) / len(name)).astype(dtype) for name, shape in shapes.items()}
    model = make_model(nodes, IDS, weights | {"shape": np.array([-1, 75])}, opset=opset)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    output = onnx.helper.make_tensor_value_info("y", model.graph.initializer[0].data_type, ["tokens", 50])
    model.graph.output[0].CopyFrom(output)
    return model, weights


def test_int8_is_within_half_a_step_of_each_channel():
    matrix = floats(100, 700) * np.logspace(-20, 20, 700, dtype=np.float32)
    assert (abs(real_numbers(matrix, "int8") - matrix) <= abs(matrix).max(0) / 254 * 1.0001).all()


def test_int4_takes_the_nearest_level_of_a_scale_that_beats_the_largest_elements():
    groups = floats(2, 32, 3000)
    rounded = round_matrix(groups.reshape(64, -1), check_kind("int4"))
    found, scales = rounded.steps.reshape(groups.shape) * rounded.scales[:, None], rounded.scales[:, None]
    nearest = np.min([abs(groups - scales * level) for level in range(-8, 8)], 0)
    np.testing.assert_allclose(abs(found - groups), nearest, atol=1e-6)
    largest = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1)
    plain = np.min([abs(groups - largest * level / 8) for level in range(-7, 9)], 0)
    assert np.linalg.norm(nearest) < 0.97 * np.linalg.norm(plain)


def test_int4_leaves_eight_bits_to_the_smallest_matrices():
    b = GraphBuilder()
    x = b.input("x", (1, 64))
    graph = quantize_weights(b.finish([b.matmul(x, floats(64, n)) for n in (300, 16, 301, 32, 48)]), "int4")
    assert [each.attrs["bits"] for each in graph.nodes] == [4, 8, 4, 8, 4]


@pytest.mark.parametrize("kind", ["int8", "int4", "int4:8"])
def test_zeros_and_extremes(kind):
    matrix = np.zeros((20, 3), np.float32)
    matrix[0, 1:] = 3e38, -1e-42
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        np.testing.assert_allclose(
            real_numbers(matrix, kind), matrix, rtol=1e-6 if kind == "int8" else 2**-8, atol=1e-30
        )


@pytest.mark.parametrize("kind", ["int8", "int4", "int8:16"])
def test_the_graph_and_the_file_compute_with_the_same_rounded_weights(kind):
    model, weights = language_model()
    head = real_numbers(weights["table"].T, "int8" if kind == "int4" else kind)
    up, down = (real_numbers(x, kind) for x in (weights["up"], weights["down"].T))
    graph = quantize_weights(import_graph(model, {"ids": (2, 3)}), kind)
    nodes = [each for each in graph.nodes if each.op.startswith("packed")]
    assert len(nodes) == 4 and nodes[0].inputs[1:] == nodes[-1].inputs[1:]
    result = tw.quantize(model, weights=kind)
    onnx.checker.check_model(result.model, full_check=True)
    assert [each.op_type for each in result.model.graph.node].count("DequantizeLinear") == 3
    assert result.error is None and [layer.dtype for layer in result.layers] == ["int8", kind[:4], kind[:4], "int8"]
    assert result.layers[1].own_error == pytest.approx(
        np.linalg.norm(up - weights["up"]) / np.linalg.norm(weights["up"]), 1e-4
    )
    shorter = {"ids": IDS["ids"][:, :1]}
    for run, source, feeds in (
        (run_model, graph, IDS),
        (run_model, result.model, IDS),
        (run_reference, result.model, shorter),
    ):
        expected = (head.T[feeds["ids"].ravel()] @ up @ down + weights["bias"]) @ head
        assert_close(run(source, feeds)[0], expected, 0, 1e-5 * abs(expected).max())


def test_float16_weights():
    model, _ = language_model("float16")
    file = tw.quantize(model, weights="int4").model
    [expected] = run_reference(file, IDS)
    for source in file, quantize_weights(import_graph(model, {"ids": (2, 3)}), "int4"):
        assert_close(run_model(source, IDS)[0], expected, 0, 4e-3 * abs(expected).max())


def test_what_is_quantised_in_a_graph_of_dynamic_sizes():
    b = GraphBuilder()
    x, ids = b.input("x", ("length", 32)), b.input("ids", ("length",), "int64")
    large, masked = floats(4096, 256), floats(32, 64).copy()
    masked[5, 5] = -np.inf
    outputs = [
        b.matmul(x, b.transpose(b.reshape(floats(2048), shape=(64, 32)), perm=(1, 0))),
        b.gather(large, ids),
        b.matmul(x, floats(32, 2)),
        b.matmul(x, masked),
        b.gather(large.reshape(-1, 64), ids),
    ]
    graph = quantize_weights(b.finish(outputs), "int8")
    assert [each.op for each in graph.nodes] == ["packed_matmul", "packed_gather", "matmul", "matmul", "gather"]
    assert [each.type for each in graph.outputs] == [each.type for each in outputs]


@pytest.mark.full
def test_a_module_with_tied_weights():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50, bias=False)).eval()
    module[1].weight = module[0].weight
    ids = torch.tensor(IDS["ids"])
    graph = quantize_weights(import_graph(torch.export.export(module, (ids,)), {}), "int4")
    assert [x.shape for x in graph.constants if x.shape] == [(32, 50), (1, 50)]
    matrix = real_numbers(module[0].weight.detach().numpy().T, "int8")
    assert_close(run_graph(graph, {graph.inputs[0].name: IDS["ids"]})[0], matrix.T[IDS["ids"]] @ matrix, 1e-4, 1e-4)


def test_samples_measure_the_error_and_layers_can_be_kept():
    model, _ = language_model()
    result = tw.quantize(model, [IDS], weights="int4", keep_float=["up"], progress=False)
    assert [layer.dtype for layer in result.layers] == ["int8", "float32", "int4", "int8"]
    [found], [wanted] = run_reference(result.model, IDS), run_reference(model, IDS)
    assert result.error == pytest.approx(np.linalg.norm(found - wanted) / np.linalg.norm(wanted), 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, 'weights must be "int8", "int4"'),
        ({"weights": 4}, "not 4"),
        ({"weights": "int4:0"}, "a multiple of 8"),
        ({"weights": "int4:12"}, "a multiple of 8"),
        ({"weights": "int8", "error_budget": 0.1}, "leaves activations in float"),
        ({}, "needs calibration data"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.OptionError, match=message):
        tw.quantize(language_model()[0], **options)


def test_a_model_with_only_small_weights_is_refused():
    with pytest.raises(tw.UnsupportedError, match="nothing to quantise"):
        tw.quantize(make_model([node("MatMul", "x w")], {"x": floats(1, 4)}, {"w": floats(4, 4)}), weights="int8")
