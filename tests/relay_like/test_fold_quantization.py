"""QDQ models run on integers, and each layer stays within one step of the standard's reference."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import run_reference
from tests.graphs import run_graph
from tests.kernels import assert_equal
from tests.quantized_layers import folded_operators, steps_by_layer
from tests.quantized_networks import Network, random_network
from tests.slices import seeds
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.relay_like import GraphBuilder, from_text, to_text
from tilewright.relay_like.passes.fix_sizes import fix_sizes
from tilewright.targets import parse_target
from tilewright.te.index import as_index

FLOAT_LAYERS = {"conv", "matmul", "average_pool", "reduce_mean", "relu"}


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_random_networks(seed):
    model, feeds = random_network(seed)
    operators = folded_operators(model, feeds)
    assert FLOAT_LAYERS.isdisjoint(operators), operators
    steps, outputs, _ = steps_by_layer(model, feeds)
    assert max(steps.values()) <= 1, steps
    # Without the taps, layers fuse and take other layouts. Integers leave no room for that to matter.
    assert_equal(tw.compile(model, log=False).run(feeds)[0], outputs[0])


@pytest.mark.parametrize("seed", seeds(1, 20))
def test_the_integers_are_the_same_at_each_level_and_through_each_stored_form(seed, tmp_path):
    model, feeds = random_network(seed)
    compiled = tw.compile(model, log=False)
    compiled.save(tmp_path / "m.twm")
    folded = apply_passes(import_graph(model, {}), ["fold_quantization"], parse_target("cpu"))
    parsed = tw.compile(from_text(to_text(folded)), log=False)
    for other in tw.load(tmp_path / "m.twm"), tw.compile(model, opt_level=1, log=False), parsed:
        assert_equal(other.run(feeds)[0], compiled.run(feeds)[0])


def weights(net, shape, axis, dtype="int8"):
    """With a scale and a zero point for each position along `axis`."""
    data, zero = (net.rng.integers(0, 256, size).astype(dtype) for size in (shape, shape[axis]))
    return net.node("DequantizeLinear", data, np.float32(net.rng.uniform(1, 2, shape[axis]) / 900), zero, axis=axis)


PRODUCTS = {
    "zero points by filter": (
        (1, 4, 9),
        lambda n, x: n.node("Conv", x, weights(n, (6, 2, 3), 0), group=2, pads=[2, 1]),
    ),
    "constant on the left": ((2, 6, 6), lambda n, x: n.node("MatMul", weights(n, (6, 6), 0, "uint8"), x)),
    "scales by batch": ((3, 3, 3), lambda n, x: n.node("MatMul", x, weights(n, (3, 3, 3), 0))),
    "gemm": ((6, 4), lambda n, x: n.node("Gemm", x, weights(n, (4, 6), 0), alpha=-0.5, transA=1, transB=1)),
    "shared operand": ((5, 5), lambda n, x: n.node("Add", n.node("MatMul", x, x), x)),
    "no rows": ((0, 6), lambda n, x: n.node("MatMul", x, weights(n, (6, 3), 1))),
    "empty sum": ((3, 0), lambda n, x: n.node("MatMul", x, weights(n, (0, 3), 1))),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_unusual_products(name):
    shape, layer = PRODUCTS[name]
    net = Network(5, shape)
    model, feeds = net.finish(result := net.quantized(layer(net, net.input[0]), None))
    model.ir_version = 10
    assert FLOAT_LAYERS.isdisjoint(folded_operators(model, feeds))
    [ours], [theirs] = tw.compile(model, log=False).run(feeds), run_reference(model, feeds)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1.001 * result[2], strict=True)


def test_a_network_stays_in_integers_from_end_to_end():
    net = Network(0, (1, 8, 9, 9))
    operators = folded_operators(*net.finish(net.classifier(net.pool(net.residual(net.conv(net.input))))))
    assert "quantized_add" in operators
    assert (operators[0], operators[-1]) == ("quantize", "dequantize")


def test_scales_along_the_summed_axis_stay_in_floats():
    net = Network(1, (5, 6))
    weights = net.node(
        "DequantizeLinear", np.arange(24, dtype=np.int8).reshape(6, 4), np.float32([1, 2, 3] * 2) / 99, axis=0
    )
    model, feeds = net.finish(net.quantized(net.node("MatMul", net.input[0], weights), (5, 4)))
    assert "matmul" in folded_operators(model, feeds)
    assert max(steps_by_layer(model, feeds)[0].values()) <= 1


@pytest.mark.parametrize(("bias", "factor"), [(2**31 - 1, 1), (1000, 3)])
def test_a_bias_that_would_overflow_or_has_another_scale_is_added_in_floats(bias, factor):
    net = Network(2, (3, 8))
    scale = np.float32(1e-8 if factor == 1 else 0.01)
    product = net.node("MatMul", net.input[0], net.node("DequantizeLinear", np.full((8, 2), 100, np.int8), scale))
    offset = net.node("DequantizeLinear", np.int32([bias, -bias]), np.float32(scale * net.input[2] * factor))
    model, feeds = net.finish(net.quantized(net.node("Add", product, offset), (3, 2)))
    assert "integer_matmul" in folded_operators(model, feeds)
    assert max(steps_by_layer(model, feeds)[0].values()) <= 1


def test_a_sum_too_long_for_int32_stays_in_floats():
    net = Network(3, (1, 40_000))
    weights = net.node("DequantizeLinear", np.ones((40_000, 2), np.int8), np.float32(0.01))
    assert "matmul" in folded_operators(*net.finish(net.quantized(net.node("MatMul", net.input[0], weights), (1, 2))))


@pytest.mark.parametrize("scale", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("op", ["QuantizeLinear", "DequantizeLinear"])
def test_a_bad_scale_is_refused_by_name(op, scale):
    net = Network(4, (2,))
    x = "x" if op == "QuantizeLinear" else net.nodes[0].output[0]
    y = net.node(op, x, name := net.constant(np.float32(scale)))
    with pytest.raises(tw.ModelError, match=f'(?s){op}.*the scale "{name}" holds'):
        tw.compile(net.finish((net.node("Cast", y, to=1), (2,)))[0])


@pytest.mark.parametrize("op", ["Identity", "Cast", "Neg"])
def test_a_bad_scale_is_found_behind_other_operators(op):
    net = Network(4, (1, 100))
    scale = net.node(op, np.float32([*range(99), np.inf]), **({"to": 1} if op == "Cast" else {}))
    with pytest.raises(tw.ModelError, match=r"(?s)DequantizeLinear.*the scale.* holds -?inf"):
        tw.compile(net.finish((net.node("DequantizeLinear", net.nodes[0].output[0], scale), (1, 100)))[0])


def test_activations_of_dynamic_sizes():
    rng, b = np.random.default_rng(0), GraphBuilder()

    def real(x):
        return b.dequantize(x, np.float32(0.25), np.int8(3))

    image = real(b.input("x", ("batch", 4, "width"), "int8"))
    filters, matrix = (real(rng.integers(-9, 9, shape).astype(np.int8)) for shape in ((5, 4, 1), (4, 6)))
    padded = b.average_pool(image, kernel=(3,), pads=((1, 1),))
    rows = b.matmul(b.transpose(image, perm=(0, 2, 1)), matrix)
    graph = b.finish([b.conv(image, filters), rows, b.reduce_mean(image, axes=(2,)), padded])
    folded = apply_passes(graph, ["fold_quantization"], parse_target("cpu"))
    assert {"integer_conv", "integer_matmul"} <= {node.op for node in folded.nodes}
    x = rng.integers(-128, 128, (2, 4, 7)).astype(np.int8)
    sizes = {symbol: as_index(size) for dim, size in zip(image.shape[::2], (2, 7)) for symbol in dim.free}
    for found, wanted in zip(*(run_graph(fix_sizes(each, sizes), {"x": x}) for each in (folded, graph))):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_scale_that_is_negative_at_run_time_does_not_turn_a_max_pool_into_a_min_pool():
    b = GraphBuilder()
    x, scale = b.input("x", (1, 1, 4), "float32"), b.input("scale", (), "float32")
    graph = b.finish(b.quantize(b.max_pool(x, kernel=(2,), strides=(2,)), scale, b.constant(0, "int8")))
    [found] = tw.compile(graph, log=False).run({"x": np.float32([[[1, 2, 4, 3]]]), "scale": np.float32(-0.5)})
    assert_equal(found, np.int8([[[-4, -8]]]))
