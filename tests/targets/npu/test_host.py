"""The simulated cycles of the steps that stay on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.cli.test_npu_commands import MACS, mixed_model
from tests.targets.npu.chips import checked, chip, cycles, on_cpu, reasons
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.format import twm
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target
from tilewright.targets.npu.host_work import count_operations
from tilewright.tools.profile.npu import profile_npu


def convolution():
    b, rng = GraphBuilder(), np.random.default_rng(0)
    weights, x = (rng.integers(-128, 128, shape, np.int8) for shape in ((32, 32, 3, 3), (1, 32, 6, 6)))
    return b.finish(b.byte_conv(b.input("x", x.shape, "int8"), weights, np.int8(0))), {"x": x}


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_scratchpad_that_pushes_a_layer_to_the_cpu_is_slower(level, tmp_path):
    graph, _ = convolution()
    array = {"array_rows": 4, "array_columns": 4}
    small, large = (
        tw.compile(graph, chip(tmp_path, scratchpad_bytes=size, **array), opt_level=level, log=False)
        for size in (32, 65536)
    )
    assert reasons(small) and not reasons(large)
    assert cycles(large) < cycles(small) and profile_npu(small, {}).total.host_cycles >= 2 * 32 * 4 * 4 * 32 * 9 // 8


@pytest.mark.parametrize("size", [2048, 3000, 8192])
def test_a_small_scratchpad_gets_small_tiles(size):
    graph, feeds = convolution()
    assert not reasons(checked(graph, feeds, on_cpu(graph, feeds), f"npu:scratchpad_bytes={size}"))


def test_a_layer_gives_up_its_double_buffers_before_it_goes_to_the_cpu(tmp_path):
    graph, feeds = convolution()
    assert not reasons(checked(graph, feeds, on_cpu(graph, feeds), chip(tmp_path, scratchpad_bytes=5000)))


def test_the_host_follows_its_description_also_from_a_file(tmp_path):
    target = chip(tmp_path, host_ops_per_cycle=1, handover_cycles=7, clock_mhz=250)
    tw.compile(mixed_model(), target, log=False).save(tmp_path / "m.twm")
    profile = profile_npu(model := tw.load(tmp_path / "m.twm"), {})
    [operations] = [step.operations for step in first_program(model).steps if step.device == "cpu"]
    assert profile.total.host_cycles == operations + 2 * 7 and profile.hardware == parse_target(target).npu
    assert profile.total.cycles == profile.total.host_cycles + sum(each.timing.cycles for each in profile.simulators)


def test_a_file_without_the_count_and_the_description_gets_an_estimate(tmp_path):
    program = first_program(tw.compile(mixed_model(), "npu:cores=2", log=False))
    steps = tuple(replace(step, operations=None) for step in program.steps)
    twm.write(replace(program, steps=steps, npu=None), tmp_path / "m.twm")
    profile = profile_npu(tw.load(tmp_path / "m.twm"), {})
    assert profile.hardware.cores == 2
    assert profile.total.host_cycles == pytest.approx(MACS["floats"] / 4 + 2000, rel=0.1)


def test_the_keys_of_stored_records_do_not_depend_on_the_host(tmp_path):
    assert parse_target("npu").key == "npu:cores=1,hardware=469aa981690cbe5e,simulated"
    assert parse_target("npu:cores=4").key == "npu:cores=4,hardware=babf59b0711ff33b,simulated"
    for host in ({}, {"host_ops_per_cycle": 64, "handover_cycles": 0}):
        target = chip(tmp_path, 2, scratchpad_bytes=65536, array_rows=16, **host)
        assert parse_target(target).key == "npu:cores=2,hardware=d69fe86f8ff1f2a5,simulated"


def test_operations_count_integers_copies_and_hand_written_loops():
    def scan(builder, ins, outs):
        with builder.for_range(1, 10) as i:
            outs[0][i] = outs[0][i - 1] + 2 * ins[0][i]

    x, k = te.placeholder((12,), "int8"), te.reduce_axis((0, 3))
    pooled, copied = te.compute((10,), lambda i: te.max(x[i + k], k) + 1), te.compute((12,), lambda i: x[11 - i])
    counts = [count_operations(Task("", (each,))) for each in (pooled, copied, te.extern((10,), [x], scan))]
    assert counts == [10 * (3 + 1), 12, 10 + 9 * 2]
