import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tilewright as tw
from benchmarks.keras_models import APPLICATIONS, images, seeded
from tests.saved_models.saving import assert_matches, normal, run_tensorflow
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.targets import parse_target

pytestmark = pytest.mark.usefixtures("in_process")


def exported(folder, x, build):
    keras.utils.set_random_seed(0)
    given = keras.Input(x.shape[1:], dtype=x.dtype, name="x")
    keras.Model(given, build(given)).export(folder, verbose=False)
    return folder


@pytest.mark.parametrize(
    "name", [name if name == "MobileNetV2" else pytest.param(name, marks=pytest.mark.full) for name in APPLICATIONS]
)
def test_an_application_matches_tensorflow(tmp_path, name):
    seeded(name).export(tmp_path, verbose=False)
    model, x = tw.compile(tmp_path, log=False), images(2, 224, seed=1)
    (expected,) = run_tensorflow(tmp_path, {model.inputs[0].name: x}).values()
    largest = np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 0.05 * largest, "the output hardly depends on the image"
    np.testing.assert_allclose(model(x), expected, rtol=0, atol=1e-4 * largest, strict=True)


def test_no_transposes_stay_between_convolutions(tmp_path):
    def build(x):
        x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
        x = layers.BatchNormalization()(layers.DepthwiseConv2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x)))
        x = layers.MaxPool2D()(x + layers.Conv2D(8, 1, groups=2, activation="gelu")(x))
        x = layers.Conv2DTranspose(4, 3, 2, padding="same")(layers.Concatenate()([x, x * 2]))
        return layers.Dense(5)(layers.GlobalAveragePooling2D()(x))

    x = normal(2, 12, 12, 3)
    assert_matches(exported(tmp_path, x, build), {"x": x})
    passes = [name for name in passes_at(2) if name != "fuse_operators"]
    graph = apply_passes(import_graph(tmp_path, {"x": x.shape}), passes, parse_target("cpu"))
    assert [node.inputs[0].name for node in graph.nodes if node.op == "transpose"] == ["x"]


def test_layers_for_sequences(tmp_path):
    def build(tokens):
        x = layers.Embedding(10, 8)(tokens)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
        return layers.GRU(4)(layers.LSTM(6, return_sequences=True)(layers.Dropout(0.5)(x)))

    tokens = np.int32([[1, 9, 3, 0], [4, 4, 2, 7]])
    assert_matches(exported(tmp_path, tokens, build), {"x": tokens})


@pytest.mark.filterwarnings("ignore:.*__array__")
def test_what_is_no_saved_model_says_how_to_convert_it(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    for name in ("m.keras", "m.h5"):
        model.save(tmp_path / name)
        with pytest.raises(tw.ModelError, match=r"(?s)Keras model.*\.export\("):
            tw.compile((tmp_path / name).rename(tmp_path / "m.onnx"))
    with pytest.raises(tw.ModelError, match=r"model\.export\(folder\)"):
        tw.compile(model)
    graph = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec((3,))).graph
    for as_text in (False, True):
        with pytest.raises(tw.ModelError, match="frozen TensorFlow GraphDef"):
            tw.compile(tf.io.write_graph(graph, str(tmp_path), "frozen", as_text))
