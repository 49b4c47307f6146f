"""Names, shapes, signatures and files."""

import numpy as np
import pytest
import tensorflow as tf

import tilewright as tw
from tests.saved_models.saving import assert_matches, normal, save, traced

pytestmark = pytest.mark.usefixtures("in_process")
X = normal(2, 3)


@pytest.fixture
def scaling(tmp_path):
    w = tf.Variable([1.0, 2.0, 3.0])
    return save(tmp_path / "m", traced(lambda x: {"y": x * w}, x=tf.TensorSpec((None, 3))), w)


def test_names_are_the_signatures_and_in_their_natural_order(tmp_path):
    def function(**given):
        difference = given["in10"] - given["in2"] * given["Z"]
        return {"y10": difference, "y2": difference, "in2": -given["in2"], "same": given["Z"], "one": tf.ones(2)}

    feeds = {"in10": X, "unused": np.int32([1]), "in2": normal(3), "Z": normal(1)}
    model = tw.compile(save(tmp_path, traced(function, **feeds)), log=False)
    assert [port.name for port in model.inputs] == ["Z", "in2", "in10", "unused"]
    assert [port.name for port in model.outputs] == ["in2", "one", "same", "y2", "y10"]
    assert_matches(tmp_path, feeds, model)


def test_an_open_batch_stays_open(scaling):
    model = tw.compile(scaling, log=False)
    assert model.inputs[0].shape == ("x_0", 3)
    for batch in (1, 5):
        assert_matches(scaling, {"x": normal(batch, 3)}, model)


def test_an_input_of_any_rank(tmp_path):
    assert_matches(save(tmp_path, traced(lambda x: {"y": x * x}, x=tf.TensorSpec(None))), {"x": X})


def test_several_signatures_are_listed(tmp_path):
    save(tmp_path, {"serving_default": traced(lambda x: {"y": x + 1}, x=X), "negate": traced(lambda a: {"b": -a}, a=X)})
    with pytest.raises(tw.OptionError, match="2 signatures: 'negate', 'serving_default'; choose"):
        tw.compile(tmp_path)
    with pytest.raises(tw.OptionError, match="no signature 'other'; it has 'negate', 'serving_default'"):
        tw.compile(tmp_path, signature="other")
    np.testing.assert_array_equal(tw.compile(tmp_path, signature="negate", log=False).run({"a": X})[0], -X)


def test_the_only_signature_needs_no_choosing(tmp_path):
    save(tmp_path, {"negate": traced(lambda a: {"b": -a}, a=X)})
    np.testing.assert_array_equal(tw.compile(tmp_path, log=False)(X), -X)


def test_no_signature(tmp_path):
    with pytest.raises(tw.ModelError, match="no signature; save it with"):
        tw.compile(save(tmp_path, None))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_model_of_tensorflow_1(tmp_path, as_text):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        first, second = v1.placeholder(tf.float32, (None, 3)), v1.placeholder(tf.float32, (3,))
        y = first * v1.Variable([1.0, 2.0, 3.0], use_resource=False) - second
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def({"b": first, "a": second}, {"y": y, "again": y, "m": -y})
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.add_meta_graph(["train"])
        builder.save(as_text)
    y, minus = X * [1, 2, 3] - X[0], X[0] - X * [1, 2, 3]
    model = tw.compile(tmp_path / "m", log=False)
    assert [port.name for port in model.outputs] == ["again", "m", "y"]
    np.testing.assert_allclose(model.run({"a": X[0], "b": X}), [y, minus, y], atol=1e-6)


def test_the_file_and_the_folder_may_have_any_name(scaling):
    folder = scaling.rename(scaling.with_name("modèle [1]*"))
    upper = (folder / "saved_model.pb").rename(folder / "SAVED_MODEL.PB")
    np.testing.assert_array_equal(tw.compile(folder, log=False)(X), X * np.float32([1, 2, 3]))
    np.testing.assert_array_equal(tw.compile(upper.rename(folder / "m.onnx"), log=False)(X), X * np.float32([1, 2, 3]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("saved_model.pb", "truncated, damaged"),
        ("variables/variables.index", "cannot load it"),
        ("variables/variables.data-00000-of-00001", "cannot load it"),
    ],
)
def test_a_truncated_file(scaling, name, message):
    content = (scaling / name).read_bytes()
    (scaling / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(tw.ModelError, match=f"^{scaling}: .*{message}"):
        tw.compile(scaling)


def test_missing_variables(scaling):
    (scaling / "variables").rename(scaling / "other")
    with pytest.raises(tw.ModelError, match=r"cannot load it.* variables/variables"):
        tw.compile(scaling)


def test_strings_are_refused(tmp_path):
    save(tmp_path, traced(lambda text: {"n": tf.strings.length(text)}, text=tf.TensorSpec((1,), tf.string)))
    with pytest.raises(tw.UnsupportedError, match='input "text" is of type string'):
        tw.compile(tmp_path)
