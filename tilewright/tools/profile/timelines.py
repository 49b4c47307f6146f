"""A profile as a timeline in the Chrome trace format, which Perfetto opens. Its times are in microseconds."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.files import PathLike, write_atomically
from tilewright.runtime.npu.timeline import core_name, trace_events

if TYPE_CHECKING:
    from tilewright.runtime.cycles import NpuProfile
    from tilewright.runtime.npu.pipeline import Visit
    from tilewright.tools.profile.kernels import Profile

Event: TypeAlias = dict[str, Any]

_MODEL = {"pid": 1, "tid": 1}
TRACED_INPUTS = 2  # Of a pipeline, whose every instruction is shown.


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
    """The layers and the steps on the CPU, and then each core's queues. A pipeline has several inputs in flight."""
    if profile.steady_state:
        events = _of_pipeline(profile, profile.steady_state.visits)
    else:
        queues = (x for each, start in profile.runs for x in trace_events(each.program, each.timing, start))
        events = itertools.chain(_of_layers(profile), queues)
    named = set()
    for event in events:
        if event["ph"] != "M":
            yield event
        elif (track := (event["pid"], event["name"] == "thread_name" and event["tid"])) not in named:
            named.add(track)
            yield event


def _nanoseconds(profile: NpuProfile, *cycles: int) -> list[int]:
    return [round(profile.seconds(each) * 1e9) for each in cycles]


def _of_layers(profile: NpuProfile) -> Iterator[Event]:
    yield from _track("Model (simulated)", "layers")
    start = 0
    for layer in profile.layers:
        end = start + layer.figures.cycles
        name, why = (f"on the CPU: {layer.name}", {"reason": layer.reason}) if layer.reason else (layer.name, {})
        args = {"step": layer.step, "cycles": layer.figures.cycles, **why}
        first, last = _nanoseconds(profile, start, end)
        yield _slice(name, "simulated", first, last, layer.nodes, **args)
        start = end


def _of_pipeline(profile: NpuProfile, visits: Sequence[Visit]) -> Iterator[Event]:
    """A track for the host and for each stage, with a slice for each input that it works on."""
    for visit in visits:
        track, step = {"tid": 2 + visit.worker}, profile.steps[visit.step]
        name = f"stage from {core_name(visit.worker, profile.hardware)}" if visit.run else "host"
        yield from (event | track for event in _track("Pipeline (simulated)", name))
        first, last = _nanoseconds(profile, visit.start, visit.end or 0)
        yield _slice(f"input {visit.input}", "simulated", first, last, step.sources, input=visit.input) | track
        if visit.run and visit.input < TRACED_INPUTS:
            for event in trace_events(visit.run.program, visit.run):
                yield event | {"args": event["args"] | {"input": visit.input}} if event["ph"] == "X" else event


def _track(process: str, thread: str) -> Iterator[Event]:
    for key, name in (("process_name", process), ("thread_name", thread)):
        yield {"ph": "M", **_MODEL, "name": key, "args": {"name": name}}


def _slice(name: str, category: str, start: int, end: int, nodes: Sequence[str], **args: object) -> Event:
    """From whole nanoseconds, which a viewer keeps: rounding start and length apart could make neighbours overlap."""
    times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
    return {"ph": "X", **_MODEL, "name": name, "cat": category, **times, "args": {"nodes": nodes, **args}}
