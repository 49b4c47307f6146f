import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.cuda.tensors import Tensor
from tilewright.errors import TargetError
from tilewright.runtime.cuda import bindings, driver


def forget_the_driver():
    driver.open_gpu.cache_clear()
    bindings.load_driver.cache_clear()


@pytest.fixture
def fresh_driver():
    forget_the_driver()
    yield
    forget_the_driver()


@pytest.fixture
def stand_in(monkeypatch, fresh_driver):
    from tests.runtime.cuda.stand_in import install

    installed = install(monkeypatch.setitem, monkeypatch.setattr)
    yield installed
    gc.collect(1)
    assert installed.misuses == []
    assert installed.stack == []


@pytest.fixture
def gpu():
    try:
        return bindings.describe_device()
    except TargetError as error:
        pytest.skip(str(error).splitlines()[0])


@pytest.fixture(params=["emulator", "stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """One test runs on the emulator, through the launcher on the stand-in driver, and on a GPU if there is one."""
    if request.param == "emulator":
        return "cuda:sm_80,emulate=true"
    request.getfixturevalue(request.param)
    return "cuda"


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch is built without CUDA")
    return torch


@pytest.fixture
def fake_torch(stand_in, monkeypatch):
    """It has two streams. `current` is the one in use."""
    streams = [int(stand_in.cuStreamCreate(1)) for _ in range(2)]
    torch = SimpleNamespace(
        Tensor=Tensor, float32="float32", int64="int64", bfloat16=None, streams=streams, current=streams[0]
    )
    torch.device = lambda *_: Tensor.device
    torch.empty = lambda shape, dtype, device: Tensor(stand_in, np.zeros(shape, dtype))
    torch.cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=torch.current))
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch
