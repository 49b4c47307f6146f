"""A program's kernels, loaded where they run, and the interpreter that calls them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tilewright.runtime import forks
from tilewright.runtime.arrays import to_array
from tilewright.runtime.device import AnyArray, Segment
from tilewright.runtime.devices import open_device
from tilewright.runtime.linking import Library
from tilewright.runtime.program import CPU, Flow, Step, segments
from tilewright.runtime.vm.native import load_support
from tilewright.runtime.vm.support import support_for


class Kernels:
    def __init__(
        self,
        steps: Sequence[Step],
        code: Mapping[str, bytes],
        device: str,
        support: bytes,
        threads: int,
        flow: Sequence[Flow] = (),
    ) -> None:
        """`device` has the memory, and runs each step that is not the CPU's."""
        self.support, self.threads = load_support(support_for(support)), threads
        on_cpu = dict.fromkeys(step.kernel for step in steps if step.device == CPU)
        self.library = Library([code[symbol] for symbol in on_cpu], on_cpu)
        self.device = open_device(device, [code[symbol] for symbol in code if symbol not in on_cpu], threads)
        self.segments: dict[int, Segment] = {  # By their first steps.
            first: self.device.load(run, code)
            for first, run in segments(steps, flow)
            if self.device and run[0].device != CPU
        }
        self.clock = self.device.clock if self.device else None
        # A device's memory is scarce, so calls take turns with one frame.
        self.turn: AbstractContextManager[None] = forks.Lock() if self.device else nullcontext()

    def argument(self, value: Any, name: str, dtype: str, *, written: bool = False) -> AnyArray:
        """A tensor that is on the device already is used where it lies."""
        borrowed = self.device.borrow(value, name, dtype, written=written) if self.device else None
        return borrowed or to_array(value, name, dtype)

    def time_on_device(self) -> float:
        """The seconds of the last run's launches, by the device's `clock` and so without any copies."""
        with self.turn:
            return sum(sum(segment.time(each_step=False)) for segment in self.segments.values())
