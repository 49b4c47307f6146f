import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.npu.programs import BANK_BYTES, interpret, random_program, simulator
from tilewright.errors import ExecutionError
from tilewright.runtime.npu.encoding import encode
from tilewright.runtime.npu.isa import ACCUMULATOR, DRAM, SCRATCHPAD, Barrier, Store, View
from tilewright.runtime.npu.simulator import Simulator


def with_memory_stored(program, size, rng):
    """Ends by storing one core's scratchpad or accumulator, so that a wrong byte on chip shows."""
    source = View(rng.choice([SCRATCHPAD, ACCUMULATOR]), "int8", 0, (1,))
    streams = [[*stream, Barrier(9)] for stream in program.streams]
    rng.choice(streams).append(Store(View(DRAM, "int8", 0, (1,)), source, (size,)))
    return replace(program, streams=tuple(map(tuple, streams)))


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.full)])
def test_random_programs_match_a_bytewise_interpreter(count):
    outcomes = []
    for seed in range(count):
        rng = random.Random(seed)
        size = rng.choice([BANK_BYTES, BANK_BYTES - 100])
        program = random_program(rng, rng.choice([3, 10]), initialised=size)
        program = with_memory_stored(program, size, rng) if seed % 3 else program
        regions = list(np.random.default_rng(seed).integers(0, 256, (2, BANK_BYTES), np.uint8))
        expected, before = interpret(program, regions), regions[0].tolist()
        machine = Simulator(encode(program))
        if isinstance(expected, str):
            with pytest.raises(ExecutionError, match=expected):
                machine.run(regions)
        else:
            machine.run(regions)
        assert regions[0].tolist() == (before if isinstance(expected, str) else expected), seed
        outcomes.append(expected if isinstance(expected, str) else "ran")
    assert min(map(outcomes.count, ("ran", "race", "uninitialised"))) > count // 20


