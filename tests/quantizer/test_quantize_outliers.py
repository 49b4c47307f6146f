"""By default, a few huge channels or rows do not spoil a model that is not convolutional."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import floats, node, run_model, run_reference
from tests.quantizer.test_quantize import Quantized, build, distance
from tests.targets.npu.chips import offloaded


def cosines(actual, expected):
    return (actual * expected).sum(-1) / np.linalg.norm(actual, axis=-1) / np.linalg.norm(expected, axis=-1)


def tokens(seed, shape=(4, 160, 32)):
    """Channel 0 is always large, and the first row of each sample is larger still."""
    x = np.random.default_rng(seed).standard_normal(shape, np.float32)
    x[..., 0] *= 200
    x[..., 0, :] *= 50
    return x


def dense(*shape):
    """Weights that make little of channel 0."""
    weights = floats(*shape) / np.float32(shape[0] ** 0.5)
    weights[0] /= 200
    return weights


@pytest.mark.parametrize(("opset", "activations", "target"), [(13, "uint8", "cpu"), (20, "int8", "npu")])
def test_attention_over_many_tokens_with_outliers_is_in_integers_and_right_in_every_row(opset, activations, target):
    nodes = [
        node("MatMul", "x wq", "projected"),
        node("Add", "projected b", "query"),
        node("MatMul", "x wk", "wide"),
        node("Tanh", "wide", "value"),
        node("Transpose", "value", "key", perm=[0, 2, 1]),
        node("Softsign", "query", "bounded"),
        node("MatMul", "bounded key", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares value"),
    ]
    weights = {"wq": dense(32, 16), "wk": dense(32, 17)[:, :16], "b": floats(16)}
    model, unseen = build(nodes, (4, 160, 32), weights, opset=opset), {"x": tokens(1) * 2}
    q = Quantized(model, {"x": tokens(0)}, activations=activations)
    assert all(q.operand(name, 0) and q.operand(name, 1) for name in ("projected", "wide", "scores", "y"))
    assert q.operand("projected") == q.operand("wide") and q.operators.count("ReduceMax") == 2
    [expected], compiled = run_reference(model, unseen), tw.compile(q.result.model, target, log=False)
    [ours], [theirs] = compiled.run(unseen), run_reference(q.result.model, unseen)
    assert cosines(ours, expected).min() > 0.99 and distance(ours, theirs) < 1e-3
    assert target == "cpu" or offloaded(compiled) == 1


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_keeps_its_bias_on_rows_of_zeros_and_a_channel_that_calibration_never_saw(transposed):
    w, b, x, unseen = dense(32, 8), floats(8), tokens(0, (64, 32)), tokens(1, (64, 32))
    w[2], x[:, 1], unseen[5] = 0, 0, 0
    nodes = [node("Gemm", "x w b", "dense", transB=transposed), node("Relu", "dense")]
    q = Quantized(build(nodes, x.shape, {"w": w.T.copy() if transposed else w, "b": b}), {"x": x})
    [actual], expected = run_model(q.result.model, {"x": unseen}), np.maximum(unseen @ w + b, 0)
    assert distance(actual[1:], expected[1:]) < 0.03
    np.testing.assert_array_equal(actual[5], expected[5])


def test_one_huge_value_in_calibration_does_not_cost_the_other_channels_their_weights():
    w, x = floats(32, 8), floats(64, 32)
    data = x.copy()
    data[0, 0] = 1e9
    q = Quantized(build([node("MatMul", "x w")], x.shape, {"w": w}), {"x": data})
    assert distance(run_reference(q.result.model, {"x": x})[0], x @ w) < 0.06


def test_shared_weights_are_balanced_for_each_operand_and_vectors_keep_their_shape():
    nodes = [
        node("MatMul", "x w", "first"),
        node("Gather", "x order", "shuffled", axis=1),
        node("MatMul", "shuffled w", "second"),
        node("MatMul", "shuffled v"),
    ]
    weights = {"w": dense(32, 32), "order": np.roll(np.arange(32), 1), "v": floats(32)}
    q = Quantized(build(nodes, (32, 32), weights, outputs="first second y"), {"x": tokens(0, (32, 32))}, error_budget=1)
    assert q.operators.count("ReduceMax") == 2


def test_a_patch_embedding_gives_floats_and_a_convolution_before_it_gives_integers():
    nodes = [
        node("Conv", "x w1", "inner"),
        node("Tanh", "inner", "bent"),
        node("Conv", "bent w2", "patches", strides=[2]),
        node("Transpose", "patches", "rows", perm=[0, 2, 1]),
        node("Add", "rows positions", "placed"),
        node("MatMul", "placed w3"),
    ]
    weights = {"w1": floats(4, 3, 1) / 2, "w2": floats(6, 4, 2), "positions": floats(8, 6), "w3": floats(6, 5)}
    q = Quantized(build(nodes, (2, 3, 16), weights), {"x": floats(2, 3, 16)})
    assert q.grid_after("inner") and q.operand("patches") and q.operand("patches", 1)
    assert q.grid_after("patches") is q.grid_after("y") is None


@pytest.mark.full
def test_minilm_keeps_its_embeddings_of_unseen_sentences():
    from tokenizers import Tokenizer

    from benchmarks.models import CASES, download
    from benchmarks.reference import onnxruntime_session

    tokenizer = Tokenizer.from_str(download("Xenova/all-MiniLM-L6-v2", "tokenizer.json").decode())
    tokenizer.enable_truncation(32)
    tokenizer.enable_padding(length=32)
    manual = " ".join(" ".join(topics.values()).split())  # Python's own.
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{20,250}\.", manual)))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    seen, unseen = (
        {
            name: np.array([getattr(each, field) for each in tokenizer.encode_batch(part)])
            for name, field in fields.items()
        }
        for part in (sentences[:32], sentences[-32:])
    )
    result = tw.quantize(CASES["minilm"].path(), seen, progress=False)
    assert {layer.dtype for layer in result.layers} == {"int8"}
    [expected], mask = onnxruntime_session(CASES["minilm"].path(), 1).run(None, unseen), unseen["attention_mask"]
    for [actual] in (run_model(result.model, unseen), run_reference(result.model, unseen)):
        assert cosines(*((x * mask[..., None]).sum(1) for x in (actual, expected))).min() > 0.99
        assert cosines(actual, expected)[mask > 0].mean() > 0.99
