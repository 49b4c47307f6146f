"""The tensor intrinsics that come with the CPU target. Each updates a tile of accumulators by one step."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from tilewright import dtypes, te
from tilewright.errors import OptionError
from tilewright.targets.cpu.hardware import host
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal, type_name
from tilewright.te.builder import LoopBuilder, View
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin

MAX_TILE = 1024  # Accumulators.
DOT_OPERANDS = {2: ("int8", "uint8", "int16"), 4: ("int8", "uint8")}  # By depth.

_Step: TypeAlias = Callable[[Assembler, Value, Value, Value], Value]  # From a row, a vector and their total so far.


@cache
def outer_product(rows: int, columns: int, lanes: int | None = None) -> TensorIntrin:
    """`c[i, j] += a[i] * b[j]` in float32. `b` and the rows of `c` are contiguous.

    `lanes` is the width of its vectors, by default this machine's.
    """
    width = _checked_lanes(rows, columns, lanes)
    a, b, k = te.placeholder((rows,), name="a"), te.placeholder((columns,), name="b"), te.reduce_axis((0, 1))
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i] * b[j], axis=k), name="c")

    def load(asm: Assembler, pointer: Value, count: int) -> Value:
        return asm.emit(f"load {type_name('float32', count)}, {pointer}, align 4", "float32", count)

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
    if (depth, width) not in _BYTE_STEPS:
        raise OptionError(f"int8_dot has a depth of 2 or 4, not {depth}")
    if not {left, right} <= set(DOT_OPERANDS[depth]):
        raise OptionError(f"int8_dot multiplies {', '.join(DOT_OPERANDS[depth])} at this depth, not {left} and {right}")
    name = f"cpu.int8_dot/{rows}/{columns}/{left}/{right}/{width}"
    if vnni and depth == 2 and width > 4:
        return _dot(f"{name}/2/1", (rows, columns, 2), left, right, width, _add_pairs_vnni, _BYTE_STEPS[4, width][1])
    name += f"/{depth}" * (depth != 2)
    return _dot(name, (rows, columns, depth), left, right, width, *_BYTE_STEPS[depth, width])


@cache
def bfloat16_dot(rows: int, columns: int, lanes: int = 16) -> TensorIntrin:
    """As `int8_dot` at a depth of 2, from bfloat16 to float32. The instructions take denormals as zero.

    16 `lanes` are `vdpbf16ps`, which needs `avx512bf16`, and 4 are NEON's `bfdot`, which needs `bf16`.
    """
    if (width := _checked_lanes(rows, columns, lanes)) not in _BFLOAT_STEPS:
        raise OptionError(f"bfloat16_dot has 4 or 16 lanes, not {width}")
    instruction, feature = _BFLOAT_STEPS[width]

    def step(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
        return asm.call(instruction, total, total, *[asm.convert("bitcast", x, "bfloat") for x in (vector, row)])

    name = f"cpu.bfloat16_dot/{rows}/{columns}/{width}"
    return _dot(name, (rows, columns, 2), "bfloat16", "bfloat16", width, step, feature)


def _dot(
    name: str, sizes: tuple[int, int, int], left: str, right: str, width: int, step: _Step, feature: str | None
) -> TensorIntrin:
    (rows, columns, depth), wide = sizes, "float32" if dtypes.is_float(left) else "int32"
    if columns % width:
        raise OptionError(f"a dot product works on whole vectors, so columns is a multiple of {width}, not {columns}")
    a, b = te.placeholder((rows, depth), left, "a"), te.placeholder((columns, depth), right, "b")
    k = te.reduce_axis((0, depth))
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype(wide) * b[j, k].astype(wide), axis=k), "c")

    def load_row(asm: Assembler, pointer: Value) -> Value:
        bits = dtypes.BITS[left] * depth
        run = asm.splat(asm.emit(f"load i{bits}, {pointer}, align 1", f"int{bits}"), width)
        return asm.emit(f"bitcast {run} to {type_name(left, depth * width)}", left, depth * width)

    def load_vector(asm: Assembler, pointer: Value, count: int) -> Value:
        return asm.emit(f"load {type_name(right, depth * count)}, {pointer}, align 1", right, depth * count)

    nbytes = dtypes.itemsize(left), dtypes.itemsize(right) * depth
    update = _updater(name, c, width, nbytes, load_row, load_vector, step, feature)
    return te.decl_tensor_intrin(c, update=update, name=name, inputs=[a, b], strides={b: (depth, 1)})


def _widened(asm: Assembler, data: Value) -> Value:
    """Bytes of either sign as int16, converted once however many accumulators use them."""
    return asm.hoisted(0, data, lambda: asm.convert("sext" if data.dtype == "int8" else "zext", data, "int16"))


def _add_pairs_x86(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    row, vector = _widened(asm, row), _widened(asm, vector)
    # Written as two instructions, LLVM moves all the multiplications ahead of the additions, and spills.
    code = '"vpmaddwd $3, $2, $1; vpaddd $1, $0, $0", "=v,=&v,v,v,0"'
    both = asm.fresh()
    asm.line(f"{both} = call {{{total.type}, {total.type}}} asm {code}({row}, {vector}, {total})")
    return asm.emit(f"extractvalue {{{total.type}, {total.type}}} {both}, 0", "int32", total.lanes)


def _add_pairs_vnni(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
    return asm.call(name, total, total, _widened(asm, row), _widened(asm, vector))


def _add_pairs(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    """With the first bytes of all pairs in one half of a register and the second in the other, each half is one
    widening multiply-add by an element of the row."""
    halves = _widened(asm, asm.hoisted(0, (vector, "halves"), lambda: asm.pick(vector, (0, 2, 4, 6, 1, 3, 5, 7))))
    for k in (0, 1):
        factors = asm.pick(halves, range(4 * k, 4 * k + 4)), asm.pick(_widened(asm, row), [k] * 4)
        total = asm.binary("add", total, asm.binary("mul", *[asm.convert("sext", x, "int32") for x in factors]))
    return total


def _add_fours_neon(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    def dot(start: Value, data: Value) -> Value:
        name = "sdot" if row.dtype == "int8" else "udot"
        return asm.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", start, start, data, row)

    return dot(total, vector) if row.dtype == vector.dtype else _with_other_sign(asm, dot, row, vector, total)


def _add_fours_vnni(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    def dot(start: Value, data: Value) -> Value:
        unsigned, signed = (row, data) if row.dtype == "uint8" else (data, row)
        return asm.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", start, start, unsigned, signed)

    return dot(total, vector) if row.dtype != vector.dtype else _with_other_sign(asm, dot, row, vector, total)


def _with_other_sign(
    asm: Assembler, dot: Callable[[Value, Value], Value], row: Value, vector: Value, total: Value
) -> Value:
    """For an instruction that reads the vector with the sign that it does not have.

    Read so, a byte with its top bit flipped has gained exactly what 0x80 is worth in that sign. The row's product with
    0x80 is therefore taken off again.
    """
    top_bits, zeros = asm.splat(literal(0x80, "uint8"), vector.lanes), asm.splat(literal(0, "int32"), total.lanes)
    flipped = asm.hoisted(0, vector, lambda: asm.binary("xor", vector, top_bits))
    return asm.binary("sub", dot(total, flipped), asm.hoisted(0, row, lambda: dot(zeros, top_bits)))


# By depth and lanes: the step, and the feature that it needs.
_BYTE_STEPS = {
    (2, 4): (_add_pairs, None),
    (2, 8): (_add_pairs_x86, "avx2"),
    (2, 16): (_add_pairs_x86, "avx512bw"),
    (4, 4): (_add_fours_neon, "dotprod"),
    (4, 8): (_add_fours_vnni, "avxvnni"),
    (4, 16): (_add_fours_vnni, "avx512vnni"),
}
_BFLOAT_STEPS = {
    4: ("llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bf16"),
    16: ("llvm.x86.avx512bf16.dpbf16ps.512", "avx512bf16"),
}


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
    load_row: Callable[[Assembler, Value], Value],
    load_vector: Callable[[Assembler, Value, int], Value],
    step: _Step,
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
            total = asm.emit(f"load {type_name(c.dtype, count)}, {cell}, align 4", c.dtype, count)
            asm.line(f"store {step(asm, row, vector, total)}, {cell}, align 4")
    function = name.replace(".", "_").replace("/", "_")
    header = f"define void @{function}(ptr %c, ptr %a, ptr %b, i64 %c.stride, i64 %a.stride)"
    source = "\n".join([f"{header} {{", asm.text(), "  ret void", "}", *declarations.values()])
    source = f"; requires: {feature}\n{source}" if feature else source

    def update(builder: LoopBuilder, ins: list[View], outs: list[View]) -> None:
        builder.call_llvm(source, function, outs[0], *ins, outs[0].strides[0], ins[0].strides[0])

    return update


# A trace names an intrinsic by its family and its arguments, so a new process can make it again.
INTRINSICS.families |= {"cpu.outer_product": outer_product, "cpu.int8_dot": int8_dot, "cpu.bfloat16_dot": bfloat16_dot}
