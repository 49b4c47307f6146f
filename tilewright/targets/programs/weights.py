"""All constants in one block, in the order of their use, each in the form that its kernel reads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.planning.kernels import KernelCall
from tilewright.runtime import abi
from tilewright.runtime.memory import allocate
from tilewright.targets.lowered import Lowered
from tilewright.te.canonical import canonical_text
from tilewright.te.tensor import PlaceholderOp, Tensor, operations

MAX_REPEATED_BYTES = 1 << 14  # That a bucket may have for itself.


class Weights:
    def __init__(self, kernels: Mapping[str, Lowered], packed: dict[Hashable, Array] | None = None) -> None:
        """`packed` keeps the constants that have been computed, for other builds of the same graph."""
        self._kernels, self._packed = kernels, packed
        self._offsets: dict[Hashable, int] = {}
        self._writers: list[Callable[[Array], None]] = []
        self._recipes: dict[Tensor, tuple[str, list[Tensor]]] = {}
        self._nbytes = 0

    def place(self, tensor: Tensor, call: KernelCall) -> int:
        """Kernels that read the same constants in the same form share them."""
        if (key := self._key(tensor, call)) not in self._offsets:
            kernel = self._kernels[call.task.key]
            constants = {t: x.data for t, x in zip(kernel.task.inputs, call.inputs) if x.data is not None}
            compute = partial(self._computed, key, partial(kernel.precompute, tensor, constants))
            self._offsets[key] = self._reserve(tensor.shape, tensor.dtype, tensor.nbytes, compute)
        return self._offsets[key]

    def place_array(self, array: Array | None) -> int | None:
        return None if array is None else self._reserve(array.shape, array.dtype.name, array.nbytes, lambda: array)

    def shared_by_buckets(self, calls: Sequence[KernelCall]) -> Iterator[KernelCall]:
        """A bucket that would need its own copy of the weights gives way to the first that serves all sizes."""
        for _, run in itertools.groupby(calls, lambda call: (call.outputs, call.undoes)):
            buckets = list(run)
            main = max(buckets, key=lambda call: len(call.sizes))
            for call in buckets:
                held = self._constants(main) if call is not main else None
                own = sum(size for key, size in self._constants(call).items() if key not in held) if held else 0
                yield replace(main, when=call.when) if own > MAX_REPEATED_BYTES else call

    def fill(self, packers: ThreadPoolExecutor) -> tuple[Array, Iterator[None]]:
        """The block, which is complete once the iterator has been exhausted."""
        block = allocate(self._nbytes)
        return block, packers.map(lambda write: write(block), self._writers)

    def _computed(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        if self._packed is None:
            return compute()
        return self._packed[key] if key in self._packed else self._packed.setdefault(key, compute())

    def _constants(self, call: KernelCall) -> dict[Hashable, int]:
        tensors = self._kernels[call.task.key].inputs
        return {self._key(t, call): t.nbytes for t in tensors if not isinstance(t.op, PlaceholderOp) or t.op.constant}

    def _key(self, tensor: Tensor, call: KernelCall) -> Hashable:
        if tensor not in self._recipes:
            leaves = [op.outputs[0] for op in operations([tensor.op]) if isinstance(op, PlaceholderOp)]
            self._recipes[tensor] = canonical_text([tensor]), leaves
        text, leaves = self._recipes[tensor]
        return text, *map(dict(zip(self._kernels[call.task.key].task.inputs, call.inputs)).get, leaves)

    def _reserve(self, shape: tuple[int, ...], dtype: str, nbytes: int, compute: Callable[[], Array]) -> int:
        offset = self._nbytes

        def write(block: Array) -> None:
            np.ndarray(shape, dtypes.to_numpy(dtype), block, offset)[...] = compute()

        self._writers.append(write)
        self._nbytes += abi.aligned(nbytes)
        return offset
