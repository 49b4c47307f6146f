import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close
from tests.small_models import X, Y, compiler_modules, dense, run_python
from tilewright.autotune.changes import Change
from tilewright.relay_like import GraphBuilder, from_text, load_text, save_text


def test_compile_then_run(command):
    printed = command("compile m.onnx --no-log").out
    assert "0 of 1 kernels matched" in printed and "the log is switched off" in printed
    assert "y: float32[2, 4] = [" in command("run m.twm --input x=@x.npy -o y.npy").out
    assert_close(np.load("y.npy"), Y)


def test_json_is_all_of_stdout_even_with_a_warning(command):
    done = command("compile open.onnx --shape x=2x3 -O 0 --log absent.db -o out.twm --json")
    report = json.loads(done.out)
    assert (report["output"], report["kernels"], report["tuned"], len(report["misses"])) == ("out.twm", 2, 0, 2)
    assert done.err.startswith("warning: the tuning log") and "absent.db" in done.err


def test_run_compiles_a_source_for_the_shapes_that_it_gets(command):
    [y] = json.loads(command("run open.onnx --input @x.npy -o y.npz --json").out)["outputs"]
    assert y == {"name": "y", "dtype": "float32", "shape": [2, 4], "preview": Y.ravel().tolist()}
    assert_close(np.load("y.npz")["y"], Y)


def test_names_are_kept_and_printed_as_text(command):
    b = GraphBuilder()
    x = b.input("x", ())
    save_text(b.finish({"[bold]y[/]\x1b[2J": b.neg(x), "file": b.sqrt(x)}), "names.twir")
    assert "[bold]y[/]\\x1b[2J: float32[] = [4.0]" in command("run names.twir --input f32=-4 -o out.npz").out
    assert np.load("out.npz").files == ["[bold]y[/]\x1b[2J", "file"]
    assert json.loads(command("run names.twir --input f32=-4 --json").out)["outputs"][1]["preview"] == ["nan"]
    assert "2 outputs" in command("run names.twir --input f32=1 -o out.npy", 1).err


def test_bench(command):
    result = json.loads(command("bench m.onnx --runs 7 --seconds 0 --threads 1 --json").out)
    assert (result["runs"], result["threads"]) == (7, 1)
    assert 0 < result["min"] <= result["median"] <= result["p90"]


def test_bench_makes_up_valid_inputs_that_share_open_dimensions(command):
    b = GraphBuilder()
    picked = b.gather(b.constant(np.float32([7])), b.input("i", ("n",), "int64"))
    save_text(b.finish(b.add(picked, b.input("x", ("n",)))), "pick.twir")
    assert "median" in command("bench pick.twir --input x=5xf32=1 --seconds 0").out


def test_import_and_opt(command):
    text = command("import open.onnx --shape x=2x3").out
    assert [node.op for node in from_text(text).nodes] == ["matmul", "relu"]
    command("import m.onnx -o m.twir")
    assert Path("m.twir").read_text() == text
    command("opt m.twir --passes fold_constants,fuse_operators -o fused.twir")
    assert [node.op for node in load_text("fused.twir").nodes] == ["fused"]
    assert_close(tw.compile("fused.twir")(X), Y)
    assert len(from_text(command("opt m.onnx -O0").out).nodes) == 2


def test_opt_keeps_size_symbols(command):
    save_text(dense("batch"), "open.twir")
    assert "size batch" in command("opt open.twir -O1").out


def test_tune_then_compile_with_its_log(command):
    result = json.loads(command("tune m.onnx --trials 4 --threads 1 --log t.db -o tuned.twm --json").out)
    assert result["trials"] > 0
    assert_close(tw.load("tuned.twm")(X), Y)
    assert "1 of 1 kernels matched" in command("compile m.onnx --threads 1 --log t.db --require-tuned").out


def test_tune_hands_on_every_flag(command, monkeypatch):
    received = {}

    def tune(source, target, **options):
        received.update(options)
        change = Change(("conv_a", "conv_b"), 2e-3, 1e-3, ("layout: row-major",), 4e-4)
        return tw.TuneResult(tw.compile(source), 3, 1, 2, 1, {"crash": 1}, (), None, (change,), 2, "nothing is left")

    monkeypatch.setitem(vars(tw), "tune", tune)
    flags = "--seconds 5 --trials 3 --seed 9 --strategy random --no-transfer --no-defaults --no-log -O1"
    flags += " --error-budget 0.02 --calibration m.onnx"
    printed = command(f"tune m.onnx {flags}").out
    wanted = {"seconds": 5, "trials": 3, "seed": 9, "strategy": "random", "transfer": False, "defaults": False}
    assert received.items() >= {**wanted, "log": False, "opt_level": 1, "error_budget": 0.02}.items()
    assert "1 crash" in printed and "2.00x" in printed and "stopped early: nothing is left" in printed
    assert "conv_a, conv_b 2 ms 1 ms 600 us layout: row-major" in " ".join(printed.split())


def test_an_interrupted_tune_says_where_its_trials_are(command, monkeypatch):
    def tune(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setitem(vars(tw), "tune", tune)
    assert "every finished trial is in the log t.db" in command("tune m.onnx --log t.db", 130).err


def test_run_imports_none_of_the_compiler(command):
    command("compile m.onnx")
    code = """
        import atexit, sys
        from tilewright.cli import main
        atexit.register(lambda: print(*sys.modules))
        main()
    """
    printed = run_python(code, "run", "m.twm", "--input", "2x3xf32=0")
    assert printed.startswith("y: float32") and not compiler_modules(printed)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [("--version", 0, tw.__version__), ("run absent.twm", 1, "error: cannot read"), ("run", 2, "MODEL")],
)
def test_as_a_program(folder, arguments, status, text):
    done = subprocess.run([sys.executable, "-m", "tilewright", *arguments.split()], capture_output=True, text=True)
    assert done.returncode == status
    assert text in (done.stderr if status else done.stdout) and "Traceback" not in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_stdout(command, monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert command("import m.onnx", 1).err == "error: cannot write the result: No space left on device\n"


@pytest.mark.full
def test_demo(command):
    result = json.loads(command("demo --seconds 3 --json").out)
    assert max(result["error"], result["reloaded_error"]) <= 1e-4


def test_neither_a_suffix_nor_its_case_matters(command, folder):
    (folder / "m.onnx").rename("source.twm")
    (folder / "x.npy").rename("X.NPY")
    command("run source.twm --input X.NPY -o Y.NPY")
    assert isinstance(np.load("Y.NPY"), np.ndarray)
