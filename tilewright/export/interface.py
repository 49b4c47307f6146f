"""The object file of an export: every variant's kernels, the tables that describe the model, and the C functions."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from importlib.resources import files
from string import Template

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.export import elf
from tilewright.export.constants import Constants, record
from tilewright.export.features import read_features
from tilewright.export.routines import ROUTINES, exported_bytecode
from tilewright.runtime import abi
from tilewright.runtime.host import MAX_THREADS
from tilewright.runtime.instruction_sets import needed_words, used
from tilewright.runtime.mapping import LARGEST_COPIED, monitor_source
from tilewright.runtime.npu import server
from tilewright.runtime.ports import Port
from tilewright.runtime.program import CPU, Program
from tilewright.runtime.vm import bytecode, support
from tilewright.runtime.vm.bytecode import Bytecode, Cause, Fault, Op, Register
from tilewright.targets.cpu import llvm
from tilewright.targets.cpu.hardware import Cpu

FUNCTIONS = ("create", "run", "destroy", "input", "output", "cpu", "failed_step", "message")
SIZED_FUNCTIONS = (
    "dimension",
    "set_sizes",
    "set_shapes",
    "prepare",
    "current_input",
    "current_output",
    "result",
    "reset",
    "error",
)
NPU_FUNCTIONS = ("cycles", "driver")
STATUSES = {  # In the order of their numbers.
    "TW_OK": "no error",
    "TW_BAD_ARGUMENT": f"a null or misaligned pointer, an overlapping output, or threads outside 0 to {MAX_THREADS}",
    "TW_UNSUPPORTED_CPU": "this CPU lacks instructions that the model needs",
    "TW_UNREADABLE_WEIGHTS": "the file of weights cannot be opened or mapped; errno says why",
    "TW_WRONG_WEIGHTS": "the file of weights has been overwritten, is damaged, or belongs to another export",
    "TW_OUT_OF_MEMORY": "out of memory",
    "TW_BUSY": "another thread is running this context; give each thread its own",
    "TW_INDEX_OUT_OF_RANGE": "an index that the inputs decide is out of range, or they fail a check of the model",
    "TW_BAD_SIZE": "a size is outside its range or does not fit another, or a state that grows is full",
    "TW_NOT_PREPARED": "no sizes have been set, or an output's shape is not the one that was last reported",
    "TW_NO_DEVICE": "there is no driver or no device, or the device cannot load the model's code",
    "TW_DEVICE_FAILED": "the device has failed",
}
_CAUSES = {
    Cause.MISUSE: "TW_BAD_ARGUMENT",
    Cause.SIZE: "TW_BAD_SIZE",
    Cause.GUARD: "TW_BAD_SIZE",
    Cause.UNPREPARED: "TW_NOT_PREPARED",
    Cause.MEMORY: "TW_OUT_OF_MEMORY",
}
_FILES = ("context", "calls", "weights", "threads")
_NUMBER_BYTES = 21  # Of an i64 in a message.
OLDEST_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
_CHUNK_BYTES = 1 << 20
_SCRAMBLER = 0x1E3779B97F4A7C15  # Odd, so that multiplying by it loses nothing.


def object_file(name: str, variants: Sequence[Program], starts: Sequence[int], file_bytes: int) -> bytes:
    """`variants` are for one architecture, with the best first. `starts` says where their weights lie in the file."""
    machine = variants[0].machine
    oldest = Cpu(OLDEST_CPUS[machine.architecture], machine.triple, frozenset())
    modules = _module(name, variants, starts, file_bytes), monitor_source(machine.architecture)
    objects = [("", llvm.to_object(text, (), oldest)) for text in modules]
    for number, program in enumerate(variants):
        interpreter = support.support_for(program.support, program.machine.triple)
        objects += [(_prefix(number), code) for code in (interpreter, *_on_cpu(program))]
    return elf.join(objects, {f"{name}_{function}" for function in (*FUNCTIONS, *SIZED_FUNCTIONS, *NPU_FUNCTIONS)})


def checksum(weights: Array, nbytes: int) -> int:
    """A sum of the 64-bit words, each scrambled with its place, so that even regular weights leave no bits idle.

    Zeros follow the weights, up to `nbytes`.
    """
    total = 0
    for start in range(0, nbytes, _CHUNK_BYTES):
        chunk = weights[start : start + _CHUNK_BYTES]
        words = np.pad(chunk, (0, min(nbytes - start, _CHUNK_BYTES) - len(chunk))).view("<u8")
        factors = np.arange(start + 1, start + 1 + words.nbytes, 8, dtype=np.uint64)
        mixed = (words + factors) * np.uint64(_SCRAMBLER)
        total += int(((mixed ^ (mixed >> np.uint64(32))) * factors).sum())
    return total % (1 << 64)


def _on_cpu(program: Program) -> list[bytes]:
    return [program.kernels[name] for name in dict.fromkeys(x.kernel for x in program.steps if x.device == CPU)]


def _prefix(variant: int) -> str:
    return f"variant{variant}."


def _module(name: str, variants: Sequence[Program], starts: Sequence[int], file_bytes: int) -> str:
    first, data = variants[0], Constants()
    ports, architecture = (*first.inputs, *first.outputs), first.machine.architecture
    oldest = min((program.machine for program in variants), key=lambda machine: len(used(machine.features)))
    needs = f": those of {oldest.name} ({', '.join(used(oldest.features))})"
    messages = [text + needs * (status == "TW_UNSUPPORTED_CPU") for status, text in STATUSES.items()]
    data.array("ptr", map(data.string, [*messages, "unknown status"]), "@messages")
    data.array("%Port", (_port(data, port) for port in ports), "@ports")
    codes = list(map(exported_bytecode, variants))
    records = [_variant(data, n, program, starts[n], *codes[n][:2]) for n, program in enumerate(variants)]
    data.array("%Variant", records, "@variants")
    given = first.split_dimensions()[0]
    data.array("%Dimension", (record(data.string(x.name), x.least, x.most) for x in given), "@dimensions")
    data.string("%s%ld", "@piece.format")
    inputs, outputs = first.callers_inputs, first.callers_outputs
    entries = [record(data.data(code), len(code), data.string(name)) for code, name in codes[0].entries]
    names = (
        *_FILES,
        *["sized"] * bool(first.sizing),
        *(["no_device"] if first.device == CPU else ["device", first.device]),
        *["cycles"] * first.is_simulated,
    )
    template = Template("\n".join((files(__package__) / "ir" / f"{x}.ll").read_text(encoding="utf-8") for x in names))
    imported = [name for name in template.get_identifiers() if name.startswith("cu")]
    if first.device != CPU:
        data.array("%Entry", entries, "@entries")
        data.array("ptr", map(data.string, imported), "@cuda.names")
    if first.device == "npu":
        data.data(os.fsencode(sys.executable) + b"\0", "@npu.python")
        data.array("ptr", map(data.string, ("-P", "-m", server.__name__)), "@npu.arguments")
    text = template.substitute(
        vars(abi)
        | {op.name: op.value for op in Op}
        | {name: position for position, name in enumerate(imported)}
        | vars(bytecode)
        | {f"NPU_{name}": x for name, x in vars(server).items() if name.isupper()}
        | {status: number for number, status in enumerate(STATUSES)}
        | {f"DO_{routine.upper()}": number for number, routine in enumerate(ROUTINES)},
        NAME=name,
        STATUSES=len(STATUSES),
        MAX_THREADS=MAX_THREADS,
        INPUTS=len(inputs),
        OUTPUTS=len(outputs),
        FIRST_OUTPUT=len(first.inputs),
        FIRST_NEXT_STATE=len(first.inputs) + len(outputs),
        DIMENSIONS=len(given),
        IS_SIZED=int(bool(first.sizing)),
        WEIGHTS_BASE=codes[0].mapped,
        ENTRIES=len(entries),
        CYCLES=codes[0].cycles,
        CUDA_FUNCTIONS=len(imported),
        PORT_BASES=bytecode.base(abi.FIRST_PORT),
        REGISTERS=max(code.registers for code, *_ in codes),
        MESSAGE_BYTES=1 + max(_longest(fault) for code, *_ in codes for fault in code.faults),
        VARIANTS=len(variants),
        FEATURE_WORDS=len(needed_words(architecture, ())),
        FILE_BYTES=file_bytes,
        LARGEST_COPIED=LARGEST_COPIED,
        SCRAMBLER=_SCRAMBLER,
        REPEATABLE=int(not first.state),
    )
    return "\n".join([text, read_features(architecture), *data.lines])


def _port(data: Constants, port: Port) -> str:
    shape, size = [n if isinstance(n, int) else -1 for n in port.shape or ()], dtypes.itemsize(port.dtype)
    nbytes = math.prod(shape) * size if port.is_static else -1
    return record(data.string(port.name), data.string(port.dtype), len(shape), data.array("i64", shape), nbytes, size)


def _longest(fault: Fault) -> int:
    return sum(len(x.encode(errors="replace")) if isinstance(x, str) else _NUMBER_BYTES for x in fault.message)


def _fault(data: Constants, fault: Fault) -> str:
    """Its message is pairs of a text and a register. The last has -1 for that."""
    pieces, text = [], ""
    for piece in (*fault.message, -1):
        if isinstance(piece, str):
            text += piece
        else:
            pieces.append(record(data.string(text), piece))
            text = ""
    return record(list(STATUSES).index(_CAUSES[fault.cause]), data.array("%Piece", pieces) if fault.message else "null")


def _variant(data: Constants, number: int, program: Program, start: int, code: Bytecode, ports: Register) -> str:
    functions = {symbol: data.function(_prefix(number) + symbol) for symbol in (*support.SYMBOLS, *code.kernels)}
    needs = needed_words(program.machine.architecture, program.machine.features)
    texts = [data.string(program.explain(step)) for step in program.steps]
    mapped = abi.aligned(max(program.weights.nbytes, 1))
    place = start, mapped, checksum(program.weights, mapped)
    fields = [
        f"ptr {data.string(program.machine.name)}",
        f"[{len(needs)} x i64] [{', '.join(f'i64 {word}' for word in needs)}]",
        *(f"ptr {functions[symbol]}" for symbol in support.SYMBOLS),
        f"ptr {data.array('i64', code.words.tolist())}",
        f"ptr {data.array('i64', [code.routines[name] for name in ROUTINES])}",
        f"ptr {data.array('ptr', texts)}",
        *(f"i64 {value}" for value in place),
        f"ptr {data.array('ptr', [functions[symbol] for symbol in code.kernels])}",
        f"ptr {data.array('%Fault', [_fault(data, fault) for fault in code.faults])}",
        f"i64 {ports}",
    ]
    return f"{{ {', '.join(fields)} }}"
