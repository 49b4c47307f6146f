"""The tensor intrinsics that come with the CPU target. Both update a tile of accumulators by one step.

s[C].tensorize(ki, tw.intrinsics.outer_product(6, 16))
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from tilewright import te
from tilewright.errors import OptionError
from tilewright.targets.cpu.assembler import Assembler, Value, literal, type_name
from tilewright.targets.cpu.hardware import host
from tilewright.te.builder import LoopBuilder, View
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin

__all__ = ["int8_dot", "outer_product"]

MAX_TILE = 1024  # Accumulators.
_BYTES = ("int8", "uint8")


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
    rows: int, columns: int, left: str = "int8", right: str = "int8", lanes: int | None = None
) -> TensorIntrin:
    """`c[i, j] += a[i, 0] * b[j, 0] + a[i, 1] * b[j, 1]`, exactly: from int8 or uint8 (`left`, `right`) to int32.

    Each pair is contiguous, and so is all of `b`: pack it with the pair's loop innermost. With 8 or 16 `lanes` it
    is AVX2's or AVX-512's `vpmaddwd`, on operands widened to 16 bits; `vpmaddubsw` would be faster, but saturates.
    """
    width = _checked_lanes(rows, columns, lanes)
    if left not in _BYTES or right not in _BYTES:
        raise OptionError(f"int8_dot multiplies int8 and uint8, not {left} and {right}")
    a, b = te.placeholder((rows, 2), left, "a"), te.placeholder((columns, 2), right, "b")
    k = te.reduce_axis((0, 2))
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), axis=k), "c")

    def widen(asm: Assembler, pairs: Value) -> Value:
        return asm.convert("sext" if pairs.dtype == "int8" else "zext", pairs, "int16")

    def load_row(asm: Assembler, pointer: Value) -> Value:
        pair = asm.splat(asm.emit(f"load i16, {pointer}, align 1", "int16"), width)
        return widen(asm, asm.emit(f"bitcast {pair} to <{2 * width} x i8>", left, 2 * width))

    def load_vector(asm: Assembler, pointer: Value, count: int) -> Value:
        return widen(asm, asm.emit(f"load <{2 * count} x i8>, {pointer}, align 1", right, 2 * count))

    def step(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
        if width > 4:
            # Written as two instructions, LLVM moves all the multiplications ahead of the additions, and spills.
            code = '"vpmaddwd $3, $2, $1; vpaddd $1, $0, $0", "=v,=&v,v,v,0"'
            both = asm.fresh()
            asm.line(f"{both} = call {{{total.type}, {total.type}}} asm {code}({row}, {vector}, {total})")
            return asm.emit(f"extractvalue {{{total.type}, {total.type}}} {both}, 0", "int32", width)
        products = asm.binary("mul", asm.convert("sext", row, "int32"), asm.convert("sext", vector, "int32"))
        for first in (0, 1):
            picks = ", ".join(f"i32 {2 * lane + first}" for lane in range(width))
            half = asm.emit(
                f"shufflevector {products}, {products.type} poison, <{width} x i32> <{picks}>", "int32", width
            )
            total = asm.binary("add", total, half)
        return total

    if columns % width:
        raise OptionError(f"int8_dot works on whole vectors, so columns is a multiple of {width}, not {columns}")
    name = f"cpu.int8_dot/{rows}/{columns}/{left}/{right}/{width}"
    update = _updater(name, c, width, (1, 2), load_row, load_vector, step, {8: "avx2", 16: "avx512bw"}.get(width))
    return te.decl_tensor_intrin(c, update=update, name=name, inputs=[a, b], strides={b: (2, 1)})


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
    step: Callable[[Assembler, Value, Value, Value], Value],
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
INTRINSICS.families |= {"cpu.outer_product": outer_product, "cpu.int8_dot": int8_dot}
