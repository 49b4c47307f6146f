"""The CUDA driver's functions, with their statuses as exceptions. `cuda-bindings` is imported on first use."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.errors import ExecutionError, TargetError
from tilewright.extras import install_command
from tilewright.runtime.cuda.kernels import ORDINAL

_WITHOUT_A_GPU = (
    'To compile without a GPU, name its architecture: "cuda:sm_90". To run without one: "cuda:sm_90,emulate=true".'
)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    architecture: int  # 80 for sm_80.
    multiprocessors: int
    shared_bytes_per_block: int  # For a kernel that opts in.
    shared_bytes_per_multiprocessor: int


def describe_device() -> DeviceInfo:
    """This creates no context, and so takes none of the GPU's memory."""
    return load_driver().info


@cache
def load_driver() -> Driver:
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise TargetError(
            f"using a GPU needs the cuda-bindings package: {install_command('cuda')}\n  {_WITHOUT_A_GPU}"
        ) from None
    return Driver(bindings)


class Refusal(ExecutionError):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} failed with {status}")
        self.status = status


class Driver:
    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings
        try:
            self.call("cuInit", 0)
            self.handle = self.call("cuDeviceGet", ORDINAL)
        except Refusal as error:
            absent = error.status in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE")
            what = "there is no CUDA device" if absent else "the NVIDIA driver does not start"
            raise TargetError(f"{what}: {error}.\n  {_WITHOUT_A_GPU}") from None
        self.version = int(self.call("cuDriverGetVersion"))  # 12030 for CUDA 12.3.
        self.info = DeviceInfo(
            self.call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode(errors="replace"),
            10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR"),
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        )

    def call(self, function: str, *arguments: Any) -> Any:
        """Every call goes through here. The bindings return a status, and then what C would pass back by pointer."""
        try:
            status, *results = getattr(self.bindings, function)(*arguments)
        except RuntimeError as error:  # The bindings found no library, or not this function in it.
            raise TargetError(
                f"there is no NVIDIA driver, or it is too old for cuda-bindings: {error}\n  {_WITHOUT_A_GPU}"
            ) from None
        if status != self.bindings.CUresult.CUDA_SUCCESS:
            raise Refusal(function, status.name)
        return results[0] if results else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.handle))
