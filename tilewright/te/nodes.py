"""Scalar expressions as the compiler sees them: six kinds of immutable node.

Nodes are interned, so equal nodes are the same object, `is` compares them, and a repeated subexpression is
visited once. They do no type promotion; `expr.Expr` wraps them in what users write.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te.index import Index, Opaque, Var, as_index, is_nonnegative, maximum, minimum

MAX_DEPTH = 2000
INDEX_DTYPE = "int64"

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Storage:
    """What a `Load` reads: a tensor in an expression, a buffer in a loop nest."""

    name: str
    dtype: str
    dims: tuple[Index, ...]


class Node:
    __match_args__: ClassVar[tuple[str, ...]]
    dtype: str
    children: tuple[Node, ...]  # Operands, and the opaque values inside its indices.
    free: frozenset[Var]
    reads: frozenset[Storage]
    depth: int
    reduces: bool  # Whether it holds a `Reduce`.
    _opaque: Opaque | None = None

    def substitute(self, values: Mapping[Var, Index]) -> Node:
        return substitute([self], values)[0]

    def as_index(self) -> Index:
        """This integer as an index, with as much of it as possible in the open."""
        match self:
            case IndexValue(index):
                return index
            case Const(value):
                return as_index(int(value))
            case Call("cast", (inner,)) if self.dtype == INDEX_DTYPE and dtypes.is_integer(inner.dtype):
                if inner.dtype != "uint64":
                    return inner.as_index()
            case Call("min" | "max" as op, (a, b)) if self.dtype != "uint64":
                return (minimum if op == "min" else maximum)(a.as_index(), b.as_index())
            case Call("add", (a, IndexValue(index))) | Call("add", (IndexValue(index), a)):
                return a.as_index() + index
        if self.dtype == "uint64":
            return cast(self, INDEX_DTYPE).as_index()
        if self._opaque is None:
            self._opaque = Opaque(self, *dtypes.integer_range(self.dtype))
        return as_index(self._opaque)

    def __repr__(self) -> str:
        from tilewright.te.printer import format_node

        return format_node(self)


class Const(Node):
    __match_args__ = ("value",)
    value: bool | int | float


class IndexValue(Node):
    """An index used as a number."""

    __match_args__ = ("index",)
    index: Index


class Holds(Node):
    """The condition `index >= 0`. Every comparison of indices takes this form."""

    __match_args__ = ("index",)
    index: Index


class Load(Node):
    __match_args__ = ("source", "indices")
    source: Storage
    indices: tuple[Index, ...]


class Call(Node):
    """An operation on scalars.

    `select(condition, a, b)` evaluates only the side that it picks, and `and` and `or` evaluate their second
    operand only if they need it. `require(condition, a)` is `a`, but stops the kernel if the condition fails.
    Between those two may stand what the error reports: an axis, an index and a size for each index that it checks.
    """

    __match_args__ = ("op", "args")
    op: str
    args: tuple[Node, ...]


@dataclass(frozen=True)
class Combiner:
    """A commutative, associative function of two tuples, `left` and `right`, with its identity."""

    name: str
    left: tuple[Load, ...]
    right: tuple[Load, ...]
    results: tuple[Node, ...]
    identity: tuple[Node, ...]
    order_matters: str = ""  # A counter-example to those laws, if one is known. The terms then keep their order.
    associative: bool = True  # Whether runs of terms may even so be combined first.

    def apply(self, left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
        given: dict[Node, Node] = dict(zip((*self.left, *self.right), (*left, *right)))
        return rewrite(self.results, lambda node: given.get(node, node))

    @property
    def summed(self) -> list[int]:
        """The positions of the values whose formula adds floats."""

        def adds(node: Node) -> bool:
            return isinstance(node, Call) and node.op == "add" and dtypes.is_float(node.dtype)

        return [n for n, result in enumerate(self.results) if any(map(adds, walk([result])))]


class Reduce(Node):
    """Result number `position` of combining `sources` over all values of `axes`."""

    __match_args__ = ("combiner", "sources", "axes", "position")
    combiner: Combiner
    sources: tuple[Node, ...]
    axes: tuple[Var, ...]
    position: int


N = TypeVar("N", bound=Node)
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def _intern(
    kind: type[N], dtype: str, fields: tuple[Any, ...], args: tuple[Node, ...] = (), indices: tuple[Index, ...] = ()
) -> N:
    node: N | None = _interned.get((kind, dtype, fields))
    if node is not None:
        return node
    node = kind()
    node.__dict__.update(zip(kind.__match_args__, fields))
    node.dtype = dtype
    node.children, node.free, node.reads, node.depth = args, frozenset(), frozenset(), 1
    for index in indices:
        node.free |= index.free
        if index.opaque:
            node.children += tuple(atom.value for atom in index.atoms() if isinstance(atom, Opaque))
    for child in node.children:
        node.free |= child.free
        node.reads |= child.reads
        node.depth = max(node.depth, child.depth + 1)
    node.reduces = kind is Reduce or any(child.reduces for child in node.children)
    if isinstance(node, Load):
        node.reads |= {node.source}
    elif isinstance(node, Reduce):
        node.free -= set(node.axes)
    if node.depth > 64:
        _make_room(node.depth)
    _interned[kind, dtype, fields] = node
    return node


def _make_room(depth: int) -> None:
    """Passes recurse over nodes, a few frames a level, which Python's default limit allows only for shallow ones."""
    if depth > MAX_DEPTH:
        raise ExpressionError(f"an expression nests deeper than {MAX_DEPTH} operations; use a reduction, or two stages")
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 8 * depth))


