"""Tilewright compiles models and tensor expressions to fast native code.

Names are imported on first use, so a program that only loads and runs a model imports none of the compiler.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.errors import (
    ExecutionError,
    ExpressionError,
    FileError,
    InputError,
    LogError,
    ModelError,
    OptionError,
    ScheduleError,
    TargetError,
    TilewrightError,
    UnsupportedError,
)
from tilewright.version import VERSION as __version__

if sys.platform != "linux":
    raise ImportError(f"Tilewright needs Linux, and this is {sys.platform}; run it in a container, a VM or WSL")

if TYPE_CHECKING:
    from tilewright import integrations, relay_like, runtime, te
    from tilewright.driver.compile import compile
    from tilewright.driver.kernel import Kernel, build
    from tilewright.driver.tune import TuneResult, tune
    from tilewright.frontends.onnx import onnx_converter
    from tilewright.frontends.pytorch import torch_converter
    from tilewright.integrations.pretrained import from_pretrained
    from tilewright.integrations.session import InferenceSession
    from tilewright.integrations.torch_library import torch_operator
    from tilewright.quantizer import QuantizeResult, quantize
    from tilewright.runtime import Model, load
    from tilewright.schedule import Schedule, create_schedule, lower
    from tilewright.targets import CpuTarget, Target, intrinsics, register_target
    from tilewright.tools.kernel.trial import try_schedule
    from tilewright.tools.profile.designs import profile

__all__ = [
    "CpuTarget",
    "ExecutionError",
    "ExpressionError",
    "FileError",
    "InferenceSession",
    "InputError",
    "Kernel",
    "LogError",
    "Model",
    "ModelError",
    "OptionError",
    "QuantizeResult",
    "Schedule",
    "ScheduleError",
    "Target",
    "TargetError",
    "TilewrightError",
    "TuneResult",
    "UnsupportedError",
    "__version__",
    "build",
    "compile",
    "create_schedule",
    "from_pretrained",
    "integrations",
    "intrinsics",
    "load",
    "lower",
    "onnx_converter",
    "profile",
    "quantize",
    "register_target",
    "relay_like",
    "runtime",
    "te",
    "torch_converter",
    "torch_operator",
    "try_schedule",
    "tune",
]

_HOMES = {
    "driver.compile": ("compile",),
    "driver.kernel": ("Kernel", "build"),
    "driver.tune": ("TuneResult", "tune"),
    "frontends.onnx": ("onnx_converter",),
    "frontends.pytorch": ("torch_converter",),
    "integrations.pretrained": ("from_pretrained",),
    "integrations.session": ("InferenceSession",),
    "integrations.torch_library": ("torch_operator",),
    "quantizer": ("QuantizeResult", "quantize"),
    "runtime": ("Model", "load"),
    "schedule": ("Schedule", "create_schedule", "lower"),
    "targets": ("CpuTarget", "Target", "intrinsics", "register_target"),
    "tools.kernel.trial": ("try_schedule",),
    "tools.profile.designs": ("profile",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), None)
    globals()[name] = (
        getattr(import_module(f"tilewright.{home}"), name) if home else import_module(f"tilewright.{name}")
    )
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
