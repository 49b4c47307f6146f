"""A program as the JSON in a `.twm` file, and back. What makes no sense raises `ValueError` or its like."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.failures import Check
from tilewright.runtime.flow import OPERANDS, Control
from tilewright.runtime.memory import address
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.ports import Labels, Port
from tilewright.runtime.program import CPU, Flow, Machine, Program, Step
from tilewright.runtime.sizing import MAX_SIZE, MAX_VALUE, OPERATIONS, Dimension, Formula, Guard, Sizing
from tilewright.runtime.state import StateSlot

PAGE = 1 << 16  # The weights start at a multiple of this, which is a page boundary on every system.
MAX_VARIABLES = 1 << 20
_STORED_AS = {"guards": "requirements", "variables": "measured"}
_OF_SIZED_STEPS = ("added", "when", "counted", "undoes", "failure")


def to_manifest(program: Program, weights_start: int) -> dict[str, Any]:
    def step(each: Step) -> dict[str, Any]:
        return {key: value for key, value in asdict(each).items() if program.sizing or key not in _OF_SIZED_STEPS}

    def port(each: Port) -> dict[str, Any]:
        return {key: value for key, value in asdict(each).items() if key != "labels" or value}

    def slot(each: StateSlot) -> dict[str, Any]:
        start = None if each.initial is None else address(each.initial) - address(program.weights)
        return {"initial": start, "in_place": each.in_place, "axis": each.axis}

    sized: dict[str, Any] = {}
    if program.sizing:
        sizing = {_STORED_AS.get(key, key): value for key, value in asdict(program.sizing).items() if key != "samples"}
        sized = {"sizing": sizing, "state": list(map(slot, program.state)), "flow": program.flow}
    if program.general:
        sized["general"] = to_manifest(program.general, weights_start)
    return {
        "machine": {**asdict(program.machine), "features": sorted(program.machine.features)},
        "inputs": list(map(port, program.inputs)),
        "outputs": list(map(port, program.outputs)),
        "support": len(program.support),
        "kernels": [[symbol, len(code)] for symbol, code in program.kernels.items()],
        "steps": list(map(step, program.steps)),
        "weights": [weights_start, program.weights.nbytes],
        "arena_bytes": program.arena_bytes,
        "scratch_bytes": program.scratch_bytes,
        "thread_scratch_bytes": program.thread_scratch_bytes,
        **({"npu": asdict(program.npu)} if program.npu else {}),
        **({"libraries": needed} if (needed := program.libraries) else {}),
        **sized,
    }


def from_manifest(manifest: Any, code: io.BytesIO, weights: Array) -> Program:
    """Takes this variant's part from the front of `code`."""
    is_sized = "sizing" in manifest

    def port(entry: Any) -> Port:
        shape = tuple(dim if is_sized and type(dim) is str else _count(dim) for dim in entry["shape"])
        names, are_keys = entry.get("labels", ((), False))
        labels = Labels(tuple(x if type(x) is int else _name(x) for x in names), bool(are_keys)) if names else None
        return Port(_name(entry["name"]), shape, dtypes.dtype_name(_name(entry["dtype"])), labels)

    def take(size: int) -> bytes:
        if not 0 <= size <= code.getbuffer().nbytes - code.tell():
            raise ValueError("the steps do not fit the code")
        return code.read(size)

    support, kernels = take(manifest["support"]), {symbol: take(size) for symbol, size in manifest["kernels"]}
    start, size = manifest.get("weights", (0, weights.nbytes))
    if start % PAGE or not 0 <= start <= start + size <= weights.nbytes:
        raise ValueError("its weights lie outside the file")
    machine = manifest["machine"]
    program = Program(
        Machine(_name(machine["name"]), _name(machine["triple"]), frozenset(map(_name, machine["features"]))),
        tuple(map(port, manifest["inputs"])),
        tuple(map(port, manifest["outputs"])),
        tuple(map(_step, manifest["steps"])),
        kernels,
        support,
        weights[start : start + size],
        _count(manifest["arena_bytes"]),
        _count(manifest["scratch_bytes"]),
        _count(manifest["thread_scratch_bytes"]),
        npu=Npu(**manifest["npu"]) if "npu" in manifest else None,
    )
    program = _with_sizing(program, manifest) if is_sized else program
    if any(s.kernel not in kernels or any(b >= program.bases for b, _ in s.arguments) for s in program.steps):
        raise ValueError("the steps do not fit the code")
    # The CPU can work in the NPU's memory, but not in a GPU's.
    if {step.device for step in program.steps} - {program.device, *[CPU] * program.is_simulated}:
        raise ValueError("its steps are for devices that share no memory")
    if "general" in manifest:
        general = from_manifest({k: x for k, x in manifest["general"].items() if k != "general"}, code, weights)
        ours, theirs = ([(x.name, x.dtype) for x in (*each.inputs, *each.outputs)] for each in (program, general))
        if ours != theirs or program.state or general.state or not (program.sizing and general.sizing):
            raise ValueError("its general program is for another model")
        program = replace(program, general=general)
    return program


