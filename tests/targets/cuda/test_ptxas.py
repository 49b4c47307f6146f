"""What NVIDIA's assembler makes of the PTX in a `.twm` file. None of this needs a GPU."""

import pytest

import tilewright as tw
from benchmarks.models import CASES
from tests.targets.cuda.assembled import assemble, needs_ptxas
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.cuda.kernels import GpuKernel


def ptx_of(source, architecture, **options):
    program = tw.compile(source, f"cuda:sm_{architecture}", log=False, **options)._first.program
    return {symbol: GpuKernel.from_bytes(code).code.decode() for symbol, code in program.kernels.items()}


def assert_all_in_registers(kernels, architecture):
    usage = {symbol: assemble(text, architecture) for symbol, text in kernels.items()}
    print(f"{len(usage)} kernels, at most {max(each.registers for each in usage.values())} registers")
    assert all(each.registers for each in usage.values())
    assert not {symbol: each for symbol, each in usage.items() if each.stack_bytes or each.spilled_bytes}


def matmul(dtype):
    b = GraphBuilder()
    x, y = (b.input(name, (4096, 4096), dtype) for name in "xy")
    return b.finish(b.byte_matmul(x, y) if dtype == "int8" else b.matmul(x, y))


@pytest.mark.parametrize("architecture", [75, 90])
def test_a_float16_matmul_uses_the_tensor_cores(architecture):
    [text] = ptx_of(matmul("float16"), architecture).values()
    assert "mma.sync" in text and "ldmatrix" in text
    assert ("cp.async" in text) == (architecture >= 80)


@needs_ptxas
@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [
        pytest.param(*case, marks=() if case in [("float32", 90), ("float16", 75)] else pytest.mark.full)
        for case in [(d, a) for d in ("float32", "float16", "bfloat16", "int8", "float64") for a in (75, 80, 90)]
    ],
)
def test_a_large_matmul_stays_in_registers(dtype, architecture):
    assert_all_in_registers(ptx_of(matmul(dtype), architecture), architecture)


@needs_ptxas
def test_the_report_of_a_failed_check_needs_no_stack():
    b = GraphBuilder()
    [text] = (kernels := ptx_of(b.finish(b.gather(b.input("x", (9, 64)), b.input("at", (5,), "int64"))), 75)).values()
    assert "cas.b64" in text
    assert_all_in_registers(kernels, 75)


@needs_ptxas
def test_our_own_functions_need_no_stack():
    b = GraphBuilder()
    x, y = (b.input(name, (1000,), "float64") for name in "xy")
    assert_all_in_registers(ptx_of(b.finish(b.sin(b.pow(b.erf(x), b.tanh(y)))), 80), 80)


@needs_ptxas
@pytest.mark.full
def test_long_attention_stays_in_registers():
    """Both factors of its first product have their steps last, so that the largest tile has no vectors."""
    b = GraphBuilder()
    q, k, v = (b.input(name, (32, 16384, 64)) for name in "qkv")
    graph = b.finish(b.matmul(b.softmax(b.matmul(q, b.transpose(k, perm=(0, 2, 1)))), v))
    assert_all_in_registers(ptx_of(graph, 80), 80)


def kernel_of_many_tensors(count, architecture):
    tensors = [te.placeholder((1,), name=f"x{n}") for n in range(count - 1)]
    result = te.compute((1,), lambda i: tensors[0][i] + tensors[-1][i])
    return tw.build(tw.create_schedule(result.op), [*tensors, result], f"cuda:sm_{architecture}")


@needs_ptxas
@pytest.mark.parametrize(
    ("count", "version"), [(510, "7.8"), (511, "8.1"), pytest.param(4093, "8.1", marks=pytest.mark.full)]
)
def test_only_a_kernel_of_many_tensors_needs_a_newer_driver(count, version):
    text = kernel_of_many_tensors(count, 75).assembly
    assert f".version {version}" in text
    assemble(text, 75)


@pytest.mark.full
def test_too_many_tensors_are_refused():
    with pytest.raises(tw.UnsupportedError, match="4,094 tensors, and the limit on a GPU is 4,093"):
        kernel_of_many_tensors(4094, 90)


@needs_ptxas
@pytest.mark.full
@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_real_models_stay_in_registers(name, architecture):
    case = CASES[name]
    assert_all_in_registers(ptx_of(case.path(), architecture, shapes=case.shapes()), architecture)
