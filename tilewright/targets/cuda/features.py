"""What the cost model sees of a GPU schedule."""

from __future__ import annotations

from tilewright.schedule import Schedule
from tilewright.targets.cuda.hardware import Gpu


def describe(schedule: Schedule, gpu: Gpu) -> tuple[float, ...]:
    return (float(len(schedule.stages)),)
