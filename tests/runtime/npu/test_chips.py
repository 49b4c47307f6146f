"""Transfers between chips, and several inputs in flight. The cycles are worked out on paper."""

import numpy as np
import pytest

from tilewright import ExecutionError
from tilewright.runtime.npu.assembly import assemble
from tilewright.runtime.npu.encoding import encode
from tilewright.runtime.npu.energy import count_events
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.pipeline import steady_state
from tilewright.runtime.npu.simulator import Simulator, count_cycles

BOARD = Npu(cores=2, chips=2, chip_link_bytes_per_cycle=8, chip_link_latency=300)


def load(core, source):
    return f".core {core}\nload 3200 spad@0:int8 <- {source}:int8\n"


@pytest.mark.parametrize(
    ("text", "cycles", "crossed"),
    [
        (load(0, "dram(0)@0") + load(1, "dram(0)@0"), 100 + 100 + 100, 0),
        (load(0, "dram(0)@0") + load(2, "dram(0,1)@0"), 100 + 100, 0),
        (load(2, "dram(0)@0"), 400 + 100 + 300, 3200),
        (load(2, "dram(0)@0") + load(0, "dram(0,1)@0"), 400 + 400 + 100 + 300, 6400),
        (load(0, "shared(4096,3200)@3200") + load(2, "shared(4096,3200)@9600"), 100 + 10, 0),
        (load(0, "shared(4096,3200)@4800"), 200 + 10 + 300, 1600),
    ],
    ids=["one DRAM", "two", "the other's DRAM", "one link between them", "two links", "half of it far"],
)
def test_each_chip_has_its_own_channels(text, cycles, crossed):
    timing = count_cycles(assemble(text, BOARD))
    assert (timing.cycles, timing.chip_link_bytes) == (cycles, crossed)


def test_a_chip_that_is_not_there():
    with pytest.raises(ExecutionError, match="DRAM of chip 2, and the chips are 0 to 1"):
        Simulator(encode(assemble(load(0, "dram(0,2)@0"), BOARD)))


@pytest.mark.parametrize(("reader", "writer"), [(0, 127), (127, 64), (5, 4)])
def test_a_race_among_many_cores(reader, writer):
    text = f".given 0 0 3200\n{load(reader, 'dram(0)@0')}.core {writer}\n"
    text += "vector.copy 4 spad@0:int8 <- 1:int8\nstore 4 dram(0)@3199:int8 <- spad@0:int8"
    machine = Npu(cores=16, chips=8, scratchpad_bytes=4096, accumulator_bytes=4096)
    with pytest.raises(ExecutionError, match=f"core {max(reader, writer)}, .* a race: .* byte 3199 "):
        Simulator(encode(assemble(text, machine))).run([np.zeros(4096, np.uint8)])


def stage(core, text):
    return assemble(f".cores {core} 1\n{text}", BOARD)


def test_the_slowest_stage_sets_the_interval():
    first, second = (stage(n, f"vector.copy {32 * size} spad@0:int8 <- 1:int8") for n, size in enumerate((300, 500)))
    assert steady_state([100, first, second]).interval == 500
    assert steady_state([400, first, second, 350]).interval == 750
    assert steady_state([100, first, second], overlaps=False).interval == 900


def test_stages_contend_for_their_chip_s_dram():
    text = "load 32000 spad@0:int8 <- dram(0,{})@0:int8"
    assert steady_state([stage(0, text.format(0)), stage(1, text.format(0))]).interval == 2000
    assert steady_state([stage(0, text.format(0)), stage(2, text.format(1))]).interval == 1100


def test_the_events_that_cost_energy():
    text = load(2, "dram(0)@0") + "matmul 1x40x1x20x8 acc@0:int32 <- spad@0:int8 spad@800:int8\n"
    program = assemble(text + "vector.copy 320 spad@4096:int8 <- acc@0:int32", BOARD)
    assert +count_events(program, count_cycles(program)) == {
        "mac_pj": 40 * 32 * 32,
        "vector_pj": 320,
        "sram_byte_pj": 3200 + (800 + 160 + 1280) + (1280 + 320),
        "dram_byte_pj": 3200,
        "chip_link_byte_pj": 3200,
    }
