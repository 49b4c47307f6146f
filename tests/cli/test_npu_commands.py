import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import make_model, node
from tests.frontends.test_onnx_control_flow import X as START
from tests.frontends.test_onnx_control_flow import doubling
from tests.small_models import compiler_modules, run_python
from tilewright.relay_like import GraphBuilder, save_text
from tilewright.runtime.npu.counters import ARRAY_STALLS
from tilewright.runtime.npu.simulator import Simulator

ROWS = 256
MARKUP = '"},{"name": "<b>[bold]\\ </script>'
MACS = {MARKUP: ROWS * 96 * 64, "floats": ROWS * 64 * 32, "last": ROWS * 32 * 32}
ON_NPU = MACS[MARKUP] + MACS["last"]
FLOATS = "it multiplies floats, and the array takes bytes"
LAYER_KEYS = {
    "cycles",
    "host_cycles",
    "mac_utilization",
    "dram_bytes",
    "dram_activation_bytes",
    "offloaded_macs",
    "stalls",
}


def mixed_model():
    """A product of floats between two of bytes."""
    rng = np.random.default_rng(0)
    nodes = [
        node("MatMulInteger", "x w1", "a", name=MARKUP),
        node("Cast", "a", "b", to=onnx.TensorProto.FLOAT, name="cast"),
        node("MatMul", "b w2", "c", name="floats"),
        node("QuantizeLinear", "c scale zero", "d", name="quantize"),
        node("MatMulInteger", "d w3", name="last"),
    ]
    constants = {
        "w1": rng.integers(-128, 128, (96, 64), np.int8),
        "w2": rng.standard_normal((64, 32), np.float32),
        "w3": rng.integers(-128, 128, (32, 32), np.int8),
        "scale": np.array(1e4, np.float32),
        "zero": np.array(0, np.int8),
    }
    return make_model(nodes, {"x": np.zeros((ROWS, 96), np.int8)}, constants)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """For 2 cores of 16x32 at 500 MHz."""
    chip = tmp_path_factory.mktemp("npu") / "chip.toml"
    chip.write_text("cores = 2\nclock_mhz = 500\narray_rows = 16")
    return tw.compile(mixed_model(), f"npu:config={chip}", log=False)


@pytest.fixture(autouse=True)
def files(folder, compiled):
    onnx.save(mixed_model(), "mixed.onnx")
    compiled.save("mixed.twm")


def layer_of(result, name):
    [layer] = [layer for layer in result["layers"] if name in layer["nodes"] and layer["macs"]]
    return layer


def test_the_figures_follow_from_the_model_and_the_hardware(command):
    result = json.loads(command("profile mixed.twm --sort step --json").out)
    layers, cycles = result["layers"], result["cycles"]
    assert result["simulated"] is True and all(each.keys() >= LAYER_KEYS for each in (result, *layers))
    assert [layer["step"] for layer in layers] == list(range(len(layers)))
    assert {name: layer_of(result, name)["macs"] for name in MACS} == MACS
    assert result["offloaded_macs"] == pytest.approx(ON_NPU / sum(MACS.values()))
    assert result["mac_utilization"] == pytest.approx(ON_NPU / (cycles * 2 * 16 * 32))
    assert result["latency"] == pytest.approx(cycles / 500e6)
    for key in ("cycles", "dram_bytes", "dram_activation_bytes"):
        assert sum(layer[key] for layer in layers) == result[key]
    assert {cause: sum(layer["stalls"][cause] for layer in layers) for cause in result["stalls"]} == result["stalls"]
    assert result["dram_activation_bytes"] >= ROWS * (96 + 4 * 64 + 32 + 4 * 32)
    assert result["dram_bytes"] - result["dram_activation_bytes"] >= 96 * 64 + 32 * 32

    last, floats = layer_of(result, "last"), layer_of(result, "floats")
    assert (last["device"], last["reason"], last["offloaded_macs"]) == ("npu", None, 1)
    assert last["mac_utilization"] == pytest.approx(MACS["last"] / (last["cycles"] * 2 * 16 * 32))
    assert (floats["device"], floats["reason"], floats["offloaded_macs"], floats["host_cycles"]) == (
        "cpu",
        FLOATS,
        0,
        floats["cycles"],
    )
    # Two operations for each multiply-add at 8 a cycle, a few more for each result, and a hand-over on each side.
    assert 0 <= floats["cycles"] - MACS["floats"] // 4 - 2000 <= ROWS * 32
    assert result["host_cycles"] == floats["cycles"] and last["host_cycles"] == 0
    assert result["busy"]["matrix"] + sum(result["stalls"][cause] for cause in ARRAY_STALLS) == 2 * cycles


