"""The loop IR: what a schedule lowers to, and what a target generates code from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, TypeAlias, get_args

from tilewright import dtypes
from tilewright.te import nodes
from tilewright.te.index import ONE, ZERO, Index, Var, product, total
from tilewright.te.nodes import Call, Holds, Load, Node, Storage

GpuThread: TypeAlias = Literal[
    "blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x", "threadIdx.y", "threadIdx.z", "vthread"
]
Thread: TypeAlias = Literal["core", GpuThread]
LoopKind: TypeAlias = Literal["serial", "parallel", "unrolled", "vectorized", "tensorized", Thread]

GPU_THREADS: tuple[str, ...] = get_args(GpuThread)
BLOCKS, THREADS = GPU_THREADS[:3], GPU_THREADS[3:6]
WARP = 32


class Buffer(Storage):
    """Memory that holds elements in row-major order, unless `strides` say otherwise."""

    def __init__(
        self,
        name: str,
        dtype: str,
        dims: Sequence[Index],
        scope: str = "global",
        strides: Sequence[Index] | None = None,
        copies: int = 1,
        swizzled: bool = False,
    ) -> None:
        self.swizzled = swizzled  # A GPU permutes its rows' pieces, so that a column of them lies in different banks.
        self.copies = copies  # Successive allocations take turns in this many places, where that lets them overlap.
        self.name, self.dtype, self.dims, self.scope = name, dtype, tuple(dims), scope
        self.strides = tuple(row_major(dims) if strides is None else strides)

    @property
    def size(self) -> Index:
        """Elements that it occupies, padding included."""
        return self.strides[0] * self.dims[0] if self.dims else ONE

    @property
    def nbytes(self) -> Index:
        return self.size * dtypes.itemsize(self.dtype)


def row_major(dims: Sequence[Index]) -> list[Index]:
    return [product(dims[position + 1 :]) for position in range(len(dims))]


def offset(access: Load) -> Index:
    """The position of an element in its buffer or tensor. A single index into several dimensions is that already."""
    source = access.source
    if len(access.indices) != len(source.dims):
        return access.indices[0]
    strides = source.strides if isinstance(source, Buffer) else row_major(source.dims)
    return total(index * stride for index, stride in zip(access.indices, strides))


def element_at(memory: Storage, position: Index) -> Load:
    """The access whose `offset` is `position`."""
    stride = memory.strides[0] if isinstance(memory, Buffer) and len(memory.dims) == 1 else 1
    return nodes.load(memory, [position if stride == 1 else position // stride])


@dataclass(frozen=True, eq=False)
class Store:
    """Computes all `values`, and then writes each to its target."""

    targets: tuple[Load, ...]
    values: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class For:
    """Runs `body` for `start <= var < stop`, a range within the variable's extent."""

    var: Var
    stop: Index
    body: Block
    kind: LoopKind = "serial"
    start: Index = ZERO


@dataclass(frozen=True, eq=False)
class If:
    condition: Node
    then: Block
    otherwise: Block = ()
    peel: bool = False  # The condition guards a tail, which should get a copy of the loops to itself.


@dataclass(frozen=True, eq=False)
class Allocate:
    """Buffers that live while `body` runs. They start with arbitrary contents."""

    buffers: tuple[Buffer, ...]
    body: Block


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that `target` will soon be read. It may lie outside its buffer."""

    target: Load


@dataclass(frozen=True, eq=False)
class Native:
    """Calls `function`, which `source` defines in LLVM IR. Its arguments are `addresses`, then `values`.

    Without a source it is one of the target's own instructions.
    """

    function: str
    source: str
    addresses: tuple[Load, ...]
    values: tuple[Node, ...] = ()


Stmt: TypeAlias = Store | For | If | Allocate | Prefetch | Native
Block: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel. It takes the buffers `params`, and then the values of `sizes`."""

    name: str
    params: tuple[Buffer, ...]
    outputs: frozenset[Buffer]
    sizes: tuple[Var, ...]
    body: Block

    def __repr__(self) -> str:
        return f"the loops of {self.name}"

    def __str__(self) -> str:
        from tilewright.te.printer import format_function

        return format_function(self)


def store(target: Load, value: Node) -> Store:
    return Store((target,), (value,))


def loop(var: Var, body: Block, kind: LoopKind = "serial") -> Block:
    """A loop over the whole extent of `var`. A variable with one value is a constant, and needs no loop.

    One over a GPU's blocks stays even so, since it says what belongs to one launch.
    """
    assert var.extent is not None
    if not body or var.extent.hi <= 0:
        return ()
    return body if var.extent == 1 and kind not in BLOCKS else (For(var, var.extent, body, kind),)


