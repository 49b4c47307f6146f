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


@emulated.needs_emulator
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_on_emulated_neon(precision, monkeypatch):
    cpu = KNOWN_CPUS["neoverse-n1"]
    monkeypatch.setitem(KNOWN_CPUS, cpu.name, replace(cpu, features=cpu.features | {"bf16"}))
    source, feeds = layer(depth=203)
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