def test_the_table_says_what_is_simulated_and_what_the_cpu_takes(command):
    result = json.loads(command("profile mixed.twm --json").out)
    printed = command("profile mixed.twm").out
    assert printed.splitlines()[1].split()[2] == f"{max(layer['cycles'] for layer in result['layers']):,}"
    assert f"{result['cycles']:,} simulated cycles" in printed
    assert f"steps on the CPU: 1, their cycles: {result['host_cycles']:,}" in printed
    assert MARKUP in printed and f"on the CPU, because {FLOATS}" in printed


def test_bench_and_profile_count_cycles_and_never_run_the_simulator(command, monkeypatch):
    monkeypatch.delattr(Simulator, "run")
    result = json.loads(command("profile mixed.twm --json").out)
    cycles = result["cycles"]
    wanted = {"simulated": True, "cycles": cycles, "latency": pytest.approx(cycles / 500e6), "cpu_steps": 1}
    assert (
        json.loads(command("bench mixed.twm --json").out).items()
        >= (wanted | {"host_cycles": result["host_cycles"]}).items()
    )
    assert command("bench mixed.twm").out.startswith(f"{cycles:,} simulated cycles, a simulated ")
    done = command("bench mixed.onnx --target npu --no-log --runs 3")
    assert "simulated cycles" in done.out and "--runs has no effect" in done.err


def test_a_saved_model_is_profiled_without_the_compiler():
    code = """
        import atexit, sys
        from tilewright.cli import main
        atexit.register(lambda: print(*sys.modules))
        main()
    """
    printed = run_python(code, "profile", "mixed.twm", "--trace", "trace.json")
    assert "simulated cycles" in printed and not compiler_modules(printed)


def test_open_dimensions_come_from_the_inputs(command):
    model = mixed_model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, "rows.onnx")
    assert "--shape x=ROWSx96" in command("bench rows.onnx --target npu", 1).err
    result = json.loads(command("profile rows.onnx --target npu --input x=8x96xi8 --json").out)
    assert result["macs"] == sum(MACS.values()) // ROWS * 8


def test_a_model_that_is_compiled_for_its_values_is_not_timed_on_the_simulator(command):
    onnx.save(make_model([node("NonZero", "x")], {"x": np.ones(4, np.int8)}), "staged.onnx")
    assert "compiled for the values" in command("bench staged.onnx --target npu", 1).err
    onnx.save(doubling("n", "true", START | {"n": np.int64(2)}), "loop.onnx")
    assert "compiled for the values" in command("bench loop.onnx --target npu", 1).err  # It stacks its results.
    del (carrying := onnx.load("loop.onnx")).graph.output[1:]
    [loop] = [each for each in carrying.graph.node if each.op_type == "Loop"]
    del loop.output[1:], loop.attribute[0].g.output[2:]
    onnx.save(carrying, "loop.onnx")
    assert "not counted" in command("bench loop.onnx --target npu", 1).err


