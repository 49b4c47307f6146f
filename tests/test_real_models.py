"""The benchmark's models against ONNX Runtime and PyTorch. They are fetched or exported on first use."""

import itertools
import subprocess
import sys
from functools import cache
from pathlib import Path

import onnx
import pytest

import tilewright as tw
from benchmarks.models import CASES, FURTHER, HEADLINE, IMPORTS
from benchmarks.open_sizes import DIMS
from benchmarks.quantized import MINILM, quantized_path
from benchmarks.reference import direct_engine, onnxruntime_session, relative_error, run_reloaded, torch_engine
from tests.quantized_layers import folded_operators, steps_by_layer

pytestmark = pytest.mark.full

TOLERANCE = 1e-4
EVERY_SIZE = """
import sys, numpy as np, tilewright as tw
from benchmarks.open_sizes import feeds
from benchmarks.reference import onnxruntime_session, relative_error
model, peer = tw.load(sys.argv[1]), onnxruntime_session(sys.argv[2], 2)
errors = []
for length in range(1, 513):
    batches = range(1, 9) if length <= 64 or length == 512 else (1, 2 + length % 7)
    rows = feeds(length, max(batches))
    [expected] = peer.run(None, rows)
    errors += [relative_error(model.run({k: x[:n] for k, x in rows.items()}), [expected[:n]]) for n in batches]
print(np.max(errors))
"""


@pytest.mark.parametrize("name", [case.name for case in HEADLINE])
def test_untuned_tuned_and_reloaded(name, tmp_path):
    path, inputs = CASES[name].path(), CASES[name].inputs()
    expected = onnxruntime_session(path, threads=2).run(None, inputs)
    assert relative_error(tw.compile(path, threads=2, log=False).run(inputs), expected) <= TOLERANCE

    shapes = CASES[name].shapes()
    job = tw.tune(path, shapes=shapes, threads=2, seconds=15, log=tmp_path / "tuning.db", progress=False)
    assert job.trials > 0
    assert relative_error(job.model.run(inputs), expected) <= TOLERANCE
    assert relative_error(run_reloaded(job.model, inputs), expected) <= TOLERANCE


@pytest.mark.parametrize(("name", "batch"), [*((case.name, 1) for case in FURTHER), ("resnet18", 3), ("minilm16", 3)])
def test_other_architectures_and_batches(name, batch):
    path, inputs = CASES[name].path(batch), CASES[name].inputs(batch=batch)
    expected = onnxruntime_session(path, threads=2).run(None, inputs)
    assert relative_error(tw.compile(path, threads=2, log=False).run(inputs), expected) <= TOLERANCE


@cache
def eager_outputs(name):
    return torch_engine(CASES[name], batch=1, threads=2)()


@pytest.mark.parametrize("name", [case.name for case in (*HEADLINE, *IMPORTS)])
class TestAgainstEagerPyTorch:
    def test_through_onnx(self, name):
        outputs = tw.compile(CASES[name].path(), threads=2, log=False).run(CASES[name].inputs())
        assert relative_error(outputs, eager_outputs(name)) <= TOLERANCE

    def test_directly(self, name):
        outputs = direct_engine(CASES[name], batch=1, threads=2)()
        assert relative_error(outputs, eager_outputs(name)) <= TOLERANCE


def test_one_minilm_file_serves_every_batch_and_length(tmp_path):
    source, saved = CASES["minilm"].path(), tmp_path / "minilm.twm"
    tw.compile(source, dims=DIMS, log=False).save(saved)
    assert saved.stat().st_size < 1.05 * source.stat().st_size
    error = subprocess.check_output([sys.executable, "-c", EVERY_SIZE, saved, source], cwd=Path(__file__).parents[1])
    assert float(error) <= TOLERANCE


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_language_model_gives_the_greedy_tokens_of_pytorch(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.decoding import PROMPTS, TOKENS, eager
    from benchmarks.static_cache import encode, export, generate

    network, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    model = tw.compile(export(network.eval(), 256), log=False)
    for prompt in (encode(tokenizer, text) for text in PROMPTS):
        ours, theirs = (list(itertools.islice(x, TOKENS)) for x in (generate(model, prompt), eager(network, prompt)))
        assert ours == theirs


def test_the_arena_of_resnet50():
    assert tw.compile(CASES["resnet50"].path(), threads=2, log=False).report.arena_bytes <= 12e6


@pytest.mark.parametrize(("name", "products", "in_floats"), [("resnet50", 54, 0), ("minilm", 36, 12)])
def test_each_quantised_layer_is_within_a_step_of_the_reference(name, products, in_floats):
    """The published MiniLM leaves the two products of each attention in floats."""
    model, inputs = onnx.load(MINILM.path() if name == "minilm" else quantized_path(name)), CASES[name].inputs()
    operators = folded_operators(model, inputs)
    assert operators.count("integer_conv") + operators.count("integer_matmul") == products
    assert operators.count("conv") + operators.count("matmul") == in_floats
    steps, ours, expected = steps_by_layer(model, inputs)
    assert len(steps) >= 24 and max(steps.values()) <= 1, steps
    assert relative_error(ours, expected) <= TOLERANCE
