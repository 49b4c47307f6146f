"""Formats are known by their content. The samples come from each format's own writer wherever it is installed."""

import codecs
import io
import sys
import zipfile

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import make_model, node
from tests.frontends.test_tflite_files import two_signatures
from tilewright.driver.graphs import import_graph
from tilewright.frontends.formats import Format, recognize
from tilewright.relay_like.text import to_text

X = np.float32([[1, -2, 3]])
NAMES = ["m", "m.onnx", "M.TFLITE", "m.pt2", "m.Mlir", "m.mlirbc", "m.twir", "m.twm", "m.keras", "saved_model.pb"]
MLIR = "func.func @main(%x: tensor<f32>) -> tensor<f32> {\n  return %x : tensor<f32>\n}\n"


def relu():
    return make_model([node("Relu", "x")], {"x": X}, {})


def field(number, content):
    """A field of a protobuf that has a length."""
    return bytes([number << 3 | 2, len(content)]) + content


GRAPH_DEF = field(1, field(1, b"input") + field(2, b"Placeholder"))
SAVED_MODEL = b"\x08\x01" + field(2, field(1, field(4, b"serve")) + field(2, GRAPH_DEF))


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


def written(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    import jax
    import torch

    folder = tmp_path_factory.mktemp("samples")
    tw.compile(relu(), log=False).save(folder / "m.twm")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), folder / "m.pt2")
    negate = jax.jit(lambda x: -x)
    exported, oldest = jax.export.export(negate)(X), relu()
    oldest.ir_version, oldest.producer_name = 1, "starts as a SavedModel does"
    return {
        Format.ONNX: [relu().SerializeToString(), oldest.SerializeToString()],
        Format.TFLITE: [two_signatures().save(folder).read_bytes()],
        Format.PYTORCH: [(folder / "m.pt2").read_bytes()],
        Format.STABLEHLO: [
            negate.lower(X).as_text().encode(),
            exported.mlir_module().encode(),
            exported.mlir_module_serialized,
            bytes(exported.serialize(vjp_order=1)),
        ],
        Format.SAVED_MODEL: [SAVED_MODEL, b"# A comment\nsaved_model_schema_version: 1\n"],
        Format.GRAPH: [to_text(import_graph(relu(), {})).encode()],
        Format.COMPILED: [(folder / "m.twm").read_bytes()],
    }


@pytest.mark.parametrize("kind", Format)
def test_the_content_decides_whatever_the_name(samples, tmp_path, kind):
    for content in samples[kind]:
        for name in NAMES:
            assert recognize(written(tmp_path, name, content)) == (kind, tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_a_misnamed_model_compiles(tmp_path, name):
    onnx.save(relu(), tmp_path / name, format="protobuf")
    assert tw.compile(tmp_path / name, log=False)(X).tolist() == [[1, 0, 3]]


@pytest.mark.parametrize("start", ["", "\n\n  ", "// RUN: opt %s\n\n//\n", '#loc1 = loc("x")\n', "!t = f32\n"])
@pytest.mark.parametrize("body", [MLIR, f"module @m {{\n{MLIR}}}", '"builtin.module"() ({}) : () -> ()'])
def test_mlir_as_editors_save_it(tmp_path, start, body):
    for newline in ("\n", "\r\n"):
        text = (start + body).replace("\n", newline)
        for content in (text.encode(), codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
            assert recognize(written(tmp_path, "model.txt", content))[0] is Format.STABLEHLO


def test_a_protobuf_may_have_its_fields_in_any_order(tmp_path):
    model = relu()
    graph = onnx.ModelProto(graph=model.graph).SerializeToString()
    model.ClearField("graph")
    assert recognize(written(tmp_path, "m.tflite", graph + model.SerializeToString()))[0] is Format.ONNX
    assert recognize(written(tmp_path, "m.onnx", SAVED_MODEL[2:] + SAVED_MODEL[:2]))[0] is Format.SAVED_MODEL


def test_utf_16_that_is_cut_within_a_character(tmp_path):
    with pytest.raises(tw.ModelError, match=r"m\.mlir: .*UTF-16.*truncated"):
        tw.compile(written(tmp_path, "m.mlir", MLIR.encode("utf-16")[:-1]))


def test_a_comment_in_our_text_is_no_mlir_alias(samples, tmp_path):
    assert recognize(written(tmp_path, "m", b"#batch = 1\n" + samples[Format.GRAPH][0]))[0] is Format.GRAPH


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("m.onnx", Format.ONNX),
        ("m.TfLite", Format.TFLITE),
        ("m.PT2", Format.PYTORCH),
        ("m.mlir", Format.STABLEHLO),
        ("m.MLIRBC", Format.STABLEHLO),
        ("Saved_Model.pb", Format.SAVED_MODEL),
        ("m.twir", Format.GRAPH),
        ("m.twm", Format.COMPILED),
    ],
)
def test_a_damaged_file_is_taken_for_what_its_name_says(tmp_path, name, kind):
    rng = np.random.default_rng(0)
    for size in (1, 5, 40, 4000):
        assert recognize(written(tmp_path, name, rng.bytes(size)))[0] is kind


