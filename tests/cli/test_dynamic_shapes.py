"""Every command on models with dynamic dimensions or state, from the source and from a .twm file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node
from tests.small_models import WEIGHTS, X, Y
from tilewright.relay_like import load_text
from tilewright.runtime.vm.dynamic import DynamicExecutable, FrameState

QUICK = "--runs 3 --seconds 0 --threads 1"
CACHE = "--state 'past*=present*' --dim past=0:64"


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')


def decoder():
    """Its cache grows along its second axis, and is not its last output."""
    return parsed(
        """decoder (float[4, past] past_k, float[n, 4] x) => (float[4, all] present_k, float[n, all] y) {
            k = Transpose(x)
            present_k = Concat<axis = 1>(past_k, k)
            scores = MatMul(x, present_k)
            y = Softmax(scores)
        }"""
    )


@pytest.fixture(autouse=True)
def models(folder):
    """even.onnx needs an even size, and in found.onnx a size decides a rank."""
    onnx.save(decoder(), "decoder.onnx")
    bodies = {
        "even": "shape = Constant<value_ints = [-1, 2]>() y = Reshape(x, shape)",
        "found": 'axes = Cast<to = 7>(x) ["find"] y = Expand(x, axes)',
    }
    for name, body in bodies.items():
        onnx.save(parsed(f"g (float[n] x) => (float[a, b] y) {{ {body} }}"), f"{name}.onnx")


@pytest.fixture
def answer(command):
    return lambda line, status=0: json.loads(command(f"{line} --json", status).out)


def test_one_file_serves_a_range(command, answer):
    printed = command("compile open.onnx --dim batch=1:8").out
    assert "dimension batch: 1 to 8" in printed and "at typical sizes" in printed
    command("run open.twm -i x.npy -o y.npy")
    assert_close(np.load("y.npy"), Y)
    for flags in ("--dim batch=5", "--shape x=5x3", "-i 5x3xf32"):
        done = command(f"bench open.twm {flags} {QUICK} --json")
        assert json.loads(done.out)["inputs"] == [{"name": "x", "shape": [5, 3], "dtype": "float32"}] and not done.err
    mistakes = {
        "": "--shape x=BATCHx3",
        "--dim batch=9": "outside its range of 1 to 8",
        "--dim rows=2": "they have 'batch'",
        "--shape z=2x3": "no input 'z'",
        "--dim batch=5 -i x.npy": "has shape (2, 3)",
        "--dim batch=5 --shape x=4x3": "has shape (4, 3)",
    }
    for flags, cause in mistakes.items():
        assert cause in command(f"bench open.twm {flags}", 1).err
    assert "a range in --dim has no effect" in command(f"bench open.twm --dim batch=1:4 -i x.npy {QUICK}").err


def test_a_profile_has_the_steps_that_ran_and_only_counts_that_are_true(command, answer):
    command("compile open.onnx")
    [one], [many] = (answer(f"profile open.twm --dim batch={n} {QUICK}")["kernels"] for n in (1, 5))
    assert (one["step"], one["flops"]) == (0, 4 * (2 * 3 + 1))
    assert (many["step"], many["flops"], many["nbytes"], many["gflops"]) == (0, None, None, None)
    done = command(f"profile open.onnx --dim batch=1:8 -i 5x3xf32 {QUICK}")
    assert "has no count" in done.out and "note:" not in done.err
    assert "a build for the inputs' shapes" in command(f"profile open.onnx -i 5x3xf32 {QUICK}").err


def test_state_is_described_and_reset_for_every_run(command, answer):
    built = answer(f"compile decoder.onnx {CACHE}")
    assert built["state"] == [{"name": "past_k", "shape": [4, "past"], "dtype": "float32"}]
    assert built["dims"] == {"n": [0, None], "past": [0, 64]} and [x["name"] for x in built["outputs"]] == ["y"]
    printed = command(f"compile decoder.onnx {CACHE}").out
    assert "state: past_k: float32[4, past]" in printed and "requirement: the state 'past_k' is full" in printed
    assert "y: float32[2, 2] = [0.5, 0.5, 0.5, 0.5]" in command("run decoder.twm -i 2x4xf32").out
    for name in ("bench", "profile"):  # Two such calls would not fit the cache.
        done = command(f"{name} decoder.twm --dim n=40 {QUICK} --json")
        assert json.loads(done.out)["stateful"] and "after a reset" in done.err


def test_names_may_hold_equals_signs_and_colons(answer):
    model = make_model([node("Add", "x a=b:0", "c=d:0"), node("Neg", "c=d:0")], {"x": X, "a=b:0": X}, outputs="y c=d:0")
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = "n=1:2"
    onnx.save(model, "odd.onnx")
    built = answer(r"compile odd.onnx --dim n=1:2=3:4 --state 'a\=b:0=c\=d:0'")
    assert built["dims"] == {"n=1:2": [3, 4]} and built["state"][0]["name"] == "a=b:0"


def test_weights_are_rounded_by_every_command(command, answer):
    onnx.save(make_model([node("MatMul", "x w")], {"x": floats(1, 128)}, {"w": floats(128, 64)}), "wide.onnx")
    assert answer("compile wide.onnx --weights int8")["weight_bytes"] < 2 * 128 * 64
    assert "int8" in command("import wide.onnx --weights int8").out
    assert "--tolerance" in command("verify wide.onnx --weights int8", 3).err
    command("verify wide.onnx --weights int8 --tolerance 0.03")


def test_a_specialised_model_says_why(command, answer):
    assert "is a multiple of 2" in answer("compile even.onnx")["requirements"][0]
    assert answer("run even.onnx -i 4xf32")["specialised"] is None
    for line in ("run found.onnx -i 1xf32=1", f"bench found.onnx -i 1xf32=1 {QUICK}"):
        done = command(f"{line} --json")
        assert '"find"' in json.loads(done.out)["specialised"] and "specialised" in done.err


def test_sizes_that_miss_a_requirement_are_specialised_but_do_not_verify(command, answer):
    """One build takes the two sizes to be equal, but a size of 1 also broadcasts."""
    onnx.save(parsed("g (float[n] x, float[m] z) => (float[k] y) { y = Add(x, z) }"), "sum.onnx")
    assert "n is 3 and m is 1" in answer("run sum.onnx -i 3xf32 -i 1xf32")["specialised"]
    assert "n is 3 and m is 1" in command("verify sum.onnx -i 3xf32 -i 1xf32", 1).err
    command("verify sum.onnx --dim n=3 --dim m=1")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("found.onnx", '"find"'),
        ("open.onnx --target npu", "shape buckets need a range"),
    ],
)
def test_what_could_not_be_saved_is_not_tuned(command, flags, cause):
    for name in ("compile", "tune"):
        assert cause in command(f"{name} {flags} --log t.db -o out.twm", 1).err
    assert not Path("t.db").exists() and not Path("out.twm").exists()


@pytest.mark.full
def test_tuning_with_state(command):
    printed = command(f"tune decoder.onnx {CACHE} --dim n=1:8 --trials 4 --log t.db -o out.twm").out
    assert "summed over calls with " in printed and "dimension n: 1 to 8" in printed and "state: past_k" in printed
    assert tw.load("out.twm").dims == {"n": (1, 8), "past": (0, 64)}


def test_verify_finds_a_fault_that_only_large_sizes_have(command, answer, monkeypatch):
    sizes = [each["batch"] for each in answer("verify open.onnx --dim batch=1:64")["sizes"]]
    assert sizes[0] == 1 and 4 < sizes[-1] <= 64
    real = DynamicExecutable.run
    monkeypatch.setattr(DynamicExecutable, "run", lambda *call: [y + (len(y) > 4) for y in real(*call)])
    assert f"batch={sizes[-1]}" in command("verify open.onnx --dim batch=1:64", 3).out
    command("verify open.onnx --dim batch=9")


def test_verify_carries_the_state_from_call_to_call(command, answer, monkeypatch):
    result = answer(f"verify decoder.onnx {CACHE} --dim n=1:16")
    lengths = [each["n"] for each in result["sizes"]]
    assert [each["past"] for each in result["sizes"]] == [0, lengths[0], sum(lengths[:2])]
    assert [output["name"] for output in result["outputs"]] == ["y", "present_k"]
    real = FrameState.call
    monkeypatch.setattr(FrameState, "call", lambda self, *rest: (self.reset(), real(self, *rest))[1])
    assert len(answer(f"verify decoder.onnx {CACHE} --dim n=1:16", 3)["sizes"]) == 2


@pytest.mark.parametrize("name", ["import", "opt"])
def test_a_graph_keeps_its_ranges_and_guards(command, name):
    command(f"{name} open.onnx --dim batch=1:6 -o open.twir")
    assert not load_text("open.twir").inputs[0].type.is_static
    x, model = floats(5, 3), tw.compile("open.twir")
    assert_close(model(x), np.maximum(x @ WEIGHTS, 0))
    with pytest.raises(tw.InputError, match="range of 1 to 6"):
        model(floats(7, 3))
    assert "float32[4, 3]" in command(f"{name} open.twir --dim batch=4").out
    assert "is a multiple of 2" in command(f"{name} even.onnx").out
    message = command(f"{name} found.onnx", 1).err
    assert '"find"' in message and "--shape x=N" in message


def test_opt_runs_the_passes_on_state_one_at_a_time(command):
    command(f"import decoder.onnx {CACHE} -o decoder.twir")
    assert "is full" in command("opt decoder.twir --passes guard_state").out
    text = command("opt decoder.twir --passes append_to_state").out
    assert "append_rows(" in text and 'state %past_k = "present_k" axis 1' in text
