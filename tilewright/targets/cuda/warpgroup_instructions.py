"""`wgmma` and what goes with it. LLVM has no intrinsic for the product, so that is inline assembly."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.targets.cuda import swizzles
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.instructions import load_words, store_words
from tilewright.targets.llvm_ir.assembler import Assembler, Value
from tilewright.targets.llvm_ir.expressions import ExpressionWriter
from tilewright.te.loops import Native
from tilewright.te.nodes import Load

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # By the bytes in a panel's row.


def write(exprs: ExpressionWriter, stmt: Native) -> None:
    asm, numbers = exprs.asm, [value.as_index().const for value in stmt.values]
    if stmt.function == "wgmma.commit":
        asm.call("llvm.nvvm.wgmma.commit_group.sync.aligned", None)
        return
    sums, count = exprs.address(stmt.addresses[0].source, *stmt.addresses[0].indices), numbers[0] // 2
    if stmt.function == "wgmma.fence":
        _on_sums(asm, "wgmma.fence.sync.aligned", sums, count)
    elif stmt.function == "wgmma.wait":
        _on_sums(asm, f"wgmma.wait_group.sync.aligned {numbers[1]}", sums, count)
    else:
        (_, left, right), (columns, *transposed) = stmt.addresses, numbers
        if swizzles.panel_of(left.source):
            a, written = [_descriptor(exprs, left)], f"${count}"
        else:
            a = load_words(asm, exprs.address(left.source, *left.indices), "int32", 4)
            written, transposed = _listed(count, 4), transposed[1:]
        kind = "f16" if left.dtype == "float16" else "bf16"
        # The three ones add to the sums, and negate neither factor.
        operands = ", ".join([_listed(0, count), written, f"${count + len(a)}", "1, 1, 1", *map(str, transposed)])
        text = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {operands}"
        _on_sums(asm, text, sums, count, [*a, _descriptor(exprs, right)])


def publish_shared_memory(asm: Assembler) -> None:
    """Before a barrier. `wgmma` reads by another path than a thread does, and would not see the thread's writes."""
    asm.call("llvm.nvvm.fence.proxy.async.shared_cta", None)


def _descriptor(exprs: ExpressionWriter, first: Load) -> Value:
    """Where a tile starts, how far apart its panels and its groups of 8 rows are, and its swizzle, in 16 bytes."""
    asm, buffer, [offset] = exprs.asm, first.source, first.indices
    itemsize = dtypes.itemsize(first.dtype)
    width = swizzles.panel_of(buffer) * itemsize
    panels, groups = (rows * width // VECTOR_BYTES for rows in (buffer.dims[-2].const, swizzles.ROWS))

    def base() -> Value:
        address = asm.emit(f"ptrtoint {exprs.bindings[buffer].value} to i32", "int32")
        return asm.binary("or", asm.binary("lshr", address, 4), panels << 16)

    within = asm.convert("trunc", exprs.index(offset // (VECTOR_BYTES // itemsize)), "int32")
    low = asm.binary("add", asm.hoisted(0, ("descriptor", exprs.bindings[buffer].value, buffer), base), within)
    return asm.binary("or", asm.convert("zext", low, "int64"), groups << 32 | _SWIZZLE_MODES[width] << 62)


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def _on_sums(asm: Assembler, text: str, sums: Value, count: int, more: Sequence[Value] = ()) -> None:
    """The sums pass through the instruction, so that nothing that touches them can move across it."""
    inputs, returned = [*more, *load_words(asm, sums, "float32", count)], f"{{{', '.join(['float'] * count)}}}"
    kinds = ["l" if value.dtype == "int64" else "r" for value in more]
    constraints = ",".join([*["=f"] * count, *kinds, *map(str, range(count)), "~{memory}"])
    result, operands = asm.fresh(), ", ".join(map(str, inputs))
    asm.line(f'{result} = call {returned} asm sideeffect "{text};", "{constraints}"({operands}) convergent')
    store_words(asm, sums, [asm.emit(f"extractvalue {returned} {result}, {n}", "float32") for n in range(count)])
