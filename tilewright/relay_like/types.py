"""The type of a tensor in the graph: its shape, its dtype, and how it lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.te.index import Index, as_index, product
from tilewright.te.tensor import to_dims

Dim: TypeAlias = int | Index  # An `Index` only if it holds a symbolic integer.


@dataclass(frozen=True)
class Blocked:
    """Dimension `axis` is cut into blocks of `size`, and the position within a block becomes the last dimension.

    With `axis=1`, NCHW becomes NCHW16c for a size of 16, and NHWC for a size of C. The size divides the dimension,
    so a blocked tensor has no padding. A layout changes only where elements lie: operators never see it.
    """

    axis: int
    size: int

    def physical_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*shape[: self.axis], shape[self.axis] // self.size, *shape[self.axis + 1 :], self.size)

    def physical_index(self, index: Sequence[Any]) -> tuple[Any, ...]:
        at = index[self.axis]
        return (*index[: self.axis], at // self.size, *index[self.axis + 1 :], at % self.size)

    def logical_index(self, index: Sequence[Any]) -> tuple[Any, ...]:
        return (*index[: self.axis], index[self.axis] * self.size + index[-1], *index[self.axis + 1 : -1])


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Dim, ...]
    dtype: str
    layout: Blocked | None = None  # None is row-major.

    def __post_init__(self) -> None:
        dims = to_dims(self.shape, "a tensor")
        object.__setattr__(self, "shape", tuple(dim if dim.value is None else dim.const for dim in dims))
        object.__setattr__(self, "dtype", dtypes.dtype_name(self.dtype))
        if (layout := self.layout) and not (
            0 <= layout.axis < len(dims) and layout.size > 0 and dims[layout.axis] % layout.size == 0
        ):
            raise ModelError(f"{self}: blocks of {layout.size} do not divide dimension {layout.axis}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        count = product(map(as_index, self.shape))
        return count if count.value is None else count.const

    @property
    def nbytes(self) -> int:
        assert self.is_static, "the bytes of a tensor with symbolic sizes are its `room`"
        return self.room.const

    @property
    def room(self) -> Index:
        """In bytes."""
        return as_index(self.size) * dtypes.itemsize(self.dtype)

    @property
    def physical_shape(self) -> tuple[Dim, ...]:
        return self.layout.physical_shape(self.shape) if self.layout else self.shape

    def __repr__(self) -> str:
        layout = f"{{{self.layout.axis}:{self.layout.size}}}" if self.layout else ""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]{layout}"
