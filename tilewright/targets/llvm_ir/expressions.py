"""Code for expressions: indices, addresses, loads and stores, on scalars or on the lanes of a vector loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright import dtypes
from tilewright.targets.llvm_ir import arithmetic
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal, type_name
from tilewright.te import nodes
from tilewright.te.index import Atom, Compound, Index, Opaque, Term, Var, as_index, is_nonnegative
from tilewright.te.loops import Buffer
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Storage

REPORT = Buffer("report", "int64", ())  # Bound to where a check that fails says why.
_FAR = 1 << 20
NEAR = 4  # Lanes that lie within so many vectors are shuffled out of those.


@dataclass(frozen=True)
class Binding:
    """The value of a variable or the address of a buffer, and the depth of the scope that defines it."""

    value: Value
    depth: int = 0
    private: bool = False  # A buffer that no other thread can touch just now.
    steady: bool = False  # A buffer that the kernel never writes.


class ExpressionWriter:
    """Inside a vector loop, what depends on `lane` is a vector, and only the lanes in `mask` may touch memory."""

    failed: Value | str = literal(1, "int32")  # What the function returns if a check fails.

    def __init__(self, asm: Assembler, integer: str = "int64") -> None:
        self.asm, self.integer = asm, integer  # The dtype of an index that is the same in all lanes.
        self.bindings: dict[Var | Storage, Binding] = {}
        self.lane: Var | None = None
        self.mask: Value | None = None
        self._known: dict[Node, Value] = {}  # Values that this straight run of code has computed.
        self._readers: defaultdict[Storage, list[Node]] = defaultdict(list)

    @property
    def lanes(self) -> int:
        return int(self.lane.hi) + 1 if self.lane else 0

    def forget(self) -> None:
        """Control flow forks or joins here."""
        self._known, self._readers = {}, defaultdict(list)

    @contextmanager
    def masked(self, condition: Value) -> Iterator[None]:
        mask, known = self.mask, dict(self._known)
        self.mask = self.asm.splat(condition, self.lanes) if mask is None else self.asm.binary("and", mask, condition)
        yield
        # What was loaded under a mask lacks the other lanes, and what was stored under it is gone from `_known`.
        self.mask, self._known = mask, {node: value for node, value in known.items() if node in self._known}

    def value(self, node: Node) -> Value:
        if node not in self._known:
            value = self._compute(node)
            self._known[node] = value
            for source in node.reads:
                self._readers[source].append(node)
        return self._known[node]

    def _compute(self, node: Node) -> Value:
        asm = self.asm
        match node:
            case Const(number):
                return literal(number, node.dtype)
            case Load():
                return self._load(node)
            case IndexValue(index):
                return asm.convert("sext", self.index(index), node.dtype)
            case Holds(index):
                return self._holds(index)
            case Call("select", (condition, a, b)):
                return self._select(node, condition, a, b)
            case Call("and", (Holds(a), Holds(b))) if a.opaque and 0 <= ((a + b).value or -1) < 1 << 31:
                # Below zero is far above the limit, to an unsigned comparison.
                position = self.index(a)
                return asm.binary("icmp ule", position, arithmetic.cast(asm, self.index(a + b), position.dtype))
            case Call("and", (a, b)) if not self._is_safe(b):
                return self._select(node, a, b, nodes.FALSE)
            case Call("or", (a, b)) if not self._is_safe(b):
                return self._select(node, a, nodes.TRUE, b)
            case Call("require", (condition, *_, a)):
                failed = asm.binary("xor", self.value(condition), True)
                failed = failed if self.mask is None else asm.binary("and", failed, self.mask)
                asm.return_if(asm.any_lane(failed), self.failed, lambda: self._report(node))
                return self.value(a)
            case Call("cast", (IndexValue(index),)):
                return arithmetic.cast(asm, self.index(index), node.dtype)
            case Call("cast", (Call("shr", (Call("add", (product, Const(nudge))), Const(count))),), dtype="int32") if (
                factors := _narrow_factors(product)
            ) and 0 <= count <= 32:
                left, right = map(self.value, factors)
                return arithmetic.shifted_product(asm, left, right, int(nudge), int(count))
            case Call(op, args):
                return self.apply(op, [self.value(arg) for arg in args], node.dtype)
        raise AssertionError(node)

    def _holds(self, index: Index) -> Value:
        asm = self.asm
        varying, steady = index.partition({self.lane} if self.lane else set())
        if max(steady.hi, -steady.lo) < 1 << 30 or varying.opaque or not 0 < max(varying.hi, -varying.lo) < _FAR:
            return asm.binary("icmp sge", self.index(index), 0)
        # How far a symbolic or loaded size lies beyond the lanes makes no difference, and so they compare as int32.
        near = asm.intrinsic("smin", asm.intrinsic("smax", self.index(-steady), -_FAR), _FAR)
        return asm.binary("icmp sge", self.index(varying), arithmetic.cast(asm, near, "int32"))

    def apply(self, op: str, args: Sequence[Value], dtype: str) -> Value:
        return arithmetic.apply(self.asm, op, args, dtype)

    def _report(self, check: Node) -> None:
        """Write the record that `abi` describes, unless another thread has.

        It compares the indices anew. To keep the check's own lanes for that would slow the checks that pass.
        """
        asm, known = self.asm, dict(self._known)
        value = limit = literal(0, "int64")
        for _, index, size in reversed(nodes.checked_indices(check)):
            at, end = self.value(index), self.value(size)
            outside = asm.binary("icmp uge", at, end)
            outside = outside if self.mask is None else asm.binary("and", outside, self.mask)
            if outside.lanes:
                at = asm.select(outside, at, -(1 << 63))
                at = asm.call(f"llvm.vector.reduce.smax.{at.suffix}", value, at)
            here = asm.any_lane(outside)
            value, limit = asm.select(here, at, value), asm.select(here, end, limit)
        self._known = known
        record, claim = self.bindings[REPORT].value, asm.binary("add", limit, 1)
        outcome = asm.emit(f"cmpxchg {record}, i64 0, {claim} monotonic monotonic, align 8", "int64")
        is_first = asm.emit(f"extractvalue {{ i64, i1 }} {outcome.text}, 1", "bool")
        second = asm.emit(f"getelementptr i64, {record}, i64 1", record.dtype)
        asm.branch(is_first, lambda: asm.line(f"store {value}, {second}, align 8"), lambda: None)

    def alignment(self, buffer: Storage, offset: Index) -> int:
        """The bytes that the address of this element is known to be a multiple of. Arrays may lie anywhere."""
        return 1

    def _select(self, node: Node, condition: Node, a: Node, b: Node) -> Value:
        asm, test = self.asm, self.value(condition)
        if self._is_safe(a) and self._is_safe(b):
            return asm.select(test, self.value(a), self.value(b))
        if test.lanes:
            with self.masked(test):
                then = self.value(a)
            with self.masked(asm.binary("xor", test, True)):
                return asm.select(test, then, self.value(b))

        def side(chosen: Node) -> Callable[[], Value]:
            def write() -> Value:
                known = dict(self._known)
                result = asm.splat(self.value(chosen), self.lanes if self.lane in node.free else 0)
                self._known = known
                return result

            return write

        result: Value = asm.branch(test, side(a), side(b))
        return result

    def _is_safe(self, root: Node) -> bool:
        """Whether it does no harm to compute `root` where its value is not wanted."""
        return not root.reads or not any(
            not stays_inside(node) if isinstance(node, Load) else isinstance(node, Call) and node.op == "require"
            for node in nodes.walk([root])
        )

    # Indices. One that is the same in all lanes is computed in the outermost scope that can.

    def index(self, index: Index) -> Value:
        if index.value is not None:
            return literal(index.const, self.integer)
        if self.lane in index.free:
            return self._vector_index(index)
        asm = self.asm
        if index.const:
            return self._once(index, lambda: asm.binary("add", self.index(index - index.const), index.const))
        *outer, inner = self._by_depth(index)
        if outer:
            return self._once(index, lambda: asm.binary("add", self.index(index - inner), self.index(inner)))
        return self._once(index, lambda: self._sum(index, self.integer))

    def _once(self, index: Index, compute: Callable[[], Value]) -> Value:
        return compute() if self._is_fleeting(index) else self.asm.hoisted(self.depth_of(index), index, compute)

    def _is_fleeting(self, part: Index | Atom) -> bool:
        """Whether it reads memory that may change, or that is safe to read only here."""
        if not part.opaque:
            return False
        reads = [atom.value for atom in as_index(part).atoms() if isinstance(atom, Opaque)]
        return not all(isinstance(x, Load) and self.bindings[x.source].steady and _is_inside(x) for x in reads)

    def depth_of(self, part: Index | Atom) -> int:
        if self._is_fleeting(part):
            return len(self.asm.scopes) - 1
        return max((self.bindings[var].depth for var in part.free), default=0)

    def _by_depth(self, index: Index) -> list[Index]:
        """The terms of `index`, grouped by the scope in which they can be computed, outermost first."""
        groups: defaultdict[float, dict[Term, int]] = defaultdict(dict)
        for term, scale in index.terms.items():
            groups[max(self.depth_of(atom) + self._is_fleeting(atom) / 2 for atom in term)][term] = scale
        return [Index(groups[depth]) for depth in sorted(groups)]

    def _vector_index(self, index: Index) -> Value:
        """An int32 if that is enough, since a vector of those takes half the registers."""
        assert self.lane is not None
        dtype = "int32" if index.lo >= -(1 << 31) and index.hi < 1 << 31 else "int64"
        varying, steady = index.partition({self.lane})
        return self.asm.binary("add", self._sum(varying, dtype), arithmetic.cast(self.asm, self.index(steady), dtype))

    def _sum(self, index: Index, dtype: str) -> Value:
        asm, products = self.asm, []
        for term, scale in index.sorted_terms():
            factors = [arithmetic.cast(asm, self._atom(atom), dtype) for atom in term]
            factors += [literal(scale, dtype)] * (scale != 1)
            products.append(reduce(lambda a, b: asm.binary("mul", a, b), factors))
        return reduce(lambda a, b: asm.binary("add", a, b), products)

    def _atom(self, atom: Atom) -> Value:
        if atom is self.lane:
            return Value(f"<{', '.join(f'i32 {n}' for n in range(self.lanes))}>", "int32", self.lanes)
        if isinstance(atom, Var):
            return self.bindings[atom].value
        in_place = self._is_fleeting(atom) or self.lane in atom.free
        if isinstance(atom, Opaque):
            return self.value(atom.value) if in_place else self._hoisted_load(atom)
        assert isinstance(atom, Compound)
        if in_place:
            return self._compound(atom)
        return self.asm.hoisted(self.depth_of(atom), atom, lambda: self._compound(atom))

    def _hoisted_load(self, atom: Opaque) -> Value:
        mask, self.mask = self.mask, None
        value = self.asm.hoisted(self.depth_of(atom), atom, lambda: self._load(atom.value))
        self.mask = mask
        return value

    def _compound(self, atom: Compound) -> Value:
        asm, a, b = self.asm, self.index(atom.left), self.index(atom.right)
        dtype = (
            "int32"
            if max(-atom.left.lo, atom.left.hi, -atom.right.lo, atom.right.hi) < 1 << 31 and (a.lanes or b.lanes)
            else self.integer
        )
        a, b = arithmetic.cast(asm, a, dtype), arithmetic.cast(asm, b, dtype)
        if atom.op in ("min", "max"):
            return asm.intrinsic(f"s{atom.op}", a, b)
        if atom.left.lo < 0 and (divisor := atom.right.value) and divisor.bit_count() == 1:
            return (
                asm.binary("ashr", a, divisor.bit_length() - 1)
                if atom.op == "//"
                else asm.binary("and", a, divisor - 1)
            )
        if atom.left.lo < 0:
            return arithmetic.apply(asm, "floordiv" if atom.op == "//" else "floormod", [a, b], dtype)
        # Hoisted out of a loop that never runs, a division could meet a size of zero.
        return asm.binary("udiv" if atom.op == "//" else "urem", a, b if b.is_literal else asm.intrinsic("smax", b, 1))

    # Memory.

    def address(self, buffer: Storage, offset: Index) -> Value:
        """A pointer, or a vector of them. Each loop adds its own part of the offset to that of the loops outside."""
        asm, base = self.asm, self.bindings[buffer]

        def advance(pointer: Value, step: Index) -> Value:
            return self.advance(buffer, pointer, self.index(step))

        if self.lane in offset.free:
            assert self.lane is not None
            varying, steady = offset.partition({self.lane})
            return advance(self.address(buffer, steady), varying)
        if offset == 0:
            return base.value
        last = as_index(offset.const) if offset.const else self._by_depth(offset)[-1]
        if self._is_fleeting(offset) or offset.const:
            return advance(self.address(buffer, offset - last), last)
        depth = max(base.depth, self.depth_of(offset))
        # Each copy of peeled or unrolled code allocates a buffer anew, so the key needs the base too.
        key = buffer, base.value, offset
        return asm.hoisted(depth, key, lambda: advance(self.address(buffer, offset - last), last))

    def advance(self, buffer: Storage, pointer: Value, steps: Value) -> Value:
        element = type_name(_stored(buffer.dtype))
        return self.asm.emit(f"getelementptr {element}, {pointer}, {steps}", pointer.dtype, steps.lanes)

    def _load(self, access: Load) -> Value:
        value = self._load_raw(access)
        return self.asm.binary("icmp ne", value, 0) if access.dtype == "bool" else value

    def _load_raw(self, access: Load) -> Value:
        asm, buffer, [offset], dtype = self.asm, access.source, access.indices, _stored(access.dtype)
        mask = None if self.mask is None or stays_inside(access) else self.mask
        size = dtypes.itemsize(dtype)

        def plain(at: Index, lanes: int = 0, pointer: Value | None = None) -> Value:
            where = f"{pointer or self.address(buffer, at)}, align {self.alignment(buffer, at)}"
            return asm.emit(f"load {type_name(dtype, lanes)}, {where}", dtype, lanes)

        if self.lane is None or self.lane not in offset.free:
            if mask is None:
                return plain(offset)
            return plain(offset, 0, asm.select(asm.any_lane(mask), self.address(buffer, offset), asm.stack_slot(size)))
        zeros, first = Value("zeroinitializer", dtype, self.lanes), self._first_lane(offset)
        if mask is None and first is not None:
            return plain(first, self.lanes)

        def each_lane() -> Value:
            places = [self._at_lane(offset, n) for n in range(self.lanes)]
            distances = [distance for place in places if (distance := (place - places[0]).value) is not None]
            least, reach = min(distances), max(distances) - min(distances) + 1
            is_near = len(distances) == self.lanes > 2 and reach <= NEAR * self.lanes
            if not is_near or getattr(buffer, "scope", "") == "local":
                return asm.per_lane(dtype, self.lanes, lambda n: plain(places[n]))
            # All that lies between the lanes is loaded too. The last vector overlaps, to end at the last element.
            width = min(1 << reach.bit_length() - 1, 1 << self.lanes.bit_length() - 1)
            starts = [*range(0, reach - width, width), reach - width]
            vectors = [plain(places[0] + least + start, width) for start in starts]
            picks = [next((n, d - least - x) for n, x in enumerate(starts) if d - least < x + width) for d in distances]
            return asm.per_lane(dtype, self.lanes, lambda n: asm.lane(vectors[picks[n][0]], picks[n][1]))

        def masked() -> Value:
            pointer = self.address(buffer, offset if first is None else first)
            name = f"llvm.masked.{'gather' if first is None else 'load'}.{zeros.suffix}.{pointer.suffix}"
            return asm.call(name, zeros, pointer, literal(size, "int32"), self._lane_mask(mask), zeros)

        if first is not None or offset.opaque:
            return masked()
        if mask is None:
            return each_lane()
        # A gather is slow however few its lanes, and most vectors of a tail have all of theirs or none.
        some, lacking = asm.any_lane(mask), asm.any_lane(asm.binary("xor", mask, True))
        result: Value = asm.branch(some, lambda: asm.branch(lacking, masked, each_lane), lambda: zeros)
        return result

    def store(self, target: Load, value: Value) -> None:
        asm, buffer, [offset], mask = self.asm, target.source, target.indices, self.mask
        if self.lane and self.lane not in offset.free and not value.lanes and mask is not None:
            # Every lane would write the same to one element, as to a flag that says whether any gets here.
            where = f"{arithmetic.cast(asm, value, _stored(target.dtype))}, {self.address(buffer, offset)}"
            asm.branch(asm.any_lane(mask), lambda: asm.line(f"store {where}"), lambda: None)
            return
        value = asm.splat(arithmetic.cast(asm, value, _stored(target.dtype)), self.lanes)
        size, first = dtypes.itemsize(value.dtype), self._first_lane(offset) if self.lane else offset
        if mask is not None and first is not None and self.bindings[buffer].private and stays_inside(target):
            # Unlike a masked store, this lets an accumulator stay in its register.
            value, mask = asm.select(mask, value, self._load_raw(target)), None
        if mask is None and first is not None:
            asm.line(f"store {value}, {self.address(buffer, first)}, align {self.alignment(buffer, first)}")
        elif mask is None and not offset.opaque:
            for n in range(self.lanes):
                asm.line(f"store {asm.lane(value, n)}, {self.address(buffer, self._at_lane(offset, n))}, align {size}")
        else:
            pointer = (
                asm.splat(self.address(buffer, offset), self.lanes) if first is None else self.address(buffer, first)
            )
            name = f"llvm.masked.{'scatter' if first is None else 'store'}.{value.suffix}.{pointer.suffix}"
            asm.call(name, None, value, pointer, literal(size, "int32"), self._lane_mask(mask))

    def written(self, buffer: Any) -> None:
        """What was read from `buffer` is out of date."""
        for node in self._readers.pop(buffer, ()):
            self._known.pop(node, None)

    def _first_lane(self, offset: Index) -> Index | None:
        """The offset of lane 0, if the other lanes follow it in memory."""
        assert self.lane is not None
        return offset - self.lane if offset.stride(self.lane) == 1 else None

    def _at_lane(self, offset: Index, number: int) -> Index:
        assert self.lane is not None
        return offset.substitute({self.lane: as_index(number)})

    def _lane_mask(self, mask: Value | None) -> Value:
        return self.asm.splat(mask or literal(True, "bool"), self.lanes)


def _narrow_factors(node: Node) -> tuple[Node, Node] | None:
    match node:
        case Call("mul", (Call("cast", (a,)), Call("cast", (b,))), dtype="int64") if a.dtype == b.dtype == "int32":
            return a, b
    return None


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def stays_inside(access: Load) -> bool:
    buffer, [offset] = access.source, access.indices
    assert isinstance(buffer, Buffer)
    return not offset.opaque and offset.lo >= 0 and offset.hi < buffer.size.lo


def _is_inside(access: Load) -> bool:
    """Also where that takes reasoning about symbolic sizes, which is slower."""
    buffer, [offset] = access.source, access.indices
    assert isinstance(buffer, Buffer)
    return not offset.opaque and offset.lo >= 0 and is_nonnegative(buffer.size - 1 - offset)
