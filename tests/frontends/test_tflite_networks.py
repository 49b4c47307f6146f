"""The MLPerf Tiny models, against LiteRT's reference kernels on 100 inputs each."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.tflite_models import MLPERF, interpreter, invoke, needs_mlperf
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.frontends.specialising import import_for_values
from tilewright.frontends.tflite.model import TfliteModel
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.targets import parse_target

pytestmark = needs_mlperf

INTEGER_MODELS = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def signals(shape, count=100):
    """Noise of many strengths around many levels, since uniform noise drives every input to the same class."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng.normal(rng.uniform(-60, 60, shape[-1]), 2 ** rng.uniform(0, 7), shape)


@pytest.mark.parametrize("name", [name if name == "kws_ref_model" else slow(name) for name in INTEGER_MODELS])
def test_integer_models_are_exact_at_the_logits_and_the_output(name):
    path = MLPERF / f"{name}.tflite"
    source, reference = TfliteModel.load(path), interpreter(path, experimental_preserve_all_tensors=True)
    last = source.graph.nodes[-1]
    wanted = {"logits": last.inputs[0], "output": last.outputs[0]}
    graph = import_for_values(source.returning(list(wanted.items())), source.default_shapes, ()).whole_graph()
    exposed, whole, seen = tw.compile(graph, log=False), tw.compile(path, log=False), set()
    for signal in signals(whole.inputs[0].shape):
        x = signal.clip(-128, 127).astype(np.int8)
        logits, output = invoke(reference, [x], list(wanted.values()))
        for ours, theirs in zip([*exposed(x), whole(x)], [logits, output, output], strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        seen.add(logits.tobytes())
    assert len(seen) > 20


@pytest.mark.parametrize(("name", "tolerance"), [slow("pretrainedResnet", 1e-4), ("kws_ref_model_float32", 3e-2)])
def test_float_models(name, tolerance):
    model, reference = tw.compile(MLPERF / f"{name}.tflite", log=False), interpreter(MLPERF / f"{name}.tflite")
    for signal in signals(model.inputs[0].shape):
        x = signal.astype(np.float32)
        np.testing.assert_allclose(model(x), invoke(reference, [x])[0], rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", INTEGER_MODELS)
def test_only_bytes_pass_between_kernels_and_no_kernel_only_transposes(name):
    graph = apply_passes(import_graph(MLPERF / f"{name}.tflite", {}), passes_at(2), parse_target("cpu"))
    assert {value.dtype for node in graph.nodes for value in node.outputs} <= {"int8", "uint8"}
    assert not [node for node in graph.nodes if node.op == "transpose"]
