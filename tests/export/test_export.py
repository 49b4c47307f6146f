"""Exports are built with the system's compilers and run, natively and on emulated CPUs."""

import ctypes
import json
import platform
import shutil
import tarfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import emulated
from tests.export.programs import AWKWARD, LIBRARIES, STRICT, call, needs
from tests.graphs import run_graph
from tests.quantized_networks import random_network
from tests.slices import seeds
from tests.small_models import square
from tilewright import dtypes
from tilewright.cli import main
from tilewright.export import export
from tilewright.relay_like import GraphBuilder


def network():
    rng, b = np.random.default_rng(0), GraphBuilder()
    x, scale = b.input(AWKWARD, (1, 8, 20, 20)), b.input("scale", ())
    y = b.softmax(b.conv(x, rng.standard_normal((16, 8, 3, 3), np.float32) / 8))
    feeds = {AWKWARD: rng.standard_normal(x.shape, np.float32), "scale": np.float32(0.5)}
    return b.finish([y, b.sin(b.mul(x, scale))]), feeds


def exported(source, name="m", /, target="cpu", **options):
    model = tw.compile(source, target, threads=2, log=False)
    model.save(f"{name}.twm")
    export(Path(f"{name}.twm"), Path(name), **options)
    return model


def outputs_of(command, model, feeds, name="m"):
    inputs, outputs = ([f"{kind}{n}" for n in range(len(getattr(model, kind)))] for kind in ("inputs", "outputs"))
    for file, port in zip(inputs, model.inputs):
        np.asarray(feeds[port.name]).tofile(file)
    call(*command, f"{name}/tw_{name}.weights", *inputs, *outputs)
    return [np.fromfile(file, dtypes.to_numpy(p.dtype)).reshape(p.shape) for file, p in zip(outputs, model.outputs)]


