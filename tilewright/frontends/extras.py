"""Asking for a package that is not installed with Tilewright itself."""

import importlib

from tilewright.errors import UnsupportedError
from tilewright.extras import install_command

_MODULES = {"jax": ("jax",), "tensorflow": ("tensorflow", "tf2onnx"), "tflite": ("tflite",), "torch": ("torch",)}


def require_extra(extra: str, reason: str) -> None:
    """Import the extra's packages. `reason` starts the message, as in "m.pt2 is a PyTorch program"."""
    for module in _MODULES[extra]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UnsupportedError(
                f"{reason}, and {module} cannot be imported ({error}). Install it with: {install_command(extra)}"
            ) from None
