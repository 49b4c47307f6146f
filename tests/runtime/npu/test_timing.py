"""Cycle counts worked out on paper. DRAM has a latency of 100, the link one of 10, and both move 32 bytes a cycle."""

import json
import math
import random

import pytest

from tests.runtime.npu.programs import addresses, between_barriers, effects, random_program, simulator
from tilewright.runtime.npu.counters import ARRAY_STALLS
from tilewright.runtime.npu.isa import DRAM, SHARED, Load, Matmul, Store, View
from tilewright.runtime.npu.timeline import trace_events
from tilewright.runtime.npu.timing import count_cycles

MATMUL = "acc@0:int32 <- spad@0:int8 spad@65536:int8"
ONE_INSTRUCTION = {
    "load 4x64 spad@0:int8 <- dram(0)@0:int8": 8 + 100,
    "load 8x4 spad@0:int8 <- dram(0)@0:int8": 1 + 100,  # The rows merge.
    "load 8x1x4 spad@0:int8 <- dram(0)@0:int8[4,999,1]": 1 + 100,
    "load 8x4 spad@0:int8 <- dram(0)@0:int8[5,1]": 8 + 100,
    "load 3x33 spad@0:int8 <- dram(0)@0:int8[64,1]": 3 * 2 + 100,
    "load 3x5 spad@0:int32 <- dram(0)@0:int32[4,12]": 15 + 100,
    "load 8x4 spad@0:int8[9,1] <- dram(0)@0:int8": 1 + 100,  # Only DRAM's side counts.
    "load 6x32 spad@0:int8 <- dram(0)@0:int8 pad=1:2,0:0 fill=0:int8": 3 + 3 + 100,
    "store 2x24 dram(0)@0:int32[128,4] <- acc@0:int32": 2 * 3 + 100,
    "load 8x5 spad@0:int8 <- shared(1024,512)@0:int8[9,1]": 2 + 10,
    f"matmul 1x50x1x32x32 {MATMUL}": 32 + 50,
    f"matmul 5x10x3x33x7 {MATMUL}": 32 + 6 * 50,
    f"matmul 1x4x1x96x32 {MATMUL}": 3 * 32 + 4,  # Each pass waits for its weights.
    f"matmul 1x50x1x40x16 {MATMUL}[0,1,40]": 32 * 16 + 8 * 16 + 50,
    "vector.add 3x33 spad@0:int32 <- acc@0:int32 1:int32": 3 * 2,
    "vector.add 3x33 spad@0:int32 <- acc@0:int32[4,0] 1:int32": 3 * 2,
    "vector.add 3x33 spad@0:int32 <- acc@0:int32[4,12] 1:int32": 3 * 33,
    "vector.copy 64 spad@0:int64 <- acc@0:int32": 2 * 2,
    "vector.exp 64 spad@0:float32 <- acc@0:float32": 2 * 4,
    "vector.div 64 spad@0:float64 <- acc@0:float64 3:float64": 2 * 4 * 2,
    "vector.round_away 64 spad@0:int8 <- acc@0:float64 -9:float64 9:float64 0:int8": 2,
    "vector.lookup 64 spad@0:int8 <- spad@512:int8[0] spad@64:uint8": 2,
    "reduce.add 9x64 acc@0:int32[0,4] <- spad@0:int8": 9 * 2,
    "reduce.max 9x64 acc@0:int8[1,0] <- spad@0:int8": 9 * 2 + 9 * 5,
    "mark 0": 0,
}


@pytest.mark.parametrize("line", ONE_INSTRUCTION)
def test_one_instruction(line):
    assert simulator(f'.layer ["only", 0]\n{line}').timing.cycles == ONE_INSTRUCTION[line]


def spans(timing, core=0):
    return [(each.start, each.finish) for each in timing.intervals[core]]