def _count(value: Any, limit: int = 1 << 63) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"{value!r:.40} is not a count" + f" below {limit}" * (limit < 1 << 63))
    return value


def _name(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"{value!r:.40} is not a name")
    return value


def _step(entry: Any) -> Step:
    arguments = tuple((_count(base), _count(at)) for base, at in entry["arguments"])
    counts = [entry.get(key) for key in ("flops", "nbytes", "weight_bytes", "operations")]
    flops, nbytes, weight_bytes, operations = (None if count is None else _count(count) for count in counts)
    if (device := entry.get("device", "cpu")) not in ("cpu", "npu", "cuda"):
        raise ValueError(f"a step runs on the unknown device {device!r}")
    sizes = tuple(map(_count, entry.get("sizes", ())))
    if device == "cuda" and len(sizes) != len(arguments):
        raise ValueError("a GPU step lacks the sizes of its arguments")
    rest = flops, nbytes, weight_bytes, device, _name(entry.get("reason", "")), _count(entry.get("macs", 0)), sizes
    sources, checks = tuple(map(_name, entry["sources"])), tuple(map(_check, entry.get("checks", ())))
    name, arithmetic = _name(entry["name"]), _name(entry.get("arithmetic", ""))
    return Step(entry["kernel"], arguments, name, sources, *rest, checks, operations, arithmetic)


def _check(entry: Any) -> Check:
    axis, size = (None if entry[key] is None else _count(entry[key]) for key in ("axis", "size"))
    wraps, hides, verbatim = (bool(entry[key]) for key in ("wraps", "hides", "verbatim"))
    inputs = tuple(map(_name, entry["inputs"]))
    return Check(_name(entry["place"]), inputs, _name(entry["message"]), axis, size, wraps, hides, verbatim)