def const(value: bool | int | float, dtype: str) -> Const:
    """`value`, rounded to `dtype`. An integer must fit."""
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            value = float(dtypes.convert(float(value), dtype))
        # The bits tell 0.0 from -0.0, and make NaN equal to itself.
        node = _intern(Const, dtype, (struct.pack("d", value),))
        node.value = value
        return node
    lo, hi = dtypes.integer_range(dtype)
    if not lo <= value <= hi or value != int(value):
        raise ExpressionError(f"{value} is not a value of {dtype}")
    return _intern(Const, dtype, (bool(value) if dtype == "bool" else int(value),))


TRUE: Node = const(True, "bool")
FALSE: Node = const(False, "bool")


@lru_cache(maxsize=1024)
def _index_constant(value: int) -> Const:
    return const(value, INDEX_DTYPE)


def index_value(index: Index) -> Node:
    if index.value is not None:
        return _index_constant(index.const)
    if isinstance(atom := index.atom, Opaque):
        return cast(atom.value, INDEX_DTYPE)
    return _intern(IndexValue, INDEX_DTYPE, (index,), indices=(index,))


def holds(index: Index) -> Node:
    if is_nonnegative(index):
        return TRUE
    if is_nonnegative(-1 - index):
        return FALSE
    return _intern(Holds, "bool", (index,), indices=(index,))


def load(source: Storage, indices: Iterable[Index]) -> Load:
    indices = tuple(indices)
    return _intern(Load, source.dtype, (source, indices), indices=indices)


def call(op: str, *args: Node, dtype: str | None = None) -> Node:
    """The operation `op`, with conditions that are known already folded away."""
    first, last = args[0], args[-1]
    if op == "select" and (isinstance(first, Const) or args[1] is last):
        return args[1] if first is TRUE else last
    if op == "require" and first is TRUE:
        return last
    if op in ("and", "or"):
        neutral = TRUE if op == "and" else FALSE
        if isinstance(first, Const) or isinstance(last, Const):
            return last if first is neutral else first if last is neutral else call("not", neutral)
        if first is last:
            return first
    if op == "not":
        match first:
            case Const(value):
                return FALSE if value else TRUE
            case Holds(index):
                return holds(-1 - index)
            case Call("not", (inner,)):
                return inner
    if op == "cast":
        assert dtype is not None
        if first.dtype == dtype:
            return first
        if isinstance(first, Const) and not dtypes.is_float(first.dtype) and abs(first.value) < 1 << 24:
            lo, hi = (-(1 << 24), 1 << 24) if dtypes.is_float(dtype) else dtypes.integer_range(dtype)
            if lo <= first.value <= hi:
                return const(first.value, dtype)
    return _intern(Call, dtype or ("bool" if op in COMPARISONS else last.dtype), (op, args), args)


