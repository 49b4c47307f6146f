"""Calls with tensors on the GPU. Those with PyTorch's are queued on its current stream as its own operators are."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.cuda.dlpack import is_capturing, new_output
from tilewright.runtime.cuda.kernels import ALIGNMENT, ORDINAL
from tilewright.runtime.cuda.segments import GraphSegment
from tilewright.runtime.device import AnyArray, Device, DeviceArray, Placement, Segment, Stop
from tilewright.runtime.program import Program
from tilewright.runtime.tensors import is_tensor


def current_stream() -> int:
    return int(sys.modules["torch"].cuda.current_stream(ORDINAL).cuda_stream)


@contextmanager
def on_stream(segments: Collection[Any], stream: int | None) -> Iterator[None]:
    """It is the caller's turn with these segments of a GPU's."""
    try:
        for segment in segments:
            segment.stream = stream
        yield
    finally:
        for segment in segments:
            segment.stream = None


class GpuCall(Placement):
    """A call in which some of the values are on the GPU. Its outputs stay there."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values, self._made = values, dict[DeviceArray, Any]()
        self.is_pytorchs = any(is_tensor(x) and x.is_cuda for x in values)

    def new(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device | None) -> AnyArray:
        assert device is not None, "only a device can have taken the inputs"
        value = new_output(shape, dtype, device, self._values)
        array = value if isinstance(value, DeviceArray) else device.borrow(value, "an output", dtype.name, written=True)
        assert array is not None
        self._made[array] = value
        return array

    def running(self, program: Program, segments: Collection[Segment]) -> AbstractContextManager[None]:
        if program.sizing and is_capturing():
            raise UnsupportedError("a CUDA graph can capture no model with dynamic shapes, control flow or state")
        return on_stream(segments, current_stream() if self.is_pytorchs else None)

    def results(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._made[array] for array in arrays]


class TensorCalls:
    """Of a program with fixed shapes, whose one segment has run before, and so has its memory."""

    def __init__(self, program: Program, segment: GraphSegment) -> None:
        torch = self._torch = sys.modules["torch"]
        self._inputs, self._outputs = (
            [(port.shape, getattr(torch, port.dtype, None)) for port in ports]
            for ports in (program.inputs, program.outputs)
        )
        self._segment, self._device = segment, torch.device("cuda", ORDINAL)

    def queue(self, values: Sequence[Any]) -> list[Any] | Stop | None:
        """The outputs, or the check that failed. None unless the values are all such tensors, and fit."""
        torch, tensors = self._torch, []
        for x, (shape, dtype) in zip(values, self._inputs):
            if not (isinstance(x, torch.Tensor) and x.device == self._device and x.shape == shape and x.dtype == dtype):
                return None
            # PyTorch frees a copy in the order of the stream, so it outlasts the launch.
            x = x.resolve_neg().contiguous()
            tensors.append(x.clone() if x.data_ptr() % ALIGNMENT else x)
        outputs = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._outputs]
        addresses = [x.data_ptr() for x in (*tensors, *outputs)]
        if not all(addresses):  # An empty tensor has none.
            return None
        with on_stream([self._segment], current_stream()):
            return self._segment.relaunch(addresses) or outputs
