"""The inputs and outputs of a model, as its caller sees them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Port:
    """An input or output. A dynamic dimension is a string, its name; the shape is None if the rank is unknown."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype}[{dims}]"
