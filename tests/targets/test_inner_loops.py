"""The innermost loops that default schedules and intrinsics come to, on each family of vector instructions."""

import re
from functools import cache

import pytest

import tilewright as tw
from benchmarks import workloads
from tests.targets.byte_tiles import SIGNS, byte_operands, byte_product, tile_bytes
from tests.targets.inner_loops import inner_loops, matching
from tilewright import te
from tilewright.targets import parse_target
from tilewright.targets.cpu.hardware import KNOWN_CPUS, host
from tilewright.targets.lowered import default_schedule, lower_task

# A multiply-add on whole registers. The group is its destination.
MULTIPLY_ADD = {
    "x86-64-v3": r"^vfmadd\d+ps\s.*%(ymm\d+)$",
    "x86-64-v4": r"^vfmadd\d+ps\s.*%(zmm\d+)$",
    "neoverse-n1": r"^fmla\s+(v\d+)\.4s",
}
ANY_MULTIPLICATION = r"^(vfmadd|vmul[ps]|fmla|fmadd|fmul)"
STACK = r"\(%rsp\)|\[sp\b|\[x29\b"
LANE_MOVES = r"^(vinsert|vextract|vgather|vperm|vshuf|vblend|dup\s|zip|ins\s)|\}\[\d\]|^mov\s+v\d+\.s\["
CONTRACTIONS = {
    "matmul": workloads.dense(128, 384, 384),
    "1x1 convolution": workloads.conv(64, 128, 28),
    "3x3 convolution": workloads.conv(64, 64, 28, window=3, stride=2),
}
KERNELS = CONTRACTIONS | {"depthwise": workloads.depthwise(64, 28), "max pool": workloads.pool(64, 28, 3, 2)}


@cache
def default_assembly(cpu, kernel):
    target = parse_target(f"cpu:{cpu}", 2)
    [task] = workloads.kernel(KERNELS[kernel][1]).tasks.values()
    return target.assembly(lower_task(task, default_schedule(task, target), target).source)


def hot_loops(cpu, kernel):
    """That of whole tiles, and then those of the tiles at the edges."""
    loops = inner_loops(default_assembly(cpu, kernel), ANY_MULTIPLICATION)
    assert loops
    return loops


def accumulators(loop, cpu):
    return {found[1] for found in matching(loop, MULTIPLY_ADD[cpu])}


@pytest.mark.parametrize("kernel", CONTRACTIONS)
@pytest.mark.parametrize("cpu", MULTIPLY_ADD)
def test_a_contraction_runs_from_registers(cpu, kernel):
    loops, chip = hot_loops(cpu, kernel), KNOWN_CPUS[cpu]
    assert len(accumulators(loops[0], cpu)) > chip.registers // 2
    for loop in loops:
        assert len(matching(loop, MULTIPLY_ADD[cpu])) == len(matching(loop, ANY_MULTIPLICATION))
        assert not matching(loop, STACK) and not matching(loop, LANE_MOVES)
    # A core that issues four instructions a cycle then keeps two multiply-add ports busy.
    assert len(loops[0]) <= 2 * len(matching(loops[0], MULTIPLY_ADD[cpu]))


@pytest.mark.parametrize("kernel", CONTRACTIONS)
def test_neon_multiplies_by_element_and_loads_in_pairs(kernel):
    loop = hot_loops("neoverse-n1", kernel)[0]
    assert len(matching(loop, r"^fmla\s.*\.s\[\d\]$")) > len(matching(loop, "^fmla")) / 2
    assert matching(loop, r"^ldp\s+q")


@pytest.mark.parametrize("kernel", CONTRACTIONS)
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4"])
def test_x86_broadcasts_straight_from_memory(cpu, kernel):
    """From a register, a broadcast takes a port that multiply-adds also need."""
    loop = hot_loops(cpu, kernel)[0]
    assert matching(loop, r"^vbroadcastss\s.*\(|\{1to16\}") and not matching(loop, r"^vbroadcastss\s+%")