def assert_right(outputs, graph, feeds):
    for found, wanted in zip(outputs, run_graph(graph, feeds), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs("gcc", "g++")
@pytest.mark.parametrize("flags", [["-O2", "-no-pie"], ["-fsanitize=address,undefined"]], ids=["plain", "sanitized"])
@pytest.mark.parametrize("compiler", [["gcc", "-std=c99", "m/example.c"], ["g++", "-std=c++11", "m/example.cpp"]])
def test_the_examples_give_the_models_results(compiler, flags):
    graph, feeds = network()
    model = exported(graph)
    call(*compiler, *flags, *STRICT, "m/tw_m.o", *LIBRARIES)
    assert_right(outputs_of(["./a.out"], model, feeds), graph, feeds)
    assert "size of its input" in call("./a.out", "m/tw_m.weights", "inputs1", status=1)


@needs("gcc", "cmake", "make")
def test_the_cmake_project_builds():
    graph, feeds = network()
    model = exported(graph)
    call("cmake", "-S", "m", "-B", "build")
    call("cmake", "--build", "build")
    assert_right(outputs_of(["build/example"], model, feeds), graph, feeds)


@needs("gcc")
def test_two_models_in_one_program_and_every_misuse():
    b = GraphBuilder()
    x = b.input(AWKWARD, (256, 256))
    exported(b.finish(b.add(x, x)), "a")
    b = GraphBuilder()
    exported(b.finish(b.gather(b.constant(np.arange(100, dtype=np.float32) ** 2), b.input("i", (1,), "int64"))), "b")
    call("gcc", "-I.", Path(__file__).with_name("client.c"), "a/tw_a.o", "b/tw_b.o", *LIBRARIES)
    assert call("./a.out") == AWKWARD + "\n"


@needs("gcc")
def test_names_that_differ_only_in_case_stay_apart():
    for name, count in ("net", 0), ("NET", 1):
        b = GraphBuilder()
        exported(
            b.finish([b.constant(np.arange(3)), *(b.input("x", (0, 2)) for _ in range(count))]), f"m{count}", name=name
        )
    Path("both.c").write_text(
        '#include "m0/tw_net.h"\n#include "m1/tw_NET.h"\n'
        "int main(void) { return TW_NET_INPUTS || tw_net_input(0) || tw_NET_INPUTS != 1 || tw_NET_input(0)->bytes; }\n"
    )
    call("gcc", *STRICT, "both.c", "m0/tw_net.o", "m1/tw_NET.o", *LIBRARIES)
    call("./a.out")


@pytest.mark.parametrize("name", ["a\0b", "a\udc80"], ids=["nul", "surrogate"])
def test_a_name_that_c_would_change_is_refused(name):
    b = GraphBuilder()
    with pytest.raises(tw.UnsupportedError, match="cannot hold the name"):
        exported(b.finish(b.input(name, (3,))))


@needs("gcc")
def test_damaged_weights_are_refused():
    exported(network()[0])
    call("gcc", "m/example.c", "m/tw_m.o", *LIBRARIES)
    whole, rng = Path("m/tw_m.weights").read_bytes(), np.random.default_rng(0)
    damaged = [whole[:-1], whole + b"\0", b"", whole[8:16] + whole[:8] + whole[16:]]
    for at in [0, len(whole) - 65, *rng.integers(len(whole) - 64, size=20)]:
        damaged.append(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
    for contents in damaged:
        Path("other").write_bytes(contents)
        assert "damaged, or belongs to another export" in call("./a.out", "other", status=1)


@needs("gcc", "ld")
@pytest.mark.parametrize("linker", ["", "./ld"])
def test_the_shared_library_needs_only_the_c_library(linker, monkeypatch):
    Path("ld").symlink_to(shutil.which("ld"))
    monkeypatch.setenv("CC", linker)
    b, x = GraphBuilder(), np.linspace(0.5, 9, 37)
    given = b.input("x", x.shape, "float64")
    narrow = [b.cast(b.exp(b.cast(given, dtype=dtype)), dtype="float64") for dtype in ("float16", "bfloat16")]
    model = exported(b.finish([b.log(given), *narrow]), form="shared")
    needed = call("readelf", "-d", "m/libtw_m.so")
    assert "libc.so" in needed and "libgcc" not in needed and "TEXTREL" not in needed
    library, context, outputs = ctypes.CDLL("m/libtw_m.so"), ctypes.c_void_p(), np.zeros((3, 37))
    assert library.tw_m_create(b"m/tw_m.weights", 0, ctypes.byref(context)) == 0
    pointers = [(ctypes.c_void_p * 3)(*(each.ctypes.data for each in arrays)) for arrays in ([x], outputs)]
    assert library.tw_m_run(context, *pointers) == 0
    library.tw_m_destroy(context)
    np.testing.assert_array_equal(outputs, model(x))
    assert not hasattr(library, "tw_parallel_for")


@needs("gcc", "qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_each_x86_cpu_runs_its_best_variant_or_is_refused():
    graph, feeds = network()
    model = exported(graph, target=["cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:x86-64-v2", "cpu:alderlake"])
    call("gcc", "m/example.c", "m/tw_m.o", *LIBRARIES)
    for cpu, level in {"Nehalem": 2, "SandyBridge": 2, "Haswell": 3, "Haswell,-fma": 2, "Haswell,-xsave": 2}.items():
        command = ["qemu-x86_64", "-cpu", cpu, "./a.out"]
        assert f"ran the code for x86-64-v{level}" in call(*command, "m/tw_m.weights")
        assert_right(outputs_of(command, model, feeds), graph, feeds)
    assert "lacks instructions" in call("qemu-x86_64", "-cpu", "core2duo", "./a.out", status=1)


@emulated.needs_emulator
def test_a_float_model_on_emulated_aarch64():
    graph, feeds = network()
    model = exported(graph, target=["cpu", emulated.TARGET], architecture="aarch64")
    call(emulated.COMPILER, "-static", "m/example.c", "m/tw_m.o", *LIBRARIES)
    assert_right(outputs_of([emulated.EMULATOR, "-cpu", "neoverse-n1", "./a.out"], model, feeds), graph, feeds)
    assert "dotprod" in call(emulated.EMULATOR, "-cpu", "cortex-a72", "./a.out", status=1)


@emulated.needs_emulator
@pytest.mark.parametrize("seed", seeds(1, 20))
def test_an_int8_model_on_emulated_aarch64(seed):
    source, feeds = random_network(seed)
    model = exported(source, target=emulated.TARGET)
    call(emulated.COMPILER, "-static", "m/example.c", "m/tw_m.o", *LIBRARIES)
    [found] = outputs_of([emulated.EMULATOR, "./a.out"], model, feeds)
    np.testing.assert_array_equal(found, tw.compile(source, log=False).run(feeds)[0])


def test_the_command_needs_no_compiler_and_makes_a_name_of_any_file(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    tw.compile(network()[0]).save("3d net (é).twm")
    for flags, status in (["--json"], 0), (["--format", "shared"], 1):
        with pytest.raises(SystemExit) as ended:
            main(["export", "3d net (é).twm", "-o", "new/folder", *flags])
        assert (ended.value.code or 0) == status
    out, err = capsys.readouterr()
    assert sorted(json.loads(out)["files"]) == sorted(map(str, Path("new/folder").iterdir()))
    assert "new/folder/tw_3d_net.h" in out and "needs a linker" in err


@needs("gcc")
def test_an_earlier_exports_library_goes_but_no_other():
    exported(network()[0], form="shared")
    export(Path("m.twm"), Path("m"), name="other")
    assert Path("m/libtw_m.so").exists()
    export(Path("m.twm"), Path("m"))
    assert not Path("m/libtw_m.so").exists()
    Path("m/libtw_mine.so").write_text("mine")
    export(Path("m.twm"), Path("m"), name="mine")
    assert Path("m/libtw_mine.so").exists()


def test_a_users_own_file_is_not_overwritten():
    exported(network()[0])
    export(Path("m.twm"), Path("m"))
    Path("m/CMakeLists.txt").write_text("mine")
    with pytest.raises(tw.FileError, match="will not overwrite"):
        export(Path("m.twm"), Path("m"))
    assert Path("m/CMakeLists.txt").read_text() == "mine"


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@needs("gcc")
def test_no_edited_file_is_replaced_or_removed():
    model = exported(square(2), form="shared")
    for name, original in files_in("m").items():
        Path("m", name).write_bytes(original + b"/* mine */\n")
        before = files_in("m")
        with pytest.raises(tw.FileError, match=f"{name}, because it has been edited"):
            export(Path("m.twm"), Path("m"))
        with pytest.raises(tw.FileError, match="has been edited"):
            model.save(Path("m", name))
        assert files_in("m") == before
        Path("m", name).write_bytes(original)
    exported(square(3))


def test_an_export_does_not_replace_its_own_model():
    tw.compile(square(2)).save("tw_m.weights")
    with pytest.raises(tw.FileError, match="will not"):
        export(Path("tw_m.weights"), Path(), name="m")


@pytest.mark.parametrize("edited", [None, "example.c", "tw_a.h", "tw_a.o"])
def test_an_export_from_before_there_were_checksums(edited):
    with tarfile.open(Path(__file__).with_name("release_0.1.tar.xz")) as archive:
        archive.extractall(filter="data")
    if edited:
        Path("a", edited).write_bytes(Path("a", edited).read_bytes() + b"\n")
    with pytest.raises(tw.FileError, match=f"{edited}, because it has been edited") if edited else nullcontext():
        exported(square(3), "a")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("cpu", {"form": "rust"}, "one of c, shared"),
        ("cpu", {"name": "a b"}, "ASCII letters"),
        ("cpu:x86-64-v3", {"architecture": "aarch64"}, "has code for x86_64"),
        (["cpu:x86-64-v3", "cpu:neoverse-n1"], {}, "aarch64 and x86_64; choose one"),
        ("cuda:emulate=true", {}, "emulator"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        exported(network()[0], target=target, **options)
    assert not Path("m").exists()
