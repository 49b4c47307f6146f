"""The launcher's use of the driver, and its errors."""

import gc
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.cuda.programs import scale, tiled_product, two_layers
from tests.runtime.cuda.stand_in import HAS_DRIVER, NAME
from tests.small_models import X, Y, compiler_modules, dense, run_python
from tilewright.runtime.cuda.bindings import DeviceInfo, describe_device
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.device import DeviceFault, Memory
from tilewright.tools.profile.kernels import profile


def test_a_device_is_described_without_a_context(stand_in):
    assert describe_device() == DeviceInfo(NAME, 80, 108, 163 << 10, 164 << 10)
    assert "cuDevicePrimaryCtxRetain" not in stand_in.calls


def test_without_the_bindings_the_error_names_the_extra(monkeypatch, fresh_driver):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(tw.TargetError, match=r"pip install 'cuda-bindings>="):
        tw.compile(dense(), "cuda")


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
def test_without_a_driver_a_model_is_built_and_saved_but_does_not_run(fresh_driver, tmp_path):
    with pytest.raises(tw.TargetError, match="there is no NVIDIA driver"):
        tw.compile(dense(), "cuda")
    tw.compile(dense(), "cuda:sm_80").save(tmp_path / "m.twm")
    assert b".entry" in (tmp_path / "m.twm").read_bytes()
    with pytest.raises(tw.TargetError, match="there is no NVIDIA driver"):
        tw.load(tmp_path / "m.twm")(X)


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuInit", "CUDA_ERROR_NO_DEVICE", "there is no CUDA device"),
        ("cuInit", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "the NVIDIA driver does not start"),
        ("cuDevicePrimaryCtxRetain", "CUDA_ERROR_DEVICE_UNAVAILABLE", "reserved by another process"),
        ("cuModuleLoadDataEx", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "a newer driver"),
    ],
)
def test_a_machine_that_cannot_run_the_code_says_why(stand_in, function, status, message):
    stand_in.refusals[function] = status
    with pytest.raises(tw.TargetError, match=message) as caught:
        tw.compile(dense(), "cuda")(X)
    assert status in str(caught.value)


def test_every_status_is_checked_and_the_model_recovers(stand_in):
    def use(model):
        np.testing.assert_array_equal(model(X), Y)
        profile(model, {"x": X}, 0, runs=1)

    describe_device()
    stand_in.calls.clear()
    use(tw.compile(dense(), "cuda"))
    tidying = (
        "Destroy",
        "Unload",
        "Free",
        "FreeAsync",
        "CaptureMode",
        "PopCurrent",
        "CtxSynchronize",
        "Retain",
        "StreamCreate",
    )
    functions = {name for name in stand_in.calls if not name.endswith(tidying)}
    assert len(functions) > 12
    for function in sorted(functions):
        model, stand_in.refusals = tw.compile(dense(), "cuda"), {function: "CUDA_ERROR_UNKNOWN"}
        with pytest.raises(tw.ExecutionError, match=f"{function} failed with CUDA_ERROR_UNKNOWN"):
            use(model)
        stand_in.refusals = {}
        use(model)


def test_ptx_for_a_newer_architecture_is_refused(stand_in):
    with pytest.raises(tw.TargetError, match=f"for sm_90, which is newer than the {NAME} \\(sm_80\\)"):
        tw.compile(dense(), "cuda:sm_90")(X)


def test_more_shared_memory_than_the_device_has_is_refused(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules[type(stand_in).__module__].ATTRIBUTES, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 50_000)
    arrays = [np.zeros(shape, "float32") for shape in ((8, 1920), (1920, 8), (8, 8))]
    with pytest.raises(tw.TargetError, match=r"needs 61,440 bytes of shared memory.* has 50,000"):
        tw.build(*tiled_product(8, 1920), "cuda:sm_80")(*arrays)


def test_a_failed_jit_shows_its_log(stand_in):
    stand_in.jit_error = b"ptxas application ptx input, line 7; error"
    with pytest.raises(tw.TargetError, match=r"CUDA_ERROR_INVALID_PTX\)\nptxas application ptx input, line 7; error$"):
        tw.compile(dense(), "cuda")(X)


def test_too_little_memory_says_so_and_is_not_fatal(stand_in):
    kernel, (x, y) = tw.build(*scale(4096), "cuda"), np.ones((2, 4096), "float32")
    stand_in.capacity = 20_000
    with pytest.raises(tw.ExecutionError, match=f"^out of memory on the {NAME} for 16,384 more bytes"):
        kernel(x, y)
    stand_in.capacity = 40_000
    kernel(x, y)
    assert (y == 2).all()


def test_a_fault_says_that_the_process_is_lost_to_the_gpu(stand_in):
    stand_in.fault_next = True
    for _ in range(2):
        with pytest.raises(DeviceFault, match="CUDA_ERROR_ILLEGAL_ADDRESS; this process cannot use it again"):
            tw.compile(dense(), "cuda")(X)


def test_a_later_call_only_copies_and_replays(stand_in):
    graph, x, _ = two_layers()
    model = tw.compile(graph, "cuda")
    model(x)
    stand_in.calls.clear()
    stand_in.uploaded.clear()
    model(x)
    work = [name for name in stand_in.calls if not name.startswith(("cuCtx", "cuStream"))]
    assert work == ["cuMemcpyAsync", "cuGraphLaunch", "cuMemcpyAsync", "cuMemcpyAsync"]
    assert stand_in.uploaded == [x.nbytes]


def test_another_library_keeps_its_context(stand_in):
    stand_in.stack.append(0xF00)
    np.testing.assert_array_equal(tw.compile(dense(), "cuda")(X), Y)
    assert stand_in.stack.pop() == 0xF00


def test_everything_is_freed_with_the_model(stand_in):
    model = tw.compile(dense(), "cuda")
    profile(model, {"x": X}, 0, runs=1)
    assert {"CUmodule", "CUgraph", "CUgraphExec", "CUevent"} < set(stand_in.alive())
    del model
    gc.collect()
    assert set(stand_in.alive()) == {"CUmodule", "CUfunction"}, "to unload code waits for the GPU, as no finalizer may"
    Memory(open_gpu(), 1)
    assert stand_in.alive() == []


def test_loading_imports_neither_the_compiler_nor_the_bindings(tmp_path):
    tw.compile(dense(), "cuda:sm_80").save(tmp_path / "m.twm")
    printed = run_python("import sys, tilewright as tw; tw.load(sys.argv[1]); print(*sys.modules)", tmp_path / "m.twm")
    assert compiler_modules(printed) == [] and "cuda.bindings" not in printed.split()