@pytest.mark.parametrize("cpu", MULTIPLY_ADD)
def test_a_depthwise_convolution_has_enough_whole_vectors_in_flight(cpu):
    loops, chip = hot_loops(cpu, "depthwise"), KNOWN_CPUS[cpu]
    assert len(accumulators(loops[0], cpu)) >= chip.fma_ports * chip.fma_latency - 1
    for loop in loops:
        assert len(matching(loop, MULTIPLY_ADD[cpu])) == len(matching(loop, ANY_MULTIPLICATION))


@pytest.mark.parametrize("cpu", MULTIPLY_ADD)
def test_a_depthwise_convolution_runs_from_registers(cpu):
    for loop in hot_loops(cpu, "depthwise"):
        assert not matching(loop, STACK) and not matching(loop, LANE_MOVES)


@pytest.mark.parametrize(
    ("cpu", "kernel", "wanted", "unwanted"),
    [
        ("neoverse-n1", "max pool", r"fmax\s+v\d+\.4s", r"fcm"),
        ("neoverse-n1", "1x1 convolution", r"fmax\s+v\d+\.4s", r"fcm"),
        ("x86-64-v3", "1x1 convolution", r"vmaxps\s.*%ymm", r"vcmp"),
        ("x86-64-v4", "1x1 convolution", r"vmaxps\s.*%zmm", r"vcmp"),
    ],
)
def test_a_maximum_is_one_instruction(cpu, kernel, wanted, unwanted):
    assembly = default_assembly(cpu, kernel)
    assert re.search(wanted, assembly) and not re.search(unwanted, assembly)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(
    ("cpu", "rows", "vectors", "depth", "instruction"),
    [
        ("x86-64-v3", 5, 2, 2, r"^vpmaddwd\s.*%ymm"),
        ("x86-64-v4", 6, 4, 2, r"^vpmaddwd\s.*%zmm"),
        ("neoverse-n1", 6, 4, 2, r"^[su]mlal2\s+v\d+\.4s"),
        ("neoverse-n1", 6, 4, 4, r"^[su]dot\s+v\d+\.4s"),
    ],
)
def test_bytes_are_multiplied_in_whole_vectors(cpu, rows, vectors, depth, instruction, left, right):
    if host().is_arm and not KNOWN_CPUS[cpu].is_arm:
        pytest.skip("inline assembly for x86-64 compiles only on x86-64")
    lanes = KNOWN_CPUS[cpu].integer_lanes
    tensors = byte_product(*byte_operands(2 * rows, 256, 2 * vectors * lanes, left, right))
    s = tile_bytes(tw.create_schedule(tensors[-1]), rows, vectors * lanes, lanes, depth)
    [loop] = inner_loops(tw.build(s, tensors, f"cpu:{cpu}").assembly, instruction)
    corrections = rows * (depth == 4 and left != right)
    assert len(matching(loop, instruction)) == rows * vectors + corrections
    assert len(loop) <= 4 * rows * vectors and not matching(loop, STACK)


def test_a_depth_of_four_is_refused_where_no_instruction_has_it():
    with pytest.raises(tw.OptionError, match="at this depth, not int16 and int8"):
        tw.intrinsics.int8_dot(2, 8, "int16", lanes=8, depth=4)
    tensors = byte_product(*byte_operands(2, 8, 4, "int8", "int8"))
    with pytest.raises(tw.TargetError, match="requires dotprod, which x86-64-v3 lacks"):
        tw.build(tile_bytes(tw.create_schedule(tensors[-1]), 2, 4, 4, 4), tensors, "cpu:x86-64-v3")


def test_inline_assembly_for_another_architecture_is_refused():
    source = 'define void @idle(ptr %c) {\n  call void asm sideeffect "nop", ""()\n  ret void\n}'
    a = te.placeholder((4,))
    meaning = te.compute((4,), lambda i: a[i])
    idle = te.decl_tensor_intrin(meaning, lambda b, ins, outs: b.call_llvm(source, "idle", outs[0]), name="idle")
    s = tw.create_schedule(meaning)
    s[meaning].tensorize(meaning.op.axis[0], idle)
    with pytest.raises(tw.TargetError, match="inline assembly"):
        assert tw.build(s, [a, meaning], "cpu:x86-64-v3" if host().is_arm else "cpu:neoverse-n1").assembly
