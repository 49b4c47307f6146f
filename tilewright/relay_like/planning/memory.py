"""Memory planning: tensors that are never alive at the same time share a place in one arena.

If values decide a tensor's size and no modest bound is known, it lies in a *block* instead, which is allocated as the
model runs. Blocks are shared in the same way.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.flow import Limits, PlannedControl, upper_bound
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.occupancy import Occupancy
from tilewright.runtime.abi import ALIGNMENT, aligned
from tilewright.runtime.flow import OPERANDS
from tilewright.te.index import ZERO, Index, as_index, ceil_div, maximum

MAX_BOUNDED_BYTES = 16 << 20  # That the arena holds ready for a tensor which may turn out to need less.


def planned_bytes(nbytes: Index, limits: Limits) -> Index | None:
    """What can be set aside for so many bytes before the run, if anything can."""
    if limits.keys().isdisjoint(nbytes.free):
        return nbytes
    bound = upper_bound(nbytes, limits)
    return bound if bound is not None and bound.typical <= MAX_BOUNDED_BYTES else None


def plan_memory(graph: KernelGraph) -> tuple[dict[Value, Index], Index]:
    """Each tensor's offset, and the arena's size. The largest tensors are placed first."""
    lives = live_ranges(graph)
    rooms = {x: room for x in lives if (room := planned_bytes(x.type.room, graph.limits)) is not None}
    # Those of fixed sizes come first, so that their offsets are numbers, as the instructions of an NPU need.
    fixed = sorted((x for x in rooms if not rooms[x].terms), key=lambda x: -aligned(rooms[x].const))
    sizes = {x: aligned(max(rooms[x].const, 0)) for x in fixed}
    offsets = first_fit(sizes, lives)
    end = max((offsets[value] + sizes[value] for value in fixed), default=0)
    others, size = _in_slots({x: room for x, room in rooms.items() if room.terms}, lives, as_index(end))
    return {value: as_index(offset) for value, offset in offsets.items()} | others, size


def plan_blocks(graph: KernelGraph) -> dict[Value, int]:
    """The number of a block for each tensor that is not in the arena."""
    lives = live_ranges(graph) if graph.limits else {}
    unbounded = [x for x in lives if planned_bytes(x.type.room, graph.limits) is None]
    return first_fit(dict.fromkeys(sorted(unbounded, key=lambda x: -x.type.room.typical), 1), lives)


def with_swaps(graph: KernelGraph, blocks: Mapping[Value, int]) -> Iterator[PlannedControl]:
    """The graph's controls, where a block that is copied whole at the end of its life changes owners instead."""
    lives = live_ranges(graph) if blocks else {}
    for earlier, control in enumerate(graph.flow):
        if control.op == "copy" and control.sizes[0] == 0 and control.tensors[0] in blocks:
            holder, offset = graph.locate(control.tensors[1])
            if holder in blocks and offset == 0 and lives[holder].stop == earlier + control.before + 1:
                control = control._replace(op="swap", sizes=())
        yield control


def _in_slots(
    rooms: Mapping[Value, Index], lives: Mapping[Value, range], end: Index
) -> tuple[dict[Value, Index], Index]:
    """With symbolic sizes no gap is known to be large enough, so tensors share slots, each as large as its largest."""
    slots: defaultdict[int, list[Value]] = defaultdict(list)
    largest_first = sorted(rooms, key=lambda x: -rooms[x].typical)
    for value, slot in first_fit(dict.fromkeys(largest_first, 1), lives).items():
        slots[slot].append(value)
    offsets: dict[Value, Index] = {}
    for values in slots.values():
        offsets |= dict.fromkeys(values, end)
        # In a branch that is not taken, a size may be negative.
        end += ceil_div(reduce(maximum, dict.fromkeys(map(rooms.__getitem__, values)), ZERO), ALIGNMENT) * ALIGNMENT
    return offsets, end


def live_ranges(graph: KernelGraph) -> dict[Value, range]:
    """The steps during which each tensor needs its memory. Controls count as steps.

    A tensor lives from the kernel that writes it to the last that reads it, both included, so a kernel's output
    never overlaps its inputs. One that holds others lives while any of them does, and one from before a loop to the
    end of that. The model's own inputs and outputs are the caller's arrays.
    """
    lives: dict[Value, range] = {}
    ports, open_blocks = {*graph.inputs, *graph.outputs}, []
    for step, (op, *sides) in enumerate(_accesses(graph)):
        read, written = ([graph.locate(value)[0] for value in values] for values in sides)
        if op in ("if", "while"):
            open_blocks.append(step if op == "while" else 0)
        elif op == "end" and (start := open_blocks.pop()):
            read = [value for value, life in lives.items() if life.start < start < life.stop]
        lives |= {value: range(step, step + 1) for value in written if value not in ports and value not in lives}
        lives |= {value: range(lives[value].start, step + 1) for value in read + written if value in lives}
    return lives


def _accesses(graph: KernelGraph) -> Iterator[tuple[str, Sequence[Value], Sequence[Value]]]:
    """For each control or kernel in order: what it is, what it reads, and what it writes."""
    done = 0
    for control in graph.flow:
        yield from (("", call.inputs, call.outputs) for call in graph.calls[done : control.before])
        done, targets = control.before, OPERANDS[control.op][1].count("target")
        yield control.op, control.tensors[targets:], control.tensors[:targets]
    yield from (("", call.inputs, call.outputs) for call in graph.calls[done:])


def first_fit(
    sizes: Mapping[Value, int], lives: Mapping[Value, range], room: Callable[[int], float] | None = None
) -> dict[Value, int]:
    """For each in turn, the lowest offset that is free throughout its life, if that is within each step's `room`."""
    occupancy = Occupancy(max((lives[value].stop for value in sizes), default=0))
    offsets = {}
    for value, size in sizes.items():
        offset = occupancy.lowest_free(size, lives[value])
        if room is None or all(offset + size <= room(step) for step in lives[value]):
            offsets[value] = offset
            occupancy.take(offset, size, lives[value])
    return offsets
