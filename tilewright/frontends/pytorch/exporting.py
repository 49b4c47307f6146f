"""From a module and examples of its inputs to an exported program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilewright.errors import ModelError, OptionError, TilewrightError
from tilewright.runtime.tensors import to_tensor

MAX_CAUSE_LINES = 12


def export_module(module: Any, example_inputs: Any, example_kwargs: Any, name: str) -> Any:
    args, kwargs = pytree.tree_map(_own_copy, _as_call(example_inputs, example_kwargs))
    with torch_failures(f"{name}: torch.export cannot trace it"):
        return torch.export.export(module, args, kwargs, strict=False)


@contextmanager
def torch_failures(what: str) -> Iterator[None]:
    """Tracing runs the user's code and much of PyTorch's, so it can raise anything."""
    try:
        yield
    except TilewrightError:
        raise
    except Exception as error:
        lines = [line for line in f"{type(error).__name__}: {error}".splitlines() if line.strip()]
        raise ModelError("\n  ".join([f"{what}:", *lines[:MAX_CAUSE_LINES]])) from error


def _as_call(inputs: Any, keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None and keywords is None:
        raise OptionError("a torch.nn.Module is traced on examples: tw.compile(module, example_inputs=(x,))")
    if isinstance(inputs, Mapping):
        if keywords is not None:
            raise OptionError("a dict as example_inputs holds the keywords; to pass it by position, put it in a tuple")
        inputs, keywords = (), inputs
    if isinstance(inputs, torch.Tensor | np.ndarray):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list | None):
        raise OptionError(f"example_inputs is a tuple, a tensor or a dict of keywords, not a {type(inputs).__name__}")
    if not isinstance(keywords, Mapping | None) or not all(isinstance(name, str) for name in keywords or ()):
        raise OptionError("example keyword inputs are a dict from the names of forward's parameters to values")
    return tuple(inputs or ()), dict(keywords or {})


def _own_copy(example: Any) -> Any:
    """Given one tensor as two inputs, torch.export would read both from the same one for good."""
    if isinstance(example, np.ndarray):
        return to_tensor(np.array(example, order="C"))
    if isinstance(example, torch.Tensor):
        dense = example.layout == torch.strided and not example.is_nested
        return example.detach().clone(memory_format=torch.contiguous_format) if dense else example
    return example
