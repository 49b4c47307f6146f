"""What the rules of every target need to know of a scan: whether its reader can go through time with it."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.relay_like.patterns import reduced_reads
from tilewright.schedule import Stage
from tilewright.schedule.scan_stage import ScanStage
from tilewright.targets.context import StageContext
from tilewright.te.expr import Axis


class Following(NamedTuple):
    """A scan that only one stage reads, with that stage's axes for it."""

    scan: ScanStage
    time: Axis | None  # None if it reads only fixed steps, such as the last.
    lanes: list[Axis]


def scan_read_by(stage: Stage) -> ScanStage | None:
    scans = [each for each in map(stage.schedule.__getitem__, stage.op.inputs) if isinstance(each, ScanStage)]
    free = [scan for scan in scans if not (scan.is_output or scan.attachment or stage.scan)]
    return next((scan for scan in free if stage.schedule.readers(scan) == [stage]), None)


def following(c: StageContext) -> Following | None:
    """None unless the stage reads a scan at its own step, or at fixed ones, so that no others need be kept."""
    if c.stage.attachment or (scan := scan_read_by(c.stage)) is None:
        return None
    reads = [read for read in c.op.reads if read.source in scan.op.outputs]

    if any(not read.free >= {axis.var for axis in c.spatial} for read in reads if read in reduced_reads(c.op)):
        return None  # A product that uses each element many times gains more from taking all steps at once.

    def own_axis(position: int) -> Axis | None:
        indices = {read.indices[position] - (read.indices[position].const if position == 0 else 0) for read in reads}
        return next((axis for axis in c.spatial if indices == {axis.value}), None)

    time, is_fixed = own_axis(0), all(var.is_size for read in reads for var in read.indices[0].free)
    lanes = [axis for axis in map(own_axis, scan.op.lanes) if axis is not None]
    moving = frozenset().union(*(read.indices[p].free for read in reads for p in scan.op.lanes))
    if (
        len({time, *lanes}) <= len(lanes)
        or (time is None and not is_fixed)
        or (time is not None and time.var in moving)
    ):
        return None
    return Following(scan, time, lanes)


def cell(scan: Stage) -> list[Stage]:
    return [stage for stage in scan.schedule.stages if stage.scan is scan and stage.leaves and not stage.inlined]


def place(c: StageContext, found: Following, task: Axis | None) -> None:
    """Compute the scan inside the stage's loops, of which `task` is the one over its tiles of lanes."""
    if found.time is None:
        if task is not None:
            found.scan.compute_at(c.stage, task)
        return
    found.scan.compute_at(c.stage, found.time)
    found.scan.store_root() if task is None else found.scan.store_at(c.stage, task)
