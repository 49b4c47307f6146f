"""Calls with PyTorch's GPU tensors, which are queued on its current stream as its own operators are."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from tilewright.runtime.cuda.device import GraphSegment
from tilewright.runtime.cuda.kernels import ALIGNMENT, ORDINAL
from tilewright.runtime.device import Stop
from tilewright.runtime.program import Program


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
        return self._segment.queue(addresses, torch.cuda.current_stream(self._device).cuda_stream) or outputs
