"""From the code of a warp to that of its lanes, in a launch that uses the tensor cores.

A schedule speaks of a warp as if it were one thread. The tensor cores spread each 16 by 8 results over its lanes:

    a lane has the rows `lane // 4 + 8 * half`, and the columns `lane % 4 * 2 + pair`

The four lanes that share their rows are a *quad*. Every loop that touches such results is shared out in the same way,
and so is every private buffer that those loops write, and so on. An epilogue, or a softmax between two products, then
never leaves the registers. A lane's part of a buffer is its *fragment*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.targets.cuda.hardware import VECTOR_BYTES, Gpu
from tilewright.targets.cuda.launches import Grid, allocated, tensor_core_sums
from tilewright.targets.cuda.products import Product, find_product, on_one_warp, unrolled
from tilewright.targets.cuda.warpgroups import on_four_warps
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, span
from tilewright.te.loops import Allocate, Block, Buffer, For, If, Native, Stmt, Store
from tilewright.te.nodes import Call, Holds, Load, Node, Storage

Role: TypeAlias = Literal["row", "column"]
PIECE = {"row": 16, "column": 8}  # Of which each lane has two.
QUAD = 4


def use_tensor_cores(grid: Grid, gpu: Gpu) -> Grid:
    if not tensor_core_sums(grid.body):
        return grid
    return replace(grid, body=_Warp(grid, gpu).block(grid.body))


def _is_product(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "tensorized"


def _outside_products(block: Block) -> Iterator[Stmt]:
    for stmt in block:
        yield stmt
        for inner in () if _is_product(stmt) else loops.blocks(stmt):
            yield from _outside_products(inner)


def _reads(block: Block) -> list[Load]:
    return nodes.loads(node for stmt in loops.statements(block) for node in loops.expressions(stmt))


def _lies_as_sums(factor: Load, side: Var, k: Var) -> bool:
    is_whole = factor.indices[-2:] == (as_index(side), as_index(k)) and (side.hi + 1) % 16 == 0
    return is_whole and dtypes.itemsize(factor.dtype) == 2


def _find_roles(block: Block, private: frozenset[Storage]) -> dict[Var | tuple[Storage, int], Role]:
    """Of loops, and of the dimensions of private buffers."""
    roles: dict[Var | tuple[Storage, int], Role] = {}
    statements = list(_outside_products(block))
    counters = {as_index(stmt.var) for stmt in statements if isinstance(stmt, For)}
    targets = [target for stmt in statements if isinstance(stmt, Store) for target in stmt.targets]
    for p in map(find_product, filter(_is_product, statements)):
        # A factor that the warp works out for itself is spread too, if whole loops do that.
        factors = [
            x for x, side in ((p.left, p.i), (p.right, p.j)) if x.source in private and _lies_as_sums(x, side, p.k)
        ]
        factors = [x for x in factors if all(counters >= set(y.indices[-2:]) for y in targets if y.source is x.source)]
        for each in (p.sums, *factors):
            roles |= {(each.source, len(each.indices) - 2): "row", (each.source, len(each.indices) - 1): "column"}
    links: list[tuple[Var | tuple[Storage, int], Var | tuple[Storage, int]]] = []
    for store in (stmt for stmt in statements if isinstance(stmt, Store)):
        for access in nodes.loads(loops.expressions(store)):
            for position, index in enumerate(access.indices if access.source in private else ()):
                if isinstance(var := index.atom, Var):
                    links.append(((access.source, position), var))
                    links += [(var, (access.source, position))] * (access in store.targets)
    while new := {to: roles[start] for start, to in links if start in roles and to not in roles}:
        roles |= new
    return roles


class _Warp:
    def __init__(self, grid: Grid, gpu: Gpu) -> None:
        self.grid, self.gpu, self.lane = grid, gpu, as_index(grid.indices["threadIdx.x"])
        self.private: frozenset[Storage] = frozenset(x for x in allocated(grid.body) if x.scope != "shared")
        self.roles = _find_roles(grid.body, self.private)
        self.fragments: dict[Storage, Buffer] = {}
        for buffer in allocated(grid.body):
            if any((buffer, n) in self.roles for n in range(len(buffer.dims))):
                roles = [self.roles.get((buffer, n)) for n in range(len(buffer.dims))]
                dims = [ceil_div(dim, PIECE[role]) if role else dim for dim, role in zip(buffer.dims, roles)]
                dims += [as_index(2) for role in roles if role]
                self.fragments[buffer] = Buffer(buffer.name, buffer.dtype, dims, "local")
        self.digits: dict[Var, tuple[Index, Index]] = {}  # Of each loop around: which piece, and which of its two.
        self.together = True  # Whether all warps come here.

    def block(self, block: Block) -> Block:
        return loops.join(map(self._statement, block))

    def _statement(self, stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind == "tensorized":
            return self._product(find_product(stmt))
        if isinstance(stmt, For) and stmt.var in self.roles:
            if any(self.lane.free & read.free for read in _reads((stmt,))):
                raise ScheduleError(
                    "the tensor cores need threadIdx.x for the lanes of a warp; bind warps to threadIdx.y"
                )
            return self._wide_stores(stmt) or (self._sweep(stmt) if self.digits else self._with_fast_path(stmt))
        if isinstance(stmt, Allocate):
            stmt = replace(stmt, buffers=tuple(self.fragments.get(each, each) for each in stmt.buffers))
        together = self.together
        self.together &= not any(node.free & self.grid.threads for node in loops.expressions(stmt))
        result = loops.map_blocks(loops.map_nodes(stmt, self._of_lane), self.block)
        self.together = together
        if isinstance(stmt, Store) and stmt.targets[0].source not in self.private:
            # A row's value is in all lanes of a quad, and a column's in all quads. One of them stores it.
            roles = {self.roles[var] for var in self.digits}
            copy = self.lane % QUAD if roles == {"row"} else self.lane // QUAD if roles == {"column"} else ZERO
            return loops.branch(nodes.holds(-copy), result)
        return result

    def _position(self, var: Var) -> Index:
        piece, which = self.digits[var]
        if self.roles[var] == "row":
            return piece * 16 + which * 8 + self.lane // QUAD
        return piece * 8 + self.lane % QUAD * 2 + which

    def _of_lane(self, roots: Sequence[Node]) -> list[Node]:
        def own(node: Node) -> Node:
            if not (isinstance(node, Load) and node.source in self.fragments):
                return node
            pieces, which = list(node.indices), []
            for position, index in enumerate(node.indices):
                if role := self.roles.get((node.source, position)):
                    if not isinstance(var := index.atom, Var) or var not in self.digits or self.roles[var] != role:
                        raise _not_its_own(node.source)
                    pieces[position] = self.digits[var][0]
                    which.append(self.digits[var][1])
            return nodes.load(self.fragments[node.source], [*pieces, *which])

        return nodes.substitute(nodes.rewrite(roots, own), {var: self._position(var) for var in self.digits})

    def _with_fast_path(self, nest: For) -> Block:
        """Most tiles of scores lie wholly inside their mask. For those, one test of a corner stands for all."""
        statements = list(loops.statements((nest,)))
        stores = [stmt for stmt in statements if isinstance(stmt, Store)]
        varying = frozenset(stmt.var for stmt in statements if isinstance(stmt, For))
        if len(stores) != 1 or stores[0].targets[0].source not in self.fragments:
            return self._sweep(nest)
        selects = [x for x in nodes.walk(stores[0].values) if isinstance(x, Call) and x.op == "select"]
        tests = [test for select in selects for test in nodes.conjuncts(select.args[0]) if isinstance(test, Holds)]
        corners = {x: found[0] for x in tests if x.free & varying and (found := span(x.index, varying))}
        if not corners:
            return self._sweep(nest)
        [fast] = loops.map_all_nodes((nest,), lambda xs: nodes.rewrite(xs, lambda x: nodes.TRUE if x in corners else x))
        assert isinstance(fast, For)
        return loops.branch(nodes.all_of(map(nodes.holds, corners.values())), self._sweep(fast), self._sweep(nest))

    def _sweep(self, loop: For) -> Block:
        var, role = loop.var, self.roles[loop.var]
        if any(self.roles[other] == role for other in self.digits):
            raise _not_its_own(next(x.source for x in _reads((loop,)) if x.source in self.fragments))
        piece, which = Var("piece", ceil_div(var.extent or ZERO, PIECE[role])), Var(f"{role}", 2)
        sums = self._sums_along(loop)
        self.digits[var] = as_index(piece), as_index(which)
        position = self._position(var)
        within = nodes.all_of(map(nodes.holds, (position - loop.start, loop.stop - 1 - position)))
        body = loops.branch(within, self.block(loop.body))
        del self.digits[var]
        is_vector = role == "column" and not sums and not any(isinstance(x, For) for x in loops.statements(body))
        result = unrolled([piece], loops.loop(which, body, "vectorized" if is_vector else "unrolled"))
        for total, op in sums.items():
            [own] = nodes.loads(self._of_lane([total]))
            if op == "add":  # What it held before must count once.
                first = nodes.call("select", nodes.holds(-(self.lane % QUAD)), own, nodes.const(0, own.dtype))
                result = (loops.store(own, first), *result)
            for distance in (1, 2):
                theirs = nodes.call("shuffle", nodes.const(distance, "int32"), own)
                result += (loops.store(own, nodes.call(op, own, theirs)),)
        return result

    def _sums_along(self, loop: For) -> dict[Load, str]:
        """What a loop over columns reduces into, with the operation. All else must be stored for each iteration."""
        inner, sums = set(allocated(loop.body)), dict[Load, str]()
        for store in (stmt for stmt in loops.statements(loop.body) if isinstance(stmt, Store)):
            for target in store.targets:
                if target.source in inner and target.source not in self.private:
                    raise ScheduleError(
                        f"warps cannot combine their {target.source.name}; split the sum with s.rfactor"
                    )
                if target.source in inner or (loop.var in target.free and target.source not in self.private):
                    continue
                if as_index(loop.var) in target.indices:
                    continue
                match store.values:
                    case [Call("add" | "max" | "min" as op, (total, _))] if total is target and not target.free:
                        if self.roles[loop.var] == "column" and target.source in self.private:
                            sums[target] = op
                            continue
                raise _not_its_own(target.source)
        return sums

    def _wide_stores(self, rows: For) -> Block:
        """For 16-bit results. The lanes of a quad trade their pairs, so that each stores 8 neighbouring columns."""
        row_exists, columns = _guarded(rows.body)
        if not isinstance(columns, For) or [self.roles.get(x.var) for x in (rows, columns)] != ["row", "column"]:
            return ()
        exists, store = _guarded(columns.body)
        if (
            not isinstance(store, Store)
            or len(store.targets) > 1
            or (target := store.targets[0]).source in self.private
        ):
            return ()
        i, j, width = rows.var, columns.var, VECTOR_BYTES // 2
        is_whole = all(x.start == 0 and x.stop == x.var.extent for x in (rows, columns)) and rows.stop % 16 == 0
        if dtypes.itemsize(target.dtype) != 2 or not is_whole or columns.stop % (QUAD * width) != 0:
            return ()
        group, eight = Var("group", columns.stop // width), Var("element", width)
        spread = {j: as_index(group) * width + eight}
        start = loops.offset(target).substitute(spread) - eight
        tests = [x.index.substitute(spread) // width if isinstance(x, Holds) else None for x in nodes.conjuncts(exists)]
        if eight in start.free or start % width != 0 or any(x is None or eight in x.free for x in tests):
            return ()

        m, half, n, pair = Var("piece", rows.stop // 16), Var("row", 2), Var("piece", QUAD), Var("column", 2)
        four = Var("four", columns.stop // (QUAD * width))
        results = Buffer("results", target.dtype, (as_index(four.extent or 0), as_index(width)), "local")

        def result(position: Index) -> Load:
            return nodes.load(results, [as_index(four), position])

        self.digits = {i: (as_index(m), as_index(half)), j: (as_index(four) * QUAD + n, as_index(pair))}
        row_exists, has_pair, value = self._of_lane([row_exists, exists, *store.values])
        traded = {i: self._position(i), j: (as_index(four) * QUAD + self.lane % QUAD) * width + eight}
        self.digits = {}
        computed = loops.branch(has_pair, (loops.store(result(as_index(n) * 2 + pair), value),))
        [place] = nodes.loads([target.substitute(traded)])[-1:]
        stored = loops.branch(exists.substitute(traded), (loops.store(place, result(as_index(eight))),))
        body = loops.branch(row_exists, unrolled([four, n], loops.loop(pair, computed, "vectorized")))
        body += unrolled([four], (Native("transpose_in_quad", "", (result(ZERO),)),))
        body += loops.branch(row_exists, unrolled([four], loops.loop(eight, stored, "vectorized")))
        return unrolled([m, half], (Allocate((results,), body),))

    def _product(self, product: Product) -> Block:
        if any(self.lane.free & read.free for read in (product.sums, product.left, product.right)):
            raise ScheduleError("the tensor cores need threadIdx.x for the lanes of a warp; bind warps to threadIdx.y")
        for factor, side in ((product.left, product.i), (product.right, product.j)):
            roles = [self.roles.get((factor.source, n)) for n in range(len(factor.indices))][-2:]
            is_in_place = roles == ["row", "column"] and _lies_as_sums(factor, side, product.k)
            if factor.source in self.fragments and not is_in_place:
                raise _not_its_own(factor.source)
        can_group = self.gpu.has_warpgroups and self.together
        grouped = on_four_warps(product, self.grid, self.fragments) if can_group else ()
        return grouped or on_one_warp(product, self.lane, self.fragments)


def _guarded(block: Block) -> tuple[Node, Stmt | None]:
    """The one statement in a block, if it has only one, and the condition under which that runs."""
    match block:
        case (If(condition, then, ()),):
            inner, stmt = _guarded(then)
            return nodes.call("and", condition, inner), stmt
    return nodes.TRUE, block[0] if len(block) == 1 else None


def _not_its_own(buffer: Storage) -> ScheduleError:
    return ScheduleError(
        f"a warp computes {buffer.name} on the tensor cores, so a lane has only a part, and these loops need others.\n"
        '  Give it the scope "shared", or store it directly: the sums are in registers anyway.'
    )
