import hashlib
import json
import math
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, make_model, node
from tests.small_models import WEIGHTS, X, Y
from tilewright.autotune.roofline import Level, Roofline
from tilewright.cli.profiles import show_profile
from tilewright.driver.roofline import RooflineMeter
from tilewright.relay_like import GraphBuilder, save_text
from tilewright.tools.profile.kernels import KernelProfile, Profile

QUICK = "--runs 4 --seconds 0 --threads 1"


def edit_steps(path, edit):
    """Rewrite a small .twm file's manifest, as docs/internals/twm-format.md lays it out."""
    data = Path(path).read_bytes()
    size, code, weights = struct.unpack_from("<QQQ", data, 16)
    manifest = json.loads(data[72 : 72 + size])
    text = json.dumps({**manifest, "steps": [edit(step) for step in manifest["steps"]]}).encode()
    header = data[:16] + struct.pack("<QQQ", len(text), code, weights)
    body = (text + data[72 + size :][:code]).ljust(65536 - 72, b"\0")
    Path(path).write_bytes(header + hashlib.sha256(header + body).digest() + body + data[65536:])


def test_rows_have_the_nodes_names_and_add_up_to_the_latency(command, monkeypatch):
    monkeypatch.setattr("tilewright.tools.profile.kernels.RooflineMeter", RooflineMeter)
    nodes = [node("MatMul", "x w", "p", name="head/product"), node("Relu", "p", name="head/relu")]
    onnx.save(make_model(nodes, {"x": X}, {"w": WEIGHTS}), "named.onnx")
    result = json.loads(command(f"profile named.onnx -O0 --no-log --sort step --json {QUICK}").out)
    product, relu = kernels = result["kernels"]
    assert (product["step"], product["nodes"], product["flops"]) == (0, ["head/product"], 2 * 2 * 3 * 4)
    assert (relu["step"], relu["nodes"], relu["flops"], relu["nbytes"]) == (1, ["head/relu"], 8, 64)
    assert (result["runs"], result["threads"]) == (4, 1)
    assert sum(kernel["seconds"] for kernel in kernels) == pytest.approx(result["kernel_seconds"])
    assert result["kernel_seconds"] + result["overhead"] == pytest.approx(result["latency"])
    assert [level["name"] for level in result["roofline"]["levels"]] == ["L2", "L3", "memory"]


def test_open_dimensions_come_from_the_inputs(command):
    [kernel] = json.loads(command(f"profile open.onnx --input x=5x3xf32=1 --json {QUICK}").out)["kernels"]
    assert kernel["flops"] == 5 * 4 * (2 * 3 + 1)


def test_a_model_without_kernels(command):
    b = GraphBuilder()
    save_text(b.finish(b.relu(b.input("x", (0,)))), "empty.twir")
    assert command(f"profile empty.twir {QUICK}").out.splitlines()[1].endswith("100.0%")


def test_a_compiled_model_with_and_without_the_counts(command):
    command("compile m.onnx")
    [kernel] = json.loads(command(f"profile m.twm --json {QUICK}").out)["kernels"]
    assert (kernel["flops"], kernel["nbytes"] - kernel["weight_bytes"]) == (2 * 4 * (2 * 3 + 1), X.nbytes + Y.nbytes)
    edit_steps("m.twm", lambda step: {key: step[key] for key in ("kernel", "arguments", "name", "sources")})
    assert command(f"profile m.twm {QUICK}").out.splitlines()[1].split()[4:8] == ["-"] * 4
    tw.load("m.twm").save("again.twm")
    assert_close(tw.load("again.twm")(X), Y)


@pytest.mark.parametrize("count", [-1, "many", np.nan])
def test_counts_that_make_no_sense(command, count):
    command("compile m.onnx")
    edit_steps("m.twm", lambda step: {**step, "flops": count})
    assert "damaged" in command("profile m.twm", 1).err


def test_an_unknown_order(command):
    assert "step" in command("profile m.onnx --sort name", 2).err


@pytest.fixture
def printed(capsys):
    """Prints a profile in which kernel n has the nth list of nodes, and takes n + 1 milliseconds."""

    def show(*names, latency=0.004, slowest_first=True, as_json=False):
        kernels = [
            KernelProfile(n, "k", tuple(nodes), (n + 1) / 1e3, (n + 1) / 1e3 / latency, 1, 1, 0, 50, 2, 0.5, "compute")
            for n, nodes in enumerate(names)
        ]
        profile = Profile(tuple(kernels), latency, 9, Roofline(100, (Level("memory", math.inf, 10),)), None)
        show_profile(profile, 2, {}, slowest_first=slowest_first, as_json=as_json)
        return capsys.readouterr()

    return show


def test_the_table(printed):
    assert printed(["a", "b"], ["[bold]c[/]\x1b[2J\n"]) == (
        "step  kernel               ms  share  GFLOP/s  GB/s  roofline  bound    nodes\n"
        "   1  k                2.0000  50.0%     50.0   2.0       50%  compute  [bold]c[/]\\x1b[2J\\n\n"
        "   0  k                1.0000  25.0%     50.0   2.0       50%  compute  a, b\n"
        "      (call overhead)  1.0000  25.0%\n"
        "\n"
        "latency 4.00 ms, kernels 3.00 ms (75.0%) (runs: 9, threads: 2)\n"
        "roofline: compute 100.0 GFLOP/s, memory 10.0 GB/s\n",
        "",
    )


def test_long_names_are_shortened_only_in_the_table(printed):
    names = [[f"layer/{n:024}" for n in range(9)], ["deep/" * 40 + "end"]]
    many, long = printed(*names, slowest_first=False).out.splitlines()[1:3]
    assert many.endswith(f"{names[0][0]}, {names[0][1]} (+7 more)")
    assert "  ..." in long and long.endswith("deep/end") and len(long) < 150
    assert [kernel["nodes"] for kernel in json.loads(printed(*names, as_json=True).out)["kernels"]] == names[::-1]


def test_kernels_that_exceed_the_latency_bring_a_warning(printed):
    assert "25% more than the latency" in printed([], latency=0.0008).err
    assert not printed([], latency=0.00098).err
