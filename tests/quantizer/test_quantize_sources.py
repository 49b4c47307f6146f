"""Models of other formats than ONNX are quantised as graphs."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import floats, parse, run_model, run_reference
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


def saved(result, folder):
    """The result by way of a file, for the CPU and for the NPU."""
    result.save(folder / "q.twir")
    return [tw.compile(folder / "q.twir", target, threads=1, log=False) for target in ("cpu", "npu")]


@pytest.mark.parametrize(
    "options", [{}, {"weights": "int8"}, pytest.param({"error_budget": 0.006}, marks=pytest.mark.full)]
)
def test_samples_are_successive_calls_of_a_model_with_state(options, tmp_path):
    """The state grows far beyond what one call gives it, so its range must come from all of them."""
    b, w, v, calls = GraphBuilder(), floats(32, 32), floats(32, 33), np.tile(floats(1, 1, 32), (12, 1, 1))
    before, x = b.input("before", (1, 32)), b.input("x", (1, 32))
    outputs = {"y": b.matmul(before, v), "after": b.add(before, b.matmul(x, w))}
    result = tw.quantize(import_graph(b.finish(outputs), state={"before": "after"}), calls, progress=False, **options)
    on_cpu, on_npu = (np.stack([model(x) for x in calls]) for model in saved(result, tmp_path))
    error = distance(on_cpu, (np.cumsum(calls, 0) - calls) @ w @ v)
    assert list(result.output_errors) == ["y"] and result.error == pytest.approx(error, rel=0.01)
    assert 0 < error < options.get("error_budget", 0.02)
    np.testing.assert_array_equal(on_npu, on_cpu)


@pytest.mark.full
def test_calls_that_can_be_read_only_once_stay_in_order():
    b, w = GraphBuilder(), floats(8, 8)
    x, gains, past = b.input("x", (1, 8)), b.input("gains", (1, "t")), b.input("past", ("t", 8))
    rows = b.concat(b.mul(past, b.transpose(gains, perm=(1, 0))), b.matmul(x, w), axis=0)
    graph = import_graph(b.finish({"y": b.neg(rows), "rows": rows}), state={"past": "rows"})
    calls = ({"x": row[None], "gains": np.ones((1, n), "float32")} for n, row in enumerate(floats(40, 8)))
    assert tw.quantize(graph, calls, progress=False).error < 0.02


def branching(around):
    """The branches share their weights with each other, and with any product around them."""
    model = parse(f"""
        main (float[4, 32] x, float limit) => (float[4, 32] y) {{
            h = {"MatMul (x, w)" if around else "Neg (x)"}
            total = ReduceSum <keepdims = 0> (x)
            above = Greater (total, limit)
            y = If (above) <
                then_branch = a () => (float[4, 32] p) {{ p = MatMul (h, w) }},
                else_branch = b () => (float[4, 32] q) {{ r = Relu (h) q = MatMul (r, w) }}
            >
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(floats(32, 32), "w"))
    return model, [{"x": floats(4, 32), "limit": np.array(limit, "float32")} for limit in (-99, 99)]


@pytest.mark.parametrize(
    ("around", "is_graph", "weights"),
    [
        (True, True, None),
        (False, True, "int8"),
        (False, False, None),
        pytest.param(False, True, None, marks=pytest.mark.full),
        pytest.param(True, False, None, marks=pytest.mark.full),
        pytest.param(True, True, "int8", marks=pytest.mark.full),
    ],
)
def test_products_in_branches_stay_in_float_but_for_their_weights(around, is_graph, weights, tmp_path):
    model, calls = branching(around)
    result = tw.quantize(import_graph(model) if is_graph else model, calls, weights=weights, progress=False)
    assert [layer.dtype for layer in result.layers] == ["int8"] * around + [weights or "float32"] * 2
    assert bool(result.error) == bool(around or weights)
    on_cpu, on_npu = saved(result, tmp_path)
    for feeds in calls:
        assert distance(on_cpu.run(feeds)[0], run_reference(model, feeds)[0]) < 0.02
        np.testing.assert_array_equal(on_npu.run(feeds), on_cpu.run(feeds))


@pytest.mark.full
def test_an_exported_program_with_a_loop_and_sizes_that_values_decide(tmp_path):
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.inside, self.after = (torch.nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            start = torch.tensor(0), self.before(x)
            _, y = torch.while_loop(lambda n, y: n < x.max(), lambda n, y: (n + 1, y + self.inside(y)), start)
            return self.after(y[x[:, 0] > 0])

    torch.manual_seed(0)
    module, x = Module().eval(), floats(16, 8)
    program = torch.export.export(module, (torch.tensor(x),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, tmp_path / "m.pt2")
    result = tw.quantize(tmp_path / "m.pt2", [x, -abs(x)], progress=False)
    assert [layer.dtype for layer in result.layers] == ["int8", "int8", "float32"]
    on_cpu, on_npu = saved(result, tmp_path)
    assert distance(on_cpu(x), program.module()(torch.tensor(x)).detach().numpy()) < 0.03
    np.testing.assert_allclose(on_npu(x), on_cpu(x), atol=1e-6)
    assert on_cpu(-abs(x[:3])).shape == on_npu(-abs(x[:3])).shape == (0, 8)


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
