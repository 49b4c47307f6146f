"""ONNX models with integer weights and float activations agree with ONNX Runtime, and stay packed."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, run_model, run_reference
from tests.graphs import run_graph
from tests.slices import seeds
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.targets import parse_target

IDS = np.array([[3, 0, -1], [7, 7, 2]])
MICROSOFT = "com.microsoft"


def packed(steps, bits):
    """Along the last axis, the first element lowest."""
    fields = np.pad(steps % (1 << bits), [(0, 0)] * (steps.ndim - 1) + [(0, -steps.shape[-1] % (8 // bits))])
    return np.uint8(fields.reshape(*steps.shape[:-1], -1, 8 // bits) @ (1 << np.arange(0, 8, bits)))


def integers(name, kind, shape):
    bits = int(kind[-1])
    steps = np.random.default_rng(shape).integers(0, 1 << bits, shape)
    return helper.make_tensor(name, getattr(TensorProto, kind), shape, packed(steps.ravel(), bits).tobytes(), raw=True)


def model_of(nodes, feeds, weights, tensors=(), outputs="y"):
    model = make_model(nodes, feeds, weights, outputs=outputs, opset=21)
    model.graph.initializer.extend(tensors)
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model


def dequantized(nodes, feeds, kind, shape, axis, block, *, zero=True, dtype="float32", outputs="y"):
    """The nodes read the matrix `w`."""
    sizes = [-(-size // block) if n == axis else size for n, size in enumerate(shape)] if block else shape[axis:][:1]
    scales = (floats(*sizes) if block else 0.1 + abs(floats(*sizes))) / 2 ** int(kind[-1])
    tensors = [integers("q", kind, shape), *[integers("z", kind, sizes)] * zero]
    first = node("DequantizeLinear", "q s" + " z" * zero, "w", axis=axis, block_size=block)
    return model_of([first, *nodes], feeds, {"s": scales.astype(dtype)}, tensors, outputs)


def folded(model):
    passes = ["fold_quantization", "keep_weights_packed", "fold_constants"]
    return apply_passes(import_graph(model, {}), passes, parse_target("cpu"))


def check(model, feeds, operators, tolerance=1e-5):
    """Returns the constants of the packed operators."""
    for found, wanted in zip(run_model(model, feeds), run_reference(model, feeds), strict=True):
        assert_close(found, wanted, 0, tolerance * abs(wanted).max())
    nodes = [each for each in folded(model).nodes if each.op.startswith("packed")]
    assert [each.op for each in nodes] == operators
    return list(dict.fromkeys(x for each in nodes for x in each.inputs[1:]))


@pytest.mark.parametrize(
    ("kind", "depth", "block", "zero", "turned"),
    [
        ("INT8", 40, 0, False, False),
        ("UINT8", 40, 0, True, True),
        ("INT4", 33, 0, True, False),
        ("INT4", 64, 16, False, True),
        ("UINT4", 45, 16, True, False),
        ("UINT4", 45, 16, False, True),
        ("INT8", 20, 32, True, False),
    ],
)
def test_products_with_dequantised_weights(kind, depth, block, zero, turned):
    feeds, shape = {"x": floats(3, depth)}, (11, depth) if turned else (depth, 11)
    axis = int(turned if block else not turned)
    model = dequantized([node("Gemm", "x w", transB=int(turned))], feeds, kind, shape, axis, block, zero=zero)
    weights, *parameters = check(model, feeds, ["packed_matmul"])
    assert weights.data.nbytes == -(-depth * int(kind[-1]) // 8) * 11 and len(parameters) == 1 + zero
    assert_close(run_graph(import_graph(model, {}), feeds)[0], run_reference(model, feeds)[0], 1e-4, 1e-5)


@pytest.mark.skipif(not hasattr(TensorProto, "INT2"), reason="this onnx has no 2-bit types")
def test_two_bits():
    feeds = {"x": floats(3, 45)}
    model = dequantized([node("MatMul", "x w")], feeds, "INT2", (45, 11), 0, 16)
    model.opset_import[0].version, model.ir_version = 25, 13
    assert check(model, feeds, ["packed_matmul"])[0].shape == (12, 11)


def test_float16():
    feeds, nodes = (
        {"x": np.float16(floats(2, 32)), "i": IDS},
        [node("MatMul", "x w"), node("Gather", "w i", "z2", axis=1)],
    )
    model = dequantized(nodes, feeds, "INT4", (32, 9), 0, 16, dtype="float16", outputs="y z2")
    assert len(check(model, feeds, ["packed_matmul", "packed_gather"], 2e-3)) == 3


@pytest.mark.parametrize(("axis", "block"), [(1, 8), (0, 0), (0, 2)])
def test_scales_that_do_not_run_in_groups_along_the_sum_stay_in_floats(axis, block):
    feeds = {"x": floats(2, 16)}
    check(dequantized([node("MatMul", "x w")], feeds, "INT4", (16, 16), axis, block), feeds, [])


def test_a_tied_table_is_stored_once():
    nodes = [node("Gather", "w i", "rows"), node("Transpose", "w", "turned"), node("MatMul", "rows turned")]
    model = dequantized(nodes, {"i": IDS}, "INT4", (10, 48), 1, 16, zero=False)
    assert [x.shape for x in check(model, {"i": IDS}, ["packed_gather", "packed_matmul"])] == [(6, 10), (3, 10)]


def test_one_negative_scale_does_not_pass_a_relu():
    nodes = [node("DequantizeLinear", "x s", "d", axis=0, block_size=2), node("Relu", "d")]
    feeds = {"x": np.int8([-3, 5, 2, -1])}
    check(model_of(nodes, feeds, {"s": np.float32([-0.5, -0.5])}), feeds, [])


def test_narrow_integers_in_each_stored_form(tmp_path):
    feeds = {"x": floats(2, 33)}
    model = dequantized([node("MatMul", "x w")], feeds, "INT4", (33, 5), 0, 16)
    [expected] = run_reference(model, feeds)
    zero = model.graph.initializer[-1]
    zero.int32_data.extend(zero.raw_data)
    zero.ClearField("raw_data")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(run_model(tmp_path / "m.onnx", feeds)[0], expected, 1e-4, 1e-5)


def in_blocks(bits, depth, block, zeros, *, columns=10, bias=False, order=None, dtype="float32"):
    """A MatMulNBits node, and its weights."""
    rng, blocks = np.random.default_rng(depth), -(-depth // block)
    steps, offsets = (rng.integers(0, 1 << bits, (columns, blocks, *more)) for more in ([block], []))
    weights = {"q": packed(steps, bits), "s": (floats(columns, blocks) / 2**bits).astype(dtype)}
    weights |= {"z": packed(offsets, bits) if zeros == "packed" else np.float32(offsets + 0.25)} if zeros else {}
    weights |= {} if order is None else {"g": np.int32(order)}
    weights |= {"b": floats(columns).astype(dtype)} if bias else {}
    inputs = " ".join(["x", *(name if name in weights else "-" for name in "qszgb")])
    return node("MatMulNBits", inputs, domain=MICROSOFT, K=depth, N=columns, bits=bits, block_size=block), weights


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros", "options"),
    [
        (4, 64, 32, None, {}),
        (4, 75, 16, "packed", {"bias": True}),
        (4, 48, 16, "float", {}),
        (4, 48, 16, None, {"order": np.random.default_rng(0).permutation(48) // 16}),
        (8, 40, 16, "packed", {}),
        (2, 80, 16, "packed", {}),
        (4, 32, 16, None, {"dtype": "float16"}),
    ],
)
def test_matmul_n_bits(bits, depth, block, zeros, options):
    product, weights = in_blocks(bits, depth, block, zeros, **options)
    feeds = {"x": floats(2, 3, depth).astype(weights["s"].dtype)}
    found = check(model_of([product], feeds, weights), feeds, ["packed_matmul"], 2e-3 if "dtype" in options else 1e-5)
    assert found[0].data.nbytes == -(-depth * bits // 8) * 10 and len(found) == 2 + bool(zeros)


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_random_matmul_n_bits(seed):
    rng = np.random.default_rng(seed)
    depth, columns = rng.integers(1, 200, 2).tolist()
    zeros = rng.choice([None, "packed"])
    product, weights = in_blocks(8 >> seed % 3, depth, 16 << seed % 4, zeros, columns=columns, bias=seed % 2)
    feeds = {"x": floats(seed % 7 + 1, depth)}
    check(model_of([product], feeds, weights), feeds, ["packed_matmul"])


@pytest.mark.parametrize(("kind", "shape", "axes"), [("INT4", (9, 40), (0, 1)), ("UINT4", (20, 2, 9), (2, 0))])
def test_gather_block_quantized(kind, shape, axes):
    sizes = [-(-size // 16) if n == axes[1] else size for n, size in enumerate(shape)]
    attributes = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16}
    gather = node("GatherBlockQuantized", "q i s z", domain=MICROSOFT, **attributes)
    feeds, tensors = {"i": np.int32([[8, -9], [9, -10]])}, [integers("q", kind, shape), integers("z", kind, sizes)]
    check(model_of([gather], feeds, {"s": floats(*sizes)}, tensors), feeds, ["packed_gather"] * (len(shape) == 2))


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (8, None)])
def test_a_table_that_is_tied_to_matmul_n_bits_is_stored_once(bits, zeros):
    product, weights = in_blocks(bits, 48, 16, zeros)
    inputs = "table i s" + " z" * bool(zeros)
    gather = node("GatherBlockQuantized", inputs, "x", domain=MICROSOFT, bits=bits, block_size=16)
    nodes = [node("Reshape", "q shape", "table"), gather, product]
    model = model_of(nodes, {"i": IDS}, weights | {"shape": np.array([10, -1])})
    assert len(check(model, {"i": IDS}, ["packed_gather", "packed_matmul"])) == 2 + bool(zeros)


def test_weights_are_never_held_as_floats():
    size, feeds = 1024, {"x": floats(1, 1024)}
    model = dequantized([node("MatMul", "x w")], feeds, "INT4", (size, size), 0, 32, zero=False)
    tracemalloc.start()
    graph = folded(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * size**2
    assert sum(x.data.nbytes for x in graph.constants) == size**2 // 2 + size**2 // 32 * 4


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"x": floats(2, 31)}, tw.ModelError, "must end in K, which is 32"),
        ({"s": floats(10, 3)}, tw.ModelError, "the scales must have 10 x 2 elements"),
        ({"q": np.zeros((10, 2, 4), np.uint8)}, tw.ModelError, "the weights must have 10 x 16 elements"),
        ({"g": np.zeros(32, np.int32)}, tw.UnsupportedError, "g_idx must give each block"),
        ({"b": floats(9)}, tw.ModelError, r"the bias is float32\[9\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(changed, error, message):
    product, weights = in_blocks(4, 32, 16, None, bias=True, order=np.arange(32) // 16)
    weights = {"x": floats(2, 32)} | weights | changed
    with pytest.raises(error, match=message):
        tw.compile(model_of([product], {"x": weights.pop("x")}, weights), log=False)


def test_rounding_to_four_bits_is_refused_and_not_taken_for_eight():
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z")]
    with pytest.raises(tw.UnsupportedError, match="input number 3 is a tensor of 4- or 2-bit integers"):
        tw.compile(model_of(nodes, {"x": floats(4)}, {"s": np.float32(1)}, [integers("z", "INT4", ())]), log=False)
