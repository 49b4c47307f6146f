"""Which graph a source becomes: one for all sizes and values if there is such, and otherwise one for some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tilewright.driver.sources import ImportedSource, Source, static_shapes
from tilewright.frontends.specialising import Imported
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.passes.guard_state import guard_state
from tilewright.runtime.model import Answer, Shapes
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.targets import Target

NO_GRAPH = "this target cannot pad tensor expressions to the sizes of buckets"


def first_import(source: Source, inputs: Sequence[Port], target: Target) -> tuple[Imported | None, str]:
    """What every call starts with, if anything does, and why it lacks dynamic sizes or its state, if it does."""
    fixed, cause = static_shapes(inputs), ""
    if fixed is not None and not target.takes_sizes:
        imported = import_for_shapes(source, fixed, target)
        if source.state and imported.graph and not imported.question:
            graph = replace(imported.graph, sizes=DynamicShapes(tuple(inputs)), state=source.state)
            return Imported(guard_state(graph)), ""
        return imported, "it is compiled for its values" * bool(source.state)
    if fixed is None or source.state:
        unbounded = [
            x for port in inputs for x in port.shape or () if isinstance(x, str) and not _is_bounded(source, x)
        ]
        if not (target.takes_sizes or target.pads_sizes):
            cause = "this target's kernels cannot take their sizes as they run"
        elif unbounded and not target.takes_sizes:
            cause = f"this target's shape buckets need a range for each dimension, as in --dim {unbounded[0]}=1:128"
        elif unranked := [port.name for port in inputs if port.shape is None]:
            cause = f"the input {unranked[0]!r} has no known number of dimensions"
        else:
            # Guards that the model may not need keep the sizes simple, and so the kernels fast.
            for exact in (False, True):
                try:
                    imported = source.for_any_size(source.facts(inputs, exact=exact))
                    if not target.takes_sizes and (
                        why := target.cannot_pad(imported.graph) if imported.graph else NO_GRAPH
                    ):
                        raise NeedsFixedSizes(why)
                    return imported, ""
                except NeedsFixedSizes as error:
                    cause = cause or str(error)
    return None if fixed is None else import_for_shapes(source, fixed, target), cause


def _is_bounded(source: Source, dimension: str) -> bool:
    return dimension in source.ranges and source.ranges[dimension].most < MAX_SIZE


def import_for_shapes(source: Source, shapes: Shapes, target: Target) -> Imported:
    """Most models never ask for a value, and are spared all that sizes which values decide would take."""
    imported = import_for_values(source, shapes, (), target)
    if imported.question and (facts := _facts(source, shapes, target)):
        with suppress(NeedsFixedSizes):
            graph = source.for_any_size(facts).whole_graph()
            return Imported(replace(graph, state=()))
    return imported


def import_for_values(source: Source, shapes: Shapes, answers: Sequence[Answer], target: Target) -> Imported:
    return source.for_values(shapes, answers, _facts(source, shapes, target))


def general_import(source: Source, inputs: Sequence[Port]) -> Imported:
    """With no guard that the model does not need, and no size for two axes unless it says so."""
    ports, ranges, taken = [], dict(source.ranges), {dim for port in inputs for dim in port.shape or ()}
    repeats = Counter[int | str]()
    for port in inputs:
        shape = list(port.shape or ())
        for axis, dim in enumerate(shape):
            repeats[dim] += 1
            if isinstance(dim, str) and repeats[dim] > 1 and not source.names_bind:
                name = f"{port.name}_{axis}"
                while name in taken:
                    name += "'"
                shape[axis] = name
                ranges |= {name: replace(ranges[dim], name=name)} if dim in ranges else {}
        ports.append(replace(port, shape=tuple(shape)))
    return source.for_any_size(SizeFacts(ports, ranges, exact=True))


def has_loose_names(source: Source, inputs: Sequence[Port]) -> bool:
    """Whether two axes share a name, and need not share a size."""
    names = [dim for port in inputs for dim in port.shape or () if isinstance(dim, str)]
    return len(set(names)) < len(names) and not source.names_bind


def _facts(source: Source, shapes: Shapes, target: Target) -> SizeFacts | None:
    if not isinstance(source, ImportedSource):
        return None
    ports = [Port(port.name, tuple(shapes[port.name]), port.dtype) for port in source.inputs]
    return SizeFacts(ports, {}, exact=True, in_kernels=target.takes_sizes)
