import importlib

import pytest

from tests.autotune.jobs import FakeDevices


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture
def fake(monkeypatch):
    """A function that makes later jobs measure on new `FakeDevices`, and returns those."""

    def install(*arguments, **options):
        devices = FakeDevices(*arguments, **options)
        monkeypatch.setattr(importlib.import_module("tilewright.driver.tune"), "LocalDevices", lambda: devices)
        return devices

    return install
