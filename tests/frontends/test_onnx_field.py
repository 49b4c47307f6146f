"""Public ONNX files that other tools have written, from a saved file and against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.control_flow import FIELD
from tests.frontends.onnx_models import floats, run_reference
from tests.frontends.test_onnx_ml import assert_same

pytestmark = pytest.mark.skipif(not FIELD.is_dir(), reason="the models from the field are not in ../shared")


def loaded(name, folder, **options):
    tw.compile(FIELD / name, log=False, **options).save(folder / "m.twm")
    return tw.load(folder / "m.twm"), onnx.load(FIELD / name)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("tract/linear_classifier.onnx", lambda rows: floats(rows, 12)),
        ("tract/xgboost_classifier_tree.onnx", lambda rows: 10 ** (floats(rows, 13) + 1)),
        pytest.param(
            "OpenSeeFace/lm_model0_opt.onnx", lambda rows: floats(rows % 7, 3, 224, 224), marks=pytest.mark.full
        ),
    ],
)
def test_a_model_without_state(name, draw, tmp_path):
    model, source = loaded(name, tmp_path)
    for rows in (1, 500):
        assert_same(
            model.run({"input": draw(rows)}),
            run_reference(source, {"input": draw(rows)}),
            1e-3 if "Face" in name else 2e-5,
        )


def gpt2_step(past, length):
    ids = np.int32(np.arange(2 * length).reshape(2, length) * 37 + past)
    return {
        "input_ids": ids,
        "position_ids": np.int32([range(past, past + length)] * 2),
        "attention_mask": np.ones((2, past + length), "int32"),
    }


def qwen_step(past, _):
    return {"input_ids": np.int32([[past * 37]]), "attention_mask": np.ones((1, past + 1), "int64")}


@pytest.mark.full
@pytest.mark.parametrize("as_state", [False, True])
@pytest.mark.parametrize(
    ("name", "step", "lengths", "empty", "tolerance"),
    [
        ("tiny-random-gpt2-fp32", gpt2_step, (5, 1, 1, 3), np.zeros((2, 2, 4, 0, 8), "float32"), 2e-5),
        ("tiny-qwen35-cuda", qwen_step, (1, 1, 1, 1), np.zeros((1, 2, 0, 16), "float16"), 5e-3),
    ],
)
def test_a_decoder_over_successive_calls(name, step, lengths, empty, tolerance, as_state, tmp_path):
    graph = onnx.load(FIELD / (file := f"onnxruntime-genai/{name}.onnx")).graph
    pairs = dict(
        zip((x.name for x in graph.input if "past" in x.name), (x.name for x in graph.output if "present" in x.name))
    )
    model, source = loaded(file, tmp_path, state=pairs if as_state else None)
    cache, past = dict.fromkeys(pairs, empty), 0
    for length in lengths:
        feeds, past = step(past, length), past + length
        expected = dict(zip((x.name for x in graph.output), run_reference(source, feeds | cache)))
        assert_same(
            model.run(feeds if as_state else feeds | cache), [expected[x.name] for x in model.outputs], tolerance
        )
        cache = {given: expected[taken] for given, taken in pairs.items()}