def test_loads_overlap_their_latency_and_a_chain_does_not():
    timing = simulator("""
        .constant 1
        load 64x32 spad@0:int8 <- dram(0)@0:int8
        load 32x32 spad@65536:int8 <- dram(1)@0:int8
        matmul 1x64x1x32x32 acc@0:int32 <- spad@0:int8 spad@65536:int8
        vector.copy 64x32 spad@4096:int8 <- acc@0:int32
        store 64x32 dram(2)@0:int8 <- spad@4096:int8
    """).timing
    assert spans(timing) == [(0, 164), (64, 196), (228, 292), (292, 356), (356, 520)]
    assert (timing.cycles, timing.dram_bytes, timing.dram_activation_bytes) == (520, 5120, 4096)
    assert timing.busy == {"load": 96, "matrix": 64, "vector": 64, "store": 64}
    assert {cause: n for cause, n in timing.stalls.items() if n} == {"load": 196, "weights": 32, "idle": 228}


@pytest.mark.parametrize(("buffer", "second"), [(0, [(260, 424), (456, 520)]), (2048, [(64, 228), (260, 324)])])
def test_a_second_buffer_hides_the_load(buffer, second):
    timing = simulator(f"""
        load 64x32 spad@0:int8 <- dram(0)@0:int8
        matmul 1x64x1x32x32 acc@0:int32 <- spad@0:int8 spad@65536:int8
        load 64x32 spad@{buffer}:int8 <- dram(0)@2048:int8
        matmul.add 1x64x1x32x32 acc@0:int32 <- spad@{buffer}:int8 spad@65536:int8
    """).timing
    assert spans(timing)[2:] == second


@pytest.mark.parametrize(("rows", "cycles"), [(50, 32 + 3 * 50), (10, 3 * 32 + 10)])
def test_weights_load_behind_the_previous_instruction(rows, cycles):
    assert simulator(f"matmul.add 1x{rows}x1x32x32 {MATMUL}\n" * 3).timing.cycles == cycles


def test_the_array_waits_for_whatever_still_reads_its_target():
    timing = simulator(f"""
        vector.copy 320 spad@9000:int8 <- acc@0:int32
        matmul 1x40x1x32x32 {MATMUL}
        store 32 dram(0)@0:int32 <- acc@0:int32
        matmul 1x40x1x32x32 {MATMUL}
    """).timing
    assert spans(timing) == [(0, 10), (42, 82), (82, 186), (218, 258)]
    assert (timing.stalls["vector"], timing.stalls["store"], timing.stalls["weights"]) == (10, 104, 64)


def test_hazards_in_dram_and_between_writes():
    timing = simulator("""
        store 32 dram(0)@0:int8 <- spad@0:int8
        load 32 spad@64:int8 <- dram(0)@31:int8
        load 32 spad@95:int8 <- dram(0)@32:int8
        load 32 spad@127:int8 <- dram(1)@0:int8
    """).timing
    assert spans(timing) == [(0, 101), (101, 202), (202, 303), (203, 304)]


def test_dram_goes_to_the_earliest_then_the_lowest_core_then_loads():
    core = "store 320 dram(0)@{}:int8 <- spad@0:int8\nload 320 spad@512:int8 <- dram(1)@0:int8\n"
    again = "load 320 spad@1024:int8 <- dram(1)@0:int8\n"
    timing = simulator(core.format(0) + again + ".core 1\n" + core.format(320), cores=2).timing
    assert [[start for start, _ in spans(timing, n)] for n in (0, 1)] == [[10, 0, 40], [30, 20]]
    assert (timing.cycles, timing.stalls["dram"]) == (150, 10 + 20 + 30 + 30)


def test_padding_leaves_dram_to_others():
    padded = "load 10x32 spad@0:int8 <- dram(0)@0:int8 pad=8:0,0:0 fill=0:int8"
    timing = simulator(f"{padded}\n.core 1\n{padded}", cores=2).timing
    assert (spans(timing, 0), spans(timing, 1), timing.dram_bytes) == ([(0, 110)], [(2, 112)], 128)


