"""PyTorch tensors as arrays and back, without copies. Whoever passes one has imported torch, so this never does."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_tensor(tensor: Any) -> Array:
    """A view. DLPack would refuse bfloat16, and any tensor that requires a gradient."""
    torch, plain = sys.modules["torch"], tensor.detach().resolve_neg()
    if plain.dtype != torch.bfloat16:
        return np.asarray(plain.numpy())
    return np.asarray(plain.view(torch.int16).numpy()).view(dtypes.to_numpy("bfloat16"))


def to_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind in "biuf" or array.dtype.name != "bfloat16":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def like_inputs(outputs: list[Array], inputs: Sequence[Any]) -> list[Any]:
    """The outputs as tensors if any input is one."""
    return list(map(to_tensor, outputs)) if "torch" in sys.modules and any(map(is_tensor, inputs)) else outputs