def loop_between(var: Var, start: Index, stop: Index, body: Block, kind: LoopKind = "serial") -> Block:
    """A loop over a part of the extent of `var`."""
    if start == 0 and stop == var.extent:
        return loop(var, body, kind)
    return (For(var, stop, body, kind, start),) if body and (stop - start).hi > 0 else ()


def branch(condition: Node, then: Block, otherwise: Block = (), *, peel: bool = False) -> Block:
    if isinstance(condition, nodes.Const):
        return then if condition.value else otherwise
    if not then:
        return (If(nodes.call("not", condition), otherwise),) if otherwise else ()
    return (If(condition, then, otherwise, peel),)


def blocks(stmt: Stmt) -> tuple[Block, ...]:
    match stmt:
        case If():
            return stmt.then, stmt.otherwise
        case For() | Allocate():
            return (stmt.body,)
    return ()


def expressions(stmt: Stmt) -> tuple[Node, ...]:
    """The nodes in a statement itself, not in the statements that it holds."""
    match stmt:
        case Store():
            return stmt.targets + stmt.values
        case For():
            return nodes.index_value(stmt.start), nodes.index_value(stmt.stop)
        case If():
            return (stmt.condition,)
        case Prefetch():
            return (stmt.target,)
        case Native():
            return stmt.addresses + stmt.values
    return ()


def selecting_tests(stmt: Store) -> list[Holds]:
    """The tests of indices, or of one stored flag, on which it depends whether the statement reads something."""
    selects = [
        node for node in nodes.walk(stmt.values) if isinstance(node, Call) and node.op == "select" and node.reads
    ]
    parts = [part for select in selects for part in nodes.conjuncts(select.args[0])]
    return [part for part in dict.fromkeys(parts) if isinstance(part, Holds) and all(map(_is_flag, part.reads))]


def _is_flag(memory: Storage) -> bool:
    return all(dim == 1 for dim in memory.dims)


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, outer ones first."""
    pending = list(reversed(block))
    while pending:
        yield (stmt := pending.pop())
        for inner in reversed(blocks(stmt)):
            pending += reversed(inner)


def has_checks(block: Block) -> bool:
    """Whether it may stop the kernel."""
    everything = nodes.walk(node for stmt in statements(block) for node in expressions(stmt))
    return any(isinstance(node, Call) and node.op == "require" for node in everything)


def take_turns(allocation: Allocate) -> list[list[Buffer]]:
    """Its buffers in groups that can share their memory, since no two of a group are in use at once."""
    if len(allocation.buffers) < 3:
        return [[buffer] for buffer in allocation.buffers]
    uses = [{x for s in statements((stmt,)) for node in expressions(s) for x in node.reads} for stmt in allocation.body]
    lives = {buffer: [n for n, used in enumerate(uses) if buffer in used] or [0] for buffer in allocation.buffers}
    groups: list[list[Buffer]] = []
    for buffer in sorted(lives, key=lambda each: lives[each][0]):
        free = [group for group in groups if lives[group[-1]][-1] < lives[buffer][0]]
        if free:
            min(free, key=lambda group: abs(group[-1].nbytes.typical - buffer.nbytes.typical)).append(buffer)
        else:
            groups.append([buffer])
    return groups


def map_blocks(stmt: Stmt, function: Callable[[Block], Block]) -> Block:
    """`stmt` with `function` applied to the blocks that it holds. It vanishes if they do."""
    match stmt:
        case If():
            return branch(stmt.condition, function(stmt.then), function(stmt.otherwise), peel=stmt.peel)
        case For():
            return (For(stmt.var, stmt.stop, body, stmt.kind, stmt.start),) if (body := function(stmt.body)) else ()
        case Allocate():
            return (Allocate(stmt.buffers, body),) if (body := function(stmt.body)) else ()
    return (stmt,)


def map_nodes(stmt: Stmt, function: Callable[[Sequence[Node]], Sequence[Any]]) -> Stmt:
    """`stmt` with `function` applied to the list of its own nodes."""
    new = tuple(function(expressions(stmt)))
    match stmt:
        case Store(targets):
            return Store(new[: len(targets)], new[len(targets) :])
        case For():
            return replace(stmt, start=new[0].as_index(), stop=new[1].as_index())
        case If():
            return replace(stmt, condition=new[0])
        case Prefetch():
            return Prefetch(new[0])
        case Native(addresses=addresses):
            return replace(stmt, addresses=new[: len(addresses)], values=new[len(addresses) :])
    return stmt


def map_all_nodes(block: Block, function: Callable[[Sequence[Node]], Sequence[Any]]) -> Block:
    return join(map_blocks(map_nodes(stmt, function), lambda inner: map_all_nodes(inner, function)) for stmt in block)


def join(parts: Iterable[Block]) -> Block:
    return tuple(chain.from_iterable(parts))
