"""The packages that only some uses need, and the command that installs them."""

import importlib
import shlex
import sys

from tilewright.errors import UnsupportedError

# By the extra's name in pyproject.toml.
REQUIREMENTS = {
    "blas": ("scipy-openblas32>=0.3.27",),
    "cluster": ("distributed>=2025.1",),
    "cuda": ("cuda-bindings>=12.8",),
    "jax": ("jax>=0.10", "flatbuffers"),
    "tensorflow": ("tf2onnx>=1.17", "tensorflow>=2.20"),
    "tflite": ("tflite>=2.18",),
    "torch": ("torch>=2.13",),
    "transformers": ("transformers>=5.17", "torch>=2.13"),
}
_MODULES = {
    "jax": ("jax",),
    "tensorflow": ("tensorflow", "tf2onnx"),
    "tflite": ("tflite",),
    "torch": ("torch",),
    "transformers": ("torch", "transformers"),
}


def pip_command(*requirements: str) -> str:
    """It names this interpreter, whose environment may not be the active one."""
    return shlex.join([sys.executable or "python", "-m", "pip", "install", *requirements])


def install_command(extra: str) -> str:
    """It names the extra's packages, since `tilewright[extra]` could make pip ask an index that does not hold ours."""
    return pip_command(*REQUIREMENTS[extra])


def require_extra(extra: str, reason: str) -> None:
    """Import the extra's packages. `reason` starts the message, as in "m.pt2 is a PyTorch program"."""
    for module in _MODULES[extra]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UnsupportedError(
                f"{reason}, and {module} cannot be imported ({error}). Install it with: {install_command(extra)}"
            ) from None
