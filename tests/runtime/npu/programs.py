"""Hand-written and random NPU programs, and an interpreter that follows them one byte at a time."""

import itertools
import math

from tilewright.runtime.npu.assembly import assemble
from tilewright.runtime.npu.encoding import encode
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import (
    ACCUMULATOR,
    DRAM,
    ITEMSIZES,
    SCRATCHPAD,
    SHARED,
    Barrier,
    Immediate,
    Layer,
    Load,
    Mark,
    Matmul,
    NpuProgram,
    Reduce,
    Store,
    Vector,
    View,
)
from tilewright.runtime.npu.simulator import Simulator

BANK_BYTES = 512


def simulator(text, **hardware):
    return Simulator(encode(assemble(text, Npu(**hardware))))


def small_hardware(rng):
    return Npu(
        cores=rng.choice([1, 2, 4]),
        array_rows=rng.choice([2, 4]),
        array_columns=4,
        scratchpad_bytes=BANK_BYTES,
        accumulator_bytes=BANK_BYTES,
        vector_lanes=rng.choice([1, 3, 4]),
        dram_bytes_per_cycle=rng.choice([1, 4]),
        dram_latency=rng.choice([0, 20]),
        link_bytes_per_cycle=rng.choice([1, 3]),
        link_latency=rng.choice([0, 2]),
    )


