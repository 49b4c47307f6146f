"""Skipping the work that a reduction's range leaves out.

A range that is triangular, or comes from data, is a condition on the terms of the reduction. Each such condition
becomes a guard, and then the bounds of the loops. The stages before the reduction skip what it never reads.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright import dtypes
from tilewright.schedule.lowering.nest import Loop
from tilewright.schedule.relations import Guard
from tilewright.schedule.stage import Stage
from tilewright.te import nodes
from tilewright.te.expr import is_unbounded
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, maximum, minimum, span
from tilewright.te.nodes import Call, Holds, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, Operation, Tensor

SHORT = 16  # A reduction axis of at most this many steps is a window, and masking it costs less.


def strip_conditions(op: ComputeOp, body: Sequence[Node]) -> tuple[list[Node], list[Index]]:
    """`body` with no tests of the reduction's range on its terms, and those tests, each as what must be at least 0."""
    reduction = next((node for node in nodes.walk(body) if isinstance(node, Reduce)), None) if op.reduction else None
    if reduction is None or op.reduction is None:
        return list(body), []
    endless = [axis for axis in reduction.axes if axis.extent and is_unbounded(axis.extent)]
    if reduction.sources == reduction.combiner.identity:  # No term counts, and so the range is no longer written down.
        return list(body), [-1 - as_index(axis) for axis in endless]
    if _condition(op.reduction) is nodes.TRUE:
        return list(body), []
    stripped: list[Index] = []
    kept: list[Node] = []
    for test in nodes.conjuncts(_condition(reduction)):
        earlier = [*kept, *map(nodes.holds, stripped)]
        ends = isinstance(test, Holds) and _limits(test.index, reduction.axes, 0 if endless else SHORT)
        # The ranges come before any `where`, and one that has no other limit must become a bound.
        is_needed = not all(any(axis in index.free for index in stripped) for axis in endless)
        if isinstance(test, Holds) and ends and (is_needed or _can_go_first(test, earlier, kept)):
            stripped.append(test.index)
        else:
            kept.append(test)
    if not stripped:
        return list(body), []
    pairs = zip(reduction.sources, reduction.combiner.identity)
    terms = [
        x if x is identity else nodes.call("select", nodes.all_of(kept), x.children[1], identity)
        for x, identity in pairs
    ]

    def bare(node: Node) -> Node:
        return nodes.reduction(node.combiner, terms, node.axes, node.position) if isinstance(node, Reduce) else node

    return nodes.rewrite(body, bare), stripped


def data_ranges(op: Operation) -> list[Index]:
    """Those of the tests that read memory, or are on an axis whose range does."""
    tests = strip_conditions(op, op.body)[1] if isinstance(op, ComputeOp) else []
    return [x for x in tests if x.opaque or any(var.extent and is_unbounded(var.extent) for var in x.free)]


def _condition(reduction: Reduce) -> Node:
    """Where it fails, all the terms are the identity."""
    conditions = {
        x.args[0] if isinstance(x, Call) and x.op == "select" and x.args[2] is identity else nodes.TRUE
        for x, identity in zip(reduction.sources, reduction.combiner.identity)
        if x is not identity
    }
    return conditions.pop() if len(conditions) == 1 else nodes.TRUE


def _limits(index: Index, axes: Sequence[Var], least: int) -> bool:
    return any(axis.hi >= least and (stride := index.stride(axis)) is not None and stride.value for axis in axes)


def _can_go_first(test: Holds, earlier: Sequence[Node], kept: Sequence[Node]) -> bool:
    """Whether its reads are safe where a loop's bound is worked out. An `earlier` test may be what makes them so."""
    if all(nodes.in_bounds(read) is nodes.TRUE for read in nodes.loads([test])):
        return True
    moving = frozenset().union(*(child.free for child in test.children))
    return not kept and all(var in moving or var.is_size for each in earlier for var in each.free)


def needed_parts(
    bodies: Mapping[Stage, Sequence[Node]], conditions: Mapping[Stage, Sequence[Index]], whole: Collection[Tensor]
) -> dict[Stage, list[Index]]:
    """For each stage, conditions on its axes that hold for every element whose value counts.

    A stage may compute the others too, from whatever lies in memory, so they must be floats on which no check depends.
    """
    needed: dict[Stage, list[Index]] = {}
    for stage in list(bodies)[::-1] if any(conditions.values()) else ():
        readers = _readers(stage)
        is_free = not (stage.is_output or stage.storage or stage.is_sparse) and all(
            reader in bodies for reader in readers
        )
        if stage.inlined or not is_free or any(t in whole or not dtypes.is_float(t.dtype) for t in stage.op.outputs):
            continue
        facts = [
            _of_source(stage.op, read, [*conditions[reader], *_relied_on(bodies[reader], needed.get(reader, []))])
            for reader in readers
            for read in nodes.loads([*bodies[reader], *map(nodes.holds, conditions[reader])])
            if read.source in stage.op.outputs
        ]
        needed[stage] = [fact for fact in (facts[0] if facts else ()) if all(fact in others for others in facts)]
    return needed


def _readers(stage: Stage) -> list[Stage]:
    """Also those that read it through inlined stages."""
    return [r for other in stage.schedule.readers(stage) for r in (_readers(other) if other.inlined else [other])]


def _relied_on(body: Sequence[Node], facts: Sequence[Index]) -> Sequence[Index]:
    return () if any(isinstance(node, Call) and node.op == "require" for node in nodes.walk(body)) else facts


def _of_source(source: ComputeOp, read: Load, facts: Sequence[Index]) -> list[Index]:
    """Those of a reader's facts that can be said of the element that it reads."""
    found = []
    for fact in (fact for fact in facts if not fact.opaque):
        said = ZERO
        for axis, index in zip(source.axis, read.indices):
            variables = {var for var in index.free if not var.is_size}
            moving, fixed = index.partition(variables)
            if moving.terms and not index.opaque:
                term, scale = next(iter(moving.terms.items()))
                times = fact.terms.get(term, 0) // scale
                if fact.partition(variables)[0] == moving * times:
                    fact, said = fact - moving * times, said + (axis.var - fixed) * times
        found += [said + fact] * all(var.is_size for var in fact.free)
    return found


def bound(
    loops: Sequence[Loop], limits: Sequence[Guard], movable: Collection[Loop], varying: Collection[Var]
) -> tuple[list[Loop], list[Guard]]:
    """The loops, of which those that are `movable` run only where the `limits` can hold; and what is left to test.

    Bounds do not depend on the `varying` variables.
    """
    result, left = list(loops), []
    for limit in limits:
        is_settled, before = False, list(result)
        for n, loop in enumerate(loops):
            stride = limit.index.stride(loop.var)
            if loop not in movable or loop.axis.is_reduction != limit.is_reduction or not (stride and stride.value):
                continue
            inner = frozenset([*(each.var for each in loops[n + 1 :]), *varying])
            moving, steady = (limit.index - stride * loop.var).partition(inner)
            if moving.opaque or (found := span(moving, inner)) is None:
                continue
            most, (start, stop) = steady + found[0] + found[1], result[n].bounds
            if stride.const > 0:
                start = maximum(start, ceil_div(-most, stride.const))
            else:
                end = most // -stride.const + 1
                stop = end if is_unbounded(stop) else minimum(stop, end)
            result[n], is_settled = replace(result[n], start=start, stop=stop), is_settled or not moving.terms
        # Peeling tests a tile further out. Outside the reduction's loops, the row whose range it reads may not exist.
        stays = limit.index.opaque and before == result
        left += [replace(limit, tail="mask") if stays else limit] * (not is_settled)
    return result, left
