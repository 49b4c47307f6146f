"""`tilewright kernel`: the program runs, says what the kernel computes, and goes back in unchanged."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.models import CASES
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.importing import first_import
from tilewright.relay_like import GraphBuilder, save_text
from tilewright.tools.kernel.program import kernel_program

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def kernels_of(path, options):
    compiler, source = options.compiler(Dump()), options.open(path)
    imported, _ = first_import(source, source.with_shapes(options.shapes), compiler.target)
    choices = compiler.choose(*compiler.kernels(source, imported, whole=True))[1]
    return {choice.kernel.task.name: choice.kernel for choice in choices.values()}


def round_trip(path, folder, *, run=True, **given):
    """Returns each kernel's program."""
    options = CompileOptions(log=False, threads=2, **given)
    before, programs, files = kernels_of(path, options), {}, []
    for number, (name, kernel) in enumerate(before.items()):
        programs[name] = kernel_program(kernel, path, options)
        files.append(folder / f"k{number}.py")
        files[-1].write_text(programs[name], "ascii")
        if run:
            trial = runpy.run_path(files[-1], run_name="__main__")["trial"]
            assert trial.seconds > 0 and trial.default_seconds > 0
    after = kernels_of(path, replace(options, schedules=files))
    assert all(kernel.task.own_rule for kernel in after.values())
    assert {name: str(x.function) for name, x in after.items()} == {name: str(x.function) for name, x in before.items()}
    return programs


def saved(graph, folder):
    save_text(graph, folder / "m.twir")
    return folder / "m.twir"


def small_network():
    b = GraphBuilder()
    x = b.relu(b.conv(b.input("x", (1, 8, 6, 6)), floats(16, 8, 3, 3), pads=((1, 1), (1, 1))))
    rows = b.softmax(b.matmul(b.reshape(x, shape=(16, 36)), floats(36, 20)), axis=-1)
    return b.finish([b.det(b.slice(rows, starts=(0, 0), sizes=(3, 3))), rows])


def test_every_kernel_of_a_small_network(tmp_path):
    programs = round_trip(saved(small_network(), tmp_path), tmp_path)
    assert any("constant=True" in text and ".vectorize(" in text for text in programs.values())
    assert any("taken from the model" in text for text in programs.values())


def test_the_expression_computes_what_the_model_does(tmp_path):
    b = GraphBuilder()
    x, rows = b.input("x", (5, 7)), b.input("rows", (3,), "int32")
    picked = b.pad(b.gather(x, rows, axis=0), pads=((1, 0), (0, 2)))
    graph = b.finish([b.where(b.less(picked, -0.1), b.neg(picked), b.sub(1.5, b.sub(picked, b.exp(picked))))])
    arrays = {(5, 7): floats(5, 7), (3,): np.int32([0, -1, 2])}
    picked = np.pad(arrays[5, 7][arrays[3,]], ((1, 0), (0, 2)))
    for text in round_trip(saved(graph, tmp_path), tmp_path, run=False).values():
        exec(text, names := {"__name__": "kernel"})
        found = [each for each in names.values() if isinstance(each, tw.te.Tensor)]
        inputs = [each for each in found if not each.op.input_tensors]
        result = tw.compile([*inputs, found[-1]], log=False)(*[arrays[each.shape] for each in inputs])
        arrays[result.shape] = result
    np.testing.assert_allclose(result, np.where(picked < -0.1, -picked, 1.5 - (picked - np.exp(picked))), 1e-5, 1e-6)


def test_shape_buckets_and_names_that_are_code(tmp_path):
    b = GraphBuilder()
    x = b.input("x", ('n"); raise SystemExit #\n', 16))
    programs = round_trip(saved(b.finish([b.matmul(x, floats(16, 8))]), tmp_path), tmp_path)
    assert len(programs) > 1 and all(name.startswith("matmul_Nx8@") for name in programs)


def test_cuda(tmp_path):
    b = GraphBuilder()
    y = b.matmul(b.input("x", (32, 32), "float16"), floats(32, 16).astype("float16"))
    [text] = round_trip(saved(b.finish([y]), tmp_path), tmp_path, run=False, target="cuda:sm_80").values()
    assert "tw.intrinsics.mma(" in text and '"threadIdx.x"' in text


def test_the_npu(tmp_path):
    b = GraphBuilder()
    weights = b.dequantize(RNG.integers(-9, 9, (32, 16), np.int8), np.float32(0.1), np.int8(0))
    product = b.matmul(b.dequantize(b.input("x", (8, 32), "int8"), np.float32(0.1), np.int8(0)), weights)
    graph = b.finish([b.quantize(product, np.float32(0.5), np.int8(0))])
    programs = round_trip(saved(graph, tmp_path), tmp_path, target="npu")
    assert any("tw.intrinsics.array_matmul(" in text for text in programs.values())


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_every_kernel_of_a_real_model(name, tmp_path):
    programs = round_trip(CASES[name].path(), tmp_path, shapes=CASES[name].shapes())
    assert [kernel for kernel, text in programs.items() if "te.compute(" not in text] == []
