"""The machine's memories as arrays of bytes, and tiles as strided views of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.npu.accesses import Bank, Extents, Piece, pieces, reach
from tilewright.runtime.npu.isa import ACCUMULATOR, SCRATCHPAD, NpuProgram, View


def on_chip_sizes(program: NpuProgram) -> dict[Bank, int]:
    sizes = {SCRATCHPAD: program.hardware.scratchpad_bytes, ACCUMULATOR: program.hardware.accumulator_bytes}
    return {(space, core): size for space, size in sizes.items() for core in range(len(program.streams))}


class Memory:
    """A byte for each byte of the machine: its value, or what a check knows about it."""

    def __init__(self, banks: Mapping[Bank, Array]) -> None:
        self.banks = banks

    def read(self, core: int, view: View, extents: Extents, dtype: str) -> Array:
        """A tile as `dtype`, which has the size of the view's own. It is a copy if it spans several cores."""
        return self._tile(self._window(pieces(core, view, extents)), view, extents, dtype)

    def write(self, core: int, view: View, extents: Extents, dtype: str, values: Any) -> None:
        parts = pieces(core, view, extents)
        window = self._window(parts)
        self._tile(window, view, extents, dtype)[...] = values
        if len(parts) > 1:
            for bank, lo, hi in parts:
                self.banks[bank][lo:hi], window = window[: hi - lo], window[hi - lo :]

    def _window(self, parts: Sequence[Piece]) -> Array:
        slices = [self.banks[bank][lo:hi] for bank, lo, hi in parts]
        return slices[0] if len(slices) == 1 else np.concatenate(slices)

    @staticmethod
    def _tile(window: Array, view: View, extents: Extents, dtype: str) -> Array:
        return np.ndarray(extents, dtype, window.data, -reach(view.dtype, view.strides, extents)[0], view.strides)
