"""No output replaces an input, a model's weights or a tuning log, by whichever name it is reached."""

import os
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import make_model, node
from tests.small_models import WEIGHTS, X, dense
from tilewright.cli import main
from tilewright.driver import compile as compiling
from tilewright.relay_like import save_text
from tilewright.tuning_logs import TuningLog


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_model([node("MatMul", "x w")], {"x": X}, {"w": WEIGHTS})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    Path("npu.toml").write_text("cores = 2\n")
    for name in ("own.db", "other.db"):
        TuningLog.open(name, write=True).close()
    Path("cut.db").write_bytes(Path("other.db").read_bytes()[:5000])
    Path("empty.db").touch()
    Path("soft").symlink_to("m.data")
    os.link("m.data", "hard")
    Path("saved/variables").mkdir(parents=True)
    Path("saved/saved_model.pb").write_bytes(b"\x08\x01\x12\x01\x0a")
    Path("saved/variables/variables.index").write_text("index")
    Path("dump").mkdir()
    save_text(dense(), "dump/00_imported.twir")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "it_is"),
    [
        *((f"{command} m.onnx -o m.data", "external weights") for command in ("compile", "tune", "import", "opt")),
        *((f"compile m.onnx -o {name}", "external weights") for name in ("soft", "hard", "dump/../m.data")),
        ("quantize m.onnx --weights int8 -o m.data", "external weights"),
        ("profile m.onnx --html m.data", "external weights"),
        ("profile m.onnx --trace x.npy -i x.npy", "an input"),
        ("profile m.onnx --trace both --html ./both", "the trace"),
        ("run m.onnx -i x=@x.npy -o x.npy", "an input"),
        ("run m.onnx -i x.npz -o x.npz", "an input"),
        ("quantize m.onnx --calibration x.npz -o x.npz", "calibration data"),
        ("compile m.onnx --target npu:config=npu.toml -o npu.toml", "NPU's description"),
        ("compile saved -o saved/saved_model.pb", "the model"),
        ("compile saved -o saved/variables/variables.index", "part of the model"),
        ("compile dump/00_imported.twir --dump-ir dump", "the model"),
        ("compile m.onnx -o other.db", "a tuning log"),
        ("compile m.onnx -o cut.db", "a tuning log"),
        ("quantize m.onnx --weights int8 -o other.db", "a tuning log"),
        *((f"compile m.onnx -o other.db-{end}", "part of the tuning log") for end in ("journal", "wal", "shm")),
        ("tune m.onnx --log new.db -o new.db-journal", "part of the tuning log"),
        ("logs export own.db -o own.db-wal", "part of the tuning log"),
        ("logs merge own.db -o other.db-journal", "part of the tuning log"),
        ("logs export empty.db -o empty.db", "the tuning log"),
        ("logs report own.db -o other.db", "a tuning log"),
    ],
)
def test_a_command_is_refused_before_it_compiles(line, it_is, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "assemble", None)
    before = contents()
    with pytest.raises(SystemExit, match="1"):
        main(shlex.split(line))
    message = capsys.readouterr().err
    assert "choose another output" in message and it_is in message and contents() == before


@pytest.mark.parametrize("name", ["m.onnx", "m.data", "soft", "hard", "other.db", "other.db-wal"])
def test_a_result_is_not_saved_over_what_it_was_made_from(name, tmp_path, monkeypatch):
    results, before = [tw.compile("m.onnx"), tw.quantize("m.onnx", X, progress=False)], contents()
    monkeypatch.chdir("dump")
    for result in results:
        with pytest.raises(tw.FileError, match="choose another output"):
            result.save(f"../{name}")
    monkeypatch.chdir(tmp_path)
    assert contents() == before


def test_one_calls_inputs_are_no_concern_of_another():
    save_text(dense(), "g.twir")
    model = tw.compile("g.twir")
    save_text(dense(), "g.twir")
    for _ in range(2):
        model.save("m.twm")
    tw.load("m.twm").save("m.twm")
    Path("byte").write_text("x")
    for name in ("byte", "empty.db", "x.npy", "name-wal"):
        model.save(name)


def test_a_log_that_is_being_written_is_recognised():
    with closing(sqlite3.connect("other.db", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("BEGIN EXCLUSIVE")
        for name in ("other.db", "other.db-wal", "other.db-shm"):
            with pytest.raises(tw.LogError, match="tuning log"):
                save_text(dense(), name)
