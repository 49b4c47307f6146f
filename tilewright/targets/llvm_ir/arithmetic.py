"""Each scalar operation as LLVM instructions, with NumPy's meaning.

LLVM leaves division by zero, oversized shifts and out-of-range conversions undefined. Here each has a result, so
no data can crash a kernel, and idle lanes may hold anything.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.dtypes import HALVES
from tilewright.targets.llvm_ir import in_float64, transcendentals
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal, type_name

_FLOAT_OPCODES = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "truncmod": "frem",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
IN_VECTORS = in_float64.FLOAT32 | transcendentals.FLOAT32  # For float64 these call the C library, lane by lane.
_FLOAT_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "round": "roundeven"}
_INTEGER_OPCODES = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "eq": "icmp eq",
    "ne": "icmp ne",
    "bit_and": "and",
    "bit_or": "or",
    "bit_xor": "xor",
    "and": "and",
    "or": "or",
}


def apply(asm: Assembler, op: str, args: Sequence[Value], dtype: str) -> Value:
    """The operation `op`, whose result is a `dtype`."""
    if op == "cast":
        return cast(asm, args[0], dtype)
    if op == "bitcast":
        return asm.convert("bitcast", args[0], dtype)
    if args[0].dtype in HALVES:
        result = _on_floats(asm, op, [cast(asm, arg, "float32") for arg in args])
        return cast(asm, result, dtype)
    return _on_floats(asm, op, args) if dtypes.is_float(args[0].dtype) else _on_integers(asm, op, args)


def _on_floats(asm: Assembler, op: str, args: Sequence[Value]) -> Value:
    a, b = args[0], args[-1]
    if a.dtype == "float32" and op in IN_VECTORS:
        return IN_VECTORS[op](asm, *args)
    if op in _FLOAT_OPCODES:
        return asm.binary(_FLOAT_OPCODES[op], a, b)
    if op == "neg":
        return asm.emit(f"fneg {a}", a.dtype, a.lanes)
    if op in ("min", "max"):
        # These keep NaN. With the sign of a zero left open, they are one instruction on NEON, and on x86-64 one
        # against a constant and otherwise three.
        return asm.intrinsic(f"{op}imum", a, b, flags="nsz")
    if op in ("floordiv", "floormod"):
        return floored(asm, op, a, b, _on_floats(asm, "truncmod", args))
    if op == "erf":  # LLVM has no intrinsic for it.
        scalar = Value("", a.dtype)
        return (
            asm.per_lane(a.dtype, a.lanes, lambda n: asm.call("erf", scalar, asm.lane(a, n)))
            if a.lanes
            else asm.call("erf", a, a)
        )
    return asm.intrinsic(_FLOAT_INTRINSICS.get(op, op), *args)


def floored(asm: Assembler, op: str, a: Value, b: Value, remainder: Value) -> Value:
    """floordiv or floormod of floats, from the remainder that has the sign of `a`."""
    opposed = asm.binary("xor", asm.binary("fcmp olt", remainder, 0), asm.binary("fcmp olt", b, 0))
    wrap = asm.binary("and", opposed, asm.binary("fcmp one", remainder, 0))
    if op == "floormod":
        return asm.intrinsic("copysign", asm.select(wrap, asm.binary("fadd", remainder, b), remainder), b)
    whole = asm.intrinsic("roundeven", asm.binary("fdiv", asm.binary("fsub", a, remainder), b))
    quotient = asm.binary("fdiv", a, b)
    result = asm.intrinsic("copysign", asm.select(wrap, asm.binary("fsub", whole, 1), whole), quotient)
    return asm.select(asm.binary("fcmp oeq", b, 0), quotient, result)


def _on_integers(asm: Assembler, op: str, args: Sequence[Value]) -> Value:
    a, b = args[0], args[-1]
    sign = "s" if dtypes.is_signed(a.dtype) else "u"
    if op in _INTEGER_OPCODES:
        return asm.binary(_INTEGER_OPCODES[op], a, b)
    if op == "not":
        return asm.binary("xor", a, True)
    if op in ("lt", "le"):
        return asm.binary(f"icmp {sign}{op}", a, b)
    if op in ("min", "max"):
        return asm.intrinsic(sign + op, a, b)
    if op in ("shl", "shr"):
        most = dtypes.BITS[a.dtype] - 1
        count = asm.intrinsic("umin", b, most)
        if op == "shr" and sign == "s":
            return asm.binary("ashr", a, count)
        return asm.select(asm.binary("icmp ugt", b, most), 0, asm.binary("shl" if op == "shl" else "lshr", a, count))
    return _divide(asm, op, a, b, sign)


def shifted_product(asm: Assembler, a: Value, b: Value, nudge: int, count: int) -> Value:
    """The low half of `(int64(a) * int64(b) + nudge) >> count`, for int32 factors and a count of up to 32.

    The even lanes and the odd ones are multiplied where they lie. Widening both halves would shuffle them four times.
    """
    a, b = asm.alike(a, b)
    lanes, pairs = a.lanes, type_name("int64", a.lanes // 2)

    def product(x: Value, y: Value) -> Value:
        return asm.binary("add", asm.binary("mul", x, y), nudge)

    if lanes < 8 or lanes % 2:
        return cast(asm, asm.binary("lshr", product(cast(asm, a, "int64"), cast(asm, b, "int64")), count), "int32")
    wide = [asm.emit(f"bitcast {x} to {pairs}", "int64", lanes // 2) for x in (a, b)]
    even = asm.binary("lshr", product(*[asm.binary("ashr", asm.binary("shl", x, 32), 32) for x in wide]), count)
    odd = asm.binary("shl", product(*[asm.binary("ashr", x, 32) for x in wide]), 32 - count)
    even, odd = (asm.emit(f"bitcast {x} to {a.type}", "int32", lanes) for x in (even, odd))
    order = ", ".join(f"i32 {n + lanes * (n % 2)}" for n in range(lanes))
    return asm.emit(f"shufflevector {even}, {odd}, <{lanes} x i32> <{order}>", "int32", lanes)


def _divide(asm: Assembler, op: str, a: Value, b: Value, sign: str) -> Value:
    """Division by zero gives 0, and the lowest integer divided by -1 wraps to itself."""
    by_zero = asm.binary("icmp eq", b, 0)
    by_minus_one = asm.binary("icmp eq", b, -1) if sign == "s" else literal(False, "bool")
    divisor = asm.select(asm.binary("or", by_zero, by_minus_one), 1, b)
    quotient, remainder = asm.binary(f"{sign}div", a, divisor), asm.binary(f"{sign}rem", a, divisor)
    if op.startswith("floor") and sign == "s":
        opposed = asm.binary("icmp slt", asm.binary("xor", remainder, divisor), 0)
        wrap = asm.binary("and", opposed, asm.binary("icmp ne", remainder, 0))
        quotient = asm.select(wrap, asm.binary("sub", quotient, 1), quotient)
        remainder = asm.select(wrap, asm.binary("add", remainder, divisor), remainder)
    if op.endswith("mod"):
        return remainder
    return asm.select(by_zero, 0, asm.select(by_minus_one, asm.binary("sub", 0, a), quotient))


def cast(asm: Assembler, value: Value, dtype: str) -> Value:
    source = value.dtype
    if source == dtype:
        return value
    if source == "float16":
        return cast(asm, asm.convert("fpext", asm.convert("bitcast", value, "half"), "float32"), dtype)
    if source == "bfloat16":
        bits = asm.binary("shl", asm.convert("zext", value, "int32"), 16)
        return cast(asm, asm.convert("bitcast", bits, "float32"), dtype)
    if dtype in HALVES:
        return _to_half(asm, value, dtype)
    if dtype == "bool":
        return asm.binary("fcmp une" if dtypes.is_float(source) else "icmp ne", value, 0)
    if dtypes.is_float(source) and dtypes.is_float(dtype):
        return asm.convert("fpext" if dtype == "float64" else "fptrunc", value, dtype)
    if (
        dtypes.is_float(source)
        and value.lanes
        and dtypes.integer_range(dtype)[1] < 1 << 31
        and "sse4.1" in asm.features
    ):
        return _saturated(asm, value, dtype)
    if dtypes.is_float(source):
        result = Value("", dtype, value.lanes)
        name = "fptosi" if dtypes.is_signed(dtype) else "fptoui"
        return asm.call(f"llvm.{name}.sat.{result.suffix}.{value.suffix}", result, value)
    if dtypes.is_float(dtype):
        return asm.convert("sitofp" if dtypes.is_signed(source) else "uitofp", value, dtype)
    if dtypes.BITS[dtype] < dtypes.BITS[source]:
        return asm.convert("trunc", value, dtype)
    return asm.convert("sext" if dtypes.is_signed(source) else "zext", value, dtype)


def _saturated(asm: Assembler, value: Value, dtype: str) -> Value:
    """For x86-64, where LLVM's own saturating conversion goes lane by lane."""
    lowest, highest = dtypes.integer_range(dtype)
    above, below = asm.binary("fcmp oge", value, highest), asm.binary("fcmp olt", value, lowest)
    inside = asm.select(asm.binary("fcmp uge", value, highest), 0.0, asm.select(below, lowest, value))
    return asm.convert("trunc", asm.select(above, highest, asm.convert("fptosi", inside, "int32")), dtype)


def _to_half(asm: Assembler, value: Value, dtype: str) -> Value:
    single = cast(asm, value, "float32")
    if value.dtype == "float64":
        # Rounding twice can go wrong, unless the first rounding is to the neighbour with an odd last bit.
        back, bits = cast(asm, single, "float64"), asm.convert("bitcast", single, "int32")
        went_up = asm.binary("fcmp ogt", asm.intrinsic("fabs", back), asm.intrinsic("fabs", value))
        odd = asm.binary("or", asm.select(went_up, asm.binary("sub", bits, 1), bits), 1)
        single = asm.select(asm.binary("fcmp one", back, value), asm.convert("bitcast", odd, "float32"), single)
    if dtype == "float16":
        return asm.convert("bitcast", asm.convert("fptrunc", single, "half"), dtype)
    bits = asm.convert("bitcast", single, "int32")
    to_even = asm.binary("add", asm.binary("and", asm.binary("lshr", bits, 16), 1), 0x7FFF)
    rounded = asm.select(
        asm.binary("fcmp uno", single, single), asm.binary("or", bits, 1 << 22), asm.binary("add", bits, to_even)
    )
    return asm.convert("trunc", asm.binary("lshr", rounded, 16), dtype)
