"""The tensor intrinsics that come with the CPU target. Each updates a tile of accumulators by one step."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, TypeVar

from tilewright import dtypes, te
from tilewright.errors import OptionError
from tilewright.targets.cpu import dot_steps
from tilewright.targets.cpu.hardware import host
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal, type_name
from tilewright.te.builder import LoopBuilder, View
from tilewright.te.fields import field
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin

MAX_TILE = 1024  # Accumulators.
DOT_OPERANDS = {2: ("int8", "uint8", "int16"), 4: ("int8", "uint8")}  # By depth.

Operand = TypeVar("Operand", Value, list[Value])


@cache
def outer_product(rows: int, columns: int, lanes: int | None = None) -> TensorIntrin:
    """`c[i, j] += a[i] * b[j]` in float32. `b` and the rows of `c` are contiguous.

    `lanes` is the width of its vectors, by default this machine's.
    """
    width = _checked_lanes(rows, columns, lanes)
    a, b, k = te.placeholder((rows,), name="a"), te.placeholder((columns,), name="b"), te.reduce_axis((0, 1))
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i] * b[j], axis=k), name="c")

    def load(asm: Assembler, pointer: Value, count: int) -> Value:
        return asm.emit(f"load {type_name('float32', count)}, {pointer}, align 1", "float32", count)

    def step(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
        return asm.intrinsic("fmuladd", row, vector, total)

    name = f"cpu.outer_product/{rows}/{columns}/{width}"
    update = _updater(name, c, width, (4, 4), lambda asm, pointer: load(asm, pointer, 0), load, step)
    return te.decl_tensor_intrin(c, update=update, name=name, inputs=[a, b], strides={a: (None,)})


@cache
def int8_dot(
    rows: int,
    columns: int,
    left: str = "int8",
    right: str = "int8",
    lanes: int | None = None,
    depth: int = 2,
    vnni: bool = False,
) -> TensorIntrin:
    """`c[i, j] += sum(a[i, k] * b[j, k] for k < depth)`, exactly: from int8 or uint8 (`left`, `right`) to int32.

    At a depth of 2 an operand may also be int16. Each run of `depth` elements is contiguous, and so is all of `b`:
    pack it with that loop innermost.

    | `depth` | `lanes` | Instructions |
    |---|---|---|
    | 2 | 8, 16 | AVX2's or AVX-512's `vpmaddwd`. `vpmaddubsw` would be faster, but saturates |
    | 2 | 8, 16 | With `vnni`, `vpdpwssd`, which needs the same features as `vpdpbusd` |
    | 2 | 4 | Widening multiply-adds on any CPU: NEON's `smlal` |
    | 4 | 4 | NEON's `sdot` or `udot`, which need the feature `dotprod` |
    | 4 | 8, 16 | VNNI's `vpdpbusd`, which needs `avxvnni` or `avx512vnni` |
    """
    width = _checked_lanes(rows, columns, 4 if depth == 4 and lanes is None else lanes)
    if (depth, width) not in dot_steps.BYTE_STEPS:
        raise OptionError(f"int8_dot has a depth of 2 or 4, not {depth}")
    if not {left, right} <= set(DOT_OPERANDS[depth]):
        raise OptionError(f"int8_dot multiplies {', '.join(DOT_OPERANDS[depth])} at this depth, not {left} and {right}")
    name = f"cpu.int8_dot/{rows}/{columns}/{left}/{right}/{width}"
    if vnni and depth == 2 and width > 4:
        return _dot(
            f"{name}/2/1",
            (rows, columns, 2),
            left,
            right,
            width,
            dot_steps.add_pairs_vnni,
            dot_steps.BYTE_STEPS[4, width][1],
        )
    name += f"/{depth}" * (depth != 2)
    return _dot(name, (rows, columns, depth), left, right, width, *dot_steps.BYTE_STEPS[depth, width])


@cache
def bfloat16_dot(rows: int, columns: int, lanes: int = 16) -> TensorIntrin:
    """As `int8_dot` at a depth of 2, from bfloat16 to float32. The instructions take denormals as zero.

    16 `lanes` are `vdpbf16ps`, which needs `avx512bf16`, and 4 are NEON's `bfdot`, which needs `bf16`.
    """
    if (width := _checked_lanes(rows, columns, lanes)) not in dot_steps.BFLOAT_STEPS:
        raise OptionError(f"bfloat16_dot has 4 or 16 lanes, not {width}")
    instruction, feature = dot_steps.BFLOAT_STEPS[width]

    def step(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
        return asm.call(instruction, total, total, *[asm.convert("bitcast", x, "bfloat") for x in (vector, row)])

    name = f"cpu.bfloat16_dot/{rows}/{columns}/{width}"
    return _dot(name, (rows, columns, 2), "bfloat16", "bfloat16", width, step, feature)


@cache
def int7_dot(rows: int, columns: int, lanes: int) -> TensorIntrin:
    """As `int8_dot` at a depth of 4, of int8 by uint8, for x86 without VNNI. The magnitudes in `a` must be at most 64.

    `vpmaddubsw` would saturate on larger ones. `s.narrow(..., largest=64)` makes such a factor.
    """
    if (width := _checked_lanes(rows, columns, lanes)) == 4:
        raise OptionError("int7_dot has 8 or 16 lanes, not 4")

    def step(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
        return dot_steps.add_fours_in_pairs(asm, [row], [vector], total)

    name = f"cpu.int7_dot/{rows}/{columns}/{width}"
    return _dot(name, (rows, columns, 4), "int8", "uint8", width, step, dot_steps.BYTE_STEPS[2, width][1])


@cache
def packed_dot(columns: int, left: str, words: str, bits: int, lanes: int, has_dot: bool = False) -> TensorIntrin:
    """`c[j] += sum(a[k] * field k of b[j])`, for the fields of 2 or 4 `bits` in a word: quantised weights.

    `left` is int8 or int16. `words` is uint32, or int32, whose signed fields are raised by half their range.

    | `lanes` | For int8 | For int16 |
    |---|---|---|
    | 8, 16 | `vpmaddubsw`, which such fields cannot saturate | `vpmaddwd` |
    | 8, 16, with `has_dot` | VNNI's `vpdpbusd` | `vpdpwssd` |
    | 4, with `has_dot` | NEON's `sdot` | |
    """
    width, depth = _checked_lanes(1, columns, lanes), 4 if left == "int8" else 2
    fits = left in ("int8", "int16") and words in ("int32", "uint32") and bits in (2, 4) and columns % width == 0
    if not fits or (width == 4 and not (has_dot and depth == 4)):
        raise OptionError(f"packed_dot has no instruction for {columns} columns of {left} by {bits} bits of {words}")
    per_word, raised = 32 // bits, (words == "int32") << bits - 1
    a, b, k = (
        te.placeholder((1, per_word), left, "a"),
        te.placeholder((columns,), words, "b"),
        te.reduce_axis((0, per_word)),
    )

    def term(i: te.Expr, j: te.Expr) -> Any:
        value = field(b[j], k, bits)
        return a[i, k].astype("int32") * (value + raised if raised else value)

    def load_runs(asm: Assembler, pointer: Value) -> list[Value]:
        places = (asm.emit(f"getelementptr i32, {pointer}, i64 {n}", "pointer") for n in range(per_word // depth))
        return [dot_steps.broadcast_run(asm, place, left, depth, width) for place in places]

    def unpack(asm: Assembler, pointer: Value, count: int) -> list[Value]:
        """A vector for each run of `a`."""
        vector = asm.emit(f"load {type_name('int32', count)}, {pointer}, align 1", "int32", count)
        if raised:  # That flips the top bit of each field.
            vector = asm.binary("xor", vector, sum(raised << start for start in range(0, 32, bits)))
        data = asm.emit(f"bitcast {vector} to {type_name('uint8', 4 * count)}", "uint8", 4 * count)
        parts, mask = (
            [data] if depth == 4 else [dot_steps.spread(asm, data, first) for first in (0, 2)],
            (1 << bits) - 1,
        )
        shifted = [asm.binary("lshr", part, start) if start else part for start in range(0, 8, bits) for part in parts]
        return [asm.binary("and", each, mask)._replace(dtype="int8" if width == 4 else each.dtype) for each in shifted]

    add, feature = dot_steps.BYTE_STEPS[4 if has_dot else 2, width]
    add = dot_steps.add_pairs_vnni if has_dot and depth == 2 else add

    def step(asm: Assembler, runs: list[Value], planes: list[Value], total: Value) -> Value:
        if depth == 4 and not has_dot:
            return dot_steps.add_fours_in_pairs(asm, runs, planes, total)
        return reduce(lambda sums, pair: add(asm, pair[0], pair[1], sums), zip(runs, planes), total)

    c = te.compute((1, columns), lambda i, j: te.sum(term(i, j), axis=k), "c")
    name = f"cpu.packed_dot/{columns}/{left}/{words}/{bits}/{width}/{has_dot:d}"
    update = _updater(name, c, width, (dtypes.itemsize(left), 4), load_runs, unpack, step, feature)
    return te.decl_tensor_intrin(c, update=update, name=name, inputs=[a, b])


def _dot(
    name: str, sizes: tuple[int, int, int], left: str, right: str, width: int, step: dot_steps.Step, feature: str | None
) -> TensorIntrin:
    (rows, columns, depth), wide = sizes, "float32" if dtypes.is_float(left) else "int32"
    if columns % width:
        raise OptionError(f"a dot product works on whole vectors, so columns is a multiple of {width}, not {columns}")
    a, b = te.placeholder((rows, depth), left, "a"), te.placeholder((columns, depth), right, "b")
    k = te.reduce_axis((0, depth))
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype(wide) * b[j, k].astype(wide), axis=k), "c")

    load_row = partial(dot_steps.broadcast_run, dtype=left, depth=depth, width=width)

    def load_vector(asm: Assembler, pointer: Value, count: int) -> Value:
        return asm.emit(f"load {type_name(right, depth * count)}, {pointer}, align 1", right, depth * count)

    nbytes = dtypes.itemsize(left), dtypes.itemsize(right) * depth
    update = _updater(name, c, width, nbytes, load_row, load_vector, step, feature)
    return te.decl_tensor_intrin(c, update=update, name=name, inputs=[a, b], strides={b: (depth, 1)})


def _checked_lanes(rows: int, columns: int, lanes: int | None) -> int:
    if not (
        isinstance(rows, int) and isinstance(columns, int) and min(rows, columns) > 0 and rows * columns <= MAX_TILE
    ):
        raise OptionError(f"a tile has between 1 and {MAX_TILE} elements, not {rows} by {columns}")
    if lanes not in (None, 4, 8, 16):
        raise OptionError(f"lanes is 4, 8 or 16, not {lanes}")
    return lanes or host().integer_lanes


def _updater(
    name: str,
    c: te.Tensor,
    width: int,
    sizes: tuple[int, int],
    load_row: Callable[[Assembler, Value], Operand],
    load_vector: Callable[[Assembler, Value, int], Operand],
    step: Callable[[Assembler, Operand, Operand, Value], Value],
    feature: str | None = None,
) -> Callable[[LoopBuilder, list[View], list[View]], None]:
    """An emitter that loads each vector of `b` and each row of `a` once, and steps every accumulator with them.

    `sizes` are the bytes of an element of `a`, and of a column of `b`.
    """
    declarations: dict[str, str] = {}
    asm, (rows, columns) = Assembler(declarations), c.shape

    def at(base: str, offset: Value | int, size: int) -> Value:
        index = offset if isinstance(offset, Value) else literal(offset, "int64")
        return asm.emit(f"getelementptr [{size} x i8], ptr {base}, {index}", "pointer")

    starts = range(0, columns, width)
    vectors = [load_vector(asm, at("%b", start, sizes[1]), min(width, columns - start)) for start in starts]
    for i in range(rows):
        row = load_row(asm, at("%a", asm.binary("mul", Value("%a.stride", "int64"), i), sizes[0]))
        for start, vector in zip(starts, vectors):
            count = min(width, columns - start)
            cell = at("%c", asm.binary("add", asm.binary("mul", Value("%c.stride", "int64"), i), start), 4)
            total = asm.emit(f"load {type_name(c.dtype, count)}, {cell}, align 1", c.dtype, count)
            asm.line(f"store {step(asm, row, vector, total)}, {cell}, align 1")
    function = name.replace(".", "_").replace("/", "_")
    header = f"define void @{function}(ptr %c, ptr %a, ptr %b, i64 %c.stride, i64 %a.stride)"
    source = "\n".join([f"{header} {{", asm.text(), "  ret void", "}", *declarations.values()])
    source = f"; requires: {feature}\n{source}" if feature else source

    def update(builder: LoopBuilder, ins: list[View], outs: list[View]) -> None:
        builder.call_llvm(source, function, outs[0], *ins, outs[0].strides[0], ins[0].strides[0])

    return update


# A trace names an intrinsic by its family and its arguments, so a new process can make it again.
INTRINSICS.families |= {
    f"cpu.{make.__name__}": make for make in (outer_product, int8_dot, int7_dot, bfloat16_dot, packed_dot)
}
