"""The instructions of the CPU's dot products, as LLVM IR. Each step adds a few products to every lane of a total."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tilewright import dtypes
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal, type_name

Step: TypeAlias = Callable[[Assembler, Value, Value, Value], Value]  # From a row, a vector and their total so far.


def spread(asm: Assembler, data: Value, first: int) -> Value:
    """Two bytes of each four, as int16. Written with a `zext`, this would not become one instruction."""
    order = [n for start in range(first, data.lanes, 4) for n in (start, data.lanes, start + 1, data.lanes)]
    picked = f"<{data.lanes} x i32> <{', '.join(f'i32 {n}' for n in order)}>"
    spread = asm.emit(f"shufflevector {data}, {data.type} zeroinitializer, {picked}", data.dtype, data.lanes)
    return asm.emit(f"bitcast {spread} to {type_name('int16', data.lanes // 2)}", "int16", data.lanes // 2)


def broadcast_run(asm: Assembler, pointer: Value, dtype: str, depth: int, width: int) -> Value:
    bits = dtypes.BITS[dtype] * depth
    run = asm.splat(asm.emit(f"load i{bits}, {pointer}, align 1", f"int{bits}"), width)
    return asm.emit(f"bitcast {run} to {type_name(dtype, depth * width)}", dtype, depth * width)


def _widened(asm: Assembler, data: Value) -> Value:
    """Bytes of either sign as int16, converted once however many accumulators use them."""
    return asm.hoisted(0, data, lambda: asm.convert("sext" if data.dtype == "int8" else "zext", data, "int16"))


def _add_pairs_x86(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
    row, vector = _widened(asm, row), _widened(asm, vector)
    # Written as two instructions, LLVM moves all the multiplications ahead of the additions, and spills.
    return _in_assembly(asm, "vpmaddwd $3, $2, $1; vpaddd $1, $0, $0", 1, [row, vector], total)


def add_fours_in_pairs(asm: Assembler, rows: list[Value], vectors: list[Value], total: Value) -> Value:
    """The products of narrow fields are so small that they add up in 16 bits first."""
    spare = min(len(rows), 2)
    code = [f"vpmaddubsw ${spare + 2}, ${spare + 3}, $1"]
    code += [
        f"vpmaddubsw ${spare + 2 + 2 * n}, ${spare + 3 + 2 * n}, $2; vpaddw $2, $1, $1" for n in range(1, len(rows))
    ]
    code.append(f"vpmaddwd ${spare + 1}, $1, $1; vpaddd $1, $0, $0")
    ones = asm.splat(literal(1, "int16"), 2 * total.lanes)
    return _in_assembly(asm, "; ".join(code), spare, [ones, *(x for pair in zip(rows, vectors) for x in pair)], total)


def _in_assembly(asm: Assembler, code: str, spare: int, operands: list[Value], total: Value) -> Value:
    """The code adds to the total, `$0`. Its spare registers come next, and then the operands."""
    result, constraints = f"{{{', '.join([total.type] * (1 + spare))}}}", f"=v,{'=&v,' * spare}{'v,' * len(operands)}0"
    outputs, arguments = asm.fresh(), ", ".join(map(str, [*operands, total]))
    asm.line(f'{outputs} = call {result} asm "{code}", "{constraints}"({arguments})')
    return asm.emit(f"extractvalue {result} {outputs}, 0", "int32", total.lanes)


def add_pairs_vnni(asm: Assembler, row: Value, vector: Value, total: Value) -> Value:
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
BYTE_STEPS: dict[tuple[int, int], tuple[Step, str | None]] = {
    (2, 4): (_add_pairs, None),
    (2, 8): (_add_pairs_x86, "avx2"),
    (2, 16): (_add_pairs_x86, "avx512bw"),
    (4, 4): (_add_fours_neon, "dotprod"),
    (4, 8): (_add_fours_vnni, "avxvnni"),
    (4, 16): (_add_fours_vnni, "avx512vnni"),
}
BFLOAT_STEPS = {
    4: ("llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bf16"),
    16: ("llvm.x86.avx512bf16.dpbf16ps.512", "avx512bf16"),
}
