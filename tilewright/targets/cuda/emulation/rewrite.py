"""Turns a module for the GPU into one for the host, a line at a time.

An entry becomes a function of one thread's record. Each access to global or shared memory gets a check before it, and
each NVVM intrinsic becomes a call to a routine. The arithmetic and the control flow stay as they are.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.errors import UnsupportedError
from tilewright.runtime.cuda.emulator_abi import CELL_BYTES, Queue, Waiting, entry_symbol
from tilewright.targets.cuda.emulation.notes import ROUTINE, Access
from tilewright.targets.cuda.emulation.support import SCHEDULER_DECLARATIONS, expand, shared_declarations
from tilewright.targets.cuda.emulation.warps import is_warp_operation
from tilewright.targets.llvm_ir import arithmetic
from tilewright.targets.llvm_ir.assembler import Assembler, Value, type_name

_NAME = r'(?:[-\w.$]+|"[^"]*")'
_POINTER = rf"ptr addrspace\((?P<space>[13])\) (?P<pointer>[%@]{_NAME})"
_GLOBAL = _POINTER.replace("[13]", "1")
_ENTRY = re.compile(rf"define ptx_kernel void @({_NAME})\((.*)\)[^()]*\{{")
_LABEL = re.compile(rf"{_NAME}:")
_LOAD = re.compile(rf"%{_NAME} = load (?P<type>[^,]+), {_POINTER}, align (?P<align>\d+)(, !.*)?")
_STORE = re.compile(rf"store (?P<value>(?P<type><[^>]+>|\w+) .+), {_POINTER}, align (?P<align>\d+)(, !.*)?")
_EXCHANGE = re.compile(rf"%{_NAME} = cmpxchg {_GLOBAL}, (?P<type>\w+) .+, align (?P<align>\d+)")
_OFFSET = re.compile(rf"(%{_NAME}) = getelementptr [^%@]*, {_POINTER}")
_ARITHMETIC = re.compile(rf"%{_NAME} = (getelementptr|phi|select|icmp) ")
_CALL = re.compile(rf"(%{_NAME} = )?(?:tail )?call (.+) @llvm\.nvvm\.([\w.]+)\((.*)\)[^()]*")
_DECLARATION = re.compile(r"declare (.+) @llvm\.nvvm\.([\w.]+)\((.*)\)[^()]*")
_INDEX = re.compile(r"read\.ptx\.sreg\.((?:tid|ctaid)\.[xyz])")
_COPIES = {f"cp.async.{cache}.shared.global.{n}.s": n for cache, n in [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)]}
_SPACE = re.compile(r" addrspace\([13]\)")
_SHARED = re.compile(r"@shared(?![-\w.$])")
_TYPE = re.compile(r"<?(?:(\d+) x )?(?:i(\d+)|(half|bfloat|float|double))>?")
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_ASSEMBLY = re.compile(rf'(%{_NAME}) = call (\{{.*?\}}) asm sideeffect "(wgmma\.[^"]*);", "[^"]*"\((.*)\) convergent')
_PRODUCT = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2 .*\$\d+, 1, 1, 1(?:, ([01]))?, ([01])"
)
_ADDRESS = re.compile(rf"(%{_NAME}) = ptrtoint ptr addrspace\(3\) (%{_NAME}) to i32")
_TO_BFLOAT = re.compile(rf"(%{_NAME}) = fptrunc (?:<(\d+) x )?float>? (.+) to (?:<\d+ x )?bfloat>?")
_COMMITS = {"cp.async.commit.group": Queue.COPIES, "wgmma.commit_group.sync.aligned": Queue.PRODUCTS}
# Launches run one after the other here, and shared memory has one path.
_IGNORED = ("griddepcontrol.wait", "griddepcontrol.launch.dependents", "fence.proxy.async.shared_cta")
_LOG = "%emulator.log"
_THREAD = "ptr %emulator.thread"


@dataclass
class HostModule:
    lines: list[str] = field(default_factory=list)
    parameters: dict[str, int] = field(default_factory=dict)  # How many each entry takes.
    shared_sizes: set[int] = field(default_factory=set)  # Of its accesses to shared memory.
    warp_operations: set[str] = field(default_factory=set)
    has_warpgroups: bool = False
    notes: bool = False

    @property
    def text(self) -> str:
        declarations = map(shared_declarations, sorted(self.shared_sizes))
        product = "declare void @tw_wgmma(ptr, i64, ptr, i64, i1, i64, i64, i64, <4 x i32>)"
        return "\n".join([SCHEDULER_DECLARATIONS, product, *declarations, *self.lines])


def rewrite(text: str, *, notes: bool = False) -> HostModule:
    module = HostModule(lines=[ROUTINE] * notes, notes=notes)
    entry: _Entry | None = None
    for number, source in enumerate(text.splitlines(), 1):
        line = source.strip() if '"' in source else source.partition(";")[0].strip()
        if not line or line.startswith((";", "@shared =")):
            continue
        if header := _ENTRY.fullmatch(line):
            entry = _Entry(module, re.findall(rf"(\w+)[^,%]* (%{_NAME})", header[2]) + [("ptr", _LOG)] * notes)
            module.lines.append(f"define void @{entry_symbol(len(module.parameters))}({_THREAD}) nounwind {{")
            module.parameters[header[1].strip('"')] = entry.parameter_count
        elif entry:
            module.lines += (_SPACE.sub("", new) for new in entry.translate(line, number))
            entry = None if line == "}" else entry
        else:
            module.lines += _outside_entries(line, number)
    return module


def _outside_entries(line: str, number: int) -> Iterator[str]:
    if declared := _DECLARATION.fullmatch(line):
        result, intrinsic, parameters = declared.groups()
        if is_warp_operation(intrinsic):
            yield f"declare {result} @tw.{intrinsic}(ptr, i64, {_SPACE.sub('', parameters)})"
    elif (call := _CALL.fullmatch(line)) and call[3] == "f2tf32.rna":
        yield f"{call[1] or ''}call i32 @tw_round_to_tf32({call[4]})"
    elif call and call[3] == "ex2.approx.ftz.f32":
        yield f"{call[1] or ''}call float @llvm.exp2.f32({call[4]})"
    elif rounding := _TO_BFLOAT.fullmatch(line):  # A host would call a library, or flush denormals.
        asm = Assembler({})
        bits = arithmetic.cast(asm, Value("%x", "float32", int(rounding[2] or 0)), "bfloat16")
        asm.line(f"%y = bitcast {bits} to {type_name('bfloat', bits.lanes)}")
        yield asm.text().replace("%v", f"%emulator.{number}.").replace("%x", rounding[3]).replace("%y", rounding[1])
    elif "addrspace" in line or "@llvm.nvvm." in line or (line.startswith("declare") and "@llvm." not in line):
        raise _unknown(line, number)
    else:
        yield line


class _Entry:
    def __init__(self, module: HostModule, parameters: list[tuple[str, str]]) -> None:
        """Each has its type and its name."""
        self._module, self.parameter_count = module, len(parameters)
        self._prologue, self._run = _prologue(parameters), 0
        # Tensors lie side by side in an arena. Knowing which one a pointer came from catches a step into the next.
        self._origins = {name: position for position, (_, name) in enumerate(parameters)}

    def translate(self, line: str, number: int) -> Iterator[str]:
        if _LABEL.match(line):
            self._run = number
            yield line
            return
        yield from self._prologue
        self._prologue = []
        line = _SHARED.sub("%emulator.shared", line)
        if "@llvm.nvvm." in line and (call := _CALL.fullmatch(line)):
            yield from self._notes_of_intrinsic(call[3], [x.split()[-1] for x in call[4].split(",") if x], number)
            yield self._intrinsic(call, number)
        elif assembly := _ASSEMBLY.fullmatch(line):
            yield from self._warpgroup(assembly, number)
        elif address := _ADDRESS.fullmatch(line):
            yield f"%emulator.{number}.from = ptrtoint ptr %emulator.shared to i32"
            yield f"%emulator.{number}.to = ptrtoint ptr {address[2]} to i32"
            yield f"{address[1]} = sub i32 %emulator.{number}.to, %emulator.{number}.from"
        elif "addrspace" not in line:
            yield from _outside_entries(line, number)
        elif access := _LOAD.fullmatch(line) or _STORE.fullmatch(line) or _EXCHANGE.fullmatch(line):
            yield from self._access(access, number)
        elif _ARITHMETIC.match(line):
            if (offset := _OFFSET.match(line)) and offset["pointer"] in self._origins:
                self._origins[offset[1]] = self._origins[offset["pointer"]]
            yield line
        else:
            raise _unknown(line, number)

    def _access(self, access: re.Match[str], number: int) -> Iterator[str]:
        line, pointer, alignment = access[0], access["pointer"], access["align"]
        if not (kind := _TYPE.fullmatch(access["type"])):
            raise _unknown(line, number)
        nbytes = -(-int(kind[1] or 1) * int(kind[2] or _FLOAT_BITS[kind[3]]) // 8)
        if nbytes > CELL_BYTES and access["space"] == "3":
            raise _unknown(line, number)
        note = Access(2 * (access["space"] == "3") + (access.re is not _LOAD))
        yield from self._note(note, pointer, nbytes, number, alignment)
        if access["space"] == "1":
            operands = f"ptr {pointer}, i64 {nbytes}, i64 {alignment}, {self._grants(pointer)}"
            yield from (f"call void @tw_check_global({_THREAD}, {operands})", line)
            return
        self._module.shared_sizes.add(nbytes)
        operands = f"({_THREAD}, ptr {pointer}, i64 {alignment})"
        if access.re is _LOAD:
            yield from (f"call void @tw_read_shared_{nbytes}{operands}", line)
        else:
            yield f"store {access['value']}, ptr %emulator.cell, align 1"
            yield f"call void @tw_write_shared_{nbytes}{operands}"

    def _note(
        self, kind: Access, pointer: str, nbytes: int | str, number: int, alignment: str = "1", lanes: int = 32
    ) -> Iterator[str]:
        if self._module.notes:
            rest = f"[4 x i32] [i32 {4 * number + kind}, i32 {self._run}, i32 {kind.value}, i32 {alignment}]"
            yield f"call void @tw_note({_THREAD}, ptr {_LOG}, ptr {pointer}, i32 {nbytes}, i64 {lanes}, {rest})"

    def _notes_of_intrinsic(self, intrinsic: str, operands: list[str], number: int) -> Iterator[str]:
        if nbytes := _COPIES.get(intrinsic):
            yield from self._note(Access.SHARED_STORE, operands[0], nbytes, number)
            yield from self._note(Access.GLOBAL_LOAD, operands[1], operands[2], number)
        elif matrices := re.match(r"ldmatrix.*\.x(\d)", intrinsic):
            yield from self._note(Access.SHARED_LOAD, operands[0], 16, number, lanes=8 * int(matrices[1]))

    def _intrinsic(self, call: re.Match[str], number: int) -> str:
        assigned, result, intrinsic, operands = call.groups("")
        if index := _INDEX.fullmatch(intrinsic):
            return f"{assigned}load i32, ptr %emulator.{index[1]}"
        if intrinsic == "barrier.cta.sync.aligned.all" and operands == "i32 0":
            return f"call void @tw_wait({_THREAD}, i64 {Waiting.AT_BARRIER.value}, i64 {number})"
        if intrinsic in _IGNORED:
            return ""
        if intrinsic in _COMMITS:
            return f"call void @tw_commit({_THREAD}, i64 {_COMMITS[intrinsic].value})"
        if intrinsic == "cp.async.wait.group":
            return f"call void @tw_land({_THREAD}, i64 {Queue.COPIES.value}, i64 {operands.removeprefix('i32 ')})"
        if nbytes := _COPIES.get(intrinsic):
            self._module.shared_sizes.add(nbytes)
            source = operands.split(",")[1].split()[-1]
            return f"call void @tw_copy_{nbytes}({_THREAD}, {operands}, {self._grants(source)})"
        whole_warp = not intrinsic.startswith("shfl") or re.fullmatch("i32 -1,.*, i32 31", operands)
        if is_warp_operation(intrinsic) and whole_warp:
            self._module.warp_operations.add(intrinsic)
            if intrinsic.startswith("ldmatrix"):
                self._module.shared_sizes.add(16)
            return f"{assigned}call {result} @tw.{intrinsic}({_THREAD}, i64 {number}, {operands})"
        return "".join(_outside_entries(call[0], number))

    def _warpgroup(self, assembly: re.Match[str], number: int) -> Iterator[str]:
        """The sums go through memory, whatever the instruction."""
        result, structure, text, operands = assembly.groups()
        count, sums = structure.count("float"), "ptr %emulator.sums"
        factors = operands.split(", ")[:-count]
        for n, operand in enumerate(operands.split(", ")[-count:]):
            yield f"%emulator.{number}.{n} = getelementptr float, {sums}, i64 {n}"
            yield f"store {operand}, ptr %emulator.{number}.{n}"
        if product := _PRODUCT.fullmatch(text):
            self._module.has_warpgroups = True
            self._module.shared_sizes.add(16)
            registers, left = "<4 x i32> poison", factors[0] if len(factors) == 2 else "i64 0"
            for n, word in enumerate(factors[:-1] if len(factors) > 2 else ()):
                yield f"%emulator.{number}.word{n} = insertelement {registers}, {word}, i32 {n}"
                registers = f"<4 x i32> %emulator.{number}.word{n}"
            form = f"i64 {product[1]}, i1 {int(product[2] == 'bf16')}"
            transposed = int(product[3] or 0) + 2 * int(product[4])
            operands = f"{sums}, {form}, {left}, {factors[-1]}, i64 {transposed}, {registers}"
            yield f"call void @tw_wgmma({_THREAD}, i64 {number}, {operands})"
        elif text.startswith("wgmma.wait_group.sync.aligned "):
            yield f"call void @tw_land({_THREAD}, i64 {Queue.PRODUCTS.value}, i64 {text.split()[1]})"
        elif text != "wgmma.fence.sync.aligned":
            raise _unknown(text, number)
        yield f"{result} = load {structure}, {sums}"

    def _grants(self, pointer: str) -> str:
        """The first and the last parameter that the pointer may have come from."""
        return f"i64 {self._origins.get(pointer, 0)}, i64 {self._origins.get(pointer, self.parameter_count - 1)}"


def _prologue(parameters: list[tuple[str, str]]) -> list[str]:
    lines = [
        "%emulator.sums = alloca [128 x float]",
        "%emulator.block = load ptr, ptr %emulator.thread->block",
        "%emulator.cell = getelementptr i8, ptr %emulator.thread->cell, i64 0",
        "%emulator.tid = getelementptr i8, ptr %emulator.thread->tid, i64 0",
        "%emulator.ctaid = load ptr, ptr %emulator.block->ctaid",
        "%emulator.shared = load ptr, ptr %emulator.block->shared",
        "%emulator.arguments = load ptr, ptr %emulator.block->arguments",
    ]
    for index in ("tid", "ctaid"):
        lines += (
            f"%emulator.{index}.{axis} = getelementptr i32, ptr %emulator.{index}, i64 {n}"
            for n, axis in enumerate("xyz")
        )
    lines = expand("\n".join(lines)).splitlines()
    for n, (kind, name) in enumerate(parameters):
        lines.append(f"%emulator.argument.{n} = getelementptr [2 x i64], ptr %emulator.arguments, i64 {n}")
        lines.append(f"{name} = load {kind}, ptr %emulator.argument.{n}")
    return lines


def _unknown(line: str, number: int) -> UnsupportedError:
    return UnsupportedError(f"the GPU emulator does not know what line {number} of a kernel does:\n  {line}")