@pytest.mark.parametrize(("left", "right"), [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_long_sums_of_large_products_are_exact(left, right):
    rng, k = np.random.default_rng(0), 40_001
    a, b = (
        rng.integers(0, 3, shape) + (253 if t == "uint8" else -128) for t, shape in [(left, (2, k)), (right, (k, 3))]
    )
    result = np.zeros(24, np.uint8)
    simulator(f"""
        .constant 0
        .constant 1
        load 2x{k} spad@0:{left} <- dram(0)@0:{left}
        load {k}x3 spad@100000:{right} <- dram(1)@0:{right}
        matmul 1x2x1x{k}x3 acc@0:int32 <- spad@0:{left} spad@100000:{right}
        store 6 dram(2)@0:int32 <- acc@0:int32
    """).run([a.astype(np.uint8).ravel(), b.astype(np.uint8).ravel(), result])
    np.testing.assert_array_equal(result.view(np.int32).reshape(2, 3), (a @ b).astype(np.int32))


def test_a_tall_product():
    rng, result = np.random.default_rng(0), np.zeros(4 * 77 * 32, np.uint8)
    a, b = rng.integers(0, 256, (77, 300)), rng.integers(-128, 128, (300, 32))
    simulator("""
        .constant 0
        .constant 1
        load 77x300 spad@0:uint8 <- dram(0)@0:uint8
        load 300x32 spad@100000:int8 <- dram(1)@0:int8
        matmul 7x11x3x100x32 acc@0:int32 <- spad@0:uint8 spad@100000:int8
        store 77x32 dram(2)@0:int32 <- acc@0:int32
    """).run([a.astype(np.uint8).ravel(), b.astype(np.uint8).ravel(), result])
    np.testing.assert_array_equal(result.view(np.int32).reshape(77, 32), a @ b)


def test_runs_share_no_state():
    machine = simulator("""
        .given 0 0 4096
        load 4096 spad@0:uint8 <- dram(0)@0:uint8
        """ + "vector.add 4096 spad@0:uint8 <- spad@0:uint8 1:uint8\n" * 100 + """
        store 4096 dram(0)@0:uint8 <- spad@0:uint8
    """)  # fmt: skip
    regions = [np.full(4096, n, np.uint8) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda region: machine.run([region]), regions))
    assert [set(region.tolist()) for region in regions] == [{n + 100} for n in range(8)]


ILLEGAL = {
    "load 4 acc@0:int8 <- dram(0)@0:int8": "the target lies in accumulator",
    "load 4 spad@0:int8 <- spad@8:int8": "the source lies in scratchpad",
    "load 4 spad@0:int8 <- dram(0)@0:int16": "cannot convert int16 to int8",
    "load 4x4 spad@0:int8[1] <- dram(0)@0:int8": "1 strides for 2 extents",
    "load 1x1x1x1x1 spad@0:int8 <- dram(0)@0:int8": "at most 4 extents",
    "load 0 spad@0:int8 <- dram(0)@0:int8": "each at least 1",
    "load 4 spad@524285:int8 <- dram(0)@0:int8": "reaches byte 524289 of the scratchpad, which has 524288",
    "load 4 spad@2:int8[-1] <- dram(0)@0:int8": "negative address",
    "load 4 spad(7)@0:int8 <- dram(0)@0:int8": "neither a base nor a stripe",
    "load 4 spad@0:int8 <- dram(0)@0:int8 pad=3:2 fill=0:int8": "no larger than it",
    "load 4 spad@0:int8 <- dram(0)@0:int8 pad=1:0": "fill must be an immediate int8",
    "load 4 spad@0:int8 <- dram(0)@0:int8 pad=1:0 fill=dram(1)@0:int8[0]": "fill must be an immediate",
    "load 4 spad@0:int8 <- dram(0)@0:int8 pad=1:0 fill=128:int8": "128 does not fit int8",
    "load 4 spad@0:int8 <- shared(0,3)@0:int8": "shared tensor of 1 x 3 bytes",
    "load 4 spad@0:int8 <- shared(524286,4)@0:int8": "does not fit",
    "store 4 dram(1)@0:int8 <- spad@0:int8": "region 1 of DRAM, which is constant",
    "store 4 dram(0)@0:int32[3] <- spad@0:int32": "overlaps itself",
    "store 4x3 dram(0)@0:int8[20,30] <- spad@0:int8": "overlaps itself",
    "vector.copy 4 spad@0:int8[0] <- 0:int8": "overlaps itself",
    "vector.copy 32769 acc@0:int32 <- 0:int8": "of the accumulator, which has 131072",
    "vector.add 4 spad@0:int8 <- 0:int8": "add takes 2 operands, not 1",
    "vector.add 4 spad@0:int8 <- 0:int8 0:int32": "operand 2 is int32",
    "vector.add 4 spad@0:int8 <- 0:int8 dram(1)@0:int8[0]": "an operand lies in dram",
    "vector.exp 4 spad@0:int8 <- 0:int8": "is int8, not one of float32, float64",
    "vector.bitcast 4 spad@0:int8 <- 0:int32": "one size",
    "vector.lookup 4 spad@0:int8 <- 0:int8 0:uint8": "the table must be a view",
    "vector.lookup 4 spad@0:int8 <- spad@524033:int8[0] 0:uint8": "does not fit",
    "reduce.add 4 spad@0:int8[0] <- spad@8:int32": "needs one dtype",
    "reduce.add 65536x65536 spad@0:int8[0,0] <- spad@8:int8[0,0]": "at most 16777216 elements",
    "matmul 1x1x1x4 acc@0:int32 <- spad@0:int8 spad@0:int8": "five extents",
    "matmul 1x1x1x4x33 acc@0:int32 <- spad@0:int8 spad@0:int8": "32 columns",
    "matmul 1x1x1x4x4 spad@0:int32 <- spad@0:int8 spad@0:int8": "must lie in accumulator",
    "matmul 1x1x1x4x4 acc@0:int32 <- spad@0:int16 spad@0:int8": "multiplies int8 or uint8",
    "matmul 1x1x1x4x4 acc@0:int32[0,0,8] <- spad@0:int8 spad@0:int8": "contiguous along n",
    "matmul 1x1x1x4x4 acc@0:int32 <- spad@0:int8[0,0,0,2] spad@0:int8": "the rows along k",
    "mark 0": "has 0 layers",
}


@pytest.mark.parametrize("line", ILLEGAL)
def test_an_illegal_instruction_is_named(line):
    with pytest.raises(ExecutionError, match=f"core 0, instruction 1: .*{ILLEGAL[line]}.*\n  {line.split()[0]} "):
        simulator(f".constant 1\nbarrier\n{line}")


def test_axes_that_interleave_without_meeting_are_legal():
    result = np.zeros(8, np.uint8)
    simulator("vector.copy 6 spad@0:int8 <- 1:int8\nstore 3x2 dram(0)@0:int8[2,3] <- spad@0:int8").run([result])
    assert result.tolist() == [1, 0, 1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (".core 1\nbarrier", "core 1, instruction 0: deadlock, because core 0 ends without reaching it"),
        ("barrier 1\n.core 1\nbarrier 2", "core 0, instruction 0: deadlock, because core 1 waits at barrier 2"),
    ],
)
def test_deadlock(text, message):
    with pytest.raises(ExecutionError, match=message):
        simulator(text, cores=2)


