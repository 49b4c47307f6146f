"""What NVIDIA's assembler makes of the PTX in a `.twm` file. None of this needs a GPU."""

import pytest

import tilewright as tw
from benchmarks.models import CASES
from tests.targets.cuda.assembled import assemble, needs_ptxas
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
def test_our_own_functions_need_no_stack():
    b = GraphBuilder()
    x, y = (b.input(name, (1000,), "float64") for name in "xy")
    assert_all_in_registers(ptx_of(b.finish(b.sin(b.pow(b.erf(x), b.tanh(y)))), 80), 80)


@needs_ptxas
@pytest.mark.full
@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_real_models_stay_in_registers(name, architecture):
    case = CASES[name]
    assert_all_in_registers(ptx_of(case.path(), architecture, shapes=case.shapes()), architecture)
