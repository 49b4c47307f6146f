"""A profile as a timeline in the Chrome trace format, which Perfetto opens. Its times are in microseconds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.files import PathLike, write_atomically
from tilewright.runtime.npu.timeline import trace_events

if TYPE_CHECKING:
    from tilewright.runtime.cycles import NpuProfile
    from tilewright.tools.profile.kernels import Profile

Event: TypeAlias = dict[str, Any]

_MODEL = {"pid": 1, "tid": 1}


def write_timeline(path: PathLike, events: Iterable[Event]) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps({"displayTimeUnit": "ns", "traceEvents": list(events)}).encode())


def kernel_events(profile: Profile) -> Iterator[Event]:
    """The kernels of the profile's typical run."""
    process = "GPU emulator (its times say nothing of a GPU)" if profile.emulated else profile.device or "CPU"
    category = "emulated" if profile.emulated else "measured"
    yield from _track(process, "kernels")
    start = 0
    for kernel in profile.kernels:
        end = start + round(kernel.seconds * 1e9)
        yield _slice(kernel.name, category, start, end, kernel.nodes, step=kernel.step)
        start = end


def npu_events(profile: NpuProfile) -> Iterator[Event]:
    """The layers and the steps on the CPU, and then each core's queues."""

    def nanoseconds(cycles: int) -> int:
        return round(profile.seconds(cycles) * 1e9)

    yield from _track("Model (simulated)", "layers")
    start = 0
    for layer in profile.layers:
        end = start + layer.figures.cycles
        name, why = (f"on the CPU: {layer.name}", {"reason": layer.reason}) if layer.reason else (layer.name, {})
        args = {"step": layer.step, "cycles": layer.figures.cycles, **why}
        yield _slice(name, "simulated", nanoseconds(start), nanoseconds(end), layer.nodes, **args)
        start = end
    for number, (simulator, start) in enumerate(profile.runs):
        events = trace_events(simulator.program, simulator.timing, start)
        yield from (event for event in events if event["ph"] != "M" or number == 0)  # The tracks are named once.


def _track(process: str, thread: str) -> Iterator[Event]:
    for key, name in (("process_name", process), ("thread_name", thread)):
        yield {"ph": "M", **_MODEL, "name": key, "args": {"name": name}}


def _slice(name: str, category: str, start: int, end: int, nodes: Sequence[str], **args: object) -> Event:
    """From whole nanoseconds, which a viewer keeps: rounding start and length apart could make neighbours overlap."""
    times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
    return {"ph": "X", **_MODEL, "name": name, "cat": category, **times, "args": {"nodes": nodes, **args}}
