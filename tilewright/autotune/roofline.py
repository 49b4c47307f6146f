"""The most that a machine can do, and so the least time that a kernel could take. `driver/roofline.py` measures it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.runtime.program import Step


@dataclass(frozen=True)
class Level:
    """A cache, or main memory."""

    name: str
    capacity: float  # The largest working set that it holds, in bytes.
    gbps: float


@dataclass(frozen=True)
class Roofline:
    gflops: float
    levels: tuple[Level, ...]  # Nearest first. The last holds anything.

    def level(self, working_set: int) -> Level:
        return next(level for level in self.levels if working_set <= level.capacity)


def least_nanoseconds(
    step: Step, roofline: Roofline, weights: Level, speed: float = 1
) -> tuple[float | None, str | None]:
    """The time that the roofline allows a step, and the roof that sets it. Float32 has a `speed` of 1."""
    if step.flops is None or step.nbytes is None or step.weight_bytes is None:
        return None, None
    # Activations were written moments ago, so they are in the nearest cache that this kernel's own fit into.
    activation_bytes = step.nbytes - step.weight_bytes
    activations = roofline.level(activation_bytes)
    transfers = [
        (step.weight_bytes / weights.gbps, weights.name),
        (activation_bytes / activations.gbps, activations.name),
    ]
    computing, moving = step.flops / roofline.gflops / speed, sum(duration for duration, _ in transfers)
    return (computing, "compute") if computing > moving else (moving, max(transfers)[1])
