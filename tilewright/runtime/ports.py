"""The inputs and outputs of a model, as its caller sees them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array


class Labels(NamedTuple):
    """What the numbers in a classifier's output stand for."""

    names: tuple[int | str, ...]
    are_keys: bool = False  # Whether they name the columns of scores. Otherwise the numbers are positions among them.

    def applied_to(self, numbers: Array) -> Any:
        if self.are_keys:
            return [dict(zip(self.names, row)) for row in np.atleast_2d(numbers).tolist()]
        return np.array(self.names, object)[np.asarray(numbers).ravel()].reshape(numbers.shape)


@dataclass(frozen=True)
class Port:
    """An input or output. A dynamic dimension is a string, its name; the shape is None if the rank is unknown."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str
    labels: Labels | None = field(default=None, repr=False)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype}[{dims}]"
