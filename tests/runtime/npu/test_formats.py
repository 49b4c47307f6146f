"""The encoding, the assembly and hardware files."""

import math
import random
import struct
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.npu.programs import BANK_BYTES, random_program
from tilewright.errors import ExecutionError, TargetError
from tilewright.runtime.npu.assembly import assemble, disassemble
from tilewright.runtime.npu.encoding import decode, encode
from tilewright.runtime.npu.hardware import Npu, read_hardware
from tilewright.runtime.npu.isa import DRAM, SCRATCHPAD, Immediate, Layer, Load, NpuProgram, Vector, View
from tilewright.runtime.npu.simulator import Simulator

TARGET = View(SCRATCHPAD, "int8", 0, (1,))


def round_trips(program):
    return decode(encode(program)), assemble(disassemble(program), program.hardware)


def test_random_programs_round_trip():
    layers = (Layer('a "b" # c,  d\n.core 9', ("é\udc80", ""), 2**40),)
    for seed in range(60):
        program = replace(random_program(random.Random(seed), 8), layers=layers)
        # Tuples of different classes can be equal, and their texts cannot.
        assert [repr(each) for each in round_trips(program)] == [repr(program)] * 2


def test_immediates_keep_their_bits():
    odd_nans = [struct.unpack(">d", bytes.fromhex(bits))[0] for bits in ("fff8000000000000", "7ff8000020000001")]
    floats = [0.0, -0.0, math.inf, -math.inf, math.nan, *odd_nans, 5e-324, float(np.float32(1.23456789))]
    operands = [Immediate(dtype, value) for dtype in ("float32", "float64") for value in floats]
    integers = Immediate("int64", -(2**63)), Immediate("int64", 2**53 + 1), Immediate("uint64", 2**64 - 1)
    for program in round_trips(NpuProgram(Npu(), ((Vector("add", TARGET, (*integers, *operands), (1,)),),))):
        found = program.streams[0][0].operands
        assert found[:3] == integers
        assert [struct.pack("d", x.value) for x in found[3:]] == [struct.pack("d", x.value) for x in operands]


def test_unlinked_constants_round_trip():
    constant = View(DRAM, "int8", 12, (0,), 3)
    stream = Vector("copy", TARGET, (constant,), (4,)), Load(TARGET, constant, (4,), ((1, 0),), constant)
    program = NpuProgram(Npu(), (stream,))
    assert round_trips(program) == (program, program)


def test_the_encoding_is_the_one_in_the_manual():
    code = encode(assemble("vector.add_fixed 7 acc@16:int32[-4] <- 5:int8", Npu()))
    assert code.startswith(b"TWNP\2\0\0\0")
    view, immediate = "23 01 1000000000000000 00000000 00000000 fcffffff", "41 00 0500000000000000"
    assert code.endswith(bytes.fromhex(f"01000000  04 2f 01 02 07000000  {view}  {immediate}"))


def test_version_1_has_one_chip_and_a_stream_for_each_core():
    header = struct.pack("<4s12I", b"TWNP", 1, 2, 1000, 32, 32, 1 << 19, 1 << 17, 32, 32, 100, 32, 10)
    barrier = bytes.fromhex("01000000  06 00 01 00 07000000")
    expected = assemble("barrier 7\n.core 1\nbarrier 7", Npu(cores=2))
    assert decode(header + bytes(12) + 2 * barrier) == expected


def test_a_program_on_some_of_the_cores_round_trips():
    program = assemble(".cores 3 2\n.core 1\nload 4 spad@0:int8 <- dram(0,1)@0:int8", Npu(cores=2, chips=3))
    assert (program.first_core, len(program.streams)) == (3, 2) and round_trips(program) == (program, program)
    with pytest.raises(ExecutionError, match="some of the 6 cores"):
        assemble(".cores 5 2", program.hardware)


def test_damaged_streams_are_refused_or_valid():
    ran = 0
    for seed in range(40):
        rng = random.Random(seed)
        code = encode(random_program(rng, 2))
        for _ in range(25):
            damaged, at = bytearray(code), rng.randrange(len(code))
            damaged[at : at + rng.choice([0, 1, 1, 1, 1, 4])] = rng.choice(
                [[code[at] ^ 1 << rng.randrange(8)], [255], []]
            )
            try:
                machine = Simulator(bytes(damaged))
                assert encode(machine.program) == damaged
                assert machine.timing.cycles > 0
                machine.run(list(np.zeros((2, BANK_BYTES), np.uint8)))
                ran += 1
            except ExecutionError:
                pass
    assert 20 < ran < 500