def test_a_model_of_which_the_npu_takes_nothing(command):
    b = GraphBuilder()
    save_text(b.finish(b.gather(b.input("x", (9, 4)), b.input("i", (5,), "int64"))), "pick.twir")
    assert "an index depends on data" in command("compile pick.twir --target npu").out
    result = json.loads(command("profile pick.twm --json --trace trace.json").out)
    assert (result["offloaded_macs"], result["hardware"]) == (0, None)
    assert result["cycles"] == result["host_cycles"] > 0 and result["latency"] == pytest.approx(result["cycles"] / 1e9)
    assert "no step runs on the NPU" in command("profile pick.twm").out


def test_compile_groups_the_nodes_on_the_cpu_by_reason(command):
    [group] = json.loads(command("compile mixed.onnx --target npu --json").out)["on_cpu"]
    assert group["reason"] == FLOATS and "floats" in group["nodes"] and "last" not in group["nodes"]
    assert "on the CPU" not in command("compile mixed.onnx").out


def test_tune_reports_the_simulated_cycles_that_profile_then_finds(command):
    done = command("tune mixed.onnx --target npu --trials 6 --log t.db -o tuned.twm --json")
    result = json.loads(done.out)
    assert result["simulated"] is True and result["on_cpu"][0]["reason"] == FLOATS and "simulated ms" in done.err
    assert (
        result["cycles_before"] >= result["cycles_after"] == json.loads(command("bench tuned.twm --json").out)["cycles"]
    )
    printed = command("tune mixed.onnx --target npu --trials 1 --log t.db").out
    assert "simulated latency: " in printed and f"simulated cycles: {result['cycles_after']:,} before" in printed
    assert f"on the CPU, because {FLOATS}" in printed


def tracks_of(path):
    """By the names of process and thread, the slices in nanoseconds, none of which may overlap."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    labels = [event for event in events if event["ph"] == "M"]
    names = {(event["pid"], event.get("tid") if event["name"] == "thread_name" else None): event for event in labels}
    assert len(names) == len(labels)
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] != "M"):
        start = round(event["ts"] * 1e3)
        key = tuple(names[event["pid"], tid]["args"]["name"] for tid in (None, event["tid"]))
        tracks[key].append((start, start + round(event.get("dur", 0) * 1e3), event["args"]))
    assert all(a[1] <= b[0] for slices in tracks.values() for a, b in pairwise(slices))
    return tracks


def test_the_timeline_has_each_cores_queues_end_to_end(command):
    result = json.loads(command("profile mixed.twm --sort step --json --trace trace.json").out)
    tracks = tracks_of("trace.json")
    layers = tracks.pop(("Model (simulated)", "layers"))
    assert [args["nodes"] for *_, args in layers] == [layer["nodes"] for layer in result["layers"]]
    assert MARKUP in layers[0][2]["nodes"] and [args["reason"] for *_, args in layers if "reason" in args] == [FLOATS]
    assert layers[-1][1] == 2 * result["cycles"]
    assert tracks.keys() >= {(f"NPU core {core} (simulated)", queue) for core in (0, 1) for queue in result["busy"]}
    assert max(args["finish_cycle"] for slices in tracks.values() for *_, args in slices) == result["cycles"]


def test_the_timeline_of_a_cpu_model_has_its_kernels(command):
    line = "profile mixed.onnx --runs 4 --seconds 0 --threads 1 --sort step --json --trace trace.json"
    result = json.loads(command(line).out)
    [kernels] = tracks_of("trace.json").values()
    assert [args["nodes"] for *_, args in kernels] == [kernel["nodes"] for kernel in result["kernels"]]
    assert kernels[-1][1] == pytest.approx(result["kernel_seconds"] * 1e9, abs=len(kernels))


@pytest.mark.parametrize(
    ("path", "text"), [("mixed.twm", "it is the model"), (".", "folder"), ("no/t.json", "No such")]
)
def test_a_timeline_that_cannot_be_written_is_refused_first(command, path, text):
    done = command(f"profile mixed.twm --trace {path}", 1)
    assert text in done.err and not done.out
