import gc

import pytest

from tilewright.errors import TargetError
from tilewright.runtime.cuda import driver


def forget_the_driver():
    driver.open_gpu.cache_clear()
    driver._driver.cache_clear()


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
        return driver.describe_device()
    except TargetError as error:
        pytest.skip(str(error).splitlines()[0])


@pytest.fixture(params=["emulator", "stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """One test runs on the emulator, through the launcher on the stand-in driver, and on a GPU if there is one."""
    if request.param == "emulator":
        return "cuda:sm_80,emulate=true"
    request.getfixturevalue(request.param)
    return "cuda"