def random_view(rng, cores, space, dtype, extents, *, contiguous=False, repeats=False):
    """Its axes nest in any order and direction, with gaps, and at any alignment."""
    order = rng.sample(range(len(extents)), len(extents)) if rng.random() < 0.3 else range(len(extents))[::-1]
    strides, size = [0] * len(extents), ITEMSIZES[dtype]
    if contiguous:
        strides[-1], size, order = size, size * extents[-1], [axis for axis in order if axis < len(extents) - 1]
    for axis in order:
        if not (repeats and rng.random() < 0.3):
            step = size + rng.choice([0, 0, 0, 1, 3])
            strides[axis], size = step * rng.choice([1, 1, 1, -1]), size + step * max(extents[axis] - 1, 0)
    back = -sum(stride * max(extent - 1, 0) for stride, extent in zip(strides, extents) if stride < 0)
    if space != SHARED:
        region = rng.randrange(2) if space == DRAM and repeats else 0
        return View(space, dtype, back + rng.randint(0, BANK_BYTES - size), tuple(strides), region)
    stripe = -(-size // cores) + rng.randint(0, 20)
    offset = back + rng.randint(0, stripe * cores - size)
    return View(space, dtype, offset, tuple(strides), rng.randint(0, BANK_BYTES - stripe), stripe)


def random_instruction(rng, cores):
    def view(spaces, dtype, extents, **options):
        return random_view(rng, cores, rng.choice(spaces), dtype, extents, **options)

    chip, outside = [SCRATCHPAD, ACCUMULATOR], [DRAM, SHARED]
    dtype = rng.choice(["int8", "uint8", "int16", "int32"])
    extents = tuple(rng.randint(1, 3) for _ in range(rng.randint(0, 3)))
    match rng.choice(["load", "pad", "store", "store", "matmul", "vector", "reduce", "mark"]):
        case "load":
            return Load(view([SCRATCHPAD], dtype, extents), view(outside, dtype, extents, repeats=True), extents)
        case "pad":
            pads = tuple((rng.randint(0, 1), rng.randint(0, extent > 1)) for extent in extents)
            source = view(outside, dtype, [extent - sum(pad) for extent, pad in zip(extents, pads)])
            return Load(view([SCRATCHPAD], dtype, extents), source, extents, pads, Immediate(dtype, rng.randrange(99)))
        case "store":
            return Store(view(outside, dtype, extents), view(chip, dtype, extents, repeats=True), extents)
        case "matmul":
            y, x, t, k, n = extents = tuple(rng.randint(1, most) for most in (2, 3, 2, 6, 4))
            return Matmul(
                view([ACCUMULATOR], "int32", (y, x, n), contiguous=True),
                view([SCRATCHPAD], rng.choice(["int8", "uint8"]), (y, x, t, k), contiguous=True, repeats=True),
                view([SCRATCHPAD], rng.choice(["int8", "uint8"]), (t, k, n), repeats=True),
                extents,
                rng.random() < 0.5,
            )
        case "vector":
            other = rng.choice([view(chip, dtype, extents), Immediate(dtype, rng.randrange(99))])
            operands = view(chip, dtype, extents, repeats=True), other
            return Vector(rng.choice(["add", "mul", "max"]), view(chip, dtype, extents), operands, extents)
        case "reduce":
            target, source = (view(chip, each, extents, repeats=True) for each in ("int32", dtype))
            return Reduce(rng.choice(["add", "mul", "max"]), target, source, extents)
    return Mark(rng.randrange(3))


def random_program(rng, length, *, initialised=BANK_BYTES):
    """A legal program, which may race. DRAM has two regions of BANK_BYTES, of which the second is constant."""
    hardware = small_hardware(rng)
    spad, acc = (View(space, "int8", 0, (1,)) for space in (SCRATCHPAD, ACCUMULATOR))
    start = [Load(spad, View(DRAM, "int8", 0, (1,), 1), (initialised,)), Vector("copy", acc, (spad,), (initialised,))]
    streams = [list(start) for _ in range(hardware.cores)]
    for number in range(rng.randint(1, 3)):
        for stream in streams:
            stream += [
                Barrier(number),
                *(random_instruction(rng, hardware.cores) for _ in range(rng.randint(0, length))),
            ]
    layers = tuple(Layer(f"layer {n}") for n in range(3))
    return NpuProgram(hardware, tuple(map(tuple, streams)), layers, ((0, 0, initialised),), (1,))


def addresses(core, view, index):
    """The bank and address of each byte of one element."""
    first = view.offset + sum(i * stride for i, stride in zip(index, view.strides))
    for n in range(first, first + ITEMSIZES[view.dtype]):
        if view.space == SHARED:
            yield SCRATCHPAD, n // view.stripe, view.base + n % view.stripe
        else:
            yield view.space, view.base if view.space == DRAM else core, n


def effects(instruction, core, read):
    """The value of each element of the target, by its bytes' addresses, given `read(operand, index)`."""
    combine = {"copy": sum, "add": sum, "mul": math.prod, "max": max}
    results = {}
    for index in itertools.product(*map(range, instruction.extents)):
        own = index[:2] + index[4:] if isinstance(instruction, Matmul) else index
        place = tuple(addresses(core, instruction.target, own))
        match instruction:
            case Load(_, source, extents, pads, fill):
                pads = pads or [(0, 0)] * len(extents)
                inside = all(before <= i < n - after for i, n, (before, after) in zip(index, extents, pads))
                results[place] = read(source if inside else fill, [i - pad[0] for i, pad in zip(index, pads)])
            case Store(_, source):
                results[place] = read(source, index)
            case Vector(op, _, operands):
                results[place] = combine[op]([read(operand, index) for operand in operands])
            case Reduce(op, target, source):
                results[place] = combine[op]([results.get(place, read(target, index)), read(source, index)])
            case Matmul(target, rows, weights, _, accumulate):
                before = results.get(place, read(target, own) if accumulate else 0)
                results[place] = before + read(rows, index[:4]) * read(weights, index[2:])
    return results


def between_barriers(program):
    """For each stretch, the core, number and instruction of everything that does work."""
    stretches = {}
    for core, stream in enumerate(program.streams):
        passed = 0
        for number, instruction in enumerate(stream):
            passed += isinstance(instruction, Barrier)
            if not isinstance(instruction, Barrier | Mark):
                stretches.setdefault(passed, []).append((core, number, instruction))
    return [stretches[n] for n in sorted(stretches)]


def interpret(program, regions):
    """The first fault, "race" or "uninitialised", or else the bytes of region 0."""
    memory = {(DRAM, 1, n): int(byte) for n, byte in enumerate(regions[1])}
    memory |= {(DRAM, 0, n): int(regions[0][n]) for _, start, size in program.given for n in range(start, start + size)}
    for stretch in between_barriers(program):
        users, written, missing = {}, set(), []
        for core, _, instruction in stretch:

            def read(operand, index, core=core, users=users, missing=missing):
                if isinstance(operand, Immediate):
                    return operand.value
                places = list(addresses(core, operand, index))
                for place in places:
                    users.setdefault(place, set()).add(core)
                missing += [place for place in places if place not in memory]
                return int.from_bytes([memory.get(p, 0) for p in places], "little", signed=operand.dtype[0] == "i")

            for places, value in effects(instruction, core, read).items():
                for n, place in enumerate(places):
                    memory[place] = value >> 8 * n & 255
                    users.setdefault(place, set()).add(core)
                    written.add(place)
        if any(len(users[place]) > 1 for place in written):
            return "race"
        if missing:
            return "uninitialised"
    return [memory.get((DRAM, 0, n), int(byte)) for n, byte in enumerate(regions[0])]
