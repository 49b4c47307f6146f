"""A program's parameters, buffers and tensor constants, as constants of the graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.problems import blame
from tilewright.frontends.pytorch.table import Complex, check_tensors
from tilewright.relay_like import TensorType, Value
from tilewright.runtime.tensors import from_tensor


class Weights:
    """Each is copied, so that the module may change afterwards. Tied ones become one constant."""

    def __init__(self) -> None:
        self._seen: dict[Any, Value] = {}
        self._held: list[Any] = []  # Tensors are told apart by their addresses, which must not be used again.

    def operand(self, tensor: Any, name: str) -> Value | Complex:
        if not tensor.is_complex():
            return self.constant(tensor, name)
        self._held.append(tensor := tensor.detach().resolve_conj())
        return Complex(self.constant(tensor.real, f"{name}.real"), self.constant(tensor.imag, f"{name}.imag"))

    def constant(self, tensor: Any, name: str) -> Value:
        with blame(f'the weight "{name}"'):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise UnsupportedError(f"it is a {type(tensor).__name__}, and only plain tensors are supported")
            if tensor.is_meta:
                raise ModelError("it is on the meta device, and so has no values")
            check_tensors(tensor)
        if (key := identity(tensor)) not in self._seen:
            array = np.array(from_tensor(tensor), order="C")
            array.flags.writeable = False
            self._seen[key] = Value(name, TensorType(array.shape, array.dtype.name), array)
        return self._seen[key]


def identity(tensor: Any) -> tuple[Any, ...]:
    """Equal for the names of one tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
