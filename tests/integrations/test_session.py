"""`tw.InferenceSession` beside ONNX Runtime's."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tilewright as tw
from tests.export.programs import onnx_model
from tests.frontends.onnx_models import assert_close, floats
from tests.frontends.test_onnx_ml import assert_same, converted
from tests.small_models import compiler_modules, run_python

FEEDS = {"x": floats(2, 40), "n": np.int64([3])}


def source(factor=1):
    text = "(float[batch, 40] x, int64[?] n) => (float[batch, 30] y, int64[?] m) { y = MatMul(x, w) m = Neg(n) }"
    model = onnx_model(text, w=floats(40, 30) * factor)
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 7
    helper.set_model_props(model, {"labels": "a,b"})
    return model


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tilewright.integrations.session_cache._has_users_converters", lambda: False)  # Of other tests.
    onnx.save(source(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def ports(session):
    return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("form", [str, lambda path: path.read_bytes()])
def test_it_answers_as_onnx_runtime_does_also_from_the_cache(path, form):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    theirs = onnxruntime.InferenceSession(form(path), options, providers=["CPUExecutionProvider"])
    for is_cached in (False, True):
        ours = tw.InferenceSession(form(path), options, providers=["CPUExecutionProvider"])
        assert (ours.model.report is None, ours.model.threads) == (is_cached, 1)
        assert (ports(ours), ours.get_providers()) == (ports(theirs), theirs.get_providers())
        assert vars(ours.get_modelmeta()) == {x: getattr(theirs.get_modelmeta(), x) for x in vars(ours.get_modelmeta())}
        for names, feeds in ((None, FEEDS), ([], FEEDS), (["m", "y"], FEEDS), (["y"], {"x": [[1] * 40], "n": [2]})):
            assert_same(ours.run(names, feeds), theirs.run(names, feeds))


def test_a_second_start_imports_none_of_the_compiler(path):
    code = "import sys, tilewright; tilewright.InferenceSession(sys.argv[1]); print(*sys.modules)"
    assert compiler_modules(run_python(code, path)) and not compiler_modules(run_python(code, path))


def test_new_weights_or_a_damaged_entry_are_compiled_again(path):
    for factor in (1, 2):
        (path.parent / "weights").unlink(missing_ok=True)
        onnx.save(source(factor), path, save_as_external_data=True, location="weights")
        for _ in range(2):
            assert_close(
                tw.InferenceSession(path).run(["y"], FEEDS)[0], FEEDS["x"] @ floats(40, 30) * factor, 1e-4, 1e-4
            )
    for entry in (path.parent / "home" / "cache" / "models").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9]) if entry.stat().st_size > 9999 else None
    assert tw.InferenceSession(path).model.report is not None


def test_a_cached_model_takes_what_only_a_compiled_one_can(path):
    onnx.save(onnx_model("(float[n, m] x) => (float[?] y) { y = Squeeze(x) }"), path)
    for session in (tw.InferenceSession(path), tw.InferenceSession(path)):
        assert [session.run(None, {"x": floats(n, 2)})[0].shape for n in (3, 1)] == [(3, 2), (2,)]


def test_a_classifier_and_its_compiled_file(path):
    onnx.save(converted("logistic", "words"), path)
    tw.compile(path).save(compiled := path.with_suffix(".twm"))
    theirs, feeds = onnxruntime.InferenceSession(path), {"X": floats(3, 6)}
    for ours in map(tw.InferenceSession, (path, compiled)):
        assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))


def test_what_it_cannot_do_is_said(path):
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        session = tw.InferenceSession(
            path, SimpleNamespace(), [("CoreMLExecutionProvider", {}), "CPUExecutionProvider"]
        )
    with pytest.raises(tw.InputError, match="no output 'z'; it has 'y', 'm'"):
        session.run(["z"], FEEDS)
    (options := onnxruntime.SessionOptions()).add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(tw.UnsupportedError, match="would change results"):
        tw.InferenceSession(path, options)
    for bad, message in ((b"\xff\xff", "not a valid protobuf"), (path.with_name("none.onnx"), "cannot be read")):
        with pytest.raises(tw.ModelError, match=message):
            tw.InferenceSession(bad)
