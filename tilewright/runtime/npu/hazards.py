"""Which earlier instructions of its core an instruction must wait for, going by bounding ranges of addresses."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable

from tilewright.runtime.npu.accesses import Bank, accesses, pieces
from tilewright.runtime.npu.isa import DRAM, Instruction


class _History:
    """A bank cut into segments, each with its last writer and the instructions that have read it since."""

    def __init__(self) -> None:
        self.starts = [0]
        self.writers = [-1]
        # Instructions of one kind finish in order, so only the last reader of each kind matters.
        self.readers: list[dict[Hashable, int]] = [{}]

    def cut(self, address: int) -> int:
        """The segment that starts at `address`."""
        n = bisect_right(self.starts, address)
        if self.starts[n - 1] == address:
            return n - 1
        self.starts.insert(n, address)
        self.writers.insert(n, self.writers[n - 1])
        self.readers.insert(n, self.readers[n - 1].copy())
        return n


class Hazards:
    """Follows one core from one barrier to the next."""

    def __init__(self, core: int, constant_regions: tuple[int, ...]) -> None:
        self._core, self._constant_regions = core, constant_regions
        self._banks: dict[Bank, _History] = defaultdict(_History)

    def add(self, number: int, instruction: Instruction, kind: Hashable) -> set[int]:
        """The numbers to wait for. Those that they wait for in turn may be left out."""
        earlier: set[int] = set()
        # The write comes first, or a read of the same bytes would hide an earlier reader from it.
        for view, extents, writes in reversed(accesses(instruction)):
            if view.space == DRAM and view.base in self._constant_regions:
                continue
            for bank, lo, hi in pieces(self._core, view, extents):
                history = self._banks[bank]
                first, last = history.cut(lo), history.cut(hi)
                earlier.update(history.writers[first:last])
                if writes:
                    for readers in history.readers[first:last]:
                        earlier.update(readers.values())
                    history.starts[first:last] = [lo]
                    history.writers[first:last] = [number]
                    history.readers[first:last] = [{}]
                else:
                    for readers in history.readers[first:last]:
                        readers[kind] = number
        earlier -= {-1, number}
        return earlier
