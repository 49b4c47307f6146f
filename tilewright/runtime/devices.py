"""The devices, by the names that steps give them."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.runtime.device import Device


def open_device(name: str, kernels: Iterable[bytes] = (), threads: int = 1) -> Device | None:
    """For running these kernels. The CPU needs no opening. `threads` is for a device that is emulated."""
    if name == "npu":
        from tilewright.runtime.npu_device import SimulatedNpu

        return SimulatedNpu()
    if name == "cuda":
        from tilewright.runtime.cuda import driver, emulator
        from tilewright.runtime.cuda.kernels import GpuKernel

        is_emulated = any(GpuKernel.from_bytes(code).emulated for code in kernels)
        return emulator.Emulator(threads) if is_emulated else driver.open_gpu()
    return None