@pytest.mark.parametrize(
    ("name", "message"), [("m.tflite", "not a TFLite model"), ("m.pt2", "archive cannot be read"), ("m.twm", "damaged")]
)
def test_a_damaged_file_is_reported_as_one(tmp_path, name, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(written(tmp_path, name, bytes(100)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped("metadata.json", "config.json", "model.weights.h5"), r"(?s)Keras model.*\.export\("),
        (b"\x89HDF\r\n\x1a\n" + bytes(50), r"(?s)Keras model.*\.export\("),
        (GRAPH_DEF, r"(?s)frozen.*tf2onnx.convert --graphdef"),
        (b'node {\n  name: "input"\n}', r"(?s)frozen.*tf2onnx.convert --graphdef"),
        (zipped("m/saved_model.pb"), "unpack it"),
        (b"HloModule jit_f\n", "not StableHLO"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "is empty"),
    ],
    ids=range(8),
)
def test_what_must_be_converted_first_says_how(tmp_path, content, message):
    for name in ("m.onnx", "m.mlir", "m"):
        with pytest.raises(tw.ModelError, match=message):
            tw.compile(written(tmp_path, name, content))


def test_folders(tmp_path):
    with pytest.raises(tw.ModelError, match=r"has no saved_model\.pb$"):
        tw.compile(tmp_path)
    (tmp_path / "1").mkdir()
    file = written(tmp_path / "1", "saved_model.pb", SAVED_MODEL)
    assert recognize(tmp_path / "1") == (Format.SAVED_MODEL, file)
    with pytest.raises(tw.ModelError, match=f"give a folder that has one: {tmp_path / '1'}"):
        tw.compile(tmp_path)
    for name in ("config.json", "model.weights.h5"):
        written(tmp_path, name, b"")
    with pytest.raises(tw.ModelError, match="Keras model"):
        tw.compile(tmp_path)


@pytest.mark.parametrize("name", ["absent.mlir", "absent.tflite", "a\0b"])
def test_a_missing_file_is_said_before_anything_about_its_format(tmp_path, name):
    with pytest.raises(tw.ModelError, match="no such file"):
        tw.compile(tmp_path / name, entry="main")


@pytest.mark.parametrize(
    ("option", "kinds"), [("signature", {Format.TFLITE, Format.SAVED_MODEL}), ("entry", {Format.STABLEHLO})]
)
def test_a_choice_that_the_format_lacks_is_refused(samples, tmp_path, option, kinds):
    for kind in set(Format) - kinds:
        with pytest.raises(tw.OptionError, match=f"{option} chooses among .* is {kind.value}"):
            tw.compile(written(tmp_path, "m", samples[kind][0]), **{option: "main"})
    with pytest.raises(tw.OptionError, match=f"{option} chooses among"):
        tw.compile(relu(), **{option: "main"})


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (Format.TFLITE, "tflite"),
        (Format.PYTORCH, "torch"),
        (Format.STABLEHLO, "jax"),
        (Format.SAVED_MODEL, "tensorflow"),
    ],
)
def test_a_missing_extra_is_answered_with_its_command(samples, tmp_path, monkeypatch, kind, extra):
    # Through the path, a child process lacks it too.
    written(tmp_path, f"{extra}.py", b"raise ImportError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, extra, raising=False)
    with pytest.raises(tw.UnsupportedError, match=rf"it is broken.*pip install .*'{extra}>="):
        tw.compile(written(tmp_path, "m", samples[kind][0]))
