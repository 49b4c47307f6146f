import os
from dataclasses import replace

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run on the GPU what the tests give to the CUDA emulator")


@pytest.fixture(autouse=True)
def gpu_for_the_emulator(request, monkeypatch):
    """The driver compiles the PTX of any older architecture, so each test keeps the one that it names."""
    if request.config.getoption("--on-gpu"):
        from tilewright.targets.cuda import CudaTarget

        parse = CudaTarget.parse
        monkeypatch.setattr(CudaTarget, "parse", lambda *arguments: replace(parse(*arguments), emulate=False))


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own log and cache, or another test's."""
    monkeypatch.setenv("TILEWRIGHT_HOME", str(tmp_path_factory.mktemp("home")))