FILL = "vector.copy 8 spad@0:int8 <- 1:int8\n"
FAULTS = {
    "load 4 spad@0:int8 <- dram(0)@61:int8": "core 0, instruction 0: it reaches byte 65 of region 0 of DRAM",
    "load 4 spad@0:int8 <- dram(2)@0:int8": "region 2 of DRAM, which has 2 regions",
    f"{FILL}store 4 dram(1)@0:int8 <- spad@0:int8": "region 1 of DRAM, which is read-only",
    ".given 0 0 7\nload 2 spad@0:int32 <- dram(0)@0:int32": "byte 7 of region 0 of DRAM, which is uninitialised",
    f"{FILL}vector.neg 3 acc@0:int8 <- spad@1:int8[4]": "byte 9 of the scratchpad of core 0, which is uninitialised",
    f"{FILL}matmul.add 1x1x1x2x2 acc@0:int32 <- spad@0:int8 spad@0:int8": "byte 0 of the accumulator",
    f"{FILL}vector.lookup 1 acc@0:int8 <- spad@0:int8[0] 0:uint8": "byte 8 of the scratchpad",
    f"{FILL}store 8 dram(0)@0:int8 <- spad@0:int8\n.core 1\n{FILL}store 8 dram(0)@7:int8 <- spad@0:int8": (
        "core 1, instruction 1: a race: it writes byte 7 of region 0 of DRAM, which instruction 1 of core 0 writes"
    ),
    f"load 4 spad@0:int8 <- shared(4,16)@16:int8\n.core 1\n{FILL}": (
        "a race: it writes byte 4 of the scratchpad of core 1, which instruction 0 of core 0 reads"
    ),
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_names_the_byte_on_every_run(text):
    machine = simulator(text, cores=2)
    for _ in range(2):
        with pytest.raises(ExecutionError, match=re.escape(FAULTS[text])):
            machine.run([np.zeros(64, np.uint8), np.frombuffer(bytes(64), np.uint8)])


def test_cores_may_write_alternate_bytes():
    core = "vector.copy 3 spad@0:int8 <- {0}:int8\nstore 3 dram(0)@{0}:int8[2] <- spad@0:int8\n"
    result = np.full(6, 9, np.uint8)
    simulator(f"{core.format(0)}.core 1\n{core.format(1)}", cores=2).run([result])
    assert result.tolist() == [0, 1] * 3


@pytest.mark.parametrize("region", [np.zeros(8, np.int8), np.zeros((2, 4), np.uint8), np.zeros(8, np.uint8)[::2], b""])
def test_a_region_is_a_row_of_bytes(region):
    with pytest.raises(ExecutionError, match="region 0 of DRAM must be"):
        simulator("").run([region])
