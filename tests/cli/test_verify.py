"""`tilewright verify` passes right models, and blames the right node when the compiler is broken on purpose."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import floats, make_model, node
from tilewright.frontends.onnx.table import CONVERTERS
from tilewright.relay_like.passes import pipeline
from tilewright.tools.verify.errors import compare


def chain():
    nodes = [
        node("MatMul", "x w", "p", name="project"),
        node("Relu", "p", "r", name="rectify"),
        node("Tanh", "r", "t", name="squash"),
        node("Add", "t p", "y", name="skip"),
        node("Neg", "p", "z", name="aside"),
    ]
    return make_model(nodes, {"x": floats(2, 30)}, {"w": floats(30, 20) / 5}, outputs="y z")


@pytest.fixture
def model(folder):
    onnx.save(chain(), "chain.onnx")


@pytest.fixture
def wrong_converter(monkeypatch):
    for key in [key for key in CONVERTERS if key[:2] == ("", "Tanh")]:
        monkeypatch.setitem(CONVERTERS, key, replace(CONVERTERS[key], function=lambda b, x: b.erf(x)))


def spoiling(real):
    """A tanh goes wrong, but only if it can be fused with what it reads."""

    def fuse_operators(graph, **options):
        spoilt = [x for x in graph.nodes if x.op == "tanh" and x.inputs[0] not in graph.outputs]
        return real(
            replace(graph, nodes=tuple(replace(x, op="erf") if x in spoilt else x for x in graph.nodes)), **options
        )

    return fuse_operators


@pytest.fixture
def wrong_fusion(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse_operators", spoiling(pipeline.fuse_operators))


def verdict(command, line, status=0):
    return json.loads(command(f"verify {line} --json", status).out)


def blamed(command, line):
    found = verdict(command, line, 3)["divergence"]
    return found["node"], found["hidden"]


def test_a_right_model(command, model):
    assert "all outputs match" in command("verify chain.onnx").out
    result = verdict(command, "open.onnx --input x.npy")
    assert result["matches"] and "ONNX Runtime" in result["reference"] and result["divergence"] is None
    assert [(x["name"], x["shape"], x["error"], x["tolerance"]) for x in result["outputs"]] == [("y", [2, 4], 0, 1e-4)]


def test_a_wrong_converter(command, model, wrong_converter):
    assert 'first node that diverges: "squash" (Tanh (opset 20))' in command("verify chain.onnx", 3).out
    first, again, other = (verdict(command, f"chain.onnx --seed {seed}", 3) for seed in (1, 1, 2))
    assert [output["matches"] for output in first["outputs"]] == [False, True]
    assert first == again != other and not first["divergence"]["hidden"]
    assert 0.05 < first["divergence"]["value"]["error"] < 0.09  # erf and tanh are at most 0.081 apart.
    command("verify chain.onnx --tolerance 0.1")


def test_a_model_with_noise(command, folder):
    nodes = [node("RandomNormalLike", "x", "r", name="draw"), node("Mul", "r scale", "s"), node("Add", "x s", "y")]
    for scale in (0, 1):
        onnx.save(make_model(nodes, {"x": floats(2, 30)}, {"scale": np.float32(scale)}), f"noise{scale}.onnx")
    assert [each["name"] for each in verdict(command, "noise0.onnx --random-seed 4")["outputs"]] == ["y"]
    assert blamed(command, "noise1.onnx") == ("draw", False)


def test_a_fault_that_exposing_every_value_hides(command, model, wrong_fusion):
    assert blamed(command, "chain.onnx") == ("squash", True)
    assert "fused kernel" in command("verify chain.onnx", 3).out
    command("verify chain.onnx -O0")


@pytest.mark.parametrize("has_runtime", [True, False])
def test_external_data_is_never_serialised(command, folder, wrong_converter, monkeypatch, has_runtime):
    (folder / "far away").mkdir()
    onnx.save(chain(), "far away/m.onnx", save_as_external_data=True, location="weights")
    real = onnx.ModelProto.SerializeToString

    def serialise(proto):
        data = real(proto)
        assert len(data) < 30 * 20 * 4
        return data

    monkeypatch.setattr(onnx.ModelProto, "SerializeToString", serialise)
    if not has_runtime:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = verdict(command, "'far away/m.onnx'", 3)
    assert result["divergence"]["node"] == "squash"
    assert ("ONNX Runtime is not installed" in result["reference"]) != has_runtime


def test_the_second_reference_takes_what_the_first_cannot(command):
    newer = onnx.load("m.onnx")
    newer.ir_version = 1000
    onnx.save(newer, "newer.onnx")
    assert "ONNX Runtime cannot run" in verdict(command, "newer.onnx")["reference"]


def test_generated_integers_suit_the_model(command):
    feeds = {"at": np.zeros(20, "int64")}
    onnx.save(make_model([node("Gather", "w at")], feeds, {"w": floats(1, 3)}), "one_row.onnx")
    onnx.save(make_model([node("Div", "w at")], feeds, {"w": np.arange(20)}), "divide.onnx")
    command("verify one_row.onnx")
    assert verdict(command, "divide.onnx")["reference"].startswith("ONNX Runtime")


def test_a_pytorch_program(command, request):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 8)

        def forward(self, x, *, scale):
            first, second = self.linear(x).relu_().chunk(2, dim=1)
            return {"y": torch.tanh(first * scale) + second, "nothing": None}

    torch.manual_seed(0)
    open_batch = {"x": {0: torch.export.Dim("batch")}, "scale": None}
    program = torch.export.export(Net(), (torch.ones(2, 3),), {"scale": 2.0}, dynamic_shapes=open_batch)
    torch.export.save(program, "m.pt2")
    assert "PyTorch" in verdict(command, "m.pt2 --shape x=5x3")["reference"]
    assert "y: float32[2, 4]" in command("run m.pt2 --input x.npy").out
    request.getfixturevalue("wrong_fusion")
    assert blamed(command, "m.pt2 --input x.npy") == ("tanh", True)


@pytest.mark.parametrize("functional", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_pytorch_program_that_changes_its_buffers(command, monkeypatch, functional):
    import torch

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            y = x * self.total
            self.total.add_(torch.tanh(x + 1))
            return y

    program = torch.export.export(Total(), (torch.ones(3),))
    torch.export.save(program.run_decompositions({}) if functional else program, "m.pt2")
    result = verdict(command, "m.pt2")
    assert len(result["sizes"]) == 3 and [output["name"] for output in result["outputs"]][1:] == ["total"]
    monkeypatch.setattr(pipeline, "fuse_operators", spoiling(pipeline.fuse_operators))
    result = verdict(command, "m.pt2", 3)
    assert [output["matches"] for output in result["outputs"]] == [True, False]
    assert result["divergence"]["node"] == "tanh"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m.twm", "holds no source"),
        ("m.twir", "no other framework"),
        ("absent.onnx", "no such file"),
        ("open.onnx --target npu", "--shape x=BATCHx3"),
        ("m.onnx --tolerance -1", "from 0"),
        ("m.onnx --tolerance nan", "finite"),
        ("m.onnx --seed -1", "from 0"),
        ("m.onnx --input x=2x3xf64", "has dtype float64"),
    ],
)
def test_mistakes(command, line, cause):
    command("import m.onnx -o m.twir")
    done = command(f"verify {line}", 1)
    assert not done.out and cause in done.err


@pytest.mark.parametrize(
    ("actual", "expected", "error", "problem"),
    [
        ([1.0, np.nan, -np.inf, 4.0], [1.5, np.nan, -np.inf, 4.0], 0.125, None),
        ([0.5], [0.0], 0.5, None),
        ([2**62 + 1], [2**62], 2.0**-62, None),
        ([True, True], [True, False], 1, None),
        ([np.nan, 1.0], [1.0, np.nan], np.inf, "2 of 2 places; element [0] is nan"),
        (np.inf, -np.inf, np.inf, "should be -inf"),
        ([[1.0]], [1.0], np.inf, "float64[1, 1], and should be float64[1]"),
        ([1], [1.0], np.inf, "int64[1], and should be float64[1]"),
    ],
)
def test_errors_worked_out_on_paper(actual, expected, error, problem):
    found = compare("y", np.array(actual), np.array(expected))
    assert not found.matches and found.error == error
    assert problem in found.problem if problem else found.problem is None
    assert compare("y", np.array(expected), np.array(expected)).matches


@pytest.mark.full
def test_a_model_over_two_gigabytes(command, wrong_converter):
    rows, columns = 1 << 19, 1100
    with open("weights", "wb") as file:
        file.write(floats(2, columns).tobytes())
        file.truncate(rows * columns * 4)
    nodes = [node("Gather", "w at", "row"), node("Tanh", "row", name="squash")]
    model = make_model(nodes, {"at": np.zeros(4, "int64")})
    table = model.graph.initializer.add(name="w", dims=(rows, columns), data_type=onnx.TensorProto.FLOAT)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    onnx.save(model, "large.onnx")
    assert blamed(command, "large.onnx") == ("squash", False)