def test_damage_is_located():
    code = encode(assemble(".core 1\nbarrier\nstore 4 dram(0)@0:int8 <- spad@0:int8", Npu(cores=2)))
    for size in range(len(code)):
        with pytest.raises(ExecutionError, match=r"ends early|no NPU program"):
            decode(code[:size])
    for damaged, message in [
        (code[:-52] + b"\x63" + code[-51:], "core 1, instruction 1: no instruction has opcode 99"),
        (code[:-22] + b"\x1f" + code[-21:], "core 1, instruction 1: no dtype has the number 15"),
        (code[:4] + b"\3" + code[5:], "its version is 3"),
        (code[:8] + b"\21" + code[9:], "its header: the NPU's cores must be a whole number from 1 to 16"),
        (code[:-64] + b"\xff" * 4 + code[-60:], "at most 2000000 instructions"),
        (code + b"\0", "1 bytes follow"),
    ]:
        with pytest.raises(ExecutionError, match=message):
            decode(damaged)


def test_a_number_too_large_to_encode():
    with pytest.raises(ExecutionError, match="core 0, instruction 1 cannot be encoded"):
        encode(assemble("barrier\nbarrier 4294967296", Npu()))


def test_handwritten_assembly():
    text = "\ufeff#\r\n\r\n load 2x3 spad@0x10:int16[8, 2] <- dram(1)@0:int16 pad=0:0, 1:0 fill=-1:int16 # \r\n"
    assert disassemble(assemble(text, Npu())) == (
        ".core 0\nload 2x3 spad@16:int16[8,2] <- dram(1)@0:int16[4,2] pad=0:0,1:0 fill=-1:int16\n"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("jump 4 spad@0:int8 <- spad@0:int8", "the mnemonics are load"),
        ("store 4 spad@0:int8", "expected MNEMONIC EXTENTS"),
        ("vector.plus 4 spad@0:int8 <- 1:int8", "'plus' is not one of"),
        ("vector.copy 4 sram@0:int8 <- 1:int8", "is not PLACE@OFFSET"),
        ("vector.copy 4xk spad@0:int8 <- 1:int8", "'k' is not a whole number"),
        ("vector.copy 4 spad@0:int8 <- 1", "expected a dtype"),
        ("vector.copy 4 spad@0:int8 <- one:float32", "'one' is not a number"),
        pytest.param(f"vector.copy {'9x' * 10**5}9 spad@0:int8 <- 1:int8", "at most 4096 characters", id="long"),
        ("load 4 spad@0:int8 <- dram(0)@0:int8 pads=1:1", "a load takes pad="),
        (".core 1", "cores are 0 to 0"),
        (".layer conv", "a layer is written"),
        (".data 1", "the directives are"),
    ],
)
def test_bad_assembly(line, message):
    with pytest.raises(ExecutionError, match=f"line 3: .*{message}"):
        assemble(f"barrier\n\n{line}", Npu())


def test_a_hardware_file(tmp_path):
    path = tmp_path / "chip.toml"
    path.write_bytes(
        b'\xef\xbb\xbfcores = 2\r\n# Small.\r\nscratchpad_bytes = "1 MiB"\r\naccumulator_bytes = "64KiB"\r\n'
    )
    assert read_hardware(path) == Npu(cores=2, scratchpad_bytes=2**20, accumulator_bytes=2**16)
    with pytest.raises(TargetError, match=r"cannot read .*missing\.toml"):
        read_hardware(tmp_path / "missing.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"cores = 17", "cores must be a whole number from 1 to 16, not 17"),
        (b"cores = true", "cores must be a whole number"),
        (b"array_rows = 32.0", "array_rows must be a whole number"),
        (b"vector_lanes = 0", "vector_lanes must be a whole number from 1 to 4096"),
        (b"dram_latency = -1", "dram_latency must be"),
        (b'dram_latency = "1 KiB"', "dram_latency must be a whole number"),
        (b'scratchpad_bytes = "1 KB"', "scratchpad_bytes must be a number of bytes or a size"),
        (b'scratchpad_bytes = "1 KiB"', "scratchpad_bytes is 1024, but one tile .* takes 2048"),
        (b"accumulator_bytes = 4095", "accumulator_bytes is 4095, but one tile .* takes 4096"),
        (b"scratchpad = 9", "Did you mean scratchpad_bytes"),
        (b"[npu]\ncores = 2", "no field 'npu'"),
        (b"cores = ", "is not TOML"),
        (b"\xff\xfe", "is not TOML in UTF-8"),
        pytest.param(b"cores = " + b"[" * 9000, "is not TOML", id="deep"),
        pytest.param(b"cores = 0x" + b"f" * 9000, "chip.toml", id="huge number"),
        pytest.param(b"#" * 70000, "at most 65536 bytes", id="long"),
    ],
)
def test_a_bad_hardware_file(tmp_path, text, message):
    (tmp_path / "chip.toml").write_bytes(text)
    with pytest.raises(TargetError, match=message):
        read_hardware(tmp_path / "chip.toml")
