"""The functions for which a CPU calls its C library. A GPU's would come with the toolkit, which users need not have.

Each is written once, for float64, and is a function of the module that uses it. In float64 exp, log, tanh, erf, sin,
cos and pow are within 1 ulp. Narrower floats go through float64 for sin, cos and pow, so those are within 0.501 ulp in
float32, and take the CPU's polynomials for the rest. Remainders are exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.dtypes import HALVES
from tilewright.targets.cuda.mathematics import exponentials, trigonometry
from tilewright.targets.cuda.mathematics.numbers import Number
from tilewright.targets.cuda.mathematics.remainders import truncmod
from tilewright.targets.llvm_ir import arithmetic, transcendentals
from tilewright.targets.llvm_ir.assembler import Assembler, Value

_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": exponentials.exp,
    "log": exponentials.log,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "pow": exponentials.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "truncmod": truncmod,  # The back end's own is a - trunc(a / b) * b, which rounds.
}
_FLOORED = ("floordiv", "floormod")


def apply(asm: Assembler, op: str, args: Sequence[Value], dtype: str) -> Value:
    if op == "cast" and (args[0].dtype, dtype) == ("float32", "bfloat16"):
        return asm.convert("bitcast", asm.convert("fptrunc", args[0], "bfloat"), dtype)
    if op == "exp2":  # Within 2 ulp, and 0 for a denormal. Only `online_softmax` asks for it, before it rounds.
        [x], name = args, "llvm.nvvm.ex2.approx.ftz.f32"
        scalar = Value("", dtype)
        return (
            asm.per_lane(dtype, x.lanes, lambda n: asm.call(name, scalar, asm.lane(x, n)))
            if x.lanes
            else asm.call(name, x, x)
        )
    shared_with_cpu = op in transcendentals.FLOAT32 and dtype != "float64"
    if not dtypes.is_float(dtype) or op not in (*_FUNCTIONS, *_FLOORED) or shared_with_cpu:
        return arithmetic.apply(asm, op, args, dtype)
    if dtype in HALVES:
        singles = [arithmetic.cast(asm, arg, "float32") for arg in args]
        return arithmetic.cast(asm, apply(asm, op, singles, "float32"), dtype)
    if op in _FLOORED:
        return arithmetic.floored(asm, op, args[0], args[1], apply(asm, "truncmod", args, dtype))
    if lanes := max(arg.lanes for arg in args):
        return asm.per_lane(dtype, lanes, lambda n: apply(asm, op, [asm.lane(arg, n) for arg in args], dtype))
    return arithmetic.cast(asm, _call(asm, op, [arithmetic.cast(asm, arg, "float64") for arg in args]), dtype)


def _call(asm: Assembler, op: str, args: Sequence[Value]) -> Value:
    name = f"tw_float64_{op}"
    if name not in asm.declarations:
        body, parameters = Assembler(asm.declarations), [Value(f"%x{n}", "float64") for n in range(len(args))]
        body.line(f"ret {_FUNCTIONS[op](*[Number(body, each) for each in parameters]).value}")
        header = f"define internal double @{name}({', '.join(map(str, parameters))}) nounwind memory(none)"
        asm.declarations[name] = f"{header} {{\n{body.text()}\n}}"
    return asm.emit(f"call double @{name}({', '.join(map(str, args))})", "float64")