def test_the_link_carries_only_what_lies_in_other_cores():
    load = "load 640 spad@0:int8 <- shared(4096,512)@0:int8"
    timing = simulator(f"{load}\n.core 1\n{load}", cores=2).timing
    assert (spans(timing, 0), spans(timing, 1)) == ([(0, 30)], [(4, 34)])
    assert (timing.link_bytes, timing.stalls["link"], timing.dram_bytes) == (128 + 512, 4, 0)


def test_a_shared_tensor_aliases_the_own_scratchpad_only():
    text = "vector.copy 320 spad@4096:int8 <- 0:int8\nload 32 spad@0:int8 <- shared(4096,512)@{}:int8"
    assert [simulator(text.format(offset), cores=2).timing.cycles for offset in (0, 512)] == [21, 11]


def test_barriers_and_layers():
    machine = simulator(
        f"""
        .layer ["first", 0]
        .layer ["hidden", 0]
        .layer ["last", 0]
        load 320 spad@0:int8 <- dram(0)@0:int8
        barrier
        .core 1
        mark 1
        vector.copy 640 spad@0:int8 <- 0:int8
        barrier
        mark 2
        matmul 1x8x1x32x32 {MATMUL}
        """,
        cores=2,
        clock_mhz=500,
    )
    first, hidden, last = machine.timing.layers
    assert (first.cycles, hidden.cycles, last.cycles, machine.timing.cycles) == (110, 0, 40, 150)
    assert (first.dram_bytes, hidden.busy["vector"], last.busy["matrix"]) == (320, 20, 8)
    assert [first.stalls["barrier"], first.stalls["idle"], last.stalls["weights"]] == [90, 110 + 20, 32]

    events = json.loads(json.dumps(trace_events(machine.program, machine.timing, start_cycle=1000)))
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    [event] = [e for e in events if e["name"] == "last: matmul"]
    assert (event["ts"], event["dur"]) == (1142 / 500, 8 / 500)
    assert (names[event["pid"], None], names[event["pid"], event["tid"]]) == ("NPU core 1 (simulated)", "matrix")


def touched(instruction, core):
    reads = []

    def read(operand, index):
        reads.extend(addresses(core, operand, index) if isinstance(operand, View) else ())
        return 0

    return reads, [place for places in effects(instruction, core, read) for place in places]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_respect_hazards_and_bounds(seed):
    program = random_program(random.Random(seed), 12)
    hardware, timing = program.hardware, count_cycles(program)
    macs = dram = link = released = 0
    for stretch in between_barriers(program):
        done = []
        for core, number, instruction in stretch:
            [interval] = [each for each in timing.intervals[core] if each.number == number]
            reads, writes = touched(instruction, core)
            assert interval.start >= released
            for other_core, other, other_reads, other_writes in done:
                if other_core == core and (other_writes & {*reads, *writes} or other_reads & {*writes}):
                    assert interval.start >= other.finish
                if other_core == core and other.queue == interval.queue:
                    assert interval.start >= other.end
            done.append((core, interval, set(reads), set(writes)))
            macs += math.prod(instruction.extents) if isinstance(instruction, Matmul) else 0
            dram += sum(space == DRAM for space, _, _ in reads + writes)
            if isinstance(instruction, Load | Store) and SHARED in (instruction.source.space, instruction.target.space):
                link += sum(owner != core for _, owner, _ in reads + writes)
        released = max(interval.finish for _, interval, _, _ in done)
    assert (timing.cycles, timing.dram_bytes, timing.link_bytes) == (released, dram, link)
    assert timing.cycles >= macs / hardware.macs_per_cycle
    assert timing.cycles >= max(dram / hardware.dram_bytes_per_cycle, link / hardware.link_bytes_per_cycle)
    assert sum(layer.cycles for layer in timing.layers) == timing.cycles
    assert sum(timing.stalls[cause] for cause in ARRAY_STALLS) + timing.busy["matrix"] == timing.cycles * hardware.cores
