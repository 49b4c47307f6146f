"""Checks on the body of a computation, so that no accepted expression reads outside a tensor.

Each read is proved to be in bounds, or proved to be out of bounds and refused, or else checked as it runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.grid import Grid
from tilewright.te.index import Compound, Index, Var, as_index, is_nonnegative
from tilewright.te.nodes import Call, Holds, Load, Node, Reduce, call, conjuncts

MAX_ENUMERATED_POINTS = 1 << 20


class OutOfBounds(ExpressionError):
    """A read that is sure to be."""


def check_body(name: str, axes: Sequence[Axis], body: Sequence[Node]) -> list[Node]:
    """Refuse an ill-formed body; return it with run-time checks on the reads that need them."""
    if not body:
        raise ExpressionError(f"{name}: its function returns no value")
    own = {axis.var for axis in axes}
    strays = sorted(var.name for node in body for var in node.free if not var.is_size and var not in own)
    if strays:
        raise ExpressionError(
            f"{name} uses the axis {strays[0]}, which is not one of its own and is not reduced.\n"
            f"  Reduce over it, as in te.sum(..., axis={strays[0]})."
        )
    reductions = [node for node in nodes.walk(body) if isinstance(node, Reduce)]
    if len({(r.combiner, r.sources, r.axes) for r in reductions}) > 1:
        raise ExpressionError(
            f"{name} holds more than one reduction. Give each a te.compute of its own, "
            "or reduce a tuple with te.comm_reducer."
        )
    if any(axis.extent == 0 for axis in axes):
        return list(body)
    return check_reads(name, body)


def check_reads(
    name: str, roots: Sequence[Node], path: tuple[Node, ...] = (), always: tuple[Node, ...] = ()
) -> list[Node]:
    """`roots` with their reads checked, given the conditions on the `path` to them, and those that `always` hold."""
    done: dict[tuple[Node, tuple[Node, ...]], Node] = {}

    def visit(node: Node, path: tuple[Node, ...]) -> Node:
        if not node.reads:
            return node
        if (node, path) not in done:
            done[node, path] = guarded(node, path)
        return done[node, path]

    def guarded(node: Node, path: tuple[Node, ...]) -> Node:
        if path and all(nodes.in_bounds(read) is nodes.TRUE for read in nodes.loads([node])):
            return node
        match node:
            case Call("select", (condition, a, b)):
                yes, no = conjuncts(condition), conjuncts(call("not", condition))
                return call("select", visit(condition, path), visit(a, (*path, *yes)), visit(b, (*path, *no)))
            case Call("and" | "or" as op, (a, b)):
                known = conjuncts(a if op == "and" else call("not", a))
                return call(op, visit(a, path), visit(b, (*path, *known)))
            case Reduce(combiner, sources, axes, position):
                if any(axis.extent == 0 for axis in axes):
                    return node
                # A reduction runs whichever side of a select it stands on, so it inherits no conditions.
                return nodes.reduction(combiner, [visit(source, always) for source in sources], axes, position)
        checked = nodes.rebuild(node, lambda child: visit(child, path))
        if not isinstance(node, Load):
            return checked
        assert isinstance(checked, Load)
        doubts = [c for c in conjuncts(nodes.in_bounds(node)) if not _prove(name, node, c, path)]
        return nodes.require_in_bounds(checked) if doubts else checked

    return [visit(root, (*always, *path)) for root in roots]


def _prove(name: str, read: Load, claim: Node, path: tuple[Node, ...]) -> bool:
    """Whether `claim` always holds on `path`. Raises if there is a point where it certainly does not."""
    if isinstance(claim, Holds):
        known = [index for fact in path if isinstance(fact, Holds) for index in _consequences(fact.index)]
        if any(is_nonnegative(claim.index - index) for index in known):
            return True
        if claim.reads:
            return False
    facts = [fact for fact in path if not fact.reads]
    # A false claim has lost its variables, and the read's own are needed to show where it fails.
    involved = claim.free or frozenset().union(*[index.free for index in read.indices if not index.opaque])
    variables = sorted(involved.union(*[fact.free for fact in facts]), key=lambda var: var.order)
    certain = len(facts) == len(path)
    if math.prod(var.hi + 1 for var in variables) <= MAX_ENUMERATED_POINTS:
        grid = Grid(variables, {})
        failures = np.broadcast_to(grid.value(nodes.all_of([*facts, call("not", claim)])), grid.shape)
        if not failures.any():
            return True
        if certain:
            point = np.unravel_index(np.argmax(failures), grid.shape)
            raise _out_of_bounds(name, read, {var: as_index(int(at)) for var, at in zip(variables, point)})
    elif not path:
        # Too many points, or symbolic sizes: try the corner where a linear index is most extreme.
        strides = {var: claim.index.stride(var) if isinstance(claim, Holds) else None for var in variables}
        corner = {
            var: var.extent - 1 if stride is not None and stride.hi <= 0 else as_index(0)
            for var, stride in strides.items()
            if var.extent is not None
        }
        if claim.substitute(corner) is nodes.FALSE:
            raise _out_of_bounds(name, read, corner)
    return False


def _consequences(index: Index, depth: int = 3) -> Iterator[Index]:
    """What is at least 0 if `index` is. Whatever is below a minimum is below both of its sides."""
    yield index
    for (atom, *others), scale in index.terms.items() if depth else ():
        if not others and isinstance(atom, Compound) and atom.op == ("min" if scale > 0 else "max"):
            for side in atom.left, atom.right:
                yield from _consequences(index + (side - as_index(atom)) * scale, depth - 1)


def _out_of_bounds(name: str, read: Load, point: dict[Var, Index]) -> OutOfBounds:
    where = ", ".join(f"{var.name} = {value}" for var, value in point.items() if var in read.free)
    shape = ", ".join(map(str, read.source.dims))
    return OutOfBounds(
        f"{name} reads {read} out of bounds: {f'at {where} that is {read.substitute(point)}, and ' if where else ''}"
        f"{read.source.name} has shape ({shape}).\n"
        "  Guard the read with te.if_then_else, or clamp the index with te.min and te.max."
    )
