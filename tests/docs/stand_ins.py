"""Tiny files under the names that the manual gives to a reader's own, with the same names for inputs and dimensions."""

import re
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node

IMAGE = floats(1, 3, 8, 8)
C_ARRAYS = f"float image[{IMAGE.size}], logits[{IMAGE.size}];"


def provide_files(code):
    """Make those that the code reads, and that nothing before it has written."""
    for name, make in _FILES.items():
        if re.search(rf'(?<![\w.])(?<!-o )(?<!save\("){re.escape(name)}', code) and not Path(name).exists():
            make(name)


def _classifier():
    nodes = [node("Conv", "pixel_values filters", "features"), node("Relu", "features", "logits")]
    return make_model(nodes, {"pixel_values": IMAGE}, {"filters": floats(4, 3, 3, 3)}, outputs="logits")


def _language_model():
    feeds = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 1), np.int64))
    nodes = [node("Gather", "table input_ids", "rows"), node("MatMul", "rows w")]
    model = make_model(nodes, feeds, {"table": floats(8, 32), "w": floats(32, 32)})
    for value in model.graph.input:
        batch, length = value.type.tensor_type.shape.dim
        batch.dim_param, length.dim_param = "batch_size", "sequence_length"
    return model


def _wake_words(name):
    # TensorFlow's environment has no LiteRT.
    from tests.frontends.tflite_models import Net

    net = Net()
    net.op("RELU", [net.input((1, 96, 96, 3), "int8", (0.05, 3))])
    net.save(Path(), name)


_FILES = {
    **dict.fromkeys(["resnet50.onnx", "model.onnx", "m.onnx"], lambda name: onnx.save(_classifier(), name)),
    **dict.fromkeys(["minilm.onnx", "decoder.onnx"], lambda name: onnx.save(_language_model(), name)),
    "resnet50.twm": lambda name: tw.compile(_classifier()).save(name),
    "vww_96_int8.tflite": _wake_words,
    "image.npy": lambda name: np.save(name, IMAGE),
    "image.bin": IMAGE.tofile,
    "images.npz": lambda name: np.savez(name, pixel_values=floats(4, *IMAGE.shape[1:])),
}
