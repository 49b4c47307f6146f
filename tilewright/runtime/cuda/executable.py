"""A program that is loaded on a GPU, or on the emulator, and ready to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError
from tilewright.runtime.arrays import to_array, to_native
from tilewright.runtime.cuda.device import Memory
from tilewright.runtime.cuda.dlpack import DeviceArray, borrow, is_on_gpu
from tilewright.runtime.cuda.launcher import AnyArray, Launcher
from tilewright.runtime.program import Program
from tilewright.runtime.tensors import empty_like_on_gpu, is_tensor
from tilewright.runtime.vm.executable import Linked


class GpuExecutable(Linked):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self._launcher = Launcher(
            program.steps,
            program.kernels,
            threads=threads,
            scratch_bytes=program.scratch_bytes,
            arena_bytes=program.arena_bytes,
            weights=program.weights,
        )
        self.device = self._launcher.device
        self._read = range(len(program.inputs))
        self._written = range(len(program.inputs), len(program.inputs) + len(program.outputs))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._new_outputs()
        self._run([*inputs, *outputs])
        return outputs

    def run_on_device(self, values: Sequence[Any]) -> list[Any]:
        """Some of the values are on the GPU, and the outputs stay there: as PyTorch's tensors if such an input is."""
        ports: list[AnyArray] = []
        for port, value, (shape, _) in zip(self.program.inputs, values, self._inputs):
            name = f"input {port.name!r}"
            if is_on_gpu(value):
                ports.append(borrow(value, name, port.dtype, self.device))
            else:
                ports.append(to_native(to_array(value, name, port.dtype)))
            if ports[-1].shape != shape:
                raise InputError(f"{name} has shape {ports[-1].shape}, but the model takes {port}")
        like = next((value for value in values if is_tensor(value) and is_on_gpu(value)), None)
        if like is None:
            outputs: list[Any] = [self._new_device_array(shape, dtype) for shape, dtype in self._outputs]
            ports += outputs
        else:
            # PyTorch's allocator is far quicker than the driver's. It hands out memory in the order of its stream.
            outputs = [empty_like_on_gpu(like, shape, dtype.name) for shape, dtype in self._outputs]
            for port, tensor in zip(self.program.outputs, outputs):
                ports.append(borrow(tensor, f"output {port.name!r}", port.dtype, self.device, written=True))
        self._run(ports)
        return outputs

    def time(self, inputs: Sequence[Array]) -> float:
        """The seconds of one inference on the device, without the copies to it and back."""
        return self._launcher.time([*inputs, *self._new_outputs()], self._read)

    def time_steps(self, inputs: Sequence[Array]) -> Array:
        ports = [*inputs, *self._new_outputs()]
        # A run that stops early must not pass for a quick one.
        self._run(ports, written=())
        return self._launcher.time_steps(ports, self._read)

    def _run(self, ports: Sequence[AnyArray], written: Sequence[int] | None = None) -> None:
        if (failed := self._launcher.run(ports, self._read, self._written if written is None else written)) is not None:
            position, stray = failed
            inputs = [self._on_host(port) for port in ports[: len(self._inputs)]]
            raise ExecutionError(self._explain(self.program.steps[position], stray, inputs))

    def _on_host(self, port: AnyArray) -> Array:
        if not isinstance(port, DeviceArray):
            return port
        array = np.empty(port.shape, port.dtype)
        if array.nbytes:
            self.device.download(array, port.address)
        return array

    def _new_device_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        memory = Memory(self.device, math.prod(shape) * dtype.itemsize)
        return DeviceArray(memory.address, shape, dtype, self.device, memory)
