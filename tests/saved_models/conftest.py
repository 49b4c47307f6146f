"""These tests need TensorFlow, so `make test-tensorflow` runs them in an environment of their own."""

import importlib

import pytest

from tests.cli.conftest import command, folder  # noqa: F401
from tilewright.frontends.tensorflow import model


@pytest.fixture
def in_process(monkeypatch):
    """A child process takes seconds to import TensorFlow, and this one has it already."""

    def call(module, function, *arguments):
        return getattr(importlib.import_module(f"tilewright.frontends.tensorflow.{module}"), function)(*arguments)

    monkeypatch.setattr(model, "call_in_child", call)
