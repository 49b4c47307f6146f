"""Memory planning: tensors that are never alive at the same time share a place in one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import reduce

from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.occupancy import Occupancy
from tilewright.runtime.abi import ALIGNMENT, aligned
from tilewright.te.index import ZERO, Index, as_index, ceil_div, maximum


def plan_memory(graph: KernelGraph) -> tuple[dict[Value, Index], Index]:
    """Each tensor's offset, and the arena's size. The largest tensors are placed first."""
    lives = live_ranges(graph)
    if graph.sizes and graph.sizes.is_symbolic:
        return _in_slots(lives)
    sizes = {value: aligned(value.type.nbytes) for value in sorted(lives, key=lambda x: -aligned(x.type.nbytes))}
    offsets = first_fit(sizes, lives)
    end = max((offsets[value] + sizes[value] for value in lives), default=0)
    return {value: as_index(offset) for value, offset in offsets.items()}, as_index(end)


def _in_slots(lives: Mapping[Value, range]) -> tuple[dict[Value, Index], Index]:
    """With symbolic sizes no gap is known to be large enough, so tensors share slots, each as large as its largest."""
    slots: defaultdict[int, list[Value]] = defaultdict(list)
    largest_first = sorted(lives, key=lambda x: -x.type.room.typical)
    for value, slot in first_fit(dict.fromkeys(largest_first, 1), lives).items():
        slots[slot].append(value)
    offsets: dict[Value, Index] = {}
    end = ZERO
    for values in slots.values():
        offsets |= dict.fromkeys(values, end)
        end += ceil_div(reduce(maximum, dict.fromkeys(value.type.room for value in values)), ALIGNMENT) * ALIGNMENT
    return offsets, end


def live_ranges(graph: KernelGraph) -> dict[Value, range]:
    """The steps during which each tensor needs its memory.

    A tensor lives from the kernel that writes it to the last that reads it, both included, so a kernel's output
    never overlaps its inputs. One that holds others lives while any of them does.
    The model's own inputs and outputs are the caller's arrays.
    """
    lives: dict[Value, range] = {}
    ports = {*graph.inputs, *graph.outputs}
    for step, call in enumerate(graph.calls):
        read, written = ([graph.locate(value)[0] for value in values] for values in (call.inputs, call.outputs))
        lives |= {value: range(step, step + 1) for value in written if value not in ports and value not in lives}
        lives |= {value: range(lives[value].start, step + 1) for value in read + written if value in lives}
    return lives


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
