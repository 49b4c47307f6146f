"""A thread for each lane of a scan, which takes it through all the steps, with its reader if that can follow."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.schedule.scan_stage import ScanStage
from tilewright.targets import scans
from tilewright.targets.context import volume
from tilewright.targets.cuda.rules.context import Context
from tilewright.te.expr import Axis


def apply(c: Context) -> bool:
    """False if the stage is no scan, and does not follow one."""
    if isinstance(c.stage, ScanStage):
        time = c.stage.op.scan_axis
        _bind(c, [axis for axis in c.spatial if axis is not time], [time])
        return True
    if (found := scans.following(c)) is None or not found.lanes:
        return False
    scans.place(c, found, _bind(c, found.lanes, [found.time] if found.time is not None else []))
    return True


def _bind(c: Context, lanes: Sequence[Axis], time: Sequence[Axis]) -> Axis | None:
    c.stage.reorder(*lanes, *time, *(axis for axis in c.stage.leaves if axis not in (*lanes, *time)))
    if (loop := c.fuse(lanes)) is None:
        return None
    threads = c.choose("threads", (32, 64, 128, 256), 128 if volume([loop]) >= c.busy_threads else 32)
    blocks, thread = c.stage.split(loop, threads)
    c.bind(blocks, "blockIdx.x")
    c.bind(thread, "threadIdx.x")
    return thread
