"""Giving results the strides and the shared memory that they have in eager PyTorch.

Compiled code returns new, contiguous arrays. The code after a graph may call `view`, which only some strides allow, or
write through one result and read through another, or through an input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.driver.torch_graphs import bind_inputs
from tilewright.errors import UnsupportedError
from tilewright.integrations.dynamo.sizes import Size, Values, formula, is_known


def with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """The same values, copied only if they lie otherwise."""
    if (own := tensor.stride()) == strides:
        return tensor
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(tensor.shape, own, strides)):
        return tensor.as_strided(tensor.shape, strides)
    return _filled(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device), tensor)


def run_of_memory(tensor: Any) -> tuple[int, int]:
    """Its first address, and the number of bytes up to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


def check_own_memory(arguments: Sequence[Any], written: Sequence[int]) -> None:
    """An input gets its new value at the end, which is too late for whatever else lies in its memory."""
    blocks = {n: x.untyped_storage() for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    spans = {n: (block.data_ptr(), block.nbytes()) for n, block in blocks.items()}
    for position in written:
        x, reach = arguments[position], 0
        for stride, size in sorted(zip(x.stride(), x.shape)):
            if size > 1 and stride <= reach:
                raise UnsupportedError("it changes an input in place whose elements may share memory")
            reach += (size - 1) * stride
        start, length = own = run_of_memory(x)
        near = [n for n, (first, count) in spans.items() if first < start + length and start < first + count]
        if any(n != position and _overlap(own, run_of_memory(arguments[n])) for n in near):
            raise UnsupportedError("it changes an input in place that may share memory with another, or with a weight")


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return max(a[0], b[0]) < min(sum(a), sum(b))


@dataclass(frozen=True)
class _Layout:
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    input: int | None  # The argument whose memory it lies in.
    shared: tuple[int, Size] | None  # Or else the memory that it shares with other results: a name, and its elements.


class OutputLayouts:
    def __init__(self, exported: Any, positions: Sequence[int]) -> None:
        """The program must be as it was traced, since decomposing it changes strides and removes views."""
        bound = bind_inputs(exported, positions)
        inputs = {_memory(x.meta["val"]): (n, x.meta["val"]) for x, n in bound.items() if isinstance(n, int)}
        results = [node.meta["val"] for node in exported.graph.output_node().args[0]]
        counts, first = Counter(map(_memory, results)), {_memory(x): x for x in results}

        def layout(x: Any) -> _Layout | None:
            position, base = inputs.get(memory := _memory(x), (None, first[memory]))
            is_shared = position is not None or counts[memory] > 1
            is_plain = is_known(x) and not x.is_conj() and not x.is_neg()
            if is_shared and not (is_plain and x.dtype == base.dtype and is_known(x.untyped_storage().nbytes())):
                raise UnsupportedError("it returns a view that changes the dtype, or whose size depends on values")
            if not is_plain:
                return None
            shared = (memory, formula(x.untyped_storage().nbytes() // x.element_size())) if is_shared else None
            shape, strides = (tuple(map(formula, sizes)) for sizes in (x.shape, x.stride()))
            return _Layout(shape, strides, formula(x.storage_offset()), position, shared)

        self._layouts = list(map(layout, results))
        self.computes = any(each is None or each.input is None for each in self._layouts)

    def apply(self, outputs: Sequence[Any], arguments: Sequence[Any], sizes: Values) -> list[Any]:
        memories: dict[tuple[int, Size], Any] = {}

        def placed(tensor: Any, layout: _Layout | None) -> Any:
            if layout is None:
                return tensor
            strides = tuple([sizes[each] for each in layout.strides])
            if layout.input is None and layout.shared is None:
                return with_strides(tensor, strides)
            shape, offset = tuple([sizes[each] for each in layout.shape]), sizes[layout.offset]
            if layout.input is not None:
                base = arguments[layout.input]
                if (shape, strides, offset) == (base.shape, base.stride(), 0):
                    return base
                return base.as_strided(shape, strides, base.storage_offset() + offset)
            assert layout.shared is not None
            if layout.shared not in memories:
                memories[layout.shared] = tensor.new_empty(sizes[layout.shared[1]])
            return _filled(memories[layout.shared].as_strided(shape, strides, offset), tensor)

        return list(map(placed, outputs, self._layouts))


def _memory(example: Any) -> int:
    if example.layout != torch.strided:
        raise UnsupportedError("it returns a sparse tensor")
    return int(example.untyped_storage()._cdata)


def _filled(place: Any, values: Any) -> Any:
    """PyTorch refuses to write to an expanded tensor, so only one of its copies is written."""
    once = tuple(slice(None if stride else 1) for stride in place.stride())
    place[once].copy_(values[once])
    return place
