"""Models of other formats than ONNX are quantised as graphs."""

import pytest

import tilewright as tw
from tests.frontends.onnx_models import floats, run_model, run_reference
from tests.quantizer.test_quantize import chain, convnet, distance
from tests.quantizer.test_quantize_outliers import cosines, dense, tokens
from tests.quantizer.test_quantize_weights import IDS, language_model
from tests.targets.npu.chips import offloaded
from tilewright.driver.graphs import import_graph
from tilewright.relay_like import GraphBuilder


def choices(result):
    return [(layer.name, layer.dtype) for layer in result.layers]


@pytest.mark.parametrize(("make", "shape"), [(convnet, (8, 4, 6, 6)), (chain, (32, 8))])
def test_an_imported_graph_is_quantised_as_its_onnx_model_is(make, shape):
    data = {"x": floats(*shape)}
    file, graph = (tw.quantize(source, data, progress=False) for source in (make(), import_graph(make())))
    assert choices(graph) == choices(file) and graph.model is graph.graph
    [expected] = run_reference(file.model, data)
    assert all(distance(run_model(each.graph, data)[0], expected) < 0.01 for each in (graph, file))


def test_a_module_is_saved_as_text_and_runs_on_the_cpu_and_the_npu(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, x = torch.nn, floats(8, 3, 6, 6)
    layers = [nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten()]
    module, example = nn.Sequential(*layers, nn.Linear(72, 5)).eval(), torch.tensor(x)
    result = tw.quantize(module, x, example_inputs=example, progress=False)
    assert choices(result) == [("conv2d", "int8"), ("linear", "int8")]
    result.save(tmp_path / "q.twir")
    on_cpu, on_npu = tw.compile(tmp_path / "q.twir", log=False), tw.compile(result.graph, "npu", log=False)
    for model in (on_cpu, on_npu):
        assert distance(model(x), module(example).detach().numpy()) == pytest.approx(result.error, rel=0.1)
    assert result.error < 0.03 and offloaded(on_npu) == 1
    with pytest.raises(tw.FileError, match="only an ONNX model is quantised to ONNX"):
        result.save(tmp_path / "q.onnx")


def test_rows_are_scaled_in_a_graph_whose_sizes_stay_dynamic():
    b, w = GraphBuilder(), dense(32, 16)
    graph = b.finish(b.add(floats(16), b.matmul(b.input("x", ("batch", "length", 32)), w)))
    result, unseen = tw.quantize(graph, tokens(0), progress=False), tokens(1, (2, 7, 32))
    assert choices(result) == [("matmul_0", "int8")]
    assert cosines(run_model(result.graph, {"x": unseen})[0], unseen @ w + floats(16)).min() > 0.99


def test_the_weights_of_a_graph_are_rounded_as_those_of_its_onnx_model_are():
    model, options = language_model()[0], {"weights": "int4", "keep_float": "up", "progress": False}
    file, graph = (tw.quantize(source, [IDS], **options) for source in (model, import_graph(model)))
    assert choices(graph) == choices(file)
    assert [each.own_error for each in graph.layers] == [each.own_error for each in file.layers]
    assert graph.error == pytest.approx(file.error, 1e-3)
    assert distance(run_model(graph.graph, IDS)[0], run_reference(file.model, IDS)[0]) < 1e-5


def test_state_is_kept_with_weights_alone_and_refused_with_samples():
    b, w, x = GraphBuilder(), floats(32, 32), floats(1, 32)
    total = b.add(b.input("before", (1, 32)), b.matmul(b.input("x", (1, 32)), w))
    graph = import_graph(b.finish({"y": b.neg(total), "after": total}), state={"before": "after"})
    model = tw.compile(tw.quantize(graph, weights="int8").graph, log=False)
    assert all(distance(model(x), -calls * x @ w) < 0.02 for calls in (1, 2))
    with pytest.raises(tw.UnsupportedError, match="a model with state cannot be calibrated"):
        tw.quantize(graph, x)


def test_what_does_not_fit_the_source_is_refused():
    x = floats(32, 8)
    with pytest.raises(tw.OptionError, match="a signature chooses"):
        tw.quantize(chain(), x, signature="serving")
    with pytest.raises(tw.ModelError, match="quantised already"):
        tw.quantize(tw.quantize(language_model()[0], weights="int8").graph, weights="int4")


@pytest.mark.full
def test_convolutions_with_their_channels_last_are_in_integers_from_end_to_end():
    jax = pytest.importorskip("jax")

    def layer(x, w):
        sums = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu(sums + floats(8))

    def network(x):
        return layer(layer(x, floats(3, 3, 3, 8)), floats(3, 3, 8, 8)).mean((1, 2)) @ floats(8, 5)

    x = floats(2, 6, 6, 3)
    result = tw.quantize(jax.export.export(jax.jit(network))(x), x, progress=False)
    assert [layer.operator for layer in result.layers] == ["conv", "conv", "reduce_mean", "matmul"]
    assert distance(tw.compile(result.graph, log=False)(x), network(x)) < 0.03
