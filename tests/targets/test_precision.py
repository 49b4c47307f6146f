"""`precision=`, from the option to the file, against ONNX Runtime and NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.operator_cases import Draw
from benchmarks.operators import drawn
from tests import emulated
from tests.frontends.onnx_models import run_reference
from tests.slices import seeds
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.packed_matrix import pack_matrix
from tilewright.targets.cpu.hardware import KNOWN_CPUS, host

ERRORS = {"int16": 3e-3, "bfloat16": 1e-2, "int8": 5e-2}
PRODUCTS = ["linear", "matmul", "conv", "attention", "conv_1d", "grouped_conv", "conv_alone", "conv_transpose"]
needs_int16 = pytest.mark.skipif(host().speed_of("int16") == 1, reason="int16 gains nothing on this CPU")


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def layer(rows=40, depth=202, width=150):
    draw = Draw(np.random.default_rng(0), large=False)
    draw.Relu(draw.linear(draw.input(rows, depth), depth, width))
    return draw.model(), draw.feeds


@pytest.mark.parametrize("seed", seeds(1, 24))
@pytest.mark.parametrize("family", PRODUCTS)
def test_drawn_products(family, seed, decide_at_random):
    precision = [*ERRORS][seed // 8]
    if seed % 4 >= 2:
        decide_at_random(seed)
    name, source, feeds = drawn(family, 200, seed + 1)
    [found] = tw.compile(source, precision=precision, threads=2, log=False).run(feeds)
    assert error(found, run_reference(source, feeds)[0]) < ERRORS[precision], name


@needs_int16
def test_only_a_model_that_asks_is_narrowed_and_its_file_says_so(tmp_path):
    source, feeds = layer()
    plain, narrow = (tw.compile(source, precision=each, log=False) for each in ("float32", "int16"))
    assert not plain.report.arithmetic and [dtype for _, dtype in narrow.report.arithmetic] == ["int16"]
    assert narrow.report.weight_bytes < 0.6 * plain.report.weight_bytes
    assert 1e-6 < error(narrow.run(feeds)[0], plain.run(feeds)[0]) < 3e-4
    narrow.save(tmp_path / "m.twm")
    np.testing.assert_array_equal(tw.load(tmp_path / "m.twm").run(feeds)[0], narrow.run(feeds)[0])


@needs_int16
def test_records_serve_only_their_own_precision(tmp_path):
    source, feeds = layer()
    result = tw.tune(source, precision="int16", trials=4, log=tmp_path / "log.db", threads=1, progress=False)
    assert error(result.model.run(feeds)[0], run_reference(source, feeds)[0]) < 3e-4
    again = [tw.compile(source, precision=each, log=tmp_path / "log.db", threads=1) for each in ("int16", "float32")]
    assert [model.report.tuned for model in again] == [1, 0]


@needs_int16
def test_dynamic_rows_share_one_copy_of_the_weights():
    source, _ = layer(depth=512, width=640)
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model = tw.compile(source, precision="int16", log=False)
    assert model.report.weight_bytes < 1.1 * 512 * 640 * 2
    for rows in (1, 7, 300):
        feeds = {"x0": np.random.default_rng(rows).standard_normal((rows, 512), np.float32)}
        assert error(model.run(feeds)[0], run_reference(source, feeds)[0]) < 3e-4


@needs_int16
@pytest.mark.parametrize("stride", [1, 2])
def test_a_no_data_value_spoils_nothing_beyond_its_window(stride):
    draw = Draw(np.random.default_rng(0), large=False)
    x = draw.conv(draw.input(1, 8, 20, 20), 8, 96, 3, groups=8)
    draw.conv(draw.conv(draw.Relu(x), 96, 96), 96, 96, 3, stride=stride)
    model = tw.compile(draw.model(), precision="int16", log=False)
    draw.feeds["x0"][0, :, 9, 9] = -1e20
    [found], [expected] = model.run(draw.feeds), run_reference(draw.model(), draw.feeds)
    ordinary = np.broadcast_to(abs(expected).max(axis=1, keepdims=True) < 1e3, expected.shape)
    assert model.report.arithmetic and 0.8 < ordinary.mean() < 1
    assert error(found[ordinary], expected[ordinary]) < 2e-3 and error(found, expected) < 2e-3


@needs_int16
@pytest.mark.parametrize("weights", ["int8", "int4", pytest.param("int8:32", marks=pytest.mark.full)])
def test_quantised_weights_stay_as_small(weights):
    source, feeds = layer(rows=320, depth=192, width=1152)
    plain, narrow = (tw.compile(source, weights=weights, precision=each, log=False) for each in ("float32", "int16"))
    assert narrow.report.arithmetic and narrow.report.weight_bytes < 1.1 * plain.report.weight_bytes
    assert error(narrow.run(feeds)[0], plain.run(feeds)[0]) < 3e-4


@needs_int16
@pytest.mark.parametrize("seed", seeds(4, 120))
def test_drawn_products_with_quantised_weights(seed, decide_at_random):
    rng = np.random.default_rng(seed)
    bits, precision = [2, 4, 8, 4][seed % 4], ["int8", "int16"][seed % 7 // 3 % 2]
    group, columns = int(rng.choice([16, 32, 48, 128, 1024])), int(rng.choice([5, 16, 70, 200]))
    depth, is_signed, has_zeros = group * int(rng.integers(1, 4)), *rng.integers(2, size=2)
    steps = (rng.integers(1 << bits, size=(depth, columns)) - (is_signed << bits - 1)).astype(
        "u" * (not is_signed) + "int8"
    )
    steps[:, 0], steps[:, 1] = steps.min(), steps.max()
    scales = rng.standard_normal((depth // group, columns)).astype(rng.choice(["float16", "float32"]))
    zeros = rng.integers(3, size=scales.shape if has_zeros else ()).astype(steps.dtype)
    matrix = (steps.astype(float) - (zeros.repeat(group, 0) if has_zeros else zeros)) * scales.repeat(group, 0)
    shape = [(1,), (7,), (2, 75), ("rows",)][rng.integers(4)]
    b = GraphBuilder()
    graph = b.finish(b.relu(pack_matrix(steps, scales, zeros, group).multiply(b, b.input("x", (*shape, depth)))))
    if seed % 3 == 2:
        decide_at_random(seed)
    model = tw.compile(graph, precision=precision, threads=2, log=False)
    assert seed % 3 == 2 or [dtype for _, dtype in model.report.arithmetic][:1] == [precision]
    for sizes in [(1,), (6,), (301,)] if shape == ("rows",) else [shape]:
        x = rng.standard_normal((*sizes, depth), np.float32)
        rows = x.reshape(-1, depth)
        rows[1::5], rows[2::5], rows[3::5, 3], rows[4::5, -1] = 0, 1, 1e6, np.inf
        found, finite = model(x).reshape(len(rows), -1), np.isfinite(rows).all(1)
        expected = np.maximum(rows[finite] @ matrix, 0)
        norms = np.linalg.norm(rows[finite], axis=1)[:, None] * np.linalg.norm(matrix, axis=0)
        assert (abs(found[finite] - expected) <= {"int8": 8 / 127, "int16": 16 / 65_000}[precision] * norms).all()
        assert np.linalg.norm(found[0] - expected[0]) < ERRORS[precision] * np.linalg.norm(rows[0] @ matrix)
        assert not (np.isfinite(found[~finite]) & (found[~finite] != 0)).any()


@needs_int16
def test_a_decoder_with_state_reads_one_copy_of_its_weights(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from benchmarks.static_cache import export

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    network = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    ).eval()
    program, tokens = export(network, 256), np.random.default_rng(0).integers(99, size=(1, 202))
    plain, narrow = (tw.compile(program, weights="int4", precision=each, log=False) for each in ("float32", "int8"))
    assert narrow.report.weight_bytes < 1.05 * plain.report.weight_bytes
    assert any("@one" in name for name, _ in narrow.report.arithmetic)
    narrow.save(tmp_path / "m.twm")
    narrow = tw.load(tmp_path / "m.twm")
    for part in np.split(tokens, [100, 101, 201], axis=1):
        assert 1e-4 < error(narrow(part), plain(part)) < ERRORS["int8"]


@needs_int16
def test_a_model_in_16_bit_floats():
    b, rng = GraphBuilder(), np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in ((40, 256), (256, 160)))
    model = tw.compile(b.finish(b.matmul(b.input("x", x.shape, "float16"), w)), precision="int16", log=False)
    assert model.report.arithmetic and error(model(x), (x.astype(float) @ w).astype(np.float16)) < 1e-3


@pytest.mark.parametrize(
    ("name", "features", "precision", "instruction"),
    [
        ("x86-64-v3", set(), "int16", "vpmaddwd"),
        ("alderlake", set(), "int16", "vpdpwssd"),
        ("cascadelake", set(), "int16", "vpdpwssd"),
        ("cascadelake", set(), "int8", "vpdpbusd"),
        ("cascadelake", {"avx512bf16"}, "bfloat16", "vdpbf16ps"),
    ],
)
@pytest.mark.skipif(host().is_arm, reason="inline assembly is not cross-compiled")
def test_each_cpu_gets_its_instruction(name, features, precision, instruction, tmp_path, monkeypatch):
    monkeypatch.setitem(KNOWN_CPUS, name, replace(KNOWN_CPUS[name], features=KNOWN_CPUS[name].features | features))
    tw.compile(layer(depth=512, width=384)[0], f"cpu:{name}", precision=precision, log=False, dump_ir=tmp_path)
    assert instruction in next(tmp_path.glob("kernels/*.s")).read_text()


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [("alderlake", "int8", "vpdpbusd"), ("cascadelake", "int16", "vpdpwssd"), ("x86-64-v4", "int8", "vpmaddubsw")],
)
@pytest.mark.skipif(host().is_arm, reason="inline assembly is not cross-compiled")
def test_decoding_with_int4_gets_each_cpus_instruction(name, precision, instruction, tmp_path):
    tw.compile(layer(1, 256, 128)[0], f"cpu:{name}", weights="int4", precision=precision, log=False, dump_ir=tmp_path)
    assert instruction in next(tmp_path.glob("kernels/*.s")).read_text()


@emulated.needs_emulator
@pytest.mark.parametrize(
    ("precision", "depth", "weights"),
    [("int8", 203, None), ("bfloat16", 203, None), ("int8", 192, None), ("int8", 192, "int4")],
)
def test_on_emulated_neon(precision, depth, weights, monkeypatch):
    cpu = KNOWN_CPUS["neoverse-n1"]
    monkeypatch.setitem(KNOWN_CPUS, cpu.name, replace(cpu, features=cpu.features | {"bf16"}))
    source, feeds = layer(depth=depth)
    source = tw.quantize(source, weights=weights).model if weights else source
    [found] = emulated.run_emulated(source, feeds, precision=precision)
    assert 1e-3 < error(found, run_reference(source, feeds)[0]) < ERRORS[precision]


@pytest.mark.parametrize("family", ["linear", "conv_alone", "attention"])
def test_bfloat16_on_emulated_tensor_cores(family, tmp_path):
    _, source, feeds = drawn(family, 201, 0)
    model = tw.compile(source, "cuda:sm_80,emulate=true", precision="bfloat16", log=False, dump_ir=tmp_path)
    assert 1e-4 < error(model.run(feeds)[0], run_reference(source, feeds)[0]) < ERRORS["bfloat16"]
    assert any("bf16.bf16.f32" in path.read_text() for path in tmp_path.glob("kernels/*.s"))


@pytest.mark.parametrize("precision", ["int4", None, 16])
def test_another_precision_is_refused(precision):
    with pytest.raises(tw.OptionError, match="float32, int16, int8, bfloat16"):
        tw.compile(layer()[0], precision=precision)
