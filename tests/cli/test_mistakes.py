"""A mistake ends a command with status 1, nothing on stdout, and a message that names the cause."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import make_model, node
from tests.small_models import X


def refusal(command, line):
    done = command(line, 1)
    assert not done.out and done.err.startswith("error: ")
    return done.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile absent.onnx", "absent.onnx"),
        ("compile x.npy", "x.npy"),
        ("compile m.onnx --target gpu", "unknown target 'gpu'"),
        ("compile m.onnx --target cpu:z80", "z80"),
        ("compile m.onnx --threads 0", "threads is a whole number"),
        ("compile m.onnx -O 3", "0, 1 or 2"),
        ("compile m.onnx --shape x=2xbatch", "x=1x3x224x224"),
        ("compile m.onnx --shape z=2x3", "no input 'z'"),
        ("compile m.onnx --shape x=5x3", "has shape (5, 3)"),
        ("compile m.onnx --shape x=2x3 --shape x=2x3", "twice"),
        ("compile m.onnx --log t.db --no-log", "contradict"),
        ("compile m.onnx --log x.npy", "x.npy"),
        ("compile m.onnx --no-log --require-tuned", "the log is switched off"),
        ("compile m.onnx --dump-ir x.npy", "cannot make the folder"),
        ("compile m.onnx -o ./m.onnx", "it is the model"),
        ("compile m.onnx -o .", "it is a folder"),
        ("compile open.onnx --target npu", "--shape x=BATCHx3"),
        ("compile open.onnx --dim batch", "length=1:512"),
        ("compile open.onnx --dim batch=-1", "length=1:512"),
        ("compile open.onnx --dim batch=9:1", "must rise"),
        ("compile open.onnx --dim batch=1 --dim batch=2", "twice"),
        ("compile open.onnx --dim rows=1:8", "the model has 'batch'"),
        ("compile open.onnx --dim batch=1:4 --shape x=5x3", "outside its range"),
        ("compile open.onnx --state x", "an input and an output"),
        ("compile open.onnx --state x=y=z", r"as \="),
        ("compile open.onnx --state x=z", "no output 'z'"),
        ("compile m.onnx --weights int3", "int4"),
        ("tune m.onnx --log t.db -o t.db", "it is the tuning log"),
        ("tune m.onnx -o absent/m.twm", "cannot write absent/m.twm"),
        ("import m.onnx -o m.onnx", "it is the model"),
        ("logs prune --keep -1", "from 0"),
        ("bench open.onnx --dim batch=2000000000", "too large to make up"),
        ("bench open.onnx", "--shape x=BATCHx3"),
        ("bench m.onnx --runs 0", "at least 1 run"),
        ("profile absent.twm", "cannot read absent.twm"),
        ("profile open.onnx", "--shape x=BATCHx3"),
        ("profile m.onnx --runs 0", "at least 1 run"),
        ("profile m.onnx --seconds nan", "a finite time"),
        ("profile m.onnx --input x=3x2xf32=0", "has shape (3, 2)"),
        ("opt m.onnx --passes fuse", "the passes are append_to_state"),
        ("opt m.onnx --passes fold_constants -O1", "give one of them"),
        ("run m.onnx", "input 'x' is missing"),
        ("run m.onnx --input image=@x.npy", "no input 'image'"),
        ("run m.onnx --input x=3x2xf32=0", "has shape (3, 2)"),
        ("run m.onnx --input x=2x3xf64=0", "has dtype float64"),
        ("run m.onnx --input x=2x3xf32=1e39", "too large for float32"),
        ("run m.onnx --input x=@x.npy -o y.txt", ".npz"),
    ],
)
def test_a_bad_command_line(command, folder, line, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cause in refusal(command, line)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_truncated_model(command):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:60])
    assert "truncated" in refusal(command, "compile cut.onnx")


def test_an_invalid_model(command):
    onnx.save(make_model([node("Add", "x ghost")], {"x": X}), "bad.onnx")
    assert "ghost" in refusal(command, "compile bad.onnx")


def test_all_unsupported_operators_are_listed_at_once(command):
    onnx.save(make_model([node("Twist", "x", "d"), node("Untwist", "d")], {"x": X}), "odd.onnx")
    message = refusal(command, "compile odd.onnx")
    assert "Twist" in message and "Untwist" in message


def test_external_data_outside_the_folder(command):
    model = onnx.load("m.onnx")
    weights = model.graph.initializer[0]
    Path("weights.bin").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "../weights.bin")
    weights.ClearField("raw_data")
    Path("inner").mkdir()
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    assert "outside" in refusal(command, "compile inner/m.onnx")


def test_a_damaged_compiled_model(command):
    command("compile m.onnx")
    assert "compiled already" in refusal(command, "compile m.twm -o again.twm")
    whole = Path("m.twm").read_bytes()
    for content, cause in [(whole[:-1], "truncated"), (b"?" + whole[1:], "damaged"), (b"", "empty")]:
        Path("m.twm").write_bytes(content)
        assert cause in refusal(command, "run m.twm --input x=@x.npy")


def test_pickles_are_not_read(command):
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", x=np.array([{}], object))
    for name in ("objects.npy", "objects.npz"):
        assert "pickle" in refusal(command, f"run m.onnx --input @{name}")
