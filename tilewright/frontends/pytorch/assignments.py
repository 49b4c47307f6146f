"""What a module's `forward` assigns to its own attributes, as in `self.total = self.total + x`.

`torch.export` forgets an assignment to a submodule's buffer, or of a Python number, without a word. One to the module's
own buffer it turns into a write that also changes the old value, should that be returned.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError


@contextmanager
def assignments_as_writes(root: Any) -> Iterator[None]:
    """While `root` is traced, a buffer that it assigns to is written in place as the call ends."""
    before: dict[tuple[str, str], Any] = {}

    def start(module: Any, inputs: Any) -> None:
        if module is root:
            before.update(_held(root))

    def end(module: Any, inputs: Any, results: Any) -> Any:
        return _written_back(root, before, results) if module is root else None

    with register_module_forward_pre_hook(start), register_module_forward_hook(end):
        yield


def _held(root: Any) -> dict[tuple[str, str], Any]:
    """The buffers and the numbers, by their module's path and their own name."""
    return {
        (path, name): value
        for path, module in root.named_modules()
        for name, value in (*vars(module).items(), *module._buffers.items())
        if type(value) in (int, float) or (name in module._buffers and value is not None)
    }


def _written_back(root: Any, before: dict[tuple[str, str], Any], results: Any) -> Any:
    assigned = {}
    for (path, name), old in before.items():
        new = getattr(root.get_submodule(path), name, old)
        label = f"{path}.{name}".lstrip(".")
        if not isinstance(old, torch.Tensor):
            if type(new) not in (int, float) or new != old:
                warnings.warn(
                    f'{type(root).__name__} changes the number "{label}", but each call of the compiled model starts '
                    f"from {old}. To carry it from call to call, make it a buffer.",
                    stacklevel=2,
                )
        elif new is not old:
            if not _is_like(old, new):
                raise UnsupportedError(
                    f'{type(root).__name__} gives its buffer "{label}" another shape or dtype, as state may not.\n'
                    "  Give a cache its full length and write into it. If this happens once, call the module first."
                )
            assigned[path, name] = new.detach().clone()
    if not assigned:
        return results
    results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
    for (path, name), new in assigned.items():
        setattr(root.get_submodule(path), name, before[path, name].copy_(new))
    return results


def _is_like(old: Any, new: Any) -> bool:
    is_fixed = isinstance(new, torch.Tensor) and all(isinstance(size, int) for size in new.shape)
    return is_fixed and (old.shape, old.dtype) == (new.shape, new.dtype)
