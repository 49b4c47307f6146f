"""The interpreter's instructions, against Python's integers."""

import random
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.slices import seeds
from tilewright import te
from tilewright.export import export
from tilewright.export.elf import join
from tilewright.runtime.format import twm
from tilewright.runtime.memory import address, view
from tilewright.runtime.sizing import MAX_VALUE
from tilewright.runtime.vm.blocks import Block
from tilewright.runtime.vm.bytecode import OVERFLOW, ZERO, Assembler, Cause, Op
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.native import load_support
from tilewright.runtime.vm.support import support_for
from tilewright.targets import parse_target
from tilewright.targets.programs.code_cache import support_code

MEANINGS = {
    Op.ADD: lambda a, b: a + b,
    Op.MULTIPLY: lambda a, b: a * b,
    Op.DIVIDE: lambda a, b: a // b if b > 0 else 0,
    Op.MODULO: lambda a, b: a % b if b > 0 else 0,
    Op.MIN: min,
    Op.MAX: max,
}


def frame_of(asm):
    with asm.routine("release"):
        pass
    return Frame(Code(asm.finish(), Kernels([], {}, "cpu", support_code(parse_target("cpu")), 1)))


@pytest.mark.parametrize("op", MEANINGS)
@pytest.mark.parametrize("seed", seeds(1, 20))
def test_arithmetic_is_exact_or_says_that_it_overflowed(op, seed):
    asm, pick = Assembler(0), random.Random(seed)
    left, right = asm.register(), asm.register()
    with asm.routine("compute"):
        asm.emit(Op.SET, OVERFLOW, 0)
        result = asm.compute(op, left, right)
    frame = frame_of(asm)
    for _ in range(500):
        a, b = (pick.choice([-1, 1]) * pick.randint(0, 1 << pick.choice([1, 4, 31, 33, 62])) for _ in range(2))
        frame.registers[left], frame.registers[right] = a, b
        frame.perform("compute")
        exact = MEANINGS[op](a, b)
        assert frame.registers[result] == max(min(exact, MAX_VALUE), -MAX_VALUE)
        assert frame.registers[OVERFLOW] == (abs(exact) > MAX_VALUE)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_loads_of_every_width_from_odd_addresses(dtype):
    asm, raw, kind = Assembler(0), np.arange(200, 216, dtype="uint8"), np.dtype(dtype)
    with asm.routine("load"):
        result = asm.load(asm.constant(address(raw)), 3, -kind.itemsize if kind.kind == "i" else kind.itemsize)
    (frame := frame_of(asm)).perform("load")
    assert frame.registers[result] == np.frombuffer(raw, kind, 1, 3)[0]


def test_a_fault_stops_the_routine_and_spells_its_registers():
    asm = Assembler(0)
    size, passed = asm.register(), asm.register()
    with asm.routine("check"):
        asm.require_equal(size, asm.constant(5), Cause.SIZE, "100% of ", size, " is not 5")
        asm.emit(Op.SET, passed, 1)
    frame = frame_of(asm)
    for frame.registers[size] in (4, 6, -(1 << 63)):
        with pytest.raises(tw.InputError, match=f"^100% of {frame.registers[size]} is not 5$"):
            frame.perform("check")
    assert not frame.registers[passed]
    frame.registers[size] = 5
    frame.perform("check")
    assert frame.registers[passed]


def test_a_block_keeps_its_bytes_when_it_grows_and_when_it_cannot():
    asm = Assembler(0)
    block, needed = Block(asm, ()), asm.register()
    with asm.routine("grow"):
        block.fit(needed, needed, keep=block.nbytes)
    with asm.routine("free"):
        block.release()
    frame = frame_of(asm)
    frame.registers[needed] = 10
    frame.perform("grow")
    view(frame.registers[block.address], 10)[:] = range(10)
    frame.registers[needed] = 1 << 60
    with pytest.raises(tw.ExecutionError, match=f"out of memory: cannot allocate {1 << 60} bytes"):
        frame.perform("grow")
    frame.registers[needed] = 1 << 20
    frame.perform("grow")
    assert view(frame.registers[block.address], 12).tolist() == [*range(10), 0, 0]
    frame.perform("free")
    assert frame.registers[block.address] == frame.registers[ZERO] == 0


def test_an_export_links_the_object_code_that_python_runs(tmp_path, monkeypatch):
    x, joined = te.placeholder((4,), name="x"), []
    tw.compile([x, te.compute((4,), lambda i: x[i] + 1)], log=False).save(path := Path(tmp_path, "m.twm"))
    monkeypatch.setattr("tilewright.export.elf.join", lambda parts, names: joined.extend(parts) or join(parts, names))
    export(path, tmp_path / "out")
    program, model = twm.read(path), tw.load(path)
    assert model(np.float32([1, 2, 3, 4])).tolist() == [2, 3, 4, 5]
    assert support_for(program.support) is program.support and program.support in [code for _, code in joined]
    assert model._whole.kernels.support is load_support(program.support)
