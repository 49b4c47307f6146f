"""What a job has changed, kernel by kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.autotune.builds import Race
from tilewright.autotune.plans import Plan, Region, compare, joined
from tilewright.relay_like.planning.precision import allowed_precision
from tilewright.schedule.trace import decisions


@dataclass(frozen=True)
class Change:
    """Times are those of all calls, in place in the model."""

    kernels: tuple[
        str, ...
    ]  # As they are now called. Several, if a decision about the graph has changed them together.
    before: float
    after: float
    decisions: tuple[str, ...]  # Such as "tile: (6, 2) -> (4, 3)".
    floor: float | None  # The time that the roofline allows.


def list_changes(
    plans: tuple[Plan, Plan], traces: Sequence[Mapping[str, str]], race: Race, floors: Sequence[float] | None
) -> tuple[Change, ...]:
    """From the first of two plans to the second, each with the traces of its tasks. What saved most comes first."""
    old, new = plans
    same, regions = compare(old.graph, new.graph)
    keys = [new.graph.calls[each.new[0]].task.key for each in same]
    regions += [each for each, key in zip(same, keys) if traces[0].get(key) != traces[1].get(key)]
    alike: defaultdict[tuple[str, ...], list[Region]] = defaultdict(list)
    for region in regions:
        names = [new.graph.calls[n].task.name for n in region.new] or [old.graph.calls[n].task.name for n in region.old]
        alike[tuple(dict.fromkeys(names))].append(region)
    changes = []
    for kernels, region in ((names, joined(each)) for names, each in alike.items()):
        before = race.seconds(0, region.old)
        after = before * race.ratio(-1, region.new, region.old) if region.old else race.seconds(-1, region.new)
        floor = sum(floors[n] for n in region.new) if floors else None
        changes.append(Change(kernels, before, after, _causes(plans, traces, region), floor or None))
    return tuple(sorted((x for x in changes if x.before or x.after), key=lambda each: each.after - each.before))


def _causes(plans: tuple[Plan, Plan], traces: Sequence[Mapping[str, str]], region: Region) -> tuple[str, ...]:
    old, new = plans
    causes = []
    for name, decision in new.sampler.decisions.items():
        is_new = name in new.preferred and old.preferred.get(name) != decision.value
        if is_new and region.sources & new.sampler.sources.get(name, set()):
            causes.append(f"{name.partition('@')[0]}: {decision.value}")
    allowed = {allowed_precision(dict(old.graph.calls[n].task.notes)) for n in region.old}
    for task in (new.graph.calls[n].task for n in region.new):
        if (dtype := allowed_precision(dict(task.notes))) not in allowed and allowed:
            causes.append(f"precision: {dtype}")
        before, after = (decisions(each[task.key]) if task.key in each else {} for each in traces)
        for name, value in after.items():
            if name not in before or before[name] != value:
                was = f"{before[name]} -> " if name in before else ""
                causes.append(f"{name.partition('.')[2] or name}: {was}{value}")
    return tuple(dict.fromkeys(causes))
