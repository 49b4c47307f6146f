"""Programs as text, one instruction a line: `store 4x32 dram(1)@0:int8[64,1] <- spad@128:int8[32,1]`."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Iterable
from functools import lru_cache

from tilewright import dtypes
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.accesses import Extents
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import ITEMSIZES, Immediate, Instruction, InstructionError, NpuProgram, Operand, View
from tilewright.runtime.npu.operations import REDUCE_OPS, VECTOR_OPS

MAX_LINE = 4096  # Characters of one instruction.
_SPACES = {"dram": isa.DRAM, "spad": isa.SCRATCHPAD, "acc": isa.ACCUMULATOR, "shared": isa.SHARED}
_SPACE_NAMES = {space: name for name, space in _SPACES.items()}
_VIEW = re.compile(r"(\w+)(?:\(([^,()]+)(?:,([^,()]+))?\))?@([^:]+):(\w+)(?:\[(.*)\])?")
_SPACE_AFTER_COMMA = re.compile(r",\s+")
_MNEMONICS = "load, store, matmul, matmul.add, vector.OP, reduce.OP, barrier, mark"


def disassemble(program: NpuProgram) -> str:
    lines = [f".layer {json.dumps([name, int(macs), *sources])}" for name, sources, macs in program.layers]
    lines += [f".given {region} {offset} {size}" for region, offset, size in program.given]
    lines += [f".constant {region}" for region in program.constant_regions]
    if len(program.streams) < program.hardware.all_cores:
        lines.append(f".cores {program.first_core} {len(program.streams)}")
    for core, stream in enumerate(program.streams):
        lines += [f".core {core}", *map(instruction_text, stream)]
    return "\n".join(lines) + "\n"


def instruction_text(instruction: Instruction) -> str:
    match instruction:
        case isa.Matmul(target, rows, weights, extents, accumulate):
            return _line("matmul.add" if accumulate else "matmul", extents, target, (rows, weights))
        case isa.Vector(op, target, operands, extents):
            return _line(f"vector.{op}", extents, target, operands)
        case isa.Load(target, source, extents, pads, fill):
            text = _line("load", extents, target, (source,))
            text += f" pad={','.join(f'{before}:{after}' for before, after in pads)}" if pads else ""
            return text if fill is None else f"{text} fill={_operand_text(fill)}"
        case isa.Store(target, source, extents):
            return _line("store", extents, target, (source,))
        case isa.Reduce(op, target, source, extents):
            return _line(f"reduce.{op}", extents, target, (source,))
        case isa.Barrier(number):
            return f"barrier {number}"
        case isa.Mark(layer):
            return f"mark {layer}"


def fault(program: NpuProgram, core: int, number: int, cause: object) -> InstructionError:
    """An error that names and shows an instruction."""
    text = instruction_text(program.streams[core][number])
    return InstructionError(f"core {core}, instruction {number}: {cause}\n  {text}")


def _line(mnemonic: str, extents: Extents, target: View, operands: Iterable[Operand]) -> str:
    tile = _joined("x", extents) or "scalar"
    return f"{mnemonic} {tile} {_operand_text(target)} <- {' '.join(map(_operand_text, operands))}"


@lru_cache(maxsize=1 << 14)
def _joined(separator: str, numbers: tuple[int, ...]) -> str:
    return separator.join(map(str, numbers))


def _operand_text(operand: Operand) -> str:
    if isinstance(operand, View):
        space, dtype, offset, strides, base, stripe = operand
        place = f"({base},{stripe})" if stripe else f"({base})" if base or space == isa.DRAM else ""
        return f"{_SPACE_NAMES[space]}{place}@{offset}:{dtype}[{_joined(',', strides)}]"
    if not dtypes.is_float(operand.dtype):
        return f"{int(operand.value)}:{operand.dtype}"
    value = float(operand.value)
    if math.isnan(value) and (bits := struct.pack(">d", value)) != struct.pack(">d", math.nan):
        return f"nan({bits.hex()}):{operand.dtype}"
    return f"{value!r}:{operand.dtype}"


def assemble(text: str, hardware: Npu) -> NpuProgram:
    streams: list[list[Instruction]] = [[] for _ in range(hardware.all_cores)]
    layers, given, constants, core, first = [], [], [], 0, 0
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        try:
            match _SPACE_AFTER_COMMA.sub(",", line.partition("#")[0]).split():
                case []:
                    pass
                case [mnemonic, *words] if mnemonic[0] != ".":
                    if len(line) > MAX_LINE:
                        raise InstructionError(f"an instruction's line has at most {MAX_LINE} characters")
                    streams[core].append(_instruction(mnemonic, words))
                case [".core", word]:
                    if not 0 <= (core := _integer(word)) < len(streams):
                        raise InstructionError(f"the hardware's cores are 0 to {len(streams) - 1}")
                case [".cores", start, count]:
                    first, streams = _integer(start), streams[: max(_integer(count), 0)]
                    if any(streams) or core or not 0 <= first < first + _integer(count) <= hardware.all_cores:
                        raise InstructionError(f"it comes first, and names some of the {hardware.all_cores} cores")
                case [".given", region, offset, size]:
                    given.append((_integer(region), _integer(offset), _integer(size)))
                case [".constant", region]:
                    constants.append(_integer(region))
                case [".layer", *_]:
                    layers.append(_layer(line.partition(".layer")[2].strip()))
                case _:
                    raise InstructionError(
                        "the directives are .core N, .cores FIRST COUNT, .given REGION OFFSET BYTES, .constant REGION "
                        "and .layer [...]"
                    )
        except InstructionError as error:
            raise InstructionError(f"line {number}: {error}\n  {line.strip()[:300]}") from None
    return NpuProgram(hardware, tuple(map(tuple, streams)), tuple(layers), tuple(given), tuple(constants), first)


def _layer(text: str) -> isa.Layer:
    try:
        fields, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        fields, end = None, 0
    match fields, text[end:].lstrip()[:1]:
        case [str(name), int(macs), *sources], "" | "#" if all(isinstance(source, str) for source in sources):
            return isa.Layer(name, tuple(sources), macs)
    raise InstructionError('a layer is written .layer ["name", multiply-adds, "source", ...]')


def _instruction(mnemonic: str, words: list[str]) -> Instruction:
    kind, _, op = mnemonic.partition(".")
    match words:
        case [tile, target, "<-", *sources]:
            extents = _extents(tile)
        case [] | [_] if mnemonic == "barrier":
            return isa.Barrier(*map(_integer, words))
        case [layer] if mnemonic == "mark":
            return isa.Mark(_integer(layer))
        case _:
            raise InstructionError("expected MNEMONIC EXTENTS TARGET <- OPERANDS, or barrier N, or mark N")
    if kind in ("vector", "reduce") and op not in (known := VECTOR_OPS if kind == "vector" else REDUCE_OPS):
        raise InstructionError(f"{op!r} is not one of the operations of {kind}: {', '.join(known)}")
    match sources:
        case _ if kind == "vector":
            return isa.Vector(op, _view(target, extents), tuple([_operand(word, extents) for word in sources]), extents)
        case [rows, weights] if mnemonic in ("matmul", "matmul.add"):
            views = _view(target, extents[:2] + extents[4:]), _view(rows, extents[:4]), _view(weights, extents[2:])
            return isa.Matmul(*views, extents, bool(op))
        case [source, *options] if mnemonic == "load":
            return _load(target, source, extents, options)
        case [source] if mnemonic == "store":
            return isa.Store(_view(target, extents), _view(source, extents), extents)
        case [source] if kind == "reduce":
            return isa.Reduce(op, _view(target, extents), _view(source, extents), extents)
    raise InstructionError(f"there is no {mnemonic!r} with {len(sources)} operands; the mnemonics are {_MNEMONICS}")


def _load(target: str, source: str, extents: Extents, options: list[str]) -> isa.Load:
    pads: tuple[tuple[int, int], ...] = ()
    fill = None
    for option in options:
        match option.split("="):
            case ["pad", pairs] if not pads:
                halves = [pair.partition(":") for pair in pairs.split(",")]
                pads = tuple((_integer(before), _integer(after)) for before, _, after in halves)
            case ["fill", word] if fill is None:
                fill = _operand(word, extents)
            case _:
                raise InstructionError(f"a load takes pad=BEFORE:AFTER,... and fill=VALUE once each, not {option!r}")
    inner = tuple(extent - sum(pair) for extent, pair in zip(extents, pads)) if pads else extents
    return isa.Load(_view(target, extents), _view(source, inner), extents, pads, fill)


@lru_cache(maxsize=1 << 14)
def _extents(word: str) -> Extents:
    return () if word == "scalar" else tuple(map(_integer, word.split("x")))


def _operand(word: str, extents: Extents) -> Operand:
    return _view(word, extents) if "@" in word else _immediate(word)


@lru_cache(maxsize=1 << 14)
def _view(word: str, extents: Extents) -> View:
    """Without strides, the tile is contiguous."""
    found = _VIEW.fullmatch(word)
    if not found or found[1] not in _SPACES:
        raise InstructionError(
            f"{word!r} is not PLACE@OFFSET:DTYPE[STRIDES], with spad, acc, dram(REGION) or shared(BASE,STRIPE) as place"
        )
    space, base, stripe, offset, dtype, steps = found.groups()
    size = ITEMSIZES[_dtype(dtype)]
    if steps is None:
        strides = tuple(size * math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
    else:
        strides = tuple(map(_integer, steps.split(","))) if steps else ()
    return View(_SPACES[space], dtype, _integer(offset), strides, _integer(base or "0"), _integer(stripe or "0"))


@lru_cache(maxsize=1 << 14)
def _immediate(word: str) -> Immediate:
    value, _, dtype = word.rpartition(":")
    if not dtypes.is_float(_dtype(dtype)):
        return Immediate(dtype, _integer(value))
    if bits := re.fullmatch(r"nan\(([0-9a-f]{16})\)", value):
        return Immediate(dtype, *struct.unpack(">d", bytes.fromhex(bits[1])))
    try:
        return Immediate(dtype, float(value))
    except ValueError:
        raise InstructionError(f"{value!r} is not a number") from None


def _dtype(word: str) -> str:
    if word not in ITEMSIZES:
        raise InstructionError(f"expected a dtype after a colon, one of {', '.join(ITEMSIZES)}, and found {word!r}")
    return word


def _integer(word: str) -> int:
    try:
        return int(word, 0)
    except ValueError:
        raise InstructionError(f"{word!r} is not a whole number") from None