def _with_sizing(program: Program, manifest: Any) -> Program:
    entry = manifest["sizing"]
    dimensions = tuple(_dimension(each, program) for each in entry["dimensions"])
    named = {dim for port in program.inputs for dim in port.shape or () if isinstance(dim, str)}
    if named != {d.name for d in dimensions if not d.element} or len({d.name for d in dimensions}) < len(dimensions):
        raise ValueError("its dimensions are not those of its inputs")
    variables = _count(entry["measured"], MAX_VARIABLES)
    formulas = tuple(_formula(each, n, len(dimensions), variables) for n, each in enumerate(entry["formulas"]))

    def known(numbers: Any, count: int | None = None) -> tuple[int, ...]:
        if count not in (None, len(numbers)):
            raise ValueError(f"it has {len(numbers)} formulas where it needs {count}")
        return tuple(_count(number, len(formulas)) for number in numbers)

    def step(plain: Step, each: Any) -> Step:
        undoes = None if each["undoes"] is None else _count(each["undoes"], len(program.steps))
        added, [when, counted] = (
            known(each["added"], len(plain.arguments)),
            known([each["when"], each.get("counted", 0)]),
        )
        return replace(plain, added=added, when=when, counted=counted, undoes=undoes, failure=_name(each["failure"]))

    def slot(each: Any, port: Port, after: Port) -> StateSlot:
        shape, start = port.shape or (), each["initial"]
        if (port.dtype, len(shape)) != (after.dtype, len(after.shape or ())) or type(each["in_place"]) is not bool:
            raise ValueError(f"the state {port.name!r:.40} does not fit its next value")
        if start is not None:
            start = np.ndarray(tuple(map(_count, shape)), dtypes.to_numpy(port.dtype), program.weights, _count(start))
        return StateSlot(start, each["in_place"], _count(each["axis"], max(len(shape), 1)))

    guards = tuple(
        Guard(_count(formula, len(formulas)), _name(text), tuple(_count(n, len(dimensions)) for n in about))
        for formula, text, about in entry["requirements"]
    )
    outputs = tuple(known(n, len(port.shape or ())) for n, port in zip(entry["outputs"], program.outputs, strict=True))
    arena, scratch, thread_scratch = known(entry["memory"])
    count = _count(len(manifest["state"]), min(len(program.inputs), len(program.outputs)) + 1)
    if formulas[0] != Formula("number", 0):
        raise ValueError("the sizes do not fit the steps")
    sizing = Sizing(dimensions, formulas, guards, outputs, (arena, scratch, thread_scratch), variables)
    if not sizing.varying.isdisjoint([*sizing.memory, *(guard.formula for guard in guards)]):
        raise ValueError("what is needed before a run depends on that run")
    program = replace(
        program,
        steps=tuple(map(step, program.steps, manifest["steps"])),
        sizing=sizing,
        state=tuple(map(slot, manifest["state"], *(ports[-count:] for ports in (program.inputs, program.outputs)))),
    )
    return replace(program, flow=tuple(_flow(manifest.get("flow", ()), program, formulas)))


def _flow(entries: Any, program: Program, formulas: Sequence[Formula]) -> Iterator[Flow]:
    blocks, position = list[str](), 0
    for op, sizes, tensors, text, before in entries:
        control = Control(_name(op), sizes, tensors, tuple(map(_name, text)), _count(before, len(program.steps) + 1))
        checked = control.converted(
            lambda size: _count(size, len(formulas)),
            lambda place: (_count(place[0], program.bases), _count(place[1], len(formulas))),
        )
        roles, places = OPERANDS[op]
        shown = len(text) - 1 if op in ("require", "assume") else 0
        is_whole = (len(sizes), len(tensors)) == (len(roles) + shown, len(places))
        is_whole &= len(text) == 1 or op not in ("load", "allocate")
        written = [formulas[size].op for size, role in zip(sizes, roles) if role.startswith("variable")]
        if not is_whole or before < position or set(written) - {"variable"}:
            raise ValueError(f"its {op} has the wrong operands")
        if op == "load" and dtypes.is_float(dtypes.dtype_name(*text)):
            raise ValueError("it reads a size from floats")
        if op in ("else", "end") and (not blocks or (blocks.pop() != "if" and op == "else")):
            raise ValueError(f"its {op} belongs to nothing")
        blocks, position = blocks + [op] * (op in ("if", "else", "while")), before
        yield checked
    if blocks:
        raise ValueError(f"its {blocks[-1]} has no end")


def _dimension(entry: Any, program: Program) -> Dimension:
    name, element = _name(entry["name"]), entry["element"]
    if element is not None:
        position, number = element
        element = _count(position, len(program.inputs)), _count(number)
        if dtypes.is_float(program.inputs[position].dtype):
            raise ValueError(f"the dimension {name!r:.40} is read from an input of floats")
    most = _count(entry["most"], MAX_SIZE + 1)
    return Dimension(name, _count(entry["least"], most + 1), most, _name(entry["role"]), element)


def _formula(entry: Any, position: int, dimensions: int, variables: int) -> Formula:
    op, left, right = entry
    if op in OPERATIONS:
        return Formula(op, _count(left, position), _count(right, position))
    if op in ("dimension", "variable"):
        return Formula(op, _count(left, dimensions if op == "dimension" else variables))
    if op != "number" or type(left) is not int or abs(left) > 2 * MAX_VALUE:
        raise ValueError(f"{entry!r:.40} is not a formula")
    return Formula(op, left)
