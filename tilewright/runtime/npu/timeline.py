"""Simulated cycles as events of the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.npu.assembly import instruction_text
from tilewright.runtime.npu.counters import QUEUES, Timing
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import NpuProgram
from tilewright.runtime.npu.timing import Run

FIRST_PROCESS = 100  # Leaves the low numbers to the host, which may share the trace.
_THREADS = {queue: n for n, queue in enumerate((*QUEUES, "barrier"), 1)}


def core_name(core: int, hardware: Npu) -> str:
    return f"chip {core // hardware.cores} " * (hardware.chips > 1) + f"core {core % hardware.cores}"


def trace_events(program: NpuProgram, timing: Timing | Run, start_cycle: int = 0) -> list[dict[str, Any]]:
    """A process for each core and a thread for each queue. Times are microseconds at the hardware's clock."""
    events: list[dict[str, Any]] = []
    hardware, clock = program.hardware, program.hardware.clock_mhz
    for core, intervals in enumerate(timing.intervals):
        pid, name = FIRST_PROCESS + program.first_core + core, f"NPU {core_name(program.first_core + core, hardware)}"
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"{name} (simulated)"}})
        # Viewers tell threads apart by their number alone.
        threads = {queue: {"pid": pid, "tid": 10 * pid + n} for queue, n in _THREADS.items()}
        events += [{"ph": "M", **ids, "name": "thread_name", "args": {"name": name}} for name, ids in threads.items()]
        for number, queue, layer, start, end, finish in intervals:
            text = instruction_text(program.streams[core][number])
            mnemonic = text.partition(" ")[0]
            events.append(
                {
                    "ph": "X",
                    **threads[queue],
                    "name": f"{program.layers[layer].name}: {mnemonic}" if program.layers else mnemonic,
                    "cat": "simulated",
                    "ts": (start_cycle + start) / clock,
                    "dur": (end - start) / clock,
                    "args": {
                        "instruction": number,
                        "assembly": text,
                        "start_cycle": start_cycle + start,
                        "finish_cycle": start_cycle + finish,
                    },
                }
            )
    return events
