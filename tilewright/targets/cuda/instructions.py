"""The GPU's own instructions as NVVM intrinsics: barriers, shuffles, asynchronous copies and the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.errors import TargetError
from tilewright.targets.cuda.hardware import Gpu
from tilewright.targets.llvm_ir import arithmetic
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal

_WORD = Value("", "int32")
_MMA_TYPES = {"bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}


def index_of(asm: Assembler, tag: str) -> Value:
    register = tag.replace("blockIdx", "ctaid").replace("threadIdx", "tid")
    return asm.call(f"llvm.nvvm.read.ptx.sreg.{register}", _WORD)


def barrier(asm: Assembler) -> None:
    asm.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, literal(0, "int32"))


def shuffle(asm: Assembler, distance: Value, value: Value) -> Value:
    """The value of the lane whose number differs from this one's in the bits of `distance`."""

    def word(bits: Value) -> Value:
        return asm.call(
            "llvm.nvvm.shfl.sync.bfly.i32", _WORD, literal(-1, "int32"), bits, distance, literal(31, "int32")
        )

    if value.dtype == "bool":
        return asm.binary("icmp ne", word(asm.convert("zext", value, "int32")), 0)
    unsigned = f"uint{dtypes.BITS[value.dtype]}"
    bits = asm.convert("bitcast", value, unsigned)
    moved = arithmetic.cast(asm, word(arithmetic.cast(asm, bits, "int32"))._replace(dtype="uint32"), unsigned)
    if unsigned == "uint64":
        high = word(asm.convert("trunc", asm.binary("lshr", bits, 32), "int32"))
        moved = asm.binary("or", moved, asm.binary("shl", asm.convert("zext", high, unsigned), 32))
    return asm.convert("bitcast", moved, value.dtype)


def copy_async(asm: Assembler, to: Value, source: Value, nbytes: int, exists: Value) -> None:
    """Where the source does not exist, nothing is read and the target becomes zeros."""
    cache = "cg" if nbytes == 16 else "ca"  # Only the widest can pass the first cache by.
    size = asm.select(exists, literal(nbytes, "int32"), 0)
    asm.call(f"llvm.nvvm.cp.async.{cache}.shared.global.{nbytes}.s", None, to, source, size)


def commit_copies(asm: Assembler) -> None:
    asm.call("llvm.nvvm.cp.async.commit.group", None)


def wait_for_copies(asm: Assembler, groups_left: Value) -> None:
    asm.call("llvm.nvvm.cp.async.wait.group", None, groups_left)


def transpose_in_quad(asm: Assembler, registers: Value) -> None:
    """Each of four neighbouring lanes has four words. Word `w` of lane `l` becomes word `l` of lane `w`."""
    words, lane = load_words(asm, registers, "int32", 4), index_of(asm, "threadIdx.x")
    for distance in (1, 2):
        is_upper = asm.binary("icmp ne", asm.binary("and", lane, distance), 0)
        for low, high in ((n, n + distance) for n in range(4) if not n & distance):
            theirs = shuffle(asm, literal(distance, "int32"), asm.select(is_upper, words[low], words[high]))
            words[low], words[high] = (
                asm.select(is_upper, theirs, words[low]),
                asm.select(is_upper, words[high], theirs),
            )
    store_words(asm, registers, words)


def follow_the_launch_before(asm: Assembler, tensor: Value) -> None:
    """From sm_90 on, a launch may start before the one before it ends. It waits here, and then lets the next start."""
    asm.call("llvm.nvvm.griddepcontrol.wait", None)
    asm.call("llvm.nvvm.griddepcontrol.launch.dependents", None)
    # This never returns. But a load of what the kernel only reads could move above the wait, and not above a branch.
    asm.return_if(asm.emit(f"icmp eq {tensor}, null", "bool"), "void")


def load_matrices(asm: Assembler, name: str, registers: Value, row: Value) -> None:
    """`name` is such as ldmatrix.x4.trans."""
    form = name.removeprefix("ldmatrix.")
    store_words(
        asm, registers, _call(asm, f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.{form}.b16.p3", "int32", int(form[1]), [row])
    )


def multiply(asm: Assembler, gpu: Gpu, kinds: tuple[str, str], sums: Value, left: Value, right: Value) -> None:
    """One product of 16 by 8 by 32 bytes, on the fragments at these addresses."""
    dtype = "float32" if dtypes.is_float(kinds[0]) else "int32"
    c, a, b = load_words(asm, sums, dtype, 4), load_words(asm, left, "int32", 4), load_words(asm, right, "int32", 2)
    if kinds[0] == "float16":
        a, b = ([asm.emit(f"bitcast {word} to <2 x half>", "half", 2) for word in words] for words in (a, b))
    elif kinds[0] == "float32":
        rounded = [asm.call("llvm.nvvm.f2tf32.rna", _WORD, asm.convert("bitcast", word, "float32")) for word in a + b]
        a, b = rounded[:4], rounded[4:]
    types = "f32.f32" if kinds[0] == "float16" else ".".join(_MMA_TYPES[kind] for kind in dict.fromkeys(kinds))

    def mma(shape: str, *operands: Sequence[Value]) -> list[Value]:
        flat = [value for each in operands for value in each]
        return _call(asm, f"llvm.nvvm.mma.{shape}.row.col.{types}", dtype, len(operands[-1]), flat)

    if gpu.architecture >= 80:
        c = mma(f"m16n8k{32 // dtypes.itemsize(kinds[0])}", a, b, c)
    elif kinds[0] == "float16":
        # Turing has the same layouts, in smaller pieces.
        c = mma("m16n8k8", a[2:], b[1:], mma("m16n8k8", a[:2], b[:1], c))
    elif dtype == "int32":
        halves = [
            mma("m8n8k16", [a[h + 2]], b[1:], mma("m8n8k16", [a[h]], b[:1], c[2 * h : 2 * h + 2])) for h in (0, 1)
        ]
        c = halves[0] + halves[1]
    else:
        raise TargetError(f"the tensor cores of sm_{gpu.architecture} take float16 and bytes; {kinds[0]} needs sm_80")
    store_words(asm, sums, c)


def _call(asm: Assembler, name: str, dtype: str, count: int, args: Sequence[Value]) -> list[Value]:
    """An intrinsic with several results."""
    returned, result = f"{{{', '.join([Value('', dtype).type] * count)}}}", asm.fresh()
    asm.declarations[name] = f"declare {returned} @{name}({', '.join(arg.type for arg in args)})"
    asm.line(f"{result} = call {returned} @{name}({', '.join(map(str, args))})")
    return [asm.emit(f"extractvalue {returned} {result}, {n}", dtype) for n in range(count)]


def _word(asm: Assembler, registers: Value, number: int) -> Value:
    return asm.emit(f"getelementptr i32, {registers}, i32 {number}", "pointer")


def load_words(asm: Assembler, registers: Value, dtype: str, count: int) -> list[Value]:
    return [asm.emit(f"load {Value('', dtype).type}, {_word(asm, registers, n)}, align 4", dtype) for n in range(count)]


def store_words(asm: Assembler, registers: Value, words: Sequence[Value]) -> None:
    for number, word in enumerate(words):
        asm.line(f"store {word}, {_word(asm, registers, number)}, align 4")
