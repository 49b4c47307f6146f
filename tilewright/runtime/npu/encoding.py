"""Programs as bytes. Decoding checks their form alone; `legality` checks what they ask of the machine."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import TargetError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.hardware import BOARD_LIMITS, CHIP_LIMITS, Npu
from tilewright.runtime.npu.isa import ITEMSIZES, Immediate, Instruction, InstructionError, NpuProgram, Operand, View
from tilewright.runtime.npu.operations import REDUCE_OPS, VECTOR_OPS

MAGIC, VERSION = b"TWNP", 2
_LOAD, _STORE, _MATMUL, _VECTOR, _REDUCE, _BARRIER, _MARK = range(1, 8)
_IMMEDIATE = len(isa.SPACES)  # In place of a space.
_DTYPES, _VECTOR_OPS, _REDUCE_OPS = tuple(ITEMSIZES), tuple(VECTOR_OPS), tuple(REDUCE_OPS)
# A float is kept as the double that the instruction holds, so that no bit of it changes.
_VALUE_FORMATS = {dtype: "d" if dtypes.is_float(dtype) else "Q" if dtype == "uint64" else "q" for dtype in _DTYPES}


def encode(program: NpuProgram) -> bytes:
    _check_cores(program.first_core, len(program.streams), program.hardware)
    _check_count(sum(map(len, program.streams)))
    try:
        parts = [_header(program)]
    except struct.error as error:
        raise InstructionError(f"the program's layers or ranges cannot be encoded: {error}") from None
    views: dict[View, bytes] = {}
    for core, stream in enumerate(program.streams):
        parts.append(struct.pack("<I", len(stream)))
        for n, instruction in enumerate(stream):
            try:
                opcode, mode, numbers, operands = _fields(instruction)
                parts.append(struct.pack(f"<4B{len(numbers)}I", opcode, mode, len(numbers), len(operands), *numbers))
                parts += [_operand(operand, views) for operand in operands]
            except (struct.error, InstructionError) as error:
                raise InstructionError(f"core {core}, instruction {n} cannot be encoded: {error}") from None
    return b"".join(parts)


def _check_cores(first: int, count: int, hardware: Npu) -> None:
    if not 0 <= first < first + count <= hardware.all_cores:
        raise InstructionError(f"the program has {count} streams for {hardware.all_cores} cores, from core {first} on")


def _check_count(count: int) -> None:
    if count > isa.MAX_INSTRUCTIONS:
        raise InstructionError(f"a program has at most {isa.MAX_INSTRUCTIONS} instructions, not {count}")


def _header(program: NpuProgram) -> bytes:
    fields = (getattr(program.hardware, name) for name in (*CHIP_LIMITS, *BOARD_LIMITS))
    numbers = VERSION, *fields, program.first_core, len(program.streams), len(program.layers)
    parts = [MAGIC, struct.pack(f"<{len(numbers)}I", *numbers)]
    for name, sources, macs in program.layers:
        parts.append(struct.pack("<QI", macs, len(sources)))
        for text in (name, *sources):
            data = text.encode(errors="surrogatepass")
            parts += [struct.pack("<I", len(data)), data]
    parts += [struct.pack("<I", len(program.given)), *(struct.pack("<IQQ", *each) for each in program.given)]
    constants = program.constant_regions
    return b"".join([*parts, struct.pack(f"<{len(constants) + 1}I", len(constants), *constants)])


def _fields(instruction: Instruction) -> tuple[int, int, Sequence[int], Sequence[Operand]]:
    """The opcode, the mode, the numbers and the operands."""
    match instruction:
        case isa.Matmul(target, rows, weights, extents, accumulate):
            return _MATMUL, int(accumulate), extents, (target, rows, weights)
        case isa.Vector(op, target, operands, extents):
            return _VECTOR, _number("operation", _VECTOR_OPS, op), extents, (target, *operands)
        case isa.Load(target, source, extents, pads, fill):
            numbers = [*extents, *(pad for pair in pads for pad in pair)]
            return _LOAD, len(pads), numbers, (target, source) if fill is None else (target, source, fill)
        case isa.Store(target, source, extents):
            return _STORE, 0, extents, (target, source)
        case isa.Reduce(op, target, source, extents):
            return _REDUCE, _number("reduction", _REDUCE_OPS, op), extents, (target, source)
        case isa.Barrier(number):
            return _BARRIER, 0, (number,), ()
        case isa.Mark(layer):
            return _MARK, 0, (layer,), ()


def _operand(operand: Operand, views: dict[View, bytes]) -> bytes:
    if isinstance(operand, Immediate):
        tag = _IMMEDIATE << 4 | _number("dtype", _DTYPES, operand.dtype)
        return struct.pack(f"<BB{_VALUE_FORMATS[operand.dtype]}", tag, 0, operand.value)
    data = views.get(operand)
    if data is None:
        space, dtype, offset, strides, base, stripe = operand
        tag = _number("space", isa.SPACES, space) << 4 | _number("dtype", _DTYPES, dtype)
        data = views[operand] = struct.pack(f"<BBqii{len(strides)}i", tag, len(strides), offset, base, stripe, *strides)
    return data


def _number(what: str, names: Sequence[str], name: str) -> int:
    try:
        return names.index(name)
    except ValueError:
        raise InstructionError(f"the {what} {name!r} is not one of {', '.join(names)}") from None


def decode(data: bytes) -> NpuProgram:
    if data[: len(MAGIC)] != MAGIC:
        raise InstructionError(f"this is no NPU program: it does not start with {MAGIC.decode()}")
    reader = _Reader(bytes(data), len(MAGIC))
    streams: list[list[Instruction]] = []
    try:
        if not 1 <= (version := reader.count()) <= VERSION:
            raise InstructionError(f"its version is {version}, and this release reads versions 1 to {VERSION}")
        hardware = Npu(*reader.take(f"<{len(CHIP_LIMITS) + len(BOARD_LIMITS) * (version > 1)}I"))
        first_core, cores = reader.take("<II") if version > 1 else (0, hardware.cores)
        _check_cores(first_core, cores, hardware)
        layers = tuple(reader.layer() for _ in range(reader.count()))
        given = tuple(reader.take("<IQQ") for _ in range(reader.count()))
        constants = reader.take(f"<{reader.count()}I")
        for _ in range(cores):
            streams.append(stream := [])
            count = reader.count()
            _check_count(sum(map(len, streams)) + count)
            for _ in range(count):
                stream.append(reader.instruction())
        if reader.position != len(data):
            raise InstructionError(f"{len(data) - reader.position} bytes follow the last instruction")
    except (struct.error, UnicodeDecodeError, InstructionError, TargetError) as error:
        place = f"core {len(streams) - 1}, instruction {len(streams[-1])}" if streams else "its header"
        cause = "it ends early" if isinstance(error, struct.error) else error
        raise InstructionError(f"the NPU program is damaged at {place}: {cause}") from None
    return NpuProgram(hardware, tuple(map(tuple, streams)), layers, given, constants, first_core)


class _Reader:
    def __init__(self, data: bytes, position: int) -> None:
        self.data, self.position = data, position
        self.operands: dict[bytes, Operand] = {}  # Most recur, and are decoded once.

    def take(self, layout: str) -> Any:
        values = struct.unpack_from(layout, self.data, self.position)
        self.position += struct.calcsize(layout)
        return values

    def count(self) -> int:
        return int(self.take("<I")[0])

    def layer(self) -> isa.Layer:
        macs, count = self.take("<QI")
        name, *sources = (self.take(f"{self.count()}s")[0].decode(errors="surrogatepass") for _ in range(count + 1))
        return isa.Layer(name, tuple(sources), macs)

    def instruction(self) -> Instruction:
        data, at, known = self.data, self.position, self.operands
        opcode, mode, count, operand_count = struct.unpack_from("4B", data, at)
        numbers = struct.unpack_from(f"<{count}I", data, at + 4)
        at += 4 + 4 * count
        operands = []
        for _ in range(operand_count):
            if at + 2 > len(data):
                raise struct.error
            end = at + (10 if data[at] >> 4 == _IMMEDIATE else 18 + 4 * data[at + 1])
            part, at = data[at:end], end
            operands.append(known.get(part) or known.setdefault(part, _read_operand(part)))
        self.position = at
        return _instruction(opcode, mode, numbers, operands)


def _read_operand(data: bytes) -> Operand:
    space, dtype, rank = data[0] >> 4, _named("dtype", _DTYPES, data[0] & 15), data[1]
    if space == _IMMEDIATE and not rank:
        return Immediate(dtype, *struct.unpack_from(f"<{_VALUE_FORMATS[dtype]}", data, 2))
    name = _named("space", isa.SPACES, space)
    fields = struct.unpack_from(f"<qii{rank}i", data, 2)
    return View(name, dtype, fields[0], fields[3:], fields[1], fields[2])


def _instruction(opcode: int, mode: int, numbers: tuple[int, ...], operands: list[Operand]) -> Instruction:
    match operands:
        case [View() as target, *rest] if opcode == _VECTOR:
            return isa.Vector(_named("operation", _VECTOR_OPS, mode), target, tuple(rest), numbers)
        case [View() as target, View() as rows, View() as weights] if opcode == _MATMUL and mode < 2:
            return isa.Matmul(target, rows, weights, numbers, bool(mode))
        case [View() as target, View() as source, *fill] if opcode == _LOAD and len(fill) < 2:
            if (rank := len(numbers) - 2 * mode) >= 0:
                pads = tuple(zip(numbers[rank::2], numbers[rank + 1 :: 2]))
                return isa.Load(target, source, numbers[:rank], pads, *fill)
        case [View() as target, View() as source] if opcode == _STORE and not mode:
            return isa.Store(target, source, numbers)
        case [View() as target, View() as source] if opcode == _REDUCE:
            return isa.Reduce(_named("reduction", _REDUCE_OPS, mode), target, source, numbers)
        case [] if opcode in (_BARRIER, _MARK) and not mode and len(numbers) == 1:
            return isa.Barrier(numbers[0]) if opcode == _BARRIER else isa.Mark(numbers[0])
    raise InstructionError(
        f"no instruction has opcode {opcode}, mode {mode}, {len(numbers)} numbers and these {len(operands)} operands"
    )


def _named(what: str, names: Sequence[str], number: int) -> str:
    if number >= len(names):
        raise InstructionError(f"no {what} has the number {number}")
    return names[number]
