"""A file that is written under its model gives the model's own answers or an error, from Python and from C."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.export.programs import needs, onnx_model
from tilewright.driver import compile as compiling
from tilewright.export import export
from tilewright.runtime.vm.frames import Frame

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps the file")

SIZE = 512
X = np.ones((1, SIZE), np.float32)


def product(weight, size=SIZE):
    text = f"(float[1, {size}] x) => (float[1, {size}] y) {{ y = MatMul(x, w) }}"
    return onnx_model(text, w=np.full((size, size), weight, np.float32))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The models a and b differ only in their weights."""
    folder = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(tmp_path_factory.mktemp("home")))
        for name, weight in ("a", 1), ("b", 2):
            tw.compile(product(weight), threads=2, log=False).save(folder / f"{name}.twm")
            os.utime(folder / f"{name}.twm", (0, 0))
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def write_in_place(other, path):
    with open(path, "r+b") as file:
        file.write(Path(other).read_bytes())


HARMFUL = {
    "cp": shutil.copyfile,
    "cp -p": shutil.copy2,
    "dd": write_in_place,
    "truncate": lambda other, path: os.truncate(path, 0),
}
HARMLESS = {
    "mv": os.replace,
    "rm": lambda other, path: os.unlink(path),
    "chmod": lambda other, path: os.chmod(path, 0o400),
    "touch": lambda other, path: os.utime(path, (1, 1)),
}


def arrange(change, during, monkeypatch):
    """Change a.twm now, or between the next call's check and its kernels."""
    run, pending = Frame.run, [change]

    def change_and_run(*arguments, **keywords):
        if pending:
            pending.pop()("b.twm", "a.twm")
        return run(*arguments, **keywords)

    if during:
        monkeypatch.setattr(Frame, "run", change_and_run)
    else:
        change("b.twm", "a.twm")


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("change", HARMFUL)
def test_a_model_whose_weights_are_gone_refuses_all_work(change, during, monkeypatch):
    model = tw.load("a.twm", threads=2)
    model(X)
    arrange(HARMFUL[change], during, monkeypatch)
    for work in (lambda: model(X), lambda: model.run({"x": X}), lambda: model.save("c.twm")):
        with pytest.raises(tw.FileError, match=r"a\.twm has been overwritten"):
            work()
    assert not Path("c.twm").exists()
    assert (tw.load("b.twm")(X) == 2 * SIZE).all()


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("change", HARMLESS)
def test_a_model_outlasts_what_leaves_its_weights_alone(change, during, monkeypatch):
    model = tw.load("a.twm", threads=2)
    arrange(HARMLESS[change], during, monkeypatch)
    assert (model(X) == SIZE).all() and (model(X) == SIZE).all()


def test_a_small_model_has_its_own_copy():
    tw.compile(product(1, 8), log=False).save("small.twm")
    model = tw.load("small.twm")
    os.truncate("small.twm", 0)
    assert (model(X[:, :8]) == 8).all()


@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_a_bus_error_in_another_mapping_still_ends_the_process(flags):
    code = (
        "import mmap, resource, tilewright; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        "model = tilewright.load('a.twm'); file = open('b.twm', 'r+b'); "
        "pages = mmap.mmap(file.fileno(), 0); file.truncate(0); pages[0]"
    )
    done = subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGBUS and ("Bus error" in done.stderr) == bool(flags)


@pytest.mark.parametrize("change", ["cp", "truncate"])
def test_external_weights_that_change_while_they_are_compiled(change, monkeypatch):
    for name, weight in ("a", 1), ("b", 2):
        onnx.save(product(weight), f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    os.utime("a.data", (0, 0))
    assemble = compiling.assemble
    monkeypatch.setattr(
        compiling, "assemble", lambda *given: [HARMFUL[change]("b.data", "a.data"), assemble(*given)][1]
    )
    with pytest.raises(tw.ModelError, match="overwritten"):
        tw.compile("a.onnx", log=False)


@needs("gcc")
def test_an_export_watches_its_weights():
    export(Path("a.twm"), Path("a"), "shared")
    export(Path("b.twm"), Path("b"))
    library, wrong_weights = ctypes.CDLL("a/libtw_a.so"), 4
    for name, change in (HARMFUL | HARMLESS).items():
        for model in "ab":
            os.utime(shutil.copyfile(f"{model}/tw_{model}.weights", f"{model} {name}"), (0, 0))
        context, y = ctypes.c_void_p(), np.zeros_like(X)
        assert library.tw_a_create(f"a {name}".encode(), 2, ctypes.byref(context)) == 0
        change(f"b {name}", f"a {name}")
        for _ in range(2):
            status = library.tw_a_run(context, *(ctypes.byref(ctypes.c_void_p(each.ctypes.data)) for each in (X, y)))
            assert status == wrong_weights if name in HARMFUL else (status == 0 and (y == SIZE).all())
        library.tw_a_destroy(context)