def cast(node: Node, dtype: str) -> Node:
    return call("cast", node, dtype=dtype)


def all_of(conditions: Iterable[Node]) -> Node:
    return reduce(lambda a, b: call("and", a, b), conditions, TRUE)


def conjuncts(condition: Node) -> list[Node]:
    """Conditions that all hold exactly when `condition` does."""
    match condition:
        case Call("and", (a, b)):
            return conjuncts(a) + conjuncts(b)
        case Call("not", (Call("or", (a, b)),)):
            return conjuncts(call("not", a)) + conjuncts(call("not", b))
    return [] if condition is TRUE else [condition]


def in_bounds(access: Load) -> Node:
    """The condition under which `access` stays inside what it reads."""
    return all_of(holds(side) for i, dim in zip(access.indices, access.source.dims) for side in (i, dim - 1 - i))


def require_in_bounds(access: Load) -> Node:
    """`access`, checked as the kernel runs."""
    reported: list[Node] = []
    for axis, (i, dim) in enumerate(zip(access.indices, access.source.dims)):
        if not (is_nonnegative(i) and is_nonnegative(dim - 1 - i)):
            reported += _index_constant(axis), index_value(i), index_value(dim)
    return call("require", in_bounds(access), *reported, access)


def checked_indices(node: Node) -> list[tuple[int, Node, Node]]:
    """If `node` is a `require`, the axis, the index and the size of each index that it checks."""
    reported = node.args[1:-1] if isinstance(node, Call) and node.op == "require" else ()
    return [(axis.as_index().const, i, size) for axis, i, size in zip(*(reported[n::3] for n in range(3)))]


def operands(node: Node) -> tuple[Node, ...]:
    """The children that decide what `node` computes, without those that only an error reports."""
    return (node.args[0], node.args[-1]) if isinstance(node, Call) and node.op == "require" else node.children


def reduction(combiner: Combiner, sources: Iterable[Node], axes: Iterable[Var], position: int = 0) -> Reduce:
    sources = tuple(sources)
    return _intern(Reduce, sources[position].dtype, (combiner, sources, tuple(axes), position), sources)


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """Every node that the roots are computed from, once, and operands before their users."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(operands(node)))


def loads(roots: Iterable[Node]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def rebuild(node: Node, on_node: Callable[[Node], Node], on_index: Callable[[Index], Index] | None = None) -> Node:
    """`node` with its operands and indices mapped. By default, only the opaque values in an index are."""

    def open_up(index: Index) -> Index:
        return index.replace(reopen, lambda atom: atom.opaque) if index.opaque else index

    def reopen(atom: Var | Opaque) -> Index:
        assert isinstance(atom, Opaque)
        return on_node(atom.value).as_index()

    mapped = on_index or open_up
    match node:
        case Call(op, args):
            new = tuple([on_node(arg) for arg in args])
            return node if new == args else call(op, *new, dtype=node.dtype)
        case Load(source, indices):
            return load(source, map(mapped, indices))
        case IndexValue(index):
            return index_value(mapped(index))
        case Holds(index):
            return holds(mapped(index))
        case Reduce(combiner, sources, axes, position):
            return reduction(combiner, map(on_node, sources), axes, position)
    return node


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, operands first."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            done[node] = rule(rebuild(node, visit) if node.children else node)
        return done[node]

    return [visit(root) for root in roots]


def substitute(roots: Iterable[Node], values: Mapping[Var, Index]) -> list[Node]:
    """Replace variables, also the axes of a reduction inside its sources: that is how lowering moves it into loops."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node.free.isdisjoint(values) and not node.reduces:
            return node
        if node not in done:
            done[node] = rebuild(node, visit, lambda index: index.substitute(values))
        return done[node]

    return [visit(root) for root in roots]
